// Choosing tokens from rows of float logits. NaNs count as forbidden, and a row with nothing
// allowed still gives a valid id, so that no request can stop the engine.
#include <cmath>
#include <functional>

#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

struct Logits {
    float* values;
    Index rows, stride, size;

    // Calls visit(at, vector) across a row; lanes past its end hold minus infinity.
    template <class Visit>
    INLINE void scan(Index row, Visit visit) const {
        const float* from = values + row * stride;
        Index at = 0;
        for (; at + kLanes <= size; at += kLanes) visit(at, load<Floats>(from + at));
        Floats tail = splat(-kInfinity);
        std::memcpy(&tail, from + at, (size - at) * sizeof(float));
        visit(at, tail);
    }

    float highest(Index row) const {
        Floats best = splat(-kInfinity);
        scan(row, [&](Index, Floats logits) { best = larger(logits, best); });
        return max_of(best);
    }

    Index first_highest(Index row) const {
        // Each lane keeps its highest logit, and where the vector with the first such one starts.
        Floats best = splat(-kInfinity);
        Ints starts{};
        scan(row, [&](Index at, Floats logits) {
            starts = logits > best ? Ints{} + int(at) : starts;
            best = larger(logits, best);
        });
        const float peak = max_of(best);
        Index first = size;
        for (int lane = 0; lane < kLanes; lane++) {
            if (best[lane] == peak) first = std::min<Index>(first, starts[lane] + lane);
        }
        return first % size;
    }
};

struct ArgmaxArgs {
    int64_t* out;
    Logits logits;
};

void argmax(const ArgmaxArgs& args) {
    for_each_row(args.logits.rows, args.logits.size,
                 [&](Index row) { args.out[row] = args.logits.first_highest(row); });
}

// The k-th highest of a row, in one pass that keeps a heap of the best so far.
float kth_highest(const float* logits, Index size, Index k, float* heap) {
    std::fill_n(heap, k, -kInfinity);
    for (Index at = 0; at < size; at++) {
        if (!(logits[at] > heap[0])) continue;
        std::pop_heap(heap, heap + k, std::greater<>());
        heap[k - 1] = logits[at];
        std::push_heap(heap, heap + k, std::greater<>());
    }
    return heap[0];
}

// The lowest logit of the smallest set that has probability p, among those not below `floor`.
float nucleus_floor(const Logits& logits, Index row, float floor, double p, float* candidates) {
    const float peak = logits.highest(row), *values = logits.values + row * logits.stride;
    double total = 0;
    logits.scan(row, [&](Index, Floats x) {
        total += sum_of(x >= floor ? exponential(x - peak) : Floats{});
    });
    // All tokens below this together fall short of 1 - p, so only the others need sorting.
    const float negligible = std::max<float>(floor, peak + std::log((1 - p) * total / logits.size));
    float* end = std::copy_if(values, values + logits.size, candidates,
                              [=](float x) { return x >= std::min(negligible, peak); });
    std::make_heap(candidates, end);
    for (double mass = 0; end > candidates && (mass == 0 || mass < p * total);) {
        floor = candidates[0];
        mass += std::exp(double(floor) - peak);
        std::pop_heap(candidates, end--);
    }
    return floor;
}

struct FilterArgs {
    Logits logits;
    const int32_t* top_k;
    const float* top_p;
};

void top_k_top_p(const FilterArgs& args) {
    const Index size = args.logits.size;
    for_each_row(args.logits.rows, size, [&](Index row) {
        thread_local Scratch scratch;
        float *values = args.logits.values + row * args.logits.stride, *work = scratch.take(size);
        float floor = -kInfinity;
        if (args.top_k && args.top_k[row] < size)
            floor = kth_highest(values, size, std::max(args.top_k[row], 1), work);
        if (args.top_p && args.top_p[row] < 1)
            floor = nucleus_floor(args.logits, row, floor, args.top_p[row], work);
        for (Index at = 0; at < size; at++)
            values[at] = values[at] >= floor ? values[at] : -kInfinity;
    });
}

template <class W>
INLINE W hash_bits(W bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

// 31 random bits that depend on nothing but the seed and the token.
template <class W>
INLINE W noise(W token, uint64_t seed) {
    return hash_bits(hash_bits(token + hash_bits(uint32_t(seed))) ^ uint32_t(seed >> 32)) >> 1;
}

struct SampleArgs {
    int64_t* out;
    Logits logits;
    const float* draws;
};

// The exponential race: each token draws an exponential time, divided by its probability, and the
// earliest wins. Unlike with an inverse CDF, rounding errors in the logits rarely change the
// winner.
void sample(const SampleArgs& args) {
    const Logits& logits = args.logits;
    for_each_row(logits.rows, logits.size, [&](Index row) {
        thread_local Scratch scratch;
        float* bounds = scratch.take(logits.size + kLanes);
        const float peak = logits.highest(row), *values = logits.values + row * logits.stride;
        const uint64_t seed = bits_as<uint32_t>(args.draws[row]) * 0x9e3779b97f4a7c15;
        // -log(1 - u) is at least u, which rules out nearly every token without a logarithm.
        logits.scan(row, [&](Index at, Floats x) {
            Ints bits = bits_as<Ints>(noise(bits_as<Words>(lane_numbers() + int(at)), seed));
            Floats uniform = (__builtin_convertvector(bits, Floats) + 0.5f) * 0x1p-31f;
            store(bounds + at, exponential(x - peak) / uniform * 1.0001f);
        });
        Index winner = -1;
        double fastest = 0;
        for (Index token = 0; token < logits.size; token++) {
            if (!(bounds[token] > fastest)) continue;
            double time = -std::log1p(-(noise(uint32_t(token), seed) + 0.5) * 0x1p-31);
            double speed = std::exp(double(values[token]) - peak) / time;
            if (speed > fastest) {
                fastest = speed;
                winner = token;
            }
        }
        args.out[row] = winner < 0 ? logits.first_highest(row) : winner;
    });
}

}  // namespace

KERNEL(argmax, ArgmaxArgs)
KERNEL(top_k_top_p, FilterArgs)
KERNEL(sample, SampleArgs)
