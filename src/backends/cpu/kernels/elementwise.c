/* Elementwise operations on blocks of floats. Each means what its row of ELEMENTWISE_TABLE says. */
#include "backends/cpu/kernels/functions.h"

INLINE vector truth(integers mask) {
    return choose(mask, splat(1), splat(0));
}

/* clang-format off */
#define VECTOR_OPERATIONS(X) \
    X(NEG, 1, -a) \
    X(ABS, 1, absolute(a)) \
    X(SIGN, 1, choose(absolute(a) > 0.0f, with_sign(splat(1), a), a)) \
    X(FLOOR, 1, round_down(a)) \
    X(CEIL, 1, -round_down(-a)) \
    X(ROUND, 1, nearest(a)) \
    X(SQRT, 1, square_root(a)) \
    X(EXP, 1, vector_exp(a)) \
    X(LOG, 1, vector_log(a)) \
    X(SIN, 1, vector_sine(a, 0)) \
    X(COS, 1, vector_sine(a, 1)) \
    X(TANH, 1, vector_tanh(a)) \
    X(ERF, 1, vector_erf(a)) \
    X(RELU, 1, larger(splat(0), a)) \
    X(SIGMOID, 1, 1.0f / sigmoid_divisor(a)) \
    X(SILU, 1, a / sigmoid_divisor(a)) \
    X(GELU, 1, vector_gelu(a)) \
    X(GELU_TANH, 1, a / sigmoid_divisor(a * (1.59576912f + 0.0713548163f * a * a))) \
    X(SOFTPLUS, 1, vector_softplus(a)) \
    X(ISNAN, 1, truth(is_nan(a))) \
    X(NOT, 1, 1.0f - a) \
    X(ADD, 2, a + b) \
    X(SUB, 2, a - b) \
    X(MUL, 2, a * b) \
    X(DIV, 2, a / b) \
    X(MIN, 2, minimum(a, b)) \
    X(MAX, 2, maximum(a, b)) \
    X(PRELU, 2, choose(a < 0.0f, a * b, a)) \
    X(EQUAL, 2, truth(a == b)) \
    X(LESS, 2, truth(a < b)) \
    X(LESS_EQUAL, 2, truth(a <= b)) \
    X(AND, 2, a * b) \
    X(OR, 2, larger(a, b)) \
    X(XOR, 2, absolute(a - b)) \
    X(WHERE, 3, choose(a != 0.0f, b, c)) \
    X(DEQUANTIZE, 3, (a - c) * b)
/* clang-format on */

typedef vector (*operation_fn)(vector a, vector b, vector c);

/* Bit n of `varying` says that operand n changes along a row. */
INLINE vector operand_at(int varying, int n, const float *row, vector repeated, int64_t column, int64_t count) {
    return !(varying >> n & 1) ? repeated : load_lanes(row + column, count);
}

INLINE void apply_rows(operation_fn operation, int arity, int varying, const block *operands, const block *to,
                       int64_t rows, int64_t columns) {
    const block *second = &operands[arity > 1], *third = &operands[arity - 1];
    const int64_t a_stride = operands->row_stride, b_stride = second->row_stride, c_stride = third->row_stride;
    const int64_t to_stride = to->row_stride, rest = columns % LANES, whole = columns - rest;
    const float *a = operands->data, *b = second->data, *c = third->data;
    float *out = to->data;
    for (int64_t row = 0; row < rows; row++) {
        const float *x = a + row * a_stride, *y = b + row * b_stride, *z = c + row * c_stride;
        const vector x0 = splat(*x), y0 = splat(*y), z0 = splat(*z);
        for (int64_t n = 0; n < whole; n += LANES)
            store(out + row * to_stride + n,
                  operation(operand_at(varying, 0, x, x0, n, LANES), operand_at(varying, 1, y, y0, n, LANES),
                            operand_at(varying, 2, z, z0, n, LANES)));
        if (rest)
            store_part(out + row * to_stride + whole,
                       operation(operand_at(varying, 0, x, x0, whole, rest), operand_at(varying, 1, y, y0, whole, rest),
                                 operand_at(varying, 2, z, z0, whole, rest)),
                       rest);
    }
}

/* The common cases get loops of their own. */
INLINE void apply_block(operation_fn operation, int arity, const block *operands, const block *to, int64_t rows,
                        int64_t columns) {
    int varying = 0;
    for (int n = 0; n < arity; n++)
        varying |= (operands[n].column_stride != 0) << n;
    if (arity == 1 || varying == (1 << arity) - 1) /* a lone operand that does not vary has one column */
        apply_rows(operation, arity, (1 << arity) - 1, operands, to, rows, columns);
    else if (varying == 1)
        apply_rows(operation, arity, 1, operands, to, rows, columns);
    else
        apply_rows(operation, arity, varying, operands, to, rows, columns);
}

#define DEFINE_OPERATION(id, arity, expression)                                                                        \
    static inline vector compute_##id(vector a, vector b, vector c) {                                                  \
        (void)b, (void)c;                                                                                              \
        return expression;                                                                                             \
    }                                                                                                                  \
    __attribute__((flatten)) static void apply_##id(const block *operands, const block *to, int64_t rows,              \
                                                    int64_t columns) {                                                 \
        apply_block(compute_##id, arity, operands, to, rows, columns);                                                 \
    }
VECTOR_OPERATIONS(DEFINE_OPERATION)

/* A division takes longer than all the rest, so a scale of 1 has a loop of its own. */
#define DEFINE_QUANTIZE(type, lowest)                                                                                  \
    DEFINE_OPERATION(divided_##type, 3, quantize(a / b, c, lowest, (lowest) + 255))                                    \
    DEFINE_OPERATION(undivided_##type, 3, quantize(a, c, lowest, (lowest) + 255))                                      \
    static void quantize_##type(const block *operands, const block *to, int64_t rows, int64_t columns) {               \
        const bool is_one = !operands[1].row_stride && !operands[1].column_stride && *(float *)operands[1].data == 1;  \
        (is_one ? apply_undivided_##type : apply_divided_##type)(operands, to, rows, columns);                         \
    }
DEFINE_QUANTIZE(uint8, 0)
DEFINE_QUANTIZE(int8, -128)

#define LIST_OPERATION(id, arity, expression) [OP_##id] = apply_##id,

apply_fn AT_LEVEL(find_apply)(elementwise_op op, dtype result) {
    static const apply_fn operations[ELEMENTWISE_COUNT] = {VECTOR_OPERATIONS(LIST_OPERATION)};
    if (op == OP_QUANTIZE)
        return result == INGOT_UINT8 ? quantize_uint8 : result == INGOT_INT8 ? quantize_int8 : NULL;
    return operations[op];
}

enum { LONG_LANES = LANES / 2 };
typedef uint64_t longs __attribute__((vector_size(LANES * 4)));
typedef float half_vector __attribute__((vector_size(LANES * 2)));

INLINE longs longs_at(const block *of, int64_t row, int64_t column) {
    const uint64_t *from = (const uint64_t *)of->data + row * of->row_stride;
    return of->column_stride ? (longs)load((const float *)(from + column)) : *from + (longs){0};
}

int64_t AT_LEVEL(apply_int64)(elementwise_op op, const block *operands, int64_t row, int64_t count, int64_t *to) {
    const block flags = operands[0], x = operands[op == OP_WHERE], y = operands[1 + (op == OP_WHERE)];
    int64_t n = 0;
    if (op != OP_ADD && op != OP_SUB && (op != OP_WHERE || !flags.column_stride))
        return 0;
    for (; n + LONG_LANES <= count; n += LONG_LANES) {
        const longs a = longs_at(&x, row, n), b = longs_at(&y, row, n);
        longs result = op == OP_ADD ? a + b : a - b;
        if (op == OP_WHERE) {
            half_vector chosen;
            memcpy(&chosen, (const float *)flags.data + row * flags.row_stride + n, sizeof chosen);
            result = b ^ ((a ^ b) & __builtin_convertvector(chosen != 0.0f, longs));
        }
        store((float *)(to + n), (vector)result);
    }
    return n;
}
