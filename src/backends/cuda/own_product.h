/* What the tactics behind our own product kernels share. */
#pragma once

#include "backends/cuda/epilogue.h"
#include "backends/cuda/kernel.h"

extern const tactic depthwise_tactic, hopper_attention_tactic, hopper_few_rows_tactic, hopper_narrow_conv_tactic,
    hopper_product_tactic, hopper_wide_attention_tactic, own_attention_tactic, short_attention_tactic;

/* Each such tactic's launch starts with this. */
typedef struct own_launch {
    launch base;
    cuda_kernel *kernel;
    cuda_grid grid;
    epilogue epilogue;
} own_launch;

/* Whether the view is of a 16-bit float, with `innermost` at stride 1 and every row of it aligned to 16 bytes. */
bool own_can_read(const view *of, int innermost);
uint64_t own_address(const view *of, void *const *buffers);
/* Whether the step should go through its result from the end, to start on what the step before left in L2. */
bool own_goes_backwards(const preparation *how, const step *s);

/* For a size from 1 to 2^31. */
divider divider_make(int64_t size);

/* The number after `name=` in a config, or `otherwise`. */
int own_setting(const char *config, const char *name, int otherwise);

/* Completes `constants` with the epilogue and kernels/ENTRY.cu, asks for that kernel, and releases the text. */
MUST_USE status own_request(const preparation *how, const char *entry, text *constants, own_launch *launch);

/* Hopper only. */
enum { HOPPER_ROW_BYTES = 128, HOPPER_CHUNK = 64, HOPPER_SWIZZLE_BYTES = 1024, HOPPER_BARRIER_BYTES = 1024 };

/* Whether this is a GPU with Hopper's matrix instructions, and the step's second operand is constant, which lets a
 * kernel fetch it before the one in front has finished. */
bool hopper_can_do(const preparation *how, const step *s);
/* Whether this is such a GPU, and the step an attention without a mask whose operands the copy engine can read. */
bool hopper_can_attend(const preparation *how, const step *s, int head_max, epilogue *out);
/* Each defines the warpgroup_multiply of its name, for these arguments (kernels/hopper.cuh). */
void hopper_print_multiply(text *to, dtype type, int columns, bool transposed);
void hopper_print_multiply_registers(text *to, dtype type, int columns);
/* Channels-last images, [N, C, H, W], or clips of them, [clips, C, N, H, W], in boxes of 64 channels. */
tensor_map_layout hopper_image_layout(const view *images, int box_images, int box_height, int box_width);
