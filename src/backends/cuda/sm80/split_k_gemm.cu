// A GEMM of two activations with few rows and columns and a very long K, as attention across channels has.
//
// Layout: each 16-bit operand has either of its axes at stride 1, in rows aligned to 16 bytes. Accumulators are fp32.
// Tiling: split-K in two launches. In the first, a block sums every so many runs of 64 along K into one tile of 64x64,
// 16 rows to a warp. In the second, a warp adds the splits of four columns, in a fixed order, and runs the epilogue.
#include "sm80/mma.cuh"

#include "sm80/split_k_gemm_arguments.h"

constexpr bool A_ALONG_K = given::A_ALONG_K, B_ALONG_K = given::B_ALONG_K;
constexpr int TILE = SPLIT_K_TILE, PITCH = 2 * TILE + 16, TILE_BYTES = TILE * PITCH;
static_assert(SPLIT_K_THREADS / 32 * 16 == TILE && SPLIT_K_THREADS % (TILE / 8) == 0);

// A tile lies in shared memory as it does in global memory. What is past the operand's end becomes zeros.
template <bool ALONG_K>
INLINE void fetch_tile(uint32_t to, const split_k_operand &from, int batch, int first, int k, int depth) {
    const int column = threadIdx.x % (TILE / 8) * 8, inner = (ALONG_K ? k : first) + column;
    const Element *start = reinterpret_cast<const Element *>(from.address) + batch * from.batch_stride + inner;
#pragma unroll
    for (int i = 0; i < TILE; i += SPLIT_K_THREADS / (TILE / 8)) {
        const int row = i + threadIdx.x / (TILE / 8), outer = (ALONG_K ? first : k) + row;
        cp_async(to + row * PITCH + 2 * column, start + outer * from.pitch,
                 inner < (ALONG_K ? depth : from.size) && outer < (ALONG_K ? from.size : depth));
    }
}

INLINE void multiply(uint32_t a_tile, uint32_t b_tile, float *acc) {
    const int lane = threadIdx.x % 32, m = threadIdx.x / 32 * 16;
    // Where a lane's row lies among four 8x8 matrices that go down first, or across first.
    const int down = lane % 16 * PITCH + lane / 16 * 16, across = (lane / 16 * 8 + lane % 8) * PITCH + (lane & 8) * 2;
#pragma unroll
    for (int k = 0; k < TILE; k += 16) {
        uint32_t a[4], b[4];
        ldmatrix_x4<!A_ALONG_K>(a, a_tile + (A_ALONG_K ? m * PITCH + 2 * k + down : k * PITCH + 2 * m + across));
#pragma unroll
        for (int n = 0; n < TILE; n += 16) {
            ldmatrix_x4<!B_ALONG_K>(b, b_tile + (B_ALONG_K ? n * PITCH + 2 * k + across : k * PITCH + 2 * n + down));
            mma(acc + n / 2, a, b);
            mma(acc + n / 2 + 4, a, b + 2);
        }
    }
}

// Partial sums are [batch, rows, fours, splits] groups of four.
INLINE void sum_one_split(const split_k_gemm_arguments &p) {
    __shared__ __align__(16) uint8_t stages[2][2][TILE_BYTES];
    const uint32_t shared = (uint32_t)__cvta_generic_to_shared(stages);
    uint32_t block = blockIdx.x;
    const int first_column = take_remainder(block, p.b.tiles) * TILE,
              first_row = take_remainder(block, p.a.tiles) * TILE;
    const int split = take_remainder(block, p.splits), batch = block, step = p.splits.size * TILE;
    auto fetch = [&](int k, int stage) {
        if (k < p.depth) {
            fetch_tile<A_ALONG_K>(shared + 2 * stage * TILE_BYTES, p.a, batch, first_row, k, p.depth);
            fetch_tile<B_ALONG_K>(shared + (2 * stage + 1) * TILE_BYTES, p.b, batch, first_column, k, p.depth);
        }
        cp_async_commit();
    };
    float acc[TILE / 2] = {};
    fetch(split * TILE, 0);
    for (int k = split * TILE, stage = 0; k < p.depth; k += step, stage ^= 1) {
        fetch(k + step, stage ^ 1);
        cp_async_wait<1>();
        __syncthreads();
        multiply(shared + 2 * stage * TILE_BYTES, shared + (2 * stage + 1) * TILE_BYTES, acc);
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < TILE / 8; i++) {
        const int row = first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8;
        const int column = first_column + i / 2 * 16 + four_columns_offset();
        const int64_t four = ((int64_t)batch * p.rows.size + row) * p.fours.size + column / 4;
        Pack<float, 4> sums;
        take_four_columns(acc + i / 2 * 8, i % 2, sums.items);
        store_if(row < p.a.size && column < p.b.size,
                 reinterpret_cast<Pack<float, 4> *>(p.partials) + four * p.splits.size + split, sums);
    }
}

INLINE void finish(const split_k_gemm_arguments &p) {
    uint32_t four = blockIdx.x * (SPLIT_K_THREADS / 32) + threadIdx.x / 32;
    if (four >= p.four_count)
        return;
    const float *partials = reinterpret_cast<const float *>(p.partials) + (int64_t)four * p.splits.size * 4;
    float sums[4] = {};
#pragma unroll 4
    for (uint32_t split = threadIdx.x % 32; split < p.splits.size; split += 32) {
        const Pack<float, 4> part = load_pack<4>(partials + 4 * split);
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] += part.items[i];
    }
#pragma unroll
    for (int i = 0; i < 4 * 5; i++)
        sums[i % 4] += __shfl_xor_sync(~0u, sums[i % 4], 1 << i / 4);
    const int column = take_remainder(four, p.fours) * 4, row = take_remainder(four, p.rows);
    const Row to = epilogue_row(p.epilogue, four, 0, row);
    epilogue_store<4>(p.epilogue, to, threadIdx.x % 32 == 0, column, epilogue_columns<4>(p.epilogue, column),
                      epilogue_load<4>(p.epilogue, to, column), sums, sums);
}

extern "C" __global__ void __launch_bounds__(SPLIT_K_THREADS)
    sm80_split_k_gemm(const __grid_constant__ split_k_gemm_arguments p) {
    pdl_wait();
    pdl_launch_dependents();
    if (p.finishes)
        finish(p);
    else
        sum_one_split(p);
}
