// Looks up rows of a table, and stores each of their columns as a plane of its own, as a relative position bias needs.
//
// A thread takes LOOKUP_LANES neighbouring indices and WAYS columns. It loads a vector of each row, transposes them in
// its registers, and stores a vector of each plane. The grid's second axis goes along the columns.
#include "codegen/common.cuh"
#include "generic/lookup_arguments.h"

using given::WAYS, given::T;
constexpr int LANES = LOOKUP_LANES;

extern "C" __global__ void __launch_bounds__(LOOKUP_THREADS)
    generic_lookup(const __grid_constant__ lookup_arguments a) {
    pdl_launch_dependents();
    const uint32_t item = blockIdx.x * LOOKUP_THREADS + threadIdx.x, column = blockIdx.y * WAYS;
    const uint32_t line = item / a.line_items, place = item % a.line_items * LANES;
    pdl_wait();
    if (item >= a.item_count)
        return;
    const Pack<int64_t, LANES> indices = load_pack<LANES>(a.indices + line * a.index_pitch + place);
    Pack<T, WAYS> rows[LANES] = {};
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
        const int64_t row = indices.items[lane] + (indices.items[lane] < 0 ? a.table_rows : 0);
        if ((uint64_t)row < (uint64_t)a.table_rows)
            rows[lane] = load_pack<WAYS>((const T *)a.table + row * a.table_pitch + column);
        else
            *a.fault_flag = 1;
    }
#pragma unroll
    for (int way = 0; way < WAYS; way++) {
        Pack<T, LANES> plane;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++)
            plane.items[lane] = rows[lane].items[way];
        *(Pack<T, LANES> *)((T *)a.to + (column + way) * a.column_pitch + line * a.line_pitch + place) = plane;
    }
}
