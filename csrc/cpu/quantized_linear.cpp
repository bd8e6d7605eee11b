// A linear layer on quantized weights and int8 activations, split into tiles and tasks.
#include <array>
#include <utility>

#include "quantized_matrix_unit.h"
#include "quantized_tile.h"
#include "tape.h"
#include "thread_pool.h"

namespace {

constexpr Index kTilesPerTask = 32, kSlabRows = 1024;
// A task that streams its weights is long, because each stream starts with a wait for memory.
constexpr Index kTaskPanels = 16, kStreamedTaskPanels = 64;
constexpr Index kTilesToExpand = 4;     // for this many, codes are looked up once and not in each
constexpr Index kPrefetchBytes = 3072;  // the distance in a stream

// The kernel for r rows is entry r - 1. It takes as many panels as fit, up to MaxPanels.
template <WeightFormat F, int MaxPanels, int... Entry>
constexpr auto tile_kernels(std::integer_sequence<int, Entry...>) {
    return std::array{
        &multiply_tile<F, Entry + 1, std::min(MaxPanels, TileShape<F>::panels(Entry + 1))>...};
}

// Multiplies a tile's rows by `count` panels, which may be fewer than the tile's width.
template <WeightFormat F, int MaxPanels>
INLINE void multiply_panels(const QuantizedArgs& args, const Tile& tile, Index rows, Index count) {
    constexpr auto kEntries = std::make_integer_sequence<int, TileShape<F>::kRows>{};
    static constexpr auto wide = tile_kernels<F, MaxPanels>(kEntries);
    static constexpr auto narrow = tile_kernels<F, 1>(kEntries);
    if (count == std::min(MaxPanels, TileShape<F>::panels(rows))) return wide[rows - 1](args, tile);
    for (Tile next = tile; count > 0; count--, next.first_panel += tile.panel_step)
        narrow[rows - 1](args, next);
}

// With few rows, memory is the limit. A tile's panels lie far apart, so each is a long stream.
template <WeightFormat F>
void stream_panels(const QuantizedArgs& args, Tile tile, Index rows, Index end_panel) {
    constexpr int kWidest = TileShape<F>::panels(1);
    const Index width = TileShape<F>::panels(rows), length = (end_panel - tile.first_panel) / width;
    const Index first_left_over = tile.first_panel + length * width;
    tile.panel_step = length;
    tile.prefetch = {kPrefetchBytes, kCacheLine, 16 * kPanelRows};
    for (Index at = 0; at < length; at++, tile.first_panel++)
        multiply_panels<F, kWidest>(args, tile, rows, width);
    tile.first_panel = first_left_over;
    tile.panel_step = 1;
    multiply_panels<F, kWidest>(args, tile, rows, end_panel - first_left_over);
}

// With many rows, the tiles reuse cached panels, and each prefetches a part of the next panels.
template <WeightFormat F>
void reuse_panels(const QuantizedArgs& args, Tile tile, Index rows, Index end_panel) {
    constexpr Index kRows = TileShape<F>::kRows, kWidth = TileShape<F>::panels(kRows);
    // VNNI on 512 bits leaves enough pipes free to look the codes up in every tile.
    constexpr bool kMayExpand = F == WeightFormat::kTable && !TileShape<F>::kHoldsTotals;
    const Index tiles = divide_up(rows, kRows);
    const Index share = args.panel_bytes() / tiles;
    const QuantizedGroup* const x = tile.x;
    const Index first_row = tile.first_row;
    tile.prefetch = {0, divide_up(kCacheLine, tiles), kWidth * args.scales_per_panel()};
    for (; tile.first_panel < end_panel; tile.first_panel += kWidth) {
        const Index count = std::min(kWidth, end_panel - tile.first_panel);
        const bool expands = kMayExpand && tiles >= kTilesToExpand && count == kWidth;
        if (expands) tile.expanded = expand_panels<F>(args, tile.first_panel, kWidth);
        for (Index number = 0; number < tiles; number++) {
            tile.x = x + number * kRows * args.groups();
            tile.first_row = first_row + number * kRows;
            tile.prefetch.offset = kWidth * args.panel_bytes() + number * share;
            const Index height = std::min(kRows, rows - number * kRows);
            if (expands && height == kRows) {
                multiply_tile<F, kRows, kWidth, kMayExpand>(args, tile);
            } else {
                multiply_panels<F, kWidth>(args, tile, height, count);
            }
        }
    }
}

template <WeightFormat F>
void run_task(const QuantizedArgs& args, Tile first, Index rows, Index end_panel) {
    if constexpr (kHasMatrixUnit) {
        if (matrix_unit_is_faster(rows))
            return multiply_on_matrix_unit<F>(args, first, rows, end_panel);
    }
    (rows <= TileShape<F>::kRows ? stream_panels<F> : reuse_panels<F>)(args, first, rows,
                                                                       end_panel);
}

template <WeightFormat F>
void multiply_slab(const QuantizedArgs& args, Index first_row, Index rows) {
    constexpr Index kRows = TileShape<F>::kRows;
    thread_local Scratch scratch;
    const Index groups = args.groups();
    QuantizedGroup* x = scratch.take<QuantizedGroup>(round_up(rows, kRows) * groups);
    for_each_row(rows, 2 * args.depth, [&](Index row) {
        quantize_row(args, F, first_row + row, x + (row - row % kRows) * groups + row % kRows,
                     kRows);
    });

    const Index row_tiles = divide_up(rows, kRows), row_parts = divide_up(row_tiles, kTilesPerTask);
    const Index width = TileShape<F>::panels(std::min(rows, kRows));
    const Index strips = divide_up(args.panels(), width);
    // A whole number of tasks for each thread, so that none idles through the last one.
    const Index task_panels = rows <= kRows ? kStreamedTaskPanels : kTaskPanels;
    const Index column_parts =
        std::min(strips, round_up(divide_up(args.panels(), task_panels), thread_count()));
    auto row_at = [&](Index part) {
        return std::min(rows, split_point(row_tiles, row_parts, part) * kRows);
    };
    auto panel_at = [&](Index part) {
        return std::min(args.panels(), split_point(strips, column_parts, part) * width);
    };
    parallel_for(row_parts * column_parts, [&](Index task) {
        const Index row_part = task / column_parts, column_part = task % column_parts,
                    row = row_at(row_part);
        const Tile tile{x + row * groups, first_row + row, panel_at(column_part), 1, {}};
        run_task<F>(args, tile, row_at(row_part + 1) - row, panel_at(column_part + 1));
    });
}

template <WeightFormat F>
void multiply_blocks(const GroupedQuantizedArgs& args, const std::vector<Block>& blocks) {
    constexpr Index kRows = TileShape<F>::kRows;
    thread_local Scratch scratch, offsets_scratch;
    const Index groups = args.all.groups(), first_row = blocks[0].first_row, rows = rows_of(blocks);
    // Each block begins a tile of its own.
    Index *row_offsets = offsets_scratch.take<Index>(rows), end = 0;
    for (const Block& block : blocks) {
        for (Index row = 0; row < block.rows; row++)
            row_offsets[block.first_row - first_row + row] =
                (end + row - row % kRows) * groups + row % kRows;
        end += round_up(block.rows, kRows);
    }
    QuantizedGroup* x = scratch.take<QuantizedGroup>(end * groups);
    for_each_row(rows, 2 * args.all.depth, [&](Index row) {
        quantize_row(args.for_row(first_row + row, blocks), F, first_row + row,
                     x + row_offsets[row], kRows);
    });

    auto run = [&](Index number, Index first_panel, Index end_panel) {
        const Block& block = blocks[number];
        const Tile tile{
            x + row_offsets[block.first_row - first_row], block.first_row, first_panel, 1, {}};
        run_task<F>(args.of(block.expert), tile, block.rows, end_panel);
    };
    // A strip is as wide as a tile of the blocks' mean height.
    const Index height = divide_up(rows, blocks.size());
    const Index strip = TileShape<F>::panels(std::min(kRows, height));
    const Index task_panels = height <= kRows ? kStreamedTaskPanels : kTaskPanels;
    for_each_task(blocks.size(), args.all.panels(), strip, task_panels, run);
}

// Calls visit with the layer's weight format, as a compile-time constant.
template <class Visit>
void with_weight_format(const QuantizedArgs& args, Visit visit) {
    if (args.table) return visit(std::integral_constant<WeightFormat, WeightFormat::kTable>{});
    if (args.group_offsets)
        return visit(std::integral_constant<WeightFormat, WeightFormat::kOffsetInt4>{});
    if (args.bits == 4) return visit(std::integral_constant<WeightFormat, WeightFormat::kInt4>{});
    if constexpr (kHasShortSums) {
        if (args.input_mode != InputMode::kDynamic)
            return visit(std::integral_constant<WeightFormat, WeightFormat::kSplitInt8>{});
    }
    visit(std::integral_constant<WeightFormat, WeightFormat::kInt8>{});
}

void integer_linear(const QuantizedArgs& args) {
    with_weight_format(args, [&](auto format) {
        for (Index row = 0; row < args.rows; row += kSlabRows)
            multiply_slab<decltype(format)::value>(args, row, std::min(kSlabRows, args.rows - row));
    });
}

void grouped_integer_linear(const GroupedQuantizedArgs& args) {
    with_weight_format(args.all, [&](auto format) {
        constexpr WeightFormat F = decltype(format)::value;
        constexpr Index kRows = TileShape<F>::kRows;
        for_each_slab(args.groups, args.all.rows, kRows, kTilesPerTask * kRows, kSlabRows,
                      [&](auto& blocks) { multiply_blocks<F>(args, blocks); });
    });
}

}  // namespace

KERNEL(integer_linear, QuantizedArgs)
KERNEL(grouped_integer_linear, GroupedQuantizedArgs)
