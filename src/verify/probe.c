#include "verify/probe.h"

#include "base/arith.h"
#include "ops/lower.h"

static status place_buffers(placed_plan *p, const ingot_context *inputs, size_t root_count) {
    executable *e = p->executable;
    int64_t size_bytes = round_up(e->plan->arena_bytes + 1, BUFFER_ALIGNMENT);
    int64_t *offsets = ARENA_NEW(&e->arena, int64_t, root_count);
    TRY_ALLOC(offsets && (p->outputs = ARENA_NEW(&e->arena, void *, root_count)));
    for (size_t i = 0; i < e->io_buffers.count; i++) {
        const buffer *b = &e->plan->buffers[e->io_buffers.items[i]];
        if (b->kind == BUFFER_OUTPUT) {
            offsets[b->index] = size_bytes;
            size_bytes += round_up(b->size_bytes, BUFFER_ALIGNMENT);
        }
    }
    TRY(p->context->backend->allocate(e->runtime->device, size_bytes, &p->memory));
    executable_place_arena(e, p->memory);
    for (size_t i = 0; i < root_count; i++)
        p->outputs[i] = (char *)p->memory + offsets[i];
    for (size_t i = 0; i < e->io_buffers.count; i++) {
        const buffer *b = &e->plan->buffers[e->io_buffers.items[i]];
        e->addresses[e->io_buffers.items[i]] = b->kind == BUFFER_OUTPUT         ? p->outputs[b->index]
                                               : b->index == INPUT_RANDOM_STATE ? inputs->random.memory.address
                                                                                : inputs->bindings[b->index].placed;
    }
    return NULL;
}

status probe_place(const probe *s, const subject *on, node *const *roots, size_t root_count, placed_plan *out) {
    *out = (placed_plan){on->context};
    compilation how = compilation_after_build(on->context->runtime, on->context->queue);
    TRY(executable_create(&how, s->g, roots, root_count, &out->executable));
    return place_buffers(out, s->source->context, root_count);
}

void placed_plan_release(placed_plan *p) {
    if (p->memory)
        p->context->backend->release(p->context->runtime->device, p->memory);
    executable_destroy(p->executable);
}

status placed_plan_run(const placed_plan *p, size_t first, size_t count) {
    const executable *e = p->executable;
    const ingot_context *c = p->context;
    plan part = *e->plan;
    part.steps += first;
    part.step_count = count;
    status failure =
        c->backend->run(&part, e->launches + first, &(invocation){c->queue, c->stream, e->addresses}, NULL);
    return status_first(failure, c->backend->queue_finish(c->queue));
}

status probe_compute(const probe *s, node *const *roots, size_t root_count, placed_plan *out) {
    TRY(probe_place(s, s->source, roots, root_count, out));
    return placed_plan_run(out, 0, out->executable->plan->step_count);
}

status probe_download(ingot_context *c, const void *address, tensor *values) {
    int64_t span = shape_elements(&values->shape) > 0;
    for (int axis = 0; span && axis < values->shape.rank; axis++)
        span += (values->shape.dims[axis] - 1) * values->strides[axis];
    return context_download(c, address, span * dtype_size(values->type), (const void **)&values->data);
}

static status keep_values(graph *g, tensor *values) {
    size_t size_bytes = (size_t)(shape_elements(&values->shape) * dtype_size(values->type));
    TRY_ALLOC(values->data = arena_copy(&g->arena, values->data, size_bytes));
    return NULL;
}

static status read_input(void *user, int index, tensor *out) {
    const probe *s = user;
    ingot_context *c = s->source->context;
    *out = tensor_dense(c->runtime->signature.ports[index].type, &c->model_shapes[index], NULL);
    TRY(probe_download(c, c->bindings[index].placed, out));
    return keep_values(s->g, out);
}

/* Shapes and branches follow the source's run, and the model stays one graph. */
static status resolve(void *user, graph *g, node *wanted, UNUSED node **live, UNUSED size_t live_count, tensor *out) {
    placed_plan exact;
    *out = tensor_dense(wanted->type, &wanted->shape, NULL);
    status failure = probe_compute(user, &wanted, 1, &exact);
    if (!failure)
        failure = probe_download(exact.context, exact.outputs[0], out);
    if (!failure)
        failure = keep_values(g, out);
    placed_plan_release(&exact);
    return failure;
}

status probe_open(const subject *source, probe *out) {
    ingot_context *c = source->context;
    const signature *ports = &c->runtime->signature;
    *out = (probe){source, .root_count = ports->output_count};
    for (size_t i = 0; i < ports->input_count; i++)
        TRY(binding_place_input(c, i));
    TRY(c->backend->wait(c->runtime->device, c->stream));
    TRY(graph_create(c->runtime->allocator, &out->g));
    TRY_ALLOC(out->roots = ARENA_NEW(&out->g->arena, node *, out->root_count));
    return lower_model(c->runtime->model, c->model_shapes, &(lower_host){read_input, resolve, out}, out->g, out->roots);
}

void probe_close(probe *p) {
    graph_destroy(p->g);
}
