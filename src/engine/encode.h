/* Turns float weights into the codes and scales that an engine stores, as passes/quantize_layers.c would. */
#pragma once

#include "engine/codings.h"

/* The most filters or columns in one call of encode_lines. */
enum { ENCODED_LINES_MAX = 256 };

typedef struct encoding {
    const onnx_tensor *tensor; /* described as coded, but its bytes are still the floats */
    dtype source;              /* the type of those */
    dtype narrow;              /* they are rounded to this first, as in an engine that keeps them in 16 bits */
    const weight_coding *how;
} encoding;

/* Writes the codes and scales of `count` filters or columns into the tensor's place; with the first, also its padding
 * and factors. Returns whether all their values are finite in `narrow`. If a line's are not, its scale is NaN. */
bool encode_lines(const encoding *e, int64_t first, int64_t count, char *place);
