/* Proves that a constant mask is causal without computing it: each node is described as a function of the query and
 * the key, either a plane or a step across a diagonal. Only a mask that the model stores is read. */
#include <math.h>

#include "passes/match.h"

enum { QUERY, KEY, NO_AXIS = -1, VISITS_MAX = 128, READ_ELEMENTS_MAX = 1 << 16 };

/* Where the mask's matrix lies in one node: its first element, and the axes that queries and keys move along. */
typedef struct frame {
    int64_t origin[RANK_MAX];
    int axes[2];
} frame;

typedef struct description {
    bool steps;
    int64_t diagonal;
    double near, far; /* a step: `near` where key - query <= diagonal. A plane: both are its first element */
    double slopes[2]; /* of a plane */
} description;

typedef struct analysis {
    int64_t sizes[2];
    int visits;
} analysis;

static bool describe(analysis *a, const node *n, const frame *at, description *out);

static bool is_flat(const description *d) {
    return d->slopes[QUERY] == 0 && d->slopes[KEY] == 0;
}

static int64_t element_index(const node *constant, const frame *at, int64_t query, int64_t key) {
    int64_t index = 0;
    for (int axis = 0; axis < constant->shape.rank; axis++)
        index = index * constant->shape.dims[axis] + at->origin[axis] + (axis == at->axes[QUERY] ? query : 0) +
                (axis == at->axes[KEY] ? key : 0);
    return index;
}

static double read_element(const node *constant, const frame *at, int64_t query, int64_t key) {
    scalar value =
        scalar_load(constant->type, constant->attributes->constant.bytes, element_index(constant, at, query, key));
    return dtype_is_float(constant->type) ? value.f : scalar_cast(value, constant->type, INGOT_FLOAT64).f;
}

static double predict(const description *d, int64_t query, int64_t key) {
    if (d->steps)
        return key - query <= d->diagonal ? d->near : d->far;
    return d->near + d->slopes[QUERY] * (double)query + d->slopes[KEY] * (double)key;
}

/* Whether each row is the one above it, moved along by one key. Rows are compared as bytes, which is fast. */
static bool repeats_along_diagonals(const node *n, const frame *at, int64_t queries, int64_t keys) {
    const char *bytes = n->attributes->constant.bytes;
    int64_t size = dtype_size(n->type);
    bool repeats = queries > 1 && keys > 1 && element_index(n, at, 0, 1) == element_index(n, at, 0, 0) + 1;
    for (int64_t query = 1; repeats && query < queries; query++)
        repeats = !memcmp(bytes + element_index(n, at, query, 1) * size,
                          bytes + element_index(n, at, query - 1, 0) * size, (size_t)((keys - 1) * size));
    return repeats;
}

/* Guesses from the edges, then checks every element. */
static bool describe_constant(const analysis *a, const node *n, const frame *at, description *out) {
    int64_t queries = at->axes[QUERY] == NO_AXIS ? 1 : a->sizes[QUERY],
            keys = at->axes[KEY] == NO_AXIS ? 1 : a->sizes[KEY];
    bool edges_suffice = repeats_along_diagonals(n, at, queries, keys);
    if (!edges_suffice && queries * keys > READ_ELEMENTS_MAX)
        return false;
    double first = read_element(n, at, 0, 0);
    *out = (description){queries > 1 && keys > 1, 0, first, first};
    if (out->steps) {
        out->far = read_element(n, at, 0, keys - 1);
        while (out->diagonal + 1 < keys && read_element(n, at, 0, out->diagonal + 1) == first)
            out->diagonal++;
    } else if (queries * keys > 1) {
        out->slopes[keys > 1 ? KEY : QUERY] = read_element(n, at, queries > 1, keys > 1) - first;
    }
    for (int64_t query = 0; query < queries; query++)
        for (int64_t key = 0; key < (edges_suffice && query ? 1 : keys); key++)
            if (read_element(n, at, query, key) != predict(out, query, key))
                return false;
    return true;
}

/* Gives axis `to` of the inner frame what axis `from` has in the outer. */
static void carry_axis(const frame *outer, int from, frame *inner, int to) {
    inner->origin[to] = outer->origin[from];
    for (int i = QUERY; i <= KEY; i++)
        if (outer->axes[i] == from)
            inner->axes[i] = to;
}

/* False for a view that does more than shift, reorder, repeat or add axes. */
static bool frame_of_operand(const node *view, const frame *outer, frame *inner) {
    const shape *operand = &view->inputs[0]->shape;
    *inner = (frame){.axes = {NO_AXIS, NO_AXIS}};
    for (int axis = 0, next = 0; axis < view->shape.rank; axis++) {
        if (node_is(view, PRIMITIVE_TRANSPOSE)) {
            carry_axis(outer, axis, inner, view->attributes->transpose.permutation[axis]);
        } else if (node_is(view, PRIMITIVE_SLICE) && view->attributes->slice.step[axis] == 1) {
            carry_axis(outer, axis, inner, axis);
            inner->origin[axis] += view->attributes->slice.start[axis];
        } else if (node_is(view, PRIMITIVE_BROADCAST)) {
            if (operand->dims[axis] > 1)
                carry_axis(outer, axis, inner, axis);
        } else if (!node_is(view, PRIMITIVE_RESHAPE)) {
            return false;
        } else if (view->shape.dims[axis] > 1) {
            while (operand->dims[next] == 1)
                next++;
            if (operand->dims[next] != view->shape.dims[axis])
                return false;
            carry_axis(outer, axis, inner, next++);
        }
    }
    return true;
}

static bool is_small_whole_number(double value) {
    return fabs(value) < 0x1p22 && value == rint(value);
}

/* Whether the type holds every point of the plane exactly. */
static bool is_exact(const analysis *a, const description *plane, dtype type) {
    return (type == INGOT_INT64 || type == INGOT_INT32 || type == INGOT_FLOAT32) && !plane->steps &&
           is_small_whole_number(plane->near) && is_small_whole_number(plane->slopes[QUERY]) &&
           is_small_whole_number(plane->slopes[KEY]) &&
           is_small_whole_number(plane->slopes[QUERY] * (double)a->sizes[QUERY]) &&
           is_small_whole_number(plane->slopes[KEY] * (double)a->sizes[KEY]);
}

/* Replaces a plane by its comparison with zero, if that is the same at every point. */
static bool compare_whole_plane(const analysis *a, elementwise_op op, description *plane) {
    double least = plane->near, greatest = plane->near, limit = op == OP_LESS ? -1 : 0;
    for (int i = QUERY; i <= KEY; i++)
        *(plane->slopes[i] < 0 ? &least : &greatest) += plane->slopes[i] * (double)(a->sizes[i] - 1);
    if (least <= limit && greatest > limit)
        return false;
    *plane = (description){.near = greatest <= limit, .far = greatest <= limit};
    return true;
}

static bool combine_planes(const analysis *a, const node *n, const description *operands, description *out) {
    elementwise_op op = n->attributes->elementwise.op;
    for (int i = 0; i < n->input_count; i++)
        if (!is_exact(a, &operands[i], n->inputs[i]->type))
            return false;
    double sign = op == OP_ADD ? 1 : -1;
    *out = operands[0];
    out->near = out->far = out->near + sign * operands[1].near;
    for (int i = QUERY; i <= KEY; i++)
        out->slopes[i] += sign * operands[1].slopes[i];
    if ((op == OP_LESS || op == OP_LESS_EQUAL) && compare_whole_plane(a, op, out))
        return true;
    if (op == OP_CAST || op == OP_ADD || op == OP_SUB)
        return is_exact(a, out, n->type);
    if ((op != OP_LESS && op != OP_LESS_EQUAL) || fabs(out->slopes[KEY]) != 1 ||
        out->slopes[QUERY] != -out->slopes[KEY])
        return false;
    /* The test is slope * (key - query) <= limit. */
    int64_t limit = -(int64_t)out->near - (op == OP_LESS);
    bool rises = out->slopes[KEY] > 0;
    *out = (description){true, rises ? limit : -limit - 1, rises, !rises};
    return true;
}

static bool apply_to_side(const node *n, const description *operands, bool far, double *out) {
    scalar values[3];
    for (int i = 0; i < n->input_count; i++) {
        double value = far ? operands[i].far : operands[i].near;
        if (!dtype_is_float(n->inputs[i]->type) && !is_small_whole_number(value))
            return false;
        values[i] = scalar_cast((scalar){.f = value}, INGOT_FLOAT64, n->inputs[i]->type);
    }
    scalar result =
        elementwise_apply(n->attributes->elementwise.op, n->inputs[n->input_count - 1]->type, n->type, values);
    *out = scalar_cast(result, n->type, INGOT_FLOAT64).f;
    return true;
}

static bool describe_elementwise(analysis *a, const node *n, const frame *at, description *out) {
    description operands[3] = {0};
    bool flat = true;
    *out = (description){0};
    for (int i = 0; i < n->input_count; i++) {
        if (!describe(a, n->inputs[i], at, &operands[i]) ||
            (out->steps && operands[i].steps && out->diagonal != operands[i].diagonal))
            return false;
        flat &= is_flat(&operands[i]);
        if (operands[i].steps)
            *out = operands[i];
    }
    if (!flat)
        return combine_planes(a, n, operands, out);
    return apply_to_side(n, operands, false, &out->near) && apply_to_side(n, operands, true, &out->far);
}

static bool describe(analysis *a, const node *n, const frame *at, description *out) {
    if (++a->visits > VISITS_MAX)
        return false;
    frame inner;
    double first = (double)at->origin[0];
    switch (n->op->id) {
    case PRIMITIVE_CONSTANT: return describe_constant(a, n, at, out);
    case PRIMITIVE_ELEMENTWISE: return describe_elementwise(a, n, at, out);
    case PRIMITIVE_IOTA:
        *out = (description){false, 0, first, first, {at->axes[QUERY] == 0, at->axes[KEY] == 0}};
        return true;
    default:
        return n->op->traits & PRIMITIVE_IS_VIEW && frame_of_operand(n, at, &inner) &&
               describe(a, n->inputs[0], &inner, out);
    }
}

static bool describe_mask(node *bias, description *out) {
    int rank = bias->shape.rank;
    analysis a = {{bias->shape.dims[rank - 2], bias->shape.dims[rank - 1]}};
    for (int axis = 0; axis < rank - 2; axis++)
        if (node_unbroadcast(bias)->shape.dims[axis] > 1)
            return false;
    return bias->constant && describe(&a, bias, &(frame){.axes = {rank - 2, rank - 1}}, out);
}

bool match_causal_mask(node *bias, int64_t *offset, double *masked) {
    description found;
    if (!describe_mask(bias, &found) || !found.steps || found.near != 0)
        return false;
    *offset = found.diagonal;
    *masked = found.far;
    return true;
}

bool match_empty_mask(node *bias) {
    description found;
    return describe_mask(bias, &found) && is_flat(&found) && found.near == 0 && found.far == 0;
}
