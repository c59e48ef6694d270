/* Gives attention its bias in compact terms, and a summary of its mask.
 *
 * A table for each head plus a mask for each window or sequence is as large as the scores once it is summed, so the two
 * stay apart. Most tiles of a mask are all zero or all hidden, and the summary spares kernels from reading those. */
#include <math.h>

#include "base/arith.h"
#include "passes/match.h"
#include "passes/precision.h"

enum { TERMS_MAX = 6, DEPTH_MAX = 10, SUMMARISED_KEYS_MIN = 4 * MASK_TILE, NARROWED_ELEMENTS_MIN = 1 << 22 };
enum { BOUNDED_ELEMENTS_MAX = 1 << 15 };
enum { BATCH, HEADS, QUERIES, KEYS };

/* A table within this of zero cannot bring back a key that the mask hides. */
#define MODEST_BIAS 1e3

typedef struct terms {
    node *items[TERMS_MAX];
    int count;
} terms;

static bool passes_terms(const node *n) {
    return node_is(n, PRIMITIVE_RESHAPE) || node_is(n, PRIMITIVE_TRANSPOSE) || node_is(n, PRIMITIVE_BROADCAST) ||
           node_is(n, PRIMITIVE_SLICE) || match_upcast(n);
}

/* Appends the terms whose sum `n` is. `spare` is how many more than one there is room for. */
static void list_terms(graph *g, node *n, int depth, int spare, terms *out) {
    int first = out->count;
    if (depth < DEPTH_MAX && spare && node_applies(n, OP_ADD)) {
        list_terms(g, n->inputs[0], depth + 1, spare - 1, out);
        list_terms(g, n->inputs[1], depth + 1, spare - (out->count - first), out);
    } else if (depth < DEPTH_MAX && passes_terms(n)) {
        list_terms(g, n->inputs[0], depth + 1, spare, out);
        for (int i = first; i < out->count; i++)
            out->items[i] = ir_rebuild(g, n, &out->items[i]);
    } else {
        out->items[out->count++] = n;
    }
}

/* Whether `n` is the same all along the axis, because it is a broadcast, or a reshape of one. */
static bool repeats_along(node *n, int axis) {
    const node *broadcast = node_is(n, PRIMITIVE_RESHAPE) ? n->inputs[0] : n;
    if (!node_is(broadcast, PRIMITIVE_BROADCAST))
        return n->shape.dims[axis] == 1;
    int64_t strides[RANK_MAX], before[RANK_MAX];
    shape_dense_strides(&n->shape, strides);
    shape_dense_strides(&broadcast->shape, before);
    for (int i = 0; i < broadcast->shape.rank && n->shape.dims[axis] > 1; i++) {
        int64_t size = broadcast->inputs[0]->shape.dims[i];
        if (size > 1 && strides[axis] % (before[i] * size) && before[i] % (strides[axis] * n->shape.dims[axis]))
            return false;
    }
    return true;
}

/* `n` with size 1 on the axes along which it repeats. */
static node *compact(graph *g, node *n) {
    if (!n)
        return NULL;
    shape to = n->shape;
    for (int axis = 0; axis < to.rank; axis++)
        to.dims[axis] = repeats_along(n, axis) ? 1 : to.dims[axis];
    return ir_slice(g, n, (int64_t[]){0, 0, 0, 0}, (int64_t[]){1, 1, 1, 1}, to);
}

typedef struct bias_parts {
    node *table, *mask; /* compact; the table may be NULL */
    bool mask_replaces;
} bias_parts;

static bool are_smaller(const bias_parts *parts, const node *whole) {
    return parts->table && parts->mask && node_elements(parts->table) < node_elements(whole) &&
           node_elements(parts->mask) < node_elements(whole);
}

/* The mask is the terms that are the same for every head, or failing that those that differ within the batch. */
static bool split_sum(graph *g, node *bias, bias_parts *out) {
    terms all = {0};
    list_terms(g, bias, 0, TERMS_MAX - 1, &all);
    for (int by_heads = 1; by_heads >= 0 && all.count > 1 && !g->failure; by_heads--) {
        *out = (bias_parts){0};
        for (int i = 0; i < all.count && !g->failure; i++) {
            node *term = compact(g, all.items[i]);
            bool masks = by_heads ? repeats_along(all.items[i], HEADS) : !repeats_along(all.items[i], BATCH);
            node **sum = masks ? &out->mask : &out->table;
            *sum = *sum ? ir_binary(g, OP_ADD, *sum, term) : term;
        }
        if (are_smaller(out, node_unbroadcast(bias)))
            return true;
    }
    return false;
}

/* The bias under its views and casts, with each of a `where`'s operands brought up through them. */
static bool list_choices(graph *g, node *n, int depth, node **operands) {
    if (node_applies(n, OP_WHERE)) {
        memcpy(operands, n->inputs, 3 * sizeof(node *));
        return true;
    }
    if (depth == DEPTH_MAX || !passes_terms(n) || !list_choices(g, n->inputs[0], depth + 1, operands))
        return false;
    for (int i = match_upcast(n); i < 3; i++)
        operands[i] = ir_rebuild(g, n, &operands[i]);
    return !g->failure;
}

/* A table with some keys filled in, as `masked_fill` does. */
static bool split_fill(graph *g, node *bias, bias_parts *out) {
    node *operands[3];
    double fill;
    if (!list_choices(g, bias, 0, operands))
        return false;
    bool keeps = match_number(operands[2], &fill);
    if ((!keeps && !match_number(operands[1], &fill)) || !(fill < 0) || match_number(operands[2 - keeps], &(double){0}))
        return false;
    node *zero = ir_float(g, bias->type, 0), *filled = ir_float(g, bias->type, fill);
    *out = (bias_parts){compact(g, operands[2 - keeps]),
                        ir_where(g, compact(g, operands[0]), keeps ? zero : filled, keeps ? filled : zero), true};
    return out->table && out->mask && out->table->shape.dims[HEADS] > out->mask->shape.dims[HEADS];
}

/* What holds all of the table's values and is cheap to bound, or NULL: a constant, or the few weights that it is looked
 * up in. Each run bounds those, which is worth while only beside a mask that each run makes. */
static node *table_values(const bias_parts *parts) {
    node *n = parts->table;
    if (!n || n->constant)
        return n;
    while (passes_terms(n))
        n = n->inputs[0];
    if (!node_is(n, PRIMITIVE_GATHER) || !n->inputs[0]->fixed || parts->mask->fixed)
        return NULL;
    for (n = n->inputs[0]; passes_terms(n) && !node_is(n, PRIMITIVE_SLICE);)
        n = n->inputs[0];
    return node_elements(n) <= BOUNDED_ELEMENTS_MAX ? n : NULL;
}

/* Where the mask leaves a key no weight. A finite one does so only beside a key of the same row that is sure to be
 * seen, since a row that is masked throughout weighs its keys evenly. */
static node *hidden_keys(graph *g, const bias_parts *parts, bool causal) {
    node *mask = ir_cast(g, parts->mask, INGOT_FLOAT32), *hidden = ir_with(g, OP_EQUAL, mask, -INFINITY);
    node *values = table_values(parts);
    if (causal || parts->mask->shape.dims[KEYS] <= MASK_TILE || (parts->table && !values))
        return hidden;
    node *depth = ir_binary(g, OP_SUB, mask, ir_reduce(g, mask, 1u << KEYS, REDUCE_MAX));
    node *far_below = ir_with(g, OP_LESS, depth, MASKING_SCORE * 0.99);
    if (values) {
        node *largest = ir_reduce(g, ir_unary(g, OP_ABS, values), (1u << values->shape.rank) - 1, REDUCE_MAX);
        largest = ir_reshape(g, largest, SHAPE(1, 1, 1, 1));
        far_below = ir_binary(g, OP_AND, far_below, ir_with(g, OP_LESS, largest, MODEST_BIAS));
    }
    return ir_binary(g, OP_OR, hidden, far_below);
}

/* The tiles as primitive.h has them. One sum counts both the elements that are seen and those that are not zero. */
static node *summarise(graph *g, const bias_parts *parts, bool causal) {
    enum { SEEN = 1, NOT_ZERO = 2 * MASK_TILE * MASK_TILE };
    node *none = ir_integer(g, INGOT_INT32, 0);
    node *counts =
        ir_binary(g, OP_ADD, ir_where(g, hidden_keys(g, parts, causal), none, ir_integer(g, INGOT_INT32, SEEN)),
                  ir_where(g, ir_with(g, OP_EQUAL, parts->mask, 0), none, ir_integer(g, INGOT_INT32, NOT_ZERO)));
    const int64_t *dims = parts->mask->shape.dims;
    int64_t down = ceil_div(dims[QUERIES], MASK_TILE), across = ceil_div(dims[KEYS], MASK_TILE);
    int64_t rows = min_i64(dims[QUERIES], MASK_TILE), columns = min_i64(dims[KEYS], MASK_TILE);
    counts = ir_pad(g, counts, none, (int64_t[]){0, 0, 0, 0},
                    (int64_t[]){0, 0, down * rows - dims[QUERIES], across * columns - dims[KEYS]});
    counts = ir_reshape(g, counts, SHAPE(dims[BATCH], dims[HEADS], down, rows, across, columns));
    counts = ir_reduce(g, counts, 1u << 3 | 1u << 5, REDUCE_SUM);
    node *seen = ir_binary(g, OP_AND, counts, ir_integer(g, INGOT_INT32, NOT_ZERO - 1));
    node *kinds = ir_where(g, ir_binary(g, OP_EQUAL, seen, none), ir_integer(g, INGOT_INT32, MASK_TILE_HIDDEN), none);
    kinds = ir_where(g, ir_binary(g, OP_EQUAL, seen, counts), ir_integer(g, INGOT_INT32, MASK_TILE_ZERO), kinds);
    return ir_reshape(g, kinds, SHAPE(dims[BATCH], dims[HEADS], down, across));
}

/* A summary that each run computes costs a few launches, which a short attention would not win back. */
static bool is_worth_summarising(const pass_options *options, const node *attention, const node *mask) {
    const int64_t *scores = attention->inputs[ATTENTION_BIAS]->shape.dims;
    return dtype_is_half(precision_working_type(options, attention)) && mask->shape.dims[HEADS] == 1 &&
           mask->shape.dims[KEYS] > 1 && scores[QUERIES] > MASK_TILE && scores[KEYS] >= SUMMARISED_KEYS_MIN;
}

/* A table that is looked up in weights, as relative positions are, is read in each layer and can outgrow the cache. It
 * is then stored in the working type, as other weights are. */
static node *narrowed(const rewriting *r, const node *attention, node *bias) {
    const dtype working = precision_working_type(r->options, attention);
    const node *source = bias;
    while (source && source->op->traits & PRIMITIVE_IS_VIEW)
        source = source->inputs[0];
    if (!node_is(source, PRIMITIVE_GATHER) || !bias->constant || bias->type != INGOT_FLOAT32 ||
        !dtype_is_half(working) || node_elements(bias) < NARROWED_ELEMENTS_MIN)
        return bias;
    return ir_cast(r->g, bias, working);
}

/* Borrowed weights without the cast that widened them, so that they are read where they lie. */
static node *unwidened(graph *g, node *n, int depth) {
    if (!n || !node_is_borrowed(n) || depth == DEPTH_MAX || !passes_terms(n))
        return n;
    node *source = unwidened(g, n->inputs[0], depth + 1);
    return match_upcast(n) ? source : ir_rebuild(g, n, &source);
}

static node *separate_mask(rewriting *r, node *n) {
    if (!node_is(n, PRIMITIVE_ATTENTION) || n->input_count != ATTENTION_BIAS + 1 ||
        !r->options->target.attention_masks || n->inputs[ATTENTION_BIAS]->type == INGOT_FLOAT64)
        return NULL;
    graph *g = r->g;
    node *bias = n->inputs[ATTENTION_BIAS];
    bias_parts parts;
    if (!split_sum(g, bias, &parts) && !split_fill(g, bias, &parts)) {
        parts = (bias_parts){.mask = compact(g, bias)};
        if (!parts.mask || !is_worth_summarising(r->options, n, parts.mask))
            return NULL;
    }
    attention_attributes how = n->attributes->attention;
    how.mask_replaces = parts.mask_replaces;
    node *operands[ATTENTION_OPERANDS_MAX] = {n->inputs[0], n->inputs[1], n->inputs[2], narrowed(r, n, parts.table)};
    int count = ATTENTION_BIAS + (parts.table != NULL);
    operands[count++] = unwidened(g, parts.mask, 0);
    operands[count++] = summarise(g, &parts, how.causal);
    return ir_masked_attention(g, operands, count, &how);
}

const rewrite_pass attention_masks_pass = {.rule = separate_mask};
