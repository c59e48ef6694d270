/* A stand-in for NVIDIA's driver, NVRTC and NVTX. Its memory is the host's and its copies are real, but kernels do
 * nothing.
 */
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "../tripwire.h"

#define MOCK_EXPORT __attribute__((visibility("default")))

typedef struct mock_gpu {
    tripwire calls;   /* of the functions that can fail */
    atomic_long open; /* allocations, streams, events, modules, graphs and programs */
    atomic_size_t held_bytes;
    size_t largest_allowed;
    const char *refused_kernel; /* NVRTC fails on a source that holds this text; NULL for none */
    atomic_long compilations, graphs_launched, nodes_updated, launches_in_ranges;
    int open_ranges;
    char last_range[256];
} mock_gpu;

MOCK_EXPORT extern mock_gpu gpu;

#define MOCK_DECLARE(name, symbol, parameters) MOCK_EXPORT int symbol parameters;
#define MAY_FAIL(code)                                                                                                 \
    if (tripwire_fails(&gpu.calls, __func__))                                                                          \
    return code
