// out = x @ weight.T + bias, on a packed weight or on one for each expert.
#include "grouped_matmul.h"
#include "packed_matmul.h"
#include "tape.h"
#include "thread_pool.h"

namespace {

// A task's left operand and sums stay in the second-level cache while its panels stream by.
constexpr Index kTaskRows = kHasPairDot ? 192 : 96, kTaskPanels = 16;
// Rows converted at a time, which bounds the scratch memory of a long prompt.
constexpr Index kSlabRows = 6 * kTaskRows;

struct LinearArgs {
    FloatData out, x;
    const void* weight;  // of x's type
    FloatData bias;
    Index rows, x_stride, columns, depth;
};

// Rows of x as the matmul reads them: of its type, and padded to an even depth.
template <class T>
struct Slab {
    const Left<T>* left;
    Index stride, first_row, rows;
};

template <class T>
Slab<T> convert_slab(const LinearArgs& args, Index first_row, Index rows) {
    if constexpr (std::is_same_v<Left<T>, T>) {
        constexpr Index kAliasingBytes = 2048;  // rows this far apart compete for cache sets
        if (args.depth % 2 == 0 && (rows == 1 || args.x_stride * sizeof(T) % kAliasingBytes)) {
            const T* x = static_cast<const T*>(args.x.address);
            return {x + first_row * args.x_stride, args.x_stride, first_row, rows};
        }
    }
    thread_local Scratch scratch;
    // Rows that are an odd number of cache lines apart do not compete for cache sets.
    constexpr Index kPerLine = 64 / sizeof(Left<T>);
    Index stride = (divide_up(args.depth + 1, kPerLine) | 1) * kPerLine;
    Left<T>* left = scratch.take<Left<T>>(rows * stride);
    for_each_row(rows, args.depth, [&](Index row) {
        auto* x = static_cast<const T*>(args.x.address) + (first_row + row) * args.x_stride;
        convert(left + row * stride, x, args.depth);
        left[row * stride + args.depth] = {};
    });
    return {left, stride, first_row, rows};
}

template <class T>
void run_task(const LinearArgs& args, const Slab<T>& slab, Index first_row, Index rows,
              Index first_column, Index end_column) {
    thread_local Scratch sums_scratch, panel_scratch;
    constexpr Index kStride = (kTaskPanels + 1) * kPanelRows;
    float* sums = sums_scratch.take((kTaskRows + 1) * kStride);
    const Index depth = round_up(args.depth, 2), panel_size = depth * kPanelRows;
    auto multiply_panels = [&](const T* weight, Index columns, Index first, Index count,
                               Index column) {
        multiply_packed<T>({slab.left + first_row * slab.stride, slab.stride, rows, weight, columns,
                            depth, first, count, sums + column - first_column, kStride});
    };

    const T* weight = static_cast<const T*>(args.weight);
    Index unpacked = std::clamp(rows_in_panels(args.columns, args.depth), first_column, end_column);
    if (unpacked > first_column)
        multiply_panels(weight, args.columns, first_column / kPanelRows,
                        (unpacked - first_column) / kPanelRows, first_column);
    for (; unpacked < end_column; unpacked += kPanelRows) {
        T* panel = panel_scratch.take<T>(panel_size);
        std::fill_n(panel, panel_size, T{});
        for (Index row = 0; row < std::min(kPanelRows, end_column - unpacked); row++)
            put_panel_row(panel, row, weight + (unpacked + row) * args.depth, args.depth);
        multiply_panels(panel, 0, 0, 1, unpacked);  // no columns: it is never compressed
    }

    const Index columns = end_column - first_column;
    float* bias = sums + kTaskRows * kStride;
    if (args.bias) args.bias.read(first_column, bias, columns);
    for (Index row = 0; row < rows; row++) {
        float* result = sums + row * kStride;
        for (Index at = 0; args.bias && at < columns; at += kLanes)
            store(result + at, load<Floats>(result + at) + load<Floats>(bias + at));
        args.out.write((slab.first_row + first_row + row) * args.columns + first_column, result,
                       columns);
    }
}

template <class T>
void multiply_slab(const LinearArgs& args, const Slab<T>& slab) {
    const Index panels = divide_up(args.columns, kPanelRows);
    const Index row_tiles = divide_up(slab.rows, kTileRows),
                row_parts = divide_up(slab.rows, kTaskRows);
    // A whole number of tasks for each thread, so that none idles through the last one.
    const Index strips = divide_up(panels, kStripPanels);
    const Index column_parts =
        std::min(strips, round_up(divide_up(panels, kTaskPanels), thread_count()));
    auto row_at = [&](Index part) {
        return std::min(slab.rows, split_point(row_tiles, row_parts, part) * kTileRows);
    };
    auto column_at = [&](Index part) {
        return std::min(args.columns,
                        split_point(strips, column_parts, part) * kStripPanels * kPanelRows);
    };
    parallel_for(row_parts * column_parts, [&](Index task) {
        Index row_part = task / column_parts, column_part = task % column_parts;
        run_task(args, slab, row_at(row_part), row_at(row_part + 1) - row_at(row_part),
                 column_at(column_part), column_at(column_part + 1));
    });
}

void linear(const LinearArgs& args) {
    with_float_type(args.x.dtype, [&](auto type) {
        using T = decltype(type);
        for (Index row = 0; row < args.rows; row += kSlabRows)
            multiply_slab(args, convert_slab<T>(args, row, std::min(kSlabRows, args.rows - row)));
    });
}

struct GroupedArgs {
    LinearArgs all;  // with the experts' weights end to end
    ExpertCounts groups;
};

void grouped_linear(const GroupedArgs& args) {
    const LinearArgs& all = args.all;
    with_float_type(all.x.dtype, [&](auto type) {
        using T = decltype(type);
        for_each_slab(args.groups, all.rows, kTileRows, kTaskRows, kSlabRows, [&](auto& blocks) {
            const Slab<T> slab = convert_slab<T>(all, blocks[0].first_row, rows_of(blocks));
            auto run = [&](Index number, Index first_panel, Index end_panel) {
                const Block& block = blocks[number];
                LinearArgs own = all;
                own.weight =
                    static_cast<const T*>(all.weight) + block.expert * all.columns * all.depth;
                run_task(own, slab, block.first_row - slab.first_row, block.rows,
                         first_panel * kPanelRows, std::min(all.columns, end_panel * kPanelRows));
            };
            for_each_task(blocks.size(), divide_up(all.columns, kPanelRows), kStripPanels,
                          kTaskPanels, run);
        });
    });
}

}  // namespace

KERNEL(linear, LinearArgs)
KERNEL(grouped_linear, GroupedArgs)
