/* The arguments of flash_attention.cu. C and CUDA both read this file. */
#pragma once

typedef struct flash_attention_arguments {
    tensor_map q, k, v;
    epilogue_arguments epilogue;
    fast_divmod query_tiles, heads, heads_per_key;
    uint32_t whole_items, item_count; /* a whole item or tile has queries for every worker */
    int32_t whole_tiles, queries, keys, zero_masked;
    float scale;
    attention_masks masks;
    /* Where items are uneven: how many of them go in pairs, and the heads, of all batches, that have the rest. */
    uint32_t paired_items, first_tail_head;
    fast_divmod tail_heads;
} flash_attention_arguments;
