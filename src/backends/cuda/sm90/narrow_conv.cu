// A 3x3 convolution of stride 1 with few channels, on Hopper's tensor cores.
//
// Layout: channels last, pixels and offsets aligned to 16 bytes. Types are as for gemm.cu.
// Tiling: a block keeps the weights of SLICE output channels in shared memory. Each of its WORKERS warpgroups walks
// down a strip 64 pixels wide and fetches every input row once. With so few output channels, shared memory could not
// feed the tensor cores tap by tap; so one instruction multiplies a row by the three vertical taps side by side, and
// adds to the three output rows that it touches. After each row the oldest of those is complete, and its epilogue runs
// while the next row is multiplied.
#include "sm80/cp_async.cuh"

using given::Accumulator, given::CHANNELS, given::SLICE, given::WORKERS, given::STAGES, given::SHARED_BYTES;

constexpr int STRIP = NARROW_STRIP;
constexpr int K_STEPS = (CHANNELS + 15) / 16;

// A row is fetched in pieces of 64 channels, then at most one each of 32, 16 and 8, because TMA is slow to
// fill part of a box with zeros. A piece of 8 is followed by zeros that complete its step of 16.
constexpr int piece_channels(int first) {
    return CHANNELS - first >= 64 ? 64 : CHANNELS - first >= 32 ? 32 : CHANNELS - first >= 16 ? 16 : 8;
}
constexpr int piece_bytes(int channels) {
    return round_up((STRIP + 2) * 2 * (channels < 16 ? 16 : channels), SWIZZLE_BYTES);
}
constexpr int bytes_from(int first) {
    return first < CHANNELS ? piece_bytes(piece_channels(first)) + bytes_from(first + piece_channels(first)) : 0;
}
constexpr int STAGE_BYTES = bytes_from(0);
constexpr int EIGHTS_BYTES = (STRIP + 2) * 16; // of a piece of 8, and of its zeros

// Weights lie in swizzled rows, one for each slot and column, along which run the horizontal taps' channels. Unswizzled
// ones would be read at half the rate.
constexpr int WEIGHT_CHUNK_BYTES = 3 * SLICE * ROW_BYTES;
constexpr int WEIGHT_BYTES = (3 * K_STEPS + 3) / 4 * WEIGHT_CHUNK_BYTES;
constexpr int weight_offset_bytes(int tap, int channel) {
    return (tap * K_STEPS * 16 + channel) / CHUNK * WEIGHT_CHUNK_BYTES + (tap * K_STEPS * 16 + channel) % CHUNK * 2;
}
constexpr int SLOT = SLICE / 2; // accumulators in a thread for one output row

static_assert(CHANNELS % 8 == 0 && SLICE % 8 == 0 && 3 * SLICE <= WGMMA_COLUMNS_MAX && STAGES >= 2);
static_assert(SWIZZLE_BYTES + WORKERS * STAGES * (STAGE_BYTES + 8) + WEIGHT_BYTES <= SHARED_BYTES);

// Columns go in groups of 32, then 16, then 8, in which a thread holds 8, 4 or 2 neighbours.
constexpr int group_at(int column) {
    return SLICE - column / 32 * 32 >= 32 ? 32 : SLICE - column / 16 * 16 >= 16 ? 16 : 8;
}

// The channel that a column of the matrix instruction must hold for that to be so.
INLINE int channel_of_column(int column) {
    int group = group_at(column), within = column % group;
    return column - within + within % 8 / 2 * (group / 4) + within / 8 * 2 + within % 2;
}

// Eight threads go down the columns, and four along the channels, which suits both the banks and the cache lines.
INLINE void load_weights(const narrow_conv_arguments &p, uint32_t to, int first_channel) {
    constexpr int EIGHTS = 2 * K_STEPS;
    const int row = threadIdx.x % 8;
    for (int i = threadIdx.x / 8; i < 9 * EIGHTS; i += 16 * WORKERS) {
        int channel = i % EIGHTS * 8, tap = i / EIGHTS;
        // Slot 0 is the oldest output row, which meets the last vertical tap.
        int slot = p.backwards ? tap / 3 : 2 - tap / 3;
        const uint32_t at = to + (weight_offset_bytes(tap % 3, channel) ^ row * 16) + (slot * SLICE + row) * ROW_BYTES;
        const uint16_t *from = reinterpret_cast<const uint16_t *>(p.weights) + tap * CHANNELS + channel;
#pragma unroll
        for (int first = 0; first < SLICE; first += 8) {
            int output = first_channel + channel_of_column(first + row);
            cp_async(at + first * ROW_BYTES, from + output * 9 * CHANNELS,
                     channel < CHANNELS && output < p.epilogue.columns);
        }
    }
    cp_async_commit();
}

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

// The epilogue of one output row, from column FIRST on.
template <int FIRST = 0, bool ANY = (FIRST < SLICE)>
struct Finisher {
    static constexpr int GROUP = group_at(FIRST), W = GROUP / 4;
    Columns<W> columns;
    Loaded<W> loaded[2];
    Finisher<FIRST + GROUP> rest;

    static INLINE int column(int first_channel) {
        return first_channel + FIRST + threadIdx.x % 4 * W;
    }
    INLINE void load_columns(const epilogue_arguments &e, int first_channel) {
        columns = epilogue_columns<W>(e, column(first_channel));
        rest.load_columns(e, first_channel);
    }
    INLINE void load(const epilogue_arguments &e, const Row *rows, int first_channel) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            loaded[half] = epilogue_load<W>(e, rows[half], column(first_channel));
        rest.load(e, rows, first_channel);
    }
    INLINE void store(const epilogue_arguments &e, const Row *rows, const bool *inside, int first_channel,
                      const Accumulator *acc) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float product[W];
            take_columns<W>(acc, FIRST / 8, half, product);
            epilogue_store<W>(e, rows[half], inside[half], column(first_channel), columns, loaded[half], product,
                              product);
        }
        rest.store(e, rows, inside, first_channel, acc);
    }
};

template <int FIRST>
struct Finisher<FIRST, false> {
    INLINE void load_columns(const epilogue_arguments &, int) {}
    INLINE void load(const epilogue_arguments &, const Row *, int) {}
    INLINE void store(const epilogue_arguments &, const Row *, const bool *, int, const Accumulator *) const {}
};

INLINE const tensor_map &map_of(const narrow_conv_arguments &p, int channels) {
    return p.activations[(channels < 64) + (channels < 32) + (channels < 16)];
}

template <int FIRST = 0>
INLINE void fetch_pieces(const narrow_conv_arguments &p, uint32_t to, uint32_t barrier, int x, int y, int image) {
    constexpr int WIDTH = piece_channels(FIRST);
    tma_load(to, map_of(p, WIDTH), barrier, FIRST, x, y, image);
    if constexpr (FIRST + WIDTH < CHANNELS)
        fetch_pieces<FIRST + WIDTH>(p, to + piece_bytes(WIDTH), barrier, x, y, image);
}

template <int SLOTS, int FIRST = 0>
INLINE void multiply_pieces(Accumulator *acc, uint32_t from, uint64_t weights) {
    constexpr int WIDTH = piece_channels(FIRST);
    const uint64_t pixels =
        WIDTH == 8 ? packed_descriptor(from, EIGHTS_BYTES) : swizzled_descriptor(from, 16 * WIDTH, 2 * WIDTH);
#pragma unroll
    for (int tap = 0; tap < 3; tap++)
#pragma unroll
        for (int k = 0; k < WIDTH; k += 16)
            wgmma<SLOTS * SLICE>(acc, descriptor_at(pixels, 2 * (tap * WIDTH + k)),
                                 descriptor_at(weights, weight_offset_bytes(tap, FIRST + k)), 1);
    if constexpr (FIRST + WIDTH < CHANNELS)
        multiply_pieces<SLOTS, FIRST + WIDTH>(acc, from + piece_bytes(WIDTH), weights);
}

template <int COUNT>
INLINE void copy_accumulators(Accumulator *to, const Accumulator *from) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        to[i] = opaque_copy(from[i]);
}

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
            fetch_pieces(p, stages + stage * STAGE_BYTES, barriers + 8 * stage, x - p.pad_w, ahead.input_y(p), image);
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

    // The first two and the last two input rows touch fewer than three of the segment's output rows. They have
    // accumulators of their own, since the compiler runs matrix instructions one at a time if their registers partly
    // overlap.
    INLINE void walk_segment(uint64_t weights) {
        Accumulator first[SLOT] = {}, opening[2 * SLOT] = {}, acc[3 * SLOT] = {}, closing[2 * SLOT], last[SLOT];
        step<2, 1>(first, weights);
        copy_accumulators<SLOT>(opening, first);
        step<1, 2>(opening, weights);
        copy_accumulators<2 * SLOT>(acc, opening);
        while (at.row < at.rows) {
            step<0, 3>(acc, weights);
#pragma unroll
            for (int i = 0; i < SLOT; i++) {
                complete[i] = acc[i];
                acc[i] = acc[SLOT + i];
                acc[SLOT + i] = acc[2 * SLOT + i];
                acc[2 * SLOT + i] = 0;
            }
        }
        if (at.rows > 1) {
            copy_accumulators<2 * SLOT>(closing, acc);
            step<0, 2>(closing, weights);
            copy_accumulators<SLOT>(complete, closing);
            copy_accumulators<SLOT>(last, closing + SLOT);
        } else {
            copy_accumulators<SLOT>(last, acc);
        }
        step<0, 1>(last, weights);
        copy_accumulators<SLOT>(complete, last);
    }

    INLINE void run(uint64_t weights) {
        while (at.left > 0)
            walk_segment(weights);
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
        tensor_map_prefetch(map_of(p, piece_channels(0)));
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
    load_weights(p, weights, first_channel);

    pdl_wait();
    for (int stage = 0; stage < STAGES; stage++)
        worker.fetch(stage);
    worker.finisher.load_columns(p.epilogue, first_channel);
    cp_async_wait<0>();
    fence_proxy_async();
    __syncthreads();
    worker.run(swizzled_descriptor(weights));
}
