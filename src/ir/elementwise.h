/* The elementwise operations: one table that the reference, the CPU and the CUDA generator all read. */
#pragma once

#include "base/dtype.h"

enum elementwise_trait {
    ELEMENTWISE_FLOATS = 1 << 0,   /* takes float operands */
    ELEMENTWISE_INTEGERS = 1 << 1, /* takes integer and bool operands */
    ELEMENTWISE_TESTS = 1 << 2,    /* gives a bool */
    ELEMENTWISE_COMMUTES = 1 << 3,
    ELEMENTWISE_COSTLY = 1 << 4,    /* better stored than computed many times */
    ELEMENTWISE_SENSITIVE = 1 << 5, /* magnifies rounding in its operands, which therefore stay in fp32 */
};

#define EW_F ELEMENTWISE_FLOATS
#define EW_I ELEMENTWISE_INTEGERS
#define EW_FI (EW_F | EW_I)
#define EW_COSTLY (EW_F | ELEMENTWISE_COSTLY)
#define EW_EXACT (EW_F | ELEMENTWISE_SENSITIVE)
#define EW_COMPARES (EW_FI | ELEMENTWISE_TESTS | ELEMENTWISE_SENSITIVE)

/* X(ID, name, arity, traits, on floats, on integers)
 *
 * The expressions are valid in C and in CUDA. Their operands are a, b and c, and T is the type computed in: float or
 * double, and for integers int64_t or (for uint64 alone) uint64_t, with U the unsigned one. An integer result then
 * wraps to its node's type. Each user defines the helpers: integer_div and integer_rem give 0 for a divisor of zero and
 * never trap, and integer_pow gives 0 for a negative power of anything but 1 and -1.
 * WHERE's first operand is a bool. Four operations convert to their node's type, and have no expression:
 *   CAST       see scalar_cast
 *   QUANTIZE   a / b + c in fp32, saturated to a type of at most 8 bits. For an integer type the quotient is rounded
 *              first, and NaN gives the lowest value
 *   SATURATE   QUANTIZE with a scale of 1 and no zero point, where Ingot chose to quantise, so that its operand may be
 *              approximate
 *   BIT_FIELD  the element of a packed type that starts at bit b of the byte a
 * SCALE multiplies fp32 operands, and gives any float type with no rounding of its own. A plan has it as MUL. */
/* clang-format off */
#define ELEMENTWISE_TABLE(X) \
    X(CAST, cast, 1, EW_FI, a, a) \
    X(NEG, neg, 1, EW_FI, -a, (T)(0 - (U)a)) \
    X(ABS, abs, 1, EW_FI, fabs(a), a > 0 ? a : (T)(0 - (U)a)) \
    X(SIGN, sign, 1, EW_FI | EW_EXACT, a > 0 ? (T)1 : a < 0 ? (T)-1 : a, a > 0 ? (T)1 : a == 0 ? (T)0 : (T)-1) \
    X(FLOOR, floor, 1, EW_EXACT, floor(a), 0) \
    X(CEIL, ceil, 1, EW_EXACT, ceil(a), 0) \
    X(ROUND, round, 1, EW_EXACT, rint(a), 0) \
    X(SQRT, sqrt, 1, EW_F, sqrt(a), 0) \
    X(EXP, exp, 1, EW_COSTLY, exp(a), 0) \
    X(EXPM1, expm1, 1, EW_COSTLY, expm1(a), 0) \
    X(LOG, log, 1, EW_COSTLY, log(a), 0) \
    X(SIN, sin, 1, EW_COSTLY | EW_EXACT, sin(a), 0) \
    X(COS, cos, 1, EW_COSTLY | EW_EXACT, cos(a), 0) \
    X(TAN, tan, 1, EW_COSTLY | EW_EXACT, tan(a), 0) \
    X(ASIN, asin, 1, EW_COSTLY, asin(a), 0) \
    X(ACOS, acos, 1, EW_COSTLY, acos(a), 0) \
    X(ATAN, atan, 1, EW_COSTLY, atan(a), 0) \
    X(SINH, sinh, 1, EW_COSTLY, sinh(a), 0) \
    X(COSH, cosh, 1, EW_COSTLY, cosh(a), 0) \
    X(TANH, tanh, 1, EW_COSTLY, tanh(a), 0) \
    X(ASINH, asinh, 1, EW_COSTLY, asinh(a), 0) \
    X(ACOSH, acosh, 1, EW_COSTLY, acosh(a), 0) \
    X(ATANH, atanh, 1, EW_COSTLY, atanh(a), 0) \
    X(ERF, erf, 1, EW_COSTLY, erf(a), 0) \
    X(RELU, relu, 1, EW_FI, a < 0 ? (T)0 : a, a > 0 ? a : (T)0) \
    X(SIGMOID, sigmoid, 1, EW_COSTLY, 1 / (1 + exp(-a)), 0) \
    X(SILU, silu, 1, EW_COSTLY, a / (1 + exp(-a)), 0) \
    X(GELU, gelu, 1, EW_COSTLY, (T)0.5 * a * (1 + erf(a * (T)0.70710678118654752)), 0) \
    X(GELU_TANH, gelu_tanh, 1, EW_COSTLY, (T)0.5 * a * (1 + tanh((T)0.79788456080286536 * (a + (T)0.044715 * a * a * a))), 0) \
    X(SOFTPLUS, softplus, 1, EW_COSTLY, (a > 0 ? a : (T)0) + log1p(exp(-fabs(a))), 0) \
    X(ISNAN, isnan, 1, EW_F | ELEMENTWISE_TESTS, a != a, 0) \
    X(NOT, logical_not, 1, EW_I | ELEMENTWISE_TESTS, 0, !a) \
    X(ADD, add, 2, EW_FI | ELEMENTWISE_COMMUTES, a + b, (T)((U)a + (U)b)) \
    X(SUB, sub, 2, EW_FI, a - b, (T)((U)a - (U)b)) \
    X(MUL, mul, 2, EW_FI | ELEMENTWISE_COMMUTES, a * b, (T)((U)a * (U)b)) \
    X(DIV, div, 2, EW_FI, a / b, integer_div(a, b)) \
    X(POW, pow, 2, EW_FI | EW_COSTLY, pow(a, b), integer_pow(a, b)) \
    X(FMOD, fmod, 2, EW_FI | EW_EXACT, fmod(a, b), integer_rem(a, b)) \
    X(MIN, min, 2, EW_FI | ELEMENTWISE_COMMUTES, a < b || a != a ? a : b, a < b ? a : b) \
    X(MAX, max, 2, EW_FI | ELEMENTWISE_COMMUTES, a > b || a != a ? a : b, a > b ? a : b) \
    X(PRELU, prelu, 2, EW_F, a < 0 ? a * b : a, 0) \
    X(EQUAL, equal, 2, EW_COMPARES | ELEMENTWISE_COMMUTES, a == b, a == b) \
    X(LESS, less, 2, EW_COMPARES, a < b, a < b) \
    X(LESS_EQUAL, less_equal, 2, EW_COMPARES, a <= b, a <= b) \
    X(AND, bit_and, 2, EW_I | ELEMENTWISE_COMMUTES, 0, a & b) \
    X(OR, bit_or, 2, EW_I | ELEMENTWISE_COMMUTES, 0, a | b) \
    X(XOR, bit_xor, 2, EW_I | ELEMENTWISE_COMMUTES, 0, a ^ b) \
    X(SHIFT_LEFT, shift_left, 2, EW_I, 0, (U)b < 64 ? (T)((U)a << b) : (T)0) \
    X(SHIFT_RIGHT, shift_right, 2, EW_I, 0, (U)b < 64 ? (T)(a >> b) : (T)0) \
    X(WHERE, where, 3, EW_FI, a != 0 ? b : c, a ? b : c) \
    X(QUANTIZE, quantize, 3, EW_EXACT, a, 0) \
    X(DEQUANTIZE, dequantize, 3, EW_F, (a - c) * b, 0) \
    X(BIT_FIELD, bit_field, 2, EW_I, 0, a) \
    X(SATURATE, saturate, 1, EW_F, a, 0) \
    X(SCALE, scale, 2, EW_F, a * b, 0)
/* clang-format on */

#define ELEMENTWISE_ID(id, name, arity, traits, on_floats, on_integers) OP_##id,
typedef enum elementwise_op { ELEMENTWISE_TABLE(ELEMENTWISE_ID) ELEMENTWISE_COUNT } elementwise_op;

typedef struct elementwise_row {
    const char *name;
    int arity;
    unsigned traits;
    const char *on_floats, *on_integers; /* the expressions, as text */
} elementwise_row;

extern const elementwise_row elementwise_rows[ELEMENTWISE_COUNT];

static inline bool elementwise_converts(elementwise_op op) {
    return op == OP_CAST || op == OP_QUANTIZE || op == OP_SATURATE || op == OP_BIT_FIELD;
}

/* `operand_type` is that of the last operand. Floats are computed in double, and only a conversion rounds them. */
scalar elementwise_apply(elementwise_op op, dtype operand_type, dtype result_type, const scalar *operands);
