#include "matmul.h"

#include <array>
#include <utility>

#include "float_dot.h"
#include "matrix_unit.h"
#include "thread_pool.h"

namespace {

constexpr int kVectorsPerPanel = kPanelRows / kLanes;
constexpr int kMaxPanels = 4;           // enough streams to fill one core's memory bandwidth
constexpr Index kPrefetchBytes = 1536;  // the distance, summed over a tile's panels

constexpr int panels_per_tile(int rows) {
    return std::clamp(kSums / (rows * kVectorsPerPanel), 1, kMaxPanels);
}

template <class T>
struct Tile {
    const Left<T>* left;
    const T* panels;
    float* sums;
    const char* prefetch;
    Index prefetch_stride;  // bytes between panels
    Index prefetch_step;    // bytes for each pair of depth steps
};

// Vector `vector` of a panel at depth 2n + odd, given the panel at depth 2n.
template <class T>
INLINE auto panel_vector(const T* pair, int vector, int odd) {
    if constexpr (std::is_same_v<T, Bfloat16>) {
        return from_pairs(load<Words>(pair + 2 * vector * kLanes), odd);
    } else {
        return load_floats(pair + odd * kPanelRows + vector * kLanes);
    }
}

template <class T, int Rows, int Panels>
void multiply_tile(const MatmulArgs<T>& matmul, const Tile<T>& tile) {
    constexpr int kVectors = Panels * kVectorsPerPanel;
    constexpr int kStepsPerPair = std::is_same_v<Left<T>, Bfloat16> ? 1 : 2;
    const Index left_stride = matmul.left_stride, sums_stride = matmul.sums_stride;
    const Index prefetch_stride = tile.prefetch_stride, prefetch_step = tile.prefetch_step;
    const Left<T>*left = tile.left, *end = left + matmul.depth;
    const T* panels[Panels];
    UNROLLED for (int at = 0; at < Panels; at++) panels[at] =
        tile.panels + at * matmul.panel_stride;
    const char* prefetch = tile.prefetch;
    float* out = tile.sums;

    // No branch and no early exit here: either makes GCC keep second copies of the sums.
    static constexpr float kZeros[kMaxPanels * kPanelRows] = {};
    const float* initial = matmul.accumulate ? out : kZeros;
    const Index initial_stride = matmul.accumulate ? sums_stride : 0;
    Floats sums[Rows][kVectors];
    UNROLLED for (int row = 0; row < Rows; row++) {
        UNROLLED for (int vector = 0; vector < kVectors; vector++) {
            sums[row][vector] = load<Floats>(initial + row * initial_stride + vector * kLanes);
        }
    }
    do {
        UNROLLED for (int at = 0; at < Panels; at++)
            __builtin_prefetch(prefetch + at * prefetch_stride);
        UNROLLED for (int odd = 0; odd < kStepsPerPair; odd++) {
            auto from_left = [&](int row) { return broadcast(left + row * left_stride); };
            auto from_panel = [&](int vector) {
                return panel_vector(panels[vector / kVectorsPerPanel], vector % kVectorsPerPanel,
                                    odd);
            };
            // The shorter side stays in registers while the longer streams past it.
            if constexpr (Rows < kVectors) {
                decltype(from_left(0)) held[Rows];
                UNROLLED for (int row = 0; row < Rows; row++) held[row] = from_left(row);
                UNROLLED for (int vector = 0; vector < kVectors; vector++) {
                    auto streamed = from_panel(vector);
                    UNROLLED for (int row = 0; row < Rows; row++) {
                        accumulate(sums[row][vector], held[row], streamed);
                    }
                }
            } else {
                decltype(from_panel(0)) held[kVectors];
                UNROLLED for (int vector = 0; vector < kVectors; vector++) held[vector] =
                    from_panel(vector);
                UNROLLED for (int row = 0; row < Rows; row++) {
                    auto streamed = from_left(row);
                    UNROLLED for (int vector = 0; vector < kVectors; vector++) {
                        accumulate(sums[row][vector], streamed, held[vector]);
                    }
                }
            }
            left += 2 / kStepsPerPair;
            hide_from_optimizer(left);
            UNROLLED for (const T*& panel : panels) hide_from_optimizer(panel);
        }
        UNROLLED for (const T*& panel : panels) panel += 2 * kPanelRows;
        prefetch += prefetch_step;
        hide_from_optimizer(prefetch);
    } while (left < end);
    UNROLLED for (int row = 0; row < Rows; row++) {
        UNROLLED for (int vector = 0; vector < kVectors; vector++) {
            store(out + row * sums_stride + vector * kLanes, sums[row][vector]);
        }
    }
}

// The kernel for a shape is entry (rows - 1) * kMaxPanels + panels - 1. Shapes that do not fit the
// registers are never used, and their entries repeat a smaller shape.
template <class T, int... Entry>
constexpr auto tile_kernels(std::integer_sequence<int, Entry...>) {
    return std::array{&multiply_tile<T, Entry / kMaxPanels + 1,
                                     std::min(Entry % kMaxPanels + 1,
                                              panels_per_tile(Entry / kMaxPanels + 1))>...};
}

}  // namespace

template <class T>
void multiply(const MatmulArgs<T>& matmul) {
    if constexpr (kHasMatrixUnit && std::is_same_v<T, Bfloat16>) {
        if (kMustUseMatrixUnit || matmul.rows > 1) return multiply_on_matrix_unit(matmul);
    }
    static constexpr auto kernels =
        tile_kernels<T>(std::make_integer_sequence<int, kTileRows * kMaxPanels>{});
    constexpr Index kPairBytes = 2 * kPanelRows * sizeof(T);
    // Lower tiles fit four panels at once, which tall ones would take as two and two.
    const Index height =
        kLanes == 16 && matmul.panel_count % 4 == 0 && matmul.rows > kTileRows ? 6 : kTileRows;
    const Index row_tiles = divide_up(matmul.rows, height);
    const Index groups =
        divide_up(matmul.panel_count, panels_per_tile(divide_up(matmul.rows, row_tiles)));
    const Index short_rows = matmul.rows / row_tiles, tall_tiles = matmul.rows % row_tiles;
    const Index prefetch_step = divide_up(kPairBytes, row_tiles);
    // A single tile streams long panels. Otherwise each tile prefetches a part of the next group's
    // panels, which keeps memory busy during the arithmetic.
    const bool streams = row_tiles == 1 && matmul.depth > 256 && !matmul.next_stride;
    const Index panel_bytes = matmul.panel_stride * sizeof(T);
    const Index prefetch_share = matmul.depth / 2 * kPairBytes / row_tiles;

    for (Index group = 0, first = 0, end; group < groups; group++, first = end) {
        end = split_point(matmul.panel_count, groups, group + 1);
        Tile<T> tile{matmul.left,
                     matmul.panels + first * matmul.panel_stride,
                     matmul.sums + first * kPanelRows,
                     nullptr,
                     panel_bytes,
                     prefetch_step};
        const T* next =
            group + 1 < groups ? matmul.panels + end * matmul.panel_stride : matmul.next_weights;
        tile.prefetch = !streams && next ? reinterpret_cast<const char*>(next)
                                         : reinterpret_cast<const char*>(tile.panels) +
                                               kPrefetchBytes / (end - first);
        if (matmul.next_stride) {
            tile.prefetch =
                reinterpret_cast<const char*>(matmul.next_weights) + first * matmul.next_stride;
            tile.prefetch_stride = matmul.next_stride;
        }
        for (Index number = 0; number < row_tiles; number++) {
            Index rows = short_rows + (number < tall_tiles);
            kernels[(rows - 1) * kMaxPanels + end - first - 1](matmul, tile);
            tile.left += rows * matmul.left_stride;
            tile.sums += rows * matmul.sums_stride;
            tile.prefetch += prefetch_share;
        }
    }
}

template void multiply(const MatmulArgs<float>&);
template void multiply(const MatmulArgs<Bfloat16>&);
template void multiply(const MatmulArgs<Float16>&);
