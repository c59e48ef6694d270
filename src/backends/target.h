/* The targets that exist. Each needs no device, so any can be planned for anywhere. */
#pragma once

#include "ir/target.h"

enum { ARCHITECTURE_MIN = 75, ARCHITECTURE_DEFAULT = 90 /* of the reference device */ };

/* No 16-bit floats, and tactics that pack their own weights. */
#define TARGET_CPU                                                                                                     \
    ((target){.quantized_types = DTYPE_BIT(INGOT_INT8) | DTYPE_BIT(INGOT_UINT8),                                       \
              .packed_matmuls = true,                                                                                  \
              .sums_groups_directly = true})

/* A typical GPU of the architecture, such as 90. A real one replaces the multiprocessors and the shared memory. */
target target_cuda(int architecture);

/* Data-centre parts have architectures that end in 0, up to 100; the rest have less shared memory and fewer units. */
static inline bool architecture_is_data_centre(int architecture) {
    return architecture == 80 || architecture == 90 || architecture / 10 == 10;
}

/* The shared memory that each of this many blocks may have, if they are to share a multiprocessor. */
static inline int target_block_bytes(const target *gpu, int blocks) {
    int reserved_bytes = gpu->architecture >= 80 ? 1024 : 0; /* by CUDA, for each block */
    return (gpu->shared_bytes + reserved_bytes) / blocks - reserved_bytes;
}
