#include "product.h"

#include <array>
#include <utility>

#include "pool.h"

namespace {

constexpr int kVectorsPerPanel = kPanelRows / kLanes;
constexpr int kMostPanels = 4;  // streams enough to fill one core's share of memory bandwidth
constexpr Index kPrefetchBytes = 1536;  // ahead, over all the panels that a tile streams

constexpr int panels_per_tile(int rows) {
    return std::clamp(kSums / (rows * kVectorsPerPanel), 1, kMostPanels);
}

template <class T>
struct Tile {
    const Left<T>* left;
    const T* panels;
    float* sums;
    const char* prefetch;
    Index prefetch_step;  // bytes for each pair of depth steps
};

// Vector `vector` of a panel at depth 2n + odd, given the panel at depth 2n.
template <class T>
INLINE auto panel_vector(const T* pair, int vector, int odd) {
    if constexpr (std::is_same_v<T, Bfloat16>) {
        Words both = load<Words>(pair + 2 * vector * kLanes);
        if constexpr (kHasPairDot) {
            return both;
        } else {
            return bits_as<Floats>(odd ? both & 0xffff0000u : both << 16);
        }
    } else {
        return load_floats(pair + odd * kPanelRows + vector * kLanes);
    }
}

[[maybe_unused]] INLINE Words broadcast(const Bfloat16* pair) {
    return Words{} + load<uint32_t>(pair);
}
INLINE Floats broadcast(const float* value) { return splat(*value); }

// A tile takes every register. Left to choose among the forms of the instruction, GCC moves sums
// from one register to another, and then to the stack.
template <class V>
INLINE void accumulate(Floats& sum, V a, V b) {
#if defined(__FMA__) && !defined(EMULATE_SIMD)
    if constexpr (std::is_same_v<V, Floats>) {
        Floats pinned = sum;
        asm volatile("vfmadd231ps %2, %1, %0" : "+v"(pinned) : "v"(a), "v"(b));
        sum = pinned;
        return;
    }
#elif defined(FAMILY_NEON)
    Floats pinned = sum;
    asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(pinned) : "w"(a), "w"(b));
    sum = pinned;
    return;
#endif
    sum = multiply_add(a, b, sum);
}

template <class T, int Rows, int Panels>
void multiply_tile(const Product<T>& product, const Tile<T>& tile) {
    constexpr int kVectors = Panels * kVectorsPerPanel;
    constexpr int kStepsPerPair = std::is_same_v<Left<T>, Bfloat16> ? 1 : 2;
    const Index left_stride = product.left_stride, sums_stride = product.sums_stride;
    const Index prefetch_drift = tile.prefetch_step - 2 * kPanelRows * sizeof(T);
    const Left<T>*left = tile.left, *end = left + product.depth;
    const T* panels[Panels];
    UNROLLED for (int at = 0; at < Panels; at++) panels[at] =
        tile.panels + at * product.panel_stride;
    Index prefetch_offset = tile.prefetch - reinterpret_cast<const char*>(tile.panels);
    float* out = tile.sums;

    // No branch and no early exit here: either makes GCC keep second copies of the sums.
    static constexpr float kZeros[kMostPanels * kPanelRows] = {};
    const float* before = product.accumulate ? out : kZeros;
    const Index before_stride = product.accumulate ? sums_stride : 0;
    Floats sums[Rows][kVectors];
    UNROLLED for (int row = 0; row < Rows; row++) {
        UNROLLED for (int vector = 0; vector < kVectors; vector++) {
            sums[row][vector] = load<Floats>(before + row * before_stride + vector * kLanes);
        }
    }
    do {
        UNROLLED for (const T* panel : panels) {
            __builtin_prefetch(reinterpret_cast<const char*>(panel) + prefetch_offset);
        }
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
            forget(left);
            UNROLLED for (const T*& panel : panels) forget(panel);
        }
        UNROLLED for (const T*& panel : panels) panel += 2 * kPanelRows;
        prefetch_offset += prefetch_drift;
    } while (left < end);
    UNROLLED for (int row = 0; row < Rows; row++) {
        UNROLLED for (int vector = 0; vector < kVectors; vector++) {
            store(out + row * sums_stride + vector * kLanes, sums[row][vector]);
        }
    }
}

// Entry (rows - 1) * kMostPanels + panels - 1. Shapes that would not fit the registers are never
// asked for, and repeat a smaller one.
template <class T, int... Entry>
constexpr auto tile_kernels(std::integer_sequence<int, Entry...>) {
    return std::array{&multiply_tile<T, Entry / kMostPanels + 1,
                                     std::min(Entry % kMostPanels + 1,
                                              panels_per_tile(Entry / kMostPanels + 1))>...};
}

}  // namespace

template <class T>
void multiply(const Product<T>& product) {
    static constexpr auto kernels =
        tile_kernels<T>(std::make_integer_sequence<int, kTileRows * kMostPanels>{});
    constexpr Index kPairBytes = 2 * kPanelRows * sizeof(T);
    const Index row_tiles = divide_up(product.rows, kTileRows);
    const Index groups =
        divide_up(product.panel_count, panels_per_tile(divide_up(product.rows, row_tiles)));
    const Index short_rows = product.rows / row_tiles, tall_tiles = product.rows % row_tiles;
    const Index prefetch_step = divide_up(kPairBytes, row_tiles);
    // One tile over long panels streams them. Otherwise the tiles share out fetching the next
    // group's, so that memory is busy all the while that they compute.
    const bool streams = row_tiles == 1 && product.depth > 256;
    const Index prefetch_share = product.depth / 2 * kPairBytes / row_tiles;

    for (Index group = 0, first = 0, end; group < groups; group++, first = end) {
        end = split_point(product.panel_count, groups, group + 1);
        Tile<T> tile{product.left, product.panels + first * product.panel_stride,
                     product.sums + first * kPanelRows, nullptr, prefetch_step};
        const T* next =
            group + 1 < groups ? product.panels + end * product.panel_stride : product.upcoming;
        tile.prefetch = !streams && next ? reinterpret_cast<const char*>(next)
                                         : reinterpret_cast<const char*>(tile.panels) +
                                               kPrefetchBytes / (end - first);
        for (Index number = 0; number < row_tiles; number++) {
            Index rows = short_rows + (number < tall_tiles);
            kernels[(rows - 1) * kMostPanels + end - first - 1](product, tile);
            tile.left += rows * product.left_stride;
            tile.sums += rows * product.sums_stride;
            tile.prefetch += prefetch_share;
        }
    }
}

template void multiply(const Product<float>&);
template void multiply(const Product<Bfloat16>&);
template void multiply(const Product<Float16>&);
template void multiply(const Product<int8_t>&);
