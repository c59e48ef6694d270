// SATURATE of ir/elementwise.h, to e4m3 or int8, on as many values at once as are stored together.
#pragma once

#include "codegen/common.cuh"

// Adding this to a float below 2^22 rounds it, and leaves the integer in its low bits. A conversion is four times
// slower.
constexpr float ROUNDING_SHIFT = 0x1.8p23f;

// The codes are in the two low bytes.
template <typename T>
INLINE uint32_t saturate_pair(float low, float high) {
    if constexpr (same_type<T, int8_t>) {
        auto rounded = [](float x) { return __float_as_uint(fminf(fmaxf(x, -128.0f), 127.0f) + ROUNDING_SHIFT); };
        return __byte_perm(rounded(low), rounded(high), 0x40);
    } else {
        static_assert(same_type<T, e4m3> && ARCHITECTURE >= 89);
        return e4m3_pair(low, high);
    }
}

template <typename T>
INLINE uint32_t saturate_four(float a, float b, float c, float d) {
    uint32_t four;
    if constexpr (same_type<T, int8_t>)
        four = __byte_perm(saturate_pair<T>(a, b), saturate_pair<T>(c, d), 0x5410);
    else // which the assembler makes part of the second conversion
        asm("mov.b32 %0, {%1, %2};" : "=r"(four) : "h"(e4m3_pair(a, b)), "h"(e4m3_pair(c, d)));
    return four;
}

template <typename T>
INLINE T saturate(float value) {
    const uint8_t bits = saturate_pair<T>(opaque_copy(value), 0);
    if constexpr (same_type<T, int8_t>)
        return bits;
    else
        return from_low_bits<T>(bits);
}

// N codes, in a type of their size. N is a power of two.
template <typename T, int N>
INLINE auto saturate_pack(const float *values) {
    if constexpr (N == 1) {
        return saturate<T>(values[0]);
    } else if constexpr (N == 2) {
        return (uint16_t)saturate_pair<T>(values[0], values[1]);
    } else {
        Pack<uint32_t, N / 4> words;
#pragma unroll
        for (int i = 0; i < N; i += 4)
            words.items[i / 4] = saturate_four<T>(values[i], values[i + 1], values[i + 2], values[i + 3]);
        return words;
    }
}

template <int N, typename T>
INLINE void store_saturated(T *to, const float *values) {
    const auto pack = saturate_pack<T, N>(values);
    *reinterpret_cast<decltype(saturate_pack<T, N>(values)) *>(to) = pack;
}
