// The step that the float matmuls repeat.
#pragma once

#include "dtypes.h"

// What multiplies a sum in the `odd` half of a step, given a pair of bfloat16 values in each lane.
INLINE auto from_pairs(Words both, [[maybe_unused]] int odd) {
    if constexpr (kHasPairDot) {
        return both;
    } else {
        return bits_as<Floats>(odd ? both & 0xffff0000u : both << 16);
    }
}

INLINE Words broadcast(const Bfloat16* pair) { return Words{} + load<uint32_t>(pair); }
INLINE Floats broadcast(const float* value) { return splat(*value); }

// A tile uses every register. Without the assembly, GCC picks forms of the instruction that move
// sums between registers, and then spills them.
template <class V>
INLINE void accumulate(Floats& sum, V a, V b) {
#if defined(__FMA__) && !defined(EMULATE_SIMD)
    if constexpr (std::is_same_v<V, Floats>) {
        Floats pinned = sum;
        asm volatile("vfmadd231ps %2, %1, %0" : "+v"(pinned) : "v"(a), "v"(b));
        sum = pinned;
        return;
    }
#elif defined(FAMILY_NEON)
    Floats pinned = sum;
    if constexpr (std::is_same_v<V, Floats>) {
        asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(pinned) : "w"(a), "w"(b));
    } else {
        asm volatile("bfdot %0.4s, %1.8h, %2.8h" : "+w"(pinned) : "w"(a), "w"(b));
    }
    sum = pinned;
    return;
#endif
    sum = multiply_add(a, b, sum);
}
