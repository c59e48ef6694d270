#include "backends/cuda/sm90/gemm_tiling.h"

#include <math.h>

#include "base/arith.h"

enum {
    BOX_MAX = 256,   /* TMA's limit on each side of a box */
    STAGES_MAX = 32, /* one warp starts the mbarriers */
    STAGES_MIN = 3,  /* one being multiplied, one being released and one arriving */
    /* For each thread: what leaves room for the epilogue, with one block on a multiprocessor or with two. */
    ACCUMULATORS_MAX = 160,
    SHARING_ACCUMULATORS_MAX = 64,
    PROLOGUE_COLUMNS_MAX = 192,      /* one wgmma must fit the 128 registers that four warpgroups start with */
    PROLOGUE_ACCUMULATORS_MAX = 128, /* and beside a prologue */
    SPLIT_K_MAX = 8,                 /* the largest portable cluster */
    HALO_TAPS_MAX = 3,               /* on each axis; the loop over them is unrolled */
    PATCH = 8                        /* with a halo, one wgmma reads 8x8 pixels */
};

bool gemm_permutes(const implicit_gemm *problem) {
    return problem->stored_columns % 32 == 0;
}

int64_t gemm_tile_count(const implicit_gemm *problem, const gemm_tiling *tiling, int axis) {
    return axis < 3 ? ceil_div(problem->result[axis], tiling->tile[axis]) : ceil_div(problem->columns, tiling->columns);
}

int64_t gemm_row_tile_count(const implicit_gemm *problem, const gemm_tiling *tiling) {
    int64_t count = problem->clips;
    for (int axis = 0; axis < 3; axis++)
        count *= gemm_tile_count(problem, tiling, axis);
    return count;
}

/* The second loop that this takes in the kernel is worth its code only while it saves a twelfth of the work. */
int gemm_last_bytes(const implicit_gemm *problem, const gemm_tiling *tiling) {
    int64_t channels = round_up(problem->images.shape.dims[1], 16), padded = round_up(channels, CHUNK);
    bool pays = tiling->splits == 1 && 12 * (padded - channels) >= padded;
    return ROW_BYTES - (pays ? 2 * (int)(padded - channels) : 0);
}

static int rows_of(const gemm_tiling *tiling) {
    return tiling->tile[0] * tiling->tile[1] * tiling->tile[2];
}

static int a_stage_bytes(const implicit_gemm *problem, const gemm_tiling *t) {
    int rows = t->halo ? (t->tile[1] + problem->taps[1] - 1) * (t->tile[2] + problem->taps[2] - 1) : rows_of(t);
    return (int)round_up((int64_t)rows * ROW_BYTES, SWIZZLE_BYTES);
}

/* Rows of the tile for each block of accumulators that a consumer holds. */
static int block_rows(const gemm_tiling *t) {
    return WGMMA_ROWS * (t->cooperative ? 2 : 1);
}

static bool tile_suits(const implicit_gemm *problem, const gemm_tiling *t) {
    /* One TMA box covers the tile, with the pixels that a stride skips. */
    for (int i = 0; i < 3; i++)
        if (t->tile[i] < 1 || t->tile[i] * problem->strides[i] > BOX_MAX)
            return false;
    /* Taps read a halo in place, as whole patches of one image. */
    if (t->halo && (!implicit_gemm_has_halo(problem, HALO_TAPS_MAX) || t->tile[0] != 1 || t->tile[1] % PATCH ||
                    t->tile[2] % PATCH))
        return false;
    /* Weights are permuted in groups of 32 columns, and a gated tile has as many groups for each half. */
    if (t->columns < 32 || t->columns > WGMMA_COLUMNS_MAX || t->columns % (problem->epilogue.gated ? 64 : 32))
        return false;
    return rows_of(t) % block_rows(t) == 0;
}

static bool warps_suit(const gemm_tiling *t) {
    /* It takes two consumers to cooperate. */
    if (t->consumers < 1 + t->cooperative)
        return false;
    /* A multiprocessor has registers for two consumers, in one block or in two. */
    return t->occupancy >= 1 && t->occupancy * t->consumers <= 2;
}

static bool cluster_suits(const implicit_gemm *problem, const gemm_tiling *t) {
    /* A pair of blocks multicasts its weights, which is no use if they load only once. */
    if (t->cluster < 1 || t->cluster > (t->resident ? 1 : 2))
        return false;
    if (t->splits == 1)
        return true;
    /* Partial sums are exchanged as floats. */
    if (!dtype_is_float(problem->epilogue.step->operands[0].type))
        return false;
    /* Each split needs a chunk of K. */
    if (t->splits < 1 || t->splits > SPLIT_K_MAX || t->splits > ceil_div(problem->images.shape.dims[1], CHUNK))
        return false;
    /* Split-K takes the cluster for itself, and reduces through the stages' memory, so a block has just one tile. */
    return t->cluster == 1 && !t->resident && t->occupancy == 1 && t->consumers == 1 + t->cooperative;
}

run_tiling gemm_run_tiling(const gemm_tiling *t) {
    return (run_tiling){{t->tile[0], t->tile[1], t->tile[2]}, t->columns, block_rows(t) / 16};
}

static bool run_suits(const implicit_gemm *problem, const gemm_tiling *t) {
    /* A prologue works on halos, with registers that two consumers give up. */
    if (implicit_gemm_has_prologue(problem) &&
        (!t->halo || t->consumers < 2 || t->columns > PROLOGUE_COLUMNS_MAX ||
         rows_of(t) / block_rows(t) * t->columns / 2 > PROLOGUE_ACCUMULATORS_MAX))
        return false;
    /* What follows the epilogue needs all of a warp's columns. */
    const run_tiling shares = gemm_run_tiling(t);
    return !problem->run || (t->splits == 1 && product_run_suits(problem->run, &shares));
}

static int64_t weight_stages(const implicit_gemm *problem) {
    return ceil_div(problem->images.shape.dims[1], CHUNK) * implicit_gemm_taps(problem);
}

/* Resident weights need each block to meet the same columns on every pass. */
int64_t gemm_block_count(const implicit_gemm *problem, int multiprocessors, const gemm_tiling *t) {
    int64_t rows = gemm_row_tile_count(problem, t), across = gemm_tile_count(problem, t, 3);
    int64_t room = (int64_t)multiprocessors * t->occupancy;
    if (t->splits > 1)
        return rows * across <= room ? rows * across * t->splits : 0;
    return min_i64(round_up(rows, t->cluster) * across, room - room % (t->resident ? across : t->cluster));
}

bool gemm_tiling_complete(const implicit_gemm *problem, const target *gpu, gemm_tiling *t) {
    if (!tile_suits(problem, t) || !warps_suit(t) || !cluster_suits(problem, t) || !run_suits(problem, t) ||
        !gemm_block_count(problem, gpu->multiprocessors, t) || (t->resident && weight_stages(problem) > STAGES_MAX))
        return false;
    t->blocks = rows_of(t) / block_rows(t);
    int overhead_bytes = SWIZZLE_BYTES + BARRIER_BYTES;
    int free_bytes = target_block_bytes(gpu, t->occupancy) - overhead_bytes;
    int a_bytes = a_stage_bytes(problem, t), b_bytes = t->columns * ROW_BYTES;
    int taps = problem->taps[1] * problem->taps[2];
    if (t->resident) {
        t->b_stages = (int)weight_stages(problem);
        t->a_stages = (int)min_i64((free_bytes - t->b_stages * b_bytes) / a_bytes, STAGES_MAX / 2);
    } else {
        /* A halo lasts for all its taps, so few are needed, and the weights get the rest. A prologue holds one more. */
        t->a_stages = !t->halo ? (int)min_i64(free_bytes / (a_bytes + b_bytes), STAGES_MAX)
                      : taps > 3 && !implicit_gemm_has_prologue(problem) ? 2
                                                                         : 3;
        t->b_stages = (int)min_i64((free_bytes - t->a_stages * a_bytes) / b_bytes, STAGES_MAX);
    }
    t->shared_bytes = overhead_bytes + t->a_stages * a_bytes + t->b_stages * b_bytes;
    /* The leading consumer must be able to get `lag` stages in before the other frees any. */
    int depth = (int)min_i64(t->resident ? INT32_MAX : t->b_stages, t->halo ? t->a_stages * taps : t->a_stages);
    t->lag = t->cooperative && t->splits == 1 ? (int)min_i64(t->lag, depth - 2) : 0;
    /* Split-K leaves its partial sums where the stages were. */
    if (t->splits > 1 && rows_of(t) * t->columns * (int)sizeof(float) > t->shared_bytes - overhead_bytes)
        return false;
    if (t->blocks * t->columns / 2 > (t->occupancy == 1 ? ACCUMULATORS_MAX : SHARING_ACCUMULATORS_MAX))
        return false;
    return t->a_stages >= (t->halo ? 2 : STAGES_MIN) && (t->resident || t->b_stages >= STAGES_MIN);
}

gemm_tiling gemm_tiling_parse(const char *config) {
    return (gemm_tiling){
        .tile = {config_setting(config, "images", 1), config_setting(config, "height", 1),
                 config_setting(config, "width", 0)},
        .columns = config_setting(config, "columns", 0),
        .consumers = config_setting(config, "consumers", 2),
        .cooperative = config_setting(config, "cooperative", 0),
        .halo = config_setting(config, "halo", 0),
        .resident = config_setting(config, "resident", 0),
        .occupancy = config_setting(config, "occupancy", 1),
        .cluster = config_setting(config, "cluster", 1),
        .splits = config_setting(config, "splits", 1),
        .lag = config_setting(config, "lag", 0),
    };
}

/* The cost model's rates, for one multiprocessor of an H100. Only the order that they give matters. */
static const struct {
    double l2_bytes, arriving_bytes, shared_bytes; /* in a cycle: its share of L2, into it, and inside it */
    double stage_outputs;                          /* that the tensor cores take through one chunk in a cycle */
    double latency, issuing;                       /* cycles for a TMA load to arrive, and to start one stage */
    double epilogue_start, epilogue_each;          /* cycles for a tile, and for each accumulator of a thread */
    double exposed_epilogue[2]; /* the share that cooperating consumers fail to hide, without a halo and with one */
    double launch, consumer_start, cluster_start, split_k_start; /* cycles */
    double shared_slowdown;                                      /* of a block that shares its multiprocessor */
    double transformed_bytes;                                    /* by a prologue, in a cycle */
} rates = {38, 90, 135, 32, 1500, 300, 600, 16, {0.7, 0.6}, 1500, 500, 800, 2500, 1.1, 8};

/* In clock cycles. A stage takes as long as its slowest resource. */
static double estimate(const implicit_gemm *problem, const target *gpu, const gemm_tiling *t) {
    double taps = problem->taps[1] * problem->taps[2], rows = rows_of(t), columns = t->columns;
    double a_bytes = a_stage_bytes(problem, t) / (t->halo ? taps : 1), b_bytes = columns * ROW_BYTES;
    double b_fetched = t->resident ? 0 : b_bytes, read_bytes = rows / WGMMA_ROWS * (WGMMA_ROWS * ROW_BYTES + b_bytes);
    double stage =
        fmax(rows * columns / rates.stage_outputs, rates.latency / (t->a_stages * (t->halo ? taps : 1) * t->occupancy));
    stage = fmax(stage, (read_bytes + a_bytes + b_fetched) / rates.shared_bytes);
    stage = fmax(stage, implicit_gemm_has_prologue(problem) ? a_bytes / rates.transformed_bytes : 0);
    stage = fmax(fmax(stage, rates.issuing), (a_bytes + b_fetched) / rates.arriving_bytes);

    int64_t tiles = round_up(gemm_row_tile_count(problem, t), t->cluster) * gemm_tile_count(problem, t, 3) * t->splits;
    /* A cluster lies within one GPC, so those of more than two blocks leave about 2 in 11 multiprocessors unused. */
    int usable = gpu->multiprocessors * (t->splits > 2 ? 9 : 11) / 11;
    double waves = (double)ceil_div(tiles, min_i64(gemm_block_count(problem, gpu->multiprocessors, t), usable));
    if (t->splits > 1 && waves > 1)
        return INFINITY;
    double busy_share = fmin(1, (double)tiles / gpu->multiprocessors);
    stage = fmax(stage, busy_share * (a_bytes + b_fetched / t->cluster) / rates.l2_bytes);
    int64_t stage_count =
        implicit_gemm_taps(problem) * ceil_div(problem->images.shape.dims[1], (int64_t)CHUNK * t->splits);
    double main_loop = (double)stage_count * stage;
    double finish = rates.epilogue_start + rates.epilogue_each * t->blocks * columns / 2;
    double each = t->cooperative                     ? main_loop + finish * rates.exposed_epilogue[t->halo]
                  : t->consumers * t->occupancy == 1 ? main_loop + finish
                                                     : fmax(main_loop, (main_loop + finish) / 2);
    double start = rates.launch + rates.consumer_start * t->consumers + (t->cluster > 1 ? rates.cluster_start : 0) +
                   (t->splits > 1 ? rates.split_k_start + rows * columns / 4 : 0);
    return start + main_loop + finish + (waves - 1) * each * (t->occupancy == 1 ? 1 : rates.shared_slowdown);
}

typedef struct ranked_tiling {
    gemm_tiling tiling;
    double cycles;
} ranked_tiling;

/* The best split of `rows` into images, height and width. Of equals, the widest. */
static ranked_tiling best_arrangement(const implicit_gemm *problem, const target *gpu, gemm_tiling t, int rows) {
    ranked_tiling best = {.cycles = INFINITY};
    for (int width = rows; width >= 1; width /= 2)
        for (int height = rows / width; height >= 1; height /= 2) {
            gemm_tiling tried = t;
            memcpy(tried.tile, (int[]){rows / width / height, height, width}, sizeof tried.tile);
            double cycles = gemm_tiling_complete(problem, gpu, &tried) ? estimate(problem, gpu, &tried) : INFINITY;
            if (cycles < best.cycles)
                best = (ranked_tiling){tried, cycles};
        }
    return best;
}

static const struct tile_kind {
    int rows, columns, consumers;
    bool cooperative;
    int occupancy;
} tile_kinds[] = {
    {128, 128, 2, false, 1}, {128, 160, 2, false, 1}, {128, 96, 2, false, 1}, {128, 64, 2, false, 1},
    {64, 256, 2, false, 1},  {128, 256, 2, true, 1},  {128, 224, 2, true, 1}, {256, 128, 2, true, 1},
    {256, 160, 2, true, 1},  {128, 192, 2, true, 1},  {128, 160, 2, true, 1}, {128, 128, 2, true, 1},
    {256, 64, 2, true, 1},   {128, 64, 2, true, 1},   {64, 128, 1, false, 1}, {64, 96, 1, false, 1},
    {64, 64, 1, false, 1},   {64, 32, 1, false, 1},   {64, 128, 1, false, 2}, {64, 64, 1, false, 2},
    {64, 32, 1, false, 2},
};

static const struct tile_sharing {
    int cluster, splits;
    bool resident;
} sharings[] = {{1, 1}, {2, 1}, {1, 1, true}, {1, 2}, {1, 3}, {1, 4}, {1, 8}};

enum { SHARINGS = COUNT_OF(sharings), RANKED_MAX = COUNT_OF(tile_kinds) * SHARINGS };

static void rank_all(const implicit_gemm *problem, const target *gpu, ranked_tiling *ranked) {
    for (int i = 0; i < RANKED_MAX; i++) {
        const struct tile_kind *kind = &tile_kinds[i / SHARINGS];
        const struct tile_sharing *sharing = &sharings[i % SHARINGS];
        ranked[i].cycles = INFINITY;
        for (int halo = 0; halo <= implicit_gemm_has_halo(problem, HALO_TAPS_MAX); halo++) {
            gemm_tiling t = {.columns = kind->columns,
                             .consumers = kind->consumers,
                             .cooperative = kind->cooperative,
                             .halo = halo,
                             .resident = sharing->resident,
                             .occupancy = kind->occupancy,
                             .cluster = sharing->cluster,
                             .splits = sharing->splits,
                             .lag = halo || sharing->resident ? 3 : 1};
            ranked_tiling tried = best_arrangement(problem, gpu, t, kind->rows);
            ranked[i] = tried.cycles < ranked[i].cycles ? tried : ranked[i];
        }
    }
}

void gemm_tiling_propose(const implicit_gemm *problem, const target *gpu, candidates *out) {
    /* The estimate is rough: tilings this much slower by it may still win, and a different kind of tile is worth more
     * than a second of the same kind. */
    const double margin = 1.7, repeat_penalty = 1.1;
    ranked_tiling ranked[RANKED_MAX];
    rank_all(problem, gpu, ranked);
    for (double least = INFINITY; out->count < out->limit;) {
        int best = 0;
        for (int i = 1; i < RANKED_MAX; i++)
            best = ranked[i].cycles < ranked[best].cycles ? i : best;
        least = fmin(least, ranked[best].cycles);
        if (isinf(ranked[best].cycles) || ranked[best].cycles > margin * least)
            return;
        const gemm_tiling *t = &ranked[best].tiling;
        candidates_add(out,
                       "images=%d height=%d width=%d columns=%d consumers=%d cooperative=%d halo=%d cluster=%d lag=%d "
                       "resident=%d occupancy=%d splits=%d",
                       t->tile[0], t->tile[1], t->tile[2], t->columns, t->consumers, t->cooperative, t->halo,
                       t->cluster, t->lag, t->resident, t->occupancy, t->splits);
        ranked[best].cycles = INFINITY;
        for (int i = 0; i < SHARINGS; i++)
            ranked[best - best % SHARINGS + i].cycles *= repeat_penalty;
    }
}
