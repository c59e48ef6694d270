/* Pads the axis that a product sums over with zeros, up to the multiple that tensor cores need.
 * A small matmul with a very long sum has its rows and columns padded too, which lets a kernel split that sum. */
#include "base/arith.h"
#include "passes/precision.h"
#include "passes/rewrite.h"

/* From this size the zeros are concatenated: a value that is stored anyway is then written beside them, not copied. */
enum { WIDE_AXIS_MIN = 48 };
/* Of such a matmul. Copying its operands costs far less than leaving the sum to a few blocks. */
enum { SMALL_SIDE_MIN = 9, SMALL_SIDE_MAX = 128, LONG_SUM_MIN = 4096, VIEWS_MAX = 6 };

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

static bool is_small_side(int64_t size) {
    return size >= SMALL_SIDE_MIN && size <= SMALL_SIDE_MAX;
}

static bool is_long_sum(const rewriting *r, const node *n) {
    const int last = n->shape.rank - 1;
    return node_is(n, PRIMITIVE_MATMUL) && !n->inputs[0]->fixed && !n->inputs[1]->fixed &&
           dtype_is_half(precision_working_type(r->options, n)) && n->inputs[0]->shape.dims[last] >= LONG_SUM_MIN &&
           is_small_side(n->shape.dims[last - 1]) && is_small_side(n->shape.dims[last]);
}

static int axis_before_reshape(const node *n, int axis) {
    int64_t after[RANK_MAX], before[RANK_MAX];
    const shape *operand = &n->inputs[0]->shape;
    shape_dense_strides(&n->shape, after);
    shape_dense_strides(operand, before);
    for (int i = 0; i < operand->rank; i++)
        if (before[i] == after[axis] && operand->dims[i] == n->shape.dims[axis])
            return i;
    return -1;
}

/* The same views without the slice that trimmed the axis from `size`, as after widened heads; or NULL. */
static node *untrimmed(graph *g, const node *x, int axis, int64_t size, int depth) {
    if (axis < 0 || depth == VIEWS_MAX)
        return NULL;
    const attributes *how = x->attributes;
    shape to = x->shape;
    to.dims[axis] = size;
    if (node_is(x, PRIMITIVE_TRANSPOSE))
        return ir_transpose(g, untrimmed(g, x->inputs[0], how->transpose.permutation[axis], size, depth + 1),
                            how->transpose.permutation);
    if (node_is(x, PRIMITIVE_RESHAPE))
        return ir_reshape(g, untrimmed(g, x->inputs[0], axis_before_reshape(x, axis), size, depth + 1), to);
    if (!node_is(x, PRIMITIVE_SLICE) || how->slice.start[axis] || how->slice.step[axis] != 1)
        return NULL;
    node *whole = x->inputs[0];
    if (whole->shape.dims[axis] != size)
        whole = whole->shape.dims[axis] == x->shape.dims[axis] ? untrimmed(g, whole, axis, size, depth + 1) : NULL;
    return ir_slice(g, whole, how->slice.start, how->slice.step, to);
}

/* What is added to a side only reaches results that are dropped, so it need not be zeros. */
static node *align_side(graph *g, node *x, int axis, int64_t multiple) {
    node *whole = untrimmed(g, x, axis, round_up(x->shape.dims[axis], multiple), 0);
    return whole ? whole : pad_to_multiple(g, x, axis, multiple);
}

static node *align_sides(graph *g, const node *n, node *left, node *right, int64_t multiple) {
    const int last = n->shape.rank - 1;
    if (!left || !right)
        return NULL;
    node *wider = ir_matmul(g, align_side(g, left, last - 1, multiple), align_side(g, right, last, multiple));
    return ir_slice_axis(g, ir_slice_axis(g, wider, last, 0, n->shape.dims[last], 1), last - 1, 0,
                         n->shape.dims[last - 1], 1);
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
    if (is_long_sum(r, n))
        return align_sides(r->g, n, left, right, multiple);
    return ir_rebuild(r->g, n, (node *[]){left, right});
}

const rewrite_pass align_products_pass = {.rule = align_product};
