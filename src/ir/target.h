/* What a device can do, as named capabilities. The passes, the planner and the tactics read these, and never infer one
 * from another. backends/target.h has the targets that exist. */
#pragma once

#include "base/dtype.h"

typedef struct target {
    /* Products. */
    dtype_set product_types; /* the 16-bit types that they take as operands, besides fp32 */
    /* The 8-bit types that quantised products take, given constant weights. Others become fp32 products. */
    dtype_set quantized_types;
    /* Those run on tensor cores: their zero points are 0, they give fp32, and convolutions have one group. */
    bool symmetric_products;
    bool quantizes_in_steps;   /* SATURATE and QUANTIZE_ROWS have kernels, and may share a stored value's step */
    bool packed_matmuls;       /* a matmul may read 4-bit weights as they are stored */
    bool sums_groups_directly; /* a grouped convolution never transforms its operands, so it is exact on integers */
    bool has_tf32;
    /* Their K is padded with zeros to a multiple of this, and an operand is copied if that aligns it; 0 for neither. */
    int product_alignment_bytes;
    /* The epilogue of a matmul or a depthwise convolution may combine the two halves of its columns, as GEGLU does. */
    bool gated_epilogues;
    bool plain_epilogues; /* epilogues have no range tests, gathers or integers, so what has them is stored first */
    bool widens_channels; /* layers of an awkward width are faster with zero channels that align their rows */
    bool norms_move_rows; /* a norm reads shifted or partitioned rows as fast as any others */
    /* From this many elements, a group norm beside a product is two steps, its moments and a map, so that the products
     * can take them in; 0 for never. */
    int64_t moments_apart_min;
    /* A matmul of few rows can normalise them itself, if no scale or shift follows. */
    bool norms_join_products;
    bool attention_masks; /* attention may have a mask apart from its bias, with a summary of its tiles */

    /* Memory. */
    bool stores_half; /* if not, every float narrower than fp32 is stored as fp32 */
    /* Constant convolution weights are made dense and channels-last, and a constant matmul operand gets K at stride 1.
     * If not, they stay where they lie, with any strides, for tactics that pack weights themselves. */
    bool lays_out_weights;
    bool merges_weights; /* passes may combine weights; where they are packed from the file, that holds them twice */
    /* Each run unpacks the 4- and 2-bit weights that a product reads as floats. If not, the engine keeps the floats. */
    bool unpacks_each_run;
    /* From this many elements, replicate and reflect padding is written round a value where it lies; 0 for never. */
    int64_t borders_in_place_min;

    /* Runs. */
    bool compiles_kernels; /* for classes of shapes, so a build prepares those of its whole range */
    bool overlaps_steps;   /* independent steps may run at once, so small buffers are not reused */
    /* Small inputs that many steps read are first copied into one buffer, so that only that step sees them move. */
    bool copies_static_inputs;

    /* Of a GPU; else 0. */
    int architecture;    /* such as 90 */
    int multiprocessors; /* that tactics are chosen for; a device says how many there are to fill */
    int shared_bytes;    /* the most that one block may have */
    bool has_cp_async;
    bool has_wgmma; /* and TMA, as sm_90a alone has both */
    bool has_clusters;
    bool has_pdl; /* programmatic dependent launch */
} target;
