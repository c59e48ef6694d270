// Copies `count` bytes from pointer 1 to pointer 0, which are multiples of 16, unless the two are one place.
#include "codegen/common.cuh"
#include "generic/strided_arguments.h"

extern "C" __global__ void __launch_bounds__(STRIDED_THREADS)
    generic_copy_unless_same(const __grid_constant__ strided_arguments a) {
    pdl_launch_dependents();
    pdl_wait();
    if (a.pointers[0] == a.pointers[1])
        return;
    const int64_t vectors = a.count / 16, rest = vectors * 16 + thread_number();
    for (int64_t i = thread_number(); i < vectors; i += (int64_t)gridDim.x * STRIDED_THREADS)
        ((uint4 *)a.pointers[0])[i] = ((const uint4 *)a.pointers[1])[i];
    if (rest < a.count)
        ((uint8_t *)a.pointers[0])[rest] = ((const uint8_t *)a.pointers[1])[rest];
}
