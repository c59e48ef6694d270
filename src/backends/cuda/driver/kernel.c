#include <stdatomic.h>

#include "backends/cuda/device.h"

enum { TENSOR_MAP_BYTES = 128 };

typedef enum kernel_state { KERNEL_IDLE, KERNEL_PENDING, KERNEL_READY, KERNEL_REFUSED } kernel_state;

struct cuda_kernel {
    digest key;
    kernel_state state; /* guarded by the device's kernel_lock */
    cuda_kernel *next_pending;
    int shared_bytes;
    void *module, *function;
    char *entry;
    char source[];
};

static cuda_kernel *kernel_create(cuda_device *d, digest key, const char *entry, const text *source, int shared_bytes) {
    cuda_kernel *k = memory_zeroed(d->base.allocator, 1, sizeof *k + source->length + strlen(entry) + 2);
    if (!k || !table_put(&d->kernels, key, k)) {
        memory_free(d->base.allocator, k);
        return NULL;
    }
    k->key = key;
    k->shared_bytes = shared_bytes;
    memcpy(k->source, text_string(source), source->length);
    k->entry = memcpy(k->source + source->length + 1, entry, strlen(entry) + 1);
    *strchr(k->entry, '/') = '_';
    return k;
}

static const void *cached_code(cuda_device *d, digest key) {
    size_t size_bytes;
    return d->base.cache ? cache_get(d->base.cache, CACHE_KERNEL, key, &size_bytes) : NULL;
}

static status allow_shared_bytes(cuda_device *d, void *function, int shared_bytes) {
    if (!function || !shared_bytes)
        return NULL;
    thread_state entered = cuda_enter(d);
    int result = d->api.function_set(function, FUNCTION_DYNAMIC_SHARED_BYTES, shared_bytes);
    cuda_leave(d, entered);
    return driver_check(&d->api, result, "reserving shared memory");
}

static status request_locked(cuda_device *d, digest key, const char *entry, const text *source, int shared_bytes,
                             const cuda_kernel **out) {
    cuda_kernel *k = table_get(&d->kernels, key);
    if (!k)
        TRY_ALLOC(k = kernel_create(d, key, entry, source, shared_bytes));
    if (k->state == KERNEL_REFUSED)
        return status_make(INGOT_UNSUPPORTED, "kernel %s does not compile", k->entry);
    if (shared_bytes > k->shared_bytes) {
        TRY(allow_shared_bytes(d, k->function, shared_bytes));
        k->shared_bytes = shared_bytes;
    }
    if (k->state == KERNEL_IDLE) {
        k->state = KERNEL_PENDING;
        k->next_pending = d->pending;
        d->pending = k;
    }
    *out = k;
    return NULL;
}

static status request(cuda_device *d, const char *entry, const text *source, int shared_bytes,
                      const cuda_kernel **out) {
    TRY(text_status(source));
    if (shared_bytes > d->base.target.shared_bytes)
        return status_make(INGOT_UNSUPPORTED, "kernel %s needs %d bytes of shared memory", entry, shared_bytes);
    digest key = digest_add_bytes(d->environment, text_string(source), source->length);
    /* The look-up marks the entry as one that the engine file must keep. */
    cached_code(d, key);
    mutex_lock(&d->kernel_lock);
    status failure = request_locked(d, key, entry, source, shared_bytes, out);
    mutex_unlock(&d->kernel_lock);
    return failure;
}

status cuda_kernel_request(device *d, const char *name, text *source, int shared_bytes, const cuda_kernel **out) {
    text_print(source, "#include \"%s.cu\"\n", name);
    status failure = request(cuda_device_of(d), name, source, shared_bytes, out);
    text_release(source);
    return failure;
}

void cuda_print_constants(text *to, const kernel_constant *list) {
    for (; list->name; list++)
        text_print(to, "namespace given { constexpr int %s = %d; }\n", list->name, (int)list->value);
}

digest cuda_kernel_key(const cuda_kernel *kernel) {
    return kernel->key;
}

static status load(cuda_device *d, cuda_kernel *k, const void *code) {
    void *module = NULL, *function = NULL;
    thread_state entered = cuda_enter(d);
    int result = d->base.runs ? d->api.module_load(&module, code) : 0;
    if (module && !result)
        result = d->api.module_function(&function, module, k->entry);
    status failure =
        driver_check(&d->api, result,
                     result == DRIVER_OUT_OF_MEMORY ? "loading it"
                                                    : "loading it (is the driver older than NVRTC? see ingot doctor)");
    mutex_lock(&d->kernel_lock);
    failure = failure ? failure : allow_shared_bytes(d, function, k->shared_bytes);
    if (!failure) {
        k->module = module;
        k->function = function;
        k->state = KERNEL_READY;
    }
    mutex_unlock(&d->kernel_lock);
    if (failure && module)
        d->api.module_unload(module);
    cuda_leave(d, entered);
    return failure;
}

typedef struct compilation {
    cuda_device *device;
    cuda_kernel *kernel;
    status failure;
} compilation;

static void compile_one(compilation *c) {
    cuda_device *d = c->device;
    text code = {.allocator = d->base.allocator};
    c->failure = nvrtc_compile(&d->compiler, c->kernel->source, d->base.target.architecture, &code);
    if (!c->failure && d->base.cache)
        c->failure = cache_put(d->base.cache, CACHE_KERNEL, c->kernel->key, code.characters, code.length);
    if (!c->failure)
        c->failure = load(d, c->kernel, code.characters);
    c->failure = status_annotate(c->failure, "kernel %s", c->kernel->entry);
    text_release(&code);
}

/* Other tactics may still do the steps of a kernel that does not compile. */
static void refuse(cuda_device *d, cuda_kernel *k, const ingot_status *why) {
    report(d->reporter, INGOT_LOG_WARNING, "another tactic is taken in place of %s", ingot_status_message(why));
    mutex_lock(&d->kernel_lock);
    k->state = KERNEL_REFUSED;
    mutex_unlock(&d->kernel_lock);
}

typedef struct batch {
    compilation *work;
    size_t count;
    const reporter *progress;
    status cancellation;
    atomic_bool is_cancelled;
    atomic_size_t done;
} batch;

/* Worker 0 is the caller's own thread, which hears of progress and can cancel. */
static void compile_next(void *user, int64_t task, int worker) {
    batch *b = user;
    if (worker == 0 && !b->is_cancelled)
        b->is_cancelled =
            (b->cancellation = report_progress(b->progress, "compiling kernels", b->done, b->count)) != NULL;
    if (!b->is_cancelled)
        compile_one(&b->work[task]);
    b->done++;
}

static status compile_all(cuda_device *d, compilation *work, size_t count, const reporter *progress) {
    thread_pool *pool;
    int processors = processor_count();
    TRY(thread_pool_create(d->base.allocator, (size_t)processors < count ? processors : (int)count, &pool));
    batch all = {work, count, progress};
    thread_pool_run(pool, (int64_t)count, compile_next, &all);
    thread_pool_destroy(pool);
    memory_trim(); /* NVRTC leaves megabytes free in the heap of each thread that ran it */
    status failure = all.cancellation, refusal = NULL;
    for (size_t i = 0; i < count; i++) {
        status *kept = ingot_status_code(work[i].failure) == INGOT_UNSUPPORTED ? &refusal : &failure;
        if (kept == &refusal)
            refuse(d, work[i].kernel, work[i].failure);
        *kept = status_first(*kept, work[i].failure);
    }
    return status_first(failure, refusal);
}

static status load_compiler(cuda_device *d) {
    if (d->compiler.architecture)
        return NULL;
    TRY(nvrtc_load(d->api.major, &d->compiler));
    return nvrtc_aim(&d->compiler, d->api.major, d->architecture);
}

static status compile_or_refuse(cuda_device *d, compilation *work, size_t count, const reporter *progress) {
    status missing = load_compiler(d);
    if (!missing)
        return compile_all(d, work, count, progress);
    if (!d->base.found_wrong_kernel)
        return missing;
    status refusal =
        status_make(INGOT_UNSUPPORTED, "a kernel that the engine lacks: %s", ingot_status_message(missing));
    ingot_status_destroy(missing);
    for (size_t i = 0; i < count; i++)
        refuse(d, work[i].kernel, refusal);
    return refusal;
}

/* Cached code that this driver rejects, as it does code from a newer CUDA, is compiled again. */
static bool load_cached(cuda_device *d, cuda_kernel *k) {
    const void *code = cached_code(d, k->key);
    status failure = code ? load(d, k, code) : NULL;
    ingot_status_destroy(failure);
    return code && !failure;
}

static status make_ready(cuda_device *d, cuda_kernel *first, const reporter *progress) {
    arena scratch = {.allocator = d->base.allocator};
    LIST(compilation) work = {0};
    status failure = NULL;
    for (cuda_kernel *k = first; k && !failure; k = k->next_pending)
        if (!load_cached(d, k) && !LIST_PUSH(&scratch, &work, (compilation){d, k, NULL}))
            failure = status_out_of_memory();
    if (!failure && work.count)
        failure = compile_or_refuse(d, work.items, work.count, progress);
    arena_release(&scratch);
    return failure;
}

status cuda_kernels_compile(device *base, const reporter *progress) {
    cuda_device *d = cuda_device_of(base);
    mutex_lock(&d->compile_lock);
    mutex_lock(&d->kernel_lock);
    cuda_kernel *first = d->pending;
    d->pending = NULL;
    mutex_unlock(&d->kernel_lock);

    status failure = make_ready(d, first, progress);

    mutex_lock(&d->kernel_lock);
    for (cuda_kernel *k = first; k; k = k->next_pending)
        if (k->state == KERNEL_PENDING)
            k->state = KERNEL_IDLE;
    mutex_unlock(&d->kernel_lock);
    mutex_unlock(&d->compile_lock);
    return failure;
}

void cuda_kernels_release(cuda_device *d) {
    for (size_t i = 0; i < d->kernels.capacity; i++) {
        cuda_kernel *k = d->kernels.slots[i].value;
        if (k && k->module)
            d->api.module_unload(k->module);
        memory_free(d->base.allocator, k);
    }
    table_release(&d->kernels);
}

static int launch_now(const cuda_kernel *kernel, const cuda_grid *grid, void **arguments, const invocation *where) {
    queue *on = where->queue;
    const cuda_device *d = on->device;
    launch_attribute asked[] = {{.id = LAUNCH_WITH_PDL, .value = {{1}}},
                                {.id = LAUNCH_CLUSTER_SIZE, .value = {{grid->cluster, 1, 1}}}};
    launch_config config = {.threads = {grid->threads, 1, 1},
                            .shared_bytes = grid->shared_bytes,
                            .stream = where->stream,
                            .attributes = asked,
                            .attribute_count = d->base.target.has_pdl ? 1 + (grid->cluster > 0) : 0};
    for (int i = 0; i < 3; i++)
        config.blocks[i] = grid->blocks[i] ? grid->blocks[i] : 1;
    int result = d->api.launch(&config, kernel->function, arguments, NULL);
    if (result || on->mode != LAUNCH_RECORD)
        return result;
    int state;
    void *const *latest = NULL;
    size_t count = 0;
    result = d->api.capture_info(where->stream, &state, NULL, NULL, &latest, &count);
    *on->nodes++ = count == 1 ? latest[0] : NULL;
    return result;
}

static int update_node(const cuda_kernel *kernel, const cuda_grid *grid, void **arguments, queue *on) {
    kernel_node changed = {.function = kernel->function,
                           .threads = {grid->threads, 1, 1},
                           .shared_bytes = grid->shared_bytes,
                           .arguments = arguments};
    for (int i = 0; i < 3; i++)
        changed.blocks[i] = grid->blocks[i] ? grid->blocks[i] : 1;
    return on->device->api.graph_update_kernel(on->executable, *on->nodes++, &changed);
}

status cuda_kernel_launch(const cuda_kernel *kernel, const cuda_grid *grid, const void *arguments,
                          const invocation *where) {
    queue *on = where->queue;
    if (!kernel->function)
        return status_make(INGOT_INTERNAL_ERROR, "kernel %s was launched before it was compiled", kernel->entry);
    void *list[] = {(void *)arguments};
    on->kernel_count++;
    int result = 0;
    if (on->mode == LAUNCH_UPDATE) { /* only in cuda_run, which has entered */
        result = update_node(kernel, grid, list, on);
    } else {
        thread_state entered = cuda_enter(on->device);
        result = launch_now(kernel, grid, list, where);
        cuda_leave(on->device, entered);
    }
    TRY_IN(driver_check(&on->device->api, result, "launching it"), "kernel %s", kernel->entry);
    return NULL;
}

status cuda_tensor_map_encode(const queue *of, const tensor_map_layout *layout, const void *address, void *map) {
    enum { UINT16 = 1, NO_INTERLEAVE = 0, NO_PROMOTION = 0, PROMOTE_128_BYTES = 2, FILL_ZERO = 0 };
    _Alignas(TENSOR_MAP_BYTES) char aligned[TENSOR_MAP_BYTES];
    int swizzle = layout->swizzle_bytes == 128 ? 3 : layout->swizzle_bytes / 32;
    uint32_t steps[COUNT_OF(layout->steps)];
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        steps[i] = layout->steps[i] ? layout->steps[i] : 1;
    cuda_device *d = of->device;
    thread_state entered = cuda_enter(d);
    int result = d->api.tensor_map_encode(aligned, UINT16, (unsigned)layout->rank, address, layout->sizes,
                                          layout->strides_bytes + 1, layout->box, steps, NO_INTERLEAVE, swizzle,
                                          layout->swizzle_bytes == 128 ? PROMOTE_128_BYTES : NO_PROMOTION, FILL_ZERO);
    cuda_leave(d, entered);
    TRY(driver_check(&d->api, result, "making a TMA tensor map"));
    memcpy(map, aligned, sizeof aligned);
    return NULL;
}
