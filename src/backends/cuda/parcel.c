/* The tactic for kernels/parcel.cu. */
#include "backends/cuda/kernels/parcel_arguments.h"
#include "backends/cuda/plain.h"
#include "backends/cuda/sequence.h"
#include "base/arith.h"

_Static_assert((int)PARCEL_SOURCES == PARCEL_PARTS_MAX, "the kernel takes any parcel");

static bool accepts(const step *s) {
    return s->op && s->op->id == PRIMITIVE_PARCEL;
}

static void propose(UNUSED const preparation *with, const step *s, candidates *out) {
    if (accepts(s))
        candidates_add(out, "parcel");
}

static status request(device *d, const cuda_kernel **out) {
    text source = {.allocator = d->allocator};
    text_print(&source, "#include \"parcel.cu\"\n");
    cuda_kernel *kernel = NULL;
    status failure = cuda_kernel_request(d, "parcel", &source, 0, &kernel);
    text_release(&source);
    *out = kernel;
    return failure;
}

static status build(sequence *to, const step *s, UNUSED const char *config) {
    if (!accepts(s))
        return unsuited("not a parcel of inputs");
    parcel_arguments a = {.count = s->operand_count};
    location pointers[1 + PARCEL_SOURCES] = {location_of(&s->output)};
    int64_t end_bytes = 0;
    for (int i = 0; i < a.count; i++) {
        pointers[1 + i] = location_of(&s->operands[i]);
        a.starts_bytes[i] = (int)end_bytes;
        a.sizes_bytes[i] = (int)(s->operands[i].shape.dims[0] * dtype_size(s->output.type));
        end_bytes += round_up(a.sizes_bytes[i], PARCEL_ALIGNMENT);
    }
    unsigned blocks = (unsigned)ceil_div(end_bytes / PARCEL_THREAD_BYTES, PARCEL_THREADS);
    kernel_call call = {NULL, {{blocks, 1, 1}, PARCEL_THREADS}, &a, sizeof a, pointers, 1 + a.count};
    TRY(request(to->with->device, &call.kernel));
    return sequence_append_kernel(to, &call);
}

SEQUENCE_TACTIC(parcel, "cuda.parcel", propose, build);
