/* An engine's life from file to file, and the questions that it answers. */
#include "engine/engine.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "onnx/split.h"
#include "runtime/context.h"
#include "runtime/guessed_plan.h"
#include "runtime/padding.h"

/* A file up to this size is copied, so that the engine survives its being overwritten in place. */
enum { COPIED_FILE_BYTES_MAX = 64 << 20 };

const char *ingot_version(void) {
    return INGOT_VERSION;
}

static void destroy(runtime *r) {
    ingot_engine *e = (ingot_engine *)r;
    executable_destroy(e->opt);
    runtime_release(r);
    gathered_model_release(&e->gathered);
    text_release(&e->option_bytes);
    text_release(&e->fact_bytes);
    text_release(&e->cache_bytes);
    text_release(&e->measured);
    memory_free(r->allocator, e->copy);
    memory_free(r->allocator, e);
}

void ingot_engine_destroy(ingot_engine *engine) {
    if (engine)
        runtime_leave(&engine->runtime);
}

status engine_create(const ingot_options *options, bool with_stored, ingot_engine **out) {
    const allocator *memory = options ? options->arena.allocator : &system_allocator;
    ingot_engine *e = *out = memory_zeroed(memory, 1, sizeof *e);
    TRY_ALLOC(e);
    e->runtime.allocator = e->option_bytes.allocator = e->fact_bytes.allocator = e->cache_bytes.allocator = memory;
    e->measured.allocator = memory;
    e->runtime.destroy = destroy;
    atomic_init(&e->runtime.users, 1);
    return options_copy(options, with_stored, &e->runtime.options);
}

status engine_finish(ingot_engine *engine, status failure, const char *path, ingot_engine **out) {
    *out = failure ? NULL : engine;
    if (!failure) {
        /* The progress callback need not outlive the build. */
        engine->runtime.options->reporter.progress = NULL;
        cache_seal(engine->runtime.cache);
        return NULL;
    }
    ingot_engine_destroy(engine);
    bool named = !path || !strncmp(ingot_status_message(failure), path, strlen(path));
    return named ? failure : status_annotate(failure, "%s", path);
}

static status mark_weights(onnx_graph *g, const ingot_options *options) {
    for (size_t i = 0; i < g->initializer_count; i++)
        g->initializers[i].refittable = options->refittable;
    for (size_t k = 0; k < options->borrowed.count; k++) {
        const char *pattern = options->borrowed.items[k];
        bool found = false;
        for (onnx_value *input = g->inputs; input != g->inputs + g->input_count; input++)
            if (name_matches(pattern, input->name))
                found = input->borrowed = true;
        if (!found)
            return status_make(INGOT_INVALID_ARGUMENT,
                               "borrow '%s' matches no input; export the model with those weights as inputs", pattern);
    }
    return NULL;
}

status engine_start(ingot_engine *engine) {
    runtime *r = &engine->runtime;
    const section *stored = &engine->image.sections[SECTION_GRAPH], *weights = &engine->image.sections[SECTION_WEIGHTS];
    r->weights = weights->bytes;
    r->weight_bytes = weights->size_bytes;
    TRY(onnx_model_join(r->allocator, stored->bytes, stored->size_bytes, r->weights, r->weight_bytes, &r->model));
    TRY(runtime_check_model(r, r->model));
    TRY(mark_weights(&r->model->graph, r->options));
    return runtime_start(r);
}

/* An output's shape is its rank and then its sizes, each after a space. */
void engine_write_facts(const ingot_engine *engine, text *to) {
    const signature *s = &engine->runtime.signature;
    pair_write(to, "version", ingot_version());
    pair_write(to, "device", engine->runtime.device->name);
    for (const port *p = s->ports + s->input_count; p < s->ports + s->input_count + s->output_count; p++) {
        text_append(to, "output", sizeof "output");
        text_print(to, "%d", p->shape.rank);
        for (int axis = 0; axis < p->shape.rank; axis++)
            text_print(to, " %" PRId64, p->shape.dims[axis]);
        text_append(to, "", 1);
    }
}

const char *image_fact(const image *from, const char *key) {
    const char *at = from->sections[SECTION_FACTS].bytes, *end = at + from->sections[SECTION_FACTS].size_bytes;
    for (setting fact; pair_next(&at, end, &fact);)
        if (!strcmp(fact.key, key))
            return fact.value;
    return "";
}

static bool read_output_shape(const char *value, shape *out) {
    char *at;
    long rank = strtol(value, &at, 10);
    if (rank < -1 || rank > RANK_MAX)
        return false;
    *out = (shape){(int)rank};
    for (int axis = 0; axis < rank; axis++)
        if ((out->dims[axis] = strtoll(at, &at, 10)) < -1 || out->dims[axis] > ELEMENTS_MAX)
            return false;
    return !*at;
}

static status read_facts(ingot_engine *e) {
    signature *s = &e->runtime.signature;
    const char *at = e->image.sections[SECTION_FACTS].bytes, *end = at + e->image.sections[SECTION_FACTS].size_bytes;
    size_t count = 0;
    for (setting fact; pair_next(&at, end, &fact);)
        if (!strcmp(fact.key, "output") &&
            (count == s->output_count || !read_output_shape(fact.value, &s->ports[s->input_count + count++].shape)))
            return status_make(INGOT_INVALID_FILE, "the engine's output shapes are damaged");
    e->built_by = image_fact(&e->image, "version");
    e->built_for = image_fact(&e->image, "device");
    return padding_check_capacities(s);
}

static status read_cache(ingot_engine *e) {
    runtime *r = &e->runtime;
    const section *stored = &e->image.sections[SECTION_CACHE];
    cache_kinds kinds = r->options->trusts_kernels ? CACHE_ALL : ~CACHE_CODE;
    if (stored->size_bytes)
        TRY(cache_read(r->cache, stored->bytes, stored->size_bytes, kinds));
    if (strcmp(e->built_for, r->device->name) != 0 || !stored->size_bytes)
        report(&r->options->reporter, INGOT_LOG_NOTICE,
               "this engine was built for %s by Ingot %s, and runs untuned on %s; 'ingot build OLD.engine -o "
               "NEW.engine' tunes it again",
               e->built_for, e->built_by, r->device->name);
    else if (strcmp(e->built_by, ingot_version()) != 0)
        report(&r->options->reporter, INGOT_LOG_NOTICE,
               "this engine was built by Ingot %s, so Ingot %s may compile its kernels on each load; 'ingot build "
               "OLD.engine -o NEW.engine' tunes it again",
               e->built_by, ingot_version());
    return NULL;
}

/* An initializer may decide a shape, so a refit could make the stored facts untrue. */
static status check_output_shapes(const signature *s, const shape *found) {
    for (size_t i = s->input_count; i < s->input_count + s->output_count; i++) {
        shape common = s->ports[i].shape;
        shape_generalise(&common, &found[i]);
        if (s->ports[i].shape.rank >= 0 && !shape_equal(&common, &s->ports[i].shape))
            return status_make(INGOT_INVALID_ARGUMENT,
                               "these weights change the shape of output '%s' to %s; build a new engine",
                               s->ports[i].name, shape_format(&found[i]).text);
    }
    return NULL;
}

/* Puts the weights on the device, so that no run has to. */
static status prepare_opt(ingot_engine *e) {
    runtime *r = &e->runtime;
    const signature *s = &r->signature;
    shape *shapes = ARENA_NEW(&r->arena, shape, s->input_count + s->output_count);
    TRY_ALLOC(shapes);
    if (!signature_shapes_at(s, 0, INGOT_OPT, shapes))
        return NULL;
    compilation how = compilation_after_build(r, r->queue);
    how.progress = &r->options->reporter;
    TRY(executable_create_ahead(&how, shapes, shapes + s->input_count, &e->reached, &e->opt));
    if (e->reached != REACHES_OUTPUTS)
        guessed_plan_keep_weights(r);
    return r->options->refittable && e->reached == REACHES_OUTPUTS ? check_output_shapes(s, shapes) : NULL;
}

/* An engine built with 'arch' holds the kernels for a typical card's choices, so any such card makes the same ones. */
static void choose_as_built(ingot_engine *e) {
    target *own = &e->runtime.device->target;
    char architecture[16];
    snprintf(architecture, sizeof architecture, "sm_%d", own->architecture);
    if (!own->architecture || strcmp(image_fact(&e->image, "device"), architecture) != 0)
        return;
    target typical = target_cuda(own->architecture);
    own->multiprocessors = typical.multiprocessors;
    own->shared_bytes = own->shared_bytes < typical.shared_bytes ? own->shared_bytes : typical.shared_bytes;
    e->runtime.chooser.device_name = image_fact(&e->image, "device");
}

status engine_restore(ingot_engine *engine) {
    TRY(runtime_open_device(&engine->runtime));
    TRY(engine_start(engine));
    choose_as_built(engine);
    TRY(read_facts(engine));
    TRY(read_cache(engine));
    return prepare_opt(engine);
}

static status load(ingot_engine *e, const void *bytes, size_t size_bytes, bool copies) {
    runtime *r = &e->runtime;
    if (copies && image_has_magic(bytes, size_bytes)) {
        TRY_ALLOC(e->copy = memory_allocate(r->allocator, size_bytes));
        bytes = memcpy(e->copy, bytes, size_bytes);
        file_unmap(&r->file);
    }
    TRY(image_read(r->allocator, r->options->threads, bytes, size_bytes, &e->image));
    const section *options = &e->image.sections[SECTION_OPTIONS];
    TRY(options_read(r->options, options->bytes, options->size_bytes));
    return engine_restore(e);
}

static status load_file(ingot_engine *e, const char *path) {
    mapped_file *file = &e->runtime.file;
    TRY(file_map(path, file));
    return load(e, file->bytes, file->size_bytes, file->size_bytes <= COPIED_FILE_BYTES_MAX);
}

status ingot_engine_load(const char *path, const ingot_options *options, ingot_engine **out) {
    ingot_engine *e;
    status failure = engine_create(options, false, &e);
    return engine_finish(e, failure ? failure : load_file(e, path), path, out);
}

status ingot_engine_load_bytes(const void *bytes, size_t size, const ingot_options *options, ingot_engine **out) {
    ingot_engine *e;
    status failure = engine_create(options, false, &e);
    return engine_finish(e, failure ? failure : load(e, bytes, size, true), NULL, out);
}

status ingot_engine_open(const char *path, const ingot_options *options, ingot_engine **out) {
    mapped_file file;
    *out = NULL;
    TRY(file_map(path, &file));
    bool is_engine = image_has_magic(file.bytes, file.size_bytes);
    file_unmap(&file);
    return is_engine ? ingot_engine_load(path, options, out) : ingot_engine_build(path, options, out);
}

static status write_to_file(void *writer, const void *bytes, size_t size_bytes) {
    return file_writer_append(writer, bytes, size_bytes);
}

status ingot_engine_save(const ingot_engine *engine, const char *path) {
    const runtime *r = &engine->runtime;
    file_writer *writer;
    TRY(file_writer_create(r->allocator, path, &writer));
    status failure = image_write(r->allocator, r->options->threads, &engine->image, write_to_file, writer);
    if (!failure)
        failure = file_writer_commit(writer);
    file_writer_destroy(writer);
    return failure;
}

typedef struct caller_sink {
    ingot_write_fn write;
    void *user;
} caller_sink;

static status write_to_caller(void *user, const void *bytes, size_t size_bytes) {
    const caller_sink *sink = user;
    return sink->write(sink->user, bytes, size_bytes) ? NULL : status_make(INGOT_IO_ERROR, "writing the engine failed");
}

status ingot_engine_write(const ingot_engine *engine, ingot_write_fn write, void *user) {
    const runtime *r = &engine->runtime;
    return image_write(r->allocator, r->options->threads, &engine->image, write_to_caller, &(caller_sink){write, user});
}

int ingot_engine_cuda_device(const ingot_engine *engine) {
    return engine->runtime.device->cuda_index;
}

size_t ingot_engine_input_count(const ingot_engine *engine) {
    return engine->runtime.signature.input_count;
}

size_t ingot_engine_output_count(const ingot_engine *engine) {
    return engine->runtime.signature.output_count;
}

/* A number out of range gives a nameless tensor of no type. */
static const port *port_at(const ingot_engine *engine, size_t index) {
    static const port none = {.shape = {-1}};
    const signature *s = &engine->runtime.signature;
    return index < s->input_count + s->output_count ? &s->ports[index] : &none;
}

const char *ingot_engine_tensor_name(const ingot_engine *engine, size_t index) {
    return port_at(engine, index)->name;
}

ingot_dtype ingot_engine_tensor_dtype(const ingot_engine *engine, size_t index) {
    return port_at(engine, index)->type;
}

static int give_shape(const shape *of, int64_t *dims) {
    for (int axis = 0; axis < of->rank; axis++)
        dims[axis] = of->dims[axis];
    return of->rank;
}

int ingot_engine_tensor_shape(const ingot_engine *engine, size_t index, int64_t dims[INGOT_RANK_MAX]) {
    shape seen = port_at(engine, index)->shape;
    padding_open(&engine->runtime.signature, index, &seen);
    return give_shape(&seen, dims);
}

bool ingot_engine_input_decides_shape(const ingot_engine *engine, size_t input) {
    return port_at(engine, input)->decides_shape;
}

bool ingot_engine_input_is_optional(const ingot_engine *engine, size_t input) {
    return port_at(engine, input)->optional;
}

size_t ingot_engine_range_count(const ingot_engine *engine) {
    const signature *s = &engine->runtime.signature;
    return s->has_ranges || s->padded_count ? s->range_count : 0;
}

int ingot_engine_range_shape(const ingot_engine *engine, size_t range, size_t input, ingot_bound bound,
                             int64_t dims[INGOT_RANK_MAX]) {
    const signature *s = &engine->runtime.signature;
    if (range >= ingot_engine_range_count(engine) || input >= s->input_count || (unsigned)bound > INGOT_MAX)
        return -1;
    shape seen = signature_range(s, range, input)->bounds[bound];
    if (bound == INGOT_MIN)
        padding_shorten(s, input, 1, &seen);
    return give_shape(&seen, dims);
}

status ingot_context_create(ingot_engine *engine, ingot_context **out) {
    return context_create(&engine->runtime, out);
}

static status allocate(ingot_engine *engine, bool pins, size_t size_bytes, void **out) {
    device *d = engine->runtime.device;
    *out = NULL;
    TRY(runtime_check_runs(&engine->runtime));
    if (size_bytes > (size_t)ELEMENTS_MAX * sizeof(double))
        return status_make(INGOT_OUT_OF_MEMORY, "cannot allocate %zu bytes", size_bytes);
    return (pins ? d->backend->allocate_pinned : d->backend->allocate)(d, size_bytes ? (int64_t)size_bytes : 1, out);
}

status ingot_memory_allocate(ingot_engine *engine, size_t size_bytes, void **out) {
    return allocate(engine, false, size_bytes, out);
}

status ingot_memory_allocate_pinned(ingot_engine *engine, size_t size_bytes, void **out) {
    return allocate(engine, !engine->runtime.device->host_memory, size_bytes, out);
}

void ingot_memory_free_pinned(ingot_engine *engine, void *address) {
    device *d = engine->runtime.device;
    if (address)
        (d->host_memory ? d->backend->release : d->backend->release_pinned)(d, address);
}

void ingot_memory_free(ingot_engine *engine, void *address) {
    if (address)
        engine->runtime.device->backend->release(engine->runtime.device, address);
}

status ingot_memory_copy(ingot_engine *engine, void *to, ingot_memory to_memory, const void *from,
                         ingot_memory from_memory, size_t size_bytes) {
    device *d = engine->runtime.device;
    TRY(runtime_check_runs(&engine->runtime));
    if (!size_bytes)
        return NULL;
    if (to_memory == INGOT_HOST_MEMORY && from_memory == INGOT_HOST_MEMORY) {
        memmove(to, from, size_bytes);
        return NULL;
    }
    copy_kind kind = to_memory == INGOT_HOST_MEMORY     ? COPY_TO_HOST
                     : from_memory == INGOT_HOST_MEMORY ? COPY_TO_DEVICE
                                                        : COPY_ON_DEVICE;
    TRY(d->backend->copy(d, to, from, (int64_t)size_bytes, kind, NULL));
    return d->backend->wait(d, NULL);
}
