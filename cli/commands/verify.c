/* `ingot verify`: compares an engine with an fp32 run, and says where it first goes wrong. */
#include <string.h>

#include "commands/samples.h"
#include "formats/json.h"
#include "options.h"
#include "paths.h"
#include "terminal/console.h"

/* The code of a failure that is a verdict, not a fault. */
#define OVER_THE_LIMIT ((ingot_code)65)

enum { FUSED_NAMES_SHOWN = 8 };

static void print_shape(const json *dims) {
    JSON_EACH (size, dims)
        console_print("%s%s", size == dims->first ? "" : "x", size->string);
    console_print("%s", dims->is_null ? "left out" : dims->count ? "" : "scalar");
}

static void print_output(const json *output) {
    console_print("  %-4s %s: ", json_number(output, "passed") != 0 ? "ok" : "MISS", json_string(output, "name"));
    if (!json_get(output, "error")->is_null) {
        console_print("error %.2e, largest difference %.2e", json_number(output, "error"),
                      json_number(output, "largest_difference"));
    } else if (json_number(output, "overflowed") > 0) {
        console_print("%s values are NaN or infinite", json_string(output, "overflowed"));
    } else {
        console_print("differs in shape or in where it is finite (shape ");
        print_shape(json_get(output, "shape"));
        console_print(" against ");
        print_shape(json_get(output, "right_shape"));
        console_print(")");
    }
    if (json_number(output, "right_nans") > 0)
        console_print(", with %s of the right values NaN", json_string(output, "right_nans"));
    console_print("%s\n", strcmp(json_string(output, "against"), "expected") != 0 ? "" : ", against --expect");
}

static void print_culprit(const json *culprit, bool has_eight_bits) {
    if (culprit->is_null && has_eight_bits) {
        console_print("  No kernel stands out, so this is most likely what 8 bits cost, or an input that is beyond the "
                      "samples' range.\n");
        return;
    }
    if (culprit->is_null) {
        console_print("  Every kernel agrees with fp32. If --expect was given, check that it belongs to this model and "
                      "these inputs;\n"
                      "  otherwise compare a build with --optimize 0.\n");
        return;
    }
    console_print("  Node '%s' is the first that ", json_string(culprit, "node"));
    if (strcmp(json_string(culprit, "cause"), "overflow") == 0)
        console_print("overflows");
    else if (json_get(culprit, "error")->is_null)
        console_print("diverges");
    else
        console_print("diverges, by %.2e", json_number(culprit, "error"));
    console_print(". It is stored as %s, and in fp32 it ranges from %g to %g.\n", json_string(culprit, "stored_as"),
                  json_number(culprit, "lowest"), json_number(culprit, "highest"));
    const json *fused = json_get(culprit, "fused_nodes");
    size_t shown = 0;
    JSON_EACH (name, fused)
        if (fused->count > 1 && shown++ < FUSED_NAMES_SHOWN)
            console_print("%s'%s'%s", shown == 1 ? "  Its kernel computes " : ", ", name->string,
                          !name->next                  ? ".\n"
                          : shown == FUSED_NAMES_SHOWN ? " and more.\n"
                                                       : "");
}

static void print_report(const json *report) {
    JSON_EACH (sample, json_get(report, "samples")) {
        const json *inputs = json_get(sample, "inputs");
        console_print("%s", json_string(sample, "name"));
        JSON_EACH (input, inputs) {
            console_print("%s%s ", input == inputs->first ? ": " : ", ", json_string(input, "name"));
            print_shape(json_get(input, "shape"));
        }
        console_print("\n");
        JSON_EACH (output, json_get(sample, "outputs"))
            print_output(output);
        if (json_number(sample, "passed") == 0)
            print_culprit(json_get(sample, "culprit"), json_number(report, "eight_bits") != 0);
    }
    if (json_number(report, "passed") != 0)
        console_print("Every output is within %.2g.\n", json_number(report, "max_error"));
}

static status show_verdict(const arguments *given, const char *report_text, bool passed) {
    const json *report;
    TRY(json_parse(given->arena, report_text, &report));
    if (json_number(report, "narrowed_reference") != 0)
        console_note("ingot: the fp32 run has only this engine's rounded weights; give --model MODEL.onnx to count "
                     "their rounding too");
    if (argument_given(given, "json")) {
        text whole = {.allocator = &system_allocator};
        text_print(&whole, "%s", report_text);
        TRY(console_print_json(&whole));
    } else {
        print_report(report);
    }
    return passed ? NULL
                  : status_make(OVER_THE_LIMIT,
                                "an output is not within %.2g; `ingot build --max-error E -i SAMPLES` keeps the nodes "
                                "that need it in a wider type",
                                json_number(report, "max_error"));
}

static status verify_engine(const arguments *given, ingot_engine *engine, double max_error) {
    const char *subject = given->operands.items[0], *model = argument_value(given, "model");
    sample_list samples = {0};
    TRY(samples_gather(given, engine, &samples));
    bool passed;
    char *report;
    model = !model && path_has_extension(subject, ".onnx") ? subject : model;
    TRY(ingot_engine_verify(engine, model, samples.items, samples.count, max_error, &passed, &report));
    status failure = show_verdict(given, report, passed);
    ingot_text_destroy(report);
    return failure;
}

static status verify(const arguments *given) {
    double max_error = 0;
    ingot_engine *engine = NULL;
    TRY(argument_number(given, "max-error", 1e-30, 1e30, &max_error));
    TRY(engine_open(given, given->operands.items[0], &engine));
    status failure = verify_engine(given, engine, max_error);
    ingot_engine_destroy(engine);
    return failure;
}

static const flag verify_flags[] = {
    {"input", "[NAME=]FILE|FOLDER", "Inputs as for `run`, or a folder of samples; default: random, at min, opt and max",
     'i'},
    {"expect", "FILE", "The right outputs, as .npz by name or .npy for the first, in place of the fp32 run"},
    {"model", "MODEL.onnx", "The engine's source, whose weights the fp32 run then uses"},
    {"max-error", "E",
     "The relative L2 distance allowed; default 1e-4 in fp32, 2e-2 in TF32 and fp16, 0.1 in bf16, 0.2 in 8 bits"},
    {0},
};

const command verify_command = {
    .name = "verify",
    .usage = "ENGINE|MODEL.onnx [-i INPUTS] [--expect OUTPUTS.npz]",
    .summary = "Compare an engine with an fp32 run, and name the first node that goes wrong",
    .examples = "ingot verify up.engine --model up.onnx\n"
                "ingot verify up.onnx --precision fp16 -i frames\n",
    .flags = verify_flags,
    .opens_engines = true,
    .operands_min = 1,
    .operands_max = 1,
    .run = verify,
};
