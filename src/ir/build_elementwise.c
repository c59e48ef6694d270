/* Builders of elementwise nodes. A constant goes to the right of an operation that commutes, and work is done before a
 * broadcast wherever it can be. */
#include "ir/intern.h"

enum { ARITY_MAX = 3 };

static bool cast_is_lossless(dtype from, dtype to) {
    if (from == INGOT_BOOL || to == INGOT_BOOL)
        return from == INGOT_BOOL;
    if (dtype_size(to) <= dtype_size(from))
        return from == to;
    if (dtype_is_float(from) || dtype_is_float(to))
        return dtype_is_float(to) && dtype_row_of(to)->highest >= dtype_row_of(from)->highest;
    return dtype_is_unsigned(from) || !dtype_is_unsigned(to);
}

static node *simplify_power(graph *g, node *base, const node *exponent) {
    if (node_equals(exponent, 1))
        return base;
    if (node_equals(exponent, 2))
        return ir_binary(g, OP_MUL, base, base);
    if (node_equals(exponent, 3))
        return ir_binary(g, OP_MUL, ir_binary(g, OP_MUL, base, base), base);
    if (node_equals(exponent, 0.5))
        return ir_unary(g, OP_SQRT, base);
    if (node_equals(exponent, -0.5))
        return ir_binary(g, OP_DIV, ir_float(g, base->type, 1), ir_unary(g, OP_SQRT, base));
    return NULL;
}

static node *simplify_where(graph *g, node *condition, node *yes, node *no) {
    if (yes == no || node_equals(condition, 1))
        return yes;
    if (node_equals(condition, 0))
        return no;
    if (node_applies(condition, OP_NOT) && condition->inputs[0]->type == INGOT_BOOL)
        return ir_where(g, condition->inputs[0], no, yes);
    return NULL;
}

/* A simpler equal value, or NULL. */
static node *simplify(graph *g, elementwise_op op, dtype type, node *const *operands) {
    node *a = operands[0], *b = operands[1];
    switch (op) {
    case OP_CAST:
        if (node_applies(a, OP_CAST) && cast_is_lossless(a->inputs[0]->type, a->type))
            return ir_cast(g, a->inputs[0], type);
        return NULL;
    case OP_NOT:
    case OP_NEG: return node_applies(a, op) && a->inputs[0]->type == type ? a->inputs[0] : NULL;
    case OP_ADD:
    case OP_SUB: return node_equals(b, 0) ? a : NULL;
    case OP_MUL:
    case OP_DIV: return node_equals(b, 1) ? a : NULL;
    case OP_MAX: return node_equals(b, 0) ? ir_unary(g, OP_RELU, a) : NULL;
    case OP_POW: return simplify_power(g, a, b);
    case OP_AND: return node_equals(b, 0) ? b : type == INGOT_BOOL && node_equals(b, 1) ? a : NULL;
    case OP_OR: return node_equals(b, 0) ? a : type == INGOT_BOOL && node_equals(b, 1) ? b : NULL;
    case OP_DEQUANTIZE: return node_equals(b, 1) && node_equals(operands[2], 0) ? a : NULL;
    case OP_WHERE: return simplify_where(g, a, b, operands[2]);
    default: return NULL;
    }
}

static node *apply(graph *g, elementwise_op op, dtype type, node **operands) {
    const elementwise_row *row = &elementwise_rows[op];
    shape full = operands[0]->shape, needed = {0};
    for (int i = 0; i < row->arity; i++)
        if (!graph_join_shapes(g, &full, &operands[i]->shape))
            return NULL;
    if (!shape_elements(&full))
        return ir_constant(g, type, full, "");
    for (int i = 0; i < row->arity; i++) {
        operands[i] = node_unbroadcast(operands[i]);
        graph_join_shapes(g, &needed, &operands[i]->shape);
    }
    for (int i = 0; i < row->arity; i++)
        if (!(operands[i] = ir_broadcast(g, operands[i], needed)))
            return NULL;
    scalar value;
    node *first = operands[0];
    if (row->traits & ELEMENTWISE_COMMUTES && first->fixed &&
        (!operands[1]->fixed || (first->constant && (!operands[1]->constant || node_uniform(first, &value))))) {
        operands[0] = operands[1];
        operands[1] = first;
    }
    node *result = simplify(g, op, type, operands);
    if (!result) {
        attributes how;
        how.elementwise.op = op;
        result = graph_intern(g, &(node_form){PRIMITIVE_ELEMENTWISE, type, &needed, operands, row->arity, &how});
    }
    return ir_broadcast(g, result, full);
}

static node *apply_checked(graph *g, elementwise_op op, int arity, node *a, node *b) {
    if (graph_is_halted(g) || !a || !b || !graph_check_same_type(g, a, b))
        return NULL;
    const elementwise_row *row = &elementwise_rows[op];
    if (row->arity != arity || elementwise_converts(op))
        return graph_fail(g, INGOT_INTERNAL_ERROR, "%s was built with %d operands", row->name, arity);
    if (!(row->traits & (dtype_is_float(a->type) ? ELEMENTWISE_FLOATS : ELEMENTWISE_INTEGERS)))
        return graph_invalid(g, "%s does not take %s", row->name, ingot_dtype_name(a->type));
    return apply(g, op, row->traits & ELEMENTWISE_TESTS ? INGOT_BOOL : a->type, (node *[ARITY_MAX]){a, b});
}

node *ir_unary(graph *g, elementwise_op op, node *a) {
    return apply_checked(g, op, 1, a, a);
}

node *ir_binary(graph *g, elementwise_op op, node *a, node *b) {
    return apply_checked(g, op, 2, a, b);
}

node *ir_with(graph *g, elementwise_op op, node *a, double value) {
    return a ? ir_binary(g, op, a, ir_float(g, a->type, value)) : NULL;
}

node *ir_where(graph *g, node *condition, node *yes, node *no) {
    if (graph_is_halted(g) || !condition || !yes || !no || !graph_check_same_type(g, yes, no))
        return NULL;
    if (condition->type != INGOT_BOOL)
        return graph_invalid(g, "a condition must be bool, not %s", ingot_dtype_name(condition->type));
    return apply(g, OP_WHERE, yes->type, (node *[ARITY_MAX]){condition, yes, no});
}

static node *apply_scale(graph *g, elementwise_op op, dtype type, node *x, node *scale, node *zero_point) {
    if (graph_is_halted(g) || !x || !scale || !zero_point || !graph_check_float(g, x, elementwise_rows[op].name) ||
        !graph_check_same_type(g, x, scale) || !graph_check_same_type(g, x, zero_point))
        return NULL;
    return apply(g, op, type, (node *[ARITY_MAX]){x, scale, zero_point});
}

node *ir_quantize(graph *g, node *x, node *scale, node *zero_point, dtype to) {
    if (dtype_size(to) != 1 || to == INGOT_BOOL || to == INGOT_FLOAT8E8M0)
        return graph_invalid(g, "cannot quantise to %s", ingot_dtype_name(to));
    return apply_scale(g, OP_QUANTIZE, to, x, scale, zero_point);
}

node *ir_dequantize(graph *g, node *x, node *scale, node *zero_point) {
    return apply_scale(g, OP_DEQUANTIZE, INGOT_FLOAT32, x, scale, zero_point);
}

node *ir_saturate(graph *g, node *x, dtype to) {
    return graph_is_halted(g) || !x ? NULL : apply(g, OP_SATURATE, to, (node *[ARITY_MAX]){x});
}

node *ir_scale(graph *g, node *x, node *factor, dtype to) {
    if (!dtype_is_half(to))
        return ir_cast(g, ir_binary(g, OP_MUL, x, factor), to);
    return graph_is_halted(g) || !x || !factor ? NULL : apply(g, OP_SCALE, to, (node *[ARITY_MAX]){x, factor});
}

node *ir_bit_field(graph *g, node *bytes, node *shifts, dtype type) {
    if (graph_is_halted(g) || !bytes || !shifts || !graph_check_same_type(g, bytes, shifts))
        return NULL;
    return apply(g, OP_BIT_FIELD, type, (node *[ARITY_MAX]){bytes, shifts});
}

node *ir_cast(graph *g, node *x, dtype to) {
    if (graph_is_halted(g) || !x)
        return NULL;
    if (!dtype_size(to))
        return graph_fail(g, INGOT_UNSUPPORTED, "element type %d is not supported", (int)to);
    return x->type == to ? x : apply(g, OP_CAST, to, (node *[ARITY_MAX]){x});
}
