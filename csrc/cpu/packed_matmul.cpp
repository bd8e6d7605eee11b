#include "packed_matmul.h"

#include <array>
#include <utility>

#include "compressed_tile.h"
#include "matrix_unit.h"
#include "thread_pool.h"

namespace {

// Many rows take the depth in chunks, so that their part of it stays in the second-level cache.
constexpr Index kLongChunk = kHasPairDot ? 1024 : 512;
// A few rows reuse an expanded block so seldom that it must stay in the first-level cache.
constexpr Index kFewRows = 48, kShortChunk = 160;

Index chunk_of(Index depth, Index longest) {
    return round_up(divide_up(depth, divide_up(depth, longest)), 32);
}

template <class T>
void multiply_plain(const PackedMatmulArgs<T>& args) {
    const Index chunk = args.rows <= kTileRows ? args.depth : chunk_of(args.depth, kLongChunk);
    const Index panel_size = args.depth * kPanelRows;
    for (Index start = 0; start < args.depth; start += chunk) {
        const T* panels = args.weight + args.first_panel * panel_size + start * kPanelRows;
        const T* next = start + chunk < args.depth ? panels + chunk * kPanelRows : nullptr;
        multiply<T>({args.left + start, args.left_stride, args.rows, panels, panel_size,
                     args.panel_count, std::min(chunk, args.depth - start), args.sums,
                     args.sums_stride, start > 0, next});
    }
}

using CompressedArgs = PackedMatmulArgs<Bfloat16>;

constexpr int kStreamedRows = kLanes < 16                          ? 4
                              : kHasPairDot && !kMustUseMatrixUnit ? 16
                                                                   : kMaxShortRows;
constexpr int panels_per_tile(int rows) {
    return rows <= (kLanes == 16 ? kMaxShortRows : 2) ? 2 : 1;
}

// The kernel for r rows is entry r - 1.
template <int MaxPanels, int... Entry>
constexpr auto tile_kernels(std::integer_sequence<int, Entry...>) {
    return std::array{
        &multiply_tile<Entry + 1, std::min(MaxPanels, panels_per_tile(Entry + 1))>...};
}

// The inputs as [unit of depth][row], so that a tile reads them in order.
const Left<Bfloat16>* interleave_rows(const CompressedArgs& args) {
    thread_local Scratch scratch;
    auto* left = scratch.take<Left<Bfloat16>>(args.rows * args.depth);
    for (Index at = 0; at < args.depth; at += Unit::kDepth) {
        for (Index row = 0; row < args.rows; row++)
            convert(left + at * args.rows + row * Unit::kDepth,
                    args.left + row * args.left_stride + at, Unit::kDepth);
    }
    return left;
}

// With few rows, memory is the limit. A tile's panels lie far apart, so each is a long stream.
void stream_panels(CompressedArgs args, const CompressedMatrix& matrix) {
    if (args.rows > kMaxShortRows) args.left = interleave_rows(args);
    constexpr auto kEntries = std::make_integer_sequence<int, kStreamedRows>{};
    static constexpr auto wide = tile_kernels<2>(kEntries);
    static constexpr auto narrow = tile_kernels<1>(kEntries);
    const Index width = panels_per_tile(args.rows), length = args.panel_count / width;
    for (Index at = 0; at < length; at++) wide[args.rows - 1](args, matrix, at, length);
    if (length * width < args.panel_count) narrow[args.rows - 1](args, matrix, length * width, 0);
}

// Reads one compressed panel from its start, a chunk at a time.
class PanelReader {
public:
    PanelReader(const CompressedMatrix& matrix, Index panel)
        : unit_(matrix.units(panel)), exceptions_(matrix.exceptions_of(panel)) {}

    void expand(Bfloat16* to, Index first_weight, Index weights, Bytes table) {
        const Unit* unit = unit_;
        for (Bfloat16* at = to; at < to + weights; at += Unit::kWeights, unit++) {
            UNROLLED for (int vector = 0; vector < kVectorsPerLine; vector++) {
                Bytes lines[4];
                unit->expand(table, vector, lines);
                UNROLLED for (int line = 0; line < 4; line++)
                    store(at + line * Unit::kLine + vector * 2 * kLanes, lines[line]);
            }
        }
        unit_ = unit;
        exceptions_.apply(to, first_weight, weights);
    }

private:
    const Unit* unit_;
    Exceptions exceptions_;
};

// With more rows, each block is expanded once. The next is prefetched while it is multiplied.
void expand_blocks(const CompressedArgs& args, const CompressedMatrix& matrix) {
    thread_local Scratch block_scratch, reader_scratch;
    const bool has_few_rows = args.rows <= kFewRows;
    const Index chunk = chunk_of(args.depth, has_few_rows ? kShortChunk : kLongChunk);
    const Index chunks = divide_up(args.depth, chunk);
    const Index strips = divide_up(args.panel_count, kStripPanels);
    const Bytes table = load_table(matrix.header->table);
    Bfloat16* block = block_scratch.take<Bfloat16>(kStripPanels * kPanelRows * chunk);
    PanelReader* readers = reader_scratch.take<PanelReader>(args.panel_count);
    for (Index at = 0; at < args.panel_count; at++) readers[at] = {matrix, args.first_panel + at};

    // A block's first panel and first step of depth. Few rows follow each panel to its end.
    auto corner = [&](Index number) -> std::pair<Index, Index> {
        if (has_few_rows || number == strips * chunks)
            return {number / chunks * kStripPanels, number % chunks * chunk};
        return {number % strips * kStripPanels, number / strips * chunk};
    };
    for (Index number = 0; number < strips * chunks; number++) {
        const auto [panel, start] = corner(number);
        const auto [next_panel, next_start] = corner(number + 1);
        const Index panels = std::min(kStripPanels, args.panel_count - panel);
        const Index depth = std::min(chunk, args.depth - start), size = depth * kPanelRows;
        for (Index at = 0; at < panels; at++)
            readers[panel + at].expand(block + at * size, start * kPanelRows, size, table);
        const Unit* next = matrix.units(args.first_panel + next_panel) + next_start / Unit::kDepth;
        multiply<Bfloat16>({args.left + start, args.left_stride, args.rows, block, size, panels,
                            depth, args.sums + panel * kPanelRows, args.sums_stride, start > 0,
                            reinterpret_cast<const Bfloat16*>(next),
                            matrix.units_per_panel() * Index(sizeof(Unit))});
    }
}

}  // namespace

template <class T>
void multiply_packed(const PackedMatmulArgs<T>& args) {
    if constexpr (std::is_same_v<T, Bfloat16>) {
        if (CompressedMatrix::is_at(args.weight, args.columns, args.depth)) {
            const CompressedMatrix matrix(args.weight, args.columns, args.depth);
            if (args.rows <= kStreamedRows && !kMustUseMatrixUnit)
                return stream_panels(args, matrix);
            return expand_blocks(args, matrix);
        }
    }
    multiply_plain(args);
}

template void multiply_packed(const PackedMatmulArgs<float>&);
template void multiply_packed(const PackedMatmulArgs<Bfloat16>&);
template void multiply_packed(const PackedMatmulArgs<Float16>&);
