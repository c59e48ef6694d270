/* The constants and arguments of 8-bit attention's two kernels. C and CUDA both read this file.
 *
 * The first packs the operands into tiles that the second copies whole into shared memory, swizzled already:
 *   queries  TILE rows of `head` int8 codes, then a float scale for each
 *   keys     TILE rows of `head` int8 codes, `value` rows of TILE e4m3 codes, ONES rows of ones, four scales for the
 *            keys and one for the values */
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
    attention8_operand q, k, v;
    uint64_t query_tiles, key_tiles;
    uint32_t query_tile_count, key_tile_count;
    float scale;
} attention8_pack_arguments;

typedef struct attention8_arguments {
    epilogue_arguments epilogue;
    uint64_t query_tiles, key_tiles;
    fast_divmod head_tiles, heads, heads_per_key; /* the first counts tiles of queries */
    uint32_t item_count;
    int32_t queries, keys;
} attention8_arguments;
