// Reductions and transcendental functions on whole vectors.
#pragma once

#include <limits>

#include "simd.h"

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Returns b where either is NaN, so a running maximum passed as b skips NaNs.
template <class V>
INLINE V larger(V a, V b) {
    return a > b ? a : b;
}

// Combines the lanes pairwise: four at a time, then within the last four.
template <class Combine>
INLINE float reduce(Floats values, Combine combine) {
    using Four = float __attribute__((vector_size(16)));
    const char* bytes = reinterpret_cast<const char*>(&values);
    Four four = load<Four>(bytes);
    for (int part = 1; part < kLanes / 4; part++)
        four = combine(four, load<Four>(bytes + 16 * part));
    return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

INLINE float sum_of(Floats values) {
    return reduce(values, [](auto a, auto b) { return a + b; });
}

INLINE float max_of(Floats values) {
    return reduce(values, [](auto a, auto b) { return larger(a, b); });
}

// e^x to about two units in the last place. Zero below -87; stays at e^88 above 88.
INLINE Floats exponential(Floats x) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Floats bounded = x > 88.0f ? splat(88.0f) : x;
    Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(kRounder));
    Floats twos = shifted - kRounder;
    Floats rest = multiply_add(twos, splat(-0.693359375f), bounded);
    rest = multiply_add(twos, splat(2.12194440e-4f), rest);
    Floats series = splat(1.0f / 720);
    constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    for (float term : kTerms) series = multiply_add(series, rest, splat(term));
    Floats power = bits_as<Floats>((bits_as<Words>(shifted) + 127) << 23);
    return x < -87.0f ? Floats{} : series * power;
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE Floats hyperbolic_tangent(Floats x) {
    // Near zero the sigmoid form cancels, and a soft cap multiplies that error by the cap.
    Floats square = x * x;
    Floats series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315)));
    return square < 0.03f ? series : 2.0f * sigmoid(x + x) - 1.0f;
}
