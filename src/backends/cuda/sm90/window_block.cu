// [A norm], the projection to Q, K and V, and attention within windows of up to 64 tokens, which share a bias.
//
// Layout: as mlp.cu, with weights and bias from window_pack.cu. Heads are 32 wide.
// Tiling: as panel_stream.cuh, with a panel for each head. A warpgroup takes one window at a time, and keeps its
// normalised rows in registers. A head's queries stay there too, and its keys and values pass through shared memory.
#include "sm90/panel_stream.cuh"

#include "codegen/attention_mask.cuh"
#include "sm90/window_block_arguments.h"

using Multiplier = StreamMultiplier<KeptInRegisters<2>>;
using Arguments = window_block_arguments;

constexpr int HEADS = CYCLE, KEYS = WINDOW_TOKENS;
// A swizzled row for each token: its values, then its keys. A warpgroup uses two tiles in turn.
constexpr int TILE_BYTES = KEYS * ROW_BYTES, TILES_BYTES = 2 * CONSUMERS * TILE_BYTES;
constexpr int HEAD_BIAS_BYTES = KEYS * KEYS * sizeof(FirstTerm), BIAS_BYTES = HEADS * HEAD_BIAS_BYTES;

static_assert(HAS_BIAS && !CAUSAL && WINDOW_HEAD == GROUP && 4 * WINDOW_HEAD == ROW_BYTES && KEYS == WGMMA_ROWS);
static_assert(!Head::PRESENT && !Down::PRESENT && !Up::GATED && !Up::LOADS && same_type<Up::Stored, Element>);
static_assert(STAGE_BYTES == 6 * WINDOW_HEAD * UP_TERMS);
static_assert(SWIZZLE_BYTES + STREAM_BYTES + TILES_BYTES + BIAS_BYTES + MlpVectors::BYTES <= SHARED_BYTES);

INLINE uint32_t bias_address() {
    return StreamMemory().rest() + TILES_BYTES;
}

// This thread's share of one query's bias.
struct QueryBias {
    Eight<FirstTerm> eights[2];

    INLINE QueryBias(int head, int row) {
        constexpr int PIECES = sizeof(FirstTerm) / 2; // of an eight
        const uint32_t first = bias_address() + head * HEAD_BIAS_BYTES + threadIdx.x % WARPGROUP * 16;
#pragma unroll
        for (int i = 0; i < 2; i++)
            eights[i] = eights[i].load_shared(first + (2 * row + i) * PIECES * WARPGROUP * 16, WARPGROUP * 16);
    }
    INLINE float operator[](int i) const {
        return eights[i / 8][i % 8];
    }
};

// Turns one query's scores, which are every other pair, into weights, and returns their sum.
INLINE float weigh(float *scores) {
    const auto score = [&](int i) -> float & { return scores[i / 2 * 4 + i % 2]; };
    float tops[] = {score(0), score(1)}, sums[] = {ADDS_NOTHING, ADDS_NOTHING};
#pragma unroll
    for (int i = 2; i < KEYS / 4; i++)
        tops[i % 2] = fmaxf(tops[i % 2], score(i));
    float top = fmaxf(tops[0], tops[1]);
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
    const float base = top == MINUS_INFINITY ? 0 : top;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++)
        sums[i % 2] += score(i) = fast_exp(score(i) - base);
    return sums[0] + sums[1];
}

struct Window {
    const Arguments &p;
    const MlpVectors &vectors;
    Multiplier &multiplier;
    const int warp, window; // the warp's number in the block, and a window that exists
    const bool stores;

    INLINE int token(int row) const {
        return warp % 4 * 16 + 8 * row + threadIdx.x % 32 / 4;
    }

    INLINE void project(int head, Operand<1, UP_TERMS> &input, const uint32_t (&rows)[2], uint32_t tile,
                        Operand<1, WINDOW_HEAD> &queries) const {
        const RowProgram<Up, 2> up = {p.projection.up, rows};
        const int lane = threadIdx.x % 32;
        Sums<1, 3 * WINDOW_HEAD> sums;
        multiplier.start(sums, input, false);
        multiplier.finish();
        multiplier.settle(sums);
#pragma unroll
        for (int which = 2; which >= 0; which--) {
            ProgramInputs in[8];
            vectors.up.load(own_column(p.columns.first[which] + head * p.columns.step[which]), in);
#pragma unroll
            for (int r = 0; r < 2; r++) {
#pragma unroll
                for (int i = 0; i < 8; i++)
                    in[i].value = sums.at(r, which, i);
                const Eight<Element> result = up.apply(r, 0, {}, in);
                if (which == 0)
                    queries.put(r, 0, result);
                else
                    stmatrix_x4(tile + (warp % 4 * 16 + 8 * r + lane % 8) * ROW_BYTES +
                                    ((which % 2 * 4 + lane / 8) ^ lane % 8) * 16,
                                result.words.items);
            }
        }
        fence_proxy_async();
        named_barrier_sync(1 + warp / 4, WARPGROUP);
    }

    INLINE void score(uint32_t tile, Operand<1, WINDOW_HEAD> &queries, Sums<1, KEYS> &scores) const {
        multiplier.settle(queries);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < WINDOW_HEAD; k += 16)
            wgmma_rs_rows<KEYS>(scores.acc[0], queries.fragments[0][k / 16],
                                descriptor_at(swizzled_descriptor(tile), 2 * (WINDOW_HEAD + k)), k);
        wgmma_commit();
    }

    INLINE void mix(uint32_t tile, const Sums<1, KEYS> &weights, Operand<1, KEYS> &packed,
                    Sums<1, WINDOW_HEAD> &mixed) const {
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++)
            packed.fragments[0][i / 4][i % 4] = Element::pack(weights.acc[0][2 * i], weights.acc[0][2 * i + 1]);
        multiplier.settle(packed);
        multiplier.settle(mixed);
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < KEYS; key += 16)
            wgmma_rs<WINDOW_HEAD>(mixed.acc[0], packed.fragments[0][key / 16],
                                  descriptor_at(transposed_descriptor(tile, TILE_BYTES), key * ROW_BYTES));
        wgmma_commit();
    }

    INLINE void attend(int head, uint32_t tile, Operand<1, WINDOW_HEAD> &queries, bool reads_mask) const {
        Sums<1, KEYS> scores;
        score(tile, queries, scores);
        const QueryBias biases[] = {{head, 0}, {head, 1}};
        wgmma_wait<0>();
        multiplier.settle(scores);
        const auto add = [&](bool with_mask) {
#pragma unroll
            for (int r = 0; r < 2; r++)
                add_terms<KEYS>(p.masks, {window, head, token(r), 0, p.tokens, p.tokens}, biases[r], with_mask, p.scale,
                                scores.acc[0] + 2 * r);
        };
        reads_mask ? add(true) : add(false);
        float totals[] = {weigh(scores.acc[0]), weigh(scores.acc[0] + 2)};
        Operand<1, KEYS> packed;
        Sums<1, WINDOW_HEAD> mixed = {};
        mix(tile, scores, packed, mixed);

        const int column = own_column(0);
        const Columns<8> columns = epilogue_columns<8>(p.epilogue, column);
        Row places[2];
        Loaded<8> loaded[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            places[r] = epilogue_row(p.epilogue, window, head, min(token(r), p.tokens - 1));
            loaded[r] = epilogue_load<8>(p.epilogue, places[r], column);
            totals[r] += __shfl_xor_sync(~0u, totals[r], 1);
            totals[r] += __shfl_xor_sync(~0u, totals[r], 2);
        }
        wgmma_wait<0>();
        multiplier.settle(mixed);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float scale = totals[r] == 0 && p.zero_masked ? 0 : fast_reciprocal(totals[r]);
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                values[i] = mixed.at(r, 0, i) * scale;
            epilogue_store<8>(p.epilogue, places[r], stores && token(r) < p.tokens, column, columns, loaded[r], values,
                              values);
        }
    }

    // Tokens past the last repeat it. `side` is the tile to use next.
    INLINE void run(int next_window, uint32_t &side) const {
        MlpRows<Multiplier> rows = {p.projection, vectors, multiplier};
#pragma unroll
        for (int r = 0; r < 2; r++)
            rows.rows[r] = window * p.tokens + min(token(r), p.tokens - 1);
        Operand<1, UP_TERMS> input;
        rows.load_input(input);
        if (next_window < p.windows)
            rows.prefetch(p.projection, next_window * p.tokens + warp % 4 * 16);
        mbarrier_wait(StreamMemory().spare_barrier(), 0);
#pragma unroll 1
        for (int head = 0; head < HEADS; head++, side ^= 1) {
            const uint32_t tile = StreamMemory().rest() + (warp / 4 * 2 + side) * TILE_BYTES;
            const int kind = mask_kind<KEYS, KEYS>(p.masks, {window, head, 0, 0, p.tokens, p.tokens});
            Operand<1, WINDOW_HEAD> queries;
            project(head, input, rows.rows, tile, queries);
            attend(head, tile, queries, kind != MASK_TILE_ZERO);
        }
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1) sm90_window_block(const __grid_constant__ Arguments p) {
    const MlpVectors vectors(bias_address() + BIAS_BYTES);
    const int tiles = stream_tiles(p.windows, CONSUMERS), warp = warp_index();
    const auto produce = [&](int cycles) {
        const uint64_t packed = p.projection.weights.packed;
        bulk_load(bias_address(), packed + HEADS * STAGE_BYTES, BIAS_BYTES, StreamMemory().spare_barrier());
        stream_panels(packed, cycles, [](int) { return STAGE_BYTES; });
    };
    run_stream(p.projection, vectors, tiles, produce, [&](Turns turns) {
        Multiplier multiplier = {turns};
        uint32_t side = 0;
#pragma unroll 1
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const int window = tile * CONSUMERS + warp / 4;
            Window{p, vectors, multiplier, warp, min(window, p.windows - 1), window < p.windows}.run(
                window + gridDim.x * CONSUMERS, side);
        }
    });
}
