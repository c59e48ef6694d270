// A 2-D convolution with one filter for each channel, on the ordinary cores of any GPU.
//
// Layout: 16-bit T, channels last, in aligned vectors of V channels. Weights are constant. Accumulators are fp32.
// Tiling: a thread computes a patch of ROWS x COLUMNS pixels of one vector, and reads each input of the patch once. A
// block keeps the weights of a slab of channels in shared memory. Its patches go down a band of the image and then
// across, so that their borders meet in L1. A dilated patch's pixels lie as far apart as the taps, and so still share
// their inputs. Under a gate, the thread then does the same for its vector in the second half of the channels.
#include "generic/depthwise_arguments.h"

using given::T, given::V, given::ROWS, given::COLUMNS, given::TAPS_H, given::TAPS_W, given::STRIDE_H, given::STRIDE_W,
    given::SLAB, given::HALVES;
constexpr int PITCH = SLAB + DEPTHWISE_PITCH_SPARE;
static_assert(sizeof(T) == 2 && PITCH % V == 0, "weights are read as aligned vectors");

constexpr int TAPS = TAPS_H * TAPS_W;
constexpr int INPUT_ROWS = (ROWS - 1) * STRIDE_H + TAPS_H, INPUT_COLUMNS = (COLUMNS - 1) * STRIDE_W + TAPS_W;
// Small kernels wait for memory, so all their loads should be in flight together. Large ones would only add code.
constexpr int UNROLLED_ROWS = TAPS <= 25 ? INPUT_ROWS : 1;

typedef float Weights[TAPS][PITCH];
typedef float Accumulators[ROWS][COLUMNS][V];

INLINE void load_weights(const depthwise_arguments &p, int half, int first_channel, Weights &weights) {
    const T *from =
        reinterpret_cast<const T *>(p.weights) + (int64_t)(half * p.epilogue.columns + first_channel) * TAPS;
    const int count = min((int)p.lanes.size * V, p.epilogue.columns - first_channel) * TAPS;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += DEPTHWISE_THREADS)
        weights[i % TAPS][i / TAPS] = from[i];
}

// The first pixel of a patch along an axis.
template <int SIZE>
INLINE int patch_start(const depthwise_axis &axis, uint32_t patch) {
    const uint32_t phase = take_remainder(patch, axis.dilation);
    return patch * SIZE * axis.dilation.size + phase;
}

// Gives zeros for padding.
template <int N>
INLINE void load_vector(bool inside, const T *from, float (&values)[N]) {
    if constexpr (N == 1) {
        values[0] = load_if(inside, from);
    } else {
        const auto pairs = load_if(inside, reinterpret_cast<const Pack<uint32_t, N / 2> *>(from));
#pragma unroll
        for (int i = 0; i < N; i++)
            values[i] = half_of_pair<T>(pairs.items[i / 2], i % 2);
    }
}

INLINE void add_row(const float (&inputs)[INPUT_COLUMNS][V], const float *weights, float (&acc)[COLUMNS][V]) {
#pragma unroll
    for (int tap = 0; tap < TAPS_W; tap++) {
        const Pack<float, V> weight = load_pack<V>(weights + tap * PITCH);
#pragma unroll
        for (int i = 0; i < COLUMNS * V; i++)
            acc[i / V][i % V] += inputs[i / V * STRIDE_W + tap][i % V] * weight.items[i % V];
    }
}

// `image` and `weights` point at the thread's channels, and y and x are the patch's first result.
INLINE void convolve(const depthwise_arguments &p, const T *image, const float *weights, int y, int x,
                     Accumulators &acc) {
    const int left = x * STRIDE_W - p.x.pad;
    const int64_t step = p.x.dilation.size * p.x.stride;
#pragma unroll UNROLLED_ROWS
    for (int row = 0; row < INPUT_ROWS; row++) {
        const int input_y = y * STRIDE_H - p.y.pad + row * p.y.dilation.size;
        const uint32_t width = (uint32_t)input_y < p.y.input_size ? p.x.input_size : 0;
        const T *from = image + input_y * p.y.stride + left * p.x.stride;
        float inputs[INPUT_COLUMNS][V];
#pragma unroll
        for (int i = 0; i < INPUT_COLUMNS; i++)
            load_vector(left + i * p.x.dilation.size < width, from + i * step, inputs[i]);
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            if (const int tap = row - i * STRIDE_H; tap >= 0 && tap < TAPS_H)
                add_row(inputs, weights + tap * TAPS_W * PITCH, acc[i]);
    }
}

INLINE void finish(const depthwise_arguments &p, int image, int channel, int y, int x, const Accumulators &acc,
                   const Accumulators &gate) {
    const Columns<V> columns = epilogue_columns<V>(p.epilogue, channel);
#pragma unroll
    for (int row = 0; row < ROWS; row++, y += p.y.dilation.size) {
        Row places[COLUMNS];
        Loaded<V> loaded[COLUMNS];
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
            places[i] = epilogue_row(p.epilogue, image, min(y, p.y.result_size - 1),
                                     min(x + i * (int)p.x.dilation.size, p.x.result_size - 1));
            loaded[i] = epilogue_load<V>(p.epilogue, places[i], channel);
        }
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
            const bool inside = y < p.y.result_size && x + i * (int)p.x.dilation.size < p.x.result_size;
            epilogue_store<V>(p.epilogue, places[i], inside, channel, columns, loaded[i], acc[row][i], gate[row][i]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(DEPTHWISE_THREADS)
    generic_depthwise(const __grid_constant__ depthwise_arguments p) {
    __shared__ __align__(16) Weights weights[HALVES];
    pdl_launch_dependents();
    uint32_t block = blockIdx.x, patch = threadIdx.x;
    const int first_channel = take_remainder(block, p.slabs) * p.lanes.size * V;
    const int lane_channel = take_remainder(patch, p.lanes) * V, channel = first_channel + lane_channel;
    if (p.waits_for_weights)
        pdl_wait();
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        load_weights(p, half, first_channel, weights[half]);
    __syncthreads();
    pdl_wait();
    if (patch >= p.block_patches || channel >= p.epilogue.columns)
        return;

    patch += block * p.block_patches;
    const uint32_t in_band = take_remainder(patch, p.band_rows);
    const int x = patch_start<COLUMNS>(p.x, take_remainder(patch, p.across));
    const int y = patch_start<ROWS>(p.y, take_remainder(patch, p.bands) * p.band_rows.size + in_band);
    const uint32_t image = patch;
    if (image >= p.images || y >= p.y.result_size || x >= p.x.result_size)
        return;
    const T *input = reinterpret_cast<const T *>(p.input) + image * p.image_stride + channel;
    Accumulators acc[HALVES] = {};
#pragma unroll
    for (int half = 0; half < HALVES; half++)
        convolve(p, input + half * p.epilogue.columns, &weights[half][0][lane_channel], y, x, acc[half]);
    finish(p, image, channel, y, x, acc[0], acc[HALVES - 1]);
}
