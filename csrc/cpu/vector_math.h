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

constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 127, to about two units in the last place. Zero below -100: smaller results
// would soon be subnormal, which some processors compute a hundred times slower.
INLINE Floats power_of_two(Floats x) {
    // Adding this leaves the biased nearest integer in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    constexpr float kTerms[] = {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f};
    Floats shifted = x + kRounder, rest = x - (shifted - kRounder);
    Floats series = splat(0.00132647271f);  // a minimax fit of 2^rest
    for (float term : kTerms) series = multiply_add(series, rest, splat(term));
    return x < -100.0f ? Floats{} : series * bits_as<Floats>(bits_as<Words>(shifted) << 23);
}

// e^x, clamped to e^88.
INLINE Floats exponential(Floats x) {
    return power_of_two((x > 88.0f ? splat(88.0f) : x) * kLog2E);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE Floats hyperbolic_tangent(Floats x) {
    // Near zero the sigmoid form cancels, and a soft cap multiplies that error by the cap.
    Floats square = x * x;
    Floats series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315)));
    return square < 0.03f ? series : 2.0f * sigmoid(x + x) - 1.0f;
}

INLINE Floats gelu_tanh(Floats x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

// The standard normal CDF, to within 2e-7: Abramowitz and Stegun's 7.1.26.
INLINE Floats normal_cdf(Floats x) {
    constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats t = 1.0f / multiply_add(larger(x, -x), splat(0.3275911f * 0.70710678f), splat(1));
    Floats series = splat(1.061405429f);
    for (float term : kTerms) series = multiply_add(series, t, splat(term));
    Floats tail = 0.5f * t * series * power_of_two(x * x * (-0.5f * kLog2E));
    return x < 0.0f ? tail : 1.0f - tail;
}
