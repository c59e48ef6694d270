/* Moves a scale for each channel from a matmul's many rows onto its weights, as after squeeze and excitation. The rows
 * are in memory already, for the pool that the scale comes from, so that saves a pass over them. */
#include "passes/views.h"

enum { ROWS_PER_COLUMN_MIN = 4 };

static node *scale_weights(rewriting *r, node *n) {
    if (!node_is(n, PRIMITIVE_MATMUL) || node_is_quantized_product(n) || !dtype_is_float(n->type) ||
        !n->inputs[1]->fixed || !r->options->target.merges_weights)
        return NULL;
    graph *g = r->g;
    int last = n->shape.rank - 1;
    node *scaled = views_source(r, n->inputs[0]), *weights = node_unbroadcast(n->inputs[1]);
    if (!node_applies(scaled, OP_MUL) || rewrite_is_shared(r, scaled) ||
        node_elements(scaled) < ROWS_PER_COLUMN_MIN * node_elements(weights))
        return NULL;
    bool scale_first = node_is(scaled->inputs[0], PRIMITIVE_BROADCAST);
    node *x = scaled->inputs[scale_first], *scale = scaled->inputs[!scale_first];
    if (scale->fixed || !node_is(scale, PRIMITIVE_BROADCAST) || !rewrite_is_shared(r, x))
        return NULL;
    scale = views_apply(g, n->inputs[0], scaled, scale);
    scale = scale ? node_unbroadcast(scale) : NULL;
    if (!scale || node_elements(scale) != scale->shape.dims[last] || node_elements(scale) == 1)
        return NULL;
    return ir_matmul(g, views_apply(g, n->inputs[0], scaled, x),
                     ir_binary(g, OP_MUL, ir_move_axis(g, scale, last, last - 1), weights));
}

const rewrite_pass scaled_weights_pass = {.rule = scale_weights};
