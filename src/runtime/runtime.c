#include "runtime/runtime.h"

#include "base/file.h"
#include "ops/lower.h"
#include "runtime/calls.h"
#include "runtime/io_types.h"
#include "runtime/nonfinite.h"
#include "runtime/padding.h"
#include "runtime/ranges.h"
#include "tune/runs.h"

static status create_device(runtime *r, const device_options *how, device **out) {
    const ingot_options *options = r->options;
    if (options->architecture && options->device == DEVICE_CPU)
        return status_make(INGOT_INVALID_ARGUMENT,
                           "'arch' names a GPU architecture, so the device must be cuda or reference");
    if (options->device == DEVICE_REFERENCE)
        return reference_device_create(how, out);
    if (options->device == DEVICE_CPU)
        return cpu_device_create(how, out);
    status failure = cuda_device_create(how, out);
    if (options->device == DEVICE_CUDA || options->architecture || ingot_status_code(failure) != INGOT_DEVICE_ERROR)
        return failure;
    r->passed_over_gpu = cuda_gpu_is_present();
    report(how->reporter, r->passed_over_gpu ? INGOT_LOG_WARNING : INGOT_LOG_DETAIL, "using the CPU: %s",
           ingot_status_message(failure));
    ingot_status_destroy(failure);
    return cpu_device_create(how, out);
}

status runtime_open_device(runtime *r) {
    const ingot_options *options = r->options;
    r->arena.allocator = r->allocator;
    TRY(cache_create(r->allocator, &r->cache));
    device_options how = {r->allocator,
                          r->cache,
                          &options->reporter,
                          options->threads,
                          options->cuda_index,
                          options->architecture,
                          options->excluded_tactics};
    device *opened = NULL;
    TRY(create_device(r, &how, &opened));
    r->device = opened;
    constant_store_init(&r->constants, r->device);
    return NULL;
}

status runtime_check_model(const runtime *r, onnx_model *model) {
    model->operator_count = r->options->operators.count;
    model->operators = r->options->operators.items;
    return lower_check(model, r->allocator);
}

static status list_tactics(runtime *r) {
    const tactic *const callers[] = {&loop_tactic, &custom_tactic, &custom_on_host_tactic};
    LIST(const tactic *) usable = {0};
    for (size_t i = 0; i < COUNT_OF(callers); i++)
        TRY_ALLOC(LIST_PUSH(&r->arena, &usable, callers[i]));
    for (const tactic *const *t = r->device->backend->tactics; *t; t++)
        if (!options_exclude_tactic(r->options, (*t)->name))
            TRY_ALLOC(LIST_PUSH(&r->arena, &usable, *t));
    TRY_ALLOC(LIST_PUSH(&r->arena, &usable, NULL));
    r->chooser = (chooser){r->device, r->cache, usable.items, &r->options->reporter};
    const char *preferred = environment_get("INGOT_PREFER_TACTIC");
    if (preferred)
        TRY_ALLOC(r->chooser.preferred = arena_string(&r->arena, preferred, strlen(preferred)));
    return NULL;
}

pass_options runtime_pass_options(const runtime *r) {
    ingot_options *options = r->options;
    return (pass_options){options->precision,
                          r->device->target,
                          !options->optimize,
                          options->keep_fp32.count ? options_keep_fp32 : NULL,
                          options,
                          options->eight_bits,
                          options_keep_half,
                          ranges_find};
}

status runtime_start_compiler(runtime *r) {
    ingot_options *options = r->options;
    const target *to = &r->device->target;
    r->plan_options = (plan_options){*to,
                                     to->has_tf32 && options->precision != PRECISION_FP32,
                                     !options->optimize,
                                     options->half_sums,
                                     runs_claimed,
                                     &r->chooser};
    r->pass_options = runtime_pass_options(r);
    TRY(list_tactics(r));
    queue *created = NULL;
    TRY(r->device->backend->queue_create(r->device, &created));
    r->queue = created;
    return NULL;
}

status runtime_start(runtime *r) {
    ingot_options *options = r->options;
    TRY(signature_create(r->model, options, &r->arena, &r->signature));
    TRY(io_types_apply(options, r->model, &r->arena, &r->signature));
    TRY(padding_resolve(options, &r->arena, &r->signature));
    if (nonfinite_is_watched(options, r->model))
        TRY_ALLOC(r->warned_nonfinite = ARENA_NEW(&r->arena, atomic_bool, r->signature.output_count));
    return runtime_start_compiler(r);
}

void runtime_release(runtime *r) {
    if (r->queue)
        r->device->backend->queue_destroy(r->queue);
    constant_store_release(&r->constants);
    if (r->device)
        r->device->backend->destroy(r->device);
    cache_destroy(r->cache);
    onnx_model_destroy(r->model);
    file_unmap(&r->file);
    arena_release(&r->arena);
    ingot_options_destroy(r->options);
}

void runtime_retain(runtime *r) {
    atomic_fetch_add(&r->users, 1);
}

void runtime_leave(runtime *r) {
    if (atomic_fetch_sub(&r->users, 1) == 1)
        r->destroy(r);
}

status runtime_check_runs(const runtime *r) {
    return r->device->runs ? NULL
                           : status_make(INGOT_DEVICE_ERROR,
                                         "an engine made with 'arch' cannot run: save it, and load it without 'arch'");
}

preparation runtime_preparation(const runtime *r, queue *on, const plan *p, void *const *addresses, arena *memory,
                                constant_set *derived) {
    return (preparation){.device = r->device,
                         .queue = on,
                         .plan = p,
                         .arena = memory,
                         .workspace_limit_bytes = r->options->workspace_bytes,
                         .constants = r->device->runs ? addresses : NULL,
                         .derive = constants_derive,
                         .derive_user = derived,
                         .file = &r->file};
}
