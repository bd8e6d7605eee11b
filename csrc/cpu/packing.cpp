// Packing weights, and reading rows back out of them.
#include "panel.h"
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
    });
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
        for_each_row(args.count, depth, [&](Index at) {
            T* out = static_cast<T*>(args.out) + at * depth;
            Index id = args.ids[at], row = id % kPanelRows;
            if (id < panelled) return get_panel_row(table + (id - row) * depth, row, out, depth);
            convert(out, table + id * depth, depth);
        });
    });
}

}  // namespace

KERNEL(pack, PackArgs)
KERNEL(gather_rows, GatherArgs)
