/* The tactic for generic/deinterleave.cu. */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/generic/deinterleave_arguments.h"
#include "backends/cuda/launch/sequence.h"
#include "base/arith.h"

/* The most of a thread's run that registers hold without a spill. */
enum { RUN_BYTES_MAX = 512 };

static bool is_movable(dtype type) {
    return dtype_is_half(type) || type == INGOT_FLOAT32;
}

/* Whether the step only swaps the last two axes of a dense tensor, of which the source's last is short. */
static bool accepts(const step *s) {
    const program *p = &s->program;
    const instruction *load = p->instructions;
    if (s->kind != STEP_MAP || p->instruction_count != 1 || load->kind != INSTRUCTION_LOAD || p->store.watch ||
        !is_movable(load->stored) || !is_movable(p->store.stored) || p->loop_count < 2 || p->loop_count > 3)
        return false;
    int last = p->loop_count - 1;
    int64_t ways = p->loops[last - 1].size, length = p->loops[last].size;
    const int64_t *from = load->at.strides, *to = p->store.at.strides;
    bool swaps = from[last] == ways && from[last - 1] == 1 && to[last] == 1 && to[last - 1] == length;
    bool is_dense = last == 1 || (from[0] == ways * length && to[0] == ways * length);
    bool is_aligned = (length | load->at.offset | p->store.at.offset) % DEINTERLEAVE_LANES == 0;
    bool fits = ways <= DEINTERLEAVE_WAYS_MAX && ways * DEINTERLEAVE_LANES * dtype_size(load->stored) <= RUN_BYTES_MAX;
    return swaps && is_dense && is_aligned && fits && program_points(p) <= INT32_MAX;
}

static void propose(UNUSED const preparation *with, const step *s, candidates *out) {
    if (accepts(s))
        candidates_add(out, "vectors");
}

static status build(sequence *to, const step *s, UNUSED const char *config) {
    if (!accepts(s))
        return unsuited("not a copy that takes a few sequences apart");
    const program *p = &s->program;
    const instruction *load = p->instructions;
    int64_t ways = p->loops[p->loop_count - 2].size;
    deinterleave_arguments a = {.item_count = (uint32_t)(program_points(p) / ways / DEINTERLEAVE_LANES),
                                .row_items = (uint32_t)(p->loops[p->loop_count - 1].size / DEINTERLEAVE_LANES)};
    location pointers[] = {{p->store.buffer, p->store.at.offset * dtype_size(p->store.stored)},
                           {load->buffer, load->at.offset * dtype_size(load->stored)}};
    cuda_grid grid = cuda_grid_of(ceil_div(a.item_count, DEINTERLEAVE_THREADS), DEINTERLEAVE_THREADS, 0, 0);
    kernel_call call = {NULL, grid, &a, sizeof a, pointers, COUNT_OF(pointers)};
    text source = {to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"WAYS", ways});
    cuda_print_type(&source, "From", load->stored);
    cuda_print_type(&source, "To", p->store.stored);
    TRY(cuda_kernel_request(to->with->device, "generic/deinterleave", &source, 0, &call.kernel));
    return sequence_append_kernel(to, &call);
}

SEQUENCE_TACTIC(deinterleave, "cuda.deinterleave", propose, build);
