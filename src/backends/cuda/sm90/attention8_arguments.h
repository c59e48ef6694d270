/* The constants and arguments of 8-bit attention's two kernels. C and CUDA both read this file.
 *
 * The first packs keys and values into tiles that the second copies whole into shared memory, swizzled already: TILE
 * rows of `head` int8 codes, `value` rows of TILE e4m3 codes, ONES rows of ones, four scales for the keys and one for
 * the values. The second makes its own tiles of queries: TILE rows of `head` int8 codes, then a float scale for each.
 */
#pragma once

enum {
    ATTENTION8_TILE = 128,     /* queries, or keys */
    ATTENTION8_MEAN_KEYS = 64, /* evenly spaced, whose mean is taken from every key */
    ATTENTION8_ONES = 8,       /* channels added to the values, so that the tensor cores total the weights */
    ATTENTION8_QUERY_SCALE_BYTES = 4 * ATTENTION8_TILE,
    ATTENTION8_KEY_SCALE_BYTES = 128,
    ATTENTION8_PACK_THREADS = 256,
    ATTENTION8_THREADS = 384 /* two workers and the producer */
};

typedef struct attention8_operand {
    uint64_t address;
    int64_t batch_stride, head_stride, row_stride;
    fast_divmod tiles, heads;
    int32_t rows, width;
} attention8_operand;

typedef struct attention8_pack_arguments {
    attention8_operand k, v;
    uint64_t key_tiles;
} attention8_pack_arguments;

typedef struct attention8_arguments {
    epilogue_arguments epilogue;
    attention8_operand q;
    uint64_t key_tiles;
    fast_divmod heads_per_key;
    uint32_t item_count; /* of tiles of queries */
    int32_t keys;
    float scale;
} attention8_arguments;
