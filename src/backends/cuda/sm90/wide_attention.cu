// FlashAttention with wide heads (up to 512) and no mask, with TMA and wgmma. It never stores its scores.
//
// Layout: 16-bit q, k and v with rows aligned to 16 bytes; HEAD is a multiple of 64 and VALUE of 128. Scores, softmax
// and accumulators are fp32.
// Tiling: a block takes 64 queries, which is all that the registers can hold accumulators for, through the keys 128 at
// a time. One warpgroup scores and hands its weights on through shared memory; two more each mix half of the value
// columns. The CLUSTER blocks of a cluster share each fetch of keys and values, since L2 could not feed each on its
// own.
#include "sm90/attention_store.cuh"

using given::Element, given::HEAD, given::VALUE, given::CLUSTER, given::MIX_COLUMNS, given::SHARED_BYTES;
// For each thread. The warpgroup that scores keeps the 128 that it starts with.
constexpr int PRODUCER_REGISTERS = 32, MIXER_REGISTERS = 176;

constexpr int QUERIES = 64, KEYS = 128;
constexpr int MIX_KEYS = 16; // in one stage of values
constexpr int STAGES = 4;
constexpr int CHUNK_BYTES = QUERIES * ROW_BYTES; // of queries or of weights
constexpr int K_BYTES = KEYS * ROW_BYTES, V_BYTES = MIX_KEYS * 2 * VALUE, WEIGHTS_BYTES = KEYS / CHUNK * CHUNK_BYTES;

// Offsets in shared memory.
constexpr int Q_AT = 0, K_AT = Q_AT + HEAD / CHUNK * CHUNK_BYTES, V_AT = K_AT + STAGES * K_BYTES;
constexpr int WEIGHTS_AT = V_AT + STAGES * V_BYTES;
// Three sets of a float for each query: what the accumulators so far shrink by, for each set of weights; then the final
// scale.
constexpr int FACTORS_AT = WEIGHTS_AT + 2 * WEIGHTS_BYTES, FACTORS_BYTES = 4 * QUERIES;
constexpr int K_FULL = FACTORS_AT + 3 * FACTORS_BYTES, K_EMPTY = K_FULL + 8 * STAGES;
constexpr int V_FULL = K_EMPTY + 8 * STAGES, V_EMPTY = V_FULL + 8 * STAGES;
constexpr int WEIGHTS_FULL = V_EMPTY + 8 * STAGES, WEIGHTS_EMPTY = WEIGHTS_FULL + 16, Q_FULL = WEIGHTS_EMPTY + 16;

static_assert(HEAD % CHUNK == 0 && VALUE % (2 * CHUNK) == 0 && VALUE / 2 % MIX_COLUMNS == 0);
static_assert(SWIZZLE_BYTES + Q_FULL + 8 <= SHARED_BYTES);

struct Work {
    int first_query, head, key_head, batch;
};

INLINE void shared_store(uint32_t address, uint32_t bits) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(bits) : "memory");
}

// Fills a ring with boxes of `keys_per_box` keys, each in `chunks` boxes along the head.
template <int BYTES>
INLINE void produce(const tensor_map &map, const Work &work, int keys, int keys_per_box, int chunks, uint32_t stages,
                    uint32_t full, uint32_t empty) {
    Ring<STAGES> ring;
    uint32_t turn = 0;
    for (int key = 0; key < keys; key += keys_per_box)
        for (int chunk = 0; chunk < chunks; chunk++, turn++, ring.advance()) {
            mbarrier_wait(empty + 8 * ring.stage, ring.parity ^ 1);
            mbarrier_expect_tx(full + 8 * ring.stage, BYTES);
            if (turn % CLUSTER == blockIdx.x % CLUSTER)
                tma_load_multicast<CLUSTER>(stages + ring.stage * BYTES, map, full + 8 * ring.stage, 0, key, chunk,
                                            work.key_head, work.batch);
        }
}

INLINE void multiply_scores(uint32_t shared, Ring<STAGES> &ring, float *scores) {
    uint32_t before = 0;
#pragma unroll
    for (int chunk = 0; chunk < HEAD / CHUNK; chunk++, ring.advance()) {
        mbarrier_wait(shared + K_FULL + 8 * ring.stage, ring.parity);
        uint64_t q = swizzled_descriptor(shared + Q_AT + chunk * CHUNK_BYTES);
        uint64_t k = swizzled_descriptor(shared + K_AT + ring.stage * K_BYTES);
        wgmma_fence();
#pragma unroll
        for (int at = 0; at < ROW_BYTES; at += 32)
            wgmma<KEYS>(scores, descriptor_at(q, at), descriptor_at(k, at), chunk || at);
        wgmma_commit();
        wgmma_wait<1>();
        mbarrier_release_if<CLUSTER>(chunk > 0, shared + K_EMPTY + 8 * before);
        before = ring.stage;
    }
    wgmma_wait<0>();
    fence_accumulators<KEYS / 2>(scores);
    mbarrier_release_if<CLUSTER>(true, shared + K_EMPTY + 8 * before);
}

// One query's running softmax. The scale is positive, so it can wait until after the maximum.
struct Softmax {
    float highest = MINUS_INFINITY, total = 0;

    // Stores the weights of every fourth pair of `scores` as a swizzled row, and returns what earlier accumulators
    // shrink by.
    INLINE float weigh(float *scores, float scale, int visible, uint32_t row_at) {
        float top = highest;
        if (visible < KEYS)
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
                if (i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2 >= visible)
                    scores[i / 2 * 4 + i % 2] = MINUS_INFINITY;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++)
            top = fmaxf(top, scores[i / 2 * 4 + i % 2]);
        top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
        top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
        const float base = top == MINUS_INFINITY ? 0 : top, kept = fast_exp2((highest - base) * scale);
        highest = top;
        total *= kept;
#pragma unroll
        for (int j = 0; j < KEYS / 8; j++) {
            float first = fast_exp2((scores[4 * j] - base) * scale),
                  second = fast_exp2((scores[4 * j + 1] - base) * scale);
            total += first + second;
            shared_store(row_at + j / 8 * CHUNK_BYTES + (j % 8 ^ my_row() % 8) * 16, Element::pack(first, second));
        }
        return kept;
    }
};

INLINE void score(const wide_attention_arguments &p, uint32_t shared) {
    Ring<STAGES> keys;
    Ring<2> out;
    Softmax rows[2];
    float scores[KEYS / 2];
    mbarrier_wait(shared + Q_FULL, 0);
    for (int first = 0; first < p.keys; first += KEYS, out.advance()) {
        multiply_scores(shared, keys, scores);
        mbarrier_wait(shared + WEIGHTS_EMPTY + 8 * out.stage, out.parity ^ 1);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = my_row() + 8 * half;
            uint32_t row_at = shared + WEIGHTS_AT + out.stage * WEIGHTS_BYTES + row * ROW_BYTES + threadIdx.x % 4 * 4;
            float kept = rows[half].weigh(scores + 2 * half, p.scale * LOG2_E, p.keys - first, row_at);
            float last = first + KEYS >= p.keys ? final_scale(rows[half].total, p.zero_masked) : 0;
            if (threadIdx.x % 4 == 0) {
                shared_store(shared + FACTORS_AT + out.stage * FACTORS_BYTES + 4 * row, __float_as_uint(kept));
                shared_store(shared + FACTORS_AT + 2 * FACTORS_BYTES + 4 * row, __float_as_uint(last));
            }
        }
        fence_proxy_async();
        mbarrier_arrive_if(true, shared + WEIGHTS_FULL + 8 * out.stage);
    }
}

INLINE void finish(const wide_attention_arguments &p, const Work &work, uint32_t shared, int first_column,
                   const float *acc) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = my_row() + 8 * half, query = work.first_query + row;
        float scale = shared_load(shared + FACTORS_AT + 2 * FACTORS_BYTES + 4 * row);
        Row to = epilogue_row(p.epilogue, work.batch, work.head, min(query, p.queries - 1));
        store_scaled_row<VALUE / 2>(p.epilogue, to, query < p.queries, first_column, acc, half, scale);
    }
}

INLINE void mix(const wide_attention_arguments &p, const Work &work, uint32_t shared, int number) {
    Ring<STAGES> values;
    Ring<2> in;
    float acc[VALUE / 4] = {};
    for (int first = 0; first < p.keys; first += KEYS, in.advance()) {
        mbarrier_wait(shared + WEIGHTS_FULL + 8 * in.stage, in.parity);
        uint32_t factors = shared + FACTORS_AT + in.stage * FACTORS_BYTES + 4 * my_row();
        const float kept[] = {shared_load(factors), shared_load(factors + 32)};
        if (__any_sync(~0u, kept[0] != 1 || kept[1] != 1))
#pragma unroll
            for (int i = 0; i < VALUE / 4; i++)
                acc[i] *= kept[i / 2 % 2];
        fence_accumulators<VALUE / 4>(acc);
        uint64_t weights = swizzled_descriptor(shared + WEIGHTS_AT + in.stage * WEIGHTS_BYTES);
        uint32_t before = 0;
#pragma unroll
        for (int key = 0; key < KEYS; key += MIX_KEYS, values.advance()) {
            mbarrier_wait(shared + V_FULL + 8 * values.stage, values.parity);
            uint32_t from = shared + V_AT + values.stage * V_BYTES + number * V_BYTES / 2;
            wgmma_fence();
#pragma unroll
            for (int column = 0; column < VALUE / 2; column += MIX_COLUMNS)
                wgmma<MIX_COLUMNS, true>(acc + column / 2,
                                         descriptor_at(weights, key / CHUNK * CHUNK_BYTES + key % CHUNK * 2),
                                         transposed_descriptor(from + column * 2 * MIX_KEYS, MIX_KEYS * ROW_BYTES), 1);
            wgmma_commit();
            wgmma_wait<1>();
            mbarrier_release_if<CLUSTER>(key > 0, shared + V_EMPTY + 8 * before);
            before = values.stage;
        }
        wgmma_wait<0>();
        fence_accumulators<VALUE / 4>(acc);
        mbarrier_release_if<CLUSTER>(true, shared + V_EMPTY + 8 * before);
        mbarrier_arrive_if(true, shared + WEIGHTS_EMPTY + 8 * in.stage);
    }
    finish(p, work, shared, number * VALUE / 2, acc);
}

extern "C" __global__ void __launch_bounds__(WIDE_THREADS, 1)
    sm90_wide_attention(const __grid_constant__ wide_attention_arguments p) {
    const uint32_t shared = shared_start();
    const int warp = warp_index();
    pdl_launch_dependents();
    uint32_t item = blockIdx.x;
    const int first_query = take_remainder(item, p.query_tiles) * QUERIES, head = take_remainder(item, p.heads);
    uint32_t key_head = head;
    take_remainder(key_head, p.heads_per_key);
    const Work work = {first_query, head, (int)key_head, (int)item};
    if (threadIdx.x < STAGES) {
        mbarrier_init(shared + K_FULL + 8 * threadIdx.x, 1);
        mbarrier_init(shared + K_EMPTY + 8 * threadIdx.x, 4 * CLUSTER);
        mbarrier_init(shared + V_FULL + 8 * threadIdx.x, 1);
        mbarrier_init(shared + V_EMPTY + 8 * threadIdx.x, 8 * CLUSTER);
    }
    if (threadIdx.x < 2) {
        mbarrier_init(shared + WEIGHTS_FULL + 8 * threadIdx.x, 128);
        mbarrier_init(shared + WEIGHTS_EMPTY + 8 * threadIdx.x, 256);
    }
    if (threadIdx.x == 0)
        mbarrier_init(shared + Q_FULL, 1);
    fence_mbarrier_init();
    CLUSTER > 1 ? cluster_sync() : __syncthreads();
    pdl_wait();

    if (warp >= 12) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        const int keys = round_up(p.keys, KEYS);
        if (threadIdx.x == 12 * 32) {
            mbarrier_expect_tx(shared + Q_FULL, K_AT - Q_AT);
            tma_load_multicast<1>(shared + Q_AT, p.q, shared + Q_FULL, 0, first_query, 0, head, work.batch);
            produce<K_BYTES>(p.k, work, keys, KEYS, HEAD / CHUNK, shared + K_AT, shared + K_FULL, shared + K_EMPTY);
        } else if (threadIdx.x == 13 * 32) {
            produce<V_BYTES>(p.v, work, keys, MIX_KEYS, 1, shared + V_AT, shared + V_FULL, shared + V_EMPTY);
        }
        __syncwarp();
    } else if (warp >= 8) {
        score(p, shared);
    } else {
        setmaxnreg_inc<MIXER_REGISTERS>();
        mix(p, work, shared, warp / 4);
    }
    // A block may not end while another can still reach its shared memory.
    if (CLUSTER > 1)
        cluster_sync();
}
