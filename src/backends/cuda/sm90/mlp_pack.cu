// Lays out a thin MLP's weights as mlp.cu reads them: each panel in PANEL_BYTES_MAX, as swizzled rows of 64 terms, with
// both its columns and its terms in the order of column_at_place. A thread writes 16 bytes.
#include "codegen/mlp_panels.cuh"
#include "sm90/arguments.h"

static_assert(PANEL == CHUNK);

extern "C" __global__ void __launch_bounds__(MLP_PACK_THREADS) sm90_mlp_pack(const __grid_constant__ mlp_matrices p) {
    pdl_launch_dependents();
    const int index = blockIdx.x * MLP_PACK_THREADS + threadIdx.x, within = index % (PANEL_BYTES_MAX / 16);
    const Panel panel = panel_of(p, index / (PANEL_BYTES_MAX / 16));
    const int row = within / 8 % panel.columns, first = within / 8 / panel.columns * CHUNK + (within ^ row) % 8 * 8;
    pdl_wait();
    Pack<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int column = column_at_place(row), term = column_at_place(first + 2 * i);
        pairs.items[i] = load_if(first < panel.terms && panel.has(column, term),
                                 reinterpret_cast<const uint32_t *>(panel.at(column, term)));
    }
    reinterpret_cast<Pack<uint32_t, 4> *>(p.packed)[index] = pairs;
}
