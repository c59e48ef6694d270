/* What the tactics behind our own product kernels ask about a step, on any architecture. */
#pragma once

#include "backends/cuda/codegen/epilogue.h"

/* Whether the view is of a 16-bit float, with `innermost` at stride 1 and every row of it aligned to 16 bytes. */
bool operand_is_vectorised(const view *of, int innermost);
/* An operand of a convolution or a matmul. Kernels move 8-bit ones two at a time along K, so such a view has half the
 * K, and a 16-bit type. Only the matrix instruction knows better. */
view operand_in_pairs(const step *s, int index);
/* Declares the operands' true types as given::Left and given::Right, and given::Accumulator. */
void product_print_types(text *to, const step *s);
/* Whether the step is a product whose second operand is constant, which a kernel may fetch before its pdl_wait. */
bool step_has_constant_weights(const preparation *how, const step *s);
/* The same, or it is borrowed weights. */
bool step_has_weights(const preparation *how, const step *s);
/* Whether an earlier step of the run makes those weights, so that a kernel must fetch them after its pdl_wait. */
bool step_follows_its_weights(const preparation *how, const step *s);
/* Whether the step should go through its result from the end, to start on what the step before left in L2. */
bool step_goes_backwards(const preparation *how, const step *s);

/* The height of the bands with which a kernel finishes soonest, if each band takes `band_blocks` blocks, of which
 * `resident_blocks` run at once, and a block's start costs as much as `start_rows`. */
int64_t band_rows(int64_t height, int64_t band_blocks, int64_t resident_blocks, int64_t start_rows);
/* The most shared memory that each may have if this many blocks are to fit a multiprocessor. */
int64_t shared_bytes_for_each(const target *gpu, int blocks);

/* For a size from 1 to 2^31. */
fast_divmod fast_divmod_make(int64_t size);
