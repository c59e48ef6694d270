/* The kernels of the level being compiled. */
#include "backends/cpu/kernels/vector.h"

#define CPU_KERNEL_ENTRY(result, name, parameters) .name = AT_LEVEL(name),

const cpu_kernels AT_LEVEL(kernels) = {.level = LEVEL_NAME,
                                       .lanes = LANES,
                                       .streams = STREAMS,
                                       .panel_vectors = PANEL_VECTORS,
                                       CPU_KERNEL_TABLE(CPU_KERNEL_ENTRY)};
