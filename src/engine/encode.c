#include "engine/encode.h"

#include <math.h>

#include "onnx/coded.h"

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Both round to even, for a value that is in range. Adding a large power of two leaves whole steps in the low bits. */
static uint8_t to_int8(float value) {
    return (uint8_t)bits_of(value + 0x1.8p23f);
}

static uint8_t to_e4m3(float value) {
    const uint32_t bits = bits_of(value), magnitude = bits & 0x7fffffff;
    const uint32_t normal = (magnitude - (120u << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
    return (uint8_t)((fabsf(value) < 0x1p-6f ? bits_of(fabsf(value) + 0x1p14f) : normal) | (bits >> 24 & 0x80));
}

static float load(const encoding *e, int64_t index) {
    uint16_t half;
    if (e->source == INGOT_FLOAT32) {
        float value;
        memcpy(&value, (const char *)e->tensor->bytes + 4 * index, sizeof value);
        half = e->narrow == INGOT_FLOAT16 ? float16_narrow(value) : bfloat16_narrow(value);
    } else {
        memcpy(&half, (const char *)e->tensor->bytes + 2 * index, sizeof half);
    }
    return e->narrow == INGOT_FLOAT16 ? float16_widen(half) : bfloat16_widen(half);
}

/* A position along one axis, for elements that are visited in order. */
typedef struct counter {
    int64_t stride, size, at, within;
} counter;

static counter counter_at(const shape *of, int axis, int64_t index) {
    int64_t strides[RANK_MAX];
    shape_dense_strides(of, strides);
    return (counter){strides[axis], of->dims[axis], index / strides[axis] % of->dims[axis], index % strides[axis]};
}

static void counter_advance(counter *c) {
    if (++c->within < c->stride)
        return;
    c->within = 0;
    c->at = c->at + 1 < c->size ? c->at + 1 : 0;
}

/* With no `codes`, raises each line's number to its largest magnitude. Otherwise each is the reciprocal of a scale. */
static void visit(const encoding *e, int64_t first, int64_t count, float *numbers, uint8_t *codes) {
    const shape *of = &e->tensor->shape;
    const float *channel_scales = e->how->channel_scales;
    const bool integers = e->tensor->stored == INGOT_INT8;
    const counter along = counter_at(of, e->how->scale_axis, 0);
    for (int64_t start = first * along.stride; start < shape_elements(of); start += along.size * along.stride) {
        counter line = {along.stride, count},
                channel = counter_at(of, channel_scales ? e->how->channel_axis : 0, start);
        for (int64_t i = start; i < start + count * along.stride; i++) {
            const float value = channel_scales ? load(e, i) * channel_scales[channel.at] : load(e, i);
            if (codes)
                codes[i] = integers ? to_int8(value * numbers[line.at]) : to_e4m3(value * numbers[line.at]);
            else if (fabsf(value) > numbers[line.at] || isnan(value))
                numbers[line.at] = fabsf(value);
            counter_advance(&line);
            counter_advance(&channel);
        }
    }
}

static void write_shared(const encoding *e, const coded_layout *layout, char *place) {
    const int64_t elements = shape_elements(&e->tensor->shape);
    memset(place + elements, 0, (size_t)(layout->scales - elements));
    for (int64_t i = 0; i < (layout->end - layout->factors) / 4; i++)
        memcpy(place + layout->factors + 4 * i, &(float){1 / e->how->channel_scales[i]}, sizeof(float));
}

bool encode_lines(const encoding *e, int64_t first, int64_t count, char *place) {
    const coded_layout layout = onnx_coded_layout(e->tensor);
    const float highest = (float)dtype_row_of(e->tensor->stored)->highest;
    float numbers[ENCODED_LINES_MAX] = {0};
    bool finite = true;
    visit(e, first, count, numbers, NULL);
    for (int64_t i = 0; i < count; i++) {
        const float scale = isfinite(numbers[i]) ? fmaxf(numbers[i], ROW_MAGNITUDE_MIN) / highest : NAN;
        memcpy(place + layout.scales + 4 * (first + i), &scale, sizeof scale);
        numbers[i] = 1 / scale;
        finite &= !isnan(scale);
    }
    visit(e, first, count, numbers, (uint8_t *)place);
    if (!first)
        write_shared(e, &layout, place);
    return finite;
}
