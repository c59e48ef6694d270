/* Maps that only move floats: pads, concatenations, gathers of rows, transposes and repeats.
 *
 * The last two loops are the rows and columns of a plane, which is copied in units: box by box, with no instruction
 * interpreted. A large result is streamed (see cpu_streams). */
#include "backends/cpu/cpu.h"
#include "backends/cpu/pieces.h"

enum {
    UNIT_POINTS = 4096,     /* a unit stays in the first-level cache */
    PLANE_POINTS_MIN = 256, /* for smaller planes the evaluator finds better loops */
    LONG_RUN = 128,         /* fewer neighbours share too many of their cache lines with the next run */
    TALL_UNIT_ROWS =
        1024,       /* each row of a transpose's unit is on a page of its own, and the TLB holds about this many */
    ROWS_AHEAD = 4, /* a gather asks for a row this long before it copies it */
    FLOATS_AHEAD = 1024
};

typedef enum route {
    BY_CACHE,
    STREAMED_RUNS,   /* straight from each source's rows */
    STREAMED_UNITS,  /* put together on the stack first */
    STREAMED_PAIRS,  /* two runs that take turns, as in an upsampling or a pixel shuffle */
    STREAMED_COLUMNS /* a transpose, a cache line of each row at a time */
} route;

typedef struct copy_launch {
    launch base;
    const cpu_kernels *kernels;
    pieces pieces;
    route route;
    int row_loop, column_loop; /* the first is -1 if there is one loop */
    int64_t rows, columns, unit_rows, unit_columns, row_units, column_units, units, task_units;
} copy_launch;

/* A unit's place. The point's last two indices are not used. */
typedef struct cursor {
    const copy_launch *launch;
    const program *program;
    const invocation *call;
    int64_t point[LOOP_MAX], row_unit, column_unit;
    int64_t row, rows, column, columns;
} cursor;

static int64_t row_stride(const copy_launch *l, const affine *at) {
    return l->row_loop < 0 ? 0 : at->strides[l->row_loop];
}

/* Of the element at this row and column of the cursor's plane. */
static int64_t offset_at(const cursor *c, const affine *at, int64_t row, int64_t column) {
    const copy_launch *l = c->launch;
    int64_t offset = at->offset + row * row_stride(l, at) + column * at->strides[l->column_loop];
    for (int n = 0; n < l->row_loop; n++)
        offset += c->point[n] * at->strides[n];
    return offset;
}

static block block_at(const cursor *c, int buffer_index, const affine *at, int64_t row, int64_t column) {
    /* Before its index is added, a gather's address may lie outside the buffer. */
    uintptr_t start =
        (uintptr_t)c->call->buffers[buffer_index] + (uintptr_t)offset_at(c, at, row, column) * sizeof(float);
    return (block){(void *)start, row_stride(c->launch, at), at->strides[c->launch->column_loop]};
}

/* NULL if the index is out of range. */
static const float *gathered_row(const cursor *c, const instruction *load, int64_t row, int64_t column) {
    const instruction *index = &c->program->instructions[load->operands[1]];
    const char *bytes = c->call->buffers[index->buffer];
    int64_t at = offset_at(c, &index->at, row, 0), picked = scalar_load(index->stored, bytes, at).i;
    if (picked < -load->extent || picked >= load->extent)
        return NULL;
    return (const float *)block_at(c, load->buffer, &load->at, row, column).data +
           (picked < 0 ? picked + load->extent : picked) * load->index_stride;
}

static void gather_rows(const cursor *c, const instruction *load, int64_t row, int64_t column, block to, int64_t rows,
                        int64_t columns) {
    const copy_launch *l = c->launch;
    for (float *out = to.data; rows > 0; rows--, row++, out += to.row_stride) {
        const float *from = gathered_row(c, load, row, column);
        if (!from) {
            atomic_store_explicit(&c->call->queue->fault, true, memory_order_relaxed);
            memset(out, 0, (size_t)columns * sizeof *out);
            continue;
        }
        uintptr_t next = (uintptr_t)gathered_row(c, load, min_i64(row + ROWS_AHEAD, l->rows - 1), column);
        (l->route == STREAMED_RUNS ? l->kernels->stream : l->kernels->copy_run)(from, out, columns,
                                                                                next ? next : (uintptr_t)from);
    }
}

/* The target's cache lines are streamed, and what lies before the first and after the last is stored. */
static void stream_columns(const cpu_kernels *kernels, block from, block to, int64_t rows, int64_t columns) {
    int64_t head = min_i64(columns, (int64_t)(-(uintptr_t)to.data % CACHE_LINE_BYTES / sizeof(float)));
    int64_t whole = (columns - head) / LANES_MAX * LANES_MAX, counts[] = {head, whole, columns - head - whole};
    for (size_t part = 0; part < COUNT_OF(counts); part++) {
        if (counts[part])
            (part == 1 ? kernels->stream_transposed : kernels->copy)(&from, &to, rows, counts[part]);
        from.data = (float *)from.data + counts[part] * from.column_stride;
        to.data = (float *)to.data + counts[part];
    }
}

static void copy_box(const cursor *c, const instruction *source, int64_t row, int64_t column, block to, int64_t rows,
                     int64_t columns) {
    const copy_launch *l = c->launch;
    if (source->kind == INSTRUCTION_LITERAL) {
        l->kernels->copy(&(block){&(float){(float)source->literal.f}}, &to, rows, columns);
        return;
    }
    if (source->operands[1] != NO_OPERAND) {
        gather_rows(c, source, row, column, to, rows, columns);
        return;
    }
    block from = block_at(c, source->buffer, &source->at, row, column);
    if (l->route == STREAMED_COLUMNS)
        stream_columns(l->kernels, from, to, rows, columns);
    else if (l->route == STREAMED_PAIRS)
        l->kernels->stream_pairs(from.data, (const float *)from.data + from.column_stride, to.data, rows);
    else if (l->route != STREAMED_RUNS)
        l->kernels->copy(&from, &to, rows, columns);
    for (int64_t n = 0; l->route == STREAMED_RUNS && n < rows; n++) {
        const float *run = (const float *)from.data + n * from.row_stride;
        l->kernels->stream(run, (float *)to.data + n * to.row_stride, columns,
                           (uintptr_t)run + FLOATS_AHEAD * sizeof *run);
    }
}

static void copy_boxes(const cursor *c, block to) {
    const copy_launch *l = c->launch;
    const pieces *all = &l->pieces;
    int first = 0;
    for (int n = 0; n < l->row_loop; n++) {
        int interval = 0;
        while (c->point[n] >= all->edges[n][interval + 1])
            interval++;
        first = first * all->interval_counts[n] + interval;
    }
    const int down = l->row_loop < 0 ? 1 : all->interval_counts[l->row_loop],
              across = all->interval_counts[l->column_loop];
    const int64_t *tops = l->row_loop < 0 ? (const int64_t[]){0, 1} : all->edges[l->row_loop];
    const int64_t *lefts = all->edges[l->column_loop];
    for (int i = 0; i < down; i++) {
        const int64_t row = max_i64(tops[i], c->row), rows = min_i64(tops[i + 1], c->row + c->rows) - row;
        for (int k = 0; k < across && rows > 0; k++) {
            const int64_t column = max_i64(lefts[k], c->column);
            const int64_t columns = min_i64(lefts[k + 1], c->column + c->columns) - column;
            if (columns > 0)
                copy_box(
                    c, all->sources[(first * down + i) * across + k], row, column,
                    (block){(float *)to.data + (row - c->row) * to.row_stride + column - c->column, to.row_stride, 1},
                    rows, columns);
        }
    }
}

/* Units of a transpose end where the target's cache lines do. */
static int64_t column_edge(const cursor *c, int64_t unit) {
    const copy_launch *l = c->launch;
    if (unit == 0 || unit == l->column_units)
        return unit ? l->columns : 0;
    uintptr_t start = (uintptr_t)block_at(c, c->program->store.buffer, &c->program->store.at, 0, 0).data;
    return unit * l->unit_columns -
           (l->route == STREAMED_COLUMNS ? (int64_t)(start % CACHE_LINE_BYTES / sizeof(float)) : 0);
}

/* Units that follow one another in the target, waiting to be streamed there together. */
typedef struct staging {
    _Alignas(CACHE_LINE_BYTES) float floats[UNIT_POINTS];
    float *target;
    int64_t count;
} staging;

static void flush(const copy_launch *l, staging *waiting) {
    l->kernels->stream(waiting->floats, waiting->target, waiting->count, (uintptr_t)waiting->floats);
    waiting->count = 0;
}

static void copy_unit(cursor *c, staging *waiting) {
    const copy_launch *l = c->launch;
    c->row = c->row_unit * l->unit_rows;
    c->rows = min_i64(l->unit_rows, l->rows - c->row);
    c->column = column_edge(c, c->column_unit);
    c->columns = column_edge(c, c->column_unit + 1) - c->column;
    block to = block_at(c, c->program->store.buffer, &c->program->store.at, c->row, c->column);
    if (l->route != STREAMED_UNITS) {
        copy_boxes(c, to);
        return;
    }
    if (waiting->count &&
        (waiting->count + c->rows * c->columns > UNIT_POINTS || waiting->target + waiting->count != to.data))
        flush(l, waiting);
    waiting->target = waiting->count ? waiting->target : to.data;
    copy_boxes(c, (block){waiting->floats + waiting->count, c->columns, 1});
    waiting->count += c->rows * c->columns;
}

static void advance(cursor *c) {
    const copy_launch *l = c->launch;
    if (++c->column_unit < l->column_units)
        return;
    c->column_unit = 0;
    if (++c->row_unit < l->row_units)
        return;
    c->row_unit = 0;
    for (int n = l->row_loop - 1; n >= 0 && ++c->point[n] == c->program->loops[n].size; n--)
        c->point[n] = 0;
}

static void run_task(void *user, int64_t task, UNUSED int worker) {
    cursor c = *(const cursor *)user;
    const copy_launch *l = c.launch;
    const int64_t first = task * l->task_units;
    c.column_unit = first % l->column_units;
    c.row_unit = first / l->column_units % l->row_units;
    int64_t plane = first / l->column_units / l->row_units;
    for (int n = l->row_loop - 1; n >= 0; plane /= c.program->loops[n--].size)
        c.point[n] = plane % c.program->loops[n].size;
    staging waiting;
    waiting.count = 0;
    for (int64_t left = min_i64(l->task_units, l->units - first); left > 0; left--, advance(&c))
        copy_unit(&c, &waiting);
    if (waiting.count)
        flush(l, &waiting);
    if (l->route != BY_CACHE)
        l->kernels->finish_streams();
}

static status enqueue(launch *base, const invocation *call) {
    const copy_launch *l = (const copy_launch *)base;
    thread_pool_run(call->queue->device->pool, ceil_div(l->units, l->task_units), run_task,
                    &(cursor){l, &base->step->program, call});
    return NULL;
}

/* What all the sources allow. */
typedef struct traits {
    bool are_long_runs, transposes, are_fast;
} traits;

static traits traits_of(const copy_launch *l, const program *p) {
    const pieces *all = &l->pieces;
    traits found = {.are_long_runs = true, .are_fast = true};
    for (int box = 0; box < all->count; box++) {
        const instruction *source = all->sources[box];
        const int64_t *edges = all->edges[l->column_loop] + box % all->interval_counts[l->column_loop];
        const int64_t apart = source->kind == INSTRUCTION_LOAD ? source->at.strides[l->column_loop] : 0;
        found.are_long_runs &= apart == 1 && edges[1] - edges[0] >= LONG_RUN;
        if (source->kind == INSTRUCTION_LOAD && source->operands[1] != NO_OPERAND) {
            found.are_fast &= apart == 1 && !p->instructions[source->operands[1]].at.strides[l->column_loop] &&
                              edges[1] - edges[0] >= LANES_MAX;
        } else if (apart != 0 && apart != 1) {
            found.transposes = true;
            found.are_fast &= row_stride(l, &source->at) == 1 && all->count == 1;
        }
    }
    return found;
}

/* False if the evaluator does as well. */
static bool choose_route(const preparation *how, const program *p, copy_launch *l) {
    const traits all = traits_of(l, p);
    const bool streams = cpu_streams(how, p->store.buffer);
    const int64_t pitch = row_stride(l, &p->store.at);
    l->unit_columns = even_part(l->columns, UNIT_POINTS, LANES_MAX);
    l->unit_rows = even_part(l->rows, UNIT_POINTS / l->unit_columns, 1);
    if (all.transposes && l->columns > STREAMED_BAND_COLUMNS) {
        l->route = STREAMED_COLUMNS;
        l->unit_columns = STREAMED_BAND_COLUMNS;
        l->unit_rows = even_part(l->rows, TALL_UNIT_ROWS, LANES_MAX);
        return all.are_fast && streams && pitch % LANES_MAX == 0 && l->rows >= LANES_MAX;
    }
    const instruction *only = l->pieces.count == 1 ? l->pieces.sources[0] : NULL;
    if (streams && all.are_fast && l->columns == 2 && pitch == 2 && only && row_stride(l, &only->at) == 1) {
        l->route = STREAMED_PAIRS;
        return true;
    }
    bool units_are_dense = l->unit_rows == 1 || (pitch == l->columns && l->unit_columns == l->columns);
    l->route = !streams ? BY_CACHE : all.are_long_runs ? STREAMED_RUNS : units_are_dense ? STREAMED_UNITS : BY_CACHE;
    return all.are_fast && (!all.transposes || l->route == STREAMED_UNITS);
}

static bool arrange(const preparation *how, const step *s, copy_launch *l) {
    const program *p = &s->program;
    if (s->kind != STEP_MAP || !p->loop_count || p->store.stored != INGOT_FLOAT32 ||
        p->store.at.strides[p->loop_count - 1] != 1 || !pieces_find(p, &l->pieces))
        return false;
    l->column_loop = p->loop_count - 1;
    l->row_loop = l->column_loop - 1;
    l->columns = p->loops[l->column_loop].size;
    l->rows = l->row_loop < 0 ? 1 : p->loops[l->row_loop].size;
    return l->rows * l->columns >= PLANE_POINTS_MIN && choose_route(how, p, l);
}

static void propose(const preparation *how, const step *s, candidates *out) {
    if (arrange(how, s, &(copy_launch){0}))
        candidates_add(out, "boxes");
}

static status prepare(const preparation *how, const step *s, const char *config, launch **out) {
    copy_launch made = {.kernels = cpu_of(how)->kernels};
    if (!arrange(how, s, &made))
        return cpu_refusal(config);
    const int64_t points = program_points(&s->program);
    made.row_units = ceil_div(made.rows, made.unit_rows);
    made.column_units = ceil_div(made.columns, made.unit_columns);
    made.units = points / (made.rows * made.columns) * made.row_units * made.column_units;
    const int64_t tasks = max_i64(1, min_i64(points / TASK_POINTS, cpu_of(how)->threads * 16L));
    made.task_units = ceil_div(made.units, tasks);
    TRY_ALLOC(*out = arena_copy(how->arena, &made, sizeof made));
    return NULL;
}

const tactic cpu_copy_tactic = {.name = "cpu.copy", .propose = propose, .prepare = prepare, .enqueue = enqueue};
