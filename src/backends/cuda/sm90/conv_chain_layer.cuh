// One layer of conv_chain.cu, which includes this in the layer's namespace.
#include "sm90/narrow_layer.cuh"

using given::LAYER, given::STORES, given::WEIGHTS_AT, given::INPUT_AT, given::OUTPUT_AT;

constexpr int MARGIN = LAYERS - 1 - LAYER; // how far its results reach past the block's own, on every side
static_assert(CHANNELS % 16 == 0 && (!MARGIN || SLICE % 16 == 0) && (MARGIN || STORES));
static_assert(WEIGHTS_AT + WEIGHT_BYTES <= INPUT_AT && INPUT_AT + STAGES * STAGE_BYTES == OUTPUT_AT &&
              OUTPUT_AT <= BARRIERS_AT);

// Where the next layer reads a pixel's channel, which lies in the piece or the group of columns that starts at `first`.
INLINE uint32_t result_offset(int pixel, int first, int within) {
    int start = 0;
#pragma unroll
    for (int piece = 0; piece < 2; piece++)
        start += start + piece_channels(start, SLICE) <= first ? piece_channels(start, SLICE) : 0;
    const int row_bytes = 2 * piece_channels(start, SLICE), offset = pixel * row_bytes + 2 * (first - start + within);
    return (start ? piece_bytes(start) : 0) + (offset ^ (offset >> 7 & row_bytes / 16 - 1) << 4);
}

struct Layer {
    const conv_chain_arguments &p;
    const Patch patch;
    struct {
        int row, rows; // the input row being multiplied, and the number of output rows
    } at = {0, patch.rows + 2 * MARGIN};
    Finisher<> finisher;
    Ring<STAGES> input, output;
    Accumulator complete[SLOT];
    Row rows[2];
    bool own[2], in_image[2], pending;

    static INLINE void load(const conv_chain_arguments &p) {
        load_weights<LAYERS>(p.weights[LAYER], p.epilogues[LAYER].columns, false, shared_start() + WEIGHTS_AT, 0);
    }
    static INLINE int pixel(int half) {
        return threadIdx.x % WARPGROUP / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
    }

    INLINE void fetch(int row, uint32_t stage) const {
        if (threadIdx.x != 0 || row >= at.rows + 2)
            return;
        mbarrier_expect_tx(full(0, stage), (STRIP + 2) * 2 * CHANNELS);
        fetch_pieces(p.activations, shared_start() + INPUT_AT + stage * STAGE_BYTES, full(0, stage), patch.x - LAYERS,
                     patch.y - LAYERS + row, patch.image);
    }

    // The next layer's padding is zero.
    template <typename Sums>
    INLINE void pass_on(const Sums &sums) {
        const uint32_t stage = shared_start() + OUTPUT_AT + output.stage * bytes_from(0, SLICE);
        mbarrier_wait(empty(LAYER + 1, output.stage), output.parity ^ 1);
        finisher.give<STORES>(p.epilogues[LAYER], rows, own, sums, [&](int half, int first, const auto &values) {
            constexpr int W = sizeof values / sizeof *values;
            Pack<uint32_t, W / 2> pairs;
#pragma unroll
            for (int i = 0; i < W / 2; i++)
                pairs.items[i] = in_image[half] ? Element::pack(values[2 * i], values[2 * i + 1]) : 0;
            shared_store(stage + result_offset(pixel(half), first, threadIdx.x % 4 * W), pairs);
        });
        fence_proxy_async();
        mbarrier_arrive_if(true, full(LAYER + 1, output.stage));
        output.advance();
    }

    INLINE void store_pending() {
        if (!pending)
            return;
        if constexpr (MARGIN > 0)
            pass_on(complete);
        else
            finisher.store(p.epilogues[LAYER], rows, own, 0, complete);
    }

    // Starts the epilogue's loads for the row that is about to be complete.
    INLINE void load_next() {
        const uint32_t down = at.row - 2 - MARGIN;
        const int y = patch.y + down;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint32_t across = pixel(half) - MARGIN;
            const int x = patch.x + across;
            in_image[half] = (uint32_t)x < p.width && (uint32_t)y < p.height;
            own[half] = across < patch.columns && down < patch.rows;
            rows[half] = epilogue_row(p.epilogues[LAYER], patch.image, min(max(y, 0), p.height - 1),
                                      min(max(x, 0), p.width - 1));
        }
        finisher.load(p.epilogues[LAYER], rows, 0);
    }

    template <int FIRST_SLOT, int SLOTS>
    INLINE void step(Accumulator *acc, uint64_t weights) {
        mbarrier_wait(full(LAYER, input.stage), input.parity);

        fence_accumulators<SLOTS * SLOT>(acc);
        wgmma_fence();
        multiply_pieces<SLOTS>(acc, shared_start() + INPUT_AT + input.stage * STAGE_BYTES,
                               descriptor_at(weights, FIRST_SLOT * SLICE * ROW_BYTES));
        wgmma_commit();

        store_pending();
        if ((pending = FIRST_SLOT == 0))
            load_next();
        wgmma_wait<0>();
        fence_accumulators<SLOTS * SLOT>(acc);
        if constexpr (LAYER == 0) {
            named_barrier_sync(1, WARPGROUP);
            fetch(at.row + STAGES, input.stage);
        } else {
            mbarrier_release_if(true, empty(LAYER, input.stage));
        }
        input.advance();
        at.row++;
    }

    INLINE void fetch_first_rows() const {
        for (int stage = 0; stage < STAGES; stage++)
            fetch(stage, stage);
    }

    INLINE void run() {
        finisher.load_columns(p.epilogues[LAYER], 0);
        walk_segment(*this, swizzled_descriptor(shared_start() + WEIGHTS_AT));
        store_pending();
    }
};
