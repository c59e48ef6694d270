// A thin MLP (codegen/mlp.cuh) on wgmma, for weights that need not fit in shared memory.
//
// Layout: 16-bit rows aligned to 16 bytes, and weights from mlp_pack.cu. Accumulators are fp32.
// Tiling: as panel_stream.cuh. Each warpgroup takes 64 rows at a time.
#include "sm90/panel_stream.cuh"

constexpr int BLOCK_ROWS = CONSUMERS * WGMMA_ROWS;
constexpr int KEPT_BYTES = Down::KEEPS * BLOCK_ROWS * DOWN_COLUMNS * sizeof(Head::Stored);

static_assert(PANEL == CHUNK && CYCLE == PANELS && STAGE_BYTES == PANEL_BYTES_MAX && STAGES >= ROUND_PANELS);
static_assert(SWIZZLE_BYTES + STREAM_BYTES + KEPT_BYTES + MlpVectors::BYTES <= SHARED_BYTES);

// The head's result, in shared memory that is the thread's own.
struct KeptInShared {
    static constexpr int PITCH = 16 * CONSUMER_THREADS, PIECES = sizeof(Head::Stored) / 2;

    static INLINE uint32_t address(int row, int group) {
        return StreamMemory().rest() + (2 * group + row) * PIECES * PITCH + threadIdx.x * 16;
    }
    INLINE void put(int row, int group, const Eight<Head::Stored> &eight) {
        eight.store_shared(address(row, group), PITCH);
    }
    INLINE Eight<Head::Stored> get(int row, int group) const {
        return Eight<Head::Stored>::load_shared(address(row, group), PITCH);
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) sm90_mlp(const __grid_constant__ mlp_arguments p) {
    const MlpVectors vectors(StreamMemory().rest() + KEPT_BYTES);
    const int tiles = stream_tiles(p.rows, BLOCK_ROWS), warp = warp_index();
    const auto first_row = [&](int tile) {
        return tile >= tiles ? -1 : (p.backwards ? tiles - 1 - tile : tile) * BLOCK_ROWS + 16 * warp;
    };
    const auto produce = [&](int cycles) {
        stream_panels(p.weights.packed, cycles, [&](int index) { return panel_of(p.weights, index).bytes(); });
    };
    run_stream(p, vectors, tiles, produce, [&](Turns turns) {
        StreamMultiplier<KeptInShared> multiplier = {turns};
#pragma unroll 1
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
            MlpRows<decltype(multiplier)>{p, vectors, multiplier, first_row(tile)}.run(first_row(tile + gridDim.x));
    });
}
