/* Which weights an engine file may hold in 8 bits: those that quantising again turns into the same codes. */
#pragma once

#include "runtime/runtime.h"

typedef struct weight_coding {
    bool applies;
    int scale_axis; /* the filters or columns, which have a scale each */
    /* If not NULL, the weights are multiplied by these along `channel_axis` before they are quantised. */
    const float *channel_scales;
    int channel_axis;
} weight_coding;

/* One for each initializer of the main graph, from `memory`; or NULL if this build stores none so. Needs only the
 * runtime's options and device. */
MUST_USE status codings_find(const runtime *r, const onnx_model *model, arena *memory, const weight_coding **out);
