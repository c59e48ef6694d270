// Attention over at most KEYS keys, for problems so small that latency is all that counts.
//
// Layout: as attention.cu. Scores, bias, softmax and accumulators are fp32.
// Tiling: a block takes 16 queries of one head. Each warp scores 8 keys, which it reads straight into registers, and
// then sums 16 of the output's columns, so that no thread has more than a few hundred instructions.
#include "sm80/attention.cuh"

constexpr int THREADS = 32 * WARPS, KEY_WARPS = KEYS / 8;
// These keep reads of shared memory free of bank conflicts.
constexpr int QUERY_PITCH = HEAD + (HEAD % 64 ? 0 : 32), VALUE_PITCH = VALUE + 8, WEIGHT_PITCH = KEYS + 8;
static_assert(HEAD % 32 == 0 && WARPS >= KEY_WARPS && 16 * WARPS >= VALUE, "a warp for 8 keys, and for 16 columns");

struct Shared {
    alignas(16) Element queries[16][QUERY_PITCH], values[KEYS][VALUE_PITCH], weights[16][WEIGHT_PITCH];
    float highest[KEY_WARPS][16];
};

INLINE uint32_t address_of(const void *shared) {
    return (uint32_t)__cvta_generic_to_shared(shared);
}

// Rows and columns past the tensor's end become zeros.
template <int COLUMNS, int ROWS, int PITCH>
INLINE void fetch_tile(Element (&to)[ROWS][PITCH], const Element *from, int64_t row_stride, int rows, int columns) {
#pragma unroll
    for (int first = 0; first < ROWS * COLUMNS / 8; first += THREADS) {
        const int piece = first + threadIdx.x, row = piece / (COLUMNS / 8), column = piece % (COLUMNS / 8) * 8;
        const bool exists = row < rows && column < columns;
        if (row < ROWS)
            cp_async(address_of(&to[row][column]), from + (exists ? row * row_stride + column : 0), exists);
    }
    cp_async_commit();
}

INLINE float quad_highest(float value) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
    return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}

// Any order of K will do, so each thread takes eight neighbours of every 32, of both operands.
INLINE void score(const Shared &shared, const Pack<uint32_t, 4> (&key)[HEAD / 32], float (&scores)[4]) {
    const int lane = threadIdx.x % 32;
    float other[4] = {};
#pragma unroll
    for (int d = 0; d < HEAD / 32; d++) {
        const auto low = load_pack<4>((const uint32_t *)&shared.queries[lane / 4][32 * d + lane % 4 * 8]);
        const auto high = load_pack<4>((const uint32_t *)&shared.queries[lane / 4 + 8][32 * d + lane % 4 * 8]);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const uint32_t a[4] = {low.items[i], high.items[i], low.items[i + 1], high.items[i + 1]};
            mma(i ? other : scores, a, key[d].items + i);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        scores[i] += other[i];
}

INLINE void weigh(Shared &shared, const float (&scores)[4], int warp, int lane) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = lane / 4 + 8 * half;
        float highest = MINUS_INFINITY;
#pragma unroll
        for (int first = 0; first < KEY_WARPS; first += 4)
            highest = fmaxf(highest, shared.highest[min(first + lane % 4, KEY_WARPS - 1)][row]);
        highest = quad_highest(highest);
        highest = highest == MINUS_INFINITY ? 0 : highest;
        const float weights[2] = {fast_exp(scores[2 * half] - highest), fast_exp(scores[2 * half + 1] - highest)};
        store_pack<2>(&shared.weights[row][8 * warp + lane % 4 * 2], weights);
    }
}

// A column of ones beside the values gives the sum of the weights, rounded as they are.
INLINE void mix(const Shared &shared, float (&acc)[8], float (&totals)[4], int warp, int lane) {
    const uint32_t ones[2] = {Element::pack(1, 1), Element::pack(1, 1)};
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
        uint32_t weights[4], values[4];
        ldmatrix_x4<false>(weights, address_of(&shared.weights[lane % 16][key + lane / 16 * 8]));
        ldmatrix_x4<true>(values, address_of(&shared.values[key + lane % 16][16 * warp + lane / 16 * 8]));
        mma(acc, weights, values);
        mma(acc + 4, weights, values + 2);
        mma(totals, weights, ones);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sm80_short_attention(const __grid_constant__ attention_arguments p) {
    __shared__ Shared shared;
    const epilogue_arguments &e = p.epilogue;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t batch = blockIdx.x;
    const int first_query = 16 * take_remainder(batch, p.query_tiles), head = take_remainder(batch, p.heads);
    uint32_t key_head = head;
    take_remainder(key_head, p.heads_per_key);
    const int query = first_query + lane / 4, first_key = 8 * warp + lane % 4 * 2;
    const int column = 16 * warp + four_columns_offset();
    const Element *key_row =
        head_of<Element>(p.k, batch, key_head) + min(8 * warp + lane / 4, p.keys - 1) * p.k.strides[2];
    const Row rows[2] = {epilogue_row(e, batch, head, min(query, p.queries - 1)),
                         epilogue_row(e, batch, head, min(query + 8, p.queries - 1))};
    pdl_wait();
    pdl_launch_dependents();

    Pack<uint32_t, 4> key[HEAD / 32] = {};
    FirstTerms<8> terms[2] = {};
    float scores[4] = {};
    auto place_of = [&](int half) {
        return ScorePlace{(int)batch, head, query + 8 * half, 8 * warp, p.queries, p.keys};
    };
#pragma unroll
    for (int d = 0; d < HEAD / 32; d++)
        if (32 * d + lane % 4 * 8 < p.head_size)
            key[d] = load_pack<4>((const uint32_t *)(key_row + 32 * d + lane % 4 * 8));
    fetch_tile<HEAD>(shared.queries, head_of<Element>(p.q, batch, head) + first_query * p.q.strides[2], p.q.strides[2],
                     p.queries - first_query, p.head_size);
#pragma unroll
    for (int half = 0; TERMS && half < 2; half++)
        terms[half].fetch(p.masks.terms[0], place_of(half));
    fetch_tile<VALUE>(shared.values, head_of<Element>(p.v, batch, key_head), p.v.strides[2], p.keys, e.columns);
    const Columns<4> columns = epilogue_columns<4>(e, column);
    const Loaded<4> loaded[2] = {epilogue_load<4>(e, rows[0], column), epilogue_load<4>(e, rows[1], column)};
    cp_async_wait<1>();
    __syncthreads();

    if (warp < KEY_WARPS) {
        score(shared, key, scores);
#pragma unroll
        for (int half = 0; half < 2; half++)
            add_terms<8>(p.masks, place_of(half), terms[half], true, p.scale, scores + 2 * half);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int visible = CAUSAL ? min(p.keys, query + i / 2 * 8 + p.masks.causal_offset + 1) : p.keys;
            scores[i] = first_key + i % 2 < visible ? scores[i] : MINUS_INFINITY;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float highest = quad_highest(fmaxf(scores[2 * half], scores[2 * half + 1]));
            if (lane % 4 == 0)
                shared.highest[warp][lane / 4 + 8 * half] = highest;
        }
    }
    __syncthreads();
    if (warp < KEY_WARPS)
        weigh(shared, scores, warp, lane);
    cp_async_wait<0>();
    __syncthreads();
    if (warp >= VALUE / 16)
        return;

    float acc[8] = {}, totals[4] = {};
    mix(shared, acc, totals, warp, lane);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float total = totals[2 * half], scale = total == 0 && p.zero_masked ? 0 : fast_reciprocal(total);
        float results[4];
        take_four_columns(acc, half, results);
#pragma unroll
        for (int i = 0; i < 4; i++)
            results[i] *= scale;
        epilogue_store<4>(e, rows[half], query + 8 * half < p.queries, column, columns, loaded[half], results, results);
    }
}
