/* An attention's bias, mask and causal flag as text and arguments for codegen/attention_mask.cuh. */
#pragma once

#include "backends/cuda/codegen/epilogue.h"

#include "backends/cuda/codegen/attention_mask_arguments.h"

/* Whether the kernels can read them. */
bool attention_masks_suit(const step *s);
/* Prints the constants and fills `out`. Each operand after the first three gets the field of its own number. */
void attention_masks_describe(const step *s, text *source, attention_masks *out, kernel_field *fields);
/* Copies the strides, and returns the field for the address. */
kernel_field attention_operand_describe(const view *of, attention_operand *out);
