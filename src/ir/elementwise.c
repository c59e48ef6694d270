/* The elementwise table as data, and as the reference's arithmetic. */
#include "ir/elementwise.h"

#include <math.h>

#define ELEMENTWISE_ROW(id, name, arity, traits, on_floats, on_integers)                                               \
    {#name, arity, traits, #on_floats, #on_integers},
const elementwise_row elementwise_rows[ELEMENTWISE_COUNT] = {ELEMENTWISE_TABLE(ELEMENTWISE_ROW)};

typedef uint64_t U;

static U wrapping_power(U base, U exponent) {
    U power = 1;
    for (; exponent; exponent >>= 1, base *= base)
        power *= exponent & 1 ? base : 1;
    return power;
}

/* clang-format off */
#define FLOAT_CASE(id, name, arity, traits, on_floats, on_integers) case OP_##id: return (T)(on_floats);
#define INTEGER_CASE(id, name, arity, traits, on_floats, on_integers) case OP_##id: return (T)(on_integers);
/* clang-format on */

static double apply_float(elementwise_op op, double a, double b, double c) {
    typedef double T;
    switch (op) {
        ELEMENTWISE_TABLE(FLOAT_CASE)
    default: return 0;
    }
}

#define integer_div(a, b) ((b) == 0 ? 0 : (b) == -1 ? (T)(0 - (U)(a)) : (a) / (b))
#define integer_rem(a, b) ((b) == 0 || (b) == -1 ? 0 : (a) % (b))
#define integer_pow(a, b) ((b) < 0 && (a) != 1 && (a) != -1 ? 0 : (T)wrapping_power((U)(a), (U)(b)))

static int64_t apply_signed(elementwise_op op, int64_t a, int64_t b, int64_t c) {
    typedef int64_t T;
    switch (op) {
        ELEMENTWISE_TABLE(INTEGER_CASE)
    default: return 0;
    }
}

#undef integer_div
#undef integer_rem
#undef integer_pow
#define integer_div(a, b) ((b) ? (a) / (b) : 0)
#define integer_rem(a, b) ((b) ? (a) % (b) : 0)
#define integer_pow wrapping_power

static U apply_unsigned(elementwise_op op, U a, U b, U c) {
    typedef U T;
    switch (op) {
        ELEMENTWISE_TABLE(INTEGER_CASE)
    default: return 0;
    }
}

static scalar quantize(float x, float scale, float zero_point, dtype to) {
    const dtype_row *row = dtype_row_of(to);
    const float value = (dtype_is_float(to) ? x / scale : rintf(x / scale)) + zero_point;
    const bool keeps_nan = isnan(value) && dtype_is_float(to);
    return scalar_cast((scalar){.f = keeps_nan ? value : fmin(fmax(value, row->lowest), row->highest)}, INGOT_FLOAT32,
                       to);
}

scalar elementwise_apply(elementwise_op op, dtype operand_type, dtype result_type, const scalar *operands) {
    if (op == OP_CAST)
        return scalar_cast(operands[0], operand_type, result_type);
    if (op == OP_QUANTIZE)
        return quantize((float)operands[0].f, (float)operands[1].f, (float)operands[2].f, result_type);
    if (op == OP_SATURATE)
        return quantize((float)operands[0].f, 1, 0, result_type);
    if (op == OP_BIT_FIELD)
        return scalar_load(result_type, &(uint8_t){(uint8_t)(operands[0].i >> (operands[1].i & 7))}, 0);
    if (op == OP_WHERE)
        return operands[operands[0].i ? 1 : 2];
    scalar a = operands[0], b = operands[elementwise_rows[op].arity - 1];
    if (dtype_is_float(operand_type)) {
        double result = op == OP_DEQUANTIZE ? apply_float(op, a.f, operands[1].f, b.f) : apply_float(op, a.f, b.f, 0);
        return result_type == INGOT_BOOL ? (scalar){.i = result != 0} : (scalar){.f = result};
    }
    scalar wide = {.i = operand_type == INGOT_UINT64 ? (int64_t)apply_unsigned(op, (U)a.i, (U)b.i, 0)
                                                     : apply_signed(op, a.i, b.i, 0)};
    return dtype_size(result_type) == 8 ? wide : scalar_cast(wide, INGOT_INT64, result_type);
}
