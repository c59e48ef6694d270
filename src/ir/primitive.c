/* The table of primitives. */
#include <math.h>

#include "ir/reference.h"

static REFERENCE(host_reference) {
    return how->host.run(&how->host, inputs, input_count, result, memory);
}

#define DENSE (PRIMITIVE_IS_OPAQUE | PRIMITIVE_IS_DENSE)
#define ROW(id, ...) [PRIMITIVE_##id] = {PRIMITIVE_##id, __VA_ARGS__}

static const primitive primitives[PRIMITIVE_COUNT] = {
    ROW(INPUT, "input"),
    ROW(CONSTANT, "constant", 0, constant_reference),
    ROW(IOTA, "iota", 0, iota_reference),
    ROW(ELEMENTWISE, "elementwise", 0, elementwise_reference),
    ROW(RESHAPE, "reshape", PRIMITIVE_IS_VIEW, reshape_reference),
    ROW(TRANSPOSE, "transpose", PRIMITIVE_IS_VIEW, transpose_reference),
    ROW(SLICE, "slice", PRIMITIVE_IS_VIEW, slice_reference),
    ROW(BROADCAST, "broadcast", PRIMITIVE_IS_VIEW, broadcast_reference),
    ROW(WINDOW, "window", PRIMITIVE_IS_VIEW, window_reference),
    ROW(PAD, "pad", 0, pad_reference),
    ROW(CONCAT, "concat", 0, concat_reference),
    ROW(GATHER, "gather", 0, gather_reference),
    ROW(SCATTER, "scatter", PRIMITIVE_IS_OPAQUE, scatter_reference),
    ROW(REDUCE, "reduce", PRIMITIVE_IS_ROW, reduce_reference),
    ROW(NORM, "norm", PRIMITIVE_IS_ROW, norm_reference),
    ROW(SOFTMAX, "softmax", PRIMITIVE_IS_ROW, softmax_reference),
    ROW(QUANTIZE_ROWS, "quantize_rows", PRIMITIVE_IS_ROW),
    ROW(SCAN, "scan", PRIMITIVE_IS_OPAQUE, scan_reference),
    ROW(SORT, "sort", PRIMITIVE_IS_OPAQUE, sort_reference),
    ROW(CONV, "conv", PRIMITIVE_IS_PRODUCT, conv_reference, conv_sample),
    ROW(MATMUL, "matmul", PRIMITIVE_IS_PRODUCT, matmul_reference, matmul_sample),
    ROW(PACKED_MATMUL, "packed_matmul", PRIMITIVE_IS_PRODUCT, packed_matmul_reference, packed_matmul_sample),
    ROW(ATTENTION, "attention", PRIMITIVE_IS_PRODUCT, attention_reference, attention_sample),
    ROW(HOST, "host", PRIMITIVE_IS_OPAQUE, host_reference),
    ROW(STATIC_INPUTS, "parcel", PRIMITIVE_IS_OPAQUE, static_inputs_reference),
    ROW(MOMENTS, "moments", PRIMITIVE_IS_OPAQUE, moments_reference),
    ROW(RANDOM, "random", DENSE, random_reference),
    ROW(SUPPRESS, "suppress", DENSE, suppress_reference),
    ROW(ROI_ALIGN, "roi_align", DENSE, roi_align_reference),
    ROW(FOURIER, "fourier", DENSE, fourier_reference),
    ROW(RECURRENT, "recurrent", DENSE, recurrent_reference),
    ROW(LOW_RANK_UPDATE, "low_rank_update", DENSE, low_rank_update_reference),
    ROW(LOOP, "loop", DENSE | PRIMITIVE_IS_CALL),
    ROW(CUSTOM, "custom", DENSE | PRIMITIVE_IS_CALL),
    ROW(RESULT, "result", DENSE),
};

const primitive *primitive_get(primitive_id id) {
    return &primitives[id];
}

axis_set primitive_row_axes(primitive_id id, const attributes *of) {
    return id == PRIMITIVE_REDUCE ? of->reduce.axes : id == PRIMITIVE_NORM ? of->norm.axes : of->softmax.axes;
}

double norm_spread(const norm_attributes *how, double variance) {
    return sqrt(!how->clamped ? variance + how->epsilon : variance < how->epsilon ? how->epsilon : variance);
}

float row_scale(dtype codes, const scalar *row, int64_t count) {
    double squares = 0, largest = 0;
    for (int64_t i = 0; i < count; i++) {
        squares += row[i].f * row[i].f;
        largest = fmax(largest, fabs(row[i].f));
    }
    const double magnitude = dtype_is_float(codes) || isnan(squares) ? sqrt(squares) : largest;
    return (float)((magnitude < ROW_MAGNITUDE_MIN ? ROW_MAGNITUDE_MIN : magnitude) / dtype_row_of(codes)->highest);
}

int64_t fourier_radix(int64_t length, int64_t preferred) {
    for (int64_t radix = preferred; radix > 1; radix--)
        if (length % radix == 0)
            return radix;
    for (int64_t radix = preferred + 1; radix * radix <= length; radix++)
        if (length % radix == 0)
            return radix;
    return length;
}
