/* The constants and arguments of split_k_gemm.cu. C and CUDA both read this file. */
#pragma once

enum { SPLIT_K_TILE = 64, SPLIT_K_THREADS = 128 };

/* A's rows or B's columns, and K. Strides are in elements. */
typedef struct split_k_operand {
    uint64_t address;
    int64_t batch_stride, pitch; /* the pitch is along whichever of the two does not have stride 1 */
    int32_t size;
    fast_divmod tiles;
} split_k_operand;

typedef struct split_k_gemm_arguments {
    epilogue_arguments epilogue;
    split_k_operand a, b;
    uint64_t partials;
    fast_divmod splits, rows, fours; /* a row has `fours` groups of four columns */
    uint32_t four_count;             /* in the whole result */
    int32_t depth, finishes;
} split_k_gemm_arguments;
