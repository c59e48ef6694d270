#include "backends/cuda/sm80/product.h"

#include "backends/cuda/codegen/expression.h"
#include "base/arith.h"

/* The images' axis for frames, height or width. */
static int image_axis(const view *images, int axis) {
    return images->shape.rank == 5 ? 2 + axis : axis ? 1 + axis : 0;
}

static int64_t stride_bytes(const view *images, int axis) {
    return images->shape.dims[axis] > 1 ? 2 * images->strides[axis] : 0;
}

/* The kernels keep the strides inside an image, and a column's weights, in 32 bits. */
bool mma_product_fits(const implicit_gemm *problem) {
    const view *images = &problem->images;
    return problem->weights_pitch <= INT32_MAX &&
           max_i64(stride_bytes(images, image_axis(images, 1)), stride_bytes(images, image_axis(images, 2))) <=
               INT32_MAX &&
           problem->clips * problem->result[0] <= INT32_MAX / 2;
}

bool mma_product_of(const preparation *how, const step *s, implicit_gemm *out) {
    return implicit_gemm_of(how, s, out) && mma_product_fits(out);
}

bool mma_product_proposed(const preparation *how, const step *s, implicit_gemm *out) {
    return !how->device->target.has_wgmma && mma_product_of(how, s, out);
}

static gemm_axis axis_of(const implicit_gemm *problem, int axis) {
    return (gemm_axis){.tiles = fast_divmod_make(problem->result[axis]),
                       .taps = fast_divmod_make(problem->taps[axis]),
                       .input_size = (int32_t)problem->images.shape.dims[image_axis(&problem->images, axis)],
                       .result_size = (int32_t)problem->result[axis],
                       .stride = problem->strides[axis],
                       .dilation = problem->dilations[axis],
                       .pad = problem->pads[axis]};
}

mma_gemm_arguments mma_product_arguments(const implicit_gemm *problem) {
    const view *images = &problem->images;
    return (mma_gemm_arguments){.clip_bytes = images->shape.rank == 5 ? stride_bytes(images, 0) : 0,
                                .frame_bytes = stride_bytes(images, image_axis(images, 0)),
                                .row_bytes = (int32_t)stride_bytes(images, image_axis(images, 1)),
                                .pixel_bytes = (int32_t)stride_bytes(images, image_axis(images, 2)),
                                .t = axis_of(problem, 0),
                                .y = axis_of(problem, 1),
                                .x = axis_of(problem, 2),
                                .channels = (int32_t)images->shape.dims[1],
                                .weights_pitch = (int32_t)problem->weights_pitch};
}

void mma_product_print_types(const implicit_gemm *problem, text *source) {
    const step *s = problem->epilogue.step;
    cuda_print_type(source, "Element", problem->images.type);
    product_print_types(source, s);
    PRINT_CONSTANTS(source, {"GATED", problem->epilogue.gated}, {"HALF_SUMS", s->allows_half_sums});
}

status mma_product_append(sequence *to, const implicit_gemm *problem, const char *name, text *source, cuda_grid grid,
                          mma_gemm_arguments *a) {
    const step *s = problem->epilogue.step;
    kernel_field fields[] = {{&a->input, location_of(&s->operands[0])}, {&a->weights, location_of(&s->operands[1])}};
    mma_product_print_types(problem, source);
    return epilogue_append_fused(to, &problem->epilogue, &a->epilogue, name, source, KERNEL_CALL(grid, *a, fields));
}
