// Merges the summaries of each group of each image, a block for each, and writes its moments for all its channels.
#include "codegen/common.cuh"
#include "codegen/epilogue_arguments.h"
#include "codegen/product_run_arguments.h"
#include "generic/statistics.cuh"

using Statistic = Norm<float, true, given::CLAMPED>;

extern "C" __global__ void __launch_bounds__(MOMENTS_THREADS_MAX) generic_moments(const moments_arguments a) {
    constexpr int UNROLL = 8;
    const Statistic::State *states = (const Statistic::State *)a.summaries + (uint64_t)blockIdx.x * a.count;
    pdl_launch_dependents();
    pdl_wait();
    Statistic::State total = Statistic::empty();
    for (uint32_t first = threadIdx.x; first < a.count; first += UNROLL * blockDim.x) {
        Statistic::State next[UNROLL];
#pragma unroll
        for (int u = 0; u < UNROLL; u++)
            next[u] = first + u * blockDim.x < a.count ? states[first + u * blockDim.x] : Statistic::empty();
#pragma unroll
        for (int u = 1; u < UNROLL; u++)
            next[UNROLL - 1 - u] = Statistic::merge(next[UNROLL - 1 - u], next[UNROLL - u]);
        total = Statistic::merge(total, next[0]);
    }
    const Statistic::Finished found = Statistic::finish(merge_team<Statistic>(total, blockDim.x), a.epsilon);
    for (uint32_t i = threadIdx.x; i < a.members; i += blockDim.x) {
        a.moments[blockIdx.x * a.members + i] = found.mean;
        a.moments[(gridDim.x + blockIdx.x) * a.members + i] = found.scale;
    }
}
