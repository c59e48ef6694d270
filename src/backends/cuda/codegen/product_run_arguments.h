/* What a product's kernel needs for the other steps of its run. C and CUDA both read this file. */
#pragma once

/* These follow the kernel's own arguments. */
typedef struct run_arguments {
    epilogue_arguments before, after; /* the map that feeds the product, and the step on its rows */
    uint64_t summaries;               /* for the moments: [images, units, summaries of an image] */
    fast_divmod image_tiles;          /* the row tiles in one image of the moments */
    fast_divmod period;               /* tiles this far apart have the same warps, and so share their summaries */
    uint64_t weights;                 /* of a pointwise product */
    int64_t weights_pitch;
    fast_divmod pitch; /* from one row of the product to the next, where it is stored */
    uint32_t row_tiles, units;
    uint32_t frames, height, width; /* of a convolution's input */
    float epsilon;
} run_arguments;

/* Some elements' count and mean, and the sum of their squared distances from it. */
typedef struct summary {
    float count, mean, squares;
} summary;

enum { MOMENTS_THREADS_MAX = 1024 };

typedef struct moments_arguments {
    float *moments;
    const summary *summaries; /* [images, groups, count] */
    uint32_t count, members;
    float epsilon;
} moments_arguments;
