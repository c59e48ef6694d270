/* Follows the weights of each quantised product in a dry run back to the initializers. Only moves may lie between, and
 * they must leave each filter or column a whole slice of one initializer. */
#include "engine/codings.h"

#include "engine/dry_run.h"
#include "ops/lower.h"
#include "passes/match.h"

/* A summed axis is a CHANNEL only if the weights are scaled along it. */
typedef enum role { ROLE_COLUMN, ROLE_SUMMED, ROLE_CHANNEL } role;

/* What each axis of a value is to the product that reads it. */
typedef struct reading {
    role roles[RANK_MAX];
    const node *channel_scales;
} reading;

typedef struct weight {
    weight_coding coding;
    bool is_read_otherwise;
    const node *channel_scales;
} weight;

typedef struct finder {
    const dry_run *run;
    weight **weights; /* by node id: of the value that an initializer is lowered to, under its casts */
    bool *is_needed;  /* by node id: by something other than a quantised product's codes and statistics */
} finder;

/* Whether the reshape keeps apart the axes of different roles. */
static bool roles_before_reshape(const node *n, const role *after, role *before) {
    const shape *from = &n->inputs[0]->shape, *to = &n->shape;
    int64_t left = 1;
    role current = ROLE_SUMMED;
    for (int axis = 0, next = 0; axis < from->rank; axis++) {
        while (left % from->dims[axis] && next < to->rank) {
            if (to->dims[next] > 1 && left > 1 && after[next] != current)
                return false;
            current = to->dims[next] > 1 ? after[next] : current;
            left *= to->dims[next++];
        }
        before[axis] = current;
        left /= from->dims[axis];
    }
    return true;
}

/* Whether `n` only moves values, and if so the roles of its operands' axes. */
static bool roles_before(const node *n, const role *after, role *before) {
    memcpy(before, after, RANK_MAX * sizeof *before);
    switch (n->op->id) {
    case PRIMITIVE_ELEMENTWISE: return match_float_cast(n);
    case PRIMITIVE_RESHAPE: return roles_before_reshape(n, after, before);
    case PRIMITIVE_CONCAT: return after[n->attributes->concat.axis] == ROLE_COLUMN;
    case PRIMITIVE_TRANSPOSE:
        for (int axis = 0; axis < n->shape.rank; axis++)
            before[n->attributes->transpose.permutation[axis]] = after[axis];
        return true;
    case PRIMITIVE_PAD:
        for (int axis = 0; axis < n->shape.rank; axis++)
            if (n->attributes->pad.before[axis] || n->shape.dims[axis] < n->inputs[0]->shape.dims[axis])
                return false;
        return node_equals(n->inputs[1], 0);
    default: return false;
    }
}

/* The one axis longer than 1 that has this role, or -1. */
static int only_axis(const node *n, const reading *how, role wanted) {
    int found = -1, count = 0;
    for (int axis = 0; axis < n->shape.rank; axis++)
        if (how->roles[axis] == wanted && n->shape.dims[axis] > 1 && !count++)
            found = axis;
    return count == 1 ? found : -1;
}

static bool note_reading(weight *w, const node *n, const reading *how, int channel_axis) {
    const weight_coding found = {true, only_axis(n, how, ROLE_COLUMN), NULL, channel_axis};
    if (found.scale_axis < 0 ||
        (w->coding.applies && (w->coding.scale_axis != found.scale_axis || w->coding.channel_axis != channel_axis ||
                               w->channel_scales != how->channel_scales)))
        return false;
    w->coding = found;
    w->channel_scales = how->channel_scales;
    return true;
}

/* Whether codes for each initializer under `n` would give the product the codes that it has. */
static bool follow(const finder *f, const node *n, const reading *how) {
    const int channel_axis = only_axis(n, how, ROLE_CHANNEL);
    if (!node_elements(n))
        return false;
    if (how->channel_scales && (channel_axis < 0 || n->shape.dims[channel_axis] != node_elements(how->channel_scales)))
        return false;
    if (f->weights[n->id])
        return note_reading(f->weights[n->id], n, how, channel_axis);
    reading before = *how;
    bool suits = roles_before(n, how->roles, before.roles);
    for (int i = 0; suits && i < (node_is(n, PRIMITIVE_CONCAT) ? n->input_count : 1); i++)
        suits = follow(f, n->inputs[i], &before);
    return suits;
}

/* The shapes matched here are those that passes/quantize_layers.c builds. */
static bool follow_codes(const finder *f, const node *product) {
    const node *codes = node_unbroadcast(product->inputs[1]);
    if (!node_applies(codes, OP_SATURATE) && !node_applies(codes, OP_QUANTIZE))
        return false;
    const node *divided = codes->inputs[0];
    if (!node_applies(divided, OP_MUL) || !node_applies(node_unbroadcast(divided->inputs[1]), OP_DIV))
        return false;
    const node *weights = divided->inputs[0];
    const bool convolves = node_is(product, PRIMITIVE_CONV);
    const int rank = weights->shape.rank, channel_axis = convolves ? 1 : rank - 2;
    reading how = {0};
    for (int axis = 0; axis < rank; axis++)
        how.roles[axis] = axis == (convolves ? 0 : rank - 1) ? ROLE_COLUMN : ROLE_SUMMED;
    if (f->weights[weights->id] || !node_applies(weights, OP_MUL))
        return follow(f, weights, &how);
    how.channel_scales = node_unbroadcast(weights->inputs[1]);
    how.roles[channel_axis] = ROLE_CHANNEL;
    return node_is(how.channel_scales, PRIMITIVE_CONSTANT) &&
           how.channel_scales->shape.dims[channel_axis] == node_elements(how.channel_scales) &&
           follow(f, weights->inputs[0], &how);
}

/* Only products read these initializers in the model, so a reduction of one is a scale or a bound of the pass's own. */
static void find_readers(const finder *f) {
    const dry_run *run = f->run;
    for (size_t i = 0; i < run->root_count; i++)
        f->is_needed[run->roots[i]->id] = true;
    for (size_t i = run->order.count; i-- > 0;) {
        const node *n = run->order.items[i];
        if (!f->is_needed[n->id] || (n->constant && node_is(n, PRIMITIVE_REDUCE)))
            continue;
        if (f->weights[n->id])
            f->weights[n->id]->is_read_otherwise = true;
        const bool has_codes = node_is_quantized_product(n) && follow_codes(f, n);
        for (int k = 0; k < n->input_count; k++)
            f->is_needed[n->inputs[k]->id] |= k != 1 || !has_codes;
    }
}

static status index_weights(finder *f, const onnx_model *model, weight *weights) {
    graph *g = f->run->g;
    const size_t count = model->graph.initializer_count;
    bool *of_products = ARENA_NEW(&g->arena, bool, count);
    node **lowered = ARENA_NEW(&g->arena, node *, count);
    TRY_ALLOC(of_products && lowered);
    TRY(lower_find_product_weights(model, g->arena.allocator, f->run->passes.keeps_fp32, f->run->passes.user,
                                   of_products));
    for (size_t i = 0; i < count; i++)
        lowered[i] = of_products[i] ? lower_tensor(g, &model->graph.initializers[i]) : NULL;
    TRY(graph_take_status(g));
    f->weights = ARENA_NEW(&g->arena, weight *, g->node_count);
    TRY_ALLOC(f->weights && (f->is_needed = ARENA_NEW(&g->arena, bool, g->node_count)));
    for (size_t i = 0; i < count; i++) {
        while (lowered[i] && match_float_cast(lowered[i]))
            lowered[i] = lowered[i]->inputs[0];
        if (lowered[i])
            f->weights[lowered[i]->id] = &weights[i];
    }
    return NULL;
}

static status find(const dry_run *run, const onnx_model *model, arena *memory, weight_coding *out) {
    finder f = {run};
    weight *weights = ARENA_NEW(&run->g->arena, weight, model->graph.initializer_count);
    TRY_ALLOC(weights);
    TRY(index_weights(&f, model, weights));
    find_readers(&f);
    for (size_t i = 0; i < model->graph.initializer_count; i++) {
        const node *scales = weights[i].channel_scales;
        /* Rounding a scaled weight back to bf16 can move it by a whole int8 code. */
        if (weights[i].is_read_otherwise || (scales && model->graph.initializers[i].type == INGOT_BFLOAT16))
            continue;
        out[i] = weights[i].coding;
        if (scales)
            TRY_ALLOC(out[i].channel_scales = arena_copy(memory, scales->attributes->constant.bytes,
                                                         (size_t)node_elements(scales) * sizeof(float)));
    }
    return NULL;
}

status codings_find(const runtime *r, const onnx_model *model, arena *memory, const weight_coding **out) {
    const ingot_options *options = r->options;
    *out = NULL;
    if (!(r->device->target.quantized_types & DTYPE_BIT(options->eight_bits)) || options->is_trial ||
        options->refittable || options->borrowed.count)
        return NULL;
    signature ports;
    TRY(signature_create(model, options, memory, &ports));
    weight_coding *found = ARENA_NEW(memory, weight_coding, model->graph.initializer_count);
    TRY_ALLOC(*out = found);
    dry_run run;
    status failure = dry_run_make(r, model, &ports, &run);
    if (!failure && run.order.count)
        failure = find(&run, model, memory, found);
    dry_run_release(&run);
    return failure;
}
