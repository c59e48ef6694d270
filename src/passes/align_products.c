/* Pads the axis that a product sums over with zeros, up to the multiple that tensor cores need. */
#include "base/arith.h"
#include "passes/precision.h"
#include "passes/rewrite.h"

/* From this size the zeros are concatenated: a value that is stored anyway is then written beside them, not copied. */
enum { WIDE_AXIS_MIN = 48 };

static node *pad_to_multiple(graph *g, node *x, int axis, int64_t multiple) {
    int64_t before[RANK_MAX] = {0}, after[RANK_MAX] = {0}, size = x->shape.dims[axis];
    if (size % multiple == 0)
        return x;
    after[axis] = round_up(size, multiple) - size;
    shape padded = x->shape;
    padded.dims[axis] += after[axis];
    /* Weights that a batch repeats are padded once. */
    node *source = node_unbroadcast(x)->shape.dims[axis] == size ? node_unbroadcast(x) : x;
    if (source->fixed || size < WIDE_AXIS_MIN)
        return ir_broadcast(g, ir_pad(g, source, ir_float(g, x->type, 0), before, after), padded);
    shape rest = source->shape;
    rest.dims[axis] = after[axis];
    return ir_broadcast(g, ir_concat(g, (node *[]){source, ir_filled(g, x->type, rest, 0)}, 2, axis), padded);
}

static node *align_attention(graph *g, const node *n, int64_t multiple) {
    node *padded[3];
    for (int i = 0; i < 3; i++)
        padded[i] = pad_to_multiple(g, n->inputs[i], 3, multiple);
    node *wider = ir_attention(g, padded[0], padded[1], padded[2], n->input_count == 4, n->inputs[n->input_count - 1],
                               &n->attributes->attention);
    return ir_slice_axis(g, wider, 3, 0, n->shape.dims[3], 1);
}

static node *align_product(rewriting *r, node *n) {
    if (!(n->op->traits & PRIMITIVE_IS_PRODUCT) || !dtype_is_float(n->type) || n->type == INGOT_FLOAT64 ||
        node_is_quantized_product(n))
        return NULL;
    int64_t multiple = r->options->target.product_alignment_bytes / dtype_size(precision_working_type(r->options, n));
    bool convolves = node_is(n, PRIMITIVE_CONV);
    if (multiple < 2 || (convolves && n->attributes->conv.groups > 1))
        return NULL;
    if (node_is(n, PRIMITIVE_ATTENTION))
        return align_attention(r->g, n, multiple);
    int last = n->shape.rank - 1;
    node *left = pad_to_multiple(r->g, n->inputs[0], convolves ? 1 : last, multiple);
    node *right = pad_to_multiple(r->g, n->inputs[1], convolves ? 1 : last - 1, multiple);
    return ir_rebuild(r->g, n, (node *[]){left, right});
}

const rewrite_pass align_products_pass = {.rule = align_product};
