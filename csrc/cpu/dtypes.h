// The element types of tensors, and moving rows of them to and from float.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "simd.h"

using Index = int64_t;

// Numbered as in backends/cpu/library.py.
enum class Dtype : Index { kFloat32, kBfloat16, kFloat16, kInt32, kInt64 };

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr Index divide_up(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return divide_up(value, step) * step; }

// Calls visit with a value of the float type that dtype names.
template <class Visit>
INLINE void with_float_type(Dtype dtype, Visit visit) {
    if (dtype == Dtype::kBfloat16) return visit(Bfloat16{});
    if (dtype == Dtype::kFloat16) return visit(Float16{});
    visit(float{});
}

INLINE Floats load_floats(const float* from) { return load<Floats>(from); }
INLINE Floats load_floats(const Float16* from) { return widen_half(load<HalfWords>(from)); }
INLINE Floats load_floats(const Bfloat16* from) {
    return bits_as<Floats>(zero_extend(load<HalfWords>(from)) << 16);
}
INLINE Floats load_floats(const int8_t* from) {
    return __builtin_convertvector(sign_extend(load<SignedBytes>(from)), Floats);
}

// Ties go to even. For magnitudes below 2^22.
INLINE Ints nearest_integers(Floats values) {
    const Floats rounder = splat(0x1.8p23f);  // leaves the nearest integer in the low bits
    return bits_as<Ints>(bits_as<Words>(values + rounder) - bits_as<Words>(rounder));
}

INLINE Ints round_to_int8(Floats values) {
    values = values > -128.0f ? values : splat(-128);
    return nearest_integers(values > 127.0f ? splat(127) : values);
}

INLINE void store_floats(int8_t* to, Floats values) {
    store(to, narrow_to_bytes(round_to_int8(values)));
}
INLINE void store_floats(float* to, Floats values) { store(to, values); }
INLINE void store_floats(Float16* to, Floats values) { store(to, narrow_half(values)); }
INLINE void store_floats(Bfloat16* to, Floats values) {
#if defined(LEVEL_AVX512_BF16) && !defined(EMULATE_SIMD)
    constexpr int kSubnormal = 0x20;  // the instruction would make these zero
    if (__builtin_expect(!_mm512_fpclass_ps_mask(values, kSubnormal), true))
        return store(to, _mm512_cvtneps_pbh(values));
#endif
    Words bits = bits_as<Words>(values);
    Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store(to,
          __builtin_convertvector(values == values ? nearest_even : Words{} + 0x7fc0, HalfWords));
}

// As `store_floats`, but faster for values that are known not to be subnormal.
template <class T>
INLINE void store_normal_floats(T* to, Floats values) {
#if defined(LEVEL_AVX512_BF16) && !defined(EMULATE_SIMD)
    if constexpr (std::is_same_v<T, Bfloat16>) return store(to, _mm512_cvtneps_pbh(values));
#endif
    store_floats(to, values);
}

// Touches exactly count elements on each side.
template <class To, class From>
inline void convert(To* to, const From* from, Index count) {
    if constexpr (std::is_same_v<To, From>) {
        if (count) std::memcpy(to, from, count * sizeof(To));  // an empty tensor's address is null
    } else {
        Index at = 0;
        for (; at + kLanes <= count; at += kLanes) store_floats(to + at, load_floats(from + at));
        if (at == count) return;
        From source[kLanes] = {};
        To target[kLanes];
        std::memcpy(source, from + at, (count - at) * sizeof(From));
        store_floats(target, load_floats(source));
        std::memcpy(to + at, target, (count - at) * sizeof(To));
    }
}

// A float tensor as Python passes it: an address and the type found there.
struct FloatData {
    void* address;
    Dtype dtype;

    explicit operator bool() const { return address != nullptr; }

    void read(Index offset, float* to, Index count) const {
        with_float_type(dtype, [&](auto type) {
            convert(to, static_cast<decltype(type)*>(address) + offset, count);
        });
    }

    void write(Index offset, const float* from, Index count) const {
        with_float_type(dtype, [&](auto type) {
            convert(static_cast<decltype(type)*>(address) + offset, from, count);
        });
    }
};

// Indices come from requests, so they are checked before any thread uses them.
inline void require_below(const int64_t* indices, Index count, Index limit, const char* message) {
    auto outside = [=](int64_t index) { return index < 0 || index >= limit; };
    if (std::any_of(indices, indices + count, outside)) throw std::out_of_range(message);
}
