// FlashAttention with heads of up to 128, with TMA and wgmma. Its scores never leave the registers.
//
// Layout: 16-bit q, k and v with rows aligned to 16 bytes. TMA pads them with zeros, to HEAD (a multiple of
// 16) and VALUE (of 8). Scores, softmax and accumulators are fp32.
// Tiling: one block to each multiprocessor. In each item of work, WORKERS warpgroups take 64 queries each through the
// keys, KEYS at a time, and share the fetches. Each alternates between the tensor cores and the exponentials, which
// take about as long, so that the others keep both busy. Items that leave some workers idle come last.
// Masks: tiles of keys that are hidden from a whole item are never fetched. A bias, and a tile of the mask that is not
// all zeros, are read straight into registers.
#include "codegen/attention_mask.cuh"
#include "sm90/attention_store.cuh"
#include "sm90/flash_attention_arguments.h"

using given::Element, given::HEAD, given::VALUE, given::WORKERS, given::KEYS, given::STAGES, given::REGISTERS,
    given::SHARED_BYTES;
constexpr int PRODUCER_REGISTERS = 32;

constexpr int QUERIES = 64; // for each worker
constexpr int Q_CHUNKS = (HEAD + CHUNK - 1) / CHUNK, V_CHUNKS = (VALUE + CHUNK - 1) / CHUNK;
constexpr int Q_CHUNK_BYTES = WORKERS * QUERIES * ROW_BYTES, Q_BYTES = Q_CHUNKS * Q_CHUNK_BYTES;
// Keys and values take turns in one ring of STAGES stages.
constexpr int KEY_CHUNK_BYTES = KEYS * ROW_BYTES;
constexpr int STAGE_BYTES = (Q_CHUNKS > V_CHUNKS ? Q_CHUNKS : V_CHUNKS) * KEY_CHUNK_BYTES;
constexpr int ACCUMULATORS = round_up(VALUE, 32) / 2;

// Offsets in shared memory.
constexpr int Q_AT = 0, STAGES_AT = Q_AT + 2 * Q_BYTES;
constexpr int FULL = STAGES_AT + STAGES * STAGE_BYTES, EMPTY = FULL + 8 * STAGES;
constexpr int Q_FULL = EMPTY + 8 * STAGES, Q_EMPTY = Q_FULL + 16, NOTES = Q_EMPTY + 16;

static_assert(HEAD % 16 == 0 && KEYS % 16 == 0 && VALUE % 8 == 0, "the shapes that wgmma takes");
static_assert(WARPGROUP * (WORKERS * REGISTERS + PRODUCER_REGISTERS) <= 1 << 16, "a multiprocessor's registers");
static_assert(SWIZZLE_BYTES + NOTES + 4 * STAGES <= SHARED_BYTES);
static_assert(!HAS_MASK || KEYS % MASK_TILE == 0);

// With a mask, the producer leaves a note beside each stage of keys: their first, and in its low bits whether they are
// the item's last, and which workers must read the mask.
constexpr uint32_t NOTE_LAST = 1, NOTE_READS_MASK = 2, NOTE_KEY = ~(uint32_t)(MASK_TILE - 1);
static_assert(NOTE_READS_MASK << WORKERS <= MASK_TILE);

struct Work {
    int first_query, head, batch;

    INLINE bool exists() const {
        return !(CAUSAL || HAS_MASK) || first_query >= 0;
    }

    // One past the last key that a causal mask leaves it, but at least one key.
    INLINE int key_end(const flash_attention_arguments &p) const {
        return CAUSAL ? min(p.keys, max(first_query + WORKERS * QUERIES + p.masks.causal_offset, 1)) : p.keys;
    }
};

// Under a causal mask an item's work grows with its tile of queries. So a block takes a late tile of one head and then
// the matching early tile of the next, which keeps few heads in L2 at a time. The last heads' tiles are dealt out from
// the latest down, back and forth across the blocks.
INLINE Work find_uneven_work(const flash_attention_arguments &p, uint32_t item) {
    const uint32_t tiles = p.query_tiles.size, round = item / gridDim.x;
    uint32_t head, tile;
    if (item < p.paired_items) {
        uint32_t pair = round / 2 * gridDim.x + blockIdx.x;
        const uint32_t place = take_remainder(pair, p.query_tiles);
        head = 2 * pair + round % 2;
        tile = round % 2 ? place : tiles - 1 - place;
    } else {
        uint32_t rank = item - p.paired_items + (round % 2 ? gridDim.x - 1 - 2 * blockIdx.x : 0);
        head = p.first_tail_head + take_remainder(rank, p.tail_heads);
        tile = tiles - 1 - rank;
        if (rank >= tiles || head / 2 * tiles + (head % 2 ? tile : rank) < p.paired_items / 2)
            return {-1};
    }
    const int own_head = take_remainder(head, p.heads);
    return {(int)tile * WORKERS * QUERIES, own_head, (int)head};
}

INLINE Work find_work(const flash_attention_arguments &p, uint32_t item) {
    if (CAUSAL || HAS_MASK)
        return find_uneven_work(p, item);
    int tile = p.whole_tiles;
    if (item < p.whole_items)
        tile = take_remainder(item, p.query_tiles);
    else
        item -= p.whole_items;
    const int head = take_remainder(item, p.heads);
    return {tile * WORKERS * QUERIES, head, (int)item};
}

template <int CHUNKS, int CHUNK_BYTES>
INLINE void fetch(const tensor_map &map, int row, int head, int batch, uint32_t to, uint32_t full) {
    mbarrier_expect_tx(full, CHUNKS * CHUNK_BYTES);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
        tma_load(to + chunk * CHUNK_BYTES, map, full, chunk * CHUNK, row, head, batch);
}

template <int CHUNKS>
INLINE void fetch_stage(const tensor_map &map, int key, int head, int batch, uint32_t shared, Ring<STAGES> &ring,
                        uint32_t note = 0) {
    mbarrier_wait(shared + EMPTY + 8 * ring.stage, ring.parity ^ 1);
    if (HAS_MASK)
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(shared + NOTES + 4 * ring.stage), "r"(note) : "memory");
    fetch<CHUNKS, KEY_CHUNK_BYTES>(map, key, head, batch, shared + STAGES_AT + ring.stage * STAGE_BYTES,
                                   shared + FULL + 8 * ring.stage);
    ring.advance();
}

// The note for the first tile of keys from `key` on that some worker sees; if there is none, for one past `end`.
INLINE uint32_t next_seen(const flash_attention_arguments &p, const Work &work, int key, int end) {
    for (; key < end; key += KEYS) {
        uint32_t note = key, hidden = MASK_TILE_HIDDEN;
#pragma unroll
        for (int worker = 0; worker < WORKERS; worker++) {
            const int kind = mask_kind<QUERIES, KEYS>(
                p.masks, {work.batch, work.head, work.first_query + worker * QUERIES, key, p.queries, p.keys});
            hidden &= kind;
            note |= kind == MASK_TILE_ZERO ? 0 : NOTE_READS_MASK << worker;
        }
        if (!hidden)
            return note;
    }
    return key;
}

// An item that sees no key at all still takes the first tile, which its mask then hides.
INLINE void produce_seen(const flash_attention_arguments &p, const Work &work, int key_head, uint32_t shared,
                         Ring<STAGES> &ring) {
    const int end = work.key_end(p);
    uint32_t note = next_seen(p, work, 0, end);
    if ((note & NOTE_KEY) >= end)
        note = ~NOTE_KEY & ~NOTE_LAST;
    for (int key; (key = note & NOTE_KEY) < end;) {
        const uint32_t next = next_seen(p, work, key + KEYS, end);
        fetch_stage<Q_CHUNKS>(p.k, key, key_head, work.batch, shared, ring,
                              note | ((next & NOTE_KEY) >= end ? NOTE_LAST : 0));
        fetch_stage<V_CHUNKS>(p.v, key, key_head, work.batch, shared, ring);
        note = next;
    }
}

INLINE void produce(const flash_attention_arguments &p, uint32_t shared) {
    Ring<2> queries;
    Ring<STAGES> ring;
    for (uint32_t item = blockIdx.x; item < p.item_count; item += gridDim.x) {
        const Work work = find_work(p, item);
        if (!work.exists())
            continue;
        mbarrier_wait(shared + Q_EMPTY + 8 * queries.stage, queries.parity ^ 1);
        fetch<Q_CHUNKS, Q_CHUNK_BYTES>(p.q, work.first_query, work.head, work.batch,
                                       shared + Q_AT + queries.stage * Q_BYTES, shared + Q_FULL + 8 * queries.stage);
        queries.advance();
        uint32_t key_head = work.head;
        take_remainder(key_head, p.heads_per_key);
        if (HAS_MASK)
            produce_seen(p, work, key_head, shared, ring);
        for (int key = 0; !HAS_MASK && key < work.key_end(p); key += KEYS) {
            fetch_stage<Q_CHUNKS>(p.k, key, key_head, work.batch, shared, ring);
            fetch_stage<V_CHUNKS>(p.v, key, key_head, work.batch, shared, ring);
        }
    }
}

// The online softmax of this thread's two queries, eight rows apart. The scale is positive. With a bias or a mask,
// `highest` is a scaled score.
//
// Weights are relative to the highest score of some earlier tile. Looking for a higher one in every tile adds a sixth
// to the time, so that is done only for a tile whose weights turn out too large for 16 bits.
struct Softmax {
    float highest[2] = {MINUS_INFINITY, MINUS_INFINITY}, totals[2] = {};
    bool settled = false; // in the whole warp, `highest` is finite and small enough to be scaled on its own

    INLINE bool weigh_as_before(const float *scores, float scale, float highest_scale, uint32_t *weights) {
        constexpr float WEIGHTS_MAX = 1 << 15;
        const float offsets[] = {-highest[0] * highest_scale, -highest[1] * highest_scale};
        float added[2];
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            const float first = fast_exp2(fmaf(scores[2 * i], scale, offsets[i % 2]));
            const float second = fast_exp2(fmaf(scores[2 * i + 1], scale, offsets[i % 2]));
            added[i % 2] = i < 2 ? first + second : added[i % 2] + (first + second);
            weights[i] = Element::pack(first, second);
        }
        if (!__all_sync(~0u, added[0] + added[1] <= WEIGHTS_MAX))
            return false;
        totals[0] += added[0];
        totals[1] += added[1];
        return true;
    }

    INLINE void weigh_afresh(const float *scores, float scale, uint32_t *weights, float *acc) {
        constexpr float OFFSET_MAX = 1 << 16;
        float bases[2], kept[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float top = highest[half];
#pragma unroll
            for (int i = 0; i < KEYS / 8; i++)
                top = fmaxf(top, fmaxf(scores[4 * i + 2 * half], scores[4 * i + 2 * half + 1]));
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
            bases[half] = top == MINUS_INFINITY ? 0 : top;
            kept[half] = fast_exp2((highest[half] - bases[half]) * scale);
            highest[half] = top;
            totals[half] *= kept[half];
        }
        settled = __all_sync(~0u, (fabsf(highest[0]) + fabsf(highest[1])) * scale < OFFSET_MAX);
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            const float first = fast_exp2((scores[2 * i] - bases[i % 2]) * scale);
            const float second = fast_exp2((scores[2 * i + 1] - bases[i % 2]) * scale);
            totals[i % 2] += first + second;
            weights[i] = Element::pack(first, second);
        }
#pragma unroll
        for (int i = 0; i < VALUE / 2; i++)
            acc[i] *= kept[i / 2 % 2];
    }

    // `scale` is what the scores still lack.
    INLINE void weigh(float *scores, float scale, uint32_t *weights, float *acc) {
        const float highest_scale = TERMS ? LOG2_E : scale * LOG2_E;
        if (settled && weigh_as_before(scores, scale * LOG2_E, highest_scale, weights))
            return;
#pragma unroll
        for (int i = 0; HAS_MASK && !HAS_BIAS && i < KEYS / 2; i++)
            scores[i] *= scale;
        weigh_afresh(scores, highest_scale, weights, acc);
    }
};

// Adds the bias and the mask, and returns the scale that the scores still lack. `at` has the worker's first query.
INLINE float add_bias_and_mask(const flash_attention_arguments &p, const ScorePlace &at, bool reads_mask,
                               float *scores) {
    constexpr int PIECE = TERMS == 2 ? MASK_TILE : KEYS; // keys whose terms fit the registers of the weights
    if (!HAS_BIAS && !reads_mask)
        return p.scale;
#pragma unroll
    for (int i = 0; i < 2 * KEYS / PIECE; i++) {
        ScorePlace piece = at;
        piece.query += my_row() + i % 2 * 8;
        piece.key += i / 2 * PIECE;
        FirstTerms<PIECE> first;
        first.fetch(p.masks.terms[0], piece);
        add_terms<PIECE>(p.masks, piece, first, reads_mask, p.scale, scores + i / 2 * PIECE / 2 + i % 2 * 2);
    }
    return 1;
}

// Hides the keys past the last, and those that a causal mask hides.
INLINE void hide_late_keys(const flash_attention_arguments &p, const ScorePlace &at, float *scores) {
    auto visible = [&](int row) {
        return (CAUSAL ? min(p.keys, at.query + row + p.masks.causal_offset + 1) : p.keys) - at.key;
    };
    if (visible(0) >= KEYS)
        return;
    const int first = threadIdx.x % 4 * 2, mine[] = {visible(my_row()) - first, visible(my_row() + 8) - first};
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++)
        if (i / 4 * 8 + i % 2 >= mine[i / 2 % 2])
            scores[i] = MINUS_INFINITY;
}

struct Worker {
    uint32_t shared;
    int number;
    Ring<STAGES> ring;
    uint32_t note; // of the latest keys

    // Workers use the tensor cores in turn, which keeps them out of step.
    INLINE void take_turn() const {
        named_barrier_sync(1 + number, 2 * WARPGROUP);
    }

    INLINE void pass_turn() const {
        named_barrier_arrive(1 + (number + 1 == WORKERS ? 0 : number + 1), 2 * WARPGROUP);
    }

    INLINE uint32_t next_stage() {
        const uint32_t stage = ring.stage;
        mbarrier_wait(shared + FULL + 8 * stage, ring.parity);
        ring.advance();
        return stage;
    }

    // The lane that gives the stage back is the one that reads its note.
    INLINE uint32_t next_keys() {
        const uint32_t stage = next_stage();
        if (HAS_MASK) {
            asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; @p ld.shared.b32 %0, [%1];}"
                         : "+r"(note)
                         : "r"(shared + NOTES + 4 * stage), "r"(threadIdx.x % 32)
                         : "memory");
            note = __shfl_sync(~0u, note, 0);
        }
        return stage;
    }

    INLINE bool is_noted(uint32_t bit) const {
        return HAS_MASK && note & bit;
    }

    INLINE void release(uint32_t stage) const {
        mbarrier_release_if(true, shared + EMPTY + 8 * stage);
    }

    // Mixes the values of one tile of keys into the accumulators, and scores the next.
    template <bool MIXES, bool SCORES>
    INLINE void multiply(uint64_t q, uint32_t *weights, float *acc, float *scores) {
        const uint32_t values = MIXES ? next_stage() : 0, keys = SCORES ? next_keys() : 0;
        const uint64_t v = transposed_descriptor(shared + STAGES_AT + values * STAGE_BYTES, KEY_CHUNK_BYTES);
        const uint64_t k = swizzled_descriptor(shared + STAGES_AT + keys * STAGE_BYTES);
        if (MIXES)
            fence_accumulators<VALUE / 2>(acc);
        take_turn();
        wgmma_fence();
#pragma unroll
        for (int key = 0; MIXES && key < KEYS; key += 16)
            wgmma_rs<VALUE>(acc, weights + key / 4, descriptor_at(v, key * ROW_BYTES));
#pragma unroll
        for (int at = 0; SCORES && at < HEAD; at += 16)
            wgmma<KEYS>(scores, descriptor_at(q, at / CHUNK * Q_CHUNK_BYTES + at % CHUNK * 2),
                        descriptor_at(k, at / CHUNK * KEY_CHUNK_BYTES + at % CHUNK * 2), at);
        wgmma_commit();
        pass_turn();
        wgmma_wait<0>();
        if (MIXES) {
            fence_accumulators<VALUE / 2>(acc);
            release(values);
        }
        if (SCORES) {
            fence_accumulators<KEYS / 2>(scores);
            release(keys);
        }
    }

    INLINE void attend(const flash_attention_arguments &p, const Work &work, uint64_t q) {
        float scores[KEYS / 2], acc[ACCUMULATORS] = {};
        uint32_t weights[KEYS / 4];
        Softmax softmax;
        multiply<false, true>(q, weights, acc, scores);
        // The loop ends by a count of its own. If it tests `key` or the note, NVRTC 13.0 takes the ring out of the
        // uniform registers, which costs 6%.
        for (int key = 0, left = work.key_end(p);; key += KEYS, left -= KEYS) {
            const ScorePlace at = {
                work.batch, work.head, work.first_query + number * QUERIES, HAS_MASK ? (int)(note & NOTE_KEY) : key,
                p.queries,  p.keys};
            const float scale = add_bias_and_mask(p, at, is_noted(NOTE_READS_MASK << number), scores);
            hide_late_keys(p, at, scores);
            softmax.weigh(scores, scale, weights, acc);
            if (is_noted(NOTE_LAST))
                left = 0;
            if (left <= KEYS)
                break;
            multiply<true, true>(q, weights, acc, scores);
        }
        multiply<true, false>(q, weights, acc, scores);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int query = work.first_query + number * QUERIES + my_row() + 8 * half;
            const Row to = epilogue_row(p.epilogue, work.batch, work.head, min(query, p.queries - 1));
            store_scaled_row<2 * ACCUMULATORS>(p.epilogue, to, query < p.queries, 0, acc, half,
                                               final_scale(softmax.totals[half], p.zero_masked));
        }
    }

    INLINE void sit_out(int end) {
        for (int key = 0; key < end + KEYS; key += KEYS) {
            if (key > 0)
                release(next_stage());
            if (key < end) {
                release(next_keys());
                end = is_noted(NOTE_LAST) ? key + KEYS : end;
            }
            take_turn();
            pass_turn();
        }
    }

    INLINE void run(const flash_attention_arguments &p) {
        Ring<2> queries;
        if (number == WORKERS - 1)
            pass_turn();
        for (uint32_t item = blockIdx.x; item < p.item_count; item += gridDim.x) {
            const Work work = find_work(p, item);
            if (!work.exists())
                continue;
            mbarrier_wait(shared + Q_FULL + 8 * queries.stage, queries.parity);
            if (work.first_query + number * QUERIES < p.queries)
                attend(p, work,
                       swizzled_descriptor(shared + Q_AT + queries.stage * Q_BYTES + number * QUERIES * ROW_BYTES));
            else
                sit_out(work.key_end(p));
            mbarrier_release_if(true, shared + Q_EMPTY + 8 * queries.stage);
            queries.advance();
        }
        if (number == 0)
            take_turn();
    }
};

extern "C" __global__ void __launch_bounds__(WARPGROUP *(WORKERS + 1), 1)
    sm90_flash_attention(const __grid_constant__ flash_attention_arguments p) {
    const uint32_t shared = shared_start();
    const int warp = warp_index();
    pdl_launch_dependents();
    if (threadIdx.x < STAGES) {
        mbarrier_init(shared + FULL + 8 * threadIdx.x, 1);
        mbarrier_init(shared + EMPTY + 8 * threadIdx.x, 4 * WORKERS);
    }
    if (threadIdx.x < 2) {
        mbarrier_init(shared + Q_FULL + 8 * threadIdx.x, 1);
        mbarrier_init(shared + Q_EMPTY + 8 * threadIdx.x, 4 * WORKERS);
    }
    if (threadIdx.x == WARPGROUP * WORKERS) {
        tensor_map_prefetch(p.q);
        tensor_map_prefetch(p.k);
        tensor_map_prefetch(p.v);
    }
    fence_mbarrier_init();
    __syncthreads();
    pdl_wait();

    if (warp >= 4 * WORKERS) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (threadIdx.x == WARPGROUP * WORKERS)
            produce(p, shared);
    } else {
        setmaxnreg_inc<REGISTERS>();
        Worker{shared, warp / 4}.run(p);
    }
}
