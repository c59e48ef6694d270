#include "verify/trials.h"

#include <math.h>

#include "verify/probe.h"

static status list_nodes(trials *t, const onnx_graph *source) {
    for (size_t i = 0; i < source->order_count; i++) {
        const onnx_node *n = source->order[i];
        const char *name = arena_string(&t->arena, n->name, strlen(n->name));
        TRY_ALLOC(name && LIST_PUSH(&t->arena, &t->nodes, name));
        for (size_t k = 0; k < n->attribute_count; k++)
            if (n->attributes[k].graph)
                TRY(list_nodes(t, n->attributes[k].graph));
    }
    return NULL;
}

static status learn_from_reference(trials *t, const subject *reference) {
    const runtime *r = &reference->engine->runtime;
    t->target = r->device->target;
    TRY_ALLOC(t->right = ARENA_NEW(&t->arena, tensor *, t->sample_count));
    for (size_t i = 0; i < t->sample_count; i++) {
        TRY(subject_run_reference(reference, &t->samples[i], &t->arena, &t->right[i]));
        for (size_t output = 0; output < r->signature.output_count; output++)
            sample_expects(&t->samples[i], &r->signature, output, &t->right[i][output]);
    }
    return list_nodes(t, &r->model->graph);
}

status trials_start(trials *t) {
    t->arena.allocator = t->options->arena.allocator;
    TRY(samples_check(t->samples, t->sample_count, t->max_error));
    subject reference;
    status failure = subject_build_reference(t->options, &t->model, NULL, &reference);
    if (!failure)
        failure = learn_from_reference(t, &reference);
    subject_close(&reference);
    return failure ? failure : cache_create(t->arena.allocator, &t->code);
}

void trials_release(trials *t) {
    cache_destroy(t->code);
    arena_release(&t->arena);
}

/* Of the sample that the subject has just run. */
static status list_layers(const subject *s, layer_types *layers) {
    probe p = {0};
    node_list order;
    status failure = probe_open(s, &p);
    failure = failure ? failure : passes_run(p.g, p.roots, p.root_count, &s->engine->runtime.pass_options);
    failure = failure ? failure : graph_order(p.g, p.roots, p.root_count, &p.g->arena, &order);
    failure = failure ? failure : layer_types_add(layers, &order);
    probe_close(&p);
    return failure;
}

/* Raises `error` to this sample's. */
static status measure_sample(const trials *t, const subject *s, size_t sample, layer_types *layers, double *error) {
    arena memory = {.allocator = t->arena.allocator};
    tensor *found;
    status failure = subject_run(s, &t->samples[sample], &memory, &found);
    for (size_t output = 0; !failure && output < s->engine->runtime.signature.output_count; output++)
        *error = fmax(*error, tensor_difference(&found[output], &t->right[sample][output]).error);
    if (!failure && layers)
        failure = list_layers(s, layers);
    arena_release(&memory);
    return failure;
}

static status measure_trial(const trials *t, const subject *tried, const variation *how, double *error) {
    for (size_t i = 0; i < t->sample_count && (how->measures_all || *error <= t->max_error); i++) {
        status failure = measure_sample(t, tried, i, how->layers, error);
        /* The fp32 run took this sample, so a refusal comes from a wrong value, such as an index. */
        if (ingot_status_code(failure) != INGOT_INVALID_ARGUMENT)
            TRY(failure);
        *error = failure ? INFINITY : *error;
        ingot_status_destroy(failure);
    }
    return NULL;
}

static status measure_sharing_code(const trials *t, const subject *tried, const variation *how, double *error) {
    cache *own = tried->engine->runtime.cache;
    cache_set_fallback(own, t->code);
    status failure = measure_trial(t, tried, how, error);
    cache_set_fallback(own, NULL);
    return failure ? failure : cache_copy_used(own, CACHE_CODE, t->code, &(size_t){0});
}

static status build_trial(const trials *t, const variation *how, subject *out) {
    ingot_options *options = NULL;
    status failure = subject_options(t->options, "", &options);
    if (!failure && how->precision)
        failure = ingot_options_set(options, "precision", how->precision);
    for (size_t i = 0; i < how->name_count && !failure; i++)
        failure = ingot_options_set(options, how->key, how->names[i]);
    if (!failure)
        failure = model_file_build(&t->model, options, &out->engine);
    ingot_options_destroy(options);
    return failure ? failure : ingot_context_create(out->engine, &out->context);
}

status trials_run(trials *t, const variation *how, double *error) {
    const bool keeps_half = how->key && !strcmp(how->key, "keep-half");
    TRY(report_progress(&t->options->reporter,
                        keeps_half ? "choosing layers to keep in 16 bits" : "choosing nodes to keep in fp32",
                        t->builds++, 0));
    subject tried = {0};
    *error = 0;
    status failure = build_trial(t, how, &tried);
    if (!failure)
        failure = measure_sharing_code(t, &tried, how, error);
    subject_close(&tried);
    return failure;
}

status trials_judge(const trials *t, ingot_engine *engine, layer_types *layers, double *error) {
    subject finished;
    *error = 0;
    status failure = subject_borrow(engine, &finished);
    for (size_t i = 0; i < t->sample_count && !failure; i++)
        failure = measure_sample(t, &finished, i, layers, error);
    subject_close(&finished);
    return failure;
}
