#include "runtime/overflow.h"

enum { FLOAT16_INFINITY = 0x7c00, FLOAT16_MAGNITUDE = 0x7fff };

/* Most recipes only move weights that are 16-bit already, and these are too large to read back. */
static status rounds_values(const graph *g, node *recipe, arena *scratch, bool *rounds) {
    node_list nodes;
    TRY(graph_order(g, &recipe, 1, scratch, &nodes));
    *rounds = false;
    for (size_t i = 0; i < nodes.count && !*rounds; i++) {
        const node *n = nodes.items[i];
        bool moves = n->op->traits & PRIMITIVE_IS_VIEW || node_is(n, PRIMITIVE_PAD) || node_is(n, PRIMITIVE_CONCAT) ||
                     node_applies(n, OP_CAST);
        /* A constant of rank 0 is a pad's fill. */
        *rounds = node_is(n, PRIMITIVE_CONSTANT) ? n->type != INGOT_FLOAT16 && n->shape.rank : !moves;
    }
    return NULL;
}

static status holds_infinity(const runtime *r, const buffer *b, const void *address, arena *scratch, bool *found) {
    device *d = r->device;
    void *stream = d->backend->queue_stream(r->queue);
    int64_t count = b->size_bytes / (int64_t)sizeof(uint16_t);
    uint16_t *values = ARENA_NEW(scratch, uint16_t, count);
    TRY_ALLOC(values);
    TRY(d->backend->copy(d, values, address, b->size_bytes, COPY_TO_HOST, stream));
    TRY(d->backend->wait(d, stream));
    for (int64_t i = 0; i < count; i++)
        *found |= (values[i] & FLOAT16_MAGNITUDE) == FLOAT16_INFINITY;
    return NULL;
}

static status check_constant(const runtime *r, const graph *g, const buffer *b, const void *address, bool *overflowed) {
    arena scratch = {r->allocator};
    bool rounds = false;
    status failure = rounds_values(g, b->recipe, &scratch, &rounds);
    if (!failure && rounds)
        failure = holds_infinity(r, b, address, &scratch, overflowed);
    arena_release(&scratch);
    return failure;
}

status overflow_warn(const runtime *r, const graph *g, const plan *p, void *const *addresses) {
    for (size_t i = 0; i < p->step_count && r->device->runs; i++) {
        const step *s = &p->steps[i];
        bool overflowed = false;
        for (int k = 0; s->kind == STEP_PRODUCT && k < s->operand_count && k < ATTENTION_BIAS; k++) {
            int index = s->operands[k].buffer;
            if (p->buffers[index].kind == BUFFER_CONSTANT && s->operands[k].type == INGOT_FLOAT16)
                TRY(check_constant(r, g, &p->buffers[index], addresses[index], &overflowed));
        }
        if (overflowed)
            report(&r->options->reporter, INGOT_LOG_WARNING,
                   "a constant of the %s has values that do not fit in float16 and become infinite; use --keep-fp32 "
                   "for that node, or --precision bf16",
                   step_format(s).text);
    }
    return NULL;
}
