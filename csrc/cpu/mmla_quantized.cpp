// The integer matmul on Arm's USMMLA, in tiles of up to three pairs of rows times one panel.
//
// The unsigned operand comes first, so a vector of sums holds both rows of one column, and then
// both rows of the next.
#if defined(LEVEL_NEON_I8MM)

#include <sys/auxv.h>

#include "mmla.h"
#include "quantized_matrix_unit.h"

namespace {

constexpr Index kPrefetchBytes = 1536;

// In openEuler's LLVM, the scheduling model of its core, HIP09, gives USMMLA four times the cost of
// USDOT, for twice the work.
bool is_kunpeng_920b() {
    constexpr uint64_t kImplementerAndPart = 0xff00fff0, kKunpeng920b = 0x4800d020;
    if (!(getauxval(AT_HWCAP) & HWCAP_CPUID)) return false;
    uint64_t processor;
    asm volatile("mrs %0, midr_el1" : "=r"(processor));
    return (processor & kImplementerAndPart) == kKunpeng920b;
}

// The next address to prefetch, and how far that moves for each line of weights.
struct Prefetch {
    const uint8_t* address;
    Index step;
};

template <WeightFormat F, int Pairs>
INLINE void add_paired_group(Ints (&sums)[Pairs][mmla::kColumnPairs], const uint8_t*& weights,
                             const QuantizedGroup*& x, int last_row, Bytes table, Prefetch& ahead) {
    UNROLLED for (int step = 0; step < kSteps; step += 2) {
        UNROLLED for (int line = 0; line < (has_nibbles(F) ? 1 : 2); line++) {
            __builtin_prefetch(ahead.address);
            ahead.address += ahead.step;
        }
        uint64x2_t held[Pairs];
        UNROLLED for (int pair = 0; pair < Pairs; pair++) {
            const int second = pair + 1 < Pairs ? 2 * pair + 1 : last_row;
            held[pair] = uint64x2_t{load<uint64_t>(x[2 * pair].values + 4 * step),
                                    load<uint64_t>(x[second].values + 4 * step)};
        }
        UNROLLED for (int column = 0; column < mmla::kColumnPairs; column++) {
            const Words streamed =
                mmla::columns(weights_at<F>(weights, column / 2, step, 0, table),
                              weights_at<F>(weights, column / 2, step + 1, 0, table), column);
            // The assembly keeps each sum in its register.
            UNROLLED for (int pair = 0; pair < Pairs; pair++) {
                Ints sum = sums[pair][column];
                asm volatile("usmmla %0.4s, %1.16b, %2.16b"
                             : "+w"(sum)
                             : "w"(streamed), "w"(held[pair]));
                sums[pair][column] = sum;
            }
            if (column % 2) hide_from_optimizer(weights);
        }
        hide_from_optimizer(x);
    }
}

// An odd last row is paired with itself.
template <WeightFormat F, int Pairs>
void multiply_pairs(const QuantizedArgs& args, const Tile& tile, int rows, Prefetch ahead) {
    const Index groups = args.groups(), run = args.groups_per_run(), panel = tile.first_panel;
    const uint8_t* weights = args.values + panel * args.panel_bytes();
    const QuantizedGroup* x = tile.x;
    const Bytes table = table_of<F>(args);
    auto second_of = [&](int pair) { return pair + 1 < Pairs ? 2 * pair + 1 : rows - 1; };
    args.prefetch_outputs(panel, tile.first_row, rows);
    Floats in_memory[Pairs][mmla::kColumnPairs] = {};
    auto* totals = in_memory;

    for (Index group = 0; group < groups; group += run) {
        const QuantizedGroup *first = x,
                             *end = x + std::min(run, groups - group) * TileShape<F>::kRows;
        Ints sums[Pairs][mmla::kColumnPairs];
        UNROLLED for (int pair = 0; pair < Pairs; pair++) {
            const int32_t upper = initial_sum<F>(x[2 * pair].start),
                          lower = initial_sum<F>(x[second_of(pair)].start);
            UNROLLED for (Ints& sum : sums[pair]) sum = Ints{upper, lower, upper, lower};
        }
        do {
            add_paired_group<F>(sums, weights, x, rows - 1, table, ahead);
            weights += kGroupBytes<F>;
            x += TileShape<F>::kRows;
        } while (x < end);

        // Without this barrier, GCC loads the totals early and spills them.
        asm volatile("" : "+r"(totals) : : "memory");
        const Float16* scales = scales_of(args, panel, group);
        Floats input_scales[Pairs];
        UNROLLED for (int pair = 0; pair < Pairs; pair++) {
            const float upper = first[2 * pair].scale, lower = first[second_of(pair)].scale;
            input_scales[pair] = Floats{upper, lower, upper, lower};
        }
        UNROLLED for (int column = 0; column < mmla::kColumnPairs; column++) {
            const auto four = bits_as<Words>(load_floats(scales + column / 2 * kLanes));
            const Floats twice =
                has_nibbles(F) ? bits_as<Floats>(mmla::columns(four, four, column)) : splat(1);
            Floats zeros{};
            if (has_offsets(F)) {
                const auto own = bits_as<Words>(args.zero_points(scales + column / 2 * kLanes));
                zeros = bits_as<Floats>(mmla::columns(own, own, column));
            }
            UNROLLED for (int pair = 0; pair < Pairs; pair++) {
                const int32_t upper = first[2 * pair].start, lower = first[second_of(pair)].start;
                Floats& total = totals[pair][column];
                total = add_run<F>(total, sums[pair][column], twice, input_scales[pair], zeros,
                                   Ints{upper, lower, upper, lower});
            }
        }
    }
    float by_row[2 * Pairs][kPanelRows];
    for (int pair = 0; pair < Pairs; pair++) {
        for (int column = 0; column < mmla::kColumnPairs; column += 2) {
            const Floats low = totals[pair][column], high = totals[pair][column + 1];
            store(by_row[2 * pair] + 2 * column, vuzp1q_f32(low, high));
            store(by_row[2 * pair + 1] + 2 * column, vuzp2q_f32(low, high));
        }
    }
    args.finish(reinterpret_cast<const float*>(by_row), kPanelRows, panel, tile.first_row, rows);
}

}  // namespace

bool matrix_unit_is_faster(Index rows) {
    static const bool is_slow = is_kunpeng_920b();
    return rows >= 2 && !is_slow;
}

template <WeightFormat F>
void multiply_on_matrix_unit(const QuantizedArgs& args, Tile first, Index rows, Index end_panel) {
    constexpr Index kRows = TileShape<F>::kRows;
    static_assert(kRows == 6);
    static constexpr decltype(&multiply_pairs<F, 1>) kernels[] = {
        multiply_pairs<F, 1>, multiply_pairs<F, 2>, multiply_pairs<F, 3>};
    // A single tile streams its panel. Otherwise each prefetches a part of the next panel.
    const Index tiles = divide_up(rows, kRows),
                distance = tiles == 1 ? kPrefetchBytes : args.panel_bytes();
    for (; first.first_panel < end_panel; first.first_panel++) {
        Tile tile = first;
        Prefetch ahead{args.values + tile.first_panel * args.panel_bytes() + distance,
                       divide_up(kCacheLine, tiles)};
        for (Index row = 0; row < rows; row += kRows) {
            const Index height = std::min(kRows, rows - row);
            kernels[(height - 1) / 2](args, tile, height, ahead);
            tile.x += kRows * args.groups();
            tile.first_row += kRows;
            ahead.address += args.panel_bytes() / tiles;
        }
    }
}

INSTANTIATE_MATRIX_UNIT(kInt4);
INSTANTIATE_MATRIX_UNIT(kOffsetInt4);
INSTANTIATE_MATRIX_UNIT(kTable);
INSTANTIATE_MATRIX_UNIT(kInt8);

#endif
