// FlashAttention that scores in int8 and mixes in FP8, by the recipe of ir/reference_attention8.c. It has no mask.
//
// Layout: 16-bit q with rows aligned to 16 bytes, and the tiles that attention8_pack.cu has made. Softmax and the
// accumulators are fp32. Tiling: one block to each multiprocessor. Two warpgroups take 64 queries each through the
// keys, a tile at a time. One has the tensor cores while the other finds its weights. In the third, one thread fetches
// keys, and three warps quantise the next queries.
#include "sm90/attention8_operand.cuh"
#include "sm90/attention_store.cuh"

using given::STAGES, given::SHARED_BYTES;

constexpr int WORKERS = 2, QUANTISERS = WARPGROUP - 32, MIXED = VALUE + ATTENTION8_ONES;
constexpr int PRODUCER_REGISTERS = 40, WORKER_REGISTERS = 232;
constexpr int QUERY_TILE_BYTES = TILE * HEAD + ATTENTION8_QUERY_SCALE_BYTES;
constexpr int QUERY_STAGE_BYTES = round_up(QUERY_TILE_BYTES, SWIZZLE_BYTES);
constexpr int KEY_STAGE_BYTES = round_up(KEY_TILE_BYTES, SWIZZLE_BYTES);

// Offsets in shared memory. Queries come first, in two stages.
constexpr int KEYS_AT = 2 * QUERY_STAGE_BYTES, FULL = KEYS_AT + STAGES * KEY_STAGE_BYTES, EMPTY = FULL + 8 * STAGES;
constexpr int Q_FULL = EMPTY + 8 * STAGES, Q_EMPTY = Q_FULL + 16;

static_assert(ATTENTION8_THREADS == WARPGROUP * (WORKERS + 1) && TILE == WORKERS * WGMMA_ROWS);
static_assert(STAGES >= 3, "one is mixed, one scored and one arriving");
static_assert(SWIZZLE_BYTES + Q_EMPTY + 16 <= SHARED_BYTES);

INLINE void fetch_keys(const attention8_arguments &p, uint32_t shared) {
    const int head_key_tiles = (p.keys + TILE - 1) / TILE;
    Ring<STAGES> ring;
    for (uint32_t item = blockIdx.x; item < p.item_count; item += gridDim.x) {
        uint32_t key_head = item;
        take_remainder(key_head, p.q.tiles);
        take_remainder(key_head, p.heads_per_key);
        uint64_t from = p.key_tiles + (uint64_t)key_head * head_key_tiles * KEY_TILE_BYTES;
        for (int i = 0; i < head_key_tiles; i++, from += KEY_TILE_BYTES, ring.advance()) {
            mbarrier_wait(shared + EMPTY + 8 * ring.stage, ring.parity ^ 1);
            bulk_load(shared + KEYS_AT + ring.stage * KEY_STAGE_BYTES, from, KEY_TILE_BYTES,
                      shared + FULL + 8 * ring.stage);
        }
    }
}

// By the block's last THREADS threads. Each takes 32 channels of a query at a time.
template <int THREADS>
INLINE void quantise_queries(const attention8_arguments &p, uint32_t item, uint32_t to) {
    constexpr int PIECES = 4, TEAM = HEAD / 8 / PIECES;
    const Head head(p.q, item);
    char *tile = (char *)__cvta_shared_to_generic(to);
    auto channel = [](int piece) { return (piece * TEAM + threadIdx.x % TEAM) * 8; };
#pragma unroll 1
    for (int row = (threadIdx.x - (ATTENTION8_THREADS - THREADS)) / TEAM; row < TILE; row += THREADS / TEAM) {
        Eight pieces[PIECES];
        uint32_t largest = 0; // of each half of the pairs
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++)
            pieces[piece] = head.load(head.first_row + row, channel(0), piece * TEAM);
#pragma unroll
        for (int i = 0; i < 4 * PIECES; i++)
            asm("max.u16x2 %0, %0, %1;" : "+r"(largest) : "r"(pieces[i / 4].pairs.items[i % 4] & 0x7fff7fffu));
        largest = larger_magnitude(0, half_of_pair<Element>(max(largest, largest << 16), true));
        const float scale = scale_for(largest_in_team<TEAM>(largest), 127);
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++)
            store_row_piece(tile, row, channel(piece), pieces[piece], scale);
        if (threadIdx.x % TEAM == 0)
            ((float *)(tile + TILE * HEAD))[row] = scale * (p.scale * LOG2_E);
    }
    fence_proxy_async();
}

// The whole block has done the first tile, for which the workers would otherwise wait longer.
INLINE void supply_queries(const attention8_arguments &p, uint32_t shared) {
    for (uint32_t turn = 0; blockIdx.x + turn * gridDim.x < p.item_count; turn++) {
        mbarrier_wait(shared + Q_EMPTY + turn % 2 * 8, ~turn / 2 % 2);
        if (turn)
            quantise_queries<QUANTISERS>(p, blockIdx.x + turn * gridDim.x, shared + turn % 2 * QUERY_STAGE_BYTES);
        mbarrier_arrive_if(true, shared + Q_FULL + turn % 2 * 8);
    }
}

INLINE float max_or_nan(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
}

// The online softmax of this thread's two queries, eight rows apart. Scores are in powers of two.
//
// A tile's weights are relative to its own highest score, so that FP8 keeps those of a tile that another outweighs.
// The tensor cores sum one tile at a time, as their FP8 accumulators are narrow, and `add` scales that sum into fp32.
struct Softmax {
    float query_scales[2];
    float bases[2] = {MINUS_INFINITY, MINUS_INFINITY}; // the scores that `acc` and `totals` are relative to
    float totals[2] = {}, shares[2], value_scale;      // the last two are of the tile being mixed
    float acc[VALUE / 2] = {};

    // Only a score far above the base needs a new one, since fp32 has the range.
    INLINE void rebase(const float *tops) {
        constexpr float RISE_MAX = 16;
        if (!__any_sync(~0u, tops[0] > bases[0] + RISE_MAX || tops[1] > bases[1] + RISE_MAX))
            return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float base = fmaxf(bases[half], tops[half]), kept = fast_exp2(bases[half] - base);
            bases[half] = base;
            totals[half] *= kept;
#pragma unroll
            for (int i = 0; i < VALUE / 4; i++)
                acc[i / 2 * 4 + 2 * half + i % 2] *= kept;
        }
    }

    // With RAGGED, only the first `visible` keys exist. An FP8 code is nearly eight times the logarithm of its value,
    // so a weight's code comes straight from its score, with no exponential and no conversion.
    template <bool RAGGED>
    INLINE void weigh(const int32_t *scores, uint32_t scales_at, int visible, uint32_t *weights) {
        constexpr float TOP_CODE = 126, SLOPE = 8 / TOP_CODE;
        const int mine = visible - threadIdx.x % 4 * 2;
        auto exists = [&](int i) { return !RAGGED || i / 4 * 8 + i % 2 < mine; };
        const float key_scale = shared_load(scales_at + threadIdx.x % 4 * 4);
        value_scale = shared_load(scales_at + 16);
        float scales[2], tops[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int32_t even = scores[2 * half], odd = even;
#pragma unroll
            for (int i = 2 * half; i < TILE / 2; i += 4) {
                int32_t &top = i / 4 % 2 ? odd : even;
                top = max(max(top, exists(i) ? scores[i] : top), exists(i + 1) ? scores[i + 1] : top);
            }
            scales[half] = key_scale * query_scales[half];
            tops[half] = exists(0) ? max(even, odd) * scales[half] : MINUS_INFINITY;
            tops[half] = max_or_nan(tops[half], __shfl_xor_sync(~0u, tops[half], 1));
            tops[half] = max_or_nan(tops[half], __shfl_xor_sync(~0u, tops[half], 2));
        }
#pragma unroll
        for (int i = 0; i < TILE / 8; i++) {
            const int half = i % 2, first = i / 2 * 8 + 2 * half;
            uint32_t codes[4];
#pragma unroll
            for (int k = 0; k < 4; k++) {
                const int at = first + k / 2 * 4 + k % 2;
                const float share = __saturatef(fmaf(scores[at], scales[half] * SLOPE, fmaf(tops[half], -SLOPE, 1)));
                codes[k] = exists(at) ? __float_as_uint(fmaf(share, TOP_CODE, ROUNDING_SHIFT)) : 0;
            }
            weights[i] =
                __byte_perm(__byte_perm(codes[0], codes[1], 0x40), __byte_perm(codes[2], codes[3], 0x40), 0x5410);
        }
        fence_accumulators<TILE / 8>((int32_t *)weights); // or the compiler finds them between the matrix instructions
        rebase(tops);
#pragma unroll
        for (int half = 0; half < 2; half++)
            shares[half] = fast_exp2(tops[half] - bases[half]);
    }

    INLINE void add(const float *mixed) {
#pragma unroll
        for (int i = 0; i < VALUE / 2; i++)
            acc[i] = fmaf(mixed[i], shares[i / 2 % 2] * value_scale, acc[i]);
#pragma unroll
        for (int half = 0; half < 2; half++)
            totals[half] = fmaf(mixed[VALUE / 2 + 2 * half], shares[half], totals[half]);
    }
};

// Every thread arrives, as each has read the stage's scales.
INLINE void release(uint32_t barrier) {
    mbarrier_arrive_if(true, barrier);
}

struct Worker {
    uint32_t shared;
    int number;
    Ring<STAGES> ring;

    INLINE uint32_t stage_at(uint32_t stage) const {
        return shared + KEYS_AT + stage * KEY_STAGE_BYTES;
    }

    // Mixes the values of the ring's stage and leaves it, and scores the keys of the stage that the ring is then at.
    template <bool MIXES, bool SCORES>
    INLINE void multiply(uint64_t q, const uint32_t *weights, int32_t *scores, float *mixed, Softmax &softmax) {
        const uint32_t mixed_stage = ring.stage;
        if (MIXES)
            ring.advance();
        if (SCORES)
            mbarrier_wait(shared + FULL + 8 * ring.stage, ring.parity);
        const uint64_t v = swizzled_descriptor(stage_at(mixed_stage) + TILE * HEAD);
        const uint64_t k = swizzled_descriptor(stage_at(ring.stage), 8 * HEAD, HEAD);
        wgmma_fence();
#pragma unroll
        for (int key = 0; MIXES && key < TILE; key += 32)
            wgmma_rs_bytes<MIXED>(mixed, weights + key / 8, descriptor_at(v, key), key);
        if (MIXES)
            wgmma_commit();
#pragma unroll
        for (int at = 0; SCORES && at < HEAD; at += 32)
            wgmma<TILE>(scores, descriptor_at(q, at), descriptor_at(k, at), at);
        if (SCORES)
            wgmma_commit();
        if (MIXES) {
            wgmma_wait<SCORES>();
            fence_accumulators<MIXED / 2>(mixed);
            release(shared + EMPTY + 8 * mixed_stage);
            softmax.add(mixed);
            fence_accumulators<VALUE / 2>(softmax.acc);
        }
        if (SCORES) {
            wgmma_wait<0>();
            fence_accumulators<TILE / 2>(scores);
        }
    }

    INLINE void attend(const attention8_arguments &p, uint32_t item, uint32_t queries_at) {
        const uint64_t q = swizzled_descriptor(queries_at + number * WGMMA_ROWS * HEAD, 8 * HEAD, HEAD);
        const uint32_t scales_at = queries_at + TILE * HEAD + 4 * (number * WGMMA_ROWS + my_row());
        Softmax softmax = {{shared_load(scales_at), shared_load(scales_at + 4 * 8)}};
        int32_t scores[TILE / 2];
        float mixed[MIXED / 2];
        uint32_t weights[TILE / 8];
        multiply<false, true>(q, weights, scores, mixed, softmax);
        int visible = p.keys;
        for (; visible > TILE; visible -= TILE) {
            softmax.weigh<false>(scores, stage_at(ring.stage) + KEY_SCALES_AT, TILE, weights);
            multiply<true, true>(q, weights, scores, mixed, softmax);
        }
        softmax.weigh<true>(scores, stage_at(ring.stage) + KEY_SCALES_AT, visible, weights);
        multiply<true, false>(q, weights, scores, mixed, softmax);

        const int first_query = take_remainder(item, p.q.tiles) * TILE + number * WGMMA_ROWS + my_row();
        const int head = take_remainder(item, p.q.heads);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int query = first_query + 8 * half;
            const Row to = epilogue_row(p.epilogue, item, head, min(query, p.q.rows - 1));
            store_scaled_row<VALUE>(p.epilogue, to, query < p.q.rows, 0, softmax.acc, half,
                                    fast_reciprocal(softmax.totals[half]));
        }
    }

    INLINE void run(const attention8_arguments &p) {
        Ring<2> queries;
        for (uint32_t item = blockIdx.x; item < p.item_count; item += gridDim.x, queries.advance()) {
            mbarrier_wait(shared + Q_FULL + 8 * queries.stage, queries.parity);
            attend(p, item, shared + queries.stage * QUERY_STAGE_BYTES);
            release(shared + Q_EMPTY + 8 * queries.stage);
        }
    }
};

extern "C" __global__ void __launch_bounds__(ATTENTION8_THREADS, 1)
    sm90_attention8(const __grid_constant__ attention8_arguments p) {
    const uint32_t shared = shared_start();
    const int warp = warp_index();
    pdl_launch_dependents();
    if (threadIdx.x < STAGES) {
        mbarrier_init(shared + FULL + 8 * threadIdx.x, 1);
        mbarrier_init(shared + EMPTY + 8 * threadIdx.x, WARPGROUP * WORKERS);
    }
    if (threadIdx.x < 2) {
        mbarrier_init(shared + Q_FULL + 8 * threadIdx.x, QUANTISERS);
        mbarrier_init(shared + Q_EMPTY + 8 * threadIdx.x, WARPGROUP * WORKERS);
    }
    fence_mbarrier_init();
    pdl_wait();
    quantise_queries<ATTENTION8_THREADS>(p, blockIdx.x, shared);
    __syncthreads();

    if (warp >= 4 * WORKERS) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (warp > 4 * WORKERS)
            supply_queries(p, shared);
        else if (threadIdx.x == WARPGROUP * WORKERS)
            fetch_keys(p, shared);
    } else {
        setmaxnreg_inc<WORKER_REGISTERS>();
        Worker{shared, warp / 4}.run(p);
    }
}
