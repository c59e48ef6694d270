/* Adds a low-rank adapter, such as a LoRA, to the borrowed weights of its layer: x W + s (x A) B is x (W + s A B).
 * Each run does so again, in one pass over the weights. The layer's own steps are then those that it has with no
 * adapter, so loading one leaves nothing to tune, and its scale is only an operand. */
#include <math.h>

#include "passes/match.h"

enum { DEPTH_MAX = 8, ROW_MULTIPLE = 8 };

/* What a GPU moves in the time of the adapter's two thin products, however few their rows. */
#define THIN_PRODUCTS_BYTES 20e6
/* And in the time that the update takes for each unit of rank, for one weight. */
#define RANK_BYTES 0.125

typedef struct linear_layer {
    node *product, *source; /* the latter is what it reads, but for reshapes and casts */
    int64_t depth, columns;
} linear_layer;

static node *before_reshapes_and_casts(node *n) {
    while (node_is(n, PRIMITIVE_RESHAPE) || match_float_cast(n))
        n = n->inputs[0];
    return n;
}

/* Whether `n` is a matmul by one borrowed matrix. */
static bool find_linear(node *n, linear_layer *out) {
    if (!node_is_unquantized(n, PRIMITIVE_MATMUL) || n->inputs[0]->fixed || !node_is_borrowed(n->inputs[1]) ||
        !(dtype_is_half(n->type) || n->type == INGOT_FLOAT32))
        return false;
    const shape *matrix = &node_unbroadcast(n->inputs[1])->shape;
    const int last = n->shape.rank - 1;
    *out =
        (linear_layer){n, before_reshapes_and_casts(n->inputs[0]), n->inputs[0]->shape.dims[last], n->shape.dims[last]};
    return matrix->dims[last - 1] == out->depth && matrix->dims[last] == out->columns &&
           shape_elements(matrix) == out->depth * out->columns;
}

/* As PyTorch stores it, with a row for each column of the result. */
static node *matrix_of(graph *g, const linear_layer *of) {
    const int last = of->product->shape.rank - 1;
    return ir_reshape(g, ir_move_axis(g, node_unbroadcast(of->product->inputs[1]), last, last - 1),
                      SHAPE(of->columns, of->depth));
}

typedef struct adapter {
    linear_layer down, up;
    node *scale; /* of one element, or NULL */
} adapter;

static bool find_adapter(const rewriting *r, node *n, adapter *out) {
    n = before_reshapes_and_casts(n);
    out->scale = NULL;
    if (node_applies(n, OP_MUL) && n->inputs[1]->fixed && node_elements(node_unbroadcast(n->inputs[1])) == 1) {
        out->scale = node_unbroadcast(n->inputs[1]);
        n = before_reshapes_and_casts(n->inputs[0]);
    }
    return !rewrite_is_shared(r, n) && find_linear(n, &out->up) && find_linear(out->up.source, &out->down) &&
           out->up.depth == out->down.columns && out->up.product->type == out->down.product->type;
}

/* The layer whose result `n` is, perhaps with a bias, if nothing else reads that result. */
static bool find_base(const rewriting *r, node *n, linear_layer *out) {
    for (int i = 0; i < DEPTH_MAX && !rewrite_is_shared(r, n); i++, n = n->inputs[0])
        if (!node_is(n, PRIMITIVE_RESHAPE) && !match_upcast(n) && !(node_applies(n, OP_ADD) && n->inputs[1]->fixed))
            return find_linear(n, out) && dtype_is_half(n->type) && out->depth % ROW_MULTIPLE == 0;
    return false;
}

/* Apart, the adapter reads the layer's input again, and its result passes through memory. */
static bool is_worth_merging(const linear_layer *base, int64_t rank) {
    const double size = (double)dtype_size(base->product->type), weights = (double)(base->depth * base->columns);
    const double activations = (double)(node_elements(base->source) + 2 * node_elements(base->product));
    return weights * fmax(2 * size, RANK_BYTES * (double)rank) <= size * activations + THIN_PRODUCTS_BYTES;
}

/* A scale that the caller gives is read where it lies, as a cast would be a step with a kernel of its own. */
static node *scale_of(graph *g, const adapter *of) {
    if (!of->scale)
        return ir_float(g, INGOT_FLOAT32, 1);
    node *scale = of->scale;
    while (node_is(scale, PRIMITIVE_RESHAPE) || (match_float_cast(scale) && !dtype_is_half(scale->type)))
        scale = scale->inputs[0];
    return scale->type == INGOT_FLOAT64 ? scale : ir_cast(g, scale, INGOT_FLOAT32);
}

/* A layer with several adapters is rounded only after the last. */
static node *unrounded(graph *g, node *matrix) {
    if (!node_is(matrix, PRIMITIVE_LOW_RANK_UPDATE))
        return matrix;
    node *const *in = matrix->inputs;
    return ir_low_rank_update(g, in[0], in[1], in[2], in[3], INGOT_FLOAT32);
}

static node *with_weights(graph *g, node *n, const linear_layer *base, node *weights) {
    if (n != base->product)
        return ir_rebuild(g, n,
                          (node *[]){with_weights(g, n->inputs[0], base, weights), n->inputs[n->input_count - 1]});
    g->origin = n->origin;
    return ir_matmul(g, n->inputs[0], weights);
}

static node *merge_adapter(rewriting *r, node *n) {
    if (!node_applies(n, OP_ADD) || !r->options->target.merges_weights || r->options->eight_bits)
        return NULL;
    graph *g = r->g;
    for (int side = 0; side < 2; side++) {
        linear_layer base;
        adapter added;
        if (!find_base(r, n->inputs[side], &base) || !find_adapter(r, n->inputs[!side], &added) ||
            added.down.source != base.source || added.down.depth != base.depth || added.up.columns != base.columns ||
            !is_worth_merging(&base, added.up.depth))
            continue;
        node *updated = ir_low_rank_update(g, unrounded(g, matrix_of(g, &base)), matrix_of(g, &added.up),
                                           matrix_of(g, &added.down), scale_of(g, &added), base.product->type);
        return with_weights(g, n->inputs[side], &base, ir_transpose(g, updated, (int[]){1, 0}));
    }
    return NULL;
}

const rewrite_pass merge_adapters_pass = {.rule = merge_adapter};
