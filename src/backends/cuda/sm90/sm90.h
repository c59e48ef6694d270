/* What the tactics for Hopper's TMA and wgmma share. */
#pragma once

#include "backends/cuda/codegen/operands.h"
#include "backends/cuda/sm90/arguments.h"

/* Whether the step is an attention whose operands TMA can read, on a GPU that has it. */
bool sm90_takes_masked_attention(const preparation *how, const step *s, int head_max, epilogue *out);
/* The same, with no bias and no mask of any kind. */
bool sm90_takes_attention(const preparation *how, const step *s, int head_max, epilogue *out);
/* Each defines the function of its name in sm90/ptx.cuh, for these arguments. */
void sm90_print_wgmma(text *to, dtype type, int columns, bool transposed);
void sm90_print_wgmma_rs(text *to, dtype type, int columns);
void sm90_print_wgmma_rs_rows(text *to, dtype type, int columns);
void sm90_print_wgmma_rs_bytes(text *to, int columns);
/* wgmma again, for operands of any two types that it takes. */
void sm90_print_wgmma_mixed(text *to, dtype left, dtype right, int columns);
/* Channels-last images, [N, C, H, W], or clips of them, [clips, C, N, H, W], in boxes of 64 channels. */
tensor_map_layout sm90_image_layout(const view *images, int box_images, int box_height, int box_width);
