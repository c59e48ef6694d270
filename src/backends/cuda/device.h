/* The CUDA device and its queues, as the back end's own files see them. */
#pragma once

#include "backends/cuda/driver/kernel.h"
#include "backends/cuda/driver/nvrtc.h"
#include "base/thread.h"

typedef struct cuda_device {
    device base;
    const reporter *reporter;
    int architecture;     /* that kernels are compiled for: the target's, unless the GPU is acting as another */
    driver api;           /* bound only if the device runs */
    void *context;        /* the caller's, or else the GPU's primary context, which PyTorch uses too */
    bool borrows_context; /* whether it is not the primary one */
    /* The caller may destroy its own context first, as pycuda does at exit, and then any use of a handle can crash.
     * This small allocation ends with the context, and asking about it is safe. */
    void *witness;
    uint64_t witness_id;
    bool context_has_ended;

    /* NVTX's ranges; NULL unless a profiler is attached. */
    struct profiler {
        int (*push)(const char *name), (*pop)(void);
    } profiler;

    mutex kernel_lock; /* guards the next two */
    table kernels;
    cuda_kernel *pending;
    mutex compile_lock; /* held for a whole `compile`, and guards the compiler */
    nvrtc compiler;
    digest environment;

    mutex vendor_lock; /* guards the libraries' state, which is made on first use */
    struct cudnn *cudnn;
    struct cublas *cublas;
} cuda_device;

/* What cuda_kernel_launch does. */
typedef enum launch_mode {
    LAUNCH_PLAIN,
    LAUNCH_RECORD, /* launches into a capture, and stores each kernel's node */
    LAUNCH_UPDATE  /* launches nothing, and gives each stored node its new arguments */
} launch_mode;

struct queue {
    cuda_device *device;
    void *stream;
    void *finished; /* an event after the last run */
    bool has_run;
    void *last_stream;
    void *timer[2];
    volatile struct queue_flags {
        int fault, nonfinite[WATCHED_OUTPUTS_MAX];
    } * flags; /* in host memory that the device can write */
    void *flags_address;
    char *watch_slots; /* in device memory: the address of each `nonfinite` flag, or NULL once it is raised */
    char *spare_byte;  /* in device memory, after those; nothing reads it */

    launch_mode mode;
    void **nodes; /* the next to store or to update */
    void *executable;
    /* What enqueues have done since these were last cleared. */
    int kernel_count;
    bool library_saw_caller_memory;
};

static inline cuda_device *cuda_device_of(device *d) {
    return (cuda_device *)d;
}

/* Fills in all that depends on the GPU. `index` may be CURRENT_GPU. */
MUST_USE status cuda_gpu_open(cuda_device *d, int index);

/* What cuda_leave needs to put the calling thread back as it was. */
typedef struct thread_state {
    bool pushed_context;
    int capture_mode;
} thread_state;

/* Makes the device's context current on this thread. Also relaxes its capture mode: by default, freeing memory or
 * waiting spoils any CUDA graph that the process is capturing, and a garbage collector may drop an engine at any time.
 */
thread_state cuda_enter(cuda_device *d);
void cuda_leave(const cuda_device *d, thread_state entered);
bool cuda_is_capturing(device *d, void *stream);

/* To be asked before each call into a vendor library that launches work: whether to make the call. A recorded call
 * cannot be updated, so one that touches an input or an output keeps its step out of recordings. */
bool cuda_library_call_due(queue *on, bool touches_caller_memory);

MUST_USE status cuda_kernels_compile(device *d, const reporter *progress);
void cuda_kernels_release(cuda_device *d);

MUST_USE status cuda_run(const plan *p, launch *const *launches, const invocation *where, replay **recorded);
void cuda_replay_destroy(replay *r);
MUST_USE status cuda_time(launch *l, const invocation *where, double budget_us, double *time_us);

extern const tactic *const cuda_tactics[];
