// A 3x3 convolution of at most 64 input channels, on mma.sync, with its weights in registers.
//
// Layout and types: as gemm.cu. With HALF_SUMS, what one input row adds to them is summed in fp16.
// Tiling: a block goes down strips that are 16 * WARPS_M pixels wide, three input rows to a stage. A warp holds all the
// weights of WARP_N columns, so shared memory serves only pixels, and it adds each input row to the three output rows
// that read it. The strips of all images form one sequence of stages, which the blocks divide evenly. A block that
// starts inside a strip first takes what its rows need from the stage before. Going backwards, to start on what the
// layer before left in L2, the sequence is reversed and `y` counts from the bottom.
#include "sm80/gemm.cuh"

using given::CHUNKS, given::WARP_N, given::WARPS_M, given::WARPS_N, given::STAGES, given::HALF_SUMS,
    given::SHARED_BYTES;

constexpr int THREADS = 32 * WARPS_M * WARPS_N, TILE_W = 16 * WARPS_M, BOX_W = TILE_W + 2, TILE_N = WARP_N * WARPS_N;
constexpr int W = WARP_N / 4, SUMS = WARP_N / 2, LAST_STEP = 3 * CHUNKS - 1;
// A pixel's channels, in CHUNKS of 16, are one row of shared memory. A line is one image row of the strip.
constexpr int PIECES = 2 * CHUNKS, ROW_BYTES = 16 * PIECES, LINE_BYTES = (BOX_W * ROW_BYTES + 127) / 128 * 128;
constexpr int STAGE_BYTES = 3 * LINE_BYTES, WEIGHT_BYTES = 9 * TILE_N * ROW_BYTES;

static_assert((WARP_N == 16 || WARP_N == 32) && CHUNKS * WARP_N <= 64, "the weights take at most 144 registers");
// The weights pass through the last stage, and what lies beyond it, before its first use.
static_assert(STAGES >= 2 &&
              (STAGES - 1) * STAGE_BYTES + (WEIGHT_BYTES > STAGE_BYTES ? WEIGHT_BYTES : STAGE_BYTES) == SHARED_BYTES);

// Where a stage lies. Its rows finish the output rows from `y - 2` on.
struct Place {
    int x, y, image;
    INLINE Place(const mma_gemm_arguments &p, uint32_t index) {
        y = 3 * take_remainder(index, p.y.tiles);
        index = p.backwards ? p.t.result_size * p.x.tiles.size - 1 - index : index;
        x = TILE_W * take_remainder(index, p.x.tiles);
        image = index;
    }
};

// Arithmetic, as a choice would be compiled to a branch between the rows' multiplications.
INLINE int row_in_memory(const mma_gemm_arguments &p, int y, int height) {
    return (y ^ -p.backwards) + height * p.backwards;
}

// Padding, channels past the last, and a stage that is not wanted become zeros.
INLINE void load_stage(const mma_gemm_arguments &p, uint32_t index, bool wanted, uint32_t to) {
    const Place at(p, index);
    const int top = at.y - p.y.pad;
    const char *line =
        (const char *)p.input + at.image * p.frame_bytes + (int64_t)row_in_memory(p, top, p.y.input_size) * p.row_bytes;
#pragma unroll
    for (int first = 0; first < BOX_W * PIECES; first += THREADS) {
        const uint32_t pixel = (first + threadIdx.x) / PIECES, piece = (first + threadIdx.x) % PIECES;
        const int x = at.x - p.x.pad + pixel;
        const bool exists = wanted && (uint32_t)x < p.x.input_size && 8 * piece < p.channels;
        const char *from = line + (int64_t)x * p.pixel_bytes + 16 * piece;
#pragma unroll
        for (int row = 0; row < 3; row++, from += p.backwards ? -p.row_bytes : p.row_bytes)
            if (first + THREADS <= BOX_W * PIECES || pixel < BOX_W)
                cp_async(to + row * LINE_BYTES + pixel * ROW_BYTES + swizzled_bytes<PIECES>(pixel, piece), from,
                         exists && (uint32_t)(top + row) < p.y.input_size);
    }
    cp_async_commit();
}

INLINE void load_weights(const mma_gemm_arguments &p, int first_column, uint32_t to) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < TILE_N * PIECES; i += THREADS) {
        const uint32_t n = i / PIECES, piece = i % PIECES;
        const int column = first_column + permuted_column<W>(n);
        const Element *from = (const Element *)p.weights + (int64_t)column * p.weights_pitch + 8 * piece;
#pragma unroll
        for (int tap = 0; tap < 9; tap++)
            cp_async(to + (tap * TILE_N + n) * ROW_BYTES + swizzled_bytes<PIECES>(n, piece),
                     from + (3 * row_in_memory(p, tap / 3, 3) + tap % 3) * p.channels,
                     column < p.epilogue.columns && 8 * piece < p.channels);
    }
    cp_async_commit();
}

// An output row whose sums are complete. Its epilogue runs among the next row's multiplications.
struct FinishedRow {
    Accumulator acc[SUMS] = {};
    int x = 0, y = -1, image = 0; // x is this thread's; a row outside the result is not stored
    Row rows[2];
    Loaded<W> loaded[2];

    INLINE Row row_at(const mma_gemm_arguments &p, int at_y, int half) const {
        return epilogue_row(p.epilogue, image,
                            min((uint32_t)row_in_memory(p, at_y, p.y.result_size), (uint32_t)p.y.result_size - 1),
                            min(x + 8 * half, p.x.result_size - 1));
    }

    INLINE void load(const mma_gemm_arguments &p, int column) {
        constexpr int PREFETCHED_ROWS = 3;
#pragma unroll
        for (int half = 0; half < 2; half++)
            loaded[half] = epilogue_load<W>(p.epilogue, rows[half] = row_at(p, y, half), column);
        epilogue_prefetch(p.epilogue, row_at(p, y + PREFETCHED_ROWS, threadIdx.x % 2), column);
    }

    INLINE void store(const mma_gemm_arguments &p, int column, const Columns<W> &columns) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float product[W];
            take_columns<W>(acc, 0, half, product);
            epilogue_store<W>(p.epilogue, rows[half], (uint32_t)y < p.y.result_size && x + 8 * half < p.x.result_size,
                              column, columns, loaded[half], product, product);
        }
    }
};

struct Warp {
    const int x, n, lane; // where it starts in the strip and in the block's columns
    uint32_t weights[9][CHUNKS][WARP_N / 4];
    uint32_t pixels[4]; // the next to multiply
    float bias[W] = {};
    Accumulator acc[3][SUMS] = {}; // output row y is in acc[y % 3]

    INLINE void take_weights(uint32_t from) {
        const uint32_t row = n + lane / 16 * 8 + lane % 8;
#pragma unroll
        for (int i = 0; i < 9 * CHUNKS; i++)
#pragma unroll
            for (int column = 0; column < WARP_N; column += 16)
                ldmatrix_x4<false>(weights[i / CHUNKS][i % CHUNKS] + column / 4,
                                   from + (i / CHUNKS * TILE_N + row + column) * ROW_BYTES +
                                       swizzled_bytes<PIECES>(row, i % CHUNKS * 2 + lane / 8 % 2));
    }

    INLINE void fetch(uint32_t line, int i) {
        const uint32_t pixel = x + lane % 16 + i / CHUNKS;
        ldmatrix_x4<false>(pixels,
                           line + pixel * ROW_BYTES + swizzled_bytes<PIECES>(pixel, i % CHUNKS * 2 + lane / 16));
    }

    // Adds a stage's input row to the output rows of its first TAPS_Y taps. With all three, acc[(row + 1) % 3] is then
    // complete. `between(i)` is called before each step, and must fetch the next row's first pixels before the last.
    template <int TAPS_Y, typename Between>
    INLINE void multiply(int row, uint32_t line, Between between) {
        PartialSums<HALF_SUMS, SUMS> sums[TAPS_Y];
        put_columns<W>(acc[row], 0, 0, bias);
        put_columns<W>(acc[row], 0, 1, bias);
#pragma unroll
        for (int i = 0; i <= LAST_STEP; i++) {
            const uint32_t a[] = {pixels[0], pixels[1], pixels[2], pixels[3]};
            if (i < LAST_STEP)
                fetch(line, i + 1);
            between(i);
#pragma unroll
            for (int tap_y = TAPS_Y - 1; tap_y >= 0; tap_y--)
#pragma unroll
                for (int eight = 0; eight < WARP_N / 8; eight++)
                    sums[tap_y].multiply(acc[(row + 3 - tap_y) % 3], 4 * eight, a,
                                         weights[3 * tap_y + i / CHUNKS][i % CHUNKS] + 2 * eight);
        }
#pragma unroll
        for (int tap_y = 0; tap_y < TAPS_Y; tap_y++)
            sums[tap_y].flush(acc[(row + 3 - tap_y) % 3]);
    }
};

// The stages in shared memory: the one being read, and the one to fill next.
struct Stages {
    const uint32_t ring;
    uint32_t current = ring, vacant = ring + (STAGES - 1) * STAGE_BYTES;

    INLINE void wait() const {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
    }

    INLINE uint32_t line_after(int row) {
        if (row < 2)
            return current + (row + 1) * LINE_BYTES;
        wait();
        vacant = current;
        return current = current == ring + (STAGES - 1) * STAGE_BYTES ? ring : current + STAGE_BYTES;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sm80_narrow_conv(const __grid_constant__ mma_gemm_arguments p) {
    extern __shared__ __align__(128) uint8_t dynamic_shared[];
    const uint32_t ring = (uint32_t)__cvta_generic_to_shared(dynamic_shared);
    Warp warp = {(int)threadIdx.x / 32 / WARPS_N * 16, (int)threadIdx.x / 32 % WARPS_N * WARP_N, (int)threadIdx.x % 32};
    uint32_t share = blockIdx.x;
    const int first_column = take_remainder(share, p.column_tiles) * TILE_N;
    const int column = first_column + warp.n + warp.lane % 4 * W;
    const uint32_t first = (uint64_t)share * p.tile_count / p.steps, end = (share + 1ull) * p.tile_count / p.steps;
    const uint32_t start = first - (Place(p, first).y > 0);
    pdl_wait();
    pdl_launch_dependents();

    load_weights(p, first_column, ring + (STAGES - 1) * STAGE_BYTES);
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++)
        load_stage(p, start + i, start + i < end, ring + i * STAGE_BYTES);
    epilogue_bias<W>(p.epilogue, column, warp.bias, warp.bias);
    const Columns<W> columns = epilogue_columns<W>(p.epilogue, column);
    cp_async_wait<STAGES - 1>();
    __syncthreads();
    warp.take_weights(ring + (STAGES - 1) * STAGE_BYTES);

    Stages stages = {ring};
    stages.wait();
    warp.fetch(ring + (start < first) * LINE_BYTES, 0);
    auto turn = [&](int row, int i) {
        if (i == LAST_STEP)
            warp.fetch(stages.line_after(row), 0);
    };
    if (start < first) {
        load_stage(p, start + STAGES - 1, start + STAGES - 1 < end, stages.vacant);
        warp.multiply<1>(1, ring + LINE_BYTES, [&](int i) { turn(1, i); });
        warp.multiply<2>(2, ring + 2 * LINE_BYTES, [&](int i) { turn(2, i); });
    }

    FinishedRow finished;
#pragma unroll 1
    for (uint32_t index = first; index < end; index++) {
        const Place at(p, index);
#pragma unroll
        for (int row = 0; row < 3; row++) {
            finished.load(p, column);
            warp.multiply<3>(row, stages.current + row * LINE_BYTES, [&](int i) {
                if (i == 2 * CHUNKS)
                    finished.store(p, column, columns);
                if (i == 2 * CHUNKS && row == 0)
                    load_stage(p, index + STAGES - 1, index + STAGES - 1 < end, stages.vacant);
                turn(row, i);
            });
#pragma unroll
            for (int i = 0; i < SUMS; i++)
                finished.acc[i] = warp.acc[(row + 1) % 3][i];
            finished.x = at.x + warp.x + warp.lane / 4;
            finished.y = at.y + row - 2;
            finished.image = at.image;
        }
    }
    finished.load(p, column);
    finished.store(p, column, columns);
    cp_async_wait<0>();
}
