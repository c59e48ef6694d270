/* Our own kernels: compiled by NVRTC, cached, and launched. */
#pragma once

#include "backends/backend.h"

/* Owned by the device, and shared by every launch with the same source. */
typedef struct cuda_kernel cuda_kernel;

/* A constant that a kernel is compiled with. The kernel declares it with `using given::NAME`, and checks it. */
typedef struct kernel_constant {
    const char *name;
    int64_t value;
} kernel_constant;

/* The list ends with a NULL name. */
void cuda_print_constants(text *to, const kernel_constant *list);
#define PRINT_CONSTANTS(to, ...) cuda_print_constants(to, (const kernel_constant[]){__VA_ARGS__, {NULL}})

/* Asks for the kernel in the file `name`.cu, such as "sm90/gemm", whose function is then called sm90_gemm. `source`
 * holds the text to put before it, its constants and perhaps a fused expression, and is released. The back end's
 * `compile` makes the kernel ready. `shared_bytes` is the most dynamic shared memory that a launch will ask for. */
MUST_USE status cuda_kernel_request(device *d, const char *name, text *source, int shared_bytes,
                                    const cuda_kernel **out);
/* What the cache keeps its code under. */
digest cuda_kernel_key(const cuda_kernel *kernel);

typedef struct cuda_grid {
    unsigned blocks[3];
    unsigned threads;
    unsigned shared_bytes;
    unsigned cluster; /* blocks per cluster along x; 0 for none */
} cuda_grid;

/* Blocks along x alone. A cluster of one block is none. */
static inline cuda_grid cuda_grid_of(int64_t blocks, int threads, int64_t shared_bytes, int cluster) {
    return (cuda_grid){
        {(unsigned)blocks, 1, 1}, (unsigned)threads, (unsigned)shared_bytes, cluster > 1 ? (unsigned)cluster : 0};
}

/* A kernel takes one struct by value, of at most 4 KB. From sm_90 on it is launched with programmatic dependent launch
 * (PDL), so every thread calls pdl_wait() (codegen/common.cuh) before it touches global memory, but for weights that no
 * step writes. */
MUST_USE status cuda_kernel_launch(const cuda_kernel *kernel, const cuda_grid *grid, const void *arguments,
                                   const invocation *where);

/* The device address of the queue's fault flag, which a kernel sets to 1 for an index out of range. */
void *cuda_fault_flag(const queue *of);
/* The device address of the queue's slots for watched outputs, a pointer each (see raise_if in codegen/common.cuh). */
void *cuda_watch_slots(const queue *of);

/* A tiled tensor map for Hopper's tensor memory accelerator (TMA), over 16-bit elements. Axis 0 is innermost, at
 * stride 1. */
typedef struct tensor_map_layout {
    int rank;
    uint64_t sizes[5], strides_bytes[5];
    uint32_t box[5], steps[5];
    int swizzle_bytes; /* 0, 32, 64 or 128 */
} tensor_map_layout;

/* Writes the 128-byte map, at any alignment. Elements outside the tensor read as zero. */
MUST_USE status cuda_tensor_map_encode(const queue *of, const tensor_map_layout *layout, const void *address,
                                       void *map);
