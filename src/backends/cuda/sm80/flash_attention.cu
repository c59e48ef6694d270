// FlashAttention on mma.sync and cp.async, for sm_75 and later. It never stores its scores.
//
// Layout: 16-bit q, k and v with any strides that keep rows aligned to 16 bytes, so that a sequence may run across
// frames in place. Scores, bias, softmax and accumulators are fp32.
// Tiling: a team of WARPS warps takes 16 * ROW_TILES queries each, of one head, for VALUE of its output columns, and
// goes through the keys KEYS at a time. A block holds TEAMS teams, so that very short sequences still fill it.
//
// A head too wide for one warp's registers is cut into SPLIT parts, of HEAD and VALUE each. The SPLIT warps that share
// queries then keep their part of them in registers, add up their scores in shared memory, and each mix their own
// values.
#include "sm80/attention_rows.cuh"

// Before the stages lie the queries, or the parts of the scores.
constexpr int FRONT_BYTES = SPLIT == 1 ? QUERIES * HEAD_PITCH : WARPS * 32 * SCORES * sizeof(float);
constexpr int TEAM_BYTES = FRONT_BYTES + STAGES * STAGE_BYTES;
static_assert((STAGES == 1 || STAGES == 2) && TEAMS * TEAM_BYTES == SHARED_BYTES);
// With one stage the keys are few, and the wait for the epilogue's loads is worth hiding.
constexpr bool LOADS_EARLY = STAGES == 1 && SPLIT == 1 && ROW_TILES * 2 * GROUPS * sizeof(Loaded<W>) <= 128;

extern "C" __global__ void __launch_bounds__(32 * WARPS * TEAMS)
    sm80_flash_attention(const __grid_constant__ attention_arguments p) {
    extern __shared__ __align__(16) uint8_t dynamic_shared[];
    const int team = threadIdx.x / (32 * WARPS), warp = threadIdx.x / 32 % WARPS / SPLIT,
              part = threadIdx.x / 32 % SPLIT;
    const uint32_t queries = (uint32_t)__cvta_generic_to_shared(dynamic_shared) + team * TEAM_BYTES;
    const uint32_t stages = queries + FRONT_BYTES;
    uint32_t item = blockIdx.x * TEAMS + team;
    const bool idle = item >= p.item_count;
    const int team_column = take_remainder(item, p.value_slices) * SPLIT * VALUE,
              first_column = team_column + part * VALUE;
    const int first_query = take_remainder(item, p.query_tiles) * QUERIES;
    uint32_t key_head = take_remainder(item, p.heads);
    const int head = key_head, batch = item;
    take_remainder(key_head, p.heads_per_key);
    pdl_wait();
    pdl_launch_dependents();
    if (idle)
        return;

    const Element *k = head_of<Element>(p.k, batch, key_head),
                  *v = head_of<Element>(p.v, batch, key_head) + team_column;
    const int end = CAUSAL ? min(p.keys, first_query + QUERIES + p.masks.causal_offset) : p.keys;
    // The first tile of keys, from `first` on, that the mask does not hide from the whole team.
    auto next_seen = [&](int first) {
        while (HAS_MASK && first < end &&
               mask_kind<QUERIES, KEYS>(p.masks, {batch, head, first_query, first, p.queries, p.keys}) ==
                   MASK_TILE_HIDDEN)
            first += KEYS;
        return first;
    };
    auto fetch_keys = [&](int first, int stage) {
        uint32_t to = stages + stage * STAGE_BYTES;
        if (first < end) {
            load_tile<KEYS, SPLIT * HEAD, HEAD_PITCH>(to, k + first * p.k.strides[2], p.k.strides[2], p.keys - first,
                                                      p.head_size);
            load_tile<KEYS, SPLIT * VALUE, VALUE_PITCH>(to + KEYS * HEAD_PITCH, v + first * p.v.strides[2],
                                                        p.v.strides[2], p.keys - first,
                                                        p.epilogue.columns - team_column);
        }
        cp_async_commit();
    };
    if constexpr (SPLIT == 1)
        load_tile<QUERIES, HEAD, HEAD_PITCH>(queries, head_of<Element>(p.q, batch, head) + first_query * p.q.strides[2],
                                             p.q.strides[2], p.queries - first_query, p.head_size);
    int next = next_seen(0);
    fetch_keys(next, 0);

    Rows rows;
    const int warp_query = first_query + warp * 16 * ROW_TILES, my_query = warp_query + threadIdx.x % 32 / 4;
    if constexpr (SPLIT > 1)
        rows.hold_queries(p, head_of<Element>(p.q, batch, head), my_query, part * HEAD);
    auto row_of = [&](int i) { return epilogue_row(p.epilogue, batch, head, min(my_query + 8 * i, p.queries - 1)); };
#pragma unroll
    for (int i = 0; LOADS_EARLY && i < 2 * ROW_TILES; i++)
        rows.load(p, i / 2, i % 2, row_of(i), first_column);
    for (int first = next, stage = 0; first < end; first = next, stage = (stage + 1) % STAGES) {
        const ScorePlace at = {batch, head, my_query, first, p.queries, p.keys};
        const bool reads_mask = mask_kind<16 * ROW_TILES, KEYS>(
                                    p.masks, {batch, head, warp_query, first, p.queries, p.keys}) != MASK_TILE_ZERO;
        next = next_seen(first + KEYS);
        if (TERMS)
            rows.fetch_terms(p, at, HAS_BIAS || reads_mask);
        cp_async_wait<0>();
        team_sync();
        if (STAGES == 2)
            fetch_keys(next, stage ^ 1);
        rows.score(queries + warp * 16 * ROW_TILES * HEAD_PITCH, stages + stage * STAGE_BYTES + 2 * part * HEAD);
        if constexpr (SPLIT > 1)
            rows.add_split_scores(reinterpret_cast<Pack<float, 4>(*)[SCORES / 4][32]>(dynamic_shared));
        rows.weigh(p, at, reads_mask);
        rows.mix(stages + stage * STAGE_BYTES + KEYS * HEAD_PITCH + 2 * part * VALUE);
        if (STAGES == 1 && next < end) {
            team_sync();
            fetch_keys(next, 0);
        }
    }
    cp_async_wait<0>();
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) {
        if (!LOADS_EARLY)
            rows.load(p, i / 2, i % 2, row_of(i), first_column);
        rows.finish(p, i / 2, i % 2, row_of(i), my_query + 8 * i < p.queries, first_column);
    }
}
