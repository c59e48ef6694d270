#include "backends/cuda/own_product.h"

#include <stdio.h>
#include <stdlib.h>

bool own_can_read(const view *of, int innermost) {
    enum { ALIGNMENT = 8 };
    int64_t multiples = of->offset | of->shape.dims[innermost];
    for (int axis = 0; axis < of->shape.rank; axis++) {
        if (of->shape.dims[axis] > INT32_MAX / 2)
            return false;
        multiples |= axis == innermost ? 0 : of->strides[axis];
    }
    return dtype_is_half(of->type) && of->strides[innermost] == 1 && multiples % ALIGNMENT == 0;
}

uint64_t own_address(const view *of, void *const *buffers) {
    return (uintptr_t)buffers[of->buffer] + (uint64_t)(of->offset * dtype_size(of->type));
}

bool own_goes_backwards(const preparation *how, const step *s) {
    size_t index = ((uintptr_t)s - (uintptr_t)how->plan->steps) / sizeof *s, run = 0;
    if (index >= how->plan->step_count)
        return false;
    while (run < index && how->plan->steps[index - run - 1].kind == STEP_PRODUCT && run < 1024)
        run++;
    return run % 2;
}

divider divider_make(int64_t size) {
    uint32_t shift = 0;
    while ((int64_t)1 << shift < size)
        shift++;
    uint64_t excess = ((uint64_t)1 << shift) - (uint64_t)size;
    return (divider){(uint32_t)size, (uint32_t)((excess << 32) / (uint64_t)size + 1), shift};
}

int own_setting(const char *config, const char *name, int otherwise) {
    size_t length = strlen(name);
    for (const char *at = config; (at = strstr(at, name)); at += length)
        if ((at == config || at[-1] == ' ') && at[length] == '=') {
            long value = strtol(at + length + 1, NULL, 10);
            return value >= 0 && value <= 1024 ? (int)value : otherwise;
        }
    return otherwise;
}

status own_request(const preparation *how, const char *entry, text *constants, own_launch *made) {
    epilogue_print(&made->epilogue, constants);
    text_print(constants, "#include \"copy_async.cuh\"\n#include \"%s.cu\"\n", entry);
    status failure = text_status(constants);
    if (!failure)
        failure = cuda_kernel_request(how->device, entry, constants, (int)made->grid.shared_bytes, &made->kernel);
    if (!failure)
        made->base.code = cuda_kernel_key(made->kernel);
    text_release(constants);
    return failure;
}

bool hopper_can_do(const preparation *how, const step *s) {
    return cuda_device_limits(how->device)->architecture == 90 && s->kind == STEP_PRODUCT &&
           how->plan->buffers[s->operands[1].buffer].kind == BUFFER_CONSTANT;
}

bool hopper_can_attend(const preparation *how, const step *s, int head_max, epilogue *out) {
    if (cuda_device_limits(how->device)->architecture != 90 || s->kind != STEP_PRODUCT ||
        s->op->id != PRIMITIVE_ATTENTION || s->operand_count > 3 || s->attributes.attention.causal ||
        !(s->attributes.attention.scale > 0))
        return false;
    for (const view *operand = s->operands; operand < s->operands + 3; operand++) {
        if (!own_can_read(operand, 3) || !shape_elements(&operand->shape) || operand->shape.dims[3] > head_max)
            return false;
        for (int axis = 0; axis < 3; axis++)
            if (operand->shape.dims[axis] > 1 && operand->strides[axis] <= 0)
                return false;
    }
    return shape_elements(&s->result) < (int64_t)1 << 33 && epilogue_analyse(s, &(epilogue_axes){{0, 1, 2}, 3}, out);
}

/* The body of a warpgroup_multiply. `operands` follow the sums in the instruction, and `inputs` in the C. */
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
        text_print(to, "%s\"+f\"(sums[%d])", i ? ", " : "", i);
    text_print(to, "\n        : %s);\n}\n", inputs);
}

void hopper_print_multiply(text *to, dtype type, int columns, bool transposed) {
    char adds[16], operands[64];
    int a = columns / 2;
    snprintf(adds, sizeof adds, "%%%d", a + 2);
    snprintf(operands, sizeof operands, "%%%d, %%%d, p, 1, 1, 0, %d", a, a + 1, transposed);
    text_print(to,
               "#include \"hopper.cuh\"\n"
               "template <> INLINE void warpgroup_multiply<%d, %d>(float *sums, uint64_t a, uint64_t b, int adds)",
               columns, transposed);
    print_instruction(to, type, columns, adds, operands, "\"l\"(a), \"l\"(b), \"r\"(adds)");
}

void hopper_print_multiply_registers(text *to, dtype type, int columns) {
    char operands[96];
    int a = columns / 2;
    snprintf(operands, sizeof operands, "{%%%d, %%%d, %%%d, %%%d}, %%%d, p, 1, 1, 1", a, a + 1, a + 2, a + 3, a + 4);
    text_print(to,
               "#include \"hopper.cuh\"\n"
               "template <> INLINE void warpgroup_multiply_registers<%d>(float *sums, const uint32_t *a, uint64_t b)",
               columns);
    print_instruction(to, type, columns, "1", operands, "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3]), \"l\"(b)");
}

tensor_map_layout hopper_image_layout(const view *images, int box_images, int box_height, int box_width) {
    const int *axes = images->shape.rank == 4 ? (const int[]){1, 3, 2, 0} : (const int[]){1, 4, 3, 2, 0};
    tensor_map_layout layout = {
        .rank = images->shape.rank,
        .box = {HOPPER_CHUNK, (uint32_t)box_width, (uint32_t)box_height, (uint32_t)box_images, 1},
        .steps = {1, 1, 1, 1, 1},
        .swizzle_bytes = HOPPER_ROW_BYTES,
    };
    for (int i = 0; i < layout.rank; i++) {
        layout.sizes[i] = (uint64_t)images->shape.dims[axes[i]];
        layout.strides_bytes[i] = (uint64_t)(images->strides[axes[i]] * dtype_size(images->type));
    }
    return layout;
}
