#include "ops/assignment.h"

#include "base/arith.h"
#include "ops/algebra.h"
#include "ops/indices.h"

/* Of one coordinate's values. Computed ones are read again at each new shape. */
enum { COMPUTED_VALUES_MAX = 1 << 16, STORED_VALUES_MAX = 1 << 22 };

/* A coordinate that moves evenly along one axis of the indices, or along none if the count is 1. */
typedef struct run {
    int64_t start, step, count;
    int index_axis;
} run;

static bool read_run(const tensor *values, int64_t size, run *out) {
    int64_t total = shape_elements(&values->shape), stride = 1;
    *out = (run){scalar_load(values->type, values->data, 0).i, 1, 1, -1};
    for (int axis = 0; axis < values->shape.rank && out->start >= 0; axis++) {
        int64_t apart = shape_product(&values->shape, axis + 1, values->shape.rank), count = values->shape.dims[axis];
        int64_t next = count > 1 ? scalar_load(values->type, values->data, apart).i : out->start;
        if (next > out->start) {
            *out = (run){out->start, next - out->start, count, axis};
            stride = apart;
        }
    }
    if (out->start < 0 || out->start >= size || (size - 1 - out->start) / out->step < out->count - 1)
        return false;
    for (int64_t i = 0; i < total; i++)
        if (scalar_load(values->type, values->data, i).i != out->start + i / stride % out->count * out->step)
            return false;
    return true;
}

static bool find_run(graph *g, node *indices, int coordinate, int64_t size, run *out) {
    node *column = node_unbroadcast(ir_slice_axis(g, indices, indices->shape.rank - 1, coordinate, 1, 1));
    if (!column ||
        node_elements(column) > (node_is(indices, PRIMITIVE_CONSTANT) ? STORED_VALUES_MAX : COMPUTED_VALUES_MAX))
        return false;
    tensor values;
    status failure = graph_evaluate(g, column, &values);
    bool found = !failure && read_run(&values, size, out);
    ingot_status_destroy(failure);
    return found;
}

/* x with one axis spread over the run's positions among `size`, and zeros between. */
static node *spread(lowering *l, node *x, int axis, const run *at, int64_t size) {
    int64_t first = at->start / at->step, phase = at->start % at->step, periods = ceil_div(size, at->step);
    x = op_pad_axis(l, x, axis, first, periods - first - at->count, 0);
    if (at->step == 1)
        return x;
    x = op_pad_axis(l, ir_unsqueeze(l->g, x, axis + 1), axis + 1, phase, at->step - 1 - phase, 0);
    return ir_slice_axis(l->g, op_merge_axes(l, x, axis, 2), axis, 0, size, 1);
}

/* What shows through where nothing is written. If an earlier assignment wrote all of that, as when even and odd
 * elements are filled in turn, its own data is never seen. */
static node *left_showing(graph *g, node *data, node *written) {
    if (!written || !node_applies(data, OP_WHERE) || !data->inputs[0]->constant)
        return data;
    node *either = ir_binary(g, OP_OR, written, data->inputs[0]);
    if (!either || node_elements(node_unbroadcast(either)) > COMPUTED_VALUES_MAX)
        return data;
    tensor values;
    status failure = graph_evaluate(g, node_unbroadcast(either), &values);
    bool covers = !failure && !memchr(values.data, 0, (size_t)shape_elements(&values.shape));
    ingot_status_destroy(failure);
    return covers ? data->inputs[1] : data;
}

node *op_assign_slice(lowering *l, node *data, node *indices, node *updates) {
    if (!indices->constant || indices->type != INGOT_INT64 || !node_elements(indices) || !node_elements(updates) ||
        data->shape.rank == RANK_MAX)
        return NULL;
    int depth = (int)indices->shape.dims[indices->shape.rank - 1], latest = -1;
    run runs[RANK_MAX];
    shape block = data->shape;
    for (int axis = 0; axis < depth; axis++) {
        run *at = &runs[axis];
        if (!find_run(l->g, indices, axis, data->shape.dims[axis], at) || (at->count > 1 && at->index_axis <= latest))
            return NULL;
        latest = at->count > 1 ? at->index_axis : latest;
        block.dims[axis] = at->count;
    }
    if (shape_elements(&block) != node_elements(updates))
        return NULL;
    node *placed = ir_reshape(l->g, updates, block), *written = ir_integer(l->g, INGOT_BOOL, 1);
    for (int axis = 0; axis < depth; axis++) {
        node *all = ir_filled(l->g, INGOT_BOOL, shape_along(block.rank, axis, runs[axis].count), 1);
        written = ir_binary(l->g, OP_AND, written, spread(l, all, axis, &runs[axis], data->shape.dims[axis]));
        placed = spread(l, placed, axis, &runs[axis], data->shape.dims[axis]);
    }
    return ir_where(l->g, written, placed, left_showing(l->g, data, written));
}
