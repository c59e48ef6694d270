/* Tensor cores know no zero points, so these move to the nodes after the product:
 *
 *   sum (a - za)(b - zb) = sum ab - za * sum (b - zb) - zb * sum a */
#include "passes/symmetric_products.h"

#include "base/arith.h"

enum { DEPTH_MULTIPLE = 16, DEPTH_MIN = 16, STRIDE_MAX = 8 };

static bool is_all_zero(graph *g, node *zeros) {
    tensor values;
    if (node_equals(zeros, 0))
        return true;
    status failure = graph_evaluate(g, node_unbroadcast(zeros), &values);
    if (failure)
        return graph_fail_with(g, failure);
    for (int64_t i = 0; i < shape_elements(&values.shape); i++)
        if (scalar_cast(scalar_load(values.type, values.data, i), values.type, INGOT_FLOAT64).f != 0)
            return false;
    return true;
}

static bool conv_suits(graph *g, const node *n, const node *filters, node *right_zero) {
    const conv_attributes *how = &n->attributes->conv;
    for (int axis = 0; axis < n->shape.rank - 2; axis++)
        if (how->strides[axis] > STRIDE_MAX)
            return false;
    return n->shape.rank > 3 && how->groups == 1 && node_elements(filters) / filters->shape.dims[0] >= DEPTH_MIN &&
           is_all_zero(g, right_zero);
}

bool symmetric_product_suits(graph *g, const node *n, node *const *operands) {
    const node *weights = node_unbroadcast(operands[1]);
    const bool floats = dtype_is_float(operands[0]->type);
    if (floats != dtype_is_float(weights->type) ||
        (floats && !(node_equals(operands[2], 0) && is_all_zero(g, operands[3]))))
        return false;
    if (node_is(n, PRIMITIVE_CONV))
        return conv_suits(g, n, operands[1], operands[3]);
    const int64_t *matrix = operands[1]->shape.dims + weights->shape.rank - 2;
    return matrix[0] >= DEPTH_MIN && node_elements(weights) == matrix[0] * matrix[1];
}

static node *pad_depth(graph *g, node *codes, int axis) {
    int64_t before[RANK_MAX] = {0}, after[RANK_MAX] = {0};
    if (!codes)
        return NULL;
    after[axis] = round_up(codes->shape.dims[axis], DEPTH_MULTIPLE) - codes->shape.dims[axis];
    return ir_pad(g, codes, ir_integer(g, codes->type, 0), before, after);
}

static node *less_product(graph *g, node *sums, node *zero, node *totals) {
    return ir_binary(g, OP_SUB, sums, ir_binary(g, OP_MUL, ir_cast(g, zero, INGOT_FLOAT32), totals));
}

/* The padding is the zero point, which a kernel would not know. */
static node *convolve(graph *g, const node *n) {
    node *x = n->inputs[0], *filters = n->inputs[1], *zero = n->inputs[2];
    const int rank = n->shape.rank;
    conv_attributes how = n->attributes->conv;
    if (!node_equals(zero, 0)) {
        int64_t before[RANK_MAX] = {0}, after[RANK_MAX] = {0};
        for (int axis = 2; axis < rank; axis++) {
            before[axis] = how.pads_before[axis - 2];
            after[axis] = how.pads_after[axis - 2];
            how.pads_before[axis - 2] = how.pads_after[axis - 2] = 0;
        }
        x = ir_pad(g, x, zero, before, after);
    }
    node *operands[] = {pad_depth(g, x, 1), pad_depth(g, filters, 1), ir_integer(g, zero->type, 0),
                        ir_integer(g, filters->type, 0)};
    node *sums = ir_quantized_conv(g, operands, &how, INGOT_FLOAT32);
    if (node_equals(zero, 0))
        return sums;
    node *totals = ir_reduce(g, ir_cast(g, filters, INGOT_FLOAT32), (1u << rank) - 2, REDUCE_SUM);
    return less_product(g, sums, zero, ir_move_axis(g, totals, 0, 1));
}

static node *multiply(graph *g, const node *n) {
    node *a = n->inputs[0], *b = node_unbroadcast(n->inputs[1]), *a_zero = n->inputs[2], *b_zero = n->inputs[3];
    const int last = n->shape.rank - 1;
    node *operands[] = {pad_depth(g, a, last), pad_depth(g, b, last - 1), ir_integer(g, a->type, 0),
                        ir_integer(g, b->type, 0)};
    node *sums = ir_quantized_matmul(g, operands, INGOT_FLOAT32);
    if (!is_all_zero(g, b_zero))
        sums = less_product(g, sums, b_zero, ir_reduce(g, ir_cast(g, a, INGOT_FLOAT32), 1u << last, REDUCE_SUM));
    if (node_equals(a_zero, 0))
        return sums;
    return less_product(g, sums, a_zero, ir_reduce(g, ir_centre(g, b, b_zero), 1u << (last - 1), REDUCE_SUM));
}

node *symmetric_product(graph *g, const node *n) {
    return node_is(n, PRIMITIVE_CONV) ? convolve(g, n) : multiply(g, n);
}
