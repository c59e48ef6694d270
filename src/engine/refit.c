/* Refitting: a second engine with other weights, and the first's options, tactics and kernels.
 *
 * The second engine is planned afresh from its own weights, as a loaded one is. So nothing that was folded, narrowed or
 * repacked from the first's can reach it. */
#include "engine/engine.h"
#include "onnx/split.h"

typedef struct refitting {
    const ingot_engine *old;
    const char *path; /* of a model to take; else NULL, and `weights` go into the engine's own */
    const ingot_array *weights;
    size_t weight_count;
    onnx_model *model;
    table by_name; /* the model's initializers */
} refitting;

static status index_weights(refitting *f) {
    onnx_graph *g = &f->model->graph;
    for (size_t i = 0; i < g->initializer_count; i++)
        TRY_ALLOC(table_put(&f->by_name, digest_string(g->initializers[i].name), &g->initializers[i]));
    return NULL;
}

static status check_alike(const onnx_tensor *held, dtype type, const shape *given) {
    if (type == held->type && shape_equal(given, &held->shape))
        return NULL;
    return status_make(INGOT_INVALID_ARGUMENT,
                       "weight '%s' is %s %s, but the engine takes %s %s; convert it, or build a new engine",
                       held->name, ingot_dtype_name(type), shape_format(given).text, ingot_dtype_name(held->type),
                       shape_format(&held->shape).text);
}

static status replace_weight(refitting *f, const ingot_array *given) {
    const char *name = given->name ? given->name : "";
    onnx_tensor *t = table_get(&f->by_name, digest_string(name));
    if (!t || t->sparse)
        return status_make(
            INGOT_INVALID_ARGUMENT,
            "the engine has no weight '%s', or it is given twice; 'ingot inspect --json' lists the names", name);
    if (given->rank < 0 || given->rank > RANK_MAX || (given->rank && !given->dims))
        return status_make(INGOT_INVALID_ARGUMENT, "weight '%s': a shape has 0 to %d sizes", name, RANK_MAX);
    shape of = {given->rank};
    for (int axis = 0; axis < of.rank; axis++)
        of.dims[axis] = given->dims[axis];
    TRY(check_alike(t, given->dtype, &of));
    if (!given->data && shape_elements(&of))
        return status_make(INGOT_INVALID_ARGUMENT, "weight '%s' has no address", name);
    t->bytes = given->data ? given->data : "";
    t->stored = t->type;
    t->size_bytes = shape_elements(&of) * dtype_size(t->type);
    t->external = true; /* so that the graph is written with these bytes, however few */
    table_remove(&f->by_name, digest_string(name));
    return NULL;
}

static status replace_weights(refitting *f) {
    const section *stored = &f->old->image.sections[SECTION_GRAPH], *region = &f->old->image.sections[SECTION_WEIGHTS];
    TRY(onnx_model_join(f->by_name.allocator, stored->bytes, stored->size_bytes, region->bytes, region->size_bytes,
                        &f->model));
    TRY(index_weights(f));
    for (size_t i = 0; i < f->weight_count; i++)
        TRY(replace_weight(f, &f->weights[i]));
    return NULL;
}

static bool values_match(const onnx_value *a, size_t a_count, const onnx_value *b, size_t b_count) {
    bool same = a_count == b_count;
    for (size_t i = 0; same && i < a_count; i++)
        same = !strcmp(a[i].name, b[i].name) && a[i].type == b[i].type && a[i].shape.rank == b[i].shape.rank &&
               (a[i].shape.rank < 0 || shape_equal(&a[i].shape, &b[i].shape));
    return same;
}

/* The model's graph is taken too, since its Constant nodes and subgraphs may hold weights. */
static status take_model(refitting *f) {
    TRY(onnx_model_read(f->by_name.allocator, f->path, &f->model));
    TRY(runtime_check_model(&f->old->runtime, f->model));
    TRY(index_weights(f));
    const onnx_graph *held = &f->old->runtime.model->graph, *given = &f->model->graph;
    for (const onnx_tensor *t = held->initializers; t != held->initializers + held->initializer_count; t++) {
        const onnx_tensor *found = table_get(&f->by_name, digest_string(t->name));
        if (!found)
            return status_make(INGOT_INVALID_ARGUMENT, "the model has no weight '%s'; build a new engine from it",
                               t->name);
        TRY(check_alike(t, found->type, &found->shape));
    }
    if (given->node_count != held->node_count ||
        !values_match(given->inputs, given->input_count, held->inputs, held->input_count) ||
        !values_match(given->outputs, given->output_count, held->outputs, held->output_count))
        return status_make(INGOT_INVALID_ARGUMENT, "the model's graph is not the engine's; build a new engine from it");
    return NULL;
}

static status copy_section(const ingot_engine *from, section_kind kind, text *bytes, ingot_engine *to) {
    const section *source = &from->image.sections[kind];
    if (source->size_bytes)
        text_append(bytes, source->bytes, source->size_bytes);
    to->image.sections[kind] = (section){text_string(bytes), bytes->length};
    return text_status(bytes);
}

static status refit(refitting *f, ingot_engine *e) {
    if (!f->old->runtime.options->refittable)
        return status_make(INGOT_INVALID_ARGUMENT,
                           "this engine is not refittable; build it with --refittable, or refittable=True");
    TRY(f->path ? take_model(f) : replace_weights(f));
    TRY(copy_section(f->old, SECTION_OPTIONS, &e->option_bytes, e));
    TRY(copy_section(f->old, SECTION_FACTS, &e->fact_bytes, e));
    TRY(copy_section(f->old, SECTION_CACHE, &e->cache_bytes, e));
    TRY(options_read(e->runtime.options, text_string(&e->option_bytes), e->option_bytes.length));
    TRY(weights_gather(f->model, e->runtime.options, NULL, &e->gathered));
    e->image.sections[SECTION_GRAPH] = (section){text_string(&e->gathered.graph), e->gathered.graph.length};
    e->image.sections[SECTION_WEIGHTS] = (section){e->gathered.region, e->gathered.region_bytes};
    return engine_restore(e);
}

static status create_refitted(refitting f, const ingot_options *options, ingot_engine **out) {
    ingot_engine *e;
    status failure = engine_create(options ? options : f.old->runtime.options, false, &e);
    if (!failure) {
        f.by_name.allocator = e->runtime.allocator;
        failure = refit(&f, e);
        table_release(&f.by_name);
        onnx_model_destroy(f.model);
    }
    return engine_finish(e, failure, f.path, out);
}

status ingot_engine_refit(const ingot_engine *engine, const ingot_array *weights, size_t weight_count,
                          const ingot_options *options, ingot_engine **out) {
    return create_refitted((refitting){engine, NULL, weights, weight_count}, options, out);
}

status ingot_engine_refit_model(const ingot_engine *engine, const char *path, const ingot_options *options,
                                ingot_engine **out) {
    return create_refitted((refitting){engine, path}, options, out);
}
