/* Aligns attention heads of an awkward width, such as 30, by putting zeros into the weights of the projections on
 * either side. Padding the activations instead would copy Q, K, V and the result in every run. */
#include "base/arith.h"
#include "passes/precision.h"
#include "passes/rewrite.h"

enum { DEPTH_MAX = 32, CONCATS_MAX = 2, GROWTH_MAX_DIVISOR = 8 };

/* Each run of `width` elements along an axis grows to `wider`. */
typedef struct widening {
    graph *g;
    int64_t width, wider;
    node *attention; /* whose result is wide already, or NULL */
    int concats;     /* on the way here; each doubles the search */
} widening;

static int64_t columns_of(const node *n) {
    return n->shape.dims[n->shape.rank - 1];
}

static shape widened_along(const widening *w, const node *n, int axis) {
    shape to = n->shape;
    to.dims[axis] = to.dims[axis] / w->width * w->wider;
    return to;
}

static shape widened_shape(const widening *w, const node *n) {
    return widened_along(w, n, n->shape.rank - 1);
}

static node *insert_zeros(const widening *w, node *n) {
    node *once = columns_of(node_unbroadcast(n)) == columns_of(n) ? node_unbroadcast(n) : n;
    /* The rows stay an axis of their own, as those of a transposed matrix cannot join the runs without a copy. */
    const int64_t columns = columns_of(once), before[] = {0, 0, 0}, after[] = {0, 0, w->wider - w->width};
    node *runs = ir_reshape(w->g, once, SHAPE(node_elements(once) / columns, columns / w->width, w->width));
    runs = ir_pad(w->g, runs, ir_float(w->g, n->type, 0), before, after);
    return ir_broadcast(w->g, ir_reshape(w->g, runs, widened_shape(w, once)), widened_shape(w, n));
}

/* Whether `n` takes the first columns of attention's result. */
static bool trims_heads(const node *n) {
    if (!node_is(n, PRIMITIVE_SLICE) || !node_is(n->inputs[0], PRIMITIVE_ATTENTION))
        return false;
    bool trims = !memcmp(n->shape.dims, n->inputs[0]->shape.dims, 3 * sizeof *n->shape.dims);
    for (int axis = 0; axis < 4; axis++)
        trims &= n->attributes->slice.start[axis] == 0 && n->attributes->slice.step[axis] == 1;
    return trims;
}

static node *widen(const widening *w, node *n, int axis, int depth);

static node *widen_slice(const widening *w, const node *n, int axis, int depth) {
    attributes how = *n->attributes;
    if (how.slice.step[axis] != 1 || how.slice.start[axis] % w->width)
        return NULL;
    how.slice.start[axis] = how.slice.start[axis] / w->width * w->wider;
    return ir_slice(w->g, widen(w, n->inputs[0], axis, depth), how.slice.start, how.slice.step,
                    widened_along(w, n, axis));
}

/* The runs lie along the operand's axis that ends where the result's does. */
static node *widen_reshape(const widening *w, const node *n, int axis, int depth) {
    int64_t after[RANK_MAX], before[RANK_MAX];
    const shape *operand = &n->inputs[0]->shape;
    shape_dense_strides(&n->shape, after);
    shape_dense_strides(operand, before);
    for (int i = 0; i < operand->rank; i++)
        if (before[i] == after[axis] && operand->dims[i] > 1)
            return ir_reshape(w->g, widen(w, n->inputs[0], i, depth), widened_along(w, n, axis));
    return NULL;
}

static node *widen_pad(const widening *w, const node *n, int axis, int depth) {
    const int64_t *before = n->attributes->pad.before;
    int64_t after[RANK_MAX];
    for (int i = 0; i < n->shape.rank; i++)
        after[i] = n->shape.dims[i] - n->inputs[0]->shape.dims[i] - before[i];
    if (before[axis] || after[axis] || !node_equals(n->inputs[1], 0))
        return NULL;
    return ir_pad(w->g, widen(w, n->inputs[0], axis, depth), n->inputs[1], before, after);
}

static node *widen_computed(const widening *w, node *n, int axis, int depth) {
    graph *g = w->g;
    const attributes *how = n->attributes;
    int last = n->shape.rank - 1;
    bool with_weights = n->input_count == 2 && n->inputs[1]->fixed && axis == last;
    if (node_is(n, PRIMITIVE_MATMUL) && with_weights)
        return ir_matmul(g, n->inputs[0], insert_zeros(w, n->inputs[1]));
    if (node_is(n, PRIMITIVE_RESHAPE))
        return widen_reshape(w, n, axis, depth);
    if (node_is(n, PRIMITIVE_TRANSPOSE))
        return ir_transpose(g, widen(w, n->inputs[0], how->transpose.permutation[axis], depth),
                            how->transpose.permutation);
    if (node_is(n, PRIMITIVE_SLICE))
        return widen_slice(w, n, axis, depth);
    if (node_is(n, PRIMITIVE_PAD))
        return widen_pad(w, n, axis, depth);
    if (node_is(n, PRIMITIVE_WINDOW) && axis != last && axis != how->window.axis)
        return ir_window(g, widen(w, n->inputs[0], axis, depth), how->window.axis, n->shape.dims[last],
                         how->window.step, how->window.dilation);
    if (node_is(n, PRIMITIVE_CONCAT) && n->input_count == 2 && w->concats < CONCATS_MAX) {
        widening inner = *w;
        inner.concats++;
        node *parts[] = {widen(&inner, n->inputs[0], axis, depth), widen(&inner, n->inputs[1], axis, depth)};
        return ir_concat(g, parts, 2, how->concat.axis);
    }
    if (node_applies(n, OP_ADD) && with_weights)
        return ir_binary(g, OP_ADD, widen(w, n->inputs[0], axis, depth), insert_zeros(w, n->inputs[1]));
    return NULL;
}

/* `n` with zeros after each run along the axis, or NULL if that would cost a copy. New nodes keep the old ones' names.
 */
static node *widen(const widening *w, node *n, int axis, int depth) {
    if (depth == DEPTH_MAX || n->shape.dims[axis] % w->width)
        return NULL;
    if (trims_heads(n) && axis == 3 && columns_of(n) == w->width && n->inputs[0] == w->attention)
        return w->attention;
    const char *outer = w->g->origin;
    w->g->origin = n->origin;
    node *wide = widen_computed(w, n, axis, depth + 1);
    w->g->origin = outer;
    return wide;
}

static node *widen_attention(rewriting *r, node *n) {
    int64_t multiple = r->options->target.product_alignment_bytes / dtype_size(precision_working_type(r->options, n));
    if (multiple < 2 || columns_of(n) % multiple == 0 || columns_of(n->inputs[0]) != columns_of(n))
        return NULL;
    widening w = {r->g, columns_of(n), round_up(columns_of(n), multiple)};
    node *operands[3];
    for (int i = 0; i < 3; i++) {
        node *wide = widen(&w, n->inputs[i], 3, 0);
        operands[i] = wide ? wide : insert_zeros(&w, n->inputs[i]);
    }
    node *wide = ir_attention(r->g, operands[0], operands[1], operands[2], n->input_count == 4,
                              n->inputs[n->input_count - 1], &n->attributes->attention);
    return ir_slice_axis(r->g, wide, 3, 0, w.width, 1);
}

/* A projection of trimmed heads reads them whole, and has rows of zeros for the columns that it should not see. */
static node *widen_projection(rewriting *r, node *n) {
    node *heads = n->inputs[0];
    while (node_is(heads, PRIMITIVE_RESHAPE) || node_is(heads, PRIMITIVE_TRANSPOSE))
        heads = heads->inputs[0];
    if (!n->inputs[1]->fixed || !trims_heads(heads) || heads->inputs[0] != r->state)
        return NULL;
    widening w = {r->g, columns_of(heads), columns_of(heads->inputs[0]), heads->inputs[0]};
    int last = n->shape.rank - 1;
    node *wide = widen(&w, n->inputs[0], last, 0);
    node *columns = wide ? ir_move_axis(r->g, n->inputs[1], last, last - 1) : NULL;
    return columns ? ir_matmul(r->g, wide, ir_move_axis(r->g, insert_zeros(&w, columns), last, last - 1)) : NULL;
}

/* The state is the attention that was widened last. */
static node *widen_heads(rewriting *r, node *n) {
    if (node_is_unquantized(n, PRIMITIVE_MATMUL))
        return widen_projection(r, n);
    node *trimmed = node_is(n, PRIMITIVE_ATTENTION) && n->type != INGOT_FLOAT64 ? widen_attention(r, n) : NULL;
    if (trimmed && trims_heads(trimmed))
        r->state = trimmed->inputs[0];
    return trimmed;
}

/* A projection of unaligned rows that is split into heads for several readers, whatever they are, gets the zeros too.
 */
static node *widen_split(rewriting *r, node *n) {
    const node *original = r->original;
    if (!node_is(n, PRIMITIVE_TRANSPOSE) || !node_is(original, PRIMITIVE_TRANSPOSE) || n->fixed ||
        !node_is(original->inputs[0], PRIMITIVE_RESHAPE) || !r->options->target.widens_channels)
        return NULL;
    const node *heads = original->inputs[0], *rows = heads->inputs[0];
    const node *matmul = node_applies(rows, OP_ADD) ? rows->inputs[0] : rows;
    if (!node_is_unquantized(matmul, PRIMITIVE_MATMUL) || rewrite_is_shared(r, heads) || rewrite_is_shared(r, rows) ||
        rewrite_is_shared(r, matmul) || r->options->eight_bits)
        return NULL;
    const dtype type = precision_working_type(r->options, matmul);
    const int64_t multiple = r->options->target.product_alignment_bytes / dtype_size(type), width = columns_of(heads);
    const int last = n->shape.rank - 1;
    if (!dtype_is_half(type) || multiple < 2 || columns_of(rows) % multiple == 0 || columns_of(rows) <= width ||
        original->attributes->transpose.permutation[last] != last ||
        (round_up(width, multiple) - width) * GROWTH_MAX_DIVISOR > width)
        return NULL;
    node *wide = widen(&(widening){r->g, width, round_up(width, multiple)}, n, last, 0);
    return wide ? ir_slice_axis(r->g, wide, last, 0, width, 1) : NULL;
}

const rewrite_pass widen_heads_pass = {.rule = widen_heads}, widen_splits_pass = {.rule = widen_split};
