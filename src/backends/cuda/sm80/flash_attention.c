/* The tactics for sm80/flash_attention.cu, whose config is "warps=W rows=ROW_TILES keys=KEYS stages=1|2
 * columns=VALUE_MAX split=SPLIT", for sm80/short_attention.cu, whose config is "keys=KEYS", and for
 * sm80/window_attention.cu, whose config is "warps=W rows=ROW_TILES keys=KEYS teams=TEAMS". */
#include "backends/cuda/codegen/attention_mask.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/codegen/operands.h"
#include "backends/cuda/sm80/attention_arguments.h"
#include "base/arith.h"

/* Heads wider than VALUE_MAX are done in slices, each of which computes the scores again. That is cheap only beside the
 * memory traffic of a short sequence, so a long one splits the head between warps instead. */
enum {
    VALUE_MAX = 128,
    HEAD_MAX = 512,
    SLICED_KEYS_MAX = 256,
    BLOCK_WARPS = 4,
    SHORT_KEYS_MAX = 128,
    SHORT_WAVES_MAX = 3,
    WINDOW_TEAMS_MAX = 15,
    WINDOW_OTHER_REGISTERS = 60, /* a thread's, that hold no score, mask or accumulator */
    TEAMS_BYTES_MAX = 48 << 10,  /* of shared memory, so that several blocks fit a multiprocessor */
    ACCUMULATORS_MAX = 160       /* scores included, for each thread */
};

/* A modest bias can be divided by any scale from the reciprocal of this up to it. */
#define WINDOW_SCALE_MAX 1e6

typedef struct attention_tiling {
    int warps, row_tiles, keys, stages, columns, split;
    int head, value, teams, shared_bytes; /* derived */
} attention_tiling;

static bool accepts(const step *s, epilogue *e) {
    if (s->kind != STEP_PRODUCT || s->op->id != PRIMITIVE_ATTENTION)
        return false;
    for (int i = 0; i < 3; i++)
        if (!operand_is_vectorised(&s->operands[i], 3))
            return false;
    return s->operands[0].shape.dims[3] <= HEAD_MAX && shape_elements(&s->result) < (int64_t)1 << 33 &&
           attention_masks_suit(s) && epilogue_analyse(s, &(epilogue_axes){{0, 1, 2}, 3}, e);
}

static bool complete(const preparation *how, const step *s, attention_tiling *t) {
    if (t->warps < 1 || t->warps > 8 || t->row_tiles < 1 || t->row_tiles > 2 || t->keys < 16 || t->keys > 128 ||
        t->keys % 16 || t->stages < 1 || t->stages > 2 || t->columns < 16 || t->columns > VALUE_MAX)
        return false;
    if (t->split < 1 || t->warps % t->split)
        return false;
    int64_t columns = ceil_div(s->result.dims[3], t->split);
    t->head = (int)round_up(ceil_div(s->operands[0].shape.dims[3], t->split), 16);
    t->value = (int)round_up(ceil_div(columns, ceil_div(columns, t->columns)), 16);
    if (t->split > 1 ? t->head > VALUE_MAX : columns > 2L * VALUE_MAX && s->operands[1].shape.dims[2] > SLICED_KEYS_MAX)
        return false;
    int front_row_bytes = t->split > 1 ? t->keys * (int)sizeof(float) : 2 * t->head + 16;
    int team_bytes = 16 * t->row_tiles * t->warps * front_row_bytes +
                     t->stages * t->keys * (2 * t->split * (t->head + t->value) + 32);
    t->teams = t->split > 1 ? 1 : (int)max_i64(1, min_i64(BLOCK_WARPS / t->warps, TEAMS_BYTES_MAX / team_bytes));
    t->shared_bytes = t->teams * team_bytes;
    return t->shared_bytes <= how->device->target.shared_bytes &&
           t->row_tiles * (t->value + t->keys) / 2 <= ACCUMULATORS_MAX;
}

static void offer(const preparation *how, const step *s, int warps, int row_tiles, int keys, int columns,
                  candidates *out) {
    attention_tiling t = {warps, row_tiles, keys, s->operands[1].shape.dims[2] <= keys ? 1 : 2, columns, 1};
    /* Turing has little shared memory, and no cp.async to fill a second stage meanwhile. */
    t.stages = how->device->target.has_cp_async ? t.stages : 1;
    if (complete(how, s, &t))
        candidates_add(out, "warps=%d rows=%d keys=%d stages=%d columns=%d", warps, row_tiles, keys, t.stages, columns);
}

/* Where there is wgmma, its own kernel or the library's products are faster. */
static void offer_split(const preparation *how, const step *s, candidates *out) {
    const target *gpu = &how->device->target;
    int64_t width = max_i64(s->operands[0].shape.dims[3], s->result.dims[3]);
    if (gpu->has_wgmma || width <= VALUE_MAX * 3 / 2 || s->operands[1].shape.dims[2] <= SLICED_KEYS_MAX)
        return;
    attention_tiling t = {8, 0, 16, gpu->has_cp_async ? 2 : 1, VALUE_MAX, width > 2L * VALUE_MAX ? 4 : 2};
    int64_t wide_blocks = s->result.dims[0] * s->result.dims[1] * ceil_div(s->result.dims[2], 32L * t.warps / t.split);
    /* Two row tiles leave no registers for a bias, or for loads that pass through them. */
    bool two_fit = s->operand_count == 3 && gpu->has_cp_async;
    for (t.row_tiles = two_fit && 3 * wide_blocks >= 2L * gpu->multiprocessors ? 2 : 1; t.row_tiles; t.row_tiles--)
        if (complete(how, s, &t))
            candidates_add(out, "warps=%d rows=%d keys=%d stages=%d split=%d", t.warps, t.row_tiles, t.keys, t.stages,
                           t.split);
}

static void propose(const preparation *how, const step *s, candidates *out) {
    epilogue e;
    if (!accepts(s, &e))
        return;
    offer_split(how, s, out);
    int64_t queries = s->result.dims[2], key_count = s->operands[1].shape.dims[2];
    int64_t warp_count = s->result.dims[0] * s->result.dims[1] * ceil_div(queries, 16);
    int keys = key_count <= 96 ? (int)round_up(key_count, 16) : 64;
    bool plenty = warp_count >= 16L * how->device->target.multiprocessors;
    int warps = queries > 32 ? 4 : queries > 16 ? 2 : 1;
    if (queries > 64 && plenty && s->operand_count == 3)
        offer(how, s, 4, 2, keys, VALUE_MAX, out);
    offer(how, s, warps, 1, keys, VALUE_MAX, out);
    if (queries > 32)
        offer(how, s, plenty ? 8 : 2, 1, keys, VALUE_MAX, out);
    /* With multiprocessors to spare, narrow slices shorten each warp's work. */
    for (int columns = 64; columns >= 32 && !plenty; columns /= 2)
        if (columns < s->result.dims[3])
            offer(how, s, queries > 64 && queries <= 80 ? 5 : warps, 1, keys, columns, out);
    if (!out->count)
        offer(how, s, queries > 16 ? 2 : 1, 1, 16, VALUE_MAX, out);
}

static void set_arguments(const step *s, const attention_tiling *t, attention_arguments *out) {
    const attention_attributes *how = &s->attributes.attention;
    const int64_t *dims = s->result.dims, *key_dims = s->operands[1].shape.dims;
    int64_t slices = ceil_div(dims[3], (int64_t)t->split * t->value);
    int64_t tiles = ceil_div(dims[2], 16L * t->row_tiles * t->warps / t->split);
    *out = (attention_arguments){
        .value_slices = fast_divmod_make(slices),
        .query_tiles = fast_divmod_make(tiles),
        .heads = fast_divmod_make(dims[1]),
        .heads_per_key = fast_divmod_make(dims[1] / key_dims[1]),
        .item_count = (uint32_t)(dims[0] * dims[1] * tiles * slices),
        .queries = (int32_t)dims[2],
        .keys = (int32_t)key_dims[2],
        .head_size = (int32_t)key_dims[3],
        .zero_masked = how->zero_masked,
        .scale = (float)how->scale,
    };
}

/* Completes the source, which has the kernel's own constants, and appends the kernel. */
static status append_attention(sequence *to, const epilogue *e, const char *name, text *source, cuda_grid grid,
                               attention_arguments *a) {
    const step *s = e->step;
    kernel_field fields[ATTENTION_OPERANDS_MAX] = {attention_operand_describe(&s->operands[0], &a->q),
                                                   attention_operand_describe(&s->operands[1], &a->k),
                                                   attention_operand_describe(&s->operands[2], &a->v)};
    attention_masks_describe(s, source, &a->masks, fields);
    cuda_print_type(source, "Element", s->operands[0].type);
    return epilogue_append_fused(
        to, e, &a->epilogue, name, source,
        (kernel_call){NULL, grid, a, sizeof *a, .fields = fields, .field_count = s->operand_count});
}

static void print_tiling(text *source, const attention_tiling *t) {
    PRINT_CONSTANTS(source, {"HEAD", t->head}, {"VALUE", t->value}, {"WARPS", t->warps}, {"TEAMS", t->teams},
                    {"ROW_TILES", t->row_tiles}, {"KEYS", t->keys}, {"STAGES", t->stages}, {"SPLIT", t->split},
                    {"SHARED_BYTES", t->shared_bytes});
}

static status build(sequence *to, const step *s, const char *config) {
    epilogue e;
    attention_tiling t = {config_setting(config, "warps", 0),
                          config_setting(config, "rows", 0),
                          config_setting(config, "keys", 0),
                          config_setting(config, "stages", 0),
                          config_setting(config, "columns", VALUE_MAX),
                          config_setting(config, "split", 1)};
    if (!accepts(s, &e) || !complete(to->with, s, &t))
        return unsuited("not an attention that suits this tiling");
    attention_arguments a;
    set_arguments(s, &t, &a);
    text source = {.allocator = to->with->device->allocator};
    print_tiling(&source, &t);
    cuda_grid grid = cuda_grid_of(ceil_div(a.item_count, t.teams), 32 * t.warps * t.teams, t.shared_bytes, 1);
    return append_attention(to, &e, "sm80/flash_attention", &source, grid, &a);
}

SEQUENCE_TACTIC(sm80_flash_attention, "cuda.attention", propose, build);

static bool is_short(const preparation *how, const step *s, int64_t keys, epilogue *e) {
    const int64_t *dims = s->result.dims;
    return accepts(s, e) && s->operands[0].shape.dims[3] <= VALUE_MAX && dims[3] <= VALUE_MAX && keys % 16 == 0 &&
           s->operands[1].shape.dims[2] <= keys && keys <= SHORT_KEYS_MAX &&
           dims[0] * dims[1] * ceil_div(dims[2], 16) <= (int64_t)SHORT_WAVES_MAX * how->device->target.multiprocessors;
}

static void propose_short(const preparation *how, const step *s, candidates *out) {
    epilogue e;
    int keys = accepts(s, &e) ? (int)round_up(s->operands[1].shape.dims[2], 16) : 0;
    if (is_short(how, s, keys, &e))
        candidates_add(out, "keys=%d", keys);
}

static status build_short(sequence *to, const step *s, const char *config) {
    epilogue e;
    int keys = config_setting(config, "keys", 0);
    if (!is_short(to->with, s, keys, &e))
        return unsuited("not an attention over so few keys");
    int head = (int)round_up(s->operands[0].shape.dims[3], 32), value = (int)round_up(s->result.dims[3], 16);
    int warps = (int)max_i64(max_i64(keys / 8, value / 16), BLOCK_WARPS);
    attention_arguments a;
    set_arguments(s, &(attention_tiling){.warps = 1, .row_tiles = 1, .split = 1, .value = value}, &a);
    text source = {.allocator = to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"HEAD", head}, {"VALUE", value}, {"WARPS", warps}, {"KEYS", keys});
    return append_attention(to, &e, "sm80/short_attention", &source, cuda_grid_of(a.item_count, 32 * warps, 0, 1), &a);
}

SEQUENCE_TACTIC(sm80_short_attention, "cuda.short_attention", propose_short, build_short);

static bool shares_bias(const step *s) {
    const attention_attributes *how = &s->attributes.attention;
    return attention_has_bias(s->operand_count) && !s->operands[ATTENTION_BIAS].strides[0] && !how->causal &&
           how->scale > 1 / WINDOW_SCALE_MAX && how->scale < WINDOW_SCALE_MAX && s->result.dims[3] <= VALUE_MAX;
}

/* Takes the teams as given, unlike `complete`. A warp keeps the mask's kind for each tile of keys in one lane. */
static bool complete_windows(const preparation *how, const step *s, attention_tiling *t) {
    int teams = t->teams;
    int64_t keys = s->operands[1].shape.dims[2];
    if (!shares_bias(s) || teams < 1 || teams > WINDOW_TEAMS_MAX || !complete(how, s, t) || keys > 32L * t->keys)
        return false;
    int64_t queries = 16L * t->row_tiles * t->warps, threads = 32L * t->warps * teams;
    int64_t team_bytes = 2 * (queries * (2 * t->head + 16) + t->keys * (2L * (t->head + t->value) + 32));
    int64_t registers = t->row_tiles * (t->value + t->keys) / 2 + t->keys / 4 + WINDOW_OTHER_REGISTERS;
    t->teams = teams;
    t->shared_bytes = (int)(teams * team_bytes + queries * round_up(keys, t->keys) * (int64_t)sizeof(float));
    return t->shared_bytes <= how->device->target.shared_bytes &&
           round_up(registers, 8) * round_up(threads, 128) <= 1 << 16;
}

/* How many blocks share one head's tile of queries. */
static int64_t window_groups(const preparation *how, const step *s, const attention_tiling *t) {
    int64_t columns = s->result.dims[1] * ceil_div(s->result.dims[2], 16L * t->row_tiles * t->warps);
    return min_i64(max_i64(how->device->multiprocessors / columns, 1), ceil_div(s->result.dims[0], t->teams));
}

/* With as many teams as fit, or one fewer, if that is enough warps, and each has enough windows to repay holding the
 * bias. */
static void offer_windows(const preparation *how, const step *s, int warps, int row_tiles, int keys, candidates *out) {
    for (int teams = WINDOW_TEAMS_MAX; teams * warps >= BLOCK_WARPS; teams--) {
        attention_tiling t = {warps, row_tiles, keys, 2, VALUE_MAX, 1, .teams = teams};
        if (!complete_windows(how, s, &t))
            continue;
        if (s->result.dims[0] < 2L * teams * window_groups(how, s, &t))
            return;
        for (int fewer = 0; fewer <= (row_tiles == 1 && teams > 3); fewer++)
            candidates_add(out, "warps=%d rows=%d keys=%d teams=%d", warps, row_tiles, keys, teams - fewer);
        return;
    }
}

static void propose_windows(const preparation *how, const step *s, candidates *out) {
    epilogue e;
    if (!accepts(s, &e))
        return;
    int64_t queries = s->result.dims[2], key_count = s->operands[1].shape.dims[2];
    int keys = (int)round_up(ceil_div(key_count, ceil_div(key_count, 64)), 16);
    int warps = (int)ceil_div(queries, 16 * ceil_div(queries, 128));
    offer_windows(how, s, warps, 1, keys, out);
    if (warps > BLOCK_WARPS)
        offer_windows(how, s, (warps + 1) / 2, 1, keys, out);
    if (warps > 1)
        offer_windows(how, s, (warps + 1) / 2, 2, keys > 32 ? 32 : keys, out);
}

static status build_windows(sequence *to, const step *s, const char *config) {
    epilogue e;
    attention_tiling t = {config_setting(config, "warps", 0),
                          config_setting(config, "rows", 0),
                          config_setting(config, "keys", 0),
                          2,
                          VALUE_MAX,
                          1,
                          .teams = config_setting(config, "teams", 0)};
    if (!accepts(s, &e) || !complete_windows(to->with, s, &t))
        return unsuited("not an attention whose batch shares a bias that suits this tiling");
    attention_arguments a;
    set_arguments(s, &t, &a);
    int64_t groups = window_groups(to->with, s, &t);
    a.windows = (int32_t)s->result.dims[0];
    a.window_step = (int32_t)groups * t.teams;
    for (int i = 1; i < 3; i++) {
        int64_t *steps = i == 1 ? a.key_steps : a.value_steps;
        steps[0] = t.keys * s->operands[i].strides[2];
        steps[1] = a.window_step * s->operands[i].strides[0] - (a.keys - 1) / t.keys * steps[0];
    }
    text source = {.allocator = to->with->device->allocator};
    print_tiling(&source, &t);
    cuda_grid grid =
        cuda_grid_of(groups * a.heads.size * a.query_tiles.size, 32 * t.warps * t.teams, t.shared_bytes, 1);
    return append_attention(to, &e, "sm80/window_attention", &source, grid, &a);
}

SEQUENCE_TACTIC(sm80_window_attention, "cuda.window_attention", propose_windows, build_windows);
