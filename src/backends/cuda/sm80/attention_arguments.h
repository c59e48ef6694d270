/* The arguments of the attention kernels here. C and CUDA both read this file. */
#pragma once

typedef struct attention_arguments {
    attention_operand q, k, v;
    attention_masks masks;
    epilogue_arguments epilogue;
    fast_divmod value_slices, query_tiles, heads, heads_per_key;
    uint32_t item_count;
    int32_t queries, keys, head_size, zero_masked;
    float scale;
    /* Of window_attention.cu: the batch, and how far a team moves through it. Then the elements from a tile of keys or
     * values to the window's next, and from its last to the first of the team's next window. */
    int32_t windows, window_step;
    int64_t key_steps[2], value_steps[2];
} attention_arguments;
