/* The JSON reports on an engine, and on the machine. */
#include <inttypes.h>

#include "engine/engine.h"
#include "engine/layer_types.h"
#include "ops/lower.h"
#include "runtime/report.h"

static const char *json_bool(bool value) {
    return value ? "true" : "false";
}

static void describe_member(text *to, const char *key, const char *value) {
    text_print(to, "\"%s\":", key);
    if (value)
        text_json_string(to, value);
    else
        text_print(to, "null");
    text_print(to, ",");
}

static void describe_settings(text *to, const ingot_options *options, const char *member, const char *key) {
    report_settings(to, options, member, key);
    text_print(to, ",");
}

static void describe_options(text *to, const ingot_options *options) {
    text_print(to, "\"options\":{");
    describe_member(to, "precision", precision_name(options));
    describe_settings(to, options, "io_type", "io-type");
    describe_settings(to, options, "keep_fp32", "keep-fp32");
    describe_settings(to, options, "keep_half", "keep-half");
    describe_settings(to, options, "pad", "pad");
    describe_settings(to, options, "borrow", "borrow");
    if (options->workspace_bytes == WORKSPACE_UNLIMITED)
        describe_member(to, "workspace", NULL);
    else
        text_print(to, "\"workspace\":%" PRId64 ",", options->workspace_bytes);
    text_print(to, "\"level\":%d,\"optimize\":%s},", options->level, json_bool(options->optimize));
}

/* `uses` is NULL for outputs. */
static void describe_ports(text *to, const ingot_engine *e, const char *member, size_t first, size_t count,
                           const integer_use *uses) {
    text_print(to, "\"%s\":[", member);
    for (size_t i = first; i < first + count; i++) {
        const port *p = &e->runtime.signature.ports[i];
        shape seen = {0};
        seen.rank = ingot_engine_tensor_shape(e, i, seen.dims);
        text_print(to, "%s{", i > first ? "," : "");
        describe_member(to, "name", p->name);
        describe_member(to, "dtype", ingot_dtype_name(p->type));
        text_print(to, "\"shape\":");
        report_shape(to, &seen);
        if (uses && !dtype_is_float(p->type))
            text_print(to, ",\"index_limit\":%" PRId64 ",\"is_position\":%s", uses[i].index_limit,
                       json_bool(uses[i].is_position));
        text_print(to, ",\"decides_shape\":%s,\"optional\":%s}", json_bool(p->decides_shape), json_bool(p->optional));
    }
    text_print(to, "],");
}

static void describe_range(text *to, const ingot_engine *e, size_t range) {
    static const char *const bound_names[] = {"min", "opt", "max"};
    for (size_t i = 0; i < ingot_engine_input_count(e); i++) {
        text_append(to, ",", i > 0);
        text_json_string(to, ingot_engine_tensor_name(e, i));
        for (ingot_bound bound = INGOT_MIN; bound <= INGOT_MAX; bound++) {
            shape seen = {0};
            seen.rank = ingot_engine_range_shape(e, range, i, bound, seen.dims);
            text_print(to, "%s\"%s\":", bound == INGOT_MIN ? ":{" : ",", bound_names[bound]);
            report_shape(to, &seen);
        }
        text_print(to, "}");
    }
}

static status describe_signature(text *to, const ingot_engine *e) {
    const signature *s = &e->runtime.signature;
    integer_use *uses = memory_zeroed(e->runtime.allocator, s->input_count, sizeof *uses);
    status failure =
        uses ? lower_find_integer_uses(e->runtime.model, e->runtime.allocator, uses) : status_out_of_memory();
    describe_ports(to, e, "inputs", 0, s->input_count, uses);
    describe_ports(to, e, "outputs", s->input_count, s->output_count, NULL);
    memory_free(e->runtime.allocator, uses);
    text_print(to, "\"ranges\":[");
    for (size_t r = 0; r < ingot_engine_range_count(e); r++) {
        text_print(to, "%s{", r ? "," : "");
        describe_range(to, e, r);
        text_print(to, "}");
    }
    text_print(to, "],");
    return failure;
}

static void describe_model(text *to, const onnx_model *model) {
    text_print(to, "\"metadata\":{");
    for (size_t i = 0; i < model->metadata_count; i++) {
        text_append(to, ",", i > 0);
        text_json_string(to, model->metadata[i].key);
        text_print(to, ":");
        text_json_string(to, model->metadata[i].value);
    }
    size_t narrowed = 0;
    for (size_t i = 0; i < model->graph.initializer_count; i++)
        narrowed += model->graph.initializers[i].stored != model->graph.initializers[i].type;
    text_print(to, "},\"narrowed_weights\":%zu,", narrowed);
}

static void describe_refittable(text *to, const runtime *r) {
    const onnx_graph *g = &r->model->graph;
    text_print(to, "\"refittable\":%s,\"weights\":[", json_bool(r->options->refittable));
    for (size_t i = 0, listed = 0; r->options->refittable && i < g->initializer_count; i++) {
        if (g->initializers[i].sparse)
            continue;
        text_print(to, "%s{", listed++ ? "," : "");
        describe_member(to, "name", g->initializers[i].name);
        describe_member(to, "dtype", ingot_dtype_name(g->initializers[i].type));
        text_print(to, "\"shape\":");
        report_shape(to, &g->initializers[i].shape);
        text_print(to, "}");
    }
    text_print(to, "],");
}

/* TensorRT's scripts name the weights of a convolution by its node. */
static void describe_convolutions(text *to, const runtime *r) {
    const onnx_graph *g = &r->model->graph;
    text_print(to, "\"convolutions\":[");
    for (size_t i = 0, listed = 0; r->options->refittable && i < g->node_count; i++) {
        const onnx_node *n = &g->nodes[i];
        if (n->input_count < 2 || (strcmp(n->op_type, "Conv") != 0 && strcmp(n->op_type, "ConvTranspose") != 0))
            continue;
        text_print(to, "%s{", listed++ ? "," : "");
        describe_member(to, "name", n->name);
        describe_member(to, "kernel", n->inputs[1]);
        text_print(to, "\"bias\":");
        text_json_string(to, n->input_count > 2 ? n->inputs[2] : "");
        text_print(to, "}");
    }
    text_print(to, "],");
}

static void describe_plan(text *to, const ingot_engine *e) {
    const executable *opt = e->opt;
    text_print(to, "\"arena_bytes\":%" PRId64 ",\"staged\":%s,\"steps\":[", opt ? opt->plan->arena_bytes : 0,
               json_bool(e->reached == REACHES_FIRST_SUBPLAN));
    for (size_t i = 0; opt && i < opt->plan->step_count; i++) {
        text_print(to, "%s{", i ? "," : "");
        report_step(to, opt->launches[i]);
        text_print(to, "}");
    }
    text_print(to, "]");
}

status ingot_engine_describe(ingot_engine *engine, char **json) {
    runtime *r = &engine->runtime;
    text to = {&system_allocator};
    text_print(&to, "{");
    describe_member(&to, "version", ingot_version());
    describe_member(&to, "built_by", engine->built_by);
    describe_member(&to, "device", r->device->name);
    describe_member(&to, "built_for", engine->built_for);
    describe_member(&to, "backend", r->device->backend->name);
    text_print(&to, "\"runs\":%s,", json_bool(r->device->runs));
    describe_options(&to, r->options);
    status failure = describe_signature(&to, engine);
    describe_model(&to, r->model);
    describe_refittable(&to, r);
    describe_convolutions(&to, r);
    text_print(&to, "\"weight_bytes\":%zu,\"constant_bytes\":%" PRId64 ",", r->weight_bytes,
               constant_store_bytes(&r->constants));
    text_print(&to, "\"kernels_compiled\":%zu,\"tactics_timed\":%zu,", cache_kernels_put(r->cache),
               engine->tactics_timed);
    text_print(&to, "\"measured\":%s,\"layers\":", engine->measured.length ? text_string(&engine->measured) : "null");
    failure = status_first(failure, layer_types_describe(r, &to));
    text_print(&to, ",");
    describe_plan(&to, engine);
    text_print(&to, "}");
    return report_finish(&to, failure, json);
}

status ingot_doctor(char **json) {
    text to = {&system_allocator}, gpu = {&system_allocator};
    text_print(&to, "{");
    describe_member(&to, "version", ingot_version());
    text_print(&to, "\"checks\":[");
    cpu_doctor(&to);
    cuda_doctor(&gpu);
    text_print(&to, "%s%s]}", gpu.length ? "," : "", text_string(&gpu));
    status failure = text_status(&gpu);
    text_release(&gpu);
    return report_finish(&to, failure, json);
}
