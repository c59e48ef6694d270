/* Starts a plan with a step that copies its small inputs of one type into one buffer, where later steps read them.
 *
 * When an input moves, a recording of the plan has to be told so for each step that reads it, at a cost to the host.
 * With the parcel, that is one step. */
#include "base/arith.h"
#include "plan/planner.h"
#include "plan/step.h"

/* The copy takes a GPU about as long as the host needs to update a few steps. */
enum { READERS_MIN = 8, PARCEL_BYTES_MAX = 2 << 20, SMALL_INPUT_BYTES = 1 << 20 };

typedef struct parcel {
    dtype type; /* a buffer holds one */
    int count, buffer;
    int inputs[PARCEL_PARTS_MAX];
    int64_t starts_bytes[PARCEL_PARTS_MAX], size_bytes;
    bool is_read; /* by the step being visited */
} parcel;

static void choose_inputs(const planner *p, parcel *self) {
    for (size_t i = 0; i < p->inputs.count && self->count < PARCEL_PARTS_MAX; i++) {
        const view *input = p->inputs.items[i];
        int64_t size_bytes = p->buffers.items[input->buffer].size_bytes;
        if (input->type != self->type || !size_bytes || size_bytes > SMALL_INPUT_BYTES ||
            self->size_bytes + size_bytes > PARCEL_BYTES_MAX)
            continue;
        self->inputs[self->count] = input->buffer;
        self->starts_bytes[self->count++] = self->size_bytes;
        self->size_bytes += round_up(size_bytes, PARCEL_ALIGNMENT);
    }
}

/* -1 if the buffer is not in the parcel. */
static int find_part(const parcel *self, int buffer_index) {
    for (int part = 0; part < self->count; part++)
        if (self->inputs[part] == buffer_index)
            return part;
    return -1;
}

static void note_read(void *user, int buffer_index, UNUSED bool written) {
    parcel *self = user;
    self->is_read |= find_part(self, buffer_index) >= 0;
}

static bool has_many_readers(const planner *p, parcel *self) {
    int readers = 0;
    for (size_t i = 0; self->count && i < p->steps.count && readers < READERS_MIN; i++) {
        self->is_read = false;
        step_visit_buffers(&p->steps.items[i], note_read, self);
        readers += self->is_read;
    }
    return readers == READERS_MIN;
}

static void redirect(const parcel *self, int *buffer_index, int64_t *offset) {
    int part = find_part(self, *buffer_index);
    if (part < 0)
        return;
    *buffer_index = self->buffer;
    *offset += self->starts_bytes[part] / dtype_size(self->type);
}

static void redirect_reads(const parcel *self, step *s) {
    for (int i = 0; i < s->operand_count; i++)
        redirect(self, &s->operands[i].buffer, &s->operands[i].offset);
    for (int i = 0; i < s->program.instruction_count; i++) {
        instruction *load = &s->program.instructions[i];
        if (load->kind == INSTRUCTION_LOAD)
            redirect(self, &load->buffer, &load->at.offset);
    }
}

static view flat_view(const planner *p, int buffer_index, dtype type) {
    shape flat = {1, {p->buffers.items[buffer_index].size_bytes / dtype_size(type)}};
    return view_dense(buffer_index, type, &flat, NULL);
}

static status prepend_copy(planner *p, const parcel *self) {
    step copy = {.kind = STEP_OPAQUE, .op = primitive_get(PRIMITIVE_PARCEL), .operand_count = self->count};
    copy.output = flat_view(p, self->buffer, self->type);
    copy.result = copy.output.shape;
    TRY_ALLOC(copy.operands = ARENA_NEW(&p->plan->arena, view, self->count));
    for (int part = 0; part < self->count; part++)
        copy.operands[part] = flat_view(p, self->inputs[part], self->type);
    TRY(planner_add_buffer(p, (buffer){.kind = BUFFER_ARENA}, &copy.workspace));
    TRY_ALLOC(LIST_PUSH(&p->plan->arena, &p->steps, copy));
    memmove(p->steps.items + 1, p->steps.items, (p->steps.count - 1) * sizeof(step));
    p->steps.items[0] = copy;
    return NULL;
}

static status parcel_inputs_of(planner *p, dtype type) {
    parcel made = {type};
    choose_inputs(p, &made);
    if (!has_many_readers(p, &made))
        return NULL;
    TRY(planner_add_buffer(p, (buffer){BUFFER_ARENA, made.size_bytes}, &made.buffer));
    for (size_t i = 0; i < p->steps.count; i++)
        redirect_reads(&made, &p->steps.items[i]);
    return prepend_copy(p, &made);
}

status planner_parcel_inputs(planner *p) {
    unsigned types_seen = 0;
    for (size_t i = 0; i < p->inputs.count; i++) {
        dtype type = p->inputs.items[i]->type;
        if (!(types_seen >> type & 1))
            TRY(parcel_inputs_of(p, type));
        types_seen |= 1u << type;
    }
    return NULL;
}
