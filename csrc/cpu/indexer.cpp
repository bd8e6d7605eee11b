// The indexer of sparse attention: it scores each key that a token can see, and keeps the best.
//
// The cached keys are panels, so the matmul reads them where they lie, with a token's heads as its
// left operand. Scores are held for a few tokens at a time. Each is summed in one fixed order, and
// a tie goes to the earlier key, so a token's result does not depend on the batch.
#include <cmath>
#include <numeric>

#include "matmul.h"
#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

constexpr Index kKeysPerTile = 64, kKeysPerTask = 1024;
constexpr Index kScoresAtOnce = 1 << 21;  // bounds the scratch memory of a long prompt

struct Cache {
    FloatData keys;   // has the activations' dtype, even if the cache is int8
    Float16* scales;  // one for each key; null unless the cache is int8
    Index block_size, head_size;
};

struct WriteArgs {
    Cache cache;
    const void* key;
    Index key_stride;
    const int32_t* slot_mapping;
    Index tokens;
};

// An int8 key lies in the order of T's panels, so that widening it moves nothing.
template <class T>
void write_key(const Cache& cache, Index slot, const T* key) {
    const Index size = cache.head_size, row = slot % kPanelRows, panel = (slot - row) * size;
    if (!cache.scales)
        return put_panel_row(static_cast<T*>(cache.keys.address) + panel, row, key, size);
    thread_local Scratch wide_scratch, narrow_scratch;
    float* wide = wide_scratch.take(size);
    int8_t* narrow = narrow_scratch.take<int8_t>(size);
    convert(wide, key, size);
    float scale = 0;
    for (Index at = 0; at < size; at++) scale = larger(std::abs(wide[at]) / 127, scale);
    for (Index at = 0; at < size; at++) wide[at] = scale > 0 ? wide[at] / scale : 0;
    convert(narrow, wide, size);
    convert(cache.scales + slot, &scale, 1);
    int8_t* keys = static_cast<int8_t*>(cache.keys.address) + panel;
    for (Index at = 0; at < size; at++) keys[panel_offset<T>(row, at)] = narrow[at];
}

void write_index_keys(const WriteArgs& args) {
    with_float_type(args.cache.keys.dtype, [&](auto type) {
        auto* keys = static_cast<const decltype(type)*>(args.key);
        for_each_row(args.tokens, 8 * args.cache.head_size, [&](Index token) {
            const Index slot = args.slot_mapping[token];
            if (slot >= args.cache.block_size)  // or it is a padding token
                write_key(args.cache, slot, keys + token * args.key_stride);
        });
    });
}

struct SelectArgs {
    Cache cache;
    int32_t* out;  // [tokens, topk]
    const void *query, *weights;
    Index query_stride, weights_stride, heads, topk;
    const int32_t *query_start_loc, *seq_lens, *block_table;
    Index requests, block_table_stride;
};

// A token that sees more keys than it may keep.
struct Token {
    Index index, request, keys;
    Index first_score;
};

template <class T>
void score_keys(const SelectArgs& args, const Token& token, Index first_key, float* scores) {
    thread_local Scratch query_scratch, weight_scratch, panel_scratch, product_scratch;
    const Cache& cache = args.cache;
    const Index size = cache.head_size, heads = args.heads;
    Left<T>* query = query_scratch.take<Left<T>>(heads * size);
    float* weights = weight_scratch.take(heads);
    float* products = product_scratch.take(heads * kKeysPerTile);
    convert(query, static_cast<const T*>(args.query) + token.index * args.query_stride,
            heads * size);
    convert(weights, static_cast<const T*>(args.weights) + token.index * args.weights_stride,
            heads);
    const int32_t* blocks = args.block_table + token.request * args.block_table_stride;
    auto slot_of = [&](Index key) {
        return blocks[key / cache.block_size] * cache.block_size + key % cache.block_size;
    };
    const Index end = std::min(first_key + kKeysPerTask, round_up(token.keys, kPanelRows));
    for (Index key = first_key, count; key < end; key += count) {
        count = std::min({kKeysPerTile, end - key, cache.block_size - key % cache.block_size});
        const Index slot = slot_of(key);
        const T *panels, *next = nullptr;
        if (cache.scales) {
            T* wide = panel_scratch.take<T>(count * size);
            convert(wide, static_cast<const int8_t*>(cache.keys.address) + slot * size,
                    count * size);
            panels = wide;
        } else {
            auto* keys = static_cast<const T*>(cache.keys.address);
            panels = keys + slot * size;
            if (key + count < end) next = keys + slot_of(key + count) * size;
        }
        multiply<T>({query, size, heads, panels, kPanelRows * size, count / kPanelRows, size,
                     products, kKeysPerTile, false, next});
        for (Index at = 0; at < count; at += kLanes) {
            Floats sum = {};
            for (Index head = 0; head < heads; head++) {
                const Floats product = load<Floats>(products + head * kKeysPerTile + at);
                sum = multiply_add(larger(product, Floats{}), splat(weights[head]), sum);
            }
            if (cache.scales) sum *= load_floats(cache.scales + slot + at);
            // A NaN has no order, and sorting it could read out of bounds.
            store(scores + key + at, sum == sum ? sum : splat(-kInfinity));
        }
    }
}

// Writes the positions of the highest scores, in ascending order.
void keep_best(const float* scores, Index keys, Index topk, int32_t* out) {
    thread_local Scratch scratch;
    float* ranked = scratch.take(keys);
    std::copy_n(scores, keys, ranked);
    std::nth_element(ranked, ranked + topk - 1, ranked + keys, std::greater<>());
    const float lowest = ranked[topk - 1];
    Index ties = std::count(ranked, ranked + topk, lowest);
    for (Index key = 0, kept = 0; kept < topk; key++) {
        out[kept] = key;
        kept += scores[key] > lowest || (scores[key] == lowest && ties-- > 0);
    }
}

template <class T>
void select_for(const SelectArgs& args, const std::vector<Token>& tokens, Index score_count) {
    thread_local Scratch scratch;
    float* scores = scratch.take(score_count);
    std::vector<std::pair<const Token*, Index>> tasks;
    for (const Token& token : tokens)
        for (Index key = 0; key < token.keys; key += kKeysPerTask) tasks.emplace_back(&token, key);
    parallel_for(tasks.size(), [&](Index task) {
        auto [token, key] = tasks[task];
        score_keys<T>(args, *token, key, scores + token->first_score);
    });
    parallel_for(tokens.size(), [&](Index at) {
        const Token& token = tokens[at];
        keep_best(scores + token.first_score, token.keys, args.topk,
                  args.out + token.index * args.topk);
    });
}

void select_keys(const SelectArgs& args) {
    std::vector<Token> tokens;
    Index score_count = 0;
    auto flush = [&] {
        with_float_type(args.cache.keys.dtype,
                        [&](auto type) { select_for<decltype(type)>(args, tokens, score_count); });
        tokens.clear();
        score_count = 0;
    };
    for (Index request = 0; request < args.requests; request++) {
        const Index end = args.query_start_loc[request + 1];
        for (Index token = args.query_start_loc[request]; token < end; token++) {
            const Index keys = args.seq_lens[request] - (end - 1 - token);
            if (keys <= args.topk) {
                int32_t* out = args.out + token * args.topk;
                std::iota(out, out + keys, 0);
                std::fill(out + keys, out + args.topk, -1);
                continue;
            }
            tokens.push_back({token, request, keys, score_count});
            score_count += round_up(keys, kPanelRows);
            if (score_count >= kScoresAtOnce) flush();
        }
    }
    if (score_count) flush();
}

}  // namespace

KERNEL(write_index_keys, WriteArgs)
KERNEL(select_keys, SelectArgs)
