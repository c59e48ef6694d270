/* The tactics for sm90/skinny_gemm.cu: products that one wave of blocks covers, alone or with the norm before. */
#include <math.h>
#include <stdlib.h>

#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/library/library_epilogue.h"
#include "backends/cuda/sm90/skinny_norm.h"
#include "backends/cuda/sm90/sm90.h"
#include "base/arith.h"
#include "plan/step.h"

enum {
    PRODUCER_WARPS = 4,
    CHUNKS_MAX = 48, /* the main loop is unrolled, with an mbarrier for each chunk */
    STAGES_MIN = 3,
    COLUMNS_MAX = 192,
    OWN_COLUMNS_MAX = 96, /* that one warpgroup finishes, with all its epilogue's loads in registers */
    TWO_GROUPS_COLUMNS_MIN = 64,
    STORED_VECTORS_MAX = 8,    /* of a normalised row, that one thread holds */
    SPLIT_K_MAX = 8,           /* the largest portable cluster */
    CONTENDER_MARGIN_NS = 1000 /* about the estimate's error */
};

typedef struct tiling {
    int columns, splits, groups;
    int shares;              /* whether it leaves half of the multiprocessor to the kernels before and after it */
    const skinny_norm *norm; /* may be NULL */
    int64_t chunks, stages, row_tiles, column_tiles, blocks, shared_bytes, stored_vectors;
    double cost_ns;
} tiling;

static bool accepts(const preparation *how, const step *s) {
    return how->device->target.has_wgmma && step_has_weights(how, s) && s->op->id == PRIMITIVE_MATMUL &&
           !step_is_gated(s) && (s->result.dims[0] == 1 || !s->operands[1].strides[0]) &&
           operand_is_vectorised(&s->operands[0], 2) && operand_is_vectorised(&s->operands[1], 1);
}

/* What follows the wait for the kernel before, roughly, on an H100. Activations, which many blocks read at once, arrive
 * at 150 bytes a nanosecond for each, and weights at 8,000 for all, while the tensor cores work. A second warpgroup
 * reads the activations from shared memory again. Then partial sums cross the cluster, and each thread finishes its
 * own. */
static double estimate_ns(const step *s, const tiling *t) {
    double rows = (double)s->result.dims[1] / (double)t->row_tiles, chunks = (double)t->chunks;
    double late_chunks = chunks - (double)t->stages / (t->shares ? 1 : 2);
    double loading =
        ROW_BYTES * (chunks * rows / 150 + late_chunks * t->columns / fmin(150, 8000.0 / (double)t->blocks));
    double multiplying = chunks * fmax(1.15 * t->columns, 54 + 0.85 * t->columns);
    double exchange = t->splits > 1 ? 150 + 4.0 * t->columns * (t->splits - 1) / t->splits + 20 * t->splits : 0;
    return fmax(loading, multiplying) + fmin(loading, multiplying) / 4 + exchange + (t->shares ? 0 : 400) +
           30 * chunks * (t->groups - 1) + 8.0 * t->columns / t->groups / t->splits;
}

static bool complete(const step *s, const target *gpu, tiling *t) {
    if (t->splits < 1 || t->splits > SPLIT_K_MAX || t->groups < 1 || t->groups > 2 || t->columns < 8 ||
        t->columns > COLUMNS_MAX || t->columns % (8 * t->splits * t->groups) ||
        t->columns / t->splits / t->groups > OWN_COLUMNS_MAX)
        return false;
    int64_t chunks = ceil_div(s->operands[0].shape.dims[2], CHUNK);
    t->chunks = ceil_div(chunks, t->splits);
    t->row_tiles = ceil_div(s->result.dims[1], t->norm ? WGMMA_ROWS - 1 : WGMMA_ROWS);
    t->column_tiles = ceil_div(s->result.dims[2], t->columns);
    t->blocks = s->result.dims[0] * t->row_tiles * t->column_tiles * t->splits;
    int64_t inbox_bytes = (int64_t)sizeof(float) * WGMMA_ROWS * t->columns / t->splits * (t->splits - 1);
    int64_t fixed_bytes = inbox_bytes + 16 * t->chunks;
    if (t->norm) {
        fixed_bytes += 16 * WARPGROUP * t->groups * (t->splits - 1) + 8 * WGMMA_ROWS + 4 * t->columns;
        t->stored_vectors =
            t->norm->is_stored ? ceil_div(s->operands[0].shape.dims[2], 16 * t->column_tiles * t->splits) : 0;
    }
    int64_t stage_bytes = (int64_t)(WGMMA_ROWS + t->columns) * ROW_BYTES;
    int64_t room_bytes = target_block_bytes(gpu, t->shares ? 2 : 1);
    t->stages = min_i64(t->chunks, (room_bytes - fixed_bytes) / stage_bytes);
    t->shared_bytes = t->stages * stage_bytes + fixed_bytes;
    /* Clusters of more than two do not divide the multiprocessors evenly, so some may have to take two blocks. */
    bool crowded = t->splits > 2 && t->blocks > gpu->multiprocessors * 9 / 10;
    t->cost_ns = estimate_ns(s, t) * (crowded ? 1.25 : 1);
    return t->chunks <= CHUNKS_MAX && t->stages >= min_i64(t->chunks, STAGES_MIN) && t->splits <= chunks &&
           t->blocks <= gpu->multiprocessors && (t->shares || !crowded) && t->stored_vectors <= STORED_VECTORS_MAX;
}

/* Its cost is infinite if there is none. */
static tiling cheapest_tiling(const step *s, const skinny_norm *norm, const target *gpu, int columns, int splits) {
    tiling best = {.cost_ns = INFINITY};
    for (int groups = 1; groups <= (columns >= TWO_GROUPS_COLUMNS_MIN ? 2 : 1); groups++)
        for (int shares = 0; shares <= 1; shares++) {
            tiling t = {columns, splits, groups, shares, norm};
            if (complete(s, gpu, &t) && t.cost_ns < best.cost_ns)
                best = t;
        }
    return best;
}

static int cheaper_first(const void *a, const void *b) {
    const tiling *x = a, *y = b;
    if (x->cost_ns != y->cost_ns)
        return x->cost_ns < y->cost_ns ? -1 : 1;
    return x->columns != y->columns ? x->columns - y->columns : x->splits - y->splits;
}

static void offer(const tiling *t, candidates *out) {
    candidates_add(out, "columns=%d splits=%d groups=%d shares=%d", t->columns, t->splits, t->groups, t->shares);
}

/* Whether sharing pays depends on the neighbouring kernels, so each tiling is offered both ways. */
static void propose_tilings(const preparation *how, const step *s, const skinny_norm *norm, candidates *out) {
    static const int widths[] = {16, 32, 48, 64, 96, 128, 192}, splits[] = {1, 2, 3, 4, 8};
    const target *gpu = &how->device->target;
    tiling found[COUNT_OF(widths) * COUNT_OF(splits)];
    size_t count = 0;
    if (!accepts(how, s))
        return;
    for (size_t i = 0; i < COUNT_OF(found); i++) {
        found[count] = cheapest_tiling(s, norm, gpu, widths[i % COUNT_OF(widths)], splits[i / COUNT_OF(widths)]);
        count += isfinite(found[count].cost_ns) ? 1 : 0;
    }
    qsort(found, count, sizeof *found, cheaper_first);
    for (const tiling *t = found; t < found + count && t->cost_ns < found->cost_ns + CONTENDER_MARGIN_NS; t++) {
        tiling other = {t->columns, t->splits, t->groups, !t->shares, norm};
        offer(t, out);
        if (complete(s, gpu, &other) && other.stages != t->stages)
            offer(&other, out);
    }
}

static void propose(const preparation *how, const step *s, candidates *out) {
    propose_tilings(how, s, NULL, out);
}

/* Whether it beats the two kernels is too close to tell without timing. */
static void propose_with_norm(const preparation *how, const step *run, candidates *out) {
    skinny_norm norm;
    if (out->timed && skinny_norm_of(run, &norm))
        propose_tilings(how, norm.product, &norm, out);
}

/* Rows along K, `box_rows` of them to a TMA load. */
static tensor_map_layout rows_layout(const view *of, int row_axis, int box_rows) {
    int64_t batch = of->strides[0] ? of->shape.dims[0] : 1;
    uint64_t summed = (uint64_t)of->shape.dims[3 - row_axis], rows = (uint64_t)of->shape.dims[row_axis];
    uint64_t pitch_bytes = 2 * (rows > 1 ? (uint64_t)of->strides[row_axis] : summed);
    return (tensor_map_layout){
        .rank = 4,
        .sizes = {summed, rows, (uint64_t)batch, 1},
        .strides_bytes = {2, pitch_bytes, batch > 1 ? 2 * (uint64_t)of->strides[0] : pitch_bytes, pitch_bytes},
        .box = {CHUNK, (uint32_t)box_rows, 1, 1},
        .swizzle_bytes = ROW_BYTES};
}

/* With the spare ones that sm90/skinny_gemm.cu explains. */
static int64_t launched_blocks(const target *gpu, const tiling *t) {
    bool fills = t->splits <= 2 && 2 * t->blocks > gpu->multiprocessors;
    return fills ? gpu->multiprocessors - gpu->multiprocessors % t->splits : t->blocks;
}

static status append_product(sequence *to, const tiling *t, const epilogue *e) {
    const view *normed = &e->step->operands[0], *x = t->norm ? &t->norm->source : normed, *w = normed + 1;
    int tile_rows = (int)ceil_div(x->shape.dims[1], t->row_tiles);
    skinny_gemm_arguments a = {.weights_pitch = w->strides[2],
                               .tile_count = fast_divmod_make(t->blocks / t->splits),
                               .row_tiles = fast_divmod_make(t->row_tiles),
                               .column_tiles = fast_divmod_make(t->column_tiles),
                               .rows = (int32_t)x->shape.dims[1],
                               .summed = (int32_t)x->shape.dims[2],
                               .batch_step = x->strides[0] != 0,
                               .tile_rows = tile_rows,
                               .waits_for_weights = step_follows_its_weights(to->with, e->step)};
    tensor_map_layout activations = rows_layout(x, 1, tile_rows), weights = rows_layout(w, 2, t->columns);
    kernel_field fields[] = {{&a.activations, location_of(x), &activations},
                             {&a.weights, location_of(w), &weights},
                             {&a.weights_address, location_of(w)},
                             {&a.norm.source, location_of(x)},
                             {&a.norm.result, location_of(normed)}};
    const norm_attributes norm = t->norm ? t->norm->norm->attributes.norm : (norm_attributes){0};
    a.norm = (skinny_norm_arguments){0, 0, x->strides[1], normed->strides[1], 1 / (float)a.summed, (float)norm.epsilon};
    cuda_grid grid = cuda_grid_of(launched_blocks(&to->with->device->target, t),
                                  WARPGROUP * t->groups + 32 * PRODUCER_WARPS, t->shared_bytes, t->splits);
    text source = {.allocator = to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"TILE_N", t->columns}, {"SPLIT_K", t->splits}, {"GROUPS", t->groups},
                    {"SHARES", t->shares}, {"CHUNKS", t->chunks}, {"STAGES", t->stages},
                    {"PRODUCER_WARPS", PRODUCER_WARPS}, {"SHARED_BYTES", t->shared_bytes}, {"NORMS", t->norm != NULL},
                    {"CENTRED", norm.centred}, {"STORED_VECTORS", t->stored_vectors});
    cuda_print_type(&source, "Element", x->type);
    sm90_print_wgmma(&source, x->type, t->columns / t->groups, false);
    kernel_call call = KERNEL_CALL(grid, a, fields);
    call.field_count -= t->stored_vectors ? 0 : 2;
    return epilogue_append_fused(to, e, &a.epilogue, "sm90/skinny_gemm", &source, call);
}

/* The same product with no epilogue, into `result`. NULL when out of memory. */
static const step *bare_product(const step *s, const view *result, arena *memory) {
    instruction product = {INSTRUCTION_PRODUCT, INGOT_FLOAT32, {NO_OPERAND, NO_OPERAND, NO_OPERAND}};
    step bare = *s;
    program *p = &bare.program;
    bare.output = *result;
    *p = (program){.instruction_count = 1,
                   .instructions = arena_copy(memory, &product, sizeof product),
                   .store = {result->buffer, result->type, {result->offset}}};
    for (int axis = 0; axis < result->shape.rank; axis++)
        if (result->shape.dims[axis] > 1) {
            p->store.at.strides[p->loop_count] = result->strides[axis];
            p->loops[p->loop_count++] = (loop){result->shape.dims[axis], .axis = axis, .scale = 1};
        }
    return p->instructions ? arena_copy(memory, &bare, sizeof bare) : NULL;
}

static status build(sequence *to, const step *s, const char *config) {
    const epilogue_axes axes = {{0, -1, 1}, 2};
    skinny_norm norm;
    const bool is_run = s->kind == STEP_RUN;
    if (is_run && !skinny_norm_of(s, &norm))
        return unsuited("not a plain norm and the matmul that reads it");
    s = is_run ? norm.product : s;
    tiling t = {config_setting(config, "columns", 0), config_setting(config, "splits", 0),
                config_setting(config, "groups", 0), config_setting(config, "shares", 0), is_run ? &norm : NULL};
    epilogue e;
    if (!accepts(to->with, s) || !complete(s, &to->with->device->target, &t))
        return unsuited("not a product that one wave of such blocks covers");
    if (epilogue_analyse(s, &axes, &e))
        return append_product(to, &t, &e);
    view product = sequence_reserve_view(to, INGOT_FLOAT32, &s->result, NULL);
    const step *bare = bare_product(s, &product, to->with->arena);
    TRY_ALLOC(bare);
    TRY(epilogue_analyse(bare, &axes, &e) ? append_product(to, &t, &e) : unsuited("the product is too large"));
    return epilogue_append(to, s, &product);
}

SEQUENCE_TACTIC(sm90_skinny_gemm, "cuda.hopper_few_rows", propose, build);
RUN_TACTIC(sm90_skinny_norm_gemm, "cuda.hopper_normed_rows", skinny_norm_claim, propose_with_norm, build);
