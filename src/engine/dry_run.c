#include "engine/dry_run.h"

#include "ops/lower.h"
#include "runtime/executable.h"

static status stop_at_input(UNUSED void *user, UNUSED int index, UNUSED tensor *out) {
    return NULL;
}

/* The roots are those of the first subplan. */
static status stop_at_subplan(void *user, graph *g, node *wanted, node **live, size_t live_count, UNUSED tensor *out) {
    dry_run *run = user;
    TRY_ALLOC(run->roots = ARENA_NEW(&g->arena, node *, live_count + 1));
    run->roots[run->root_count++] = wanted;
    for (size_t i = 0; i < live_count; i++)
        if (node_is_carried(live[i]))
            run->roots[run->root_count++] = live[i];
    return NULL;
}

static status lower_and_rewrite(dry_run *run, const onnx_model *model, const signature *ports) {
    graph *g = run->g;
    shape *shapes = ARENA_NEW(&g->arena, shape, ports->input_count);
    node **outputs = ARENA_NEW(&g->arena, node *, ports->output_count);
    TRY_ALLOC(shapes && outputs);
    if (!signature_shapes_at(ports, 0, INGOT_OPT, shapes))
        return NULL;
    TRY(lower_model(model, shapes, &(lower_host){stop_at_input, stop_at_subplan, run}, g, outputs));
    if (!g->stopped) {
        run->roots = outputs;
        run->root_count = ports->output_count;
    }
    g->stopped = false;
    if (!run->root_count)
        return NULL;
    TRY(passes_run(g, run->roots, run->root_count, &run->passes));
    return graph_order(g, run->roots, run->root_count, &g->arena, &run->order);
}

/* A refusal is left to the build, which explains it. */
status dry_run_make(const runtime *r, const onnx_model *model, const signature *ports, dry_run *out) {
    *out = (dry_run){.passes = runtime_pass_options(r)};
    TRY(graph_create(r->allocator, &out->g));
    status failure = lower_and_rewrite(out, model, ports);
    if (ingot_status_code(failure) == INGOT_OUT_OF_MEMORY)
        return failure;
    ingot_status_destroy(failure);
    return NULL;
}

void dry_run_release(dry_run *run) {
    graph_destroy(run->g);
}
