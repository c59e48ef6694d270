/* Merges the projections of one value, such as Q, K and V, into one product with the weights side by side.
 * A projection whose result feeds arithmetic is left alone, as that work would fuse into its own product. */
#include "passes/precision.h"
#include "passes/views.h"

/* Each part must start where a vector load of 16-bit values can. */
enum { PROJECTIONS_MAX = 16, COLUMN_MULTIPLE = 8 };
/* A 1x1 convolution's result is reshaped and transposed before it gets its bias. */
enum { BIAS_VIEWS_MAX = 2 };

typedef struct projection {
    const node *matmul, *viewed; /* the latter is the former, or the view of it that the bias is added to */
    node *weights, *bias;        /* before their broadcasts; `bias` may be NULL */
    struct group *group;
    int64_t first_column;
} projection;

typedef struct group {
    projection *members[PROJECTIONS_MAX];
    int count;
    int64_t columns;
    node *merged;
} group;

typedef struct merge_facts {
    const node *user; /* the last one */
    bool feeds_arithmetic;
    group *group;           /* the newest that projects this value */
    projection *projection; /* the one whose result this is */
} merge_facts;

static int64_t columns_of(const node *n) {
    return n->shape.dims[n->shape.rank - 1];
}

/* The constant, alike for every row, that `n` adds to a view of `matmul`. */
static node *added_bias(graph *g, const node *n, const node *viewed, const node *matmul) {
    if (!node_applies(n, OP_ADD) || n->inputs[0] != viewed || !n->inputs[1]->constant)
        return NULL;
    node *bias = views_undo(g, viewed, matmul, n->inputs[1]);
    bias = bias ? node_unbroadcast(bias) : NULL;
    return bias && node_elements(bias) == columns_of(bias) ? bias : NULL;
}

static bool is_projection(const node *n) {
    if (!node_is_unquantized(n, PRIMITIVE_MATMUL) || n->constant || !n->inputs[1]->constant ||
        columns_of(n) % COLUMN_MULTIPLE)
        return false;
    const node *weights = node_unbroadcast(n->inputs[1]);
    return node_elements(weights) == columns_of(n->inputs[0]) * columns_of(n) && columns_of(weights) == columns_of(n) &&
           weights->shape.dims[weights->shape.rank - 2] == columns_of(n->inputs[0]);
}

/* The merged product has the name of its first member, and so whatever precision that is given. */
static bool suits_precision_of(const pass_options *options, const node *first, const node *matmul) {
    if (options->eight_bits && options->keeps_half(options->user, matmul->origin) &&
        !options->keeps_half(options->user, first->origin))
        return false;
    return precision_working_type(options, first) == precision_working_type(options, matmul);
}

static status join_group(rewriting *r, const node *matmul) {
    merge_facts *facts = r->state;
    const node *viewed = matmul;
    for (int i = 0; i < BIAS_VIEWS_MAX && !rewrite_is_shared(r, viewed) && views_rearranges(facts[viewed->id].user);
         i++)
        viewed = facts[viewed->id].user;
    node *bias = rewrite_is_shared(r, viewed) ? NULL : added_bias(r->g, facts[viewed->id].user, viewed, matmul);
    merge_facts *result = &facts[bias ? facts[viewed->id].user->id : matmul->id];
    group **into = &facts[matmul->inputs[0]->id].group;
    if (result->feeds_arithmetic)
        return NULL;
    if (!*into || (*into)->count == PROJECTIONS_MAX ||
        !suits_precision_of(r->options, (*into)->members[0]->matmul, matmul))
        TRY_ALLOC(*into = ARENA_NEW(&r->scratch, group, 1));
    TRY_ALLOC(result->projection = ARENA_NEW(&r->scratch, projection, 1));
    *result->projection = (projection){matmul, bias ? viewed : matmul, node_unbroadcast(matmul->inputs[1]), bias,
                                       *into,  (*into)->columns};
    (*into)->members[(*into)->count++] = result->projection;
    (*into)->columns += columns_of(matmul);
    return NULL;
}

static status find_groups(rewriting *r) {
    merge_facts *facts = r->state = ARENA_NEW(&r->scratch, merge_facts, r->g->node_count);
    TRY_ALLOC(facts);
    for (size_t i = 0; i < r->order.count; i++) {
        const node *n = r->order.items[i];
        for (int k = 0; k < n->input_count; k++) {
            facts[n->inputs[k]->id].user = n;
            facts[n->inputs[k]->id].feeds_arithmetic |= node_is(n, PRIMITIVE_ELEMENTWISE);
        }
    }
    for (size_t i = 0; i < r->order.count && r->options->target.merges_weights; i++)
        if (is_projection(r->order.items[i]) && facts[r->order.items[i]->id].user)
            TRY(join_group(r, r->order.items[i]));
    return NULL;
}

static node *merge(graph *g, const group *of, node *x) {
    node *weights[PROJECTIONS_MAX], *biases[PROJECTIONS_MAX];
    for (int i = 0; i < of->count; i++) {
        const projection *member = of->members[i];
        shape row = SHAPE(columns_of(member->matmul));
        weights[i] = member->weights;
        biases[i] = member->bias ? ir_broadcast(g, ir_reshape(g, member->bias, SHAPE(columns_of(member->bias))), row)
                                 : ir_filled(g, x->type, row, 0);
    }
    g->origin = of->members[0]->matmul->origin;
    node *product = ir_matmul(g, x, ir_concat(g, weights, of->count, x->shape.rank - 1));
    return ir_binary(g, OP_ADD, product, ir_concat(g, biases, of->count, 0));
}

static node *slice_merged(rewriting *r, UNUSED node *n) {
    const projection *member = ((merge_facts *)r->state)[r->original->id].projection;
    if (!member || member->group->count < 2)
        return NULL;
    if (!member->group->merged)
        member->group->merged = merge(r->g, member->group, r->facts[member->matmul->inputs[0]->id].replacement);
    const node *matmul = member->matmul;
    node *own =
        ir_slice_axis(r->g, member->group->merged, matmul->shape.rank - 1, member->first_column, columns_of(matmul), 1);
    return views_apply(r->g, member->viewed, matmul, own);
}

const rewrite_pass merge_matmuls_pass = {find_groups, slice_merged};
