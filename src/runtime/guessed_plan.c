#include "runtime/guessed_plan.h"

#include "ops/lower.h"
#include "runtime/executable.h"

enum {
    WEIGHT_BYTES_MIN = 32 << 20, /* fewer are packed in a few milliseconds */
    GUESSES_MAX = 8,
    GUESSED_SIZE = 16,     /* an axis of 1 would make other steps */
    GUESSED_FLOATS_MAX = 8 /* such as a speed or scales, each taken to be 1 */
};

typedef struct guesser {
    runtime *runtime;
    graph *graph;
    shape *input_shapes;
    int count;
} guesser;

/* Stops the lowering at several integers, since their product could be the size of a constant. */
static status guess(guesser *self, dtype type, const shape *of, tensor *out) {
    const int64_t count = shape_elements(of);
    const bool is_size = !dtype_is_float(type) && type != INGOT_BOOL;
    if (++self->count > GUESSES_MAX || count > (dtype_is_float(type) ? GUESSED_FLOATS_MAX : 1))
        return NULL;
    void *values = ARENA_NEW(&self->graph->arena, double, GUESSED_FLOATS_MAX);
    TRY_ALLOC(values);
    for (int64_t i = 0; i < count; i++)
        scalar_store(type, values, i, scalar_cast((scalar){.i = is_size ? GUESSED_SIZE : 1}, INGOT_INT64, type));
    *out = tensor_dense(type, of, values);
    return NULL;
}

static status guess_input(void *user, int index, tensor *out) {
    guesser *self = user;
    return guess(self, self->runtime->signature.ports[index].type, &self->input_shapes[index], out);
}

static status guess_value(void *user, UNUSED graph *g, node *wanted, UNUSED node **live, UNUSED size_t live_count,
                          tensor *out) {
    return guess(user, wanted->type, &wanted->shape, out);
}

static status plan_and_keep(guesser *self, executable **made) {
    runtime *r = self->runtime;
    graph *g = self->graph;
    node **roots = ARENA_NEW(&g->arena, node *, r->signature.output_count);
    self->input_shapes = ARENA_NEW(&g->arena, shape, r->signature.input_count);
    TRY_ALLOC(roots && self->input_shapes);
    if (!signature_shapes_at(&r->signature, 0, INGOT_OPT, self->input_shapes))
        return NULL;
    TRY(lower_model(r->model, self->input_shapes, &(lower_host){guess_input, guess_value, self}, g, roots));
    if (g->stopped)
        return NULL;
    TRY(executable_create_last(&(compilation){r, r->queue}, g, roots, made));
    return constants_keep(&(*made)->constants);
}

void guessed_plan_keep_weights(runtime *r) {
    /* A custom operator's rule for shapes is the user's code, which should not meet sizes that no run has. */
    if (!r->device->host_memory || r->options->device == DEVICE_REFERENCE || r->weight_bytes < WEIGHT_BYTES_MIN ||
        r->model->operator_count)
        return;
    guesser self = {r};
    executable *made = NULL;
    status failure = graph_create(r->allocator, &self.graph);
    ingot_status_destroy(failure ? failure : plan_and_keep(&self, &made));
    executable_destroy(made);
    graph_destroy(self.graph);
}
