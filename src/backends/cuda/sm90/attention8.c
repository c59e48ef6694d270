/* The tactic for sm90/attention8.cu and the kernel that packs its keys and values. It has one config. */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/sm90/sm90.h"
#include "base/arith.h"

#include "backends/cuda/sm90/attention8_arguments.h"

enum { HEAD_MAX = 128, STAGES_MAX = 8, TILE = ATTENTION8_TILE };

static bool accepts(const preparation *how, const step *s, epilogue *e) {
    if (!sm90_takes_attention(how, s, HEAD_MAX, e) || !s->attributes.attention.eight_bits || s->operand_count > 3 ||
        s->attributes.attention.causal)
        return false;
    epilogue_hold_scalars(e);
    return true;
}

static void propose(const preparation *how, const step *s, candidates *out) {
    epilogue e;
    if (accepts(how, s, &e))
        candidates_add(out, "packed");
}

static attention8_operand operand_of(const view *of) {
    const int64_t *dims = of->shape.dims;
    return (attention8_operand){.batch_stride = of->strides[0],
                                .head_stride = of->strides[1],
                                .row_stride = of->strides[2],
                                .tiles = fast_divmod_make(ceil_div(dims[2], TILE)),
                                .heads = fast_divmod_make(dims[1]),
                                .rows = (int32_t)dims[2],
                                .width = (int32_t)dims[3]};
}

static int64_t tile_count(const view *of) {
    return of->shape.dims[0] * of->shape.dims[1] * ceil_div(of->shape.dims[2], TILE);
}

typedef struct packing {
    int head, value;
    int64_t key_tile_bytes;
    location key_tiles;
} packing;

static status append_pack(sequence *to, const step *s, packing *made) {
    const view *k = &s->operands[1], *v = k + 1;
    *made = (packing){(int)round_up(k->shape.dims[3], CHUNK), (int)round_up(v->shape.dims[3], CHUNK)};
    made->key_tile_bytes = TILE * (made->head + made->value + ATTENTION8_ONES) + ATTENTION8_KEY_SCALE_BYTES;
    made->key_tiles = sequence_reserve(to, tile_count(k) * made->key_tile_bytes);
    attention8_pack_arguments a = {operand_of(k), operand_of(v)};
    kernel_field fields[] = {
        {&a.k.address, location_of(k)}, {&a.v.address, location_of(v)}, {&a.key_tiles, made->key_tiles}};
    kernel_call call = KERNEL_CALL(cuda_grid_of(2 * tile_count(k), ATTENTION8_PACK_THREADS, 0, 1), a, fields);
    text source = {.allocator = to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"HEAD", made->head}, {"VALUE", made->value});
    cuda_print_type(&source, "Element", k->type);
    TRY(cuda_kernel_request(to->with->device, "sm90/attention8_pack", &source, 0, &call.kernel));
    return sequence_append_kernel(to, &call);
}

static status build(sequence *to, const step *s, UNUSED const char *config) {
    const device *gpu = to->with->device;
    epilogue e;
    packing packed;
    if (!accepts(to->with, s, &e))
        return unsuited("not an attention that may use 8 bits");
    TRY(append_pack(to, s, &packed));
    const view *q = &s->operands[0], *k = q + 1;
    attention8_arguments a = {.q = operand_of(q),
                              .heads_per_key = fast_divmod_make(q->shape.dims[1] / k->shape.dims[1]),
                              .item_count = (uint32_t)tile_count(q),
                              .keys = (int32_t)k->shape.dims[2],
                              .scale = (float)s->attributes.attention.scale};
    kernel_field fields[] = {{&a.q.address, location_of(q)}, {&a.key_tiles, packed.key_tiles}};
    const int64_t query_tile_bytes = TILE * packed.head + ATTENTION8_QUERY_SCALE_BYTES;
    const int64_t fixed_bytes = SWIZZLE_BYTES + 2 * round_up(query_tile_bytes, SWIZZLE_BYTES) + BARRIER_BYTES;
    const int64_t stage_bytes = round_up(packed.key_tile_bytes, SWIZZLE_BYTES);
    const int64_t stages = min_i64((gpu->target.shared_bytes - fixed_bytes) / stage_bytes, STAGES_MAX);
    const cuda_grid grid = cuda_grid_of(min_i64(a.item_count, gpu->multiprocessors), ATTENTION8_THREADS,
                                        fixed_bytes + stages * stage_bytes, 1);

    to->launch.multiplies_bytes = true;
    text source = {.allocator = gpu->allocator};
    PRINT_CONSTANTS(&source, {"HEAD", packed.head}, {"VALUE", packed.value}, {"STAGES", stages},
                    {"SHARED_BYTES", grid.shared_bytes});
    cuda_print_type(&source, "Element", q->type);
    sm90_print_wgmma_mixed(&source, INGOT_INT8, INGOT_INT8, TILE);
    sm90_print_wgmma_rs_bytes(&source, packed.value + ATTENTION8_ONES);
    return epilogue_append_fused(to, &e, &a.epilogue, "sm90/attention8", &source, KERNEL_CALL(grid, a, fields));
}

SEQUENCE_TACTIC(sm90_attention8, "cuda.hopper_attention8", propose, build);
