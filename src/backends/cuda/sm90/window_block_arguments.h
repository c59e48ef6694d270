/* The arguments of window_block.cu and window_pack.cu. C and CUDA both read this file. */
#pragma once

/* A head's width, and the most tokens in a window. */
enum { WINDOW_HEAD = 32, WINDOW_TOKENS = 64 };

/* Where Q, K and V lie among the projection's columns, in heads. */
typedef struct window_columns {
    int32_t first[3], step[3];
} window_columns;

typedef struct window_pack_arguments {
    mlp_matrices weights;
    attention_operand bias;
    window_columns columns;
    int32_t tokens;
} window_pack_arguments;

typedef struct window_block_arguments {
    mlp_arguments projection;
    epilogue_arguments epilogue;
    attention_masks masks;
    window_columns columns;
    int32_t windows, tokens, zero_masked;
    float scale;
} window_block_arguments;
