/* What `ingot build` says of an engine that it has built: each layer's type, and the error that it measured. */
#include "commands/build.h"
#include "paths.h"
#include "terminal/console.h"
#include "terminal/report.h"

/* Those at the opt shape, or if there is none, at the shapes of the samples. */
static const json *layers_of(const json *description) {
    const json *layers = json_get(description, "layers");
    return layers->count ? layers : json_get(json_get(description, "measured"), "layers");
}

static const char *plural(size_t count) {
    return count == 1 ? "" : "s";
}

void build_print_findings(const build_job *job) {
    if (!job->description)
        return;
    report_layers(layers_of(job->description));
    const json *measured = json_get(job->description, "measured");
    if (measured->is_null)
        return;
    const json *half = json_get(measured, "kept_half"), *kept = json_get(measured, "kept");
    if (json_number(measured, "minimal") == 0)
        console_note("ingot: the search stopped after %s builds; fewer nodes might do",
                     json_string(measured, "builds"));
    console_print("The error on the samples is %.2e at precision %s, with ", json_number(measured, "error"),
                  json_string(measured, "precision"));
    if (json_get(measured, "layers")->count)
        console_print("%zu layer%s kept from 8 bits and ", half->count, plural(half->count));
    console_print("%zu node%s kept in fp32%s\n", kept->count, plural(kept->count), kept->count ? ":" : "");
    JSON_EACH (name, kept)
        console_print("  %s\n", name->string);
}

static void print_names(text *to, const char *member, const json *names) {
    text_print(to, ", \"%s\": [", member);
    JSON_EACH (name, names) {
        text_print(to, "%s", name == names->first ? "" : ", ");
        text_json_string(to, name->string);
    }
    text_print(to, "]");
}

static void print_layers(text *to, const json *layers) {
    text_print(to, ", \"layers\": [");
    JSON_EACH (layer, layers) {
        text_print(to, "%s{\"node\": ", layer == layers->first ? "" : ", ");
        text_json_string(to, json_string(layer, "node"));
        text_print(to, ", \"primitive\": \"%s\", \"type\": \"%s\"}", json_string(layer, "primitive"),
                   json_string(layer, "type"));
    }
    text_print(to, "]");
}

void build_print_json(const build_job *job, text *to) {
    text_print(to, "\"engine\": ");
    text_json_string(to, job->target);
    text_print(to, ", \"size_bytes\": %lld, \"seconds\": %.3f", (long long)path_size_bytes(job->target), job->seconds);
    if (!job->description)
        return;
    print_layers(to, layers_of(job->description));
    const json *measured = json_get(job->description, "measured");
    if (measured->is_null)
        return;
    text_print(to, ", \"error\": %g, \"precision\": \"%s\", \"trials\": %s", json_number(measured, "error"),
               json_string(measured, "precision"), json_string(measured, "builds"));
    print_names(to, "kept_half", json_get(measured, "kept_half"));
    print_names(to, "kept_fp32", json_get(measured, "kept"));
}
