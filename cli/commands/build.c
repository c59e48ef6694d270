/* `ingot build`: from a model to an engine file. */
#include "commands/build.h"

#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/thread.h"
#include "options.h"
#include "paths.h"
#include "terminal/console.h"

typedef struct saving {
    file_writer *writer;
    status failure;
} saving;

static bool save_piece(void *user, const void *bytes, size_t size_bytes) {
    saving *s = user;
    s->failure = console_interrupted() ? console_check_interrupt() : file_writer_append(s->writer, bytes, size_bytes);
    return !s->failure;
}

/* Gigabytes take a while to write, and Ctrl-C must not wait for them. */
static status save_unless_interrupted(const ingot_engine *engine, const char *path) {
    saving s = {0};
    TRY(file_writer_create(&system_allocator, path, &s.writer));
    status failure = ingot_engine_write(engine, save_piece, &s);
    failure = failure ? status_first(s.failure, failure) : file_writer_commit(s.writer);
    file_writer_destroy(s.writer);
    return failure;
}

static bool asks_for_eight_bits(const arguments *given) {
    const char *precision = argument_value(given, "precision");
    return precision &&
           (!strncasecmp(precision, "fp8", strlen("fp8")) || !strncasecmp(precision, "int8", strlen("int8")));
}

static status describe(arena *memory, ingot_engine *engine, const json **out) {
    char *report = NULL;
    TRY(ingot_engine_describe(engine, &report));
    status failure = json_parse(memory, report, out);
    ingot_text_destroy(report);
    return failure;
}

status build_one(const arguments *given, ingot_options *options, build_job *job) {
    double start_us = clock_now_us();
    const bool has_samples = argument_given(given, "input");
    ingot_engine *engine = NULL;
    TRY(path_check_writable(job->target));
    TRY(has_samples ? build_on_samples(given, options, job->source, &engine)
                    : ingot_engine_build(job->source, options, &engine));
    status failure =
        has_samples || asks_for_eight_bits(given) ? describe(given->arena, engine, &job->description) : NULL;
    failure = failure ? failure : save_unless_interrupted(engine, job->target);
    job->cuda_device = ingot_engine_cuda_device(engine);
    ingot_engine_destroy(engine);
    job->seconds = (clock_now_us() - start_us) / 1e6;
    return failure;
}

static bool is_field(const char *at, const char *field) {
    return !strncmp(at, field, strlen(field));
}

static status expand_template(const arguments *given, const char *stem, text *to) {
    static const char *const bounds[] = {"{min}", "{opt}", "{max}"};
    const char *first_shape = argument_next(given, "shape", &(size_t){0});
    const char *precision = argument_value(given, "precision"), *template = argument_value(given, "name");
    shape_range range;
    if (first_shape)
        TRY(shape_range_parse(given->arena, first_shape, &range));
    if (!template)
        template = first_shape ? "{stem}_{min}_{opt}_{max}_{version}.engine" : "{stem}_{version}.engine";
    for (const char *at = template; *at; at += *at == '{' ? strcspn(at, "}") + 1 : 1) {
        size_t bound = 0;
        while (bound < COUNT_OF(bounds) && !is_field(at, bounds[bound]))
            bound++;
        if (*at != '{')
            text_append(to, at, 1);
        else if (bound < COUNT_OF(bounds))
            text_print(to, "%s", first_shape ? shape_format(&range.bounds[bound]).text : "any");
        else if (is_field(at, "{stem}"))
            text_print(to, "%s", stem);
        else if (is_field(at, "{version}"))
            text_print(to, "%s", ingot_version());
        else if (is_field(at, "{precision}"))
            text_print(to, "%s", precision ? precision : "default");
        else
            return usage_error("--name knows {stem}, {min}, {opt}, {max}, {precision} and {version}, not '%s'", at);
    }
    return text_status(to);
}

status build_target_name(const arguments *given, const char *folder, const char *relative, const char **out) {
    const char *stem = path_with_extension(given->arena, path_name(relative), "");
    TRY_ALLOC(stem);
    text name = {.allocator = &system_allocator};
    text_append(&name, relative, (size_t)(path_name(relative) - relative));
    status failure = expand_template(given, stem, &name);
    *out = path_join(given->arena, folder, text_string(&name));
    text_release(&name);
    return failure || *out ? failure : status_out_of_memory();
}

static status choose_target(const arguments *given, const char *source, const char **out) {
    const char *output = argument_value(given, "output");
    bool is_model = path_has_extension(source, ".onnx");
    if (output && path_means_folder(output)) {
        TRY(build_target_name(given, output, path_name(source), out));
        return path_create_parents(*out);
    }
    if (output && (path_has_extension(output, ".onnx") || (is_model && path_same_file(output, source))))
        return usage_error("-o %s would replace a model with an engine; choose another name", output);
    if (!output && argument_given(given, "name"))
        return build_target_name(given, "", source, out);
    TRY_ALLOC(*out = output ? output : path_with_extension(given->arena, source, ".engine"));
    return NULL;
}

static status build_file(const arguments *given, ingot_options *options) {
    build_job job = {.source = given->operands.items[0]};
    TRY(choose_target(given, job.source, &job.target));
    TRY(build_one(given, options, &job));
    if (!argument_given(given, "json")) {
        const char *architecture = argument_value(given, "arch");
        console_print("Built %s for %s in %.1f s (%s)\n", job.target,
                      architecture          ? architecture
                      : job.cuda_device < 0 ? "the CPU"
                                            : "the GPU",
                      job.seconds, bytes_format((double)path_size_bytes(job.target)).text);
        build_print_findings(&job);
        return NULL;
    }
    text report = {.allocator = &system_allocator};
    text_print(&report, "{");
    build_print_json(&job, &report);
    text_print(&report, "}");
    return console_print_json(&report);
}

static status build(const arguments *given) {
    const bool limits = argument_given(given, "max-error"), has_samples = argument_given(given, "input");
    if (limits && !has_samples)
        return usage_error("--max-error and -i go together: the error is measured on those samples");
    if (has_samples && !limits && !asks_for_eight_bits(given))
        return usage_error("-i gives samples for --max-error, or for --precision fp8 or int8; add one of those");
    if (has_samples && path_is_folder(given->operands.items[0]))
        return usage_error("-i and --max-error take one model, not a folder");
    ingot_options *options = NULL;
    TRY(options_from_arguments(given, &options));
    status failure =
        path_is_folder(given->operands.items[0]) ? build_folder(given, options) : build_file(given, options);
    ingot_options_destroy(options);
    return failure;
}

static const flag build_flags[] = {
    {"output", "ENGINE|FOLDER", "Where to write; default: beside the model, as STEM.engine", 'o'},
    {"name", "TEMPLATE", "Names in a folder; default {stem}_{min}_{opt}_{max}_{version}.engine"},
    {"exclude", "GLOB", "For a folder: leave out these models, in any letter case; repeatable"},
    {"force", NULL, "For a folder: build the engines that are up to date too"},
    {"max-error", "E", "Keep enough layers in a wider type to bring the relative L2 error on the samples within E"},
    {"input", "[NAME=]FILE|FOLDER", "Samples for fp8, int8 and --max-error: inputs as for `run`, or a folder of them",
     'i'},
    {0},
};

const command build_command = {
    .name = "build",
    .usage = "MODEL.onnx|ENGINE|FOLDER [-o ENGINE|FOLDER]",
    .summary = "Compile and tune a model into an engine",
    .examples = "ingot build up.onnx -o up.engine --precision fp16 --shape 1x3x64x64:1x3x512x512:1x3x1280x1280\n"
                "ingot build models -o engines --exclude '*draft*' --shape 1x3x64x64\n"
                "ingot build up.engine\n",
    .flags = build_flags,
    .opens_engines = true,
    .operands_min = 1,
    .operands_max = 1,
    .run = build,
};
