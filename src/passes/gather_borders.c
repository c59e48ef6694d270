/* Turns replicate, reflect or circular padding on three axes into one gather, as its parts are too many accesses for
 * one step. A large tensor is left to the planner, which adds the borders round it where it lies. */
#include "passes/rewrite.h"

enum { BORDERED_AXES = 3 };

/* For each position along the concatenation's axis, the one of `inside` that it holds. */
static node *border_sources(graph *g, const node *concat, const node *inside) {
    int axis = concat->attributes->concat.axis;
    node *positions = ir_iota(g, inside->shape.dims[axis]), *parts[BORDERED_PARTS_MAX];
    for (int i = 0; i < concat->input_count; i++) {
        const node *slice = node_unbroadcast(concat->inputs[i]);
        parts[i] = concat->inputs[i] == inside
                       ? positions
                       : ir_slice_axis(g, positions, 0, slice->attributes->slice.start[axis], slice->shape.dims[axis],
                                       slice->attributes->slice.step[axis]);
        parts[i] = ir_broadcast(g, parts[i], SHAPE(concat->inputs[i]->shape.dims[axis]));
    }
    return ir_concat(g, parts, concat->input_count, 0);
}

/* Padding adds the borders from the outermost axis in. */
static node *as_one_gather(graph *g, node *padded) {
    int first = padded->shape.rank - BORDERED_AXES;
    node *x = padded, *places = ir_integer(g, INGOT_INT64, 0);
    int64_t stride = 1;
    for (int axis = padded->shape.rank - 1; axis >= first; axis--) {
        node *inside = node_bordered(x);
        if (!inside || x->attributes->concat.axis != axis)
            return NULL;
        shape along = SHAPE(1, 1, 1);
        along.dims[axis - first] = x->shape.dims[axis];
        node *sources = ir_reshape(g, border_sources(g, x, inside), along);
        places = ir_binary(g, OP_ADD, places, ir_binary(g, OP_MUL, sources, ir_integer(g, INGOT_INT64, stride)));
        stride *= inside->shape.dims[axis];
        x = inside;
    }
    shape joined = x->shape;
    joined.rank = first + 1;
    joined.dims[first] = stride;
    return ir_take(g, ir_reshape(g, x, joined), places, first);
}

static node *gather_borders(rewriting *r, node *n) {
    bool is_small = node_elements(n) < r->options->target.borders_in_place_min;
    return is_small && n->shape.rank > BORDERED_AXES && node_bordered(n) ? as_one_gather(r->g, n) : NULL;
}

const rewrite_pass gather_borders_pass = {.rule = gather_borders};
