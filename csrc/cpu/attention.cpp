// Causal attention over a paged cache, with an online softmax that never builds the score matrix.
//
// For each block and KV head, keys are a packed [block, head] matrix and values a packed [head,
// block] matrix. Both halves of attention therefore use the matmul of the linear layers. The head
// size is padded to a whole panel.
//
// An int8 cache is not dequantized. Its scales are applied to the queries and to the results.
#include "matmul.h"
#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

constexpr Index kKeysPerTile = 64, kRowsPerTask = 96;

struct Cache {
    FloatData keys;  // has the activations' dtype, even if the cache is int8
    void* values;
    Index kv_heads, block_size, head_size;
    // Null unless the cache is int8: [keys, values][scales, offsets][KV head][head size].
    const float* kv_scales;

    enum Part { kKeys, kValues };
    const float* scales(Part part, Index head) const {
        return kv_scales + (2 * part * kv_heads + head) * head_size;
    }
    const float* offsets(Part part, Index head) const { return scales(part, kv_heads + head); }

    // Calls visit with a value of the activations' type and a value of the cache's type.
    template <class Visit>
    void with_types(Visit visit) const {
        with_float_type(keys.dtype,
                        [&](auto type) { kv_scales ? visit(type, int8_t{}) : visit(type, type); });
    }

    Index padded_head() const { return round_up(head_size, kPanelRows); }
    Index page(Index block, Index head) const {
        return (block * kv_heads + head) * block_size * padded_head();
    }
};

struct WriteArgs {
    Cache cache;
    const void *key, *value;
    Index key_stride, value_stride;
    const int32_t* slot_mapping;
    Index tokens;
};

// One head of a key or a value, converted to the cache's type T.
template <class T, class A>
const T* to_store(const Cache& cache, Cache::Part part, Index head, const A* from) {
    if constexpr (std::is_same_v<T, A>) {
        return from;
    } else {
        thread_local Scratch wide_scratch, narrow_scratch[2];
        float* wide = wide_scratch.take(cache.head_size);
        T* narrow = narrow_scratch[part].take<T>(cache.head_size);
        const float *scales = cache.scales(part, head), *offsets = cache.offsets(part, head);
        convert(wide, from, cache.head_size);
        for (Index at = 0; at < cache.head_size; at++)
            wide[at] = wide[at] / scales[at] + offsets[at];
        convert(narrow, wide, cache.head_size);
        return narrow;
    }
}

template <class A, class T>
void write_token(const WriteArgs& args, Index head, Index token) {
    const Cache& cache = args.cache;
    if (args.slot_mapping[token] < cache.block_size) return;  // a padding token
    Index page = cache.page(args.slot_mapping[token] / cache.block_size, head);
    Index at = args.slot_mapping[token] % cache.block_size, size = cache.head_size;
    const T* key =
        to_store<T>(cache, Cache::kKeys, head,
                    static_cast<const A*>(args.key) + token * args.key_stride + head * size);
    const T* value =
        to_store<T>(cache, Cache::kValues, head,
                    static_cast<const A*>(args.value) + token * args.value_stride + head * size);
    T* keys = static_cast<T*>(cache.keys.address) + page;
    T* values = static_cast<T*>(cache.values) + page;
    Index row = at % kPanelRows;
    put_panel_row(keys + (at - row) * cache.padded_head(), row, key, size);
    const Index panel_size = kPanelRows * cache.block_size;
    for (Index first = 0; first < size; first += kPanelRows, values += panel_size) {
        for (row = 0; row < std::min(kPanelRows, size - first); row++)
            values[panel_offset<T>(row, at)] = value[first + row];
    }
}

void write_cache(const WriteArgs& args) {
    args.cache.with_types([&](auto type, auto stored) {
        // Each element lands in a different cache line, so count it as several.
        for_each_row(args.cache.kv_heads * args.tokens, 8 * args.cache.head_size, [&](Index row) {
            write_token<decltype(type), decltype(stored)>(args, row / args.tokens,
                                                          row % args.tokens);
        });
    });
}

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
};

// Consecutive query tokens of one request.
struct Span {
    Index request, first_token, tokens, first_position;
};

// Attention for one span and one KV head. A row is one token's query in one query head.
template <class A, class T>
class Task {
public:
    Task(const AttendArgs& args, const Span& span, Index kv_head)
        : args_(args),
          span_(span),
          kv_head_(kv_head),
          heads_per_kv_(args.heads / args.cache.kv_heads),
          rows_(span.tokens * heads_per_kv_),
          width_(args.cache.padded_head()) {
        thread_local Scratch queries, scores, weights, sums, totals, row_max, shifts;
        queries_ = queries.take<Left<T>>(rows_ * width_);
        scores_ = scores.take(rows_ * kKeysPerTile);
        weights_ = weights.take<Left<T>>(rows_ * kKeysPerTile);
        sums_ = sums.take(rows_ * width_);
        totals_ = totals.take(rows_ * kLanes);
        row_max_ = row_max.take(rows_);
        shifts_ = shifts.take(rows_);
    }

    void run() {
        const Cache& cache = args_.cache;
        start();
        const Index end = span_.first_position + span_.tokens,
                    oldest = oldest_key(span_.first_position);
        const int32_t* blocks = args_.block_table + span_.request * args_.block_table_stride;
        // Tiles lie at fixed positions, so chunking a prompt differently changes no rounding.
        Index key = oldest - oldest % cache.block_size % kKeysPerTile;
        auto page_of = [&](Index key) {
            return cache.page(blocks[key / cache.block_size], kv_head_);
        };
        auto keys_from = [&](Index key) {
            return static_cast<const T*>(cache.keys.address) + page_of(key) +
                   key % cache.block_size * width_;
        };
        for (Index count; key < end; key += count) {
            const Index at = key % cache.block_size;
            count = std::min({kKeysPerTile, cache.block_size - at, end - key});
            const T* keys = keys_from(key);
            const T* values = static_cast<const T*>(cache.values) + page_of(key) + at * kPanelRows;
            multiply<T>({queries_, width_, rows_, keys, kPanelRows * width_,
                         divide_up(count, kPanelRows), round_up(cache.head_size, 2), scores_,
                         kKeysPerTile, false, values});
            const Index padded = round_up(count, kPanelRows);
            if (args_.soft_cap != 0 || args_.alibi_slopes) adjust_scores(key, padded);
            mask_scores(key, count, padded);
            update_softmax(padded);
            add_values(values, count, key + count < end ? keys_from(key + count) : nullptr);
        }
        finish();
    }

private:
    static constexpr bool kIsQuantized = std::is_same_v<T, int8_t>;

    Index oldest_key(Index position) const {
        return args_.window ? std::max<Index>(0, position - args_.window + 1) : 0;
    }

    Index offset_of(Index row, Index token_stride) const {
        Index head = kv_head_ * heads_per_kv_ + row % heads_per_kv_;
        return (span_.first_token + row / heads_per_kv_) * token_stride +
               head * args_.cache.head_size;
    }

    void start() {
        std::fill_n(queries_, rows_ * width_, Left<T>{});
        std::fill_n(sums_, rows_ * width_, 0.0f);
        std::fill_n(totals_, rows_ * kLanes, 0.0f);
        std::fill_n(row_max_, rows_, std::numeric_limits<float>::lowest());
        for (Index row = 0; row < rows_; row++) {
            auto* query = static_cast<const A*>(args_.query) + offset_of(row, args_.query_stride);
            convert(queries_ + row * width_, query, args_.cache.head_size);
            shifts_[row] = 0;
            if constexpr (kIsQuantized) apply_key_scales(row);
        }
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

    void apply_value_scales(Index row) {
        const float *scales = args_.cache.scales(Cache::kValues, kv_head_),
                    *offsets = args_.cache.offsets(Cache::kValues, kv_head_);
        float* sums = sums_ + row * width_;
        for (Index at = 0; at < args_.cache.head_size; at++)
            sums[at] = (sums[at] - offsets[at]) * scales[at];
    }

    // Applies the soft cap and ALiBi, leaving scores that are still to be scaled.
    void adjust_scores(Index first_key, Index padded) {
        const float scale = args_.scale, cap = args_.soft_cap / scale;
        for (Index row = 0; row < rows_; row++) {
            float* scores = scores_ + row * kKeysPerTile;
            const float slope =
                args_.alibi_slopes
                    ? args_.alibi_slopes[kv_head_ * heads_per_kv_ + row % heads_per_kv_] / scale
                    : 0;
            const int own_key = span_.first_position + row / heads_per_kv_ - first_key;
            for (int at = 0; at < padded; at += kLanes) {
                Floats score = load<Floats>(scores + at);
                if (cap != 0) score = cap * hyperbolic_tangent((score + shifts_[row]) / cap);
                store(scores + at, score + slope * __builtin_convertvector(
                                                       lane_numbers() + (at - own_key), Floats));
            }
        }
    }

    void mask_scores(Index first_key, Index count, Index padded) {
        for (Index token = 0; token < span_.tokens; token++) {
            const Index position = span_.first_position + token;
            const int first = oldest_key(position) - first_key,
                      last = std::min(position - first_key, count - 1);
            if (first <= 0 && last == padded - 1) continue;
            for (Index row = token * heads_per_kv_; row < (token + 1) * heads_per_kv_; row++) {
                float* scores = scores_ + row * kKeysPerTile;
                for (int at = 0; at < padded; at += kLanes) {
                    Ints keys = lane_numbers() + at;
                    Ints visible = (keys >= first) & (keys <= last);
                    store(scores + at, visible ? load<Floats>(scores + at) : splat(-kInfinity));
                }
            }
        }
    }

    // Turns scores into weights relative to each row's running maximum. All maxima are computed
    // first, so that no exponential waits for them.
    void update_softmax(Index padded) {
        const float to_exponent = args_.scale * kLog2E;
        for (Index row = 0; row < rows_; row++) {
            const float* scores = scores_ + row * kKeysPerTile;
            Floats highest = splat(-kInfinity);
            for (Index at = 0; at < padded; at += kLanes)
                highest = larger(load<Floats>(scores + at), highest);
            const float tile_max = max_of(highest) * to_exponent;
            if (!(tile_max > row_max_[row])) continue;
            Floats rescale = power_of_two(splat(row_max_[row] - tile_max));
            scale_sums(row, rescale);
            store(totals_ + row * kLanes, load<Floats>(totals_ + row * kLanes) * rescale);
            row_max_[row] = tile_max;
        }
        for (Index row = 0; row < rows_; row++) {
            const float* scores = scores_ + row * kKeysPerTile;
            Left<T>* weights = weights_ + row * kKeysPerTile;
            Floats total = load<Floats>(totals_ + row * kLanes), offset = splat(-row_max_[row]);
            for (Index at = 0; at < padded; at += kLanes) {
                Floats weight = power_of_two(
                    multiply_add(load<Floats>(scores + at), splat(to_exponent), offset));
                store_floats(weights + at, weight);
                total += weight;
            }
            store(totals_ + row * kLanes, total);
        }
    }

    void scale_sums(Index row, Floats factor) {
        for (float *at = sums_ + row * width_, *end = at + width_; at < end; at += kLanes)
            store(at, load<Floats>(at) * factor);
    }

    void add_values(const T* values, Index count, const T* next_keys) {
        const Index panels = width_ / kPanelRows, stride = kPanelRows * args_.cache.block_size;
        const Index even = count & ~1;
        if (even > 0)
            multiply<T>({weights_, kKeysPerTile, rows_, values, stride, panels, even, sums_, width_,
                         true, next_keys});
        if (even == count) return;
        // The matmul takes keys in pairs. The slot after the last key may hold a stale infinity,
        // which even a zero weight would turn into NaN, so the last value is paired with zeros.
        thread_local Scratch scratch;
        T* pairs = scratch.take<T>(2 * width_);
        for (Index panel = 0; panel < panels; panel++) {
            T* pair = pairs + panel * 2 * kPanelRows;
            for (Index row = 0; row < kPanelRows; row++) {
                pair[panel_offset<T>(row, 0)] = values[panel * stride + panel_offset<T>(row, even)];
                pair[panel_offset<T>(row, 1)] = {};
            }
        }
        multiply<T>({weights_ + even, kKeysPerTile, rows_, pairs, 2 * kPanelRows, panels, 2, sums_,
                     width_, true, nullptr});
    }

    void finish() {
        const Index size = args_.cache.head_size;
        for (Index row = 0; row < rows_; row++) {
            scale_sums(row, splat(1 / sum_of(load<Floats>(totals_ + row * kLanes))));
            if constexpr (kIsQuantized) apply_value_scales(row);
            convert(static_cast<A*>(args_.out) + offset_of(row, args_.heads * size),
                    sums_ + row * width_, size);
        }
    }

    const AttendArgs& args_;
    const Span span_;
    const Index kv_head_, heads_per_kv_, rows_, width_;
    Left<T>*queries_, *weights_;
    float *scores_, *sums_, *totals_, *row_max_, *shifts_;
};

void attend(const AttendArgs& args) {
    const Index kv_heads = args.cache.kv_heads;
    const Index span_tokens = std::max<Index>(1, kRowsPerTask * kv_heads / args.heads);
    std::vector<Span> spans;
    for (Index request = 0; request < args.requests; request++) {
        Index end = args.query_start_loc[request + 1];
        for (Index token = args.query_start_loc[request]; token < end; token += span_tokens)
            spans.push_back({request, token, std::min(span_tokens, end - token),
                             args.seq_lens[request] - (end - token)});
    }
    // The longest spans go first, so that threads finish together.
    auto cost = [](const Span& span) { return span.tokens * (span.first_position + span.tokens); };
    std::sort(spans.begin(), spans.end(), [&](auto& a, auto& b) { return cost(a) > cost(b); });
    args.cache.with_types([&](auto type, auto stored) {
        auto* out = static_cast<decltype(type)*>(args.out);
        const Index width = args.heads * args.cache.head_size;
        std::fill(out + args.query_start_loc[args.requests] * width, out + args.tokens * width,
                  decltype(type){});
        parallel_for(spans.size() * kv_heads, [&](Index task) {
            Task<decltype(type), decltype(stored)>(args, spans[task / kv_heads], task % kv_heads)
                .run();
        });
    });
}

}  // namespace

KERNEL(write_cache, WriteArgs)
KERNEL(attend, AttendArgs)
