#include "terminal/report.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "paths.h"
#include "terminal/console.h"

/* cli/terminal/profile.html, embedded by the build. */
extern const char profile_page[];

int report_shape(const json *dims) {
    int width = dims->count ? 0 : printf("%s", dims->is_null ? "any shape" : "scalar");
    JSON_EACH (dim, dims)
        width += printf("%s%s", dim == dims->first ? "" : "x", dim->number < 0 ? "?" : dim->string);
    return width;
}

const char *report_step_kind(const json *step) {
    return *json_string(step, "primitive") ? json_string(step, "primitive") : json_string(step, "kind");
}

const char *report_step_precision(const json *step) {
    const json *operand = json_get(step, "inputs")->first;
    bool is_product = operand && !strcmp(json_string(step, "kind"), "product");
    return json_string(is_product ? operand : json_get(step, "output"), "dtype");
}

void report_step_nodes(const json *step, size_t limit) {
    const json *nodes = json_get(step, "nodes");
    size_t shown = 0;
    for (const json *name = nodes->first; name && shown < limit; name = name->next)
        console_print("%s%s", shown++ ? ", " : "", name->string);
    if (shown < nodes->count)
        console_print(" and %zu more", nodes->count - shown);
}

/* Prints the count at the first layer of each type. */
static void count_type(const json *layers, const json *layer) {
    const char *type = json_string(layer, "type");
    size_t count = 0;
    JSON_EACH (other, layers)
        if (!strcmp(json_string(other, "type"), type) && !count++ && other != layer)
            return;
    console_print("%s %zu in %s", layer == layers->first ? "" : ",", count, type);
}

void report_layers(const json *layers) {
    if (!layers->count)
        return;
    console_print("Layers:");
    JSON_EACH (layer, layers)
        count_type(layers, layer);
    console_print("\n");
    JSON_EACH (layer, layers)
        console_print("  %-9s %-10s %s\n", json_string(layer, "type"), json_string(layer, "primitive"),
                      json_string(layer, "node"));
}

typedef struct row {
    const json *step;
    size_t number;
    double time_us;
} row;

static int slowest_first(const void *first, const void *second) {
    const row *a = first, *b = second;
    return a->time_us != b->time_us ? (a->time_us < b->time_us ? 1 : -1) : a->number > b->number ? 1 : -1;
}

static void print_roofline(const json *profile, const row *r) {
    double peak_flops = json_number(profile, "peak_flops"), peak_bytes = json_number(profile, "peak_bytes_per_s");
    if (peak_flops <= 0 || peak_bytes <= 0 || r->time_us <= 0) {
        console_print("%13s", "-");
        return;
    }
    double compute_s = json_number(r->step, "flops") / (peak_flops * json_number(r->step, "peak_factor")),
           memory_s = json_number(r->step, "bytes") / peak_bytes;
    console_print("%4.0f%% %-7s", 1e8 * fmax(compute_s, memory_s) / r->time_us,
                  compute_s > memory_s ? "compute" : "memory");
}

status report_profile(arena *memory, const char *source) {
    const json *profile;
    TRY(json_parse(memory, source, &profile));
    const json *steps = json_get(profile, "steps");
    row *rows = ARENA_NEW(memory, row, steps->count);
    TRY_ALLOC(rows);
    size_t count = 0;
    double total_us = 0;
    JSON_EACH (step, steps) {
        rows[count] = (row){step, count, json_number(step, "time_us")};
        total_us += rows[count++].time_us;
    }
    qsort(rows, count, sizeof *rows, slowest_first);
    console_print("\n%zu kernels take %.3f ms on %s, each timed alone\n", count, total_us / 1e3,
                  json_string(profile, "device"));
    console_print("%4s %10s %6s %9s %8s  %-13s %-9s %-20s %s\n", "#", "us", "share", "GFLOP/s", "GB/s", "of roofline",
                  "kind", "tactic", "nodes");
    for (const row *r = rows; r < rows + count; r++) {
        double time_ns = fmax(r->time_us * 1e3, 1);
        console_print("%4zu %10.1f %5.1f%% %9.0f %8.1f  ", r->number, r->time_us,
                      100 * r->time_us / fmax(total_us, 1e-3), json_number(r->step, "flops") / time_ns,
                      json_number(r->step, "bytes") / time_ns);
        print_roofline(profile, r);
        console_print(" %-9s %-20s ", report_step_kind(r->step), json_string(r->step, "tactic"));
        report_step_nodes(r->step, 2);
        console_print("\n");
    }
    return NULL;
}

status report_page(const char *data, const char *path) {
    static const char marker[] = "PROFILE_JSON";
    const char *at = strstr(profile_page, marker);
    text page = {.allocator = &system_allocator};
    text_append(&page, profile_page, (size_t)(at - profile_page));
    text_print(&page, "%s%s", data, at + strlen(marker)); /* text_json_string has escaped every '<'. */
    return path_write_text(path, &page);
}
