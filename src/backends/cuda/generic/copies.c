/* The tactic for generic/copies.cu, which takes runs of the small steps that repack borrowed weights. */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/codegen/operands.h"
#include "backends/cuda/generic/copies_arguments.h"
#include "backends/cuda/launch/sequence.h"
#include "base/arith.h"
#include "plan/run.h"
#include "plan/step.h"

_Static_assert((int)COPIES_MAX == RUN_STEPS_MAX, "the kernel takes any run");

/* Past this, a kernel of its own with vector accesses repays its launch. */
enum { POINTS_MAX = 1 << 19 };

/* What a step's program comes to: `load` where every guard holds, and else zero. */
typedef struct copy {
    const instruction *load, *index;
    const instruction *guards[COPY_GUARDS];
    int guard_count;
} copy;

/* Whether it stays well within 32 bits at every point. */
static bool is_narrow(const program *p, const affine *at, int64_t more) {
    double reach = (double)abs_i64(at->offset) + (double)more;
    for (int n = 0; n < p->loop_count; n++)
        reach += (double)abs_i64(at->strides[n]) * (double)p->loops[n].size;
    return reach < INT32_MAX;
}

static bool add_guards(const program *p, int id, copy *to) {
    const instruction *i = &p->instructions[id];
    if (i->kind == INSTRUCTION_APPLY && i->op == OP_AND)
        return add_guards(p, i->operands[0], to) && add_guards(p, i->operands[1], to);
    for (int k = 0; k < to->guard_count; k++)
        if (to->guards[k] == i)
            return true;
    if (i->kind != INSTRUCTION_INSIDE || to->guard_count == COPY_GUARDS || !is_narrow(p, &i->at, i->extent))
        return false;
    to->guards[to->guard_count++] = i;
    return true;
}

static bool chooses_zero_outside(const program *p, const instruction *i) {
    if (i->kind != INSTRUCTION_APPLY || i->op != OP_WHERE)
        return false;
    const instruction *other = &p->instructions[i->operands[2]];
    return other->kind == INSTRUCTION_LITERAL && other->literal.i == 0; /* by its bits, so not -0 */
}

static bool is_movable(dtype type) {
    return dtype_is_half(type) || type == INGOT_FLOAT32;
}

static bool find_copy(const step *s, copy *out) {
    const program *p = &s->program;
    *out = (copy){0};
    if (s->kind != STEP_MAP || !s->reads_only_weights || p->loop_count > COPY_LOOPS || program_points(p) > POINTS_MAX ||
        p->store.watch || !is_movable(p->store.stored) || !is_narrow(p, &p->store.at, 0))
        return false;
    const instruction *i = &p->instructions[p->instruction_count - 1];
    /* A cast that rounds as the store does changes nothing. */
    for (;;)
        if (i->kind == INSTRUCTION_APPLY && i->op == OP_CAST &&
            (i->type == p->store.stored || i->type == INGOT_FLOAT32))
            i = &p->instructions[i->operands[0]];
        else if (chooses_zero_outside(p, i) && add_guards(p, i->operands[0], out))
            i = &p->instructions[i->operands[1]];
        else
            break;
    out->load = i;
    if (i->kind != INSTRUCTION_LOAD || !is_movable(i->stored) ||
        (i->operands[0] != NO_OPERAND && !add_guards(p, i->operands[0], out)))
        return false;
    if (i->operands[1] == NO_OPERAND)
        return is_narrow(p, &i->at, 0);
    out->index = &p->instructions[i->operands[1]];
    return !out->guard_count && instruction_is_plain_load(out->index) && out->index->stored == INGOT_INT64 &&
           is_narrow(p, &out->index->at, 0) && is_narrow(p, &i->at, i->extent * max_i64(abs_i64(i->index_stride), 1));
}

/* The copies have one pair of types, and none reads what another writes. */
static unsigned claim(const step *first, int available) {
    copy found[COPIES_MAX];
    unsigned lengths = 0;
    for (int n = 0; n < available && find_copy(&first[n], &found[n]); n++) {
        if (found[n].load->stored != found[0].load->stored || first[n].output.type != first->output.type)
            break;
        for (int k = 0; k < n; k++)
            if (found[n].load->buffer == first[k].output.buffer || found[k].load->buffer == first[n].output.buffer ||
                first[n].output.buffer == first[k].output.buffer)
                return lengths;
        lengths |= n ? 2u << n : 0;
    }
    return lengths;
}

static void propose(UNUSED const preparation *with, UNUSED const step *run, candidates *out) {
    candidates_add(out, "blocks");
}

static copy_affine affine_of(const program *p, const affine *at) {
    copy_affine made = {(int32_t)at->offset};
    for (int n = 0; n < p->loop_count; n++)
        made.strides[n] = (int32_t)at->strides[p->loop_count - 1 - n];
    return made;
}

static copy_part part_of(const program *p, const copy *of) {
    copy_part made = {.read = affine_of(p, &of->load->at),
                      .written = affine_of(p, &p->store.at),
                      .point_count = (uint32_t)program_points(p)};
    for (int n = 0; n < COPY_LOOPS - 1; n++)
        made.loops[n] = fast_divmod_make(n < p->loop_count ? p->loops[p->loop_count - 1 - n].size : 1);
    for (int k = 0; k < COPY_GUARDS; k++) {
        made.guards[k] = k < of->guard_count ? affine_of(p, &of->guards[k]->at) : (copy_affine){0};
        made.guard_extents[k] = k < of->guard_count ? (uint32_t)of->guards[k]->extent : 1;
    }
    if (of->index) {
        made.index = affine_of(p, &of->index->at);
        made.index_extent = (int32_t)of->load->extent;
        made.index_stride = (int32_t)of->load->index_stride;
    }
    return made;
}

static status build(sequence *to, const step *run, UNUSED const char *config) {
    copies_arguments a = {.part_count = run->part_count};
    kernel_field fields[1 + 3 * COPIES_MAX] = {{&a.fault_flag, FAULT_FLAG}};
    kernel_call call = {.arguments = &a, .arguments_bytes = sizeof a, .fields = fields, .field_count = 1};
    int64_t blocks = 0;
    dtype from = INGOT_DTYPE_NONE;
    for (int n = 0; n < run->part_count; n++) {
        const program *p = &run->parts[n].program;
        copy found;
        if (!find_copy(&run->parts[n], &found) || step_keeps_private(run, p->store.buffer))
            return unsuited("not a run of small copies");
        copy_part *made = &a.parts[n];
        *made = part_of(p, &found);
        made->first_block = (uint32_t)blocks;
        blocks += ceil_div(made->point_count, (int64_t)COPIES_THREADS * COPIES_THREAD_POINTS);
        from = found.load->stored;
        fields[call.field_count++] = (kernel_field){&made->from, {found.load->buffer}};
        fields[call.field_count++] = (kernel_field){&made->to, {p->store.buffer}};
        if (found.index)
            fields[call.field_count++] = (kernel_field){&made->indices, {found.index->buffer}};
    }
    call.grid = cuda_grid_of(blocks, COPIES_THREADS, 0, 0);
    text source = {to->with->device->allocator};
    cuda_print_type(&source, "From", from);
    cuda_print_type(&source, "To", run->parts->output.type);
    return sequence_append_generated(to, "generic/copies", &source, call);
}

RUN_TACTIC(copies, "cuda.copies", claim, propose, build);
