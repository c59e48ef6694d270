/* The tactic for sm80/split_k_gemm.cu. Config: "blocks=BLOCKS", for each multiprocessor. */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/codegen/operands.h"
#include "backends/cuda/sm80/split_k_gemm_arguments.h"
#include "base/arith.h"

enum { SIDE_MAX = 128, DEPTH_MIN = 2048, RUNS_MIN = 2, BLOCKS_MAX = 6 };

static bool has_aligned_rows(const view *of) {
    return operand_is_vectorised(of, 1) || operand_is_vectorised(of, 2);
}

static bool accepts(const step *s, epilogue *e) {
    return s->kind == STEP_PRODUCT && s->op->id == PRIMITIVE_MATMUL && s->operand_count == 2 &&
           has_aligned_rows(&s->operands[0]) && has_aligned_rows(&s->operands[1]) &&
           s->operands[0].type == s->operands[1].type && s->operands[0].shape.dims[2] >= DEPTH_MIN &&
           max_i64(s->result.dims[1], s->result.dims[2]) <= SIDE_MAX && shape_elements(&s->result) <= INT32_MAX / 2 &&
           epilogue_analyse(s, &(epilogue_axes){{0, -1, 1}, 2}, e) && !e->gated;
}

static void propose(const preparation *how, const step *s, candidates *out) {
    epilogue e;
    if (!accepts(s, &e) || step_has_weights(how, s))
        return;
    candidates_add(out, "blocks=2");
    candidates_add(out, "blocks=4");
}

static split_k_operand operand_of(const view *of, int k_axis) {
    int other = 3 - k_axis;
    return (split_k_operand){.batch_stride = of->strides[0],
                             .pitch = of->strides[operand_is_vectorised(of, k_axis) ? other : k_axis],
                             .size = (int32_t)of->shape.dims[other],
                             .tiles = fast_divmod_make(ceil_div(of->shape.dims[other], SPLIT_K_TILE))};
}

static status append_launch(sequence *to, const epilogue *e, split_k_gemm_arguments a, location partials,
                            int64_t blocks) {
    const view *operands = e->step->operands;
    kernel_field fields[] = {
        {&a.a.address, location_of(&operands[0])}, {&a.b.address, location_of(&operands[1])}, {&a.partials, partials}};
    text source = {.allocator = to->with->device->allocator};
    cuda_print_type(&source, "Element", operands[0].type);
    PRINT_CONSTANTS(&source, {"A_ALONG_K", operand_is_vectorised(&operands[0], 2)},
                    {"B_ALONG_K", operand_is_vectorised(&operands[1], 1)});
    cuda_grid grid = cuda_grid_of(blocks, SPLIT_K_THREADS, 0, 1);
    return epilogue_append_fused(to, e, &a.epilogue, "sm80/split_k_gemm", &source, KERNEL_CALL(grid, a, fields));
}

static status build(sequence *to, const step *s, const char *config) {
    epilogue e;
    int64_t blocks = config_setting(config, "blocks", 0);
    if (!accepts(s, &e) || blocks < 1 || blocks > BLOCKS_MAX)
        return unsuited("not a small product with a long sum");
    const int64_t *dims = s->result.dims;
    split_k_gemm_arguments a = {.a = operand_of(&s->operands[0], 2),
                                .b = operand_of(&s->operands[1], 1),
                                .rows = fast_divmod_make(dims[1]),
                                .fours = fast_divmod_make(ceil_div(dims[2], 4)),
                                .four_count = (uint32_t)(dims[0] * dims[1] * ceil_div(dims[2], 4)),
                                .depth = (int32_t)s->operands[0].shape.dims[2]};
    int64_t tiles = dims[0] * a.a.tiles.size * a.b.tiles.size;
    int64_t splits = min_i64(ceil_div(blocks * to->with->device->target.multiprocessors, tiles),
                             a.depth / (RUNS_MIN * SPLIT_K_TILE));
    a.splits = fast_divmod_make(splits);
    location partials = sequence_reserve(to, a.four_count * splits * 4 * (int64_t)sizeof(float));
    TRY(append_launch(to, &e, a, partials, tiles * splits));
    a.finishes = true;
    return append_launch(to, &e, a, partials, ceil_div(a.four_count, SPLIT_K_THREADS / 32));
}

SEQUENCE_TACTIC(sm80_split_k_gemm, "cuda.mma_split_k", propose, build);
