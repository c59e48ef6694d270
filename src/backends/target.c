#include "backends/target.h"

target target_cuda(int architecture) {
    bool is_turing = architecture < 80;
    /* The mma.sync of Blackwell's data-centre cards only imitates FP8, in 16 bits. */
    bool has_fp8 = architecture >= 89 && architecture / 10 != 10;
    int shared_kib = is_turing ? 64 : !architecture_is_data_centre(architecture) ? 99 : architecture == 80 ? 163 : 227;
    return (target){.product_types = DTYPE_BIT(INGOT_FLOAT16) | (is_turing ? 0 : DTYPE_BIT(INGOT_BFLOAT16)),
                    .quantized_types =
                        DTYPE_BIT(INGOT_INT8) | DTYPE_BIT(INGOT_UINT8) | (has_fp8 ? DTYPE_BIT(INGOT_FLOAT8E4M3FN) : 0),
                    .symmetric_products = true,
                    .quantizes_in_steps = true,
                    .has_tf32 = !is_turing,
                    .product_alignment_bytes = 16,
                    .gated_epilogues = true,
                    .plain_epilogues = true,
                    .widens_channels = true,
                    .norms_move_rows = true,
                    .moments_apart_min = 1 << 22, /* a smaller norm takes about as long as one more launch */
                    .norms_join_products = architecture == 90,
                    .attention_masks = true,
                    .stores_half = true,
                    .lays_out_weights = true,
                    .merges_weights = true,
                    .unpacks_each_run = true,
                    .borders_in_place_min = 1 << 23, /* a copy then costs more than the borders' launches */
                    .compiles_kernels = true,
                    .overlaps_steps = true,
                    .copies_static_inputs = true,
                    .architecture = architecture,
                    .multiprocessors = architecture_is_data_centre(architecture) ? (architecture == 80 ? 108 : 132)
                                       : is_turing                               ? 40
                                                                                 : 64,
                    .shared_bytes = shared_kib << 10,
                    .has_cp_async = !is_turing,
                    .has_wgmma = architecture == 90,
                    .has_clusters = architecture >= 90,
                    .has_pdl = architecture >= 90};
}
