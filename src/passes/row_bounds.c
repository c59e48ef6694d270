#include "passes/row_bounds.h"

#include "passes/match.h"

enum { VISITS_MAX = 256 };

typedef struct search {
    graph *g;
    const table *bounds;
    int visits;
} search;

static node *largest(graph *g, node *x) {
    return x ? ir_reshape(g, ir_reduce(g, x, (1u << x->shape.rank) - 1, REDUCE_MAX), (shape){0}) : NULL;
}

static node *largest_magnitude(graph *g, node *x) {
    return largest(g, ir_unary(g, OP_ABS, ir_cast(g, node_unbroadcast(x), INGOT_FLOAT32)));
}

bool row_bounds_note(graph *g, table *bounds, const node *result, node *row_lengths, node *column_lengths) {
    node *bound = ir_binary(g, OP_MUL, row_lengths, largest(g, column_lengths));
    return !bound || !result || table_put(bounds, result->digest, bound);
}

static node *bound_of(search *s, node *x);

static node *bound_of_elementwise(search *s, node *x) {
    const elementwise_op op = x->attributes->elementwise.op;
    if (match_float_cast(x) || op == OP_RELU || op == OP_SILU || op == OP_GELU || op == OP_GELU_TANH)
        return bound_of(s, x->inputs[0]);
    node *before = (op == OP_ADD || op == OP_MUL) && x->inputs[1]->fixed ? bound_of(s, x->inputs[0]) : NULL;
    return before ? ir_binary(s->g, op, before, largest_magnitude(s->g, x->inputs[1])) : NULL;
}

static node *bound_of_concat(search *s, const node *x) {
    node *all = NULL;
    for (int i = 0; i < x->input_count; i++) {
        node *part = bound_of(s, x->inputs[i]);
        if (!part)
            return NULL;
        part = x->attributes->concat.axis == x->shape.rank - 1 ? part : largest(s->g, part);
        all = all ? ir_binary(s->g, OP_MAX, all, part) : part;
    }
    return all;
}

/* Few values, as cross-attention has, are cheaper to measure than the result. */
static node *bound_of_attention(search *s, const node *x) {
    node *values = x->inputs[2], *bound = bound_of(s, values);
    return bound                                           ? largest(s->g, bound)
           : 4 * node_elements(values) <= node_elements(x) ? largest_magnitude(s->g, values)
                                                           : NULL;
}

/* Rows that a view mixes up share one bound. */
static node *bound_of_view(search *s, const node *x) {
    node *before = bound_of(s, x->inputs[0]);
    if (!before || !before->shape.rank)
        return before;
    const shape *operand = &x->inputs[0]->shape;
    shape rows = x->shape;
    rows.dims[rows.rank ? rows.rank - 1 : 0] = 1;
    bool keeps_rows = node_is(x, PRIMITIVE_SLICE) ? shape_equal(&rows, &before->shape)
                      : node_is(x, PRIMITIVE_RESHAPE)
                          ? rows.rank && x->shape.dims[rows.rank - 1] == operand->dims[operand->rank - 1]
                          : false;
    for (int axis = 0; node_is(x, PRIMITIVE_SLICE) && axis < rows.rank - 1; axis++)
        keeps_rows &= x->attributes->slice.step[axis] == 1;
    return keeps_rows ? ir_reshape(s->g, before, rows) : largest(s->g, before);
}

static node *bound_of(search *s, node *x) {
    node *noted = table_get(s->bounds, x->digest);
    if (noted || ++s->visits > VISITS_MAX)
        return noted;
    if (x->op->traits & PRIMITIVE_IS_VIEW)
        return bound_of_view(s, x);
    switch (x->op->id) {
    case PRIMITIVE_ELEMENTWISE: return bound_of_elementwise(s, x);
    case PRIMITIVE_CONCAT: return bound_of_concat(s, x);
    case PRIMITIVE_ATTENTION: return bound_of_attention(s, x);
    default: return NULL;
    }
}

node *row_bounds_find(graph *g, const table *bounds, node *x) {
    return bound_of(&(search){g, bounds}, x);
}
