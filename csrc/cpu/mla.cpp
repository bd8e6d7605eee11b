// Multi-head latent attention (MLA) in the absorbed form. Queries are projected into the latent
// space, the cached latents serve as both keys and values, and the results are projected back.
//
// The cache is row-major. For the scores, its rows are the matmul's left operand and the queries
// are the panels. For the weighted sum, its rows are packed into panels, 64 keys at a time.
//
// The context is cut into chunks at fixed positions. Each chunk has its own softmax, and chunks are
// merged in order by log-sum-exp. So threads can share a long request, and a token's result does
// not depend on the batch.
//
// In sparse attention, each token's context is the list of positions that were chosen for it.
#include <cmath>

#include "packed_matmul.h"
#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

constexpr Index kKeysPerTile = 64, kKeysPerChunk = 256, kRowsPerSpan = 96;
constexpr Index kRowsPerSlab = 6144;  // bounds the scratch memory of a long prompt
constexpr Index kValuesPerScale = 128;

struct Cache {
    FloatData latents;  // has the activations' dtype, even if the cache is int8
    void* key_ropes;    // null if the cache is int8
    Index block_size, kv_lora_rank, qk_rope_head_dim;
};

// One token in an int8 cache: its latent, its rope key as T, and the latent's float scales.
template <class T>
class QuantizedRow {
public:
    QuantizedRow(const Cache& cache, Index slot)
        : rank_(cache.kv_lora_rank), rope_bytes_(cache.qk_rope_head_dim * sizeof(T)) {
        values_ = static_cast<int8_t*>(cache.latents.address) + slot * scale_offset(rank_);
    }

    void write(const T* latent, const T* key_rope) const {
        for (Index first = 0; first < rank_; first += kValuesPerScale) {
            float wide[kValuesPerScale], scale = 0;
            convert(wide, latent + first, kValuesPerScale);
            for (float value : wide) scale = larger(std::abs(value) / 127, scale);
            for (float& value : wide) value = scale > 0 ? value / scale : 0;
            convert(values_ + first, wide, kValuesPerScale);
            store(values_ + scale_offset(first), scale);
        }
        std::memcpy(values_ + rank_, key_rope, rope_bytes_);
    }

    // Writes the latent, and after it the rope key.
    void read(T* row) const {
        for (Index at = 0; at < rank_; at += kLanes)
            store_floats(row + at,
                         load_floats(values_ + at) * load<float>(values_ + scale_offset(at)));
        std::memcpy(row + rank_, values_ + rank_, rope_bytes_);
    }

private:
    Index scale_offset(Index value) const {
        return rank_ + rope_bytes_ + value / kValuesPerScale * sizeof(float);
    }

    const Index rank_, rope_bytes_;
    int8_t* values_;
};

struct WriteArgs {
    Cache cache;
    const void *latent, *key_rope;
    const int32_t* slot_mapping;
    Index tokens;
};

void write_latents(const WriteArgs& args) {
    const Cache& cache = args.cache;
    with_float_type(cache.latents.dtype, [&](auto type) {
        using T = decltype(type);
        for_each_row(args.tokens, cache.kv_lora_rank, [&](Index token) {
            const Index slot = args.slot_mapping[token];
            if (slot < cache.block_size) return;  // a padding token
            if (!cache.key_ropes)
                return QuantizedRow<T>(cache, slot)
                    .write(static_cast<const T*>(args.latent) + token * cache.kv_lora_rank,
                           static_cast<const T*>(args.key_rope) + token * cache.qk_rope_head_dim);
            auto put = [&](void* pages, const void* rows, Index size) {
                convert(static_cast<T*>(pages) + slot * size,
                        static_cast<const T*>(rows) + token * size, size);
            };
            put(cache.latents.address, args.latent, cache.kv_lora_rank);
            put(cache.key_ropes, args.key_rope, cache.qk_rope_head_dim);
        });
    });
}

struct AttendArgs {
    Cache cache;
    void* out;
    const void* query;
    Index token_stride, head_stride;
    const void* query_rope;
    const void* key_weight;  // packed [heads * kv_lora_rank, qk_nope_head_dim]
    // packed [heads * (qk_nope_head_dim + v_head_dim), kv_lora_rank]
    const void* up_projection;
    Index tokens, heads, qk_nope_head_dim, v_head_dim;
    const int32_t *query_start_loc, *seq_lens, *block_table;
    Index requests, block_table_stride;
    double scale;
    const int32_t* topk_indices;  // [tokens, topk], or null for dense attention
    Index topk;
};

// How many positions a token attends to. One that it cannot see ends its list, as -1 does.
Index count_chosen(const AttendArgs& args, Index token, Index position) {
    const int32_t* chosen = args.topk_indices + token * args.topk;
    auto is_unseen = [=](int32_t key) { return key < 0 || key > position; };
    return std::find_if(chosen, chosen + args.topk, is_unseen) - chosen;
}

// Consecutive query tokens of one request. A row is one token's query in one head.
// In sparse attention a span is one token, whose position is the last place in its list.
struct Span {
    Index request, first_token, tokens, first_position;
    Index first_row;  // within the slab; each span starts a new panel

    Index keys() const { return first_position + tokens; }
};

// A partial attention result. For each row: the weighted sum of latents, the sum of the weights,
// and the maximum exponent that both are relative to.
struct Partial {
    float* values;
    Index kv_lora_rank;

    static Index stride(Index kv_lora_rank) { return kv_lora_rank + kPanelRows; }
    float* sums(Index row) const { return values + row * stride(kv_lora_rank); }
    float& total(Index row) const { return sums(row)[kv_lora_rank]; }
    float& row_max(Index row) const { return sums(row)[kv_lora_rank + 1]; }
    Partial from(Index row) const { return {sums(row), kv_lora_rank}; }

    void merge(const Partial& other, Index row) const {
        const float highest = std::max(row_max(row), other.row_max(row));
        const Floats own_scale = power_of_two(splat(row_max(row) - highest)),
                     other_scale = power_of_two(splat(other.row_max(row) - highest));
        float* to = sums(row);
        const float* more = other.sums(row);
        for (Index at = 0; at < kv_lora_rank; at += kLanes)
            store(to + at, multiply_add(load<Floats>(more + at), other_scale,
                                        load<Floats>(to + at) * own_scale));
        total(row) = total(row) * own_scale[0] + other.total(row) * other_scale[0];
        row_max(row) = highest;
    }
};

// Packs two latents as two steps of depth in every panel of a tile.
template <class T>
void put_pair(T* panels, const T* first, const T* second, Index kv_lora_rank) {
    for (Index at = 0; at < kv_lora_rank; at += kPanelRows, panels += kPanelRows * kKeysPerTile) {
        if constexpr (std::is_same_v<T, Bfloat16>) {
            for (Index row = 0; row < kPanelRows; row += kLanes)
                store(panels + 2 * row, zero_extend(load<HalfWords>(first + at + row)) |
                                            zero_extend(load<HalfWords>(second + at + row)) << 16);
        } else {
            convert(panels, first + at, kPanelRows);
            convert(panels + kPanelRows, second + at, kPanelRows);
        }
    }
}

// Attention for one span and one chunk of its context.
template <class T>
class Chunk {
public:
    Chunk(const AttendArgs& args, const Span& span, Index first_key)
        : args_(args),
          cache_(args.cache),
          span_(span),
          first_key_(first_key),
          keys_(std::min(kKeysPerChunk, span.keys() - first_key)),
          rows_(span.tokens * args.heads),
          padded_(round_up(rows_, kPanelRows)) {
        thread_local Scratch scores;
        scores_ = scores.take(keys_ * padded_);
        find_keys();
    }

    void attend(const T* query_panels, const Partial& result) {
        for (Index key = 0; key < keys_; key += kKeysPerTile) score(query_panels, key);
        softmax(result);
        for (Index key = 0; key < keys_; key += kKeysPerTile) add_latents(key, result);
    }

private:
    Index slot(Index key) const {
        const Index place = first_key_ + key, size = cache_.block_size;
        const Index position =
            args_.topk_indices ? args_.topk_indices[span_.first_token * args_.topk + place] : place;
        return args_.block_table[span_.request * args_.block_table_stride + position / size] *
                   size +
               position % size;
    }
    const T* latent(Index key) const { return latents_[key]; }

    void find_keys() {
        thread_local Scratch scratch;
        const Index rank = cache_.kv_lora_rank, rope_size = cache_.qk_rope_head_dim;
        T* widened = cache_.key_ropes ? nullptr : scratch.take<T>(keys_ * (rank + rope_size));
        for (Index key = 0; key < keys_; key++) {
            const Index at = slot(key);
            if (widened) {
                T* row = widened + key * (rank + rope_size);
                QuantizedRow<T>(cache_, at).read(row);
                latents_[key] = row;
                key_ropes_[key] = row + rank;
            } else {
                latents_[key] = static_cast<const T*>(cache_.latents.address) + at * rank;
                key_ropes_[key] = static_cast<const T*>(cache_.key_ropes) + at * rope_size;
            }
        }
    }

    void score(const T* query_panels, Index first) {
        thread_local Scratch scratch;
        const Index kv_lora_rank = cache_.kv_lora_rank,
                    width = kv_lora_rank + cache_.qk_rope_head_dim;
        const Index count = std::min(kKeysPerTile, keys_ - first);
        Left<T>* left = scratch.take<Left<T>>(kKeysPerTile * width);
        for (Index key = 0; key < count; key++) {
            convert(left + key * width, latent(first + key), kv_lora_rank);
            convert(left + key * width + kv_lora_rank, key_ropes_[first + key],
                    cache_.qk_rope_head_dim);
        }
        multiply<T>({left, width, count, query_panels, kPanelRows * width, padded_ / kPanelRows,
                     width, scores_ + first * padded_, padded_, false, nullptr});
    }

    // Scores are [key, row], so each lane is a softmax of its own.
    void softmax(const Partial& result) {
        const float to_exponent = args_.scale * kLog2E;
        for (Index row = 0; row < rows_; row += kLanes) {
            Ints last_key;
            for (int lane = 0; lane < kLanes; lane++)
                last_key[lane] = span_.first_position + (row + lane) / args_.heads - first_key_;
            Floats row_max = splat(std::numeric_limits<float>::lowest()), total = {};
            for (int key = 0; key < keys_; key++) {
                float* at = scores_ + key * padded_ + row;
                Floats score = last_key >= key ? load<Floats>(at) * to_exponent : splat(-kInfinity);
                row_max = larger(score, row_max);
                store(at, score);
            }
            for (int key = 0; key < keys_; key++) {
                float* at = scores_ + key * padded_ + row;
                Floats weight = power_of_two(load<Floats>(at) - row_max);
                total += weight;
                store(at, weight);
            }
            for (int lane = 0; lane < std::min<Index>(kLanes, rows_ - row); lane++) {
                result.total(row + lane) = total[lane];
                result.row_max(row + lane) = row_max[lane];
            }
        }
    }

    void add_latents(Index first, const Partial& result) {
        thread_local Scratch panel_scratch, weight_scratch;
        const Index kv_lora_rank = cache_.kv_lora_rank,
                    count = std::min(kKeysPerTile, keys_ - first);
        T* panels = panel_scratch.take<T>(kv_lora_rank * kKeysPerTile);
        Left<T>* weights = weight_scratch.take<Left<T>>(rows_ * kKeysPerTile);
        // The matmul takes keys in pairs. An odd last key is repeated with a weight of zero.
        for (Index key = 0; key < count; key += 2)
            put_pair(panels + key * kPanelRows, latent(first + key),
                     latent(first + std::min(key + 1, count - 1)), kv_lora_rank);
        float column[kKeysPerTile] = {};
        for (Index row = 0; row < rows_; row++) {
            for (Index key = 0; key < count; key++)
                column[key] = scores_[(first + key) * padded_ + row];
            convert(weights + row * kKeysPerTile, column, kKeysPerTile);
        }
        multiply<T>({weights, kKeysPerTile, rows_, panels, kPanelRows * kKeysPerTile,
                     kv_lora_rank / kPanelRows, round_up(count, 2), result.values,
                     Partial::stride(kv_lora_rank), first > 0, nullptr});
    }

    const AttendArgs& args_;
    const Cache& cache_;
    const Span& span_;
    const Index first_key_, keys_, rows_, padded_;
    float* scores_;
    const T *latents_[kKeysPerChunk], *key_ropes_[kKeysPerChunk];
};

// Consecutive tokens, which go through each stage together.
template <class T>
class Slab {
public:
    Slab(const AttendArgs& args, Index first_token, Index end_token)
        : args_(args),
          first_token_(first_token),
          tokens_(end_token - first_token),
          kv_lora_rank_(args.cache.kv_lora_rank),
          width_(kv_lora_rank_ + args.cache.qk_rope_head_dim),
          span_tokens_(args.topk_indices ? 1 : std::max<Index>(1, kRowsPerSpan / args.heads)) {
        Index rows = 0;
        for (Index request = 0; request < args.requests; request++) {
            const Index last = args.query_start_loc[request + 1], end = std::min(last, end_token);
            Index token = std::max<Index>(args.query_start_loc[request], first_token);
            for (; token < end; token += span_tokens_) {
                const Index count = std::min(span_tokens_, end - token);
                Index position = args.seq_lens[request] - last + token;
                if (args.topk_indices) position = count_chosen(args, token, position) - 1;
                spans_.push_back({request, token, count, position, rows});
                for (Index at = 0; at < count; at++) token_rows_.push_back(rows + at * args.heads);
                rows += round_up(count * args.heads, kPanelRows);
            }
        }
        thread_local Scratch queries, panels, results;
        queries_ = queries.take<T>(rows * width_);
        panels_ = panels.take<T>(rows * width_);
        results_ = {results.take(rows * Partial::stride(kv_lora_rank_)), kv_lora_rank_};
    }

    void run() {
        parallel_for(args_.heads, [&](Index head) { absorb(head); });
        // The longest spans go first, so that threads finish together.
        auto cost = [](const Span& span) { return span.tokens * span.keys(); };
        std::sort(spans_.begin(), spans_.end(),
                  [&](auto& a, auto& b) { return cost(a) > cost(b); });
        Index work = 0, shared = 0;
        for (const Span& span : spans_) work += cost(span);
        for (const Span& span : spans_) shared += 2 * thread_count() * cost(span) > work;
        attend_split_spans(shared);
        parallel_for(
            spans_.size() - shared, [&](Index at) { attend_whole_span(spans_[shared + at]); },
            TaskOrder::kInterleaved);
        parallel_for(args_.heads, [&](Index head) { project_out(head); });
    }

private:
    // Multiplies one head's rows by `columns` of a packed weight's, from `read(token, row)` to
    // `write(token, row)`.
    template <class Read, class Write>
    void project(const void* weight, Index all_columns, Index first_column, Index columns,
                 Index depth, Read read, Write write) const {
        thread_local Scratch left_scratch, sums_scratch;
        const Index left_stride = depth + 2 * kPanelRows, sums_stride = columns + kPanelRows;
        Left<T>* left = left_scratch.take<Left<T>>(kRowsPerSpan * left_stride);
        float* sums = sums_scratch.take(kRowsPerSpan * sums_stride);
        for (Index first = 0; first < tokens_; first += kRowsPerSpan) {
            const Index count = std::min(kRowsPerSpan, tokens_ - first);
            for (Index at = 0; at < count; at++) read(first + at, left + at * left_stride);
            multiply_packed<T>({left, left_stride, count, static_cast<const T*>(weight),
                                all_columns, depth, first_column / kPanelRows, columns / kPanelRows,
                                sums, sums_stride});
            for (Index at = 0; at < count; at++) write(first + at, sums + at * sums_stride);
        }
    }

    void absorb(Index head) const {
        const Index size = args_.qk_nope_head_dim, qk_rope_head_dim = args_.cache.qk_rope_head_dim;
        auto* query = static_cast<const T*>(args_.query) + head * args_.head_stride;
        auto* query_ropes = static_cast<const T*>(args_.query_rope) + head * qk_rope_head_dim;
        project(
            args_.key_weight, args_.heads * kv_lora_rank_, head * kv_lora_rank_, kv_lora_rank_,
            size,
            [&](Index token, Left<T>* row) {
                convert(row, query + (first_token_ + token) * args_.token_stride, size);
            },
            [&](Index token, const float* absorbed) {
                T* row = queries_ + (token_rows_[token] + head) * width_;
                convert(row, absorbed, kv_lora_rank_);
                convert(row + kv_lora_rank_,
                        query_ropes + (first_token_ + token) * args_.heads * qk_rope_head_dim,
                        qk_rope_head_dim);
            });
    }

    void project_out(Index head) const {
        const Index size = args_.v_head_dim,
                    row = (head + 1) * args_.qk_nope_head_dim + head * size;
        T* out = static_cast<T*>(args_.out) + (first_token_ * args_.heads + head) * size;
        project(
            args_.up_projection, args_.heads * (args_.qk_nope_head_dim + size), row, size,
            kv_lora_rank_,
            [&](Index token, Left<T>* mean) {
                const Partial result = results_.from(token_rows_[token] + head);
                const float factor = 1 / result.total(0);
                for (Index at = 0; at < kv_lora_rank_; at += kLanes)
                    store_floats(mean + at, load<Floats>(result.values + at) * factor);
            },
            [&](Index token, const float* value) {
                convert(out + token * args_.heads * size, value, size);
            });
    }

    void pack_queries(const Span& span) const {
        const Index rows = span.tokens * args_.heads;
        T* panels = panels_ + span.first_row * width_;
        if (Index unpacked = rows % kPanelRows)
            std::fill_n(panels + (rows - unpacked) * width_, kPanelRows * width_, T{});
        for (Index row = 0; row < rows; row++)
            put_panel_row(panels + (row - row % kPanelRows) * width_, row % kPanelRows,
                          queries_ + (span.first_row + row) * width_, width_);
    }

    // A span's first chunk is written to the span's result, and a later chunk to `chunk_result`.
    void attend_chunk(const Span& span, Index key, const Partial& chunk_result) const {
        Chunk<T>(args_, span, key)
            .attend(panels_ + span.first_row * width_,
                    key ? chunk_result : results_.from(span.first_row));
    }

    void attend_whole_span(const Span& span) const {
        thread_local Scratch scratch;
        const Index rows = span.tokens * args_.heads;
        const Partial chunk_result{scratch.take(rows * Partial::stride(kv_lora_rank_)),
                                   kv_lora_rank_};
        pack_queries(span);
        for (Index key = 0; key < span.keys(); key += kKeysPerChunk) {
            attend_chunk(span, key, chunk_result);
            for (Index row = 0; key && row < rows; row++)
                results_.from(span.first_row).merge(chunk_result, row);
        }
    }

    // Splits the `count` longest spans by chunk, or each would occupy one thread while others wait.
    void attend_split_spans(Index count) const {
        thread_local Scratch scratch;
        std::vector<std::pair<const Span*, Index>> jobs;
        for (Index at = 0; at < count; at++)
            for (Index key = 0; key < spans_[at].keys(); key += kKeysPerChunk)
                jobs.emplace_back(&spans_[at], key);
        const Index wave = 4 * thread_count(), rows = span_tokens_ * args_.heads;
        const Partial chunk_results{scratch.take(wave * rows * Partial::stride(kv_lora_rank_)),
                                    kv_lora_rank_};
        parallel_for(count, [&](Index at) { pack_queries(spans_[at]); });
        for (Index first = 0, total = jobs.size(); first < total; first += wave) {
            const Index size = std::min(wave, total - first);
            parallel_for(size, [&](Index job) {
                auto [span, key] = jobs[first + job];
                attend_chunk(*span, key, chunk_results.from(job * rows));
            });
            for_each_row(rows, size * kv_lora_rank_, [&](Index row) {
                for (Index job = 0; job < size; job++) {
                    auto [span, key] = jobs[first + job];
                    if (key && row < span->tokens * args_.heads)
                        results_.from(span->first_row).merge(chunk_results.from(job * rows), row);
                }
            });
        }
    }

    const AttendArgs& args_;
    const Index first_token_, tokens_, kv_lora_rank_, width_, span_tokens_;
    std::vector<Span> spans_;
    std::vector<Index> token_rows_;
    T *queries_, *panels_;
    Partial results_;
};

void attend_latents(const AttendArgs& args) {
    const Index tokens = args.query_start_loc[args.requests], width = args.heads * args.v_head_dim;
    const Index token_rows = args.topk_indices ? round_up(args.heads, kPanelRows) : args.heads;
    const Index step = std::max<Index>(1, kRowsPerSlab / token_rows);
    with_float_type(args.cache.latents.dtype, [&](auto type) {
        using T = decltype(type);
        std::fill_n(static_cast<T*>(args.out) + tokens * width, (args.tokens - tokens) * width,
                    T{});
        for (Index token = 0; token < tokens; token += step)
            Slab<T>(args, token, std::min(token + step, tokens)).run();
    });
}

}  // namespace

KERNEL(write_latents, WriteArgs)
KERNEL(attend_latents, AttendArgs)
