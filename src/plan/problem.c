/* Digests of steps, under which tactic choices are cached. A change here only makes old entries miss. */
#include "plan/step.h"

/* Numbers are gathered and hashed a block at a time. */
typedef struct hasher {
    digest so_far;
    size_t count;
    int64_t numbers[128];
} hasher;

static digest finish(hasher *h) {
    h->so_far = digest_add_bytes(h->so_far, h->numbers, h->count * sizeof *h->numbers);
    h->count = 0;
    return h->so_far;
}

static void put_all(hasher *h, const int64_t *numbers, int count) {
    for (int i = 0; i < count; i++) {
        if (h->count == COUNT_OF(h->numbers))
            finish(h);
        h->numbers[h->count++] = numbers[i];
    }
}

#define PUT(h, ...) put_all(h, (int64_t[]){__VA_ARGS__}, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)))

/* An offset matters to a tactic only through its alignment. */
enum { ALIGNMENT_CLASSES = 8 };

static void put_attributes(hasher *h, const step *s) {
    const attributes *how = &s->attributes;
    int spatial = s->result.rank - 2;
    switch (s->op->id) {
    case PRIMITIVE_CONV:
        for (int i = 0; i < spatial; i++)
            PUT(h, how->conv.strides[i], how->conv.dilations[i], how->conv.pads_before[i], how->conv.pads_after[i]);
        PUT(h, how->conv.groups);
        break;
    case PRIMITIVE_ATTENTION:
        PUT(h, how->attention.causal,
            how->attention.zero_masked + 2 * how->attention.eight_bits + 4 * how->attention.mask_replaces);
        break;
    case PRIMITIVE_REDUCE: PUT(h, how->reduce.kind); break;
    case PRIMITIVE_NORM:
        PUT(h, how->norm.centred);
        PUT(h, how->norm.clamped);
        break;
    case PRIMITIVE_SOFTMAX: PUT(h, how->softmax.logarithm); break;
    case PRIMITIVE_SCATTER: PUT(h, how->scatter.axis, how->scatter.kind); break;
    case PRIMITIVE_SCAN: PUT(h, how->scan.axis, how->scan.kind); break;
    case PRIMITIVE_SORT: PUT(h, how->sort.axis, how->sort.descending); break;
    case PRIMITIVE_HOST: h->so_far = digest_combine(h->so_far, digest_string(how->host.name)); break;
    default: break;
    }
}

/* All but the sizes and strides. */
static void put_structure(hasher *h, const step *s) {
    PUT(h, s->kind, s->op ? (int)s->op->id : -1, s->allows_tf32 + 2 * s->allows_half_sums, s->output.type,
        s->operand_count);
    if (s->op)
        put_attributes(h, s);
    for (int i = 0; i < s->operand_count; i++)
        PUT(h, s->operands[i].type);
    for (int i = 0; i < s->program.instruction_count; i++) {
        const instruction *at = &s->program.instructions[i];
        PUT(h, at->kind, at->type, at->op, at->stored, at->operands[0], at->operands[1], at->operands[2]);
        if (at->kind == INSTRUCTION_PRODUCT)
            PUT(h, at->at.offset);
    }
}

static void put_view(hasher *h, const view *of) {
    PUT(h, of->shape.rank, of->offset % ALIGNMENT_CLASSES);
    put_all(h, of->shape.dims, of->shape.rank);
    put_all(h, of->strides, of->shape.rank);
}

static digest of_run(const step *run, digest (*of_part)(const step *)) {
    digest all = digest_string("run");
    for (const step *s = run->parts; s < run->parts + run->part_count; s++)
        all = digest_add(digest_combine(all, of_part(s)), step_keeps_private(run, s->output.buffer));
    return all;
}

digest step_problem(const step *s) {
    if (s->kind == STEP_RUN)
        return of_run(s, step_problem);
    const program *body = &s->program;
    hasher h = {0};
    put_structure(&h, s);
    for (int i = 0; i < s->operand_count; i++)
        put_view(&h, &s->operands[i]);
    if (s->kind == STEP_OPAQUE)
        put_view(&h, &s->output);
    if (s->op && s->op->id == PRIMITIVE_ATTENTION)
        PUT(&h, s->attributes.attention.causal_offset);
    PUT(&h, body->store.at.offset % ALIGNMENT_CLASSES);
    for (int i = 0; i < body->loop_count; i++)
        PUT(&h, body->loops[i].size, body->loops[i].reduced, body->loops[i].axis, body->store.at.strides[i]);
    for (int i = 0; i < body->instruction_count; i++) {
        const instruction *at = &body->instructions[i];
        if (!instruction_has_address(at))
            continue;
        PUT(&h, at->stored ? at->at.offset % ALIGNMENT_CLASSES : at->at.offset, at->extent, at->index_stride);
        put_all(&h, at->at.strides, body->loop_count);
    }
    return finish(&h);
}

digest step_family(const step *s) {
    if (s->kind == STEP_RUN)
        return of_run(s, step_family);
    hasher h = {0};
    put_structure(&h, s);
    if (s->kind == STEP_PRODUCT) {
        const view *second = &s->operands[1];
        if (s->op->id == PRIMITIVE_ATTENTION)
            PUT(&h, second->shape.dims[3], s->result.dims[3]);
        else if (s->op->id == PRIMITIVE_CONV)
            put_all(&h, second->shape.dims, second->shape.rank);
        else if (second->shape.dims[0] == 1 || second->strides[0] == 0)
            PUT(&h, second->shape.dims[1], second->shape.dims[2]);
    } else if (s->program.loop_count) {
        PUT(&h, s->program.loops[s->program.loop_count - 1].reduced);
    }
    return finish(&h);
}
