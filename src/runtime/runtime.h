/* What all the contexts of an engine share: the model, the device, the choice of tactics and the constants. */
#pragma once

#include <stdatomic.h>

#include "base/file.h"
#include "passes/pipeline.h"
#include "runtime/constants.h"
#include "runtime/signature.h"
#include "tune/choice.h"

typedef struct runtime {
    const allocator *allocator;
    ingot_options *options;
    arena arena;
    cache *cache;
    device *device;
    bool passed_over_gpu; /* the device is the CPU because the machine's GPU cannot be used */
    queue *queue;         /* for the build, and then for whoever holds the store's `making` */
    chooser chooser;
    constant_store constants;
    plan_options plan_options;
    pass_options pass_options;

    onnx_model *model;
    signature signature;
    const char *weights; /* the region that the model's large tensors lie in */
    size_t weight_bytes;
    mapped_file file; /* that the region is part of, if any */

    atomic_bool noticed_host_steps;
    atomic_bool *warned_nonfinite; /* by output; NULL if outputs are not watched */
    atomic_size_t context_count;   /* ever made */
    atomic_size_t users;
    void (*destroy)(struct runtime *); /* called when the last user leaves */
} runtime;

/* Opens the device that `options` asks for. Needs only `allocator` and `options` to be set. */
MUST_USE status runtime_open_device(runtime *r);
/* For its options and its device. */
pass_options runtime_pass_options(const runtime *r);
/* Makes it ready to compile graphs, once it has its device. */
MUST_USE status runtime_start_compiler(runtime *r);
/* Gives the model the options' custom operators, and fails if it needs anything else that Ingot lacks. */
MUST_USE status runtime_check_model(const runtime *r, onnx_model *model);
/* Completes the runtime, once it has its device, its model and the engine's stored options. */
MUST_USE status runtime_start(runtime *r);
/* Releases whatever has been set. */
void runtime_release(runtime *r);

void runtime_retain(runtime *r);
void runtime_leave(runtime *r);

/* Fails, with the remedy, for an engine that was built for an absent GPU. */
MUST_USE status runtime_check_runs(const runtime *r);
/* For the tactics of `p`. What they derive is held by `derived`. */
preparation runtime_preparation(const runtime *r, queue *on, const plan *p, void *const *addresses, arena *memory,
                                constant_set *derived);
