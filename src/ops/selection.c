/* Operators whose output's size depends on the data. Each breaks the graph on a count, and leaves the rest to the
 * device.
 */
#include "base/arith.h"
#include "ops/state.h"

/* Unique sorts once for each element of a slice. */
enum { UNIQUE_SLICE_MAX = 4096 };

/* How many of a vector's flags are set. `kept` (may be NULL) is costly, and so is carried into the next subplan. */
static int64_t count_set(lowering *l, node *flags, node *kept) {
    value carried[] = {{flags}, {kept}};
    held_values held = {carried, COUNT_OF(carried), l->state->held};
    l->state->held = &held;
    tensor count;
    bool known = op_values(l, ir_reduce(l->g, ir_cast(l->g, flags, INGOT_INT64), axis_bit(0), REDUCE_SUM), &count);
    l->state->held = held.outer;
    return known ? scalar_load(count.type, count.data, 0).i : 0;
}

static node *running_count(graph *g, node *flags) {
    return ir_scan(g, ir_cast(g, flags, INGOT_INT64), 0, REDUCE_SUM);
}

/* The positions of the set flags, in order. The others are moved to the end, so that no two writes collide. */
static node *set_positions(lowering *l, node *flags, node *kept) {
    graph *g = l->g;
    int64_t count = count_set(l, flags, kept);
    if (!op_ok(l) || !count || count == node_elements(flags))
        return ir_iota(g, count);
    node *all = ir_iota(g, node_elements(flags));
    node *from_end = op_sub(l, ir_integer(g, INGOT_INT64, node_elements(flags) - 1), all); /* serves every count */
    node *shifts = ir_where(g, flags, ir_integer(g, INGOT_INT64, -1), from_end);
    node *places = ir_binary(g, OP_ADD, running_count(g, flags), shifts);
    node *moved = ir_scatter(g, ir_filled(g, INGOT_INT64, flags->shape, 0), places, all, 0, REDUCE_REPLACE);
    return ir_slice_axis(g, moved, 0, 0, count, 1);
}

/* The coordinate on one axis of each flat position in a shape. */
static node *coordinates(graph *g, node *positions, const shape *of, int axis) {
    node *outer = build_with_integer(g, OP_DIV, positions, shape_product(of, axis + 1, of->rank));
    return axis ? build_with_integer(g, OP_FMOD, outer, of->dims[axis]) : outer;
}

static node *lower_non_zero(lowering *l) {
    graph *g = l->g;
    shape of = l->inputs[0]->shape;
    node *positions = set_positions(l, build_flat(g, ir_cast(g, l->inputs[0], INGOT_BOOL)), NULL), *rows[RANK_MAX];
    if (!positions || !of.rank)
        return positions ? ir_filled(g, INGOT_INT64, SHAPE(0, node_elements(positions)), 0) : NULL;
    for (int axis = 0; axis < of.rank; axis++)
        rows[axis] = ir_unsqueeze(g, coordinates(g, positions, &of, axis), 0);
    return ir_concat(g, rows, of.rank, 0);
}

/* The first input, flattened if the node names no axis. */
static node *input_along_axis(lowering *l, int *axis) {
    bool has_axis = op_attribute(l, "axis", ONNX_INT);
    *axis = has_axis ? op_axis(l, op_int(l, "axis", 0), l->inputs[0]->shape.rank) : 0;
    return !op_ok(l) ? NULL : has_axis ? l->inputs[0] : build_flat(l->g, l->inputs[0]);
}

static node *lower_compress(lowering *l) {
    int axis;
    node *x = input_along_axis(l, &axis), *flags = build_flat(l->g, ir_cast(l->g, l->inputs[1], INGOT_BOOL));
    return ir_take(l->g, x, set_positions(l, flags, NULL), axis);
}

/* The stable order of a matrix's rows, by their first column, then their second, and so on. */
static node *sort_rows(lowering *l, node *rows) {
    node *order = ir_iota(l->g, rows->shape.dims[0]);
    for (int64_t column = rows->shape.dims[1]; column--;) {
        node *keys = ir_take(l->g, op_select(l, rows, 1, column), order, 0);
        order = ir_take(l->g, order, ir_sort(l->g, keys, 0, false), 0);
    }
    return order;
}

/* Whether each row differs from the one before. */
static node *starts_run(lowering *l, node *rows) {
    graph *g = l->g;
    if (!rows || !node_elements(rows))
        return rows ? ir_with(g, OP_EQUAL, ir_iota(g, rows->shape.dims[0]), 0) : NULL;
    int64_t pairs = rows->shape.dims[0] - 1;
    node *same = ir_binary(g, OP_EQUAL, ir_slice_axis(g, rows, 0, 0, pairs, 1), ir_slice_axis(g, rows, 0, 1, pairs, 1));
    node *differences = ir_reduce(g, ir_cast(g, ir_unary(g, OP_NOT, same), INGOT_INT64), axis_bit(1), REDUCE_SUM);
    return op_pad_axis(l, build_flat(g, ir_cast(g, differences, INGOT_BOOL)), 0, 1, 0, 1);
}

static node *lower_unique(lowering *l) {
    graph *g = l->g;
    int axis;
    node *x = input_along_axis(l, &axis), *moved = ir_move_axis(g, x, axis, 0);
    if (!moved)
        return NULL;
    int64_t count = moved->shape.dims[0], width = shape_product(&moved->shape, 1, moved->shape.rank);
    if (width > UNIQUE_SLICE_MAX)
        return op_unsupported(l, "its slices are over the limit of %d elements", UNIQUE_SLICE_MAX);
    node *rows = ir_reshape(g, moved, SHAPE(count, width)), *order = rows ? sort_rows(l, rows) : NULL;
    node *flags = starts_run(l, ir_take(g, rows, order, 0)), *starts = set_positions(l, flags, order);
    node *firsts = ir_take(g, order, starts, 0);
    node *ends = op_pad_axis(l, starts, 0, -1, 1, (double)count), *counts = op_sub(l, ends, starts);
    node *groups = build_with_integer(g, OP_SUB, running_count(g, flags), 1);
    node *inverse = ir_scatter(g, ir_filled(g, INGOT_INT64, SHAPE(count), 0), order, groups, 0, REDUCE_REPLACE);
    if (!op_int(l, "sorted", 1)) {
        node *by_appearance = ir_sort(g, firsts, 0, false);
        firsts = ir_take(g, firsts, by_appearance, 0);
        counts = ir_take(g, counts, by_appearance, 0);
        inverse = ir_take(g, ir_sort(g, by_appearance, 0, false), inverse, 0);
    }
    op_output(l, 1, firsts);
    op_output(l, 2, inverse);
    op_output(l, 3, counts);
    return ir_take(g, x, firsts, axis);
}

static const operator_row rows[] = {
    {"Compress", lower_compress, 2},
    {"NonZero", lower_non_zero, 1},
    {"Unique", lower_unique, 1, .note = "Along an axis, slices of at most 4,096 elements"},
};

DEFINE_FAMILY(selection_operators, rows);
