/* Builders of the nodes that work along rows: reductions, norms, softmax, scans and sorts. */
#include <math.h>

#include "ir/intern.h"

static bool check_axes(graph *g, const node *x, axis_set axes) {
    return x && !graph_is_halted(g) && (!(axes >> x->shape.rank) || graph_check_axis(g, x, 31 - __builtin_clz(axes)));
}

static int64_t row_length(const node *x, axis_set axes) {
    int64_t length = 1;
    for (int axis = 0; axis < x->shape.rank; axis++)
        length *= axes >> axis & 1 ? x->shape.dims[axis] : 1;
    return length;
}

static node *extreme(graph *g, dtype type, bool highest) {
    if (dtype_is_float(type))
        return ir_float(g, type, highest ? INFINITY : -INFINITY);
    if (type == INGOT_BOOL || dtype_is_unsigned(type))
        return ir_integer(g, type, highest ? -1 : 0);
    int64_t largest = INT64_MAX >> (64 - 8 * dtype_size(type));
    return ir_integer(g, type, highest ? largest : -largest - 1);
}

static node *reduction_of_nothing(graph *g, dtype type, reduce_kind kind) {
    switch (kind) {
    case REDUCE_SUM: return ir_float(g, type, 0);
    case REDUCE_MEAN: return ir_float(g, type, NAN);
    case REDUCE_PRODUCT: return ir_float(g, type, 1);
    case REDUCE_MAX:
    case REDUCE_MIN: return extreme(g, type, kind == REDUCE_MIN);
    default: return graph_invalid(g, "an empty axis has no largest or smallest element");
    }
}

node *ir_reduce(graph *g, node *x, axis_set axes, reduce_kind kind) {
    if (!check_axes(g, x, axes) || (kind == REDUCE_MEAN && !graph_check_float(g, x, "a mean")))
        return NULL;
    bool finds_position = kind == REDUCE_ARGMAX || kind == REDUCE_ARGMIN;
    if (kind == REDUCE_REPLACE || (finds_position && __builtin_popcount(axes) != 1))
        return graph_fail(g, INGOT_INTERNAL_ERROR, "a reduction was built with the wrong kind or axes");
    dtype type = finds_position ? INGOT_INT64 : x->type;
    shape to = x->shape;
    for (int axis = 0; axis < to.rank; axis++)
        if (axes >> axis & 1)
            to.dims[axis] = 1;
    if (shape_elements(&to) && !node_elements(x))
        return ir_broadcast(g, reduction_of_nothing(g, type, kind), to);
    if (row_length(x, axes) == 1)
        return finds_position ? ir_filled(g, type, to, 0) : x;
    attributes how;
    attributes_clear(&how)->reduce.axes = axes;
    how.reduce.kind = kind;
    return graph_intern(g, &(node_form){PRIMITIVE_REDUCE, type, &to, &x, 1, &how});
}

static node *norm_of_single_elements(graph *g, node *x, const norm_attributes *how) {
    node *wide = ir_cast(g, x, dtype_is_half(x->type) ? INGOT_FLOAT32 : x->type);
    node *deviation = how->centred ? ir_binary(g, OP_SUB, wide, wide) : wide;
    node *variance =
        ir_with(g, how->clamped ? OP_MAX : OP_ADD, ir_binary(g, OP_MUL, deviation, deviation), how->epsilon);
    return ir_cast(g, ir_binary(g, OP_DIV, deviation, ir_unary(g, OP_SQRT, variance)), x->type);
}

node *ir_norm_with(graph *g, node *x, const norm_attributes *how) {
    if (!check_axes(g, x, how->axes) || !graph_check_float(g, x, "a norm"))
        return NULL;
    if (row_length(x, how->axes) == 1)
        return norm_of_single_elements(g, x, how);
    attributes kept;
    attributes_clear(&kept)->norm.axes = how->axes;
    kept.norm.centred = how->centred;
    kept.norm.clamped = how->clamped;
    kept.norm.epsilon = how->epsilon;
    return graph_intern_unary(g, PRIMITIVE_NORM, x, &x->shape, &kept);
}

node *ir_norm(graph *g, node *x, axis_set axes, bool centred, double epsilon) {
    return ir_norm_with(g, x, &(norm_attributes){.axes = axes, .centred = centred, .epsilon = epsilon});
}

node *ir_softmax(graph *g, node *x, axis_set axes, bool logarithm) {
    if (!check_axes(g, x, axes) || !graph_check_float(g, x, "softmax"))
        return NULL;
    if (row_length(x, axes) == 1) /* x - x keeps the NaN that an infinite element gives. */
        return ir_with(g, OP_ADD, ir_binary(g, OP_SUB, x, x), logarithm ? 0 : 1);
    attributes how;
    attributes_clear(&how)->softmax.axes = axes;
    how.softmax.logarithm = logarithm;
    return graph_intern_unary(g, PRIMITIVE_SOFTMAX, x, &x->shape, &how);
}

node *ir_quantize_rows(graph *g, node *x, dtype to) {
    if (graph_is_halted(g) || !x)
        return NULL;
    attributes how;
    attributes_clear(&how)->softmax.axes = 1u << (x->shape.rank - 1);
    return graph_intern(g, &(node_form){PRIMITIVE_QUANTIZE_ROWS, to, &x->shape, &x, 1, &how});
}

node *ir_row_scales(graph *g, node *codes) {
    if (graph_is_halted(g) || !codes)
        return NULL;
    shape to = codes->shape;
    to.dims[to.rank - 1] = 1;
    attributes how;
    attributes_clear(&how)->result.index = 0;
    return graph_intern(g, &(node_form){PRIMITIVE_RESULT, INGOT_FLOAT32, &to, &codes, 1, &how});
}

node *ir_scan(graph *g, node *x, int axis, reduce_kind kind) {
    if (graph_is_halted(g) || !x || !graph_check_axis(g, x, axis))
        return NULL;
    if (kind != REDUCE_SUM && kind != REDUCE_PRODUCT)
        return graph_fail(g, INGOT_INTERNAL_ERROR, "a scan was built with the wrong kind");
    attributes how;
    attributes_clear(&how)->scan.axis = axis;
    how.scan.kind = kind;
    return x->shape.dims[axis] == 1 ? x : graph_intern_unary(g, PRIMITIVE_SCAN, x, &x->shape, &how);
}

node *ir_top(graph *g, node *x, int axis, bool descending, int64_t count) {
    if (graph_is_halted(g) || !x || !graph_check_axis(g, x, axis))
        return NULL;
    shape to = x->shape;
    to.dims[axis] = count;
    if (x->shape.dims[axis] == 1)
        return ir_filled(g, INGOT_INT64, to, 0);
    attributes how;
    attributes_clear(&how)->sort.axis = axis;
    how.sort.descending = descending;
    return graph_intern(g, &(node_form){PRIMITIVE_SORT, INGOT_INT64, &to, &x, 1, &how});
}

node *ir_sort(graph *g, node *x, int axis, bool descending) {
    return x && graph_check_axis(g, x, axis) ? ir_top(g, x, axis, descending, x->shape.dims[axis]) : NULL;
}
