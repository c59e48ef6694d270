// The first positions of a sort of long rows, for elements of up to 32 bits. A block selects them from one segment. If
// a row has several, each writes its keys, and a second launch selects among those.
#include "generic/selection.cuh"

using given::T, given::IS_FLOAT, given::IS_SIGNED, given::DESCENDING;
static_assert(sizeof(T) <= 4 && !(IS_FLOAT && IS_SIGNED));

INLINE uint32_t order_of(T element) {
    uint32_t order = IS_FLOAT    ? float_order((float)element)
                     : IS_SIGNED ? (uint32_t)(int32_t)element ^ 1u << 31
                                 : (uint32_t)element;
    return DESCENDING ? order : ~order;
}

extern "C" __global__ void __launch_bounds__(SELECTION_THREADS, 1)
    generic_top_k(const __grid_constant__ top_k_arguments a) {
    __shared__ Selection selection;
    pdl_launch_dependents();
    int64_t row = blockIdx.x / a.segments, from_offset = 0, to_offset = 0;
    for (int64_t axis = a.rank - 1, rest = row; axis >= 0; rest /= a.dims[axis--]) {
        from_offset += rest % a.dims[axis] * a.from_strides[axis];
        to_offset += rest % a.dims[axis] * a.to_strides[axis];
    }
    int first = blockIdx.x % a.segments * a.segment_length, length = min(a.segment_length, a.length - first);
    auto key_at = [&](int i) {
        return a.reads_keys
                   ? ((const uint64_t *)a.from)[row * a.length + i]
                   : make_key(order_of(((const T *)a.from)[from_offset + (first + i) * a.from_step]), first + i);
    };
    pdl_wait();
    uint64_t ceiling = ~0ull;
    for (int done = 0; done < a.kept; done += SELECTION_THREADS) {
        int wanted = min(a.kept - done, (int)SELECTION_THREADS),
            found = selection.select(key_at, length, ceiling, wanted);
        uint64_t key = threadIdx.x < found ? selection.keys[threadIdx.x] : 0;
        if (threadIdx.x < wanted && a.segments > 1)
            ((uint64_t *)a.to)[(int64_t)blockIdx.x * a.kept + done + threadIdx.x] = key;
        else if (threadIdx.x < wanted)
            ((int64_t *)a.to)[to_offset + (done + threadIdx.x) * a.to_step] = key_position(key);
        ceiling = found ? selection.keys[found - 1] - 1 : 0;
    }
}
