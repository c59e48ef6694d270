/* The constants and arguments of the Hopper kernels. C and CUDA both read this file. */
#pragma once

enum {
    /* TMA lays a tile out with the 128-byte swizzle: rows of 64 elements, in a pattern that repeats every eight. */
    CHUNK = 64,
    ROW_BYTES = 128,
    SWIZZLE_BYTES = 1024,
    BARRIER_BYTES = 1024, /* set aside for a kernel's mbarriers */
    WARPGROUP = 128,      /* threads */
    WGMMA_ROWS = 64,
    WGMMA_COLUMNS_MAX = 256
};

typedef struct __attribute__((aligned(64))) tensor_map {
    uint64_t opaque[16];
} tensor_map;

enum {
    /* The producer has two warps. Beside two consumers it is a whole warpgroup, so that setmaxnreg can move its
     * registers to them: 128 * (24 + 2 * 240) is within a multiprocessor's 65,536. */
    GEMM_PRODUCER_THREADS = 64,
    GEMM_PRODUCER_REGISTERS = 24,
    GEMM_CONSUMER_REGISTERS = 240,
    /* A prologue has a fourth warpgroup, and each consumer then this many. */
    GEMM_PROLOGUE_REGISTERS = 72,
    GEMM_CONSUMER_REGISTERS_WITH_PROLOGUE = 208
};

typedef struct gemm_arguments {
    tensor_map activations, weights;
    epilogue_arguments epilogue;
    fast_divmod tiles_n, tiles_w, tiles_h;
    int32_t tile_count; /* for each cluster */
    int32_t backwards;
    int32_t images, height, width; /* of the result */
    int32_t channels;
    int32_t taps_h, taps_w, stride_h, stride_w, dilation_h, dilation_w, pad_h, pad_w;
    /* Of a 3-D convolution, whose `images` are the frames of one clip. */
    fast_divmod tiles_t;
    int32_t clips, taps_t, stride_t, dilation_t, pad_t;
    int32_t waits_for_weights;
} gemm_arguments;

enum { NARROW_STRIP = WGMMA_ROWS, NARROW_PIECE_KINDS = 4, NARROW_GAP = 2 };

typedef struct narrow_conv_arguments {
    tensor_map activations[NARROW_PIECE_KINDS]; /* in boxes of 64, 32, 16 and 8 channels */
    epilogue_arguments epilogue;
    uint64_t weights;
    fast_divmod slices, strips, strip_places; /* strips across one image; the height and the gap */
    int32_t strip_count, height, width;       /* of the result */
    int32_t block_places, longer_blocks;      /* the first `longer_blocks` blocks have one place more */
    int32_t pad_h, pad_w;
    int32_t backwards, waits_for_weights;
} narrow_conv_arguments;

typedef struct skinny_norm_arguments {
    uint64_t source, result;
    int64_t source_pitch, result_pitch;
    float inverse_length, epsilon;
} skinny_norm_arguments;

enum { CHAIN_LAYERS_MAX = 3 };

typedef struct conv_chain_arguments {
    tensor_map activations[NARROW_PIECE_KINDS];
    epilogue_arguments epilogues[CHAIN_LAYERS_MAX];
    uint64_t weights[CHAIN_LAYERS_MAX];
    fast_divmod strips, bands;
    int32_t height, width, strip_width, band_height;
    int32_t waits_for_weights;
} conv_chain_arguments;

typedef struct skinny_gemm_arguments {
    tensor_map activations, weights;
    epilogue_arguments epilogue;
    uint64_t weights_address;
    int64_t weights_pitch;
    fast_divmod tile_count, row_tiles, column_tiles;
    int32_t rows, summed;
    int32_t batch_step; /* 0 if every product of the batch has the same activations, else 1 */
    int32_t tile_rows;  /* even shares of the rows, as TMA is slow to fill those past the end */
    int32_t waits_for_weights;
    skinny_norm_arguments norm;
} skinny_gemm_arguments;

/* A consumer of panel_stream.cuh has what the producer's warpgroup leaves, by whether there are two or three. */
enum { STREAM_REGISTERS_OF_TWO = 240, STREAM_REGISTERS_OF_THREE = 160, PACK_THREADS = 256 };

/* Warpgroups: two that mix values, one that scores, and the producer. */
enum { WIDE_THREADS = 4 * WARPGROUP };

typedef struct wide_attention_arguments {
    tensor_map q, k, v;
    epilogue_arguments epilogue;
    fast_divmod query_tiles, heads, heads_per_key;
    int32_t queries, keys, zero_masked;
    float scale;
} wide_attention_arguments;
