/* A run of steps that work on each row by itself, and whose rows fit in registers:
 *
 *     [head, a matmul]  ->  [a layer or RMS norm]  ->  up, a matmul, perhaps gated  ->  [down, a matmul]
 *
 * Each has its program, and down's may read the head's result, as a residual does. Nothing here depends on the GPU's
 * architecture. */
#pragma once

#include "backends/cuda/codegen/row_program.h"

#include "backends/cuda/codegen/mlp_arguments.h"

typedef struct mlp {
    row_program head, norm, up, down;
    row_source_arguments source;
    row_affine reordered;
    dtype type;
    int64_t head_terms, up_terms; /* their K */
} mlp;

/* A tactic's `claim`. */
unsigned mlp_claim(const step *first, int available);
bool mlp_of(const step *run, mlp *out);
/* By their kinds alone, whether the steps are up, perhaps with its norm. */
bool mlp_may_project(const step *first, int count);
/* For a run of such steps and one more, which alone reads their result. */
bool mlp_projection_of(const step *run, mlp *out);

/* The sizes of codegen/mlp_panels.cuh, with every width rounded up to `chunk`. */
typedef struct mlp_sizes {
    int64_t head_terms, head_columns, up_terms, hidden, down_columns;
    int halves;
    int64_t weight_bytes, vector_bytes, panel_count, panel_bytes_max;
} mlp_sizes;

mlp_sizes mlp_sizes_of(const mlp *m, int chunk);
/* For a thread's two rows, of the head's result as down's program reads it. */
int64_t mlp_kept_registers(const mlp *m, int chunk);
/* The most that a thread's two rows need at once, but for those. `ahead` is how many of its columns the head loads
 * before it multiplies. */
int64_t mlp_registers(const mlp *m, int chunk, int64_t ahead);

/* What codegen/mlp_panels.cuh is given. */
void mlp_print_panels(const mlp *m, int chunk, text *to);
/* Fills in all but `packed`, and adds the fields to the call's. */
void mlp_bind_matrices(const mlp *m, mlp_matrices *arguments, kernel_call *call);

enum { MLP_FIELDS = 4 + 4 * ROW_PROGRAM_FIELDS };

/* Fills in the arguments, adds their fields to the call's, and prints what codegen/mlp.cuh is given. The kernel reads
 * its weights from `packed` unless that is NULL. */
void mlp_bind(const preparation *how, const mlp *m, int chunk, const location *packed, mlp_arguments *arguments,
              text *source, kernel_call *call);
