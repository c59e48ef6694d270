/* Moves the shifts and window partitions between a layer norm and a product to before the norm. A step cannot store its
 * rows rolled, or in two orders, but a norm can read them so at no cost. */
#include "passes/match.h"

enum { MOVES_MAX = 12, AFFINE_MAX = 6 };

static int64_t columns_of(const node *n) {
    return n->shape.rank ? n->shape.dims[n->shape.rank - 1] : 1;
}

/* What `n` rolls, if it is two slices of one value that change places. */
static node *rolled(const node *n) {
    if (!node_is(n, PRIMITIVE_CONCAT) || n->input_count != 2 || !node_is(n->inputs[0], PRIMITIVE_SLICE) ||
        !node_is(n->inputs[1], PRIMITIVE_SLICE))
        return NULL;
    node *source = n->inputs[0]->inputs[0];
    int last = n->shape.rank - 1;
    for (int i = 0; i < 2; i++)
        if (n->inputs[i]->inputs[0] != source || n->inputs[i]->attributes->slice.step[last] != 1)
            return NULL;
    return n->attributes->concat.axis != last && shape_equal(&source->shape, &n->shape) ? source : NULL;
}

/* The value whose whole rows `n` puts in another order or shape, or NULL. */
static node *moved_from(const node *n) {
    int last = n->shape.rank - 1;
    if ((node_is(n, PRIMITIVE_RESHAPE) && columns_of(n) == columns_of(n->inputs[0])) ||
        (node_is(n, PRIMITIVE_TRANSPOSE) && n->attributes->transpose.permutation[last] == last))
        return n->inputs[0];
    return rolled(n);
}

/* The moves that lead from `source` to `n`, made of `x` instead. */
static node *move_likewise(graph *g, const node *n, const node *source, node *x) {
    if (n == source)
        return x;
    node *before = move_likewise(g, moved_from(n), source, x);
    if (!rolled(n))
        return ir_rebuild(g, n, &before);
    return ir_rebuild(g, n, (node *[]){ir_rebuild(g, n->inputs[0], &before), ir_rebuild(g, n->inputs[1], &before)});
}

static bool is_same_for_each_row(node *n) {
    const node *once = node_unbroadcast(n);
    return node_elements(once) == columns_of(once);
}

/* The norm over rows of which `n` is the result, under casts, scales and shifts; or NULL. */
static const node *norm_under(const node *n) {
    for (int i = 0; i < AFFINE_MAX; i++, n = n->inputs[0]) {
        if (node_is(n, PRIMITIVE_NORM))
            return n->attributes->norm.axes == 1u << (n->shape.rank - 1) ? n : NULL;
        bool is_affine = (node_applies(n, OP_MUL) || node_applies(n, OP_ADD)) && is_same_for_each_row(n->inputs[1]);
        if (!is_affine && !match_float_cast(n))
            break;
    }
    return NULL;
}

/* `n`, with its norm taken of `x`, which has the same rows in another shape. */
static node *normalise_likewise(graph *g, const node *n, node *x) {
    const char *outer = g->origin;
    node *made = node_is(n, PRIMITIVE_NORM) ? x : normalise_likewise(g, n->inputs[0], x);
    g->origin = n->origin;
    if (made && node_is(n, PRIMITIVE_NORM)) {
        norm_attributes how = n->attributes->norm;
        how.axes = 1u << (x->shape.rank - 1);
        made = ir_norm_with(g, x, &how);
    } else if (match_float_cast(n)) {
        made = ir_cast(g, made, n->type);
    } else {
        node *once = node_unbroadcast(n->inputs[1]);
        made = ir_binary(g, n->attributes->elementwise.op, made, ir_reshape(g, once, SHAPE(node_elements(once))));
    }
    g->origin = outer;
    return made;
}

static node *move_rows(rewriting *r, node *n) {
    if (!node_is(n, PRIMITIVE_MATMUL) || !r->options->target.norms_move_rows)
        return NULL;
    node *source = n->inputs[0];
    bool rolls = false, transposes = false, has_other_reader = false;
    for (int i = 0; i < MOVES_MAX && moved_from(source); i++) {
        has_other_reader |= rewrite_is_shared(r, moved_from(source)) && !rolled(source);
        rolls |= rolled(source) != NULL;
        transposes |= node_is(source, PRIMITIVE_TRANSPOSE);
        source = moved_from(source);
    }
    const node *norm = norm_under(source);
    if (!norm || !(rolls || (transposes && has_other_reader)))
        return NULL;
    node *x = move_likewise(r->g, n->inputs[0], source, norm->inputs[0]), *inputs[QUANTIZED_OPERANDS];
    memcpy(inputs, n->inputs, (size_t)n->input_count * sizeof(node *));
    inputs[0] = normalise_likewise(r->g, source, x);
    return ir_rebuild(r->g, n, inputs);
}

const rewrite_pass move_rows_pass = {.rule = move_rows};
