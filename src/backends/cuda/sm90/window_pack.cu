// Packs what window_block.cu reads: for each head a panel with its columns of Q, K and V, and after those each head's
// bias, as a warpgroup's threads hold its scores. Keys past the last get minus infinity. A thread writes 16 bytes.
#include "codegen/mlp_panels.cuh"
#include "sm90/panel_pack.cuh"

#include "codegen/attention_mask_arguments.h"
#include "sm90/window_block_arguments.h"

using given::Bias, given::HEADS;

constexpr int PANEL_PIECES = 3 * WINDOW_HEAD * UP_TERMS / 8, BIAS_COUNT = 16 / sizeof(Bias);
constexpr int THREAD_PIECES = WINDOW_TOKENS / 2 / BIAS_COUNT; // of one head's bias

INLINE Pack<uint32_t, 4> weight_piece(const window_pack_arguments &p, int index) {
    return pack_piece(index % PANEL_PIECES, 3 * WINDOW_HEAD, [&](int column, int term) {
        const int which = column / WINDOW_HEAD,
                  head = p.columns.first[which] + index / PANEL_PIECES * p.columns.step[which];
        const uint16_t *row = reinterpret_cast<const uint16_t *>(p.weights.up.address) +
                              (head * WINDOW_HEAD + column % WINDOW_HEAD) * p.weights.up.pitch;
        return load_if(term < given::UP_TERMS, reinterpret_cast<const uint32_t *>(row + term));
    });
}

INLINE Pack<Bias, BIAS_COUNT> bias_piece(const window_pack_arguments &p, int index) {
    const int thread = index % WARPGROUP, first = index / WARPGROUP % THREAD_PIECES * BIAS_COUNT;
    const Bias *head =
        reinterpret_cast<const Bias *>(p.bias.address) + index / WARPGROUP / THREAD_PIECES * p.bias.strides[1];
    Pack<Bias, BIAS_COUNT> piece;
#pragma unroll
    for (int i = 0; i < BIAS_COUNT; i++) {
        const int own = first + i, query = thread / 32 * 16 + own / 16 * 8 + thread % 32 / 4;
        const int key = own % 16 / 2 * 8 + thread % 4 * 2 + own % 2;
        const Bias value =
            head[min(query, p.tokens - 1) * p.bias.strides[2] + min(key, p.tokens - 1) * p.bias.strides[3]];
        piece.items[i] = key < p.tokens ? value : Bias(MINUS_INFINITY);
    }
    return piece;
}

extern "C" __global__ void __launch_bounds__(PACK_THREADS)
    sm90_window_pack(const __grid_constant__ window_pack_arguments p) {
    pdl_launch_dependents();
    const int index = blockIdx.x * PACK_THREADS + threadIdx.x;
    pdl_wait();
    if (index < HEADS * PANEL_PIECES)
        reinterpret_cast<Pack<uint32_t, 4> *>(p.weights.packed)[index] = weight_piece(p, index);
    else
        reinterpret_cast<Pack<Bias, BIAS_COUNT> *>(p.weights.packed)[index] =
            bias_piece(p, index - HEADS * PANEL_PIECES);
}
