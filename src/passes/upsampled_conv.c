/* A 3x3 convolution of an image that was just doubled by repetition meets only 2x2 distinct pixels. So each of the four
 * phases of the result is a 2x2 convolution of the small image, with sums of the weights: four ninths of the work.
 *
 * The phases are interleaved by concatenations, which the planner writes in place. */
#include "passes/views.h"

/* Narrower convolutions are bound by memory, and would only read their input four times. */
enum { CHANNELS_MIN = 128, HEIGHT = 2, WIDTH = 3, PHASES = 4, VIEWS_MAX = 4 };

/* The value that `n` repeats twice, element by element, along the axis; NULL if it is not such. */
static node *undouble(graph *g, node *n, int axis, int depth) {
    if (depth == VIEWS_MAX || !views_rearranges(n) || n->shape.dims[axis] % 2)
        return NULL;
    if (node_is(n, PRIMITIVE_TRANSPOSE)) {
        const int *permutation = n->attributes->transpose.permutation;
        return ir_transpose(g, undouble(g, n->inputs[0], permutation[axis], depth + 1), permutation);
    }
    node *repeated = n->inputs[0];
    int64_t strides[RANK_MAX], repeated_strides[RANK_MAX];
    shape_dense_strides(&n->shape, strides);
    shape_dense_strides(&repeated->shape, repeated_strides);
    shape fewer = repeated->shape, halved = n->shape;
    halved.dims[axis] /= 2;
    for (int k = 0; k < repeated->shape.rank; k++) {
        if (repeated_strides[k] != strides[axis] || repeated->shape.dims[k] == 1)
            continue;
        if (!node_is(repeated, PRIMITIVE_BROADCAST))
            return ir_reshape(g, undouble(g, repeated, k, depth + 1), halved);
        if (repeated->shape.dims[k] != 2 || repeated->inputs[0]->shape.dims[k] != 1)
            continue;
        fewer.dims[k] = 1;
        return ir_reshape(g, ir_broadcast(g, repeated->inputs[0], fewer), halved);
    }
    return NULL;
}

/* Of three taps, the middle one meets the same pixel as the last in phase 0, and as the first in phase 1. */
static node *join_taps(graph *g, node *weights, int axis, int phase) {
    node *taps[2] = {ir_slice_axis(g, weights, axis, 0, 1, 1), ir_slice_axis(g, weights, axis, 2, 1, 1)};
    taps[1 - phase] = ir_binary(g, OP_ADD, taps[1 - phase], ir_slice_axis(g, weights, axis, 1, 1, 1));
    return ir_concat(g, taps, 2, axis);
}

/* As [N, C, H, 2, W, 2]. */
static node *interleave(graph *g, node *const *phases, const shape *small) {
    shape spread = SHAPE(small->dims[0], small->dims[1], small->dims[HEIGHT], 1, small->dims[WIDTH], 1);
    node *rows[2];
    for (size_t i = 0; i < 2; i++)
        rows[i] = ir_concat(
            g, (node *[]){ir_reshape(g, phases[2 * i], spread), ir_reshape(g, phases[2 * i + 1], spread)}, 2, 5);
    return ir_concat(g, rows, 2, 3);
}

static bool is_pair(const node *n, int axis) {
    return node_is(n, PRIMITIVE_CONCAT) && n->input_count == 2 && n->shape.rank == 6 &&
           n->attributes->concat.axis == axis && n->shape.dims[axis] == 2;
}

static bool is_interleaved(const node *n) {
    return is_pair(n, 3) && is_pair(n->inputs[0], 5) && is_pair(n->inputs[1], 5);
}

static node *split_into_phases(graph *g, node *conv) {
    const conv_attributes *how = &conv->attributes->conv;
    node *weights = conv->inputs[1], *phases[PHASES];
    if (conv->shape.rank != 4 || how->groups != 1 || !weights->fixed || weights->shape.dims[1] < CHANNELS_MIN)
        return NULL;
    for (int i = 0; i < 2; i++)
        if (weights->shape.dims[HEIGHT + i] != 3 || how->strides[i] != 1 || how->dilations[i] != 1 ||
            how->pads_before[i] != 1 || how->pads_after[i] != 1)
            return NULL;
    node *small = undouble(g, undouble(g, conv->inputs[0], WIDTH, 0), HEIGHT, 0);
    if (!small)
        return NULL;
    for (int i = 0; i < PHASES; i++) {
        int down = i / 2, across = i % 2;
        const conv_attributes padded = {{1, 1}, {1, 1}, {1 - down, 1 - across}, {down, across}, 1};
        phases[i] = ir_conv(g, small, join_taps(g, join_taps(g, weights, HEIGHT, down), WIDTH, across), &padded);
    }
    const int64_t *dims = conv->shape.dims;
    return ir_reshape(g, interleave(g, phases, &SHAPE(dims[0], dims[1], dims[HEIGHT] / 2, dims[WIDTH] / 2)),
                      conv->shape);
}

/* One phase of a value in the interleaved shape. */
static node *phase_of(graph *g, node *x, int phase, const shape *small) {
    return ir_reshape(g, ir_slice_axis(g, ir_slice_axis(g, x, 3, phase / 2, 1, 1), 5, phase % 2, 1, 1), *small);
}

/* Whether the phases of an operand cost nothing to take: it is alike for all pixels, or a view of an activation. */
static bool splits_freely(const node *operand, node *interleaved) {
    const shape *once = &node_unbroadcast(interleaved)->shape;
    return shape_elements(once) == once->dims[0] * once->dims[1] || (!operand->fixed && views_rearranges(operand));
}

/* A bias, an activation or a shortcut goes into each phase, and so into its convolution's epilogue. */
static node *apply_to_phases(const rewriting *r, node *n) {
    graph *g = r->g;
    int split = 0;
    while (split < n->input_count && !is_interleaved(views_source(r, n->inputs[split])))
        split++;
    if (split == n->input_count || rewrite_is_shared(r, r->original->inputs[split]))
        return NULL;
    node *viewed = n->inputs[split], *whole = views_source(r, viewed), *phases[PHASES], *operands[2];
    node *other = n->input_count == 2 ? views_undo(g, viewed, whole, n->inputs[!split]) : NULL;
    if (rewrite_is_shared(r, whole) || (n->input_count == 2 && !(other && splits_freely(n->inputs[!split], other))))
        return NULL;
    const shape small = SHAPE(whole->shape.dims[0], whole->shape.dims[1], whole->shape.dims[2], whole->shape.dims[4]);
    elementwise_op op = n->attributes->elementwise.op;
    for (int i = 0; i < PHASES; i++) {
        operands[split] = phase_of(g, whole, i, &small);
        operands[!split] = other ? phase_of(g, other, i, &small) : NULL;
        phases[i] = op == OP_CAST ? ir_cast(g, operands[0], n->type)
                    : !other      ? ir_unary(g, op, operands[0])
                                  : ir_binary(g, op, operands[0], operands[1]);
    }
    return views_apply(g, viewed, whole, interleave(g, phases, &small));
}

static node *rule(rewriting *r, node *n) {
    /* On a CPU, Winograd's method saves more. */
    if (!r->options->target.merges_weights)
        return NULL;
    if (node_is_unquantized(n, PRIMITIVE_CONV))
        return split_into_phases(r->g, n);
    bool as_written = r->original->op == n->op && r->original->input_count == n->input_count;
    return node_is(n, PRIMITIVE_ELEMENTWISE) && n->input_count < 3 && as_written ? apply_to_phases(r, n) : NULL;
}

const rewrite_pass upsampled_conv_pass = {.rule = rule};
