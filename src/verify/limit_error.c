/* The public ways to bring a model within an error on some samples: as options, or as a finished engine. */
#include "runtime/report.h"
#include "verify/searches.h"

static status search(trials *t) {
    double error;
    TRY(t->options->eight_bits ? search_keep_half(t, &error) : trials_run(t, &(variation){0}, &error));
    return trials_allow(t, error) ? NULL : search_keep_fp32(t, error);
}

static void print_names(text *to, const char *member, const name_list *names) {
    text_print(to, "\"%s\":[", member);
    for (size_t i = 0; i < names->count; i++) {
        text_append(to, ",", i > 0);
        text_json_string(to, names->items[i]);
    }
    text_print(to, "],");
}

/* The members of an object. */
static void print_findings(const trials *t, text *to) {
    print_names(to, "kept", &t->kept_fp32);
    print_names(to, "kept_half", &t->kept_half);
    text_print(to, "\"precision\":\"%s\",\"minimal\":%s,\"builds\":%zu", precision_name(t->options),
               t->was_cut_short ? "false" : "true", t->builds);
}

status ingot_options_limit_error(ingot_options *options, const char *model_path, const ingot_sample *samples,
                                 size_t sample_count, double max_error, char **json) {
    *json = NULL;
    if (!options || !model_path)
        return status_make(INGOT_INVALID_ARGUMENT, "limiting the error needs options and a model");
    trials t = {options, {.path = model_path}, samples, sample_count, max_error};
    text report = {&system_allocator};
    status failure = trials_start(&t);
    failure = failure ? failure : search(&t);
    text_print(&report, "{");
    print_findings(&t, &report);
    text_print(&report, "}");
    trials_release(&t);
    return report_finish(&report, failure, json);
}

/* The engine's description then has the findings. */
static status build_and_judge(trials *t, ingot_engine **out, double *error) {
    TRY(model_file_build(&t->model, t->options, out));
    layer_types layers = {&t->arena, {t->arena.allocator}};
    status failure = trials_judge(t, *out, t->options->eight_bits ? &layers : NULL, error);
    text *to = &(*out)->measured;
    text_print(to, "{\"error\":");
    print_magnitude(to, *error);
    text_print(to, ",\"layers\":");
    layer_types_print(&layers, to);
    text_print(to, ",");
    print_findings(t, to);
    text_print(to, "}");
    layer_types_release(&layers);
    return failure ? failure : text_status(to);
}

static status rebuild(trials *t, ingot_engine **out, double *error) {
    ingot_engine_destroy(*out);
    *out = NULL;
    const char *asked = precision_name(t->options);
    TRY(search(t));
    if (strcmp(asked, precision_name(t->options)) != 0)
        report(&t->options->reporter, INGOT_LOG_NOTICE, "%s, so the precision is %s in place of %s",
               t->options->precision == PRECISION_BF16 ? "fp16 overflows on the samples"
                                                       : "bf16 has too few digits for this limit",
               precision_name(t->options), asked);
    t->options->repeats_build = true;
    return build_and_judge(t, out, error);
}

static status build_within_error(trials *t, ingot_engine **out) {
    const model_file *model = &t->model;
    if (t->options->architecture && t->options->device != DEVICE_REFERENCE)
        return status_make(INGOT_INVALID_ARGUMENT,
                           "an engine made with 'arch' cannot run, so its error cannot be measured; "
                           "build on the GPU, or search on the device 'reference' and give the names that it keeps");
    if (t->options->eight_bits)
        TRY(ingot_options_calibrate(t->options, model->bytes, model->size_bytes, model->path, t->samples,
                                    t->sample_count, NULL));
    TRY(trials_start(t));
    double error;
    TRY(build_and_judge(t, out, &error));
    if (error > t->max_error)
        TRY(rebuild(t, out, &error));
    if (error > t->max_error)
        return status_make(INGOT_UNSUPPORTED,
                           "%s: the tuned engine's error is %.3g, over the limit of %.3g; try --level 0, or a slightly "
                           "different limit",
                           model_file_name(model), error, t->max_error);
    return NULL;
}

status ingot_engine_build_within_error(const void *bytes, size_t size, const char *path, const ingot_options *options,
                                       const ingot_sample *samples, size_t sample_count, double max_error,
                                       ingot_engine **out) {
    *out = NULL;
    if (!bytes && !path)
        return status_make(INGOT_INVALID_ARGUMENT, "limiting the error needs a model");
    trials t = {NULL, {bytes, size, path}, samples, sample_count, max_error};
    status failure = options_copy(options, true, &t.options);
    failure = failure ? failure : build_within_error(&t, out);
    trials_release(&t);
    ingot_options_destroy(t.options);
    if (failure) {
        ingot_engine_destroy(*out);
        *out = NULL;
    }
    return failure;
}
