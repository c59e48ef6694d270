// One warp's queries in FlashAttention on mma.sync, and the tiles that its team fetches. See flash_attention.cu.
#pragma once

#include "sm80/attention.cuh"

using given::TEAMS, given::ROW_TILES, given::STAGES, given::SPLIT, given::SHARED_BYTES;

constexpr int QUERIES = 16 * ROW_TILES * WARPS / SPLIT, SCORES = ROW_TILES * KEYS / 2;
// Sixteen spare bytes in each row keep matrix loads free of bank conflicts.
constexpr int HEAD_PITCH = 2 * SPLIT * HEAD + 16, VALUE_PITCH = 2 * SPLIT * VALUE + 16;
constexpr int STAGE_BYTES = KEYS * (HEAD_PITCH + VALUE_PITCH);
static_assert(WARPS % SPLIT == 0 && (SPLIT == 1 || TEAMS == 1), "split warps meet at barriers that teams would use");

constexpr int W = VALUE % 32 ? 2 : 8, GROUPS = VALUE / (4 * W);

INLINE void team_sync() {
    if (WARPS == 1)
        __syncwarp();
    else
        asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / (32 * WARPS)), "n"(32 * WARPS) : "memory");
}

// A tile is loaded in pieces of eight columns. Each thread keeps to one column, unless there are more of those than
// threads across.
template <int COLUMNS>
constexpr int ACROSS = COLUMNS > 128  ? 32
                       : COLUMNS > 64 ? 16
                       : COLUMNS > 32 ? 8
                                      : 4;

// Where this thread's first piece lies in a tile.
template <int COLUMNS>
INLINE int64_t first_piece(int64_t row_stride) {
    return threadIdx.x % (32 * WARPS) / ACROSS<COLUMNS> * row_stride + threadIdx.x % ACROSS<COLUMNS> * 8;
}

// `from` is that piece. Rows and columns past the tensor's end become zeros.
template <int ROWS, int COLUMNS, int PITCH>
INLINE void load_pieces(uint32_t to, const Element *from, int64_t row_stride, int rows, int columns) {
    constexpr int THREADS = 32 * WARPS, DOWN = THREADS / ACROSS<COLUMNS>;
    const int first_row = threadIdx.x % THREADS / ACROSS<COLUMNS>;
#pragma unroll
    for (int base = 0; base < COLUMNS; base += 8 * ACROSS<COLUMNS>) {
        const int column = base + threadIdx.x % ACROSS<COLUMNS> * 8, limit = column < columns ? rows : 0;
        const Element *next = from + base;
#pragma unroll
        for (int row = first_row; row - first_row < ROWS; row += DOWN, next += DOWN * row_stride)
            if ((COLUMNS / 8 % ACROSS<COLUMNS> == 0 || column < COLUMNS) && (ROWS % DOWN == 0 || row < ROWS))
                cp_async(to + row * PITCH + 2 * column, next, row < limit);
    }
}

template <int ROWS, int COLUMNS, int PITCH>
INLINE void load_tile(uint32_t to, const Element *from, int64_t row_stride, int rows, int columns) {
    load_pieces<ROWS, COLUMNS, PITCH>(to, from + first_piece<COLUMNS>(row_stride), row_stride, rows, columns);
}

struct Rows {
    float acc[ROW_TILES][VALUE / 2] = {};
    float highest[ROW_TILES][2], total[ROW_TILES][2] = {};
    float scores[ROW_TILES][KEYS / 2];

    Loaded<W> loaded[ROW_TILES][2][GROUPS];
    uint32_t held_queries[HEAD / 16][ROW_TILES][4]; // from one stage to the next, if SPLIT > 1
    FirstTerms<KEYS> terms[2 * ROW_TILES];

    INLINE Rows() {
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++)
            highest[i / 2][i % 2] = MINUS_INFINITY;
    }

    // `at` has this thread's first query.
    INLINE void fetch_terms(const attention_arguments &p, ScorePlace at, bool reads) {
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++, at.query += 8)
            terms[i].fetch(p.masks.terms[0], at, reads);
    }

    static INLINE int key_of(int i) {
        return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    }

    INLINE void hold_queries(const attention_arguments &p, const Element *of_head, int first_query, int first_column) {
#pragma unroll
        for (int i = 0; i < HEAD / 4 * ROW_TILES; i++) {
            const int d = i / (4 * ROW_TILES), t = i / 4 % ROW_TILES;
            const int query = first_query + 16 * t + i % 2 * 8, column = first_column + 16 * d + key_of(i & 2);
            held_queries[d][t][i % 4] = load_if(query < p.queries && column < p.head_size,
                                                (const uint32_t *)(of_head + query * p.q.strides[2] + column));
        }
    }

    // Every warp adds in the same order, and so gets the same scores. The team's next barrier frees the memory.
    INLINE void add_split_scores(Pack<float, 4> (*parts)[SCORES / 4][32]) {
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        float *all = &scores[0][0];
#pragma unroll
        for (int i = 0; i < SCORES; i += 4)
            parts[warp][i / 4][lane] = {{all[i], all[i + 1], all[i + 2], all[i + 3]}};
        asm volatile("bar.sync %0, %1;" ::"r"(2 + warp / SPLIT), "n"(32 * SPLIT) : "memory");
#pragma unroll
        for (int i = 0; i < SCORES / 4 * SPLIT; i++) {
            const Pack<float, 4> part = parts[warp - warp % SPLIT + i % SPLIT][i / SPLIT][lane];
#pragma unroll
            for (int k = 0; k < 4; k++)
                all[i / SPLIT * 4 + k] = part.items[k] + (i % SPLIT ? all[i / SPLIT * 4 + k] : -0.0f);
        }
    }

    INLINE void score(uint32_t queries, uint32_t keys) {
#pragma unroll
        for (int i = 0; i < ROW_TILES * KEYS / 2; i++)
            scores[i / (KEYS / 2)][i % (KEYS / 2)] = 0;
        add_products(queries, keys);
    }

    INLINE void add_products(uint32_t queries, uint32_t keys) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int d = 0; d < HEAD; d += 16) {
            uint32_t(&q)[ROW_TILES][4] = held_queries[d / 16], k[4];
#pragma unroll
            for (int t = 0; SPLIT == 1 && t < ROW_TILES; t++)
                ldmatrix_x4<false>(q[t], queries + (16 * t + lane % 16) * HEAD_PITCH + 2 * d + lane / 16 * 16);
#pragma unroll
            for (int key = 0; key < KEYS; key += 16) {
                ldmatrix_x4<false>(k, keys + (key + lane / 16 * 8 + lane % 8) * HEAD_PITCH + 2 * d + (lane & 8) * 2);
#pragma unroll
                for (int t = 0; t < ROW_TILES; t++) {
                    mma(&scores[t][key / 2], q[t], k);
                    mma(&scores[t][key / 2 + 4], q[t], k + 2);
                }
            }
        }
    }

    template <int FIRST, int END>
    static INLINE void hide(float *mine, int visible) {
#pragma unroll
        for (int i = FIRST; i < END; i++)
            if (key_of(i) >= visible)
                mine[i / 2 * 4 + i % 2] = MINUS_INFINITY;
    }

    // Turns one row's scores into weights against the highest so far, and rescales what came before. With a bias the
    // change of base comes after the subtraction, since the lowest float is a common mask and must stay finite.
    INLINE void weigh_row(const attention_arguments &p, int t, int half, int query, int first_key) {
        constexpr float AFTER = TERMS ? LOG2_E : 1.0f;
        const int visible = (CAUSAL ? min(p.keys, query + p.masks.causal_offset + 1) : p.keys) - first_key;
        float *mine = &scores[t][2 * half], top = highest[t][half];
#pragma unroll
        for (int i = 0; !TERMS && i < KEYS / 4; i++)
            mine[i / 2 * 4 + i % 2] *= p.scale * LOG2_E;
        // Of the last sixteen keys some are often past the end; earlier ones seldom are.
        if (visible < KEYS - 16)
            hide<0, KEYS / 4 - 4>(mine, visible);
        hide<KEYS / 4 - 4, KEYS / 4>(mine, visible);
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++)
            top = fmaxf(top, mine[i / 2 * 4 + i % 2]);
        top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
        top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
        const float base = top == MINUS_INFINITY ? 0 : top, kept = fast_exp2((highest[t][half] - base) * AFTER);
        highest[t][half] = top;
        total[t][half] *= kept;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            float &s = mine[i / 2 * 4 + i % 2];
            s = fast_exp2((s - base) * AFTER);
            total[t][half] += s;
        }
#pragma unroll
        for (int i = 0; i < VALUE / 4; i++)
            acc[t][i / 2 * 4 + 2 * half + i % 2] *= kept;
    }

    INLINE void weigh(const attention_arguments &p, const ScorePlace &at, bool reads_mask) {
        ScorePlace row = at;
#pragma unroll
        for (int i = 0; TERMS && i < 2 * ROW_TILES; i++, row.query += 8)
            add_terms<KEYS>(p.masks, row, terms[i], reads_mask, p.scale, &scores[i / 2][i % 2 * 2]);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++)
            weigh_row(p, i / 2, i % 2, at.query + 8 * i, at.key);
    }

    // Of sixteen keys, as the left operand of a product.
    INLINE void pack_weights(int t, int key, uint32_t (&weights)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++)
            weights[i] = Element::pack(scores[t][key / 2 + 2 * i], scores[t][key / 2 + 2 * i + 1]);
    }

    INLINE void mix(uint32_t values) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
            uint32_t weights[ROW_TILES][4], v[4];
#pragma unroll
            for (int t = 0; t < ROW_TILES; t++)
                pack_weights(t, key, weights[t]);
#pragma unroll
            for (int d = 0; d < VALUE; d += 16) {
                ldmatrix_x4<true>(v, values + (key + lane % 16) * VALUE_PITCH + 2 * d + lane / 16 * 16);
#pragma unroll
                for (int t = 0; t < ROW_TILES; t++) {
                    mma(&acc[t][d / 2], weights[t], v);
                    mma(&acc[t][d / 2 + 4], weights[t], v + 2);
                }
            }
        }
    }

    // Starts the epilogue's loads.
    INLINE void load(const attention_arguments &p, int t, int half, const Row &row, int first_column) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            loaded[t][half][group] =
                epilogue_load<W>(p.epilogue, row, first_column + (4 * group + threadIdx.x % 4) * W);
    }

    INLINE void finish(const attention_arguments &p, int t, int half, const Row &row, bool inside, int first_column) {
        const int column = first_column + threadIdx.x % 4 * W;
        float sum = total[t][half];
        sum += __shfl_xor_sync(~0u, sum, 1);
        sum += __shfl_xor_sync(~0u, sum, 2);
        const float scale = sum == 0 && p.zero_masked ? 0 : fast_reciprocal(sum);
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            float values[W];
            take_columns<W>(acc[t], group * W / 2, half, values);
#pragma unroll
            for (int i = 0; i < W; i++)
                values[i] *= scale;
            if constexpr (W == 8)
                gather_eight(values);
            int at = column + group * 4 * W;
            epilogue_store<W>(p.epilogue, row, inside, at, epilogue_columns<W>(p.epilogue, at), loaded[t][half][group],
                              values, values);
        }
    }
};
