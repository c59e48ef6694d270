/* Moves a norm's scale and shift into the layer that reads it, where the result is also a residual, as in a post-norm
 * transformer. What is stored is then the plain norm, which that layer's kernel can compute by itself. The residual's
 * reader scales and shifts it in an epilogue. */
#include "passes/match.h"
#include "passes/precision.h"

typedef struct norm_facts {
    int products, sums, others; /* that read it */
    bool is_layer;              /* it adds the bias of a layer that takes over its norm's weights */
} norm_facts;

/* `plain * scale + shift`. */
typedef struct affine_norm {
    node *plain, *scale, *shift;
} affine_norm;

/* The constant, alike for every row, that `n` applies to its first operand; else NULL. */
static node *applied_row(const node *n, elementwise_op op) {
    node *row = node_applies(n, op) && n->inputs[1]->constant ? node_unbroadcast(n->inputs[1]) : NULL;
    return row && row->shape.rank > 1 && node_elements(row) == row->shape.dims[row->shape.rank - 1] ? row : NULL;
}

static bool find_affine(const node *n, affine_norm *out) {
    out->shift = applied_row(n, OP_ADD);
    out->scale = out->shift ? applied_row(n->inputs[0], OP_MUL) : NULL;
    out->plain = out->scale ? n->inputs[0]->inputs[0] : NULL;
    const node *norm = match_float_cast(out->plain) ? out->plain->inputs[0] : out->plain;
    return node_is(norm, PRIMITIVE_NORM) && norm->attributes->norm.axes == 1u << (n->shape.rank - 1);
}

/* The matmul whose bias `n` adds, if it has one constant matrix and works in 16 bits; else NULL. */
static node *layer_of(const rewriting *r, const node *n) {
    node *product = applied_row(n, OP_ADD) ? n->inputs[0] : NULL;
    if (!node_is_unquantized(product, PRIMITIVE_MATMUL) || rewrite_is_shared(r, product) ||
        !dtype_is_half(precision_working_type(r->options, product)))
        return NULL;
    const node *weights = node_unbroadcast(product->inputs[1]);
    const int64_t *matrix = product->inputs[1]->shape.dims + n->shape.rank - 2;
    const bool is_whole = !memcmp(matrix, weights->shape.dims + n->shape.rank - 2, 2 * sizeof *matrix);
    return weights->constant && is_whole && node_elements(weights) == matrix[0] * matrix[1] ? product : NULL;
}

static status find_layers(rewriting *r) {
    norm_facts *facts = r->state = ARENA_NEW(&r->scratch, norm_facts, r->g->node_count);
    TRY_ALLOC(facts);
    if (!r->options->target.norms_join_products || r->options->eight_bits)
        return NULL;
    for (size_t i = 0; i < r->order.count; i++) {
        const node *n = r->order.items[i];
        for (int k = 0; k < n->input_count; k++) {
            norm_facts *of = &facts[n->inputs[k]->id];
            ++*(node_is(n, PRIMITIVE_MATMUL) ? &of->products : node_applies(n, OP_ADD) ? &of->sums : &of->others);
        }
    }
    for (size_t i = 0; i < r->order.count; i++) {
        const node *n = r->order.items[i], *product = layer_of(r, n);
        const norm_facts *of = product ? &facts[product->inputs[0]->id] : NULL;
        facts[n->id].is_layer = of && of->products == 1 && of->sums == 1 && !of->others;
    }
    return NULL;
}

/* A row of constants as an fp32 column. */
static node *as_column(graph *g, node *row) {
    return ir_cast(g, ir_move_axis(g, row, row->shape.rank - 1, row->shape.rank - 2), INGOT_FLOAT32);
}

static node *folded_layer(graph *g, const node *n, const affine_norm *of) {
    const node *product = n->inputs[0];
    const int last = n->shape.rank - 1;
    node *weights = ir_cast(g, node_unbroadcast(product->inputs[1]), INGOT_FLOAT32);
    node *terms = ir_binary(g, OP_MUL, weights, as_column(g, of->shift));
    node *bias = ir_binary(g, OP_ADD, ir_reduce(g, terms, 1u << (last - 1), REDUCE_SUM),
                           ir_cast(g, applied_row(n, OP_ADD), INGOT_FLOAT32));
    weights = ir_binary(g, OP_MUL, weights, as_column(g, of->scale));
    g->origin = product->origin;
    node *scaled = ir_matmul(g, of->plain, ir_cast(g, weights, n->type));
    g->origin = n->origin;
    return ir_binary(g, OP_ADD, scaled, ir_cast(g, bias, n->type));
}

static node *rule(rewriting *r, node *n) {
    const norm_facts *own = &((norm_facts *)r->state)[r->original->id];
    affine_norm found;
    if (own->is_layer && layer_of(r, n) && find_affine(n->inputs[0]->inputs[0], &found))
        return folded_layer(r->g, n, &found);
    return NULL;
}

const rewrite_pass norm_weights_pass = {find_layers, rule};
