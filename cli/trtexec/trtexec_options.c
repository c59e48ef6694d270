/* From trtexec's flags to the library's options. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "formats/json.h"
#include "options.h"
#include "terminal/console.h"
#include "trtexec/trtexec.h"

const flag trtexec_flags[] = {
    {"onnx", "FILE", "The model to build"},
    {"saveEngine", "FILE", "Where to write the engine"},
    {"loadEngine", "FILE", "An engine to run instead"},
    {"timingCacheFile", "FILE", "The timing cache; created if missing"},
    {"fp16", NULL, "Compute in fp16; --best is the same"},
    {"bf16", NULL, "Compute in bf16, even if --fp16 is given too"},
    {"int8", NULL, "Compute layers in int8, and the rest in 16 bits"},
    {"fp8", NULL, "Likewise in FP8, unless --int8 is given too"},
    {"calib", "FILE", "The cache of a calibrator of ingot.tensorrt, which convolutions need for 8 bits"},
    {"noTF32", NULL, "Keep fp32 products exact"},
    {"stronglyTyped", NULL, "Keep the model's own types"},
    {"minShapes", "NAME:SHAPE,...", "With --optShapes and --maxShapes, the range of each input"},
    {"optShapes", "NAME:SHAPE,...", "The shapes to tune for; alone, they are fixed"},
    {"maxShapes", "NAME:SHAPE,...", "See --minShapes"},
    {"shapes", "NAME:SHAPE,...", "The shapes to run; alone, they are fixed"},
    {"memPoolSize", "workspace:SIZE", "In MiB, or with a suffix B, K, M or G"},
    {"builderOptimizationLevel", "0..5", "How long to tune"},
    {"inputIOFormats", "TYPE:chw,...", "One for all inputs, or one for each"},
    {"outputIOFormats", "TYPE:chw,...", "Likewise for outputs"},
    {"layerPrecisions", "GLOB:fp32,...", "Nodes to keep in fp32, or from 8 bits; --layerOutputTypes is the same"},
    {"loadInputs", "NAME:FILE,...", "Raw bytes for inputs; default: random"},
    {"exportOutput", "FILE", "Write the outputs as JSON"},
    {"dumpOutput", NULL, "Print the outputs"},
    {"dumpProfile", NULL, "Print the time of each kernel"},
    {"warmUp", "MS", "Default 200"},
    {"duration", "SECONDS", "Default 3"},
    {"iterations", "N", "The fewest runs to measure; default 10"},
    {"noDataTransfers", NULL, "Leave the copies between host and GPU out of the latency"},
    {"skipInference", NULL, "Only build"},
    {"device", "N", "The GPU; default: the first, or else the CPU"},
    /* Other spellings. */
    {"best"},
    {"buildOnly"},
    {"workspace", "MIB"},
    {"layerOutputTypes", "LIST"},
    {"precisionConstraints", "MODE"},
    {"noBuilderCache"},
    /* Hints that cannot change a result. */
    {"avgRuns", "N"},
    {"avgTiming", "N"},
    {"explicitBatch"},
    {"l2LimitForTiling", "BYTES"},
    {"maxAuxStreams", "N"},
    {"maxTactics", "N"},
    {"minTiming", "N"},
    {"monitorMemory"},
    {"noCompilationCache"},
    {"persistentCacheRatio", "R"},
    {"tilingOptimizationLevel", "N"},
    {"noCudaGraph"},
    {"preview", "LIST"},
    {"profilingVerbosity", "MODE"},
    {"separateProfileRun"},
    {"tacticSources", "LIST"},
    {"useCudaGraph"},
    {"useSpinWait"},
    {"versionCompatible"},
    {"hardwareCompatibilityLevel", "MODE"},
    /* Refused with a reason: see `refusals`. */
    {"int4"},
    {"plugins", "FILE"},
    {"staticPlugins", "FILE"},
    {"dynamicPlugins", "FILE"},
    {"useDLACore", "N"},
    {0},
};

static const struct {
    const char *flag_name, *reason;
} refusals[] = {
    {"int4", "Ingot does not quantise to 4 bits; leave it out, and a model's own 4-bit weights stay as they are"},
    {"plugins", "TensorRT's plugins do not load here"},
    {"staticPlugins", "TensorRT's plugins do not load here"},
    {"dynamicPlugins", "TensorRT's plugins do not load here"},
    {"useDLACore", "Ingot does not run on a DLA"},
};

status trtexec_list(const arguments *given, const char *flag_name, named_values *out) {
    const char *list;
    *out = (named_values){0};
    for (size_t cursor = 0; (list = argument_next(given, flag_name, &cursor));) {
        char *rest = arena_string(given->arena, list, strlen(list)), *entry;
        TRY_ALLOC(rest);
        while ((entry = strsep(&rest, ","))) {
            char *colon = strrchr(entry, ':');
            if (!*entry)
                continue;
            if (colon)
                *colon = '\0';
            if (colon && colon - entry >= 2 && *entry == '\'' && colon[-1] == '\'') {
                colon[-1] = '\0';
                entry++;
            }
            TRY_ALLOC(LIST_PUSH(given->arena, out, colon ? (named_value){entry, colon + 1} : (named_value){"", entry}));
        }
    }
    return NULL;
}

PRINTF_LIKE(3, 4) static status set_formatted(ingot_options *options, const char *key, const char *format, ...) {
    va_list values;
    char *value;
    va_start(values, format);
    int length = vasprintf(&value, format, values);
    va_end(values);
    if (length < 0)
        return status_out_of_memory();
    status failure = options_set(options, key, value);
    free(value);
    return failure;
}

bool trtexec_name_matches(const char *pattern, const char *name) {
    return !strcmp(pattern, name) || (strchr(pattern, '*') && !fnmatch(pattern, name, 0));
}

const char *trtexec_find(const named_values *list, const char *name) {
    const char *found = NULL;
    for (const named_value *entry = list->items; entry < list->items + list->count; entry++) {
        if (!strcmp(entry->name, name))
            return entry->value;
        if (trtexec_name_matches(entry->name, name))
            found = entry->value;
    }
    return found;
}

static status check_input_names(const named_values *list, const char *flag_name, const json *inputs) {
    for (const named_value *entry = list->items; entry < list->items + list->count; entry++) {
        bool known = false;
        JSON_EACH (input, inputs)
            known |= trtexec_name_matches(entry->name, json_string(input, "name"));
        if (!known)
            return usage_error("--%s takes NAME:SHAPE, and the model has no input '%s'; `ingot inspect` lists them",
                               flag_name, entry->name);
    }
    return NULL;
}

static status set_shapes(const arguments *given, const json *inputs, ingot_options *options) {
    static const char *const flag_names[] = {"minShapes", "optShapes", "maxShapes", "shapes"};
    named_values lists[COUNT_OF(flag_names)];
    for (size_t i = 0; i < COUNT_OF(flag_names); i++) {
        TRY(trtexec_list(given, flag_names[i], &lists[i]));
        TRY(check_input_names(&lists[i], flag_names[i], inputs));
    }
    JSON_EACH (input, inputs) {
        const char *name = json_string(input, "name");
        const char *min = trtexec_find(&lists[0], name), *opt = trtexec_find(&lists[1], name);
        const char *max = trtexec_find(&lists[2], name), *run = trtexec_find(&lists[3], name);
        if ((min || max) && !(min && opt && max))
            return usage_error("input '%s' needs all of --minShapes, --optShapes and --maxShapes", name);
        if (min)
            TRY(set_formatted(options, "shape", "%s=%s:%s:%s", name, min, opt, max));
        else if (opt || run)
            TRY(set_formatted(options, "shape", "%s=%s", name, opt ? opt : run));
    }
    return NULL;
}

static status set_workspace(const char *size, ingot_options *options) {
    static const char units[] = "BKMG";
    char *end;
    double amount = strtod(size, &end);
    const char *unit = strchr(units, *end ? *end & ~0x20 : 'M');
    bool valid = end != size && amount >= 0 && amount < 1e15 && unit && *unit;
    if (!valid || (*end && end[1] && strcasecmp(end + 1, "B") != 0 && strcasecmp(end + 1, "iB") != 0))
        return usage_error("the workspace is a number of MiB, or has a suffix B, K, M or G; not '%s'", size);
    return set_formatted(options, "workspace", "%.0f", amount * (double)(1 << 10 * (unit - units)));
}

static status set_memory_pools(const arguments *given, ingot_options *options) {
    named_values pools;
    TRY(trtexec_list(given, "memPoolSize", &pools));
    if (argument_given(given, "workspace"))
        TRY(set_workspace(argument_value(given, "workspace"), options));
    for (const named_value *pool = pools.items; pool < pools.items + pools.count; pool++) {
        if (!*pool->name)
            return usage_error("--memPoolSize takes POOL:SIZE, as in workspace:4096");
        if (!strcmp(pool->name, "workspace"))
            TRY(set_workspace(pool->value, options));
    }
    return NULL;
}

/* NULL for none. A model that is quantised already is left as it is. */
static const char *choose_eight_bits(const arguments *given, const json *model) {
    const json *operators = json_get(model, "operators");
    if (argument_given(given, "stronglyTyped") || !json_get(operators, "QuantizeLinear")->is_null ||
        !json_get(operators, "DequantizeLinear")->is_null)
        return NULL;
    return argument_given(given, "int8") ? "int8" : argument_given(given, "fp8") ? "fp8" : NULL;
}

static const char *choose_half(const arguments *given) {
    if (argument_given(given, "stronglyTyped"))
        return NULL;
    if (argument_given(given, "bf16"))
        return "bf16";
    return argument_given(given, "fp16") || argument_given(given, "best") ? "fp16" : NULL;
}

static status set_precision(const arguments *given, const char *eight_bits, ingot_options *options) {
    const char *half = choose_half(given);
    if (eight_bits && half)
        return set_formatted(options, "precision", "%s+%s", eight_bits, half);
    if (eight_bits || half)
        return options_set(options, "precision", half ? half : eight_bits);
    return argument_given(given, "noTF32") ? options_set(options, "precision", "fp32") : NULL;
}

/* A node that is asked for in a half type gets the build's 16-bit precision. An entry lapses only if a later entry
 * covers all that it does. */
static status set_layer_precisions(const arguments *given, const char *flag_name, const char *eight_bits,
                                   ingot_options *options) {
    named_values layers;
    TRY(trtexec_list(given, flag_name, &layers));
    const named_value *end = layers.items + layers.count;
    for (const named_value *layer = layers.items; layer < end; layer++) {
        const bool wide = !strcmp(layer->value, "fp32");
        const bool half = !strcmp(layer->value, "fp16") || !strcmp(layer->value, "bf16");
        if (!*layer->name || !(wide || half || (eight_bits && !strcmp(layer->value, eight_bits))))
            return usage_error("--%s takes NAME:fp32, NAME:fp16, NAME:bf16 or the build's 8-bit type, not '%s'",
                               flag_name, layer->value);
        bool kept = wide || (half && eight_bits);
        for (const named_value *later = layer + 1; later < end; later++)
            kept &= !trtexec_name_matches(later->name, layer->name);
        if (kept)
            TRY(options_set(options, wide ? "keep-fp32" : "keep-half", layer->name));
    }
    return NULL;
}

/* The cache is the report of ingot_options_calibrate. */
static status read_calibration_cache(arena *memory, const char *path, ingot_options *options) {
    mapped_file file = {0};
    TRY(file_map(path, &file));
    const char *contents = arena_string(memory, (const char *)file.bytes, file.size_bytes);
    file_unmap(&file);
    TRY_ALLOC(contents);
    if (!strncmp(contents, "TRT-", strlen("TRT-"))) {
        console_note("ingot: warning: %s is TensorRT's calibration cache, which Ingot does not read", path);
        return NULL;
    }
    const json *cache;
    status failure = json_parse(memory, contents, &cache);
    if (failure || json_get(cache, "ranges")->is_null)
        return status_first(status_make(INGOT_INVALID_FILE, "%s: not a calibration cache; calibrate again", path),
                            failure);
    JSON_EACH (range, json_get(cache, "ranges"))
        TRY_IN(ingot_options_set(options, "range", range->string), "%s", path);
    return NULL;
}

/* In a format, the name is the type and the value is the layout. */
static status set_formats(const arguments *given, const char *flag_name, const json *tensors, ingot_options *options) {
    named_values formats;
    TRY(trtexec_list(given, flag_name, &formats));
    if (formats.count > 1 && formats.count != tensors->count)
        return usage_error("--%s lists %zu formats for %zu tensors", flag_name, formats.count, tensors->count);
    const named_value *format = formats.items;
    for (const json *described = tensors->first; format && described; described = described->next) {
        const char *name = json_string(described, "name"), *declared = json_string(described, "dtype");
        bool wants_float =
            !strcmp(format->name, "fp32") || !strcmp(format->name, "fp16") || !strcmp(format->name, "bf16");
        if (!*format->name || strcmp(format->value, "chw") != 0)
            return usage_error("--%s: tensors are row-major, so each format must be TYPE:chw", flag_name);
        if (wants_float && strstr(declared, "float"))
            TRY(set_formatted(options, "io-type", "%s=%s", name, format->name));
        else if (strcmp(format->name, declared) != 0 && !(wants_float && formats.count == 1))
            return usage_error("--%s: '%s' is %s, and cannot become %s", flag_name, name, declared, format->name);
        format += formats.count > 1;
    }
    return NULL;
}

static status describe_model(const arguments *given, const json **out) {
    char *source = NULL;
    TRY(ingot_model_describe(NULL, 0, argument_value(given, "onnx"), &source));
    status failure = json_parse(given->arena, source, out);
    ingot_text_destroy(source);
    return failure;
}

static status set_build_options(const arguments *given, ingot_options *options) {
    const json *model;
    TRY(describe_model(given, &model));
    const char *level = argument_value(given, "builderOptimizationLevel"),
               *eight_bits = choose_eight_bits(given, model);
    const char *constraints = argument_value(given, "precisionConstraints");
    if (level)
        TRY(options_set(options, "level", level));
    TRY(set_precision(given, eight_bits, options));
    if (eight_bits && argument_given(given, "calib"))
        TRY(read_calibration_cache(given->arena, argument_value(given, "calib"), options));
    if (!constraints || strcmp(constraints, "none") != 0) {
        TRY(set_layer_precisions(given, "layerPrecisions", eight_bits, options));
        TRY(set_layer_precisions(given, "layerOutputTypes", eight_bits, options));
    }
    TRY(set_memory_pools(given, options));
    TRY(set_shapes(given, json_get(model, "inputs"), options));
    TRY(set_formats(given, "inputIOFormats", json_get(model, "inputs"), options));
    return set_formats(given, "outputIOFormats", json_get(model, "outputs"), options);
}

status trtexec_set_options(const arguments *given, ingot_options *options) {
    const char *device = argument_value(given, "device"), *cache = argument_value(given, "timingCacheFile");
    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        if (argument_given(given, refusals[i].flag_name))
            return usage_error("--%s cannot be honoured: %s", refusals[i].flag_name, refusals[i].reason);
    if (argument_given(given, "onnx") == argument_given(given, "loadEngine"))
        return usage_error("give either --onnx=FILE or --loadEngine=FILE");
    if (device)
        TRY(set_formatted(options, "device", "cuda:%s", device));
    if (cache || argument_given(given, "noBuilderCache"))
        TRY(options_set(options, "cache", cache ? cache : "none"));
    return argument_given(given, "onnx") ? set_build_options(given, options) : NULL;
}
