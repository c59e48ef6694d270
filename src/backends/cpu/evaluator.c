/* Cuts a region into tiles, and runs the operations on each. */
#include "backends/cpu/operation.h"

typedef struct frame {
    _Alignas(64) char registers[REGISTER_BYTES];
    block values[OPERATION_MAX];
    tile tile;
    const evaluation *with;
    const region *whole;
} frame;

/* Field by field: a wider read of fields that were just written would wait for every store before them. */
static void block_set(block *to, block from) {
    to->data = from.data;
    to->row_stride = from.row_stride;
    to->column_stride = from.column_stride;
}

static bool is_uniform(const block *value) {
    return value->row_stride == 0 && value->column_stride == 0;
}

/* Copies a value of floats to a register. */
static block hold(const tile *t, const block *value, void *memory) {
    int64_t rows = value->row_stride ? t->where.rows : 1, columns = value->column_stride ? t->where.columns : 1;
    t->evaluator->kernels->copy(value, &(block){memory, columns, 1}, rows, columns);
    return block_in(memory, rows, columns);
}

static block read_given(const frame *f, const instruction *i, void *memory) {
    const region *where = &f->tile.where;
    block value = f->with->given[i->kind == INSTRUCTION_ROW ? i->extent : 0];
    value.data = (char *)value.data + held_bytes(i->type) * ((where->row - f->whole->row) * value.row_stride +
                                                             (where->column - f->whole->column) * value.column_stride);
    return value.column_stride > 1 ? hold(&f->tile, &value, memory) : value;
}

/* Runs as one long row if every block allows. */
static void apply_blocks(const evaluator *e, const operation *o, block *operands, const block *to, int64_t rows,
                         int64_t columns) {
    bool joins = rows > 1 && to->row_stride == columns;
    for (int k = 0; k < 3; k++)
        joins &= is_uniform(&operands[k]) ||
                 (operands[k].row_stride == columns && (columns == 1 || operands[k].column_stride));
    if (joins) {
        for (int k = 0; k < 3; k++)
            operands[k].column_stride = !is_uniform(&operands[k]);
        columns *= rows;
        rows = 1;
    }
    if (o->apply)
        o->apply(operands, to, rows, columns);
    else
        apply_scalar(e->kernels, o, operands, to, rows, columns);
}

static const block *operand_of(const frame *f, const operation *o, int k) {
    static const block absent = {0};
    return o->operands[k] == NO_OPERAND ? &absent : &f->values[o->operands[k]];
}

/* Returns no data if the result went straight to the store's memory. */
static block apply(frame *f, int number, void *memory) {
    const evaluator *e = f->tile.evaluator;
    const operation *o = &e->operations[number];
    bool is_stored = e->stores && number == e->results[0];
    const block *first = operand_of(f, o, 0), *second = operand_of(f, o, 1);
    if (o->source->op == OP_AND && o->apply && is_uniform(first) && is_uniform(second)) {
        *(float *)memory = *(float *)first->data * *(float *)second->data;
        return block_in(memory, 1, 1);
    }
    if (o->source->op == OP_WHERE && o->apply && is_uniform(first)) {
        const block *chosen = operand_of(f, o, *(float *)first->data != 0 ? 1 : 2);
        bool in_register = (uintptr_t)chosen->data - (uintptr_t)f->registers < sizeof f->registers;
        return in_register && !is_stored ? hold(&f->tile, chosen, memory) : *chosen;
    }
    if (is_stored && o->source->op == OP_CAST && held_as_float(o->operand_types[0]) && o->source->type == e->stored &&
        (e->stored == INGOT_INT32 || e->stored == INGOT_INT64) && tile_store_truncated(&f->tile, first))
        return (block){0};
    block operands[3];
    for (int k = 0; k < 3; k++)
        block_set(&operands[k], *operand_of(f, o, k));
    const region *where = &f->tile.where;
    int64_t rows = operands[0].row_stride || operands[1].row_stride || operands[2].row_stride ? where->rows : 1;
    int64_t columns =
        operands[0].column_stride || operands[1].column_stride || operands[2].column_stride ? where->columns : 1;
    block direct;
    if (is_stored && rows == where->rows && columns == where->columns && tile_destination(&f->tile, &direct)) {
        apply_blocks(e, o, operands, &direct, rows, columns);
        return (block){0};
    }
    apply_blocks(e, o, operands, &(block){memory, columns, 1}, rows, columns);
    return block_in(memory, rows, columns);
}

static block run_operation(frame *f, int number) {
    const evaluator *e = f->tile.evaluator;
    operation *o = &e->operations[number];
    void *memory = f->registers + o->target * e->register_bytes;
    switch (o->source->kind) {
    case INSTRUCTION_LITERAL: return (block){&o->literal, 0, 0};
    case INSTRUCTION_INDEX: return tile_index(&f->tile, o, memory);
    case INSTRUCTION_INSIDE: return tile_inside(&f->tile, o, memory);
    case INSTRUCTION_LOAD: return tile_load(&f->tile, o, operand_of(f, o, 0), operand_of(f, o, 1), memory);
    case INSTRUCTION_APPLY: return apply(f, number, memory);
    default: return read_given(f, o->source, memory);
    }
}

static void run_tile(frame *f) {
    const evaluator *e = f->tile.evaluator;
    const region *where = &f->tile.where;
    if (e->stores && e->tile_columns < e->tile_points)
        tile_prefetch_below(&f->tile);
    for (int n = 0; n < e->operation_count; n++)
        block_set(&f->values[n], run_operation(f, n));
    if (e->stores) {
        if (f->values[e->results[0]].data)
            tile_store(&f->tile, e->operations[e->results[0]].source->type, &f->values[e->results[0]]);
        return;
    }
    block results[2] = {f->values[e->results[0]], e->results[1] == NO_OPERAND ? (block){0} : f->values[e->results[1]]};
    if (!results[0].column_stride && where->columns > 1 && held_as_float(e->operations[e->results[0]].source->type)) {
        block spread = {f->registers + e->spare * e->register_bytes, where->columns, 1};
        e->kernels->copy(&results[0], &spread, where->rows, where->columns);
        results[0] = spread;
    }
    f->with->sink(f->with->user, where, results);
}

/* Sets one group's indices, and returns what is left of this pass of its innermost loop. */
static int64_t locate(tile *t, int group, int64_t flat) {
    const int64_t *sizes = t->evaluator->sizes[group];
    int last = t->evaluator->loop_counts[group] - 1;
    for (int n = 0; n < last; n++) {
        t->indices[group][n] = flat % sizes[n];
        flat /= sizes[n];
    }
    t->indices[group][last] = flat;
    return sizes[0] - t->indices[group][0];
}

/* Runs the frame's tile, in pieces if it is too large for the registers. */
static void run_tiles_down(frame *f) {
    tile *t = &f->tile;
    const int64_t row = t->where.row, rows = t->where.rows, index = t->indices[ROWS][0];
    const int64_t points = t->evaluator->tile_points;
    const int64_t height = rows * t->where.columns <= points ? rows : points / t->where.columns;
    for (int64_t done = 0; done < rows; done += height) {
        t->where.row = row + done;
        t->where.rows = min_i64(height, rows - done);
        t->indices[ROWS][0] = index + done;
        run_tile(f);
    }
    t->where.row = row;
    t->where.rows = rows;
    t->indices[ROWS][0] = index;
}

/* Tiles end where a pad or a join changes its source, so that each reads one source with no masks. */
static void run_tiles_across(frame *f, int64_t width, int64_t rows) {
    tile *t = &f->tile;
    const evaluator *e = t->evaluator;
    const int64_t end = f->whole->column + f->whole->columns;
    region *at = &t->where;
    for (at->column = f->whole->column; at->column < end; at->column += at->columns) {
        const int64_t pass = locate(t, COLUMNS, at->column);
        if (at->column == f->whole->column)
            at->rows = e->has_bounds ? tile_span(t, ROWS, rows) : rows;
        at->columns = min_i64(e->cuts_columns ? min_i64(width, pass) : width, end - at->column);
        if (e->has_bounds && e->cuts_columns)
            at->columns = tile_span(t, COLUMNS, at->columns);
        t->even = at->columns <= pass;
        run_tiles_down(f);
    }
}

void evaluator_run(const evaluator *e, const evaluation *with, const region *where) {
    frame f;
    f.with = with;
    f.whole = where;
    f.tile.evaluator = e;
    f.tile.call = with->call;
    f.tile.even = false;
    region *at = &f.tile.where;
    *at = (region){.row = where->row};
    int64_t width = min_i64(where->columns, e->tile_columns);
    width = e->cuts_columns ? min_i64(width, e->sizes[COLUMNS][0]) : width;
    const int64_t height = e->tile_points / (e->has_bounds ? min_i64(width, LANES_MAX) : width);
    const int64_t end = where->row + where->rows;
    for (; at->row < end; at->row += at->rows)
        run_tiles_across(&f, width, min_i64(min_i64(height, end - at->row), locate(&f.tile, ROWS, at->row)));
    if (e->streams)
        e->kernels->finish_streams();
}

void evaluator_list_prefetches(const evaluator *e, const invocation *call, const region *where, prefetch_list *list) {
    tile t = {e, call, *where};
    t.where.rows = min_i64(where->rows, locate(&t, ROWS, where->row));
    t.even = where->columns <= locate(&t, COLUMNS, where->column);
    tile_list_prefetches(&t, list);
}

void evaluator_finish(const evaluator *e, const invocation *call, float *product, int64_t row_stride,
                      const region *where) {
    evaluator_run(e, &(evaluation){.call = call, .given = {{product, row_stride, 1}}}, where);
}
