/* Builders of convolution, matrix product and attention. */
#include <inttypes.h>

#include "base/arith.h"
#include "ir/intern.h"

static bool check_conv_channels(graph *g, const node *x, const node *weights, int64_t groups) {
    if (x->shape.rank < 3 || x->shape.rank != weights->shape.rank)
        return graph_invalid(g, "cannot convolve input %s with weights %s", shape_format(&x->shape).text,
                             shape_format(&weights->shape).text);
    if (x->shape.rank > 2 + SPATIAL_MAX)
        return graph_fail(g, INGOT_UNSUPPORTED, "a convolution has at most %d spatial axes", SPATIAL_MAX);
    int64_t expected;
    if (groups < 1 || weights->shape.dims[0] % groups || !checked_mul(weights->shape.dims[1], groups, &expected))
        return graph_invalid(g, "%" PRId64 " groups do not divide %" PRId64 " filters", groups, weights->shape.dims[0]);
    return x->shape.dims[1] == expected ||
           graph_invalid(g, "input has %" PRId64 " channels, weights expect %" PRId64, x->shape.dims[1], expected);
}

static bool conv_output_size(graph *g, const conv_attributes *how, int axis, int64_t taps, int64_t *size) {
    int64_t before = how->pads_before[axis], after = how->pads_after[axis], reach;
    if (taps < 1 || how->strides[axis] < 1 || how->dilations[axis] < 1 || min_i64(before, after) < 0 ||
        max_i64(before, after) > ELEMENTS_MAX || !checked_mul(taps - 1, how->dilations[axis], &reach))
        return graph_invalid(g, "the kernel, stride, dilation or padding of spatial axis %d is out of range", axis);
    int64_t padded = *size + before + after;
    if (padded <= reach)
        return graph_invalid(g, "spatial axis %d has %" PRId64 " elements with its padding, too few for the kernel",
                             axis, padded);
    *size = (padded - reach - 1) / how->strides[axis] + 1;
    return true;
}

/* With `zeros`, the product is quantised, and has this many filters or columns. */
static node *add_product(graph *g, node_form form, node *const *zeros, int64_t columns) {
    if (!zeros)
        return graph_intern(g, &form);
    if (node_elements(zeros[0]) != 1 || (node_elements(zeros[1]) != 1 && node_elements(zeros[1]) != columns))
        return graph_invalid(g, "the zero points have shapes %s and %s, but need 1 element, and 1 or %" PRId64,
                             shape_format(&zeros[0]->shape).text, shape_format(&zeros[1]->shape).text, columns);
    node *inputs[] = {form.inputs[0], form.inputs[1], ir_reshape(g, zeros[0], (shape){0}),
                      ir_broadcast(g, ir_reshape(g, zeros[1], SHAPE(node_elements(zeros[1]))), SHAPE(columns))};
    form.inputs = inputs;
    form.input_count = QUANTIZED_OPERANDS;
    return graph_intern(g, &form);
}

static bool check_quantized(graph *g, node *const *operands) {
    for (int i = 0; i < QUANTIZED_OPERANDS; i++)
        if (!operands[i])
            return false;
    return !graph_is_halted(g) && graph_check_same_type(g, operands[0], operands[2]) &&
           graph_check_same_type(g, operands[1], operands[3]);
}

static node *convolve(graph *g, node *x, node *weights, const conv_attributes *how, node *const *zeros, dtype type) {
    if (!check_conv_channels(g, x, weights, how->groups))
        return NULL;
    attributes kept;
    attributes_clear(&kept)->conv.groups = how->groups;
    shape to = x->shape;
    to.dims[1] = weights->shape.dims[0];
    for (int axis = 0; axis < to.rank - 2; axis++) {
        int64_t taps = weights->shape.dims[axis + 2];
        if (!conv_output_size(g, how, axis, taps, &to.dims[axis + 2]))
            return NULL;
        kept.conv.strides[axis] = min_i64(how->strides[axis], ELEMENTS_MAX);
        kept.conv.dilations[axis] = taps == 1 ? 1 : how->dilations[axis];
        kept.conv.pads_before[axis] = how->pads_before[axis];
        kept.conv.pads_after[axis] = how->pads_after[axis];
    }
    if (!node_elements(x))
        return ir_filled(g, type, to, 0);
    return add_product(g, (node_form){PRIMITIVE_CONV, type, &to, (node *[]){x, weights}, 2, &kept}, zeros, to.dims[1]);
}

node *ir_conv(graph *g, node *x, node *weights, const conv_attributes *how) {
    if (graph_is_halted(g) || !x || !weights || !graph_check_same_type(g, x, weights) ||
        !graph_check_float(g, x, "a convolution"))
        return NULL;
    return convolve(g, x, weights, how, NULL, x->type);
}

node *ir_quantized_conv(graph *g, node *const *operands, const conv_attributes *how, dtype type) {
    return check_quantized(g, operands) ? convolve(g, operands[0], operands[1], how, operands + 2, type) : NULL;
}

static shape matrix_shape(shape batch, int64_t rows, int64_t columns) {
    batch.dims[batch.rank++] = rows;
    batch.dims[batch.rank++] = columns;
    return batch;
}

static node *multiply_matrices(graph *g, node *a, node *b, node *const *zeros, dtype type) {
    if (!a || !b)
        return NULL;
    shape batch = a->shape, other = b->shape;
    batch.rank -= 2;
    other.rank -= 2;
    int64_t rows = a->shape.dims[batch.rank], depth = a->shape.dims[batch.rank + 1];
    int64_t columns = b->shape.dims[other.rank + 1];
    if (depth != b->shape.dims[other.rank])
        return graph_invalid(g, "cannot multiply matrices %s and %s", shape_format(&a->shape).text,
                             shape_format(&b->shape).text);
    if (!graph_join_shapes(g, &batch, &other))
        return NULL;
    shape to = matrix_shape(batch, rows, columns);
    if (!depth)
        return ir_filled(g, type, to, 0);
    node *inputs[] = {ir_broadcast(g, a, matrix_shape(batch, rows, depth)),
                      ir_broadcast(g, b, matrix_shape(batch, depth, columns))};
    if (rows > 1 && inputs[0] && node_unbroadcast(inputs[0])->shape.dims[batch.rank] == 1) /* equal rows */
        return ir_broadcast(g, multiply_matrices(g, ir_slice_axis(g, inputs[0], batch.rank, 0, 1, 1), b, zeros, type),
                            to);
    return add_product(g, (node_form){PRIMITIVE_MATMUL, type, &to, inputs, 2}, zeros, columns);
}

static node *multiply(graph *g, node *a, node *b, node *const *zeros, dtype type) {
    if (!a->shape.rank || !b->shape.rank)
        return graph_invalid(g, "a matrix product cannot take a scalar");
    bool is_row = a->shape.rank == 1, is_column = b->shape.rank == 1;
    node *product =
        multiply_matrices(g, is_row ? ir_unsqueeze(g, a, 0) : a, is_column ? ir_unsqueeze(g, b, 1) : b, zeros, type);
    if (product && is_row)
        product = ir_squeeze(g, product, product->shape.rank - 2);
    if (product && is_column)
        product = ir_squeeze(g, product, product->shape.rank - 1);
    return product;
}

node *ir_matmul(graph *g, node *a, node *b) {
    return graph_is_halted(g) || !a || !b || !graph_check_same_type(g, a, b) ? NULL : multiply(g, a, b, NULL, a->type);
}

node *ir_quantized_matmul(graph *g, node *const *operands, dtype type) {
    return check_quantized(g, operands) ? multiply(g, operands[0], operands[1], operands + 2, type) : NULL;
}

node *ir_packed_matmul(graph *g, node *const *operands, const packed_attributes *how) {
    if (graph_is_halted(g) || !operands[0] || !operands[1] || !operands[2] || !operands[3])
        return NULL;
    attributes kept;
    attributes_clear(&kept)->packed.codes = how->codes;
    kept.packed.block = how->block;
    kept.packed.depth_stride = how->depth_stride;
    kept.packed.column_stride = how->column_stride;
    const shape to = SHAPE(operands[0]->shape.dims[0], operands[2]->shape.dims[1]);
    return graph_intern(g, &(node_form){PRIMITIVE_PACKED_MATMUL, INGOT_FLOAT32, &to, operands, 4, &kept});
}

static bool attention_shapes_agree(const shape *q, const shape *k, const shape *v) {
    return q->rank == 4 && k->rank == 4 && v->rank == 4 && q->dims[0] == k->dims[0] && q->dims[3] == k->dims[3] &&
           !memcmp(k->dims, v->dims, 3 * sizeof *k->dims) && k->dims[1] && q->dims[1] % k->dims[1] == 0 && q->dims[3];
}

node *ir_masked_attention(graph *g, node *const *operands, int count, const attention_attributes *how) {
    int tiles = attention_has_mask(count) ? count - 1 : -1;
    for (int i = 0; i < count; i++)
        if (graph_is_halted(g) || !operands[i] ||
            (i >= ATTENTION_BIAS && i != tiles && !graph_check_float(g, operands[i], "attention's bias")))
            return NULL;
    node *q = operands[0], *k = operands[1], *v = operands[2];
    if (!graph_check_same_type(g, q, k) || !graph_check_same_type(g, q, v) || !graph_check_float(g, q, "attention"))
        return NULL;
    if (!attention_shapes_agree(&q->shape, &k->shape, &v->shape))
        return graph_invalid(g, "queries %s, keys %s and values %s do not fit together", shape_format(&q->shape).text,
                             shape_format(&k->shape).text, shape_format(&v->shape).text);
    shape to = q->shape, scores = q->shape;
    to.dims[3] = v->shape.dims[3];
    scores.dims[3] = k->shape.dims[2];
    if (!node_elements(k))
        return ir_filled(g, q->type, to, 0);
    attributes kept;
    attributes_clear(&kept)->attention.scale = how->scale;
    kept.attention.causal = how->causal;
    kept.attention.zero_masked = how->zero_masked;
    kept.attention.eight_bits = how->eight_bits;
    kept.attention.causal_offset = how->causal ? how->causal_offset : 0;
    kept.attention.mask_replaces = how->mask_replaces && count == ATTENTION_OPERANDS_MAX;
    shape grid = SHAPE(to.dims[0], to.dims[1], ceil_div(to.dims[2], MASK_TILE), ceil_div(scores.dims[3], MASK_TILE));
    node *inputs[ATTENTION_OPERANDS_MAX] = {q, k, v};
    for (int i = ATTENTION_BIAS; i < count; i++)
        inputs[i] = ir_broadcast(g, operands[i], i == tiles ? grid : scores);
    return graph_intern(g, &(node_form){PRIMITIVE_ATTENTION, q->type, &to, inputs, count, &kept});
}

node *ir_attention(graph *g, node *q, node *k, node *v, bool has_bias, node *bias, const attention_attributes *how) {
    return ir_masked_attention(g, (node *[]){q, k, v, bias}, ATTENTION_BIAS + has_bias, how);
}
