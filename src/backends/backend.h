/* What a back end offers: memory, streams, timing, and a list of tactics. */
#pragma once

#include "backends/target.h"
#include "base/file.h"
#include "base/log.h"
#include "cache/cache.h"
#include "plan/plan.h"

typedef struct device device;
/* What one context needs to itself: library handles, the fault flag, the mark of its last run. */
typedef struct queue queue;
/* A recording of a plan's launches. */
typedef struct replay replay;
typedef struct tactic tactic;

/* Where a launch runs. */
typedef struct invocation {
    queue *queue;
    void *stream;
    void *const *buffers; /* an address for each of the plan's buffers */
} invocation;

/* A step made ready. Each tactic's own struct starts with this. */
typedef struct launch {
    const tactic *tactic;
    const step *step;
    const char *config;
    int64_t workspace_bytes; /* to be found at buffers[step->workspace] */
    digest code;             /* names a product's generated kernel, so that it is checked once; else zero */
    bool multiplies_bytes;   /* in 8 bits, though its operands are floats */
} launch;

#define CONFIG_MAX 160
#define CANDIDATE_MAX 32

/* Ways to configure one tactic for one step, likeliest first. Caches store the text, and a later shape, library or
 * release may be asked to prepare it: it describes the choice itself, never a position in a list. */
typedef struct candidates {
    int count, limit;
    bool timed;       /* whether all will be timed; if not, the first that prepares is used */
    const char *hint; /* for a run that is timed: the config that its costliest part has on its own; else NULL */
    char configs[CANDIDATE_MAX][CONFIG_MAX];
} candidates;

/* Ignored past the limit, and if it is there already. */
PRINTF_LIKE(2, 3) void candidates_add(candidates *to, const char *format, ...);

/* A config is words and KEY=VALUE pairs, between spaces. Gives the key's value, which runs to the next space and is
 * empty for a plain word; NULL if the config lacks the key. */
const char *config_find(const char *config, const char *key);
/* The key's number if it is from 0 to `most`, or else `otherwise`. Configs come from files, so none is trusted. */
int config_number(const char *config, const char *key, int most, int otherwise);

/* For tile sizes and counts, which are small enough to be multiplied without overflow. */
static inline int config_setting(const char *config, const char *key, int otherwise) {
    return config_number(config, key, 1024, otherwise);
}

typedef struct preparation {
    device *device;
    queue *queue;
    const plan *plan;
    arena *arena; /* lives as long as the launch */
    int64_t workspace_limit_bytes;
    /* Addresses of the constant buffers, already filled; NULL for the rest. Itself NULL on a device that cannot run. */
    void *const *constants;
    /* Device memory made once per engine for `key`, such as repacked weights, and held while a launch that asked for it
     * lives. `fill` runs only the first time. */
    status (*derive)(const struct preparation *self, digest key, int64_t size_bytes,
                     status (*fill)(void *user, void *memory), void *user, void **out);
    void *derive_user;
    /* Where constants may lie on a CPU, for a tactic to evict those that it has packed. May be NULL. */
    const mapped_file *file;
    /* For tactics to keep what they work out for one step, for others like it, in `arena`. May be NULL. */
    table *notes;
} preparation;

struct tactic {
    const char *name; /* stable: engines and timing caches store it */
    /* Runs the reference on the host: never timed, and the build reports it. */
    bool on_host;
    /* Adds nothing if the tactic cannot do this step. */
    void (*propose)(const preparation *, const step *, candidates *out);
    /* Once per shape. INGOT_UNSUPPORTED if the step or the config does not suit, and then another is tried.
     * The caller fills in the launch's tactic, step and config. */
    status (*prepare)(const preparation *, const step *, const char *config, launch **out);
    /* Never allocates, and on a GPU never waits, unless on_host. On a GPU the call may launch, be captured into a CUDA
     * graph, or only update that graph's nodes with new addresses. So it makes the same calls every time, and launches
     * only through the back end's own functions (cuda/launch/sequence.h), which know which of these is meant. */
    status (*enqueue)(launch *, const invocation *);
    void (*release)(launch *); /* may be NULL */
    /* Runs the steps that are calls, and no others. It is never timed or recorded, so its `enqueue` is free to wait. */
    bool makes_calls;
    /* NULL for a tactic of single steps. Any other is offered only runs (plan/run.h), and sets bit n if it may do the n
     * steps from `first` on, of `available`. This is asked at every step, so it leaves the details to `propose`. */
    unsigned (*claim)(const step *first, int available);
};

typedef enum copy_kind { COPY_TO_DEVICE, COPY_TO_HOST, COPY_ON_DEVICE } copy_kind;

/* Every entry is thread-safe for distinct queues, and may be called on any thread. */
typedef struct backend {
    const char *name;
    /* In order of preference: without timing, a step takes the first candidate that prepares. NULL ends the list. */
    const tactic *const *tactics;
    void (*destroy)(device *);

    /* Aligned to BUFFER_ALIGNMENT on a GPU, and to 64 on the host. */
    status (*allocate)(device *, int64_t size_bytes, void **out);
    /* No enqueued work may still use the memory. */
    void (*release)(device *, void *memory);
    /* Pinned host memory. Both are NULL for a back end whose memory is the host's. */
    status (*allocate_pinned)(device *, int64_t size_bytes, void **out);
    void (*release_pinned)(device *, void *memory);
    /* In stream order. Host memory may be reused once a copy from it returns, and read after `wait` for one to it. */
    status (*copy)(device *, void *to, const void *from, int64_t size_bytes, copy_kind, void *stream);
    status (*zero)(device *, void *memory, int64_t size_bytes, void *stream);
    status (*wait)(device *, void *stream);

    status (*queue_create)(device *, queue **out);
    void (*queue_destroy)(queue *);
    /* A stream of the queue's own, for tuning and for making constants. */
    void *(*queue_stream)(queue *);
    /* Waits for the queue's last `run`, and reports and clears any fault that it raised. */
    status (*queue_finish)(queue *);
    /* Whether a step has raised the queue's flag for this output (see program.h), so far; never waits. NULL for a back
     * end whose memory is the host's and whose steps ignore `watch`: the runtime then reads the outputs itself. */
    bool (*queue_saw_nonfinite)(queue *, int output);
    /* Whether the caller is capturing this stream into a CUDA graph. */
    bool (*is_capturing)(device *, void *stream);

    /* Compiles, in parallel, the kernels that `prepare` calls have asked for. Due before their launches are used.
     * INGOT_UNSUPPORTED if some do not compile: `prepare` then refuses those, so the launches can be chosen again. */
    status (*compile)(device *, const reporter *);
    /* Enqueues the launches in order, after the queue's last run even if that was on another stream. `*recorded` starts
     * as NULL, and the back end may keep a recording there; between runs only inputs and outputs may move, or else the
     * caller destroys the recording. With `recorded` NULL, nothing is recorded. */
    status (*run)(const plan *, launch *const *launches, const invocation *, replay **recorded);
    void (*replay_destroy)(replay *);
    /* The device time of one enqueue, as it would be in a run, from about `budget_us` of repeats. */
    status (*time)(launch *, const invocation *, double budget_us, double *time_us);
} backend;

/* Each back end's own struct starts with this. */
struct device {
    const backend *backend;
    const allocator *allocator;
    cache *cache; /* borrowed; for compiled kernels and vendor plans */
    /* One of its kernels has given wrong numbers. If there is no compiler, others then give way to tactics that need
     * none. */
    _Atomic bool found_wrong_kernel;
    char name[128]; /* tactic choices are keyed by it: the processor's model, and the thread count on a CPU */
    target target;
    int multiprocessors;                 /* for a persistent kernel to fill, which never changes its code */
    int cuda_index;                      /* -1 if it is no GPU */
    bool host_memory;                    /* whether its memory is the host's */
    bool runs;                           /* false when building for an architecture with no GPU present */
    double peak_flops, peak_bytes_per_s; /* half-precision products on a GPU, fp32 on a CPU; 0 if unknown */
};

/* As a cuda_index: the GPU of the calling thread's CUDA context, or else the first. */
enum { CURRENT_GPU = -1 };

typedef struct device_options {
    const allocator *allocator;
    cache *cache;
    const reporter *reporter; /* outlives the device */
    int threads;              /* 0 for all */
    int cuda_index;
    int architecture; /* such as 90, to build or to check with no GPU; else 0 */
    /* Comma-separated globs of tactic names that are never used. May be NULL. */
    const char *excluded_tactics;
} device_options;

MUST_USE status cpu_device_create(const device_options *options, device **out);
/* INGOT_DEVICE_ERROR, with the cause and the remedy, if there is no usable GPU. */
MUST_USE status cuda_device_create(const device_options *options, device **out);
/* Whether the machine offers this process a GPU at all, even one that cannot be used. */
bool cuda_gpu_is_present(void);
/* Whether the address is of GPU memory that the host cannot read. */
bool cuda_owns_address(const void *address);
/* Takes a GPU's target whole, 16-bit storage included, and runs each step's reference on the host: it checks GPU plans,
 * and shows half-precision overflow, with no GPU. */
MUST_USE status reference_device_create(const device_options *options, device **out);

/* Each appends the members of a JSON array: {"name", "found", "detail", "remedy"}. */
void cpu_doctor(text *json);
void cuda_doctor(text *json);
