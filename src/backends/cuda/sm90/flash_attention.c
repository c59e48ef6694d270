/* The tactic for sm90/flash_attention.cu. Config: "workers=2|3|4 keys=KEYS". */
#include "backends/cuda/codegen/attention_mask.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/sm90/sm90.h"
#include "base/arith.h"

#include "backends/cuda/sm90/flash_attention_arguments.h"

enum { QUERIES = 64, HEAD_MAX = 128, KEYS_MAX = 128, WORKERS_MAX = 4, STAGES_MIN = 4, STAGES_MAX = 16 };
/* Each thread's, by the number of workers; and how many of those hold no score, weight or accumulator. */
static const int registers[] = {[2] = 232, [3] = 160, [4] = 112};
enum { OTHER_REGISTERS = 28, MASKING_REGISTERS = 4 };
/* Three workers' wide tiles spill unless they have this many more, for a bias's or a mask's addresses. */
enum { TERM_REGISTERS = 16 };

typedef struct attention_tiling {
    int workers, keys;
    int head, value, stages, shared_bytes; /* derived */
} attention_tiling;

static bool accepts(const preparation *how, const step *s, epilogue *e) {
    return sm90_takes_masked_attention(how, s, HEAD_MAX, e) && attention_masks_suit(s);
}

/* Whether some tiles of queries may see fewer keys than others. */
static bool is_uneven(const step *s) {
    return s->attributes.attention.causal || attention_has_mask(s->operand_count);
}

static bool complete(const preparation *how, const step *s, attention_tiling *t) {
    if (t->workers < 2 || t->workers > WORKERS_MAX || t->keys < 16 || t->keys > KEYS_MAX || t->keys % 16)
        return false;
    if (attention_has_mask(s->operand_count) && t->keys % MASK_TILE)
        return false;
    t->head = (int)round_up(s->operands[0].shape.dims[3], 16);
    t->value = (int)s->result.dims[3];
    int fixed_bytes = 2 * t->workers * QUERIES * 2 * (int)round_up(t->head, CHUNK) + SWIZZLE_BYTES + BARRIER_BYTES;
    int stage_bytes = t->keys * 2 * (int)round_up(max_i64(t->head, t->value), CHUNK);
    t->stages = (int)min_i64(STAGES_MAX, (how->device->target.shared_bytes - fixed_bytes) / stage_bytes);
    t->shared_bytes = fixed_bytes + t->stages * stage_bytes;
    int others = OTHER_REGISTERS + (is_uneven(s) || s->operand_count > ATTENTION_BIAS ? MASKING_REGISTERS : 0);
    others += t->workers == 3 && s->operand_count > ATTENTION_BIAS ? TERM_REGISTERS : 0;
    return t->stages >= STAGES_MIN && t->keys * 3 / 4 + t->value / 2 + others <= registers[t->workers];
}

/* With the fewest tiles of keys that fit, and those as even as can be, or else in step with the tiles of queries
 * and of the mask. */
static void offer(const preparation *how, const step *s, int workers, candidates *out) {
    int64_t keys = s->operands[1].shape.dims[2];
    for (int most = KEYS_MAX; most >= 48; most -= 16) {
        attention_tiling t = {workers, (int)round_up(ceil_div(keys, ceil_div(keys, most)), 16)};
        if (is_uneven(s) && keys > most)
            t.keys = most < MASK_TILE ? most : most / MASK_TILE * MASK_TILE;
        if (attention_has_mask(s->operand_count))
            t.keys = (int)round_up(t.keys, MASK_TILE);
        if (complete(how, s, &t)) {
            candidates_add(out, "workers=%d keys=%d", workers, t.keys);
            return;
        }
    }
}

static void propose(const preparation *how, const step *s, candidates *out) {
    epilogue e;
    if (!accepts(how, s, &e) || s->result.dims[2] <= QUERIES)
        return;
    /* A bias is read while the other workers multiply, so it wants many. Fewer waste less at a mask's edge. */
    const int *workers = attention_has_bias(s->operand_count) ? (const int[]){4, 3, 2}
                         : is_uneven(s)                       ? (const int[]){2, 3, 4}
                                                              : (const int[]){3, 2, 4};
    for (int i = 0; i < 3; i++)
        offer(how, s, workers[i], out);
}

/* All but the addresses. */
static flash_attention_arguments arguments_for(const step *s, int workers) {
    const int64_t *dims = s->result.dims, *key_dims = s->operands[1].shape.dims;
    int64_t shares = ceil_div(dims[2], QUERIES), whole_tiles = shares / workers;
    return (flash_attention_arguments){
        .query_tiles = fast_divmod_make(max_i64(whole_tiles, 1)),
        .heads = fast_divmod_make(dims[1]),
        .heads_per_key = fast_divmod_make(dims[1] / key_dims[1]),
        .whole_tiles = (int32_t)whole_tiles,
        .whole_items = (uint32_t)(dims[0] * dims[1] * whole_tiles),
        .item_count = (uint32_t)(dims[0] * dims[1] * ceil_div(shares, workers)),
        .queries = (int32_t)dims[2],
        .keys = (int32_t)key_dims[2],
        .zero_masked = s->attributes.attention.zero_masked,
        .scale = (float)s->attributes.attention.scale,
    };
}

/* As find_uneven_work reads them. One to two rounds of pairs are left to the tail, which can then even out. */
static void schedule_uneven(const step *s, int workers, int64_t blocks, flash_attention_arguments *a) {
    int64_t tiles = ceil_div(s->result.dims[2], (int64_t)workers * QUERIES),
            heads = s->result.dims[0] * s->result.dims[1];
    int64_t pairs = max_i64(heads / 2 * tiles / blocks - 1, 0) * blocks, first_tail_head = pairs / tiles * 2;
    a->query_tiles = fast_divmod_make(tiles);
    a->paired_items = (uint32_t)(2 * pairs);
    a->first_tail_head = (uint32_t)first_tail_head;
    a->tail_heads = fast_divmod_make(heads - first_tail_head);
    a->item_count = (uint32_t)(2 * pairs + round_up((heads - first_tail_head) * tiles, blocks));
}

static tensor_map_layout layout_of(const view *of, int positions) {
    tensor_map_layout layout = {.rank = 4, .box = {CHUNK, (uint32_t)positions, 1, 1}, .swizzle_bytes = ROW_BYTES};
    for (int i = 0; i < 4; i++) {
        layout.sizes[i] = (uint64_t)of->shape.dims[3 - i];
        layout.strides_bytes[i] = layout.sizes[i] == 1 ? ROW_BYTES : 2 * (uint64_t)of->strides[3 - i];
    }
    return layout;
}

static status build(sequence *to, const step *s, const char *config) {
    epilogue e;
    attention_tiling t = {config_setting(config, "workers", 0), config_setting(config, "keys", 0)};
    if (!accepts(to->with, s, &e) || !complete(to->with, s, &t))
        return unsuited("not an attention that suits this tiling");
    const view *q = &s->operands[0], *k = q + 1, *v = q + 2;
    flash_attention_arguments a = arguments_for(s, t.workers);
    tensor_map_layout layouts[] = {layout_of(q, t.workers * QUERIES), layout_of(k, t.keys), layout_of(v, t.keys)};
    kernel_field fields[ATTENTION_OPERANDS_MAX] = {
        {&a.q, location_of(q), layouts}, {&a.k, location_of(k), layouts + 1}, {&a.v, location_of(v), layouts + 2}};
    int64_t blocks = min_i64(a.item_count, to->with->device->multiprocessors);
    if (is_uneven(s))
        schedule_uneven(s, t.workers, blocks, &a);
    cuda_grid grid = cuda_grid_of(blocks, WARPGROUP * (t.workers + 1), t.shared_bytes, 1);

    text source = {.allocator = to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"HEAD", t.head}, {"VALUE", t.value}, {"WORKERS", t.workers}, {"KEYS", t.keys},
                    {"STAGES", t.stages}, {"REGISTERS", registers[t.workers]}, {"SHARED_BYTES", t.shared_bytes});
    attention_masks_describe(s, &source, &a.masks, fields);
    cuda_print_type(&source, "Element", q->type);
    sm90_print_wgmma(&source, q->type, t.keys, false);
    sm90_print_wgmma_rs(&source, q->type, t.value);
    return epilogue_append_fused(
        to, &e, &a.epilogue, "sm90/flash_attention", &source,
        (kernel_call){NULL, grid, &a, sizeof a, .fields = fields, .field_count = s->operand_count});
}

SEQUENCE_TACTIC(sm90_flash_attention, "cuda.hopper_attention", propose, build);
