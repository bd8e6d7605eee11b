// The integer matmul on AMX. Two groups of an int8 panel are a tile as they lie.
#if defined(LEVEL_AMX)

#include "amx.h"
#include "quantized_matrix_unit.h"
#include "thread_pool.h"

namespace {

constexpr Index kWidth = 2, kColumns = kWidth * kPanelRows;

// A task's activations. A tile needs each row's values in one piece.
struct Activations {
    struct Run {
        float scale;
        int32_t start;
    };
    const int8_t* values;
    const Run* runs;  // [run][row]
    Index stride, rows;
};

// Up to 32 rows times one or two panels of bytes.
struct RowBlock {
    const uint8_t* weights;
    Index first_panel, row, rows, first_output_row;
    const uint8_t* next_weights;  // to prefetch, `next_weights_step` bytes for each group
    Index next_weights_step;
};

// One instruction takes two groups, unless a run or the row could end between them.
Index groups_per_tile(const QuantizedArgs& args) {
    return args.groups_per_run() % 2 || args.groups() % 2 ? 1 : 2;
}

template <WeightFormat F>
Activations gather(const QuantizedArgs& args, const QuantizedGroup* x, Index rows) {
    constexpr Index kRows = TileShape<F>::kRows;
    thread_local Scratch values_scratch, runs_scratch;
    const Index groups = args.groups(), run = args.groups_per_run();
    // Rows that are an odd number of cache lines apart do not compete for cache sets.
    const Index stride = (divide_up(groups * kGroup, kCacheLine) | 1) * kCacheLine;
    auto* values = values_scratch.take<int8_t>(rows * stride);
    auto* runs = runs_scratch.take<Activations::Run>(divide_up(groups, run) * rows);
    for (Index row = 0; row < rows; row++) {
        const QuantizedGroup* own = x + (row - row % kRows) * groups + row % kRows;
        for (Index group = 0; group < groups; group++)
            std::memcpy(values + row * stride + group * kGroup, own[group * kRows].values, kGroup);
        for (Index group = 0, at = row; group < groups; group += run, at += rows)
            runs[at] = {own[group * kRows].scale, own[group * kRows].start};
    }
    return {values, runs, stride, rows};
}

template <WeightFormat F, int Halves, int Panels>
void multiply_block(const QuantizedArgs& args, const Activations& x, const RowBlock& block) {
    const Index groups = args.groups(), run = args.groups_per_run(), step = groups_per_tile(args);
    const Index rows = block.rows, panel_stride = groups * kSteps * kStepBytes;
    const int8_t* left = x.values + block.row * x.stride;
    const Activations::Run* runs = x.runs + block.row;
    const uint8_t *next_weights = block.next_weights, *prefetch_end = next_weights;
    alignas(64) int32_t sums[Halves * amx::kRows][kColumns];
    alignas(64) float totals[Halves * amx::kRows][kColumns] = {};

    auto add_to_totals = [&](Index group) {
        Floats weight_scales[Panels], zeros[Panels];
        UNROLLED for (int panel = 0; panel < Panels; panel++) {
            const Float16* scales = scales_of(args, block.first_panel + panel, group);
            weight_scales[panel] = has_nibbles(F) ? load_floats(scales) : splat(1);
            zeros[panel] = has_offsets(F) ? args.zero_points(scales) : Floats{};
        }
        for (Index row = 0; row < rows; row++) {
            const auto [scale, start] = runs[row];
            UNROLLED for (int panel = 0; panel < Panels; panel++) {
                const Ints sum = load<Ints>(sums[row] + panel * kPanelRows) + initial_sum<F>(start);
                float* total = totals[row] + panel * kPanelRows;
                store(total, add_run<F>(load<Floats>(total), sum, weight_scales[panel],
                                        splat(scale), zeros[panel], Ints{} + start));
            }
        }
        runs += x.rows;
    };
    for (Index first = 0; first < groups; first += run) {
        amx::for_each_sum<Halves, Panels>(
            [](auto half, auto panel) { amx::zero<amx::sum_tile(half, panel)>(); });
        for (Index group = first; group < std::min(first + run, groups); group += step) {
            for (prefetch_end += step * block.next_weights_step; next_weights < prefetch_end;
                 next_weights += kCacheLine)
                __builtin_prefetch(next_weights, 0, 2);
            amx::add_products<Halves, Panels>(left + group * kGroup, x.stride,
                                              block.weights + group * kSteps * kStepBytes,
                                              panel_stride);
        }
        if (first > 0) add_to_totals(first - run);  // while the tiles are busy with this run
        amx::for_each_sum<Halves, Panels>([&](auto half, auto panel) {
            amx::store<amx::sum_tile(half, panel)>(sums[half * amx::kRows] + panel * kPanelRows,
                                                   kColumns);
        });
    }
    add_to_totals((groups - 1) / run * run);
    for (int panel = 0; panel < Panels; panel++)
        args.finish(totals[0] + panel * kPanelRows, kColumns, block.first_panel + panel,
                    block.first_output_row, rows);
}

}  // namespace

// With fewer rows, VNNI keeps up with memory.
bool matrix_unit_is_faster(Index rows) { return rows > 8; }

template <WeightFormat F>
void multiply_on_matrix_unit(const QuantizedArgs& args, Tile first, Index rows, Index end_panel) {
    static constexpr decltype(&multiply_block<F, 1, 1>) kernels[2][kWidth] = {
        {multiply_block<F, 1, 1>, multiply_block<F, 1, 2>},
        {multiply_block<F, 2, 1>, multiply_block<F, 2, 2>}};
    const Activations x = gather<F>(args, first.x, rows);
    // Blocks of one height share a configuration of the tiles. The last may repeat a few rows.
    const Index blocks = divide_up(rows, amx::kBlockRows), height = divide_up(rows, blocks);
    const Index share = kWidth * args.panel_bytes() / blocks;
    amx::configure(height, groups_per_tile(args) * kGroup);
    for (Index panel = first.first_panel; panel < end_panel; panel += kWidth) {
        const Index count = std::min(kWidth, end_panel - panel);
        const uint8_t* weights = expand_panels<F>(args, panel, count);
        for (Index number = 0; number < blocks; number++) {
            const Index row = std::min(number * height, rows - height);
            const RowBlock block{
                weights,
                panel,
                row,
                height,
                first.first_row + row,
                args.values + (panel + kWidth) * args.panel_bytes() + number * share,
                divide_up(share, args.groups())};
            kernels[height > amx::kRows][count - 1](args, x, block);
        }
    }
}

INSTANTIATE_MATRIX_UNIT(kInt4);
INSTANTIATE_MATRIX_UNIT(kOffsetInt4);
INSTANTIATE_MATRIX_UNIT(kTable);
INSTANTIATE_MATRIX_UNIT(kInt8);

#endif
