/* The tactics for sm90/gemm.cu. Their configs are the tilings of gemm_tiling.c. */
#include "backends/cuda/sm90/gemm_tiling.h"
#include "base/arith.h"

static bool accepts(const preparation *how, const step *s, product_run *run) {
    return how->device->target.has_wgmma && product_run_of(how, s, run) && !run->pointwise;
}

static void propose(const preparation *how, const step *s, candidates *out) {
    product_run run;
    if (!accepts(how, s, &run))
        return;
    gemm_tiling hinted = gemm_tiling_parse(out->hint ? out->hint : "");
    product_run_limit(&run, out);
    if (gemm_tiling_complete(&run.problem, &how->device->target, &hinted))
        candidates_add(out, "%s", out->hint);
    gemm_tiling_propose(&run.problem, &how->device->target, out);
}

static tensor_map_layout activations_layout(const implicit_gemm *problem, const gemm_tiling *t) {
    int box[3];
    for (int i = 0; i < 3; i++)
        box[i] = t->halo && i ? t->tile[i] + problem->taps[i] - 1 : t->tile[i] * problem->strides[i];
    tensor_map_layout layout = sm90_image_layout(&problem->images, box[0], box[1], box[2]);
    for (int i = 0; i < 3; i++)
        layout.steps[3 - i] = (uint32_t)problem->strides[i];
    return layout;
}

/* Permuted, column 32g + 8q + 2j + e arrives in row 32g + 8j + 2q + e, which wgmma gives thread q. */
static tensor_map_layout weights_layout(const implicit_gemm *problem, const gemm_tiling *t) {
    uint64_t pitch_bytes = 2 * (uint64_t)problem->weights_pitch, columns = (uint64_t)problem->columns;
    uint64_t summed = (uint64_t)(problem->images.shape.dims[1] * implicit_gemm_taps(problem));
    uint32_t box = (uint32_t)t->columns / (problem->epilogue.gated ? 2 : 1);
    if (gemm_permutes(problem))
        return (tensor_map_layout){5,
                                   {summed, 2, 4, 4, columns / 32},
                                   {2, pitch_bytes, 8 * pitch_bytes, 2 * pitch_bytes, 32 * pitch_bytes},
                                   {CHUNK, 2, 4, 4, box / 32},
                                   {1, 1, 1, 1, 1},
                                   ROW_BYTES};
    return (tensor_map_layout){5,
                               {summed, 1, 1, 1, columns},
                               {2, pitch_bytes, pitch_bytes, pitch_bytes, pitch_bytes},
                               {CHUNK, 1, 1, 1, box},
                               {1, 1, 1, 1, 1},
                               ROW_BYTES};
}

static gemm_arguments fixed_arguments(const implicit_gemm *problem, const gemm_tiling *t) {
    int64_t counts[4];
    for (int axis = 0; axis < 4; axis++)
        counts[axis] = gemm_tile_count(problem, t, axis);
    return (gemm_arguments){
        .tiles_h = fast_divmod_make(counts[1]),
        .tiles_w = fast_divmod_make(counts[2]),
        .tiles_n = fast_divmod_make(counts[3]),
        .tile_count = (int32_t)(ceil_div(gemm_row_tile_count(problem, t), t->cluster) * counts[3]),
        .images = (int32_t)problem->result[0],
        .height = (int32_t)problem->result[1],
        .width = (int32_t)problem->result[2],
        .channels = (int32_t)problem->images.shape.dims[1],
        .taps_h = problem->taps[1],
        .taps_w = problem->taps[2],
        .stride_h = problem->strides[1],
        .stride_w = problem->strides[2],
        .dilation_h = problem->dilations[1],
        .dilation_w = problem->dilations[2],
        .pad_h = problem->pads[1],
        .pad_w = problem->pads[2],
        .tiles_t = fast_divmod_make(counts[0]),
        .clips = (int32_t)problem->clips,
        .taps_t = problem->taps[0],
        .stride_t = problem->strides[0],
        .dilation_t = problem->dilations[0],
        .pad_t = problem->pads[0],
    };
}

static int consumer_registers(const implicit_gemm *problem) {
    return implicit_gemm_has_prologue(problem) ? GEMM_CONSUMER_REGISTERS_WITH_PROLOGUE : GEMM_CONSUMER_REGISTERS;
}

/* As many steps of the epilogue's loads as the registers that the accumulators leave can hold. */
static int steps_ahead(const implicit_gemm *problem, const gemm_tiling *t) {
    enum {
        SHARING_REGISTERS = 168,  /* a thread's, when two blocks of 192 threads share a multiprocessor */
        MAIN_LOOP_REGISTERS = 44, /* for descriptors, rings and the tile's position */
        AHEAD_MAX = 16
    };
    const epilogue *e = &problem->epilogue;
    int registers = t->occupancy == 1 ? consumer_registers(problem) : SHARING_REGISTERS;
    int accumulators = t->blocks * t->columns / 2, addresses = 4 * t->blocks * (1 + e->row_load_count);
    int spare = registers - accumulators - addresses - 4 * e->column_load_bytes - MAIN_LOOP_REGISTERS;
    return (int)max_i64(1, min_i64(spare / max_i64(4L * e->row_load_bytes, 1), AHEAD_MAX));
}

static int block_threads(const implicit_gemm *problem, const gemm_tiling *t) {
    return (t->consumers + implicit_gemm_has_prologue(problem)) * WARPGROUP +
           (t->consumers == 2 ? WARPGROUP : GEMM_PRODUCER_THREADS);
}

static void print_constants(const implicit_gemm *problem, const gemm_tiling *t, text *to) {
    PRINT_CONSTANTS(to, {"TILE_B", t->tile[0]}, {"TILE_H", t->tile[1]}, {"TILE_W", t->tile[2]}, {"TILE_N", t->columns},
                    {"BLOCKS", t->blocks}, {"CONSUMERS", t->consumers}, {"A_STAGES", t->a_stages},
                    {"B_STAGES", t->b_stages}, {"CLUSTER", t->cluster}, {"LAG", t->lag},
                    {"AHEAD", steps_ahead(problem, t)},
                    {"GROWTH", problem->epilogue.row_load_bytes <= (int)sizeof(float) ? 2 : 1},
                    {"HALO_TAPS_H", t->halo ? problem->taps[1] : 1}, {"HALO_TAPS_W", t->halo ? problem->taps[2] : 1},
                    {"CLIPS", problem->images.shape.rank == 5}, {"LAST_BYTES", gemm_last_bytes(problem, t)},
                    {"HALO", t->halo}, {"COOPERATIVE", t->cooperative}, {"PERMUTED", gemm_permutes(problem)},
                    {"GATED", problem->epilogue.gated}, {"RESIDENT", t->resident}, {"BLOCKS_PER_SM", t->occupancy},
                    {"SPLIT_K", t->splits}, {"THREADS", block_threads(problem, t)}, {"SHARED_BYTES", t->shared_bytes},
                    {"CONSUMER_REGISTERS", consumer_registers(problem)});
    const step *s = problem->epilogue.step;
    product_print_types(to, s);
    sm90_print_wgmma_mixed(to, s->operands[0].type, s->operands[1].type, t->columns);
}

static status build(sequence *to, const step *s, const char *config) {
    const target *gpu = &to->with->device->target;
    product_run run;
    const implicit_gemm *problem = &run.problem;
    gemm_tiling t = gemm_tiling_parse(config);
    if (!accepts(to->with, s, &run) || !gemm_tiling_complete(problem, gpu, &t))
        return unsuited("not a product that suits this tiling");
    struct {
        gemm_arguments own;
        run_arguments run;
    } a = {fixed_arguments(problem, &t)};
    a.own.backwards = !run.moments && step_goes_backwards(to->with, run.product);
    a.own.waits_for_weights = step_follows_its_weights(to->with, run.product);
    tensor_map_layout activations = activations_layout(problem, &t), weights = weights_layout(problem, &t);
    kernel_field fields[] = {{&a.own.activations, location_of(&problem->images), &activations},
                             {&a.own.weights, location_of(&run.product->operands[1]), &weights}};
    /* A tiling that was chosen for a larger GPU may need more blocks than this one holds at once. */
    int64_t blocks = gemm_block_count(problem, to->with->device->multiprocessors, &t);
    cuda_grid grid = cuda_grid_of(blocks ? blocks : gemm_block_count(problem, gpu->multiprocessors, &t),
                                  block_threads(problem, &t), t.shared_bytes, t.cluster * t.splits);
    text source = {.allocator = to->with->device->allocator};
    print_constants(problem, &t, &source);
    run_tiling shares = gemm_run_tiling(&t);
    /* Consumers that do not cooperate take a block's tiles in turn. */
    const int64_t stride = (int64_t)grid.blocks[0] / t.cluster * (t.cooperative ? 1 : t.consumers);
    shares.period = t.cluster * product_run_period(stride, gemm_tile_count(problem, &t, 3));
    return product_run_append(to, &run, &shares, &a.own.epilogue, &a.run, "sm90/gemm", &source,
                              KERNEL_CALL(grid, a, fields));
}

SEQUENCE_TACTIC(sm90_gemm, "cuda.hopper_product", propose, build);
RUN_TACTIC(sm90_gemm_run, "cuda.hopper_product_norm", product_run_claim, propose, build);
