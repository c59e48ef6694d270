// Hopper's asynchronous machinery: mbarriers, TMA loads and wgmma, under PTX's own names.
#pragma once

#include "codegen/common.cuh"
#include "codegen/epilogue_arguments.h"
#include "sm90/arguments.h"

constexpr int round_up(int value, int multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

// The start of dynamic shared memory, aligned to the swizzle. The launch asks for SWIZZLE_BYTES to spare.
INLINE uint32_t shared_start() {
    extern __shared__ uint8_t dynamic_shared[];
    return ((uint32_t)__cvta_generic_to_shared(dynamic_shared) + SWIZZLE_BYTES - 1) & ~(SWIZZLE_BYTES - 1);
}

// The warp's number, in a form that the compiler knows to be the same across it.
INLINE int warp_index() {
    return __shfl_sync(~0u, threadIdx.x / 32, 0);
}

// A position in a ring of stages, with the parity of its current round.
template <int STAGES>
struct Ring {
    uint32_t stage = 0, parity = 0;
    INLINE void advance() {
        if (++stage == STAGES) {
            stage = 0;
            parity ^= 1;
        }
    }
    INLINE void skip(uint32_t count) {
        stage += count;
        parity ^= stage / STAGES & 1;
        stage %= STAGES;
    }
};

INLINE void mbarrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void fence_mbarrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

INLINE void mbarrier_expect_tx(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void mbarrier_arrive_if(bool arrives, uint32_t barrier) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
                 "r"((int)arrives)
                 : "memory");
}

// At the same barrier in another block of the cluster.
INLINE void mbarrier_arrive_remote_if(bool arrives, uint32_t barrier, uint32_t block) {
    asm volatile("{.reg .pred p; .reg .b32 remote; setp.ne.b32 p, %2, 0;"
                 "@p mapa.shared::cluster.u32 remote, %0, %1;"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier),
                 "r"(block), "r"((int)arrives)
                 : "memory");
}

// Returns once the round of this parity is complete. A fresh barrier counts as having completed one of parity 1.
INLINE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again;}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// One arrival for the warp, in each of the cluster's BLOCKS blocks.
template <int BLOCKS = 1>
INLINE void mbarrier_release_if(bool arrives, uint32_t barrier) {
    if (BLOCKS == 1)
        mbarrier_arrive_if(arrives && threadIdx.x % 32 == 0, barrier);
    else
        mbarrier_arrive_remote_if(arrives && threadIdx.x % 32 < BLOCKS, barrier, threadIdx.x % 32);
}

// The hardware's numbered barriers, among some of a block's threads. Number 0 is __syncthreads'.
INLINE void named_barrier_sync(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

INLINE void named_barrier_arrive(int number, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

INLINE void cluster_sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int REGISTERS>
INLINE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
INLINE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

INLINE void tensor_map_prefetch(const tensor_map &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define TMA_LOAD(rank) "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"

INLINE void tma_load(uint32_t to, const tensor_map &map, uint32_t barrier, int c0, int c1, int c2, int c3) {
    asm volatile(TMA_LOAD(4) " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(c0),
                 "r"(c1), "r"(c2), "r"(c3)
                 : "memory");
}

// From a map of rank 5, into each of the cluster's BLOCKS blocks.
template <int BLOCKS>
INLINE void tma_load_multicast(uint32_t to, const tensor_map &map, uint32_t barrier, int c0, int c1, int c2, int c3,
                               int c4) {
    if constexpr (BLOCKS == 1)
        asm volatile(TMA_LOAD(5) " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(c0),
                     "r"(c1), "r"(c2), "r"(c3), "r"(c4)
                     : "memory");
    else
        asm volatile(TMA_LOAD(5) ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(to), "l"(&map),
                     "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4), "h"((uint16_t)((1 << BLOCKS) - 1))
                     : "memory");
}

#define BULK_LOAD "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"

// Copies bytes that lie together, and has the barrier expect them. All three numbers are multiples of 16.
INLINE void bulk_load(uint32_t to, uint64_t from, int bytes, uint32_t barrier) {
    mbarrier_expect_tx(barrier, bytes);
    asm volatile(BULK_LOAD " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// The same into each of the cluster's BLOCKS blocks, whose barriers must expect the bytes themselves.
template <int BLOCKS>
INLINE void bulk_load_multicast(uint32_t to, uint64_t from, int bytes, uint32_t barrier) {
    if constexpr (BLOCKS == 1)
        asm volatile(BULK_LOAD " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
    else
        asm volatile(BULK_LOAD ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes),
                     "r"(barrier), "h"((uint16_t)((1 << BLOCKS) - 1))
                     : "memory");
}

INLINE float shared_load(uint32_t address) {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
    return value;
}

INLINE void shared_store_four(uint32_t address, const float *four) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]),
                 "f"(four[3])
                 : "memory");
}

INLINE void shared_store(uint32_t address, const Pack<uint32_t, 2> &two) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(two.items[0]), "r"(two.items[1]) : "memory");
}

INLINE void shared_store(uint32_t address, const Pack<uint32_t, 4> &four) {
    shared_store_four(address, reinterpret_cast<const float *>(four.items));
}

// Stores four 8x8 matrices of 16-bit elements, a word of each from every thread. Each eight lanes name one's rows.
INLINE void stmatrix_x4(uint32_t address, const uint32_t *words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// From the same address in a block of the cluster.
INLINE Pack<float, 4> cluster_load_four(uint32_t address, int block) {
    Pack<float, 4> four;
    asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, "
                 "%3}, [remote];}"
                 : "=f"(four.items[0]), "=f"(four.items[1]), "=f"(four.items[2]), "=f"(four.items[3])
                 : "r"(address), "r"(block)
                 : "memory");
    return four;
}

// Makes this thread's ordinary writes to shared memory visible to the tensor cores and TMA.
INLINE void fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A wgmma matrix descriptor, for an operand of swizzled rows, in groups of eight that lie `group_bytes` apart. The
// swizzle is a function of the address alone, so the operand may start at any row, and at any 32 bytes along it.
INLINE uint64_t swizzled_descriptor(uint32_t address, uint32_t group_bytes = SWIZZLE_BYTES, int row_bytes = ROW_BYTES) {
    uint64_t swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
    return (address & 0x3ffff) >> 4 | 1ull << 16 | (uint64_t)(group_bytes >> 4) << 32 | swizzle << 62;
}

// An operand whose swizzled rows run along N: sixteen of them for each 64 columns, `chunk_bytes` apart.
INLINE uint64_t transposed_descriptor(uint32_t address, uint32_t chunk_bytes) {
    return (address & 0x3ffff) >> 4 | (uint64_t)(chunk_bytes >> 4) << 16 | (uint64_t)(SWIZZLE_BYTES >> 4) << 32 |
           1ull << 62;
}

// An operand of 16-byte rows packed end to end, whose second eight columns lie `half_bytes` on.
INLINE uint64_t packed_descriptor(uint32_t address, uint32_t half_bytes) {
    return (address & 0x3ffff) >> 4 | (uint64_t)(half_bytes >> 4) << 16 | 8ull << 32;
}

INLINE uint64_t descriptor_at(uint64_t operand, uint32_t offset_bytes) {
    return (operand & 0xffffffff00000000ull) | ((uint32_t)operand + (offset_bytes >> 4));
}

// acc (64 x N, N / 2 in each thread) = a (64 x 16) times b (N x 16) transposed, plus acc if `adds`. The instruction
// names each register, so the generator writes it out for each N that a kernel uses. With 8-bit operands it
// sums 32 terms, which take the same bytes.
template <int N, bool TRANSPOSED = false, typename Accumulator>
INLINE void wgmma(Accumulator *acc, uint64_t a, uint64_t b, int adds);

// acc += a times b (16 x N, a transposed_descriptor). `a` is four pairs in each thread, laid out as sixteen columns of
// accumulators.
template <int N>
INLINE void wgmma_rs(float *acc, const uint32_t *a, uint64_t b);

// As wgmma, with `a` as for wgmma_rs.
template <int N>
INLINE void wgmma_rs_rows(float *acc, const uint32_t *a, uint64_t b, int adds);

// As wgmma, in FP8, with `a` as four registers of four codes: rows 0 and 8 of the first 16 terms, then of the rest.
template <int N>
INLINE void wgmma_rs_bytes(float *acc, const uint32_t *a, uint64_t b, int adds);

INLINE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STILL_RUNNING>
INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across the instructions above.
template <int COUNT>
INLINE void fence_accumulators(float *acc) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(acc[i])::"memory");
}

template <int COUNT>
INLINE void fence_accumulators(int32_t *acc) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+r"(acc[i])::"memory");
}
