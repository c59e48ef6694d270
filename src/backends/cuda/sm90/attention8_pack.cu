// Quantises attention's keys and values for attention8.cu, by the recipe of ir/reference_attention8.c.
//
// Layout: 16-bit k and v with rows aligned to 16 bytes, padded here with zeros to HEAD and VALUE.
// Tiling: a block packs one tile of keys or of values.
#include "codegen/epilogue.cuh"

#include "sm90/attention8_operand.cuh"

constexpr int THREADS = ATTENTION8_PACK_THREADS;
// LANES threads take a key, eight channels each.
constexpr int LANES = HEAD / 8, PASS_ROWS = THREADS / LANES, PASSES = TILE / PASS_ROWS;

INLINE void load_rows(const Head &head, Eight (&rows)[PASSES]) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
        rows[pass] = head.load(head.first_row + pass * PASS_ROWS + threadIdx.x / LANES, threadIdx.x % LANES * 8);
}

// Every block adds in the same order, since the softmax is unchanged only if all keys lose the very same vector.
INLINE void find_mean(const Head &head, float (&mean)[8]) {
    __shared__ __align__(16) float sums[PASS_ROWS + 1][HEAD];
    const int channel = threadIdx.x % LANES * 8;
    float sum[8] = {};
#pragma unroll
    for (int first = 0; first < ATTENTION8_MEAN_KEYS; first += PASS_ROWS) {
        const Eight key =
            head.load((int64_t)(first + threadIdx.x / LANES) * head.of.rows / ATTENTION8_MEAN_KEYS, channel);
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum[i] += key[i];
    }
    store_pack<8>(&sums[threadIdx.x / LANES][channel], sum);
    __syncthreads();
    if (threadIdx.x < HEAD) {
        float total = 0;
#pragma unroll
        for (int row = 0; row < PASS_ROWS; row++)
            total += sums[row][threadIdx.x];
        sums[PASS_ROWS][threadIdx.x] = total / ATTENTION8_MEAN_KEYS;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; i++)
        mean[i] = sums[PASS_ROWS][channel + i];
}

// Keys share a scale if one thread of attention8.cu gets their scores: two in every eight.
INLINE void pack_keys(const Head &head, uint32_t *magnitudes, char *tile) {
    const int first = threadIdx.x / LANES, group = first % 8 / 2;
    Eight rows[PASSES];
    float mean[8];
    load_rows(head, rows);
    find_mean(head, mean);
    auto centred = [&](int pass, int i) {
        return head.first_row + pass * PASS_ROWS + first < head.of.rows ? rows[pass][i] - mean[i] : 0.0f;
    };
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8 * PASSES; i++)
        largest = larger_magnitude(largest, centred(i / 8, i % 8));
    largest = largest_in_team<2 * LANES>(largest);
    if (threadIdx.x % (2 * LANES) == 0)
        atomicMax(&magnitudes[group], largest);
    __syncthreads();
    const float scale = scale_for(magnitudes[group], 127);
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i] = centred(pass, i);
        store_row_piece(tile, pass * PASS_ROWS + first, threadIdx.x % LANES * 8, values, scale);
    }
    if (threadIdx.x < 4)
        ((float *)(tile + KEY_SCALES_AT))[threadIdx.x] = scale_for(magnitudes[threadIdx.x], 127);
}

// Values are transposed, as an 8-bit wgmma needs. A warp takes 16 channels, and a lane the four keys whose weights one
// thread of attention8.cu will hold in one register.
INLINE void pack_values(const Head &head, uint32_t *magnitude, char *tile) {
    const int lane = threadIdx.x % 32, first_channel = threadIdx.x / 32 * 16;
    Eight keys[4][2];
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        keys[i / 2][i % 2] =
            head.load(head.first_row + lane / 4 * 16 + i / 4 * 8 + lane % 4 * 2 + i / 2 % 2, first_channel + i % 2 * 8);
#pragma unroll
    for (int i = 0; i < 64; i++)
        largest = larger_magnitude(largest, keys[i / 16][i / 8 % 2][i % 8]);
    largest = largest_in_team<32>(largest);
    if (lane == 0)
        atomicMax(magnitude, largest);
    __syncthreads();
    const float scale = scale_for(*magnitude, 448), reciprocal = 1 / scale;
#pragma unroll
    for (int i = 0; i < 16; i++) {
        auto value = [&](int key) { return keys[key][i / 8][i % 8] * reciprocal; };
        if (first_channel < VALUE)
            *(uint32_t *)(tile + TILE * (HEAD + first_channel + i) + (4 * lane ^ i % 8 * 16)) =
                saturate_four<e4m3>(value(0), value(1), value(2), value(3));
    }
    static_assert(4 * THREADS == ATTENTION8_ONES * TILE);
    ((uint32_t *)(tile + TILE * (HEAD + VALUE)))[threadIdx.x] = saturate_four<e4m3>(1, 1, 1, 1);
    if (threadIdx.x == 0)
        ((float *)(tile + KEY_SCALES_AT))[4] = scale;
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    sm90_attention8_pack(const __grid_constant__ attention8_pack_arguments p) {
    __shared__ uint32_t magnitudes[4];
    pdl_launch_dependents();
    if (threadIdx.x < 4)
        magnitudes[threadIdx.x] = 0;
    __syncthreads();
    pdl_wait();
    char *tile = (char *)p.key_tiles + (int64_t)(blockIdx.x / 2) * KEY_TILE_BYTES;
    if (blockIdx.x % 2)
        pack_values(Head(p.v, blockIdx.x / 2), magnitudes, tile);
    else
        pack_keys(Head(p.k, blockIdx.x / 2), magnitudes, tile);
}
