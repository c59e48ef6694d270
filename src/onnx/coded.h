/* Float weights that an engine stores as 8-bit codes. docs/engine-format.md has the layout. */
#pragma once

#include "base/arith.h"
#include "onnx/model.h"

static inline bool onnx_tensor_is_coded(const onnx_tensor *t) {
    return t->stored != t->type && dtype_size(t->stored) == 1;
}

/* Where the vectors start in a coded tensor's bytes, and where they end. */
typedef struct coded_layout {
    int64_t scales, factors, end;
} coded_layout;

static inline coded_layout onnx_coded_layout(const onnx_tensor *t) {
    const int64_t scales = round_up(shape_elements(&t->shape), 64);
    const int64_t factors = scales + t->shape.dims[t->scale_axis] * (int64_t)sizeof(float);
    const int64_t factor_count = t->factor_axis < 0 ? 0 : t->shape.dims[t->factor_axis];
    return (coded_layout){scales, factors, factors + factor_count * (int64_t)sizeof(float)};
}
