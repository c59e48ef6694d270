// A layer or RMS norm inside sm90/skinny_gemm.cu, which multiplies the rows as they are and corrects the totals:
//
//   norm(x) W = factor * (x W - mean * (the sums of W's columns))
//
// The tile's last row is all ones, and so gets the columns' sums. Each warp finds the moments of its own 16 rows
// while their wgmma runs. The producers store the normalised rows for any other reader.
#pragma once

#include "codegen/epilogue.cuh"
#include "sm80/mma.cuh"
#include "sm90/ptx.cuh"

using given::CENTRED, given::STORED_VECTORS;

constexpr uint32_t ONES = same_type<Element, f16> ? 0x3c003c00 : 0x3f803f80;
constexpr int NORM_BARRIER = 1;

// For each of the stages, which start `stage_bytes` apart.
INLINE void fill_last_rows(uint32_t start, int stages, int stage_bytes) {
    for (int i = threadIdx.x; i < 8 * stages; i += blockDim.x)
        asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};" ::"r"(start + i / 8 * stage_bytes +
                                                                      (WGMMA_ROWS - 1) * ROW_BYTES + i % 8 * 16),
                     "r"(ONES)
                     : "memory");
}

INLINE void shared_store_two(uint32_t address, float first, float second) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second) : "memory");
}

INLINE float2 shared_load_two(uint32_t address) {
    float2 two;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(two.x), "=f"(two.y) : "r"(address) : "memory");
    return two;
}

INLINE float quad_total(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

// Summed in scalar code, which leaves the tensor cores to wgmma.
struct RowMoments {
    float sums[2] = {}, squares[2] = {};
    uint32_t address; // of this lane's first 16 bytes, in the first stage

    INLINE RowMoments(uint32_t first_stage) {
        const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
        // The shuffle keeps this from being worked out again for each chunk.
        address = __shfl_sync(~0u, first_stage + row * ROW_BYTES + ((lane / 16) ^ (row % 8)) * 16, lane);
    }

    INLINE void add_chunk(int stage_offset_bytes) {
        uint32_t a[4][4];
#pragma unroll
        for (int k = 0; k < 4; k++)
            ldmatrix_x4<false>(a[k], (address + stage_offset_bytes) ^ (32 * k));
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float x = half_of_pair<Element>(a[k][i / 2], i % 2);
                sums[i / 2 % 2] += CENTRED ? x : 0;
                squares[i / 2 % 2] += x * x;
            }
    }

    // The sums of this thread's two rows, then their sums of squares.
    INLINE void finish(float (&four)[4]) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            four[half] = quad_total(sums[half]);
            four[2 + half] = quad_total(squares[half]);
        }
    }
};

// `room` holds each row's mean and factor, and then the sums of the block's columns.
template <int EIGHTS>
INLINE void normalise_totals(const skinny_norm_arguments &p, uint32_t room, const float (&moments)[4],
                             float (&totals)[4 * EIGHTS]) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = warp % 4 * 16 + lane / 4;
    const uint32_t column_sums = room + 8 * WGMMA_ROWS + (warp / 4 * EIGHTS * 8 + lane % 4 * 2) * 4;
    float mean[2], factor[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        mean[half] = moments[half] * p.inverse_length;
        const float variance = moments[2 + half] * p.inverse_length - mean[half] * mean[half];
        factor[half] = rsqrtf((variance < 0 ? 0 : variance) + p.epsilon);
        if (warp < 4 && lane % 4 == 0)
            shared_store_two(room + 8 * (row + 8 * half), mean[half], factor[half]);
    }
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++)
        if (row + 8 == WGMMA_ROWS - 1)
            shared_store_two(column_sums + 32 * eight, totals[4 * eight + 2], totals[4 * eight + 3]);
    __syncwarp();
    named_barrier_sync(NORM_BARRIER, blockDim.x);
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++) {
        const float2 sums = CENTRED ? shared_load_two(column_sums + 32 * eight) : float2{0, 0};
#pragma unroll
        for (int i = 0; i < 4; i++)
            totals[4 * eight + i] = factor[i / 2] * (totals[4 * eight + i] - mean[i / 2] * (i % 2 ? sums.y : sums.x));
    }
}

// Two producer threads have each row. The `sharers` blocks that have the same rows take their vectors in turn.
struct NormalisedRows {
    using Vector = Pack<uint32_t, 4>;
    int row, first, step, end;
    Vector vectors[STORED_VECTORS ? STORED_VECTORS : 1];

    INLINE void load(const skinny_norm_arguments &p, int first_row, int end_row, int sharer, int sharers, int length) {
        const int thread = threadIdx.x % WARPGROUP;
        row = first_row + thread / 2;
        first = 2 * sharer + thread % 2;
        step = 2 * sharers;
        end = row < end_row ? length / 8 : 0;
#pragma unroll
        for (int i = 0; i < STORED_VECTORS; i++)
            vectors[i] = load_if(first + i * step < end,
                                 (const Vector *)((const Element *)p.source + row * p.source_pitch) + first + i * step);
    }

    INLINE void store(const skinny_norm_arguments &p, uint32_t room) {
        __syncwarp();
        named_barrier_sync(NORM_BARRIER, blockDim.x);
        const float2 moments = shared_load_two(room + 8 * (threadIdx.x % WARPGROUP / 2));
#pragma unroll
        for (int i = 0; i < STORED_VECTORS; i++) {
#pragma unroll
            for (uint32_t &pair : vectors[i].items)
                pair = Element::pack((half_of_pair<Element>(pair, false) - moments.x) * moments.y,
                                     (half_of_pair<Element>(pair, true) - moments.x) * moments.y);
            store_if(first + i * step < end, (Vector *)((Element *)p.result + row * p.result_pitch) + first + i * step,
                     vectors[i]);
        }
    }
};
