#include "verify/subject.h"

#include <math.h>

status model_file_build(const model_file *model, const ingot_options *options, ingot_engine **out) {
    return model->bytes ? ingot_engine_build_bytes(model->bytes, model->size_bytes, model->path, options, out)
                        : ingot_engine_build(model->path, options, out);
}

status subject_options(const ingot_options *like, const char *left_out, ingot_options **out) {
    TRY(options_create(like->arena.allocator, out));
    (*out)->is_trial = true;
    for (size_t i = 0; i < like->settings.count; i++)
        if (strcmp(like->settings.items[i].key, "shape") != 0 && strcmp(like->settings.items[i].key, left_out) != 0)
            TRY(ingot_options_set(*out, like->settings.items[i].key, like->settings.items[i].value));
    for (size_t i = 0; i < like->operators.count; i++)
        TRY(ingot_options_add_operator(*out, &like->operators.items[i]));
    return ingot_options_set(*out, "level", "0");
}

status subject_borrow(ingot_engine *engine, subject *out) {
    runtime_retain(&engine->runtime);
    *out = (subject){engine};
    return ingot_context_create(engine, &out->context);
}

/* The twin borrows the original's sections, and takes its word for the outputs' shapes. */
static status start_twin(ingot_engine *twin, const ingot_engine *original) {
    const signature *known = &original->runtime.signature;
    twin->image = original->image;
    TRY(runtime_open_device(&twin->runtime));
    TRY(engine_start(twin));
    for (size_t i = known->input_count; i < known->input_count + known->output_count; i++)
        twin->runtime.signature.ports[i].shape = known->ports[i].shape;
    return NULL;
}

static status build_reference(ingot_options *options, const model_file *model, const ingot_engine *engine,
                              ingot_engine **out) {
    TRY(ingot_options_set(options, "precision", "fp32"));
    TRY(ingot_options_set(options, "optimize", "0"));
    if (model)
        return model_file_build(model, options, out);
    ingot_engine *twin;
    status failure = engine_create(options, true, &twin);
    return engine_finish(twin, failure ? failure : start_twin(twin, engine), NULL, out);
}

status subject_build_reference(const ingot_options *like, const model_file *model, const ingot_engine *engine,
                               subject *out) {
    ingot_options *options = NULL;
    *out = (subject){0};
    status failure = subject_options(like, "", &options);
    if (!failure)
        failure = build_reference(options, model, engine, &out->engine);
    ingot_options_destroy(options);
    return failure ? failure : ingot_context_create(out->engine, &out->context);
}

void subject_close(subject *s) {
    ingot_context_destroy(s->context);
    ingot_engine_destroy(s->engine);
    *s = (subject){0};
}

static shape shape_from(int rank, const int64_t *dims) {
    shape of = {rank};
    for (int axis = 0; axis < rank && axis < RANK_MAX; axis++)
        of.dims[axis] = dims[axis];
    return of;
}

static status check_array(const ingot_array *a) {
    if (!a->name || (a->rank > 0 && !a->dims))
        return status_make(INGOT_INVALID_ARGUMENT, "an array of a sample has no name or no sizes");
    shape of = shape_from(a->rank, a->dims);
    if (!ingot_dtype_size(a->dtype) || !shape_valid(&of) || (!a->data && shape_elements(&of)))
        return status_make(INGOT_INVALID_ARGUMENT, "array '%s' has no valid type, shape or data", a->name);
    return NULL;
}

status samples_check(const ingot_sample *samples, size_t count, double max_error) {
    if (!count || !isfinite(max_error) || max_error < 0)
        return status_make(INGOT_INVALID_ARGUMENT, "this needs at least one sample, and an error of 0 or more");
    for (size_t i = 0; i < count; i++)
        for (size_t k = 0; k < samples[i].array_count; k++)
            TRY(check_array(&samples[i].arrays[k]));
    return NULL;
}

bool sample_expects(const ingot_sample *sample, const signature *s, size_t output, tensor *right) {
    for (size_t i = 0; i < sample->array_count; i++) {
        const ingot_array *a = &sample->arrays[i];
        if (strcmp(a->name, s->ports[s->input_count + output].name) != 0)
            continue;
        shape of = shape_from(a->rank, a->dims);
        *right = tensor_dense(a->dtype, &of, a->data);
        return true;
    }
    return false;
}

static status bind_sample(ingot_context *c, const ingot_sample *sample) {
    const signature *s = &c->runtime->signature;
    for (size_t i = 0; i < s->input_count; i++)
        TRY(ingot_context_set_address(c, s->ports[i].name, NULL, INGOT_HOST_MEMORY));
    for (size_t i = 0; i < sample->array_count; i++) {
        const ingot_array *a = &sample->arrays[i];
        size_t index;
        TRY(signature_find(s, a->name, s->input_count + s->output_count, &index));
        if (index >= s->input_count)
            continue;
        if (a->dtype != s->ports[index].type)
            return status_make(INGOT_INVALID_ARGUMENT, "input '%s' is %s, but the model takes %s", a->name,
                               ingot_dtype_name(a->dtype), ingot_dtype_name(s->ports[index].type));
        TRY(ingot_context_set_shape(c, a->name, a->rank, a->dims));
        TRY(ingot_context_set_address(c, a->name, (void *)a->data, INGOT_HOST_MEMORY));
    }
    return NULL;
}

typedef struct output_store {
    const signature *signature;
    arena *memory;
    tensor *outputs;
} output_store;

static void *allocate_output(void *user, size_t index, int rank, const int64_t *dims, size_t size_bytes,
                             ingot_memory *where) {
    const output_store *store = user;
    shape of = shape_from(rank, dims);
    void *data = arena_allocate(store->memory, size_bytes, 1);
    store->outputs[index - store->signature->input_count] =
        tensor_dense(store->signature->ports[index].type, &of, data);
    *where = INGOT_HOST_MEMORY;
    return data;
}

status subject_run(const subject *s, const ingot_sample *sample, arena *memory, tensor **outputs) {
    output_store store = {&s->engine->runtime.signature, memory};
    TRY_ALLOC(*outputs = store.outputs = ARENA_NEW(memory, tensor, store.signature->output_count));
    status failure = bind_sample(s->context, sample);
    random_restart(s->context);
    ingot_context_set_output_allocator(s->context, allocate_output, &store);
    if (!failure)
        failure = ingot_context_enqueue(s->context, NULL);
    ingot_context_set_output_allocator(s->context, NULL, NULL);
    failure = status_first(failure, ingot_context_synchronize(s->context));
    return sample->name ? status_annotate(failure, "%s", sample->name) : failure;
}

status subject_run_reference(const subject *s, const ingot_sample *sample, arena *memory, tensor **outputs) {
    const signature *ports = &s->engine->runtime.signature;
    TRY_IN(subject_run(s, sample, memory, outputs), "the fp32 run");
    for (size_t i = 0; i < ports->output_count; i++) {
        const tensor *right = &(*outputs)[i];
        int64_t count = dtype_is_float(right->type) ? shape_elements(&right->shape) : 0, nans = 0;
        while (nans < count && isnan(scalar_load(right->type, right->data, nans).f))
            nans++;
        if (count && nans == count)
            return status_make(INGOT_INVALID_ARGUMENT,
                               "%s: output '%s' is all NaN even in fp32, so nothing can be checked; give inputs that "
                               "the model is meant for",
                               sample->name ? sample->name : "a sample", ports->ports[ports->input_count + i].name);
    }
    return NULL;
}
