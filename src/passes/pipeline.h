/* The graph passes, from a freshly lowered graph to one that is ready to plan. */
#pragma once

#include "ir/graph.h"
#include "ir/target.h"

typedef enum precision {
    PRECISION_DEFAULT, /* the model's own types, with TF32 allowed */
    PRECISION_FP32,
    PRECISION_TF32,
    PRECISION_FP16,
    PRECISION_BF16,
    PRECISION_ANY_HALF /* a 16-bit node's own type, and for fp32 one with its range where the device has that */
} precision;

typedef struct pass_options {
    precision precision;
    target target;
    /* Only shape the graph for the device and assign precision: no recognition, merging or other rewriting. */
    bool plain;
    /* Whether the ONNX node of this name stays in fp32 under a half precision. May be NULL. */
    bool (*keeps_fp32)(void *user, const char *origin);
    void *user;

    /* The type that layers are quantised to, or INGOT_DTYPE_NONE. The two functions are needed only with one. */
    dtype eight_bits;
    bool (*keeps_half)(void *user, const char *origin);
    /* The largest magnitude that samples gave each input channel of this node's product. NULL if none is known. */
    const float *(*find_ranges)(void *user, const char *origin, int64_t *count);
} pass_options;

/* What a node of the type `own` works in, if the device's products take that. */
dtype precision_type(precision asked, const target *device, dtype own);

/* Replaces each root with an equal value, and sets `storage` and `operand` on every node that the new roots need.
 * Close to linear in the graph's size, and reads no large constant. */
MUST_USE status passes_run(graph *g, node **roots, size_t root_count, const pass_options *options);
