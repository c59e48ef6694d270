/* Recognises sliding windows in a gather whose constant indices are evenly spaced in two directions, as `unfold`
 * exports. Windows are views, so the gathers along each axis, and the moves round them, become one step. */
#include "passes/rewrite.h"

enum { INDICES_MAX = 1 << 16 };

/* Indices in rows of `columns`: start + row * down + column * across. */
typedef struct index_grid {
    int64_t start, columns, down, across;
} index_grid;

static int64_t index_at(const tensor *indices, int64_t at) {
    return scalar_load(indices->type, indices->data, at).i;
}

static bool find_grid(const tensor *indices, int64_t size, index_grid *out) {
    int64_t count = shape_elements(&indices->shape);
    for (int64_t i = 0; i < count; i++)
        if (index_at(indices, i) < 0 || index_at(indices, i) >= size)
            return false;
    *out = (index_grid){index_at(indices, 0), 2, .across = index_at(indices, 1) - index_at(indices, 0)};
    while (out->columns < count && index_at(indices, out->columns) == out->start + out->columns * out->across)
        out->columns++;
    if (out->columns == count || count % out->columns)
        return false;
    out->down = index_at(indices, out->columns) - out->start;
    for (int64_t i = 0; i < count; i++)
        if (index_at(indices, i) != out->start + i / out->columns * out->down + i % out->columns * out->across)
            return false;
    return out->down > 0 && out->across > 0;
}

static node *recognise_windows(rewriting *r, node *gather) {
    if (!node_is(gather, PRIMITIVE_GATHER) || gather->fixed)
        return NULL;
    graph *g = r->g;
    int axis = gather->attributes->gather.axis, rank = gather->shape.rank;
    node *data = gather->inputs[0], *indices = node_unbroadcast(gather->inputs[1]);
    int64_t count = node_elements(indices);
    if (!indices->constant || count != indices->shape.dims[axis] || count < 4 || count > INDICES_MAX ||
        rank == RANK_MAX)
        return NULL;
    tensor values;
    index_grid grid;
    status failure = graph_evaluate(g, indices, &values);
    if (failure && ingot_status_code(failure) == INGOT_OUT_OF_MEMORY)
        return graph_fail_with(g, failure);
    bool is_grid = !failure && find_grid(&values, data->shape.dims[axis], &grid);
    ingot_status_destroy(failure);
    if (!is_grid)
        return NULL;
    data = ir_slice_axis(g, data, axis, grid.start, index_at(&values, count - 1) + 1 - grid.start, 1);
    node *windows = ir_window(g, data, axis, grid.columns, grid.down, grid.across);
    return ir_reshape(g, ir_move_axis(g, windows, rank, axis + 1), gather->shape);
}

const rewrite_pass recognise_windows_pass = {.rule = recognise_windows};
