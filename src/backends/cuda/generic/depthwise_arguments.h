/* The arguments of depthwise.cu. C and CUDA both read this file. */
#pragma once

enum { DEPTHWISE_THREADS = 128, DEPTHWISE_PITCH_SPARE = 4 };

/* One spatial axis of a depthwise convolution. */
typedef struct depthwise_axis {
    int64_t stride; /* of the input, in elements */
    fast_divmod dilation;
    int32_t input_size, result_size, pad;
} depthwise_axis;

typedef struct depthwise_arguments {
    epilogue_arguments epilogue;
    uint64_t input, weights;
    int64_t image_stride;
    depthwise_axis y, x;
    fast_divmod slabs, lanes;             /* a slab has `lanes` vectors of channels */
    fast_divmod band_rows, across, bands; /* in patches */
    uint32_t images, block_patches, waits_for_weights;
} depthwise_arguments;
