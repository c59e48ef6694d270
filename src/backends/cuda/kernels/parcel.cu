// Copies several buffers into one. Sources and their starts are aligned to a thread's share; their sizes need not be.
#include "common.cuh"
#include "parcel_arguments.h"

extern "C" __global__ void __launch_bounds__(PARCEL_THREADS) parcel(const __grid_constant__ parcel_arguments a) {
    grid_release_next();
    int at = (int)(blockIdx.x * PARCEL_THREADS + threadIdx.x) * PARCEL_THREAD_BYTES, part = 0;
    for (int i = 1; i < a.count; i++)
        part += a.starts_bytes[i] <= at;
    int within = at - a.starts_bytes[part], left = a.sizes_bytes[part] - within;
    const char *from = a.sources[part] + within;
    grid_wait();
    if (left >= PARCEL_THREAD_BYTES)
        *(uint4 *)(a.to + at) = *(const uint4 *)from;
    else
        for (int i = 0; i < left; i++)
            a.to[at + i] = from[i];
}
