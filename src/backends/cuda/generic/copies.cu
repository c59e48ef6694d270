// Several small copies in one launch. Each may reorder its tensor, pad it with zeros, or gather it by int64 indices.
//
// A block belongs to one copy. Neighbouring threads store neighbouring elements, and read with any strides, as the
// sources are small enough for the cache.
#include "codegen/epilogue.cuh"
#include "generic/copies_arguments.h"

using given::From, given::To;

struct Point {
    int32_t indices[COPY_LOOPS];
    INLINE Point(const copy_part &part, uint32_t number) {
#pragma unroll
        for (int n = 0; n < COPY_LOOPS - 1; n++)
            indices[n] = take_remainder(number, part.loops[n]);
        indices[COPY_LOOPS - 1] = number;
    }
    INLINE int32_t in(const copy_affine &form) const {
        int32_t at = form.offset;
#pragma unroll
        for (int n = 0; n < COPY_LOOPS; n++)
            at += indices[n] * form.strides[n];
        return at;
    }
};

INLINE From fetch(const copy_part &part, const Point &point, int *fault_flag) {
    bool inside = true;
#pragma unroll
    for (int i = 0; i < COPY_GUARDS; i++)
        inside &= (uint32_t)point.in(part.guards[i]) < part.guard_extents[i];
    int32_t at = point.in(part.read);
    if (part.indices) {
        int64_t index = ((const int64_t *)part.indices)[point.in(part.index)];
        index += index < 0 ? part.index_extent : 0;
        inside = (uint64_t)index < (uint64_t)part.index_extent;
        if (inside)
            at += (int32_t)index * part.index_stride;
        else
            *fault_flag = 1;
    }
    return inside ? ((const From *)part.from)[at] : From{};
}

extern "C" __global__ void __launch_bounds__(COPIES_THREADS)
    generic_copies(const __grid_constant__ copies_arguments a) {
    pdl_launch_dependents();
    int number = 0;
    for (int i = 1; i < a.part_count; i++)
        number += a.parts[i].first_block <= blockIdx.x;
    const copy_part &part = a.parts[number];
    const uint32_t first = (blockIdx.x - part.first_block) * COPIES_THREADS * COPIES_THREAD_POINTS + threadIdx.x;
    pdl_wait();

    From values[COPIES_THREAD_POINTS];
    int32_t places[COPIES_THREAD_POINTS];
#pragma unroll
    for (int u = 0; u < COPIES_THREAD_POINTS; u++) {
        const Point point(part, min(first + u * COPIES_THREADS, part.point_count - 1));
        values[u] = fetch(part, point, (int *)a.fault_flag);
        places[u] = point.in(part.written);
    }
#pragma unroll
    for (int u = 0; u < COPIES_THREAD_POINTS; u++)
        if (first + u * COPIES_THREADS < part.point_count)
            ((To *)part.to)[places[u]] = To((float)values[u]);
}
