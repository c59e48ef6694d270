#include "runtime/report.h"

#include <inttypes.h>
#include <math.h>

#include "plan/step.h"

void report_shape(text *to, const shape *of) {
    text_print(to, of->rank < 0 ? "null" : "[");
    for (int axis = 0; axis < of->rank; axis++)
        text_print(to, "%s%" PRId64, axis ? "," : "", of->dims[axis]);
    if (of->rank >= 0)
        text_print(to, "]");
}

void report_number(text *to, double value) {
    text_print(to, "%.0fe-3", round(value * 1000));
}

void report_settings(text *to, const ingot_options *options, const char *member, const char *key) {
    text_print(to, "\"%s\":[", member);
    for (size_t i = 0, listed = 0; i < options->settings.count; i++)
        if (!strcmp(options->settings.items[i].key, key)) {
            text_append(to, ",", listed++ > 0);
            text_json_string(to, options->settings.items[i].value);
        }
    text_print(to, "]");
}

static void report_view(text *to, const view *of) {
    text_print(to, "{\"dtype\":\"%s\",\"shape\":", ingot_dtype_name(of->type));
    report_shape(to, &of->shape);
    text_print(to, "}");
}

void report_step(text *to, const launch *l) {
    static const char *const kinds[] = {"map", "row", "product", "opaque", "run"};
    const step *s = l->step;
    text_print(to, "\"kind\":\"%s\",\"primitive\":", kinds[s->kind]);
    if (s->op)
        text_json_string(to, s->op->name);
    else
        text_print(to, "null");
    text_print(to, ",\"tactic\":");
    text_json_string(to, l->tactic->name);
    text_print(to, ",\"config\":");
    text_json_string(to, l->config);
    text_print(to, ",\"on_host\":%s,\"inputs\":[", l->tactic->on_host ? "true" : "false");
    for (int i = 0; i < s->operand_count; i++) {
        text_append(to, ",", i > 0);
        report_view(to, &s->operands[i]);
    }
    text_print(to, "],\"output\":");
    report_view(to, &s->output);
    text_print(to, ",\"nodes\":[");
    for (int i = 0; i < s->origin_count; i++) {
        text_append(to, ",", i > 0);
        text_json_string(to, s->origins[i]);
    }
    text_print(to, "],\"flops\":%.0f,\"bytes\":%.0f,\"workspace_bytes\":%" PRId64, step_flops(s), step_bytes(s),
               l->workspace_bytes);
    /* Tensor cores take 8-bit operands at twice the rate. */
    text_print(to, ",\"peak_factor\":%d", step_is_quantized(s) || l->multiplies_bytes ? 2 : 1);
}

status report_finish(text *whole, status failure, char **json) {
    failure = status_first(failure, text_status(whole));
    if (failure)
        text_release(whole);
    *json = whole->characters;
    return failure;
}

void ingot_text_destroy(char *characters) {
    memory_free(&system_allocator, characters);
}
