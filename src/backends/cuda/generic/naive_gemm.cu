// Any convolution or matrix product, slowly: a thread sums one element as Value. The result is dense and channels-last.
using given::T0, given::T1, given::T2, given::Value, given::Op;

extern "C" __global__ void __launch_bounds__(STRIDED_THREADS)
    generic_naive_gemm(const __grid_constant__ naive_gemm_arguments a) {
    pdl_launch_dependents();
    pdl_wait();
    if (thread_number() >= a.count)
        return;
    int64_t rest = thread_number() / a.result_dims[1], channel = thread_number() % a.result_dims[1], at[3];
#pragma unroll
    for (int axis = 2; axis >= 0; axis--) {
        at[axis] = rest % a.result_dims[axis + 2];
        rest /= a.result_dims[axis + 2];
    }
    const T0 *x =
        (const T0 *)a.x + rest * a.x_strides[0] + channel / a.group_outputs * a.weight_dims[1] * a.x_strides[1];
    const T1 *weights = (const T1 *)a.weights + channel * a.weight_strides[0] + at[0] * a.weight_batch_stride;
    Value total = 0;
    for (int64_t tap = 0; tap < a.weight_dims[2] * a.weight_dims[3] * a.weight_dims[4]; tap++) {
        int64_t x_at = 0, weight_at = 0, digits = tap;
        bool inside = true;
#pragma unroll
        for (int axis = 2; axis >= 0; axis--) {
            int64_t k = digits % a.weight_dims[axis + 2];
            int64_t i = at[axis] * a.strides[axis] + k * a.dilations[axis] - a.pads[axis];
            digits /= a.weight_dims[axis + 2];
            inside &= i >= 0 && i < a.x_dims[axis + 2];
            x_at += i * a.x_strides[axis + 2];
            weight_at += k * a.weight_strides[axis + 2];
        }
        for (int64_t c = 0; inside && c < a.weight_dims[1]; c++)
            total = Op::merge(total, Product<Value>::merge(Value(x[x_at + c * a.x_strides[1]]),
                                                           Value(weights[weight_at + c * a.weight_strides[1]])));
    }
    ((T2 *)a.result)[thread_number()] = total;
}
