// The innermost loop of a quantized linear layer: a few rows times a few panels.
//
// Each run of groups is summed exactly, and the runs in order, in float. A token's result therefore
// does not depend on what else is in the batch.
#pragma once

#include "byte_shuffle.h"
#include "quantized.h"

constexpr int kVectorsPerPanel = kPanelRows / kLanes;
constexpr Index kCacheLine = 64;

template <WeightFormat F>
struct TileShape {
    // Usually the registers hold integer sums, and the float totals stay in memory. But VNNI on
    // 512 bits finishes a run faster than the totals could be stored.
    static constexpr bool kHoldsTotals = kLanes == 16 && !kHasShortSums;
    static constexpr int kIntegerSums = kHoldsTotals ? 12 : kSums == 24 ? 24 : 8;
    static constexpr int kRows = kHoldsTotals   ? 6
                                 : kLanes == 16 ? 8
                                                : kIntegerSums / kVectorsPerPanel;

    static constexpr int panels(int rows) {
        return std::clamp(kIntegerSums / (rows * kVectorsPerPanel), 1, 2);
    }
};

// What each of a tile's panels prefetches.
struct TilePrefetch {
    Index offset;  // in bytes from the panel's start
    Index step;    // the bytes to go on by, for each line that is read
    Index scales;  // how many scales ahead
};

struct Tile {
    const QuantizedGroup* x;  // [group][kRows]
    Index first_row, first_panel, panel_step;
    TilePrefetch prefetch;
    const uint8_t* expanded = nullptr;  // its panels from `expand_panels`, if it is to read those
};

// One step's weights in one vector of a panel, given the panel at the start of the group.
template <WeightFormat F>
INLINE Words weights_at(const uint8_t* group, int vector, int step, int pass, Bytes table) {
    Words bytes = load<Words>(group + (has_nibbles(F) ? step / 2 : step) * kStepBytes +
                              vector * sizeof(Words));
    if (F == WeightFormat::kInt8) return kHasSignedDot ? bytes ^ 0x80808080u : bytes;
    bool is_high = has_nibbles(F) ? step % 2 : pass == 0;
    Bytes nibbles = is_high ? high_nibbles(bytes) : low_nibbles(bytes);
    return bits_as<Words>(F == WeightFormat::kTable ? look_up(table, nibbles) : nibbles);
}

template <WeightFormat F>
constexpr Index kGroupBytes = kSteps * kStepBytes / (has_nibbles(F) ? 2 : 1);

template <WeightFormat F>
INLINE Bytes table_of(const QuantizedArgs& args) {
    if (F != WeightFormat::kTable) return Bytes{};
    return load_table(args.table) ^ (kHasSignedDot ? 0 : 128);
}

INLINE const Float16* scales_of(const QuantizedArgs& args, Index panel, Index group) {
    return args.group_scales + panel * args.scales_per_panel() +
           (group >> args.group_shift) * kPanelRows;
}

// `zeros` and `starts` count only for weights with offsets.
template <WeightFormat F>
INLINE Floats add_run(Floats total, Ints integers, Floats weight_scale, Floats input_scale,
                      Floats zeros, Ints starts) {
    Floats sum = __builtin_convertvector(integers, Floats);
    if (has_offsets(F)) sum = multiply_add(zeros, bits_as<Floats>(starts), sum);
    return multiply_add(sum * weight_scale, input_scale, total);
}

// These panels with one byte for each weight. Nibbles become what the dot product takes.
template <WeightFormat F>
const uint8_t* expand_panels(const QuantizedArgs& args, Index first_panel, Index count) {
    const uint8_t* packed = args.values + first_panel * args.panel_bytes();
    if (!has_nibbles(F)) return packed;
    thread_local Scratch scratch;
    const Index groups = count * args.groups();
    uint8_t* bytes = scratch.take<uint8_t>(groups * kSteps * kStepBytes);
    const Bytes table = table_of<F>(args);
    for (Index group = 0; group < groups; group++, packed += kGroupBytes<F>) {
        UNROLLED for (int step = 0; step < kSteps; step++) {
            uint8_t* to = bytes + (group * kSteps + step) * kStepBytes;
            UNROLLED for (int vector = 0; vector < kVectorsPerPanel; vector++)
                store(to + vector * sizeof(Words), weights_at<F>(packed, vector, step, 0, table));
        }
    }
    return bytes;
}

template <WeightFormat F>
INLINE int32_t initial_sum(int32_t start) {
    return has_offsets(F) ? 0 : start;
}

template <WeightFormat F, bool IsExpanded, int Rows, int Vectors>
INLINE void add_group(Ints (&sums)[Rows][Vectors], const uint8_t*& weights, Index panel_stride,
                      const QuantizedGroup*& x, int pass, Bytes table, const uint8_t*& prefetch,
                      Index prefetch_step) {
    UNROLLED for (int step = 0; step < kSteps; step++) {
        if (pass == 0 && (!has_nibbles(F) || step % 2 == 0)) {
            UNROLLED for (int panel = 0; panel < Vectors / kVectorsPerPanel; panel++)
                __builtin_prefetch(prefetch + panel * (panel_stride >> IsExpanded));
            prefetch += prefetch_step;
            hide_from_optimizer(prefetch);
        }
        Words held[Vectors];
        UNROLLED for (int vector = 0; vector < Vectors; vector++) {
            const uint8_t* group = weights + vector / kVectorsPerPanel * panel_stride;
            const int part = vector % kVectorsPerPanel;
            held[vector] = IsExpanded
                               ? load<Words>(group + step * kStepBytes + part * sizeof(Words))
                               : weights_at<F>(group, part, step, pass, table);
        }
        UNROLLED for (int row = 0; row < Rows; row++) {
            Words four = Words{} + load<uint32_t>(x[row].values + 4 * step);
            UNROLLED for (int vector = 0; vector < Vectors; vector++) {
                sums[row][vector] = dot(sums[row][vector], held[vector], four);
            }
        }
        hide_from_optimizer(weights);
        hide_from_optimizer(x);
    }
}

template <WeightFormat F, int Rows, int Panels, bool IsExpanded = false>
void multiply_tile(const QuantizedArgs& args, const Tile& tile) {
    constexpr int kVectors = Panels * kVectorsPerPanel,
                  kPasses = F == WeightFormat::kSplitInt8 ? 2 : 1;
    constexpr int kRows = TileShape<F>::kRows;
    const Index groups = args.groups(), group_shift = args.group_shift, run = args.groups_per_run();
    const Index panel_stride = tile.panel_step * args.panel_bytes() << IsExpanded;
    const Index scale_stride = tile.panel_step * args.scales_per_panel();
    const uint8_t* weights = args.values + tile.first_panel * args.panel_bytes();
    const Float16* scales = args.group_scales + tile.first_panel * args.scales_per_panel();
    const uint8_t* prefetch = weights + tile.prefetch.offset;
    const Index prefetch_step = tile.prefetch.step, scales_ahead = tile.prefetch.scales;
    if (IsExpanded) weights = tile.expanded;
    const QuantizedGroup* x = tile.x;
    const Bytes table = table_of<F>(args);
    UNROLLED for (int panel = 0; panel < Panels; panel++)
        args.prefetch_outputs(tile.first_panel + panel * tile.panel_step, tile.first_row, Rows);
    Floats in_registers[Rows][kVectors], in_memory[Rows][kVectors];
    auto* totals = TileShape<F>::kHoldsTotals ? in_registers : in_memory;
    UNROLLED for (int row = 0; row < Rows; row++) {
        UNROLLED for (Floats& total : totals[row]) total = Floats{};
    }

    for (Index group = 0; group < groups; group += run) {
        const QuantizedGroup *first = x, *end = x + std::min(run, groups - group) * kRows;
        UNROLLED for (int pass = 0; pass < kPasses; pass++) {
            if (pass > 0) {  // a split run is one group
                weights -= kGroupBytes<F>;
                x -= kRows;
            }
            Ints sums[Rows][kVectors];
            UNROLLED for (int row = 0; row < Rows; row++) {
                const int32_t start = pass ? 0 : initial_sum<F>(x[row].start);
                UNROLLED for (Ints& sum : sums[row]) sum = Ints{} + start;
            }
            do {
                add_group<F, IsExpanded>(sums, weights, panel_stride, x, pass, table, prefetch,
                                         prefetch_step);
                weights += kGroupBytes<F> << IsExpanded;
                x += kRows;
            } while (!kHasShortSums && x < end);

            // Without this barrier, GCC loads the totals early and spills them.
            if constexpr (!TileShape<F>::kHoldsTotals) asm volatile("" : "+r"(totals) : : "memory");
            UNROLLED for (int vector = 0; vector < kVectors; vector++) {
                Floats weight_scale = splat(F == WeightFormat::kSplitInt8 && pass == 0 ? 16 : 1);
                Floats zeros{};
                if (has_nibbles(F)) {
                    const Float16* at = scales + vector / kVectorsPerPanel * scale_stride +
                                        (group >> group_shift) * kPanelRows;
                    weight_scale = load_floats(at + vector % kVectorsPerPanel * kLanes);
                    __builtin_prefetch(at + scales_ahead);
                    if (has_offsets(F)) {
                        zeros = args.zero_points(at + vector % kVectorsPerPanel * kLanes);
                        __builtin_prefetch(args.group_offsets + (at - args.group_scales) +
                                           scales_ahead);
                    }
                }
                UNROLLED for (int row = 0; row < Rows; row++) {
                    totals[row][vector] =
                        add_run<F>(totals[row][vector], widen_sums(sums[row][vector]), weight_scale,
                                   splat(x[row - kRows].scale), zeros, Ints{} + first[row].start);
                }
            }
        }
    }
    if constexpr (TileShape<F>::kHoldsTotals) {
        UNROLLED for (int row = 0; row < Rows; row++) {
            UNROLLED for (int at = 0; at < kVectors; at++) in_memory[row][at] = totals[row][at];
        }
    }
    for (int panel = 0; panel < Panels; panel++)
        args.finish(reinterpret_cast<const float*>(in_memory) + panel * kPanelRows,
                    Panels * kPanelRows, tile.first_panel + panel * tile.panel_step, tile.first_row,
                    Rows);
}
