// A persistent block whose CONSUMERS warpgroups multiply rows in their registers by a cycle of CYCLE panels of weights.
// One thread streams the panels past them through a ring of STAGES, or loads them once if all fit. The blocks of a
// cluster each fetch a share of every panel for all, which spares L2. A panel has swizzled rows of 64 terms, and both
// its columns and its terms are in the order of column_at_place.
#pragma once

#include "codegen/mlp.cuh"

using given::CONSUMERS, given::CLUSTER_BLOCKS, given::CYCLE, given::STAGES, given::STAGE_BYTES, given::SHARED_BYTES;

constexpr bool RESIDENT = STAGES == CYCLE;
constexpr int CONSUMER_THREADS = CONSUMERS * WARPGROUP, BLOCK_THREADS = CONSUMER_THREADS + WARPGROUP;
constexpr int STREAM_BYTES = STAGES * STAGE_BYTES + BARRIER_BYTES;

static_assert((CONSUMERS == 2 || CONSUMERS == 3) && STAGES <= CYCLE && 16 * STAGES + 8 <= BARRIER_BYTES);

struct StreamMemory {
    const uint32_t start = shared_start();

    INLINE uint32_t panel(uint32_t stage) const {
        return start + stage * STAGE_BYTES;
    }
    INLINE uint32_t full(uint32_t stage) const {
        return panel(STAGES) + 8 * stage;
    }
    INLINE uint32_t empty(uint32_t stage) const {
        return full(STAGES + stage);
    }
    // A barrier for one arrival, and the rest of shared memory, are the kernel's.
    INLINE uint32_t spare_barrier() const {
        return full(2 * STAGES);
    }
    INLINE uint32_t rest() const {
        return start + STREAM_BYTES;
    }
};

// Warpgroups that start together may stay together, and then all want the tensor cores, or all the other units, at
// once. So they may take turns to start their products. The named barriers from 1 to CONSUMERS are the kernel's.
struct Turns {
    const bool taken;
    const int own = warp_index() / 4;

    INLINE void wait() const {
        if (taken)
            named_barrier_sync(1 + CONSUMERS + own, 2 * WARPGROUP);
    }
    INLINE void pass() const {
        if (taken)
            named_barrier_arrive(1 + CONSUMERS + (own == CONSUMERS - 1 ? 0 : own + 1), 2 * WARPGROUP);
    }
};

// The Multiplier of codegen/mlp.cuh.
template <typename KeptRows>
struct StreamMultiplier {
    static constexpr int TILES = 1, LOADS_AHEAD = PANEL;
    using Kept = KeptRows;
    const Turns turns;
    const StreamMemory memory;
    Ring<STAGES> next, oldest;
    int started = 0;

    template <int COLUMNS, int K>
    INLINE void start(Sums<1, COLUMNS> &sums, Operand<1, K> &rows, bool adds) {
        mbarrier_wait(memory.full(next.stage), RESIDENT ? 0 : next.parity);
        const uint64_t weights = swizzled_descriptor(memory.panel(next.stage));
        settle(rows);
        if (adds)
            settle(sums);
        if (!started)
            turns.wait();
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < K; k += 16)
            wgmma_rs_rows<COLUMNS>(sums.acc[0], rows.fragments[0][k / 16],
                                   descriptor_at(weights, k / CHUNK * COLUMNS * ROW_BYTES + k % CHUNK * 2), adds || k);
        wgmma_commit();
        next.advance();
        started++;
    }
    INLINE void finish() {
        turns.pass();
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < 3; i++)
            if (i < started) {
                mbarrier_release_if<CLUSTER_BLOCKS>(!RESIDENT, memory.empty(oldest.stage));
                oldest.advance();
            }
        started = 0;
    }
    template <int COLUMNS>
    static INLINE void settle(Sums<1, COLUMNS> &sums) {
        fence_accumulators<COLUMNS / 2>(sums.acc[0]);
    }
    template <int K>
    static INLINE void settle(Operand<1, K> &rows) {
        fence_accumulators<K / 4>(reinterpret_cast<int32_t *>(rows.fragments));
    }
};

// The panels lie STAGE_BYTES apart, and `bytes_of` gives the size of each.
template <typename Bytes>
INLINE void stream_panels(uint64_t packed, int cycles, Bytes bytes_of) {
    const StreamMemory memory;
    Ring<STAGES> ring;
    for (int cycle = 0; cycle < (RESIDENT ? 1 : cycles); cycle++)
#pragma unroll 1
        for (int index = 0; index < CYCLE; index++, ring.advance()) {
            const int bytes = bytes_of(index), share = bytes / CLUSTER_BLOCKS,
                      first = blockIdx.x % CLUSTER_BLOCKS * share;
            mbarrier_wait(memory.empty(ring.stage), ring.parity ^ 1);
            mbarrier_expect_tx(memory.full(ring.stage), bytes);
            bulk_load_multicast<CLUSTER_BLOCKS>(memory.panel(ring.stage) + first, packed + index * STAGE_BYTES + first,
                                                share, memory.full(ring.stage));
        }
}

// The blocks of a cluster do equally many tiles, so the last few may lie past the end.
INLINE int stream_tiles(int count, int tile_size) {
    return round_up((count + tile_size - 1) / tile_size, CLUSTER_BLOCKS);
}

// The kernel's body. One thread calls `produce` with the number of the block's tiles, and the consumers call `consume`.
template <typename Produce, typename Consume>
INLINE void run_stream(const mlp_arguments &p, const MlpVectors &vectors, int tiles, Produce produce, Consume consume) {
    const StreamMemory memory;
    const auto synchronise = [] { CLUSTER_BLOCKS > 1 ? cluster_sync() : __syncthreads(); };
    if (threadIdx.x == CONSUMER_THREADS) {
        for (int stage = 0; stage < STAGES; stage++) {
            mbarrier_init(memory.full(stage), 1);
            mbarrier_init(memory.empty(stage), 4 * CONSUMERS * CLUSTER_BLOCKS);
        }
        mbarrier_init(memory.spare_barrier(), 1);
        fence_mbarrier_init();
    }
    __syncwarp();
    if (p.waits_for_weights)
        pdl_wait();
    vectors.fill(p, BLOCK_THREADS / 32);
    synchronise();
    pdl_wait();
    pdl_launch_dependents();
    if (warp_index() >= 4 * CONSUMERS) {
        setmaxnreg_dec<CONSUMERS == 2 ? 24 : 32>();
        if (threadIdx.x == CONSUMER_THREADS)
            produce((tiles - blockIdx.x + gridDim.x - 1) / gridDim.x);
        __syncwarp();
        if (CLUSTER_BLOCKS > 1)
            synchronise();
    } else {
        setmaxnreg_inc<CONSUMERS == 2 ? STREAM_REGISTERS_OF_TWO : STREAM_REGISTERS_OF_THREE>();
        const Turns turns = {p.takes_turns != 0};
        if (turns.own == CONSUMERS - 1)
            turns.pass();
        consume(turns);
        if (turns.own == 0)
            turns.wait();
        if (CLUSTER_BLOCKS > 1)
            synchronise();
    }
}
