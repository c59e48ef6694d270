/* The walk from a context's input shapes to its last subplan: through the plan cache, or else by lowering the model. */
#include "ir/build.h"
#include "ops/lower.h"
#include "runtime/context.h"
#include "runtime/report.h"

#define PROFILE_BUDGET_US 2000.0

/* A call may wait or launch graphs, so it is timed by the host's clock. */
static status time_call(ingot_context *c, launch *l, const invocation *where, double *time_us) {
    plan alone = {.step_count = 1};
    for (int round = 0; round < 2; round++) {
        double start_us = clock_now_us();
        TRY(c->backend->run(&alone, &l, where, NULL));
        TRY(c->backend->wait(c->runtime->device, where->stream));
        *time_us = clock_now_us() - start_us;
    }
    return NULL;
}

/* Each step runs several times before the next, which is harmless as none writes what it reads. */
static status profile_steps(ingot_context *c, const executable *e) {
    device *d = c->runtime->device;
    invocation where = {c->queue, c->backend->queue_stream(c->queue), e->addresses};
    TRY(c->backend->wait(d, c->stream));
    for (size_t i = 0; i < e->plan->step_count; i++) {
        double time_us = 0;
        TRY(e->launches[i]->tactic->makes_calls
                ? time_call(c, e->launches[i], &where, &time_us)
                : c->backend->time(e->launches[i], &where, PROFILE_BUDGET_US, &time_us));
        c->profile_us += time_us;
        text_print(c->profile, "%s{", c->profile->length ? "," : "");
        report_step(c->profile, e->launches[i]);
        text_print(c->profile, ",\"time_us\":");
        report_number(c->profile, time_us);
        text_print(c->profile, "}");
    }
    return c->backend->wait(d, where.stream);
}

status subplan_launch(ingot_context *c, subplan *s) {
    executable *e = s->executable;
    bool is_whole_model = s->kind == SUBPLAN_LAST && !s->follows_data;
    if (s->kind != SUBPLAN_RESIZE || e->plan->arena_bytes) {
        const int64_t held_bytes = c->activations.size_bytes;
        TRY(region_reserve(c, &c->activations, e->plan->arena_bytes, is_whole_model && !s->has_run, "activations"));
        /* Where data decides the sizes the region is often new, and large pages can be slow to come. */
        if (is_whole_model && c->activations.size_bytes != held_bytes && c->runtime->device->host_memory)
            memory_prefer_large_pages(c->activations.address, (size_t)c->activations.size_bytes);
        executable_place_arena(e, c->activations.address);
    }
    s->has_run = true;
    s->pinned |= c->capturing;
    if (c->profile)
        TRY(profile_steps(c, e));
    invocation where = {c->queue, c->stream, e->addresses};
    return c->backend->run(e->plan, e->launches, &where, s->kind == SUBPLAN_RESIZE ? NULL : &e->recorded);
}

static status reserve_carried(ingot_context *c, size_t index, int64_t size_bytes, void **address) {
    while (c->carried.count <= index)
        TRY_ALLOC(LIST_PUSH(&c->arena, &c->carried, (region){0}));
    TRY(region_reserve(c, &c->carried.items[index], size_bytes, false, "values between subplans"));
    *address = c->carried.items[index].address;
    return NULL;
}

/* The inputs of a subplan are numbered as the model's, and then as the carried regions. */
static status find_address(ingot_context *c, const subplan *s, const buffer *b, void **address) {
    size_t index = (size_t)b->index, input_count = c->runtime->signature.input_count;
    if (b->index == INPUT_RANDOM_STATE)
        return random_place(c, address);
    if (c->growth.is_used && b->kind == BUFFER_INPUT && index == input_count) {
        TRY(reserve_carried(c, 0, b->size_bytes, address));
        return growth_place_shortfall(c, *address);
    }
    if (b->kind == BUFFER_OUTPUT && s->kind == SUBPLAN_PART)
        return reserve_carried(c, s->index + index, b->size_bytes, address);
    if (b->kind == BUFFER_INPUT && index < input_count && !c->bindings[index].placed)
        TRY(binding_place_input(c, index));
    *address = b->kind == BUFFER_OUTPUT ? c->bindings[input_count + index].placed
               : index < input_count    ? c->bindings[index].placed
                                        : c->carried.items[index - input_count].address;
    return NULL;
}

status subplan_run(ingot_context *c, subplan *s) {
    executable *e = s->executable;
    for (size_t i = 0; i < e->io_buffers.count; i++) {
        int index = e->io_buffers.items[i];
        TRY(find_address(c, s, &e->plan->buffers[index], &e->addresses[index]));
    }
    return subplan_launch(c, s);
}

static int64_t first_output_bytes(const executable *e) {
    for (size_t i = 0; i < e->io_buffers.count; i++) {
        const buffer *b = &e->plan->buffers[e->io_buffers.items[i]];
        if (b->kind == BUFFER_OUTPUT && b->index == 0)
            return b->size_bytes;
    }
    return 0;
}

typedef struct walk {
    ingot_context *context;
    bool runs;
    digest key; /* of the next subplan */
    bool stopped;
    const void *values; /* what the last subplan found */
    int64_t value_bytes;
    graph *graph;
    size_t carried_count;
    /* What the parts that have run have found, so that lowering need not run them again. */
    arena arena;
    LIST(const void *) found;
    size_t parts_passed;
    lower_growth *growth; /* NULL unless the plan is to serve many lengths */
} walk;

static status run_part(walk *w, subplan *s) {
    ingot_context *c = w->context;
    w->value_bytes = first_output_bytes(s->executable);
    if (w->parts_passed == w->found.count) {
        TRY(subplan_run(c, s));
        TRY(context_download(c, c->carried.items[s->index].address, w->value_bytes, &w->values));
        TRY(c->backend->queue_finish(c->queue));
        const void *copy = arena_copy(&w->arena, w->values, (size_t)w->value_bytes);
        TRY_ALLOC(copy && LIST_PUSH(&w->arena, &w->found, copy));
    }
    w->values = w->found.items[w->parts_passed++];
    return NULL;
}

/* Goes past a subplan that is not the last, or stops at one that it may not run. */
static status pass_subplan(walk *w, subplan *s) {
    ingot_context *c = w->context;
    if (s->kind == SUBPLAN_READ) {
        TRY(binding_read_input(c, s->index, &w->values, &w->value_bytes));
    } else if (!w->runs) {
        w->stopped = true;
        return NULL;
    } else if (c->capturing) {
        return context_refuse_capture("this model has a shape or a branch that depends on data");
    } else {
        TRY(run_part(w, s));
    }
    w->key = digest_add_bytes(w->key, w->values, (size_t)w->value_bytes);
    return NULL;
}

static status keep_values(const walk *w, dtype type, const shape *of, tensor *out) {
    void *copy = arena_copy(&w->graph->arena, w->values, (size_t)w->value_bytes);
    TRY_ALLOC(copy);
    *out = tensor_dense(type, of, copy);
    return NULL;
}

static status read_input(void *user, int index, tensor *out) {
    walk *w = user;
    ingot_context *c = w->context;
    /* Any other input may change with the length, and then no plan would serve twice. */
    if (w->growth && (c->runtime->signature.ports[index].type != INGOT_BOOL || c->growth.axes[index] >= 0))
        return NULL;
    subplan *s = plan_cache_find(c, w->key);
    if (!s)
        TRY(plan_cache_add(c, (subplan){w->key, SUBPLAN_READ, (size_t)index}, &s));
    TRY(pass_subplan(w, s));
    return keep_values(w, c->runtime->signature.ports[index].type, &c->model_shapes[index], out);
}

static status resolve(void *user, graph *g, node *wanted, node **live, size_t live_count, tensor *out) {
    walk *w = user;
    ingot_context *c = w->context;
    if (w->growth)
        return NULL;
    subplan *s = plan_cache_find(c, w->key);
    if (!s) {
        subplan added = {w->key, SUBPLAN_PART, w->carried_count};
        compilation how = compilation_after_build(c->runtime, c->queue);
        TRY(executable_create_subplan(&how, g, wanted, live, live_count, &added.executable));
        TRY(plan_cache_add(c, added, &s));
    }
    TRY(pass_subplan(w, s));
    if (w->stopped)
        return NULL;
    w->carried_count++;
    for (size_t i = 0; i < live_count; i++)
        if (node_is_carried(live[i]))
            live[i] = ir_input(g, (int)(c->runtime->signature.input_count + w->carried_count++), live[i]->type,
                               live[i]->shape);
    TRY(graph_take_status(g));
    return keep_values(w, wanted->type, &wanted->shape, out);
}

static status add_last_subplan(walk *w, node *const *roots, subplan **last) {
    ingot_context *c = w->context;
    const signature *s = &c->runtime->signature;
    subplan added = {w->key, SUBPLAN_LAST, .follows_data = w->carried_count > 0};
    compilation how = compilation_after_build(c->runtime, c->queue);
    TRY(executable_create_last(&how, w->graph, roots, &added.executable));
    added.output_shapes = ARENA_NEW(&added.executable->arena, shape, s->output_count);
    if (w->growth) {
        added.open_axes = arena_copy(&added.executable->arena, w->growth->outputs, s->output_count * sizeof(open_axis));
        added.shortfall_max = w->growth->shortfall_max;
    }
    if (!added.output_shapes || (w->growth && !added.open_axes)) {
        executable_destroy(added.executable);
        return status_out_of_memory();
    }
    for (size_t i = 0; i < s->output_count; i++)
        added.output_shapes[i] = roots[i]->shape;
    return plan_cache_add(c, added, last);
}

/* Starts from the root again, because lowering needs each value on the way. */
static status walk_by_lowering(walk *w, subplan **last) {
    ingot_context *c = w->context;
    TRY(graph_create(c->runtime->allocator, &w->graph));
    node **roots = ARENA_NEW(&w->graph->arena, node *, c->runtime->signature.output_count);
    TRY_ALLOC(roots);
    w->key = w->growth ? c->growth.key : c->shapes_key;
    w->parts_passed = 0;
    status failure = lower_model(c->runtime->model, w->growth ? c->growth.capacity : c->model_shapes,
                                 &(lower_host){read_input, resolve, w, w->growth}, w->graph, roots);
    if (!failure && !w->graph->stopped && !(*last = plan_cache_find(c, w->key)))
        failure = add_last_subplan(w, roots, last);
    return signature_blame_shapes(&c->runtime->signature, c->model_shapes, failure);
}

static status reach_last(walk *w, subplan **last) {
    ingot_context *c = w->context;
    for (subplan *s; (s = plan_cache_find(c, w->key));) {
        if (s->kind == SUBPLAN_LAST) {
            *last = s;
            return NULL;
        }
        TRY(pass_subplan(w, s));
        if (w->stopped)
            return NULL;
    }
    if (c->capturing)
        return context_refuse_capture("they are not yet prepared; run them once first");
    TRY(signature_check_together(&c->runtime->signature, c->model_shapes));
    return walk_by_lowering(w, last);
}

static status walk_from(ingot_context *c, bool runs, digest key, lower_growth *growth, subplan **last) {
    walk w = {c, runs, key, .arena = {c->runtime->allocator}, .growth = growth};
    *last = NULL;
    status failure = NULL;
    if (growth && !(growth->outputs = ARENA_NEW(&w.arena, open_axis, c->runtime->signature.output_count)))
        failure = status_out_of_memory();
    failure = failure ? failure : reach_last(&w, last);
    graph_destroy(w.graph);
    arena_release(&w.arena);
    return failure;
}

/* What goes wrong at the capacity need not at the real length, whose own plan then says what does. */
static status reach_growing(ingot_context *c, bool runs, subplan **last) {
    struct growth_state *g = &c->growth;
    TRY(signature_check_together(&c->runtime->signature, c->model_shapes));
    ingot_status_destroy(walk_from(c, runs, g->key, &(lower_growth){g->axes, g->shortfall, INT64_MAX}, last));
    if (!*last && !c->capturing)
        g->refused = g->key;
    g->is_used = *last && g->shortfall <= (*last)->shortfall_max;
    return NULL;
}

status subplans_reach_last(ingot_context *c, bool runs, subplan **last) {
    c->growth.is_used = false;
    if (growth_is_wanted(c))
        TRY(reach_growing(c, runs, last));
    return c->growth.is_used ? NULL : walk_from(c, runs, c->shapes_key, NULL, last);
}
