// A GEMM with constant weights, or a convolution as an implicit GEMM, on mma.sync and cp.async.
//
// Layout: 16-bit, K innermost, rows and offsets aligned to 16 bytes. Accumulators are fp32, or int32 for integers.
// 8-bit operands come in pairs, which count as one channel each.
// Tiling: persistent blocks take tiles of TILE_H x TILE_W pixels of one image, and load CHUNK channels at a time into a
// ring of STAGES stages. The ring runs on from one tile to the next, so loads continue during an epilogue. A warp holds
// BLOCKS blocks of 16 pixels by WARP_N columns: one below another, or side by side if the tile is one row high.
//
//   HALO_TAPS  a stage holds the tile with its border and these taps' weights, and each row that a warp reads serves
//              every vertical tap. With 1x1, each tap is a stage of its own, which suits any stride or dilation.
//   RESIDENT   if not 0, the weights of all this many stages stay in shared memory, and the block keeps to its columns.
//   GATED      half of each warp's columns come from the product's second half, and reach the epilogue as the gate.
//   HALF_SUMS  the sum over a stage, or with a halo over 16 channels of it, is made in fp16.
//
// With a prologue (codegen/product_run.cuh), each thread transforms the pieces of a halo that it has loaded.
#include "codegen/product_run.cuh"
#include "sm80/gemm.cuh"

using given::TILE_H, given::TILE_W, given::BLOCKS, given::WARP_N, given::WARPS_M, given::WARPS_N, given::CHUNK,
    given::STAGES, given::RESIDENT, given::HALO_TAPS_H, given::HALO_TAPS_W, given::GATED, given::HALF_SUMS,
    given::BLOCKS_PER_SM, given::SHARED_BYTES;

constexpr int THREADS = 32 * WARPS_M * WARPS_N, TILE_N = WARP_N * WARPS_N;
constexpr int INNER_TAPS = HALO_TAPS_H * HALO_TAPS_W;
constexpr bool HALO = INNER_TAPS > 1, ONE_ROW = TILE_H == 1;
constexpr int BOX_W = TILE_W + HALO_TAPS_W - 1, BOX_PIXELS = BOX_W * (TILE_H + HALO_TAPS_H - 1);
// A pixel's or a column's chunk is one row of shared memory, in pieces of 16 bytes.
constexpr int ROW_BYTES = 2 * CHUNK, PIECES = ROW_BYTES / 16, LOADED_ROWS = THREADS / PIECES;
constexpr int A_BYTES = (BOX_PIXELS * ROW_BYTES + 127) / 128 * 128, B_BYTES = INNER_TAPS * TILE_N * ROW_BYTES;
// Weights are loaded in an order that leaves each thread W neighbouring columns of every GROUP.
constexpr int STORED_N = GATED ? WARP_N / 2 : WARP_N;
constexpr int W = STORED_N % 32 ? 4 : 8, GROUP = 4 * W, GROUPS = STORED_N / GROUP;

static_assert(TILE_H * TILE_W == 16 * BLOCKS * WARPS_M && TILE_W % 16 == 0 && (ONE_ROW ? !HALO : TILE_H % BLOCKS == 0));
static_assert(STORED_N % 16 == 0, "one ldmatrix loads 16 columns");
static_assert(CHUNK == 16 || CHUNK == 32 || CHUNK == 64, "the widths that the swizzle serves");
static_assert(STAGES >= 2 && STAGES * A_BYTES + (RESIDENT ? RESIDENT : STAGES) * B_BYTES == SHARED_BYTES);

struct Tile {
    int column, x, y, frame, clip;
    uint32_t row_tile;
    // Columns vary fastest, so that blocks running together share activations in L2.
    INLINE Tile(const mma_gemm_arguments &p, uint32_t index) {
        index = p.backwards ? p.tile_count - 1 - index : index;
        column = take_remainder(index, p.column_tiles) * STORED_N * WARPS_N;
        row_tile = index;
        x = take_remainder(index, p.x.tiles) * TILE_W;
        y = take_remainder(index, p.y.tiles) * TILE_H;
        frame = take_remainder(index, p.t.tiles);
        clip = index;
    }
};

INLINE int input_position(const gemm_axis &axis, int result_position, int tap) {
    return result_position * axis.stride + tap * axis.dilation - axis.pad;
}

// Padding, and channels past the last, become zeros.
INLINE void load_pixels(const mma_gemm_arguments &p, const Tile &tile, uint32_t tap, int channel, uint32_t to) {
    const int left = input_position(p.x, tile.x, HALO ? 0 : take_remainder(tap, p.x.taps));
    const int top = input_position(p.y, tile.y, HALO ? 0 : take_remainder(tap, p.y.taps));
    const int frame = input_position(p.t, tile.frame, tap);
    const uint32_t height = channel < p.channels && (uint32_t)frame < p.t.input_size ? p.y.input_size : 0;
    const char *image = (const char *)p.input + tile.clip * p.clip_bytes + frame * p.frame_bytes + 2 * channel;
#pragma unroll
    for (int first = 0; first < BOX_PIXELS; first += LOADED_ROWS) {
        const uint32_t pixel = first + threadIdx.x / PIECES, across = pixel % BOX_W, down = pixel / BOX_W;
        const int x = left + across * (HALO ? 1 : p.x.stride), y = top + down * (HALO ? 1 : p.y.stride);
        if (first + LOADED_ROWS <= BOX_PIXELS || pixel < BOX_PIXELS)
            cp_async(to + pixel * ROW_BYTES + swizzled_bytes<PIECES>(across, threadIdx.x % PIECES),
                     image + (int64_t)y * p.row_bytes + (int64_t)x * p.pixel_bytes,
                     (uint32_t)y < height && (uint32_t)x < p.x.input_size);
    }
}

INLINE void load_weights(const mma_gemm_arguments &p, const Tile &tile, uint32_t tap, int channel, uint32_t to) {
    constexpr int ROWS = INNER_TAPS * TILE_N;
    const Element *from = (const Element *)p.weights + (tap * INNER_TAPS * p.channels + channel);
    const int columns = channel < p.channels ? p.epilogue.columns : 0;
#pragma unroll
    for (int first = 0; first < ROWS; first += LOADED_ROWS) {
        const uint32_t row = first + threadIdx.x / PIECES, n = row % TILE_N;
        const int column = tile.column + n / WARP_N * STORED_N + permuted_column<W>(n % STORED_N);
        const int source = column + (GATED && n % WARP_N >= STORED_N ? p.epilogue.columns : 0);
        if (first + LOADED_ROWS <= ROWS || row < ROWS)
            cp_async(to + row * ROW_BYTES + swizzled_bytes<PIECES>(row, threadIdx.x % PIECES),
                     from + ((int64_t)source * p.weights_pitch + row / TILE_N * p.channels), column < columns);
    }
}

#ifdef HAS_PROLOGUE
INLINE void transform_halo(const mma_gemm_arguments &p, const run_arguments &r, const Tile &tile, uint32_t step,
                           uint32_t stage) {
    static_assert(HALO);
    const int channel = take_remainder(step, p.chunks) * CHUNK + threadIdx.x % PIECES * 8;
    const uint32_t frame = input_position(p.t, tile.frame, step), left = tile.x - p.x.pad, top = tile.y - p.y.pad;
    const uint32_t height = channel < p.channels && frame < r.frames ? r.height : 0;
    const Prologue<8> prologue(r, height ? tile.clip * r.frames + frame : 0, channel);
    cp_async_wait<STAGES - 2>();
#pragma unroll 1
    for (uint32_t pixel = threadIdx.x / PIECES; pixel < BOX_PIXELS; pixel += LOADED_ROWS) {
        const uint32_t across = pixel % BOX_W,
                       at = stage + pixel * ROW_BYTES + swizzled_bytes<PIECES>(across, threadIdx.x % PIECES);
        shared_store_if(top + pixel / BOX_W < height && left + across < r.width, at,
                        prologue(shared_load_if<4>(true, at)));
    }
}
#endif

// Runs STAGES - 1 stages ahead of the multiplication.
struct Loader {
    const uint32_t a_start, b_start;
    uint32_t index, step, stage;

    INLINE void load_next(const mma_gemm_arguments &p) {
        if (index < p.tile_count) {
            const Tile tile(p, index);
            uint32_t tap = step;
            const int chunk = take_remainder(tap, p.chunks);
            const int channel = chunk * CHUNK + threadIdx.x % PIECES * 8;
            load_pixels(p, tile, tap, channel, a_start + stage * A_BYTES);
            if (!RESIDENT || index == blockIdx.x)
                load_weights(p, tile, tap, channel, b_start + (RESIDENT ? step : stage) * B_BYTES);
        }
        cp_async_commit();
        stage = stage + 1 == STAGES ? 0 : stage + 1;
        if (++step == p.steps) {
            step = 0;
            index += gridDim.x;
        }
    }
};

struct Warp {
    const int x, y, n, lane; // where it starts in the tile; `n` counts warps
    Accumulator acc[BLOCKS][WARP_N / 2];

    INLINE int first_column(const Tile &tile) const {
        return tile.column + n * STORED_N + lane % 4 * W;
    }

    INLINE void start_from_bias(const epilogue_arguments &e, const Tile &tile) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            float product[W] = {}, gate[W] = {};
            epilogue_bias<W>(e, first_column(tile) + group * GROUP, product, gate);
#pragma unroll
            for (int i = 0; i < 2 * BLOCKS; i++) {
                put_columns<W>(acc[i / 2], group * GROUP / 8, i % 2, product);
                if (GATED)
                    put_columns<W>(acc[i / 2], (group * GROUP + STORED_N) / 8, i % 2, gate);
            }
        }
    }

    template <typename Load>
    INLINE void multiply(uint32_t a_stage, uint32_t b_stage, Load load) {
        constexpr int A_ROWS = BLOCKS + HALO_TAPS_H - 1, A_PITCH = (ONE_ROW ? 16 : BOX_W) * ROW_BYTES;
        const uint32_t b_row = n * WARP_N + lane / 16 * 8 + lane % 8;
        PartialSums<HALF_SUMS, WARP_N / 2> sums[BLOCKS];
#pragma unroll
        for (int k = 0; k < PIECES; k += 2) {
            const uint32_t b_at = b_stage + b_row * ROW_BYTES + swizzled_bytes<PIECES>(b_row, k + lane / 8 % 2);
#pragma unroll
            for (int tap_x = 0; tap_x < HALO_TAPS_W; tap_x++) {
                if (k / 2 * HALO_TAPS_W + tap_x == (PIECES / 2 * HALO_TAPS_W > 1))
                    load();
                const uint32_t across = x + lane % 16 + tap_x;
                const uint32_t a_at =
                    a_stage + (y * BOX_W + across) * ROW_BYTES + swizzled_bytes<PIECES>(across, k + lane / 16);
                uint32_t a[A_ROWS][4];
#pragma unroll
                for (int row = 0; row < A_ROWS; row++)
                    ldmatrix_x4<false>(a[row], a_at + row * A_PITCH);
#pragma unroll
                for (int i = 0; i < HALO_TAPS_H * WARP_N; i += 16) {
                    const int tap_y = i / WARP_N, column = i % WARP_N;
                    uint32_t b[4];
                    ldmatrix_x4<false>(b, b_at + ((tap_y * HALO_TAPS_W + tap_x) * TILE_N + column) * ROW_BYTES);
#pragma unroll
                    for (int block = 0; block < BLOCKS; block++) {
                        sums[block].multiply(acc[block], column / 2, a[block + tap_y], b);
                        sums[block].multiply(acc[block], column / 2 + 4, a[block + tap_y], b + 2);
                    }
                }
            }
#pragma unroll
            for (int block = 0; block < BLOCKS && (HALO || k + 2 == PIECES); block++)
                sums[block].flush(acc[block]);
        }
    }

    // One of this thread's 2 * BLOCKS rows. One outside the result gets the addresses of one inside, to load from.
    INLINE bool find_row(const mma_gemm_arguments &p, const Tile &tile, int i, Row &row) const {
        const int at_x = tile.x + x + (ONE_ROW ? i : i % 2) * 8 + lane / 4, at_y = tile.y + y + (ONE_ROW ? 0 : i / 2);
        row = epilogue_row(p.epilogue, tile.clip * p.t.result_size + tile.frame, min(at_y, p.y.result_size - 1),
                           min(at_x, p.x.result_size - 1));
        return at_x < p.x.result_size && at_y < p.y.result_size;
    }

    INLINE void prefetch_epilogue(const mma_gemm_arguments &p, const Tile &tile) const {
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; i++) {
            Row row;
            find_row(p, tile, i, row);
            epilogue_prefetch(p.epilogue, row, tile.column + n * STORED_N + lane % 4 * STORED_N / 4);
        }
    }

    // The epilogue's loads run AHEAD rows in front of its stores.
    INLINE void finish(const mma_gemm_arguments &p, const run_arguments *run, const Tile &tile) const {
        constexpr int ROWS = 2 * BLOCKS, AHEAD = GROUPS * sizeof(Loaded<W>) <= 32 ? 4 : 1;
        const epilogue_arguments &e = p.epilogue;
        const int column = first_column(tile);
        Columns<W> columns[GROUPS];
        Loaded<W> loaded[ROWS][GROUPS];
        Row rows[ROWS];
        bool inside[ROWS];
        Follower<W, ROWS, GROUPS> follower;
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            columns[group] = epilogue_columns<W>(e, column + group * GROUP);
#pragma unroll
        for (int next = 0; next < ROWS + AHEAD; next++) {
            if (next < ROWS)
                inside[next] = find_row(p, tile, next, rows[next]);
#pragma unroll
            for (int group = 0; next < ROWS && group < GROUPS; group++)
                loaded[next][group] = epilogue_load<W>(e, rows[next], column + group * GROUP);
#pragma unroll
            for (int group = 0; next >= AHEAD && group < GROUPS; group++) {
                const int i = next - AHEAD;
                float product[W], gate[W];
                take_columns<W>(acc[i / 2], group * GROUP / 8, i % 2, product);
                take_columns<W>(acc[i / 2], (group * GROUP + WARP_N - STORED_N) / 8, i % 2, gate);
                follower.take(i, group, inside[i],
                              epilogue_store<W>(e, rows[i], STORES_PRODUCT && inside[i], column + group * GROUP,
                                                columns[group], loaded[i][group], product, gate));
            }
        }
        follower.finish(e, run, rows, inside, {tile.row_tile, column, (int)threadIdx.x / 32 % WARPS_M, WARPS_M});
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    sm80_gemm(const __grid_constant__ KernelArguments<mma_gemm_arguments> arguments) {
    const mma_gemm_arguments &p = arguments.own;
    extern __shared__ __align__(128) uint8_t dynamic_shared[];
    constexpr int ACROSS = ONE_ROW ? WARPS_M : TILE_W / 16;
    const uint32_t a_start = (uint32_t)__cvta_generic_to_shared(dynamic_shared), b_start = a_start + STAGES * A_BYTES;
    const int m = threadIdx.x / 32 % WARPS_M;
    Warp warp = {m % ACROSS * (TILE_W / ACROSS), m / ACROSS * BLOCKS, (int)threadIdx.x / 32 / WARPS_M,
                 (int)threadIdx.x % 32};
    Loader loader = {a_start, b_start, blockIdx.x, 0, 0};
    pdl_wait();
    pdl_launch_dependents();
#pragma unroll 1
    for (int i = 1; i < STAGES; i++)
        loader.load_next(p);
    uint32_t stage = 0;
    for (uint32_t index = blockIdx.x; index < p.tile_count; index += gridDim.x) {
        warp.start_from_bias(p.epilogue, Tile(p, index));
        warp.prefetch_epilogue(p, Tile(p, index));
#pragma unroll 1
        for (uint32_t step = 0; step < p.steps; step++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
#ifdef HAS_PROLOGUE
            transform_halo(p, arguments.run, Tile(p, index), step, a_start + stage * A_BYTES);
#endif
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            // Two warps share a tensor core. One starts its loads while the other multiplies.
            const bool early = threadIdx.x < 128;
            if (early)
                loader.load_next(p);
            warp.multiply(a_start + stage * A_BYTES, b_start + (RESIDENT ? step : stage) * B_BYTES, [&] {
                if (!early)
                    loader.load_next(p);
            });
        }
        warp.finish(p, run_of(arguments), Tile(p, index));
    }
}
