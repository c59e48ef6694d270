/* Linear attention is written (V K) Q with the tokens as columns, and a row of ones under V that sums the weights. The
 * layers round it keep each token's channels together, so V, K and the result would each be transposed in memory.
 * Here the tokens are rows, and there are enough columns of ones to align them. */
#include "base/arith.h"
#include "passes/precision.h"
#include "passes/rewrite.h"

static bool adds_one_last_row(const node *n) {
    if (!node_is(n, PRIMITIVE_PAD))
        return false;
    for (int axis = 0; axis < n->shape.rank; axis++)
        if (n->attributes->pad.before[axis] ||
            n->shape.dims[axis] - n->inputs[0]->shape.dims[axis] != (axis == n->shape.rank - 2))
            return false;
    return true;
}

static node *turned(graph *g, node *x) {
    return x ? ir_move_axis(g, x, x->shape.rank - 1, x->shape.rank - 2) : NULL;
}

/* A matmul has one batch axis, so an operand that is stored with several might be copied again. */
static node *with_one_batch_axis(graph *g, node *x) {
    if (!x)
        return NULL;
    const int64_t rows = x->shape.dims[x->shape.rank - 2], columns = x->shape.dims[x->shape.rank - 1];
    return ir_reshape(g, x, SHAPE(node_elements(x) / (rows * columns), rows, columns));
}

static node *turn_products(rewriting *r, node *n) {
    graph *g = r->g;
    if (!node_is_unquantized(n, PRIMITIVE_MATMUL) || !node_is_unquantized(n->inputs[0], PRIMITIVE_MATMUL))
        return NULL;
    const dtype type = precision_working_type(r->options, n);
    const int64_t multiple = r->options->target.product_alignment_bytes / dtype_size(type);
    const node *state = n->inputs[0], *pad = state->inputs[0];
    if (!multiple || !dtype_is_half(type) || !adds_one_last_row(pad) || rewrite_is_shared(r, r->original->inputs[0]))
        return NULL;
    const int rows = n->shape.rank - 2;
    const int64_t width = n->shape.dims[rows], wider = round_up(width, multiple);
    node *values = ir_pad(g, with_one_batch_axis(g, turned(g, pad->inputs[0])), pad->inputs[1], (int64_t[]){0, 0, 0},
                          (int64_t[]){0, 0, wider - (width - 1)});
    g->origin = state->origin;
    node *sums = ir_matmul(g, turned(g, with_one_batch_axis(g, state->inputs[1])), values);
    g->origin = n->origin;
    node *result = ir_matmul(g, with_one_batch_axis(g, turned(g, n->inputs[1])), sums);
    shape whole = n->shape;
    whole.dims[rows] = n->shape.dims[rows + 1];
    whole.dims[rows + 1] = wider;
    return ir_slice_axis(g, turned(g, ir_reshape(g, result, whole)), rows, 0, width, 1);
}

const rewrite_pass linear_attention_pass = {.rule = turn_products};
