/* Folds dequantising into the products that the target can take on 8-bit operands, with the scales after the sum, and
 * turns the quantised products that it cannot take into exact float ones. */
#include "passes/match.h"
#include "passes/symmetric_products.h"

enum {
    VIEWS_MAX = 8,
    /* So many products of up to 255 * 255 fit in int32. */
    DEPTH_MAX = 32768,
    /* Groups this narrow would leave most of a vector of filters empty. */
    NARROW_GROUP_MAX = 8,
    CHECKED_ZEROS_MAX = 256
};

/* (codes - zero) * scale. All three have one shape, and the zero has the codes' type. */
typedef struct quantized {
    node *codes, *scale, *zero;
} quantized;

/* A float zero point in the type of the codes, or NULL unless that type holds it. */
static node *zero_as_code(graph *g, node *zero, dtype type) {
    const node *source = node_unbroadcast(zero);
    bool holds = node_applies(source, OP_CAST) && source->inputs[0]->type == type;
    if (node_is(source, PRIMITIVE_CONSTANT) && node_elements(source) <= CHECKED_ZEROS_MAX) {
        holds = true;
        for (int64_t i = 0; i < node_elements(source); i++) {
            scalar value = scalar_load(source->type, source->attributes->constant.bytes, i);
            holds &= scalar_cast(scalar_cast(value, source->type, type), type, source->type).f == value.f;
        }
    }
    return holds ? ir_cast(g, zero, type) : NULL;
}

static bool match_dequantized(graph *g, node *n, int depth, quantized *out) {
    while (match_float_cast(n))
        n = n->inputs[0];
    if (n->op->traits & PRIMITIVE_IS_VIEW) {
        if (depth == VIEWS_MAX || !match_dequantized(g, n->inputs[0], depth + 1, out))
            return false;
        *out = (quantized){ir_rebuild(g, n, &out->codes), ir_rebuild(g, n, &out->scale), ir_rebuild(g, n, &out->zero)};
        return !graph_is_halted(g);
    }
    if (!node_applies(n, OP_DEQUANTIZE) || !node_applies(n->inputs[0], OP_CAST))
        return false;
    node *codes = n->inputs[0]->inputs[0], *zero = zero_as_code(g, n->inputs[2], codes->type);
    dtype held = dtype_is_float(codes->type) ? codes->type : dtype_computed(codes->type);
    if (zero)
        *out = (quantized){ir_cast(g, codes, held), n->inputs[1], ir_cast(g, zero, held)};
    return zero && !graph_is_halted(g);
}

/* `n` without its repeats, if it varies along no axes but these. */
static node *varying_along(node *n, axis_set axes) {
    n = node_unbroadcast(n);
    for (int axis = 0; axis < n->shape.rank; axis++)
        if (n->shape.dims[axis] > 1 && !(axes >> axis & 1))
            return NULL;
    return n;
}

static bool has_narrow_groups(const node *n) {
    if (!node_is(n, PRIMITIVE_CONV) || n->attributes->conv.groups == 1)
        return false;
    const int64_t *filters = n->inputs[1]->shape.dims;
    return filters[1] <= NARROW_GROUP_MAX && filters[0] / n->attributes->conv.groups <= NARROW_GROUP_MAX;
}

/* Whether the target would run `n` on these operands. */
static bool is_taken(const rewriting *r, const node *n, node *const *operands) {
    const target *device = &r->options->target;
    const node *left = operands[0], *right = operands[1];
    dtype_set types = DTYPE_BIT(left->type) | DTYPE_BIT(right->type);
    if ((device->quantized_types & types) != types || left->constant || !operands[3]->constant)
        return false;
    if (device->symmetric_products)
        return right->fixed && dtype_is_float(n->type) && symmetric_product_suits(r->g, n, operands);
    return right->constant && !has_narrow_groups(n);
}

static node *fold_operands(rewriting *r, node *n) {
    graph *g = r->g;
    const bool convolves = node_is(n, PRIMITIVE_CONV);
    const int last = n->shape.rank - 1, column = convolves ? 0 : last;
    quantized a, b;
    if (!match_dequantized(g, n->inputs[0], 0, &a) || !match_dequantized(g, n->inputs[1], 0, &b))
        return NULL;
    const int64_t columns = b.codes->shape.dims[column];
    node *a_zero = varying_along(a.zero, 0), *b_zero = varying_along(b.zero, 1u << column);
    node *a_scale = varying_along(a.scale, convolves ? 1 : ~(1u << last));
    node *b_scale = varying_along(b.scale, convolves ? 1 : ~(1u << (last - 1)));
    if (!a_zero || !b_zero || !a_scale || !b_scale ||
        (convolves ? node_elements(b.codes) / columns : a.codes->shape.dims[last]) > DEPTH_MAX)
        return NULL;
    node *operands[] = {a.codes, b.codes, a_zero, b_zero};
    if (!is_taken(r, n, operands))
        return NULL;
    node *sums = convolves ? ir_quantized_conv(g, operands, &n->attributes->conv, INGOT_FLOAT32)
                           : ir_quantized_matmul(g, operands, INGOT_FLOAT32);
    node *scale = ir_binary(g, OP_MUL, a_scale, convolves ? ir_move_axis(g, b_scale, 0, 1) : b_scale);
    return ir_scale(g, sums, scale, n->type);
}

/* Sums that are wanted only as floats need not be integers on the way. */
static node *fold_cast(rewriting *r, const node *cast) {
    node *sums = cast->inputs[0];
    if (cast->type != INGOT_FLOAT32 || !node_is_quantized_product(sums) || rewrite_is_shared(r, sums))
        return NULL;
    return node_is(sums, PRIMITIVE_CONV) ? ir_quantized_conv(r->g, sums->inputs, &sums->attributes->conv, cast->type)
                                         : ir_quantized_matmul(r->g, sums->inputs, cast->type);
}

static node *fold(rewriting *r, node *n) {
    if (!r->options->target.quantized_types)
        return NULL;
    if (node_applies(n, OP_CAST))
        return fold_cast(r, n);
    bool multiplies = node_is(n, PRIMITIVE_CONV) || node_is(n, PRIMITIVE_MATMUL);
    return multiplies && !node_is_quantized_product(n) && n->type != INGOT_FLOAT64 ? fold_operands(r, n) : NULL;
}

const rewrite_pass fold_quantized_pass = {.rule = fold};

static node *expand(rewriting *r, node *n) {
    graph *g = r->g;
    node **in = n->inputs;
    if (!node_is_quantized_product(n))
        return NULL;
    if (is_taken(r, n, in))
        return r->options->target.symmetric_products ? symmetric_product(g, n) : NULL;
    node *left = ir_centre(g, in[0], in[2]);
    if (node_is(n, PRIMITIVE_MATMUL))
        return ir_exact_matmul(g, left, ir_centre(g, in[1], in[3]), n->type);
    shape by_filter = {n->shape.rank};
    for (int axis = 0; axis < by_filter.rank; axis++)
        by_filter.dims[axis] = axis == 0 ? n->shape.dims[1] : 1;
    return ir_exact_conv(g, left, ir_centre(g, in[1], ir_reshape(g, in[3], by_filter)), &n->attributes->conv,
                         r->options->target.sums_groups_directly && n->attributes->conv.groups > 1, n->type);
}

const rewrite_pass expand_quantized_pass = {.rule = expand};
