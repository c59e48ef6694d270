#include "backends/cuda/generic/moments.h"

#include "backends/cuda/generic/opaque.h"

status moments_append_merge(sequence *to, const step *moments, location summaries, int64_t count) {
    enum { THREAD_SUMMARIES = 8 };
    const int64_t *dims = moments->output.shape.dims;
    if (count > INT32_MAX || shape_elements(&moments->output.shape) > INT32_MAX)
        return unsuited("there are too many moments");
    moments_arguments a = {
        .count = (uint32_t)count, .members = (uint32_t)dims[3], .epsilon = (float)moments->attributes.norm.epsilon};
    location pointers[] = {location_of(&moments->output), summaries};
    kernel_call call = POINTERS_CALL(a, pointers);
    text source = {to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"CLAMPED", moments->attributes.norm.clamped});
    TRY(cuda_kernel_request(to->with->device, "generic/moments", &source, 0, &call.kernel));
    return append_blocks(to, &call, dims[1] * dims[2],
                         (int)min_i64(round_up(ceil_div(count, THREAD_SUMMARIES), 32), MOMENTS_THREADS_MAX));
}
