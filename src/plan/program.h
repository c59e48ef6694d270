/* A fused expression: a nest of loops, straight-line instructions, and a store of the last.
 *
 * Every address is affine in the loop indices. Views cost nothing because they only change those coefficients, and a
 * reshape splits loops until it is affine too. Floats narrower than fp32 are computed in fp32.
 */
#pragma once

#include "base/hash.h"
#include "ir/primitive.h"

#define LOOP_MAX 16
#define INSTRUCTION_MAX 256
/* Instructions that hold an affine form, so that a kernel's arguments fit in 4 KB. */
#define ACCESS_MAX 24
/* A value, its codes and their scales. */
#define PROGRAM_STORES_MAX 3

/* offset + the sum of strides[n] * (index of loop n). */
typedef struct affine {
    int64_t offset;
    int64_t strides[LOOP_MAX];
} affine;

typedef struct loop {
    int64_t size; /* at least 2 */
    /* In a row step: whether the loop runs along a row. */
    bool reduced;
    /* In a product's step: one pass of this loop moves `scale` along this axis of the product's result. The loops of
     * an axis cover it exactly once; in a gated step, those of the columns cover its first half. */
    int axis;
    int64_t scale;
} loop;

typedef enum instruction_kind {
    INSTRUCTION_LITERAL,
    INSTRUCTION_INDEX,  /* the value of `at`, as int64 */
    INSTRUCTION_INSIDE, /* 0 <= at < extent, as a bool */
    /* Element `at` of `buffer`, kept there as `stored`.
     * If operands[0] is not NO_OPERAND, it is a bool: where it is false nothing is read, and the value is zero.
     * If operands[1] is not NO_OPERAND, it is an integer index i (plus `extent` if negative), and i * index_stride is
     * added to the address. An index outside the extent reads nothing, gives zero and raises the run's fault. */
    INSTRUCTION_LOAD,
    INSTRUCTION_APPLY,
    /* The element of the step's product at this point of the loops, unrounded, moved `at.offset` along the columns.
     * That offset is zero unless the step is gated (see ir/target.h). */
    INSTRUCTION_PRODUCT,
    /* The step's row primitive over operands[0]; a row step has exactly one. For NORM and SOFTMAX it gives this point's
     * element. For REDUCE it gives the row's total, and neither the store nor any later instruction depends on a
     * reduced loop or on an earlier instruction that does. For the ARG kinds operands[1] is the position to report.
     * QUANTIZE_ROWS gives its operand as it is. */
    INSTRUCTION_ROW,
    /* Gives operands[0], and also stores it as element `at` of `buffer`. Only in a step that goes on to quantise that
     * value, and at most once. */
    INSTRUCTION_STORE,
    /* Gives operands[0] over its row's row_scale, which it stores likewise. Only in a row step, and only just before
     * the last instruction, a SATURATE. */
    INSTRUCTION_SCALE_ROW
} instruction_kind;

#define NO_OPERAND (-1)

typedef struct instruction {
    instruction_kind kind;
    dtype type;      /* as dtype_computed gives, except for a conversion that rounds to another */
    int operands[3]; /* earlier instructions, or NO_OPERAND */
    elementwise_op op;
    scalar literal;
    int buffer;
    dtype stored;
    affine at;
    int64_t extent, index_stride;
} instruction;

typedef struct program {
    /* A product's loops are sorted by axis, then outermost first. Any other program's follow memory order, outermost
     * first. Loops that could be one are one. There are none if there is a single element. */
    int loop_count;
    loop loops[LOOP_MAX];
    int instruction_count;
    instruction *instructions; /* the last is stored, converted to the store's type */
    struct {
        int buffer;
        dtype stored;
        affine at;
        /* If not 0, a value that is NaN or infinite once stored raises the queue's flag for output `watch - 1`. */
        int watch;
    } store;
} program;

int64_t program_points(const program *p);
/* Of a map's program: equal only for those that differ in nothing but which buffers they use. */
digest program_digest(const program *p);
/* Lists the loops by their strides in an address, outermost first. */
void program_order_loops(const program *p, const affine *by, int *order);
/* Drops the instructions that the last does not need. */
void program_prune(program *p);
/* Puts the loops of a program with no product in the store's memory order, and joins those that can be. */
void program_simplify_loops(program *p);
/* The same for a product's loops, which go by axis. */
void program_simplify_product_loops(program *p);

static inline bool instruction_writes(const instruction *i) {
    return i->kind == INSTRUCTION_STORE || i->kind == INSTRUCTION_SCALE_ROW;
}

static inline bool instruction_has_buffer(const instruction *i) {
    return i->kind == INSTRUCTION_LOAD || instruction_writes(i);
}

static inline bool instruction_has_address(const instruction *i) {
    return i->kind == INSTRUCTION_INDEX || i->kind == INSTRUCTION_INSIDE || instruction_has_buffer(i);
}

/* The first instruction of this kind, or NULL. */
static inline instruction *program_find(const program *p, instruction_kind kind) {
    for (int i = 0; i < p->instruction_count; i++)
        if (p->instructions[i].kind == kind)
            return &p->instructions[i];
    return NULL;
}

static inline bool program_stores_once(const program *p) {
    return !program_find(p, INSTRUCTION_STORE) && !program_find(p, INSTRUCTION_SCALE_ROW);
}

static inline bool program_loads_from(const program *p, int buffer) {
    for (int i = 0; i < p->instruction_count; i++)
        if (p->instructions[i].kind == INSTRUCTION_LOAD && p->instructions[i].buffer == buffer)
            return true;
    return false;
}

/* Of a row step's program. */
static inline instruction *program_row(const program *p) {
    instruction *row = p->instructions;
    while (row->kind != INSTRUCTION_ROW)
        row++;
    return row;
}

/* Whether it is a load with no guard and no index. */
static inline bool instruction_is_plain_load(const instruction *i) {
    return i->kind == INSTRUCTION_LOAD && i->operands[0] == NO_OPERAND && i->operands[1] == NO_OPERAND;
}
