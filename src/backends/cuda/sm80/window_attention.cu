// Attention over a large batch of short sequences that share one bias, as the windows of an image do.
//
// Layout: as flash_attention.cu. The scale is positive.
// Tiling: one block to each multiprocessor. A block keeps to one head and one tile of queries, whose bias it holds in
// shared memory, in the order in which its threads read it. Each of its TEAMS teams goes through every so many windows,
// and fetches the next window's first keys while it works on this one's last.
//
// Heads are narrow, so the softmax takes most of the time. Where a window has no mask, its scores therefore start from
// the bias divided by the scale, which leaves one multiply-add before each exponential, and the tensor cores sum the
// weights.
#include "sm80/attention_rows.cuh"

constexpr int QUERY_BYTES = QUERIES * HEAD_PITCH, TEAM_BYTES = 2 * (QUERY_BYTES + STAGE_BYTES);
constexpr int WARP_QUERIES = 16 * ROW_TILES;
static_assert(SPLIT == 1 && STAGES == 2 && HAS_BIAS && !CAUSAL && TEAMS * TEAM_BYTES < SHARED_BYTES);
static_assert(TEAMS < 16, "a named barrier for each team");

// A score below this loses nothing that 16 bits would keep if it is scaled before its maximum is taken away.
constexpr float MODEST = 1 << 10;

// The bias of one tile of keys, for one warp, as accumulators. Keys past the last have minus infinity.
struct HeldBias {
    Pack<float, 4> fours[ROW_TILES][KEYS / 8][32];

    // Returns whether it is modest.
    INLINE bool fill(const attention_arguments &p, ScorePlace at) {
        bool modest = true;
#pragma unroll
        for (int row = 0; row < 2 * ROW_TILES; row++, at.query += 8) {
            FirstTerms<KEYS> bias;
            bias.fetch(p.masks.terms[0], at);
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                const float value = at.key + Rows::key_of(i) < at.keys ? bias[i] : MINUS_INFINITY;
                modest &= fabsf(value) < MODEST || value == MINUS_INFINITY;
                fours[row / 2][i / 2][threadIdx.x % 32].items[row % 2 * 2 + i % 2] = value;
            }
        }
        return modest;
    }

    INLINE void divide(float by) {
#pragma unroll
        for (int i = 0; i < SCORES; i++)
            fours[i / (KEYS / 2)][i / 4 % (KEYS / 8)][threadIdx.x % 32].items[i % 4] *= fast_reciprocal(by);
    }

    INLINE void start_scores(Rows &rows) const {
#pragma unroll
        for (int i = 0; i < SCORES / 4; i++) {
            const Pack<float, 4> four = fours[i / (KEYS / 8)][i % (KEYS / 8)][threadIdx.x % 32];
#pragma unroll
            for (int k = 0; k < 4; k++)
                rows.scores[i / (KEYS / 8)][i % (KEYS / 8) * 4 + k] = four.items[k];
        }
    }

    // `factor` undoes `divide`.
    INLINE void add_with_mask(const attention_arguments &p, ScorePlace at, float factor, bool reads_mask,
                              Rows &rows) const {
#pragma unroll
        for (int row = 0; row < 2 * ROW_TILES; row++, at.query += 8) {
            float bias[KEYS / 4];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
                bias[i] = fours[row / 2][i / 2][threadIdx.x % 32].items[row % 2 * 2 + i % 2] * factor;
            add_terms<KEYS>(p.masks, at, bias, reads_mask, p.scale, &rows.scores[row / 2][row % 2 * 2]);
        }
    }
};

// Turns scores into weights against the highest so far, and rescales what came before. `factor` takes a score to the
// exponent of two.
INLINE void weigh(Rows &rows, float factor) {
    float bases[2 * ROW_TILES], largest = 0;
#pragma unroll
    for (int row = 0; row < 2 * ROW_TILES; row++) {
        const float *mine = &rows.scores[row / 2][row % 2 * 2];
        float &highest = rows.highest[row / 2][row % 2], tops[] = {highest, mine[1]};
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++)
            tops[i % 2] = fmaxf(tops[i % 2], mine[i / 2 * 4 + i % 2]);
        float top = fmaxf(tops[0], tops[1]);
        top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
        top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
        bases[row] = top == MINUS_INFINITY ? 0 : top;
        largest = fmaxf(largest, fabsf(bases[row]));
        const float kept = fast_exp2((highest - bases[row]) * factor);
        highest = top;
        rows.total[row / 2][row % 2] *= kept;
#pragma unroll
        for (int i = 0; i < VALUE / 4; i++)
            rows.acc[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2] *= kept;
    }
    auto row_of = [](int i) { return i / (KEYS / 2) * 2 + i / 2 % 2; };
    float *all = &rows.scores[0][0];
    if (__any_sync(~0u, largest * factor > MODEST)) {
#pragma unroll
        for (int i = 0; i < SCORES; i++)
            all[i] -= bases[row_of(i)];
#pragma unroll
        for (int row = 0; row < 2 * ROW_TILES; row++)
            bases[row] = 0;
    }
#pragma unroll
    for (int i = 0; i < SCORES; i++)
        all[i] = fast_exp2(fmaf(all[i], factor, -bases[row_of(i)] * factor));
}

// Multiplies the weights by one column of ones, so that the first thread of each four gets their sums.
INLINE void add_totals(Rows &rows) {
    const uint32_t one = threadIdx.x % 32 < 4 ? Element::pack(1, 1) : 0, ones[] = {one, one};
#pragma unroll
    for (int t = 0; t < ROW_TILES; t++) {
        float totals[] = {rows.total[t][0], 0, rows.total[t][1], 0};
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
            uint32_t weights[4];
            rows.pack_weights(t, key, weights);
            mma(totals, weights, ones);
        }
        rows.total[t][0] = totals[0];
        rows.total[t][1] = totals[2];
    }
}

// The kind of this warp's mask for the tile of keys that has this lane's number.
INLINE int lane_mask_kind(const attention_arguments &p, int window, int head, int warp_query) {
    const int key = threadIdx.x % 32 * KEYS;
    if (window >= p.windows || key >= p.keys)
        return MASK_TILE_ZERO;
    return mask_kind<WARP_QUERIES, KEYS>(p.masks, {window, head, warp_query, key, p.queries, p.keys});
}

INLINE void prefetch_mask(const attention_arguments &p, int window, int head, int warp_query) {
    constexpr int LINE = 128 / sizeof(SecondTerm), ACROSS = 32 / WARP_QUERIES;
    const attention_operand &mask = p.masks.terms[1];
    const int lane = threadIdx.x % 32, query = min(warp_query + lane / ACROSS, p.queries - 1);
    const SecondTerm *row = head_of<SecondTerm>(mask, window, head) + query * mask.strides[2];
    for (int key = lane % ACROSS * LINE; key < p.keys; key += ACROSS * LINE)
        prefetch_to_l2(row + key * mask.strides[3]);
}

// Fetches a team's tiles in turn.
struct Fetcher {
    const Element *q, *k, *v; // this thread's first piece of the next tile
    int windows_left, key = 0;
    uint32_t queries, stage, other_queries, other_stage; // in shared memory

    INLINE void fetch(const attention_arguments &p, int first_query) {
        if (windows_left > 0) {
            if (key == 0) {
                load_pieces<QUERIES, HEAD, HEAD_PITCH>(queries, q, p.q.strides[2], p.queries - first_query,
                                                       p.head_size);
                q += p.window_step * p.q.strides[0];
                exchange(queries, other_queries);
            }
            load_pieces<KEYS, HEAD, HEAD_PITCH>(stage, k, p.k.strides[2], p.keys - key, p.head_size);
            load_pieces<KEYS, VALUE, VALUE_PITCH>(stage + KEYS * HEAD_PITCH, v, p.v.strides[2], p.keys - key,
                                                  p.epilogue.columns);
        }
        cp_async_commit();
        exchange(stage, other_stage);
        const bool last = key + KEYS >= p.keys;
        k += p.key_steps[last];
        v += p.value_steps[last];
        key = last ? 0 : key + KEYS;
        windows_left -= last ? p.window_step : 0;
    }

    static INLINE void exchange(uint32_t &a, uint32_t &b) {
        const uint32_t was = a;
        a = b;
        b = was;
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS * TEAMS, 1)
    sm80_window_attention(const __grid_constant__ attention_arguments p) {
    extern __shared__ __align__(16) uint8_t dynamic_shared[];
    const int block_warp = __shfl_sync(~0u, threadIdx.x / 32, 0), team = block_warp / WARPS, warp = block_warp % WARPS;
    const uint32_t shared = (uint32_t)__cvta_generic_to_shared(dynamic_shared) + team * TEAM_BYTES;
    HeldBias *const held = reinterpret_cast<HeldBias *>(dynamic_shared + TEAMS * TEAM_BYTES) + warp;
    uint32_t block = blockIdx.x;
    const int first_query = take_remainder(block, p.query_tiles) * QUERIES;
    uint32_t key_head = take_remainder(block, p.heads);
    const int head = key_head, warp_query = first_query + warp * WARP_QUERIES;
    const int my_query = warp_query + threadIdx.x % 32 / 4, first_window = block * TEAMS + team;
    take_remainder(key_head, p.heads_per_key);
    Fetcher next = {head_of<Element>(p.q, first_window, head) + first_query * p.q.strides[2] +
                        first_piece<HEAD>(p.q.strides[2]),
                    head_of<Element>(p.k, first_window, key_head) + first_piece<HEAD>(p.k.strides[2]),
                    head_of<Element>(p.v, first_window, key_head) + first_piece<VALUE>(p.v.strides[2]),
                    p.windows - first_window,
                    0,
                    shared,
                    shared + 2 * QUERY_BYTES,
                    shared + QUERY_BYTES,
                    shared + 2 * QUERY_BYTES + STAGE_BYTES};
    pdl_wait();
    pdl_launch_dependents();

    next.fetch(p, first_query);
    int kind = lane_mask_kind(p, first_window, head, warp_query);
    int next_kind = lane_mask_kind(p, first_window + p.window_step, head, warp_query);
    bool modest = true;
    for (int tile = team; tile * KEYS < p.keys; tile += TEAMS)
        modest &= held[tile * WARPS].fill(p, {0, head, my_query, tile * KEYS, p.queries, p.keys});
    modest = __syncthreads_and(modest);
    for (int tile = team; modest && tile * KEYS < p.keys; tile += TEAMS)
        held[tile * WARPS].divide(p.scale);
    __syncthreads();

    for (int window = first_window; window < p.windows; window += p.window_step) {
        const uint32_t masked_tiles = HAS_MASK ? __ballot_sync(~0u, kind != MASK_TILE_ZERO) : 0;
        if (HAS_MASK && __any_sync(~0u, next_kind != MASK_TILE_ZERO))
            prefetch_mask(p, window + p.window_step, head, warp_query);
        kind = next_kind;
        next_kind = lane_mask_kind(p, window + 2 * p.window_step, head, warp_query);
        const bool is_plain = modest && !masked_tiles;
        const uint32_t queries = next.other_queries + warp * WARP_QUERIES * HEAD_PITCH;
        Rows rows;
        for (int tile = 0; tile * KEYS < p.keys; tile++) {
            const uint32_t keys = next.other_stage;
            cp_async_wait<0>();
            team_sync();
            next.fetch(p, first_query);
            if (is_plain) {
                held[tile * WARPS].start_scores(rows);
                rows.add_products(queries, keys);
            } else {
                rows.score(queries, keys);
                held[tile * WARPS].add_with_mask(p, {window, head, my_query, tile * KEYS, p.queries, p.keys},
                                                 modest ? p.scale : 1, masked_tiles >> tile & 1, rows);
            }
            weigh(rows, is_plain ? p.scale * LOG2_E : LOG2_E);
            add_totals(rows);
            rows.mix(keys + KEYS * HEAD_PITCH);
        }
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
            const Row row = epilogue_row(p.epilogue, window, head, min(my_query + 8 * i, p.queries - 1));
            rows.load(p, i / 2, i % 2, row, 0);
            rows.finish(p, i / 2, i % 2, row, my_query + 8 * i < p.queries, 0);
        }
    }
}
