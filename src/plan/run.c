#include "plan/run.h"

#include "plan/step.h"

const step *run_costliest_part(const step *run) {
    const step *costliest = run->parts;
    for (const step *s = run->parts + 1; s < run->parts + run->part_count; s++)
        costliest = step_flops(s) + step_bytes(s) > step_flops(costliest) + step_bytes(costliest) ? s : costliest;
    return costliest;
}

typedef struct privacy {
    const plan *plan;
    step *run;
} privacy;

static void note_if_private(void *user, int used, bool written) {
    const privacy *of = user;
    step *run = of->run;
    const buffer *b = &of->plan->buffers[used];
    const ptrdiff_t first = run->parts - of->plan->unfused;
    if (written && b->kind == BUFFER_ARENA && b->first_step >= first && b->last_step < first + run->part_count &&
        !step_keeps_private(run, used))
        run->private_buffers[run->private_count++] = used;
}

status run_create(const plan *p, const step *first, int count, arena *memory, step *out) {
    const step *end = first + count, *costliest = run_costliest_part(&(step){.part_count = count, .parts = first});
    *out = (step){.kind = STEP_RUN,
                  .op = costliest->op,
                  .attributes = costliest->attributes,
                  .operand_count = costliest->operand_count,
                  .operands = costliest->operands,
                  .result = costliest->result,
                  .output = first->output,
                  .workspace = first->workspace,
                  .reads_only_weights = true,
                  .part_count = count,
                  .parts = first};
    size_t origin_count = 0, written_count = 0;
    for (const step *s = first; s < end; s++) {
        out->reads_only_weights &= s->reads_only_weights;
        origin_count += (size_t)s->origin_count;
        written_count += PROGRAM_STORES_MAX + (size_t)s->result_count;
    }
    TRY_ALLOC(out->origins = ARENA_NEW(memory, const char *, origin_count));
    TRY_ALLOC(out->private_buffers = ARENA_NEW(memory, int, written_count));
    for (const step *s = first; s < end; s++) {
        for (int i = 0; i < s->origin_count; i++)
            out->origins[out->origin_count++] = s->origins[i];
        step_visit_buffers(s, note_if_private, &(privacy){p, out});
        const bool only_fills = s->kind == STEP_MAP && s->program.instruction_count == 1 &&
                                s->program.instructions->kind == INSTRUCTION_LITERAL;
        if (s->value && !only_fills) {
            out->value = s->value;
            out->output = s->output;
        }
    }
    return NULL;
}
