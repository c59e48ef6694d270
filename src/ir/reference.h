/* The primitives' references, which primitive.c lists, and what they share. */
#pragma once

#include "ir/primitive.h"

#define REFERENCE(name)                                                                                                \
    status name(UNUSED const attributes *how, UNUSED const tensor *inputs, UNUSED int input_count,                     \
                const tensor *result, UNUSED const allocator *memory)
#define SAMPLE(name)                                                                                                   \
    double name(UNUSED const attributes *how, const tensor *inputs, UNUSED int input_count, const int64_t *coords)

REFERENCE(constant_reference);
REFERENCE(iota_reference);
REFERENCE(elementwise_reference);
REFERENCE(reshape_reference);
REFERENCE(transpose_reference);
REFERENCE(slice_reference);
REFERENCE(broadcast_reference);
REFERENCE(window_reference);
REFERENCE(pad_reference);
REFERENCE(concat_reference);
REFERENCE(static_inputs_reference);
REFERENCE(gather_reference);
REFERENCE(scatter_reference);
REFERENCE(reduce_reference);
REFERENCE(norm_reference);
REFERENCE(moments_reference);
REFERENCE(softmax_reference);
REFERENCE(scan_reference);
REFERENCE(sort_reference);
REFERENCE(conv_reference);
REFERENCE(matmul_reference);
REFERENCE(packed_matmul_reference);
REFERENCE(low_rank_update_reference);
REFERENCE(attention_reference);
REFERENCE(attention8_reference);
REFERENCE(random_reference);
REFERENCE(suppress_reference);
REFERENCE(roi_align_reference);
REFERENCE(fourier_reference);
REFERENCE(recurrent_reference);

SAMPLE(conv_sample);
SAMPLE(matmul_sample);
SAMPLE(packed_matmul_sample);
SAMPLE(attention_sample);
SAMPLE(attention8_sample);

/* Runs the statement for each point of a shape that has elements, in row-major order. */
#define FOR_EACH_POINT(coords, of)                                                                                     \
    for (int64_t coords[RANK_MAX] = {0}, coords##_more = 1; coords##_more; coords##_more = shape_next((of), coords))

/* ELEMENT(x, 2, 3) reads x[2, 3]. */
#define ELEMENT(of, ...) tensor_get(of, (int64_t[RANK_MAX]){__VA_ARGS__})

/* The same tensor, with the element at `coords` as its first. */
tensor tensor_from(const tensor *whole, const int64_t *coords);
/* A view primitive's result, in its operand's memory. False for a reshape of an operand that is not dense. */
bool tensor_view(primitive_id id, const attributes *how, const tensor *x, const shape *to, tensor *out);
/* Folds one more element into a SUM, MEAN (as a sum), PRODUCT, MAX, MIN or REPLACE. */
scalar reduce_combine(reduce_kind kind, dtype type, scalar total, scalar next);
