// The Mamba operators: a causal convolution, Mamba-2's scan, the gated delta rule and the gated
// norm.
#include <cmath>

#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

// A float tensor of [tokens, ...], where only the first dimension may have gaps.
struct Strided {
    FloatData data;
    Index stride;

    void read(Index token, Index offset, float* to, Index count) const {
        data.read(token * stride + offset, to, count);
    }

    float at(Index token, Index offset) const {
        float value;
        read(token, offset, &value, 1);
        return value;
    }
};

struct MambaMetadata {
    const int32_t *query_start_loc, *blocks;
    Index count, width, tokens, cache_blocks;

    Index source(Index request) const { return blocks[request * width]; }

    // The block for the state after this token of the step, or -1 if that state is not kept.
    Index target(Index request, Index token) const {
        const Index start = query_start_loc[request], end = query_start_loc[request + 1];
        if (end - start <= width) return blocks[request * width + token - start];
        return token == end - 1 ? source(request) : -1;
    }

    // Checks the blocks, and zeroes the outputs of padding tokens.
    void prepare(const FloatData& out, Index columns) const {
        for (Index at = 0; at < count * width; at++)
            if (blocks[at] < 0 || blocks[at] >= cache_blocks)
                throw std::out_of_range("a state is outside the cache");
        if (query_start_loc[count] > tokens)
            throw std::out_of_range("a request is outside the batch");
        with_float_type(out.dtype, [&](auto type) {
            auto* rows = static_cast<decltype(type)*>(out.address);
            std::fill(rows + query_start_loc[count] * columns, rows + tokens * columns, type);
        });
    }
};

// Per-thread scratch, zeroed so that loops need no scalar tail.
float* zeroed_floats(Index count) {
    thread_local Scratch scratch;
    float* floats = scratch.take(count);
    std::fill_n(floats, count, 0.0f);
    return floats;
}

INLINE Floats silu(Floats x) { return x * sigmoid(x); }

float sum_of_squares(const float* row, Index size) {
    Floats sums{};
    for (Index at = 0; at < size; at += kLanes)
        sums = multiply_add(load<Floats>(row + at), load<Floats>(row + at), sums);
    return sum_of(sums);
}

struct ConvolveArgs {
    FloatData out;
    Strided x;
    const float *taps, *bias;
    FloatData conv_state;
    Index width, channels;
    MambaMetadata batch;
};

void convolve(const ConvolveArgs& args) {
    constexpr Index kSlab = 512;  // the channels of one task
    const Index width = args.width, channels = args.channels, slabs = divide_up(channels, kSlab);
    args.batch.prepare(args.out, channels);
    parallel_for(args.batch.count * slabs, [&](Index task) {
        const Index request = task / slabs, first = task % slabs * kSlab;
        const Index start = args.batch.query_start_loc[request],
                    end = args.batch.query_start_loc[request + 1];
        if (start == end) return;
        const Index count = std::min(kSlab, channels - first);
        float* taps = zeroed_floats((2 * width + 2) * kSlab);
        float *ring = taps + width * kSlab, *bias = ring + width * kSlab, *sums = bias + kSlab;
        auto input = [&](Index age) { return ring + age % width * kSlab; };
        auto stored = [&](Index block, Index row) {
            return (block * (width - 1) + row) * channels + first;
        };
        for (Index tap = 0; tap < width; tap++)
            for (Index at = 0; at < count; at++)
                taps[tap * kSlab + at] = args.taps[(first + at) * width + tap];
        if (args.bias) convert(bias, args.bias + first, count);
        for (Index row = 0; row < width - 1; row++)
            args.conv_state.read(stored(args.batch.source(request), row), input(row), count);

        for (Index done = 0; done < end - start; done++) {
            args.x.read(start + done, first, input(done + width - 1), count);
            for (Index tap = 0; tap < width; tap++) {
                const float *x = input(done + tap), *previous = tap ? sums : bias;
                for (Index at = 0; at < count; at += kLanes)
                    store(sums + at,
                          multiply_add(load<Floats>(x + at), load<Floats>(taps + tap * kSlab + at),
                                       load<Floats>(previous + at)));
            }
            for (Index at = 0; at < count; at += kLanes)
                store(sums + at, silu(load<Floats>(sums + at)));
            args.out.write((start + done) * channels + first, sums, count);
            if (const Index block = args.batch.target(request, start + done); block >= 0)
                for (Index row = 0; row < width - 1; row++)
                    args.conv_state.write(stored(block, row), input(done + 1 + row), count);
        }
    });
}

struct RecurArgs {
    FloatData out;
    Strided query, key, value, steps;
    Strided gates;  // for the delta rule
    const float *step_bias, *rates;
    const float* skip;  // for Mamba-2
    FloatData ssm_state;
    Index state_stride, key_heads, key_size, heads, value_size;
    double epsilon;
    MambaMetadata batch;
};

// A head's state is stored as [key size, value size]. Vectors then run along the values, so no sum
// crosses lanes. A tile of the state stays in the L1 cache for both passes.
constexpr Index kTileVectors = 4, kTile = kTileVectors * kLanes;

struct Token {
    const float *query, *key;
    float decay, gain, skip;
};

// Advances one tile of the state by a token, and replaces `values` with the outputs.
template <bool IsDelta>
INLINE void advance(float* state, Index stride, Index key_size, Token token, float* values) {
    Floats update[kTileVectors] = {}, result[kTileVectors];
    if constexpr (IsDelta) {
        for (Index row = 0; row < key_size; row++) {
            UNROLLED for (Index v = 0; v < kTileVectors; v++) {
                Floats old = load<Floats>(state + row * stride + v * kLanes);
                update[v] = multiply_add(old, splat(token.key[row]), update[v]);
            }
        }
    }
    UNROLLED for (Index v = 0; v < kTileVectors; v++) {
        Floats value = load<Floats>(values + v * kLanes);
        update[v] = token.gain * (value - token.decay * update[v]);
        result[v] = token.skip * value;
    }
    for (Index row = 0; row < key_size; row++) {
        const Floats key = splat(token.key[row]), query = splat(token.query[row]);
        UNROLLED for (Index v = 0; v < kTileVectors; v++) {
            float* place = state + row * stride + v * kLanes;
            Floats next = multiply_add(update[v], key, token.decay * load<Floats>(place));
            store(place, next);
            result[v] = multiply_add(next, query, result[v]);
        }
    }
    UNROLLED for (Index v = 0; v < kTileVectors; v++) store(values + v * kLanes, result[v]);
}

void l2_normalize(float* row, Index size, float length, float epsilon) {
    const float scale = length / std::sqrt(sum_of_squares(row, size) + epsilon);
    for (Index at = 0; at < size; at += kLanes) store(row + at, load<Floats>(row + at) * scale);
}

void recur_one_head(const RecurArgs& args, Index request, Index head) {
    const Index start = args.batch.query_start_loc[request],
                end = args.batch.query_start_loc[request + 1];
    if (start == end) return;
    const Index keys = args.key_size, size = args.value_size, stride = round_up(size, kTile);
    const Index shared = head / (args.heads / args.key_heads) * keys;
    auto stored = [&](Index block, Index row) {
        return block * args.state_stride + (head * keys + row) * size;
    };
    float* values = zeroed_floats(stride + 2 * round_up(keys, kLanes));
    float *query = values + stride, *key = query + round_up(keys, kLanes);
    thread_local Scratch scratch;
    float* state = scratch.take(keys * stride);
    for (Index row = 0; row < keys; row++) {
        args.ssm_state.read(stored(args.batch.source(request), row), state + row * stride, size);
        std::fill(state + row * stride + size, state + (row + 1) * stride, 0.0f);
    }
    for (Index at = start; at < end; at++) {
        args.query.read(at, shared, query, keys);
        args.key.read(at, shared, key, keys);
        args.value.read(at, head * size, values, size);
        const float raw = args.steps.at(at, head) + args.step_bias[head];
        const float step = raw > 20 ? raw : std::log1p(std::exp(raw));
        // Not std::exp, whose subnormal results are slow to multiply by.
        Token token{query, key, exponential(splat(args.rates[head] * step))[0], step, 0};
        if (args.skip) {
            token.skip = args.skip[head];
            for (Index tile = 0; tile < size; tile += kTile)
                advance<false>(state + tile, stride, keys, token, values + tile);
        } else {
            l2_normalize(query, keys, 1 / std::sqrt(float(keys)), args.epsilon);
            l2_normalize(key, keys, 1, args.epsilon);
            token.gain = sigmoid(splat(args.gates.at(at, head)))[0];
            for (Index tile = 0; tile < size; tile += kTile)
                advance<true>(state + tile, stride, keys, token, values + tile);
        }
        args.out.write((at * args.heads + head) * size, values, size);
        if (const Index block = args.batch.target(request, at); block >= 0)
            for (Index row = 0; row < keys; row++)
                args.ssm_state.write(stored(block, row), state + row * stride, size);
    }
}

void recur(const RecurArgs& args) {
    args.batch.prepare(args.out, args.heads * args.value_size);
    parallel_for(args.batch.count * args.heads,
                 [&](Index task) { recur_one_head(args, task / args.heads, task % args.heads); });
}

struct GatedNormArgs {
    FloatData out;
    Strided x, gate, weight;  // the weight's stride is that of its groups
    Index tokens, groups, size;
    double epsilon;
    Index gate_first;
};

void gated_norm(const GatedNormArgs& args) {
    const Index size = args.size, padded = round_up(size, kLanes);
    for_each_row(args.tokens * args.groups, 2 * size, [&](Index row) {
        const Index token = row / args.groups, group = row % args.groups;
        float *x = zeroed_floats(3 * padded), *gate = x + padded, *weight = gate + padded;
        args.x.read(token, group * size, x, size);
        args.gate.read(token, group * size, gate, size);
        args.weight.read(group, 0, weight, size);
        for (Index at = 0; at < size; at += kLanes)
            store(gate + at, load<Floats>(x + at) * silu(load<Floats>(gate + at)));
        const float variance = sum_of_squares(args.gate_first ? gate : x, size) / size;
        const float scale = 1 / std::sqrt(variance + float(args.epsilon));
        for (Index at = 0; at < size; at += kLanes)
            store(x + at, load<Floats>(gate + at) * scale * load<Floats>(weight + at));
        args.out.write(row * size, x, size);
    });
}

}  // namespace

KERNEL(convolve, ConvolveArgs)
KERNEL(recur, RecurArgs)
KERNEL(gated_norm, GatedNormArgs)
