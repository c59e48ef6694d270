/* The CUDA back end's tactics. tactics.c gives their order. */
#pragma once

#include "backends/backend.h"

extern const tactic sm90_skinny_gemm_tactic, sm90_skinny_norm_gemm_tactic, sm90_narrow_conv_tactic, sm90_gemm_tactic,
    sm90_wide_attention_tactic, sm90_attention8_tactic, sm90_flash_attention_tactic;
extern const tactic sm80_flash_attention_tactic, sm80_short_attention_tactic, sm80_skinny_gemm_tactic,
    sm80_narrow_conv_tactic, sm80_conv_tactic, sm80_gemm_tactic;
extern const tactic sm80_window_attention_tactic, sm80_split_k_gemm_tactic;
extern const tactic depthwise_tactic, map_tactic, map_tiled_tactic, group_norm_tactic, row_resident_tactic,
    row_streaming_tactic, along_axis_tactic, static_inputs_tactic, naive_gemm_tactic, host_tactic;
extern const tactic top_k_tactic, random_tactic, suppress_tactic, roi_align_tactic, fourier_tactic, recurrent_tactic;
extern const tactic deinterleave_tactic, low_rank_update_tactic, row_map_tactic, sm90_gemm_run_tactic,
    sm80_gemm_run_tactic;
extern const tactic copies_tactic, lookup_tactic, shallow_gemm_tactic;
extern const tactic sm90_conv_chain_tactic, sm90_mlp_tactic, sm90_window_block_tactic, sm80_mlp_tactic,
    sm80_pointwise_depthwise_tactic;
extern const tactic cudnn_conv_tactic, cudnn_attention_tactic, cublas_matmul_tactic, cublas_attention_tactic;
