// A copy that takes WAYS interleaved sequences apart, as from filters [O, I, taps] to [O, taps, I].
//
// A thread owns DEINTERLEAVE_LANES neighbouring places of every sequence. They are one run of the source, which it
// loads as whole vectors, and one vector of each of the result's rows.
#include "codegen/common.cuh"
#include "generic/deinterleave_arguments.h"

using given::WAYS, given::From, given::To;
constexpr int LANES = DEINTERLEAVE_LANES;
static_assert(WAYS <= DEINTERLEAVE_WAYS_MAX, "the run stays in registers");

extern "C" __global__ void __launch_bounds__(DEINTERLEAVE_THREADS)
    generic_deinterleave(const __grid_constant__ deinterleave_arguments a) {
    pdl_launch_dependents();
    const uint32_t item = blockIdx.x * DEINTERLEAVE_THREADS + threadIdx.x;
    const uint32_t plane = item / a.row_items, place = item % a.row_items;
    const From *from = (const From *)a.from + (int64_t)item * WAYS * LANES;
    To *to = (To *)a.to + ((int64_t)plane * WAYS * a.row_items + place) * LANES;
    pdl_wait();
    if (item >= a.item_count)
        return;
    Pack<From, LANES> run[WAYS];
#pragma unroll
    for (int i = 0; i < WAYS; i++)
        run[i] = load_pack<LANES>(from + i * LANES);
#pragma unroll
    for (int way = 0; way < WAYS; way++) {
        float values[LANES];
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            values[lane] = run[(lane * WAYS + way) / LANES].items[(lane * WAYS + way) % LANES];
        store_pack<LANES>(to + (int64_t)way * a.row_items * LANES, values);
    }
}
