/* Compiles a program for the evaluator: drops what is unused, joins loops, and assigns registers. */
#include "backends/cpu/operation.h"

#define TALL_TILE_COLUMNS 64
#define STREAMED_COLUMNS_MIN 256

static bool held_alike(dtype a, dtype b) {
    return a != INGOT_FLOAT64 && b != INGOT_FLOAT64 && held_as_float(a) == held_as_float(b);
}

bool evaluator_accepts(const program *p) {
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
        if (!held_alike(i->type, i->kind == INSTRUCTION_LOAD ? i->stored : i->type))
            return false;
    return held_alike(p->instructions[p->instruction_count - 1].type, p->store.stored);
}

static int operand_count(const instruction *i) {
    switch (i->kind) {
    case INSTRUCTION_APPLY: return elementwise_rows[i->op].arity;
    case INSTRUCTION_LOAD: return 2;
    default: return 0;
    }
}

static apply_fn vector_code(const cpu_kernels *kernels, const operation *o) {
    elementwise_op op = o->source->op;
    dtype last = o->operand_types[elementwise_rows[op].arity - 1];
    bool logical = op == OP_NOT || op == OP_AND || op == OP_OR || op == OP_XOR || op == OP_EQUAL || op == OP_WHERE;
    bool orders = op == OP_MIN || op == OP_MAX || op == OP_RELU || op == OP_LESS || op == OP_LESS_EQUAL ||
                  op == OP_EQUAL || op == OP_WHERE;
    bool suits = dtype_is_float(last) || (last == INGOT_BOOL ? logical : held_as_float(last) && orders);
    return suits && held_as_float(o->operand_types[0]) ? kernels->find_apply(op, o->source->type) : NULL;
}

/* Whether it is a cast that would change nothing in a register. */
static bool is_idle(const program *p, const instruction *i) {
    return i->kind == INSTRUCTION_APPLY && i->op == OP_CAST && i->type == INGOT_FLOAT32 &&
           held_as_float(p->instructions[i->operands[0]].type);
}

static void compile_instruction(evaluator *e, const program *p, const int *numbers, operation *o) {
    const instruction *i = o->source;
    for (int k = 0; k < 3; k++) {
        bool present = k < operand_count(i) && i->operands[k] != NO_OPERAND;
        o->operands[k] = present ? numbers[i->operands[k]] : NO_OPERAND;
        o->operand_types[k] = present ? p->instructions[i->operands[k]].type : INGOT_DTYPE_NONE;
    }
    e->has_rows |= i->kind == INSTRUCTION_ROW;
    e->has_bounds |= i->kind == INSTRUCTION_INSIDE;
    if (i->kind == INSTRUCTION_APPLY)
        o->apply = vector_code(e->kernels, o);
    else if (i->kind == INSTRUCTION_LITERAL && held_as_float(i->type))
        o->literal.number = (float)scalar_cast(i->literal, i->type, INGOT_FLOAT32).f;
    else if (i->kind == INSTRUCTION_LITERAL)
        o->literal.integer = i->literal.i;
}

static status list_operations(arena *memory, const program *p, const int *results, evaluator *e) {
    bool needed[OPERATION_MAX] = {0};
    int numbers[OPERATION_MAX];
    TRY_ALLOC(e->operations = ARENA_NEW(memory, operation, p->instruction_count));
    for (int n = p->instruction_count - 1; n >= 0; n--) {
        needed[n] |= n == results[0] || n == results[1];
        for (int k = 0; needed[n] && k < operand_count(&p->instructions[n]); k++)
            if (p->instructions[n].operands[k] != NO_OPERAND)
                needed[p->instructions[n].operands[k]] = true;
    }
    for (int n = 0; n < p->instruction_count; n++) {
        if (!needed[n])
            continue;
        if (is_idle(p, &p->instructions[n])) {
            numbers[n] = numbers[p->instructions[n].operands[0]];
            continue;
        }
        numbers[n] = e->operation_count++;
        operation *o = &e->operations[numbers[n]];
        o->source = &p->instructions[n];
        if (instruction_has_address(o->source))
            TRY_ALLOC(o->at = ARENA_NEW(memory, address, 1));
        compile_instruction(e, p, numbers, o);
    }
    for (int k = 0; k < 2; k++)
        e->results[k] = results[k] == NO_OPERAND ? NO_OPERAND : numbers[results[k]];
    return NULL;
}

/* Access number n, where the store comes after the operations. False if it has no address. */
static bool access_of(evaluator *e, const program *p, int n, const affine **from, address **to) {
    bool is_store = n == e->operation_count;
    *from = is_store ? &p->store.at : &e->operations[n].source->at;
    *to = is_store ? &e->store_at : e->operations[n].at;
    return is_store ? e->stores : instruction_has_address(e->operations[n].source);
}

/* Puts a loop outside those of the group so far, as a part of the outermost if every address allows. */
static void add_loop(evaluator *e, const program *p, int group, int number) {
    const affine *from;
    address *to;
    int count = e->loop_counts[group];
    bool joins = count > 0;
    for (int n = 0; n <= e->operation_count; n++) {
        if (!access_of(e, p, n, &from, &to))
            continue;
        bool follows = count > 0 && from->strides[number] == to->strides[group][count - 1] * e->sizes[group][count - 1];
        to->strides[group][count] = from->strides[number];
        to->even &= group == ROWS || count == 0 || follows;
        joins &= follows;
    }
    if (joins)
        e->sizes[group][count - 1] *= p->loops[number].size;
    else
        e->sizes[group][e->loop_counts[group]++] = p->loops[number].size;
}

static void arrange_loops(evaluator *e, const program *p, const loop_order *order) {
    const affine *from;
    address *to;
    for (int n = 0; n <= e->operation_count; n++)
        if (access_of(e, p, n, &from, &to))
            *to = (address){.offset = from->offset, .even = true};
    e->sizes[ROWS][0] = e->sizes[COLUMNS][0] = 1;
    for (int n = order->row_count - 1; n >= 0; n--)
        add_loop(e, p, ROWS, order->rows[n]);
    for (int n = order->column_count - 1; n >= 0; n--)
        add_loop(e, p, COLUMNS, order->columns[n]);
    for (int group = 0; group < 2; group++)
        e->loop_counts[group] += e->loop_counts[group] == 0;

    e->cuts_columns = e->sizes[COLUMNS][0] >= LANES_MAX;
}

/* Tall tiles let a transposing access use whole cache lines, and let rows share the work on their columns' indices. */
static bool wants_tall_tiles(evaluator *e, const program *p) {
    const affine *from;
    address *to;
    for (int n = 0; n <= e->operation_count; n++)
        if (access_of(e, p, n, &from, &to) && to->strides[ROWS][0] == 1 && to->strides[COLUMNS][0] >= LANES_MAX)
            return true;
    int varies[OPERATION_MAX]; /* a bit for each group, along whose innermost loop the value changes */
    for (int n = 0; n < e->operation_count && e->sizes[ROWS][0] > 1; n++) {
        const operation *o = &e->operations[n];
        const bool is_given = o->source->kind == INSTRUCTION_ROW || o->source->kind == INSTRUCTION_PRODUCT;
        varies[n] = 0;
        for (int group = 0; group < 2; group++)
            varies[n] |= (is_given || (o->at && o->at->strides[group][0])) << group;
        for (int k = 0; k < 3; k++)
            varies[n] |= o->operands[k] == NO_OPERAND ? 0 : varies[o->operands[k]];
        if (o->source->kind == INSTRUCTION_LOAD && o->operands[1] != NO_OPERAND &&
            varies[o->operands[1]] == 1 << COLUMNS)
            return true;
    }
    return false;
}

/* A result never shares a register with its operands, which may repeat their elements. */
static void assign_registers(evaluator *e) {
    int last_use[OPERATION_MAX], free_after[OPERATION_MAX], count = 0;
    int64_t widest = 4;
    for (int n = 0; n < e->operation_count; n++) {
        last_use[n] = e->operation_count;
        for (int k = 0; k < 3; k++) {
            int operand = e->operations[n].operands[k];
            if (operand != NO_OPERAND && operand != e->results[0] && operand != e->results[1])
                last_use[operand] = n;
        }
    }
    for (int n = 0; n < e->operation_count; n++) {
        operation *o = &e->operations[n];
        widest = max_i64(widest, held_bytes(o->source->type));
        if (o->source->kind == INSTRUCTION_LITERAL)
            continue;
        while (o->target < count && free_after[o->target] >= n)
            o->target++;
        count += o->target == count;
        free_after[o->target] = last_use[n];
    }
    e->spare = count;
    e->tile_points = min_i64(TILE_POINTS_MAX, REGISTER_BYTES / ((count + 1) * widest));
    if (e->tile_points > LANES_MAX)
        e->tile_points -= e->tile_points % LANES_MAX;
    e->register_bytes = e->tile_points * widest;
}

static status create(const preparation *how, const program *p, const loop_order *order, const int *results,
                     bool may_stream, const evaluator **out) {
    evaluator *e = ARENA_NEW(how->arena, evaluator, 1);
    TRY_ALLOC(e);
    e->kernels = cpu_of(how)->kernels;
    e->stores = !results;
    e->store_buffer = p->store.buffer;
    e->stored = p->store.stored;
    const int last[2] = {p->instruction_count - 1, NO_OPERAND};
    TRY(list_operations(how->arena, p, results ? results : last, e));
    assign_registers(e);
    arrange_loops(e, p, order);
    e->tile_columns = wants_tall_tiles(e, p) ? min_i64(e->tile_points, TALL_TILE_COLUMNS) : e->tile_points;
    e->streams = may_stream && e->stored == INGOT_FLOAT32 && e->store_at.even && e->store_at.strides[COLUMNS][0] == 1 &&
                 !e->has_bounds && min_i64(e->tile_columns, e->sizes[COLUMNS][0]) >= STREAMED_COLUMNS_MIN &&
                 cpu_streams(how, e->store_buffer);
    *out = e;
    return NULL;
}

status evaluator_create(const preparation *how, const program *p, const loop_order *order, const int *results,
                        const evaluator **out) {
    return create(how, p, order, results, !results, out);
}

status evaluator_create_epilogue(const preparation *how, const step *s, int column_axis, const evaluator **out) {
    loop_order order = {0};
    for (int n = 0; n < s->program.loop_count; n++) {
        if (s->program.loops[n].axis == column_axis)
            order.columns[order.column_count++] = n;
        else
            order.rows[order.row_count++] = n;
    }
    return create(how, &s->program, &order, NULL, false, out); /* the product fetches its target's lines early */
}

region evaluator_extent(const evaluator *e) {
    int64_t totals[2] = {1, 1};
    for (int group = 0; group < 2; group++)
        for (int n = 0; n < e->loop_counts[group]; n++)
            totals[group] *= e->sizes[group][n];
    return (region){0, totals[ROWS], 0, totals[COLUMNS]};
}
