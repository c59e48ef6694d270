// matrix + scale * left * right, for a small rank.
//
// Layout: all dense and row-major, with rows of the matrix that are whole vectors of LANES. Sums are fp32.
// Tiling: a block has a tile of the matrix, and a thread ROWS rows of one vector. The factors pass through shared
// memory, DEPTH of the rank at a time.
#include "codegen/common.cuh"
#include "generic/low_rank_update_arguments.h"

using given::Matrix, given::Factor, given::T;
constexpr int LANES = UPDATE_LANES, HALF = LANES / 2, DEPTH = 16;
constexpr int ACROSS = UPDATE_TILE_COLUMNS / LANES, ROWS = UPDATE_TILE_ROWS * ACROSS / UPDATE_THREADS;
static_assert(DEPTH == ACROSS && DEPTH * ACROSS == UPDATE_THREADS, "a thread fetches one term of each factor");

// As in ir/reference_products.c.
INLINE float add_dithered(float weight, float change, uint32_t place) {
    constexpr uint32_t DROPPED = same_type<T, bf16> ? 0xffff : same_type<T, f16> ? 0x1fff : 0;
    uint32_t hash = place * 0x9E3779B1u;
    hash = (hash ^ hash >> 15) * 0x85EBCA6Bu >> 16;
    const float sum = weight + change;
    return fabsf(change) < fabsf(weight) * (DROPPED * 0x1p-20f)
               ? __uint_as_float((__float_as_uint(sum) + (hash & DROPPED)) & ~DROPPED)
               : sum;
}

extern "C" __global__ void __launch_bounds__(UPDATE_THREADS)
    generic_low_rank_update(const __grid_constant__ low_rank_update_arguments a) {
    __shared__ Pack<float, ROWS> left[DEPTH][UPDATE_TILE_ROWS / ROWS + 1]; // padded against bank conflicts
    __shared__ Pack<float, HALF> right[DEPTH][2][ACROSS];
    pdl_launch_dependents();
    const int tiles_across = (a.columns + UPDATE_TILE_COLUMNS - 1) / UPDATE_TILE_COLUMNS;
    const int x = threadIdx.x % ACROSS, y = threadIdx.x / ACROSS;
    const int row = blockIdx.x / tiles_across * UPDATE_TILE_ROWS + y * ROWS;
    const int column = blockIdx.x % tiles_across * UPDATE_TILE_COLUMNS + x * LANES;
    // Threads outside the matrix repeat its last row or vector, and store nothing.
    const int read_column = min(column, a.columns - LANES);
    const auto read_row = [&](int r) { return (int64_t)min(row + r, a.rows - 1); };
    pdl_wait();

    Pack<Matrix, LANES> before[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++)
        before[r] = load_pack<LANES>((const Matrix *)a.matrix + read_row(r) * a.columns + read_column);
    float sums[ROWS][LANES] = {};
    for (int first = 0; first < a.rank; first += DEPTH) {
        const int left_term = min(first + x, a.rank - 1), right_term = min(first + y, a.rank - 1);
        const auto part = load_pack<LANES>((const Factor *)a.right + (int64_t)right_term * a.columns + read_column);
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            left[x][y].items[r] = ((const Factor *)a.left)[read_row(r) * a.rank + left_term];
#pragma unroll
        for (int l = 0; l < LANES; l++)
            right[y][l / HALF][x].items[l % HALF] = part.items[l];
        __syncthreads();
#pragma unroll 4
        for (int term = 0; term < min(DEPTH, a.rank - first); term++) {
            const Pack<float, ROWS> down = left[term][y];
            const Pack<float, HALF> across[] = {right[term][0][x], right[term][1][x]};
#pragma unroll
            for (int i = 0; i < ROWS * LANES; i++)
                sums[i / LANES][i % LANES] += down.items[i / LANES] * across[i % LANES / HALF].items[i % HALF];
        }
        __syncthreads();
    }
    const float scale = a.scale_is_double ? (float)*(const double *)a.scale : *(const float *)a.scale;
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
#pragma unroll
        for (int l = 0; l < LANES; l++)
            sums[r][l] =
                add_dithered(before[r].items[l], scale * sums[r][l], (uint32_t)(row + r) * a.columns + column + l);
        if (row + r < a.rows && column < a.columns)
            store_pack<LANES>((T *)a.result + read_row(r) * a.columns + column, sums[r]);
    }
}
