// What the expressions of ir/elementwise.h call, and faster forms for results that are stored in 16 bits.
#pragma once

#include "codegen/saturate.cuh"

// Divisions are assembly, special cases included, so that they have no branches. NVRTC 13.0 gives a 32-bit shortcut to
// each 64-bit division that it sees. In a floored division, (a - a mod b) / b, it then never finishes, or loses the
// last lane's quotient. A GPU does not trap on a divisor of zero.
INLINE int64_t integer_div(int64_t a, int64_t b) {
    int64_t quotient;
    asm("{.reg .pred p; .reg .s64 q, n; div.s64 q, %1, %2; neg.s64 n, %1;"
        "setp.eq.s64 p, %2, -1; selp.s64 q, n, q, p; setp.eq.s64 p, %2, 0; selp.s64 %0, 0, q, p;}"
        : "=l"(quotient)
        : "l"(a), "l"(b));
    return quotient;
}

INLINE uint64_t integer_div(uint64_t a, uint64_t b) {
    uint64_t quotient;
    asm("{.reg .pred p; .reg .u64 q; div.u64 q, %1, %2; setp.eq.u64 p, %2, 0; selp.u64 %0, 0, q, p;}"
        : "=l"(quotient)
        : "l"(a), "l"(b));
    return quotient;
}

INLINE int64_t integer_rem(int64_t a, int64_t b) {
    int64_t rest;
    asm("{.reg .pred p; .reg .s64 r; rem.s64 r, %1, %2;"
        "setp.eq.s64 p, %2, 0; setp.eq.or.s64 p, %2, -1, p; selp.s64 %0, 0, r, p;}"
        : "=l"(rest)
        : "l"(a), "l"(b));
    return rest;
}

INLINE uint64_t integer_rem(uint64_t a, uint64_t b) {
    uint64_t rest;
    asm("{.reg .pred p; .reg .u64 r; rem.u64 r, %1, %2; setp.eq.u64 p, %2, 0; selp.u64 %0, 0, r, p;}"
        : "=l"(rest)
        : "l"(a), "l"(b));
    return rest;
}

INLINE uint64_t integer_pow(uint64_t a, uint64_t b) {
    uint64_t result = 1;
    for (; b; b >>= 1, a *= a)
        if (b & 1)
            result *= a;
    return result;
}

INLINE int64_t integer_pow(int64_t a, int64_t b) {
    return b < 0 && a != 1 && a != -1 ? 0 : (int64_t)integer_pow((uint64_t)a, (uint64_t)b);
}

// Toward zero, saturating at 64 bits and wrapping below that. NaN gives 0.
template <typename To, typename From>
INLINE To to_integer(From value) {
    if (value != value)
        return 0;
    return same_type<To, uint64_t> && value > 0 ? (To)(uint64_t)value : (To)(int64_t)value;
}

// These take the quotient. For a float type of these bounds, NaN stays NaN.
INLINE float quantize_float(float steps, float zero_point, float lowest, float highest) {
    const float value = steps + zero_point;
    return value < lowest ? lowest : value > highest ? highest : value;
}

INLINE int quantize_integer(float steps, float zero_point, float lowest, float highest) {
    const float rounded = fminf(fmaxf(steps, lowest - zero_point), highest - zero_point) + ROUNDING_SHIFT;
    return __float_as_int(rounded + zero_point) - __float_as_int(ROUNDING_SHIFT);
}

// For a divisor that many elements share: its reciprocal, and one correction, which keeps exact ties exact.
INLINE float divide_by_shared(float x, float divisor) {
    const float reciprocal = 1 / divisor, near = x * reciprocal,
                nearer = fmaf(fmaf(-near, divisor, x), reciprocal, near);
    return nearer == nearer ? nearer : near;
}

// ROW_MAGNITUDE_MIN of ir/primitive.h.
constexpr float MAGNITUDE_MIN = 0x1p-60f;
constexpr float LOG2_E = 1.4426950408889634f;

INLINE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float fast_reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float fast_sqrt(float x) {
    float y;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float fast_divide(float a, float b) {
    float y;
    asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
    return y;
}

INLINE float fast_exp(float x) {
    return fast_exp2(x * LOG2_E);
}

INLINE float fast_sigmoid(float x) {
    return fast_reciprocal(1.0f + fast_exp2(x * -LOG2_E));
}

INLINE float fast_silu(float x) {
    return x * fast_sigmoid(x);
}

// Near zero the first form cancels, and the series takes over.
INLINE float fast_tanh(float x) {
    float far = fmaf(2.0f, fast_sigmoid(2.0f * x), -1.0f);
    return fabsf(x) < 0.05f ? fmaf(x * x, x * (-1.0f / 3), x) : far;
}

// Likewise, 1 + e would round a small e away.
INLINE float fast_softplus(float x) {
    float e = fast_exp(-fabsf(x)), series = e * fmaf(e, fmaf(e, fmaf(e, -0.25f, 1.0f / 3), -0.5f), 1.0f);
    return fmaxf(x, 0.0f) + (e < 0.0625f ? series : __logf(1.0f + e));
}

// The normal distribution as the sigmoid of an odd polynomial, fitted to within 1.5e-6.
INLINE float fast_gelu(float x) {
    float square = x * x, series = fmaf(square, -4.11171092e-6f, 1.05875119e-4f);
    series = fmaf(square, series, 2.53412865e-4f);
    series = fmaf(square, series, -0.105005940f);
    series = fmaf(square, series, -2.30216535f);
    return x * fast_reciprocal(1.0f + fast_exp2(x * series));
}

INLINE float fast_gelu_tanh(float x) {
    constexpr float scale = -2 * 0.79788456080286536f * LOG2_E;
    return x * fast_reciprocal(1.0f + fast_exp2(x * fmaf(x * x, scale * 0.044715f, scale)));
}
