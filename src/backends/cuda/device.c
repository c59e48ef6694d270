/* The CUDA back end's table: the device, its memory and its queues. */
#include "backends/cuda/device.h"

#include <stdio.h>

#include "backends/cuda/library/cublas.h"
#include "backends/cuda/library/cudnn.h"

thread_state cuda_enter(cuda_device *d) {
    thread_state before = {.capture_mode = CAPTURE_RELAXED};
    void *current = NULL;
    if (d->witness && !d->context_has_ended && driver_buffer_id(&d->api, d->witness) != d->witness_id) {
        d->context_has_ended = true;
        driver_disable(&d->api);
    }
    if (!d->context || d->context_has_ended)
        return before;
    before.pushed_context =
        !d->api.context_current(&current) && current != d->context && !d->api.context_push(d->context);
    d->api.capture_mode_exchange(&before.capture_mode);
    return before;
}

void cuda_leave(const cuda_device *d, thread_state entered) {
    void *ours;
    if (entered.capture_mode != CAPTURE_RELAXED)
        d->api.capture_mode_exchange(&entered.capture_mode);
    if (entered.pushed_context)
        d->api.context_pop(&ours);
}

static status require_gpu(const device *d) {
    return d->runs ? NULL
                   : status_make(INGOT_DEVICE_ERROR, "this engine was opened with --arch, which builds but cannot run; "
                                                     "load it without --arch on a machine with a GPU");
}

static status allocate(device *base, int64_t size_bytes, void **out) {
    cuda_device *d = cuda_device_of(base);
    TRY(require_gpu(base));
    thread_state entered = cuda_enter(d);
    int result = d->api.allocate(out, size_bytes ? (size_t)size_bytes : 1);
    cuda_leave(d, entered);
    TRY_IN(driver_check(&d->api, result, "the GPU refused"), "allocating %.1f MiB", (double)size_bytes / (1 << 20));
    return NULL;
}

static void release(device *base, void *memory) {
    cuda_device *d = cuda_device_of(base);
    if (!memory)
        return;
    thread_state entered = cuda_enter(d);
    d->api.release(memory);
    cuda_leave(d, entered);
}

static status allocate_pinned(device *base, int64_t size_bytes, void **out) {
    cuda_device *d = cuda_device_of(base);
    thread_state entered = cuda_enter(d);
    int result = d->api.host_allocate(out, (size_t)size_bytes, 0);
    cuda_leave(d, entered);
    TRY_IN(driver_check(&d->api, result, "the driver refused"), "pinning %.1f MiB", (double)size_bytes / (1 << 20));
    return NULL;
}

static void release_pinned(device *base, void *memory) {
    cuda_device *d = cuda_device_of(base);
    thread_state entered = cuda_enter(d);
    d->api.host_release(memory);
    cuda_leave(d, entered);
}

/* The driver is done with pageable memory when its call returns, but reads pinned memory later. */
static int upload(cuda_device *d, void *to, const void *from, size_t size_bytes, void *stream) {
    unsigned memory_type = 0;
    d->api.pointer_attributes(1, &(int){POINTER_MEMORY_TYPE}, &(void *){&memory_type}, from);
    int result = d->api.copy_to_device(to, from, size_bytes, stream);
    if (result || !memory_type || cuda_is_capturing(&d->base, stream))
        return result;
    return d->api.stream_wait(stream);
}

static status copy(device *base, void *to, const void *from, int64_t size_bytes, copy_kind kind, void *stream) {
    cuda_device *d = cuda_device_of(base);
    TRY(require_gpu(base));
    if (!size_bytes)
        return NULL;
    thread_state entered = cuda_enter(d);
    int result = kind == COPY_TO_DEVICE ? upload(d, to, from, (size_t)size_bytes, stream)
                 : kind == COPY_TO_HOST ? d->api.copy_to_host(to, from, (size_t)size_bytes, stream)
                                        : d->api.copy_on_device(to, from, (size_t)size_bytes, stream);
    cuda_leave(d, entered);
    return driver_check(&d->api, result, "copying GPU memory");
}

static status zero(device *base, void *memory, int64_t size_bytes, void *stream) {
    cuda_device *d = cuda_device_of(base);
    TRY(require_gpu(base));
    thread_state entered = cuda_enter(d);
    int result = size_bytes ? d->api.fill(memory, 0, (size_t)size_bytes, stream) : 0;
    cuda_leave(d, entered);
    return driver_check(&d->api, result, "clearing GPU memory");
}

static status wait_for(device *base, void *stream) {
    cuda_device *d = cuda_device_of(base);
    thread_state entered = cuda_enter(d);
    int result = base->runs ? d->api.stream_wait(stream) : 0;
    cuda_leave(d, entered);
    return driver_check(&d->api, result, "waiting for the GPU");
}

bool cuda_is_capturing(device *base, void *stream) {
    cuda_device *d = cuda_device_of(base);
    int state = 0;
    if (!base->runs || !stream)
        return false;
    thread_state entered = cuda_enter(d);
    d->api.is_capturing(stream, &state);
    cuda_leave(d, entered);
    return state != 0;
}

static void queue_destroy(queue *l) {
    if (!l)
        return;
    cuda_device *d = l->device;
    thread_state entered = cuda_enter(d);
    if (l->has_run)
        d->api.event_wait(l->finished);
    void *events[] = {l->finished, l->timer[0], l->timer[1]};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            d->api.event_destroy(events[i]);
    if (l->stream)
        d->api.stream_destroy(l->stream);
    if (l->flags)
        d->api.host_release((void *)l->flags);
    if (l->watch_slots)
        d->api.release(l->watch_slots);
    cuda_leave(d, entered);
    memory_free(d->base.allocator, l);
}

static status open_flags(queue *l) {
    device *d = &l->device->base;
    const driver *api = &l->device->api;
    void *flags = NULL, *slots = NULL, *addresses[WATCHED_OUTPUTS_MAX];
    TRY(driver_check(api, api->host_allocate(&flags, sizeof *l->flags, HOST_MEMORY_MAPPED), "pinning host memory"));
    l->flags = memset(flags, 0, sizeof *l->flags);
    TRY(driver_check(api, api->host_device_address(&l->flags_address, flags, 0), "mapping host memory"));
    for (size_t i = 0; i < COUNT_OF(addresses); i++)
        addresses[i] = ((struct queue_flags *)l->flags_address)->nonfinite + i;
    TRY(allocate(d, sizeof addresses + 1, &slots));
    l->watch_slots = slots;
    l->spare_byte = l->watch_slots + sizeof addresses;
    TRY(copy(d, slots, (const void *)addresses, sizeof addresses, COPY_TO_DEVICE, l->stream));
    return wait_for(d, l->stream);
}

static status queue_open(queue *l) {
    const driver *api = &l->device->api;
    TRY(driver_check(api, api->stream_create(&l->stream, STREAM_NON_BLOCKING), "creating a stream"));
    TRY(driver_check(api, api->event_create(&l->finished, EVENT_WITHOUT_TIMING), "creating an event"));
    for (size_t i = 0; i < COUNT_OF(l->timer); i++)
        TRY(driver_check(api, api->event_create(&l->timer[i], 0), "creating an event"));
    return open_flags(l);
}

static status queue_create(device *base, queue **out) {
    queue *l = memory_zeroed(base->allocator, 1, sizeof *l);
    TRY_ALLOC(l);
    l->device = cuda_device_of(base);
    thread_state entered = cuda_enter(l->device);
    status failure = base->runs ? queue_open(l) : NULL;
    cuda_leave(l->device, entered);
    if (failure)
        queue_destroy(l);
    else
        *out = l;
    return failure;
}

static void *queue_stream(queue *l) {
    return l->stream;
}

static status queue_finish(queue *l) {
    cuda_device *d = l->device;
    thread_state entered = cuda_enter(d);
    int result = l->has_run ? d->api.event_wait(l->finished) : 0;
    cuda_leave(d, entered);
    TRY(driver_check(&d->api, result, "running on the GPU"));
    if (!l->flags || !l->flags->fault)
        return NULL;
    l->flags->fault = 0;
    return status_make(INGOT_INVALID_ARGUMENT, "an index is out of range in a gather or a scatter; check the inputs "
                                               "that hold indices, such as token ids");
}

static bool queue_saw_nonfinite(queue *l, int output) {
    return l->flags->nonfinite[output];
}

void *cuda_fault_flag(const queue *of) {
    return of->flags_address;
}

void *cuda_watch_slots(const queue *of) {
    return of->watch_slots;
}

bool cuda_library_call_due(queue *on, bool touches_caller_memory) {
    on->library_saw_caller_memory |= touches_caller_memory;
    return on->mode != LAUNCH_UPDATE;
}

/* The primary context stays retained: the vendor libraries are never unloaded, and hold state in it. */
static void destroy(device *base) {
    cuda_device *d = cuda_device_of(base);
    if (!d)
        return;
    thread_state entered = cuda_enter(d);
    cudnn_release(d);
    cublas_release(d);
    if (d->witness)
        d->api.release(d->witness);
    cuda_kernels_release(d);
    cuda_leave(d, entered);
    memory_free(base->allocator, d);
}

static const backend cuda_backend = {
    .name = "cuda",
    .tactics = cuda_tactics,
    .destroy = destroy,
    .allocate = allocate,
    .release = release,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .copy = copy,
    .zero = zero,
    .wait = wait_for,
    .queue_create = queue_create,
    .queue_destroy = queue_destroy,
    .queue_stream = queue_stream,
    .queue_finish = queue_finish,
    .queue_saw_nonfinite = queue_saw_nonfinite,
    .is_capturing = cuda_is_capturing,
    .compile = cuda_kernels_compile,
    .run = cuda_run,
    .replay_destroy = cuda_replay_destroy,
    .time = cuda_time,
};

status cuda_device_create(const device_options *options, device **out) {
    cuda_device *d = memory_zeroed(options->allocator, 1, sizeof *d);
    TRY_ALLOC(d);
    d->base = (device){
        .backend = &cuda_backend,
        .allocator = options->allocator,
        .cache = options->cache,
        .cuda_index = options->cuda_index == CURRENT_GPU ? 0 : options->cuda_index,
        .runs = !options->architecture,
        .target = target_cuda(options->architecture),
    };
    d->reporter = options->reporter;
    d->kernels.allocator = options->allocator;
    mutex_init(&d->kernel_lock);
    mutex_init(&d->compile_lock);
    mutex_init(&d->vendor_lock);
    d->architecture = options->architecture;
    d->base.multiprocessors = d->base.target.multiprocessors;
    snprintf(d->base.name, sizeof d->base.name, "sm_%d", options->architecture);
    status failure = d->base.runs ? cuda_gpu_open(d, options->cuda_index) : NULL;
    if (failure) {
        destroy(&d->base);
        return failure;
    }
    d->environment = nvrtc_environment(d->architecture, d->base.target.architecture);
    *out = &d->base;
    return NULL;
}
