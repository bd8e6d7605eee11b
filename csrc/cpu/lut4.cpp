// Quantizing float weights to lut4: the search that `search_lut4` in ops/lut4.py defines.
//
// No multiplication is fused with an addition, and no sum runs across lanes, so every level gives
// the same codes and scales.

#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

constexpr int kGroup = 32, kCodes = 16, kTrials = 32, kBinsPerUnit = 128;
constexpr int kTrialVectors = kTrials / kLanes;

struct Lut4Args {
    int8_t* codes;  // [rows][depth], each the index into `table` less 8
    float* scales;  // [rows][depth / kGroup]
    FloatData weight;
    const float* importance;  // of each input
    const int8_t* table;      // ascending
    const float* rounded;     // [bin][trial]: the table's value for a weight in that bin
    Index rows, depth;
};

// The weight of the largest magnitude; of two, the negative one.
INLINE float signed_largest(const float* x) {
    Floats high{}, low{};
    for (int at = 0; at < kGroup; at += kLanes) {
        const Floats values = load<Floats>(x + at);
        high = values > high ? values : high;
        low = values < low ? values : low;
    }
    const float highest = max_of(high), lowest = -max_of(-low);
    return highest > -lowest ? highest : lowest;
}

// The least-squares scale of the best trial. Each lane follows one trial.
INLINE float best_scale(const float* unit, const float* importance, const float* rounded) {
    int32_t bins[kGroup];
    float weighted[kGroup];
    for (int at = 0; at < kGroup; at += kLanes) {
        const Floats values = load<Floats>(unit + at);
        store(bins + at, nearest_integers(values * float{kBinsPerUnit}) + kBinsPerUnit);
        store(weighted + at, values * load<Floats>(importance + at));
    }
    float scales[kTrials], gains[kTrials];
    constexpr int kAtOnce = std::min(kTrialVectors, 4);  // so that the sums stay in registers
    for (int first = 0; first < kTrials; first += kAtOnce * kLanes) {
        Floats fits[kAtOnce] = {}, norms[kAtOnce] = {};
        for (int at = 0; at < kGroup; at++) {
            const float* row = rounded + bins[at] * kTrials + first;
            UNROLLED for (int vector = 0; vector < kAtOnce; vector++) {
                const Floats values = load<Floats>(row + vector * kLanes);
                fits[vector] += values * weighted[at];
                norms[vector] += values * values * importance[at];
            }
        }
        UNROLLED for (int vector = 0; vector < kAtOnce; vector++) {
            const Floats scale = fits[vector] / norms[vector];
            store(scales + first + vector * kLanes, scale);
            store(gains + first + vector * kLanes, scale * fits[vector]);
        }
    }
    return scales[std::max_element(gains, gains + kTrials) - gains];
}

INLINE float quantize_group(const float* x, const float* importance, const float* rounded,
                            const float* midpoints, int8_t* codes) {
    const float largest = signed_largest(x);
    float unit[kGroup];
    for (int at = 0; at < kGroup; at += kLanes) {
        const Floats values = load<Floats>(x + at) / largest;
        // A group of zeros gives NaNs, as do weights that are not finite. They must not index.
        store(unit + at, values == values ? values : Floats{});
    }
    const float scale = largest == 0 ? 1 : best_scale(unit, importance, rounded);
    for (int at = 0; at < kGroup; at += kLanes) {
        const Floats values = load<Floats>(unit + at) / scale;
        Ints code = Ints{} - kCodes / 2;
        UNROLLED for (int step = 0; step < kCodes - 1; step++) code -= values > midpoints[step];
        store(codes + at, narrow_to_bytes(code));
    }
    return scale * largest;
}

void quantize_lut4(const Lut4Args& args) {
    float midpoints[kCodes - 1];
    for (int step = 0; step < kCodes - 1; step++)
        midpoints[step] = (args.table[step] + args.table[step + 1]) * 0.5f;
    for_each_row(args.rows, args.depth, [&](Index row) {
        for (Index input = 0; input < args.depth; input += kGroup) {
            const Index at = row * args.depth + input;
            float x[kGroup];
            args.weight.read(at, x, kGroup);
            args.scales[at / kGroup] = quantize_group(x, args.importance + input, args.rounded,
                                                      midpoints, args.codes + at);
        }
    });
}

}  // namespace

KERNEL(quantize_lut4, Lut4Args)
