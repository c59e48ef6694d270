/* Computes values inside a model, for the sample that an engine has just run. */
#pragma once

#include "verify/subject.h"

typedef struct probe {
    const subject *source; /* its inputs serve every plan, and its values decide shapes and branches */
    graph *g;
    node **roots; /* the model's outputs */
    size_t root_count;
} probe;

/* An executable with memory of its own for its activations and outputs. */
typedef struct placed_plan {
    ingot_context *context;
    executable *executable;
    void *memory;
    void **outputs;
} placed_plan;

/* Lowers the model as one graph. This and the next two leave `out` fit to be released, even on failure. */
MUST_USE status probe_open(const subject *source, probe *out);
/* Plans nodes of that graph as the engine `on` would. */
MUST_USE status probe_place(const probe *s, const subject *on, node *const *roots, size_t root_count, placed_plan *out);
/* Plans them as the source would, and runs the plan. */
MUST_USE status probe_compute(const probe *s, node *const *roots, size_t root_count, placed_plan *out);
void probe_close(probe *p);

/* Waits for the steps. */
MUST_USE status placed_plan_run(const placed_plan *p, size_t first, size_t count);
void placed_plan_release(placed_plan *p);

/* Fills in the tensor's data, which is valid until the context's next download. */
MUST_USE status probe_download(ingot_context *c, const void *address, tensor *values);
