/* Moves the rolls and partitions of window attention to where they cost no pass over memory, as a step cannot store its
 * rows rolled. Those between a norm and a product go before the norm, which reads through them. Those between a product
 * and a residual sum go before the product, as a crop of a value whose borders wrap round. */
#include "passes/match.h"

enum { MOVES_MAX = 12, AFFINE_MAX = 6, COLUMN_MULTIPLE = 8 };

static int64_t columns_of(const node *n) {
    return n->shape.rank ? n->shape.dims[n->shape.rank - 1] : 1;
}

/* Whether `n` is a run of `source` along the axis, from `start` on. */
static bool is_run_of(const node *n, const node *source, int axis, int64_t start) {
    bool matches = node_is(n, PRIMITIVE_SLICE) && n->inputs[0] == source;
    for (int i = 0; matches && i < n->shape.rank; i++)
        matches = n->attributes->slice.step[i] == 1 && n->attributes->slice.start[i] == (i == axis ? start : 0);
    return matches;
}

/* Where a roll's result starts in its source. */
static int64_t cut_of(const node *roll) {
    return roll->inputs[1]->shape.dims[roll->attributes->concat.axis];
}

/* What `n` rolls along an axis before the last, or NULL. */
static node *rolled(const node *n) {
    if (!node_is(n, PRIMITIVE_CONCAT) || n->input_count != 2 || !node_is(n->inputs[0], PRIMITIVE_SLICE))
        return NULL;
    node *source = n->inputs[0]->inputs[0];
    int axis = n->attributes->concat.axis;
    bool matches = axis < n->shape.rank - 1 && shape_equal(&source->shape, &n->shape) &&
                   is_run_of(n->inputs[0], source, axis, cut_of(n)) && is_run_of(n->inputs[1], source, axis, 0);
    return matches ? source : NULL;
}

/* The value whose whole rows `n` puts in another order, shape or float type, or NULL. */
static node *moved_from(const node *n) {
    int last = n->shape.rank - 1;
    if (match_float_cast(n) ||
        (node_is(n, PRIMITIVE_RESHAPE) && last >= 0 && columns_of(n) == columns_of(n->inputs[0])) ||
        (node_is(n, PRIMITIVE_TRANSPOSE) && n->attributes->transpose.permutation[last] == last))
        return n->inputs[0];
    return rolled(n);
}

static node *roll_head(graph *g, const node *roll, node *x) {
    return ir_slice_axis(g, x, roll->attributes->concat.axis, 0, cut_of(roll), 1);
}

static node *roll_tail(graph *g, const node *roll, node *x) {
    int axis = roll->attributes->concat.axis;
    return ir_slice_axis(g, x, axis, cut_of(roll), roll->shape.dims[axis] - cut_of(roll), 1);
}

/* The moves that lead from `source` to `n`, made of `x` instead, whose rows may have another length.
 * A cast among them is left to the caller. */
static node *move_likewise(graph *g, const node *n, const node *source, node *x) {
    node *before = n == source ? x : move_likewise(g, moved_from(n), source, x);
    if (n == source || !before || match_float_cast(n))
        return before;
    if (rolled(n))
        return ir_rebuild(g, n, (node *[]){roll_tail(g, n, before), roll_head(g, n, before)});
    shape to = n->shape;
    to.dims[to.rank - 1] = columns_of(x);
    return node_is(n, PRIMITIVE_RESHAPE) ? ir_reshape(g, before, to) : ir_rebuild(g, n, &before);
}

typedef struct moves {
    node *source, *last_roll;
    bool transposes, is_shared; /* the latter: something else reads the source, or a value on the way */
} moves;

static moves moves_to(const rewriting *r, node *n) {
    moves found = {n};
    for (int i = 0, casts = 0; i < MOVES_MAX && moved_from(found.source); i++) {
        node *move = found.source;
        if (match_float_cast(move) && casts++) /* one, as autocast puts before a product or a sum, can be made last */
            break;
        found.source = moved_from(move);
        found.is_shared |= rewrite_is_shared(r, found.source) && !rolled(move);
        found.transposes |= node_is(move, PRIMITIVE_TRANSPOSE);
        if (rolled(move) && !found.last_roll)
            found.last_roll = move;
    }
    return found;
}

static bool is_same_for_each_row(node *n) {
    const node *once = node_unbroadcast(n);
    return node_elements(once) == columns_of(once);
}

/* What `n` is under its casts, and under scales and shifts that treat every row alike. */
static node *under_affine(node *n) {
    for (int i = 0; i < AFFINE_MAX; i++, n = n->inputs[0]) {
        bool is_affine = (node_applies(n, OP_MUL) || node_applies(n, OP_ADD)) && is_same_for_each_row(n->inputs[1]);
        if (!is_affine && !match_float_cast(n))
            break;
    }
    return n;
}

/* The work that leads from `source` to `n`, done to `x`, which has the same rows in another shape. */
static node *affine_likewise(graph *g, const node *n, const node *source, node *x) {
    if (n == source)
        return x;
    const char *outer = g->origin;
    node *made = affine_likewise(g, n->inputs[0], source, x);
    g->origin = n->origin;
    if (match_float_cast(n)) {
        made = ir_cast(g, made, n->type);
    } else {
        node *once = node_unbroadcast(n->inputs[1]);
        made = ir_binary(g, n->attributes->elementwise.op, made, ir_reshape(g, once, SHAPE(node_elements(once))));
    }
    g->origin = outer;
    return made;
}

/* A norm that has another reader too is computed for each, which costs no more than the copy that it saves. */
static node *move_before_norm(rewriting *r, node *matmul) {
    graph *g = r->g;
    moves found = moves_to(r, matmul->inputs[0]);
    const node *norm = under_affine(found.source);
    if (!node_is(norm, PRIMITIVE_NORM) || norm->attributes->norm.axes != 1u << (norm->shape.rank - 1) ||
        !(found.last_roll || (found.transposes && found.is_shared)))
        return NULL;
    norm_attributes how = norm->attributes->norm;
    how.axes = 1u << (matmul->shape.rank - 1);
    node *inputs[QUANTIZED_OPERANDS];
    memcpy(inputs, matmul->inputs, (size_t)matmul->input_count * sizeof(node *));
    g->origin = norm->origin;
    node *moved = ir_norm_with(g, move_likewise(g, matmul->inputs[0], found.source, norm->inputs[0]), &how);
    g->origin = matmul->origin;
    inputs[0] = ir_cast(g, affine_likewise(g, found.source, norm, moved), inputs[0]->type);
    return ir_rebuild(g, matmul, inputs);
}

/* As move_likewise, but the rolls at the end are a crop of the value with a border on each of their axes. */
static node *roll_by_cropping(graph *g, const node *last_roll, const node *source, node *x) {
    const node *rolls[RANK_MAX] = {NULL}, *before = last_roll;
    for (; before != source && rolled(before) && !rolls[before->attributes->concat.axis]; before = rolled(before))
        rolls[before->attributes->concat.axis] = before;
    node *padded = move_likewise(g, before, source, x);
    shape to = last_roll->shape;
    to.dims[to.rank - 1] = columns_of(x);
    int64_t start[RANK_MAX] = {0}, step[RANK_MAX];
    for (int axis = 0; axis < to.rank; axis++) {
        const node *roll = rolls[axis];
        step[axis] = 1;
        if (roll && 2 * cut_of(roll) > to.dims[axis]) {
            padded = ir_concat(g, (node *[]){roll_tail(g, roll, padded), padded}, 2, axis);
        } else if (roll) {
            padded = ir_concat(g, (node *[]){padded, roll_head(g, roll, padded)}, 2, axis);
            start[axis] = cut_of(roll);
        }
    }
    return ir_slice(g, padded, start, step, to);
}

/* Whether attention gives `n`, and so can store it in any order. */
static bool is_attended(const node *n) {
    while (node_is(n, PRIMITIVE_RESHAPE) || node_is(n, PRIMITIVE_TRANSPOSE))
        n = n->inputs[0];
    return node_is(n, PRIMITIVE_ATTENTION);
}

/* A matmul reads a crop in place only if two axes count its rows. */
static bool is_one_image(const node *n) {
    int64_t images = 1;
    for (int axis = 0; axis < n->shape.rank - 3; axis++)
        images *= n->shape.dims[axis];
    return images == 1;
}

static node *move_before_product(rewriting *r, node *n) {
    graph *g = r->g;
    moves found = moves_to(r, n);
    const node *matmul = under_affine(found.source);
    int64_t least = r->options->target.borders_in_place_min;
    if (!found.last_roll || !is_one_image(found.last_roll) || found.is_shared || rewrite_is_shared(r, n) ||
        !node_is(matmul, PRIMITIVE_MATMUL) || node_is_quantized_product(matmul))
        return NULL;
    node *rows = matmul->inputs[0], *weights = node_unbroadcast(matmul->inputs[1]);
    const shape matrix = SHAPE(columns_of(rows), columns_of(matmul));
    if (!least || node_elements(rows) < least || !is_attended(rows) || columns_of(rows) % COLUMN_MULTIPLE ||
        node_elements(weights) != shape_elements(&matrix))
        return NULL;
    const char *outer = g->origin;
    g->origin = found.last_roll->origin;
    rows = roll_by_cropping(g, found.last_roll, found.source, rows);
    g->origin = matmul->origin;
    node *product = ir_matmul(g, rows, ir_reshape(g, weights, matrix));
    g->origin = outer;
    return ir_cast(g, move_likewise(g, n, found.last_roll, affine_likewise(g, found.source, matmul, product)), n->type);
}

static node *move_rows(rewriting *r, node *n) {
    if (!r->options->target.norms_move_rows)
        return NULL;
    if (node_is(n, PRIMITIVE_MATMUL))
        return move_before_norm(r, n);
    for (int i = 0; node_applies(n, OP_ADD) && i < 2; i++) {
        node *term = move_before_product(r, n->inputs[i]);
        if (term)
            return ir_binary(r->g, OP_ADD, i ? n->inputs[0] : term, i ? term : n->inputs[1]);
    }
    return NULL;
}

const rewrite_pass move_rows_pass = {.rule = move_rows};
