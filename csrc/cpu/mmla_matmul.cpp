// The bfloat16 matmul on Arm's BFMMLA, in tiles of up to three pairs of rows times one panel.
#if defined(LEVEL_NEON_I8MM)

#include "matrix_unit.h"
#include "mmla.h"

namespace {

constexpr Index kMaxRows = 6, kStepDepth = 4, kStepSize = kStepDepth * kPanelRows;
constexpr Index kStreamedDepth = 256, kPrefetchSteps = 12;

struct Tile {
    const Bfloat16 *left, *panel;
    float* sums;
    Index rows;
    const Bfloat16* prefetch;
    Index prefetch_step;
};

// Adds four steps of the depth, or else the last two and two of zeros.
template <bool IsWhole, int Pairs>
INLINE void add_steps(Floats (&sums)[Pairs][mmla::kColumnPairs], const Bfloat16* (&rows)[2 * Pairs],
                      Index at, const Bfloat16* panel) {
    auto from_row = [&](int row) -> uint64_t {
        return IsWhole ? load<uint64_t>(rows[row] + at) : load<uint32_t>(rows[row] + at);
    };
    uint64x2_t held[Pairs];
    UNROLLED for (int pair = 0; pair < Pairs; pair++) {
        held[pair] = uint64x2_t{from_row(2 * pair), from_row(2 * pair + 1)};
    }
    UNROLLED for (int column = 0; column < mmla::kColumnPairs; column++) {
        const Bfloat16* from = panel + column / 2 * 2 * kLanes;
        const Words next = IsWhole ? load<Words>(from + 2 * kPanelRows) : Words{};
        const Words streamed = mmla::columns(load<Words>(from), next, column);
        // The assembly keeps each sum in its register.
        UNROLLED for (int pair = 0; pair < Pairs; pair++) {
            Floats sum = sums[pair][column];
            asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(held[pair]), "w"(streamed));
            sums[pair][column] = sum;
        }
        if (column % 2) hide_from_optimizer(panel);
    }
}

// An odd last row is paired with itself.
template <int Pairs>
void multiply_tile(const MatmulArgs<Bfloat16>& matmul, const Tile& tile) {
    static constexpr float kZeros[kPanelRows] = {};
    auto row_at = [&](int row) { return std::min<Index>(row, tile.rows - 1); };
    auto out = [&](int row) { return tile.sums + row_at(row) * matmul.sums_stride; };
    const Bfloat16* rows[2 * Pairs];
    Floats sums[Pairs][mmla::kColumnPairs];
    const float* initial = matmul.accumulate ? tile.sums : kZeros;
    const Index initial_stride = matmul.accumulate ? matmul.sums_stride : 0;
    UNROLLED for (int row = 0; row < 2 * Pairs; row++) {
        rows[row] = tile.left + row_at(row) * matmul.left_stride;
    }
    UNROLLED for (int pair = 0; pair < Pairs; pair++) {
        UNROLLED for (int column = 0; column < mmla::kColumnPairs; column++) {
            auto of_row = [&](int row) {
                return load<Floats>(initial + row_at(row) * initial_stride + column / 2 * kLanes);
            };
            sums[pair][column] = mmla::halves(of_row(2 * pair), of_row(2 * pair + 1), column);
        }
    }
    const Bfloat16* prefetch = tile.prefetch;
    const Index depth = matmul.depth, prefetch_step = tile.prefetch_step;
    Index at = 0;
    for (; at + kStepDepth <= depth; at += kStepDepth, prefetch += prefetch_step) {
        __builtin_prefetch(prefetch);
        __builtin_prefetch(prefetch + prefetch_step / 2);
        add_steps<true>(sums, rows, at, tile.panel + at * kPanelRows);
    }
    if (at < depth) add_steps<false>(sums, rows, at, tile.panel + at * kPanelRows);
    UNROLLED for (int row = 0; row < 2 * Pairs; row++) {
        float* to = out(row);
        UNROLLED for (int column = 0; column < mmla::kColumnPairs; column += 2) {
            store(to + 2 * column,
                  mmla::halves(sums[row / 2][column], sums[row / 2][column + 1], row));
        }
    }
}

}  // namespace

void multiply_on_matrix_unit(const MatmulArgs<Bfloat16>& matmul) {
    static constexpr decltype(&multiply_tile<1>) kernels[] = {multiply_tile<1>, multiply_tile<2>,
                                                              multiply_tile<3>};
    const Index tiles = divide_up(matmul.rows, kMaxRows);
    // A single tile streams a long panel. Otherwise each prefetches a part of the next panel.
    const bool streams = tiles == 1 && matmul.depth > kStreamedDepth;
    const Index share = matmul.depth * kPanelRows / tiles;
    for (Index number = 0; number < matmul.panel_count; number++) {
        const Bfloat16* panel = matmul.panels + number * matmul.panel_stride;
        const Bfloat16* next =
            number + 1 < matmul.panel_count ? panel + matmul.panel_stride : matmul.next_weights;
        if (streams || !next) next = panel + kPrefetchSteps * kStepSize;
        if (matmul.next_stride)
            next = matmul.next_weights + number * matmul.next_stride / sizeof(Bfloat16);
        for (Index row = 0; row < matmul.rows; row += kMaxRows, next += share) {
            const Tile tile{matmul.left + row * matmul.left_stride,
                            panel,
                            matmul.sums + row * matmul.sums_stride + number * kPanelRows,
                            std::min(kMaxRows, matmul.rows - row),
                            next,
                            divide_up(kStepSize, tiles)};
            kernels[(tile.rows - 1) / 2](matmul, tile);
        }
    }
}

#endif
