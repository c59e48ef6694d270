/* How every CUDA tactic launches: a sequence of parts that are enqueued in order: a copy, a library call, a kernel that
 * finishes the result. A part holds locations, not addresses, so the same sequence serves a plain launch, a capture and
 * a graph update. */
#pragma once

#include "backends/cuda/driver/kernel.h"

/* Each kind of part's own struct starts with this. */
typedef struct part {
    status (*enqueue)(struct part *self, const invocation *where);
    void (*release)(struct part *self); /* may be NULL */
    struct part *next;
} part;

typedef struct sequence {
    launch launch;
    const preparation *with; /* valid only while it is being built */
    int workspace;           /* the step's workspace buffer */
    part *first, *last;
} sequence;

/* A tactic's `prepare`, given the function that appends its parts. */
MUST_USE status sequence_prepare(const preparation *with, const step *s, const char *config,
                                 status (*build)(sequence *to, const step *s, const char *config), launch **out);
/* With no GPU, a library cannot say whether it takes a config. This compiles the kernels of the one that the tactic
 * would then fall back on, so that the engine holds them. */
MUST_USE status sequence_compile_fallback(const sequence *of, const step *s, const char *config,
                                          status (*build)(sequence *to, const step *s, const char *config));
MUST_USE status sequence_enqueue(launch *l, const invocation *where);
void sequence_release(launch *l);

/* Both define `id`_tactic. */
#define SEQUENCE_TACTIC(id, tactic_name, propose_function, build_function)                                             \
    RUN_TACTIC(id, tactic_name, NULL, propose_function, build_function)
#define RUN_TACTIC(id, tactic_name, claim_function, propose_function, build_function)                                  \
    static status id##_prepare(const preparation *with, const step *s, const char *config, launch **out) {             \
        return sequence_prepare(with, s, config, build_function, out);                                                 \
    }                                                                                                                  \
    const tactic id##_tactic = {.name = (tactic_name),                                                                 \
                                .propose = (propose_function),                                                         \
                                .prepare = id##_prepare,                                                               \
                                .enqueue = sequence_enqueue,                                                           \
                                .release = sequence_release,                                                           \
                                .claim = (claim_function)}

void sequence_append_part(sequence *to, part *next);

/* A place in one of the plan's buffers, or in the queue's fault flag or watch slots. */
typedef struct location {
    int buffer;
    int64_t offset_bytes;
} location;

enum { IN_FAULT_FLAG = -1, IN_WATCH_SLOTS = -2 };

#define FAULT_FLAG ((location){IN_FAULT_FLAG, 0})

static inline location location_of_watch(const program *p) {
    return (location){IN_WATCH_SLOTS, (p->store.watch - 1) * (int64_t)sizeof(void *)};
}

static inline location location_of(const view *v) {
    return (location){v->buffer, v->offset * dtype_size(v->type)};
}

static inline void *location_address(location at, const invocation *where) {
    char *base = at.buffer == IN_FAULT_FLAG    ? cuda_fault_flag(where->queue)
                 : at.buffer == IN_WATCH_SLOTS ? cuda_watch_slots(where->queue)
                                               : where->buffers[at.buffer];
    return base + at.offset_bytes;
}

/* Whether it is in an input or an output, and so may move between runs. */
bool location_moves(const sequence *in, location at);

/* Takes room in the workspace, aligned as a buffer is. */
location sequence_reserve(sequence *in, int64_t size_bytes);
/* The same for a dense tensor with its axes in this order, outermost first; NULL for row-major. */
view sequence_reserve_view(sequence *in, dtype type, const shape *of, const int *order);

/* A member of a kernel's arguments that gets the location's address or, given a layout, a tensor map of it. */
typedef struct kernel_field {
    void *member;
    location at;
    const tensor_map_layout *layout;
} kernel_field;

/* The arguments start with `pointer_count` pointers. Those and the fields are filled in at each launch. */
typedef struct kernel_call {
    const cuda_kernel *kernel;
    cuda_grid grid;
    void *arguments;
    size_t arguments_bytes;
    const location *pointers;
    int pointer_count;
    kernel_field *fields;
    int field_count;
} kernel_call;

/* From a struct of arguments and an array of fields. */
#define KERNEL_CALL(grid, a, list) ((kernel_call){NULL, grid, &(a), sizeof(a), NULL, 0, list, COUNT_OF(list)})

/* Copies all that the call points to, but the kernel. */
MUST_USE status sequence_append_kernel(sequence *to, const kernel_call *call);
/* The same with the kernel `name`, whose `source` is as for cuda_kernel_request. It becomes the launch's code. */
MUST_USE status sequence_append_generated(sequence *to, const char *name, text *source, kernel_call call);
/* The copy that has just been appended. It lives as long as the preparation's arena. */
kernel_call *sequence_last_call(const sequence *of);

/* INGOT_UNSUPPORTED: the tactic, or this config of it, does not suit the step. */
MUST_USE status unsuited(const char *why);
