/* A model as the passes leave it at the first opt shape, with nothing planned and no large weight read. */
#pragma once

#include "runtime/runtime.h"

typedef struct dry_run {
    graph *g;
    pass_options passes;
    node **roots;
    size_t root_count;
    /* Up to the first shape that depends on data. Empty if the opt shape is not known, or if the model refuses it. */
    node_list order;
} dry_run;

/* Needs only the runtime's options and device. Leaves `out` fit to be released, even on failure. */
MUST_USE status dry_run_make(const runtime *r, const onnx_model *model, const signature *ports, dry_run *out);
void dry_run_release(dry_run *run);
