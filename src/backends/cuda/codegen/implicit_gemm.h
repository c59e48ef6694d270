/* A convolution as an implicit GEMM: M is its pixels, N its output channels, and K its taps and input channels. A
 * matmul is the same over an image one row high. Nothing here depends on the GPU's architecture. */
#pragma once

#include "backends/cuda/codegen/operands.h"

typedef struct implicit_gemm {
    view images;    /* [N, C, H, W]; or, in three dimensions, [clips, C, frames, H, W], whose frames are the images */
    bool quantized; /* channels and pitches then count pairs (see operand_in_pairs) */
    int64_t weights_pitch;
    int64_t columns, stored_columns;
    int64_t clips, result[3];                       /* images, height, width */
    int taps[3], strides[3], dilations[3], pads[3]; /* along those */
    epilogue epilogue;
    const struct product_run *run; /* NULL unless the kernel does other steps too */
} implicit_gemm;

/* False unless the step is a 16-bit or quantised product with weights, K innermost, and an epilogue that can be fused.
 */
bool implicit_gemm_of(const preparation *how, const step *s, implicit_gemm *out);
int64_t implicit_gemm_taps(const implicit_gemm *problem);
/* Whether it has several taps in space, at most this many on each axis, that can all read one tile with its border. */
bool implicit_gemm_has_halo(const implicit_gemm *problem, int taps_max);
