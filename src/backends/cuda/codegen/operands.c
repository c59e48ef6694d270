#include "backends/cuda/codegen/operands.h"

#include "backends/cuda/codegen/expression.h"
#include "base/arith.h"
#include "plan/step.h"

bool operand_is_vectorised(const view *of, int innermost) {
    enum { ALIGNMENT = 8 };
    int64_t multiples = of->offset | of->shape.dims[innermost];
    for (int axis = 0; axis < of->shape.rank; axis++) {
        if (of->shape.dims[axis] > INT32_MAX / 2)
            return false;
        multiples |= axis == innermost ? 0 : of->strides[axis];
    }
    return dtype_is_half(of->type) && of->strides[innermost] == 1 && multiples % ALIGNMENT == 0;
}

view operand_in_pairs(const step *s, int index) {
    view pairs = s->operands[index];
    const int summed = s->op->id == PRIMITIVE_MATMUL && index == 0 ? 2 : 1;
    if (!step_is_quantized(s))
        return pairs;
    int64_t halved = pairs.offset | pairs.shape.dims[summed];
    for (int axis = 0; axis < pairs.shape.rank; axis++) {
        halved |= axis == summed ? 0 : pairs.strides[axis];
        pairs.strides[axis] /= axis == summed ? 1 : 2;
    }
    pairs.offset /= 2;
    pairs.shape.dims[summed] /= 2;
    pairs.type = halved % 2 ? INGOT_DTYPE_NONE : INGOT_FLOAT16;
    return pairs;
}

void product_print_types(text *to, const step *s) {
    cuda_print_type(to, "Left", s->operands[0].type);
    cuda_print_type(to, "Right", s->operands[1].type);
    cuda_print_type(to, "Accumulator", dtype_is_float(s->operands[0].type) ? INGOT_FLOAT32 : INGOT_INT32);
}

bool step_goes_backwards(const preparation *how, const step *s) {
    size_t index = ((uintptr_t)s - (uintptr_t)how->plan->unfused) / sizeof *s, run = 0;
    if (index >= how->plan->unfused_count)
        return false;
    while (run < index && how->plan->unfused[index - run - 1].kind == STEP_PRODUCT && run < 1024)
        run++;
    return run % 2;
}

int64_t band_rows(int64_t height, int64_t band_blocks, int64_t resident_blocks, int64_t start_rows) {
    enum { BANDS_MAX = 256 };
    int64_t best = height, least = INT64_MAX;
    for (int64_t bands = 1; bands <= min_i64(height, BANDS_MAX); bands++) {
        const int64_t rows = ceil_div(height, bands);
        const int64_t cost = ceil_div(band_blocks * bands, resident_blocks) * (rows + start_rows);
        best = cost < least ? rows : best;
        least = min_i64(least, cost);
    }
    return best;
}

int64_t shared_bytes_for_each(const target *gpu, int blocks) {
    enum { RESERVED_BYTES = 1024 }; /* by the driver, for each block */
    return (gpu->shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES;
}

fast_divmod fast_divmod_make(int64_t size) {
    uint32_t shift = 0;
    while ((int64_t)1 << shift < size)
        shift++;
    uint64_t excess = ((uint64_t)1 << shift) - (uint64_t)size;
    return (fast_divmod){(uint32_t)size, (uint32_t)((excess << 32) / (uint64_t)size + 1), shift};
}

bool step_has_constant_weights(const preparation *how, const step *s) {
    return s->kind == STEP_PRODUCT && how->plan->buffers[s->operands[1].buffer].kind == BUFFER_CONSTANT;
}

bool step_has_weights(const preparation *how, const step *s) {
    return s->borrows_weights || step_has_constant_weights(how, s);
}

bool step_follows_its_weights(const preparation *how, const step *s) {
    return s->borrows_weights && !how->plan->buffers[s->operands[1].buffer].borrowed;
}
