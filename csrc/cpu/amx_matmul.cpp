// The bfloat16 matmul on AMX. 32 steps of a panel's depth are a tile as they lie.
#if defined(LEVEL_AMX)

#include "amx.h"
#include "matrix_unit.h"

namespace {

constexpr Index kTileDepth = amx::kRowBytes / sizeof(Bfloat16), kTileSize = kTileDepth * kPanelRows;
constexpr Index kStreamedDepth = 256, kPrefetchTiles = 2;

// Up to 32 rows times a group of panels.
struct Block {
    const Bfloat16 *left, *panels;
    float* sums;
    Index rows;
    const Bfloat16* prefetch;  // in step with `panels`
    Index prefetch_lines;      // of each tile
    Index prefetch_stride;
};

// What follows the operands may be NaN, or not mapped. Narrower tiles would need a new
// configuration, which clears the sums. So the last steps are copied, and padded with zeros.
template <int Halves, int Panels>
void add_last_steps(const MatmulArgs<Bfloat16>& matmul, const Block& block, Index first) {
    const Index steps = matmul.depth - first;
    alignas(64) Bfloat16 left[Halves * amx::kRows * kTileDepth], panels[Panels * kTileSize] = {};
    std::fill_n(left, block.rows * kTileDepth, Bfloat16{});
    for (Index row = 0; row < block.rows; row++)
        convert(left + row * kTileDepth, block.left + row * matmul.left_stride + first, steps);
    for (int panel = 0; panel < Panels; panel++)
        convert(panels + panel * kTileSize,
                block.panels + panel * matmul.panel_stride + first * kPanelRows,
                steps * kPanelRows);
    amx::add_products<Halves, Panels>(left, kTileDepth, panels, kTileSize);
}

template <int Halves, int Panels>
void multiply_block(const MatmulArgs<Bfloat16>& matmul, const Block& block) {
    const Index depth = matmul.depth, left_stride = matmul.left_stride;
    const Index panel_stride = matmul.panel_stride, sums_stride = matmul.sums_stride;
    auto sums = [&](int half, int panel) {
        return block.sums + half * amx::kRows * sums_stride + panel * kPanelRows;
    };
    amx::for_each_sum<Halves, Panels>([&](auto half, auto panel) {
        constexpr int kTile = amx::sum_tile(half, panel);
        matmul.accumulate ? amx::load<kTile>(sums(half, panel), sums_stride) : amx::zero<kTile>();
    });
    Index at = 0;
    for (; at + kTileDepth <= depth; at += kTileDepth) {
        for (Index line = 0; line < block.prefetch_lines; line++) {
            const Bfloat16* ahead = block.prefetch + at * kPanelRows + line * kTileDepth;
            UNROLLED for (int panel = 0; panel < Panels; panel++)
                __builtin_prefetch(ahead + panel * block.prefetch_stride, 0, 2);
        }
        amx::add_products<Halves, Panels>(block.left + at, left_stride,
                                          block.panels + at * kPanelRows, panel_stride);
    }
    if (at < depth) add_last_steps<Halves, Panels>(matmul, block, at);
    amx::for_each_sum<Halves, Panels>([&](auto half, auto panel) {
        amx::store<amx::sum_tile(half, panel)>(sums(half, panel), sums_stride);
    });
}

// Multiplies `count` blocks of `rows` rows each. They share one configuration of the tiles.
void multiply_blocks(const MatmulArgs<Bfloat16>& matmul, Index first_row, Index count, Index rows) {
    static constexpr decltype(&multiply_block<1, 1>) kernels[2][amx::kSumTiles] = {
        {multiply_block<1, 1>, multiply_block<1, 2>, multiply_block<1, 3>, multiply_block<1, 4>},
        {multiply_block<2, 1>, multiply_block<2, 2>}};
    const Index halves = divide_up(rows, amx::kRows), width = amx::kSumTiles / halves;
    // A single block streams long panels. Otherwise each prefetches a part of the next group.
    const bool streams = count == 1 && matmul.depth > kStreamedDepth;
    const Index next_stride =
        matmul.next_stride ? matmul.next_stride / sizeof(Bfloat16) : matmul.panel_stride;
    const Index lines = first_row == 0 ? divide_up(amx::kRows, count) : 0;
    amx::configure(rows, amx::kRowBytes);
    for (Index first = 0; first < matmul.panel_count; first += width) {
        const Index remaining = matmul.panel_count - first;
        const Bfloat16* panels = matmul.panels + first * matmul.panel_stride;
        const Bfloat16* next =
            remaining > width ? panels + width * matmul.panel_stride : matmul.next_weights;
        if (streams || !next) next = panels + kPrefetchTiles * kTileSize;
        if (matmul.next_stride) next = matmul.next_weights + first * next_stride;
        for (Index number = 0; number < count; number++) {
            const Index row = first_row + number * rows;
            const Block block{matmul.left + row * matmul.left_stride,
                              panels,
                              matmul.sums + row * matmul.sums_stride + first * kPanelRows,
                              rows,
                              next + number * lines * kTileDepth,
                              lines,
                              next_stride};
            kernels[halves - 1][std::min(width, remaining) - 1](matmul, block);
        }
    }
}

}  // namespace

void multiply_on_matrix_unit(const MatmulArgs<Bfloat16>& matmul) {
    const Index whole = matmul.rows / amx::kBlockRows, rest = matmul.rows % amx::kBlockRows;
    if (whole) multiply_blocks(matmul, 0, whole, amx::kBlockRows);
    if (rest) multiply_blocks(matmul, matmul.rows - rest, 1, rest);
}

#endif
