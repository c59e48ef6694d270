/* ingot_engine_verify: runs an engine beside its fp32 reference, and writes the report. */
#include <math.h>

#include "runtime/report.h"
#include "verify/locate.h"

typedef struct verification {
    subject tested, reference;
    double max_error;
    bool passed;
    text report;
} verification;

/* The narrowest float type that the engine was asked for, or that its model uses. */
static dtype narrowest_type(const runtime *r) {
    precision asked = r->options->precision == PRECISION_ANY_HALF ? PRECISION_BF16 : r->options->precision;
    const onnx_graph *source = &r->model->graph;
    uint32_t types = 1u << (asked == PRECISION_BF16   ? INGOT_BFLOAT16
                            : asked == PRECISION_FP16 ? INGOT_FLOAT16
                                                      : INGOT_FLOAT32);
    for (size_t i = 0; i < r->signature.input_count + r->signature.output_count; i++)
        types |= 1u << r->signature.ports[i].type;
    for (size_t i = 0; i < source->initializer_count && asked == PRECISION_DEFAULT; i++)
        types |= dtype_is_half(source->initializers[i].type) ? 1u << source->initializers[i].type : 0;
    return types >> INGOT_BFLOAT16 & 1 ? INGOT_BFLOAT16 : types >> INGOT_FLOAT16 & 1 ? INGOT_FLOAT16 : INGOT_FLOAT32;
}

/* One FP8 product is 4e-2 off, and errors add as squares, so this allows for 25 in a row with no residual stream. */
#define EIGHT_BIT_ERROR_MAX 0.2

static bool has_eight_bits(const runtime *r) {
    return r->device->target.quantized_types & DTYPE_BIT(r->options->eight_bits);
}

/* TF32 has the digits of fp16. PyTorch's own runs of the benchmark models reach 9e-3 in fp16 and 1.3e-2 in bf16. */
static double default_max_error(const runtime *r) {
    if (has_eight_bits(r))
        return EIGHT_BIT_ERROR_MAX;
    dtype type = narrowest_type(r);
    return type == INGOT_BFLOAT16 ? 1e-1 : type == INGOT_FLOAT16 || r->plan_options.allows_tf32 ? 2e-2 : 1e-4;
}

static bool has_narrowed_weights(const onnx_model *model) {
    bool narrowed = false;
    for (size_t i = 0; i < model->graph.initializer_count; i++)
        narrowed |= model->graph.initializers[i].stored != model->graph.initializers[i].type;
    return narrowed;
}

static status check_same_ports(const signature *engine, const signature *model) {
    bool same = engine->input_count == model->input_count && engine->output_count == model->output_count;
    for (size_t i = 0; same && i < engine->input_count + engine->output_count; i++)
        same = engine->ports[i].type == model->ports[i].type && !strcmp(engine->ports[i].name, model->ports[i].name);
    return same ? NULL : status_make(INGOT_INVALID_ARGUMENT, "its inputs and outputs are not those of the engine");
}

static const char *json_bool(bool value) {
    return value ? "true" : "false";
}

static void report_inputs(verification *v) {
    const ingot_context *c = v->tested.context;
    for (size_t i = 0; i < c->runtime->signature.input_count; i++) {
        text_print(&v->report, "%s{\"name\":", i ? "," : "");
        text_json_string(&v->report, c->runtime->signature.ports[i].name);
        text_print(&v->report, ",\"shape\":");
        report_shape(&v->report, &c->given_shapes[i]);
        text_print(&v->report, "}");
    }
}

static bool judge_output(verification *v, const ingot_sample *sample, size_t output, const tensor *found,
                         tensor right) {
    const signature *s = &v->tested.engine->runtime.signature;
    bool expected = sample_expects(sample, s, output, &right);
    difference d = tensor_difference(found, &right);
    text *to = &v->report;
    text_print(to, "%s{\"name\":", output ? "," : "");
    text_json_string(to, s->ports[s->input_count + output].name);
    text_print(to, ",\"against\":\"%s\",\"shape\":", expected ? "expected" : "fp32");
    report_shape(to, &found->shape);
    text_print(to, ",\"right_shape\":");
    report_shape(to, &right.shape);
    text_print(to, ",\"passed\":%s,", json_bool(d.error <= v->max_error));
    difference_print(&d, to);
    text_print(to, "}");
    return d.error <= v->max_error;
}

static status judge_sample(verification *v, const ingot_sample *sample, arena *memory) {
    tensor *found, *right;
    TRY(subject_run(&v->tested, sample, memory, &found));
    TRY(subject_run_reference(&v->reference, sample, memory, &right));
    text_print(&v->report, "{\"name\":");
    text_json_string(&v->report, sample->name ? sample->name : "");
    text_print(&v->report, ",\"inputs\":[");
    report_inputs(v);
    text_print(&v->report, "],\"outputs\":[");
    bool passed = true;
    for (size_t i = 0; i < v->tested.engine->runtime.signature.output_count; i++)
        passed &= judge_output(v, sample, i, &found[i], right[i]);
    text_print(&v->report, "],\"passed\":%s,\"culprit\":%s", json_bool(passed), passed ? "null" : "");
    /* Both sides of the search round to 8 bits, and a value near the middle of two codes may go either way. */
    const double step_error = fmax(v->max_error, has_eight_bits(&v->tested.engine->runtime) ? EIGHT_BIT_ERROR_MAX : 0);
    if (!passed)
        TRY_IN(locate_culprit(&v->tested, &v->reference, step_error, &v->report),
               "an output is wrong, and the search for its cause failed");
    text_print(&v->report, "}");
    v->passed &= passed;
    return NULL;
}

static status open_subjects(verification *v, ingot_engine *engine, const char *model_path) {
    const runtime *r = &engine->runtime;
    TRY(runtime_check_runs(r));
    TRY(subject_borrow(engine, &v->tested));
    TRY(subject_build_reference(r->options, model_path ? &(model_file){.path = model_path} : NULL, engine,
                                &v->reference));
    return model_path ? status_annotate(check_same_ports(&r->signature, &v->reference.engine->runtime.signature), "%s",
                                        model_path)
                      : NULL;
}

static status judge_samples(verification *v, const ingot_sample *samples, size_t count) {
    const runtime *reference = &v->reference.engine->runtime;
    text_print(&v->report, "{\"max_error\":");
    print_magnitude(&v->report, v->max_error);
    text_print(&v->report, ",\"eight_bits\":%s,\"narrowed_reference\":%s,\"samples\":[",
               json_bool(has_eight_bits(&v->tested.engine->runtime)),
               json_bool(has_narrowed_weights(reference->model)));
    for (size_t i = 0; i < count; i++) {
        arena memory = {.allocator = reference->allocator};
        text_append(&v->report, ",", i > 0);
        status failure = judge_sample(v, &samples[i], &memory);
        arena_release(&memory);
        TRY(failure);
    }
    text_print(&v->report, "],\"passed\":%s}", json_bool(v->passed));
    return NULL;
}

status ingot_engine_verify(ingot_engine *engine, const char *model_path, const ingot_sample *samples,
                           size_t sample_count, double max_error, bool *passed, char **json) {
    verification v = {.max_error = max_error > 0 ? max_error : default_max_error(&engine->runtime),
                      .passed = true,
                      .report = {&system_allocator}};
    status failure = samples_check(samples, sample_count, max_error);
    if (!failure)
        failure = open_subjects(&v, engine, model_path);
    if (!failure)
        failure = judge_samples(&v, samples, sample_count);
    subject_close(&v.reference);
    subject_close(&v.tested);
    failure = report_finish(&v.report, failure, json);
    *passed = v.passed && !failure;
    return failure;
}
