// Attention over a paged cache, with an online softmax that never builds the score matrix.
//
// Keys are taken in tiles, and tiles in partitions whose results are merged in order. Both lie at
// fixed positions, so neither chunking a prompt nor sharing out the partitions changes a rounding.
//
// An int8 cache's scales are applied to the queries and to the results.
#include "matmul.h"
#include "paged_cache.h"
#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

constexpr Index kKeysPerTile = 64, kKeysPerPartition = 512;
// The scores of one pass stay in the first-level cache, beside the tile.
constexpr Index kRowsPerTask = 192, kRowsPerPass = 48;

struct AttendArgs {
    Cache cache;
    void* out;
    const void* query;
    Index query_stride, tokens, heads;
    const int32_t *query_start_loc, *seq_lens, *block_table;
    Index requests, block_table_stride;
    double scale, soft_cap;     // 0: no cap
    Index window;               // 0: none
    const float* alibi_slopes;  // ALiBi, one for each head; may be null
    Index lookahead;            // the later keys that a token sees; 0 if causal
    FloatData sinks;            // one for each head; may be null, and is with an int8 cache
    const int32_t* lookaheads;  // more later keys, for each token; may be null

    Index heads_per_kv() const { return heads / cache.kv_heads; }
    Index later_keys(Index token) const {
        return lookahead + (lookaheads ? std::max(0, lookaheads[token]) : 0);
    }
    Index oldest_key(Index position) const {
        return window ? std::max<Index>(0, position - window + 1) : 0;
    }
};

// Consecutive query tokens of one request, and the keys that any of them sees.
struct Span {
    Index request, first_token, tokens, first_position, first_key, end_key;
    // Where its partitions' results go, in floats, if each partition is a task. Else -1.
    Index partials;

    Index cost() const { return tokens * (end_key - first_key); }
    Index first_tile(Index partition) const {
        return std::max((first_partition() + partition) * kKeysPerPartition,
                        first_key / kKeysPerTile * kKeysPerTile);
    }
    Index first_partition() const { return first_key / kKeysPerPartition; }
    Index partitions() const { return divide_up(end_key, kKeysPerPartition) - first_partition(); }
};

// For each row, the softmax over some of the keys, before it is normalised.
struct Partial {
    float* floats;
    Index width;

    static Index size(Index rows, Index width) { return rows * (width + 2 * kLanes); }
    Index stride() const { return size(1, width); }
    float* sums(Index row) const { return floats + row * stride(); }
    float* totals(Index row) const { return sums(row) + width; }  // one for each lane
    float& max(Index row) const { return totals(row)[kLanes]; }

    void clear(Index rows) const {
        std::fill_n(floats, size(rows, width), 0.0f);
        for (Index row = 0; row < rows; row++) max(row) = std::numeric_limits<float>::lowest();
    }

    void scale(Index row, Floats factor) const {
        for (float *at = sums(row), *end = at + width + kLanes; at < end; at += kLanes)
            store(at, load<Floats>(at) * factor);
    }

    void raise_max(Index row, float to) const {
        if (!(to > max(row))) return;
        scale(row, power_of_two(splat(max(row) - to)));
        max(row) = to;
    }

    void merge(const Partial& other, Index rows) const {
        for (Index row = 0; row < rows; row++) {
            raise_max(row, other.max(row));
            const Floats factor = power_of_two(splat(other.max(row) - max(row)));
            for (Index at = 0; at < width + kLanes; at += kLanes)
                store(sums(row) + at, multiply_add(load<Floats>(other.sums(row) + at), factor,
                                                   load<Floats>(sums(row) + at)));
        }
    }
};

// The keys and the values of one KV head, from a multiple of 16 tokens to the end of their block.
template <class Stored>
struct Pages {
    const Stored *keys, *values;

    static Pages at(const AttendArgs& args, const Span& span, Index kv_head, Index key) {
        const Cache& cache = args.cache;
        const int32_t* blocks = args.block_table + span.request * args.block_table_stride;
        const Index page = cache.page(blocks[key / cache.block_size], kv_head);
        const Index slot = key % cache.block_size;
        return {static_cast<const Stored*>(cache.keys.address) + page + slot * cache.padded_head(),
                static_cast<const Stored*>(cache.values) + page + slot * kPanelRows};
    }
};

// Attention for one span and one KV head. A row is one token's query in one query head.
// A is the activations' type, and Stored the cache's.
template <class A, class Stored>
class Task {
public:
    // `after` is what this thread will probably read next.
    Task(const AttendArgs& args, const Span& span, Index kv_head, Pages<Stored> after = {})
        : args_(args),
          span_(span),
          after_(after),
          kv_head_(kv_head),
          heads_per_kv_(args.heads_per_kv()),
          rows_(span.tokens * heads_per_kv_),
          width_(args.cache.padded_head()) {}

    void attend_to_all() {
        thread_local Scratch scratch;
        const Index size = Partial::size(rows_, width_);
        const Partial all{scratch.take(2 * size), width_}, next{all.floats + size, width_};
        start();
        attend_to(0, all);
        for (Index partition = 1; partition < span_.partitions(); partition++) {
            attend_to(partition, next);
            all.merge(next, rows_);
        }
        finish(all);
    }

    void attend_to_one(Index partition, float* partials) {
        start();
        attend_to(partition, partial(partition, partials));
    }

    void merge_partitions(float* partials) {
        const Partial all = partial(0, partials);
        for (Index partition = 1; partition < span_.partitions(); partition++)
            all.merge(partial(partition, partials), rows_);
        finish(all);
    }

private:
    static constexpr bool kIsQuantized = std::is_same_v<Stored, int8_t>;
    using T = std::conditional_t<kIsQuantized, float, Stored>;

    struct Tile {
        Pages<T> own, next;  // the next is prefetched
        Index values_stride;
    };

    Partial partial(Index partition, float* partials) const {
        const Index number = kv_head_ * span_.partitions() + partition;
        return {partials + span_.partials + number * Partial::size(rows_, width_), width_};
    }

    Index offset_of(Index row, Index token_stride) const {
        Index head = kv_head_ * heads_per_kv_ + row % heads_per_kv_;
        return (span_.first_token + row / heads_per_kv_) * token_stride +
               head * args_.cache.head_size;
    }

    Index position_of(Index row) const { return span_.first_position + row / heads_per_kv_; }
    Index newest_key(Index row) const {
        const Index token = span_.first_token + row / heads_per_kv_;
        return std::min(position_of(row) + args_.later_keys(token), span_.end_key - 1);
    }

    void start() {
        thread_local Scratch queries, keys, values, scores, weights, shifts;
        queries_ = queries.take<Left<T>>(rows_ * width_);
        keys_ = keys.take<T>(kKeysPerTile * width_);
        values_ = values.take<T>(kKeysPerTile * width_);
        scores_ = scores.take(kRowsPerPass * kKeysPerTile);
        weights_ = weights.take<Left<T>>(kRowsPerPass * kKeysPerTile);
        shifts_ = shifts.take(rows_);
        std::fill_n(queries_, rows_ * width_, Left<T>{});
        for (Index row = 0; row < rows_; row++) {
            auto* query = static_cast<const A*>(args_.query) + offset_of(row, args_.query_stride);
            convert(queries_ + row * width_, query, args_.cache.head_size);
            shifts_[row] = 0;
            if constexpr (kIsQuantized) apply_key_scales(row);
        }
    }

    void attend_to(Index partition, const Partial& result) {
        const Index end = std::min(span_.end_key, span_.first_tile(partition + 1));
        const Index task_end = span_.partials < 0 ? span_.end_key : end;
        result.clear(rows_);
        for (Index key = span_.first_tile(partition); key < end; key += kKeysPerTile) {
            const Index next = key + kKeysPerTile;
            const Tile tile = find_tile(key, next < task_end ? cached(next) : after_);
            for (Index row = 0; row < rows_; row += kRowsPerPass)
                add_tile(tile, key, row, std::min(kRowsPerPass, rows_ - row), result);
        }
    }

    // A tile is read where it lies, unless it spans blocks or needs changes.
    Tile find_tile(Index first, Pages<Stored> next) {
        const Index block_size = args_.cache.block_size;
        if constexpr (!kIsQuantized) {
            const bool ends_in_a_pair = std::min(kKeysPerTile, span_.end_key - first) % 2 == 0;
            if (block_size % kKeysPerTile == 0 && first >= span_.first_key && ends_in_a_pair)
                return {cached(first), next, kPanelRows * block_size};
        }
        gather_tile(first, next);
        return {{keys_, values_}, {}, kPanelRows * kKeysPerTile};
    }

    Pages<Stored> cached(Index key) const { return Pages<Stored>::at(args_, span_, kv_head_, key); }

    // Copies 16 steps of depth of a panel, and prefetches those of the next tile.
    static INLINE void copy_square(T* to, const Stored* from, const Stored* next) {
        constexpr Index kPerLine = 64 / sizeof(Stored);
        UNROLLED for (Index at = 0; at < kPanelRows * kPanelRows; at += kPerLine) {
            __builtin_prefetch(next + at, 0, 2);
            convert(to + at, from + at, kPerLine);
        }
    }

    // Copies a tile out of its blocks. The slots that the span does not see may hold stale
    // infinities, which even a zero weight would turn into NaN, so their values become zeros.
    void gather_tile(Index first, Pages<Stored> next) {
        const Index count = std::min(kKeysPerTile, span_.end_key - first);
        for (Index at = 0; at < count; at += kPanelRows) {
            const Index key = first + at;
            if (key + kPanelRows <= span_.first_key) {  // its block may have been freed
                std::fill_n(keys_ + at * width_, kPanelRows * width_, T{});
                clear_values(at, at + kPanelRows);
                continue;
            }
            const auto [keys, values] = cached(key);
            const Pages<Stored> ahead = {next.keys + at * width_, next.values + at * kPanelRows};
            const auto [next_keys, next_values] =
                key + kKeysPerTile < span_.end_key ? cached(key + kKeysPerTile) : ahead;
            for (Index lane = 0; lane < width_; lane += kPanelRows) {
                const Index in_keys = lane * kPanelRows, in_values = lane * args_.cache.block_size;
                copy_square(keys_ + at * width_ + in_keys, keys + in_keys, next_keys + in_keys);
                copy_square(values_ + lane * kKeysPerTile + at * kPanelRows, values + in_values,
                            next_values + in_values);
            }
        }
        clear_values(count, round_up(count, 2));
    }

    void clear_values(Index first, Index end) {
        for (Index key = first; key < end; key++) {
            for (Index lane = 0; lane < width_; lane += kPanelRows) {
                for (Index row = 0; row < kPanelRows; row++)
                    values_[lane * kKeysPerTile + panel_offset<T>(row, key)] = {};
            }
        }
    }

    void add_tile(const Tile& tile, Index key, Index first_row, Index rows, const Partial& result) {
        const Index count = std::min(kKeysPerTile, newest_key(first_row + rows - 1) + 1 - key);
        if (count <= 0) return;
        multiply<T>({queries_ + first_row * width_, width_, rows, tile.own.keys,
                     kPanelRows * width_, divide_up(count, kPanelRows),
                     round_up(args_.cache.head_size, 2), scores_, kKeysPerTile, false,
                     tile.next.keys});
        if (args_.soft_cap != 0 || args_.alibi_slopes) adjust_scores(key, first_row, rows, count);
        mask_scores(key, first_row, rows);
        update_softmax(first_row, rows, result);
        multiply<T>({weights_, kKeysPerTile, rows, tile.own.values, tile.values_stride,
                     width_ / kPanelRows, round_up(count, 2), result.sums(first_row),
                     result.stride(), true, tile.next.values});
    }

    // The offsets shift all of a row's scores equally, which matters only under a soft cap.
    void apply_key_scales(Index row) {
        const float *scales = args_.cache.scales(Cache::kKeys, kv_head_),
                    *offsets = args_.cache.offsets(Cache::kKeys, kv_head_);
        float* query = queries_ + row * width_;
        for (Index at = 0; at < args_.cache.head_size; at++) query[at] *= scales[at];
        for (Index at = 0; args_.soft_cap != 0 && at < args_.cache.head_size; at++)
            shifts_[row] -= query[at] * offsets[at];
    }

    void apply_value_scales(float* sums) {
        const float *scales = args_.cache.scales(Cache::kValues, kv_head_),
                    *offsets = args_.cache.offsets(Cache::kValues, kv_head_);
        for (Index at = 0; at < args_.cache.head_size; at++)
            sums[at] = (sums[at] - offsets[at]) * scales[at];
    }

    // Applies the soft cap and ALiBi, leaving scores that are still to be scaled.
    void adjust_scores(Index first_key, Index first_row, Index rows, Index count) {
        const float scale = args_.scale, cap = args_.soft_cap / scale;
        for (Index row = first_row; row < first_row + rows; row++) {
            float* scores = scores_ + (row - first_row) * kKeysPerTile;
            const float slope =
                args_.alibi_slopes
                    ? args_.alibi_slopes[kv_head_ * heads_per_kv_ + row % heads_per_kv_] / scale
                    : 0;
            const int own_key = position_of(row) - first_key;
            for (int at = 0; at < count; at += kLanes) {
                Floats score = load<Floats>(scores + at);
                if (cap != 0) score = cap * hyperbolic_tangent((score + shifts_[row]) / cap);
                store(scores + at, score + slope * __builtin_convertvector(
                                                       lane_numbers() + (at - own_key), Floats));
            }
        }
    }

    void mask_scores(Index first_key, Index first_row, Index rows) {
        if (args_.oldest_key(position_of(first_row + rows - 1)) <= first_key &&
            newest_key(first_row) >= first_key + kKeysPerTile - 1)
            return;
        for (Index row = 0; row < rows; row++) {
            const int first = args_.oldest_key(position_of(first_row + row)) - first_key;
            const int last = newest_key(first_row + row) - first_key;
            float* scores = scores_ + row * kKeysPerTile;
            UNROLLED for (int at = 0; at < kKeysPerTile; at += kLanes) {
                Ints keys = lane_numbers() + at;
                Floats score = keys >= first ? load<Floats>(scores + at) : splat(-kInfinity);
                store(scores + at, keys <= last ? score : splat(-kInfinity));
            }
        }
    }

    // Turns scores into weights relative to each row's running maximum. All maxima are computed
    // first, so that no exponential waits for them.
    void update_softmax(Index first_row, Index rows, const Partial result) {
        const float to_exponent = args_.scale * kLog2E;
        const float* const scores = scores_;
        Left<T>* const weights = weights_;
        for (Index row = 0; row < rows; row++) {
            Floats highest = splat(-kInfinity);
            UNROLLED for (Index at = 0; at < kKeysPerTile; at += kLanes) highest =
                larger(load<Floats>(scores + row * kKeysPerTile + at), highest);
            result.raise_max(first_row + row, max_of(highest) * to_exponent);
        }
        for (Index row = 0; row < rows; row++) {
            float* totals = result.totals(first_row + row);
            Floats total = load<Floats>(totals), offset = splat(-result.max(first_row + row));
            UNROLLED for (Index key = 0; key < kKeysPerTile; key += kLanes) {
                const Index at = row * kKeysPerTile + key;
                Floats weight = power_of_two(
                    multiply_add(load<Floats>(scores + at), splat(to_exponent), offset));
                store_normal_floats(weights + at, weight);
                total += weight;
            }
            store(totals, total);
        }
    }

    void add_sink(Index row, const Partial& all) {
        float sink;
        args_.sinks.read(kv_head_ * heads_per_kv_ + row % heads_per_kv_, &sink, 1);
        sink *= kLog2E;
        all.raise_max(row, sink);
        all.totals(row)[0] += power_of_two(splat(sink - all.max(row)))[0];
    }

    void finish(const Partial& all) {
        const Index size = args_.cache.head_size;
        for (Index row = 0; row < rows_; row++) {
            if (args_.sinks) add_sink(row, all);
            all.scale(row, splat(1 / sum_of(load<Floats>(all.totals(row)))));
            if constexpr (kIsQuantized) apply_value_scales(all.sums(row));
            convert(static_cast<A*>(args_.out) + offset_of(row, args_.heads * size), all.sums(row),
                    size);
        }
    }

    const AttendArgs& args_;
    const Span span_;
    const Pages<Stored> after_;
    const Index kv_head_, heads_per_kv_, rows_, width_;
    Left<T>*queries_, *weights_;
    T *keys_, *values_;
    float *scores_, *shifts_;
};

// The longest come first, so that threads finish together.
std::vector<Span> spans_of(const AttendArgs& args) {
    const Index span_tokens = std::max<Index>(1, kRowsPerTask / args.heads_per_kv());
    std::vector<Span> spans;
    for (Index request = 0; request < args.requests; request++) {
        const Index end = args.query_start_loc[request + 1];
        for (Index token = args.query_start_loc[request]; token < end; token += span_tokens) {
            const Index tokens = std::min(span_tokens, end - token);
            const Index keys = args.seq_lens[request], position = keys - (end - token);
            spans.push_back(
                {request, token, tokens, position, args.oldest_key(position),
                 std::min(keys, position + tokens + args.later_keys(token + tokens - 1)), -1});
        }
    }
    std::sort(spans.begin(), spans.end(), [](auto& a, auto& b) { return a.cost() > b.cost(); });
    return spans;
}

// A span for each KV head, or one partition of a span for each.
struct Work {
    const Span* span;
    Index partition;
};

void attend(const AttendArgs& args) {
    constexpr Index kTasksPerThread = 8, kMaxSplitTokens = 8;
    thread_local Scratch scratch;
    const Index kv_heads = args.cache.kv_heads;
    std::vector<Span> spans = spans_of(args);
    Index cost = 0, floats = 0;
    for (const Span& span : spans) cost += kv_heads * span.cost();
    // A few long requests that decode would leave threads idle, so these are split.
    std::vector<Work> work;
    std::vector<const Span*> split;
    for (Span& span : spans) {
        const bool is_long =
            span.partitions() > 1 && span.cost() * kTasksPerThread * thread_count() > cost;
        if (!is_long || span.tokens > kMaxSplitTokens || thread_count() == 1) {
            work.push_back({&span, 0});
            continue;
        }
        span.partials = floats;
        floats +=
            span.partitions() * Partial::size(span.tokens * args.heads, args.cache.padded_head());
        split.push_back(&span);
        for (Index at = 0; at < span.partitions(); at++) work.push_back({&span, at});
    }
    float* partials = scratch.take(floats);
    args.cache.with_types([&](auto type, auto stored) {
        using Own = Task<decltype(type), decltype(stored)>;
        auto* out = static_cast<decltype(type)*>(args.out);
        const Index width = args.heads * args.cache.head_size;
        std::fill(out + args.query_start_loc[args.requests] * width, out + args.tokens * width,
                  decltype(type){});
        const Index tasks = work.size() * kv_heads;
        auto first_pages = [&](Index number) {
            const auto [span, partition] = work[number / kv_heads];
            const Index key =
                std::max(span->first_tile(partition), span->first_key / kPanelRows * kPanelRows);
            return Pages<decltype(stored)>::at(args, *span, number % kv_heads, key);
        };
        parallel_for(
            tasks,
            [&](Index number) {
                const auto [span, partition] = work[number / kv_heads];
                const Index next = number + thread_count();
                Own task(args, *span, number % kv_heads, first_pages(next < tasks ? next : number));
                span->partials < 0 ? task.attend_to_all() : task.attend_to_one(partition, partials);
            },
            TaskOrder::kInterleaved);
        parallel_for(split.size() * kv_heads, [&](Index number) {
            Own(args, *split[number / kv_heads], number % kv_heads).merge_partitions(partials);
        });
    });
}

}  // namespace

KERNEL(attend, AttendArgs)
