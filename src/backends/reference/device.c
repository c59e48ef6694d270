/* A device that plans as a GPU does, and runs each step's reference on the host. */
#include "backends/backend.h"
#include "base/thread.h"
#include "plan/reference.h"

struct queue {
    const allocator *allocator;
};

static void propose(UNUSED const preparation *p, UNUSED const step *s, candidates *out) {
    candidates_add(out, "plain");
}

static status prepare(const preparation *p, UNUSED const step *s, UNUSED const char *config, launch **out) {
    TRY_ALLOC(*out = ARENA_NEW(p->arena, launch, 1));
    return NULL;
}

static status enqueue(launch *l, const invocation *at) {
    return step_reference(l->step, at->buffers, at->queue->allocator);
}

static void destroy(device *d) {
    memory_free(d->allocator, d);
}

static status allocate(device *d, int64_t size_bytes, void **out) {
    TRY_ALLOC(*out = memory_allocate(d->allocator, (size_t)size_bytes));
    /* All ones is NaN in every float type, so a plan that reads what it never wrote shows. */
    memset(*out, 0xff, (size_t)size_bytes);
    return NULL;
}

static void release(device *d, void *memory) {
    memory_free(d->allocator, memory);
}

static status copy(UNUSED device *d, void *to, const void *from, int64_t size_bytes, UNUSED copy_kind kind,
                   UNUSED void *stream) {
    if (size_bytes)
        memcpy(to, from, (size_t)size_bytes);
    return NULL;
}

static status zero(UNUSED device *d, void *memory, int64_t size_bytes, UNUSED void *stream) {
    if (size_bytes)
        memset(memory, 0, (size_t)size_bytes);
    return NULL;
}

static status wait_for(UNUSED device *d, UNUSED void *stream) {
    return NULL;
}

static status queue_create(device *d, queue **out) {
    TRY_ALLOC(*out = memory_allocate(d->allocator, sizeof **out));
    (*out)->allocator = d->allocator;
    return NULL;
}

static void queue_destroy(queue *l) {
    if (l)
        memory_free(l->allocator, l);
}

static void *queue_stream(UNUSED queue *l) {
    return NULL;
}

static status queue_finish(UNUSED queue *l) {
    return NULL;
}

static bool is_capturing(UNUSED device *d, UNUSED void *stream) {
    return false;
}

static status compile(UNUSED device *d, UNUSED const reporter *to) {
    return NULL;
}

static status run(const plan *p, launch *const *launches, const invocation *at, UNUSED replay **recorded) {
    for (size_t i = 0; i < p->step_count; i++)
        TRY(launches[i]->tactic->enqueue(launches[i], at));
    return NULL;
}

static void replay_destroy(UNUSED replay *recorded) {}

static status time_once(launch *l, const invocation *at, UNUSED double budget_us, double *time_us) {
    double start_us = clock_now_us();
    TRY(enqueue(l, at));
    *time_us = clock_now_us() - start_us;
    return NULL;
}

static const tactic interpreter = {"interpreter", .propose = propose, .prepare = prepare, .enqueue = enqueue};
static const tactic *const tactics[] = {&interpreter, NULL};

static const backend reference_backend = {
    .name = "reference",
    .tactics = tactics,
    .destroy = destroy,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .zero = zero,
    .wait = wait_for,
    .queue_create = queue_create,
    .queue_destroy = queue_destroy,
    .queue_stream = queue_stream,
    .queue_finish = queue_finish,
    .is_capturing = is_capturing,
    .compile = compile,
    .run = run,
    .replay_destroy = replay_destroy,
    .time = time_once,
};

status reference_device_create(const device_options *options, device **out) {
    TRY_ALLOC(*out = memory_allocate(options->allocator, sizeof **out));
    **out = (device){
        .backend = &reference_backend,
        .allocator = options->allocator,
        .cache = options->cache,
        .name = "reference",
        .target = target_cuda(options->architecture ? options->architecture : ARCHITECTURE_DEFAULT),
        .cuda_index = -1,
        .host_memory = true,
        .runs = true,
    };
    return NULL;
}
