/* Elementary functions on vectors, good to a few units in the last place. NaN goes through all of them.
 * The polynomials are minimax fits over the ranges named, each with an error below 1e-8. */
#pragma once

#include "backends/cpu/kernels/vector.h"

/* Coefficients go from the highest power down. */
#define POLYNOMIAL(x, ...)                                                                                             \
    polynomial(x, (const float[]){__VA_ARGS__}, (int)(sizeof((const float[]){__VA_ARGS__}) / sizeof(float)))

/* ln 2 in two parts, of which the first times an exponent is exact. */
#define LN2_HIGH 0.693145751953125f
#define LN2_LOW 1.42860677e-6f

INLINE vector polynomial(vector x, const float *coefficients, int count) {
    vector sum = splat(coefficients[0]);
    UNROLLED for (int n = 1; n < count; n++) {
        sum = sum * x + coefficients[n];
    }
    return sum;
}

INLINE vector maximum(vector a, vector b) {
    return choose(is_nan(a), a, larger(a, b));
}

INLINE vector minimum(vector a, vector b) {
    return choose(is_nan(a), a, smaller(a, b));
}

/* Ties go to even. */
INLINE vector nearest(vector x) {
    vector size = absolute(x);
    return choose(size < 0x1p23f, with_sign((size + 0x1p23f) - 0x1p23f, x), x);
}

INLINE vector round_down(vector x) {
    vector near = nearest(x);
    return choose(near > x, near - 1.0f, near);
}

/* exp(x) / 2^n, for the whole n that leaves a power r with |r| <= ln(2) / 2. */
INLINE vector reduced_exp(vector x, vector n) {
    vector r = x - n * LN2_HIGH - n * LN2_LOW;
    return POLYNOMIAL(r, 0.00138145569f, 0.0083687352f, 0.041668389f, 0.166665211f, 0.49999994f, 1.0f, 1.0f);
}

/* For |x| < 170. */
INLINE vector bounded_exp(vector x) {
    vector n = (x * 1.44269504f + 0x1.8p23f) - 0x1.8p23f;
    return scale(reduced_exp(x, n), n);
}

/* For |x| <= 80, where 2^n is a float. */
INLINE vector small_exp(vector x) {
    const vector shifted = x * 1.44269504f + (0x1.8p23f + 127); /* its low bits are the exponent of 2^n */
    return reduced_exp(x, shifted - (0x1.8p23f + 127)) * (vector)((words)shifted << 23);
}

INLINE vector vector_exp(vector x) {
    if (!any(absolute(x) > 80.0f))
        return small_exp(x);
    return bounded_exp(smaller(splat(89.0f), larger(splat(-110.0f), x)));
}

/* For x <= 0, as a term of a sum that also holds 1. Gives zero early, since subnormal numbers are slow. */
INLINE vector weight_exp(vector x) {
    return choose(x < -80.0f, splat(0), small_exp(larger(splat(-80.0f), x)));
}

/* 1 + exp(-x), by which a sigmoid divides. */
INLINE vector sigmoid_divisor(vector x) {
    return 1.0f + bounded_exp(smaller(splat(89.0f), larger(splat(-30.0f), -x)));
}

/* The polynomial covers mantissas from sqrt(1/2) to sqrt(2). */
INLINE vector vector_log(vector x) {
    integers tiny = x < 0x1p-126f;
    words bits = (words)choose(tiny, x * 0x1p24f, x);
    integers exponent = (integers)(bits - 0x3f3504f3u) >> 23;
    vector f = (vector)(bits - ((words)exponent << 23)) - 1.0f;
    vector n = __builtin_convertvector(exponent - (tiny & 24), vector);
    vector rest = POLYNOMIAL(f, -0.0763624385f, 0.127636164f, -0.131605104f, 0.1420151f, -0.166233003f, 0.200012356f,
                             -0.250008225f, 0.333333313f, -0.5f);
    vector result = (rest * f * f + n * LN2_LOW + f) + n * LN2_HIGH;
    result = choose(x > 0.0f, result, choose(x == 0.0f, splat(-INFINITY), splat(NAN)));
    return choose(x == INFINITY, x, result);
}

INLINE vector vector_softplus(vector x) {
    vector small = vector_exp(-absolute(x)), sum = 1.0f + small;
    return larger(splat(0), x) + (vector_log(sum) + (small - (sum - 1.0f)) / sum);
}

INLINE vector vector_tanh(vector x) {
    vector size = absolute(x), square = x * x;
    vector rest = POLYNOMIAL(square, -0.00571704144f, 0.0206505824f, -0.0537434965f, 0.133314908f, -0.333332837f);
    vector far = 1.0f - 2.0f / (bounded_exp(2.0f * smaller(splat(10.0f), size)) + 1.0f);
    return with_sign(choose(size < 0.625f, rest * square * size + size, far), x);
}

/* 1 - erf(x) for x >= 0, with a small absolute error. The polynomial covers log(erfc(x)) / x up to 4.2. */
INLINE vector erf_complement(vector x) {
    vector near = smaller(splat(4.2f), x);
    vector slope = POLYNOMIAL(near, 4.97483643e-06f, -7.62565542e-05f, 0.000472287938f, -0.0013441086f,
                              -0.000202430427f, 0.0193814151f, -0.102854066f, -0.636607647f, -1.1283797f);
    return choose(x > 4.2f, splat(0), bounded_exp(slope * near));
}

INLINE vector vector_erf(vector x) {
    vector size = absolute(x);
    vector rest =
        POLYNOMIAL(x * x, -0.000622242049f, 0.00503587164f, -0.0267939549f, 0.112825245f, -0.376125574f, 0.128379151f);
    return with_sign(choose(size < 0.875f, rest * size + size, 1.0f - erf_complement(size)), x);
}

INLINE vector vector_gelu(vector x) {
    vector tail = 0.5f * erf_complement(absolute(x) * 0.707106781f);
    return x * choose(x < 0.0f, tail, 1.0f - tail);
}

/* sin(r + quarters * pi / 2) for |r| <= pi / 4. These two polynomials are Taylor's. */
INLINE vector sine_after_quarters(vector r, integers quarters) {
    vector square = r * r;
    vector sine = POLYNOMIAL(square, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6) * square * r + r;
    vector cosine = POLYNOMIAL(square, -1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f);
    return (vector)((words)choose((quarters & 1) != 0, cosine, sine) ^ ((words)(quarters & 2) << 30));
}

/* sin(x + shift * pi / 2). The angle is reduced in fp64, which is exact enough below 2^16; the C library does the rest.
 */
INLINE vector vector_sine(vector x, int shift) {
    typedef double doubles __attribute__((vector_size(LANES * 8)));
    integers near = absolute(x) < 0x1p16f;
    vector n = nearest(choose(near, x, splat(0)) * 0.636619772f);
    doubles reduced = __builtin_convertvector(x, doubles) - __builtin_convertvector(n, doubles) * 1.5707963267948966;
    vector result =
        sine_after_quarters(__builtin_convertvector(reduced, vector), __builtin_convertvector(n, integers) + shift);
    if (__builtin_expect(any(~near), 0))
        for (int lane = 0; lane < LANES; lane++)
            result[lane] = near[lane] ? result[lane] : shift ? cosf(x[lane]) : sinf(x[lane]);
    return result;
}

/* Adding 1.5 * 2^23 rounds whatever is small enough to escape the clamp. */
INLINE vector quantize(vector steps, vector zero_point, float lowest, float highest) {
    return smaller(larger((steps + 0x1.8p23f) + (zero_point - 0x1.8p23f), splat(lowest)), splat(highest));
}

/* Of uint8 or int8. Reads only `lanes` bytes. */
INLINE vector load_codes(dtype type, const void *from, int64_t lanes) {
    uint8_t codes[LANES] = {0};
    memcpy(codes, from, (size_t)lanes);
    return __builtin_convertvector(type == INGOT_UINT8 ? widen_bytes(codes) : widen_signed_bytes((const int8_t *)codes),
                                   vector);
}
