/* A run that one product's kernel does, with codegen/product_run.cuh:
 *
 *   perhaps a map that varies only by image and channel, such as a group norm's, as a convolution's prologue;
 *   the product;
 *   perhaps the moments of its result; or a norm of each row, and then perhaps the zeros that pad those rows;
 *   or after a narrow convolution, a pointwise one. */
#pragma once

#include "backends/cuda/codegen/implicit_gemm.h"

#include "backends/cuda/codegen/product_run_arguments.h"

enum { ROW_INSTRUCTIONS_MAX = 32 };

/* A map, or what follows a norm or a second product, as the epilogue of a product whose rows are those that it reads.
 */
typedef struct row_epilogue {
    step step;
    instruction instructions[ROW_INSTRUCTIONS_MAX];
    epilogue epilogue;
} row_epilogue;

/* It points into itself, so it is never copied. */
typedef struct product_run {
    const step *product, *map, *moments, *norm, *pointwise; /* all but the first may be NULL */
    implicit_gemm problem;                                  /* with a map, its images are what that reads */
    row_epilogue before, after;
    int64_t pitch; /* between the product's rows */
} product_run;

/* How a kernel divides the product: the tile in images, height and width, and a warp's share of it. */
typedef struct run_tiling {
    int tile[3];
    int warp_columns, row_warps;
    int64_t period; /* once the grid is known: after this many row tiles, a warp comes to the same columns again */
} run_tiling;

static inline bool implicit_gemm_has_prologue(const implicit_gemm *problem) {
    return problem->run && problem->run->map;
}

/* The period for a warp that takes every `stride`th tile, with columns varying fastest. */
int64_t product_run_period(int64_t stride, int64_t column_tiles);

/* A tactic's `claim`. */
unsigned product_run_claim(const step *first, int available);
/* Takes a lone product too, as a run with nothing else. */
bool product_run_of(const preparation *how, const step *s, product_run *out);
/* A run's product has been tuned alone, so it tries that tiling and few others. Untimed, it is taken only if it is
 * large enough for our kernel to be the product's best, and to hide a prologue. */
void product_run_limit(const product_run *run, candidates *out);
/* Whether each tile lies in one image of the moments, and a warp has whole rows for a norm or a second product. */
bool product_run_suits(const product_run *run, const run_tiling *t);

/* As epilogue_append_fused. `arguments` follow the kernel's own in the call's, and are left out for a lone product. */
MUST_USE status product_run_append(sequence *to, const product_run *run, const run_tiling *t, epilogue_arguments *own,
                                   run_arguments *arguments, const char *name, text *source, kernel_call call);
