/* Node builders. Each checks its operands, simplifies, and folds small constants, so it may return any equal value.
 *
 * A result with no elements is always a CONSTANT, and an operand with no elements never reaches a node.
 * Axes are never negative. For failures, see graph.h.
 */
#pragma once

#include "ir/graph.h"

node *ir_input(graph *g, int index, dtype type, shape of);
/* An input that passes and tactics treat as weights. */
node *ir_borrowed_weights(graph *g, int index, dtype type, shape of);
/* Copies the bytes, and is identified by them. */
node *ir_constant(graph *g, dtype type, shape of, const void *bytes);
/* Borrows the bytes, reads them only if they are few, and is identified by `identity`. */
node *ir_weights(graph *g, dtype type, shape of, const void *bytes, digest identity);
/* Of rank 0, cast to `type`. */
node *ir_float(graph *g, dtype type, double value);
node *ir_integer(graph *g, dtype type, int64_t value);
/* Of any shape, with every element `value`. */
node *ir_filled(graph *g, dtype type, shape of, double value);
node *ir_iota(graph *g, int64_t count);

/* Operands share one type, and broadcast as in NumPy. */
node *ir_unary(graph *g, elementwise_op op, node *a);
node *ir_binary(graph *g, elementwise_op op, node *a, node *b);
node *ir_where(graph *g, node *condition, node *yes, node *no);
node *ir_cast(graph *g, node *x, dtype to);
/* `a op value`, with the value in a's type. */
node *ir_with(graph *g, elementwise_op op, node *a, double value);
/* All three operands are fp32, so that codes are cast to it before they are dequantised. */
node *ir_quantize(graph *g, node *x, node *scale, node *zero_point, dtype to);
node *ir_dequantize(graph *g, node *x, node *scale, node *zero_point);
/* These take fp32 too. */
node *ir_saturate(graph *g, node *x, dtype to);
node *ir_scale(graph *g, node *x, node *factor, dtype to);
node *ir_bit_field(graph *g, node *bytes, node *shifts, dtype type);
/* The elements that uint8 bytes hold along their last axis, lowest bits first. */
node *ir_unpack(graph *g, node *bytes, dtype type);

node *ir_reshape(graph *g, node *x, shape to);
node *ir_unsqueeze(graph *g, node *x, int axis);
node *ir_squeeze(graph *g, node *x, int axis);
node *ir_transpose(graph *g, node *x, const int *permutation);
node *ir_move_axis(graph *g, node *x, int from, int to);
node *ir_slice(graph *g, node *x, const int64_t *start, const int64_t *step, shape to);
node *ir_slice_axis(graph *g, node *x, int axis, int64_t start, int64_t count, int64_t step);
/* May add leading axes. */
node *ir_broadcast(graph *g, node *x, shape to);
/* As many windows of `size` as fit. */
node *ir_window(graph *g, node *x, int axis, int64_t size, int64_t step, int64_t dilation);
/* Negative amounts cut. `fill` has one element. */
node *ir_pad(graph *g, node *x, node *fill, const int64_t *before, const int64_t *after);
node *ir_concat(graph *g, node *const *parts, int count, int axis);

/* Of equal rank; on the other axes, data and indices broadcast against each other. Indices are int32 or int64. */
node *ir_gather(graph *g, node *data, node *indices, int axis);
/* ONNX's Gather: the indices' axes replace `axis`. */
node *ir_take(graph *g, node *data, node *indices, int axis);
/* Indices broadcast to the updates, which on the other axes are no larger than the data. */
node *ir_scatter(graph *g, node *data, node *indices, node *updates, int axis, reduce_kind kind);

node *ir_reduce(graph *g, node *x, axis_set axes, reduce_kind kind);
node *ir_norm(graph *g, node *x, axis_set axes, bool centred, double epsilon);
node *ir_norm_with(graph *g, node *x, const norm_attributes *how);
node *ir_softmax(graph *g, node *x, axis_set axes, bool logarithm);
/* `x` is not constant. The second gives the fp32 scales of the first's result, with a last axis of size 1. */
node *ir_quantize_rows(graph *g, node *x, dtype to);
node *ir_row_scales(graph *g, node *codes);
node *ir_scan(graph *g, node *x, int axis, reduce_kind kind);
node *ir_sort(graph *g, node *x, int axis, bool descending);
/* Only the first `count` positions, which is at most all. */
node *ir_top(graph *g, node *x, int axis, bool descending, int64_t count);

node *ir_conv(graph *g, node *x, node *weights, const conv_attributes *how);
/* NumPy's matmul: batch axes broadcast, and a vector operand loses its axis. */
node *ir_matmul(graph *g, node *a, node *b);
/* Of four operands, as primitive.h has them, except that the zero points may have any shape, and the right one may have
 * one element. `type` is int32 or fp32. */
node *ir_quantized_conv(graph *g, node *const *operands, const conv_attributes *how, dtype type);
node *ir_quantized_matmul(graph *g, node *const *operands, dtype type);
/* codes - zero_point, in fp32. */
node *ir_centre(graph *g, node *codes, node *zero_point);
/* The same sums from centred bytes, by fp32 products that are too short to round. A convolution becomes matmuls unless
 * it will run `direct`, because a fast one may transform its operands. */
node *ir_exact_conv(graph *g, node *x, node *weights, const conv_attributes *how, bool direct, dtype type);
node *ir_exact_matmul(graph *g, node *a, node *b, dtype type);
node *ir_packed_matmul(graph *g, node *const *operands, const packed_attributes *how);
/* `bias` is read only if `has_bias`, and broadcasts. */
node *ir_attention(graph *g, node *q, node *k, node *v, bool has_bias, node *bias, const attention_attributes *how);
/* Of three to six operands, as primitive.h has them, except that all after the first three broadcast. */
node *ir_masked_attention(graph *g, node *const *operands, int count, const attention_attributes *how);

node *ir_host(graph *g, const host_attributes *how, node *const *inputs, int count, dtype type, shape of);

/* These take the operands that primitive.h describes, and trust their caller for the types and shapes. */
node *ir_random(graph *g, node *state, const random_attributes *how, shape of);
node *ir_suppress(graph *g, node *const *inputs, const suppress_attributes *how);
node *ir_roi_align(graph *g, node *const *inputs, const roi_align_attributes *how, int64_t down, int64_t across);
node *ir_low_rank_update(graph *g, node *matrix, node *left, node *right, node *scale, dtype type);
node *ir_fourier(graph *g, node *x, bool inverse, int64_t terms);
node *ir_recurrent(graph *g, node *const *inputs, int count, const recurrent_attributes *how);

/* `like`, with these inputs of the same types and shapes in place of its own. */
node *ir_rebuild(graph *g, const node *like, node *const *inputs);
