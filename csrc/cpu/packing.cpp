// Packing weights, and reading rows back out of them.
#include "compressed.h"
#include "tape.h"
#include "thread_pool.h"

namespace {

struct PackArgs {
    void* packed;
    FloatData plain;
    Index rows, depth;
};

void pack(const PackArgs& args) {
    with_float_type(args.plain.dtype, [&](auto type) {
        using T = decltype(type);
        auto* packed = static_cast<T*>(args.packed);
        auto* plain = static_cast<const T*>(args.plain.address);
        Index depth = args.depth, panelled = rows_in_panels(args.rows, depth);
        for_each_row(panelled / kPanelRows, kPanelRows * depth, [&](Index panel) {
            Index start = panel * kPanelRows * depth;
            for (Index row = 0; row < kPanelRows; row++)
                put_panel_row(packed + start, row, plain + start + row * depth, depth);
        });
        convert(packed + panelled * depth, plain + panelled * depth,
                (args.rows - panelled) * depth);
        // Weights that begin with the signature get another NaN there.
        if (CompressedMatrix::is_at(packed, args.rows, depth)) store(packed, uint16_t{0x7fc0});
    });
}

struct CompressArgs {
    void* packed;
    const Bfloat16* plain;
    Index rows, depth;
    int64_t* used_bytes;  // of the panels' space
};

// As `pack`, but it compresses the panels if their weights allow.
void pack_compressed(const CompressArgs& args) {
    auto* packed = static_cast<Bfloat16*>(args.packed);
    const Index in_panels = rows_in_panels(args.rows, args.depth) * args.depth;
    *args.used_bytes = compress(packed, args.plain, args.rows, args.depth);
    if (*args.used_bytes)
        return convert(packed + in_panels, args.plain + in_panels,
                       args.rows * args.depth - in_panels);
    *args.used_bytes = in_panels * sizeof(Bfloat16);
    pack({packed, {const_cast<Bfloat16*>(args.plain), Dtype::kBfloat16}, args.rows, args.depth});
}

struct GatherArgs {
    void* out;
    FloatData table;
    Index rows, depth, is_packed;
    const int64_t* ids;
    Index count;
};

void gather_rows(const GatherArgs& args) {
    require_below(args.ids, args.count, args.rows, "an id is outside the embedding table");
    with_float_type(args.table.dtype, [&](auto type) {
        using T = decltype(type);
        auto* table = static_cast<const T*>(args.table.address);
        Index depth = args.depth, panelled = args.is_packed ? rows_in_panels(args.rows, depth) : 0;
        const bool is_compressed = CompressedMatrix::is_at(table, panelled, depth);
        for_each_row(args.count, depth, [&](Index at) {
            T* out = static_cast<T*>(args.out) + at * depth;
            Index id = args.ids[at], row = id % kPanelRows;
            if (id < panelled && is_compressed)
                return CompressedMatrix(table, args.rows, depth)
                    .get_row(id, reinterpret_cast<Bfloat16*>(out));
            if (id < panelled) return get_panel_row(table + (id - row) * depth, row, out, depth);
            convert(out, table + id * depth, depth);
        });
    });
}

}  // namespace

KERNEL(pack, PackArgs)
KERNEL(pack_compressed, CompressArgs)
KERNEL(gather_rows, GatherArgs)
