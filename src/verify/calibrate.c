/* ingot_options_calibrate: measures the inputs of layers on samples, with nothing quantised. */
#include <float.h>
#include <math.h>

#include "backends/target.h"
#include "ir/build.h"
#include "passes/layers.h"
#include "runtime/ranges.h"
#include "runtime/report.h"
#include "verify/probe.h"

typedef struct calibration {
    ingot_options *options;
    subject subject;
    pass_options passes; /* that shape the graph as the engine's will */
} calibration;

static bool keeps_nothing(UNUSED void *user, UNUSED const char *origin) {
    return false;
}

/* A GPU that is absent or only imitated leaves the work to the CPU. */
static bool runs_elsewhere(const ingot_options *options) {
    return options->architecture || options->device == DEVICE_REFERENCE;
}

static status build_with(calibration *c, ingot_options *own, const model_file *model) {
    TRY(ingot_options_set(own, "keep-half", "*"));
    if (runs_elsewhere(c->options))
        TRY(ingot_options_set(own, "device", "cpu"));
    TRY(model_file_build(model, own, &c->subject.engine));
    c->passes = c->subject.engine->runtime.pass_options;
    c->passes.eight_bits = INGOT_DTYPE_NONE;
    c->passes.keeps_half = keeps_nothing;
    if (runs_elsewhere(c->options))
        c->passes.target = target_cuda(c->options->architecture ? c->options->architecture : ARCHITECTURE_DEFAULT);
    return ingot_context_create(c->subject.engine, &c->subject.context);
}

/* int8's steps are even, so clipping a few large values can cost less than coarser steps cost all the others. This is
 * about the clip with the least squared error, in tenths of the largest magnitude and down to half of it. Lowering a
 * clip c saves error while the mean excess over c is under c / (12 * 127^2). */
static node *best_clip(graph *g, node *magnitudes, node *largest, axis_set axes) {
    node *shares = ir_binary(g, OP_DIV, magnitudes, ir_with(g, OP_MAX, largest, FLT_MIN));
    node *kept = ir_float(g, INGOT_FLOAT32, 1);
    for (int tenths = 9; tenths >= 5; tenths--) {
        const double between = (tenths + 0.5) / 10;
        node *excess = ir_reduce(g, ir_with(g, OP_MAX, ir_with(g, OP_SUB, shares, between), 0), axes, REDUCE_MEAN);
        node *pays = ir_with(g, OP_LESS, excess, between / (12 * 127 * 127));
        kept = ir_where(g, pays, ir_float(g, INGOT_FLOAT32, tenths / 10.0), kept);
    }
    return ir_binary(g, OP_MUL, largest, kept);
}

static node *range_of(graph *g, const node *layer, dtype codes) {
    const axis_set all = (1u << layer->shape.rank) - 1;
    const axis_set axes = dtype_is_float(codes) ? all : all & ~(1u << layer_channel_axis(layer));
    node *magnitudes = ir_unary(g, OP_ABS, ir_cast(g, layer->inputs[0], INGOT_FLOAT32));
    node *largest = ir_reduce(g, magnitudes, axes, REDUCE_MAX);
    return dtype_is_float(codes) ? largest : best_clip(g, magnitudes, largest, axes);
}

/* The layers that would use a range, and for each the value that is its range. */
static status list_ranges(const calibration *c, const probe *p, node_list *layers, node ***ranges) {
    graph *g = p->g;
    layer_kind *kinds;
    TRY(passes_run(g, p->roots, p->root_count, &c->passes));
    node_list order;
    TRY(graph_order(g, p->roots, p->root_count, &g->arena, &order));
    TRY(layers_classify(g, &order, &c->passes, &g->arena, &kinds));
    *layers = (node_list){order.items, 0};
    TRY_ALLOC(*ranges = ARENA_NEW(&g->arena, node *, order.count));
    for (size_t i = 0; i < order.count; i++) {
        node *n = order.items[i];
        if ((kinds[n->id] != LAYER_LINEAR && kinds[n->id] != LAYER_CONV) || !n->origin)
            continue;
        (*ranges)[layers->count] = range_of(g, n, c->options->eight_bits);
        layers->items[layers->count++] = n;
    }
    return graph_take_status(g);
}

static status keep_range(const calibration *c, const char *origin, const node *range, const void *address) {
    tensor found = tensor_dense(INGOT_FLOAT32, &range->shape, NULL);
    TRY(probe_download(c->subject.context, address, &found));
    for (int64_t i = 0; i < node_elements(range); i++)
        if (!isfinite(((const float *)found.data)[i]))
            return status_make(INGOT_INVALID_ARGUMENT,
                               "the input of node '%s' holds NaN or infinity; give inputs that the model is meant for, "
                               "or if fp16 overflows, end the precision in +bf16",
                               origin);
    return ranges_widen(c->options, origin, found.data, node_elements(range));
}

static status measure(const calibration *c, const probe *p) {
    node_list layers;
    node **ranges;
    TRY(list_ranges(c, p, &layers, &ranges));
    placed_plan computed = {0};
    status failure = layers.count ? probe_compute(p, ranges, layers.count, &computed) : NULL;
    for (size_t i = 0; i < layers.count && !failure; i++)
        failure = keep_range(c, layers.items[i]->origin, ranges[i], computed.outputs[i]);
    placed_plan_release(&computed);
    return failure;
}

static status take_sample(const calibration *c, const ingot_sample *sample) {
    arena memory = {.allocator = c->options->arena.allocator};
    tensor *outputs;
    probe p = {0};
    status failure = subject_run(&c->subject, sample, &memory, &outputs);
    if (!failure) {
        failure = probe_open(&c->subject, &p);
        failure = failure ? failure : measure(c, &p);
        failure = sample->name ? status_annotate(failure, "%s", sample->name) : failure;
    }
    probe_close(&p);
    arena_release(&memory);
    return failure;
}

static status report_ranges(const ingot_options *options, char **json) {
    text to = {&system_allocator};
    text_print(&to, "{");
    report_settings(&to, options, "ranges", "range");
    text_print(&to, "}");
    return report_finish(&to, NULL, json);
}

status ingot_options_calibrate(ingot_options *options, const void *bytes, size_t size, const char *path,
                               const ingot_sample *samples, size_t sample_count, char **json) {
    if (json)
        *json = NULL;
    if (!options || (!bytes && !path))
        return status_make(INGOT_INVALID_ARGUMENT, "calibrating needs options and a model");
    if (!options->eight_bits)
        return status_make(INGOT_INVALID_ARGUMENT, "samples calibrate the precisions fp8 and int8, not %s",
                           precision_name(options));
    TRY(samples_check(samples, sample_count, 0));
    calibration c = {options};
    ingot_options *own = NULL;
    status failure = subject_options(options, "arch", &own);
    failure = failure ? failure : build_with(&c, own, &(model_file){bytes, size, path});
    ingot_options_destroy(own);
    for (size_t i = 0; i < sample_count && !failure; i++) {
        failure = report_progress(&options->reporter, "calibrating", i, sample_count);
        failure = failure ? failure : take_sample(&c, &samples[i]);
    }
    subject_close(&c.subject);
    return failure || !json ? failure : report_ranges(options, json);
}
