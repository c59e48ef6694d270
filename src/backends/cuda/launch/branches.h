/* Lets steps that share no memory run side by side in a CUDA graph, by setting what each captured step waits for. */
#pragma once

#include "backends/cuda/device.h"

typedef struct branches branches;

/* How many branches the plan may have at once. */
int branches_limit(const plan *p);
/* Steps are then captured in order, each between the next two calls. All follow what the stream has captured so far. */
MUST_USE status branches_create(cuda_device *d, const plan *p, int limit, void *stream, arena *scratch, branches **out);
MUST_USE status branches_before_step(branches *b, size_t index, void *stream);
MUST_USE status branches_after_step(branches *b, void *stream);
/* Due before the capture ends. */
MUST_USE status branches_join(branches *b, void *stream);
