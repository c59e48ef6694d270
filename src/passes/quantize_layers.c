/* Gives layers 8-bit operands, and scales their sums back. docs/eight-bits.md has the recipe and its reasons. */
#include <math.h>

#include "passes/codes.h"
#include "passes/layers.h"
#include "passes/row_bounds.h"

enum { SWEEPS_MAX = 8 };
/* FP8 has range to spare, so inputs may exceed the samples by at least this much. */
#define FLOAT_HEADROOM 4
/* An int8 channel's scale follows its own range to this power, and the widest channel's for the rest, since what a
 * narrow channel gains its weights lose. On AnimeJaNai Compact this gives 2 to 5 dB more than one scale for all. */
#define OWN_RANGE_POWER 0.75f
#define RANGE_RATIO_MAX 256

typedef struct quantizing {
    layer_kind *kinds;
    float **scales; /* by node id: of each input channel, if samples gave them */
    table agreed, bounds;
} quantizing;

static void scales_from_ranges(dtype type, const float *ranges, float widest, int64_t count, float *out) {
    const float highest = (float)dtype_row_of(type)->highest;
    for (int64_t i = 0; i < count; i++) {
        const float share = ranges ? fmaxf(ranges[i] / widest, 1.0f / RANGE_RATIO_MAX) : 1;
        out[i] = dtype_is_float(type) ? exp2f(ceilf(log2f(FLOAT_HEADROOM * widest / highest)))
                                      : powf(share, OWN_RANGE_POWER) * widest / highest;
    }
}

/* Ranges for other channels, as another shape of the model may give a node, still bound these. */
static status find_scales(rewriting *r, const node *layer, float **out) {
    const int64_t channels = layer->inputs[0]->shape.dims[layer_channel_axis(layer)];
    int64_t count = 0;
    const float *ranges = r->options->find_ranges(r->options->user, layer->origin, &count);
    float widest = 0;
    for (int64_t i = 0; i < count; i++)
        widest = fmaxf(widest, ranges[i]);
    if (widest < ROW_MAGNITUDE_MIN)
        return NULL;
    TRY_ALLOC(*out = ARENA_NEW(&r->scratch, float, channels));
    scales_from_ranges(r->options->eight_bits, count == channels ? ranges : NULL, widest, channels, *out);
    return NULL;
}

/* Layers that read one value then quantise it alike. Any that still differ merely have a copy each. */
static status agree_on_scales(rewriting *r, quantizing *q) {
    bool raised = true;
    for (int sweep = 0; raised && sweep < SWEEPS_MAX; sweep++) {
        raised = false;
        for (size_t i = 0; i < r->order.count; i++) {
            const node *n = r->order.items[sweep % 2 ? r->order.count - 1 - i : i];
            if (q->scales[n->id])
                TRY(codes_agree(&q->agreed, &r->scratch, n->inputs[0], layer_channel_axis(n), q->scales[n->id],
                                &raised));
        }
    }
    return NULL;
}

static status analyse(rewriting *r) {
    quantizing *q = r->state = ARENA_NEW(&r->scratch, quantizing, 1);
    TRY_ALLOC(q && (q->scales = ARENA_NEW(&r->scratch, float *, r->g->node_count)));
    q->agreed.allocator = q->bounds.allocator = r->scratch.allocator;
    TRY(layers_classify(r->g, &r->order, r->options, &r->scratch, &q->kinds));
    for (size_t i = 0; i < r->order.count; i++) {
        const node *n = r->order.items[i];
        if (q->kinds[n->id] == LAYER_LINEAR || q->kinds[n->id] == LAYER_CONV)
            TRY(find_scales(r, n, &q->scales[n->id]));
    }
    return agree_on_scales(r, q);
}

static void finish(rewriting *r) {
    quantizing *q = r->state;
    table_release(&q->agreed);
    table_release(&q->bounds);
}

static coded measure_rows(const rewriting *r, node *x) {
    if (!r->options->target.quantizes_in_steps)
        return codes_by_largest(r, x, 1u << (x->shape.rank - 1));
    node *codes = ir_quantize_rows(r->g, codes_source(r->g, x), r->options->eight_bits);
    return (coded){codes, ir_row_scales(r->g, codes)};
}

/* Borrowed weights may change, so each run quantises them again: in one pass, as rows. */
static coded quantize_matrix(const rewriting *r, node *weights) {
    if (!weights)
        return (coded){0};
    const int last = weights->shape.rank - 1;
    if (weights->constant)
        return codes_by_largest(r, weights, 1u << (last - 1));
    node *turned = ir_move_axis(r->g, weights, last, last - 1);
    const coded rows = turned ? measure_rows(r, turned) : (coded){0};
    return (coded){ir_move_axis(r->g, rows.codes, last, last - 1), ir_move_axis(r->g, rows.scale, last, last - 1)};
}

/* In FP8. */
static node *column_lengths(const rewriting *r, node *weights) {
    graph *g = r->g;
    if (!weights->constant)
        return ir_with(g, OP_MUL, quantize_matrix(r, weights).scale, dtype_row_of(r->options->eight_bits)->highest);
    node *wide = ir_cast(g, weights, INGOT_FLOAT32);
    return ir_unary(g, OP_SQRT,
                    ir_reduce(g, ir_binary(g, OP_MUL, wide, wide), 1u << (weights->shape.rank - 2), REDUCE_SUM));
}

/* The sums, with the weights' scales applied, one for each filter or column. `input_scales` may be NULL. */
static node *multiply(const rewriting *r, const node *layer, node *codes, node *input_scales, dtype type) {
    graph *g = r->g;
    const bool convolves = node_is(layer, PRIMITIVE_CONV);
    const int rank = layer->shape.rank;
    node *weights = convolves ? layer->inputs[1] : node_unbroadcast(layer->inputs[1]);
    const bool by_channel = input_scales && input_scales->shape.rank;
    if (by_channel)
        weights = ir_binary(g, OP_MUL, ir_cast(g, weights, INGOT_FLOAT32), input_scales);
    const coded w = convolves ? codes_by_largest(r, weights, (1u << rank) - 2) : quantize_matrix(r, weights);
    node *zero = ir_integer(g, r->options->eight_bits, 0), *operands[] = {codes, w.codes, zero, zero};
    node *sums = convolves ? ir_quantized_conv(g, operands, &layer->attributes->conv, INGOT_FLOAT32)
                           : ir_quantized_matmul(g, operands, INGOT_FLOAT32);
    node *scale = convolves ? ir_move_axis(g, w.scale, 0, 1) : w.scale;
    return ir_scale(g, sums, input_scales && !by_channel ? ir_binary(g, OP_MUL, scale, input_scales) : scale, type);
}

static node *with_sampled_scales(const rewriting *r, const node *layer, const float *scales) {
    node *x = layer->inputs[0];
    const int axis = layer_channel_axis(layer), rank = x->shape.rank;
    node *vector =
        codes_scale_vector(r->g, scales, x->shape.dims[axis], node_is(layer, PRIMITIVE_CONV) ? 1 : rank - 2, rank);
    return multiply(r, layer, codes_by_channel(r, x, axis, scales), vector, layer->type);
}

static node *with_row_scales(const rewriting *r, const node *layer, coded x) {
    return ir_scale(r->g, multiply(r, layer, x.codes, NULL, INGOT_FLOAT32), x.scale, layer->type);
}

static node *with_bounded_rows(const rewriting *r, const node *layer, node *bound) {
    node *scales = ir_with(r->g, OP_MUL, ir_with(r->g, OP_MAX, bound, ROW_MAGNITUDE_MIN),
                           1 / dtype_row_of(r->options->eight_bits)->highest);
    return with_row_scales(r, layer, codes_by_row(r, layer->inputs[0], scales));
}

static node *with_measured_rows(const rewriting *r, const node *layer) {
    graph *g = r->g;
    const dtype type = r->options->eight_bits;
    const coded rows = measure_rows(r, layer->inputs[0]);
    node *result = with_row_scales(r, layer, rows);
    if (dtype_is_float(type) && !row_bounds_note(g, &((quantizing *)r->state)->bounds, result,
                                                 ir_with(g, OP_MUL, rows.scale, dtype_row_of(type)->highest),
                                                 column_lengths(r, node_unbroadcast(layer->inputs[1]))))
        return graph_fail_with(g, status_out_of_memory());
    return result;
}

static node *with_eight_bit_kernels(graph *g, const node *n) {
    attention_attributes how = n->attributes->attention;
    how.eight_bits = true;
    return ir_attention(g, n->inputs[0], n->inputs[1], n->inputs[2], false, NULL, &how);
}

/* A bound holds for any input, so it comes before samples. Only a norm measures rows at no cost. */
static node *quantize_layer(rewriting *r, node *n) {
    const quantizing *q = r->state;
    const layer_kind kind = q->kinds[r->original->id];
    const float *scales = q->scales[r->original->id];
    if (kind == LAYER_NONE || n->op != r->original->op)
        return NULL;
    if (kind == LAYER_ATTENTION)
        return with_eight_bit_kernels(r->g, n);
    node *bound = kind == LAYER_LINEAR && dtype_is_float(r->options->eight_bits)
                      ? row_bounds_find(r->g, &q->bounds, n->inputs[0])
                      : NULL;
    if (bound)
        return with_bounded_rows(r, n, bound);
    if (scales)
        return with_sampled_scales(r, n, scales);
    return kind == LAYER_CONV ? NULL : with_measured_rows(r, n);
}

const rewrite_pass quantize_layers_pass = {analyse, quantize_layer, finish};
