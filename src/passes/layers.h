/* Which products an 8-bit precision applies to. */
#pragma once

#include "passes/pipeline.h"

typedef enum layer_kind {
    LAYER_NONE,      /* it keeps its type */
    LAYER_ATTENTION, /* its kernel finds its own scales */
    LAYER_NORMED,    /* a linear layer whose rows come from a norm, which can find their scales */
    LAYER_LINEAR,    /* any other linear layer; it uses samples if there are some */
    LAYER_CONV       /* it needs samples */
} layer_kind;

/* Gives the kind of each node, by id. The nodes have their 16-bit precision. */
MUST_USE status layers_classify(const graph *g, const node_list *order, const pass_options *options, arena *memory,
                                layer_kind **out);

/* The axis of a convolution's or a matmul's input that it sums over. */
static inline int layer_channel_axis(const node *product) {
    return node_is(product, PRIMITIVE_CONV) ? 1 : product->shape.rank - 1;
}
