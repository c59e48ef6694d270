// One narrow 3x3 convolution as a warpgroup does it (see narrow_conv.cu). It follows the layer's constants and
// epilogue, and a kernel of several layers includes it once in the namespace of each.
using given::Accumulator, given::CHANNELS, given::SLICE;

static_assert(CHANNELS % 8 == 0 && SLICE % 8 == 0 && 3 * SLICE <= WGMMA_COLUMNS_MAX);

constexpr int STRIP = NARROW_STRIP;
constexpr int K_STEPS = (CHANNELS + 15) / 16;

// A row is fetched in pieces of 64 channels, then at most one each of 32, 16 and 8, because TMA is slow to
// fill part of a box with zeros. A piece of 8 is followed by zeros that complete its step of 16.
constexpr int piece_channels(int first, int all = CHANNELS) {
    return all - first >= 64 ? 64 : all - first >= 32 ? 32 : all - first >= 16 ? 16 : 8;
}
constexpr int piece_bytes(int channels) {
    return round_up((STRIP + 2) * 2 * (channels < 16 ? 16 : channels), SWIZZLE_BYTES);
}
constexpr int bytes_from(int first, int all = CHANNELS) {
    return first < all ? piece_bytes(piece_channels(first, all)) + bytes_from(first + piece_channels(first, all), all)
                       : 0;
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
template <int WARPGROUPS>
INLINE void load_weights(uint64_t weights, int columns, bool backwards, uint32_t to, int first_channel) {
    constexpr int EIGHTS = 2 * K_STEPS;
    const int row = threadIdx.x % 8;
    for (int i = threadIdx.x / 8; i < 9 * EIGHTS; i += 16 * WARPGROUPS) {
        int channel = i % EIGHTS * 8, tap = i / EIGHTS;
        // Slot 0 is the oldest output row, which meets the last vertical tap.
        int slot = backwards ? tap / 3 : 2 - tap / 3;
        const uint32_t at = to + (weight_offset_bytes(tap % 3, channel) ^ row * 16) + (slot * SLICE + row) * ROW_BYTES;
        const uint16_t *from = reinterpret_cast<const uint16_t *>(weights) + tap * CHANNELS + channel;
#pragma unroll
        for (int first = 0; first < SLICE; first += 8) {
            int output = first_channel + channel_of_column(first + row);
            cp_async(at + first * ROW_BYTES, from + output * 9 * CHANNELS, channel < CHANNELS && output < columns);
        }
    }
    cp_async_commit();
}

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
    // Calls `take(half, column, values)` with W results at a time, and stores them too if it STORES.
    template <bool STORES, typename Take>
    INLINE void give(const epilogue_arguments &e, const Row *rows, const bool *inside, const Accumulator *acc,
                     Take take) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float product[W];
            take_columns<W>(acc, FIRST / 8, half, product);
            const Results<W> made =
                STORES
                    ? epilogue_store<W>(e, rows[half], inside[half], column(0), columns, loaded[half], product, product)
                    : epilogue_compute<W>(e, rows[half], columns, loaded[half], product, product);
            take(half, FIRST, made.values);
        }
        rest.template give<STORES>(e, rows, inside, acc, take);
    }
};

template <int FIRST>
struct Finisher<FIRST, false> {
    INLINE void load_columns(const epilogue_arguments &, int) {}
    INLINE void load(const epilogue_arguments &, const Row *, int) {}
    INLINE void store(const epilogue_arguments &, const Row *, const bool *, int, const Accumulator *) const {}
    template <bool STORES, typename Take>
    INLINE void give(const epilogue_arguments &, const Row *, const bool *, const Accumulator *, Take) const {}
};

INLINE const tensor_map &map_of(const tensor_map *maps, int channels) {
    return maps[(channels < 64) + (channels < 32) + (channels < 16)];
}

template <int FIRST = 0>
INLINE void fetch_pieces(const tensor_map *maps, uint32_t to, uint32_t barrier, int x, int y, int image) {
    constexpr int WIDTH = piece_channels(FIRST);
    tma_load(to, map_of(maps, WIDTH), barrier, FIRST, x, y, image);
    if constexpr (FIRST + WIDTH < CHANNELS)
        fetch_pieces<FIRST + WIDTH>(maps, to + piece_bytes(WIDTH), barrier, x, y, image);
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

// The first two and the last two input rows touch fewer than three of the segment's output rows. They have
// accumulators of their own, since the compiler runs matrix instructions one at a time if their registers partly
// overlap.
template <typename Worker>
INLINE void walk_segment(Worker &worker, uint64_t weights) {
    Accumulator first[SLOT] = {}, opening[2 * SLOT] = {}, acc[3 * SLOT] = {}, closing[2 * SLOT], last[SLOT];
    worker.template step<2, 1>(first, weights);
    copy_accumulators<SLOT>(opening, first);
    worker.template step<1, 2>(opening, weights);
    copy_accumulators<2 * SLOT>(acc, opening);
    while (worker.at.row < worker.at.rows) {
        worker.template step<0, 3>(acc, weights);
#pragma unroll
        for (int i = 0; i < SLOT; i++) {
            worker.complete[i] = acc[i];
            acc[i] = acc[SLOT + i];
            acc[SLOT + i] = acc[2 * SLOT + i];
            acc[2 * SLOT + i] = 0;
        }
    }
    if (worker.at.rows > 1) {
        copy_accumulators<2 * SLOT>(closing, acc);
        worker.template step<0, 2>(closing, weights);
        copy_accumulators<SLOT>(worker.complete, closing);
        copy_accumulators<SLOT>(last, closing + SLOT);
    } else {
        copy_accumulators<SLOT>(last, acc);
    }
    worker.template step<0, 1>(last, weights);
    copy_accumulators<SLOT>(worker.complete, last);
}
