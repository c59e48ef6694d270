/* Gathers a model into the two sections that an engine stores, narrowing weights to 16 or 8 bits on the way. */
#pragma once

#include "engine/codings.h"

typedef struct gathered_model {
    text graph;
    void *region; /* from the graph's allocator */
    size_t region_bytes;
} gathered_model;

/* The result borrows nothing from `source`, which is afterwards fit only to be destroyed. `codings` may be NULL. */
MUST_USE status weights_gather(onnx_model *source, const ingot_options *options, const weight_coding *codings,
                               gathered_model *out);
/* Accepts a zeroed one. */
void gathered_model_release(gathered_model *gathered);
