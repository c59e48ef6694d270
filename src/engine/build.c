/* Building an engine, from a model or from an older engine, and telling whether a build is needed. */
#include "engine/engine.h"
#include "engine/layer_types.h"
#include "engine/sweep.h"
#include "onnx/split.h"
#include "runtime/guessed_plan.h"
#include "tune/timings.h"

/* A model on its way into an engine. */
typedef struct source {
    const char *path; /* may be NULL if there are bytes */
    const void *bytes;
    size_t size_bytes;
    mapped_file file;
    onnx_model *model;
} source;

static section text_section(const text *of) {
    return (section){text_string(of), of->length};
}

/* The older engine's options stand wherever the caller has set none. */
static status read_older_engine(ingot_options *options, source *from) {
    const allocator *memory = options->arena.allocator;
    image older;
    TRY(image_read(memory, options->threads, from->bytes, from->size_bytes, &older));
    const section *parts = older.sections;
    TRY(options_read(options, parts[SECTION_OPTIONS].bytes, parts[SECTION_OPTIONS].size_bytes));
    return onnx_model_join(memory, parts[SECTION_GRAPH].bytes, parts[SECTION_GRAPH].size_bytes,
                           parts[SECTION_WEIGHTS].bytes, parts[SECTION_WEIGHTS].size_bytes, &from->model);
}

static status read_source(ingot_options *options, source *from) {
    const allocator *memory = options->arena.allocator;
    bool from_file = !from->bytes;
    if (from_file) {
        TRY(file_map(from->path, &from->file));
        from->bytes = from->file.bytes;
        from->size_bytes = from->file.size_bytes;
    }
    if (image_has_magic(from->bytes, from->size_bytes))
        return read_older_engine(options, from);
    return from_file ? onnx_model_read(memory, from->path, &from->model)
                     : onnx_model_parse(memory, from->bytes, from->size_bytes, from->path, &from->model);
}

static status gather_source(ingot_engine *e, source *from) {
    ingot_options *options = e->runtime.options;
    TRY(read_source(options, from));
    TRY(runtime_check_model(&e->runtime, from->model));
    TRY(runtime_open_device(&e->runtime));
    const weight_coding *codings;
    TRY(codings_find(&e->runtime, from->model, &e->runtime.arena, &codings));
    TRY(weights_gather(from->model, options, codings, &e->gathered));
    options_write(options, &e->option_bytes);
    e->image.sections[SECTION_OPTIONS] = text_section(&e->option_bytes);
    e->image.sections[SECTION_GRAPH] = text_section(&e->gathered.graph);
    e->image.sections[SECTION_WEIGHTS] = (section){e->gathered.region, e->gathered.region_bytes};
    return text_status(&e->option_bytes);
}

/* Opens the device, and fills the sections that do not depend on it. They owe nothing to the source afterwards. */
static status take_source(ingot_engine *e, source from) {
    status failure = gather_source(e, &from);
    onnx_model_destroy(from.model);
    file_unmap(&from.file);
    return failure;
}

static bool graph_has_match(const onnx_graph *g, const char *pattern) {
    for (const onnx_node *n = g->nodes; n != g->nodes + g->node_count; n++) {
        if (name_matches(pattern, n->name))
            return true;
        for (size_t i = 0; i < n->attribute_count; i++)
            if (n->attributes[i].graph && graph_has_match(n->attributes[i].graph, pattern))
                return true;
    }
    return false;
}

static void warn_of_idle_patterns(const runtime *r, const char *key, const char *const *patterns, size_t count) {
    for (size_t i = 0; i < count && !r->model->function_count; i++)
        if (!graph_has_match(&r->model->graph, patterns[i]))
            report(&r->options->reporter, INGOT_LOG_WARNING, "%s '%s' matches the name of no node", key, patterns[i]);
}

static status remark_on_options(const runtime *r) {
    const ingot_options *options = r->options;
    if (options->repeats_build)
        return NULL;
    warn_of_idle_patterns(r, "keep-fp32", options->keep_fp32.items, options->keep_fp32.count);
    warn_of_idle_patterns(r, "keep-half", options->keep_half.items, options->keep_half.count);
    return layer_types_notice(r);
}

/* What was timed and compiled is saved even if the build then fails or is cancelled. */
static status sweep_with_timings(ingot_engine *e, timing_file *timings, cache *kept) {
    runtime *r = &e->runtime;
    bool changed = false;
    size_t added = 0;
    cache_set_fallback(r->cache, timings->cache);
    status failure = sweep_ranges(e, timings->cache, &changed, kept);
    cache_set_fallback(r->cache, NULL);
    failure = status_first(failure, cache_copy_used(kept, CACHE_CODE, timings->cache, &added));
    if (changed || added || timings->damaged || !timings->mapped.bytes)
        timing_file_save(timings);
    return failure;
}

static status fill_cache(ingot_engine *e) {
    runtime *r = &e->runtime;
    timing_file timings;
    cache *kept = NULL;
    status failure =
        timing_file_open(r->allocator, r->options->cache_path, r->options->trusts_kernels ? CACHE_ALL : ~CACHE_CODE,
                         &r->options->reporter, &timings);
    if (!failure)
        failure = cache_create(r->allocator, &kept);
    if (!failure)
        failure = sweep_with_timings(e, &timings, kept);
    if (!failure)
        failure = cache_write(kept, 0, &e->cache_bytes);
    cache_destroy(kept);
    timing_file_close(&timings);
    return failure;
}

static status build(ingot_engine *e, source from) {
    TRY(take_source(e, from));
    TRY(engine_start(e));
    TRY(remark_on_options(&e->runtime));
    TRY(fill_cache(e));
    if (e->reached != REACHES_OUTPUTS)
        guessed_plan_keep_weights(&e->runtime);
    engine_write_facts(e, &e->fact_bytes);
    e->image.sections[SECTION_FACTS] = text_section(&e->fact_bytes);
    e->image.sections[SECTION_CACHE] = text_section(&e->cache_bytes);
    e->built_by = ingot_version();
    e->built_for = e->runtime.device->name;
    return text_status(&e->fact_bytes);
}

status ingot_engine_build(const char *path, const ingot_options *options, ingot_engine **out) {
    ingot_engine *e;
    status failure = engine_create(options, true, &e);
    return engine_finish(e, failure ? failure : build(e, (source){path}), path, out);
}

status ingot_engine_build_bytes(const void *bytes, size_t size, const char *path, const ingot_options *options,
                                ingot_engine **out) {
    ingot_engine *e;
    status failure = engine_create(options, true, &e);
    return engine_finish(e, failure ? failure : build(e, (source){path, size ? bytes : "", size}), path, out);
}

static bool sections_equal(const image *a, const image *b, section_kind kind) {
    const section *first = &a->sections[kind], *second = &b->sections[kind];
    return first->size_bytes == second->size_bytes && !memcmp(first->bytes, second->bytes, first->size_bytes);
}

static status compare_with_source(ingot_engine *fresh, const image *stored, const char *model_path, bool *current) {
    /* A build that follows would give each warning again. */
    fresh->runtime.options->reporter.log = NULL;
    TRY(take_source(fresh, (source){model_path}));
    *current = !strcmp(image_fact(stored, "version"), ingot_version()) &&
               !strcmp(image_fact(stored, "device"), fresh->runtime.device->name) &&
               sections_equal(stored, &fresh->image, SECTION_OPTIONS) &&
               sections_equal(stored, &fresh->image, SECTION_GRAPH) &&
               sections_equal(stored, &fresh->image, SECTION_WEIGHTS);
    return NULL;
}

static status check_current(ingot_engine *fresh, const char *engine_path, const char *model_path, bool *current) {
    runtime *r = &fresh->runtime;
    image stored;
    status unusable = file_map(engine_path, &r->file);
    if (!unusable)
        unusable = image_read(r->allocator, r->options->threads, r->file.bytes, r->file.size_bytes, &stored);
    if (!unusable)
        return compare_with_source(fresh, &stored, model_path, current);
    if (ingot_status_code(unusable) == INGOT_OUT_OF_MEMORY)
        return unusable;
    ingot_status_destroy(unusable);
    return NULL;
}

status ingot_engine_is_current(const char *engine_path, const char *model_path, const ingot_options *options,
                               bool *current) {
    ingot_engine *fresh;
    *current = false;
    status failure = engine_create(options, true, &fresh);
    if (!failure)
        failure = check_current(fresh, engine_path, model_path, current);
    if (failure)
        return engine_finish(fresh, failure, model_path, &fresh);
    ingot_engine_destroy(fresh);
    return NULL;
}
