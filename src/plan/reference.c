/* Interprets a step's program one point at a time, and leaves the heavy primitives to their own references. */
#include "plan/reference.h"

#include <inttypes.h>

#include "plan/step.h"

typedef struct machine {
    const program *program;
    void *const *buffers;
    int64_t indices[LOOP_MAX];
    scalar heavy; /* what the PRODUCT or ROW instruction gives at this point */
    scalar gate;  /* what a PRODUCT instruction with an offset gives */
    float row_scale;
    bool writes;              /* if not, instructions store nothing */
    const instruction *fault; /* a load that met an index out of range */
    int64_t fault_index;
    scalar values[INSTRUCTION_MAX];
} machine;

/* Which loops to step through. */
typedef enum loop_choice { ALL_LOOPS, ALONG_ROW, ACROSS_ROWS } loop_choice;

static bool next_point(machine *m, loop_choice choice) {
    for (int i = m->program->loop_count - 1; i >= 0; i--) {
        const loop *l = &m->program->loops[i];
        if (choice != ALL_LOOPS && l->reduced != (choice == ALONG_ROW))
            continue;
        if (++m->indices[i] < l->size)
            return true;
        m->indices[i] = 0;
    }
    return false;
}

static int64_t address(const machine *m, const affine *at) {
    int64_t offset = at->offset;
    for (int i = 0; i < m->program->loop_count; i++)
        offset += m->indices[i] * at->strides[i];
    return offset;
}

static scalar convert(scalar value, dtype from, dtype to) {
    return dtype_is_float(from) == dtype_is_float(to) ? value : scalar_cast(value, from, to);
}

static scalar load(machine *m, const instruction *in) {
    if (in->operands[0] != NO_OPERAND && !m->values[in->operands[0]].i)
        return (scalar){0};
    int64_t at = address(m, &in->at);
    if (in->operands[1] != NO_OPERAND) {
        int64_t index = m->values[in->operands[1]].i;
        if (index < -in->extent || index >= in->extent) {
            m->fault = in;
            m->fault_index = index;
            return (scalar){0};
        }
        at += (index < 0 ? index + in->extent : index) * in->index_stride;
    }
    return convert(scalar_load(in->stored, m->buffers[in->buffer], at), in->stored, in->type);
}

static scalar apply(const machine *m, const instruction *in) {
    scalar operands[3];
    int arity = elementwise_rows[in->op].arity;
    for (int i = 0; i < arity; i++)
        operands[i] = m->values[in->operands[i]];
    scalar result =
        elementwise_apply(in->op, m->program->instructions[in->operands[arity - 1]].type, in->type, operands);
    return in->type == INGOT_FLOAT32 ? (scalar){.f = (float)result.f} : result;
}

static void store(const machine *m, const instruction *in, scalar value) {
    if (m->writes)
        scalar_store(in->stored, m->buffers[in->buffer], address(m, &in->at), value);
}

/* Runs the instructions below `end`. */
static void execute(machine *m, int end) {
    for (int i = 0; i < end; i++) {
        const instruction *in = &m->program->instructions[i];
        switch (in->kind) {
        case INSTRUCTION_LITERAL: m->values[i] = in->literal; break;
        case INSTRUCTION_INDEX: m->values[i].i = address(m, &in->at); break;
        case INSTRUCTION_INSIDE: m->values[i].i = (uint64_t)address(m, &in->at) < (uint64_t)in->extent; break;
        case INSTRUCTION_LOAD: m->values[i] = load(m, in); break;
        case INSTRUCTION_APPLY: m->values[i] = apply(m, in); break;
        case INSTRUCTION_PRODUCT: m->values[i] = in->at.offset ? m->gate : m->heavy; break;
        case INSTRUCTION_ROW: m->values[i] = m->heavy; break;
        case INSTRUCTION_STORE: store(m, in, m->values[i] = m->values[in->operands[0]]); break;
        case INSTRUCTION_SCALE_ROW:
            m->values[i].f = (float)m->values[in->operands[0]].f / m->row_scale;
            store(m, in, (scalar){.f = m->row_scale});
            break;
        }
    }
}

static void execute_and_store(machine *m) {
    const program *p = m->program;
    int last = p->instruction_count - 1;
    execute(m, last + 1);
    scalar_store(p->store.stored, m->buffers[p->store.buffer], address(m, &p->store.at),
                 convert(m->values[last], p->instructions[last].type, p->store.stored));
}

/* The type in which memory holds a `scalar` of this type as it is. */
static dtype scalar_type(dtype type) {
    return dtype_is_float(type) ? INGOT_FLOAT64 : type == INGOT_UINT64 ? type : INGOT_INT64;
}

static attributes along_first_axis(const step *s) {
    attributes how = s->attributes;
    *(s->op->id == PRIMITIVE_REDUCE ? &how.reduce.axes
      : s->op->id == PRIMITIVE_NORM ? &how.norm.axes
                                    : &how.softmax.axes) = 1;
    return how;
}

static void read_row(machine *m, int row_at, scalar *row) {
    const int *operands = m->program->instructions[row_at].operands;
    int64_t count = 0;
    do {
        execute(m, row_at);
        row[operands[1] == NO_OPERAND ? count++ : m->values[operands[1]].i] = m->values[operands[0]];
    } while (next_point(m, ALONG_ROW));
}

/* `given` holds the row primitive's values. */
static void find_row_scale(machine *m, const scalar *given, scalar *room) {
    const instruction *scaling = program_find(m->program, INSTRUCTION_SCALE_ROW);
    int64_t count = 0;
    do {
        m->heavy = given[count];
        execute(m, scaling->operands[0] + 1);
        room[count++] = m->values[scaling->operands[0]];
    } while (next_point(m, ALONG_ROW));
    m->row_scale = row_scale(m->program->store.stored, room, count);
}

static status run_rows(machine *m, const step *s, arena *scratch) {
    const program *p = m->program;
    const int row_at = (int)(program_row(p) - p->instructions);
    int64_t length = 1;
    for (int i = 0; i < p->loop_count; i++)
        length *= p->loops[i].reduced ? p->loops[i].size : 1;
    scalar *row = ARENA_NEW(scratch, scalar, 2 * length);
    TRY_ALLOC(row);
    bool reduces = s->op->id == PRIMITIVE_REDUCE;
    const instruction *heavy = &p->instructions[row_at];
    tensor x = tensor_dense(scalar_type(p->instructions[heavy->operands[0]].type), &SHAPE(length), row);
    tensor y = tensor_dense(scalar_type(heavy->type), &SHAPE(reduces ? 1 : length), row + length);
    attributes how = along_first_axis(s);
    do {
        read_row(m, row_at, row);
        if (s->op->reference)
            TRY(s->op->reference(&how, &x, 1, &y, scratch->allocator));
        else
            tensor_copy(&x, &y);
        const scalar *next = row + length;
        if (program_find(p, INSTRUCTION_SCALE_ROW))
            find_row_scale(m, next, row);
        do {
            m->heavy = dtype_is_float(heavy->type) ? *next++ : scalar_cast(*next++, y.type, heavy->type);
            execute_and_store(m);
        } while (!reduces && next_point(m, ALONG_ROW));
    } while (next_point(m, ACROSS_ROWS));
    return NULL;
}

static void product_coords(const machine *m, int64_t *coords) {
    memset(coords, 0, RANK_MAX * sizeof *coords);
    for (int i = 0; i < m->program->loop_count; i++)
        coords[m->program->loops[i].axis] += m->indices[i] * m->program->loops[i].scale;
}

static bool move_to_gate(const step *s, int64_t *coords) {
    coords[step_column_axis(s)] += s->result.dims[step_column_axis(s)] / 2;
    return step_is_gated(s);
}

static status run_primitive(const step *s, void *const *buffers, const tensor *result, arena *scratch) {
    tensor *operands = ARENA_NEW(scratch, tensor, s->operand_count);
    TRY_ALLOC(operands);
    for (int i = 0; i < s->operand_count; i++)
        operands[i] = view_tensor(&s->operands[i], buffers);
    return s->op->reference(&s->attributes, operands, s->operand_count, result, scratch->allocator);
}

static status run_product(machine *m, const step *s, arena *scratch) {
    dtype type = step_product_type(s);
    tensor product = tensor_dense(type, &s->result,
                                  arena_allocate(scratch, (size_t)shape_elements(&s->result), ingot_dtype_size(type)));
    TRY_ALLOC(product.data);
    TRY(run_primitive(s, m->buffers, &product, scratch));
    do {
        int64_t coords[RANK_MAX];
        product_coords(m, coords);
        m->heavy = tensor_get(&product, coords);
        if (move_to_gate(s, coords))
            m->gate = tensor_get(&product, coords);
        execute_and_store(m);
    } while (next_point(m, ALL_LOOPS));
    return NULL;
}

static status run_step(machine *m, const step *s, arena *scratch) {
    if (s->kind == STEP_ROW)
        return run_rows(m, s, scratch);
    if (s->kind == STEP_PRODUCT)
        return run_product(m, s, scratch);
    if (s->kind == STEP_OPAQUE) {
        tensor result = view_tensor(&s->output, m->buffers);
        return run_primitive(s, m->buffers, &result, scratch);
    }
    do
        execute_and_store(m);
    while (next_point(m, ALL_LOOPS));
    return NULL;
}

status step_reference(const step *s, void *const *buffers, const allocator *memory) {
    machine m = {&s->program, buffers, .writes = true};
    arena scratch = {.allocator = memory};
    status failure = run_step(&m, s, &scratch);
    arena_release(&scratch);
    if (failure || !m.fault)
        return failure;
    return status_make(INGOT_INVALID_ARGUMENT, "index %" PRId64 " is out of range for an axis of size %" PRId64,
                       m.fault_index, m.fault->extent);
}

double step_sample(const step *s, void *const *buffers, const int64_t *indices, int64_t *stored_at) {
    machine m = {&s->program, buffers};
    memcpy(m.indices, indices, (size_t)s->program.loop_count * sizeof *indices);
    tensor operands[ATTENTION_OPERANDS_MAX];
    for (int i = 0; i < s->operand_count; i++)
        operands[i] = view_tensor(&s->operands[i], buffers);
    int64_t coords[RANK_MAX];
    product_coords(&m, coords);
    m.heavy.f = s->op->sample(&s->attributes, operands, s->operand_count, coords);
    if (move_to_gate(s, coords))
        m.gate.f = s->op->sample(&s->attributes, operands, s->operand_count, coords);
    int last = s->program.instruction_count - 1;
    execute(&m, last + 1);
    *stored_at = address(&m, &s->program.store.at);
    return convert(m.values[last], s->program.instructions[last].type, INGOT_FLOAT64).f;
}
