/* A 3x3 convolution of an image that was just doubled by repetition meets only 2x2 distinct pixels. So each of the four
 * phases of the result is a 2x2 convolution of the small image, with sums of the weights: four ninths of the work.
 *
 * The phases are interleaved by concatenations, which the planner writes in place. */
#include "passes/rewrite.h"

/* Narrower convolutions are bound by memory, and would only read their input four times. */
enum { CHANNELS_MIN = 128, HEIGHT = 2, WIDTH = 3, PHASES = 4 };

/* The value that `n` repeats twice, element by element, along the axis; NULL if it is not such. */
static node *undouble(graph *g, node *n, int axis) {
    if (!node_is(n, PRIMITIVE_RESHAPE) || !node_is(n->inputs[0], PRIMITIVE_BROADCAST) || n->shape.dims[axis] % 2)
        return NULL;
    node *repeated = n->inputs[0], *once = repeated->inputs[0];
    int64_t strides[RANK_MAX], repeated_strides[RANK_MAX];
    shape_dense_strides(&n->shape, strides);
    shape_dense_strides(&repeated->shape, repeated_strides);
    for (int k = 0; k < repeated->shape.rank; k++) {
        if (repeated_strides[k] != strides[axis] || repeated->shape.dims[k] != 2 || once->shape.dims[k] != 1)
            continue;
        shape fewer = repeated->shape, halved = n->shape;
        fewer.dims[k] = 1;
        halved.dims[axis] /= 2;
        return ir_reshape(g, ir_broadcast(g, once, fewer), halved);
    }
    return NULL;
}

/* Of three taps, the middle one meets the same pixel as the last in phase 0, and as the first in phase 1. */
static node *join_taps(graph *g, node *weights, int axis, int phase) {
    node *taps[2] = {ir_slice_axis(g, weights, axis, 0, 1, 1), ir_slice_axis(g, weights, axis, 2, 1, 1)};
    taps[1 - phase] = ir_binary(g, OP_ADD, taps[1 - phase], ir_slice_axis(g, weights, axis, 1, 1, 1));
    return ir_concat(g, taps, 2, axis);
}

static node *interleave(graph *g, node *const *phases, shape whole) {
    shape spread = SHAPE(whole.dims[0], whole.dims[1], whole.dims[HEIGHT] / 2, 1, whole.dims[WIDTH] / 2, 1);
    node *rows[2];
    for (size_t i = 0; i < 2; i++)
        rows[i] = ir_concat(
            g, (node *[]){ir_reshape(g, phases[2 * i], spread), ir_reshape(g, phases[2 * i + 1], spread)}, 2, 5);
    return ir_reshape(g, ir_concat(g, rows, 2, 3), whole);
}

static bool is_pair(const node *n, int axis) {
    return node_is(n, PRIMITIVE_CONCAT) && n->input_count == 2 && n->shape.rank == 6 &&
           n->attributes->concat.axis == axis && n->shape.dims[axis] == 2;
}

/* The reverse of `interleave`. */
static bool find_phases(graph *g, const node *n, node **phases) {
    if (!node_is(n, PRIMITIVE_RESHAPE) || !is_pair(n->inputs[0], 3))
        return false;
    const node *rows = n->inputs[0];
    const int64_t *dims = rows->shape.dims;
    if (!is_pair(rows->inputs[0], 5) || !is_pair(rows->inputs[1], 5) ||
        !shape_equal(&n->shape, &SHAPE(dims[0], dims[1], 2 * dims[2], 2 * dims[4])))
        return false;
    for (int i = 0; i < PHASES; i++)
        phases[i] = ir_reshape(g, rows->inputs[i / 2]->inputs[i % 2], SHAPE(dims[0], dims[1], dims[2], dims[4]));
    return true;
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
    node *small = undouble(g, undouble(g, conv->inputs[0], WIDTH), HEIGHT);
    if (!small)
        return NULL;
    for (int i = 0; i < PHASES; i++) {
        int down = i / 2, across = i % 2;
        const conv_attributes padded = {{1, 1}, {1, 1}, {1 - down, 1 - across}, {down, across}, 1};
        phases[i] = ir_conv(g, small, join_taps(g, join_taps(g, weights, HEIGHT, down), WIDTH, across), &padded);
    }
    return interleave(g, phases, conv->shape);
}

/* A bias or an activation goes into each phase, and so into its convolution's epilogue. */
static node *apply_to_phases(const rewriting *r, node *n) {
    graph *g = r->g;
    node *phases[PHASES], *operands[3];
    int last = n->input_count - 1, split = 0;
    while (split <= last && !find_phases(g, n->inputs[split], phases))
        split++;
    if (split > last || rewrite_is_shared(r, r->original->inputs[split]))
        return NULL;
    for (int k = 0; k <= last; k++) {
        operands[k] = node_unbroadcast(n->inputs[k]);
        if (k != split && (operands[k]->shape.dims[HEIGHT] > 1 || operands[k]->shape.dims[WIDTH] > 1))
            return NULL;
    }
    elementwise_op op = n->attributes->elementwise.op;
    for (int i = 0; i < PHASES; i++) {
        operands[split] = phases[i];
        phases[i] = op == OP_CAST ? ir_cast(g, operands[0], n->type)
                    : last == 0   ? ir_unary(g, op, operands[0])
                                  : ir_binary(g, op, operands[0], operands[1]);
    }
    return interleave(g, phases, n->shape);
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
