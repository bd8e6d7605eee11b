// The few operations that differ between instruction sets. The build compiles every kernel once
// per level, with one LEVEL_* macro set; all other code is written on the compiler's vector types.
#pragma once

#include <cstdint>
#include <cstring>

// Apart from its matrix instructions, such a level is the one below it.
#if defined(LEVEL_AMX)
#define LEVEL_AVX512_BF16
#elif defined(LEVEL_NEON_I8MM)
#define LEVEL_NEON_DOT
#endif

#if defined(LEVEL_AVX512) || defined(LEVEL_AVX512_VNNI) || defined(LEVEL_AVX512_BF16)
#define FAMILY_AVX512
#elif defined(LEVEL_AVX2) || defined(LEVEL_AVX2_VNNI)
#define FAMILY_AVX2
#elif defined(LEVEL_NEON) || defined(LEVEL_NEON_DOT)
#define FAMILY_NEON
#endif

// With EMULATE_SIMD, SIMDe supplies the intrinsics, so that any machine can test any x86 level.
#if defined(EMULATE_SIMD)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#elif defined(FAMILY_NEON)
#include <arm_neon.h>
#elif !defined(LEVEL_PORTABLE)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
// An emulated intrinsic is a loop, and a whole tile of them takes minutes to compile.
#if defined(EMULATE_SIMD)
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

// kSums is how many vector registers a matrix tile may spend on running sums.
#if defined(FAMILY_AVX512)
constexpr int kLanes = 16, kSums = 24, kTileRows = 8;
#elif defined(FAMILY_AVX2)
constexpr int kLanes = 8, kSums = 12, kTileRows = 6;
#elif defined(FAMILY_NEON)
constexpr int kLanes = 4, kSums = 24, kTileRows = 6;
#else
constexpr int kLanes = 4, kSums = 12, kTileRows = 3;
#endif

#if defined(LEVEL_AMX) || defined(LEVEL_NEON_I8MM)
constexpr bool kHasMatrixUnit = true;
#else
constexpr bool kHasMatrixUnit = false;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using HalfWords = uint16_t __attribute__((vector_size(kLanes * 2)));
using SignedBytes = int8_t __attribute__((vector_size(kLanes)));

template <class T>
INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To bits_as(From value) {
    static_assert(sizeof(To) == sizeof(From));
    return load<To>(&value);
}

// Keeps the compiler from holding on to addresses and values that it derived from the pointer.
template <class T>
INLINE void hide_from_optimizer(const T*& pointer) {
    const T* opaque = pointer;
    asm volatile("" : "+r"(opaque));
    pointer = opaque;
}

// Subtracting zero broadcasts, and unlike adding zero it keeps -0 and so costs nothing.
INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(numbers);
}

// GCC 12 would widen the two halves of a vector one after the other.
INLINE Words zero_extend(HalfWords halves) {
#if defined(FAMILY_AVX2) && !defined(EMULATE_SIMD)
    return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(halves)));
#elif defined(__AVX512F__) && !defined(LEVEL_PORTABLE) && !defined(EMULATE_SIMD)
    return bits_as<Words>(_mm512_cvtepu16_epi32(bits_as<__m256i>(halves)));
#else
    return __builtin_convertvector(halves, Words);
#endif
}

INLINE Ints sign_extend(SignedBytes bytes) {
#if defined(FAMILY_AVX2) && !defined(EMULATE_SIMD)
    return bits_as<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bits_as<int64_t>(bytes))));
#elif defined(FAMILY_AVX512) && !defined(EMULATE_SIMD)
    return bits_as<Ints>(_mm512_cvtepi8_epi32(bits_as<__m128i>(bytes)));
#else
    return __builtin_convertvector(bytes, Ints);
#endif
}

// For values that fit. GCC 12 would move them one at a time.
INLINE SignedBytes narrow_to_bytes(Ints values) {
#if defined(FAMILY_AVX2) && !defined(EMULATE_SIMD)
    __m256i all = bits_as<__m256i>(values);
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    return bits_as<SignedBytes>(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#elif defined(FAMILY_AVX512) && !defined(EMULATE_SIMD)
    return bits_as<SignedBytes>(_mm512_cvtepi32_epi8(bits_as<__m512i>(values)));
#else
    return __builtin_convertvector(__builtin_convertvector(values, HalfWords), SignedBytes);
#endif
}

// Float16 by integer arithmetic, for processors that have no instruction for it.
INLINE Floats widen_half_portably(HalfWords halves) {
    Words bits = zero_extend(halves);
    Words magnitude = (bits & 0x7fff) << 13;
    Words finite = bits_as<Words>(bits_as<Floats>(magnitude) * 0x1p112f);
    Words widened = magnitude >= (0x7c00u << 13) ? (magnitude | 0x7f800000u) : finite;
    return bits_as<Floats>(widened | (bits & 0x8000) << 16);
}

INLINE HalfWords narrow_half_portably(Floats values) {
    Words bits = bits_as<Words>(values), magnitude = bits & 0x7fffffffu;
    Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Adding one half leaves the subnormal's rounded bits at the bottom of the mantissa.
    Words subnormal = bits_as<Words>(bits_as<Floats>(magnitude) + 0.5f) - (126u << 23);
    Words half = magnitude < (113u << 23) ? subnormal : normal;
    half = magnitude >= (143u << 23) ? Words{} + 0x7c00 : half;
    half = magnitude > 0x7f800000u ? Words{} + 0x7e00 : half;
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), HalfWords);
}

#if defined(FAMILY_AVX512)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#elif defined(FAMILY_AVX2)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#elif defined(FAMILY_NEON)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

#if defined(LEVEL_PORTABLE) || defined(EMULATE_SIMD)  // SIMDe lacks the wide float16 conversions
INLINE Floats widen_half(HalfWords halves) { return widen_half_portably(halves); }
INLINE HalfWords narrow_half(Floats values) { return narrow_half_portably(values); }
#elif defined(FAMILY_AVX2)
INLINE Floats widen_half(HalfWords halves) { return _mm256_cvtph_ps(bits_as<__m128i>(halves)); }
INLINE HalfWords narrow_half(Floats values) {
    return bits_as<HalfWords>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(FAMILY_NEON)
INLINE Floats widen_half(HalfWords halves) { return vcvt_f32_f16(bits_as<float16x4_t>(halves)); }
INLINE HalfWords narrow_half(Floats values) { return bits_as<HalfWords>(vcvt_f16_f32(values)); }
#else
INLINE Floats widen_half(HalfWords halves) { return _mm512_cvtph_ps(bits_as<__m256i>(halves)); }
INLINE HalfWords narrow_half(Floats values) {
    return bits_as<HalfWords>(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#endif

#if defined(LEVEL_AVX512_BF16)
constexpr bool kHasPairDot = true;
// Each lane of a and b holds two bfloat16 values; both products are added to the lane's sum.
INLINE Floats multiply_add(Words a, Words b, Floats sums) {
    return _mm512_dpbf16_ps(sums, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}
#elif defined(LEVEL_NEON_I8MM)
constexpr bool kHasPairDot = true;
INLINE Floats multiply_add(Words a, Words b, Floats sums) {
    return vbfdotq_f32(sums, bits_as<bfloat16x8_t>(a), bits_as<bfloat16x8_t>(b));
}
#else
constexpr bool kHasPairDot = false;
#endif
