/* Activations take the working type. A value stays in fp32 if 16 bits would overflow, or if a reader would magnify
 * their rounding. Three walks decide it: up the graph for what each value is, down for what its readers need, and up
 * again to choose. docs/compiler.md states the rule. */
#include "passes/precision.h"

/* A matmul that sums no more terms than the first mixes positions: it covers a detector's distribution over distances.
 * The second covers homogeneous coordinates, after align_products has padded them. */
enum { SHORT_SUM_MAX = 16, COORDINATES_MAX = 8 };

/* How far a value has come from the model's inputs. */
typedef enum provenance {
    FROM_INPUTS,   /* inputs, integers and constants, through no product */
    FROM_PRODUCTS, /* the same through products and arithmetic: a spectrum, a projection, a first layer's sums */
    FROM_LAYERS    /* an activation function or a norm has followed a product */
} provenance;

/* Why a value's readers need more than 16 bits of it. */
enum need {
    NEED_DECISION = 1 << 0, /* a comparison, a softmax or a sort tells near values apart */
    NEED_POSITION = 1 << 1, /* a sine, a rounding or an index sees its absolute error */
    NEED_RANGE = 1 << 2,    /* a logarithm sees its exponent */
};

typedef struct precision_facts {
    provenance provenance;
    bool is_power;      /* a square, or a sum, root or filtering of squares: it has twice an activation's exponent */
    bool is_normalised; /* a norm's result, perhaps scaled and shifted */

    unsigned needs;
    bool reaches_norm;   /* a layer or RMS norm reads it, directly or through sums, scales and moves */
    bool escapes_norms;  /* so does something else that would be stored in 16 bits */
    bool in_stream;      /* it is, or is a term of, a residual sum that only such norms read */
    bool has_other_user; /* than those that `wanted` speaks for */
    dtype wanted;        /* the type that its users would read it as */

    bool stays_fp32; /* for what it is, whoever reads it */
} precision_facts;

static bool is_narrowable(dtype type) {
    return type == INGOT_FLOAT32 || dtype_is_half(type);
}

dtype precision_type(precision asked, const target *device, dtype own) {
    switch (asked) {
    case PRECISION_DEFAULT: return own;
    case PRECISION_FP16: return INGOT_FLOAT16;
    case PRECISION_BF16: return INGOT_BFLOAT16;
    case PRECISION_ANY_HALF:
        return dtype_is_half(own)                                  ? own
               : device->product_types & DTYPE_BIT(INGOT_BFLOAT16) ? INGOT_BFLOAT16
                                                                   : INGOT_FLOAT16;
    case PRECISION_FP32:
    case PRECISION_TF32: break;
    }
    return INGOT_FLOAT32;
}

dtype precision_working_type(const pass_options *options, const node *n) {
    if (!is_narrowable(n->type))
        return n->type;
    dtype asked = precision_type(options->precision, &options->target, n->type);
    if (!(options->target.product_types & DTYPE_BIT(asked)))
        return INGOT_FLOAT32;
    return options->keeps_fp32 && n->origin && options->keeps_fp32(options->user, n->origin) ? INGOT_FLOAT32 : asked;
}

static bool only_moves(const node *n) {
    return n->op->traits & PRIMITIVE_IS_VIEW || node_is(n, PRIMITIVE_PAD) || node_is(n, PRIMITIVE_CONCAT) ||
           node_is(n, PRIMITIVE_GATHER);
}

static bool is_linear_product(const node *n) {
    return node_is(n, PRIMITIVE_CONV) || node_is(n, PRIMITIVE_MATMUL);
}

static bool applies_any(const node *n, const elementwise_op *ops, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (node_applies(n, ops[i]))
            return true;
    return false;
}

#define APPLIES_ANY(n, ...) applies_any(n, (elementwise_op[]){__VA_ARGS__}, COUNT_OF(((elementwise_op[]){__VA_ARGS__})))

/* Whether the result grows in step with the operands: sums, scales, clamps and moves. */
static bool carries_magnitude(const node *n) {
    return only_moves(n) || node_is(n, PRIMITIVE_REDUCE) ||
           APPLIES_ANY(n, OP_CAST, OP_NEG, OP_ADD, OP_SUB, OP_MUL, OP_DIV, OP_MIN, OP_MAX, OP_WHERE, OP_DEQUANTIZE,
                       OP_SCALE);
}

/* ---- What a value is ---- */

static bool is_activation_function(const node *n) {
    if (node_is(n, PRIMITIVE_ELEMENTWISE))
        return !APPLIES_ANY(n, OP_CAST, OP_NEG, OP_ABS, OP_SQRT, OP_POW, OP_ADD, OP_SUB, OP_MUL, OP_DIV, OP_DEQUANTIZE,
                            OP_SCALE);
    return node_is(n, PRIMITIVE_NORM) || node_is(n, PRIMITIVE_SOFTMAX) || node_is(n, PRIMITIVE_RECURRENT);
}

static provenance provenance_of(const node *n, const precision_facts *facts) {
    if (node_applies(n, OP_SATURATE) || node_is(n, PRIMITIVE_QUANTIZE_ROWS))
        return n->fixed ? FROM_INPUTS : FROM_LAYERS;
    if (n->fixed || !dtype_is_float(n->type))
        return FROM_INPUTS;
    provenance latest = is_linear_product(n) ? FROM_PRODUCTS : FROM_INPUTS;
    for (int i = 0; i < n->input_count; i++)
        latest = facts[n->inputs[i]->id].provenance > latest ? facts[n->inputs[i]->id].provenance : latest;
    return node_is(n, PRIMITIVE_ATTENTION) || (latest && is_activation_function(n)) ? FROM_LAYERS : latest;
}

static bool is_power(const node *n, const precision_facts *facts) {
    if (node_applies(n, OP_MUL) && n->inputs[0] == n->inputs[1])
        return true;
    bool any = false, all = true;
    for (int i = 0; i < n->input_count; i++) {
        const node *input = n->inputs[i];
        any |= facts[input->id].is_power;
        all &= facts[input->id].is_power || input->fixed || !dtype_is_float(input->type);
    }
    return any && all && (carries_magnitude(n) || is_linear_product(n) || node_applies(n, OP_SQRT));
}

static bool is_normalised(const node *n, const precision_facts *facts) {
    bool keeps_first = n->input_count && (n->input_count == 1 || n->inputs[1]->fixed);
    return node_is(n, PRIMITIVE_NORM) || (keeps_first && carries_magnitude(n) && facts[n->inputs[0]->id].is_normalised);
}

/* Whether a reduction's result is an activation like any other: an extreme, or a pool over sliding windows. */
static bool is_pooling(const node *reduction) {
    reduce_kind kind = reduction->attributes->reduce.kind;
    const node *x = reduction->inputs[0];
    while (x->op->traits & PRIMITIVE_IS_VIEW && !node_is(x, PRIMITIVE_WINDOW))
        x = x->inputs[0];
    return kind == REDUCE_MAX || kind == REDUCE_MIN || (kind == REDUCE_MEAN && node_is(x, PRIMITIVE_WINDOW));
}

static bool accumulates(const node *n) {
    return node_is(n, PRIMITIVE_SCAN) || (node_is(n, PRIMITIVE_REDUCE) && !is_pooling(n));
}

static bool multiplies_activations(const node *n) {
    return node_is(n, PRIMITIVE_MATMUL) && !n->inputs[0]->fixed && !n->inputs[1]->fixed;
}

/* Whether the value is a sum that grows with the data's size, with no weights or divisor to hold it down. */
static bool is_total(const node *n) {
    while (only_moves(n) || node_applies(n, OP_CAST))
        n = n->inputs[0];
    return multiplies_activations(n) || (node_is(n, PRIMITIVE_REDUCE) && n->attributes->reduce.kind == REDUCE_SUM);
}

/* As in linear attention, whose numerator and denominator both pass 65,504 at ordinary sizes. */
static bool multiplies_total(const pass_options *options, const node *n) {
    return multiplies_activations(n) && precision_working_type(options, n) == INGOT_FLOAT16 &&
           (is_total(n->inputs[0]) || is_total(n->inputs[1]));
}

/* A sum that can grow from layer to layer. One that adds to a norm's result starts afresh in each. */
static bool is_residual_sum(const node *n, const precision_facts *facts) {
    bool grows = APPLIES_ANY(n, OP_ADD, OP_SUB);
    for (int i = 0; grows && i < 2; i++)
        grows = !n->inputs[i]->fixed && !facts[n->inputs[i]->id].is_normalised;
    return grows;
}

/* ---- What its readers need ---- */

/* Whether a matmul takes a few coordinates to a few, as a pose or a camera does. */
static bool changes_coordinates(const node *n) {
    const int64_t *left = n->inputs[0]->shape.dims + n->shape.rank - 2, *result = n->shape.dims + n->shape.rank - 2;
    return left[1] <= COORDINATES_MAX &&
           (result[1] <= COORDINATES_MAX || (result[0] <= COORDINATES_MAX && !n->inputs[1]->fixed));
}

/* Whether a product makes positions or a spectrum, and not a layer's activations. */
static bool needs_exact_product(const node *n, const precision_facts *facts) {
    if (!is_linear_product(n) || !is_narrowable(n->type) || node_is_quantized_product(n))
        return false;
    const precision_facts *own = &facts[n->id];
    bool precedes_layers = own->provenance < FROM_LAYERS;
    if ((precedes_layers && own->needs & NEED_POSITION) ||
        ((precedes_layers || own->is_power) && own->needs & NEED_RANGE))
        return true;
    return node_is(n, PRIMITIVE_MATMUL) &&
           ((own->needs && n->inputs[0]->shape.dims[n->shape.rank - 1] <= SHORT_SUM_MAX) ||
            (precedes_layers && changes_coordinates(n)));
}

static unsigned elementwise_needs(const node *n, int input, const precision_facts *facts) {
    unsigned traits = elementwise_rows[n->attributes->elementwise.op].traits, needs = facts[n->id].needs;
    if (APPLIES_ANY(n, OP_EXP, OP_EXPM1, OP_SIGMOID, OP_SOFTPLUS))
        needs &= ~(unsigned)NEED_RANGE; /* the logarithm undoes these */
    if (node_applies(n, OP_LOG) || (node_applies(n, OP_POW) && facts[n->inputs[input]->id].is_power))
        return needs | NEED_RANGE;
    if (node_applies(n, OP_CAST) && !dtype_is_float(n->type))
        return n->type == INGOT_BOOL ? NEED_DECISION : NEED_POSITION;
    if (traits & ELEMENTWISE_SENSITIVE)
        return needs | (traits & ELEMENTWISE_TESTS || node_applies(n, OP_SIGN) ? NEED_DECISION : NEED_POSITION);
    return needs;
}

/* What the node needs of this input, its own readers' needs included where they pass through it. */
static unsigned needs_of_input(const node *n, int input, const precision_facts *facts) {
    unsigned needs = facts[n->id].needs, beyond_decisions = needs & ~(unsigned)NEED_DECISION;
    switch (n->op->id) {
    case PRIMITIVE_ELEMENTWISE: return elementwise_needs(n, input, facts);
    case PRIMITIVE_REDUCE: return n->type != n->inputs[0]->type ? NEED_DECISION : beyond_decisions;
    case PRIMITIVE_SCAN:
    case PRIMITIVE_SCATTER: return beyond_decisions;
    case PRIMITIVE_ATTENTION: return input >= ATTENTION_BIAS ? NEED_DECISION : 0;
    case PRIMITIVE_SOFTMAX:
    case PRIMITIVE_SORT: return NEED_DECISION;
    case PRIMITIVE_HOST: return NEED_POSITION;
    case PRIMITIVE_CONV:
    case PRIMITIVE_MATMUL:
        if (n->exact)
            return needs | NEED_DECISION;
        return facts[n->id].stays_fp32 && is_total(n->inputs[input]) ? NEED_DECISION : 0;
    case PRIMITIVE_SUPPRESS: return NEED_POSITION;
    case PRIMITIVE_ROI_ALIGN: return input ? NEED_POSITION : 0;
    case PRIMITIVE_FOURIER: return beyond_decisions | NEED_DECISION;
    case PRIMITIVE_LOOP:
    case PRIMITIVE_CUSTOM: return NEED_DECISION; /* they may do anything */
    default: return only_moves(n) ? needs : 0;
    }
}

/* A layer or RMS norm. A convolutional network's group norms are left out: its stream also passes through resampling
 * convolutions, so fp32 at the last resolution alone would save nothing, and cost the most. */
static bool normalises_tokens(const node *n) {
    if (!node_is(n, PRIMITIVE_NORM))
        return false;
    axis_set axes = n->attributes->norm.axes;
    const node *x = n->inputs[0];
    while (node_applies(x, OP_CAST))
        x = x->inputs[0];
    const shape *rows = &x->shape, *before = node_is(x, PRIMITIVE_RESHAPE) ? &x->inputs[0]->shape : rows;
    return !(axes & (axes - 1)) && before->rank && rows->dims[rows->rank - 1] <= before->dims[before->rank - 1];
}

/* The type that a node would convert this input to in any case, or INGOT_DTYPE_NONE. */
static dtype reads_as(const node *n, int input, const precision_facts *facts) {
    if (n->op->traits & PRIMITIVE_IS_PRODUCT)
        return input >= ATTENTION_BIAS ? INGOT_DTYPE_NONE : n->operand;
    if (n->op->traits & PRIMITIVE_IS_DENSE)
        return n->inputs[input]->type;
    if (node_applies(n, OP_CAST) && dtype_is_half(n->type) && n->inputs[0]->type == INGOT_FLOAT32)
        return n->type;
    if (accumulates(n) && node_is(n->inputs[input], PRIMITIVE_ELEMENTWISE))
        return INGOT_FLOAT32;
    return only_moves(n) && !facts->has_other_user ? facts->wanted : INGOT_DTYPE_NONE;
}

static void tell_inputs(const node *n, precision_facts *facts) {
    const precision_facts *own = &facts[n->id];
    bool is_norm = normalises_tokens(n), passes_on = carries_magnitude(n);
    for (int i = 0; i < n->input_count; i++) {
        if (!dtype_is_float(n->inputs[i]->type))
            continue;
        precision_facts *input = &facts[n->inputs[i]->id];
        dtype wanted = reads_as(n, i, own);
        input->needs |= needs_of_input(n, i, facts);
        input->reaches_norm |= is_norm || (passes_on && own->reaches_norm);
        input->escapes_norms |= dtype_is_float(n->type) && (passes_on ? own->escapes_norms : !is_norm);
        input->in_stream |= passes_on && own->in_stream;
        input->has_other_user |= !wanted || (input->wanted && input->wanted != wanted);
        input->wanted = wanted;
    }
}

static void settle_needs(const pass_options *options, node *n, precision_facts *facts) {
    precision_facts *own = &facts[n->id];
    n->exact = needs_exact_product(n, facts);
    own->stays_fp32 = n->exact || multiplies_total(options, n);
    n->operand = own->stays_fp32 ? INGOT_FLOAT32 : precision_working_type(options, n);
    own->in_stream = !own->escapes_norms && own->reaches_norm && n->operand == INGOT_FLOAT16 &&
                     (own->in_stream || is_residual_sum(n, facts));
    tell_inputs(n, facts);
}

/* ---- The choice ---- */

/* Whether it comes from nothing but integers, constants, statistics and fp32 products: a mask or a coordinate. */
static bool is_derived(const node *n, const precision_facts *facts) {
    if (!dtype_is_float(n->type) || n->fixed || accumulates(n) || node_is(n, PRIMITIVE_FOURIER) ||
        (node_is(n, PRIMITIVE_RESULT) && node_is(n->inputs[0], PRIMITIVE_QUANTIZE_ROWS)))
        return true;
    bool derived = n->input_count && !(n->op->traits & PRIMITIVE_IS_PRODUCT);
    for (int i = 0; derived && i < n->input_count; i++)
        derived = facts[n->inputs[i]->id].stays_fp32;
    return derived;
}

/* Whether it lies between a residual stream and the norm that reads it. */
static bool follows_stream(const node *n, const precision_facts *facts) {
    bool follows = false;
    for (int i = 0; i < n->input_count; i++)
        follows |= facts[n->inputs[i]->id].in_stream;
    return follows && carries_magnitude(n) && !facts[n->id].escapes_norms;
}

/* The 16-bit type that holds the node's every value exactly, or INGOT_DTYPE_NONE. */
static dtype exact_half(const node *n) {
    bool casts = node_applies(n, OP_CAST);
    if (casts && dtype_is_half(n->type))
        return n->type;
    if (!(casts || only_moves(n)) || !dtype_is_half(n->inputs[0]->storage))
        return INGOT_DTYPE_NONE;
    for (int i = 1; i < n->input_count && !node_is(n, PRIMITIVE_GATHER); i++)
        if (n->inputs[i]->storage != n->inputs[0]->storage && !node_equals(n->inputs[i], 0))
            return INGOT_DTYPE_NONE;
    return n->inputs[0]->storage;
}

static dtype choose_storage(const pass_options *options, const node *n, const precision_facts *facts) {
    if (!n->input_count || !is_narrowable(n->type) || n->op->traits & PRIMITIVE_IS_DENSE)
        return n->type;
    if (!options->target.stores_half || node_is_quantized_product(n)) /* sums that are not yet scaled */
        return INGOT_FLOAT32;
    if (facts->wanted && !facts->has_other_user)
        return facts->wanted;
    if (n->op->traits & PRIMITIVE_IS_VIEW)
        return n->inputs[0]->storage;
    bool wide = facts->needs || facts->stays_fp32 || facts->in_stream;
    dtype exact = exact_half(n);
    if (exact && (wide || !dtype_is_half(n->operand)))
        return exact;
    return wide ? INGOT_FLOAT32 : n->operand;
}

static status assign(graph *g, node *const *roots, size_t root_count, const pass_options *options, arena *scratch) {
    node_list order;
    TRY(graph_order_kept(g, roots, root_count, &order));
    precision_facts *facts = ARENA_NEW(scratch, precision_facts, g->node_count);
    TRY_ALLOC(facts);
    for (size_t i = 0; i < order.count; i++) {
        const node *n = node_list_walk(&order, i, 1);
        facts[n->id] = (precision_facts){provenance_of(n, facts), is_power(n, facts), is_normalised(n, facts)};
    }
    for (size_t i = 0; i < root_count; i++)
        facts[roots[i]->id].has_other_user = true;
    for (size_t i = order.count; i-- > 0;)
        settle_needs(options, node_list_walk(&order, i, -1), facts);
    for (size_t i = 0; i < order.count; i++) {
        node *n = node_list_walk(&order, i, 1);
        facts[n->id].stays_fp32 |= is_derived(n, facts);
        facts[n->id].in_stream |= follows_stream(n, facts);
        n->storage = choose_storage(options, n, &facts[n->id]);
    }
    return NULL;
}

status precision_assign(graph *g, node *const *roots, size_t root_count, const pass_options *options) {
    arena scratch = {.allocator = g->arena.allocator};
    status failure = assign(g, roots, root_count, options, &scratch);
    arena_release(&scratch);
    return failure;
}
