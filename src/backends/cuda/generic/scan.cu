// A running sum or product, from tensor 1 into tensor 0, computed as Value. A team of `size` threads shares a fibre:
// each totals its own stretch, then runs through it again from the total of those before.
using given::T0, given::T1, given::Value, given::Op;

// With no minimum of blocks, the assembler aims at full occupancy on sm_100, and spills.
extern "C" __global__ void __launch_bounds__(STRIDED_THREADS, ARCHITECTURE == 100)
    generic_scan(const __grid_constant__ strided_arguments a) {
    __shared__ Value totals[STRIDED_THREADS];
    pdl_launch_dependents();
    int member = threadIdx.x % a.size;
    int64_t number = thread_number() / a.size, stretch = (a.length + a.size - 1) / a.size;
    int64_t first = member * stretch, end = number < a.count ? min(first + stretch, a.length) : 0;
    Fibre fibre(a, number);
    pdl_wait();

    Value total = Op::empty();
    if (a.size > 1) {
        for (int64_t i = first; i < end; i++)
            total = Op::merge(total, Value(fibre.at<T1, 1>(a, i)));
        totals[threadIdx.x] = total;
        __syncthreads();
        total = Op::empty();
        for (int before = 0; before < member; before++)
            total = Op::merge(total, totals[threadIdx.x - member + before]);
    }
    for (int64_t i = first; i < end; i++) {
        total = Op::merge(total, Value(fibre.at<T1, 1>(a, i)));
        fibre.at<T0, 0>(a, i) = T0(total);
    }
}
