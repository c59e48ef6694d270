/* The cuDNN tactic for convolutions. "fused=1" gives the library the whole epilogue; with "fused=0" a kernel of ours
 * runs it. "dense=1" shows the library only tensors without gaps and symmetric padding, through copies in the
 * workspace: not all of its fast engines take anything else. */
#include <stdio.h>

#include "backends/cuda/generic/map.h"
#include "backends/cuda/library/cudnn.h"
#include "base/arith.h"
#include "plan/step.h"

enum { ENGINES = 5 };

typedef struct convolution {
    const step *step;
    int order[RANK_MAX];
    view x, weights, result;
    conv_attributes how;
    library_epilogue epilogue;
    bool copies_x, copies_weights, writes_output;
} convolution;

/* Channels-last, with the strides of axes of size 1 as the library expects them. False if axes are out of order. */
static bool tidy(view *v, const int *order) {
    int64_t extent = 1;
    for (int k = v->shape.rank - 1; k >= 0; k--) {
        int axis = order[k];
        if (v->shape.dims[axis] == 1)
            v->strides[axis] = extent;
        if (v->strides[axis] < extent || (axis == 1 && v->strides[axis] != 1))
            return false;
        extent = v->strides[axis] * v->shape.dims[axis];
    }
    return true;
}

static bool usable(const convolution *c, view *v, bool dense) {
    return v->type == c->step->operands[0].type && tidy(v, c->order) && (!dense || view_is_dense(v, c->order));
}

static bool pads_evenly(const step *s) {
    const conv_attributes *how = &s->attributes.conv;
    return !memcmp(how->pads_before, how->pads_after, (size_t)(s->result.rank - 2) * sizeof *how->pads_after);
}

/* Tensors that need a copy are described as dense, at the start of the workspace. */
static bool arrange(const step *s, bool fused, bool dense, convolution *c) {
    *c = (convolution){s, .x = s->operands[0], .weights = s->operands[1], .epilogue = NO_EPILOGUE};
    library_epilogue *e = &c->epilogue;
    channels_last_order(s->result.rank, c->order);
    c->copies_x = !usable(c, &c->x, dense) || (dense && !pads_evenly(s));
    c->copies_weights = !usable(c, &c->weights, true);
    c->writes_output = epilogue_output(s, &c->result) && usable(c, &c->result, dense);
    for (int axis = 0; axis < s->result.rank - 2; axis++) {
        const conv_attributes *how = &s->attributes.conv;
        int64_t before = how->pads_before[axis], after = how->pads_after[axis];
        c->how.strides[axis] = how->strides[axis];
        c->how.dilations[axis] = how->dilations[axis];
        c->how.pads_before[axis] = c->copies_x ? min_i64(before, after) : before;
        c->how.pads_after[axis] = c->copies_x ? min_i64(before, after) : after;
        c->x.shape.dims[axis + 2] += c->copies_x ? abs_i64(before - after) : 0;
    }
    dtype type = c->x.type;
    c->x = c->copies_x ? view_dense(s->workspace, type, &c->x.shape, c->order) : c->x;
    c->weights = c->copies_weights ? view_dense(s->workspace, type, &s->operands[1].shape, c->order) : c->weights;
    c->result = c->writes_output ? c->result : view_dense(s->workspace, type, &s->result, c->order);
    if (!fused)
        return true;
    return c->writes_output && epilogue_match(s, 1, e) && e->has_bias && e->scale == 1 &&
           e->activation != ACTIVATION_GELU_TANH &&
           (!e->has_residual || (usable(c, &e->residual, dense) &&
                                 !memcmp(e->residual.strides, c->result.strides, sizeof c->result.strides)));
}

/* The library has no convolution over one axis: that gets a second, of size 1. */
static cudnn_tensor image_tensor(const view *v) {
    cudnn_tensor t = cudnn_tensor_of(v);
    if (v->shape.rank == 3) {
        t.dims[3] = t.dims[2];
        t.strides[3] = t.strides[2];
        t.dims[2] = 1;
        t.strides[2] = t.dims[3] * t.strides[3];
    }
    return t;
}

static cudnn_problem problem_of(const convolution *c) {
    const library_epilogue *e = &c->epilogue;
    cudnn_problem p = {.rank = max_i64(c->x.shape.rank, 4),
                       .allows_tf32 = c->step->allows_tf32,
                       .relu = e->activation == ACTIVATION_RELU,
                       .tensors = {image_tensor(&c->x), image_tensor(&c->weights), image_tensor(&c->result)},
                       .conv = c->how};
    if (c->x.shape.rank == 3)
        p.conv = (conv_attributes){
            {1, c->how.strides[0]}, {1, c->how.dilations[0]}, {0, c->how.pads_before[0]}, {0, c->how.pads_after[0]}};
    if (e->has_bias) {
        shape channels = {c->x.shape.rank, {1, c->result.shape.dims[1], 1, 1, 1}};
        view bias = view_dense(0, c->x.type, &channels, c->order);
        p.tensors[CONV_BIAS] = image_tensor(&bias);
    }
    if (e->has_residual)
        p.tensors[CONV_RESIDUAL] = image_tensor(&e->residual);
    return p;
}

static bool accepts(const preparation *with, const step *s) {
    return s->kind == STEP_PRODUCT && s->op->id == PRIMITIVE_CONV && s->operands[0].type != INGOT_FLOAT64 &&
           !step_is_quantized(s) && cudnn_available(with->device, 0);
}

static bool differs_when_dense(const step *s) {
    convolution as_is, dense;
    arrange(s, false, false, &as_is);
    arrange(s, false, true, &dense);
    return as_is.copies_x != dense.copies_x || as_is.writes_output != dense.writes_output;
}

/* First the library's own choice for each arrangement, then its runners-up. */
static void propose(const preparation *with, const step *s, candidates *out) {
    if (!accepts(with, s))
        return;
    int arrangements = differs_when_dense(s) ? 4 : 2;
    for (int i = 0; i < 2 * arrangements; i++) {
        bool fused = i % 2 == 0, dense = i % arrangements < 2;
        convolution c;
        char prefix[32];
        if (!arrange(s, fused, dense, &c))
            continue;
        snprintf(prefix, sizeof prefix, "fused=%d dense=%d", fused, dense);
        cudnn_problem problem = problem_of(&c);
        if (i < arrangements)
            candidates_add(out, "%s", prefix);
        else
            cudnn_propose(with, &problem, prefix, ENGINES, out);
    }
}

static void reserve(sequence *to, view *v, const int *order) {
    *v = sequence_reserve_view(to, v->type, &v->shape, order);
}

static status build(sequence *to, const step *s, const char *config) {
    bool fused = config_setting(config, "fused", 0);
    convolution c;
    if (!accepts(to->with, s) || !arrange(s, fused, config_setting(config, "dense", 0), &c))
        return unsuited("not a convolution that cuDNN takes in this form");
    if (fused)
        TRY(sequence_compile_fallback(to, s, "fused=0 dense=1", build));
    if (c.copies_x) {
        int64_t before[RANK_MAX] = {0};
        for (int axis = 2; axis < s->result.rank; axis++)
            before[axis] = s->attributes.conv.pads_before[axis - 2] - c.how.pads_before[axis - 2];
        reserve(to, &c.x, c.order);
        TRY(map_append_pad(to, &s->operands[0], before, &c.x));
    }
    if (c.copies_weights) {
        reserve(to, &c.weights, c.order);
        TRY(map_append_copy(to, &s->operands[1], &c.weights));
    }
    if (!c.writes_output)
        reserve(to, &c.result, c.order);
    cudnn_operands operands = {{location_of(&c.x), location_of(&c.weights), location_of(&c.result)}};
    if (c.epilogue.has_residual)
        operands.at[CONV_RESIDUAL] = location_of(&c.epilogue.residual);
    if (c.epilogue.has_bias)
        TRY(library_bias_prepare(to, &c.epilogue.bias, 1, c.x.type, &operands.bias));
    cudnn_problem problem = problem_of(&c);
    TRY(cudnn_append(to, &problem, &operands, config));
    return fused ? map_append_watch(to, s) : epilogue_append(to, s, &c.result);
}

SEQUENCE_TACTIC(cudnn_conv, "cudnn.conv", propose, build);
