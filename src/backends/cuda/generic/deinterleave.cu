// A copy that takes WAYS interleaved sequences apart, as from filters [O, I, taps] to [O, taps, I].
//
// A thread owns DEINTERLEAVE_LANES neighbouring places of every sequence. They are one run of the source, and one
// vector of each of the result's rows. A block's runs pass through shared memory, so that its loads are coalesced.
#include "codegen/common.cuh"
#include "generic/deinterleave_arguments.h"

using given::WAYS, given::From, given::To;
constexpr int LANES = DEINTERLEAVE_LANES, THREADS = DEINTERLEAVE_THREADS;
constexpr int RUN_VECTORS = WAYS * LANES * sizeof(From) / sizeof(uint4);
constexpr int PITCH = RUN_VECTORS | 1; // odd, so that reading a run meets no bank conflict
static_assert(WAYS <= DEINTERLEAVE_WAYS_MAX, "the run stays in registers");
static_assert(THREADS * PITCH * sizeof(uint4) <= 48 << 10, "shared memory is static");

// The source is read once, so it should leave L2 before the result does.
INLINE uint4 load_streaming(const uint4 *from) {
    uint4 v;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    generic_deinterleave(const __grid_constant__ deinterleave_arguments a) {
    __shared__ uint4 runs[THREADS * PITCH];
    pdl_launch_dependents();
    const uint32_t first = blockIdx.x * THREADS, item = first + threadIdx.x;
    const uint32_t plane = item / a.row_items, place = item % a.row_items;
    const uint32_t vector_count = min(a.item_count - first, (uint32_t)THREADS) * RUN_VECTORS;
    const uint4 *from = (const uint4 *)a.from + (int64_t)first * RUN_VECTORS;
    To *to = (To *)a.to + ((int64_t)plane * WAYS * a.row_items + place) * LANES;
    pdl_wait();
    uint4 loaded[RUN_VECTORS];
#pragma unroll
    for (int i = 0; i < RUN_VECTORS; i++)
        loaded[i] = load_streaming(from + min(i * THREADS + threadIdx.x, vector_count - 1));
#pragma unroll
    for (int i = 0; i < RUN_VECTORS; i++) {
        const uint32_t at = i * THREADS + threadIdx.x;
        runs[at / RUN_VECTORS * PITCH + at % RUN_VECTORS] = loaded[i];
    }
    __syncthreads();
    if (item >= a.item_count)
        return;
    Pack<From, LANES> run[WAYS];
#pragma unroll
    for (int i = 0; i < WAYS; i++)
        run[i] = load_pack<LANES>((const From *)(runs + threadIdx.x * PITCH) + i * LANES);
#pragma unroll
    for (int way = 0; way < WAYS; way++) {
        float values[LANES];
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            values[lane] = run[(lane * WAYS + way) / LANES].items[(lane * WAYS + way) % LANES];
        store_pack<LANES>(to + (int64_t)way * a.row_items * LANES, values);
    }
}
