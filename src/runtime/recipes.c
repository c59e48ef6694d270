#include "runtime/recipes.h"

#include <inttypes.h>

#include "base/arith.h"
#include "plan/step.h"

enum {
    /* The references take about a millisecond for a node of this size: less than compiling a kernel for it would. */
    HOST_ELEMENTS_MAX = 64 << 10,
    HOST_WORK_MAX = 8 * HOST_ELEMENTS_MAX,
    PARALLEL_ELEMENTS_MIN = 256 << 10
};

typedef struct host_job {
    const constant_order *order;
    status failure;
} host_job;

/* With no plan, the buffer needs only to be uploaded. */
typedef struct device_job {
    const constant_order *order;
    plan *plan;
    launch **launches;
    int64_t sources_bytes; /* of scratch memory */
    void **addresses;
} device_job;

typedef struct constant_builder {
    runtime *runtime;
    graph *graph;
    const reporter *progress;
    const constant_batch *batch;
    arena arena;
    void *stream;
    LIST(host_job) host_jobs;
    LIST(device_job) device_jobs;
    char *packed;  /* the host's copy of the batch's packed block */
    char *scratch; /* on the device: each recipe's arena and sources in turn */
    int64_t scratch_bytes;
    constant_set derived;
} constant_builder;

static const void *source_bytes(const buffer *verbatim) {
    return verbatim->recipe->attributes->constant.bytes;
}

static const void *weights_in_place(const runtime *r, const buffer *verbatim) {
    uintptr_t address = (uintptr_t)source_bytes(verbatim);
    bool usable = r->device->host_memory && address - (uintptr_t)r->weights < r->weight_bytes && address % 16 == 0;
    return usable ? source_bytes(verbatim) : NULL;
}

static const void *borrow(void *user, const buffer *wanted) {
    return buffer_is_verbatim(wanted) ? weights_in_place(((constant_builder *)user)->runtime, wanted) : NULL;
}

static status suits_host(const constant_builder *w, node *recipe, bool *suits) {
    arena scratch = {w->arena.allocator};
    node_list nodes = {0};
    *suits = node_elements(recipe) <= HOST_ELEMENTS_MAX;
    status failure = *suits ? graph_order(w->graph, &recipe, 1, &scratch, &nodes) : NULL;
    int64_t work = 0;
    for (size_t i = 0; !failure && *suits && i < nodes.count; i++) {
        const node *n = nodes.items[i];
        bool is_free = node_is(n, PRIMITIVE_CONSTANT) || n->op->traits & PRIMITIVE_IS_VIEW;
        work += is_free ? 0 : node_elements(n);
        *suits = work <= HOST_WORK_MAX && !(n->op->traits & PRIMITIVE_IS_PRODUCT);
    }
    arena_release(&scratch);
    return failure;
}

static status sort_orders(constant_builder *w) {
    for (const constant_order *o = w->batch->orders; o < w->batch->orders + w->batch->count; o++) {
        bool on_host = o->packed;
        if (on_host && !buffer_is_verbatim(o->buffer))
            TRY(suits_host(w, o->buffer->recipe, &on_host));
        TRY_ALLOC(on_host ? LIST_PUSH(&w->arena, &w->host_jobs, (host_job){o})
                          : LIST_PUSH(&w->arena, &w->device_jobs, (device_job){o}));
    }
    return NULL;
}

static void run_host_job(void *user, int64_t task, int worker) {
    (void)worker;
    const constant_builder *w = user;
    host_job *job = &w->host_jobs.items[task];
    const buffer *b = job->order->buffer;
    char *into = w->packed + ((char *)job->order->address - w->batch->packed);
    if (buffer_is_verbatim(b)) {
        memcpy(into, source_bytes(b), (size_t)b->size_bytes);
        return;
    }
    tensor laid_out = {b->layout->type, b->layout->shape, .data = into};
    memcpy(laid_out.strides, b->layout->strides, sizeof laid_out.strides);
    job->failure = graph_evaluate_into(w->graph, b->recipe, &laid_out);
}

static status run_host_jobs(constant_builder *w) {
    device *d = w->runtime->device;
    int64_t elements = 0;
    for (size_t i = 0; i < w->host_jobs.count; i++)
        elements += node_elements(w->host_jobs.items[i].order->buffer->recipe);
    TRY_ALLOC(w->packed = arena_allocate(&w->arena, (size_t)w->batch->packed_bytes, 1));
    thread_pool *pool = NULL;
    TRY(thread_pool_create(d->allocator, elements < PARALLEL_ELEMENTS_MIN ? 1 : w->runtime->options->threads, &pool));
    thread_pool_run(pool, (int64_t)w->host_jobs.count, run_host_job, w);
    thread_pool_destroy(pool);
    status failure = NULL;
    for (size_t i = 0; i < w->host_jobs.count; i++)
        failure = status_first(failure, w->host_jobs.items[i].failure);
    TRY(failure);
    return d->backend->copy(d, w->batch->packed, w->packed, w->batch->packed_bytes, COPY_TO_DEVICE, w->stream);
}

static status plan_device_job(constant_builder *w, device_job *job) {
    runtime *r = w->runtime;
    plan *created = NULL;
    TRY(plan_create_recipe(w->graph, job->order->buffer, &r->plan_options, &created));
    job->plan = created;
    TRY_ALLOC(job->addresses = ARENA_NEW(&w->arena, void *, created->buffer_count));
    /* The sources pass through scratch memory just before the run, so to the tactics they are inputs. */
    for (buffer *b = created->buffers; b < created->buffers + created->buffer_count; b++)
        if (b->kind == BUFFER_CONSTANT) {
            b->kind = BUFFER_INPUT;
            job->sources_bytes += weights_in_place(r, b) ? 0 : round_up(b->size_bytes, BUFFER_ALIGNMENT);
        }
    return NULL;
}

static status choose_launches(constant_builder *w, device_job *job) {
    runtime *r = w->runtime;
    launches_release(job->plan, job->launches);
    job->launches = NULL;
    preparation how = runtime_preparation(r, r->queue, job->plan, job->addresses, &w->arena, &w->derived);
    /* A build makes its constants before it tunes, and a load must ask for the same kernels. */
    chooser untuned = r->chooser;
    untuned.cache = NULL;
    TRY(launches_create(&untuned, &how, job->plan, &job->launches));
    TRY(plan_assign_memory(job->plan));
    w->scratch_bytes =
        max_i64(w->scratch_bytes, job->sources_bytes + round_up(job->plan->arena_bytes, BUFFER_ALIGNMENT));
    return NULL;
}

/* A kernel that does not compile is refused from then on, so the next round takes other tactics. */
static status compile_device_jobs(constant_builder *w) {
    device *d = w->runtime->device;
    for (;;) {
        for (size_t i = 0; i < w->device_jobs.count; i++)
            if (w->device_jobs.items[i].plan)
                TRY(choose_launches(w, &w->device_jobs.items[i]));
        status failure = d->backend->compile(d, w->progress);
        if (ingot_status_code(failure) != INGOT_UNSUPPORTED)
            return failure;
        ingot_status_destroy(failure);
    }
}

static status upload(const constant_builder *w, void *to, const buffer *verbatim) {
    device *d = w->runtime->device;
    TRY(d->backend->copy(d, to, source_bytes(verbatim), verbatim->size_bytes, COPY_TO_DEVICE, w->stream));
    file_evict(&w->runtime->file, source_bytes(verbatim), (size_t)verbatim->size_bytes);
    return NULL;
}

static status run_device_job(const constant_builder *w, const device_job *job) {
    if (!job->plan)
        return upload(w, job->order->address, job->order->buffer);
    char *next = w->scratch + round_up(job->plan->arena_bytes, BUFFER_ALIGNMENT);
    for (size_t i = 0; i < job->plan->buffer_count; i++) {
        const buffer *b = &job->plan->buffers[i];
        if (b->kind != BUFFER_INPUT) {
            job->addresses[i] = b->kind == BUFFER_ARENA ? w->scratch + b->offset_bytes : job->order->address;
        } else if (!(job->addresses[i] = (void *)weights_in_place(w->runtime, b))) {
            TRY(upload(w, job->addresses[i] = next, b));
            next += round_up(b->size_bytes, BUFFER_ALIGNMENT);
        }
    }
    invocation where = {w->runtime->queue, w->stream, job->addresses};
    return w->runtime->device->backend->run(job->plan, job->launches, &where, NULL);
}

static status make_all(constant_builder *w) {
    device *d = w->runtime->device;
    TRY(sort_orders(w));
    for (size_t i = 0; i < w->device_jobs.count; i++)
        if (!buffer_is_verbatim(w->device_jobs.items[i].order->buffer))
            TRY(plan_device_job(w, &w->device_jobs.items[i]));
    TRY(compile_device_jobs(w));
    if (!d->runs)
        return NULL;
    /* First, because it overwrites the whole packed block. */
    if (w->host_jobs.count)
        TRY(run_host_jobs(w));
    void *scratch = NULL;
    if (w->device_jobs.count)
        TRY_IN(d->backend->allocate(d, w->scratch_bytes + 1, &scratch), "making constants needs %" PRId64 " bytes",
               w->scratch_bytes);
    w->scratch = scratch;
    for (size_t i = 0; i < w->device_jobs.count; i++) {
        TRY(report_progress(w->progress, "packing weights", i, w->device_jobs.count));
        TRY(run_device_job(w, &w->device_jobs.items[i]));
    }
    return NULL;
}

static status fill(void *user, const constant_batch *batch) {
    constant_builder *w = user;
    device *d = w->runtime->device;
    w->batch = batch;
    w->stream = d->runs ? d->backend->queue_stream(w->runtime->queue) : NULL;
    status failure = make_all(w);
    if (d->runs) {
        failure = status_first(failure, d->backend->wait(d, w->stream));
        failure = status_first(failure, d->backend->queue_finish(w->runtime->queue));
    }
    for (size_t i = 0; i < w->device_jobs.count; i++) {
        launches_release(w->device_jobs.items[i].plan, w->device_jobs.items[i].launches);
        plan_destroy(w->device_jobs.items[i].plan);
    }
    if (w->scratch)
        d->backend->release(d, w->scratch);
    constants_release(&w->derived);
    arena_release(&w->arena);
    return failure;
}

status recipes_acquire(runtime *r, graph *g, const plan *p, const reporter *progress, constant_set *set,
                       void **addresses) {
    constant_builder w = {r, g, progress, .arena = {r->allocator}, .derived = {&r->constants, {r->allocator}}};
    return constants_acquire(set, p, &(constant_source){borrow, fill, &w}, addresses);
}
