/* Builders of the nodes that place or pick elements: pad, concat, gather and scatter. */
#include "base/arith.h"
#include "ir/intern.h"

enum { PROGRESSION_DEPTH_MAX = 8 };

node *ir_pad(graph *g, node *x, node *fill, const int64_t *before, const int64_t *after) {
    fill = ir_reshape(g, fill, (shape){0});
    if (!x || !fill || !graph_check_same_type(g, x, fill))
        return NULL;
    attributes how;
    attributes_clear(&how);
    shape kept = x->shape, to = x->shape;
    int64_t start[RANK_MAX] = {0}, step[RANK_MAX] = {0};
    for (int axis = 0; axis < to.rank; axis++) {
        if (min_i64(before[axis], after[axis]) < -ELEMENTS_MAX || max_i64(before[axis], after[axis]) > ELEMENTS_MAX)
            return graph_invalid(g, "the padding of axis %d is out of range", axis);
        how.pad.before[axis] = max_i64(before[axis], 0);
        start[axis] = max_i64(-before[axis], 0);
        step[axis] = 1;
        kept.dims[axis] = max_i64(kept.dims[axis] - start[axis] + min_i64(after[axis], 0), 0);
        to.dims[axis] += before[axis] + after[axis];
    }
    if (!shape_elements(&kept))
        return ir_broadcast(g, fill, to);
    x = ir_slice(g, x, start, step, kept);
    if (!x || shape_equal(&kept, &to))
        return x;
    if (node_is(x, PRIMITIVE_PAD) && x->inputs[1] == fill) {
        for (int axis = 0; axis < to.rank; axis++)
            how.pad.before[axis] += x->attributes->pad.before[axis];
        x = x->inputs[0];
    }
    return graph_intern(g, &(node_form){PRIMITIVE_PAD, x->type, &to, (node *[]){x, fill}, 2, &how});
}

static bool concat_shape(graph *g, node *const *parts, int count, int axis, shape *out) {
    *out = parts[0]->shape;
    for (int i = 1; i < count; i++) {
        shape other = parts[i]->shape;
        other.dims[axis] = out->dims[axis];
        if (!shape_equal(&other, out))
            return graph_invalid(g, "cannot join %s and %s along axis %d", shape_format(&parts[0]->shape).text,
                                 shape_format(&parts[i]->shape).text, axis);
        out->dims[axis] += parts[i]->shape.dims[axis];
        if (!graph_check_same_type(g, parts[0], parts[i]) || !graph_check_shape(g, out))
            return false;
    }
    return true;
}

/* Whether the two parts, side by side, are one broadcast. */
static bool part_repeats(node *part, node *before, int axis) {
    return node_unbroadcast(part) == node_unbroadcast(before) && node_unbroadcast(part)->shape.dims[axis] == 1;
}

/* The slice that the parts are, if they are consecutive pieces of one value; else NULL. */
static node *rejoin_slices(graph *g, node *const *parts, int count, int axis, const shape *to) {
    if (!node_is(parts[0], PRIMITIVE_SLICE))
        return NULL;
    attributes next;
    next.slice = parts[0]->attributes->slice;
    for (int i = 0; i < count; i++) {
        if (!node_is(parts[i], PRIMITIVE_SLICE) || parts[i]->inputs[0] != parts[0]->inputs[0] ||
            memcmp(&parts[i]->attributes->slice, &next.slice, sizeof next.slice) != 0)
            return NULL;
        next.slice.start[axis] += parts[i]->shape.dims[axis] * next.slice.step[axis];
    }
    return ir_slice(g, parts[0]->inputs[0], parts[0]->attributes->slice.start, next.slice.step, *to);
}

/* Drops empty parts, and joins repeated ones. */
static node *concat_fewer(graph *g, node *const *parts, int count, int axis) {
    node **kept = ARENA_NEW(&g->arena, node *, count);
    if (!kept)
        return graph_out_of_memory(g);
    int kept_count = 0;
    for (int i = 0; i < count; i++) {
        node *part = parts[i];
        if (!node_elements(part))
            continue;
        if (kept_count && part_repeats(part, kept[kept_count - 1], axis)) {
            shape both = part->shape;
            both.dims[axis] += kept[--kept_count]->shape.dims[axis];
            if (!(part = ir_broadcast(g, node_unbroadcast(part), both)))
                return NULL;
        }
        kept[kept_count++] = part;
    }
    return ir_concat(g, kept, kept_count, axis);
}

node *ir_concat(graph *g, node *const *parts, int count, int axis) {
    if (count < 1)
        return graph_invalid(g, "there is nothing to concatenate");
    for (int i = 0; i < count; i++)
        if (graph_is_halted(g) || !parts[i])
            return NULL;
    shape to;
    if (!graph_check_axis(g, parts[0], axis) || !concat_shape(g, parts, count, axis, &to))
        return NULL;
    if (count == 1)
        return parts[0];
    for (int i = 0; i < count && shape_elements(&to); i++)
        if (!node_elements(parts[i]) || (i && part_repeats(parts[i], parts[i - 1], axis)))
            return concat_fewer(g, parts, count, axis);
    node *rejoined = rejoin_slices(g, parts, count, axis, &to);
    if (rejoined)
        return rejoined;
    attributes how;
    attributes_clear(&how)->concat.axis = axis;
    return graph_intern(g, &(node_form){PRIMITIVE_CONCAT, parts[0]->type, &to, parts, count, &how});
}

static bool is_border(node *part, const node *inside, int axis) {
    const node *slice = node_unbroadcast(part);
    bool matches = node_is(slice, PRIMITIVE_SLICE) && slice->inputs[0] == inside;
    for (int i = 0; matches && i < part->shape.rank; i++)
        matches = i == axis || (slice->shape.dims[i] == inside->shape.dims[i] && slice->attributes->slice.step[i] == 1);
    return matches;
}

node *node_bordered(const node *n) {
    if (!node_is(n, PRIMITIVE_CONCAT) || n->input_count > BORDERED_PARTS_MAX)
        return NULL;
    for (int inside = 0; inside < n->input_count; inside++) {
        bool matches = true;
        for (int i = 0; i < n->input_count; i++)
            matches &= i == inside || is_border(n->inputs[i], n->inputs[inside], n->attributes->concat.axis);
        if (matches)
            return n->inputs[inside];
    }
    return NULL;
}

/* Element i, in row-major order, is start + i * step. */
typedef struct progression {
    int64_t start, step;
} progression;

static bool constant_progression(const node *n, progression *out) {
    const void *bytes = n->attributes->constant.bytes;
    int64_t count = node_elements(n), previous = scalar_load(n->type, bytes, 0).i;
    *out = (progression){previous, 0};
    for (int64_t i = 1; i < count; i++) {
        int64_t next = scalar_load(n->type, bytes, i).i, step;
        if (__builtin_sub_overflow(next, previous, &step) || (i > 1 && step != out->step))
            return false;
        out->step = step;
        previous = next;
    }
    return true;
}

static bool find_progression(const node *n, int depth, progression *out) {
    scalar by;
    if (depth > PROGRESSION_DEPTH_MAX)
        return false;
    if (node_is(n, PRIMITIVE_IOTA)) {
        *out = (progression){0, 1};
        return true;
    }
    if (node_is(n, PRIMITIVE_CONSTANT))
        return node_elements(n) <= FOLD_ELEMENTS && constant_progression(n, out);
    if (node_is(n, PRIMITIVE_RESHAPE))
        return find_progression(n->inputs[0], depth + 1, out);
    if (n->type != INGOT_INT64 || n->input_count != 2 || !node_uniform(n->inputs[1], &by))
        return false;
    if (node_applies(n, OP_ADD))
        return find_progression(n->inputs[0], depth + 1, out) && checked_add(out->start, by.i, &out->start);
    return node_applies(n, OP_MUL) && find_progression(n->inputs[0], depth + 1, out) &&
           checked_mul(out->start, by.i, &out->start) && checked_mul(out->step, by.i, &out->step);
}

/* The slice that constant, evenly spaced indices pick, or NULL. */
static node *gather_as_slice(graph *g, node *data, node *indices, int axis) {
    indices = node_unbroadcast(indices);
    int64_t count = node_elements(indices), size = data->shape.dims[axis], last;
    progression at;
    if (!indices->constant || count != indices->shape.dims[axis] || !find_progression(indices, 0, &at) ||
        !checked_mul(at.step, count - 1, &last) || !checked_add(at.start, last, &last))
        return NULL;
    if ((at.start < 0) != (last < 0) || min_i64(at.start, last) < -size || max_i64(at.start, last) >= size)
        return NULL;
    return ir_slice_axis(g, data, axis, at.start < 0 ? at.start + size : at.start, at.step ? count : 1, at.step);
}

static bool check_indices(graph *g, const node *data, const node *indices, int axis) {
    if (indices->type != INGOT_INT32 && indices->type != INGOT_INT64)
        return graph_invalid(g, "indices must be int32 or int64, not %s", ingot_dtype_name(indices->type));
    if (indices->shape.rank != data->shape.rank)
        return graph_invalid(g, "indices %s and data %s differ in rank", shape_format(&indices->shape).text,
                             shape_format(&data->shape).text);
    return graph_check_axis(g, data, axis);
}

node *ir_gather(graph *g, node *data, node *indices, int axis) {
    if (graph_is_halted(g) || !data || !indices || !check_indices(g, data, indices, axis))
        return NULL;
    shape to = data->shape;
    to.dims[axis] = 1;
    if (!graph_join_shapes(g, &to, &indices->shape))
        return NULL;
    if (!shape_elements(&to))
        return ir_constant(g, data->type, to, "");
    if (!data->shape.dims[axis])
        return graph_invalid(g, "cannot index axis %d of %s, which is empty", axis, shape_format(&data->shape).text);
    node *slice = gather_as_slice(g, data, indices, axis);
    if (slice)
        return ir_broadcast(g, slice, to);
    shape source = to;
    source.dims[axis] = data->shape.dims[axis];
    node *inputs[] = {ir_broadcast(g, data, source), ir_broadcast(g, indices, to)};
    attributes how;
    attributes_clear(&how)->gather.axis = axis;
    return graph_intern(g, &(node_form){PRIMITIVE_GATHER, data->type, &to, inputs, 2, &how});
}

node *ir_take(graph *g, node *data, node *indices, int axis) {
    if (graph_is_halted(g) || !data || !indices || !graph_check_axis(g, data, axis))
        return NULL;
    int index_rank = indices->shape.rank;
    shape line = {data->shape.rank}, to = {data->shape.rank + index_rank - 1};
    for (int i = 0; i < line.rank; i++)
        line.dims[i] = i == axis ? node_elements(indices) : 1;
    for (int i = 0; i < to.rank && i < RANK_MAX; i++)
        to.dims[i] = i < axis                ? data->shape.dims[i]
                     : i < axis + index_rank ? indices->shape.dims[i - axis]
                                             : data->shape.dims[i - index_rank + 1];
    return ir_reshape(g, ir_gather(g, data, ir_reshape(g, indices, line), axis), to);
}

node *ir_scatter(graph *g, node *data, node *indices, node *updates, int axis, reduce_kind kind) {
    if (graph_is_halted(g) || !data || !updates || !(indices = ir_broadcast(g, indices, updates->shape)) ||
        !check_indices(g, data, indices, axis) || !graph_check_same_type(g, data, updates))
        return NULL;
    if (!node_elements(updates))
        return data;
    for (int i = 0; i < data->shape.rank; i++)
        if (i == axis ? !data->shape.dims[i] : updates->shape.dims[i] > data->shape.dims[i])
            return graph_invalid(g, "updates %s do not fit in data %s", shape_format(&updates->shape).text,
                                 shape_format(&data->shape).text);
    attributes how;
    attributes_clear(&how)->scatter.axis = axis;
    how.scatter.kind = kind;
    node *inputs[] = {data, indices, updates};
    return graph_intern(g, &(node_form){PRIMITIVE_SCATTER, data->type, &data->shape, inputs, 3, &how});
}
