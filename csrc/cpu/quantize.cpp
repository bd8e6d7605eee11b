// Quantizing activations to int8.
#include <utility>

#include "byte_dot.h"
#include "quantized.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

constexpr int kVectors = kGroup / kLanes;

// Exchanges lanes that are Distance apart.
template <int Distance, class V, int... Lane>
INLINE V swapped(V values, std::integer_sequence<int, Lane...>) {
    return V{values[Lane ^ Distance]...};
}

// Combines each lane with those whose numbers differ from its own in the given bits.
template <int Bits, class V, class Combine>
INLINE V reduce_lanes(V values, Combine combine) {
    if constexpr (Bits % kLanes == 0) {
        return values;
    } else {
        constexpr int kLowest = Bits & -Bits;
        V other = swapped<kLowest>(values, std::make_integer_sequence<int, kLanes>{});
        return reduce_lanes<Bits - kLowest>(combine(values, other), combine);
    }
}

constexpr auto add = [](auto a, auto b) { return a + b; };
constexpr auto highest = [](Floats a, Floats b) { return larger(a, b); };
// The lanes that share a 16-bit sum: neighbours, and the same two of every four.
constexpr int kPair = 1, kFourApart = 12, kAll = 15;

INLINE Floats magnitude(const float* from) {
    return bits_as<Floats>(load<Words>(from) & 0x7fffffffu);
}

INLINE Floats max_magnitude(const float* x, Index count) {
    Floats largest{};
    for (Index at = 0; at < count; at += kLanes) largest = larger(largest, magnitude(x + at));
    return reduce_lanes<kAll>(largest, highest);
}

// The smallest scale at which no int8 weights can overflow a 16-bit sum. After quantization, the
// magnitudes of a pair add up to at most 128, and those of a whole sum to 255. This costs almost no
// precision in a group with an outlier, where most of the error arises.
INLINE Floats scale_for_short_sums(const float* x) {
    Floats largest{}, total{};
    for (int at = 0; at < kGroup; at += kLanes) {
        Floats pairs = reduce_lanes<kPair>(magnitude(x + at), add);
        largest = larger(largest, pairs);
        total += pairs;
    }
    total = reduce_lanes<kFourApart>(total, add);
    return reduce_lanes<kAll - kPair>(larger(largest * (1 / 127.0f), total * (1 / 246.9f)),
                                      highest);
}

template <class Quantize>
INLINE void quantize_run(const float* x, Index groups, float scale, WeightFormat format,
                         QuantizedGroup* to, Index stride, Quantize quantize) {
    Ints total{};
    for (Index group = 0; group < groups; group++, x += kGroup) {
        for (int vector = 0; vector < kVectors; vector++) {
            Ints quantized = quantize(load<Floats>(x + vector * kLanes));
            store(to[group * stride].values + vector * kLanes, narrow_to_bytes(quantized));
            total += quantized;
        }
        to[group * stride].scale = scale;
    }
    total = reduce_lanes<kPair + kFourApart>(total, add);
    if (has_offsets(format)) {
        to->start = bits_as<int32_t>(-static_cast<float>(total[0] + total[2]));
        return;
    }
    total *= !multiplies_bytes(format) ? -8 : kHasSignedDot ? 0 : -128;
    to->start = kHasShortSums ? uint16_t(total[0]) | uint32_t(total[2]) << 16 : total[0] + total[2];
}

}  // namespace

void QuantizedArgs::read_row(Index row, float* to) const {
    if (input_order) {
        thread_local Scratch scratch;
        float* from = scratch.take(1 + inputs) + 1;
        from[-1] = 0;
        x.read(row * x_stride, from, inputs);
        for (Index at = 0; at < depth; at++) to[at] = from[input_order[at]];
    } else {
        x.read(row * x_stride, to, depth);
    }
    std::fill(to + depth, to + groups() * kGroup, 0.0f);
}

void quantize_row(const QuantizedArgs& args, WeightFormat format, Index row, QuantizedGroup* to,
                  Index stride) {
    thread_local Scratch scratch;
    const Index groups = args.groups(), padded = groups * kGroup, run = args.groups_per_run();
    float *x = scratch.take(padded + groups), *scales = x + padded;
    args.read_row(row, x);

    auto quantize_from = [&](Index at, float scale, auto quantize) {
        quantize_run(x + at * kGroup, std::min(run, groups - at), scale, format, to + at * stride,
                     stride, quantize);
    };
    if (args.input_mode == InputMode::kDynamic) {
        // Compute all scales first, so that no run waits for the latency of its own scale.
        const bool is_bounded = kHasShortSums && multiplies_bytes(format);
        for (Index at = 0; at < groups; at += run) {
            const float* first = x + at * kGroup;
            const Index count = std::min(run, groups - at) * kGroup;
            scales[at] = (is_bounded ? scale_for_short_sums(first)
                                     : max_magnitude(first, count) * (1 / 127.0f))[0];
        }
        for (Index at = 0; at < groups; at += run) {
            const float factor = scales[at] > 1e-30f ? 1 / scales[at] : 0;
            quantize_from(at, scales[at],
                          [=](Floats value) { return nearest_integers(value * factor); });
        }
        return;
    }
    // Static and per-token quantization divide by the scale, as a checkpoint's formula does.
    const float scale = args.input_mode == InputMode::kStatic ? args.input_scale
                                                              : max_magnitude(x, padded)[0] / 127;
    const float divisor = scale > 0 ? scale : 1, offset = args.input_offset;
    for (Index at = 0; at < groups; at += run)
        quantize_from(at, scale,
                      [=](Floats value) { return round_to_int8(value / divisor + offset); });
}
