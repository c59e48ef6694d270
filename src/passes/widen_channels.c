/* Gives activations of an awkward width, such as 180, zero channels up to a multiple of 64 bytes, by zeros in the
 * weights on either side. A product whose rows straddle memory sectors takes up to twice as long.
 *
 * Values that elementwise work and moves connect form a group, which is widened whole or not at all. Products write
 * it, and only products and row primitives read it, so that widening costs no copy. */
#include "base/arith.h"
#include "passes/match.h"
#include "passes/precision.h"

enum { SECTOR = 16, MULTIPLE = 32, WIDTH_MIN = 48, GROWTH_MAX_DIVISOR = 12, SOURCE_DEPTH_MAX = 10, NO_AXIS = -1 };

typedef struct member {
    struct member *parent; /* NULL if the value is in no group */
    int axis;
    uint32_t reader_count;
    bool is_read_by_product, has_other_reader; /* of the group, in its root */
    node *wide;
} member;

static int64_t widened(int64_t width) {
    int64_t wider = round_up(width, MULTIPLE);
    return width >= WIDTH_MIN && width % SECTOR && (wider - width) * GROWTH_MAX_DIVISOR <= width ? wider : width;
}

static member *member_of(const rewriting *r, const node *n) {
    return (member *)r->state + n->id;
}

static member *group_of(member *m) {
    while (m->parent != m)
        m = m->parent = m->parent->parent;
    return m;
}

/* The channels of a layer's input and of its result, or NO_AXIS for any other node. */
static int channel_axis(const rewriting *r, const node *n) {
    bool convolves = node_is(n, PRIMITIVE_CONV) && n->attributes->conv.groups == 1;
    if ((!convolves && !node_is(n, PRIMITIVE_MATMUL)) || node_is_quantized_product(n) || n->fixed ||
        !n->inputs[1]->fixed || !dtype_is_half(precision_working_type(r->options, n)))
        return NO_AXIS;
    return convolves ? 1 : n->shape.rank - 1;
}

/* Whether a norm gives `n`, and so can write it beside zeros. */
static bool is_normalised(const node *n) {
    for (int i = 0; i < SOURCE_DEPTH_MAX && !node_is(n, PRIMITIVE_NORM); i++, n = n->inputs[0])
        if (!node_is(n, PRIMITIVE_RESHAPE) && !node_is(n, PRIMITIVE_TRANSPOSE) && !match_float_cast(n) &&
            !(node_is(n, PRIMITIVE_ELEMENTWISE) && n->input_count == 2 && n->inputs[1]->fixed))
            return false;
    return node_is(n, PRIMITIVE_NORM);
}

/* These keep the added channels zero, or at least small, so that zero weights cancel them. */
static bool keeps_zeros(const node *n) {
    static const elementwise_op ops[] = {OP_ADD,  OP_SUB,       OP_MUL,  OP_NEG,  OP_RELU,   OP_PRELU,
                                         OP_GELU, OP_GELU_TANH, OP_SILU, OP_TANH, OP_SIGMOID};
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        if (node_applies(n, ops[i]))
            return true;
    return match_float_cast(n) || (node_applies(n, OP_DIV) && match_scale(n, &(double){1}));
}

static int64_t dense_stride(const shape *of, int axis) {
    int64_t strides[RANK_MAX];
    shape_dense_strides(of, strides);
    return strides[axis];
}

/* Whether axis `to` of `n` is the whole of its operand's axis `from`, in a node that can be widened. */
static bool carries_axis(const node *n, const shape *operand, int from, int to) {
    if (n->shape.dims[to] != operand->dims[from])
        return false;
    switch (n->op->id) {
    case PRIMITIVE_RESHAPE: return dense_stride(&n->shape, to) == dense_stride(operand, from);
    case PRIMITIVE_TRANSPOSE: return n->attributes->transpose.permutation[to] == from;
    case PRIMITIVE_SLICE: return to == from && n->attributes->slice.step[to] == 1;
    case PRIMITIVE_BROADCAST:
    case PRIMITIVE_CONCAT: return to == from;
    default: return to == from && keeps_zeros(n);
    }
}

/* The axis of `n` that has the channels of all its operands that are in groups, if the others are cheap to widen. */
static int axis_through(const rewriting *r, const node *n) {
    int found = NO_AXIS;
    for (int i = 0; i < n->input_count; i++) {
        const node *input = n->inputs[i];
        const member *m = member_of(r, input);
        if (!m->parent)
            continue;
        int to = 0;
        while (to < n->shape.rank && !carries_axis(n, &input->shape, m->axis, to))
            to++;
        if (to == n->shape.rank || (found != NO_AXIS && found != to))
            return NO_AXIS;
        found = to;
    }
    for (int i = 0; found != NO_AXIS && i < n->input_count; i++)
        if (!member_of(r, n->inputs[i])->parent && !n->inputs[i]->fixed && !is_normalised(n->inputs[i]))
            return NO_AXIS;
    return found;
}

static void join(member *one, member *other) {
    member *kept = group_of(one), *joined = group_of(other);
    kept->is_read_by_product |= joined->is_read_by_product;
    kept->has_other_reader |= joined->has_other_reader;
    joined->parent = kept;
}

static void place_node(rewriting *r, const node *n) {
    int channels = channel_axis(r, n), through = axis_through(r, n);
    bool starts = channels != NO_AXIS && widened(n->shape.dims[channels]) != n->shape.dims[channels];
    member *own = member_of(r, n);
    if (starts || through != NO_AXIS)
        *own = (member){own, starts ? channels : through};
    for (int i = 0; i < n->input_count; i++) {
        member *input = member_of(r, n->inputs[i]);
        if (!input->parent)
            continue;
        input->reader_count++;
        if (through != NO_AXIS)
            join(input, own);
        else if (input->axis == channels)
            group_of(input)->is_read_by_product = true;
        else if (!(n->op->traits & PRIMITIVE_IS_ROW))
            group_of(input)->has_other_reader = true;
    }
}

static status find_groups(rewriting *r) {
    if (!r->options->target.widens_channels)
        return NULL;
    TRY_ALLOC(r->state = ARENA_NEW(&r->scratch, member, r->g->node_count));
    for (size_t i = 0; i < r->order.count; i++)
        place_node(r, node_list_walk(&r->order, i, 1));
    for (size_t i = 0; i < r->order.count; i++) {
        const node *n = node_list_walk(&r->order, i, 1);
        bool is_output = member_of(r, n)->reader_count < r->facts[n->id].use_count;
        if (member_of(r, n)->parent && is_output)
            group_of(member_of(r, n))->has_other_reader = true;
    }
    return NULL;
}

static node *pad_weights(graph *g, node *weights, int axis, int64_t width) {
    int64_t before[RANK_MAX] = {0}, after[RANK_MAX] = {0};
    if (!weights)
        return NULL;
    shape full = weights->shape, once = node_unbroadcast(weights)->shape;
    after[axis] = width - full.dims[axis];
    once.dims[axis] = full.dims[axis];
    full.dims[axis] = width;
    node *source = ir_broadcast(g, node_unbroadcast(weights), once);
    return ir_broadcast(g, ir_pad(g, source, ir_float(g, weights->type, 0), before, after), full);
}

/* Operand `index` of the node that the rule is looking at, `width` wide. */
static node *wide_operand(rewriting *r, int index, int axis, int64_t width) {
    const node *n = r->original, *original = n->inputs[index];
    node *x = r->facts[original->id].replacement;
    shape rest = x->shape;
    if (member_of(r, original)->wide)
        return member_of(r, original)->wide;
    if (x->fixed && node_unbroadcast(x)->shape.dims[axis] == 1 && index == 1 && !node_applies(n, OP_ADD) &&
        !node_applies(n, OP_SUB) && !node_is(n, PRIMITIVE_CONCAT)) {
        rest.dims[axis] = width;
        return ir_broadcast(r->g, node_unbroadcast(x), rest);
    }
    if (x->fixed)
        return pad_weights(r->g, x, axis, width);
    rest.dims[axis] = width - rest.dims[axis];
    return ir_concat(r->g, (node *[]){x, ir_filled(r->g, x->type, rest, 0)}, 2, axis);
}

/* An input that is in no group is widened too, if it would be padded anyway. */
static node *widen_product(rewriting *r, int channels, int64_t width) {
    const node *n = r->original;
    bool convolves = node_is(n, PRIMITIVE_CONV);
    int64_t depth = n->inputs[0]->shape.dims[channels];
    if (member_of(r, n->inputs[0])->wide || (depth % (SECTOR / 2) && is_normalised(n->inputs[0])))
        depth = widened(depth);
    if (depth == n->inputs[0]->shape.dims[channels] && width == n->shape.dims[channels])
        return NULL;
    node *weights = pad_weights(r->g, r->facts[n->inputs[1]->id].replacement, convolves ? 0 : channels, width);
    weights = pad_weights(r->g, weights, convolves ? 1 : channels - 1, depth);
    return ir_rebuild(r->g, n, (node *[]){wide_operand(r, 0, channels, depth), weights});
}

static node *widen_member(rewriting *r, int axis, const shape *to) {
    const node *n = r->original;
    for (int i = 0; i < n->input_count; i++)
        r->inputs[i] = wide_operand(r, i, axis, to->dims[axis]);
    switch (n->op->id) {
    case PRIMITIVE_RESHAPE: return ir_reshape(r->g, r->inputs[0], *to);
    case PRIMITIVE_BROADCAST: return ir_broadcast(r->g, r->inputs[0], *to);
    case PRIMITIVE_SLICE:
        return ir_slice(r->g, r->inputs[0], n->attributes->slice.start, n->attributes->slice.step, *to);
    default: return ir_rebuild(r->g, n, r->inputs);
    }
}

static node *widen_channels(rewriting *r, node *rebuilt) {
    if (!r->state)
        return NULL;
    member *own = member_of(r, r->original);
    int channels = channel_axis(r, r->original);
    if (!own->parent || !group_of(own)->is_read_by_product || group_of(own)->has_other_reader)
        return channels == NO_AXIS ? NULL : widen_product(r, channels, rebuilt->shape.dims[channels]);
    shape to = rebuilt->shape;
    to.dims[own->axis] = widened(to.dims[own->axis]);
    own->wide = channels == NO_AXIS ? widen_member(r, own->axis, &to) : widen_product(r, channels, to.dims[channels]);
    return ir_slice_axis(r->g, own->wide, own->axis, 0, rebuilt->shape.dims[own->axis], 1);
}

const rewrite_pass widen_channels_pass = {find_groups, widen_channels};
