/* A pixel shuffle sends neighbouring channels of a convolution to different pixels, so each would be stored alone. With
 * the filters reordered, the channels of one pixel are neighbours. */
#include "passes/rewrite.h"

/* Fewer channels make no vector, and are most often an image that leaves the graph plane by plane. */
enum { CHANNELS_MULTIPLE = 8, EPILOGUE_DEPTH_MAX = 8 };

/* The axis runs over channels, and within each over `places`. This makes it run over places first. */
static node *places_first(graph *g, node *x, int axis, int64_t places) {
    int64_t strides[RANK_MAX];
    shape_dense_strides(&x->shape, strides);
    int64_t size = x->shape.dims[axis], before = node_elements(x) / size / strides[axis];
    node *split = ir_reshape(g, x, SHAPE(before, size / places, places, strides[axis]));
    return ir_reshape(g, ir_move_axis(g, split, 2, 1), x->shape);
}

/* `n` with its channels so reordered, if only weights need change for that; else NULL. */
static node *reorder(const rewriting *r, node *n, int64_t places, int depth) {
    graph *g = r->g;
    if (n->fixed) {
        node *once = node_unbroadcast(n);
        return once->shape.dims[1] == 1 ? n : ir_broadcast(g, places_first(g, once, 1, places), n->shape);
    }
    if (rewrite_is_shared(r, n) || depth > EPILOGUE_DEPTH_MAX)
        return NULL;
    if (node_is_unquantized(n, PRIMITIVE_CONV) && n->attributes->conv.groups == 1 && n->inputs[1]->fixed)
        return ir_rebuild(g, n, (node *[]){n->inputs[0], places_first(g, n->inputs[1], 0, places)});
    if (!node_is(n, PRIMITIVE_ELEMENTWISE))
        return NULL;
    node *inputs[3];
    for (int i = 0; i < n->input_count; i++)
        if (!(inputs[i] = reorder(r, n->inputs[i], places, depth + 1)))
            return NULL;
    return ir_rebuild(g, n, inputs);
}

/* Whether the reshape does nothing but split axis 1. */
static bool splits_channels(const node *reshape) {
    const shape *from = &reshape->inputs[0]->shape, *to = &reshape->shape;
    return from->rank > 2 && to->rank > from->rank && to->dims[0] == from->dims[0] && to->dims[1] < from->dims[1] &&
           !memcmp(from->dims + 2, to->dims + 2 + to->rank - from->rank, (size_t)(from->rank - 2) * sizeof *to->dims);
}

static node *rule(rewriting *r, node *n) {
    if (!r->options->target.merges_weights || n->fixed || !node_is(n, PRIMITIVE_TRANSPOSE))
        return NULL;
    node *split = n->inputs[0];
    if (!node_is(split, PRIMITIVE_RESHAPE) || !splits_channels(split) || rewrite_is_shared(r, split) ||
        n->attributes->transpose.permutation[1] != 1 || split->shape.dims[1] % CHANNELS_MULTIPLE)
        return NULL;
    node *whole = split->inputs[0];
    int64_t channels = split->shape.dims[1];
    node *reordered = reorder(r, whole, whole->shape.dims[1] / channels, 0);
    if (!reordered)
        return NULL;
    int last = 1 + split->shape.rank - whole->shape.rank;
    shape moved = split->shape;
    memmove(moved.dims + 1, moved.dims + 2, (size_t)(last - 1) * sizeof *moved.dims);
    moved.dims[last] = channels;
    return ir_rebuild(r->g, n, (node *[]){ir_move_axis(r->g, ir_reshape(r->g, reordered, moved), last, 1)});
}

const rewrite_pass shuffled_conv_pass = {.rule = rule};
