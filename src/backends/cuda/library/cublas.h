/* cuBLASLt: batched matrix products with fp32, fp64 or int32 accumulation, as parts of a launch. */
#pragma once

#include "backends/cuda/device.h"
#include "backends/cuda/library/library_epilogue.h"

/* result [B, M, N] = epilogue(a [B, M, K] * b [B, K, N]). The result and the residual have N at stride 1. */
typedef struct gemm {
    view a, b, result;
    library_epilogue epilogue;
    bool allows_tf32;
} gemm;

/* Whether the library loads; a failure is reported once. Always true on a device that only builds. */
bool cublas_available(device *d);
/* Adds "`prefix` algorithm=..." for up to `count` of the algorithms that the library ranks after its first. */
void cublas_propose(const preparation *with, const gemm *problem, const char *prefix, int count, candidates *out);
/* `config` may name an algorithm; with none, the library chooses. Calls that are given one `scratch`, which starts
 * zeroed, share their workspace. */
typedef struct cublas_scratch {
    location at;
    int64_t size_bytes;
} cublas_scratch;
MUST_USE status cublas_append(sequence *to, const gemm *problem, const char *config, cublas_scratch *scratch);

void cublas_release(cuda_device *d);
/* For the doctor. */
MUST_USE status cublas_version(int driver_major, size_t *out);
extern const vendor_library cublas_library;
