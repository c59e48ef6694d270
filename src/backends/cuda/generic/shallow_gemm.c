/* The tactic for generic/shallow_gemm.cu. It has one config.
 *
 * It takes products that last only a few times as long as their launch, so a small model never loads cuBLASLt, which
 * holds some 240 MB of the host's memory. */
#include "backends/cuda/codegen/operands.h"
#include "base/arith.h"

#include "backends/cuda/generic/shallow_gemm_arguments.h"

enum { DEPTH_MAX = 128, TILES_MAX = 256, WORK_MAX = 128 * DEPTH_MAX };

static int64_t tile_count(const step *s) {
    const int64_t *dims = s->result.dims;
    return dims[0] * ceil_div(dims[1], SHALLOW_GEMM_TILE) * ceil_div(dims[2], SHALLOW_GEMM_TILE);
}

/* An untimed build takes this tactic first, so it stops where cuBLASLt would save much more than ten microseconds. */
static bool is_brief(const step *s) {
    const int64_t depth = s->operands[0].shape.dims[2], tiles = tile_count(s);
    return depth <= DEPTH_MAX && tiles <= TILES_MAX && tiles * depth <= WORK_MAX;
}

static bool accepts(const step *s, epilogue *e) {
    return s->kind == STEP_PRODUCT && s->op->id == PRIMITIVE_MATMUL && s->operand_count == 2 &&
           s->operands[0].type == INGOT_FLOAT32 && s->operands[1].type == INGOT_FLOAT32 && is_brief(s) &&
           epilogue_analyse(s, &(epilogue_axes){{0, -1, 1}, 2}, e) && !e->gated;
}

static void propose(UNUSED const preparation *how, const step *s, candidates *out) {
    epilogue e;
    if (accepts(s, &e))
        candidates_add(out, "tiled");
}

static shallow_gemm_operand operand_of(const view *of, int k_axis) {
    const int64_t size = of->shape.dims[3 - k_axis];
    return (shallow_gemm_operand){.batch_stride = of->strides[0],
                                  .stride = of->strides[3 - k_axis],
                                  .k_stride = of->strides[k_axis],
                                  .size = (int32_t)size,
                                  .tiles = fast_divmod_make(ceil_div(size, SHALLOW_GEMM_TILE))};
}

static status build(sequence *to, const step *s, UNUSED const char *config) {
    epilogue e;
    if (!accepts(s, &e))
        return unsuited("not a small fp32 product with a short sum");
    const view *left = &s->operands[0], *right = left + 1;
    shallow_gemm_arguments a = {
        .a = operand_of(left, 2), .b = operand_of(right, 1), .depth = (int32_t)left->shape.dims[2]};
    kernel_field fields[] = {{&a.a.address, location_of(left)}, {&a.b.address, location_of(right)}};
    text source = {.allocator = to->with->device->allocator};
    const cuda_grid grid = cuda_grid_of(tile_count(s), SHALLOW_GEMM_THREADS, 0, 1);
    return epilogue_append_fused(to, &e, &a.epilogue, "generic/shallow_gemm", &source, KERNEL_CALL(grid, a, fields));
}

SEQUENCE_TACTIC(shallow_gemm, "cuda.shallow_gemm", propose, build);
