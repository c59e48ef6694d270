// What the GEMM and convolution kernels here share.
#pragma once

#include "sm80/mma.cuh"
#include "sm80/mma_bytes.cuh"

using given::Left, given::Right, given::Accumulator;

// Where a piece of 16 bytes lies in its row of shared memory. Any eight neighbouring rows then put one piece in eight
// different banks.
template <int PIECES>
INLINE uint32_t swizzled_bytes(uint32_t row, uint32_t piece) {
    constexpr int SPREAD = PIECES & -PIECES;
    static_assert(SPREAD >= 2 && SPREAD <= 8);
    return (piece ^ row / (8 / SPREAD) % SPREAD) * 16;
}

// The column to multiply in place `n`, so that each thread's accumulators are W neighbouring columns of every 4 * W.
template <int W>
INLINE int permuted_column(uint32_t n) {
    const uint32_t within = n % (4 * W);
    return n - within + within % 8 / 2 * W + within / 8 * 2 + within % 2;
}

// A short run of multiplications into N accumulators. With IN_HALF it is summed in fp16, which GeForce cards do at
// twice the rate, and `flush` adds that to the accumulators.
template <bool IN_HALF, int N, typename Sum = Accumulator>
struct PartialSums {
    static_assert(!IN_HALF || same_type<Element, f16>);
    uint32_t pairs[N / 2] = {};

    INLINE void multiply(Sum *acc, int first, const uint32_t *a, const uint32_t *b) {
        if constexpr (IN_HALF)
            mma_half(pairs + first / 2, a, b);
        else if constexpr (sizeof(Left) == 1)
            mma_bytes<Left, Right>(acc + first, a, b);
        else
            mma(acc + first, a, b);
    }

    INLINE void flush(Sum *acc) {
#pragma unroll
        for (int i = 0; IN_HALF && i < N; i++)
            acc[i] += half_of_pair<f16>(pairs[i / 2], i % 2);
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            pairs[i] = 0;
    }
};
