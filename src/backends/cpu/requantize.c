#include "backends/cpu/requantize.h"

#include "backends/cpu/operation.h"

struct requantizer {
    const evaluator *epilogue;
    const operation *terms[REQUANTIZATION_TERMS], *residual; /* each may be NULL */
    requantization how;
};

/* Follows the epilogue from its product to its result. */
typedef struct walk {
    const evaluator *e;
    int at;
} walk;

/* Moves to the first operation that reads the current one, if it is an `op`, and gives its other operands. */
static const operation *advance(walk *w, elementwise_op op, const operation *others[2]) {
    const operation *all = w->e->operations;
    for (int n = w->at + 1; n < w->e->operation_count; n++) {
        const int *operands = all[n].operands;
        const bool is_second = operands[1] == w->at && (op == OP_ADD || op == OP_MUL);
        if (operands[0] != w->at && !is_second)
            continue;
        if (all[n].source->kind != INSTRUCTION_APPLY || all[n].source->op != op || !all[n].apply)
            return NULL;
        for (int k = 0; k < 2; k++)
            others[k] = operands[k + 1] == NO_OPERAND ? NULL : &all[operands[is_second && !k ? 0 : k + 1]];
        w->at = n;
        return &all[n];
    }
    return NULL;
}

static bool is_plain_load(const operation *o) {
    return o->source->kind == INSTRUCTION_LOAD && o->operands[0] == NO_OPERAND && o->operands[1] == NO_OPERAND;
}

static bool is_literal(const operation *o) {
    return o->source->kind == INSTRUCTION_LITERAL && held_as_float(o->source->type);
}

static bool suits_as_term(const operation *o) {
    return !o || is_literal(o) ||
           (is_plain_load(o) && o->source->stored == INGOT_FLOAT32 && o->at->strides[ROWS][0] == 0 &&
            (uint64_t)o->at->strides[COLUMNS][0] <= 1);
}

static bool read_grid(const operation *const parameters[2], code_grid *to) {
    to->step = parameters[0]->literal.number;
    to->zero_point = parameters[1]->literal.number;
    return is_literal(parameters[0]) && is_literal(parameters[1]);
}

static bool find_terms(walk *w, requantizer *r) {
    const operation *others[2];
    if (advance(w, OP_DEQUANTIZE, others) || advance(w, OP_MUL, others)) {
        r->terms[TERM_FACTOR] = others[0];
        r->terms[TERM_OFFSET] = others[1];
    }
    if (advance(w, OP_ADD, others))
        r->terms[TERM_BIAS] = others[0];
    return suits_as_term(r->terms[TERM_OFFSET]) && suits_as_term(r->terms[TERM_FACTOR]) &&
           suits_as_term(r->terms[TERM_BIAS]);
}

/* A ReLU before it only raises the lowest code to the zero point. */
static bool find_rounding(walk *w, code_grid *to) {
    const operation *others[2];
    const bool rectifies = advance(w, OP_RELU, others);
    const operation *codes = advance(w, OP_QUANTIZE, others);
    if (!codes || !read_grid(others, to) || !(to->step > 0))
        return false;
    const float lowest = codes->source->type == INGOT_INT8 ? INT8_MIN : 0;
    to->lowest = rectifies ? to->zero_point : lowest;
    to->highest = lowest + UINT8_MAX;
    return true;
}

static bool find_residual(const operation *o, requantizer *r) {
    const operation *all = r->epilogue->operations;
    r->how.residual_grid.step = 1;
    if (o->source->kind == INSTRUCTION_APPLY && o->source->op == OP_DEQUANTIZE) {
        if (!read_grid((const operation *[]){&all[o->operands[1]], &all[o->operands[2]]}, &r->how.residual_grid))
            return false;
        o = &all[o->operands[0]];
    }
    r->residual = o;
    const dtype type = r->how.residual_type = o->source->stored;
    return is_plain_load(o) && o->at->strides[COLUMNS][0] == 1 &&
           (type == INGOT_FLOAT32 || type == INGOT_UINT8 || type == INGOT_INT8);
}

/* Every other operand on the way is a load or a literal, so a walk that reaches the result has left nothing out. */
static bool find_stages(walk *w, requantizer *r) {
    const operation *others[2];
    if (!find_terms(w, r) || !find_rounding(w, &r->how.first))
        return false;
    r->how.dequantizes = advance(w, OP_DEQUANTIZE, others);
    if (r->how.dequantizes && !read_grid(others, &r->how.back))
        return false;
    if (r->how.dequantizes && advance(w, OP_ADD, others) &&
        !(find_residual(others[0], r) && find_rounding(w, &r->how.last)))
        return false;
    const dtype type = w->e->operations[w->at].source->type;
    return w->at == w->e->results[0] && w->e->stored == type && !dtype_is_half(type);
}

status requantizer_find(const evaluator *epilogue, arena *memory, const requantizer **out) {
    const evaluator *e = epilogue;
    requantizer r = {e};
    walk w = {e};
    while (w.at < e->operation_count && e->operations[w.at].source->kind != INSTRUCTION_PRODUCT)
        w.at++;
    *out = NULL;
    if (e->loop_counts[ROWS] > 1 || e->loop_counts[COLUMNS] > 1 || e->store_at.strides[COLUMNS][0] != 1 ||
        !find_stages(&w, &r))
        return NULL;
    requantizer *kept = ARENA_NEW(memory, requantizer, 1);
    TRY_ALLOC(kept);
    *kept = r;
    *out = kept;
    return NULL;
}

static block corner(char *base, dtype type, const address *at, const region *where) {
    const int64_t down = at->strides[ROWS][0], across = at->strides[COLUMNS][0];
    return (block){base + dtype_size(type) * (at->offset + where->row * down + where->column * across), down, across};
}

static block loaded(const operation *o, const invocation *call, const region *where) {
    return corner(call->buffers[o->source->buffer], o->source->stored, o->at, where);
}

void requantizer_finish(const requantizer *r, const invocation *call, float *product, int64_t row_stride,
                        const region *where) {
    const evaluator *e = r->epilogue;
    float neutral[REQUANTIZATION_TERMS] = {[TERM_FACTOR] = 1};
    requantization how = r->how;
    for (int k = 0; k < REQUANTIZATION_TERMS; k++) {
        const operation *o = r->terms[k];
        neutral[k] = o && is_literal(o) ? o->literal.number : neutral[k];
        how.terms[k] = o && !is_literal(o) ? loaded(o, call, where) : (block){&neutral[k]};
    }
    how.residual = r->residual ? loaded(r->residual, call, where) : (block){0};
    how.sums = (block){product, row_stride, 1};
    how.result = corner(call->buffers[e->store_buffer], e->stored, &e->store_at, where);
    e->kernels->requantize(&how, where->rows, where->columns);
}
