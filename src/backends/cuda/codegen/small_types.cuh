// Floats of 8 and 4 bits, and integers of 4 and 2, as base/small_floats.h and base/dtype.c define them. Each takes a
// byte, and ignores the bits above its own. Every card gives the host's results.
#pragma once

enum Specials { SPECIALS_IEEE, SPECIALS_FINITE, SPECIALS_UNSIGNED_ZERO, SPECIALS_NONE };

// From sm_89 on. It saturates.
INLINE uint16_t e4m3_pair(float low, float high) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

template <int EXPONENT_BITS, int FRACTION_BITS, int BIAS, Specials SPECIALS>
struct SmallFloat {
    static constexpr uint32_t SIGN = 1u << (EXPONENT_BITS + FRACTION_BITS);
    static constexpr uint32_t LARGEST =
        SIGN - 1 - (SPECIALS == SPECIALS_IEEE ? 1u << FRACTION_BITS : SPECIALS == SPECIALS_FINITE);
    static constexpr uint32_t REBIAS = (127u - BIAS) << 23, DROPPED = 23 - FRACTION_BITS;
    static constexpr float SUBNORMAL_STEPS = 1 << (BIAS + FRACTION_BITS - 1); // in 1
    static constexpr bool IS_NATIVE = ARCHITECTURE >= 89 && EXPONENT_BITS == 4 && SPECIALS == SPECIALS_FINITE;

    uint8_t bits;
    SmallFloat() = default;
    INLINE explicit SmallFloat(float value) {
        const uint32_t magnitude = __float_as_uint(value) & 0x7fffffffu, sign = __float_as_int(value) < 0 ? SIGN : 0;
        if constexpr (IS_NATIVE) { // 464 is the last value that rounds to the largest
            bits = fabsf(value) <= 464 ? e4m3_pair(opaque_copy(value), 0) : sign | (LARGEST + 1);
            return;
        }
        const uint32_t size =
            magnitude < REBIAS + (1u << 23)
                ? __float2uint_rn(fabsf(value) * SUBNORMAL_STEPS)
                : (magnitude - REBIAS + (1u << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1)) >> DROPPED;
        if (size <= LARGEST)
            bits = size == 0 && SPECIALS == SPECIALS_UNSIGNED_ZERO ? 0 : sign | size;
        else if (SPECIALS == SPECIALS_NONE)
            bits = value != value ? 0 : sign | LARGEST;
        else
            bits = sign | (LARGEST + 1) | (SPECIALS == SPECIALS_IEEE && value != value ? 1u << (FRACTION_BITS - 1) : 0);
    }
    INLINE operator float() const {
        if constexpr (IS_NATIVE) {
            uint32_t pair;
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((uint16_t)bits));
            f16 low;
            low.bits = pair;
            return low;
        }
        const uint32_t size = bits & (SIGN - 1);
        float value = size >> FRACTION_BITS ? __uint_as_float((size << DROPPED) + REBIAS) : size / SUBNORMAL_STEPS;
        if (size > LARGEST || (SPECIALS == SPECIALS_UNSIGNED_ZERO && bits == SIGN))
            value = __uint_as_float(SPECIALS == SPECIALS_IEEE && size == LARGEST + 1 ? 0x7f800000u : 0x7fc00000u);
        return bits & SIGN ? -value : value;
    }
};

using e4m3 = SmallFloat<4, 3, 7, SPECIALS_FINITE>;
using e4m3uz = SmallFloat<4, 3, 8, SPECIALS_UNSIGNED_ZERO>;
using e5m2 = SmallFloat<5, 2, 15, SPECIALS_IEEE>;
using e5m2uz = SmallFloat<5, 2, 16, SPECIALS_UNSIGNED_ZERO>;
using e2m1 = SmallFloat<2, 1, 1, SPECIALS_NONE>;

struct e8m0 {
    uint8_t bits;
    e8m0() = default;
    INLINE explicit e8m0(float value) {
        const uint32_t size = __float_as_uint(value) & 0x7fffffffu;
        bits = size < 0x400000u || size > 0x7f000000u ? 0xff : size < 0x600000u ? 0 : (size + 0x400000u) >> 23;
    }
    INLINE operator float() const {
        return __uint_as_float(bits == 0xff ? 0x7fc00000u : bits == 0 ? 0x400000u : (uint32_t)bits << 23);
    }
};

// `Wide` is the byte type of the same signedness.
template <typename Wide, int BITS>
struct SmallInteger {
    static constexpr int MASK = (1 << BITS) - 1, SIGN = same_type<Wide, int8_t> ? 1 << (BITS - 1) : 0;

    uint8_t bits;
    SmallInteger() = default;
    INLINE explicit SmallInteger(int64_t value) : bits(value & MASK) {}
    INLINE operator Wide() const {
        return ((bits & MASK) ^ SIGN) - SIGN;
    }
};

using s4 = SmallInteger<int8_t, 4>;
using u4 = SmallInteger<uint8_t, 4>;
using s2 = SmallInteger<int8_t, 2>;
using u2 = SmallInteger<uint8_t, 2>;

template <typename T>
INLINE T from_low_bits(uint32_t bits) {
    T value;
    value.bits = bits;
    return value;
}
