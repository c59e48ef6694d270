// Packs a thin MLP's weights for mlp.cu, each panel in PANEL_BYTES_MAX. A thread writes 16 bytes.
#include "codegen/mlp_panels.cuh"
#include "sm90/panel_pack.cuh"

static_assert(PANEL == CHUNK);

extern "C" __global__ void __launch_bounds__(PACK_THREADS) sm90_mlp_pack(const __grid_constant__ mlp_matrices p) {
    pdl_launch_dependents();
    const int index = blockIdx.x * PACK_THREADS + threadIdx.x, within = index % (PANEL_BYTES_MAX / 16);
    const Panel panel = panel_of(p, index / (PANEL_BYTES_MAX / 16));
    pdl_wait();
    reinterpret_cast<Pack<uint32_t, 4> *>(p.packed)[index] =
        pack_piece(within, panel.columns, [&](int column, int term) {
            return load_if(term < panel.terms && panel.has(column, term),
                           reinterpret_cast<const uint32_t *>(panel.at(column, term)));
        });
}
