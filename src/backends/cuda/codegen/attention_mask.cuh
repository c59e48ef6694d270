// Adds an attention's bias and mask, its terms, to scores that lie as a matrix instruction leaves them: a thread has
// two neighbouring keys in every eight, for a query and the one eight below. Follows the generated epilogue.
#pragma once

#include "codegen/attention_mask_arguments.h"

using given::FirstTerm, given::SecondTerm, given::TERMS, given::FIRST_LAYOUT, given::SECOND_LAYOUT, given::MASK_TILE,
    given::MASK_TILE_ZERO, given::MASK_TILE_HIDDEN;
constexpr bool HAS_MASK = given::HAS_MASK, HAS_BIAS = TERMS > given::HAS_MASK, MASK_REPLACES = given::MASK_REPLACES,
               CAUSAL = given::CAUSAL;
static_assert(TERMS >= given::HAS_MASK && TERMS <= 1 + given::HAS_MASK, "a bias, a mask, or both");

template <typename T>
INLINE const T *head_of(const attention_operand &operand, int batch, int head) {
    return reinterpret_cast<const T *>(operand.address) + batch * operand.strides[0] + head * operand.strides[1];
}

// A corner of the scores, and how many queries and keys there are in all.
struct ScorePlace {
    int batch, head, query, key, queries, keys;
};

// The most tiles of a mask that `size` positions touch, from a multiple of `size` on.
constexpr int mask_tiles_across(int size) {
    return size % MASK_TILE == 0 ? size / MASK_TILE : MASK_TILE % size == 0 ? 1 : size / MASK_TILE + 2;
}

// MASK_TILE_ZERO or MASK_TILE_HIDDEN if all of these scores' tiles are that, and else 0.
template <int QUERIES, int KEYS>
INLINE int mask_kind(const attention_masks &m, const ScorePlace &at) {
    if (!HAS_MASK)
        return MASK_TILE_ZERO;
    const int32_t *tiles = head_of<int32_t>(m.tiles, at.batch, at.head);
    const uint32_t last_query = min(at.query + QUERIES, at.queries) - 1, last_key = min(at.key + KEYS, at.keys) - 1;
    int kind = ~0;
#pragma unroll
    for (int down = 0; down < mask_tiles_across(QUERIES); down++)
#pragma unroll
        for (int across = 0; across < mask_tiles_across(KEYS); across++)
            kind &= tiles[min(at.query + down * MASK_TILE, last_query) / MASK_TILE * m.tiles.strides[2] +
                          min(at.key + across * MASK_TILE, last_key) / MASK_TILE * m.tiles.strides[3]];
    return kind;
}

// This thread's share of one query's term, for KEYS keys.
template <typename T, int LAYOUT, int KEYS>
struct Term {
    Pack<T, 2> pairs[KEYS / 8];

    // Keys past the last, and all of them if it does not `read`, get zeros.
    INLINE void fetch(const attention_operand &from, const ScorePlace &at, bool reads = true) {
        const int first = at.key + threadIdx.x % 4 * 2, left = reads ? at.keys - first : 0;
        const int64_t step = LAYOUT == KEYS_APART ? from.strides[3] : 1;
        const T *row =
            head_of<T>(from, at.batch, at.head) + min(at.query, at.queries - 1) * from.strides[2] + first * step;
#pragma unroll
        for (int key = 0; key < KEYS; key += 8)
            if constexpr (LAYOUT == KEYS_IN_ALIGNED_PAIRS)
                pairs[key / 8] = load_if(key < left, reinterpret_cast<const Pack<T, 2> *>(row + key));
            else
                pairs[key / 8] = {
                    {load_if(key < left, row + key * step), load_if(key + 1 < left, row + (key + 1) * step)}};
    }

    INLINE float operator[](int i) const {
        return pairs[i / 2].items[i % 2];
    }
};

template <int KEYS>
using FirstTerms = Term<FirstTerm, FIRST_LAYOUT, KEYS>;

// Scales one query's scores, which are every other pair from `scores` on, and adds the terms. The first is fetched
// already.
template <int KEYS, typename First>
INLINE void add_terms(const attention_masks &m, const ScorePlace &at, const First &first, bool reads_mask, float scale,
                      float *scores) {
    if (TERMS == 2 && reads_mask) {
        Term<SecondTerm, SECOND_LAYOUT, KEYS> mask;
        mask.fetch(m.terms[1], at);
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            float &s = scores[i / 2 * 4 + i % 2];
            s = fmaf(s, scale, MASK_REPLACES && mask[i] != 0 ? mask[i] : first[i] + mask[i]);
        }
    } else {
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            float &s = scores[i / 2 * 4 + i % 2];
            s = fmaf(s, scale, first[i]);
        }
    }
}
