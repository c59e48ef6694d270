/* What the tactics on sm90/panel_stream.cuh share. Their config is "consumers=WARPGROUPS cluster=BLOCKS turns=0|1". */
#pragma once

#include "backends/cuda/codegen/mlp.h"
#include "backends/cuda/sm90/sm90.h"

typedef struct panel_stream {
    int consumers, cluster, turns;
    int64_t cycle, stage_bytes;
    int64_t stages, shared_bytes; /* set by panel_stream_fit */
} panel_stream;

/* Gives the ring what shared memory the kernel's `own_bytes` leave. False for a bad config, or if that is fewer than
 * `stages_min` and not all the panels. */
bool panel_stream_fit(panel_stream *s, const target *gpu, int64_t own_bytes, int64_t stages_min);
/* Proposes it, unless a thread needs more registers than it has, or a cluster has nothing to share. */
void panel_stream_propose(const panel_stream *s, int64_t registers, candidates *out);
panel_stream panel_stream_parse(const char *config);
/* Prints the constants, and gives the grid for this many tiles of one warpgroup. */
cuda_grid panel_stream_describe(const panel_stream *s, const device *gpu, int64_t tiles, text *source);
/* Appends a kernel whose every thread packs 16 of the bytes. */
MUST_USE status panel_stream_append_packing(sequence *to, const char *name, text *source, int64_t bytes,
                                            kernel_call call);
