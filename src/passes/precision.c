/* Activations take the working type. The exceptions stay in fp32, where 16 bits would overflow or be magnified:
 * what comes only from integers, constants and reductions, and what feeds a sensitive operation. docs/compiler.md has
 * the whole rule. */
#include "passes/precision.h"

typedef struct precision_facts {
    bool sensitive;      /* a later operation magnifies its rounding */
    bool derived;        /* from nothing but integers, constants and reductions */
    bool wide;           /* a product that outgrows the working type */
    bool has_other_user; /* than those that `wanted` speaks for */
    dtype wanted;        /* the type that its users would read it as */
} precision_facts;

static bool is_narrowable(dtype type) {
    return type == INGOT_FLOAT32 || dtype_is_half(type);
}

dtype precision_working_type(const pass_options *options, const node *n) {
    if (!is_narrowable(n->type))
        return n->type;
    dtype asked = options->precision == PRECISION_DEFAULT ? n->type
                  : options->precision == PRECISION_FP16  ? INGOT_FLOAT16
                  : options->precision == PRECISION_BF16  ? INGOT_BFLOAT16
                                                          : INGOT_FLOAT32;
    if (asked == INGOT_FLOAT32 || !options->stores_half)
        return INGOT_FLOAT32;
    return options->keeps_fp32 && n->origin && options->keeps_fp32(options->user, n->origin) ? INGOT_FLOAT32 : asked;
}

static bool only_moves(const node *n) {
    return n->op->traits & PRIMITIVE_IS_VIEW || node_is(n, PRIMITIVE_PAD) || node_is(n, PRIMITIVE_CONCAT) ||
           node_is(n, PRIMITIVE_GATHER);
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
    return node_is(n, PRIMITIVE_MATMUL) && !n->inputs[0]->constant && !n->inputs[1]->constant;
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

static bool magnifies(const node *n, int input, bool sensitive) {
    switch (n->op->id) {
    case PRIMITIVE_ELEMENTWISE:
        return sensitive || elementwise_rows[n->attributes->elementwise.op].traits & ELEMENTWISE_SENSITIVE ||
               (node_applies(n, OP_CAST) && !dtype_is_float(n->type));
    case PRIMITIVE_REDUCE: return n->type != n->inputs[0]->type;
    case PRIMITIVE_ATTENTION: return input == 3;
    case PRIMITIVE_SOFTMAX:
    case PRIMITIVE_SORT: return true;
    default: return sensitive && only_moves(n);
    }
}

/* The type that a node would convert this input to in any case, or INGOT_DTYPE_NONE. */
static dtype reads_as(const node *n, int input, const precision_facts *facts) {
    if (n->op->traits & PRIMITIVE_IS_PRODUCT)
        return input == 3 ? INGOT_DTYPE_NONE : n->operand;
    if (accumulates(n) && node_is(n->inputs[input], PRIMITIVE_ELEMENTWISE))
        return INGOT_FLOAT32;
    return only_moves(n) && !facts->has_other_user ? facts->wanted : INGOT_DTYPE_NONE;
}

static void tell_inputs(const node *n, precision_facts *facts) {
    for (int i = 0; i < n->input_count; i++) {
        if (!dtype_is_float(n->inputs[i]->type))
            continue;
        precision_facts *input = &facts[n->inputs[i]->id];
        dtype wanted = reads_as(n, i, &facts[n->id]);
        input->sensitive |= magnifies(n, i, facts[n->id].sensitive) || (facts[n->id].wide && is_total(n->inputs[i]));
        input->has_other_user |= !wanted || (input->wanted && input->wanted != wanted);
        input->wanted = wanted;
    }
}

static bool is_derived(const node *n, const precision_facts *facts) {
    if (!dtype_is_float(n->type) || n->constant || accumulates(n) || facts[n->id].wide)
        return true;
    bool derived = n->input_count && !(n->op->traits & PRIMITIVE_IS_PRODUCT);
    for (int i = 0; derived && i < n->input_count; i++)
        derived = facts[n->inputs[i]->id].derived;
    return derived;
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
    if (!n->input_count || !is_narrowable(n->type))
        return n->type;
    if (!options->stores_half)
        return INGOT_FLOAT32;
    if (facts->wanted && !facts->has_other_user)
        return facts->wanted;
    if (n->op->traits & PRIMITIVE_IS_VIEW)
        return n->inputs[0]->storage;
    dtype exact = exact_half(n);
    if (exact && (facts->sensitive || facts->derived || !dtype_is_half(n->operand)))
        return exact;
    return facts->sensitive || facts->derived ? INGOT_FLOAT32 : n->operand;
}

static status assign(graph *g, node *const *roots, size_t root_count, const pass_options *options, arena *scratch) {
    node_list order;
    TRY(graph_order_kept(g, roots, root_count, &order));
    precision_facts *facts = ARENA_NEW(scratch, precision_facts, g->node_count);
    TRY_ALLOC(facts);
    for (size_t i = 0; i < root_count; i++)
        facts[roots[i]->id].has_other_user = true;
    for (size_t i = order.count; i-- > 0;) {
        node *n = node_list_walk(&order, i, -1);
        facts[n->id].wide = multiplies_total(options, n);
        n->operand = facts[n->id].wide ? INGOT_FLOAT32 : precision_working_type(options, n);
        tell_inputs(n, facts);
    }
    for (size_t i = 0; i < order.count; i++) {
        node *n = node_list_walk(&order, i, 1);
        facts[n->id].derived = is_derived(n, facts);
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
