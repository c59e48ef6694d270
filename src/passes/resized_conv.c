/* A 1x1 convolution of an enlarged image is the enlarged convolution of the small one, as both are linear and resizing
 * treats all channels alike. */
#include "passes/match.h"

/* Enough for four taps on each of two axes, with casts round them. */
enum { CHANNELS = 1, DEPTH_MAX = 14, VISITS_MAX = 256, ENLARGEMENT_MIN = 2 };

static bool is_alike_for_channels(node *constants) {
    return constants->constant && node_unbroadcast(constants)->shape.dims[CHANNELS] == 1;
}

static bool weighs_or_picks_pixels(const node *n) {
    const bool picks = node_is(n, PRIMITIVE_GATHER) && n->attributes->gather.axis > CHANNELS;
    return (picks || node_applies(n, OP_MUL)) && is_alike_for_channels(n->inputs[1]);
}

/* The value whose pixels `n` is a weighted sum of, which may be `n` itself. */
static node *find_source(node *n, int depth, int *visits) {
    if (depth == DEPTH_MAX || ++*visits > VISITS_MAX)
        return n;
    if (weighs_or_picks_pixels(n) || match_float_cast(n))
        return find_source(n->inputs[0], depth + 1, visits);
    if (!node_applies(n, OP_ADD))
        return n;
    node *source = find_source(n->inputs[0], depth + 1, visits);
    return source == find_source(n->inputs[1], depth + 1, visits) ? source : n;
}

/* The same sum of x's pixels. */
static node *resize_likewise(graph *g, const node *n, const node *source, node *x) {
    if (n == source)
        return x;
    node *first = resize_likewise(g, n->inputs[0], source, x);
    if (node_applies(n, OP_ADD))
        return ir_binary(g, OP_ADD, first, resize_likewise(g, n->inputs[1], source, x));
    if (node_applies(n, OP_CAST))
        return ir_cast(g, first, n->type);
    node *constants = node_unbroadcast(n->inputs[1]);
    return node_is(n, PRIMITIVE_GATHER) ? ir_gather(g, first, constants, n->attributes->gather.axis)
                                        : ir_binary(g, OP_MUL, first, constants);
}

static node *rule(rewriting *r, node *n) {
    if (!node_is_unquantized(n, PRIMITIVE_CONV) || rewrite_is_shared(r, n->inputs[0]))
        return NULL;
    const conv_attributes *how = &n->attributes->conv;
    node *large = n->inputs[0], *weights = n->inputs[1];
    const int64_t filters = n->shape.dims[CHANNELS], channels = large->shape.dims[CHANNELS];
    bool is_pointwise = how->groups == 1 && node_elements(weights) == filters * channels;
    for (int axis = 0; axis < n->shape.rank - 2; axis++)
        is_pointwise &= how->strides[axis] == 1 && !how->pads_before[axis] && !how->pads_after[axis];
    node *small = is_pointwise && filters <= channels ? find_source(large, 0, &(int){0}) : large;
    if (small->type != n->type || node_elements(large) < ENLARGEMENT_MIN * node_elements(small))
        return NULL;
    return resize_likewise(r->g, large, small, ir_conv(r->g, small, weights, how));
}

const rewrite_pass resized_conv_pass = {.rule = rule};
