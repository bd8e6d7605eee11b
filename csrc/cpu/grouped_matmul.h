// Splits a grouped matmul into tasks. Each expert multiplies its own run of sorted rows.
#pragma once

#include <vector>

#include "thread_pool.h"

struct ExpertCounts {
    const int64_t* counts;  // of each expert's rows
    Index experts;
};

// Rows of one expert that a task takes together.
struct Block {
    Index expert, first_row, rows;
};

// Calls body(blocks) for each slab: consecutive blocks, which one job converts and the next
// multiplies. A decode step is one slab, so all threads stream the chosen experts in parallel.
template <class Body>
void for_each_slab(const ExpertCounts& groups, Index total_rows, Index tile_rows, Index block_rows,
                   Index slab_rows, const Body& body) {
    thread_local std::vector<Block> kept;
    std::vector<Block>& blocks = kept;
    blocks.clear();
    for (Index expert = 0, first = 0; expert < groups.experts; first += groups.counts[expert++]) {
        const Index count = groups.counts[expert];
        if (count < 0 || count > total_rows - first)
            throw std::out_of_range("an expert's row is outside the sorted rows");
        const Index tiles = divide_up(count, tile_rows), parts = divide_up(count, block_rows);
        for (Index part = 0, start = 0, end; part < parts; part++, start = end) {
            end = std::min(count, split_point(tiles, parts, part + 1) * tile_rows);
            if (!blocks.empty() && first + end - blocks[0].first_row > slab_rows) {
                body(blocks);
                blocks.clear();
            }
            blocks.push_back({expert, first + start, end - start});
        }
    }
    if (!blocks.empty()) body(blocks);
}

inline Index rows_of(const std::vector<Block>& blocks) {
    return blocks.back().first_row + blocks.back().rows - blocks[0].first_row;
}

// Calls body(block index, first panel, end panel) on the threads. A task takes whole strips of
// panels, as many as still leave several tasks for each thread.
template <class Body>
void for_each_task(Index blocks, Index panels, Index strip, Index task_panels, const Body& body) {
    constexpr Index kTasksPerThread = 4;
    const Index strips = divide_up(panels, strip);
    const Index parts =
        std::min(strips, std::max(divide_up(strips, task_panels / strip),
                                  divide_up(kTasksPerThread * thread_count(), blocks)));
    auto panel_at = [&](Index part) {
        return std::min(panels, split_point(strips, parts, part) * strip);
    };
    parallel_for(blocks * parts, [&](Index task) {
        body(task / parts, panel_at(task % parts), panel_at(task % parts + 1));
    });
}
