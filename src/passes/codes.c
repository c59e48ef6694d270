#include "passes/codes.h"

#include <math.h>

#include "passes/match.h"

/* A walk back through moves branches at concatenations, so it is given this many nodes to share out. */
enum { MOVES_MAX = 256, PARTS_MAX = 32, ANY_AXIS = -1, NOT_MOVED = -2 };

static node *saturate(const rewriting *r, node *x) {
    graph *g = r->g;
    if (r->options->target.quantizes_in_steps)
        return ir_saturate(g, x, r->options->eight_bits);
    return ir_quantize(g, x, ir_float(g, INGOT_FLOAT32, 1), ir_float(g, INGOT_FLOAT32, 0), r->options->eight_bits);
}

node *codes_source(graph *g, node *x) {
    while (match_float_cast(x))
        x = x->inputs[0];
    return ir_cast(g, x, INGOT_FLOAT32);
}

static node *divide_and_saturate(const rewriting *r, node *x, node *scale) {
    graph *g = r->g;
    node *reciprocal = ir_binary(g, OP_DIV, ir_float(g, INGOT_FLOAT32, 1), scale);
    return saturate(r, ir_binary(g, OP_MUL, codes_source(g, x), reciprocal));
}

coded codes_by_largest(const rewriting *r, node *x, axis_set axes) {
    graph *g = r->g;
    if (!x)
        return (coded){0};
    node *largest = ir_reduce(g, ir_unary(g, OP_ABS, codes_source(g, x)), axes, REDUCE_MAX);
    node *scale = ir_with(g, OP_DIV, ir_with(g, OP_MAX, largest, ROW_MAGNITUDE_MIN),
                          dtype_row_of(r->options->eight_bits)->highest);
    return (coded){divide_and_saturate(r, x, scale), scale};
}

static int axis_before_reshape(const node *n, int axis) {
    const shape *operand = &n->inputs[0]->shape;
    int64_t after[RANK_MAX], before[RANK_MAX];
    shape_dense_strides(&n->shape, after);
    shape_dense_strides(operand, before);
    for (int i = 0; i < operand->rank; i++)
        if (before[i] == after[axis] && operand->dims[i] == n->shape.dims[axis])
            return i;
    return NOT_MOVED;
}

/* If `n` only moves values and leaves this axis whole, or joins parts along it: the operands' axis that it is. */
static int axis_before_move(const node *n, int axis, int moves_left) {
    if (n->fixed || moves_left < n->input_count || n->input_count > PARTS_MAX)
        return NOT_MOVED;
    switch (n->op->id) {
    case PRIMITIVE_ELEMENTWISE: return match_float_cast(n) ? axis : NOT_MOVED;
    case PRIMITIVE_CONCAT: return axis;
    case PRIMITIVE_TRANSPOSE: return axis == ANY_AXIS ? axis : n->attributes->transpose.permutation[axis];
    case PRIMITIVE_RESHAPE: return axis == ANY_AXIS ? axis : axis_before_reshape(n, axis);
    case PRIMITIVE_PAD:
    case PRIMITIVE_SLICE:
    case PRIMITIVE_BROADCAST: break;
    default: return NOT_MOVED;
    }
    if (node_is(n, PRIMITIVE_PAD) && !node_equals(n->inputs[1], 0))
        return NOT_MOVED;
    const int whole = axis == ANY_AXIS ? n->shape.rank - 1 : axis;
    if (node_is(n, PRIMITIVE_SLICE) && n->attributes->slice.step[whole] != 1)
        return NOT_MOVED;
    return n->shape.dims[whole] == n->inputs[0]->shape.dims[whole] ? axis : NOT_MOVED;
}

static int moved_inputs(const node *n) {
    return node_is(n, PRIMITIVE_CONCAT) ? n->input_count : 1;
}

static bool joins_along(const node *n, int axis) {
    return node_is(n, PRIMITIVE_CONCAT) && n->attributes->concat.axis == axis;
}

/* One of these is set. */
typedef struct scaling {
    node *rows;
    const float *channels;
} scaling;

static node *quantize_here(const rewriting *r, node *x, int axis, scaling by) {
    node *scale = by.rows ? by.rows : codes_scale_vector(r->g, by.channels, x->shape.dims[axis], axis, x->shape.rank);
    return divide_and_saturate(r, x, scale);
}

static node *quantize_early(const rewriting *r, node *x, int axis, scaling by, int moves_left) {
    const int before = axis_before_move(x, axis, moves_left);
    const bool rows_differ = by.rows && by.rows->shape.rank;
    if (before == NOT_MOVED || (rows_differ && !match_float_cast(x) && !joins_along(x, x->shape.rank - 1)))
        return quantize_here(r, x, axis, by);
    node *parts[PARTS_MAX] = {NULL, ir_integer(r->g, r->options->eight_bits, 0)};
    for (int i = 0; i < moved_inputs(x); i++) {
        if (!(parts[i] = quantize_early(r, x->inputs[i], before, by, (moves_left - 1) / moved_inputs(x))))
            return NULL;
        by.channels = by.channels && joins_along(x, axis) ? by.channels + parts[i]->shape.dims[axis] : by.channels;
    }
    return match_float_cast(x) ? parts[0] : ir_rebuild(r->g, x, parts);
}

coded codes_by_row(const rewriting *r, node *x, node *scales) {
    return (coded){scales ? quantize_early(r, x, ANY_AXIS, (scaling){.rows = scales}, MOVES_MAX) : NULL, scales};
}

node *codes_by_channel(const rewriting *r, node *x, int axis, const float *scales) {
    return quantize_early(r, x, axis, (scaling){.channels = scales}, MOVES_MAX);
}

typedef struct agreement {
    table *agreed;
    arena *memory;
    bool *raised;
} agreement;

static status agree_here(const agreement *a, const node *x, int axis, float *scales) {
    const digest key = digest_add(x->digest, axis);
    float *held = table_get(a->agreed, key);
    if (!held)
        TRY_ALLOC((held = ARENA_NEW(a->memory, float, x->shape.dims[axis])) && table_put(a->agreed, key, held));
    for (int64_t i = 0; i < x->shape.dims[axis]; i++) {
        *a->raised |= held[i] != scales[i];
        held[i] = scales[i] = fmaxf(held[i], scales[i]);
    }
    return NULL;
}

static status agree_early(const agreement *a, const node *x, int axis, float *scales, int moves_left) {
    const int before = axis_before_move(x, axis, moves_left);
    if (before == NOT_MOVED)
        return x->fixed ? NULL : agree_here(a, x, axis, scales);
    for (int i = 0; i < moved_inputs(x); i++) {
        TRY(agree_early(a, x->inputs[i], before, scales, (moves_left - 1) / moved_inputs(x)));
        scales += joins_along(x, axis) ? x->inputs[i]->shape.dims[axis] : 0;
    }
    return NULL;
}

status codes_agree(table *agreed, arena *memory, const node *x, int axis, float *scales, bool *raised) {
    return agree_early(&(agreement){agreed, memory, raised}, x, axis, scales, MOVES_MAX);
}

node *codes_scale_vector(graph *g, const float *scales, int64_t count, int axis, int rank) {
    int64_t equal = 1;
    while (equal < count && scales[equal] == scales[0])
        equal++;
    if (equal == count)
        return ir_float(g, INGOT_FLOAT32, scales[0]);
    shape along = {rank};
    for (int i = 0; i < rank; i++)
        along.dims[i] = i == axis ? count : 1;
    return ir_constant(g, INGOT_FLOAT32, along, scales);
}
