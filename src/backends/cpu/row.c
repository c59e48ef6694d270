/* Reductions, norms and softmax, in two passes over each unit: one gathers statistics, and one runs the program on
 * them. A task does both while the unit is in cache. When units are too few for the threads, each is split into parts,
 * whose statistics meet in the workspace between the passes. */
#include <math.h>

#include "backends/cpu/row.h"

typedef struct row_launch {
    launch base;
    row_layout layout;
    row_rule rule;
    const evaluator *gather, *finish;
    int64_t units, parts;
    int64_t row_pitch, column_pitch; /* from a point of a unit to its pair */
    int64_t pair_count;
    apply_fn combine;         /* for a plain reduction of a few layers, which needs no pairs; else NULL */
    const row_window *window; /* NULL unless those layers are plain memory */
} row_launch;

typedef struct row_job {
    const row_launch *launch;
    const invocation *call;
} row_job;

typedef struct gathering {
    const row_launch *launch;
    const cpu_kernels *kernels;
    int64_t row, column; /* of the first pair */
    pairs *pairs;
} gathering;

static bool accepts(const step *s) {
    if (s->kind != STEP_ROW || !evaluator_accepts(&s->program))
        return false;
    const instruction *all = s->program.instructions;
    dtype type = all[all[row_instruction(&s->program)].operands[0]].type;
    statistic kind = row_rule_of(s).kind;
    return dtype_is_float(type) || row_rule_of(s).sums_integers ||
           (dtype_size(type) == 1 && (kind == STATISTIC_MAX || kind == STATISTIC_MIN));
}

static void propose(UNUSED const preparation *how, const step *s, candidates *out) {
    if (accepts(s))
        candidates_add(out, "tiles");
}

static void share_work(row_launch *l, int threads) {
    const row_layout *layout = &l->layout;
    l->units = row_unit_count(layout);
    l->column_pitch = layout->direction != ROW_ACROSS;
    l->row_pitch = layout->direction == ROW_STACKED ? round_up(layout->unit_columns, LANES_MAX) : !l->column_pitch;
    l->pair_count = layout->direction == ROW_DOWN ? layout->unit_columns : layout->unit_rows * l->row_pitch;
    int64_t worthwhile = layout->unit_rows * layout->unit_columns / TASK_POINTS;
    bool splits = layout->direction != ROW_STACKED && l->units < 4 * threads && l->units % threads != 0;
    l->parts = splits ? max_i64(1, min_i64(threads, worthwhile)) : 1;
    l->base.workspace_bytes = l->parts > 1 ? l->units * l->parts * l->pair_count * 2 * (int64_t)sizeof(double) : 0;
}

static status prepare(const preparation *how, const step *s, const char *config, launch **out) {
    if (!accepts(s))
        return cpu_refusal(config);
    row_launch *l = ARENA_NEW(how->arena, row_launch, 1);
    TRY_ALLOC(l);
    l->layout = row_layout_of(&s->program);
    l->rule = row_rule_of(s);
    share_work(l, cpu_of(how)->threads);
    const statistic kind = l->rule.kind;
    if (l->layout.direction == ROW_STACKED && l->rule.id == PRIMITIVE_REDUCE && !l->rule.finds_position &&
        !l->rule.sums_integers && kind != STATISTIC_PRODUCT)
        l->combine = cpu_of(how)->kernels->find_apply(kind == STATISTIC_SUM   ? OP_ADD
                                                      : kind == STATISTIC_MAX ? OP_MAX
                                                                              : OP_MIN,
                                                      INGOT_FLOAT32);
    if (l->combine)
        TRY(row_window_find(&s->program, &l->layout, kind, how->arena, &l->window));
    const int *operands = s->program.instructions[row_instruction(&s->program)].operands;
    const int results[2] = {operands[0], l->rule.finds_position ? operands[1] : NO_OPERAND};
    TRY(evaluator_create(how, &s->program, &l->layout.all, results, &l->gather));
    program rest;
    TRY(row_program(&l->rule, &s->program, how->arena, &rest));
    TRY(evaluator_create(how, &rest, l->rule.id == PRIMITIVE_REDUCE ? &l->layout.kept : &l->layout.all, NULL,
                         &l->finish));
    *out = &l->base;
    return NULL;
}

static void absorb_positions(const gathering *g, const block *results, int64_t row, int64_t columns, int64_t at) {
    const row_launch *l = g->launch;
    const float *x = (const float *)results[0].data + row * results[0].row_stride;
    const int64_t *positions = (const int64_t *)results[1].data + row * results[1].row_stride;
    const double sign = l->rule.kind == STATISTIC_MAX ? 1 : -1;
    if (!l->column_pitch) {
        double best = g->pairs->first[at];
        g->kernels->fold_row(l->rule.kind, x, columns, &best, &(double){0});
        for (int64_t n = 0; (n += g->kernels->find(x + n, columns - n, (float)best)) < columns; n++)
            pair_merge(&l->rule, g->pairs, at, x[n], (double)positions[n * results[1].column_stride]);
        return;
    }
    for (int64_t n = 0; n < columns; n++)
        if (!(sign * x[n] < sign * g->pairs->first[at + n]))
            pair_merge(&l->rule, g->pairs, at + n, x[n], (double)positions[n * results[1].column_stride]);
}

static void absorb_integers(const gathering *g, const block *values, int64_t row, int64_t columns, int64_t at) {
    const int64_t *x = (const int64_t *)values->data + row * values->row_stride, stride = values->column_stride;
    const int64_t together = g->launch->column_pitch ? 1 : columns;
    for (int64_t first = 0; first < columns; first += together) {
        uint64_t sum = 0;
        for (int64_t n = first; n < first + together; n++)
            sum += (uint64_t)x[n * stride];
        pair_merge(&g->launch->rule, g->pairs, at + first, (uint32_t)sum, (uint32_t)(sum >> 32));
    }
}

static void absorb_tile(void *user, const region *tile, const block *results) {
    const gathering *g = user;
    const row_launch *l = g->launch;
    int64_t at = (tile->row - g->row) * l->row_pitch + (tile->column - g->column) * l->column_pitch;
    const int64_t together = l->row_pitch || l->rule.finds_position || l->rule.sums_integers ? 1 : tile->rows;
    for (int64_t row = 0; row < tile->rows; row += together, at += l->row_pitch) {
        float *x = (float *)results[0].data + row * results[0].row_stride;
        if (l->rule.finds_position)
            absorb_positions(g, results, row, tile->columns, at);
        else if (l->rule.sums_integers)
            absorb_integers(g, results, row, tile->columns, at);
        else if (l->column_pitch)
            g->kernels->fold_columns(l->rule.kind, &(block){x, results[0].row_stride, 1}, together, tile->columns,
                                     g->pairs->first + at, g->pairs->second + at);
        else
            g->kernels->fold_row(l->rule.kind, x, tile->columns, g->pairs->first + at, g->pairs->second + at);
    }
}

static region part_of(const row_launch *l, region unit, int64_t part) {
    bool across = l->layout.direction == ROW_ACROSS;
    int64_t *start = across ? &unit.column : &unit.row, *count = across ? &unit.columns : &unit.rows;
    int64_t size = round_up(ceil_div(*count, l->parts), across ? LANES_MAX : 1);
    *start += part * size;
    *count = min_i64(size, *count - part * size);
    return unit;
}

static void run_layers(const row_launch *l, const evaluator *e, const evaluation *with, region part) {
    for (int64_t layer = 0; layer < l->layout.layers && part.rows > 0 && part.columns > 0; layer++) {
        if (with->sink)
            ((gathering *)with->user)->row = part.row;
        evaluator_run(e, with, &part);
        part.row += l->layout.rows;
    }
}

static void gather_part(const row_job *job, region part, pairs *into) {
    const row_launch *l = job->launch;
    pairs_reset(&l->rule, into, l->pair_count);
    gathering g = {l, job->call->queue->device->kernels, part.row, part.column, into};
    run_layers(l, l->gather, &(evaluation){.call = job->call, .sink = absorb_tile, .user = &g}, part);
}

static void finish_part(const row_job *job, region part, pairs *totals) {
    const row_launch *l = job->launch;
    const int64_t group = l->layout.group, count = l->pair_count / group;
    for (int64_t start = 0; group > 1 && start < l->pair_count; start += group)
        for (int64_t n = start + 1; n < start + group; n++)
            pair_merge(&l->rule, totals, start, totals->first[n], totals->second[n]);
    row_values values;
    pairs_finish(&l->rule, totals, l->layout.length, count, group, group, &values);
    evaluation with = {.call = job->call};
    for (int n = 0; n < GIVEN_MAX; n++)
        with.given[n] = (block){values.numbers[n], l->row_pitch, l->column_pitch};
    if (l->rule.id != PRIMITIVE_REDUCE) {
        run_layers(l, l->finish, &with, part);
        return;
    }
    if (l->layout.direction == ROW_ACROSS) {
        part = (region){0, 1, part.row, part.rows};
        with.given[0] = (block){&values, 0, 1};
    } else if (l->layout.direction == ROW_DOWN) {
        part = (region){part.row / l->layout.rows, 1, part.column / group, part.columns / group};
    }
    evaluator_run(l->finish, &with, &part);
}

typedef struct stacking {
    gathering at;
    float *totals;
} stacking;

static void stack_tile(void *user, const region *tile, const block *results) {
    const stacking *s = user;
    const row_launch *l = s->at.launch;
    const block totals = {s->totals + (tile->row - s->at.row) * l->row_pitch + tile->column - s->at.column,
                          l->row_pitch, 1};
    if (tile->row < l->layout.rows)
        s->at.kernels->copy(results, &totals, tile->rows, tile->columns);
    else
        l->combine((block[]){totals, {results->data, results->row_stride, 1}}, &totals, tile->rows, tile->columns);
}

static void stack_unit(void *user, int64_t unit, UNUSED int worker) {
    const row_job *job = user;
    const row_launch *l = job->launch;
    const region where = row_unit(&l->layout, unit);
    _Alignas(64) float totals[PAIRS_MAX];
    stacking s = {{l, job->call->queue->device->kernels, where.row, where.column}, totals};
    const block all = {totals, l->row_pitch, 1};
    if (l->window)
        row_window_fold(l->window, job->call, &where, &all);
    else
        run_layers(l, l->gather, &(evaluation){.call = job->call, .sink = stack_tile, .user = &s}, where);
    if (l->rule.how->reduce.kind == REDUCE_MEAN)
        s.at.kernels->find_apply(OP_DIV, INGOT_FLOAT32)((block[]){all, {&(float){(float)l->layout.length}}}, &all,
                                                        where.rows, where.columns);
    evaluator_run(l->finish, &(evaluation){.call = job->call, .given = {all}}, &where);
}

static void run_unit(void *user, int64_t unit, UNUSED int worker) {
    const row_job *job = user;
    const region where = row_unit(&job->launch->layout, unit);
    pairs totals;
    gather_part(job, where, &totals);
    finish_part(job, where, &totals);
}

/* Tasks go part by part, so that a thread takes the same part of every unit. */
static double *saved_pairs(const row_job *job, int64_t unit, int64_t part) {
    const row_launch *l = job->launch;
    return (double *)job->call->buffers[l->base.step->workspace] + (unit * l->parts + part) * 2 * l->pair_count;
}

static void run_gather(void *user, int64_t task, UNUSED int worker) {
    const row_job *job = user;
    const row_launch *l = job->launch;
    const int64_t unit = task % l->units, part = task / l->units;
    pairs totals;
    gather_part(job, part_of(l, row_unit(&l->layout, unit), part), &totals);
    memcpy(saved_pairs(job, unit, part), totals.first, (size_t)l->pair_count * sizeof(double));
    memcpy(saved_pairs(job, unit, part) + l->pair_count, totals.second, (size_t)l->pair_count * sizeof(double));
}

static void run_finish(void *user, int64_t task, UNUSED int worker) {
    const row_job *job = user;
    const row_launch *l = job->launch;
    const int64_t unit = task % l->units, part = task / l->units;
    pairs totals;
    pairs_reset(&l->rule, &totals, l->pair_count);
    for (int64_t other = 0; other < l->parts; other++) {
        const double *saved = saved_pairs(job, unit, other);
        for (int64_t n = 0; n < l->pair_count; n++)
            pair_merge(&l->rule, &totals, n, saved[n], saved[l->pair_count + n]);
    }
    const region whole = row_unit(&l->layout, unit);
    finish_part(job, l->rule.id == PRIMITIVE_REDUCE ? whole : part_of(l, whole, part), &totals);
}

static status enqueue(launch *base, const invocation *call) {
    const row_launch *l = (const row_launch *)base;
    thread_pool *pool = call->queue->device->pool;
    row_job job = {l, call};
    thread_pool_run(pool, l->units * l->parts, l->combine ? stack_unit : l->parts == 1 ? run_unit : run_gather, &job);
    if (l->parts > 1)
        thread_pool_run(pool, l->rule.id == PRIMITIVE_REDUCE ? l->units : l->units * l->parts, run_finish, &job);
    return NULL;
}

const tactic cpu_row_tactic = {.name = "cpu.row", .propose = propose, .prepare = prepare, .enqueue = enqueue};
