#include "engine/layer_types.h"

#include "engine/dry_run.h"
#include "passes/layers.h"

static const char *short_name(dtype type) {
    return type == INGOT_FLOAT8E4M3FN ? "fp8"
           : type == INGOT_FLOAT16    ? "fp16"
           : type == INGOT_BFLOAT16   ? "bf16"
           : type == INGOT_FLOAT32    ? "fp32"
                                      : ingot_dtype_name(type);
}

static layer_type type_of(const node *product) {
    if (node_is(product, PRIMITIVE_ATTENTION) && product->attributes->attention.eight_bits)
        return (layer_type){NULL, product->op->name, "int8+fp8", true};
    const bool quantized = node_is_quantized_product(product);
    return (layer_type){NULL, product->op->name, short_name(quantized ? product->inputs[0]->type : product->operand),
                        quantized};
}

status layer_types_add(layer_types *to, const node_list *order) {
    for (size_t i = 0; i < order->count; i++) {
        const node *n = order->items[i];
        if (!(n->op->traits & PRIMITIVE_IS_PRODUCT) || n->fixed || !n->origin)
            continue;
        const digest key = digest_string(n->origin);
        if (table_get(&to->listed, key))
            continue;
        layer_type found = type_of(n);
        TRY_ALLOC(found.node = arena_string(to->memory, n->origin, strlen(n->origin)));
        TRY_ALLOC(table_put(&to->listed, key, to) && LIST_PUSH(to->memory, &to->all, found));
    }
    return NULL;
}

void layer_types_print(const layer_types *types, text *to) {
    text_print(to, "[");
    for (size_t i = 0; i < types->all.count; i++) {
        const layer_type *layer = &types->all.items[i];
        text_print(to, "%s{\"node\":", i ? "," : "");
        text_json_string(to, layer->node);
        text_print(to, ",\"primitive\":\"%s\",\"type\":\"%s\"}", layer->primitive, layer->type);
    }
    text_print(to, "]");
}

void layer_types_release(layer_types *types) {
    table_release(&types->listed);
}

status layer_types_describe(const runtime *r, text *to) {
    dry_run run = {0};
    status failure = r->options->eight_bits ? dry_run_make(r, r->model, &r->signature, &run) : NULL;
    layer_types types = {run.g ? &run.g->arena : NULL, {r->allocator}};
    failure = failure ? failure : layer_types_add(&types, &run.order);
    layer_types_print(&types, to);
    layer_types_release(&types);
    dry_run_release(&run);
    return failure;
}

/* A convolution that still qualifies after the passes had no range. */
static status find_unsampled(const dry_run *run, const char **first) {
    layer_kind *kinds;
    TRY(layers_classify(run->g, &run->order, &run->passes, &run->g->arena, &kinds));
    for (size_t i = 0; i < run->order.count && !*first; i++)
        if (kinds[run->order.items[i]->id] == LAYER_CONV)
            *first = run->order.items[i]->origin;
    return NULL;
}

/* With no shape, all that is known is whether the model has convolutions and the options have ranges. */
static bool may_lack_samples(const runtime *r) {
    const onnx_graph *g = &r->model->graph;
    for (size_t i = 0; i < g->order_count && !r->options->ranges.count; i++)
        if (!strcmp(g->order[i]->op_type, "Conv") && !options_keep_half(r->options, g->order[i]->name))
            return true;
    return false;
}

static status notice_unsampled(const runtime *r, const char *wider) {
    dry_run run;
    const char *first = NULL;
    status failure = dry_run_make(r, r->model, &r->signature, &run);
    failure = failure ? failure : find_unsampled(&run, &first);
    if (!failure && (run.order.count ? first != NULL : may_lack_samples(r)))
        report(&r->options->reporter, INGOT_LOG_NOTICE,
               "convolutions%s%s%s stay in %s for lack of samples; for %s, give some with -i, samples= or a calibrator",
               first ? " such as '" : "", first ? first : "", first ? "'" : "", wider,
               short_name(r->options->eight_bits));
    dry_run_release(&run);
    return failure;
}

status layer_types_notice(const runtime *r) {
    const ingot_options *options = r->options;
    const target *to = &r->device->target;
    if (!options->eight_bits || !options->reporter.log)
        return NULL;
    const dtype asked = precision_type(options->precision, to, INGOT_FLOAT32);
    const char *wider = to->product_types & DTYPE_BIT(asked) ? "16 bits" : "fp32";
    if (to->quantized_types & DTYPE_BIT(options->eight_bits))
        return notice_unsampled(r, wider);
    report(&options->reporter, INGOT_LOG_NOTICE,
           "this device (%s) has no fast path for %s, so the engine runs in %s; it has one for int8", r->device->name,
           short_name(options->eight_bits), wider);
    return NULL;
}
