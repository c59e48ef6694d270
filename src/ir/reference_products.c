/* References of convolution, matrix product and attention. */
#include <math.h>

#include "base/arith.h"
#include "ir/reference.h"

/* Elements `offset`, `offset + stride`... of a tensor's memory. */
typedef struct line {
    const tensor *of;
    int64_t offset, stride;
    double zero_point;
} line;

static line line_at(const tensor *of, const int64_t *coords, int along) {
    line found = {of, 0, of->strides[along]};
    for (int axis = 0; axis < of->shape.rank; axis++)
        found.offset += axis == along ? 0 : coords[axis] * of->strides[axis];
    return found;
}

static scalar line_get(line from, int64_t index) {
    return scalar_load(from.of->type, from.of->data, from.offset + index * from.stride);
}

static double line_get_float32(line from, int64_t index) {
    float value;
    memcpy(&value, (const char *)from.of->data + (from.offset + index * from.stride) * 4, sizeof value);
    return value;
}

static double as_number(scalar value, dtype type) {
    return dtype_is_float(type) ? value.f : (double)value.i;
}

static double line_get_centred(line from, int64_t index) {
    return as_number(line_get(from, index), from.of->type) - from.zero_point;
}

static void read_zero_points(const tensor *inputs, int input_count, int64_t column, line *a, line *b) {
    if (input_count == QUANTIZED_OPERANDS) {
        a->zero_point = as_number(tensor_get(&inputs[2], &column), inputs[2].type);
        b->zero_point = as_number(tensor_get(&inputs[3], &column), inputs[3].type);
    }
}

static double dot(line a, line b, int64_t count) {
    double total = 0;
    if (a.of->type == INGOT_FLOAT32 && b.of->type == INGOT_FLOAT32 && !a.zero_point && !b.zero_point)
        for (int64_t i = 0; i < count; i++)
            total += line_get_float32(a, i) * line_get_float32(b, i);
    else
        for (int64_t i = 0; i < count; i++)
            total += line_get_centred(a, i) * line_get_centred(b, i);
    return total;
}

/* Replaces narrow floats with fp32 copies, which `dot` reads several times faster. */
static status widen(tensor *operands, int count, arena *scratch) {
    for (tensor *x = operands; x < operands + count; x++) {
        if (!dtype_is_float(x->type) || dtype_size(x->type) > 2)
            continue;
        float *values = ARENA_NEW(scratch, float, shape_elements(&x->shape));
        TRY_ALLOC(values);
        tensor wide = tensor_dense(INGOT_FLOAT32, &x->shape, values);
        tensor_copy(x, &wide);
        *x = wide;
    }
    return NULL;
}

static status sample_everywhere(primitive_id id, const attributes *how, const tensor *inputs, int input_count,
                                const tensor *result, const allocator *memory) {
    arena scratch = {.allocator = memory};
    tensor operands[QUANTIZED_OPERANDS];
    memcpy(operands, inputs, (size_t)input_count * sizeof *inputs);
    status failure = widen(operands, 2, &scratch);
    if (!failure)
        FOR_EACH_POINT (at, &result->shape) {
            double sum = primitive_get(id)->sample(how, operands, input_count, at);
            tensor_set(result, at, dtype_is_float(result->type) ? (scalar){.f = sum} : (scalar){.i = (int64_t)sum});
        }
    arena_release(&scratch);
    return failure;
}

/* The taps of one spatial axis that fall inside the input. */
typedef struct tap_range {
    int64_t count, x_step, weight_step;
} tap_range;

SAMPLE(conv_sample) {
    const tensor *x = &inputs[0], *weights = &inputs[1];
    int64_t channels = weights->shape.dims[1], group = coords[1] / (weights->shape.dims[0] / how->conv.groups);
    line a = {x, coords[0] * x->strides[0] + group * channels * x->strides[1], x->strides[1]};
    line b = {weights, coords[1] * weights->strides[0], weights->strides[1]};
    read_zero_points(inputs, input_count, coords[1], &a, &b);
    tap_range taps[SPATIAL_MAX] = {{1}, {1}, {1}};
    for (int i = 0, axis = 2; axis < x->shape.rank; i++, axis++) {
        int64_t dilation = how->conv.dilations[i],
                start = coords[axis] * how->conv.strides[i] - how->conv.pads_before[i];
        int64_t first = ceil_div(max_i64(-start, 0), dilation);
        int64_t end = min_i64(weights->shape.dims[axis], ceil_div(max_i64(x->shape.dims[axis] - start, 0), dilation));
        taps[i] = (tap_range){end - first, dilation * x->strides[axis], weights->strides[axis]};
        a.offset += (start + first * dilation) * x->strides[axis];
        b.offset += first * weights->strides[axis];
    }
    double total = 0;
    for (int64_t i = 0; i < taps[0].count; i++)
        for (int64_t j = 0; j < taps[1].count; j++)
            for (int64_t k = 0; k < taps[2].count; k++) {
                line pixel = a, filter = b;
                pixel.offset += i * taps[0].x_step + j * taps[1].x_step + k * taps[2].x_step;
                filter.offset += i * taps[0].weight_step + j * taps[1].weight_step + k * taps[2].weight_step;
                total += dot(pixel, filter, channels);
            }
    return total;
}

REFERENCE(conv_reference) {
    return sample_everywhere(PRIMITIVE_CONV, how, inputs, input_count, result, memory);
}

SAMPLE(matmul_sample) {
    int last = inputs[0].shape.rank - 1;
    line a = line_at(&inputs[0], coords, last), b = line_at(&inputs[1], coords, last - 1);
    read_zero_points(inputs, input_count, coords[last], &a, &b);
    return dot(a, b, inputs[0].shape.dims[last]);
}

/* Where the change is under about eight units in the last place, this adds a hash of the element's place below that
 * unit, and cuts the sum to the type's digits. Larger changes differ enough among themselves. */
static float add_dithered(float weight, float change, dtype type, uint32_t place) {
    const uint32_t dropped = type == INGOT_BFLOAT16 ? 0xffff : type == INGOT_FLOAT16 ? 0x1fff : 0;
    float sum = weight + change;
    uint32_t bits, hash = place * 0x9E3779B1u;
    hash = (hash ^ hash >> 15) * 0x85EBCA6Bu >> 16;
    memcpy(&bits, &sum, sizeof bits);
    if (fabsf(change) < fabsf(weight) * (float)dropped * 0x1p-20f)
        bits = (bits + (hash & dropped)) & ~dropped;
    memcpy(&sum, &bits, sizeof bits);
    return sum;
}

REFERENCE(low_rank_update_reference) {
    const double scale = ELEMENT(&inputs[3], 0).f;
    FOR_EACH_POINT (at, &result->shape) {
        const float change = (float)(scale * matmul_sample(how, inputs + 1, 2, at));
        const uint32_t place = (uint32_t)(at[0] * result->shape.dims[1] + at[1]);
        tensor_set(result, at,
                   (scalar){.f = add_dithered((float)tensor_get(inputs, at).f, change, result->type, place)});
    }
    return NULL;
}

REFERENCE(matmul_reference) {
    if (dtype_is_float(result->type) || input_count == QUANTIZED_OPERANDS)
        return sample_everywhere(PRIMITIVE_MATMUL, how, inputs, input_count, result, memory);
    int last = result->shape.rank - 1;
    FOR_EACH_POINT (at, &result->shape) {
        line a = line_at(&inputs[0], at, last), b = line_at(&inputs[1], at, last - 1);
        uint64_t total = 0;
        for (int64_t i = 0; i < inputs[0].shape.dims[last]; i++)
            total += (uint64_t)line_get(a, i).i * (uint64_t)line_get(b, i).i;
        tensor_set(result, at, (scalar){.i = (int64_t)total});
    }
    return NULL;
}

SAMPLE(packed_matmul_sample) {
    const packed_attributes *p = &how->packed;
    const line a = line_at(&inputs[0], coords, 1);
    const line scales = line_at(&inputs[2], coords, 0), zeros = line_at(&inputs[3], coords, 0);
    double total = 0;
    for (int64_t k = 0; k < inputs[0].shape.dims[1]; k++) {
        const int64_t at = k * p->depth_stride + coords[1] * p->column_stride, pair = at / 2;
        const scalar field[] = {tensor_get(&inputs[1], &pair), {.i = at % 2 * 4}};
        const double code = (double)elementwise_apply(OP_BIT_FIELD, INGOT_UINT8, p->codes, field).i;
        total += line_get(a, k).f * (code - line_get(zeros, k / p->block).f) * line_get(scales, k / p->block).f;
    }
    return total;
}

REFERENCE(packed_matmul_reference) {
    return sample_everywhere(PRIMITIVE_PACKED_MATMUL, how, inputs, input_count, result, memory);
}

/* What the bias and the mask add to one score. */
static double added_to_score(const attention_attributes *how, const tensor *inputs, int input_count,
                             const int64_t *coords, int64_t key) {
    double bias = attention_has_bias(input_count) ? line_get(line_at(&inputs[ATTENTION_BIAS], coords, 3), key).f : 0;
    if (!attention_has_mask(input_count))
        return bias;
    const int64_t tile[] = {coords[0], coords[1], coords[2] / MASK_TILE, key / MASK_TILE};
    int64_t kind = tensor_get(&inputs[input_count - 1], tile).i;
    if (kind)
        return kind == MASK_TILE_ZERO ? bias : -INFINITY;
    double mask = line_get(line_at(&inputs[input_count - 2], coords, 3), key).f;
    return how->mask_replaces && mask != 0 ? mask : bias + mask;
}

/* Computes `count` consecutive elements of one query's result, from `coords` on, with a running softmax. */
static void attend(const attention_attributes *how, const tensor *inputs, int input_count, const int64_t *coords,
                   int64_t count, double *out) {
    const bool has_bias = input_count > ATTENTION_BIAS;
    const tensor *q = &inputs[0], *k = &inputs[1], *v = &inputs[2];
    int64_t keys = k->shape.dims[2], at[] = {coords[0], coords[1] / (q->shape.dims[1] / k->shape.dims[1]), 0, 0};
    if (how->causal)
        keys = min_i64(keys, coords[2] + how->causal_offset + 1);
    double largest = -INFINITY, total = 0;
    memset(out, 0, (size_t)count * sizeof *out);
    for (; at[2] < keys; at[2]++) {
        double score = how->scale * dot(line_at(q, coords, 3), line_at(k, at, 3), q->shape.dims[3]);
        if (has_bias)
            score += added_to_score(how, inputs, input_count, coords, at[2]);
        /* In fp32 a huge mask swallows the score, which is what evens out a fully masked row. */
        if (has_bias && q->type != INGOT_FLOAT64)
            score = (float)score;
        if (score == -INFINITY)
            continue;
        double kept = score > largest ? exp(largest - score) : 1;
        largest = fmax(largest, score);
        double weight = exp(score - largest);
        total = total * kept + weight;
        line values = line_at(v, at, 3);
        for (int64_t i = 0; i < count; i++)
            out[i] = out[i] * kept + weight * line_get(values, coords[3] + i).f;
    }
    for (int64_t i = 0; i < count; i++)
        out[i] = total == 0 && how->zero_masked ? 0 : out[i] / total;
}

SAMPLE(attention_sample) {
    if (how->attention.eight_bits)
        return attention8_sample(how, inputs, input_count, coords);
    double element;
    attend(&how->attention, inputs, input_count, coords, 1, &element);
    return element;
}

REFERENCE(attention_reference) {
    if (how->attention.eight_bits)
        return attention8_reference(how, inputs, input_count, result, memory);
    arena scratch = {.allocator = memory};
    tensor operands[ATTENTION_OPERANDS_MAX];
    memcpy(operands, inputs, (size_t)input_count * sizeof *inputs);
    int64_t width = result->shape.dims[3];
    shape queries = result->shape;
    queries.dims[3] = 1;
    double *row = ARENA_NEW(&scratch, double, width);
    status failure = row ? widen(operands, 3, &scratch) : status_out_of_memory();
    if (!failure)
        FOR_EACH_POINT (at, &queries) {
            attend(&how->attention, operands, input_count, at, width, row);
            for (int64_t i = 0; i < width; i++)
                tensor_set(result, (int64_t[]){at[0], at[1], at[2], i}, (scalar){.f = row[i]});
        }
    arena_release(&scratch);
    return failure;
}
