/* What the tactics for GEMM and convolution on mma.sync share. */
#pragma once

#include "backends/cuda/codegen/implicit_gemm.h"

#include "backends/cuda/sm80/arguments.h"

/* Whether it is within the kernels' own limits. */
bool mma_product_fits(const implicit_gemm *problem);
/* As implicit_gemm_of, within those. */
bool mma_product_of(const preparation *how, const step *s, implicit_gemm *out);
/* The same, but false where there is wgmma: these tactics never win there, and would only lengthen the build. */
bool mma_product_proposed(const preparation *how, const step *s, implicit_gemm *out);
/* The operands' sizes and strides. The caller adds the counts of tiles, but for frames, which are one tile each. */
mma_gemm_arguments mma_product_arguments(const implicit_gemm *problem);
void mma_product_print_types(const implicit_gemm *problem, text *source);
/* Completes the source, which has the kernel's own constants, and appends the kernel. */
MUST_USE status mma_product_append(sequence *to, const implicit_gemm *problem, const char *name, text *source,
                                   cuda_grid grid, mma_gemm_arguments *a);
