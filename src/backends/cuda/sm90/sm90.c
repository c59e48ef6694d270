#include "backends/cuda/sm90/sm90.h"

#include <stdio.h>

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

/* The body of a wgmma. `operands` follow the accumulators in the instruction, and `inputs` in the C. */
static void print_instruction(text *to, dtype type, int columns, const char *adds, const char *operands,
                              const char *inputs) {
    const char *name = type == INGOT_FLOAT16 ? "f16" : "bf16";
    text_print(to,
               " {\n    asm volatile(\"{.reg .pred p; setp.ne.b32 p, %s, 0; "
               "wgmma.mma_async.sync.aligned.m64n%dk16.f32.%s.%s {",
               adds, columns, name, name);
    for (int i = 0; i < columns / 2; i++)
        text_print(to, "%s%%%d", i ? ", " : "", i);
    text_print(to, "}, %s;}\"\n        : ", operands);
    for (int i = 0; i < columns / 2; i++)
        text_print(to, "%s\"+f\"(acc[%d])", i ? ", " : "", i);
    text_print(to, "\n        : %s);\n}\n", inputs);
}

void sm90_print_wgmma(text *to, dtype type, int columns, bool transposed) {
    char adds[16], operands[64];
    int a = columns / 2;
    snprintf(adds, sizeof adds, "%%%d", a + 2);
    snprintf(operands, sizeof operands, "%%%d, %%%d, p, 1, 1, 0, %d", a, a + 1, transposed);
    text_print(to,
               "#include \"sm90/ptx.cuh\"\n"
               "template <> INLINE void wgmma<%d, %d>(float *acc, uint64_t a, uint64_t b, int adds)",
               columns, transposed);
    print_instruction(to, type, columns, adds, operands, "\"l\"(a), \"l\"(b), \"r\"(adds)");
}

void sm90_print_wgmma_rs(text *to, dtype type, int columns) {
    char operands[96];
    int a = columns / 2;
    snprintf(operands, sizeof operands, "{%%%d, %%%d, %%%d, %%%d}, %%%d, p, 1, 1, 1", a, a + 1, a + 2, a + 3, a + 4);
    text_print(to,
               "#include \"sm90/ptx.cuh\"\n"
               "template <> INLINE void wgmma_rs<%d>(float *acc, const uint32_t *a, uint64_t b)",
               columns);
    print_instruction(to, type, columns, "1", operands, "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3]), \"l\"(b)");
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
