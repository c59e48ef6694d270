/* The arguments of pointwise_depthwise.cu and pool_sums.cu. C and CUDA both read this file. */
#pragma once

/* A strip reads STRIP_PIXELS across, and gives all but the outer two. A stage has STRIP_STAGE_ROWS of them. */
enum { STRIP_PIXELS = 32, STRIP_RESULTS = STRIP_PIXELS - 2, STRIP_STAGE_ROWS = 3, POOL_SUMS_THREADS = 256 };

typedef struct pointwise_depthwise_arguments {
    row_source_arguments source;
    row_program_arguments norm, pointwise, depthwise;
    uint64_t matrix, filters;
    uint64_t sums; /* fp32 [images, bands * strips, channels], if it pools */
    fast_divmod slabs, strips, bands;
    int32_t matrix_pitch, height, width, band_rows, waits_for_weights;
} pointwise_depthwise_arguments;

typedef struct pool_sums_arguments {
    uint64_t sums, result;
    int64_t image_stride, channel_stride; /* of the result */
    int32_t count, channels;
    float scale;
} pool_sums_arguments;
