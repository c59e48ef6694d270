/* Brings a product's operands to the types and layouts that plan.h promises its tactics. */
#include "base/arith.h"
#include "plan/planner.h"
#include "plan/step.h"

typedef struct operand_needs {
    dtype type;
    int innermost;
    int other_innermost; /* an axis that may have stride 1 instead, or NO_AXIS */
    int batch_rank;      /* this many leading axes may have any stride, zero included */
    bool is_weights;     /* if it is a constant */
} operand_needs;

static bool suits_along(const planner *p, const view *v, const operand_needs *needs, int innermost) {
    int64_t run = v->shape.dims[innermost];
    int64_t alignment = max_i64(p->options->target.product_alignment_bytes / dtype_size(v->type), 1);
    alignment = run % alignment ? 1 : alignment;
    if (v->type != needs->type || (run > 1 && v->strides[innermost] != 1) || v->offset % alignment)
        return false;
    for (int axis = 0; axis < v->shape.rank; axis++)
        if (axis != innermost && v->shape.dims[axis] > 1 &&
            (v->strides[axis] < (axis < needs->batch_rank ? 0 : run) || v->strides[axis] % alignment))
            return false;
    return true;
}

/* The axis along which the view can serve, or NO_AXIS. */
static int suitable_axis(const planner *p, const view *v, const operand_needs *needs) {
    if (!v)
        return NO_AXIS;
    if (suits_along(p, v, needs, needs->innermost))
        return needs->innermost;
    bool other = needs->other_innermost != NO_AXIS && suits_along(p, v, needs, needs->other_innermost);
    return other ? needs->other_innermost : NO_AXIS;
}

/* Libraries check the strides of axes of size 1 too, so these get the strides that they would have if dense. */
static void tidy_strides(view *v, int innermost) {
    int64_t extent = v->shape.dims[innermost];
    v->strides[innermost] = 1;
    for (int axis = v->shape.rank - 1; axis >= 0; axis--) {
        if (axis != innermost && v->shape.dims[axis] == 1)
            v->strides[axis] = extent;
        extent = max_i64(extent, v->strides[axis] * v->shape.dims[axis]);
    }
}

static bool is_kept_constant(const planner *p, const node *n) {
    return n->constant && !p->recipe && !facts_of(p, n)->transient;
}

static dtype operand_type(const node *product, int index) {
    return node_is_quantized_product(product) ? product->inputs[index]->type : product->operand;
}

/* The operands from `first` on, with whatever strides they have. */
static status other_operands(planner *p, node *product, int first, step *s) {
    for (int i = first; i < product->input_count; i++) {
        view *found;
        TRY(planner_materialise(p, product->inputs[i], &found));
        s->operands[i] = *found;
    }
    return NULL;
}

static status lay_out(planner *p, node *n, const operand_needs *needs, view **out) {
    int order[RANK_MAX];
    order_by_keys(n->shape.rank, (int64_t[RANK_MAX]){0}, order);
    order_move_last(n->shape.rank, order, needs->innermost);
    if (is_kept_constant(p, n))
        return planner_constant(p, n, needs->type, order, out);
    TRY(planner_allocate(p, needs->type, &n->shape, order, out));
    facts_of(p, n)->copy = *out;
    return planner_write(p, n, *out);
}

static bool repeats_only_batches(const node *n, int batch_rank) {
    return node_is(n, PRIMITIVE_BROADCAST) && !memcmp(n->shape.dims + batch_rank, n->inputs[0]->shape.dims + batch_rank,
                                                      (size_t)(n->shape.rank - batch_rank) * sizeof *n->shape.dims);
}

static status find_operand(planner *p, node *n, const operand_needs *needs, view *out) {
    if (repeats_only_batches(n, needs->batch_rank)) {
        view once;
        TRY(find_operand(p, n->inputs[0], needs, &once));
        view_through(n, &once, out);
        return NULL;
    }
    view *found = NULL;
    bool constant = is_kept_constant(p, n);
    if (!constant || !p->options->target.lays_out_weights)
        TRY(planner_find(p, n, &found));
    if (constant && needs->is_weights && found && found->type == needs->type) {
        *out = *found;
        return NULL;
    }
    if (suitable_axis(p, found, needs) == NO_AXIS)
        found = facts_of(p, n)->copy;
    int innermost = suitable_axis(p, found, needs);
    if (innermost == NO_AXIS) {
        TRY(lay_out(p, n, needs, &found));
        innermost = needs->innermost;
    }
    *out = *found;
    tidy_strides(out, innermost);
    return NULL;
}

static void keep_axes(const node *product, const int *order, product_axes *axes) {
    view natural = view_dense(0, product->type, &product->shape, order);
    for (int axis = 0; axis < product->shape.rank; axis++) {
        axes->axis[axis] = axis;
        axes->scale[axis] = 1;
        axes->natural_strides[axis] = natural.strides[axis];
    }
}

static status conv_operands(planner *p, node *conv, step *s, product_axes *axes) {
    /* Tactics that pack filters themselves take borrowed ones as they lie too. */
    view *filters = NULL;
    if (!p->options->target.lays_out_weights && node_is_borrowed(conv->inputs[1]) && !node_is_quantized_product(conv))
        TRY(planner_find(p, conv->inputs[1], &filters));
    const bool filters_stay = filters && filters->type == conv->operand && view_is_dense(filters, NULL);
    if (filters_stay)
        s->operands[1] = *filters;
    for (int i = 0; i < 2 - filters_stay; i++)
        TRY(find_operand(p, conv->inputs[i], &(operand_needs){operand_type(conv, i), 1, NO_AXIS, 0, i == 1},
                         &s->operands[i]));
    int order[RANK_MAX];
    order_by_keys(conv->shape.rank, (int64_t[RANK_MAX]){0}, order);
    order_move_last(conv->shape.rank, order, 1);
    keep_axes(conv, order, axes);
    return other_operands(p, conv, 2, s);
}

static status packed_operands(planner *p, node *matmul, step *s, product_axes *axes) {
    TRY(find_operand(p, matmul->inputs[0], &(operand_needs){matmul->operand, 1, NO_AXIS}, &s->operands[0]));
    keep_axes(matmul, NULL, axes);
    return other_operands(p, matmul, 1, s);
}

/* A kept bias or mask is laid out with its keys together, whatever order it was made in. */
static status added_operands(planner *p, node *attention, step *s) {
    for (int i = ATTENTION_BIAS; i < attention->input_count; i++) {
        node *n = attention->inputs[i], *once = node_unbroadcast(n);
        view *found;
        if (is_kept_constant(p, once) && p->options->target.lays_out_weights)
            TRY(planner_constant(p, once, once->storage, NULL, &found));
        else
            TRY(planner_materialise(p, once, &found));
        s->operands[i] = *found;
        if (once != n)
            view_through(n, found, &s->operands[i]);
    }
    return NULL;
}

static status attention_operands(planner *p, node *attention, step *s, product_axes *axes) {
    for (int i = 0; i < 3; i++)
        TRY(find_operand(p, attention->inputs[i], &(operand_needs){attention->operand, 3, NO_AXIS, 2, false},
                         &s->operands[i]));
    TRY(added_operands(p, attention, s));
    int order[RANK_MAX];
    order_by_keys(4, s->operands[0].strides, order);
    order_move_last(4, order, 3);
    keep_axes(attention, order, axes);
    return NULL;
}

/* Makes axis `joined` of the step from a set of the node's axes, in a's memory order. False if they are not evenly
 * spaced in both operands. */
static bool join_axes(const view *a, const view *b, axis_set set, int joined, step *s, product_axes *axes) {
    int order[RANK_MAX];
    int64_t size = 1, a_stride = 0, b_stride = 0;
    order_by_keys(a->shape.rank, a->strides, order);
    for (int i = a->shape.rank - 1; i >= 0; i--) {
        int axis = order[i];
        if (!(set >> axis & 1))
            continue;
        axes->axis[axis] = joined;
        axes->scale[axis] = size;
        if (a->shape.dims[axis] == 1)
            continue;
        if (size == 1) {
            a_stride = a->strides[axis];
            b_stride = b->strides[axis];
        }
        if (a->strides[axis] != a_stride * size || (joined == 0 && b->strides[axis] != b_stride * size))
            return false;
        size *= a->shape.dims[axis];
    }
    s->result.dims[joined] = s->operands[0].shape.dims[joined] = size;
    s->operands[0].strides[joined] = size > 1 || joined == 0 ? a_stride : a->strides[a->shape.rank - 2];
    if (joined == 0) {
        s->operands[1].shape.dims[0] = size;
        s->operands[1].strides[0] = b_stride;
    }
    return true;
}

static view last_two_axes(const view *of) {
    int rows = of->shape.rank - 2;
    return (view){.buffer = of->buffer,
                  .type = of->type,
                  .shape = SHAPE(1, of->shape.dims[rows], of->shape.dims[rows + 1]),
                  .offset = of->offset,
                  .strides = {0, of->strides[rows], of->strides[rows + 1]}};
}

/* Batch axes along which b repeats become more rows where a's strides allow: one large product beats many small. */
static bool to_three_axes(const view *a, const view *b, step *s, product_axes *axes) {
    int rows = a->shape.rank - 2, columns = rows + 1;
    axis_set batches = (1u << rows) - 1, repeated = 0;
    for (int axis = 0; axis < rows; axis++)
        repeated |= (axis_set)(b->strides[axis] == 0 && a->strides[axis] != 0 && a->strides[columns] == 1) << axis;
    s->operands[0] = last_two_axes(a);
    s->operands[1] = last_two_axes(b);
    s->result = SHAPE(1, 1, b->shape.dims[columns]);
    axes->axis[columns] = 2;
    axes->scale[columns] = 1;
    return (join_axes(a, b, repeated | 1u << rows, 1, s, axes) && s->operands[0].strides[1] >= a->shape.dims[columns] &&
            join_axes(a, b, batches & ~repeated, 0, s, axes)) ||
           (join_axes(a, b, 1u << rows, 1, s, axes) && join_axes(a, b, batches, 0, s, axes));
}

static status matmul_operands(planner *p, node *matmul, step *s, product_axes *axes) {
    int rows = matmul->shape.rank - 2;
    /* Tensor cores transpose no 8-bit operand. */
    const bool turns = !node_is_quantized_product(matmul) || !p->options->target.symmetric_products;
    const operand_needs needs[] = {{operand_type(matmul, 0), rows + 1, turns ? rows : NO_AXIS, rows, false},
                                   {operand_type(matmul, 1), rows, turns ? rows + 1 : NO_AXIS, rows, true}};
    view found[2];
    for (int i = 0; i < 2; i++)
        TRY(find_operand(p, matmul->inputs[i], &needs[i], &found[i]));
    /* Batch axes that do not join are copied to where they do: first a's, then b's too. */
    for (int i = 0; !to_three_axes(&found[0], &found[1], s, axes); i++) {
        view *dense;
        if (i == 0 && view_is_dense(&found[0], NULL))
            continue;
        TRY(lay_out(p, matmul->inputs[i], &needs[i], &dense));
        found[i] = *dense;
        tidy_strides(&found[i], needs[i].innermost);
    }
    int64_t strides[RANK_MAX];
    shape_dense_strides(&s->result, strides);
    for (int axis = 0; axis < matmul->shape.rank; axis++)
        axes->natural_strides[axis] = strides[axes->axis[axis]] * axes->scale[axis];
    return other_operands(p, matmul, 2, s);
}

status planner_product_operands(planner *p, node *product, step *s, product_axes *axes) {
    s->operand_count = product->input_count;
    s->result = product->shape;
    s->borrows_weights = !node_is(product, PRIMITIVE_ATTENTION) && is_changing_weights(product->inputs[1]);
    s->borrows_weights |= node_is_quantized_product(product) && facts_of(p, product->inputs[1])->transient;
    TRY_ALLOC(s->operands = ARENA_NEW(&p->plan->arena, view, product->input_count));
    return (node_is(product, PRIMITIVE_CONV)            ? conv_operands
            : node_is(product, PRIMITIVE_MATMUL)        ? matmul_operands
            : node_is(product, PRIMITIVE_PACKED_MATMUL) ? packed_operands
                                                        : attention_operands)(p, product, s, axes);
}
