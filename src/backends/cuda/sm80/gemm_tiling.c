#include "backends/cuda/sm80/gemm_tiling.h"

#include <math.h>

#include "base/arith.h"

enum {
    HALO_TAPS_MAX = 7,         /* on each axis; the loop over them is unrolled */
    ACCUMULATORS_MAX = 128,    /* for each thread, which leaves room for fragments and the epilogue in 255 registers */
    RUN_ACCUMULATORS_MAX = 96, /* beside what a prologue holds, or whole rows for a step that follows */
    SM_WARPS_MAX = 8,          /* of such threads, in a multiprocessor's 65,536 registers */
    STAGES_MAX = 4
};

static int inner_taps(const implicit_gemm *problem, const mma_tiling *t) {
    return t->halo ? problem->taps[1] * problem->taps[2] : 1;
}

static int64_t a_stage_bytes(const implicit_gemm *problem, const mma_tiling *t) {
    int64_t rows = t->height + (t->halo ? problem->taps[1] - 1 : 0);
    return round_up(rows * (t->width + (t->halo ? problem->taps[2] - 1 : 0)) * 2 * t->chunk, 128);
}

static int64_t b_stage_bytes(const implicit_gemm *problem, const mma_tiling *t) {
    return (int64_t)inner_taps(problem, t) * t->columns * t->warps_n * 2 * t->chunk;
}

static bool warps_suit(const implicit_gemm *problem, const mma_tiling *t) {
    int warps = t->warps_m * t->warps_n * t->occupancy;
    if (warps < 1 || warps > SM_WARPS_MAX)
        return false;
    /* One ldmatrix loads 16 columns, and a gated warp has as many for each half. */
    if (!t->columns || t->columns % (problem->epilogue.gated ? 32 : 16))
        return false;
    /* Partial sums in fp16 take half as many registers again. */
    int accumulators = t->blocks * t->columns / 2;
    return t->blocks && accumulators + problem->epilogue.step->allows_half_sums * accumulators / 2 <= ACCUMULATORS_MAX;
}

bool mma_tiling_allows_halo(const implicit_gemm *problem) {
    return implicit_gemm_has_halo(problem, HALO_TAPS_MAX);
}

run_tiling mma_run_tiling(const mma_tiling *t) {
    return (run_tiling){{1, t->height, t->width}, t->columns, t->warps_m};
}

static bool run_suits(const product_run *run, const mma_tiling *t) {
    /* A prologue works on halos. */
    if (run->map && !t->halo)
        return false;
    if ((run->map || run->norm || run->pointwise) && t->blocks * t->columns / 2 > RUN_ACCUMULATORS_MAX)
        return false;
    /* What needs whole rows has them in one warp, and so the block's others would have no columns. */
    const run_tiling shares = mma_run_tiling(t);
    return (!(run->norm || run->pointwise) || t->warps_n == 1) && product_run_suits(run, &shares);
}

static bool tile_suits(const implicit_gemm *problem, const mma_tiling *t) {
    /* The widths that the swizzle serves. */
    if (t->chunk != 16 && t->chunk != 32 && t->chunk != 64)
        return false;
    /* A warp's blocks lie side by side in a tile of one row, which has no use for a halo. */
    if (t->width == 16 * t->blocks * t->warps_m)
        return !t->halo;
    return t->width && t->width % 16 == 0 && t->warps_m % (t->width / 16) == 0 &&
           (!t->halo || mma_tiling_allows_halo(problem));
}

bool mma_tiling_complete(const implicit_gemm *problem, const target *gpu, mma_tiling *t) {
    if (!warps_suit(problem, t) || !tile_suits(problem, t))
        return false;
    t->height = 16 * t->blocks * t->warps_m / t->width;
    if (problem->run && !run_suits(problem->run, t))
        return false;
    t->chunks = ceil_div(problem->images.shape.dims[1], t->chunk);
    t->steps = t->chunks * implicit_gemm_taps(problem) / inner_taps(problem, t);
    t->column_tiles = ceil_div(problem->stored_columns, t->columns * t->warps_n / (problem->epilogue.gated ? 2 : 1));
    t->tiles = problem->clips * problem->result[0] * ceil_div(problem->result[1], t->height) *
               ceil_div(problem->result[2], t->width) * t->column_tiles;

    int64_t resident_bytes = t->resident ? t->steps * b_stage_bytes(problem, t) : 0;
    int64_t stage_bytes = a_stage_bytes(problem, t) + (t->resident ? 0 : b_stage_bytes(problem, t));
    t->stages =
        (int)min_i64(max_i64(target_block_bytes(gpu, t->occupancy) - resident_bytes, 0) / stage_bytes, STAGES_MAX);
    t->shared_bytes = (int)(resident_bytes + t->stages * stage_bytes);
    return t->stages >= 2 && (!t->resident || t->column_tiles <= gpu->multiprocessors) && t->tiles <= INT32_MAX / 2;
}

/* Resident weights need each block to meet the same columns on every pass. */
int64_t mma_tiling_blocks(const mma_tiling *t, int multiprocessors) {
    int64_t room = (int64_t)multiprocessors * t->occupancy;
    return min_i64(t->tiles, t->resident ? max_i64(room - room % t->column_tiles, t->column_tiles) : room);
}

mma_tiling mma_tiling_parse(const char *config, bool halo) {
    return (mma_tiling){halo,
                        config_setting(config, "blocks", 0),
                        config_setting(config, "columns", 0),
                        config_setting(config, "warps_m", 0),
                        config_setting(config, "warps_n", 1),
                        config_setting(config, "width", 16),
                        config_setting(config, "chunk", 0),
                        config_setting(config, "resident", 0),
                        config_setting(config, "occupancy", 1)};
}

/* The cost model's rates, for one multiprocessor of an H100. Only the order that they give matters. */
static const struct {
    double mma, ldmatrix,
        cache_line;          /* cycles for one instruction of a warp, and for each line that cp.async touches */
    double l2_bytes;         /* in a cycle: its share of L2 */
    double latency, barrier; /* cycles for a stage to arrive, and lost at the start of each */
    double epilogue_start, epilogue_each; /* cycles for a tile, and for each accumulator of a thread */
} rates = {1.5, 4, 1.5, 30, 900, 150, 400, 12};

/* In clock cycles. The tensor cores and the loads overlap only in part, as the same warps issue both. */
static double estimate(const implicit_gemm *problem, const target *gpu, const mma_tiling *t) {
    double warps = t->warps_m * t->warps_n, taps = inner_taps(problem, t), depth = t->chunk / 16.0;
    double a_fragments = t->halo ? problem->taps[2] * (t->blocks + problem->taps[1] - 1) : t->blocks;
    double bytes = (double)(a_stage_bytes(problem, t) + (t->resident ? 0 : b_stage_bytes(problem, t)));
    /* Each of the four tensor cores serves its own warps. */
    double multiplying = rates.mma * fmax(warps, 4.0 / t->occupancy) * depth * taps * t->blocks * t->columns / 8;
    double reading = rates.ldmatrix * warps * depth * (a_fragments + taps * t->columns / 16);
    double loading = fmax(reading + rates.cache_line * bytes / (2 * t->chunk), bytes / rates.l2_bytes);
    double stage = t->occupancy * (fmax(multiplying, loading) + fmin(multiplying, loading) / 3) + rates.barrier;
    double finish = rates.epilogue_start + rates.epilogue_each * t->blocks * t->columns / 2;
    double tile = (double)t->steps * fmax(stage, rates.latency / (t->stages - 1)) + finish;
    double passes = (double)ceil_div(t->tiles, mma_tiling_blocks(t, gpu->multiprocessors));
    /* With one warp for each tensor core, nothing hides its waits. */
    return passes * tile * (warps * t->occupancy < SM_WARPS_MAX ? 1.1 : 1);
}

static const struct warp_tile {
    int blocks, columns;
} warp_tiles[] = {{4, 64}, {4, 48}, {8, 32}, {4, 32}, {2, 64}, {2, 48}, {2, 32}, {8, 16}, {4, 16}, {1, 32}, {2, 16}};

static const struct block_kind {
    int warps_m, warps_n, occupancy;
} block_kinds[] = {{8, 1, 1}, {4, 2, 1}, {2, 4, 1}, {4, 1, 2}, {2, 2, 2}, {4, 1, 1}, {2, 2, 1}};

enum { CHUNK_KINDS = 3, RANKED_MAX = COUNT_OF(warp_tiles) * COUNT_OF(block_kinds) * CHUNK_KINDS };

/* Chooses the width, and whether weights are resident. Of equals, the widest. Returns the estimate. */
static double best_arrangement(const implicit_gemm *problem, const target *gpu, mma_tiling *best) {
    double least = INFINITY;
    mma_tiling t = *best;
    for (t.width = 16 * t.blocks * t.warps_m; t.width >= 16; t.width /= 2)
        for (int resident = 0; resident <= 1; resident++) {
            t.resident = resident;
            double cycles = mma_tiling_complete(problem, gpu, &t) ? estimate(problem, gpu, &t) : INFINITY;
            *best = cycles < least ? t : *best;
            least = fmin(least, cycles);
        }
    return least;
}

void mma_tiling_propose(const implicit_gemm *problem, const target *gpu, bool halo, candidates *out) {
    /* The estimate is rough, and knows one card, so tilings this much slower by it may still win. */
    const double margin = 1.7;
    mma_tiling tilings[RANKED_MAX];
    double cycles[RANKED_MAX];
    for (size_t i = 0; i < RANKED_MAX; i++) {
        const struct warp_tile *warp = &warp_tiles[i / CHUNK_KINDS / COUNT_OF(block_kinds)];
        const struct block_kind *block = &block_kinds[i / CHUNK_KINDS % COUNT_OF(block_kinds)];
        tilings[i] = (mma_tiling){halo,
                                  warp->blocks,
                                  warp->columns,
                                  block->warps_m,
                                  block->warps_n,
                                  .chunk = 16 << i % CHUNK_KINDS,
                                  .occupancy = block->occupancy};
        cycles[i] = best_arrangement(problem, gpu, &tilings[i]);
    }
    for (double least = INFINITY; out->count < out->limit;) {
        size_t best = 0;
        for (size_t i = 1; i < RANKED_MAX; i++)
            best = cycles[i] < cycles[best] ? i : best;
        least = fmin(least, cycles[best]);
        if (isinf(cycles[best]) || cycles[best] > margin * least)
            return;
        const mma_tiling *t = &tilings[best];
        candidates_add(out, "blocks=%d columns=%d warps_m=%d warps_n=%d width=%d chunk=%d resident=%d occupancy=%d",
                       t->blocks, t->columns, t->warps_m, t->warps_n, t->width, t->chunk, t->resident, t->occupancy);
        cycles[best] = INFINITY;
    }
}
