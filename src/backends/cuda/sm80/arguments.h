/* The arguments of the GEMM kernels here. C and CUDA both read this file. */
#pragma once

/* One axis of an implicit GEMM's images: frames, height or width. */
typedef struct gemm_axis {
    fast_divmod tiles, taps;
    int32_t input_size, result_size, stride, dilation, pad;
} gemm_axis;

typedef struct mma_gemm_arguments {
    epilogue_arguments epilogue;
    uint64_t input, weights;
    int64_t clip_bytes, frame_bytes; /* the input's strides */
    int32_t row_bytes, pixel_bytes;
    gemm_axis t, y, x;
    fast_divmod column_tiles, chunks;
    int32_t channels, weights_pitch;
    uint32_t tile_count,
        steps; /* a tile takes `steps` stages; narrow_conv.cu cuts tile_count stages into `steps` shares */
    int32_t backwards;
} mma_gemm_arguments;
