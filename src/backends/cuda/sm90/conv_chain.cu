// Two or three narrow 3x3 convolutions in a row, whose middle results stay in shared memory.
//
// Layout: as narrow_conv.cu, in 16 bits, with up to 64 channels and a padding of one. Layer N's constants and epilogue
// are in the namespace layerN.
// Tiling: a block walks down one band of a strip, with a warpgroup for each layer. Each works as narrow_conv.cu's do,
// and passes its rows to the next through a ring of STAGES. Earlier layers compute a margin round the block's own
// pixels.
#include "sm80/cp_async.cuh"

using given::Element, given::LAYERS, given::STAGES, given::BLOCKS, given::BARRIERS_AT, given::SHARED_BYTES;

static_assert(LAYERS >= 2 && LAYERS <= CHAIN_LAYERS_MAX && STAGES >= 2 && 16 * LAYERS * STAGES <= BARRIER_BYTES);
static_assert(SWIZZLE_BYTES + BARRIERS_AT + BARRIER_BYTES <= SHARED_BYTES);

// The block's own pixels.
struct Patch {
    int image, x, y, columns, rows;

    INLINE explicit Patch(const conv_chain_arguments &p) {
        uint32_t block = blockIdx.x;
        x = take_remainder(block, p.strips) * p.strip_width;
        y = take_remainder(block, p.bands) * p.band_height;
        image = block;
        columns = min(p.strip_width, p.width - x);
        rows = min(p.band_height, p.height - y);
    }
};

// Of a layer's input.
INLINE uint32_t full(int layer, uint32_t stage) {
    return shared_start() + BARRIERS_AT + 16 * (layer * STAGES + stage);
}

INLINE uint32_t empty(int layer, uint32_t stage) {
    return full(layer, stage) + 8;
}

namespace layer0 {
#include "sm90/conv_chain_layer.cuh"
}
namespace layer1 {
#include "sm90/conv_chain_layer.cuh"
}
#if HAS_THIRD_LAYER
namespace layer2 {
#include "sm90/conv_chain_layer.cuh"
}
#else
namespace layer2 = layer1;
#endif

extern "C" __global__ void __launch_bounds__(WARPGROUP *LAYERS, BLOCKS)
    sm90_conv_chain(const __grid_constant__ conv_chain_arguments p) {
    const int layer = warp_index() / 4;
    const Patch patch(p);
    if (threadIdx.x == 0) {
        tensor_map_prefetch(layer0::map_of(p.activations, layer0::piece_channels(0)));
        for (int i = 0; i < LAYERS * STAGES; i++) {
            mbarrier_init(full(0, i), i < STAGES ? 1 : WARPGROUP);
            mbarrier_init(empty(0, i), WARPGROUP / 32);
        }
        fence_mbarrier_init();
    }
    if (p.waits_for_weights)
        pdl_wait();
    layer0::Layer::load(p);
    layer1::Layer::load(p);
    if (LAYERS > 2)
        layer2::Layer::load(p);
    pdl_wait();
    pdl_launch_dependents();
    layer0::Layer{p, patch}.fetch_first_rows();
    cp_async_wait<0>();
    fence_proxy_async();
    __syncthreads();
    if (layer == 0)
        layer0::Layer{p, patch}.run();
    else if (layer == 1 || LAYERS == 2)
        layer1::Layer{p, patch}.run();
    else
        layer2::Layer{p, patch}.run();
}
