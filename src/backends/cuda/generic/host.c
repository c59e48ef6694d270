/* The last resort: copies a step's buffers to the host, runs its reference there, and copies the result back. */
#include "backends/cuda/device.h"
#include "backends/cuda/tactics.h"
#include "plan/reference.h"
#include "plan/step.h"

typedef struct host_launch {
    launch launch;
    const plan *plan;
} host_launch;

typedef struct transfer {
    const plan *plan;
    const invocation *where;
    device *device;
    arena scratch;
    void **copies; /* by buffer, but set only for those of the step, so that a large plan costs no more */
    LIST(int) copied;
    status failure;
} transfer;

static void propose(const preparation *with, const step *s, candidates *out) {
    (void)with;
    (void)s;
    candidates_add(out, "reference");
}

static status prepare(const preparation *with, const step *s, const char *config, launch **out) {
    (void)s;
    (void)config;
    host_launch *made = ARENA_NEW(with->arena, host_launch, 1);
    TRY_ALLOC(made);
    made->plan = with->plan;
    *out = &made->launch;
    return NULL;
}

/* The written buffer comes too, because the step may write only a part of it. */
static void download(void *user, int used, bool written) {
    (void)written;
    transfer *t = user;
    int64_t size_bytes = t->plan->buffers[used].size_bytes;
    for (size_t i = 0; i < t->copied.count; i++)
        if (t->copied.items[i] == used)
            return;
    if (t->failure)
        return;
    t->copies[used] =
        LIST_PUSH(&t->scratch, &t->copied, used) ? arena_allocate(&t->scratch, (size_t)size_bytes, 1) : NULL;
    t->failure = t->copies[used] ? t->device->backend->copy(t->device, t->copies[used], t->where->buffers[used],
                                                            size_bytes, COPY_TO_HOST, t->where->stream)
                                 : status_out_of_memory();
}

static void upload(void *user, int used, bool written) {
    transfer *t = user;
    if (written && !t->failure)
        t->failure = t->device->backend->copy(t->device, t->where->buffers[used], t->copies[used],
                                              t->plan->buffers[used].size_bytes, COPY_TO_DEVICE, t->where->stream);
}

static status run_on_host(transfer *t, const step *s) {
    const backend *gpu = t->device->backend;
    TRY_ALLOC(t->copies = arena_reserve(&t->scratch, t->plan->buffer_count, sizeof(void *)));
    step_visit_buffers(s, download, t);
    TRY(status_first(t->failure, gpu->wait(t->device, t->where->stream)));
    TRY(step_reference(s, t->copies, t->device->allocator));
    step_visit_buffers(s, upload, t);
    return t->failure;
}

static status enqueue(launch *l, const invocation *where) {
    device *d = &where->queue->device->base;
    if (cuda_is_capturing(d, where->stream))
        return status_make(INGOT_UNSUPPORTED, "it runs on the host, so this model cannot be captured in a CUDA graph");
    transfer t = {((host_launch *)l)->plan, where, d, {.allocator = d->allocator}};
    status failure = run_on_host(&t, l->step);
    arena_release(&t.scratch);
    return failure;
}

const tactic host_tactic = {
    .name = "cuda.host", .on_host = true, .propose = propose, .prepare = prepare, .enqueue = enqueue};
