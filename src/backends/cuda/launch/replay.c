/* Runs a plan's launches as CUDA graphs that survive moving inputs and outputs.
 *
 * The first run launches every step plainly, and notes what each does. The steps are then recorded, in segments. When
 * an address moves, the steps that use it are enqueued again in a mode that only updates their kernels' nodes. Calls
 * into vendor libraries cannot be updated, so those that touch an input or an output run plainly between segments, as
 * do steps on the host, loops and custom operators. */
#include <stdio.h>

#include "backends/cuda/device.h"
#include "backends/cuda/launch/branches.h"
#include "plan/step.h"

/* Fewer steps than this launch faster plainly than as a graph. */
enum { SEGMENT_STEPS_MIN = 3 };

typedef struct segment {
    size_t first, end;
    void *graph, *executable; /* NULL if the steps are launched plainly */
} segment;

typedef struct step_record {
    bool recordable;
    int kernel_count;
    void **nodes; /* of its own kernels, if it is recorded and uses an input or an output */
} step_record;

/* A recorded step's use of an input or an output. */
typedef struct binding {
    size_t step;
    int buffer;
    void *address, *executable;
} binding;

struct replay {
    arena arena;
    cuda_device *device;
    int branch_limit;
    step_record *steps;
    LIST(segment) segments;
    LIST(binding) bindings; /* in the order of their steps */
};

static status enqueue_step(launch *l, const invocation *where) {
    const struct profiler *profiler = &where->queue->device->profiler;
    const char *origin = l->step->origin_count ? l->step->origins[0] : "";
    if (profiler->push) {
        char name[256];
        snprintf(name, sizeof name, "%s (%s)", origin, l->tactic->name);
        profiler->push(name);
    }
    status failure = l->tactic->enqueue(l, where);
    if (profiler->push)
        profiler->pop();
    return status_annotate(failure, "node '%s' (%s)", origin, l->tactic->name);
}

static status enqueue_range(launch *const *launches, size_t first, size_t end, const invocation *where) {
    for (size_t i = first; i < end; i++)
        TRY(enqueue_step(launches[i], where));
    return NULL;
}

static status enqueue_and_observe(replay *r, const plan *p, launch *const *launches, const invocation *where) {
    queue *on = where->queue;
    TRY_ALLOC(r->steps = ARENA_NEW(&r->arena, step_record, p->step_count));
    for (size_t i = 0; i < p->step_count; i++) {
        on->kernel_count = 0;
        on->library_saw_caller_memory = false;
        TRY(enqueue_step(launches[i], where));
        r->steps[i].recordable =
            !launches[i]->tactic->on_host && !launches[i]->tactic->makes_calls && !on->library_saw_caller_memory;
        r->steps[i].kernel_count = on->kernel_count;
    }
    return NULL;
}

typedef struct binder {
    replay *replay;
    const plan *plan;
    void *const *buffers;
    size_t step;
    bool failed;
} binder;

static void bind_buffer(void *user, int used, bool written) {
    (void)written;
    binder *b = user;
    buffer_kind kind = b->plan->buffers[used].kind;
    if (kind == BUFFER_INPUT || kind == BUFFER_OUTPUT)
        b->failed |= !LIST_PUSH(&b->replay->arena, &b->replay->bindings, (binding){b->step, used, b->buffers[used]});
}

static status capture_step(replay *r, const plan *p, size_t index, launch *l, const invocation *where) {
    binder b = {r, p, where->buffers, index, false};
    size_t bound = r->bindings.count;
    step_visit_buffers(l->step, bind_buffer, &b);
    TRY_ALLOC(!b.failed);
    if (r->bindings.count > bound) {
        TRY_ALLOC(r->steps[index].nodes = ARENA_NEW(&r->arena, void *, r->steps[index].kernel_count));
        where->queue->nodes = r->steps[index].nodes;
        where->queue->mode = LAUNCH_RECORD;
    }
    status failure = enqueue_step(l, where);
    where->queue->mode = LAUNCH_PLAIN;
    return failure;
}

static status capture_steps(replay *r, const plan *p, const segment *s, launch *const *launches,
                            const invocation *where, arena *scratch) {
    branches *order;
    TRY(branches_create(r->device, p, r->branch_limit, where->stream, scratch, &order));
    for (size_t i = s->first; i < s->end; i++) {
        TRY(branches_before_step(order, i, where->stream));
        TRY(capture_step(r, p, i, launches[i], where));
        TRY(branches_after_step(order, where->stream));
    }
    return branches_join(order, where->stream);
}

static status record_segment(replay *r, const plan *p, segment *s, launch *const *launches, const invocation *where) {
    const driver *api = &r->device->api;
    invocation capture = {where->queue, where->queue->stream, where->buffers};
    size_t bound = r->bindings.count;
    arena scratch = {.allocator = r->arena.allocator};
    TRY(driver_check(api, api->capture_begin(capture.stream, CAPTURE_RELAXED), "starting a CUDA graph"));
    status failure = capture_steps(r, p, s, launches, &capture, &scratch);
    arena_release(&scratch);
    int result = api->capture_end(capture.stream, &s->graph);
    if (!failure && !result)
        result = api->graph_instantiate(&s->executable, s->graph, 0);
    failure = status_first(failure, driver_check(api, result, "making a CUDA graph"));
    if (failure) {
        s->executable = NULL;
        r->bindings.count = bound;
    }
    for (size_t i = bound; i < r->bindings.count; i++)
        r->bindings.items[i].executable = s->executable;
    return failure;
}

static status record(replay *r, const plan *p, launch *const *launches, const invocation *where) {
    for (size_t first = 0, end = 0; first < p->step_count; first = end) {
        while (end < p->step_count && r->steps[end].recordable == r->steps[first].recordable)
            end++;
        TRY_ALLOC(LIST_PUSH(&r->arena, &r->segments, (segment){first, end}));
        if (!r->steps[first].recordable || end - first < SEGMENT_STEPS_MIN)
            continue;
        status failure = record_segment(r, p, &r->segments.items[r->segments.count - 1], launches, where);
        if (failure)
            report(r->device->reporter, INGOT_LOG_WARNING, "kernels will be launched one by one, which is slower: %s",
                   ingot_status_message(failure));
        ingot_status_destroy(failure);
    }
    return NULL;
}

static status run_first(const plan *p, launch *const *launches, const invocation *where, replay **out) {
    cuda_device *d = where->queue->device;
    replay *r = memory_zeroed(d->base.allocator, 1, sizeof *r);
    TRY_ALLOC(r);
    r->arena.allocator = d->base.allocator;
    r->device = d;
    r->branch_limit = branches_limit(p);
    status failure = enqueue_and_observe(r, p, launches, where);
    failure = failure ? failure : record(r, p, launches, where);
    if (failure)
        cuda_replay_destroy(r);
    else
        *out = r;
    return failure;
}

static status follow_moves(replay *r, launch *const *launches, const invocation *where) {
    queue *on = where->queue;
    size_t updated = SIZE_MAX;
    for (binding *b = r->bindings.items; b < r->bindings.items + r->bindings.count; b++) {
        if (b->address != where->buffers[b->buffer] && b->step != updated) {
            on->mode = LAUNCH_UPDATE;
            on->nodes = r->steps[b->step].nodes;
            on->executable = b->executable;
            status failure = enqueue_step(launches[b->step], where);
            on->mode = LAUNCH_PLAIN;
            TRY(failure);
            updated = b->step;
        }
        b->address = where->buffers[b->buffer];
    }
    return NULL;
}

static status run_again(replay *r, launch *const *launches, const invocation *where) {
    const driver *api = &r->device->api;
    if (r->bindings.count)
        TRY(follow_moves(r, launches, where));
    for (size_t i = 0; i < r->segments.count; i++) {
        const segment *s = &r->segments.items[i];
        TRY(s->executable ? driver_check(api, api->graph_launch(s->executable, where->stream), "launching a CUDA graph")
                          : enqueue_range(launches, s->first, s->end, where));
    }
    return NULL;
}

/* Kernels fetch borrowed weights before their pdl_wait, as they do constants, and a whole chain of kernels may have
 * started early. None starts before a memset has ended, nor that before what the caller has enqueued. Launching a graph
 * waits in the same way. */
static status wait_for_caller(const plan *p, const invocation *where) {
    const driver *api = &where->queue->device->api;
    return p->borrows_weights
               ? driver_check(api, api->fill(where->queue->spare_byte, 0, 1, where->stream), "ordering a run")
               : NULL;
}

static bool starts_with_graph(const replay *r) {
    return r && r->segments.count && r->segments.items[0].executable;
}

static status run_in_order(const plan *p, launch *const *launches, const invocation *where, replay **recorded) {
    queue *on = where->queue;
    const driver *api = &on->device->api;
    if (on->has_run && (on->last_stream != where->stream || (uintptr_t)where->stream == STREAM_PER_THREAD))
        TRY(driver_check(api, api->stream_wait_event(where->stream, on->finished, 0), "ordering two runs"));
    if (!recorded || !starts_with_graph(*recorded))
        TRY(wait_for_caller(p, where));
    /* Under a profiler every step is launched by name. */
    status failure = !recorded || on->device->profiler.push ? enqueue_range(launches, 0, p->step_count, where)
                     : *recorded                            ? run_again(*recorded, launches, where)
                                                            : run_first(p, launches, where, recorded);
    on->has_run = true;
    on->last_stream = where->stream;
    return status_first(failure, driver_check(api, api->event_record(on->finished, where->stream), "ending a run"));
}

static status capture_as_branches(const plan *p, launch *const *launches, const invocation *where, arena *scratch) {
    branches *order;
    TRY(branches_create(where->queue->device, p, branches_limit(p), where->stream, scratch, &order));
    status failure = NULL;
    for (size_t i = 0; i < p->step_count && !failure; i++) {
        failure = branches_before_step(order, i, where->stream);
        failure = failure ? failure : enqueue_step(launches[i], where);
        failure = failure ? failure : branches_after_step(order, where->stream);
    }
    return status_first(failure, branches_join(order, where->stream));
}

/* A call may touch memory that its step does not name, so a plan that has one stays a chain. */
static status run_captured(const plan *p, launch *const *launches, const invocation *where) {
    TRY(wait_for_caller(p, where));
    bool is_chain = p->step_count < 2;
    for (size_t i = 0; i < p->step_count; i++)
        is_chain |= launches[i]->tactic->makes_calls || launches[i]->tactic->on_host;
    if (is_chain)
        return enqueue_range(launches, 0, p->step_count, where);
    arena scratch = {.allocator = where->queue->device->base.allocator};
    status failure = capture_as_branches(p, launches, where, &scratch);
    arena_release(&scratch);
    return failure;
}

status cuda_run(const plan *p, launch *const *launches, const invocation *where, replay **recorded) {
    cuda_device *d = where->queue->device;
    if (!d->base.runs)
        return status_make(INGOT_DEVICE_ERROR, "an engine opened with --arch cannot run");
    thread_state entered = cuda_enter(d);
    status failure = cuda_is_capturing(&d->base, where->stream) ? run_captured(p, launches, where)
                                                                : run_in_order(p, launches, where, recorded);
    cuda_leave(d, entered);
    return failure;
}

void cuda_replay_destroy(replay *r) {
    if (!r)
        return;
    cuda_device *d = r->device;
    thread_state entered = cuda_enter(d);
    for (size_t i = 0; i < r->segments.count; i++) {
        if (r->segments.items[i].executable)
            d->api.executable_destroy(r->segments.items[i].executable);
        if (r->segments.items[i].graph)
            d->api.graph_destroy(r->segments.items[i].graph);
    }
    cuda_leave(d, entered);
    arena_release(&r->arena);
    memory_free(d->base.allocator, r);
}
