/* The CPU as a device: host memory, a pool of threads, and the widest kernels that the processor runs. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/cpu.h"
#include "backends/cpu/onednn.h"
#include "base/file.h"
#include "plan/reference.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#define LEVEL_VARIABLE "INGOT_CPU_LEVEL"
#define MODEL_MAX 49
/* Timing stops short of three repeats once it has taken this long. */
#define STEADY_US 30e3

static status choose_kernels(const cpu_kernels **out) {
    const char *cap = environment_get(LEVEL_VARIABLE);
    cap = cap && *cap ? cap : "avx512";
    *out = &cpu_kernels_portable;
    if (strcmp(cap, "portable") != 0 && strcmp(cap, "avx2") != 0 && strcmp(cap, "avx512") != 0)
        return status_make(INGOT_INVALID_ARGUMENT, LEVEL_VARIABLE " is '%s'; set it to portable, avx2 or avx512", cap);
#ifdef __x86_64__
    if (!strcmp(cap, "portable") || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return NULL;
    bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    *out = wide && !strcmp(cap, "avx512") ? &cpu_kernels_avx512 : &cpu_kernels_avx2;
#endif
    return NULL;
}

static bool has_vnni(UNUSED const cpu_kernels *kernels) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (kernels == &cpu_kernels_avx512)
        return __get_cpuid_count(7, 0, &a, &b, &c, &d) && c & bit_AVX512VNNI;
    if (kernels == &cpu_kernels_avx2)
        return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI;
#endif
    return false;
}

static void read_model(char model[MODEL_MAX]) {
    snprintf(model, MODEL_MAX, "CPU");
#ifdef __x86_64__
    unsigned brand[13] = {0};
    for (unsigned *part = brand, leaf = 0x80000002; part < brand + 12; part += 4, leaf++)
        if (!__get_cpuid(leaf, part, part + 1, part + 2, part + 3))
            return;
    const char *start = (const char *)brand + strspn((const char *)brand, " ");
    int length = (int)strlen(start);
    while (length > 0 && start[length - 1] == ' ')
        length--;
    if (length > 0)
        snprintf(model, MODEL_MAX, "%.*s", length, start);
#endif
}

static void describe(const cpu_kernels *kernels, int threads, char *to, size_t size) {
    char model[MODEL_MAX];
    read_model(model);
    snprintf(to, size, "%s, %s, %d thread%s", model, kernels->level, threads, threads == 1 ? "" : "s");
}

status cpu_refusal(const char *config) {
    return status_make(INGOT_UNSUPPORTED, "the step does not suit this tactic with the configuration '%s'", config);
}

static status cpu_allocate(device *on, int64_t size_bytes, void **out) {
    TRY_ALLOC(*out = memory_allocate(on->allocator, (size_t)max_i64(size_bytes, 1)));
    return NULL;
}

static void cpu_release(device *on, void *memory) {
    memory_free(on->allocator, memory);
}

static status cpu_copy(UNUSED device *on, void *to, const void *from, int64_t size_bytes, UNUSED copy_kind kind,
                       UNUSED void *stream) {
    if (size_bytes > 0)
        memmove(to, from, (size_t)size_bytes);
    return NULL;
}

static status cpu_zero(UNUSED device *on, void *memory, int64_t size_bytes, UNUSED void *stream) {
    if (size_bytes > 0)
        memset(memory, 0, (size_t)size_bytes);
    return NULL;
}

static status cpu_wait(UNUSED device *on, UNUSED void *stream) {
    return NULL;
}

static status cpu_queue_create(device *on, queue **out) {
    TRY_ALLOC(*out = memory_zeroed(on->allocator, 1, sizeof **out));
    (*out)->device = (cpu_device *)on;
    return NULL;
}

static void cpu_queue_destroy(queue *of) {
    if (of)
        memory_free(of->device->base.allocator, of);
}

static void *cpu_queue_stream(UNUSED queue *of) {
    return NULL;
}

static status cpu_queue_finish(queue *of) {
    if (atomic_exchange(&of->fault, false))
        return status_make(INGOT_INVALID_ARGUMENT, "an index is out of range; check the inputs that hold indices");
    return NULL;
}

static bool cpu_is_capturing(UNUSED device *on, UNUSED void *stream) {
    return false;
}

static status cpu_compile(UNUSED device *on, UNUSED const reporter *to) {
    return NULL;
}

/* Launches finish before they return, so a fault is reported at once, with its node. */
static status cpu_run(const plan *p, launch *const *launches, const invocation *call, UNUSED replay **recorded) {
    for (size_t n = 0; n < p->step_count; n++) {
        const step *s = launches[n]->step;
        status failure = launches[n]->tactic->enqueue(launches[n], call);
        failure = status_first(failure, cpu_queue_finish(call->queue));
        if (failure && s->origin_count > 0)
            return status_annotate(failure, "node '%s'", s->origins[0]);
        TRY(failure);
    }
    return NULL;
}

static void cpu_replay_destroy(UNUSED replay *recording) {}

/* The best of the repeats, since other work on the machine only ever adds time. */
static status cpu_time(launch *l, const invocation *call, double budget_us, double *time_us) {
    double start = clock_now_us(), last = start;
    for (int repeat = 0; repeat < 200 && last - start <= (repeat < 3 ? fmax(budget_us, STEADY_US) : budget_us);
         repeat++) {
        TRY(l->tactic->enqueue(l, call));
        double now = clock_now_us();
        *time_us = repeat == 0 || now - last < *time_us ? now - last : *time_us;
        last = now;
    }
    return NULL;
}

static void cpu_destroy(device *on) {
    if (!on)
        return;
    onednn_destroy(on->allocator, ((cpu_device *)on)->onednn);
    thread_pool_destroy(((cpu_device *)on)->pool);
    memory_free(on->allocator, on);
}

/* Only for what the tactics before it all decline: timing it beside them would take minutes. */
static void propose_reference(const preparation *how, const step *s, candidates *out) {
    candidates others = {.limit = 1};
    for (const tactic *const *t = how->device->backend->tactics; t[1] && others.count == 0; t++)
        (*t)->propose(how, s, &others);
    if (others.count == 0)
        candidates_add(out, "plain");
}

static status prepare_reference(const preparation *how, UNUSED const step *s, UNUSED const char *config, launch **out) {
    TRY_ALLOC(*out = ARENA_NEW(how->arena, launch, 1));
    return NULL;
}

static status enqueue_reference(launch *l, const invocation *call) {
    return step_reference(l->step, call->buffers, call->queue->device->base.allocator);
}

static const tactic reference_tactic = {
    .name = "cpu.reference", .propose = propose_reference, .prepare = prepare_reference, .enqueue = enqueue_reference};

static const tactic *const tactics[] = {&cpu_copy_tactic,      &cpu_map_tactic,       &cpu_softmax_tactic,
                                        &cpu_row_tactic,       &cpu_depthwise_tactic, &cpu_winograd_tactic,
                                        &cpu_gemm_tactic,      &cpu_attention_tactic, &cpu_onednn_tactic,
                                        &cpu_int8_gemm_tactic, &cpu_int4_gemm_tactic, &cpu_scan_tactic,
                                        &cpu_sort_tactic,      &cpu_scatter_tactic,   &cpu_random_tactic,
                                        &cpu_suppress_tactic,  &cpu_roi_align_tactic, &cpu_fourier_tactic,
                                        &cpu_recurrent_tactic, &reference_tactic,     NULL};

static const backend cpu_backend = {.name = "cpu",
                                    .tactics = tactics,
                                    .destroy = cpu_destroy,
                                    .allocate = cpu_allocate,
                                    .release = cpu_release,
                                    .copy = cpu_copy,
                                    .zero = cpu_zero,
                                    .wait = cpu_wait,
                                    .queue_create = cpu_queue_create,
                                    .queue_destroy = cpu_queue_destroy,
                                    .queue_stream = cpu_queue_stream,
                                    .queue_finish = cpu_queue_finish,
                                    .is_capturing = cpu_is_capturing,
                                    .compile = cpu_compile,
                                    .run = cpu_run,
                                    .replay_destroy = cpu_replay_destroy,
                                    .time = cpu_time};

status cpu_device_create(const device_options *options, device **out) {
    const cpu_kernels *kernels;
    TRY(choose_kernels(&kernels));
    cpu_device *cpu = memory_zeroed(options->allocator, 1, sizeof *cpu);
    TRY_ALLOC(cpu);
    cpu->base = (device){.backend = &cpu_backend,
                         .allocator = options->allocator,
                         .cache = options->cache,
                         .target = TARGET_CPU,
                         .cuda_index = -1,
                         .host_memory = true,
                         .runs = true};
    cpu->kernels = kernels;
    cpu->has_vnni = has_vnni(kernels);
    status failure = thread_pool_create(options->allocator, options->threads, &cpu->pool);
    if (!failure)
        failure = onednn_create(options->allocator, &cpu->onednn);
    if (failure) {
        cpu_destroy(&cpu->base);
        return failure;
    }
    cpu->threads = thread_pool_size(cpu->pool);
    describe(kernels, cpu->threads, cpu->base.name, sizeof cpu->base.name);
    *out = &cpu->base;
    return NULL;
}

static void print_check(text *json, const char *name, const char *detail, const char *remedy) {
    text_print(json, "{\"name\":\"%s\",\"found\":%s,\"detail\":", name, *remedy ? "false" : "true");
    text_json_string(json, detail);
    text_print(json, ",\"remedy\":");
    text_json_string(json, remedy);
    text_print(json, "}");
}

void cpu_doctor(text *json) {
    const cpu_kernels *kernels;
    status failure = choose_kernels(&kernels);
    char detail[128];
    describe(kernels, processor_count(), detail, sizeof detail);
    print_check(json, "CPU", detail, failure ? ingot_status_message(failure) : "");
    ingot_status_destroy(failure);
    const char *remedy = onednn_describe(detail, sizeof detail);
    text_print(json, ",");
    print_check(json, "oneDNN", detail, remedy);
}
