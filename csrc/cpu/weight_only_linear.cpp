// A linear layer on quantized weights and float activations. They are dequantized block by block.
#include "matmul.h"
#include "quantized_tile.h"
#include "tape.h"
#include "thread_pool.h"

namespace {

// A block of floats stays in the first-level cache.
constexpr Index kBlockPanels = 3, kBlockGroups = 4;
constexpr Index kPanelFloats = kBlockGroups * kGroup * kPanelRows;
constexpr Index kTaskRows = 96, kSlabRows = 8 * kTaskRows;

template <WeightFormat F>
void dequantize_group(const QuantizedArgs& args, Index panel, Index group, float* to) {
    const uint8_t* from = args.values + panel * args.panel_bytes() + group * kGroupBytes<F>;
    const Bytes table = F == WeightFormat::kTable ? load_table(args.table) ^ 128 : Bytes{};
    const Index first = panel * args.scales_per_panel() + (group >> args.group_shift) * kPanelRows;
    for (Index column = 0; column < kPanelRows; column += kLanes) {
        const Floats scale = load_floats(args.group_scales + first + column);
        Floats zero = splat(multiplies_bytes(F) ? 128 : 8);
        if (args.group_offsets) zero += load_floats(args.group_offsets + first + column);
        const Floats offset = -zero * scale;
        UNROLLED for (int at = 0; at < kGroup; at++) {
            const uint8_t* lanes = from + at / (has_nibbles(F) ? 8 : 4) * kStepBytes + 4 * column;
            if (at % 4 == 0) __builtin_prefetch(lanes + kBlockGroups * kGroupBytes<F>);
            const Words bytes = has_nibbles(F)
                                    ? weights_at<F>(from, column / kLanes, at / 4, 0, table)
                                    : load<Words>(lanes);
            Ints value = bits_as<Ints>(bytes >> at % 4 * 8 & 255);
            store(to + at * kPanelRows + column,
                  multiply_add(__builtin_convertvector(value, Floats), scale, offset));
        }
    }
}

void run_task(const QuantizedArgs& args, const float* x, Index stride, Index first_row, Index rows,
              Index first_panel) {
    thread_local Scratch block_scratch, sums_scratch;
    constexpr Index kSumsStride = kBlockPanels * kPanelRows;
    float* block = block_scratch.take(kBlockPanels * kPanelFloats);
    float* sums = sums_scratch.take(kTaskRows * kSumsStride);
    const Index panels = std::min(kBlockPanels, args.panels() - first_panel);
    const auto dequantize = args.table       ? dequantize_group<WeightFormat::kTable>
                            : args.bits == 4 ? dequantize_group<WeightFormat::kInt4>
                                             : dequantize_group<WeightFormat::kInt8>;
    for (Index first = 0; first < args.groups(); first += kBlockGroups) {
        const Index groups = std::min(kBlockGroups, args.groups() - first);
        for (Index panel = 0; panel < panels; panel++) {
            for (Index group = 0; group < groups; group++)
                dequantize(args, first_panel + panel, first + group,
                           block + panel * kPanelFloats + group * kGroup * kPanelRows);
        }
        multiply<float>({x + first * kGroup, stride, rows, block, kPanelFloats, panels,
                         groups * kGroup, sums, kSumsStride, first > 0, nullptr});
    }
    for (Index panel = 0; panel < panels; panel++)
        args.finish(sums + panel * kPanelRows, kSumsStride, first_panel + panel, first_row, rows);
}

void grouped_widening_linear(const GroupedQuantizedArgs& args) {
    thread_local Scratch scratch;
    const QuantizedArgs& all = args.all;
    // Rows that are an odd number of cache lines apart do not compete for cache sets.
    const Index stride = all.groups() * kGroup + 16;
    for_each_slab(args.groups, all.rows, kTileRows, kTaskRows, kSlabRows, [&](auto& blocks) {
        const Index first = blocks[0].first_row;
        float* x = scratch.take(rows_of(blocks) * stride);
        for_each_row(rows_of(blocks), all.depth, [&](Index row) {
            args.for_row(first + row, blocks).read_row(first + row, x + row * stride);
        });
        auto run = [&](Index number, Index first_panel, Index) {
            const Block& block = blocks[number];
            run_task(args.of(block.expert), x + (block.first_row - first) * stride, stride,
                     block.first_row, block.rows, first_panel);
        };
        for_each_task(blocks.size(), all.panels(), kBlockPanels, kBlockPanels, run);
    });
}

void widening_linear(const QuantizedArgs& args) {
    grouped_widening_linear({args, {&args.rows, 1}});
}

}  // namespace

KERNEL(widening_linear, QuantizedArgs)
KERNEL(grouped_widening_linear, GroupedQuantizedArgs)
