/* The arguments of the attention kernels here. C and CUDA both read this file. */
#pragma once

typedef struct attention_arguments {
    attention_operand q, k, v;
    attention_masks masks;
    epilogue_arguments epilogue;
    fast_divmod value_slices, query_tiles, heads, heads_per_key;
    uint32_t item_count;
    int32_t queries, keys, head_size, zero_masked;
    int32_t windows, window_step; /* of window_attention.cu: the batch, and how far a team moves through it */
    float scale;
} attention_arguments;
