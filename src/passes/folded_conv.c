/* A wide convolution with few filters fills only a sliver of each tensor core tile, and fetches its input again for
 * every tap. With neighbouring pixels folded into the channels, one row of a tile gives all their results from one
 * fetch. Each pixel has its own copy of the filters, shifted by its place. */
#include "base/arith.h"
#include "passes/precision.h"
#include "passes/rewrite.h"

enum { PIXELS = 4, FILTERS_MAX = 16, TAPS_MIN = 5, WIDTH = 3 };

/* [A, C, H, W] becomes [A, PIXELS * C, H, `width`], between zeros. */
static node *fold(graph *g, node *x, int64_t zeros_before, int64_t width) {
    const int64_t *dims = x->shape.dims;
    int64_t before[RANK_MAX] = {[WIDTH] = zeros_before};
    int64_t after[RANK_MAX] = {[WIDTH] = width * PIXELS - zeros_before - dims[WIDTH]};
    node *padded = ir_pad(g, x, ir_float(g, x->type, 0), before, after);
    node *split = ir_reshape(g, padded, SHAPE(dims[0], dims[1], dims[2], width, PIXELS));
    return ir_reshape(g, ir_move_axis(g, split, 4, 1), SHAPE(dims[0], PIXELS * dims[1], dims[2], width));
}

static node *unfold(graph *g, node *y, shape to, int64_t width) {
    node *split = ir_reshape(g, y, SHAPE(to.dims[0], PIXELS, to.dims[1], to.dims[2], width));
    node *whole =
        ir_reshape(g, ir_move_axis(g, split, 1, 4), SHAPE(to.dims[0], to.dims[1], to.dims[2], width * PIXELS));
    return ir_slice_axis(g, whole, WIDTH, 0, to.dims[WIDTH], 1);
}

static node *rule(rewriting *r, node *n) {
    if (!node_is_unquantized(n, PRIMITIVE_CONV) || n->shape.rank != 4 ||
        !dtype_is_half(precision_working_type(r->options, n)))
        return NULL;
    conv_attributes how = n->attributes->conv;
    node *x = n->inputs[0], *weights = n->inputs[1], *filters[PIXELS];
    if (!weights->fixed || weights->shape.dims[0] > FILTERS_MAX || weights->shape.dims[WIDTH] < TAPS_MIN ||
        how.groups != 1 || how.strides[1] != 1 || how.dilations[1] != 1)
        return NULL;
    int64_t shift = round_up(how.pads_before[1], PIXELS) - how.pads_before[1];
    int64_t taps = ceil_div(shift + PIXELS - 1 + weights->shape.dims[WIDTH], PIXELS);
    int64_t input_width = ceil_div(x->shape.dims[WIDTH], PIXELS), width = ceil_div(n->shape.dims[WIDTH], PIXELS);
    how.pads_before[1] = ceil_div(how.pads_before[1], PIXELS);
    how.pads_after[1] = width + taps - 1 - how.pads_before[1] - input_width;
    for (int i = 0; i < PIXELS; i++)
        filters[i] = fold(r->g, weights, shift + i, taps);
    node *y = ir_conv(r->g, fold(r->g, x, 0, input_width), ir_concat(r->g, filters, PIXELS, 0), &how);
    return unfold(r->g, y, n->shape, width);
}

const rewrite_pass folded_conv_pass = {.rule = rule};
