/* Recognises attention: a product of a softmax, whose operand is another product under any scales, masks, casts
 * transposes and regroupings of the rows. */
#include <math.h>

#include "passes/match.h"

enum { CHAIN_MAX = 12, SEARCH_VISITS_MAX = 64, OPERAND_DEPTH_MAX = 6, HEAD_WIDTH_MAX = 256 };

/* A bias this low swallows any real score that is added to it in fp32. */
#define SWALLOWING_BIAS (-1e30)

typedef struct attention {
    graph *g;
    node *softmax, *product;
    const int *permutation; /* that the weights go through after the softmax, or NULL */
    node *chain[CHAIN_MAX]; /* from the softmax's operand down to just above `product` */
    int chain_count, visits;
    node *terms[CHAIN_MAX]; /* of the bias, in fp32 */
    int term_count;
    attention_attributes how;
} attention;

/* The last mask that was examined, as layers share theirs. */
typedef struct known_mask {
    const node *term;
    bool causal;
    int64_t offset;
    double masked;
} known_mask;

static bool same_matrices(const shape *a, const shape *b) {
    return a->rank >= 2 && b->rank >= 2 && !memcmp(a->dims + a->rank - 2, b->dims + b->rank - 2, 2 * sizeof *a->dims);
}

static bool regroups_batches(const node *n) {
    return node_is(n, PRIMITIVE_RESHAPE) && same_matrices(&n->shape, &n->inputs[0]->shape);
}

static bool keeps_rows(const node *n) {
    const shape *from = node_is(n, PRIMITIVE_RESHAPE) ? &n->inputs[0]->shape : NULL;
    return from && from->rank && n->shape.rank && from->dims[from->rank - 1] == n->shape.dims[n->shape.rank - 1];
}

/* The p of where(isnan(p), 0, p). */
static node *nan_guarded(const node *n) {
    bool matches = node_applies(n, OP_WHERE) && node_applies(n->inputs[0], OP_ISNAN) && node_equals(n->inputs[1], 0);
    return matches && n->inputs[0]->inputs[0] == n->inputs[2] ? n->inputs[2] : NULL;
}

/* Weights that something else reads too must be stored anyway, so they are not matched. */
static bool find_softmax(const rewriting *r, attention *a, node *weights) {
    bool guarded = false;
    for (int i = 0; i < CHAIN_MAX && weights && (guarded || !rewrite_is_shared(r, weights)); i++) {
        int last = weights->shape.rank - 1;
        if (node_is(weights, PRIMITIVE_SOFTMAX)) {
            a->softmax = weights;
            return !weights->attributes->softmax.logarithm &&
                   weights->attributes->softmax.axes == 1u << (a->permutation ? a->permutation[last] : last);
        }
        bool moves = !a->permutation && (keeps_rows(weights) || node_is(weights, PRIMITIVE_TRANSPOSE));
        if (moves && node_is(weights, PRIMITIVE_TRANSPOSE))
            a->permutation = weights->attributes->transpose.permutation;
        a->how.zero_masked |= guarded = nan_guarded(weights) != NULL;
        weights = moves || match_float_cast(weights) ? weights->inputs[0] : nan_guarded(weights);
    }
    return false;
}

static bool is_masking_number(const node *n) {
    double value;
    return match_number(n, &value) && value <= MASKING_SCORE * 0.99; /* bf16 rounds -1e4 up */
}

/* The constant by which `n` multiplies each whole matrix of a product, as cosine attention does for each head. Wider
 * heads than fused kernels take are attention across channels, which is better left as products. */
static node *head_scales(const node *n) {
    if (!node_applies(n, OP_MUL) || !node_is(n->inputs[0], PRIMITIVE_MATMUL) || !n->inputs[1]->fixed)
        return NULL;
    double number;
    node *scales = node_unbroadcast(n->inputs[1]);
    int last = n->shape.rank - 1;
    bool matches = scales->shape.dims[last] == 1 && scales->shape.dims[last - 1] == 1 && !match_number(scales, &number);
    return matches && n->inputs[0]->inputs[0]->shape.dims[last] <= HEAD_WIDTH_MAX ? scales : NULL;
}

/* Whether the scores may come through this input of `n`. */
static bool carries_scores(const node *n, int input) {
    double scale = 1;
    if (node_applies(n, OP_WHERE))
        return input && is_masking_number(n->inputs[3 - input]);
    return node_applies(n, OP_ADD) || (input == 0 && (node_applies(n, OP_SUB) || keeps_rows(n) || match_float_cast(n) ||
                                                      head_scales(n) || (match_scale(n, &scale) && scale > 0)));
}

/* Transposes below any regrouping of the batches, where it is likely to undo another transpose. */
static node *transpose_matrices(graph *g, node *n) {
    if (!n)
        return NULL;
    shape to = n->shape;
    to.dims[to.rank - 1] = n->shape.dims[to.rank - 2];
    to.dims[to.rank - 2] = n->shape.dims[to.rank - 1];
    n = regroups_batches(n) ? n->inputs[0] : n;
    return ir_reshape(g, ir_move_axis(g, n, n->shape.rank - 1, n->shape.rank - 2), to);
}

static bool swaps_matrix_axes(const node *n) {
    int rank = n->shape.rank;
    bool swaps = node_is(n, PRIMITIVE_TRANSPOSE);
    for (int axis = 0; swaps && axis < rank - 2; axis++)
        swaps = n->attributes->transpose.permutation[axis] == axis;
    return swaps;
}

/* Transposes the scores at their source, where that undoes an Einsum's own transpose or swaps the product's operands.
 */
static node *permuted_scores(attention *a, node *n, const int *permutation) {
    graph *g = a->g;
    if (node_is(n, PRIMITIVE_ELEMENTWISE) && !n->fixed && ++a->visits <= CHAIN_MAX) {
        node *inputs[3];
        for (int i = 0; i < n->input_count; i++)
            inputs[i] = carries_scores(n, i) ? permuted_scores(a, n->inputs[i], permutation)
                                             : ir_transpose(g, n->inputs[i], permutation);
        return ir_rebuild(g, n, inputs);
    }
    n = ir_transpose(g, n, permutation);
    if (!n || !swaps_matrix_axes(n) || !node_is_unquantized(n->inputs[0], PRIMITIVE_MATMUL))
        return n;
    node *const *operands = n->inputs[0]->inputs;
    return ir_matmul(g, transpose_matrices(g, operands[1]), transpose_matrices(g, operands[0]));
}

static bool find_product(attention *a, node *n) {
    if (node_is_unquantized(n, PRIMITIVE_MATMUL)) {
        a->product = n;
        return true;
    }
    if (n->fixed || a->chain_count == CHAIN_MAX || ++a->visits > SEARCH_VISITS_MAX)
        return false;
    a->chain[a->chain_count++] = n;
    for (int i = 0; i < n->input_count; i++)
        if (carries_scores(n, i) && find_product(a, n->inputs[i]))
            return true;
    a->chain_count--;
    return false;
}

/* NULL if there is no term. */
static node *take_bias(attention *a) {
    node *sum = a->term_count ? a->terms[0] : NULL;
    for (int i = 1; i < a->term_count; i++)
        sum = ir_binary(a->g, OP_ADD, sum, a->terms[i]);
    a->term_count = 0;
    return sum;
}

/* A `where` replaces scores, but a bias only adds to them. The two agree if the bias swallows the score; a milder fill
 * can be lowered to one that does only if nothing is done to the scores afterwards. */
static bool add_fill(attention *a, int link, const node *scores) {
    const node *where = a->chain[link];
    bool keeps = where->inputs[1] == scores;
    double fill = 0;
    match_number(where->inputs[1 + keeps], &fill);
    for (int i = 0; i < link && fill > SWALLOWING_BIAS; i++)
        if (!keeps_rows(a->chain[i]) && !match_float_cast(a->chain[i]))
            return false;
    node *kept = isinf(fill) || !a->term_count ? ir_float(a->g, INGOT_FLOAT32, 0) : take_bias(a);
    node *masked = ir_float(a->g, INGOT_FLOAT32, fmin(fill, SWALLOWING_BIAS));
    a->terms[a->term_count++] = ir_where(a->g, where->inputs[0], keeps ? kept : masked, keeps ? masked : kept);
    return true;
}

/* Restates the chain as scale * product + the sum of the terms. */
static bool read_chain(attention *a) {
    const node *scores = a->product;
    for (int link = a->chain_count - 1; link >= 0; scores = a->chain[link--]) {
        const node *n = a->chain[link];
        double scale = 1;
        match_scale(n, &scale);
        a->how.scale *= scale;
        for (int i = 0; i < a->term_count; i++)
            a->terms[i] = ir_reshape(a->g, ir_with(a->g, OP_MUL, a->terms[i], scale), n->shape);
        if (node_applies(n, OP_ADD) || node_applies(n, OP_SUB)) {
            node *term = ir_cast(a->g, n->inputs[n->inputs[0] == scores], INGOT_FLOAT32);
            a->terms[a->term_count++] = node_applies(n, OP_SUB) ? ir_unary(a->g, OP_NEG, term) : term;
        } else if (node_applies(n, OP_WHERE) && !add_fill(a, link, scores)) {
            return false;
        }
    }
    for (int i = 0; i < a->term_count && !same_matrices(&scores->shape, &a->product->shape); i++)
        a->terms[i] = ir_reshape(a->g, a->terms[i], a->product->shape);
    return !a->g->failure;
}

/* Drops terms of zeros, and turns one into the causal flag. A finite mask hides its keys only if some other key of the
 * row is sure to be seen. */
static void extract_causal(attention *a, known_mask *known) {
    int count = 0;
    for (int i = 0; i < a->term_count; i++) {
        node *term = a->terms[i];
        if (term->constant && known->term != term) {
            known->term = term;
            known->causal = match_causal_mask(term, &known->offset, &known->masked);
        }
        if (known->term == term && known->causal && !a->how.causal && known->offset >= 0 &&
            (known->masked == -INFINITY || (a->term_count == 1 && known->masked <= MASKING_SCORE * 0.99))) {
            a->how.causal = true;
            a->how.causal_offset = known->offset;
        } else if (!node_equals(term, 0) && !match_empty_mask(term)) {
            a->terms[count++] = term;
        }
    }
    a->term_count = count;
}

/* Whether `n` is a 16-bit value times an fp32 number, as PyTorch multiplies them. */
static bool scales_in_wider_type(const node *n) {
    double scale = 1;
    const node *wide = match_float_cast(n) ? match_scale(n->inputs[0], &scale) : NULL;
    return wide && scale > 0 && match_upcast(wide) && wide->inputs[0]->type == n->type;
}

/* An operand without the scales that lie among its views, nor the casts up from `type`. */
static node *bare_operand(attention *a, node *n, dtype type, int depth) {
    double scale = 1;
    if (depth == OPERAND_DEPTH_MAX)
        return n;
    if (scales_in_wider_type(n))
        return bare_operand(a, n->inputs[0], n->type, depth + 1);
    if ((match_scale(n, &scale) && scale > 0) || (match_upcast(n) && n->inputs[0]->type == type)) {
        a->how.scale *= scale;
        return bare_operand(a, n->inputs[0], type, depth + 1);
    }
    if (!node_is(n, PRIMITIVE_RESHAPE) && !node_is(n, PRIMITIVE_TRANSPOSE) && !node_is(n, PRIMITIVE_BROADCAST))
        return n;
    return ir_rebuild(a->g, n, (node *[]){bare_operand(a, n->inputs[0], type, depth + 1)});
}

/* Splits the batch axes into batch and heads as the model does, so that no operand needs a copy. */
static shape choose_heads(const attention *a, const node *q, node *k, const node *bias) {
    const shape *like = &a->product->shape;
    if (bias && bias->shape.rank == 4)
        like = &bias->shape;
    else if (like->rank != 4 && regroups_batches(q) && q->inputs[0]->shape.rank == 4)
        like = &q->inputs[0]->shape;
    int64_t batches = node_elements(q) / (q->shape.dims[q->shape.rank - 1] * q->shape.dims[q->shape.rank - 2]);
    int64_t heads = like->rank > 2 ? like->dims[like->rank - 3] : 1;
    if (like->rank > 4 && node_unbroadcast(k)->shape.dims[like->rank - 3] == 1)
        heads *= like->dims[like->rank - 4];
    return SHAPE(batches / heads, heads);
}

static node *with_heads(graph *g, node *n, const shape *heads) {
    if (!n)
        return NULL;
    const int64_t *matrix = n->shape.dims + n->shape.rank - 2;
    return ir_reshape(g, n, SHAPE(heads->dims[0], heads->dims[1], matrix[0], matrix[1]));
}

/* Keys or values [B, H, L, D] without the repeats that serve a group of heads. */
static node *distinct_heads(graph *g, node *n) {
    node *repeated = regroups_batches(n) ? n->inputs[0] : n;
    int axis = repeated->shape.rank - 3;
    if (axis < 0 || node_unbroadcast(repeated)->shape.dims[axis] > 1 || n->shape.dims[1] % repeated->shape.dims[axis])
        return n;
    shape heads = SHAPE(n->shape.dims[0], n->shape.dims[1] / repeated->shape.dims[axis]);
    return with_heads(g, ir_slice_axis(g, repeated, axis, 0, 1, 1), &heads);
}

static void share_heads(graph *g, node **k, node **v) {
    node *keys = *k ? distinct_heads(g, *k) : NULL, *values = *v ? distinct_heads(g, *v) : NULL;
    if (keys && values && keys->shape.dims[1] == values->shape.dims[1]) {
        *k = keys;
        *v = values;
    }
}

static node *build_attention(attention *a, node *v) {
    graph *g = a->g;
    /* PyTorch's tracer widens the values to meet an fp32 mask, though the scores have 16 bits. */
    if (match_upcast(v) && v->inputs[0]->type == a->product->type && dtype_is_half(a->product->type))
        v = v->inputs[0];
    node *q = bare_operand(a, a->product->inputs[0], v->type, 0), *bias = take_bias(a);
    node *k = transpose_matrices(g, bare_operand(a, a->product->inputs[1], v->type, 0));
    node *scales = a->chain_count ? head_scales(a->chain[a->chain_count - 1]) : NULL;
    if (scales && q)
        q = ir_binary(g, OP_MUL, q, ir_cast(g, scales, q->type));
    if (g->failure)
        return NULL;
    dtype type = q->type == v->type && k->type == v->type ? v->type : INGOT_FLOAT32;
    shape heads = choose_heads(a, q, k, bias);
    q = with_heads(g, q, &heads);
    k = with_heads(g, k, &heads);
    v = with_heads(g, v, &heads);
    share_heads(g, &k, &v);
    return ir_attention(g, ir_cast(g, q, type), ir_cast(g, k, type), ir_cast(g, v, type), bias != NULL,
                        with_heads(g, bias, &heads), &a->how);
}

/* What the Attention operator gave may still have repeated heads, or a causal mask as its bias. */
static node *simplify_attention(rewriting *r, const node *n) {
    attention a = {r->g, .terms = {n->inputs[n->input_count - 1]}, .term_count = n->input_count - 3,
                   .how = n->attributes->attention};
    node *k = n->inputs[1], *v = n->inputs[2];
    if (k->shape.dims[2] == 1 && !a.term_count && !a.how.causal && k->shape.dims[1] == n->shape.dims[1])
        return ir_broadcast(r->g, v, n->shape);
    share_heads(r->g, &k, &v);
    extract_causal(&a, r->state);
    return ir_attention(r->g, n->inputs[0], k, v, a.term_count > 0, a.terms[0], &a.how);
}

/* Whether the weights are a softmax over one key, which its builder spells x - x + 1, of scores with no mask. */
static bool weighs_one_key(node *weights) {
    weights = match_float_cast(weights) ? weights->inputs[0] : weights;
    weights = nan_guarded(weights) ? nan_guarded(weights) : weights;
    if (weights->shape.dims[weights->shape.rank - 1] > 1 || !node_applies(weights, OP_ADD) ||
        !node_equals(weights->inputs[1], 1))
        return false;
    node *zero = weights->inputs[0];
    if (!node_applies(zero, OP_SUB) || zero->inputs[0] != zero->inputs[1])
        return false;
    double scale = 1;
    node *scores = zero->inputs[0];
    for (int i = 0; i < CHAIN_MAX && (match_float_cast(scores) || match_scale(scores, &scale)); i++)
        scores = scores->inputs[0];
    return node_is(scores, PRIMITIVE_MATMUL);
}

static node *match_attention(rewriting *r, node *weights, node *v) {
    attention a = {r->g, .how = {.scale = 1}};
    if (!weights || !v || !find_softmax(r, &a, weights) || a.softmax->type == INGOT_FLOAT64)
        return NULL;
    node *scores = a.permutation ? permuted_scores(&a, a.softmax->inputs[0], a.permutation) : a.softmax->inputs[0];
    if (!scores || !find_product(&a, scores) || a.product->type == INGOT_FLOAT64 ||
        !same_matrices(&a.product->shape, &weights->shape) || !read_chain(&a))
        return NULL;
    extract_causal(&a, r->state);
    return build_attention(&a, v);
}

static node *recognise_attention(rewriting *r, node *n) {
    if (node_is(n, PRIMITIVE_ATTENTION))
        return simplify_attention(r, n);
    if (!node_is_unquantized(n, PRIMITIVE_MATMUL) || n->type == INGOT_FLOAT64)
        return NULL;
    graph *g = r->g;
    if (weighs_one_key(n->inputs[0]))
        return ir_broadcast(g, n->inputs[1], n->shape);
    node *found = match_attention(r, n->inputs[0], n->inputs[1]);
    if (found)
        return ir_reshape(g, ir_cast(g, found, n->type), n->shape);
    if (n->inputs[1]->fixed)
        return NULL;
    /* Channels-first code multiplies the values by the transposed weights. */
    found = match_attention(r, transpose_matrices(g, n->inputs[1]), transpose_matrices(g, n->inputs[0]));
    return found ? ir_reshape(g, transpose_matrices(g, ir_cast(g, found, n->type)), n->shape) : NULL;
}

static status remember_masks(rewriting *r) {
    TRY_ALLOC(r->state = ARENA_NEW(&r->scratch, known_mask, 1));
    return NULL;
}

const rewrite_pass recognise_attention_pass = {remember_masks, recognise_attention};
