// Look-ups and interleaves of bytes. Each works within every 16 bytes of a vector, so a layout that
// is built on them is the same at every level.
#pragma once

#include "simd.h"

using Bytes = uint8_t __attribute__((vector_size(kLanes * 4)));

// A table of 16 bytes, repeated across a vector.
INLINE Bytes load_table(const void* entries) {
    // A copy through the stack would wait for every earlier store, some of which miss the cache.
#if defined(FAMILY_AVX512)
    return bits_as<Bytes>(_mm512_broadcast_i32x4(load<__m128i>(entries)));
#elif defined(FAMILY_AVX2)
    return bits_as<Bytes>(_mm256_broadcastsi128_si256(load<__m128i>(entries)));
#else
    return load<Bytes>(entries);
#endif
}

// The indices must be below 16.
INLINE Bytes look_up(Bytes table, Bytes indices) {
#if defined(FAMILY_AVX512)
    return bits_as<Bytes>(_mm512_shuffle_epi8(bits_as<__m512i>(table), bits_as<__m512i>(indices)));
#elif defined(FAMILY_AVX2)
    return bits_as<Bytes>(_mm256_shuffle_epi8(bits_as<__m256i>(table), bits_as<__m256i>(indices)));
#elif defined(FAMILY_NEON)
    return vqtbl1q_u8(table, indices);
#else
    Bytes entries;
    for (int at = 0; at < 16; at++) entries[at] = table[indices[at]];
    return entries;
#endif
}

INLINE Bytes low_nibbles(Words bytes) { return bits_as<Bytes>(bytes & 0x0f0f0f0fu); }
INLINE Bytes high_nibbles(Words bytes) { return low_nibbles(bytes >> 4); }

// Alternates the first 8 of every 16 bytes of the two vectors, or the last 8 if Half is 1.
template <int Half>
INLINE Bytes interleave(Bytes even, Bytes odd) {
#if defined(FAMILY_AVX512)
    const auto a = bits_as<__m512i>(even), b = bits_as<__m512i>(odd);
    return bits_as<Bytes>(Half ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
#elif defined(FAMILY_AVX2)
    const auto a = bits_as<__m256i>(even), b = bits_as<__m256i>(odd);
    return bits_as<Bytes>(Half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
#elif defined(FAMILY_NEON)
    return Half ? vzip2q_u8(even, odd) : vzip1q_u8(even, odd);
#else
    Bytes both;
    for (int at = 0; at < 16; at++) both[at] = (at % 2 ? odd : even)[Half * 8 + at / 2];
    return both;
#endif
}
