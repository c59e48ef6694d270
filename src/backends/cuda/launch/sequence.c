#include "backends/cuda/launch/sequence.h"

#include "base/arith.h"
#include "plan/step.h"

status unsuited(const char *why) {
    return status_make(INGOT_UNSUPPORTED, "%s", why);
}

status sequence_prepare(const preparation *with, const step *s, const char *config,
                        status (*build)(sequence *to, const step *s, const char *config), launch **out) {
    sequence *made = ARENA_NEW(with->arena, sequence, 1);
    TRY_ALLOC(made);
    made->with = with;
    made->workspace = s->workspace;
    status failure = build(made, s, config);
    made->with = NULL;
    if (failure)
        sequence_release(&made->launch);
    else
        *out = &made->launch;
    return failure;
}

status sequence_compile_fallback(const sequence *of, const step *s, const char *config,
                                 status (*build)(sequence *to, const step *s, const char *config)) {
    launch *unused;
    if (of->with->device->runs)
        return NULL;
    TRY(sequence_prepare(of->with, s, config, build, &unused));
    sequence_release(unused);
    return NULL;
}

status sequence_enqueue(launch *l, const invocation *where) {
    for (part *p = ((sequence *)l)->first; p; p = p->next)
        TRY(p->enqueue(p, where));
    return NULL;
}

void sequence_release(launch *l) {
    for (part *p = ((sequence *)l)->first; p; p = p->next)
        if (p->release)
            p->release(p);
}

void sequence_append_part(sequence *to, part *next) {
    *(to->last ? &to->last->next : &to->first) = next;
    to->last = next;
}

bool location_moves(const sequence *in, location at) {
    buffer_kind kind = in->with->plan->buffers[at.buffer].kind;
    return kind == BUFFER_INPUT || kind == BUFFER_OUTPUT;
}

location sequence_reserve(sequence *in, int64_t size_bytes) {
    location at = {in->workspace, in->launch.workspace_bytes};
    in->launch.workspace_bytes += round_up(size_bytes, BUFFER_ALIGNMENT);
    return at;
}

view sequence_reserve_view(sequence *in, dtype type, const shape *of, const int *order) {
    view made = view_dense(in->workspace, type, of, order);
    made.offset = sequence_reserve(in, shape_elements(of) * dtype_size(type)).offset_bytes / dtype_size(type);
    return made;
}

typedef struct kernel_part {
    part part;
    kernel_call call;
} kernel_part;

static status enqueue_kernel(part *self, const invocation *where) {
    const kernel_call *call = &((kernel_part *)self)->call;
    for (int i = 0; i < call->pointer_count; i++)
        ((void **)call->arguments)[i] = location_address(call->pointers[i], where);
    for (const kernel_field *f = call->fields; f < call->fields + call->field_count; f++)
        if (f->layout)
            TRY(cuda_tensor_map_encode(where->queue, f->layout, location_address(f->at, where), f->member));
        else
            *(uint64_t *)f->member = (uintptr_t)location_address(f->at, where);
    return cuda_kernel_launch(call->kernel, &call->grid, call->arguments, where);
}

status sequence_append_kernel(sequence *to, const kernel_call *call) {
    arena *memory = to->with->arena;
    kernel_part *made = ARENA_NEW(memory, kernel_part, 1);
    TRY_ALLOC(made);
    *made = (kernel_part){{.enqueue = enqueue_kernel}, *call};
    TRY_ALLOC(made->call.arguments = arena_copy(memory, call->arguments, call->arguments_bytes));
    TRY_ALLOC(made->call.pointers = arena_copy(memory, call->pointers, (size_t)call->pointer_count * sizeof(location)));
    TRY_ALLOC(made->call.fields = arena_copy(memory, call->fields, (size_t)call->field_count * sizeof(kernel_field)));
    for (kernel_field *f = made->call.fields; f < made->call.fields + call->field_count; f++) {
        f->member = (char *)made->call.arguments + ((char *)f->member - (char *)call->arguments);
        TRY_ALLOC(!f->layout || (f->layout = arena_copy(memory, f->layout, sizeof *f->layout)));
    }
    sequence_append_part(to, &made->part);
    return NULL;
}

status sequence_append_generated(sequence *to, const char *name, text *source, kernel_call call) {
    TRY(cuda_kernel_request(to->with->device, name, source, (int)call.grid.shared_bytes, &call.kernel));
    to->launch.code = cuda_kernel_key(call.kernel);
    return sequence_append_kernel(to, &call);
}

kernel_call *sequence_last_call(const sequence *of) {
    return &((kernel_part *)of->last)->call;
}
