/* Restates each convolution, through views, as the simplest problem that it is: elementwise work, a matrix product, a
 * 2-D convolution, and only failing those a 3-D one. */
#include "base/arith.h"
#include "passes/precision.h"
#include "passes/rewrite.h"

/* A grouped convolution becomes elementwise work up to this many products per output. Each tap of a padded one needs
 * bounds tests too, and a fused kernel has room for only so many addresses. */
enum { ELEMENTWISE_TERMS_MAX = 9, PADDED_TERMS_MAX = 4 };
/* So does one that only mixes colours: it has no more channels in or out than this. */
enum { COLOURS_MAX = 4 };
/* The frames that a 3-D convolution reads become channels if those are then no more than this. */
enum { STACKED_CHANNELS_MAX = 32 };
/* Its taps in time become filters if those are then no more than this. Tensor cores take eight at a time. */
enum { STACKED_FILTERS_MAX = 16, FILTERS_MULTIPLE = 8 };
/* A grouped 1x1 convolution becomes a batch of matmuls from this many channels and filters in a group. */
enum { GROUP_WIDTH_MIN = 16 };

typedef struct convolution {
    node *x, *weights;
    conv_attributes how;
    shape result;
} convolution;

static int spatial_rank(const convolution *c) {
    return c->result.rank - 2;
}

static int64_t taps(const convolution *c, int axis) {
    return c->weights->shape.dims[axis + 2];
}

static bool is_padded(const convolution *c, int axis) {
    return c->how.pads_before[axis] || c->how.pads_after[axis];
}

static bool has_padding(const convolution *c) {
    return is_padded(c, 0) || is_padded(c, 1) || is_padded(c, 2);
}

static bool is_pointwise(const convolution *c, int axis) {
    return taps(c, axis) == 1 && c->how.strides[axis] == 1 && !is_padded(c, axis);
}

/* Libraries take padding only as far as the kernel reaches. */
static void absorb_zero_pad(convolution *c) {
    const node *pad = c->x;
    if (!node_is(pad, PRIMITIVE_PAD) || !node_equals(pad->inputs[1], 0) ||
        memcmp(pad->shape.dims, pad->inputs[0]->shape.dims, 2 * sizeof *pad->shape.dims) != 0)
        return;
    conv_attributes how = c->how;
    for (int axis = 0; axis < spatial_rank(c); axis++) {
        int64_t before = pad->attributes->pad.before[axis + 2], reach = (taps(c, axis) - 1) * how.dilations[axis];
        how.pads_before[axis] += before;
        how.pads_after[axis] += pad->shape.dims[axis + 2] - pad->inputs[0]->shape.dims[axis + 2] - before;
        if (how.pads_before[axis] > reach || how.pads_after[axis] > reach)
            return;
    }
    c->how = how;
    c->x = pad->inputs[0];
}

/* A video model given a single frame reads padding through every tap in time but one. */
static void keep_live_time_tap(graph *g, convolution *c) {
    if (spatial_rank(c) != 3 || c->x->shape.dims[2] > 1 || c->result.dims[2] > 1 ||
        c->how.pads_before[0] % c->how.dilations[0])
        return;
    int64_t tap = c->how.pads_before[0] / c->how.dilations[0];
    node *live = tap < taps(c, 0) ? ir_slice_axis(g, c->weights, 2, tap, 1, 1) : NULL;
    if (!live)
        return;
    c->weights = live;
    c->how.pads_before[0] = c->how.pads_after[0] = 0;
    c->how.strides[0] = c->how.dilations[0] = 1;
}

/* One term of a grouped convolution: a strided slice of x [N, groups, channels, spatial...] times one weight of each
 * filter. `at` is the channel within the group, then the tap. */
static node *grouped_term(graph *g, const convolution *c, node *x, const int64_t *at) {
    int64_t start[RANK_MAX] = {0, 0, at[0]}, step[RANK_MAX] = {1, 1, 1};
    shape pixels = SHAPE(c->result.dims[0], c->how.groups, 1);
    shape filters = SHAPE(1, c->how.groups, c->result.dims[1] / c->how.groups);
    node *weight = ir_slice_axis(g, c->weights, 1, at[0], 1, 1);
    for (int axis = 0; axis < spatial_rank(c); axis++) {
        start[axis + 3] = at[axis + 1] * c->how.dilations[axis];
        step[axis + 3] = c->how.strides[axis];
        pixels.dims[pixels.rank++] = c->result.dims[axis + 2];
        filters.dims[filters.rank++] = 1;
        weight = ir_slice_axis(g, weight, axis + 2, at[axis + 1], 1, 1);
    }
    return ir_binary(g, OP_MUL, ir_slice(g, x, start, step, pixels), ir_reshape(g, weight, filters));
}

static node *as_elementwise(graph *g, const convolution *c) {
    int64_t before[RANK_MAX] = {0}, after[RANK_MAX] = {0}, at[RANK_MAX] = {0};
    shape terms = SHAPE(c->weights->shape.dims[1]), grouped = SHAPE(c->result.dims[0], c->how.groups, terms.dims[0]);
    for (int axis = 0; axis < spatial_rank(c); axis++) {
        before[axis + 2] = c->how.pads_before[axis];
        after[axis + 2] = c->how.pads_after[axis];
        terms.dims[terms.rank++] = taps(c, axis);
        grouped.dims[grouped.rank++] = before[axis + 2] + c->x->shape.dims[axis + 2] + after[axis + 2];
    }
    node *x = ir_reshape(g, ir_pad(g, c->x, ir_float(g, c->x->type, 0), before, after), grouped);
    node *sum = grouped_term(g, c, x, at);
    while (shape_next(&terms, at))
        sum = ir_binary(g, OP_ADD, sum, grouped_term(g, c, x, at));
    return ir_reshape(g, sum, c->result);
}

static bool reads_disjoint_patches(const convolution *c) {
    for (int axis = 0; axis < spatial_rank(c); axis++)
        if (taps(c, axis) != c->how.strides[axis] || c->how.dilations[axis] != 1)
            return false;
    return c->how.groups == 1 && !has_padding(c);
}

/* Each patch becomes a row, with its channels last. */
static node *as_matmul(graph *g, const convolution *c) {
    int rank = spatial_rank(c), order[RANK_MAX] = {0};
    int64_t filters = c->result.dims[1], depth = node_elements(c->weights) / filters;
    shape patches = SHAPE(c->x->shape.dims[0], c->x->shape.dims[1]), pixels = SHAPE(c->result.dims[0]);
    node *x = c->x;
    for (int axis = 0; axis < rank; axis++) {
        int64_t count = c->result.dims[axis + 2];
        x = ir_slice_axis(g, x, axis + 2, 0, count * taps(c, axis), 1);
        order[1 + axis] = patches.rank;
        patches.dims[patches.rank++] = pixels.dims[pixels.rank++] = count;
        order[1 + rank + axis] = patches.rank;
        patches.dims[patches.rank++] = taps(c, axis);
    }
    order[1 + 2 * rank] = 1;
    bool pointwise = depth == c->x->shape.dims[1];
    x = pointwise ? ir_move_axis(g, x, 1, rank + 1) : ir_transpose(g, ir_reshape(g, x, patches), order);
    node *rows = ir_reshape(g, x, SHAPE(shape_elements(&pixels), depth));
    node *weights = ir_reshape(g, ir_move_axis(g, c->weights, 1, rank + 1), SHAPE(filters, depth));
    pixels.dims[pixels.rank++] = filters;
    return ir_move_axis(g, ir_reshape(g, ir_matmul(g, rows, ir_move_axis(g, weights, 0, 1)), pixels), rank + 1, 1);
}

/* Whether each group is a 1x1 convolution whose rows tensor cores can load where they lie. */
static bool mixes_aligned_groups(const rewriting *r, const node *n, const convolution *c) {
    const dtype type = precision_working_type(r->options, n);
    const int64_t multiple = r->options->target.product_alignment_bytes / dtype_size(type);
    const int64_t channels = c->weights->shape.dims[1], filters = c->result.dims[1] / c->how.groups;
    for (int axis = 0; axis < spatial_rank(c); axis++)
        if (!is_pointwise(c, axis))
            return false;
    return multiple && dtype_is_half(type) && min_i64(channels, filters) >= GROUP_WIDTH_MIN &&
           channels % multiple == 0 && filters % multiple == 0;
}

/* Each group is one matmul of a batch. */
static node *as_batched_matmul(graph *g, const convolution *c) {
    const int last = c->result.rank - 1;
    const int64_t groups = c->how.groups, channels = c->weights->shape.dims[1], filters = c->result.dims[1] / groups;
    shape pixels = SHAPE(c->result.dims[0]);
    for (int axis = 2; axis <= last; axis++)
        pixels.dims[pixels.rank++] = c->result.dims[axis];
    node *rows = ir_reshape(g, ir_move_axis(g, c->x, 1, last), SHAPE(shape_elements(&pixels), groups, channels));
    node *weights = ir_move_axis(g, ir_reshape(g, c->weights, SHAPE(groups, filters, channels)), 1, 2);
    node *y = ir_move_axis(g, ir_matmul(g, ir_move_axis(g, rows, 1, 0), weights), 0, 1);
    pixels.dims[pixels.rank++] = c->result.dims[1];
    return ir_move_axis(g, ir_reshape(g, y, pixels), last, 1);
}

/* The attributes of a 2-D convolution whose axes are these of `how`; a negative one does nothing. */
static conv_attributes pick_axes(const conv_attributes *how, int first, int second) {
    conv_attributes picked = {{1, 1}, {1, 1}, .groups = how->groups};
    for (int axis = 0; axis < 2; axis++) {
        int from = axis ? second : first;
        if (from < 0)
            continue;
        picked.strides[axis] = how->strides[from];
        picked.dilations[axis] = how->dilations[from];
        picked.pads_before[axis] = how->pads_before[from];
        picked.pads_after[axis] = how->pads_after[from];
    }
    return picked;
}

static node *as_one_row(graph *g, const convolution *c) {
    conv_attributes how = pick_axes(&c->how, -1, 0);
    return ir_reshape(g, ir_conv(g, ir_unsqueeze(g, c->x, 2), ir_unsqueeze(g, c->weights, 2), &how), c->result);
}

static node *frame_by_frame(graph *g, const convolution *c) {
    const int64_t *in = c->x->shape.dims, *out = c->result.dims;
    conv_attributes how = pick_axes(&c->how, 1, 2);
    node *frames = ir_reshape(g, ir_move_axis(g, c->x, 2, 1), SHAPE(in[0] * in[2], in[1], in[3], in[4]));
    node *y = ir_conv(g, frames, ir_squeeze(g, c->weights, 2), &how);
    return ir_move_axis(g, ir_reshape(g, y, SHAPE(out[0], out[2], out[1], out[3], out[4])), 1, 2);
}

/* A clip of few channels is copied to pad them anyway. With the taps in time among them, less is padding. */
static node *with_frames_stacked(graph *g, convolution c) {
    int64_t before[RANK_MAX] = {0, 0, c.how.pads_before[0]}, after[RANK_MAX] = {0, 0, c.how.pads_after[0]};
    node *padded = ir_pad(g, c.x, ir_float(g, c.x->type, 0), before, after);
    node *windows = ir_window(g, padded, 2, taps(&c, 0), c.how.strides[0], c.how.dilations[0]);
    const int64_t *in = c.x->shape.dims, channels = in[1] * taps(&c, 0);
    c.x = ir_reshape(g, ir_move_axis(g, windows, 5, 2), SHAPE(in[0], channels, c.result.dims[2], in[3], in[4]));
    c.weights = ir_reshape(g, c.weights, SHAPE(c.result.dims[1], channels, 1, taps(&c, 1), taps(&c, 2)));
    return c.x && c.weights ? frame_by_frame(g, &c) : NULL;
}

/* A few filters, as make a clip's colours, leave most of a tensor core idle. So each frame meets all the taps in time
 * at once, as more filters, and the results of neighbouring frames are then summed. */
static node *with_filters_stacked(graph *g, const convolution *c) {
    const int64_t *dims = c->weights->shape.dims, filters = dims[0], stacked = filters * taps(c, 0);
    convolution each = *c;
    each.weights = ir_reshape(g, ir_move_axis(g, c->weights, 2, 0), SHAPE(stacked, dims[1], 1, dims[3], dims[4]));
    each.result.dims[1] = round_up(stacked, FILTERS_MULTIPLE);
    each.result.dims[2] = c->x->shape.dims[2];
    node *zero = ir_float(g, c->x->type, 0), *sum = NULL;
    each.weights =
        ir_pad(g, each.weights, zero, (int64_t[RANK_MAX]){0}, (int64_t[RANK_MAX]){each.result.dims[1] - stacked});
    int64_t before[RANK_MAX] = {0, 0, c->how.pads_before[0]}, after[RANK_MAX] = {0, 0, c->how.pads_after[0]};
    node *terms = ir_pad(g, each.weights ? frame_by_frame(g, &each) : NULL, zero, before, after);
    for (int64_t tap = 0; tap < taps(c, 0); tap++) {
        node *term = ir_slice(g, terms, (int64_t[]){0, tap * filters, tap * c->how.dilations[0], 0, 0},
                              (int64_t[]){1, 1, c->how.strides[0], 1, 1}, c->result);
        sum = tap ? ir_binary(g, OP_ADD, sum, term) : term;
    }
    return sum;
}

static node *along_time(graph *g, const convolution *c) {
    const int64_t *in = c->x->shape.dims;
    conv_attributes how = pick_axes(&c->how, 0, -1);
    node *x = ir_reshape(g, c->x, SHAPE(in[0], in[1], in[2], in[3] * in[4]));
    return ir_reshape(g, ir_conv(g, x, ir_squeeze(g, c->weights, 4), &how), c->result);
}

static node *shape_convolution(rewriting *r, node *n) {
    if (!node_is(n, PRIMITIVE_CONV) || node_is_quantized_product(n))
        return NULL;
    convolution c = {n->inputs[0], n->inputs[1], n->attributes->conv, n->shape};
    absorb_zero_pad(&c);
    keep_live_time_tap(r->g, &c);
    int64_t terms = node_elements(c.weights) / n->shape.dims[1];
    bool mixes_colours = terms == c.x->shape.dims[1] && terms <= COLOURS_MAX && n->shape.dims[1] <= COLOURS_MAX;
    if (terms == 1 || mixes_colours ||
        (c.how.groups > 1 && terms <= (has_padding(&c) ? PADDED_TERMS_MAX : ELEMENTWISE_TERMS_MAX)))
        return as_elementwise(r->g, &c);
    if (reads_disjoint_patches(&c))
        return as_matmul(r->g, &c);
    if (mixes_aligned_groups(r, n, &c))
        return as_batched_matmul(r->g, &c);
    if (spatial_rank(&c) == 1)
        return as_one_row(r->g, &c);
    if (spatial_rank(&c) == 3 && is_pointwise(&c, 0))
        return frame_by_frame(r->g, &c);
    if (spatial_rank(&c) == 3 && is_pointwise(&c, 1) && is_pointwise(&c, 2))
        return along_time(r->g, &c);
    if (spatial_rank(&c) == 3 && r->options->target.merges_weights && c.how.groups == 1 &&
        c.x->shape.dims[1] * taps(&c, 0) <= STACKED_CHANNELS_MAX)
        return with_frames_stacked(r->g, c);
    if (spatial_rank(&c) == 3 && r->options->target.merges_weights && c.how.groups == 1 && c.weights->fixed &&
        n->shape.dims[1] * taps(&c, 0) <= STACKED_FILTERS_MAX && dtype_is_half(precision_working_type(r->options, n)))
        return with_filters_stacked(r->g, &c);
    return ir_conv(r->g, c.x, c.weights, &c.how);
}

const rewrite_pass shape_convolutions_pass = {.rule = shape_convolution};
