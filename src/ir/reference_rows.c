/* References of the primitives that work along rows. */
#include <math.h>

#include "base/arith.h"
#include "ir/reference.h"

/* A shape as the starts of its rows, and as the points of one row. */
typedef struct rows {
    shape starts, row;
} rows;

static rows rows_of(const shape *of, axis_set axes) {
    rows split = {*of, *of};
    for (int axis = 0; axis < of->rank; axis++)
        (axes >> axis & 1 ? &split.starts : &split.row)->dims[axis] = 1;
    return split;
}

scalar reduce_combine(reduce_kind kind, dtype type, scalar total, scalar next) {
    if (kind == REDUCE_REPLACE)
        return next;
    elementwise_op op = kind == REDUCE_PRODUCT ? OP_MUL
                        : kind == REDUCE_MAX   ? OP_MAX
                        : kind == REDUCE_MIN   ? OP_MIN
                                               : OP_ADD;
    return elementwise_apply(op, type, type, (scalar[]){total, next});
}

static bool is_nan(dtype type, scalar value) {
    return dtype_is_float(type) && isnan(value.f);
}

static bool is_less(dtype type, scalar a, scalar b) {
    return dtype_is_float(type) ? a.f < b.f : type == INGOT_UINT64 ? (uint64_t)a.i < (uint64_t)b.i : a.i < b.i;
}

static scalar reduce_row(reduce_kind kind, const tensor *x, const shape *row) {
    int64_t at[RANK_MAX] = {0};
    scalar total = tensor_get(x, at);
    while (shape_next(row, at))
        total = reduce_combine(kind, x->type, total, tensor_get(x, at));
    if (kind == REDUCE_MEAN)
        total.f /= (double)shape_elements(row);
    return total;
}

/* The first NaN, or else the first of the largest or smallest elements. */
static scalar find_extreme(bool largest, const tensor *x, const shape *row) {
    int64_t at[RANK_MAX] = {0}, position = 0;
    scalar best = tensor_get(x, at);
    for (int64_t i = 1; !is_nan(x->type, best) && shape_next(row, at); i++) {
        scalar next = tensor_get(x, at);
        if (is_nan(x->type, next) || (largest ? is_less(x->type, best, next) : is_less(x->type, next, best))) {
            best = next;
            position = i;
        }
    }
    return (scalar){.i = position};
}

REFERENCE(reduce_reference) {
    rows split = rows_of(&inputs->shape, how->reduce.axes);
    reduce_kind kind = how->reduce.kind;
    FOR_EACH_POINT (start, &split.starts) {
        tensor x = tensor_from(inputs, start);
        tensor_set(result, start,
                   kind == REDUCE_ARGMAX || kind == REDUCE_ARGMIN ? find_extreme(kind == REDUCE_ARGMAX, &x, &split.row)
                                                                  : reduce_row(kind, &x, &split.row));
    }
    return NULL;
}

static double norm_spread_of(const norm_attributes *how, const tensor *x, const shape *row, double mean) {
    double squares = 0;
    FOR_EACH_POINT (at, row) {
        double deviation = tensor_get(x, at).f - mean;
        squares += deviation * deviation;
    }
    return norm_spread(how, squares / (double)shape_elements(row));
}

REFERENCE(moments_reference) {
    rows split = rows_of(&inputs->shape, 1 << 1 | 1 << 3);
    FOR_EACH_POINT (start, &split.starts) {
        tensor x = tensor_from(inputs, start);
        double mean = reduce_row(REDUCE_MEAN, &x, &split.row).f,
               spread = norm_spread_of(&how->norm, &x, &split.row, mean);
        for (int64_t channel = 0; channel < inputs->shape.dims[3]; channel++) {
            tensor_set(result, (int64_t[]){0, start[0], start[2], channel}, (scalar){.f = mean});
            tensor_set(result, (int64_t[]){1, start[0], start[2], channel}, (scalar){.f = 1 / spread});
        }
    }
    return NULL;
}

REFERENCE(norm_reference) {
    rows split = rows_of(&inputs->shape, how->norm.axes);
    FOR_EACH_POINT (start, &split.starts) {
        tensor x = tensor_from(inputs, start), y = tensor_from(result, start);
        double mean = how->norm.centred ? reduce_row(REDUCE_MEAN, &x, &split.row).f : 0;
        double spread = norm_spread_of(&how->norm, &x, &split.row, mean);
        FOR_EACH_POINT (at, &split.row) {
            tensor_set(&y, at, (scalar){.f = (tensor_get(&x, at).f - mean) / spread});
        }
    }
    return NULL;
}

REFERENCE(softmax_reference) {
    rows split = rows_of(&inputs->shape, how->softmax.axes);
    FOR_EACH_POINT (start, &split.starts) {
        tensor x = tensor_from(inputs, start), y = tensor_from(result, start);
        double largest = reduce_row(REDUCE_MAX, &x, &split.row).f, total = 0;
        FOR_EACH_POINT (at, &split.row) {
            total += exp(tensor_get(&x, at).f - largest);
        }
        FOR_EACH_POINT (at, &split.row) {
            double shifted = tensor_get(&x, at).f - largest;
            tensor_set(&y, at, (scalar){.f = how->softmax.logarithm ? shifted - log(total) : exp(shifted) / total});
        }
    }
    return NULL;
}

REFERENCE(scan_reference) {
    int axis = how->scan.axis;
    rows split = rows_of(&inputs->shape, 1u << axis);
    FOR_EACH_POINT (start, &split.starts) {
        tensor x = tensor_from(inputs, start), y = tensor_from(result, start);
        scalar total = {0};
        FOR_EACH_POINT (at, &split.row) {
            total = reduce_combine(at[axis] ? how->scan.kind : REDUCE_REPLACE, x.type, total, tensor_get(&x, at));
            tensor_set(&y, at, total);
        }
    }
    return NULL;
}

typedef struct sort_item {
    scalar value;
    int64_t position;
} sort_item;

static bool sorts_before(dtype type, bool descending, scalar a, scalar b) {
    scalar low = descending ? b : a, high = descending ? a : b;
    return is_less(type, low, high) || (is_nan(type, high) && !is_nan(type, low));
}

/* Returns whichever of the two arrays ends up sorted. */
static sort_item *merge_sort(sort_item *items, sort_item *spare, int64_t count, dtype type, bool descending) {
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t first = 0; first < count; first += 2 * width) {
            int64_t left = first, middle = min_i64(first + width, count), right = middle;
            int64_t end = min_i64(middle + width, count);
            for (int64_t i = first; i < end; i++) {
                bool takes_right = left == middle || (right < end && sorts_before(type, descending, items[right].value,
                                                                                  items[left].value));
                spare[i] = items[takes_right ? right++ : left++];
            }
        }
        sort_item *merged = spare;
        spare = items;
        items = merged;
    }
    return items;
}

REFERENCE(sort_reference) {
    int axis = how->sort.axis;
    int64_t count = inputs->shape.dims[axis];
    sort_item *items = memory_zeroed(memory, 2 * (size_t)count, sizeof *items);
    TRY_ALLOC(items);
    rows split = rows_of(&inputs->shape, 1u << axis);
    FOR_EACH_POINT (start, &split.starts) {
        tensor x = tensor_from(inputs, start), y = tensor_from(result, start);
        for (int64_t i = 0; i < count; i++)
            items[i] = (sort_item){scalar_load(x.type, x.data, i * x.strides[axis]), i};
        const sort_item *sorted = merge_sort(items, items + count, count, x.type, how->sort.descending);
        for (int64_t i = 0; i < result->shape.dims[axis]; i++)
            scalar_store(y.type, y.data, i * y.strides[axis], (scalar){.i = sorted[i].position});
    }
    memory_free(memory, items);
    return NULL;
}
