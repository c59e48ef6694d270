/* The CUDA tactics, in the order in which a step tries them when nothing is timed. */
#include "backends/cuda/cublas.h"
#include "backends/cuda/cudnn.h"
#include "backends/cuda/map.h"
#include "backends/cuda/own_product.h"
#include "backends/cuda/plain.h"
#include "backends/cuda/row.h"

/* clang-format off */
const tactic *const cuda_tactics[] = {
    &hopper_few_rows_tactic,
    &hopper_narrow_conv_tactic,
    &hopper_product_tactic,
    &hopper_wide_attention_tactic,
    &hopper_attention_tactic,
    &own_attention_tactic,
    &short_attention_tactic,
    &depthwise_tactic,
    &map_tiled_tactic,
    &map_tactic,
    &group_norm_tactic,
    &row_resident_tactic,
    &row_streaming_tactic,
    &lines_tactic,
    &parcel_tactic,
    &cudnn_conv_tactic,
    &cublas_matmul_tactic,
    &cudnn_attention_tactic,
    &cublas_attention_tactic,
    &product_plain_tactic,
    &host_tactic,
    NULL
};
/* clang-format on */
