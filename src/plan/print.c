/* A plan as text: a line for each step, then its program. Buffers read in0, out0, c7 (a constant) or t7. */
#include <inttypes.h>

#include "plan/plan.h"

static void print_buffer(const plan *p, int index, dtype type, text *to) {
    const buffer *b = &p->buffers[index];
    static const char *const prefixes[] = {"in", "out", "c", "t"};
    text_print(to, "%s%d:%s", prefixes[b->kind], b->kind <= BUFFER_OUTPUT ? b->index : index, ingot_dtype_name(type));
}

static void print_strides(int64_t offset, const int64_t *strides, int count, text *to) {
    text_print(to, "[");
    for (int i = 0; i < count; i++)
        text_print(to, "%s%" PRId64, i ? "," : "", strides[i]);
    text_print(to, "]");
    if (offset)
        text_print(to, "%+" PRId64, offset);
}

static void print_view(const plan *p, const view *v, text *to) {
    text_print(to, " ");
    print_buffer(p, v->buffer, v->type, to);
    text_print(to, "<%s>", shape_format(&v->shape).text);
    print_strides(v->offset, v->strides, v->shape.rank, to);
}

static void print_instruction(const plan *p, const program *body, const instruction *i, text *to) {
    static const char *const kinds[] = {"literal", "index", "inside", "", "", "product", "row", "store ", "scale_row "};
    text_print(to, "%s", i->kind == INSTRUCTION_APPLY ? elementwise_rows[i->op].name : kinds[i->kind]);
    if (i->kind == INSTRUCTION_LITERAL && dtype_is_float(i->type))
        text_print(to, " %g", i->literal.f);
    else if (i->kind == INSTRUCTION_LITERAL)
        text_print(to, " %" PRId64, i->literal.i);
    else if (instruction_has_buffer(i))
        print_buffer(p, i->buffer, i->stored, to);
    if (instruction_has_address(i))
        print_strides(i->at.offset, i->at.strides, body->loop_count, to);
    for (int k = 0; k < 3; k++)
        if (i->operands[k] != NO_OPERAND)
            text_print(to, " %%%d", i->operands[k]);
}

static void print_program(const plan *p, const program *body, text *to) {
    text_print(to, "  for");
    for (int i = 0; i < body->loop_count; i++)
        text_print(to, " %" PRId64 "%s", body->loops[i].size, body->loops[i].reduced ? "r" : "");
    text_print(to, ":");
    for (int i = 0; i < body->instruction_count; i++) {
        text_print(to, " %%%d=", i);
        print_instruction(p, body, &body->instructions[i], to);
        text_print(to, ";");
    }
    text_print(to, " store");
    print_strides(body->store.at.offset, body->store.at.strides, body->loop_count, to);
    text_print(to, "\n");
}

void plan_print(const plan *p, text *to) {
    for (const step *s = p->steps; s < p->steps + p->step_count; s++) {
        text_print(to, "%s", s->op ? s->op->name : "map");
        for (int i = 0; i < s->operand_count; i++)
            print_view(p, &s->operands[i], to);
        text_print(to, " ->");
        print_view(p, &s->output, to);
        text_print(to, "\n");
        if (s->kind != STEP_OPAQUE)
            print_program(p, &s->program, to);
    }
}
