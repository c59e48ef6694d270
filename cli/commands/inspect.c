/* `ingot inspect`: what a model, an engine or a timing cache holds. */
#include "base/file.h"
#include "options.h"
#include "terminal/console.h"
#include "terminal/report.h"

typedef enum file_kind { MODEL_FILE, ENGINE_FILE, CACHE_FILE } file_kind;

static void print_size(const char *title, const json *report, const char *key, const char *note) {
    console_print("%-12s %s%s\n", title, bytes_format(json_number(report, key)).text, note);
}

static void print_tensors(const char *title, const json *tensors) {
    JSON_EACH (described, tensors) {
        console_print("%-12s %s, %s ", title, json_string(described, "name"), json_string(described, "dtype"));
        report_shape(json_get(described, "shape"));
        console_print("%s\n", json_number(described, "decides_shape") != 0 ? " (its values decide a shape)" : "");
    }
}

static void print_interface(const json *report) {
    print_tensors("Input", json_get(report, "inputs"));
    print_tensors("Output", json_get(report, "outputs"));
    JSON_EACH (property, json_get(report, "metadata"))
        console_print("%-12s %s = %s\n", "Metadata", property->key, property->string);
}

/* One line of the members that have a value, as "key value, key value". */
static void print_members(const char *title, const json *object, const char *empty_key) {
    const char *separator = "";
    console_print("%-12s ", title);
    JSON_EACH (member, object) {
        if (!*member->string && !member->count)
            continue;
        console_print("%s%s%s%s", separator, *member->key ? member->key : empty_key, *member->string ? " " : "",
                      member->string);
        JSON_EACH (item, member)
            console_print(" %s", item->string);
        separator = ", ";
    }
    console_print("%s\n", *separator ? "" : "none");
}

static void print_model(const json *model) {
    if (*json_string(model, "producer"))
        console_print("%-12s %s\n", "Producer", json_string(model, "producer"));
    print_members("Opsets", json_get(model, "opsets"), "ai.onnx");
    print_interface(model);
    JSON_EACH (weights, json_get(model, "weight_bytes"))
        console_print("%-12s %s of %s\n", "Weights", bytes_format(weights->number).text, weights->key);
    print_members("Operators", json_get(model, "operators"), "");
}

static void print_ranges(const json *ranges) {
    size_t number = 0;
    JSON_EACH (range, ranges) {
        JSON_EACH (input, range) {
            console_print("Range %-6zu %s:", number, input->key);
            JSON_EACH (bound, input) {
                console_print("%s %s ", bound == input->first ? "" : ",", bound->key);
                report_shape(bound);
            }
            console_print("\n");
        }
        number++;
    }
}

static void print_kernels(const json *steps) {
    if (!steps->count) {
        console_print("%-12s depend on the shapes; `ingot bench --profile --shape SHAPE` lists them\n", "Kernels");
        return;
    }
    console_print("\n%4s  %-9s %-20s %-9s %-20s %s\n", "#", "kind", "tactic", "precision", "result", "ONNX nodes");
    size_t number = 0;
    JSON_EACH (step, steps) {
        console_print("%4zu  %-9s %-20s %-9s ", number++, report_step_kind(step), json_string(step, "tactic"),
                      report_step_precision(step));
        int width = report_shape(json_get(json_get(step, "output"), "shape"));
        console_print("%*s ", width < 20 ? 20 - width : 0, "");
        report_step_nodes(step, SIZE_MAX);
        console_print("\n");
    }
}

static void print_engine(const json *engine) {
    console_print("%-12s by Ingot %s, for %s\n", "Built", json_string(engine, "built_by"),
                  json_string(engine, "built_for"));
    console_print("%-12s %s\n", "Planned for", json_string(engine, "device"));
    print_members("Options", json_get(engine, "options"), "");
    print_interface(engine);
    print_ranges(json_get(engine, "ranges"));
    print_size("Weights", engine, "weight_bytes", " in the file");
    if (json_get(engine, "steps")->count) {
        print_size("Constants", engine, "constant_bytes", " on the device");
        print_size("Activations", engine, "arena_bytes", " at the opt shape");
    }
    report_layers(json_get(engine, "layers"));
    print_kernels(json_get(engine, "steps"));
}

static void print_cache(const json *cache) {
    console_print("%-12s %s timed problems\n", "Choices", json_string(cache, "choices"));
    print_members("Tactics", json_get(cache, "tactics"), "");
    console_print("%-12s %s, and %s vendor plans, in %s\n", "Kernels", json_string(cache, "kernels"),
                  json_string(cache, "vendor_plans"), bytes_format(json_number(cache, "code_bytes")).text);
}

/* A model is planned without timing, unless --level asks for it. */
static status describe_plan(const arguments *given, const char *path, file_kind kind, char **source) {
    ingot_options *options = NULL;
    ingot_engine *engine = NULL;
    TRY(options_from_arguments(given, &options));
    status failure = kind == MODEL_FILE && !argument_given(given, "level") ? options_set(options, "level", "0") : NULL;
    if (!failure)
        failure = ingot_engine_open(path, options, &engine);
    if (!failure)
        failure = ingot_engine_describe(engine, source);
    ingot_engine_destroy(engine);
    ingot_options_destroy(options);
    return failure;
}

static bool starts_with(const mapped_file *file, const char *magic) {
    return file->size_bytes >= strlen(magic) && !memcmp(file->bytes, magic, strlen(magic));
}

/* The magic numbers are those of docs/engine-format.md. */
static status describe(const arguments *given, const char *path, file_kind *kind, char **source) {
    mapped_file file = {0};
    TRY(file_map(path, &file));
    *kind = starts_with(&file, "INGOTTIM") ? CACHE_FILE : starts_with(&file, "INGOTENG") ? ENGINE_FILE : MODEL_FILE;
    status failure = *kind == CACHE_FILE ? ingot_cache_describe(file.bytes, file.size_bytes, source) : NULL;
    file_unmap(&file);
    if (*kind == CACHE_FILE)
        return status_annotate(failure, "%s", path);
    if (*kind == MODEL_FILE && !argument_given(given, "kernels"))
        return ingot_model_describe(NULL, 0, path, source);
    TRY(describe_plan(given, path, *kind, source));
    *kind = ENGINE_FILE;
    return NULL;
}

static status print_report(const arguments *given, file_kind kind, const char *source) {
    static void (*const printers[])(const json *) = {print_model, print_engine, print_cache};
    if (argument_given(given, "json")) {
        puts(source);
        return NULL;
    }
    const json *report;
    TRY(json_parse(given->arena, source, &report));
    printers[kind](report);
    return NULL;
}

static status inspect(const arguments *given) {
    file_kind kind = MODEL_FILE;
    char *source = NULL;
    TRY(describe(given, given->operands.items[0], &kind, &source));
    status failure = print_report(given, kind, source);
    ingot_text_destroy(source);
    return failure;
}

static const flag inspect_flags[] = {
    {"kernels", NULL, "For a model: plan it with the engine flags, and show it as an engine"},
    {0},
};

const command inspect_command = {
    .name = "inspect",
    .usage = "MODEL.onnx|ENGINE|CACHE",
    .summary = "Show what a model, an engine or a timing cache holds",
    .examples = "ingot inspect up.engine\n"
                "ingot inspect up.onnx --json\n"
                "ingot inspect up.onnx --kernels --shape 1x3x64x64\n",
    .flags = inspect_flags,
    .opens_engines = true,
    .operands_min = 1,
    .operands_max = 1,
    .run = inspect,
};
