/* The recipe of 8-bit attention, which follows SageAttention2 (Zhang et al., 2024):
 *
 *   - Keys lose their mean, which changes no softmax. That of a few evenly spaced keys serves as well.
 *   - Queries and keys are int8. Each query has a scale, and each tile of keys has four.
 *   - Values are FP8, with a scale for each tile.
 *   - Weights are FP8, and relative to the highest score in their tile. An FP8 code is nearly eight times the
 *     logarithm of its value, so it is found from the score with no exponential.
 *   - Tiles are summed in full precision. */
#include <math.h>

#include "base/arith.h"
#include "ir/reference.h"

enum { TILE = 128, WIDTH_MAX = 128, MEAN_KEYS = 64, KEY_GROUPS = 4, QUERIES_MAX = 16, TOP_CODE = 126 };

typedef struct key_tile {
    int count;
    float key_scales[KEY_GROUPS], value_scale;
    int8_t keys[TILE][WIDTH_MAX];
    uint8_t values[TILE][WIDTH_MAX];
} key_tile;

typedef struct query {
    int8_t codes[WIDTH_MAX];
    double scale, base, total, sums[WIDTH_MAX];
} query;

typedef struct head {
    tensor q, k, v; /* from this head's first element */
    float mean[WIDTH_MAX], fp8_values[256];
} head;

static float element(const tensor *of, int64_t row, int64_t channel) {
    return (float)scalar_load(of->type, of->data, row * of->strides[2] + channel * of->strides[3]).f;
}

static float larger_magnitude(float largest, float value) {
    return fabsf(value) > largest || isnan(value) ? fabsf(value) : largest;
}

static float scale_for(float largest, dtype codes) {
    return larger_magnitude(ROW_MAGNITUDE_MIN, largest) / (float)dtype_row_of(codes)->highest;
}

static scalar saturate(double value, dtype codes) {
    return elementwise_apply(OP_SATURATE, INGOT_FLOAT32, codes, &(scalar){.f = value});
}

static void open_head(const tensor *inputs, const int64_t *coords, head *h) {
    const int64_t key_head = coords[1] / (inputs[0].shape.dims[1] / inputs[1].shape.dims[1]);
    *h = (head){tensor_from(&inputs[0], (int64_t[RANK_MAX]){coords[0], coords[1]}),
                tensor_from(&inputs[1], (int64_t[RANK_MAX]){coords[0], key_head}),
                tensor_from(&inputs[2], (int64_t[RANK_MAX]){coords[0], key_head})};
    for (int64_t i = 0; i < MEAN_KEYS; i++)
        for (int64_t c = 0; c < h->k.shape.dims[3]; c++)
            h->mean[c] += element(&h->k, i * h->k.shape.dims[2] / MEAN_KEYS, c) / MEAN_KEYS;
    for (int code = 0; code < 256; code++)
        h->fp8_values[code] = (float)scalar_load(INGOT_FLOAT8E4M3FN, &(uint8_t){(uint8_t)code}, 0).f;
}

static int group_of(int key) {
    return key / 2 % KEY_GROUPS;
}

static void quantize_keys(const head *h, int64_t first, key_tile *t) {
    const int64_t width = h->k.shape.dims[3];
    float largest[KEY_GROUPS] = {0};
    for (int i = 0; i < t->count; i++)
        for (int64_t c = 0; c < width; c++)
            largest[group_of(i)] = larger_magnitude(largest[group_of(i)], element(&h->k, first + i, c) - h->mean[c]);
    for (int group = 0; group < KEY_GROUPS; group++)
        t->key_scales[group] = scale_for(largest[group], INGOT_INT8);
    for (int i = 0; i < t->count; i++)
        for (int64_t c = 0; c < width; c++) {
            const float centred = element(&h->k, first + i, c) - h->mean[c];
            t->keys[i][c] = (int8_t)saturate(centred * (1 / t->key_scales[group_of(i)]), INGOT_INT8).i;
        }
}

static void quantize_values(const head *h, int64_t first, key_tile *t) {
    const int64_t width = h->v.shape.dims[3];
    float largest = 0;
    for (int i = 0; i < t->count; i++)
        for (int64_t c = 0; c < width; c++)
            largest = larger_magnitude(largest, element(&h->v, first + i, c));
    t->value_scale = scale_for(largest, INGOT_FLOAT8E4M3FN);
    for (int i = 0; i < t->count; i++)
        for (int64_t c = 0; c < width; c++)
            scalar_store(INGOT_FLOAT8E4M3FN, t->values[i], c,
                         saturate(element(&h->v, first + i, c) * (1 / t->value_scale), INGOT_FLOAT8E4M3FN));
}

static void open_query(const head *h, int64_t row, double score_scale, query *out) {
    float largest = 0;
    for (int64_t c = 0; c < h->q.shape.dims[3]; c++)
        largest = larger_magnitude(largest, element(&h->q, row, c));
    const float scale = scale_for(largest, INGOT_INT8);
    *out = (query){.scale = scale * score_scale, .base = -INFINITY};
    for (int64_t c = 0; c < h->q.shape.dims[3]; c++)
        out->codes[c] = (int8_t)saturate(element(&h->q, row, c) * (1 / scale), INGOT_INT8).i;
}

static void add_tile(const head *h, const key_tile *t, query *to) {
    double scores[TILE], top = -INFINITY;
    for (int i = 0; i < t->count; i++) {
        int32_t sum = 0;
        for (int64_t c = 0; c < h->q.shape.dims[3]; c++)
            sum += to->codes[c] * t->keys[i][c];
        scores[i] = sum * to->scale * t->key_scales[group_of(i)];
        top = fmax(top, scores[i]);
    }
    const double base = fmax(to->base, top), kept = exp(to->base - base), share = exp(top - base);
    to->base = base;
    to->total *= kept;
    for (int64_t c = 0; c < h->v.shape.dims[3]; c++)
        to->sums[c] *= kept;
    for (int i = 0; i < t->count; i++) {
        const double code = rint(TOP_CODE + 8 * M_LOG2E * (scores[i] - top));
        const double weight = share * (isnan(code) ? NAN
                                       : code > 0  ? h->fp8_values[(int)code]
                                                   : 0),
                     factor = weight * t->value_scale;
        to->total += weight;
        for (int64_t c = 0; c < h->v.shape.dims[3]; c++)
            to->sums[c] += factor * h->fp8_values[t->values[i][c]];
    }
}

static void attend(const attention_attributes *how, const tensor *inputs, const int64_t *coords, int count,
                   query *out) {
    head h;
    key_tile tile;
    open_head(inputs, coords, &h);
    for (int i = 0; i < count; i++)
        open_query(&h, coords[2] + i, how->scale, &out[i]);
    for (int64_t first = 0; first < h.k.shape.dims[2]; first += TILE) {
        tile.count = (int)min_i64(TILE, h.k.shape.dims[2] - first);
        quantize_keys(&h, first, &tile);
        quantize_values(&h, first, &tile);
        for (int i = 0; i < count; i++)
            add_tile(&h, &tile, &out[i]);
    }
}

SAMPLE(attention8_sample) {
    query one;
    attend(&how->attention, inputs, coords, 1, &one);
    return one.sums[coords[3]] / one.total;
}

REFERENCE(attention8_reference) {
    const int64_t *dims = result->shape.dims;
    FOR_EACH_POINT (at, &SHAPE(dims[0], dims[1], ceil_div(dims[2], QUERIES_MAX))) {
        query queries[QUERIES_MAX];
        const int64_t first = at[2] * QUERIES_MAX;
        const int count = (int)min_i64(QUERIES_MAX, dims[2] - first);
        attend(&how->attention, inputs, (int64_t[]){at[0], at[1], first}, count, queries);
        for (int i = 0; i < count; i++)
            for (int64_t c = 0; c < dims[3]; c++)
                tensor_set(result, (int64_t[]){at[0], at[1], first + i, c},
                           (scalar){.f = queries[i].sums[c] / queries[i].total});
    }
    return NULL;
}
