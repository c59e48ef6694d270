// A thin MLP (codegen/mlp.cuh) on mma.sync, with all its weights in shared memory.
//
// Layout: 16-bit rows and weights, aligned to 16 bytes. Accumulators are fp32.
// Tiling: one block for each multiprocessor. Its WARPS warps share only the weights, and each takes TILES times 16 rows
// at a time. Weights lie as the fragments that a warp reads: 16 bytes for each lane, for 8 columns and 32 terms.
#include "codegen/mlp.cuh"
#include "sm80/mma.cuh"

using given::WARPS, given::PREFETCHES, given::SHARED_BYTES;

constexpr int WEIGHT_BYTES = 2 * (HEAD_TERMS * HEAD_COLUMNS + HIDDEN * (HALVES * UP_TERMS + DOWN_COLUMNS));
static_assert(WEIGHT_BYTES + MlpVectors::BYTES <= SHARED_BYTES);

struct WarpMultiplier {
    static constexpr int TILES = given::TILES, LOADS_AHEAD = HEAD_COLUMNS ? HEAD_COLUMNS : PANEL;
    using Kept = KeptInRegisters<2 * TILES>;
    uint32_t next; // the lane's first fragment of the next panel

    template <int COLUMNS, int TERMS>
    INLINE void start(Sums<TILES, COLUMNS> &sums, const Operand<TILES, TERMS> &rows, bool adds) {
        if (!adds)
            sums = {};
#pragma unroll
        for (int group = 0; group < TERMS / GROUP; group++)
#pragma unroll
            for (int eight = 0; eight < COLUMNS / 8; eight++, next += 32 * 16) {
                const Pack<uint32_t, 4> weights = shared_load_words(next);
#pragma unroll
                for (int i = 0; i < 2 * TILES; i++)
                    mma(sums.acc[i % TILES] + 4 * eight, rows.fragments[i % TILES][2 * group + i / TILES],
                        weights.items + i / TILES * 2);
            }
    }
    INLINE void finish() {}
    template <int COLUMNS>
    INLINE void settle(Sums<TILES, COLUMNS> &) {}
};

INLINE void load_weights(const mlp_matrices &p, uint32_t to) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int index = 0; index < PANELS; index++) {
        const Panel panel = panel_of(p, index);
        for (int i = threadIdx.x / 32; i < panel.bytes() / 512; i += WARPS) {
            const int column = column_at_place(i % (panel.columns / 8) * 8 + lane / 4);
            const int term = own_column(i / (panel.columns / 8));
            cp_async(to + i * 512 + lane * 16, panel.at(column, term), panel.has(column, term));
        }
        to += panel.bytes();
    }
    cp_async_commit();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) sm80_mlp(const __grid_constant__ mlp_arguments p) {
    extern __shared__ __align__(16) uint8_t dynamic_shared[];
    constexpr int WARP_ROWS = 16 * WarpMultiplier::TILES;
    const uint32_t weights = (uint32_t)__cvta_generic_to_shared(dynamic_shared);
    const MlpVectors vectors(weights + WEIGHT_BYTES);
    const int tiles = (p.rows + WARP_ROWS - 1) / WARP_ROWS, step = gridDim.x * WARPS;
    const auto first_row = [&](int tile) {
        return tile >= tiles ? -1 : (p.backwards ? tiles - 1 - tile : tile) * WARP_ROWS;
    };
    int tile = threadIdx.x / 32 * gridDim.x + blockIdx.x;
    if (p.waits_for_weights)
        pdl_wait();
    load_weights(p.weights, weights);
    if (p.waits_for_weights && tile < tiles)
        MlpRows<WarpMultiplier>::prefetch(p, first_row(tile));
    vectors.fill(p, WARPS);
    cp_async_wait<0>();
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();
    for (; tile < tiles; tile += step) {
        WarpMultiplier multiplier = {weights + threadIdx.x % 32 * 16};
        MlpRows<WarpMultiplier>{p, vectors, multiplier, first_row(tile)}.run(PREFETCHES ? first_row(tile + step) : -1);
    }
}
