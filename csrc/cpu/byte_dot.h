// Dot products of bytes for each SIMD level. Each 32-bit lane holds four unsigned weights of one
// output. All lanes are multiplied by the same four signed activations.
#pragma once

#include <initializer_list>

#include "simd.h"

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kLanes * 4)));

// The products of a lane's even bytes and of its odd ones each fit 16 bits.
INLINE Ints dot_portably(Ints sums, Words weights, Words x) {
    auto w = bits_as<UnsignedShorts>(weights);
    Shorts even_x = bits_as<Shorts>(bits_as<UnsignedShorts>(x) << 8) >> 8;
    for (Shorts products :
         {bits_as<Shorts>(w & 255) * even_x, bits_as<Shorts>(w >> 8) * (bits_as<Shorts>(x) >> 8)}) {
        sums +=
            (bits_as<Ints>(products) >> 16) + (bits_as<Ints>(bits_as<Words>(products) << 16) >> 16);
    }
    return sums;
}

// The assembly keeps each sum in its register, which GCC does not do for the intrinsics.
#if defined(LEVEL_AVX2) || defined(LEVEL_AVX512)

// Without VNNI, a lane keeps two 16-bit sums: of its first two bytes, and of its last two. Each
// pair of products must fit 16 bits, and so must the final sum. Partial sums may wrap.
constexpr bool kHasShortSums = true, kHasSignedDot = false;

#if defined(LEVEL_AVX2)
using Register = __m256i;
#define INTRINSIC(name) _mm256_##name
#elif defined(EMULATE_SIMD)  // SIMDe 0.7 gives its alias for madd_epi16 the wrong arguments
using Register = __m512i;
#define INTRINSIC(name) simde_mm512_##name
#else
using Register = __m512i;
#define INTRINSIC(name) _mm512_##name
#endif

INLINE Ints dot(Ints sums, Words weights, Words x) {
    Register pairs = INTRINSIC(maddubs_epi16)(bits_as<Register>(weights), bits_as<Register>(x));
#if defined(EMULATE_SIMD)
    return bits_as<Ints>(bits_as<UnsignedShorts>(sums) + bits_as<UnsignedShorts>(pairs));
#else
    asm volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(pairs));
    return sums;
#endif
}

INLINE Ints widen_sums(Ints sums) {
    return bits_as<Ints>(INTRINSIC(madd_epi16)(bits_as<Register>(sums), INTRINSIC(set1_epi16)(1)));
}

#else

constexpr bool kHasShortSums = false;
INLINE Ints widen_sums(Ints sums) { return sums; }

#if defined(LEVEL_NEON_DOT) && !defined(LEVEL_NEON_I8MM)
constexpr bool kHasSignedDot = true;  // the weights are signed too
INLINE Ints dot(Ints sums, Words weights, Words x) {
    return bits_as<Ints>(
        vdotq_s32(bits_as<int32x4_t>(sums), bits_as<int8x16_t>(weights), bits_as<int8x16_t>(x)));
}
#else
constexpr bool kHasSignedDot = false;
INLINE Ints dot(Ints sums, Words weights, Words x) {
#if defined(LEVEL_AVX2_VNNI) && !defined(EMULATE_SIMD)
    // Without the prefix, this assembles to the form that needs AVX-512.
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
    return sums;
#elif defined(LEVEL_NEON_I8MM)
    return vusdotq_s32(sums, bits_as<uint8x16_t>(weights), bits_as<int8x16_t>(x));
#elif !defined(FAMILY_AVX512)
    return dot_portably(sums, weights, x);
#elif defined(EMULATE_SIMD)
    return bits_as<Ints>(simde_mm512_dpbusd_epi32(bits_as<__m512i>(sums), bits_as<__m512i>(weights),
                                                  bits_as<__m512i>(x)));
#else
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
#endif
}
#endif

#endif
