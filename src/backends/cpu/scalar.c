/* The operations that have no vector code: casts, integers, and the rarer functions of floats. */
#include <math.h>

#include "backends/cpu/operation.h"

static void read_scalars(dtype type, const block *from, int64_t row, int64_t first, int64_t count, scalar *to) {
    const int64_t stride = from->column_stride, start = row * from->row_stride + first * stride;
    if (dtype_is_float(type))
        for (int64_t n = 0; n < count; n++)
            to[n].f = ((const float *)from->data)[start + n * stride];
    else if (held_as_float(type))
        for (int64_t n = 0; n < count; n++)
            to[n].i = (int64_t)((const float *)from->data)[start + n * stride];
    else
        for (int64_t n = 0; n < count; n++)
            to[n].i = ((const int64_t *)from->data)[start + n * stride];
}

static void write_scalars(dtype type, const scalar *from, int64_t count, void *to) {
    if (dtype_is_float(type))
        for (int64_t n = 0; n < count; n++)
            ((float *)to)[n] = (float)from[n].f;
    else if (type == INGOT_BOOL)
        for (int64_t n = 0; n < count; n++)
            ((float *)to)[n] = from[n].i ? 1.0f : 0.0f;
    else if (held_as_float(type))
        for (int64_t n = 0; n < count; n++)
            ((float *)to)[n] = (float)from[n].i;
    else
        memcpy(to, from, (size_t)count * sizeof *from);
}

#define EACH(member, expression)                                                                                       \
    for (int64_t n = 0; n < count; n++)                                                                                \
        a[n].member = (expression);                                                                                    \
    return true

/* These two put the results in `a`, and return false for what they leave to the reference. */
static bool common_cast(dtype from, dtype to, scalar *a, int64_t count) {
    if (to == INGOT_FLOAT32 && dtype_is_float(from))
        return true;
    if (to == INGOT_FLOAT32 && from != INGOT_UINT64) {
        EACH(f, (float)a[n].i);
    }
    if (dtype_is_float(from) && (to == INGOT_UINT8 || to == INGOT_INT32 || to == INGOT_INT64)) {
        double limit = to == INGOT_UINT8 ? 256 : INT32_MAX;
        EACH(i, a[n].f >= 0 && a[n].f < limit ? (int64_t)a[n].f : scalar_cast(a[n], from, to).i);
    }
    return to == INGOT_INT64 && !dtype_is_float(from);
}

static bool common_on_floats(elementwise_op op, scalar *a, const scalar *b, int64_t count) {
    switch (op) {
    case OP_ATAN: EACH(f, atanf((float)a[n].f));
    case OP_POW: EACH(f, powf((float)a[n].f, (float)b[n].f));
    default: return false;
    }
}

/* One row, from the registers themselves. */
#define EACH_INTEGER(result, expression)                                                                               \
    _Pragma("GCC unroll 4") for (int64_t n = done; n < count; n++) {                                                   \
        const int64_t a = x[n * x_stride], b = y[n * y_stride];                                                        \
        ((result *)to)[n] = (result)(expression);                                                                      \
    }                                                                                                                  \
    return true

static bool row_of_int64(const cpu_kernels *kernels, elementwise_op op, const block *operands, int64_t row,
                         int64_t count, void *to) {
    const int64_t done = kernels->apply_int64(op, operands, row, count, to);
    const block *first = &operands[op == OP_WHERE], *second = first + 1;
    const int64_t *x = (const int64_t *)first->data + row * first->row_stride, x_stride = first->column_stride;
    const int64_t *y = (const int64_t *)second->data + row * second->row_stride, y_stride = second->column_stride;
    const float *flags = (const float *)operands->data + (op == OP_WHERE ? row * operands->row_stride : 0);
    const int64_t flag_stride = operands->column_stride;
    switch (op) {
    case OP_ADD: EACH_INTEGER(int64_t, (uint64_t)a + (uint64_t)b);
    case OP_SUB: EACH_INTEGER(int64_t, (uint64_t)a - (uint64_t)b);
    case OP_MUL: EACH_INTEGER(int64_t, (uint64_t)a * (uint64_t)b);
    case OP_MIN: EACH_INTEGER(int64_t, min_i64(a, b));
    case OP_MAX: EACH_INTEGER(int64_t, max_i64(a, b));
    case OP_EQUAL: EACH_INTEGER(float, a == b);
    case OP_LESS: EACH_INTEGER(float, a < b);
    case OP_LESS_EQUAL: EACH_INTEGER(float, a <= b);
    case OP_WHERE: EACH_INTEGER(int64_t, b ^ ((a ^ b) & -(int64_t)(flags[n * flag_stride] != 0)));
    default: return false;
    }
}

/* False for what is left to `compute`. */
static bool row_in_registers(const cpu_kernels *kernels, const operation *o, const block *operands, int64_t row,
                             int64_t count, void *to) {
    const elementwise_op op = o->source->op;
    const int arity = elementwise_rows[op].arity;
    const dtype from = o->operand_types[arity - 1], type = o->source->type;
    if (op == OP_CAST)
        return held_as_float(from) && (type == INGOT_INT32 || type == INGOT_INT64) &&
               (operands->column_stride || count == 1) &&
               kernels->truncate(INGOT_INT64, (const float *)operands->data + row * operands->row_stride, to, count);
    return from == INGOT_INT64 && arity > 1 && row_of_int64(kernels, op, operands, row, count, to);
}

static void compute(const operation *o, scalar values[3][STRETCH], int64_t count) {
    const elementwise_op op = o->source->op;
    const int arity = elementwise_rows[op].arity;
    const dtype from = o->operand_types[arity - 1], to = o->source->type;
    if (op == OP_CAST ? common_cast(from, to, values[0], count)
                      : dtype_is_float(from) && common_on_floats(op, values[0], values[1], count))
        return;
    for (int64_t n = 0; n < count; n++) {
        const scalar operands[3] = {values[0][n], values[arity > 1][n], values[arity - 1][n]};
        values[0][n] = elementwise_apply(op, from, to, operands);
    }
}

void apply_scalar(const cpu_kernels *kernels, const operation *o, const block *operands, const block *to, int64_t rows,
                  int64_t columns) {
    const dtype type = o->source->type;
    const bool rounds = o->source->op == OP_CAST && dtype_is_half(type) && held_as_float(o->operand_types[0]) &&
                        operands[0].column_stride;
    scalar values[3][STRETCH];
    uint16_t halves[STRETCH];
    for (int64_t row = 0; row < rows; row++) {
        if (row_in_registers(kernels, o, operands, row, columns,
                             (char *)to->data + row * to->row_stride * held_bytes(type)))
            continue;
        for (int64_t first = 0; first < columns; first += STRETCH) {
            int64_t count = min_i64(STRETCH, columns - first);
            void *out = (char *)to->data + (row * to->row_stride + first) * held_bytes(type);
            if (rounds) {
                kernels->narrow(type, (float *)operands[0].data + row * operands[0].row_stride + first, halves, count);
                kernels->widen(type, halves, out, count);
                continue;
            }
            for (int k = 0; k < elementwise_rows[o->source->op].arity; k++)
                read_scalars(o->operand_types[k], &operands[k], row, first, count, values[k]);
            compute(o, values, count);
            write_scalars(type, values[0], count, out);
        }
    }
}
