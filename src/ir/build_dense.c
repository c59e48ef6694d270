/* Builders of the primitives that take dense tensors: those with kernels of their own, and calls. */
#include "ir/call.h"
#include "ir/intern.h"

node *ir_random(graph *g, node *state, const random_attributes *how, shape of) {
    attributes kept;
    attributes_clear(&kept)->random.normal = how->normal;
    kept.random.stream = how->stream;
    return graph_intern_checked(g, &(node_form){PRIMITIVE_RANDOM, INGOT_FLOAT32, &of, &state, 1, &kept});
}

node *ir_suppress(graph *g, node *const *inputs, const suppress_attributes *how) {
    if (!inputs[SUPPRESS_SCORES])
        return NULL;
    const int64_t *sizes = inputs[SUPPRESS_SCORES]->shape.dims;
    if (sizes[2] * sizes[3] > INT32_MAX)
        return graph_fail(g, INGOT_UNSUPPORTED, "an image has more boxes than the limit of %d", INT32_MAX);
    shape of = how->packed ? SHAPE(1 + sizes[0] * sizes[1] * how->most) : SHAPE(sizes[0] * sizes[1], how->most);
    attributes kept;
    attributes_clear(&kept)->suppress.packed = how->packed;
    kept.suppress.has_floor = how->has_floor;
    kept.suppress.inclusive = how->inclusive;
    kept.suppress.across_labels = how->across_labels;
    kept.suppress.background = how->background;
    kept.suppress.most = how->most;
    return graph_intern_checked(g,
                                &(node_form){PRIMITIVE_SUPPRESS, INGOT_INT64, &of, inputs, SUPPRESS_OPERANDS, &kept});
}

node *ir_roi_align(graph *g, node *const *inputs, const roi_align_attributes *how, int64_t down, int64_t across) {
    if (!inputs[0] || !inputs[1] || !graph_check_float(g, inputs[0], "RoiAlign"))
        return NULL;
    shape of = SHAPE(inputs[1]->shape.dims[0], down, across, inputs[0]->shape.dims[3]);
    attributes kept;
    attributes_clear(&kept)->roi_align.samples = how->samples;
    kept.roi_align.takes_max = how->takes_max;
    kept.roi_align.least_size = how->least_size;
    return graph_intern_checked(g, &(node_form){PRIMITIVE_ROI_ALIGN, inputs[0]->type, &of, inputs, 3, &kept});
}

node *ir_low_rank_update(graph *g, node *matrix, node *left, node *right, node *scale, dtype type) {
    if (!matrix)
        return NULL;
    node *inputs[] = {matrix, left, right, scale};
    return graph_intern_checked(
        g, &(node_form){PRIMITIVE_LOW_RANK_UPDATE, type, &matrix->shape, inputs, COUNT_OF(inputs)});
}

node *ir_fourier(graph *g, node *x, bool inverse, int64_t terms) {
    attributes kept;
    attributes_clear(&kept)->fourier.inverse = inverse;
    return x ? graph_intern_unary(g, PRIMITIVE_FOURIER, x, &SHAPE(x->shape.dims[0], terms, 2), &kept) : NULL;
}

node *ir_recurrent(graph *g, node *const *inputs, int count, const recurrent_attributes *how) {
    if (!inputs[RECURRENT_SUMS] || !inputs[RECURRENT_H])
        return NULL;
    const int64_t *state = inputs[RECURRENT_H]->shape.dims;
    shape of = SHAPE(inputs[RECURRENT_SUMS]->shape.dims[0] + 2, state[0], state[1], state[2]);
    attributes kept;
    attributes_clear(&kept)->recurrent.cell = how->cell;
    kept.recurrent.reversed = how->reversed;
    return graph_intern_checked(g, &(node_form){PRIMITIVE_RECURRENT, INGOT_FLOAT32, &of, inputs, count, &kept});
}

static node *make_call(graph *g, const callee *to, const call_result *first, node *const *inputs, int count) {
    attributes kept;
    if (!(attributes_clear(&kept)->callee = arena_copy(&g->arena, to, sizeof *to)))
        return graph_out_of_memory(g);
    primitive_id id = to->custom ? PRIMITIVE_CUSTOM : PRIMITIVE_LOOP;
    return graph_intern_checked(g, &(node_form){id, first->type, &first->shape, inputs, count, &kept, &to->identity});
}

bool ir_call(graph *g, const callee *to, node *const *inputs, int count, node **results) {
    node *call = NULL;
    for (int i = 0; i < to->result_count && graph_check_shape(g, &to->results[i].shape); i++) {
        const call_result *of = &to->results[i];
        attributes how;
        attributes_clear(&how)->result.index = i;
        if (!shape_elements(&of->shape))
            results[i] = ir_constant(g, of->type, of->shape, "");
        else if (!call)
            results[i] = call = make_call(g, to, of, inputs, count);
        else
            results[i] = graph_intern(g, &(node_form){PRIMITIVE_RESULT, of->type, &of->shape, &call, 1, &how});
    }
    return !graph_is_halted(g);
}
