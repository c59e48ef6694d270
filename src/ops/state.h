/* The state of one lowering, for the driver and for the operators that handle lists and subgraphs. */
#pragma once

#include "ops/indices.h"
#include "ops/lower.h"
#include "ops/registry.h"

/* Shared by a sequence and those made by appending to it, each of which sees only its own count. */
typedef struct tensor_list {
    node **items;
    size_t count, capacity;
    node *stacked; /* NULL, or a tensor whose rows are the items from `stacked_first` on */
    size_t stacked_first;
    /* Not NULL if these are only what one pass of a rolled loop has appended; it then tells the loop's sequences apart.
     */
    const void *tail_of;
} tensor_list;

/* What an ONNX name stands for: a tensor, a sequence, or nothing (left out, or an empty optional).
 * An optional that holds something is just that thing. */
typedef struct value {
    node *tensor;
    tensor_list *sequence;
    size_t count;                 /* of the sequence */
    const struct growing *growth; /* NULL unless the tensor depends on a length that grows */
} value;

/* Values that an operator keeps while it lowers subgraphs. A graph break replaces their nodes in place. */
typedef struct held_values {
    value *values;
    size_t count;
    struct held_values *outer;
} held_values;

/* A graph being lowered. */
typedef struct scope {
    const onnx_graph *graph;
    size_t position; /* in its order */
    struct scope *outer;
} scope;

/* A function being inlined. */
typedef struct call {
    const onnx_function *function;
    const onnx_node *caller;
    const struct call *outer;
} call;

typedef struct binding {
    onnx_symbol symbol;
    value hidden;
} binding;

typedef struct lower_state {
    const onnx_model *model;
    const lower_host *host;
    graph *g;
    arena scratch;
    registry operators;
    value *values;          /* by symbol */
    LIST(binding) bindings; /* those of subgraphs and functions, to be undone when they end */
    scope *scope;
    const call *call;
    held_values *held;
    int depth;
    size_t steps;
    struct rolled_loop *rolling; /* the innermost loop whose body is being lowered once for all its passes */
    lower_growth *growth;        /* the host's */
    int placeholder_count;
    int64_t generator_count; /* of random operators so far */

    bool *shape_inputs; /* lower_find_shape_inputs' answer, once it is needed */
    table known;        /* by digest: the constant that a node was found to equal */
    table replaced;     /* by digest: what a graph break inside the current node put in a node's place */
} lower_state;

/* Lowers a subgraph or a function's body, with `input_count` of its inputs given, and fills one value per output.
 * False after a failure. */
bool lower_graph(lower_state *s, const onnx_graph *graph, const value *inputs, size_t input_count, value *outputs);

/* A tensor of the model as a node of its declared type. */

/* Rebuilds `of` on what the graph breaks inside the current node have computed. */
node *lower_refresh(lower_state *s, node *of);

/* Whether op_values would learn this node's values without breaking the graph. */
bool op_is_known(lowering *l, const node *of);
/* The node's attribute of any kind, followed through the functions being inlined. NULL if absent. */
const onnx_attribute *op_any_attribute(const lowering *l, const char *name);
/* Nothing if left out or past the end. */
value op_operand(const lowering *l, int index);

/* Counts work toward the limit on lowered nodes. False after a failure. */
bool lower_count_steps(lower_state *s, size_t steps);

/* A sequence with no tensors. */
value sequence_empty(lowering *l);
/* Adds a tensor at the end, and leaves other values that share the list as they were. False after a failure. */
bool sequence_append(lowering *l, value *to, node *item);
/* Adds each row of a tensor, in a way that lets them be joined again at no cost. */
void sequence_append_rows(lowering *l, value *to, node *rows);
/* Joins the tensors along a new axis, which may be negative. */
node *sequence_stack(lowering *l, value items, int64_t axis);

/* Records a failure, if there is one, in the graph. Returns whether all is still well. */
bool lower_record(graph *g, status failure);
