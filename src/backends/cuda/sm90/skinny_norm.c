#include "backends/cuda/sm90/skinny_norm.h"

#include "backends/cuda/codegen/operands.h"
#include "plan/step.h"

/* Whether the step normalises what it loads, and stores that as it is. */
static bool is_plain_norm(const step *s) {
    const program *p = &s->program;
    if (s->kind != STEP_ROW || s->op->id != PRIMITIVE_NORM || s->attributes.norm.clamped || p->instruction_count != 2)
        return false;
    const instruction *load = p->instructions;
    return load->kind == INSTRUCTION_LOAD && load->operands[0] == NO_OPERAND && load->operands[1] == NO_OPERAND &&
           load->stored == p->store.stored && !p->store.watch;
}

unsigned skinny_norm_claim(const step *first, int available) {
    const step *product = first + 1;
    if (available < 2 || !is_plain_norm(first) || product->kind != STEP_PRODUCT || product->op->id != PRIMITIVE_MATMUL)
        return 0;
    const int normed = first->program.store.buffer;
    const bool reads_it_once = product->operands[0].buffer == normed && product->operands[1].buffer != normed &&
                               !program_loads_from(&product->program, normed);
    return (unsigned)reads_it_once << 2;
}

bool skinny_norm_of(const step *run, skinny_norm *out) {
    if (run->kind != STEP_RUN || run->part_count != 2 || !skinny_norm_claim(run->parts, 2))
        return false;
    const program *p = &run->parts[0].program;
    const view *x = &run->parts[1].operands[0];
    const int64_t rows = x->shape.dims[1];
    const int along = rows > 1;
    const affine *read = &p->instructions[0].at, *written = &p->store.at;
    if (x->shape.dims[0] != 1 || p->loop_count != along + 1 || !p->loops[along].reduced ||
        p->loops[along].size != x->shape.dims[2] || written->offset != x->offset || written->strides[along] != 1 ||
        (along && (p->loops[0].reduced || p->loops[0].size != rows || written->strides[0] != x->strides[1])))
        return false;
    const int64_t pitch = along ? read->strides[0] : x->shape.dims[2];
    const view source = {p->instructions[0].buffer, x->type, x->shape, read->offset, {0, pitch, read->strides[along]}};
    *out = (skinny_norm){run->parts, run->parts + 1, source, !step_keeps_private(run, x->buffer)};
    return operand_is_vectorised(&source, 2) && pitch >= x->shape.dims[2];
}
