/* The usual epilogues of quantised files, in one pass where the evaluator would take up to ten. */
#pragma once

#include "backends/cpu/evaluator.h"

typedef struct requantizer requantizer;

/* Gives NULL unless the epilogue is a `requantization`. */
MUST_USE status requantizer_find(const evaluator *epilogue, arena *memory, const requantizer **out);

/* As evaluator_finish. */
void requantizer_finish(const requantizer *r, const invocation *call, float *product, int64_t row_stride,
                        const region *where);
