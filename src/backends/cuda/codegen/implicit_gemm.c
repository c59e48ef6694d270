#include "backends/cuda/codegen/implicit_gemm.h"

#include "plan/step.h"

static bool conv_problem(const step *s, implicit_gemm *out) {
    const conv_attributes *conv = &s->attributes.conv;
    const view pairs = operand_in_pairs(s, 1), *weights = &pairs;
    int spatial = s->result.rank - 2;
    if (spatial < 2 || conv->groups != 1 || !operand_is_vectorised(weights, 1) ||
        shape_elements(&weights->shape) > INT32_MAX ||
        !view_is_dense(weights, spatial == 2 ? (int[]){0, 2, 3, 1} : (int[]){0, 2, 3, 4, 1}))
        return false;
    out->images = operand_in_pairs(s, 0);
    out->columns = weights->shape.dims[0];
    out->weights_pitch = shape_elements(&weights->shape) / out->columns;
    *(spatial == 2 ? &out->result[0] : &out->clips) = s->result.dims[0];
    for (int i = 0, axis = 3 - spatial; i < spatial; i++, axis++) {
        if (conv->strides[i] > 8 || conv->dilations[i] > UINT16_MAX || conv->pads_before[i] > UINT16_MAX)
            return false;
        out->result[axis] = s->result.dims[2 + i];
        out->taps[axis] = (int)weights->shape.dims[2 + i];
        out->strides[axis] = (int)conv->strides[i];
        out->dilations[axis] = (int)conv->dilations[i];
        out->pads[axis] = (int)conv->pads_before[i];
    }
    return out->clips * out->result[0] <= INT32_MAX / 2 &&
           epilogue_analyse(s, &(epilogue_axes){{0, spatial, spatial + 1}, 1, spatial == 3 ? 2 : 0}, &out->epilogue);
}

static bool matmul_problem(const step *s, implicit_gemm *out) {
    const view pairs[] = {operand_in_pairs(s, 0), operand_in_pairs(s, 1)}, *a = pairs, *b = pairs + 1;
    int64_t batch = a->shape.dims[0], rows = a->shape.dims[1];
    if (!operand_is_vectorised(b, 1) || (batch > 1 && (b->strides[0] || !a->strides[0])))
        return false;
    out->images =
        (view){a->buffer,
               a->type,
               SHAPE(batch, a->shape.dims[2], 1, rows),
               a->offset,
               {batch > 1 ? a->strides[0] : rows * a->strides[1], a->strides[2], rows * a->strides[1], a->strides[1]}};
    out->weights_pitch = b->strides[2];
    out->columns = b->shape.dims[2];
    memcpy(out->result, (int64_t[]){batch, 1, rows}, sizeof out->result);
    return epilogue_analyse(s, &(epilogue_axes){{0, -1, 1}, 2}, &out->epilogue);
}

bool implicit_gemm_of(const preparation *how, const step *s, implicit_gemm *out) {
    *out = (implicit_gemm){.clips = 1, .taps = {1, 1, 1}, .strides = {1, 1, 1}, .dilations = {1, 1, 1}};
    if (!step_has_weights(how, s) || s->op->id == PRIMITIVE_ATTENTION ||
        !(s->op->id == PRIMITIVE_CONV ? conv_problem : matmul_problem)(s, out))
        return false;
    out->quantized = step_is_quantized(s);
    (out->quantized ? epilogue_hold_scalars : epilogue_start_from_bias)(&out->epilogue);
    out->stored_columns = out->epilogue.arguments.columns;
    return operand_is_vectorised(&out->images, 1) && shape_elements(&s->result) < (int64_t)1 << 36;
}

int64_t implicit_gemm_taps(const implicit_gemm *problem) {
    return (int64_t)problem->taps[0] * problem->taps[1] * problem->taps[2];
}

bool implicit_gemm_has_halo(const implicit_gemm *problem, int taps_max) {
    for (int i = 1; i < 3; i++)
        if (problem->strides[i] != 1 || problem->dilations[i] != 1 || problem->taps[i] > taps_max)
            return false;
    return problem->taps[1] * problem->taps[2] > 1;
}
