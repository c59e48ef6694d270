// [A norm over channels], a 1x1 convolution, a depthwise 3x3 one that may be gated, and [the sums of a global pool].
//
// Layout: 16-bit images, channels last, aligned to 16 bytes. Everything between the two convolutions is fp32.
// Tiling: a block walks down one band of a strip, for a slab of channels. Rows arrive in a ring of STAGES, and are
// normalised where they lie. The weights are the left operand of mma.sync, so a thread gets eight neighbouring pixels
// of two channels, which under a gate are a pair. It keeps their filters in registers, and adds each row to the three
// output rows that it touches. Finished rows are transposed through shared memory.
#include "codegen/row_program.cuh"
#include "sm80/mma.cuh"
#include "sm80/pointwise_depthwise_arguments.h"

using given::TERMS, given::WARPS, given::BLOCKS, given::STAGES, given::POOLS, given::SHARED_BYTES;
using Arguments = pointwise_depthwise_arguments;

constexpr int THREADS = 32 * WARPS, ROWS = STRIP_STAGE_ROWS;
constexpr int RESULTS = Depthwise::GATED ? 1 : 2; // channels, of a thread
constexpr int SLAB = 8 * RESULTS * WARPS;
constexpr int K_STEPS = (TERMS + 15) / 16, PIXEL_BYTES = 32 * K_STEPS + 16; // the spare 16 spread the banks
constexpr int STAGE_BYTES = ROWS * STRIP_PIXELS * PIXEL_BYTES, FINISHED_BYTES = ROWS * SLAB * 2 * STRIP_PIXELS;
// The threads that fetch one pixel.
constexpr int LANES = K_STEPS <= 1 ? 2 : K_STEPS <= 2 ? 4 : K_STEPS <= 4 ? 8 : K_STEPS <= 8 ? 16 : 32;
using NormVectors = SharedVectors<Norm, 8 * LANES>;

static_assert(TERMS % 8 == 0 && K_STEPS <= 16 && WARPS % 4 == 0 && STAGES >= 2 && Depthwise::COLUMNS % 8 == 0);
static_assert(sizeof(Source::T) == 2 && sizeof(Depthwise::Stored) == 2 && ROWS == 3 && STRIP_PIXELS == 32);
static_assert(STAGES * STAGE_BYTES + 2 * FINISHED_BYTES + NormVectors::BYTES <= SHARED_BYTES);

struct Band {
    int first_channel, left, top, rows; // `left` and `top` are of the input, and so start at -1
    int image;

    INLINE explicit Band(const Arguments &p) {
        uint32_t block = blockIdx.x;
        first_channel = take_remainder(block, p.slabs) * SLAB;
        left = take_remainder(block, p.strips) * STRIP_RESULTS - 1;
        top = take_remainder(block, p.bands) * p.band_rows - 1;
        rows = min(p.band_rows, p.height - 1 - top);
        image = block;
    }
    INLINE int pixel(const Arguments &p, int row, int across) const {
        return (image * p.height + top + row) * p.width + left + across;
    }
    // Whether the input row completes one of the band's own.
    INLINE bool completes(int row) const {
        return (uint32_t)(row - 2) < rows;
    }
    INLINE bool gives(const Arguments &p, int across) const {
        return (uint32_t)(across - 1) < STRIP_RESULTS && left + across < p.width;
    }
};

// Calls `visit` with each place of a stage where the thread has eight channels. Pixels lie in the order of
// column_at_place.
template <typename Visit>
INLINE void visit_places(Visit visit) {
    constexpr int PLACES = ROWS * STRIP_PIXELS, STEP = THREADS / LANES;
#pragma unroll
    for (int first = 0; first < PLACES; first += STEP)
        if (const uint32_t place = first + threadIdx.x / LANES; first + STEP <= PLACES || place < PLACES)
            visit(place);
}

INLINE void fetch(const Arguments &p, const Band &band, int first_row, uint32_t stage) {
    const int channel = threadIdx.x % LANES * 8;
    if (first_row < band.rows + 2 && (LANES == 2 * K_STEPS || channel < 16 * K_STEPS))
        visit_places([&](uint32_t place) {
            const int row = first_row + place / STRIP_PIXELS, across = column_at_place(place % STRIP_PIXELS);
            const bool inside = (uint32_t)(band.top + row) < p.height && (uint32_t)(band.left + across) < p.width;
            const int offset = Source::offset(p.source, band.pixel(p, row, across));
            const bool exists = inside && offset != ROW_OF_ZEROS && channel < Source::COLUMNS;
            cp_async(stage + place * PIXEL_BYTES + 2 * channel,
                     reinterpret_cast<const Source::T *>(p.source.address) + (exists ? offset + channel : 0), exists);
        });
    cp_async_commit();
}

// A thread works on just what it fetched, so it waits for no other.
INLINE void normalise(const Arguments &p, const NormVectors &vectors, uint32_t stage) {
    if constexpr (Norm::PRESENT) {
        const int channel = threadIdx.x % LANES * 8;
        const bool fetched = LANES == 2 * K_STEPS || channel < 16 * K_STEPS;
        const auto counts = [&](int i) { return Norm::COLUMNS == 8 * LANES || channel + i < Norm::COLUMNS; };
        ProgramInputs in[8];
        vectors.load(channel, in);
        visit_places([&](uint32_t place) {
            const uint32_t address = stage + place * PIXEL_BYTES + 2 * channel;
            Eight<Source::T> eight = {};
            if (fetched)
                eight.words = shared_load_words(address);
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                values[i] = eight[i];
            normalise_row<Norm, LANES>(values, p.norm.epsilon, counts);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                in[i].value = values[i];
                values[i] = counts(i) ? Norm::apply(p.norm.literals, in[i]) : 0;
            }
            if (fetched)
                shared_store_words(address, Eight<Element>::of(values).words.items);
        });
    }
}

// Where eight pixels of one finished row lie, by the place of their channel.
INLINE uint32_t finished_offset(int row, int place, int eight) {
    return ((row * SLAB + place) * 4 + (eight ^ place / 2 % 4)) * 16;
}

// A program's vectors at one channel, with its biases apart.
template <typename Program>
struct ChannelInputs {
    ProgramInputs in;
    float bias = 0, gate_bias = 0;

    INLINE void load(const row_program_arguments &p, int channel) {
#pragma unroll
        for (int i = 0; i < Program::VECTORS; i++)
            (i == Program::BIAS        ? bias
             : i == Program::GATE_BIAS ? gate_bias
                                       : in.vectors[i]) = Program::vector(p, i, channel);
    }
    INLINE float apply(const row_program_arguments &p, float value, float gate) const {
        ProgramInputs all = in;
        all.value = value;
        all.gate = gate;
        if constexpr (Program::BIAS >= 0)
            all.vectors[Program::BIAS] = ADDS_NOTHING;
        if constexpr (Program::GATE_BIAS >= 0)
            all.vectors[Program::GATE_BIAS] = ADDS_NOTHING;
        return Program::apply(p.literals, all);
    }
};

struct Walker {
    const Arguments &p;
    const Band band;
    uint32_t matrix[K_STEPS][4];
    float filters[2][3][3];
    ChannelInputs<Pointwise> pointwise[2];
    ChannelInputs<Depthwise> depthwise[RESULTS];
    float acc[ROWS][2][8], pooled[RESULTS];
    uint32_t read, given; // a bit for each of the thread's pixels that is in the image, and that is the band's own

    static INLINE int slab_channel(int which) {
        return (threadIdx.x / 32 * RESULTS + which) * 8 + threadIdx.x % 32 / 4;
    }

    // Channels past the last repeat it.
    INLINE void load_weights() {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int own = min(band.first_channel + slab_channel(half % RESULTS), Depthwise::COLUMNS - 1);
            const int channel = own + half / RESULTS * Depthwise::COLUMNS;
            const Element *weights = reinterpret_cast<const Element *>(p.matrix) + channel * p.matrix_pitch;
#pragma unroll
            for (int i = 0; i < TERMS / 8; i++)
                matrix[i / 2][half + i % 2 * 2] = reinterpret_cast<const uint32_t *>(weights + 8 * i)[threadIdx.x % 4];
#pragma unroll
            for (int tap = 0; tap < 9; tap++)
                filters[half][tap / 3][tap % 3] = reinterpret_cast<const Element *>(p.filters)[9 * channel + tap];
            pointwise[half].load(p.pointwise, channel);
            if (half < RESULTS)
                depthwise[half].load(p.depthwise, own);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int across = threadIdx.x % 4 * 8 + i;
            read |= ((uint32_t)(band.left + across) < p.width) << i;
            given |= band.gives(p, across) << i;
        }
    }

    // Gives the thread's pixels, between their neighbours. The depthwise convolution's padding is zero.
    INLINE void multiply(uint32_t pixels, int row, float (&values)[2][10]) const {
        const int lane = threadIdx.x % 32;
        float sums[4][4];
#pragma unroll
        for (int i = 0; i < 16; i++)
            sums[i / 4][i % 4] = pointwise[i % 4 / 2].bias;
#pragma unroll
        for (int i = 0; i < 2 * K_STEPS; i++) {
            uint32_t fragments[4];
            ldmatrix_x4<false>(fragments, pixels + (i % 2 * 16 + lane / 16 * 8 + lane % 8) * PIXEL_BYTES + i / 2 * 32 +
                                              (lane & 8) * 2);
            mma(sums[i % 2 * 2], matrix[i / 2], fragments);
            mma(sums[i % 2 * 2 + 1], matrix[i / 2], fragments + 2);
        }
#pragma unroll
        for (int i = 0; i < 16; i++)
            values[i / 8][1 + i % 8] = pointwise[i / 8].apply(p.pointwise, sums[i % 8 / 2][i / 8 * 2 + i % 2], 0);
        const uint32_t inside = (uint32_t)(band.top + row) < p.height ? read : 0;
        if (inside != 0xff)
#pragma unroll
            for (int i = 0; i < 16; i++)
                values[i / 8][1 + i % 8] = inside >> i % 8 & 1 ? values[i / 8][1 + i % 8] : 0;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            values[half][0] = __shfl_up_sync(~0u, values[half][8], 1);
            values[half][9] = __shfl_down_sync(~0u, values[half][1], 1);
        }
    }

    INLINE void add_row(int r, const float (&values)[2][10]) {
#pragma unroll
        for (int down = 2; down >= 0; down--)
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const int half = i / 8;
                float &sum = acc[(r + ROWS - down) % ROWS][half][i % 8];
                if (down == 0)
                    sum = half < RESULTS ? depthwise[half % RESULTS].bias : depthwise[0].gate_bias;
#pragma unroll
                for (int across = 0; across < 3; across++)
                    sum += values[half][i % 8 + across] * filters[half][down][across];
            }
    }

    INLINE void finish_row(int r, int row, uint32_t finished) {
        const auto &sums = acc[(r + 1) % ROWS];
#pragma unroll
        for (int which = 0; which < RESULTS; which++) {
            float results[8], sum = ADDS_NOTHING;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                results[i] = depthwise[which].apply(p.depthwise, sums[which][i], sums[1][i]);
                if (given >> i & 1)
                    sum += results[i];
            }
            if (POOLS && band.completes(row))
                pooled[which] += sum;
            shared_store_words(finished + finished_offset(r, column_at_place(slab_channel(which)), threadIdx.x % 4),
                               Eight<Depthwise::Stored>::of(results).words.items);
        }
    }

    INLINE void convolve(int first_row, uint32_t stage, uint32_t finished) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            float values[2][10];
            multiply(stage + r * STRIP_PIXELS * PIXEL_BYTES, first_row + r, values);
            add_row(r, values);
            finish_row(r, first_row + r, finished);
        }
    }

    // A warp takes eight pixels of 32 channels at a time.
    INLINE void store(int first_row, uint32_t finished) const {
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, across = warp % 4 * 8 + lane / 4;
#pragma unroll
        for (int i = 0; i < ROWS * RESULTS; i++) {
            const int r = i / RESULTS, first = (warp / 4 * RESULTS + i % RESULTS) * 32;
            const int channel = band.first_channel + first + lane % 4 * 8;
            const RowIndex<Depthwise::LOOPS> at(p.depthwise.loops, band.pixel(p, first_row + r - 1, across));
            Eight<Depthwise::Stored> results;
            ldmatrix_x4<true>(results.words.items, finished + finished_offset(r, first + lane, warp % 4));
            store_results<Depthwise>(band.completes(first_row + r) && band.gives(p, across) &&
                                         channel < Depthwise::COLUMNS,
                                     p.depthwise, at.offset(p.depthwise.store.at) + channel, results);
        }
    }

    INLINE void store_pooled() const {
        float *sums = reinterpret_cast<float *>(p.sums) + (int64_t)(blockIdx.x / p.slabs.size) * Depthwise::COLUMNS;
#pragma unroll
        for (int which = 0; which < RESULTS; which++) {
            const int channel = band.first_channel + slab_channel(which);
            float sum = pooled[which] + __shfl_xor_sync(~0u, pooled[which], 1);
            sum += __shfl_xor_sync(~0u, sum, 2);
            store_if(threadIdx.x % 4 == 0 && channel < Depthwise::COLUMNS, sums + channel, sum);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    sm80_pointwise_depthwise(const __grid_constant__ Arguments p) {
    extern __shared__ __align__(16) uint8_t dynamic_shared[];
    const uint32_t stages = (uint32_t)__cvta_generic_to_shared(dynamic_shared),
                   finished = stages + STAGES * STAGE_BYTES;
    const NormVectors vectors = {finished + 2 * FINISHED_BYTES};
    Walker walker = {p, Band(p)};
    if (p.waits_for_weights)
        pdl_wait();
    walker.load_weights();
    vectors.fill(p.norm, WARPS);
    pdl_wait();
    pdl_launch_dependents();
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++)
        fetch(p, walker.band, stage * ROWS, stages + stage * STAGE_BYTES);
    __syncthreads();

    // The stage of the rows from `first_row` on, the one before it, and where those rows' results go.
    uint32_t current = 0, before = (STAGES - 1) * STAGE_BYTES, side = 0;
#pragma unroll 1
    for (int first_row = 0;; first_row += ROWS) {
        const bool ends = first_row >= walker.band.rows + 2;
        cp_async_wait<STAGES - 2>();
        if (!ends)
            normalise(p, vectors, stages + current);
        __syncthreads();
        fetch(p, walker.band, first_row + (STAGES - 1) * ROWS, stages + before);
        if (first_row > 0)
            walker.store(first_row - ROWS, finished + FINISHED_BYTES - side);
        if (ends)
            break;
        walker.convolve(first_row, stages + current, finished + side);
        before = current;
        current = current == (STAGES - 1) * STAGE_BYTES ? 0 : current + STAGE_BYTES;
        side = FINISHED_BYTES - side;
    }
    if (POOLS)
        walker.store_pooled();
}
