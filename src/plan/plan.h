/* A plan: the steps that compute a graph at one set of shapes, and the buffers between them. */
#pragma once

#include "base/hash.h"
#include "base/text.h"
#include "ir/graph.h"
#include "ir/target.h"
#include "plan/program.h"

/* Buffers start at multiples of this, except the caller's, which start at multiples of 16. */
#define BUFFER_ALIGNMENT 256

/* A strided tensor inside a buffer. Offset and strides count elements. The stride of an axis of size 1 means nothing.
 */
typedef struct view {
    int buffer;
    dtype type;
    shape shape;
    int64_t offset, strides[RANK_MAX];
} view;

typedef enum buffer_kind { BUFFER_INPUT, BUFFER_OUTPUT, BUFFER_CONSTANT, BUFFER_ARENA } buffer_kind;

typedef struct buffer {
    buffer_kind kind;
    int64_t size_bytes;
    int index;            /* INPUT: the input node's index. OUTPUT: the root's position */
    int64_t offset_bytes; /* ARENA: set by plan_assign_memory */
    /* The first and the last of the unfused steps that touch it. */
    int first_step, last_step;
    /* CONSTANT: holds `recipe` laid out as `layout`, whose offset is 0. Equal keys mean equal bytes, across plans. */
    digest key;
    node *recipe;       /* valid while the graph lives */
    const view *layout; /* likewise */
    bool borrowed;      /* INPUT: it holds weights */
    /* OUTPUT: it is an input with some elements replaced, and the caller may give both the same memory. */
    bool updates;
    int updated_input;
} buffer;

typedef enum step_kind {
    STEP_MAP,     /* the program alone */
    STEP_ROW,     /* the program, with a row primitive inside it */
    STEP_PRODUCT, /* a product of the operands, with the program as its epilogue */
    STEP_OPAQUE,  /* the primitive from the operands into `output`, with no program */
    STEP_RUN      /* its `parts`, which one tactic does together (see run.h) */
} step_kind;

/* One unit of work. What it writes overlaps nothing that it reads.
 *
 * A product's operands have one type, except that attention's bias has any float type, and those of a quantised or
 * packed product keep their own. The first two, or attention's three, have these layouts:
 *   CONV       x and weights with the channel axis at stride 1
 *   MATMUL     a [B, M, K] and b [B, K, N], each with one of its last two axes at stride 1; a batch stride may be 0
 *              (a packed one has a [M, K] with K at stride 1)
 *   ATTENTION  q, k and v with the last axis at stride 1
 * Their other strides are never negative, and may leave gaps. Weights are as the target says. */
typedef struct step {
    step_kind kind;
    const primitive *op; /* NULL for a map */
    attributes attributes;
    int operand_count;
    view *operands;
    shape result; /* of the product */
    program program;
    view output; /* the region written, in the shape of the value that it holds */
    /* Of a call: a view of each result, one of which is `output` too, and for a loop what the runtime made of its body.
     */
    int result_count;
    view *results;
    struct executable *body;
    node *value; /* what `output` holds; valid while the graph lives. NULL for moments, and for copies of inputs, which
                    come first */
    bool allows_tf32;
    bool allows_half_sums; /* an fp16 convolution or matmul may make short runs of its sum in fp16 */
    bool borrows_weights;  /* a convolution or matmul whose second operand is borrowed, scaled, or unpacked to bytes */
    int workspace;         /* an arena buffer for this step alone, empty until its tactic asks for more */
    /* It reads nothing but weights, and what other such steps made. Set only if the target overlaps steps. */
    bool reads_only_weights;
    /* It writes where earlier steps read other elements of the same buffer, so it shares no run with those. */
    bool overwrites;
    /* Of a run: its steps, and the buffers that no other step touches, which get no memory. */
    int part_count, private_count;
    const struct step *parts;
    int *private_buffers;
    /* Names of the ONNX nodes computed here, in graph order. They outlive the plan. */
    int origin_count;
    const char **origins;
} step;

typedef struct plan {
    arena arena;
    size_t step_count, buffer_count;
    step *steps;
    /* The steps as they were planned. `steps` are these until tactics are chosen, and may then have runs for some. */
    size_t unfused_count;
    step *unfused;
    buffer *buffers;
    int64_t arena_bytes;  /* set by plan_assign_memory */
    bool overlaps_steps;  /* as its target does */
    bool borrows_weights; /* some input is borrowed weights */
} plan;

typedef struct plan_options {
    target target;
    bool allows_tf32;
    /* Gives every node a step of its own. */
    bool unfused;
    bool allows_half_sums;
    /* Sets bit n if some tactic may do the n steps from `first` on as a run. May be NULL. */
    unsigned (*claim)(const void *user, const step *first, int available);
    const void *claim_user;
} plan_options;

/* Roots become the outputs: dense, row-major and of their own type. The graph has been through the passes. */
MUST_USE status plan_create(graph *g, node *const *roots, size_t root_count, const plan_options *options, plan **out);
/* A plan whose one output holds the constant buffer `of`. Its own constant buffers have CONSTANT nodes as recipes, laid
 * out as they are, so they need only be uploaded. */
MUST_USE status plan_create_recipe(graph *g, const buffer *of, const plan_options *options, plan **out);
void plan_destroy(plan *p);

/* Outputs from this one on share a flag. */
enum { WATCHED_OUTPUTS_MAX = 256 };

/* Asks each step that stores a float output to watch for NaN and infinity (see program.h). */
void plan_watch_outputs(plan *p);

/* Whether a constant buffer's bytes are exactly those of its recipe, a CONSTANT node. */
bool buffer_is_verbatim(const buffer *constant);

/* Places the arena's buffers, once the workspaces have their sizes. */
MUST_USE status plan_assign_memory(plan *p);

/* A deterministic listing, for tests and for debugging. */
void plan_print(const plan *p, text *to);
