/* The graph: immutable nodes, each one value, shared when equal.
 *
 * Passes never edit a node; they build new ones in the same graph and move the roots. The first failure sticks: every
 * builder returns NULL for it and accepts NULL operands, so a run of calls needs one graph_take_status at its end.
 */
#pragma once

#include "base/hash.h"
#include "ir/primitive.h"

typedef struct node node;

/* What every walk reads comes first, to share a cache line. */
struct node {
    const primitive *op;
    node **inputs;
    int input_count;
    uint32_t id;   /* below graph.node_count, and above the ids of its inputs */
    bool constant; /* depends on no INPUT and no call */
    bool fixed;    /* constant but for borrowed weights: a parameter of the model, whose values may be unknown */
    bool exact;    /* a product that TF32 would spoil; set by the precision pass */
    dtype type;
    /* Set by the precision pass. A float value is computed in at least fp32 whatever these say. */
    dtype storage; /* what it is kept in if it reaches memory; `type` until the pass runs */
    dtype operand; /* of a product: what its operands (but not attention's bias) are read as; likewise */

    const char *origin;           /* the name of the ONNX node that first made it; outlives the graph */
    const attributes *attributes; /* never NULL; only the primitive's own member may be read */
    shape shape;
    /* Covers the primitive, attributes, type, shape and inputs. Equal from one lowering of a model to the next. */
    digest digest;
};

typedef struct node_list {
    node **items;
    size_t count;
} node_list;

typedef struct graph {
    arena arena;
    table nodes;  /* by digest */
    table values; /* of evaluated constant nodes, by digest */
    uint32_t node_count;
    const char *origin; /* given to new nodes */
    status failure;
    bool stopped; /* by whoever was building it, with nothing wrong; builders then do as after a failure */
    struct {
        arena arena;
        node_list roots, nodes;
    } kept_order;
} graph;

MUST_USE status graph_create(const allocator *memory, graph **out);
void graph_destroy(graph *g);

static inline bool graph_is_halted(const graph *g) {
    return g->failure || g->stopped;
}

/* Records the failure unless the graph is halted already, and returns NULL. */
PRINTF_LIKE(3, 4) node *graph_fail(graph *g, ingot_code code, const char *format, ...);
node *graph_fail_with(graph *g, status failure);
/* Hands over the recorded failure, if any, and clears it. */
MUST_USE status graph_take_status(graph *g);

/* The node at `index`, for a loop that goes up the list (`direction` 1) or down it (-1). A large graph outgrows the
 * caches, so this also asks for a node that the loop will soon reach. */
static inline node *node_list_walk(const node_list *list, size_t index, int direction) {
    size_t soon = index + (size_t)(16L * direction);
    if (soon < list->count) {
        __builtin_prefetch((const char *)list->items[soon] - sizeof(node)); /* often its last input */
        __builtin_prefetch((const char *)list->items[soon] - sizeof(node *));
        __builtin_prefetch(&list->items[soon]->origin);
    }
    return list->items[index];
}

/* Every node that the roots need, inputs first, depth first. Uses no recursion. */
MUST_USE status graph_order(const graph *g, node *const *roots, size_t root_count, arena *scratch, node_list *out);
/* The same, without the nodes whose ids are below `first_id`, and in time that does not grow with those. */
MUST_USE status graph_order_since(const graph *g, uint32_t first_id, node *const *roots, size_t root_count,
                                  arena *scratch, node_list *out);
/* The whole list, kept by the graph until it is asked for other roots. One compilation wants it several times. */
MUST_USE status graph_order_kept(graph *g, node *const *roots, size_t root_count, node_list *out);

/* Fails unless every node that the roots need is just what its builder makes of its inputs: checked and simplified. */
MUST_USE status graph_verify(graph *g, node *const *roots, size_t root_count);

/* The most bytes that graph_evaluate may compute for one value, its intermediates included. */
#define EVALUATE_LIMIT_BYTES ((int64_t)256 << 20)
/* And the most terms that its reductions and products may sum. */
#define EVALUATE_LIMIT_TERMS 100000000

/* The dense value of a constant node, by the references, owned by the graph. Fails past the folding limit. */
MUST_USE status graph_evaluate(graph *g, node *constant, tensor *out);
/* The same, into the caller's tensor (any strides, any float type for a float), keeping nothing and with no limit. */
MUST_USE status graph_evaluate_into(const graph *g, node *constant, const tensor *out);

/* Whether every element is one known value: a one-element constant under any views. */
bool node_uniform(const node *n, scalar *value);

static inline bool node_is(const node *n, primitive_id id) {
    return n && n->op->id == id;
}

static inline bool node_applies(const node *n, elementwise_op op) {
    return node_is(n, PRIMITIVE_ELEMENTWISE) && n->attributes->elementwise.op == op;
}

/* Whether it is borrowed weights, or made from them and constants alone. */
static inline bool node_is_borrowed(const node *n) {
    return n->fixed && !n->constant;
}

static inline bool node_is_quantized_product(const node *n) {
    return (node_is(n, PRIMITIVE_CONV) || node_is(n, PRIMITIVE_MATMUL)) && n->input_count == QUANTIZED_OPERANDS;
}

/* Whether it is this product, in its float form. */
static inline bool node_is_unquantized(const node *n, primitive_id id) {
    return node_is(n, id) && !node_is_quantized_product(n);
}

/* Whether it is a norm along one axis, of this length. */
static inline bool node_normalises_rows(const node *n, int64_t length) {
    const axis_set axes = node_is(n, PRIMITIVE_NORM) ? n->attributes->norm.axes : 0;
    return __builtin_popcount(axes) == 1 && n->shape.dims[__builtin_ctz(axes)] == length;
}

/* What a BROADCAST repeats; any other node itself. */
static inline node *node_unbroadcast(node *n) {
    return node_is(n, PRIMITIVE_BROADCAST) ? n->inputs[0] : n;
}

enum { BORDERED_PARTS_MAX = 3 };

/* What a CONCAT puts borders round, if its other parts are narrower slices of that one, perhaps repeated; else NULL. */
node *node_bordered(const node *n);

/* Whether every element is this number. */
bool node_equals(const node *n, double value);

static inline int64_t node_elements(const node *n) {
    return shape_elements(&n->shape);
}
