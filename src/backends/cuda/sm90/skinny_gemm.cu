// A skinny GEMM: few rows by constant weights, where latency is all that counts.
//
// Layout: 16-bit, K innermost, rows and offsets aligned to 16 bytes. Accumulators are fp32.
// Tiling: a cluster of SPLIT_K blocks takes up to 64 rows by TILE_N columns, and each block CHUNKS chunks of K.
// The first STAGES chunks are in flight at once, and their weights arrive while the kernel before still runs.
// Starting a TMA load takes a thread about 200 cycles, so PRODUCER_WARPS warps take turns. Each of GROUPS warpgroups
// has its own columns. A block sends each other block its share of the partial sums, adds those that it receives in a
// fixed order, and runs the epilogue on them. With NORMS, the rows are normalised (see skinny_norm.cuh).
#include "sm90/skinny_norm.cuh"

using given::TILE_N, given::SPLIT_K, given::GROUPS, given::SHARES, given::CHUNKS, given::STAGES, given::PRODUCER_WARPS,
    given::SHARED_BYTES, given::NORMS;

constexpr int TILE_M = WGMMA_ROWS, THREADS = WARPGROUP * GROUPS, WARPS = THREADS / 32;
constexpr int GROUP_N = TILE_N / GROUPS;
constexpr int EIGHTS = GROUP_N / SPLIT_K / 8;                  // the eights of columns that a warpgroup finishes
constexpr int W = EIGHTS % 2 ? 2 : 4, PIECES = 2 * EIGHTS / W; // a thread's share of a row, as pieces of W columns
constexpr int A_BYTES = TILE_M * ROW_BYTES, CHUNK_BYTES = A_BYTES + TILE_N * ROW_BYTES;
constexpr int SLOTS = EIGHTS + NORMS; // of an inbox: the rows' moments follow the eights
constexpr int INBOX_BYTES = (SPLIT_K - 1) * SLOTS * THREADS * 16, NORM_BYTES = NORMS * (8 * TILE_M + 4 * TILE_N);

static_assert(TILE_N % (8 * SPLIT_K * GROUPS) == 0, "each warpgroup of the cluster finishes whole eights of columns");
static_assert(STAGES <= CHUNKS && 2 * CHUNKS - STAGES < THREADS, "one thread starts each mbarrier");
static_assert(PRODUCER_WARPS % 2 == 0, "half load weights, and half activations");
static_assert(STAGES * CHUNK_BYTES + INBOX_BYTES + NORM_BYTES + 8 * (2 * CHUNKS - STAGES + 1) <= SHARED_BYTES);
static_assert(!NORMS || 32 * PRODUCER_WARPS == 2 * TILE_M, "two producer threads store each normalised row");

struct Shared {
    uint32_t start;
    INLINE uint32_t chunk(int c) const {
        return start + c % STAGES * CHUNK_BYTES;
    }
    // This thread's four accumulators of an eight, from one of the other blocks.
    INLINE uint32_t inbox(int sender, int eight) const {
        return start + STAGES * CHUNK_BYTES + ((sender * SLOTS + eight) * THREADS + threadIdx.x) * 16;
    }
    INLINE uint32_t norm() const {
        return start + STAGES * CHUNK_BYTES + INBOX_BYTES;
    }
    // Each is used once: one for each chunk's arrival, the inbox's, and one for each chunk that makes way for another.
    INLINE uint32_t barrier(int c) const {
        return norm() + NORM_BYTES + 8 * c;
    }
    INLINE uint32_t used(int c) const {
        return barrier(CHUNKS + 1 + c);
    }
};

INLINE void open_barriers(Shared shared, int tile_rows) {
    if (threadIdx.x <= 2 * CHUNKS - STAGES)
        mbarrier_init(shared.barrier(threadIdx.x), threadIdx.x <= CHUNKS ? 1 : WARPS);
    __syncwarp();
    if (threadIdx.x <= CHUNKS)
        mbarrier_expect_tx(shared.barrier(threadIdx.x),
                           threadIdx.x < CHUNKS ? (tile_rows + TILE_N) * ROW_BYTES : INBOX_BYTES);
    if (NORMS)
        fill_last_rows(shared.start, STAGES, CHUNK_BYTES);
    fence_mbarrier_init();
    fence_proxy_async();
    __syncthreads();
    if (SPLIT_K > 1)
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Spare blocks repeat a tile and store nothing. They are there so that no multiprocessor is left empty, to take two
// blocks of the next kernel and then run both at half speed.
struct Tile {
    int row, end, column, batch, row_number;
    INLINE Tile(const skinny_gemm_arguments &p) {
        uint32_t round = blockIdx.x / SPLIT_K, index = take_remainder(round, p.tile_count);
        row_number = take_remainder(index, p.row_tiles);
        row = row_number * p.tile_rows;
        end = round ? 0 : min(p.rows, row + p.tile_rows);
        column = take_remainder(index, p.column_tiles) * TILE_N;
        batch = index;
    }
};

struct Producer {
    const skinny_gemm_arguments &p;
    const Shared shared;
    const Tile tile;
    INLINE int summed(int c) const {
        return (blockIdx.x % SPLIT_K * CHUNKS + c) * CHUNK;
    }
    INLINE void weights(int c) const {
        tma_load(shared.chunk(c) + A_BYTES, p.weights, shared.barrier(c), summed(c), tile.column, 0, 0);
    }
    INLINE void activations(int c) const {
        tma_load(shared.chunk(c), p.activations, shared.barrier(c), summed(c), tile.row, tile.batch * p.batch_step, 0);
    }
    // Every warp helps with these.
    template <bool WEIGHTS>
    INLINE void fill_stages(int warp) const {
#pragma unroll 1
        for (int c = WARPS + PRODUCER_WARPS - 1 - warp; threadIdx.x % 32 == 0 && c < STAGES;
             c += WARPS + PRODUCER_WARPS)
            WEIGHTS ? weights(c) : activations(c);
        __syncwarp();
    }
    INLINE void refill_stages(int producer) const {
#pragma unroll 1
        for (int c = STAGES + producer / 2; threadIdx.x % 32 == 0 && c < CHUNKS; c += PRODUCER_WARPS / 2) {
            mbarrier_wait(shared.used(c - STAGES), 0);
            producer % 2 ? activations(c) : weights(c);
        }
    }
    // Weights that have no stage yet can at least reach L2. Blocks with the same columns share the lines out.
    INLINE void prefetch_weights() const {
        constexpr int LATE = CHUNKS > STAGES ? CHUNKS - STAGES : 1;
        int first = tile.row_number * blockDim.x + threadIdx.x, step = p.row_tiles.size * blockDim.x;
#pragma unroll 1
        for (int line = first; CHUNKS > STAGES && line < LATE * TILE_N; line += step) {
            int column = tile.column + line / LATE, at = summed(STAGES + line % LATE);
            if (column < p.epilogue.columns && at < p.summed)
                prefetch_to_l2((const uint16_t *)p.weights_address + column * p.weights_pitch + at);
        }
    }
};

INLINE void multiply(Shared shared, float (&acc)[GROUP_N / 2], RowMoments &moments) {
    const uint32_t weights_bytes = A_BYTES + warp_index() / 4 * GROUP_N * ROW_BYTES;
    constexpr int UNROLLED = NORMS ? 1 : CHUNKS; // unrolled beside the moments, it runs out of registers
#pragma unroll UNROLLED
    for (int c = 0; c < CHUNKS; c++) {
        uint64_t a = swizzled_descriptor(shared.chunk(c)), b = swizzled_descriptor(shared.chunk(c) + weights_bytes);
        mbarrier_wait(shared.barrier(c), 0);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < ROW_BYTES; k += 32)
            wgmma<GROUP_N>(acc, descriptor_at(a, k), descriptor_at(b, k), c || k);
        wgmma_commit();
        if (c > 0 && c - 1 + STAGES < CHUNKS) {
            wgmma_wait<1>();
            mbarrier_release_if(true, shared.used(c - 1));
        }
        if (NORMS)
            moments.add_chunk(c % STAGES * CHUNK_BYTES);
    }
    wgmma_wait<0>();
    fence_accumulators<GROUP_N / 2>(acc);
}

INLINE void send(int block, uint32_t to, uint32_t barrier, const float *four) {
    asm volatile(
        "{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier];}" ::"r"(
            block),
        "r"(to), "r"(barrier), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
        : "memory");
}

// Gives this block's share of the totals.
INLINE void add_across_cluster(Shared shared, int split, const float *acc, float (&totals)[4 * EIGHTS],
                               float (&moments)[4]) {
#pragma unroll
    for (int owner = 0; owner < SPLIT_K; owner++) {
        const float *share = acc + 4 * EIGHTS * owner;
#pragma unroll
        for (int i = 0; i < 4 * EIGHTS; i++)
            totals[i] = owner == 0 || owner == split ? share[i] : totals[i];
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++)
            if (owner != split)
                send(owner, shared.inbox(split - (split > owner), eight), shared.barrier(CHUNKS), share + 4 * eight);
        if (NORMS && owner != split)
            send(owner, shared.inbox(split - (split > owner), EIGHTS), shared.barrier(CHUNKS), moments);
    }
    if (SPLIT_K > 1)
        mbarrier_wait(shared.barrier(CHUNKS), 0);
#pragma unroll
    for (int eight = 0; eight < SLOTS; eight++)
#pragma unroll
        for (int sender = 0; sender < SPLIT_K - 1; sender++) {
            float four[4];
            asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                         : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
                         : "r"(shared.inbox(sender, eight)));
#pragma unroll
            for (int i = 0; i < 4; i++)
                (eight < EIGHTS ? totals + 4 * eight : moments)[i] += four[i];
        }
}

INLINE void consume(const skinny_gemm_arguments &p, Shared shared, int row, int end, int column, const Row (&rows)[2]) {
    const epilogue_arguments &e = p.epilogue;
    Columns<W> columns[PIECES];
    Loaded<W> loaded[PIECES][2];
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
        columns[piece] = epilogue_columns<W>(e, column + 4 * W * piece);
#pragma unroll
        for (int half = 0; half < 2; half++)
            loaded[piece][half] = epilogue_load<W>(e, rows[half], column + 4 * W * piece);
    }
    float acc[GROUP_N / 2], totals[4 * EIGHTS], moments[4] = {};
    RowMoments partial(shared.start);
    multiply(shared, acc, partial);
    if (NORMS)
        partial.finish(moments);
    add_across_cluster(shared, blockIdx.x % SPLIT_K, acc, totals, moments);
    if (NORMS)
        normalise_totals<EIGHTS>(p.norm, shared.norm(), moments, totals);
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float product[4] = {totals[2 * W * piece + 2 * half], totals[2 * W * piece + 2 * half + 1]};
            if (W == 4)
                take_four_columns(totals + 8 * piece, half, product);
            epilogue_store<W>(e, rows[half], row + 8 * half < end, column + 4 * W * piece, columns[piece],
                              loaded[piece][half], product, product);
        }
}

extern "C" __global__ void __launch_bounds__(THREADS + 32 * PRODUCER_WARPS, SHARES ? 2 : 1)
    sm90_skinny_gemm(const __grid_constant__ skinny_gemm_arguments p) {
    // Aligned to the swizzle, as no static shared memory lies before it.
    extern __shared__ __align__(SWIZZLE_BYTES) uint8_t stages[];
    const Shared shared = {(uint32_t)__cvta_generic_to_shared(stages)};
    const Tile tile(p);
    const Producer producer = {p, shared, tile};
    const int warp = warp_index(), lane = threadIdx.x % 32;
    if (threadIdx.x == THREADS) {
        tensor_map_prefetch(p.weights);
        tensor_map_prefetch(p.activations);
    }
    open_barriers(shared, p.tile_rows);
    if (p.waits_for_weights)
        pdl_wait();
    producer.fill_stages<true>(warp);
    producer.prefetch_weights();

    const int row = tile.row + warp % 4 * 16 + lane / 4;
    const int column = tile.column + warp / 4 * GROUP_N + blockIdx.x % SPLIT_K * EIGHTS * 8 +
                       (W == 4 ? four_columns_offset() : lane % 4 * 2);
    const Row rows[2] = {epilogue_row(p.epilogue, tile.batch, 0, min(row, p.rows - 1)),
                         epilogue_row(p.epilogue, tile.batch, 0, min(row + 8, p.rows - 1))};
    pdl_wait();
    producer.fill_stages<false>(warp);
    // Any earlier, and kernels further on would take the places that spread the next one evenly.
    pdl_launch_dependents();
    if (SPLIT_K > 1)
        asm volatile("barrier.cluster.wait;" ::: "memory");
    if (warp < WARPS)
        return consume(p, shared, row, tile.end, column, rows);
    NormalisedRows normalised;
    normalised.load(p.norm, tile.row, tile.end, tile.column / TILE_N * SPLIT_K + blockIdx.x % SPLIT_K,
                    p.column_tiles.size * SPLIT_K, p.summed);
    producer.refill_stages(warp - WARPS);
    if (NORMS)
        normalised.store(p.norm, shared.norm());
}
