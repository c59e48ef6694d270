/* The planner's own state. It works in three phases:
 *
 * 1. partition.c picks the roots, the values that reach memory. Every other node is computed inside a root's step.
 * 2. fuse.c walks back from a root to values already in memory, and turns what it passes into one program.
 * 3. emit.c gives the root a layout that follows its source, finds the operands, and appends the step.
 *
 * Layout is a matter of strides alone, so a chain of views is free wherever a consumer can read the strides it gives.
 */
#pragma once

#include "plan/plan.h"

#define NO_AXIS (-1)
/* A concatenation of more parts than this is written part by part, since each costs a program two accesses. */
#define CONCAT_FUSED_PARTS_MAX 6

typedef struct value_facts {
    bool root;
    bool eager;         /* a root view that must reach memory even if no operand needs it there */
    bool cheap;         /* a few simple operations on the model's inputs: better repeated than stored */
    bool cut;           /* a root only because its heavy node could not join its consumer's step */
    bool transient;     /* a constant that each run computes, as it is too large to keep */
    bool unpacked;      /* a constant made from packed weights, element by element */
    bool is_coordinate; /* stored, and then as good as an input to what is cheap */
    bool is_bordered;   /* stored inside its own padding */
    int use_count;
    const void *owner; /* the one root or output that computes it, or the planner itself if there are several */

    /* The region that would be computed inside a consumer: its heavy node, and its extent. */
    node *anchor;
    int size, depth;
    bool costly, irregular;

    int innermost;   /* the axis that a product downstream wants at stride 1, or NO_AXIS */
    bool is_operand; /* whether that product reads this very value */

    node *home;         /* the concatenation inside whose buffer it is written */
    node *home_part;    /* itself, or the view of it that is that one's part */
    int64_t home_start; /* along that one's axis */
    int home_depth;
    bool houses; /* a concatenation that is some value's home */

    view *reserved; /* of such a concatenation, from when its first part is written */
    view *place;    /* where it can be read now */
    view *copy;     /* a second place, made for a product that could not read the first */

    node *codes;                    /* a root that only quantises this one, and may share its step */
    view *results;                  /* of a call, or the scales of a QUANTIZE_ROWS */
    struct pending_output *outputs; /* those that can be written once it is computed */
} value_facts;

typedef struct planner {
    graph *graph;
    plan *plan;
    const plan_options *options;
    bool recipe; /* constants are computed here, and not left to a recipe */
    arena scratch;
    node_list order;
    node_list computed;        /* those of `order` that are not given; the partition fills it */
    size_t eager_count;        /* likewise */
    value_facts **facts;       /* by node id */
    table constants;           /* views, by key */
    instruction *instructions; /* room for the program being fused */
    LIST(step) weight_steps;   /* while they are set aside */
    LIST(const view *) inputs; /* those that have a buffer, but not borrowed weights, which seldom move */
    /* In the plan's arena. */
    LIST(step) steps;
    LIST(buffer) buffers;
} planner;

static inline value_facts *facts_of(const planner *p, const node *n) {
    return p->facts[n->id];
}

static inline bool node_has(const node *n, unsigned traits) {
    return n->op->traits & traits;
}

/* Whether no step of this plan computes it. */
static inline bool is_given(const planner *p, const node *n) {
    return node_is(n, PRIMITIVE_INPUT) || node_is(n, PRIMITIVE_CONSTANT) ||
           (n->constant && !p->recipe && !facts_of(p, n)->transient);
}

/* Whether a product's second operand is weights that a run may have written just before: borrowed, or scaled. */
static inline bool is_changing_weights(node *n) {
    const node *once = node_unbroadcast(n);
    return node_is_borrowed(n) || (node_applies(once, OP_MUL) && !once->fixed && once->inputs[1]->fixed &&
                                   node_is(once->inputs[0], PRIMITIVE_BROADCAST));
}

/* The axis of a product whose two halves its epilogue may combine, or NO_AXIS. */
static inline int gate_axis(const planner *p, const node *product) {
    if (!p->options->target.gated_epilogues)
        return NO_AXIS;
    if (node_is(product, PRIMITIVE_MATMUL))
        return product->shape.rank - 1;
    bool is_depthwise = node_is(product, PRIMITIVE_CONV) && product->shape.rank == 4 &&
                        product->attributes->conv.groups == product->shape.dims[1] &&
                        product->inputs[1]->shape.dims[1] == 1 && !node_is_quantized_product(product);
    return is_depthwise ? 1 : NO_AXIS;
}

/* partition.c */
void planner_partition(planner *p, node *const *outputs, size_t output_count);

/* place.c */
MUST_USE status planner_add_buffer(planner *p, buffer added, int *index);
/* A view of a new arena buffer. `order` as for view_dense. */
MUST_USE status planner_allocate(planner *p, dtype type, const shape *of, const int *order, view **out);
MUST_USE status planner_constant(planner *p, node *recipe, dtype type, const int *order, view **out);
/* Where the value can be read with no further step; NULL if nowhere. */
MUST_USE status planner_find(planner *p, node *n, view **out);
/* Where a value that is about to be computed goes: in its home, or else in a buffer of its own. */
MUST_USE status planner_reserve(planner *p, node *n, const int *order, view **out);
/* The region of a concatenation that holds `part` from `start` on. */
view concat_region(const view *whole, const node *concat, const node *part, int64_t start);

/* emit.c */
/* Brings the value to memory, unless it is there. */
MUST_USE status planner_materialise(planner *p, node *n, view **out);
/* Computes the value into `target`, whether or not it is in memory elsewhere. */
MUST_USE status planner_write(planner *p, node *n, const view *target);

/* static_inputs.c */
MUST_USE status planner_copy_static_inputs(planner *p);

/* moments.c */
MUST_USE status planner_split_group_norms(planner *p);

/* overlap.c */
/* Once the plan has its steps. */
void planner_overlap_rows(planner *p);

/* weight_steps.c */
MUST_USE status planner_set_weight_steps_aside(planner *p);
MUST_USE status planner_return_weight_steps(planner *p);

/* operands.c */
/* How the axes of a product node map to those of its step, which for a matmul are fewer. */
typedef struct product_axes {
    int axis[RANK_MAX];
    int64_t scale[RANK_MAX];
    int64_t natural_strides[RANK_MAX]; /* of the node's result, as a library would write it */
} product_axes;

/* Sets the step's operands and result. */
MUST_USE status planner_product_operands(planner *p, node *product, step *s, product_axes *axes);

/* layout.c */
/* Axes by falling key, equal ones in their own order. */
void order_by_keys(int rank, const int64_t *keys, int *order);
void order_move_last(int rank, int *order, int axis);
/* Gives `to`, which has its shape, the strides that reshape `from` in place. False if there are none. */
bool view_reshape(const view *from, view *to);
/* The strides of a view node's result, given its operand's. False for a reshape that no strides express. */
bool view_through(const node *n, const view *operand, view *out);
