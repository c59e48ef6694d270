/* Lets the two ends of a concatenation's rows share memory, where one is finished with before the other is written.
 * A partial convolution's buffer, [new, kept, replaced], then has only the image's own pitch: each pixel's replaced
 * channels lie where the next pixel's new ones will. */
#include "base/arith.h"
#include "plan/planner.h"
#include "plan/step.h"

typedef struct overlap {
    int buffer;
    int64_t pitch, shared; /* elements of a row, and of each end */
    bool fits;             /* every access keeps to the same columns of each row */
    bool narrows;          /* in the second pass, which rewrites the accesses */
    int step;
    struct {
        int first, last;
    } ends[2]; /* the steps that touch each; `last` is -1 for none */
} overlap;

static int64_t narrowed(const overlap *o, int64_t elements) {
    return elements - elements / o->pitch * o->shared;
}

static void visit_access(overlap *o, int64_t *offset, int64_t *strides, const int64_t *sizes, int count) {
    const int64_t first = *offset % o->pitch;
    int64_t last = first;
    for (int i = 0; i < count; i++) {
        last += strides[i] % o->pitch * (sizes[i] - 1);
        o->fits &= strides[i] >= 0 || sizes[i] == 1;
        strides[i] = o->narrows ? narrowed(o, strides[i]) : strides[i];
    }
    o->fits &= *offset >= 0 && last < o->pitch;
    *offset = o->narrows ? narrowed(o, *offset) : *offset;
    const bool touches[] = {first < o->shared, last >= o->pitch - o->shared};
    for (int end = 0; end < 2; end++)
        if (touches[end]) {
            o->ends[end].first = (int)min_i64(o->ends[end].first, o->step);
            o->ends[end].last = o->step;
        }
}

static void visit_view(overlap *o, view *v) {
    if (v->buffer == o->buffer)
        visit_access(o, &v->offset, v->strides, v->shape.dims, v->shape.rank);
}

static void visit_step(overlap *o, step *s) {
    program *p = &s->program;
    int64_t sizes[LOOP_MAX];
    for (int n = 0; n < p->loop_count; n++)
        sizes[n] = p->loops[n].size;
    for (int i = 0; i < s->operand_count; i++)
        visit_view(o, &s->operands[i]);
    visit_view(o, &s->output);
    for (instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
        if (instruction_has_buffer(i) && i->buffer == o->buffer) {
            o->fits &= i->kind != INSTRUCTION_LOAD || instruction_is_plain_load(i);
            visit_access(o, &i->at.offset, i->at.strides, sizes, p->loop_count);
        }
    if (p->instruction_count && p->store.buffer == o->buffer)
        visit_access(o, &p->store.at.offset, p->store.at.strides, sizes, p->loop_count);
}

static void visit_steps(overlap *o, const plan *made) {
    const buffer *b = &made->buffers[o->buffer];
    for (o->step = b->first_step; o->step <= b->last_step; o->step++)
        visit_step(o, &made->unfused[o->step]);
}

/* `kept` is a slice of a concatenation that leaves out one end. */
static void overlap_ends(const planner *p, const node *kept) {
    const node *concat = kept->inputs[0];
    const int axis = concat->attributes->concat.axis;
    const view *whole = facts_of(p, concat)->reserved;
    if (!whole || facts_of(p, concat)->home || whole->strides[axis] != 1)
        return;
    buffer *b = &p->plan->buffers[whole->buffer];
    const int64_t pitch = concat->shape.dims[axis], shared = pitch - kept->shape.dims[axis];
    overlap o = {whole->buffer, pitch, shared, .fits = true, .ends = {{INT32_MAX, -1}, {INT32_MAX, -1}}};
    /* Rows must stay as aligned as they were. */
    if (b->kind != BUFFER_ARENA || b->first_step < 0 || !shared || 2 * shared > pitch ||
        shared * dtype_size(whole->type) % 16)
        return;
    visit_steps(&o, p->plan);
    const int later = o.ends[1].first > o.ends[0].first;
    if (!o.fits || o.ends[later].last < 0 || o.ends[!later].last >= o.ends[later].first)
        return;
    p->plan->unfused[o.ends[later].first].overwrites = o.narrows = true;
    visit_steps(&o, p->plan);
    b->size_bytes = (narrowed(&o, node_elements(concat)) + shared) * dtype_size(whole->type);
}

void planner_overlap_rows(planner *p) {
    for (size_t i = 0; i < p->computed.count; i++) {
        const node *n = node_list_walk(&p->computed, i, 1);
        if (node_is(n, PRIMITIVE_SLICE) && node_is(n->inputs[0], PRIMITIVE_CONCAT) &&
            facts_of(p, n->inputs[0])->use_count == 1)
            overlap_ends(p, n);
    }
}
