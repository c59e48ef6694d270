#include "passes/layers.h"

enum {
    /* Tensor cores take 16 bytes of K at a time, and a row's scale is found in registers. */
    DEPTH_MULTIPLE = 16,
    DEPTH_MAX = 16384,
    /* Smaller products are bound by memory or by latency. With few rows they are embeddings and modulation. */
    CHANNELS_MIN = 32,
    DEPTH_MIN = 64,
    COLUMNS_MIN = 32,
    ROWS_MIN = 17,
    /* So many products of up to 128 * 128 fit in int32. */
    TERMS_MAX = 1 << 16,
    STRIDE_MAX = 8,
    /* Shorter attention would spend what it gains on quantising its operands. */
    SEQUENCE_MIN = 1024,
    HEAD_MIN = 64,
    HEAD_MAX = 128,
    NORM_DISTANCE_MAX = 16
};

/* A first layer has neither a product nor a norm before it. A last one has no product after it, and does not add to a
 * residual stream, as the last layer of a block that is compiled on its own does. */
typedef struct depth_facts {
    bool follows_layer, precedes_layer;
} depth_facts;

static void find_depths(const node_list *order, depth_facts *facts) {
    for (size_t i = 0; i < order->count; i++) {
        const node *n = node_list_walk(order, i, 1);
        bool follows = n->op->traits & PRIMITIVE_IS_PRODUCT || node_is(n, PRIMITIVE_NORM);
        for (int k = 0; k < n->input_count; k++)
            follows |= facts[n->inputs[k]->id].follows_layer;
        facts[n->id].follows_layer = follows && !n->fixed;
    }
    for (size_t i = order->count; i-- > 0;) {
        const node *n = node_list_walk(order, i, -1);
        bool precedes = facts[n->id].precedes_layer || n->op->traits & PRIMITIVE_IS_PRODUCT;
        for (int k = 0; k < n->input_count; k++)
            facts[n->inputs[k]->id].precedes_layer |=
                precedes || (node_applies(n, OP_ADD) && facts[n->inputs[1 - k]->id].follows_layer);
    }
}

static bool comes_from_norm(const node *x, int64_t length, int distance) {
    if (node_normalises_rows(x, length))
        return true;
    if (!node_is(x, PRIMITIVE_ELEMENTWISE) && !node_is(x, PRIMITIVE_RESHAPE) && !node_is(x, PRIMITIVE_TRANSPOSE))
        return false;
    /* Scale, shift and modulation are broadcast, so the search does not branch. */
    int input = x->input_count > 1 && node_is(x->inputs[0], PRIMITIVE_BROADCAST);
    return distance < NORM_DISTANCE_MAX && comes_from_norm(x->inputs[input], length, distance + 1);
}

static layer_kind kind_of_matmul(const node *n) {
    const int last = n->shape.rank - 1;
    const int64_t depth = n->inputs[0]->shape.dims[last], columns = n->shape.dims[last];
    const node *weights = node_unbroadcast(n->inputs[1]);
    if (weights->shape.dims[last] != columns || weights->shape.dims[last - 1] != depth ||
        node_elements(weights) != depth * columns)
        return LAYER_NONE;
    if (depth % DEPTH_MULTIPLE || depth < DEPTH_MIN || depth > DEPTH_MAX || columns < COLUMNS_MIN ||
        node_elements(n) / columns < ROWS_MIN)
        return LAYER_NONE;
    return comes_from_norm(n->inputs[0], depth, 0) ? LAYER_NORMED : LAYER_LINEAR;
}

static layer_kind kind_of_conv(const node *n) {
    const conv_attributes *how = &n->attributes->conv;
    const int64_t channels = n->inputs[0]->shape.dims[1], filters = n->shape.dims[1];
    for (int axis = 0; axis < n->shape.rank - 2; axis++)
        if (how->strides[axis] > STRIDE_MAX)
            return LAYER_NONE;
    bool suits = how->groups == 1 && channels % DEPTH_MULTIPLE == 0 && channels >= CHANNELS_MIN &&
                 filters >= COLUMNS_MIN && node_elements(n->inputs[1]) / filters <= TERMS_MAX;
    return suits ? LAYER_CONV : LAYER_NONE;
}

static layer_kind kind_of_attention(const node *n, const target *device) {
    const attention_attributes *how = &n->attributes->attention;
    const int64_t *keys = n->inputs[1]->shape.dims;
    bool suits = device->has_wgmma && n->input_count == 3 && !how->causal && how->scale > 0 &&
                 keys[2] >= SEQUENCE_MIN && n->shape.dims[2] >= SEQUENCE_MIN && keys[3] >= HEAD_MIN &&
                 keys[3] <= HEAD_MAX && n->shape.dims[3] <= HEAD_MAX;
    return suits ? LAYER_ATTENTION : LAYER_NONE;
}

static bool is_pinned(const node *n, const pass_options *options) {
    if (n->exact || !(options->target.stores_half ? dtype_is_half(n->operand) : n->operand == INGOT_FLOAT32))
        return true;
    return options->keeps_half(options->user, n->origin);
}

static layer_kind kind_of(const node *n, const pass_options *options, const depth_facts *facts) {
    if (!(n->op->traits & PRIMITIVE_IS_PRODUCT) || node_is_quantized_product(n) || n->inputs[0]->fixed ||
        is_pinned(n, options))
        return LAYER_NONE;
    if (node_is(n, PRIMITIVE_ATTENTION))
        return kind_of_attention(n, &options->target);
    bool has_weights = options->target.symmetric_products ? n->inputs[1]->fixed : n->inputs[1]->constant;
    if (!has_weights || !facts[n->inputs[0]->id].follows_layer || !facts[n->id].precedes_layer)
        return LAYER_NONE;
    return node_is(n, PRIMITIVE_MATMUL) ? kind_of_matmul(n) : node_is(n, PRIMITIVE_CONV) ? kind_of_conv(n) : LAYER_NONE;
}

status layers_classify(const graph *g, const node_list *order, const pass_options *options, arena *memory,
                       layer_kind **out) {
    depth_facts *facts = ARENA_NEW(memory, depth_facts, g->node_count);
    TRY_ALLOC(facts && (*out = ARENA_NEW(memory, layer_kind, g->node_count)));
    find_depths(order, facts);
    for (size_t i = 0; i < order->count; i++)
        (*out)[order->items[i]->id] = kind_of(order->items[i], options, facts);
    return NULL;
}
