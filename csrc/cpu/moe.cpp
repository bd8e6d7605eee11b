// MoE routing: choosing each token's experts, sorting tokens by expert, and combining the results.
#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

struct RouteArgs {
    float* weights;
    int32_t* chosen;
    FloatData logits;
    Index tokens, stride, experts;
    FloatData bias, factors;
    Index top_k, groups, top_groups, is_sigmoid, one_per_group, renormalize;
    double scale;
};

// Scores that are not yet taken are finite, so that even a token of NaNs gets distinct experts.
constexpr float kLowest = std::numeric_limits<float>::lowest(), kTaken = -kInfinity;

float at_least_finite(float value) { return value > kLowest ? value : kLowest; }

Index take_best(float* values, Index count) {
    float* best = std::max_element(values, values + count);
    *best = kTaken;
    return best - values;
}

void to_scores(float* x, Index count, bool is_sigmoid) {
    std::fill_n(x + count, kLanes, -kInfinity);
    const float highest = *std::max_element(x, x + count);
    for (Index at = 0; at < count; at += kLanes) {
        const Floats logits = load<Floats>(x + at);
        store(x + at, is_sigmoid ? sigmoid(logits) : exponential(logits - highest));
    }
    if (is_sigmoid) return;
    Floats total{};
    for (Index at = 0; at < count; at += kLanes) total += load<Floats>(x + at);
    const float factor = 1 / sum_of(total);
    for (Index at = 0; at < count; at += kLanes) store(x + at, load<Floats>(x + at) * factor);
}

void mask_groups(const RouteArgs& args, float* biased_scores, float* group_scores) {
    const Index size = args.experts / args.groups;
    for (Index group = 0; group < args.groups; group++) {
        float best = kLowest, second = kLowest;
        for (const float *at = biased_scores + group * size, *end = at + size; at < end; at++) {
            second = std::max(second, std::min(best, *at));
            best = std::max(best, *at);
        }
        group_scores[group] = at_least_finite(args.bias && size > 1 ? best + second : best);
    }
    for (Index kept = 0; kept < args.top_groups; kept++) take_best(group_scores, args.groups);
    for (Index group = 0; group < args.groups; group++) {
        if (group_scores[group] != kTaken) std::fill_n(biased_scores + group * size, size, kTaken);
    }
}

void route_token(const RouteArgs& args, Index token) {
    thread_local Scratch scratch;
    const Index experts = args.experts, padded = experts + kLanes, size = experts / args.groups;
    float *scores = scratch.take(3 * padded), *biased_scores = scores + padded,
          *work = biased_scores + padded;
    args.logits.read(token * args.stride, scores, experts);
    to_scores(scores, experts, args.is_sigmoid);
    args.bias ? args.bias.read(0, biased_scores, experts)
              : void(std::fill_n(biased_scores, experts, 0.0f));
    for (Index at = 0; at < experts; at++)
        biased_scores[at] = at_least_finite(biased_scores[at] + scores[at]);
    if (args.top_groups < args.groups) mask_groups(args, biased_scores, work);

    float *weights = args.weights + token * args.top_k, total = 0;
    int32_t* chosen = args.chosen + token * args.top_k;
    for (Index at = 0; at < args.top_k; at++) {
        chosen[at] = args.one_per_group ? at * size + take_best(biased_scores + at * size, size)
                                        : take_best(biased_scores, experts);
        total += weights[at] = scores[chosen[at]];
    }
    const float scale = args.renormalize ? args.scale / (total + 1e-20f) : args.scale;
    if (args.factors) args.factors.read(0, work, experts);
    for (Index at = 0; at < args.top_k; at++)
        weights[at] *= args.factors ? scale * work[chosen[at]] : scale;
}

void route(const RouteArgs& args) {
    for_each_row(args.tokens, 4 * args.experts * args.top_k,
                 [&](Index token) { route_token(args, token); });
}

struct PlaceArgs {
    int32_t* physical_ids;
    const int32_t *chosen, *replica_indices, *table;
    Index tokens, top_k, num_replicas, experts;
};

void place(const PlaceArgs& args) {
    for (Index at = 0; at < args.tokens * args.top_k; at++) {
        const Index replica = args.replica_indices[at / args.top_k], expert = args.chosen[at];
        if (replica < 0 || replica >= args.num_replicas || expert < 0 || expert >= args.experts)
            throw std::out_of_range("a token's choice is outside the table of physical experts");
        args.physical_ids[at] = args.table[replica * args.experts + expert];
    }
}

struct SortArgs {
    char* rows;
    int64_t* counts;
    int32_t* places;
    const char* x;
    const int32_t* chosen;
    Index tokens, top_k, experts, first_held, num_held, stride_bytes, row_bytes;
};

void sort_by_expert(const SortArgs& args) {
    thread_local Scratch scratch;
    const Index choices = args.tokens * args.top_k;
    auto local_expert = [&](Index at) {
        const Index number = args.chosen[at] - args.first_held;
        return number < args.num_held ? number : -1;
    };
    std::fill_n(args.counts, args.num_held, 0);
    for (Index at = 0; at < choices; at++) {
        if (args.chosen[at] < 0 || args.chosen[at] >= args.experts)
            throw std::out_of_range("a token's choice is outside the experts");
        if (local_expert(at) >= 0) args.counts[local_expert(at)]++;
    }
    Index* next = scratch.take<Index>(args.num_held);
    for (Index expert = 0, row = 0; expert < args.num_held; row += args.counts[expert++])
        next[expert] = row;
    for (Index at = 0; at < choices; at++)
        args.places[at] = local_expert(at) < 0 ? -1 : next[local_expert(at)]++;
    for_each_row(choices, args.row_bytes / 8, [&](Index at) {
        if (args.places[at] < 0) return;
        std::memcpy(args.rows + args.places[at] * args.row_bytes,
                    args.x + at / args.top_k * args.stride_bytes, args.row_bytes);
    });
}

struct OwnersArgs {
    int32_t* row_tokens;
    const int32_t* places;
    Index tokens, top_k;
};

void find_owners(const OwnersArgs& args) {
    std::fill_n(args.row_tokens, args.tokens * args.top_k, 0);
    for (Index at = 0; at < args.tokens * args.top_k; at++) {
        if (args.places[at] >= 0) args.row_tokens[args.places[at]] = at / args.top_k;
    }
}

struct BiasArgs {
    FloatData rows, bias;
    Index num_rows, size;
    const int64_t* counts;
    Index experts;
};

void add_expert_bias(const BiasArgs& args) {
    thread_local Scratch ends_scratch;
    Index *ends = ends_scratch.take<Index>(args.experts), used = 0;
    for (Index expert = 0; expert < args.experts; expert++) {
        if (args.counts[expert] < 0 || args.counts[expert] > args.num_rows - used)
            throw std::out_of_range("an expert's row is outside the sorted rows");
        ends[expert] = used += args.counts[expert];
    }
    for_each_row(used, args.size, [&](Index row) {
        thread_local Scratch scratch;
        float *sums = scratch.take(2 * args.size), *bias = sums + args.size;
        const Index expert = std::upper_bound(ends, ends + args.experts, row) - ends;
        args.rows.read(row * args.size, sums, args.size);
        args.bias.read(expert * args.size, bias, args.size);
        for (Index at = 0; at < args.size; at++) sums[at] += bias[at];
        args.rows.write(row * args.size, sums, args.size);
    });
}

struct CombineArgs {
    FloatData out, rows, weights;
    const int32_t* places;
    Index tokens, top_k, stride, size;
};

void combine(const CombineArgs& args) {
    for_each_row(args.tokens, args.top_k * args.size, [&](Index token) {
        thread_local Scratch scratch;
        const Index padded = round_up(args.size, kLanes);
        float *total = scratch.take(2 * padded + args.top_k), *row = total + padded;
        float* weights = row + padded;
        std::fill_n(total, 2 * padded, 0.0f);
        args.weights.read(token * args.top_k, weights, args.top_k);
        for (Index choice = 0; choice < args.top_k; choice++) {
            const Index place = args.places[token * args.top_k + choice];
            if (place < 0) continue;
            args.rows.read(place * args.stride, row, args.size);
            const Floats weight = splat(weights[choice]);
            for (Index at = 0; at < padded; at += kLanes)
                store(total + at,
                      multiply_add(load<Floats>(row + at), weight, load<Floats>(total + at)));
        }
        args.out.write(token * args.size, total, args.size);
    });
}

}  // namespace

KERNEL(route, RouteArgs)
KERNEL(place, PlaceArgs)
KERNEL(sort_by_expert, SortArgs)
KERNEL(find_owners, OwnersArgs)
KERNEL(add_expert_bias, BiasArgs)
KERNEL(combine, CombineArgs)
