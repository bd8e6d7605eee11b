// Quantized weights, as backends/cpu/quant.py packs them, and a linear layer's arguments.
//
// Columns are padded to whole panels and the depth to whole groups. A panel's group is 8 steps of
// 64 bytes: in step s, byte 4c + b is column c's weight at depth 4s + b, plus 128. With 4 bits,
// 8 is added, and steps 2s and 2s + 1 share their bytes as the low and the high nibbles.
#pragma once

#include "byte_dot.h"
#include "grouped_matmul.h"
#include "panel.h"

constexpr Index kGroup = 32, kSteps = kGroup / 4, kStepBytes = 4 * kPanelRows;

// How activations are quantized. Numbered as `input_mode` in backends/cpu/quant.py.
enum class InputMode : Index { kNone, kStatic, kPerToken, kDynamic };

struct QuantizedArgs {
    FloatData out, x;
    Index rows, x_stride;
    const uint8_t* values;
    const Float16* group_scales;   // [panel][group >> group_shift][column], on top of `scales`
    const Float16* group_offsets;  // the same layout; subtracted from weights; may be null
    const float *scales, *bias;    // for each column
    const int32_t* input_order;    // the input at each depth, or -1 for a zero; may be null
    const int8_t* table;           // the 16 values that 4-bit codes stand for; null for int4
    Index columns, depth, inputs, bits, group_shift;
    InputMode input_mode;
    double input_scale, input_offset;  // if static; the bias makes up for the offset

    Index panels() const { return divide_up(columns, kPanelRows); }
    Index groups() const { return divide_up(depth, kGroup); }
    Index panel_bytes() const { return groups() * bits * kStepBytes; }
    Index scales_per_panel() const { return (((groups() - 1) >> group_shift) + 1) * kPanelRows; }

    // Reads a row of x in the order of the weights, and pads it to whole groups.
    void read_row(Index row, float* to) const;

    // What a weight of 4 bits holds where it stands for zero, given the place of its scale.
    INLINE Floats zero_points(const Float16* scales_at) const {
        return load_floats(group_offsets + (scales_at - group_scales)) + 8;
    }

    // A run of groups shares its scales, and is summed in integers. Converting the sums to float
    // costs as much as a third of a group's multiplications. But dynamic runs of four groups
    // would add over 1% to perplexity.
    Index groups_per_run() const {
        if (kHasShortSums) return 1;
        const Index longest = input_mode == InputMode::kDynamic ? 1 : 10;  // as powers of two
        return Index{1} << std::min(group_shift, longest);
    }

    // Prefetches what `finish` reads and writes. Each row's outputs lie in a different cache line.
    // GCC would drop a call of this as having no effect.
    INLINE void prefetch_outputs(Index panel, Index first_row, Index count) const {
        __builtin_prefetch(scales + panel * kPanelRows);
        __builtin_prefetch(bias + panel * kPanelRows);
        const Index size = out.dtype == Dtype::kFloat32 ? 4 : 2;
        const char* at =
            static_cast<char*>(out.address) + (first_row * columns + panel * kPanelRows) * size;
        for (Index row = 0; row < count; row++) __builtin_prefetch(at + row * columns * size, 1, 2);
    }

    // Scales one panel's sums, and writes them to these rows of the output.
    void finish(const float* sums, Index stride, Index panel, Index first_row, Index count) const {
        const Index column = panel * kPanelRows, width = columns;
        const float *own_scales = scales + column, *own_bias = bias + column;
        auto write_row = [=](auto* to, const float* from) {
            for (Index at = 0; at < kPanelRows; at += kLanes)
                store_floats(to + at,
                             multiply_add(load<Floats>(from + at), load<Floats>(own_scales + at),
                                          load<Floats>(own_bias + at)));
        };
        with_float_type(out.dtype, [&](auto type) {
            auto* to = static_cast<decltype(type)*>(out.address) + first_row * width + column;
            if (column + kPanelRows <= width) {
                for (Index row = 0; row < count; row++)
                    write_row(to + row * width, sums + row * stride);
                return;
            }
            for (Index row = 0; row < count; row++) {
                decltype(type) whole[kPanelRows];
                write_row(whole, sums + row * stride);
                std::copy_n(whole, width - column, to + row * width);
            }
        });
    }
};

// Every array holds the experts' parts end to end.
struct GroupedQuantizedArgs {
    QuantizedArgs all;
    ExpertCounts groups;

    QuantizedArgs of(Index expert) const {
        QuantizedArgs own = all;
        const Index panels = expert * all.panels();
        own.values += panels * all.panel_bytes();
        own.group_scales += panels * all.scales_per_panel();
        if (own.group_offsets) own.group_offsets += panels * all.scales_per_panel();
        if (own.input_order) own.input_order += expert * all.depth;
        own.scales += panels * kPanelRows;
        own.bias += panels * kPanelRows;
        return own;
    }

    // The arguments by which to read a row of x. Only their `input_order` depends on the expert.
    QuantizedArgs for_row(Index row, const std::vector<Block>& blocks) const {
        if (!all.input_order) return all;
        auto is_before = [&](const Block& block) { return block.first_row + block.rows <= row; };
        return of(std::partition_point(blocks.begin(), blocks.end(), is_before)->expert);
    }
};

// One quantized group of a token's activations.
struct QuantizedGroup {
    int8_t values[kGroup];
    float scale;
    // Set in a run's first group: the initial sum, which cancels the weights' added 128 or 8. For
    // weights with offsets, it has the bits of a float instead: minus the sum of the run's values.
    int32_t start;
};

// How the matmul reads its weights.
enum class WeightFormat {
    kInt4,
    kOffsetInt4,  // with a zero point for each group
    kTable,       // 4-bit codes, which are looked up to give int8
    kInt8,
    kSplitInt8,  // as two nibbles in turn, so that 16-bit sums cannot overflow
};

constexpr bool has_nibbles(WeightFormat format) {
    return format != WeightFormat::kInt8 && format != WeightFormat::kSplitInt8;
}

constexpr bool has_offsets(WeightFormat format) { return format == WeightFormat::kOffsetInt4; }

// Whether the dot product gets weights of 8 bits, and not of 4.
constexpr bool multiplies_bytes(WeightFormat format) {
    return format == WeightFormat::kInt8 || format == WeightFormat::kTable;
}

// Quantizes one row of x, and writes its groups `stride` apart.
void quantize_row(const QuantizedArgs& args, WeightFormat format, Index row, QuantizedGroup* to,
                  Index stride);
