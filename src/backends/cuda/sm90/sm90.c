#include "backends/cuda/sm90/sm90.h"

bool sm90_takes_masked_attention(const preparation *how, const step *s, int head_max, epilogue *out) {
    if (!how->device->target.has_wgmma || s->kind != STEP_PRODUCT || s->op->id != PRIMITIVE_ATTENTION ||
        !(s->attributes.attention.scale > 0))
        return false;
    for (const view *operand = s->operands; operand < s->operands + 3; operand++) {
        if (!operand_is_vectorised(operand, 3) || !shape_elements(&operand->shape) || operand->shape.dims[3] > head_max)
            return false;
        for (int axis = 0; axis < 3; axis++)
            if (operand->shape.dims[axis] > 1 && operand->strides[axis] <= 0)
                return false;
    }
    return shape_elements(&s->result) < (int64_t)1 << 33 && epilogue_analyse(s, &(epilogue_axes){{0, 1, 2}, 3}, out);
}

bool sm90_takes_attention(const preparation *how, const step *s, int head_max, epilogue *out) {
    return sm90_takes_masked_attention(how, s, head_max, out) && s->operand_count == ATTENTION_BIAS &&
           !s->attributes.attention.causal;
}

tensor_map_layout sm90_image_layout(const view *images, int box_images, int box_height, int box_width) {
    const int *axes = images->shape.rank == 4 ? (const int[]){1, 3, 2, 0} : (const int[]){1, 4, 3, 2, 0};
    tensor_map_layout layout = {
        .rank = images->shape.rank,
        .box = {CHUNK, (uint32_t)box_width, (uint32_t)box_height, (uint32_t)box_images, 1},
        .steps = {1, 1, 1, 1, 1},
        .swizzle_bytes = ROW_BYTES,
    };
    for (int i = 0; i < layout.rank; i++) {
        layout.sizes[i] = (uint64_t)images->shape.dims[axes[i]];
        layout.strides_bytes[i] = (uint64_t)(images->strides[axes[i]] * dtype_size(images->type));
    }
    return layout;
}
