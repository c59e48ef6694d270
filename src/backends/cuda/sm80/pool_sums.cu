// Finishes a global pool from the sums that pointwise_depthwise.cu's blocks left, always in the same order. A block
// does eight channels of one image.
#include "codegen/row_program.cuh"
#include "sm80/pointwise_depthwise_arguments.h"

using given::Stored;

extern "C" __global__ void __launch_bounds__(POOL_SUMS_THREADS)
    sm80_pool_sums(const __grid_constant__ pool_sums_arguments p) {
    __shared__ float totals[POOL_SUMS_THREADS];
    pdl_launch_dependents();
    const int64_t image = blockIdx.x / (p.channels / 8);
    const int channel = blockIdx.x % (p.channels / 8) * 8 + threadIdx.x % 8;
    const float *sums = reinterpret_cast<const float *>(p.sums) + image * p.count * p.channels + channel;
    pdl_wait();
    float total = 0;
    for (int first = threadIdx.x / 8; first < p.count; first += 2 * POOL_SUMS_THREADS)
#pragma unroll
        for (int i = 0; i < 2 * POOL_SUMS_THREADS; i += POOL_SUMS_THREADS / 8)
            total += load_if(first + i < p.count, sums + (int64_t)(first + i) * p.channels);
    totals[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= 8)
        return;
#pragma unroll
    for (int i = 8; i < POOL_SUMS_THREADS; i += 8)
        total += totals[i + threadIdx.x];
    reinterpret_cast<Stored *>(p.result)[image * p.image_stride + channel * p.channel_stride] = Stored(total * p.scale);
}
