// LoRA: out += x @ a.T @ b.T, where each row uses the a and b of its own adapter.
//
// Rows are sorted by adapter, so that each run of rows takes two ordinary matmuls: shrink and
// expand.
#include "matmul.h"
#include "tape.h"
#include "thread_pool.h"

namespace {

constexpr Index kBlockRows = 48, kTaskPanels = 16, kTaskColumns = kTaskPanels * kPanelRows;
constexpr Index kSlabRows = 768;  // converted at a time, which bounds the scratch memory

// One term of an adapter, which adds to `width` output columns from `start`. Both matrices are
// whole panels of even depth, stored one group after another.
struct LoRAWeights {
    const void* a;  // of all the slot's terms, stacked
    const void* b;
    Index rank, start, width;  // all 0 in a term that is not used
};

struct LoRAArgs {
    FloatData out;
    Index out_stride;
    const void* x;  // of the weights' type
    Index x_stride;
    const int64_t* ids;  // replaces x for an embedding
    Index rows, depth;
    FloatData weights;  // the buffer that the terms point into
    const LoRAWeights* terms;
    Index terms_per_slot;
    const int32_t* slots;   // by token
    const int32_t* tokens;  // by row; null if each row is a token
    const int64_t* counts;  // of each group's rows; null if there is one group
    Index groups;           // rows after the last group's are left alone
};

struct Row {
    Index slot, group, at;
};

// Sorted rows that use the same adapter and group.
struct Block {
    const LoRAWeights* terms;
    Index group, first, rows, ranks;  // ranks: the rows of a
};

// Some panels of a block's a (shrink) or of one term's b (expand). An expand reads the shrink's
// results from column `low`.
struct Task {
    const Block* block;
    const LoRAWeights* term;
    Index low, column, columns;
};

Index stacked_ranks(const LoRAWeights* terms, Index count) {
    Index ranks = 0;
    for (Index at = 0; at < count; at++) ranks += round_up(terms[at].rank, kPanelRows);
    return ranks;
}

void find_lora_rows(const LoRAArgs& args, std::vector<Row>& rows) {
    rows.clear();
    for (Index at = 0, group = 0, start = 0; at < args.rows; at++) {
        while (args.counts && at >= start + args.counts[group]) {
            start += args.counts[group++];
            if (group == args.groups) return;
        }
        const Index slot = args.slots[args.tokens ? args.tokens[at] : at];
        if (slot >= 0 && args.terms[slot * args.terms_per_slot].rank)
            rows.push_back({slot, group, at});
    }
}

void sort_lora_rows(const LoRAArgs& args, std::vector<Row>& rows) {
    find_lora_rows(args, rows);
    std::sort(rows.begin(), rows.end(), [](const Row& a, const Row& b) {
        return a.group != b.group ? a.group < b.group
               : a.slot != b.slot ? a.slot < b.slot
                                  : a.at < b.at;
    });
}

template <class T>
class Slab {
public:
    Slab(const LoRAArgs& args, const Row* rows, Index count) : args_(args), rows_(rows) {
        thread_local Scratch left_scratch, low_scratch;
        Index max_ranks = 0;
        for (Index at = 0; at < count; at++) {
            const bool extends_block = at && rows[at].slot == rows[at - 1].slot &&
                                       rows[at].group == rows[at - 1].group &&
                                       blocks_.back().rows < kBlockRows;
            if (!extends_block) {
                const LoRAWeights* terms = args.terms + rows[at].slot * args.terms_per_slot;
                const Index ranks = stacked_ranks(terms, args.terms_per_slot);
                blocks_.push_back({terms, rows[at].group, at, 0, ranks});
                max_ranks = std::max(max_ranks, ranks);
            }
            blocks_.back().rows++;
        }
        low_stride_ = padded_stride(max_ranks);
        low_ = low_scratch.take<Left<T>>(count * low_stride_);
        if (args.ids) return;
        left_stride_ = padded_stride(args.depth + 1);
        left_ = left_scratch.take<Left<T>>(count * left_stride_);
        for_each_row(count, args.depth, [&](Index row) {
            auto* x = static_cast<const T*>(args.x) + rows[row].at * args.x_stride;
            convert(left_ + row * left_stride_, x, args.depth);
            left_[row * left_stride_ + args.depth] = {};
        });
    }

    void run() const {
        std::vector<Task> shrinks, expands;
        // With few blocks, as in a decode step, the threads share each a.
        const Index shares = divide_up(thread_count(), blocks_.size());
        for (const Block& block : blocks_) {
            const Index share = round_up(divide_up(block.ranks, shares), kPanelRows);
            split(shrinks, {&block, block.terms, 0, 0, block.ranks}, std::min(share, kTaskColumns));
            for (Index at = 0; at < args_.terms_per_slot; at++) {
                const LoRAWeights* term = block.terms + at;
                split(expands, {&block, term, stacked_ranks(block.terms, at), 0, term->width},
                      kTaskColumns);
            }
        }
        parallel_for(shrinks.size(),
                     [&](Index at) { args_.ids ? look_up(shrinks[at]) : shrink(shrinks[at]); });
        parallel_for(expands.size(), [&](Index at) { expand(expands[at]); });
    }

private:
    static constexpr Index kSumsStride = kTaskColumns + kPanelRows;

    // Rows that are an odd number of cache lines apart do not compete for cache sets.
    static Index padded_stride(Index count) {
        constexpr Index kPerLine = 64 / sizeof(Left<T>);
        return (divide_up(count, kPerLine) | 1) * kPerLine;
    }

    static void split(std::vector<Task>& tasks, Task whole, Index step) {
        for (Index column = 0; column < whole.columns; column += step)
            tasks.push_back({whole.block, whole.term, whole.low, column,
                             std::min(step, whole.columns - column)});
    }

    static float* sums() {
        thread_local Scratch scratch;
        return scratch.take(kBlockRows * kSumsStride);
    }

    const T* a_panels(const Task& task) const {
        const Index first = task.block->group * task.block->ranks + task.column;
        return static_cast<const T*>(task.term->a) + first * round_up(args_.depth, 2);
    }

    void shrink(const Task& task) const {
        const Block& block = *task.block;
        const Index depth = round_up(args_.depth, 2);
        float* low = sums();
        multiply<T>({left_ + block.first * left_stride_, left_stride_, block.rows, a_panels(task),
                     depth * kPanelRows, task.columns / kPanelRows, depth, low, kSumsStride, false,
                     nullptr});
        for (Index row = 0; row < block.rows; row++)
            convert(low_ + (block.first + row) * low_stride_ + task.column, low + row * kSumsStride,
                    task.columns);
    }

    void look_up(const Task& task) const {
        const Block& block = *task.block;
        const Index panel_size = round_up(args_.depth, 2) * kPanelRows;
        const T* panels = a_panels(task);
        T values[kTaskColumns];
        for (Index row = block.first; row < block.first + block.rows; row++) {
            const Index id = args_.ids[rows_[row].at];
            for (Index at = 0; at < task.columns; at++)
                values[at] =
                    panels[at / kPanelRows * panel_size + panel_offset<T>(at % kPanelRows, id)];
            convert(low_ + row * low_stride_ + task.column, values, task.columns);
        }
    }

    void expand(const Task& task) const {
        const Block& block = *task.block;
        const LoRAWeights& term = *task.term;
        const Index depth = round_up(term.rank, 2);
        const Index first = block.group * round_up(term.width, kPanelRows) + task.column;
        float* deltas = sums();
        multiply<T>({low_ + block.first * low_stride_ + task.low, low_stride_, block.rows,
                     static_cast<const T*>(term.b) + first * depth, depth * kPanelRows,
                     divide_up(task.columns, kPanelRows), depth, deltas, kSumsStride, false,
                     nullptr});
        float values[kTaskColumns] = {};
        for (Index row = 0; row < block.rows; row++, deltas += kSumsStride) {
            const Index offset =
                rows_[block.first + row].at * args_.out_stride + term.start + task.column;
            args_.out.read(offset, values, task.columns);
            for (Index at = 0; at < task.columns; at += kLanes)
                store(values + at, load<Floats>(values + at) + load<Floats>(deltas + at));
            args_.out.write(offset, values, task.columns);
        }
    }

    const LoRAArgs& args_;
    const Row* rows_;
    std::vector<Block> blocks_;
    Left<T>*left_ = nullptr, *low_ = nullptr;
    Index left_stride_ = 0, low_stride_ = 0;
};

void add_adapters(const LoRAArgs& args) {
    if (args.ids)
        require_below(args.ids, args.rows, args.depth, "an id is outside the embedding table");
    thread_local std::vector<Row> rows;
    sort_lora_rows(args, rows);
    with_float_type(args.weights.dtype, [&](auto type) {
        for (Index first = 0, count = rows.size(); first < count; first += kSlabRows)
            Slab<decltype(type)>(args, &rows[first], std::min(kSlabRows, count - first)).run();
    });
}

}  // namespace

KERNEL(add_adapters, LoRAArgs)
