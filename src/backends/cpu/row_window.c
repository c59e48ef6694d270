/* Pooling's shortcut: a stacked reduction of plain fp32 or bytes, perhaps padded, is folded where it lies. */
#include <math.h>

#include "backends/cpu/row.h"

enum { BOUNDS_MAX = 4 };

typedef struct tap {
    int64_t offset, places[BOUNDS_MAX]; /* what it adds to the load's address, and to each bound's */
    int64_t first, end;                 /* the columns at which it is inside */
} tap;

struct row_window {
    const program *program;
    const row_layout *layout;
    const instruction *load, *bounds[BOUNDS_MAX];
    int bound_count, column;
    statistic kind;
    float fill;
    tap taps[STACKED_LENGTH_MAX];
};

/* False unless the mask only asks that some addresses be inside. */
static bool find_bounds(row_window *w, int mask) {
    const instruction *i = &w->program->instructions[mask];
    if (i->kind == INSTRUCTION_APPLY && i->op == OP_AND)
        return find_bounds(w, i->operands[0]) && find_bounds(w, i->operands[1]);
    if (i->kind != INSTRUCTION_INSIDE || w->bound_count == BOUNDS_MAX || i->at.strides[w->column] < 0)
        return false;
    for (int n = 0; i->at.strides[w->column] && n < w->layout->kept.row_count; n++)
        if (i->at.strides[w->layout->kept.rows[n]])
            return false;
    w->bounds[w->bound_count++] = i;
    return true;
}

static bool find_load(row_window *w) {
    const instruction *all = w->program->instructions, *value = &all[all[row_instruction(w->program)].operands[0]];
    const dtype type = value->type;
    const bool of_bytes = w->kind == STATISTIC_MAX && (type == INGOT_UINT8 || type == INGOT_INT8);
    int mask = NO_OPERAND;
    if (!of_bytes && type != INGOT_FLOAT32)
        return false;
    if (of_bytes)
        w->fill = type == INGOT_INT8 ? INT8_MIN : 0;
    if (value->kind == INSTRUCTION_APPLY && value->op == OP_WHERE) {
        const instruction *fill = &all[value->operands[2]];
        mask = value->operands[0];
        if (fill->kind != INSTRUCTION_LITERAL || scalar_cast(fill->literal, fill->type, INGOT_FLOAT32).f != w->fill ||
            !find_bounds(w, mask))
            return false;
        value = &all[value->operands[1]];
    }
    w->load = value;
    const int64_t stride = value->at.strides[w->column];
    return value->kind == INSTRUCTION_LOAD && value->stored == type && value->operands[0] == mask &&
           value->operands[1] == NO_OPERAND && (stride == 1 || (stride == 2 && !of_bytes));
}

/* Adds the point of these loops that has this flat index. */
static void move_along(const row_window *w, const int *loops, int count, int64_t flat, tap *at) {
    while (count--) {
        const int64_t size = w->program->loops[loops[count]].size, index = flat % size;
        at->offset += index * w->load->at.strides[loops[count]];
        for (int k = 0; k < w->bound_count; k++)
            at->places[k] += index * w->bounds[k]->at.strides[loops[count]];
        flat /= size;
    }
}

status row_window_find(const program *p, const row_layout *layout, statistic kind, arena *memory,
                       const row_window **out) {
    row_window w = {p, layout, .column = layout->all.columns[0], kind};
    w.fill = kind == STATISTIC_SUM ? 0 : kind == STATISTIC_MAX ? -INFINITY : INFINITY;
    *out = NULL;
    if (layout->columns < LANES_MAX || !find_load(&w))
        return NULL;
    for (tap *t = w.taps; t < w.taps + layout->layers; t++) {
        *t = (tap){w.load->at.offset, .end = layout->columns};
        move_along(&w, layout->all.rows, layout->all.row_count - layout->kept.row_count, t - w.taps, t);
        for (int k = 0; k < w.bound_count; k++) {
            const int64_t stride = w.bounds[k]->at.strides[w.column], place = t->places[k] += w.bounds[k]->at.offset;
            t->first = stride ? max_i64(t->first, ceil_div(max_i64(-place, 0), stride)) : t->first;
            t->end = stride ? min_i64(t->end, ceil_div(max_i64(w.bounds[k]->extent - place, 0), stride)) : t->end;
        }
    }
    row_window *kept = ARENA_NEW(memory, row_window, 1);
    TRY_ALLOC(kept);
    *kept = w;
    *out = kept;
    return NULL;
}

/* How far an address moves from one row to the next, within a pass of the innermost row loop. */
static int64_t row_stride_of(const row_window *w, const instruction *access) {
    const loop_order *kept = &w->layout->kept;
    return kept->row_count ? access->at.strides[kept->rows[kept->row_count - 1]] : 0;
}

/* Whether the row's tap is outside the padding. Cuts `rows` short where that may change. */
static bool row_has_tap(const row_window *w, const tap *row, const tap *t, int64_t *rows) {
    bool is_inside = true;
    for (int k = 0; k < w->bound_count; k++) {
        const int64_t place = row->places[k] + t->places[k], extent = w->bounds[k]->extent;
        const int64_t stride = row_stride_of(w, w->bounds[k]), last = place + (*rows - 1) * stride;
        if (w->bounds[k]->at.strides[w->column])
            continue;
        is_inside &= (uint64_t)place < (uint64_t)extent;
        if (stride && ((uint64_t)place >= (uint64_t)extent || (uint64_t)last >= (uint64_t)extent))
            *rows = min_i64(*rows, steps_to_edge(place, stride, extent));
    }
    return is_inside;
}

/* Folds those of the next rows that have the same taps, and returns their number. Runs of columns end where a tap
 * enters or leaves the padding. */
static int64_t fold_rows(const row_window *w, const invocation *call, const tap *row, int64_t rows, const region *where,
                         const block *to) {
    const int64_t stride = w->load->at.strides[w->column], last = where->column + where->columns;
    const int64_t size_bytes = dtype_size(w->load->stored);
    const char *base = call->buffers[w->load->buffer];
    const tap *inside[STACKED_LENGTH_MAX];
    int inside_count = 0;
    for (const tap *t = w->taps; t < w->taps + w->layout->layers; t++) {
        inside[inside_count] = t;
        inside_count += row_has_tap(w, row, t, &rows);
    }
    for (int64_t column = where->column, end; column < last; column = end) {
        const void *taps[STACKED_LENGTH_MAX];
        window_run run = {w->kind, .stride = stride, row_stride_of(w, w->load), w->fill, taps, w->load->stored};
        end = last;
        for (int n = 0; n < inside_count; n++) {
            const tap *t = inside[n];
            end = min_i64(end, column < t->first ? t->first : column < t->end ? t->end : last);
            if (column >= t->first && column < t->end)
                run.taps[run.tap_count++] = base + size_bytes * (row->offset + t->offset + column * stride);
        }
        const block part = {(float *)to->data + (column - where->column), to->row_stride, 1};
        call->queue->device->kernels->fold_window(&run, &part, rows, end - column);
    }
    return rows;
}

void row_window_fold(const row_window *w, const invocation *call, const region *where, const block *to) {
    const loop_order *kept = &w->layout->kept;
    const int64_t pass = kept->row_count ? w->program->loops[kept->rows[kept->row_count - 1]].size : 1;
    for (int64_t n = 0; n < where->rows;) {
        tap row = {0};
        move_along(w, kept->rows, kept->row_count, where->row + n, &row);
        n += fold_rows(w, call, &row, min_i64(where->rows - n, pass - (where->row + n) % pass), where,
                       &(block){(float *)to->data + n * to->row_stride, to->row_stride, 1});
    }
}
