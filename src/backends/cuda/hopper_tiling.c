#include "backends/cuda/hopper_tiling.h"

#include <math.h>

#include "base/arith.h"
#include "plan/step.h"

enum { BOX_MAX = 256, STAGES_MAX = 32, SUMS_MAX = 160, SPLITS_MAX = 8, RESERVED_SHARED_BYTES = 1024 };

static bool conv_problem(const step *s, hopper_problem *out) {
    const conv_attributes *conv = &s->attributes.conv;
    const view *weights = &s->operands[1];
    int spatial = s->result.rank - 2;
    if (spatial < 2 || conv->groups != 1 || !own_can_read(weights, 1) || shape_elements(&weights->shape) > INT32_MAX ||
        !view_is_dense(weights, spatial == 2 ? (int[]){0, 2, 3, 1} : (int[]){0, 2, 3, 4, 1}))
        return false;
    out->images = s->operands[0];
    out->columns = weights->shape.dims[0];
    out->weights_pitch = shape_elements(&weights->shape) / out->columns;
    *(spatial == 2 ? &out->result[0] : &out->clips) = s->result.dims[0];
    for (int i = 0, axis = 3 - spatial; i < spatial; i++, axis++) {
        if (conv->strides[i] > 8 || conv->dilations[i] > UINT16_MAX || conv->pads_before[i] > UINT16_MAX)
            return false;
        out->result[axis] = s->result.dims[2 + i];
        out->taps[axis] = (int)weights->shape.dims[2 + i];
        out->strides[axis] = (int)conv->strides[i];
        out->dilations[axis] = (int)conv->dilations[i];
        out->pads[axis] = (int)conv->pads_before[i];
    }
    return out->clips * out->result[0] <= INT32_MAX / 2 &&
           epilogue_analyse(s, &(epilogue_axes){{0, spatial, spatial + 1}, 1, spatial == 3 ? 2 : 0}, &out->epilogue);
}

static bool matmul_problem(const step *s, hopper_problem *out) {
    const view *a = &s->operands[0], *b = &s->operands[1];
    int64_t batch = a->shape.dims[0], rows = a->shape.dims[1];
    if (!own_can_read(b, 1) || (batch > 1 && (b->strides[0] || !a->strides[0])))
        return false;
    out->images =
        (view){a->buffer,
               a->type,
               SHAPE(batch, a->shape.dims[2], 1, rows),
               a->offset,
               {batch > 1 ? a->strides[0] : rows * a->strides[1], a->strides[2], rows * a->strides[1], a->strides[1]}};
    out->weights_pitch = b->strides[2];
    out->columns = b->shape.dims[2];
    memcpy(out->result, (int64_t[]){batch, 1, rows}, sizeof out->result);
    return epilogue_analyse(s, &(epilogue_axes){{0, -1, 1}, 2}, &out->epilogue);
}

bool hopper_problem_of(const preparation *how, const step *s, hopper_problem *out) {
    *out = (hopper_problem){.clips = 1, .taps = {1, 1, 1}, .strides = {1, 1, 1}, .dilations = {1, 1, 1}};
    if (!hopper_can_do(how, s) || s->op->id == PRIMITIVE_ATTENTION ||
        !(s->op->id == PRIMITIVE_CONV ? conv_problem : matmul_problem)(s, out))
        return false;
    epilogue_start_from_bias(&out->epilogue);
    out->stored_columns = out->epilogue.arguments.columns;
    return own_can_read(&out->images, 1) && shape_elements(&s->result) < (int64_t)1 << 36;
}

bool hopper_permutes(const hopper_problem *problem) {
    return problem->stored_columns % 32 == 0;
}

int64_t hopper_tap_count(const hopper_problem *problem) {
    return (int64_t)problem->taps[0] * problem->taps[1] * problem->taps[2];
}

int64_t hopper_tile_count(const hopper_problem *problem, const hopper_tiling *tiling, int axis) {
    return axis < 3 ? ceil_div(problem->result[axis], tiling->tile[axis]) : ceil_div(problem->columns, tiling->columns);
}

int64_t hopper_row_tile_count(const hopper_problem *problem, const hopper_tiling *tiling) {
    int64_t count = problem->clips;
    for (int axis = 0; axis < 3; axis++)
        count *= hopper_tile_count(problem, tiling, axis);
    return count;
}

/* The second loop that this takes in the kernel is worth its code only while it saves a twelfth of the work. */
int hopper_last_bytes(const hopper_problem *problem, const hopper_tiling *tiling) {
    int64_t channels = round_up(problem->images.shape.dims[1], 16), padded = round_up(channels, HOPPER_CHUNK);
    bool pays = tiling->splits == 1 && 12 * (padded - channels) >= padded;
    return HOPPER_ROW_BYTES - (pays ? 2 * (int)(padded - channels) : 0);
}

static int rows_of(const hopper_tiling *tiling) {
    return tiling->tile[0] * tiling->tile[1] * tiling->tile[2];
}

static int a_stage_bytes(const hopper_problem *problem, const hopper_tiling *t) {
    int rows = t->halo ? (t->tile[1] + problem->taps[1] - 1) * (t->tile[2] + problem->taps[2] - 1) : rows_of(t);
    return (int)round_up((int64_t)rows * HOPPER_ROW_BYTES, HOPPER_SWIZZLE_BYTES);
}

static bool has_halo(const hopper_problem *problem) {
    for (int i = 1; i < 3; i++)
        if (problem->strides[i] != 1 || problem->dilations[i] != 1 || problem->taps[i] > 3)
            return false;
    return problem->taps[1] * problem->taps[2] > 1;
}

static bool suits(const hopper_problem *problem, const hopper_tiling *t) {
    for (int i = 0; i < 3; i++)
        if (t->tile[i] < 1 || t->tile[i] * problem->strides[i] > BOX_MAX)
            return false;
    if (t->halo && (!has_halo(problem) || t->tile[0] != 1 || t->tile[1] % 8 || t->tile[2] % 8))
        return false;
    if (t->occupancy < 1 || t->occupancy * t->consumers > 2 || (t->resident && t->cluster > 1))
        return false;
    if (t->splits < 1 || t->splits > SPLITS_MAX || t->splits > ceil_div(problem->images.shape.dims[1], HOPPER_CHUNK) ||
        (t->splits > 1 && (t->cluster > 1 || t->resident || t->occupancy > 1 || t->consumers > 1 + t->cooperative)))
        return false;
    return t->consumers >= 1 + t->cooperative && t->consumers <= 2 && t->cluster >= 1 && t->cluster <= 2 &&
           t->columns >= 32 && t->columns <= BOX_MAX && t->columns % (problem->epilogue.gated ? 64 : 32) == 0 &&
           rows_of(t) % (t->cooperative ? 128 : 64) == 0;
}

static int64_t weight_stages(const hopper_problem *problem) {
    return ceil_div(problem->images.shape.dims[1], HOPPER_CHUNK) * hopper_tap_count(problem);
}

/* Resident weights need each block to meet the same columns on every pass. */
int64_t hopper_block_count(const hopper_problem *problem, const cuda_limits *limits, const hopper_tiling *t) {
    int64_t rows = hopper_row_tile_count(problem, t), across = hopper_tile_count(problem, t, 3);
    int64_t room = (int64_t)limits->multiprocessors * t->occupancy;
    if (t->splits > 1)
        return rows * across <= room ? rows * across * t->splits : 0;
    return min_i64(round_up(rows, t->cluster) * across, room - room % (t->resident ? across : t->cluster));
}

bool hopper_tiling_complete(const hopper_problem *problem, const cuda_limits *limits, hopper_tiling *t) {
    if (!suits(problem, t) || !hopper_block_count(problem, limits, t) ||
        (t->resident && weight_stages(problem) > STAGES_MAX))
        return false;
    t->blocks = rows_of(t) / (t->cooperative ? 128 : 64);
    int overhead_bytes = HOPPER_SWIZZLE_BYTES + HOPPER_BARRIER_BYTES;
    int free_bytes =
        (limits->shared_bytes + RESERVED_SHARED_BYTES) / t->occupancy - RESERVED_SHARED_BYTES - overhead_bytes;
    int a_bytes = a_stage_bytes(problem, t), b_bytes = t->columns * HOPPER_ROW_BYTES;
    int taps = problem->taps[1] * problem->taps[2];
    if (t->resident) {
        t->b_stages = (int)weight_stages(problem);
        t->a_stages = (int)min_i64((free_bytes - t->b_stages * b_bytes) / a_bytes, STAGES_MAX / 2);
    } else {
        t->a_stages = !t->halo ? (int)min_i64(free_bytes / (a_bytes + b_bytes), STAGES_MAX) : taps > 3 ? 2 : 3;
        t->b_stages = (int)min_i64((free_bytes - t->a_stages * a_bytes) / b_bytes, STAGES_MAX);
    }
    t->shared_bytes = overhead_bytes + t->a_stages * a_bytes + t->b_stages * b_bytes;
    /* The leading consumer must be able to get `lag` stages in before the other frees any. */
    int depth = (int)min_i64(t->resident ? INT32_MAX : t->b_stages, t->halo ? t->a_stages * taps : t->a_stages);
    t->lag = t->cooperative && t->splits == 1 ? (int)min_i64(t->lag, depth - 2) : 0;
    if (t->splits > 1 && rows_of(t) * t->columns * (int)sizeof(float) > t->shared_bytes - overhead_bytes)
        return false;
    return t->blocks * t->columns / 2 <= (t->occupancy == 1 ? SUMS_MAX : 64) && t->a_stages >= (t->halo ? 2 : 3) &&
           (t->resident || t->b_stages >= 3);
}

hopper_tiling hopper_tiling_parse(const char *config) {
    return (hopper_tiling){
        .tile = {own_setting(config, "images", 1), own_setting(config, "height", 1), own_setting(config, "width", 0)},
        .columns = own_setting(config, "columns", 0),
        .consumers = own_setting(config, "consumers", 2),
        .cooperative = own_setting(config, "cooperative", 0),
        .halo = own_setting(config, "halo", 0),
        .resident = own_setting(config, "resident", 0),
        .occupancy = own_setting(config, "occupancy", 1),
        .cluster = own_setting(config, "cluster", 1),
        .splits = own_setting(config, "splits", 1),
        .lag = own_setting(config, "lag", 0),
    };
}

/* In clock cycles of one multiprocessor, with rates measured on an H100. Only the order that it gives matters. */
static double estimate(const hopper_problem *problem, const cuda_limits *limits, const hopper_tiling *t) {
    const double l2_bytes_per_cycle = 38, arriving_bytes_per_cycle = 90, shared_bytes_per_cycle = 135;
    const double cycles_per_sum = 16, latency_cycles = 1500, issuing_cycles = 300;
    double taps = problem->taps[1] * problem->taps[2], rows = rows_of(t), columns = t->columns;
    double a_bytes = a_stage_bytes(problem, t) / (t->halo ? taps : 1), b_bytes = columns * HOPPER_ROW_BYTES;
    double b_fetched = t->resident ? 0 : b_bytes;
    double stage = fmax(rows * columns / 32, latency_cycles / (t->a_stages * (t->halo ? taps : 1) * t->occupancy));
    stage = fmax(stage, (rows / 64 * (64 * HOPPER_ROW_BYTES + b_bytes) + a_bytes + b_fetched) / shared_bytes_per_cycle);
    stage = fmax(fmax(stage, issuing_cycles), (a_bytes + b_fetched) / arriving_bytes_per_cycle);

    int64_t tiles =
        round_up(hopper_row_tile_count(problem, t), t->cluster) * hopper_tile_count(problem, t, 3) * t->splits;
    /* A cluster lies within one group of multiprocessors, so larger ones leave some unused. */
    int usable = limits->multiprocessors * (t->splits > 2 ? 9 : 11) / 11;
    double waves = (double)ceil_div(tiles, min_i64(hopper_block_count(problem, limits, t), usable));
    if (t->splits > 1 && waves > 1)
        return INFINITY;
    double busy_share = fmin(1, (double)tiles / limits->multiprocessors);
    stage = fmax(stage, busy_share * (a_bytes + b_fetched / t->cluster) / l2_bytes_per_cycle);
    double loop_cycles = (double)(hopper_tap_count(problem) *
                                  ceil_div(problem->images.shape.dims[1], (int64_t)HOPPER_CHUNK * t->splits)) *
                         stage;
    double epilogue_cycles = 600 + cycles_per_sum * t->blocks * columns / 2;
    double each = t->cooperative                     ? loop_cycles + epilogue_cycles * (t->halo ? 0.6 : 0.7)
                  : t->consumers * t->occupancy == 1 ? loop_cycles + epilogue_cycles
                                                     : fmax(loop_cycles, (loop_cycles + epilogue_cycles) / 2);
    double start =
        1500 + 500 * t->consumers + (t->cluster > 1 ? 800 : 0) + (t->splits > 1 ? 2500 + rows * columns / 4 : 0);
    return start + loop_cycles + epilogue_cycles + (waves - 1) * each * (t->occupancy == 1 ? 1 : 1.1);
}

typedef struct ranked_tiling {
    hopper_tiling tiling;
    double cycles;
} ranked_tiling;

/* The best split of `rows` into images, height and width. Of equals, the widest. */
static ranked_tiling best_arrangement(const hopper_problem *problem, const cuda_limits *limits, hopper_tiling t,
                                      int rows) {
    ranked_tiling best = {.cycles = INFINITY};
    for (int width = rows; width >= 1; width /= 2)
        for (int height = rows / width; height >= 1; height /= 2) {
            hopper_tiling tried = t;
            memcpy(tried.tile, (int[]){rows / width / height, height, width}, sizeof tried.tile);
            double cycles =
                hopper_tiling_complete(problem, limits, &tried) ? estimate(problem, limits, &tried) : INFINITY;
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

static void rank_all(const hopper_problem *problem, const cuda_limits *limits, ranked_tiling *ranked) {
    for (int i = 0; i < RANKED_MAX; i++) {
        const struct tile_kind *kind = &tile_kinds[i / SHARINGS];
        const struct tile_sharing *sharing = &sharings[i % SHARINGS];
        ranked[i].cycles = INFINITY;
        for (int halo = 0; halo <= has_halo(problem); halo++) {
            hopper_tiling t = {.columns = kind->columns,
                               .consumers = kind->consumers,
                               .cooperative = kind->cooperative,
                               .halo = halo,
                               .resident = sharing->resident,
                               .occupancy = kind->occupancy,
                               .cluster = sharing->cluster,
                               .splits = sharing->splits,
                               .lag = halo || sharing->resident ? 3 : 1};
            ranked_tiling tried = best_arrangement(problem, limits, t, kind->rows);
            ranked[i] = tried.cycles < ranked[i].cycles ? tried : ranked[i];
        }
    }
}

void hopper_tiling_propose(const hopper_problem *problem, const cuda_limits *limits, candidates *out) {
    ranked_tiling ranked[RANKED_MAX];
    rank_all(problem, limits, ranked);
    for (double least = INFINITY; out->count < out->limit;) {
        int best = 0;
        for (int i = 1; i < RANKED_MAX; i++)
            best = ranked[i].cycles < ranked[best].cycles ? i : best;
        least = fmin(least, ranked[best].cycles);
        if (isinf(ranked[best].cycles) || ranked[best].cycles > 1.7 * least)
            return;
        const hopper_tiling *t = &ranked[best].tiling;
        candidates_add(out,
                       "images=%d height=%d width=%d columns=%d consumers=%d cooperative=%d halo=%d cluster=%d lag=%d "
                       "resident=%d occupancy=%d splits=%d",
                       t->tile[0], t->tile[1], t->tile[2], t->columns, t->consumers, t->cooperative, t->halo,
                       t->cluster, t->lag, t->resident, t->occupancy, t->splits);
        ranked[best].cycles = INFINITY;
        /* The estimate is rough, so a different kind of tile is worth more than a second of this one. */
        for (int i = 0; i < SHARINGS; i++)
            ranked[best - best % SHARINGS + i].cycles *= 1.1;
    }
}
