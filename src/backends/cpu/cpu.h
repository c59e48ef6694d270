/* The CPU device, and what its tactics share. */
#pragma once

#include <stdatomic.h>

#include "backends/backend.h"
#include "backends/cpu/kernels.h"
#include "base/arith.h"
#include "base/thread.h"

typedef struct cpu_device {
    device base;
    const cpu_kernels *kernels;
    thread_pool *pool;
    int threads;
    bool has_vnni; /* at the width of its kernels */
    struct onednn *onednn;
} cpu_device;

struct queue {
    cpu_device *device;
    atomic_bool fault; /* an index was out of range */
};

extern const tactic cpu_map_tactic, cpu_softmax_tactic, cpu_row_tactic, cpu_gemm_tactic, cpu_winograd_tactic,
    cpu_depthwise_tactic, cpu_attention_tactic, cpu_int8_gemm_tactic, cpu_int4_gemm_tactic;
extern const tactic cpu_copy_tactic, cpu_scan_tactic, cpu_sort_tactic, cpu_scatter_tactic, cpu_random_tactic,
    cpu_suppress_tactic, cpu_roi_align_tactic, cpu_fourier_tactic, cpu_recurrent_tactic;

/* Below this many elements, a task costs more to hand to another core than to do. */
#define TASK_POINTS 8192

static inline const cpu_device *cpu_of(const preparation *how) {
    return (const cpu_device *)how->device;
}

/* Whether a step that is bound by memory should write this buffer past the caches. That spares it the reading of each
 * line first, and leaves the caches to its source. A result that the next step reads must be too large to stay there.
 */
static inline bool cpu_streams(const preparation *how, int buffer_index) {
    enum { OUTPUT_BYTES_MIN = 4 << 20, ARENA_BYTES_MIN = 32 << 20 };
    const buffer *written = &how->plan->buffers[buffer_index];
    return cpu_of(how)->kernels->streams &&
           written->size_bytes >= (written->kind == BUFFER_OUTPUT ? OUTPUT_BYTES_MIN : ARENA_BYTES_MIN);
}

static inline const float *view_floats(const view *of, void *const *buffers) {
    return (const float *)buffers[of->buffer] + of->offset;
}

static inline float *workspace_floats(const launch *of, const invocation *call) {
    return call->buffers[of->step->workspace];
}

/* The size of the even parts, each at most `most` rounded up to `multiple`, that `total` is best cut into. */
static inline int64_t even_part(int64_t total, int64_t most, int64_t multiple) {
    return min_i64(total, round_up(ceil_div(total, ceil_div(total, max_i64(most, 1))), multiple));
}

/* A stride for `floats`: an odd number of cache lines, so that rows do not compete for the same sets of the cache. */
static inline int64_t odd_lines(int64_t floats) {
    return (ceil_div(floats, LANES_MAX) | 1) * LANES_MAX;
}

MUST_USE status cpu_refusal(const char *config);
