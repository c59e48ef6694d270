/* The constants and arguments of shallow_gemm.cu. C and CUDA both read this file. */
#pragma once

enum { SHALLOW_GEMM_TILE = 64, SHALLOW_GEMM_THREADS = 256 };

/* A's rows or B's columns, and K. Strides are in elements. */
typedef struct shallow_gemm_operand {
    uint64_t address;
    int64_t batch_stride, stride, k_stride;
    int32_t size;
    fast_divmod tiles;
} shallow_gemm_operand;

typedef struct shallow_gemm_arguments {
    epilogue_arguments epilogue;
    shallow_gemm_operand a, b;
    int32_t depth;
} shallow_gemm_arguments;
