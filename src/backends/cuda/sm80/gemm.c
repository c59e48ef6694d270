/* The tactics for sm80/gemm.cu: one with a halo, and one without. Their configs are the tilings of gemm_tiling.c. */
#include "backends/cuda/library/library_epilogue.h"
#include "backends/cuda/sm80/gemm_tiling.h"
#include "backends/cuda/sm80/product.h"
#include "base/arith.h"
#include "plan/step.h"

static void propose(const preparation *how, const step *s, bool halo, candidates *out) {
    implicit_gemm problem;
    if (mma_product_proposed(how, s, &problem))
        mma_tiling_propose(&problem, &how->device->target, halo, out);
}

static status build(sequence *to, const step *s, mma_tiling t) {
    implicit_gemm problem;
    const device *gpu = to->with->device;
    if (!mma_product_of(to->with, s, &problem) || !mma_tiling_complete(&problem, &gpu->target, &t))
        return unsuited("not a product that suits this tiling");
    mma_gemm_arguments a = mma_product_arguments(&problem);
    a.y.tiles = fast_divmod_make(ceil_div(problem.result[1], t.height));
    a.x.tiles = fast_divmod_make(ceil_div(problem.result[2], t.width));
    a.column_tiles = fast_divmod_make(t.column_tiles);
    a.chunks = fast_divmod_make(t.chunks);
    a.tile_count = (uint32_t)t.tiles;
    a.steps = (uint32_t)t.steps;
    a.backwards = step_goes_backwards(to->with, s);
    text source = {.allocator = gpu->allocator};
    PRINT_CONSTANTS(&source, {"TILE_H", t.height}, {"TILE_W", t.width}, {"BLOCKS", t.blocks}, {"WARP_N", t.columns},
                    {"WARPS_M", t.warps_m}, {"WARPS_N", t.warps_n}, {"CHUNK", t.chunk}, {"STAGES", t.stages},
                    {"RESIDENT", t.resident ? t.steps : 0}, {"HALO_TAPS_H", t.halo ? problem.taps[1] : 1},
                    {"HALO_TAPS_W", t.halo ? problem.taps[2] : 1}, {"BLOCKS_PER_SM", t.occupancy},
                    {"SHARED_BYTES", t.shared_bytes});
    cuda_grid grid =
        cuda_grid_of(mma_tiling_blocks(&t, gpu->multiprocessors), 32 * t.warps_m * t.warps_n, t.shared_bytes, 1);
    return mma_product_append(to, &problem, "sm80/gemm", &source, grid, &a);
}

static void propose_conv(const preparation *how, const step *s, candidates *out) {
    propose(how, s, true, out);
}

/* No library takes every quantised product, so one whose epilogue cannot be fused is done here too, in two kernels. */
typedef struct bare_product {
    step step;
    instruction product;
} bare_product;

static bool strip_epilogue(const preparation *how, const step *s, bare_product *out) {
    implicit_gemm problem;
    if (!step_is_quantized(s) || mma_product_of(how, s, &problem))
        return false;
    int order[RANK_MAX];
    channels_last_order(s->result.rank, order);
    view sums = view_dense(s->workspace, INGOT_FLOAT32, &s->result, s->op->id == PRIMITIVE_CONV ? order : NULL);
    step_without_epilogue(s, &sums, &out->product, &out->step);
    return true;
}

static void propose_gemm(const preparation *how, const step *s, candidates *out) {
    bare_product bare;
    implicit_gemm problem;
    if (!strip_epilogue(how, s, &bare))
        propose(how, s, false, out);
    else if (mma_product_of(how, &bare.step, &problem))
        mma_tiling_propose(&problem, &how->device->target, false, out);
}

static status build_conv(sequence *to, const step *s, const char *config) {
    return build(to, s, mma_tiling_parse(config, true));
}

static status build_gemm(sequence *to, const step *s, const char *config) {
    bare_product bare;
    if (!strip_epilogue(to->with, s, &bare))
        return build(to, s, mma_tiling_parse(config, false));
    sequence_reserve(to, shape_elements(&s->result) * (int64_t)sizeof(float));
    TRY(build(to, &bare.step, mma_tiling_parse(config, false)));
    return epilogue_append(to, s, &bare.step.output);
}

SEQUENCE_TACTIC(sm80_conv, "cuda.mma_conv", propose_conv, build_conv);
SEQUENCE_TACTIC(sm80_gemm, "cuda.mma_gemm", propose_gemm, build_gemm);
