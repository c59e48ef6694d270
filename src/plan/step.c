#include "plan/step.h"

#include "base/arith.h"

bool step_keeps_private(const step *run, int buffer_index) {
    for (int i = 0; i < run->private_count; i++)
        if (run->private_buffers[i] == buffer_index)
            return true;
    return false;
}

typedef struct run_visit {
    const step *run;
    void (*visit)(void *user, int buffer, bool written);
    void *user;
} run_visit;

static void visit_unless_private(void *user, int used, bool written) {
    const run_visit *v = user;
    if (!step_keeps_private(v->run, used))
        v->visit(v->user, used, written);
}

void step_visit_buffers(const step *s, void (*visit)(void *user, int buffer, bool written), void *user) {
    for (int i = 0; i < s->part_count; i++)
        step_visit_buffers(&s->parts[i], visit_unless_private, &(run_visit){s, visit, user});
    if (s->kind == STEP_RUN)
        return;
    for (int i = 0; i < s->operand_count; i++)
        visit(user, s->operands[i].buffer, false);
    for (int i = 0; i < s->program.instruction_count; i++)
        if (s->program.instructions[i].kind == INSTRUCTION_LOAD)
            visit(user, s->program.instructions[i].buffer, false);
    for (int i = 0; i < s->result_count; i++)
        visit(user, s->results[i].buffer, true);
    for (int i = 0; i < s->program.instruction_count; i++)
        if (instruction_writes(&s->program.instructions[i]))
            visit(user, s->program.instructions[i].buffer, true);
    visit(user, s->output.buffer, true);
}

bool step_writes(const step *s, int buffer_index) {
    for (int i = 0; i < s->program.instruction_count; i++)
        if (instruction_writes(&s->program.instructions[i]) && s->program.instructions[i].buffer == buffer_index)
            return true;
    return s->output.buffer == buffer_index;
}

bool step_is_quantized(const step *s) {
    return s->kind == STEP_PRODUCT && (s->op->id == PRIMITIVE_CONV || s->op->id == PRIMITIVE_MATMUL) &&
           s->operand_count == QUANTIZED_OPERANDS;
}

dtype step_product_type(const step *s) {
    for (int i = 0; i < s->program.instruction_count; i++)
        if (s->program.instructions[i].kind == INSTRUCTION_PRODUCT)
            return s->program.instructions[i].type;
    return dtype_computed(s->operands[0].type);
}

bool step_is_gated(const step *s) {
    return s->kind == STEP_PRODUCT && program_points(&s->program) != shape_elements(&s->result);
}

bool step_result_view(const step *s, int buffer_index, dtype stored, const affine *at, view *out) {
    *out = (view){.buffer = buffer_index, .type = stored, .shape = s->result, .offset = at->offset};
    for (int i = s->program.loop_count - 1; i >= 0; i--) {
        const loop *l = &s->program.loops[i];
        if (l->scale == 1)
            out->strides[l->axis] = at->strides[i];
        else if (at->strides[i] != out->strides[l->axis] * l->scale)
            return false;
    }
    return !step_is_gated(s);
}

static instruction load_of(const view *from) {
    return (instruction){.kind = INSTRUCTION_LOAD,
                         .type = dtype_computed(from->type),
                         .operands = {NO_OPERAND, NO_OPERAND, NO_OPERAND},
                         .buffer = from->buffer,
                         .stored = from->type,
                         .at.offset = from->offset};
}

void step_finish_as_map(const step *s, int from, const view *partial, instruction *room, step *out) {
    *out = (step){.kind = STEP_MAP, .program = s->program, .output = s->output, .workspace = s->workspace};
    program *body = &out->program;
    body->instructions = memcpy(room, body->instructions, (size_t)body->instruction_count * sizeof *room);
    for (int n = 0; n < body->instruction_count; n++) {
        instruction *load = &body->instructions[n];
        if (n != from && (load->kind != INSTRUCTION_PRODUCT || !step_is_gated(s)))
            continue;
        int64_t shift = load->kind == INSTRUCTION_PRODUCT ? load->at.offset : 0;
        const dtype type = load->type;
        *load = load_of(partial);
        load->type = dtype_is_float(type) && !dtype_is_float(partial->type) ? type : load->type;
        load->at.offset += shift * partial->strides[step_column_axis(s)];
        for (int i = 0; i < body->loop_count; i++)
            load->at.strides[i] = partial->strides[body->loops[i].axis] * body->loops[i].scale;
    }
    program_prune(body);
    program_simplify_loops(body);
}

void step_without_epilogue(const step *s, const view *to, instruction *product, step *out) {
    *out = *s;
    out->output = *to;
    *product = (instruction){INSTRUCTION_PRODUCT, to->type, {NO_OPERAND, NO_OPERAND, NO_OPERAND}};
    program *body = &out->program;
    *body = (program){.instruction_count = 1, .instructions = product, .store = {to->buffer, to->type, {to->offset}}};
    for (int axis = 0; axis < to->shape.rank; axis++) {
        if (to->shape.dims[axis] == 1)
            continue;
        body->store.at.strides[body->loop_count] = to->strides[axis];
        body->loops[body->loop_count++] = (loop){.size = to->shape.dims[axis], .axis = axis, .scale = 1};
    }
}

void step_copy(const view *from, const view *to, instruction *load, step *out) {
    *out = (step){.kind = STEP_MAP, .output = *to};
    program *body = &out->program;
    *load = load_of(from);
    body->store.buffer = to->buffer;
    body->store.stored = to->type;
    body->store.at.offset = to->offset;
    for (int axis = 0; axis < to->shape.rank; axis++) {
        if (to->shape.dims[axis] == 1)
            continue;
        load->at.strides[body->loop_count] = from->strides[axis];
        body->store.at.strides[body->loop_count] = to->strides[axis];
        body->loops[body->loop_count++].size = to->shape.dims[axis];
    }
    body->instruction_count = 1;
    body->instructions = load;
    program_simplify_loops(body);
}

double step_flops(const step *s) {
    double elements = (double)shape_elements(&s->result), of_parts = 0;
    for (int i = 0; i < s->part_count; i++)
        of_parts += step_flops(&s->parts[i]);
    if (s->kind != STEP_PRODUCT)
        return of_parts;
    const shape *first = &s->operands[0].shape, *second = &s->operands[1].shape;
    if (s->op->id == PRIMITIVE_CONV)
        return 2 * elements * (double)shape_elements(second) / (double)second->dims[0];
    if (s->op->id == PRIMITIVE_MATMUL || s->op->id == PRIMITIVE_PACKED_MATMUL)
        return 2 * elements * (double)first->dims[first->rank - 1];
    double scores = elements / (double)s->result.dims[3] * (double)second->dims[2];
    return (s->attributes.attention.causal ? 1 : 2) * scores * (double)(first->dims[3] + s->result.dims[3]);
}

static double view_bytes(const view *of) {
    double bytes = (double)dtype_size(of->type);
    for (int axis = 0; axis < of->shape.rank; axis++)
        bytes *= of->strides[axis] ? (double)of->shape.dims[axis] : 1;
    return bytes;
}

/* Whether it comes from an earlier part of the run, if there is one. */
static bool is_passed_on(const step *run, const step *reader, int buffer_index) {
    for (const step *s = run ? run->parts : reader; s < reader; s++)
        if (step_writes(s, buffer_index))
            return true;
    return false;
}

/* `run` is NULL, or has the step as a part. */
static double moved_bytes(const step *s, const step *run) {
    const program *body = &s->program;
    double bytes = run && step_keeps_private(run, s->output.buffer) ? 0 : view_bytes(&s->output);
    for (int i = 0; i < s->operand_count; i++)
        bytes += is_passed_on(run, s, s->operands[i].buffer) ? 0 : view_bytes(&s->operands[i]);
    for (const instruction *i = body->instructions; i && i < body->instructions + body->instruction_count; i++) {
        if (!instruction_has_buffer(i) || is_passed_on(run, s, i->buffer))
            continue;
        int64_t points = 1, span = 1;
        for (int k = 0; k < body->loop_count; k++) {
            points *= i->at.strides[k] ? body->loops[k].size : 1;
            span += abs_i64(i->at.strides[k]) * (body->loops[k].size - 1);
        }
        bytes += (double)(min_i64(points, span) * dtype_size(i->stored));
    }
    return bytes;
}

double step_bytes(const step *s) {
    double bytes = s->kind == STEP_RUN ? 0 : moved_bytes(s, NULL);
    for (int i = 0; i < s->part_count; i++)
        bytes += moved_bytes(&s->parts[i], s);
    return bytes;
}
