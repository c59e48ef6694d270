#include "options.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "terminal/console.h"

const flag engine_flags[] = {
    {"device", "auto|cpu|cuda[:N]", "Where to run; auto takes the GPU if one works"},
    {"arch", "sm_NN", "Build for this GPU architecture with no GPU present"},
    {"precision", "TYPE", "fp32, tf32, fp16, bf16, fp8 or int8; default: the model's own types, with TF32 allowed"},
    {"accumulate", "fp32|fp16", "fp16 makes partial sums in fp16, which GeForce cards do at twice the rate"},
    {"shape", "[NAME=]MIN:OPT:MAX", "The shapes that an input takes, as in 1x3x512x512; one shape fixes it"},
    {"workspace", "SIZE", "The most scratch memory for one kernel, as in 4G"},
    {"level", "0..5", "How long to tune; 0 times nothing"},
    {"cache", "FILE", "The timing cache, or none; default: one in the user's cache folder"},
    {"io-type", "fp16|bf16|fp32", "Take and return floats in this type"},
    {"keep-fp32", "GLOB", "Keep the ONNX nodes with such names in fp32; repeatable"},
    {"keep-half", "GLOB", "Under fp8 or int8, keep the layers with such names in 16 bits; repeatable"},
    {"pad", "NAME:AXIS[*N],...", "Axes that share a length, and are zero-padded when it is short; repeatable"},
    {"optional", "INPUT", "An input that is zero when it is not given; repeatable"},
    {"borrow", "GLOB", "Inputs with such names are weights, which the caller keeps; repeatable"},
    {"refittable", NULL, "Let `ingot refit` give the engine other weights"},
    {"exclude-tactics", "GLOB,...", "Never use the tactics with such names"},
    {"optimize", "0|1", "0 turns off graph rewriting and fusion, to isolate a fault"},
    {"trust-kernels", "0|1", "0 ignores the compiled kernels in an engine or cache, and compiles them again"},
    {"operators", "LIBRARY", "A shared library of custom operators; repeatable"},
    {"seed", "N", "Makes the model's random operators repeatable"},
    {"threads", "N", "CPU threads; default: all that the process may use"},
    {0},
};

static void log_everything(void *user, ingot_log_level level, const char *message) {
    (void)user;
    console_note("ingot: %s%s", level == INGOT_LOG_WARNING ? "warning: " : "", message);
}

static void log_notices(void *user, ingot_log_level level, const char *message) {
    if (level != INGOT_LOG_DETAIL)
        log_everything(user, level, message);
}

static bool show_progress(void *user, const char *phase, size_t done, size_t total) {
    (void)user;
    console_progress(phase, done, total);
    return !console_interrupted();
}

status options_create(bool verbose, ingot_options **out) {
    TRY(ingot_options_create(out));
    ingot_options_set_log(*out, verbose ? log_everything : log_notices, NULL);
    ingot_options_set_progress(*out, show_progress, NULL);
    return NULL;
}

status options_set(ingot_options *options, const char *key, const char *value) {
    status failure = ingot_options_set(options, key, value);
    if (ingot_status_code(failure) != INGOT_INVALID_ARGUMENT)
        return failure;
    return status_first(usage_error("%s", ingot_status_message(failure)), failure);
}

static bool is_engine_flag(const flag *candidate) {
    for (const flag *f = engine_flags; f->name; f++)
        if (f == candidate)
            return true;
    return false;
}

status options_from_arguments(const arguments *given, ingot_options **out) {
    TRY(options_create(argument_given(given, "verbose"), out));
    status failure = NULL;
    for (size_t i = 0; !failure && i < given->settings.count; i++) {
        const setting *next = &given->settings.items[i];
        if (is_engine_flag(next->flag))
            failure = options_set(*out, next->flag->name, next->flag->value ? next->value : "true");
    }
    if (failure) {
        ingot_options_destroy(*out);
        *out = NULL;
    }
    return failure;
}

status engine_open(const arguments *given, const char *path, ingot_engine **out) {
    ingot_options *options = NULL;
    TRY(options_from_arguments(given, &options));
    status failure = ingot_engine_open(path, options, out);
    ingot_options_destroy(options);
    console_progress_end();
    return failure;
}

bool shape_parse(const char *characters, size_t length, shape *out) {
    *out = (shape){0};
    if (length == strlen("scalar") && !memcmp(characters, "scalar", length))
        return true;
    for (const char *at = characters, *end = characters + length; out->rank < RANK_MAX; at++) {
        if (at == end || !isdigit((unsigned char)*at))
            return false;
        char *after;
        out->dims[out->rank++] = strtoll(at, &after, 10);
        at = after;
        if (at >= end)
            return shape_valid(out);
        if (!strchr("xX,", *at))
            return false;
    }
    return false;
}

status shape_range_parse(arena *memory, const char *value, shape_range *out) {
    const char *equals = strrchr(value, '='), *at = equals ? equals + 1 : value;
    *out = (shape_range){0};
    if (equals)
        TRY_ALLOC(out->name = arena_string(memory, value, (size_t)(equals - value)));
    for (int count = 1; count <= 3; count++) {
        size_t length = strcspn(at, ":");
        if (!shape_parse(at, length, &out->bounds[count - 1]))
            break;
        if (!at[length] && count == 1)
            out->bounds[INGOT_OPT] = out->bounds[INGOT_MAX] = out->bounds[INGOT_MIN];
        if (!at[length] && count != 2)
            return NULL;
        at += length + (at[length] != '\0');
    }
    return usage_error("'%s' is not a shape such as 1x3x512x512, or three of them as MIN:OPT:MAX", value);
}
