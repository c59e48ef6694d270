// A GEMM with weights, or a convolution as an implicit GEMM: persistent and warp-specialised, with TMA and
// wgmma.
//
// Layout: 16-bit, K innermost, rows and offsets aligned to 16 bytes. Accumulators are fp32, or int32 for integers.
// 8-bit operands come in pairs, which count as one channel each.
// Tiling: a tile is TILE_B x TILE_H x TILE_W pixels (a matrix is an image one row high) by TILE_N columns, and blocks
// stay resident and take tile after tile. Two producer warps fill one ring of activations and one of weights, 64
// channels at a time; TMA supplies the padding. Each consumer warpgroup holds BLOCKS blocks of 64 rows.
//
//   HALO         a stage holds the tile with its border, and every tap reads it in place, as 8x8 patches. Otherwise
//                each tap is fetched on its own, which suits any stride or dilation.
//   COOPERATIVE  two consumers share a tile, the second LAG stages behind so that their epilogues do not coincide.
//                Otherwise they take alternate tiles (ping-pong).
//   CLUSTER      this many blocks work on the same columns, and take turns to multicast the weights.
//   SPLIT_K      or this many blocks share one tile, each summing some of the channels, for products with few tiles.
//   RESIDENT     the ring holds all the weights of a tile, and the block keeps to those columns, so they load once.
//   PERMUTED     weights arrive in an order that leaves each thread eight neighbouring columns.
//   CLIPS        the convolution is 3-D. The images are a clip's frames, and each tap in time is fetched on its own.
//   LAST_BYTES   of the last 64 channels, only this much of each row is multiplied. The rest is padding.
//   GATED        half the tile's columns come from the product's second half, and reach the epilogue as the gate.
//
// With a prologue (codegen/product_run.cuh), one more warpgroup transforms each halo in place
// once it has landed, and only then is its stage full.
#include "codegen/product_run.cuh"

using given::Accumulator, given::TILE_B, given::TILE_H, given::TILE_W, given::TILE_N, given::BLOCKS, given::CONSUMERS,
    given::A_STAGES, given::B_STAGES, given::CLUSTER, given::SPLIT_K, given::LAG, given::AHEAD, given::GROWTH,
    given::HALO_TAPS_H, given::HALO_TAPS_W, given::LAST_BYTES, given::BLOCKS_PER_SM, given::THREADS,
    given::SHARED_BYTES, given::CONSUMER_REGISTERS;
constexpr bool HALO = given::HALO, COOPERATIVE = given::COOPERATIVE, RESIDENT = given::RESIDENT,
               PERMUTED = given::PERMUTED, CLIPS = given::CLIPS, GATED = given::GATED;

constexpr int TILE_ROWS = TILE_B * TILE_H * TILE_W;
constexpr int INNER_TAPS = HALO ? HALO_TAPS_H * HALO_TAPS_W : 1;
constexpr int HALO_W = TILE_W + HALO_TAPS_W - 1;
constexpr int A_BYTES = (HALO ? HALO_W * (TILE_H + HALO_TAPS_H - 1) : TILE_ROWS) * ROW_BYTES;
constexpr int A_STAGE_BYTES = round_up(A_BYTES, SWIZZLE_BYTES);
constexpr int B_STAGE_BYTES = TILE_N * ROW_BYTES;
constexpr int READER_WARPS = COOPERATIVE ? 4 * CONSUMERS : 4;
constexpr bool ALTERNATING = CONSUMERS == 2 && !COOPERATIVE;

#ifdef HAS_PROLOGUE
constexpr int TRANSFORMERS = WARPGROUP;
static_assert(HALO && CONSUMERS == 2 && SPLIT_K == 1);
#else
constexpr int TRANSFORMERS = 0;
#endif

constexpr int CLUSTER_BLOCKS = CLUSTER * SPLIT_K;

constexpr int W = PERMUTED ? 8 : 2;
constexpr int GROUP = 4 * W; // the columns of four neighbouring threads
constexpr int STORED_N = GATED ? TILE_N / 2 : TILE_N;
constexpr int GROUPS = STORED_N / GROUP;

static_assert(THREADS == CONSUMERS * WARPGROUP + TRANSFORMERS + (CONSUMERS == 2 ? WARPGROUP : GEMM_PRODUCER_THREADS));
static_assert(CONSUMERS >= 1 + COOPERATIVE && CONSUMERS * BLOCKS_PER_SM <= 2, "two consumers fill the registers");
static_assert(TILE_ROWS == BLOCKS * WGMMA_ROWS * (COOPERATIVE ? 2 : 1));
static_assert(STORED_N % 32 == 0 && TILE_N <= WGMMA_COLUMNS_MAX);
static_assert(!HALO || (TILE_B == 1 && TILE_H % 8 == 0 && TILE_W % 8 == 0), "a halo is read as 8x8 patches");
static_assert(LAST_BYTES % 32 == 0 && LAST_BYTES <= ROW_BYTES, "wgmma takes 16 channels at a time");
static_assert(SPLIT_K == 1 || (CLUSTER == 1 && !RESIDENT && !ALTERNATING), "split-K has one tile to a block");
static_assert(SPLIT_K == 1 || same_type<Accumulator, float>);
static_assert(SWIZZLE_BYTES + A_STAGES * (A_STAGE_BYTES + 24) + B_STAGES * (B_STAGE_BYTES + 16) <= SHARED_BYTES);

#define SPLIT (int)(blockIdx.x % SPLIT_K)
#define FIRST_CHANNEL (SPLIT * CHUNK)

struct Shared {
    uint32_t start;
    INLINE uint32_t a(uint32_t stage) const {
        return start + stage * A_STAGE_BYTES;
    }
    INLINE uint32_t b(uint32_t stage) const {
        return a(A_STAGES) + stage * B_STAGE_BYTES;
    }
    INLINE uint32_t a_full(uint32_t stage) const {
        return b(B_STAGES) + 8 * stage;
    }
    INLINE uint32_t a_empty(uint32_t stage) const {
        return a_full(A_STAGES + stage);
    }
    INLINE uint32_t b_full(uint32_t stage) const {
        return a_full(2 * A_STAGES + stage);
    }
    INLINE uint32_t b_empty(uint32_t stage) const {
        return b_full(B_STAGES + stage);
    }
    INLINE uint32_t a_landed(uint32_t stage) const {
        return TRANSFORMERS ? b_empty(B_STAGES + stage) : a_full(stage);
    }
};

struct Tile {
    int column, x, y, image, clip;
    uint32_t row_tile;
};

// Columns vary fastest, so that blocks running together share activations in L2.
INLINE Tile tile_at(const gemm_arguments &p, uint32_t index) {
    Tile tile;
    index = p.backwards ? p.tile_count - 1 - index : index;
    tile.column = take_remainder(index, p.tiles_n) * STORED_N;
    tile.row_tile = index = index * CLUSTER + blockIdx.x % CLUSTER;
    tile.x = take_remainder(index, p.tiles_w) * TILE_W;
    tile.y = take_remainder(index, p.tiles_h) * TILE_H;
    tile.image = (CLIPS ? take_remainder(index, p.tiles_t) : index) * TILE_B;
    tile.clip = CLIPS ? index : 0;
    return tile;
}

INLINE int time_taps(const gemm_arguments &p) {
    return CLIPS ? p.taps_t : 1;
}

INLINE void fetch_activations(const gemm_arguments &p, uint32_t to, uint32_t full, const Tile &tile, int channel, int x,
                              int y, int time_tap) {
    mbarrier_expect_tx(full, A_BYTES);
    if constexpr (CLIPS)
        tma_load_multicast<1>(to, p.activations, full, channel, x, y,
                              tile.image * p.stride_t - p.pad_t + time_tap * p.dilation_t, tile.clip);
    else
        tma_load(to, p.activations, full, channel, x, y, tile.image);
}

INLINE void produce_activations(const gemm_arguments &p, Shared shared) {
    Ring<A_STAGES> ring;
    tensor_map_prefetch(p.activations);
    pdl_wait();
    for (int index = blockIdx.x / CLUSTER_BLOCKS; index < p.tile_count; index += gridDim.x / CLUSTER_BLOCKS) {
        Tile tile = tile_at(p, index);
        int x = tile.x * p.stride_w - p.pad_w, y = tile.y * p.stride_h - p.pad_h;
        for (int channel = FIRST_CHANNEL; channel < p.channels; channel += SPLIT_K * CHUNK)
            for (int t = 0; t < time_taps(p); t++)
                for (int i = 0; i < (HALO ? 1 : p.taps_h); i++)
                    for (int j = 0; j < (HALO ? 1 : p.taps_w); j++, ring.advance()) {
                        mbarrier_wait(shared.a_empty(ring.stage), ring.parity ^ 1);
                        fetch_activations(p, shared.a(ring.stage), shared.a_landed(ring.stage), tile, channel,
                                          x + j * p.dilation_w, y + i * p.dilation_h, t);
                    }
    }
}

INLINE void produce_weights(const gemm_arguments &p, Shared shared) {
    constexpr int UNIT = PERMUTED ? 32 : 1; // columns in a step of the map's last axis
    Ring<B_STAGES> ring;
    uint32_t turn = 0;
    if (p.waits_for_weights) // others need not wait for the kernel before
        pdl_wait();
    for (int index = blockIdx.x / CLUSTER_BLOCKS; index < p.tile_count; index += gridDim.x / CLUSTER_BLOCKS) {
        int column = tile_at(p, index).column;
        for (int channel = FIRST_CHANNEL; channel < p.channels; channel += SPLIT_K * CHUNK)
            for (int tap = 0; tap < time_taps(p) * p.taps_h * p.taps_w; tap++, turn++, ring.advance()) {
                uint32_t to = shared.b(ring.stage), full = shared.b_full(ring.stage);
                if (!RESIDENT)
                    mbarrier_wait(shared.b_empty(ring.stage), ring.parity ^ 1);
                mbarrier_expect_tx(full, B_STAGE_BYTES);
                if (turn % CLUSTER != blockIdx.x % CLUSTER)
                    continue;
                int k = tap * p.channels + channel;
                tma_load_multicast<CLUSTER>(to, p.weights, full, k, 0, 0, 0, column / UNIT);
                if (GATED)
                    tma_load_multicast<CLUSTER>(to + B_STAGE_BYTES / 2, p.weights, full, k, 0, 0, 0,
                                                (column + p.epilogue.columns) / UNIT);
            }
        if (RESIDENT)
            break;
    }
}

#ifdef HAS_PROLOGUE
// A thread has four channels of every eighth pixel, from `at` on. With one warp on each scheduler, only its own
// independent instructions hide latency, so it takes COUNT pixels at a time, with no tests.
template <int COUNT>
INLINE void transform_pixels(const Prologue<4> &prologue, uint32_t at) {
    Prologue<4>::Piece pieces[COUNT];
#pragma unroll
    for (int u = 0; u < COUNT; u++)
        pieces[u] = shared_load_if<2>(true, at + u * SWIZZLE_BYTES);
#pragma unroll
    for (int u = 0; u < COUNT; u++)
        pieces[u] = prologue(pieces[u]);
#pragma unroll
    for (int u = 0; u < COUNT; u++)
        shared_store_if(true, at + u * SWIZZLE_BYTES, pieces[u]);
}

// Padding is transformed too, and then made zero again.
INLINE void transform_halo(const Prologue<4> &prologue, uint32_t stage, int left, int top, int width, int height) {
    constexpr int PASSES = A_STAGE_BYTES / SWIZZLE_BYTES, UNROLL = 4, ROW_THREADS = CHUNK / 4;
    const uint32_t own = threadIdx.x % TRANSFORMERS / ROW_THREADS;
    const uint32_t start = stage + own * ROW_BYTES + (threadIdx.x % ROW_THREADS * 8 ^ own * 16);
#pragma unroll 1
    for (int pass = 0; pass + UNROLL <= PASSES; pass += UNROLL)
        transform_pixels<UNROLL>(prologue, start + pass * SWIZZLE_BYTES);
    if constexpr (PASSES % UNROLL)
        transform_pixels<(PASSES - 1) % UNROLL + 1>(prologue, start + PASSES / UNROLL * UNROLL * SWIZZLE_BYTES);
    if (left >= 0 && top >= 0 && left + HALO_W <= width && top + TILE_H + HALO_TAPS_H - 1 <= height)
        return;
#pragma unroll 4
    for (uint32_t pass = 0; pass < PASSES; pass++) {
        const uint32_t pixel = 8 * pass + own, x = left + pixel % HALO_W, y = top + pixel / HALO_W;
        shared_store_if((x >= width) | (y >= height), start + pass * SWIZZLE_BYTES, Prologue<4>::Piece{});
    }
}

INLINE void transform_activations(const gemm_arguments &p, const run_arguments &r, Shared shared) {
    Ring<A_STAGES> ring;
    pdl_wait();
    for (int index = blockIdx.x / CLUSTER_BLOCKS; index < p.tile_count; index += gridDim.x / CLUSTER_BLOCKS) {
        const Tile tile = tile_at(p, index);
        for (int chunk = 0; chunk < p.channels; chunk += CHUNK)
            for (int t = 0; t < time_taps(p); t++, ring.advance()) {
                const int channel = chunk + threadIdx.x % (CHUNK / 4) * 4;
                const uint32_t frame = CLIPS ? tile.image * p.stride_t - p.pad_t + t * p.dilation_t : tile.image;
                const bool exists = frame < r.frames && (!CLIPS || tile.clip < p.clips);
                const Prologue<4> prologue(r, exists ? tile.clip * r.frames + frame : 0, channel);
                mbarrier_wait(shared.a_landed(ring.stage), ring.parity);
                transform_halo(prologue, shared.a(ring.stage), tile.x - p.pad_w, tile.y - p.pad_h,
                               exists && channel < p.channels ? r.width : 0, r.height);
                fence_proxy_async();
                mbarrier_arrive_if(true, shared.a_full(ring.stage));
            }
    }
}
#endif

struct Consumer {
    const gemm_arguments &p;
    const run_arguments *run_steps;
    const Shared shared;
    const int number, warp, lane;
    Ring<A_STAGES> a_ring;
    Ring<B_STAGES> b_ring;
    Accumulator acc[BLOCKS][TILE_N / 2];

    INLINE int block_number(int block) const {
        return (COOPERATIVE ? number * BLOCKS : 0) + block;
    }

    INLINE uint32_t block_offset_bytes(int block) const {
        constexpr int ACROSS = HALO ? TILE_W / 8 : 1;
        int at = block_number(block);
        return (HALO ? at / ACROSS * 8 * HALO_W + at % ACROSS * 8 : at * 64) * ROW_BYTES;
    }

    // A row outside the result gets the addresses of one inside, to load from.
    INLINE bool find_row(const Tile &tile, int block, int half, Row &row) const {
        constexpr int ACROSS = HALO ? TILE_W / 8 : 1;
        uint32_t at = block_number(block), r = 16 * warp + 8 * half + threadIdx.x % 32 / 4, flat = 64 * at + r;
        int x = tile.x + (HALO ? at % ACROSS * 8 + r % 8 : flat % TILE_W);
        int y = tile.y + (HALO ? at / ACROSS * 8 + r / 8 : flat / TILE_W % TILE_H);
        int image = tile.image + (HALO ? 0 : flat / (TILE_W * TILE_H));
        int earlier_images = CLIPS ? min(tile.clip, p.clips - 1) * p.images : 0;
        row = epilogue_row(p.epilogue, earlier_images + min(image, p.images - 1), min(y, p.height - 1),
                           min(x, p.width - 1));
        return x < p.width && y < p.height && image < p.images && (!CLIPS || tile.clip < p.clips);
    }

    INLINE void release(bool any, bool activations_too, uint32_t a_stage, uint32_t b_stage) const {
        if (!RESIDENT)
            mbarrier_release_if<CLUSTER>(any, shared.b_empty(b_stage));
        if (activations_too)
            mbarrier_release_if(any, shared.a_empty(a_stage));
    }

    // Stages of activations for each 64 channels.
    INLINE int chunk_stages() const {
        return time_taps(p) * (HALO ? 1 : p.taps_h * p.taps_w);
    }

    template <int BYTES>
    INLINE void multiply_stages(int first, int end, bool first_tile, int signal_at, uint32_t &a_before,
                                uint32_t &b_before) {
        for (int i = first; i < end; i++) {
            mbarrier_wait(shared.a_full(a_ring.stage), a_ring.parity);
            uint64_t a = swizzled_descriptor(shared.a(a_ring.stage), HALO ? HALO_W * ROW_BYTES : SWIZZLE_BYTES);
#pragma unroll
            for (int tap = 0; tap < INNER_TAPS; tap++) {
                if (!RESIDENT || first_tile)
                    mbarrier_wait(shared.b_full(b_ring.stage), RESIDENT ? 0 : b_ring.parity);
                uint64_t b = swizzled_descriptor(shared.b(b_ring.stage));
                uint32_t tap_bytes = (tap / HALO_TAPS_W * HALO_W + tap % HALO_TAPS_W) * ROW_BYTES;
                wgmma_fence();
#pragma unroll
                for (int k = 0; k < BYTES; k += 32)
#pragma unroll
                    for (int block = 0; block < BLOCKS; block++)
                        wgmma<TILE_N>(acc[block], descriptor_at(a, block_offset_bytes(block) + tap_bytes + k),
                                      descriptor_at(b, k), STARTS_FROM_BIAS || k || tap || i);
                wgmma_commit();
                if (CONSUMERS == 2 && i * INNER_TAPS + tap + 1 == signal_at)
                    named_barrier_arrive(1 + (number ^ 1), 2 * WARPGROUP);
                wgmma_wait<1>();
                release(tap || i, tap == 0, a_before, b_before);
                b_before = b_ring.stage;
                b_ring.advance();
            }
            a_before = a_ring.stage;
            a_ring.advance();
        }
    }

    // `signal_at` is the count of stages after which the other consumer may go on; 0 for never.
    INLINE void multiply(int a_count, bool first_tile, int signal_at) {
        uint32_t a_before = 0, b_before = 0;
        const int whole = LAST_BYTES < ROW_BYTES ? a_count - chunk_stages() : a_count;
        multiply_stages<ROW_BYTES>(0, whole, first_tile, signal_at, a_before, b_before);
        if (LAST_BYTES < ROW_BYTES)
            multiply_stages<LAST_BYTES>(whole, a_count, first_tile, signal_at, a_before, b_before);
        wgmma_wait<0>();
        fence_accumulators<BLOCKS * TILE_N / 2>(&acc[0][0]);
        release(true, true, a_before, b_before);
    }

    // Loads crawl while the tensor cores are reading shared memory, so the epilogue is spared those of the bias.
    INLINE void start_from_bias(int column) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            float product[W] = {}, gate[W] = {};
            epilogue_bias<W>(p.epilogue, column + group * GROUP, product, gate);
#pragma unroll
            for (int i = 0; i < W; i++) {
                product[i] = SPLIT == 0 ? product[i] : 0;
                gate[i] = SPLIT == 0 ? gate[i] : 0;
            }
#pragma unroll
            for (int i = 0; i < 2 * BLOCKS; i++) {
                put_columns<W>(acc[i / 2], group * GROUP / 8, i % 2, product);
                if (GATED)
                    put_columns<W>(acc[i / 2], (group * GROUP + STORED_N) / 8, i % 2, gate);
            }
        }
        fence_accumulators<BLOCKS * TILE_N / 2>(&acc[0][0]);
    }

    static INLINE bool finishes(int group) {
        return group % GROUPS % SPLIT_K == SPLIT;
    }

    // Each block leaves its accumulators where its rings were, and adds up, in a fixed order, the groups that it
    // finishes.
    INLINE void add_across_splits() {
        constexpr int FOURS = TILE_N / 8;
        auto address = [&](int i) { return shared.start + (i * WARPGROUP * CONSUMERS + threadIdx.x) * 16; };
        named_barrier_sync(3, WARPGROUP * CONSUMERS);
#pragma unroll
        for (int i = 0; i < BLOCKS * FOURS; i++)
            shared_store_four(address(i), (const float *)&acc[i / FOURS][i % FOURS * 4]);
        cluster_sync();
#pragma unroll
        for (int group = 0; group < TILE_N / GROUP; group++) {
            if (!finishes(group))
                continue;
#pragma unroll
            for (int split = 0; split < SPLIT_K; split++)
#pragma unroll
                for (int i = 0; i < BLOCKS * GROUP / 8; i++) {
                    int block = i % BLOCKS, four = group * GROUP / 8 + i / BLOCKS;
                    const Pack<float, 4> part = cluster_load_four(address(block * FOURS + four), split);
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        acc[block][4 * four + j] = part.items[j] + (split ? acc[block][4 * four + j] : 0);
                }
        }
    }

    // The epilogue goes a group of columns and a block at a time. Its first AHEAD steps' loads start before the
    // multiplication, and the registers that each step frees start GROWTH more.
    INLINE void work_on(const Tile &tile, int a_count, bool first_tile, bool waits, int signal_at) {
        constexpr int STEPS = BLOCKS * GROUPS;
        const epilogue_arguments &e = p.epilogue;
        const int column = tile.column + lane % 4 * W;
        Row rows[BLOCKS][2];
        bool inside[BLOCKS][2];
        Loaded<W> loaded[STEPS][2];
        auto load = [&](int first, int count) {
#pragma unroll
            for (int step = 0; step < STEPS; step++)
#pragma unroll
                for (int half = 0; half < 2; half++)
                    if (step >= first && step < first + count)
                        loaded[step][half] =
                            epilogue_load<W>(e, rows[step % BLOCKS][half], column + step / BLOCKS * GROUP);
        };
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; i++) {
            inside[i / 2][i % 2] = find_row(tile, i / 2, i % 2, rows[i / 2][i % 2]);
#pragma unroll
            for (int c = AHEAD / BLOCKS * GROUP; c < STORED_N; c += 128)
                epilogue_prefetch(e, rows[i / 2][i % 2], tile.column + min(c + lane % 4 * 32, STORED_N - 1));
        }
        load(0, AHEAD);
        Columns<W> columns[GROUPS];
        columns[0] = epilogue_columns<W>(e, column);
        if (STARTS_FROM_BIAS)
            start_from_bias(column);

        if (waits)
            named_barrier_sync(1 + number, 2 * WARPGROUP);
        multiply(a_count, first_tile, signal_at);
        if (SPLIT_K > 1)
            add_across_splits();

        Follower<W, 2 * BLOCKS, GROUPS> follower;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int block = step % BLOCKS, group = step / BLOCKS;
            if (block == 0 && group + 1 < GROUPS)
                columns[group + 1] = epilogue_columns<W>(e, column + (group + 1) * GROUP);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                float product[W], gate[W];
                take_columns<W>(acc[block], group * GROUP / 8, half, product);
                take_columns<W>(acc[block], (group * GROUP + TILE_N - STORED_N) / 8, half, gate);
                const bool stores = STORES_PRODUCT && inside[block][half] && finishes(group);
                follower.take(2 * block + half, group, inside[block][half],
                              epilogue_store<W>(e, rows[block][half], stores, column + group * GROUP, columns[group],
                                                loaded[step][half], product, gate));
            }
            load(step ? AHEAD + 1 + (step - 1) * GROWTH : AHEAD, step ? GROWTH : 1);
        }
        follower.finish(e, run_steps, &rows[0][0], &inside[0][0],
                        {tile.row_tile, column, COOPERATIVE ? 4 * number + warp : warp, READER_WARPS});
    }

    INLINE void run() {
        const int a_count = ((p.channels - FIRST_CHANNEL - 1) / (SPLIT_K * CHUNK) + 1) * chunk_stages();
        const int b_count = a_count * INNER_TAPS, first = blockIdx.x / CLUSTER_BLOCKS,
                  stride = gridDim.x / CLUSTER_BLOCKS;
        pdl_wait();
        for (int index = first, turn = 0; index < p.tile_count; index += stride, turn++) {
            if (ALTERNATING && turn % 2 != number) {
                a_ring.skip(a_count);
                b_ring.skip(b_count);
                continue;
            }
            bool lags = LAG && turn == 0 && index + stride < p.tile_count;
            int signal_at = ALTERNATING ? (index + stride < p.tile_count ? b_count : 0)
                                        : (lags && number == 0 ? min(LAG, b_count) : 0);
            work_on(tile_at(p, index), a_count, turn <= ALTERNATING, ALTERNATING ? turn > 0 : lags && number == 1,
                    signal_at);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    sm90_gemm(const __grid_constant__ KernelArguments<gemm_arguments> arguments) {
    const gemm_arguments &p = arguments.own;
    const Shared shared = {shared_start()};
    const int warp = warp_index(), lane = threadIdx.x % 32;
    pdl_launch_dependents();
    if (warp == 4 * CONSUMERS + 1)
        tensor_map_prefetch(p.weights);
    if (threadIdx.x < A_STAGES) {
        mbarrier_init(shared.a_landed(threadIdx.x), 1);
        if (TRANSFORMERS)
            mbarrier_init(shared.a_full(threadIdx.x), TRANSFORMERS);
        mbarrier_init(shared.a_empty(threadIdx.x), READER_WARPS);
    }
    if (threadIdx.x < B_STAGES) {
        mbarrier_init(shared.b_full(threadIdx.x), 1);
        mbarrier_init(shared.b_empty(threadIdx.x), READER_WARPS * CLUSTER);
    }
    fence_mbarrier_init();
    CLUSTER_BLOCKS > 1 ? cluster_sync() : __syncthreads();

    if (TRANSFORMERS && warp >= 4 * CONSUMERS + 4) {
#ifdef HAS_PROLOGUE
        setmaxnreg_dec<GEMM_PROLOGUE_REGISTERS>();
        transform_activations(p, arguments.run, shared);
#endif
        if (CLUSTER_BLOCKS > 1)
            cluster_sync();
    } else if (warp >= 4 * CONSUMERS) {
        if (CONSUMERS == 2)
            setmaxnreg_dec<GEMM_PRODUCER_REGISTERS>();
        if (warp == 4 * CONSUMERS && lane == 0)
            produce_activations(p, shared);
        else if (warp == 4 * CONSUMERS + 1 && lane == 0)
            produce_weights(p, shared);
        __syncwarp();
        if (SPLIT_K > 1)
            cluster_sync();
        // A block may not end while another can still reach its shared memory.
        if (CLUSTER_BLOCKS > 1)
            cluster_sync();
    } else {
        if (CONSUMERS == 2)
            setmaxnreg_inc<CONSUMER_REGISTERS>();
        Consumer{p, run_of(arguments), shared, warp / 4, warp % 4, lane}.run();
        if (CLUSTER_BLOCKS > 1)
            cluster_sync();
    }
}
