// A 3x3 convolution of stride 1 with few channels, on Hopper's tensor cores.
//
// Layout: channels last, pixels and offsets aligned to 16 bytes. Types are as for gemm.cu.
// Tiling: a block keeps the weights of SLICE output channels in shared memory. Each of its WORKERS warpgroups walks
// down a strip 64 pixels wide and fetches every input row once. With so few output channels, shared memory could not
// feed the tensor cores tap by tap; so one instruction multiplies a row by the three vertical taps side by side, and
// adds to the three output rows that it touches. After each row the oldest of those is complete, and its epilogue runs
// while the next row is multiplied.
#include "sm80/cp_async.cuh"
#include "sm90/narrow_layer.cuh"

using given::WORKERS, given::STAGES, given::SHARED_BYTES;

static_assert(STAGES >= 2 && SWIZZLE_BYTES + WORKERS * STAGES * (STAGE_BYTES + 8) + WEIGHT_BYTES <= SHARED_BYTES);

// The output rows of all strips form one list, of which a worker has a run. The run falls into segments, one for each
// strip that it meets, and a segment of n rows reads n + 2. So that equal runs read equally many, the list has
// NARROW_GAP places between strips.
struct Cursor {
    int left;           // places, from this segment's start to the run's end
    int strip, y, rows; // of the segment
    int row;            // the input row within it

    INLINE Cursor(const narrow_conv_arguments &p, int block, int worker) : row(0) {
        const int shared = p.block_places + (block < p.longer_blocks), longer_runs = shared % WORKERS;
        left = shared / WORKERS + (worker < longer_runs);
        uint32_t first =
            block * p.block_places + min(block, p.longer_blocks) + shared / WORKERS * worker + min(worker, longer_runs);
        y = take_remainder(first, p.strip_places);
        strip = first;
        if (y >= p.height) {
            left -= p.strip_places.size - y;
            strip++;
            y = 0;
        }
        rows = min(left, p.height - y);
    }
    INLINE void advance(const narrow_conv_arguments &p) {
        if (++row < rows + 2)
            return;
        left -= rows + NARROW_GAP;
        strip++;
        y = row = 0;
        rows = min(left, p.height);
    }
    // Going backwards mirrors the list. Layers alternate, so that each starts on what the last left in L2.
    INLINE void locate(const narrow_conv_arguments &p, int &image, int &x) const {
        uint32_t at = p.backwards ? p.strip_count - 1 - strip : strip;
        x = take_remainder(at, p.strips) * STRIP;
        image = at;
    }
    INLINE int output_y(const narrow_conv_arguments &p) const {
        return p.backwards ? p.height - 1 - (y + row - 2) : y + row - 2;
    }
    INLINE int input_y(const narrow_conv_arguments &p) const {
        return (p.backwards ? p.height + 1 - (y + row) : y + row) - p.pad_h;
    }
};

struct Worker {
    const narrow_conv_arguments &p;
    const int number, first_channel;
    const uint32_t stages, barriers;
    Cursor at, ahead; // the row being multiplied, and the next to fetch
    Finisher<> finisher;
    Ring<STAGES> ring;
    Accumulator complete[SLOT];
    Row rows[2];
    bool inside[2], pending;

    INLINE void fetch(uint32_t stage) {
        if (threadIdx.x % 128 == 0 && ahead.left > 0) {
            int image, x;
            ahead.locate(p, image, x);
            mbarrier_expect_tx(barriers + 8 * stage, (STRIP + 2) * 2 * CHANNELS);
            fetch_pieces(p.activations, stages + stage * STAGE_BYTES, barriers + 8 * stage, x - p.pad_w,
                         ahead.input_y(p), image);
        }
        ahead.advance(p);
    }

    INLINE void store_pending() {
        if (pending)
            finisher.store(p.epilogue, rows, inside, first_channel, complete);
    }

    // Starts the epilogue's loads for the row that is about to be complete.
    INLINE void load_next() {
        int image, x;
        at.locate(p, image, x);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int mine = x + threadIdx.x % 128 / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
            inside[half] = mine < p.width;
            rows[half] = epilogue_row(p.epilogue, image, at.output_y(p), min(mine, p.width - 1));
        }
        finisher.load(p.epilogue, rows, first_channel);
    }

    // Adds the next input row to SLOTS output rows, and meanwhile stores the one that was complete before.
    template <int FIRST_SLOT, int SLOTS>
    INLINE void step(Accumulator *acc, uint64_t weights) {
        mbarrier_wait(barriers + 8 * ring.stage, ring.parity);

        fence_accumulators<SLOTS * SLOT>(acc);
        wgmma_fence();
        multiply_pieces<SLOTS>(acc, stages + ring.stage * STAGE_BYTES,
                               descriptor_at(weights, FIRST_SLOT * SLICE * ROW_BYTES));
        wgmma_commit();

        store_pending();
        if ((pending = FIRST_SLOT == 0))
            load_next();
        wgmma_wait<0>();
        fence_accumulators<SLOTS * SLOT>(acc);
        named_barrier_sync(1 + number, 128);
        fetch(ring.stage);
        ring.advance();
        at.advance(p);
    }

    INLINE void run(uint64_t weights) {
        while (at.left > 0)
            walk_segment(*this, weights);
        store_pending();
    }
};

extern "C" __global__ void __launch_bounds__(WARPGROUP *WORKERS, 1)
    sm90_narrow_conv(const __grid_constant__ narrow_conv_arguments p) {
    const int number = warp_index() / 4;
    const uint32_t weights = shared_start() + WORKERS * STAGES * STAGE_BYTES;
    pdl_launch_dependents();
    uint32_t block = blockIdx.x;
    const int first_channel = take_remainder(block, p.slices) * SLICE;
    const Cursor start(p, block, number);
    Worker worker = {p,
                     number,
                     first_channel,
                     shared_start() + number * STAGES * STAGE_BYTES,
                     weights + WEIGHT_BYTES + number * STAGES * 8,
                     start,
                     start};
    if (threadIdx.x % 128 == 0) {
        tensor_map_prefetch(map_of(p.activations, piece_channels(0)));
        for (int stage = 0; stage < STAGES; stage++)
            mbarrier_init(worker.barriers + 8 * stage, 1);
        fence_mbarrier_init();
    }
    if (p.waits_for_weights)
        pdl_wait();
    if (CHANNELS % 16 && threadIdx.x % 128 < STRIP + 2)
        for (int stage = 1; stage <= STAGES; stage++)
            cp_async(worker.stages + stage * STAGE_BYTES - piece_bytes(8) + EIGHTS_BYTES + threadIdx.x % 128 * 16,
                     reinterpret_cast<const void *>(p.weights), false);
    load_weights<WORKERS>(p.weights, p.epilogue.columns, p.backwards, weights, first_channel);

    pdl_wait();
    for (int stage = 0; stage < STAGES; stage++)
        worker.fetch(stage);
    worker.finisher.load_columns(p.epilogue, first_channel);
    cp_async_wait<0>();
    fence_proxy_async();
    __syncthreads();
    worker.run(swizzled_descriptor(weights));
}
