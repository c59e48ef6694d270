// Attention over a large batch of short sequences that share one bias, as the windows of an image do.
//
// Layout: as flash_attention.cu.
// Tiling: one block to each multiprocessor. A block keeps to one head and one tile of queries, whose bias it holds in
// shared memory, in the order in which its threads read it. Each of its TEAMS teams goes through every so many windows,
// and fetches the next window's first keys while it works on this one's last.
#include "sm80/attention_rows.cuh"

constexpr int QUERY_BYTES = QUERIES * HEAD_PITCH, TEAM_BYTES = 2 * (QUERY_BYTES + STAGE_BYTES);
static_assert(SPLIT == 1 && STAGES == 2 && HAS_BIAS && !CAUSAL && TEAMS * TEAM_BYTES < SHARED_BYTES);
static_assert(TEAMS < 16, "a named barrier for each team");

// The bias of one tile of keys, for one warp.
struct HeldBias {
    static constexpr int PIECES = KEYS / 16;
    Pack<Pack<FirstTerm, 2>, 2> pieces[2 * ROW_TILES][PIECES][32];

    INLINE void put(const Rows &rows) {
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES * PIECES; i++) {
            const Pack<FirstTerm, 2> *pairs = rows.terms[i / PIECES].pairs + i % PIECES * 2;
            pieces[i / PIECES][i % PIECES][threadIdx.x % 32] = {{pairs[0], pairs[1]}};
        }
    }

    INLINE void get(Rows &rows) const {
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES * PIECES; i++) {
            const auto piece = pieces[i / PIECES][i % PIECES][threadIdx.x % 32];
            rows.terms[i / PIECES].pairs[i % PIECES * 2] = piece.items[0];
            rows.terms[i / PIECES].pairs[i % PIECES * 2 + 1] = piece.items[1];
        }
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS * TEAMS, 1)
    sm80_window_attention(const __grid_constant__ attention_arguments p) {
    extern __shared__ __align__(16) uint8_t dynamic_shared[];
    const int team = threadIdx.x / (32 * WARPS), warp = threadIdx.x / 32 % WARPS;
    const uint32_t queries = (uint32_t)__cvta_generic_to_shared(dynamic_shared) + team * TEAM_BYTES;
    const uint32_t stages = queries + 2 * QUERY_BYTES;
    HeldBias *const held = reinterpret_cast<HeldBias *>(dynamic_shared + TEAMS * TEAM_BYTES) + warp;
    uint32_t block = blockIdx.x;
    const int first_query = take_remainder(block, p.query_tiles) * QUERIES;
    uint32_t key_head = take_remainder(block, p.heads);
    const int head = key_head, warp_query = first_query + warp * 16 * ROW_TILES;
    const int my_query = warp_query + threadIdx.x % 32 / 4;
    take_remainder(key_head, p.heads_per_key);
    pdl_wait();
    pdl_launch_dependents();

    auto fetch = [&](int window, int first, int stage, int slot) {
        if (window < p.windows) {
            if (first == 0)
                load_queries(p, queries + slot * QUERY_BYTES, window, head, first_query);
            load_keys(p, stages + stage * STAGE_BYTES, window, key_head, first, 0);
        }
        cp_async_commit();
    };
    int window = block * TEAMS + team;
    fetch(window, 0, 0, 0);
    for (int tile = team; tile * KEYS < p.keys; tile += TEAMS) {
        Rows rows;
        rows.fetch_terms(p, {0, head, my_query, tile * KEYS, p.queries, p.keys}, true);
        held[tile * WARPS].put(rows);
    }
    __syncthreads();

    for (int stage = 0, slot = 0; window < p.windows; window += p.window_step, slot ^= 1) {
        Rows rows;
        for (int first = 0; first < p.keys; first += KEYS, stage ^= 1) {
            const int kind =
                mask_kind<16 * ROW_TILES, KEYS>(p.masks, {window, head, warp_query, first, p.queries, p.keys});
            const bool last = first + KEYS >= p.keys;
            cp_async_wait<0>();
            team_sync();
            fetch(last ? window + p.window_step : window, last ? 0 : first + KEYS, stage ^ 1, slot ^ 1);
            rows.score(queries + slot * QUERY_BYTES + warp * 16 * ROW_TILES * HEAD_PITCH, stages + stage * STAGE_BYTES);
            held[first / KEYS * WARPS].get(rows);
            rows.weigh(p, {window, head, my_query, first, p.queries, p.keys}, kind != MASK_TILE_ZERO);
            rows.mix(stages + stage * STAGE_BYTES + KEYS * HEAD_PITCH);
        }
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
            const Row row = epilogue_row(p.epilogue, window, head, min(my_query + 8 * i, p.queries - 1));
            rows.load(p, i / 2, i % 2, row, 0);
            rows.finish(p, i / 2, i % 2, row, my_query + 8 * i < p.queries, 0);
        }
    }
}
