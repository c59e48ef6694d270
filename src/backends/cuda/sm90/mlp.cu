// A thin MLP (codegen/mlp.cuh) on wgmma, for weights that need not fit in shared memory.
//
// Layout: 16-bit rows aligned to 16 bytes, and weights from mlp_pack.cu. Accumulators are fp32.
// Tiling: a persistent block of CONSUMERS warpgroups, each of which takes 64 rows at a time, and multiplies them from
// its registers. One thread streams the panels past them through a ring of STAGES, or loads them once if all fit. The
// blocks of a cluster each fetch a share of every panel for all, which spares L2.
#include "codegen/mlp.cuh"

using given::CONSUMERS, given::STAGES, given::CLUSTER_BLOCKS, given::SHARED_BYTES;

constexpr bool RESIDENT = STAGES == PANELS;
constexpr int CONSUMER_THREADS = CONSUMERS * WARPGROUP, BLOCK_ROWS = CONSUMERS * WGMMA_ROWS;
constexpr int KEPT_WORDS = 2 * sizeof(Head::Stored); // of one eight
constexpr int KEPT_BYTES = Down::KEEPS * BLOCK_ROWS * DOWN_COLUMNS * sizeof(Head::Stored);
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? MLP_REGISTERS_OF_TWO : MLP_REGISTERS_OF_THREE;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 24 : 32;

static_assert(PANEL == CHUNK && (CONSUMERS == 2 || CONSUMERS == 3) && STAGES >= ROUND_PANELS && STAGES <= PANELS);
static_assert(SWIZZLE_BYTES + STAGES * (PANEL_BYTES_MAX + 16) + KEPT_BYTES + MlpVectors::BYTES <= SHARED_BYTES);

struct Memory {
    const uint32_t start = shared_start();

    INLINE uint32_t panel(uint32_t stage) const {
        return start + stage * PANEL_BYTES_MAX;
    }
    INLINE uint32_t kept() const {
        return panel(STAGES);
    }
    INLINE uint32_t vectors() const {
        return kept() + KEPT_BYTES;
    }
    INLINE uint32_t full(uint32_t stage) const {
        return vectors() + MlpVectors::BYTES + 8 * stage;
    }
    INLINE uint32_t empty(uint32_t stage) const {
        return full(STAGES + stage);
    }
};

// The head's result, in shared memory that is the thread's own.
struct KeptInShared {
    static INLINE uint32_t address(int row, int group, int word) {
        return Memory().kept() + (((2 * group + row) * KEPT_WORDS + word) / 4 * CONSUMER_THREADS + threadIdx.x) * 16;
    }
    INLINE void put(int row, int group, const Eight<Head::Stored> &eight) {
#pragma unroll
        for (int word = 0; word < KEPT_WORDS; word += 4)
            shared_store_words(address(row, group, word), eight.words.items + word);
    }
    INLINE Eight<Head::Stored> get(int row, int group) const {
        Eight<Head::Stored> eight;
#pragma unroll
        for (int word = 0; word < KEPT_WORDS; word += 4) {
            const Pack<uint32_t, 4> four = shared_load_words(address(row, group, word));
#pragma unroll
            for (int i = 0; i < 4; i++)
                eight.words.items[word + i] = four.items[i];
        }
        return eight;
    }
};

struct WarpgroupMultiplier {
    static constexpr int TILES = 1, LOADS_AHEAD = PANEL;
    using Kept = KeptInShared;
    const Memory memory;
    Ring<STAGES> next, oldest;
    int started = 0;

    template <int COLUMNS, int TERMS>
    INLINE void start(Sums<1, COLUMNS> &sums, Operand<1, TERMS> &rows, bool adds) {
        mbarrier_wait(memory.full(next.stage), RESIDENT ? 0 : next.parity);
        const uint64_t weights = swizzled_descriptor(memory.panel(next.stage));
        fence_accumulators<TERMS / 4>(reinterpret_cast<int32_t *>(rows.fragments));
        if (adds)
            settle(sums);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < TERMS; k += 16)
            wgmma_rs_rows<COLUMNS>(sums.acc[0], rows.fragments[0][k / 16],
                                   descriptor_at(weights, k / CHUNK * COLUMNS * ROW_BYTES + k % CHUNK * 2), adds || k);
        wgmma_commit();
        next.advance();
        started++;
    }
    INLINE void finish() {
        wgmma_wait<0>();
        for (; started > 0; started--, oldest.advance())
            mbarrier_release_if<CLUSTER_BLOCKS>(!RESIDENT, memory.empty(oldest.stage));
    }
    template <int COLUMNS>
    INLINE void settle(Sums<1, COLUMNS> &sums) {
        fence_accumulators<COLUMNS / 2>(sums.acc[0]);
    }
};

INLINE void produce(const mlp_arguments &p, const Memory &memory, int rounds) {
    Ring<STAGES> ring;
    for (int round = 0; round < (RESIDENT ? 1 : rounds); round++)
#pragma unroll 1
        for (int index = 0; index < PANELS; index++, ring.advance()) {
            const int bytes = panel_of(p.weights, index).bytes(), share = bytes / CLUSTER_BLOCKS;
            const int first = blockIdx.x % CLUSTER_BLOCKS * share;
            mbarrier_wait(memory.empty(ring.stage), ring.parity ^ 1);
            mbarrier_expect_tx(memory.full(ring.stage), bytes);
            bulk_load_multicast<CLUSTER_BLOCKS>(memory.panel(ring.stage) + first,
                                                p.weights.packed + index * PANEL_BYTES_MAX + first, share,
                                                memory.full(ring.stage));
        }
}

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + WARPGROUP, 1)
    sm90_mlp(const __grid_constant__ mlp_arguments p) {
    const Memory memory;
    const MlpVectors vectors(memory.vectors());
    // The blocks of a cluster do equally many tiles, so the last few may lie past the rows.
    const int tiles = round_up((p.rows + BLOCK_ROWS - 1) / BLOCK_ROWS, CLUSTER_BLOCKS), warp = warp_index();
    const auto first_row = [&](int tile) {
        return tile >= tiles ? -1 : (p.backwards ? tiles - 1 - tile : tile) * BLOCK_ROWS + 16 * warp;
    };
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; stage++) {
            mbarrier_init(memory.full(stage), 1);
            mbarrier_init(memory.empty(stage), 4 * CONSUMERS * CLUSTER_BLOCKS);
        }
        fence_mbarrier_init();
    }
    if (p.waits_for_weights)
        pdl_wait();
    vectors.fill(p, 4 * CONSUMERS + 4);
    CLUSTER_BLOCKS > 1 ? cluster_sync() : __syncthreads();
    pdl_wait();
    pdl_launch_dependents();
    if (warp >= 4 * CONSUMERS) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (threadIdx.x == CONSUMER_THREADS)
            produce(p, memory, (tiles - blockIdx.x + gridDim.x - 1) / gridDim.x);
        __syncwarp();
        if (CLUSTER_BLOCKS > 1)
            cluster_sync();
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        WarpgroupMultiplier multiplier = {memory};
#pragma unroll 1
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
            MlpRows<WarpgroupMultiplier>{p, vectors, multiplier, first_row(tile)}.run(first_row(tile + gridDim.x));
        if (CLUSTER_BLOCKS > 1)
            cluster_sync();
    }
}
