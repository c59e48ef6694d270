/* The tactics for sm80/gemm.cu: one with a halo, one without, and one for runs. Their configs are the tilings of
 * gemm_tiling.c. */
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
    product_run run;
    const implicit_gemm *problem = &run.problem;
    const device *gpu = to->with->device;
    if (!product_run_of(to->with, s, &run) || !mma_product_fits(problem) ||
        !mma_tiling_complete(problem, &gpu->target, &t))
        return unsuited("not a product that suits this tiling");
    struct {
        mma_gemm_arguments own;
        run_arguments run;
    } a = {mma_product_arguments(problem)};
    a.own.y.tiles = fast_divmod_make(ceil_div(problem->result[1], t.height));
    a.own.x.tiles = fast_divmod_make(ceil_div(problem->result[2], t.width));
    a.own.column_tiles = fast_divmod_make(t.column_tiles);
    a.own.chunks = fast_divmod_make(t.chunks);
    a.own.tile_count = (uint32_t)t.tiles;
    a.own.steps = (uint32_t)t.steps;
    a.own.backwards = !run.moments && step_goes_backwards(to->with, run.product);
    text source = {.allocator = gpu->allocator};
    PRINT_CONSTANTS(&source, {"TILE_H", t.height}, {"TILE_W", t.width}, {"BLOCKS", t.blocks}, {"WARP_N", t.columns},
                    {"WARPS_M", t.warps_m}, {"WARPS_N", t.warps_n}, {"CHUNK", t.chunk}, {"STAGES", t.stages},
                    {"RESIDENT", t.resident ? t.steps : 0}, {"HALO_TAPS_H", t.halo ? problem->taps[1] : 1},
                    {"HALO_TAPS_W", t.halo ? problem->taps[2] : 1}, {"BLOCKS_PER_SM", t.occupancy},
                    {"SHARED_BYTES", t.shared_bytes});
    mma_product_print_types(problem, &source);
    cuda_grid grid =
        cuda_grid_of(mma_tiling_blocks(&t, gpu->multiprocessors), 32 * t.warps_m * t.warps_n, t.shared_bytes, 1);
    kernel_field fields[] = {{&a.own.input, location_of(&problem->images)},
                             {&a.own.weights, location_of(&run.product->operands[1])}};
    run_tiling shares = mma_run_tiling(&t);
    shares.period = product_run_period(grid.blocks[0], t.column_tiles);
    return product_run_append(to, &run, &shares, &a.own.epilogue, &a.run, "sm80/gemm", &source,
                              KERNEL_CALL(grid, a, fields));
}

/* A run has a halo wherever it can. Without one, a library's product is often better, so it needs timing. */
static void propose_run(const preparation *how, const step *s, candidates *out) {
    const target *gpu = &how->device->target;
    product_run run;
    if (gpu->has_wgmma || !product_run_of(how, s, &run) || !mma_product_fits(&run.problem))
        return;
    const bool halo = mma_tiling_allows_halo(&run.problem);
    mma_tiling hinted = mma_tiling_parse(out->hint ? out->hint : "", halo);
    product_run_limit(&run, out);
    if (mma_tiling_complete(&run.problem, gpu, &hinted))
        candidates_add(out, "%s", out->hint);
    if (halo || out->timed)
        mma_tiling_propose(&run.problem, gpu, halo, out);
}

static status build_run(sequence *to, const step *s, const char *config) {
    product_run run;
    return build(to, s,
                 mma_tiling_parse(config, product_run_of(to->with, s, &run) && mma_tiling_allows_halo(&run.problem)));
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
RUN_TACTIC(sm80_gemm_run, "cuda.mma_product_norm", product_run_claim, propose_run, build_run);
