/* Attention across channels normalises a few very long rows, only to multiply them. This multiplies the rows as they
 * are and scales the few scores, so that the normalised rows are never stored. */
#include "passes/match.h"

enum { SCALES_MAX = 4, LENGTH_PER_ROW_MIN = 8 };

/* An operand of the product, as `x` times one fp32 factor for each row. */
typedef struct scaled_rows {
    node *x, *factors;
} scaled_rows;

/* Whether `n` divides rows along `axis` by their length. */
static bool find_scaled_rows(rewriting *r, node *n, int axis, scaled_rows *out) {
    graph *g = r->g;
    if (rewrite_is_shared(r, n))
        return false;
    if (node_is(n, PRIMITIVE_TRANSPOSE)) {
        const int *permutation = n->attributes->transpose.permutation;
        if (!find_scaled_rows(r, n->inputs[0], permutation[axis], out))
            return false;
        *out = (scaled_rows){ir_transpose(g, out->x, permutation), ir_transpose(g, out->factors, permutation)};
        return true;
    }
    double scale = 1;
    for (int i = 0; i < SCALES_MAX && (match_float_cast(n) || match_scale(n, &scale)); i++)
        n = n->inputs[0];
    const norm_attributes *how = node_is(n, PRIMITIVE_NORM) ? &n->attributes->norm : NULL;
    if (!how || how->centred || how->axes != 1u << axis || n->type == INGOT_FLOAT64)
        return false;
    node *x = ir_cast(g, n->inputs[0], INGOT_FLOAT32);
    node *mean = ir_reduce(g, ir_binary(g, OP_MUL, x, x), how->axes, REDUCE_MEAN);
    node *spread = ir_unary(g, OP_SQRT, ir_with(g, how->clamped ? OP_MAX : OP_ADD, mean, how->epsilon));
    *out = (scaled_rows){match_upcast(n->inputs[0]) ? n->inputs[0]->inputs[0] : n->inputs[0],
                         ir_binary(g, OP_DIV, ir_float(g, INGOT_FLOAT32, scale), spread)};
    return !g->failure;
}

/* The scores in fp32, as the unscaled ones may pass what 16 bits hold; or NULL. */
static node *rescaled(rewriting *r, node *n, int depth) {
    graph *g = r->g;
    if (depth == SCALES_MAX || rewrite_is_shared(r, n))
        return NULL;
    if (match_float_cast(n))
        return rescaled(r, n->inputs[0], depth + 1);
    if ((node_applies(n, OP_MUL) || node_applies(n, OP_DIV)) && n->inputs[1]->fixed) {
        node *scores = rescaled(r, n->inputs[0], depth + 1);
        return scores ? ir_binary(g, n->attributes->elementwise.op, scores, ir_cast(g, n->inputs[1], INGOT_FLOAT32))
                      : NULL;
    }
    int last = n->shape.rank - 1;
    scaled_rows left, right;
    if (!node_is(n, PRIMITIVE_MATMUL) || node_is_quantized_product(n) ||
        n->inputs[0]->shape.dims[last] < LENGTH_PER_ROW_MIN * (n->shape.dims[last - 1] + n->shape.dims[last]) ||
        !find_scaled_rows(r, n->inputs[0], last, &left) || !find_scaled_rows(r, n->inputs[1], last - 1, &right) ||
        g->failure || left.x->type != n->type || right.x->type != n->type)
        return NULL;
    node *product = ir_cast(g, ir_matmul(g, left.x, right.x), INGOT_FLOAT32);
    return ir_binary(g, OP_MUL, ir_binary(g, OP_MUL, product, left.factors), right.factors);
}

static node *scale_scores(rewriting *r, node *n) {
    if (!node_is(n, PRIMITIVE_SOFTMAX) || n->type == INGOT_FLOAT64)
        return NULL;
    node *scores = rescaled(r, n->inputs[0], 0);
    if (!scores)
        return NULL;
    return ir_cast(r->g, ir_softmax(r->g, scores, n->attributes->softmax.axes, n->attributes->softmax.logarithm),
                   n->type);
}

const rewrite_pass cosine_scores_pass = {.rule = scale_scores};
