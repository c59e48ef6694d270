/* Kernels for row steps: reductions, norms and softmax, with their fused prologues and epilogues. */
#pragma once

#include "backends/cuda/codegen/generator.h"

/* Appends the likeliest kernel for a softmax step. With `zero_masked`, a row of minus infinity gives zeros. */
MUST_USE status row_append_softmax(sequence *to, const step *softmax, bool zero_masked);

/* As in generic/statistics.cuh. */
enum { PHASE_SUMMARISE = 1, PHASE_APPLY = 2 };

/* A row step's loops, in the memory order of what it reads. */
typedef struct row_loops {
    const step *step;
    const program *program;
    const instruction *row;
    const affine *read; /* the prologue's largest load, or the store if it has none */
    int order[LOOP_MAX], kept[LOOP_MAX], reduced[LOOP_MAX]; /* outermost first */
    int kept_count, reduced_count;
    loop_set kept_set, reduced_set;
    int inner; /* the last of `order`; 0 if there are no loops */
    int64_t row_count, row_length;
    bool zero_masked;
    bool in_pairs; /* as for a generator; only cuda.row_resident's kernel can */
} row_loops;

/* `p` is the step's program, or an equivalent. */
row_loops row_loops_of(const step *s, const program *p);
/* Defines the type Row and the function `parameter` (generic/statistics.cuh). */
void row_print_primitive(generator *g, const row_loops *rows);
/* Defines the type `name`: that kind of reduction, over values of `type`. */
void row_print_reduction(text *to, reduce_kind kind, const char *type, const char *name);

/* The kernel of cuda.row_resident. In the program, an INSTRUCTION_STORE may put the row IN_TEAM_MEMORY, where the
 * instructions after it load from. */
void row_propose_resident(const preparation *with, const row_loops *rows, candidates *out);
MUST_USE status row_append_resident(sequence *to, const row_loops *rows, int items);
