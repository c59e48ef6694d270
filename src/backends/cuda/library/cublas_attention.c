/* Any attention, as a product, a softmax and a product on one chunk of queries at a time. Scores are at least fp32, and
 * a chunk's take at most "chunk_mib" of workspace. The library has one batch axis: the other of the two is a loop. */
#include <math.h>

#include "backends/cuda/generic/row.h"
#include "backends/cuda/library/cublas.h"
#include "base/arith.h"

enum { ROW_ALIGNMENT = 8, BATCH_MAX = 1 << 15, CHUNK_ROWS_MULTIPLE = 128, SMALL_CHUNK_MIB = 36, LARGE_CHUNK_MIB = 200 };

typedef struct chunking {
    const step *step;
    view output;
    int batch_axis;
    int64_t batch, rows;  /* of a whole chunk */
    view scores, weights; /* [batch, rows, keys] */
    cublas_scratch scratch;
} chunking;

/* Where a chunk starts, on the first three axes, and its size. */
typedef struct chunk {
    int64_t start[3], batch, rows;
} chunk;

static view queries_of(const chunking *c, const view *v, const chunk *at) {
    view piece = {v->buffer,
                  v->type,
                  SHAPE(at->batch, at->rows, v->shape.dims[3]),
                  v->offset,
                  {v->strides[c->batch_axis], v->strides[2], v->strides[3]}};
    for (int axis = 0; axis < 3; axis++)
        piece.offset += at->start[axis] * v->strides[axis];
    return piece;
}

static view keys_of(const chunking *c, const view *v, const chunk *at) {
    int64_t sharing = c->output.shape.dims[1] / v->shape.dims[1];
    return queries_of(c, v, &(chunk){{at->start[0], at->start[1] / sharing, 0}, at->batch, v->shape.dims[2]});
}

static int push(program *p, instruction_kind kind, dtype type, elementwise_op op, int a, int b, int c) {
    p->instructions[p->instruction_count] = (instruction){.kind = kind, .type = type, .operands = {a, b, c}, .op = op};
    return p->instruction_count++;
}

static affine affine_of(const view *v) {
    return (affine){v->offset, {v->strides[0], v->strides[1], v->strides[2]}};
}

static int push_load(program *p, const view *from, dtype type) {
    int id = push(p, INSTRUCTION_LOAD, type, 0, NO_OPERAND, NO_OPERAND, NO_OPERAND);
    p->instructions[id].buffer = from->buffer;
    p->instructions[id].stored = from->type;
    p->instructions[id].at = affine_of(from);
    return id;
}

static int push_causal_mask(program *p, int score, int64_t last_key_of_first_row) {
    dtype type = p->instructions[score].type;
    int seen = push(p, INSTRUCTION_INSIDE, INGOT_BOOL, 0, NO_OPERAND, NO_OPERAND, NO_OPERAND);
    p->instructions[seen].at = (affine){last_key_of_first_row, {0, 1, -1}};
    p->instructions[seen].extent = max_i64(last_key_of_first_row + p->loops[1].size, 0);
    int hidden = push(p, INSTRUCTION_LITERAL, type, 0, NO_OPERAND, NO_OPERAND, NO_OPERAND);
    p->instructions[hidden].literal.f = -INFINITY;
    return push(p, INSTRUCTION_APPLY, type, OP_WHERE, seen, score, hidden);
}

/* The sum of the bias and the mask; NO_OPERAND if there is neither. The mask's tiles only save work, and go unread. */
static int push_bias(program *p, const chunking *c, const chunk *at) {
    const step *s = c->step;
    dtype type = c->scores.type;
    int terms[2], count = attention_has_bias(s->operand_count) + attention_has_mask(s->operand_count);
    for (int i = 0; i < count; i++) {
        view term = queries_of(c, &s->operands[ATTENTION_BIAS + i], at);
        terms[i] = push_load(p, &term, type);
    }
    if (count < 2)
        return count ? terms[0] : NO_OPERAND;
    if (!s->attributes.attention.mask_replaces)
        return push(p, INSTRUCTION_APPLY, type, OP_ADD, terms[0], terms[1], NO_OPERAND);
    int zero = push(p, INSTRUCTION_LITERAL, type, 0, NO_OPERAND, NO_OPERAND, NO_OPERAND);
    int kept = push(p, INSTRUCTION_APPLY, INGOT_BOOL, OP_EQUAL, terms[1], zero, NO_OPERAND);
    return push(p, INSTRUCTION_APPLY, type, OP_WHERE, kept, terms[0], terms[1]);
}

static status append_softmax(sequence *to, const chunking *c, const chunk *at) {
    const attention_attributes *how = &c->step->attributes.attention;
    instruction instructions[12];
    step softmax = {.kind = STEP_ROW, .op = primitive_get(PRIMITIVE_SOFTMAX), .workspace = c->step->workspace};
    program *p = &softmax.program;
    *p = (program){.loop_count = 3,
                   .loops = {{at->batch}, {at->rows}, {c->scores.shape.dims[2], true}},
                   .instructions = instructions,
                   .store = {c->weights.buffer, c->weights.type, affine_of(&c->weights)}};
    dtype type = c->scores.type;
    /* The scores are loaded last, which makes their layout the kernel's. */
    int bias = push_bias(p, c, at), score = push_load(p, &c->scores, type);
    if (bias != NO_OPERAND)
        score = push(p, INSTRUCTION_APPLY, type, OP_ADD, bias, score, NO_OPERAND);
    if (how->causal)
        score = push_causal_mask(p, score, at->start[2] + how->causal_offset);
    push(p, INSTRUCTION_ROW, type, 0, score, NO_OPERAND, NO_OPERAND);
    return row_append_softmax(to, &softmax, how->zero_masked);
}

static status append_chunk(sequence *to, chunking *c, const chunk *at) {
    const step *s = c->step;
    view k = keys_of(c, &s->operands[1], at);
    gemm scores = {queries_of(c, &s->operands[0], at), k, c->scores, {s->attributes.attention.scale}, s->allows_tf32};
    scores.b.shape = SHAPE(at->batch, k.shape.dims[2], k.shape.dims[1]);
    scores.b.strides[1] = 1;
    scores.b.strides[2] = k.strides[1];
    gemm mix = {c->weights, keys_of(c, &s->operands[2], at), queries_of(c, &c->output, at), NO_EPILOGUE,
                s->allows_tf32};
    scores.result.shape = mix.a.shape = SHAPE(at->batch, at->rows, k.shape.dims[1]);
    TRY(cublas_append(to, &scores, NULL, &c->scratch));
    TRY(append_softmax(to, c, at));
    return cublas_append(to, &mix, NULL, &c->scratch);
}

static dtype score_type(const step *s) {
    return s->operands[0].type == INGOT_FLOAT64 ? INGOT_FLOAT64 : INGOT_FLOAT32;
}

static int64_t query_bytes(const step *s) {
    return round_up(s->operands[1].shape.dims[2], ROW_ALIGNMENT) *
           (dtype_size(score_type(s)) + dtype_size(s->operands[0].type));
}

static int batch_axis_of(const step *s) {
    return s->result.dims[1] > s->result.dims[0] && s->result.dims[1] == s->operands[1].shape.dims[1];
}

static void plan_chunks(sequence *to, chunking *c, int64_t budget_bytes) {
    const step *s = c->step;
    int64_t keys = s->operands[1].shape.dims[2], queries = max_i64(budget_bytes / query_bytes(s), 1);
    c->batch_axis = batch_axis_of(s);
    c->rows = queries >= s->result.dims[2]    ? s->result.dims[2]
              : queries > CHUNK_ROWS_MULTIPLE ? queries / CHUNK_ROWS_MULTIPLE * CHUNK_ROWS_MULTIPLE
                                              : queries;
    c->batch = min_i64(min_i64(queries / c->rows, s->result.dims[c->batch_axis]), BATCH_MAX);
    shape padded = SHAPE(c->batch, c->rows, round_up(keys, ROW_ALIGNMENT));
    c->scores = sequence_reserve_view(to, score_type(s), &padded, NULL);
    c->weights = sequence_reserve_view(to, s->operands[0].type, &padded, NULL);
    c->scores.shape.dims[2] = c->weights.shape.dims[2] = keys;
}

static bool accepts(const preparation *with, const step *s) {
    return s->kind == STEP_PRODUCT && s->op->id == PRIMITIVE_ATTENTION && cublas_available(with->device);
}

static status build(sequence *to, const step *s, const char *config) {
    if (!accepts(to->with, s))
        return unsuited("not an attention");
    chunking c = {.step = s};
    const int64_t *dims = s->result.dims;
    if (!epilogue_output(s, &c.output) || c.output.type != s->operands[0].type || c.output.strides[3] != 1 ||
        (dims[2] > 1 && c.output.strides[2] < dims[3]) || c.output.strides[0] < 0 || c.output.strides[1] < 0)
        c.output = sequence_reserve_view(to, s->operands[0].type, &s->result, NULL);
    plan_chunks(to, &c,
                min_i64((int64_t)config_setting(config, "chunk_mib", 0) << 20, to->with->workspace_limit_bytes / 2));
    chunk at = {0};
    int64_t *outer = &at.start[1 - c.batch_axis], *batch = &at.start[c.batch_axis], *row = &at.start[2];
    for (*outer = 0; *outer < dims[1 - c.batch_axis]; ++*outer)
        for (*batch = 0; *batch < dims[c.batch_axis]; *batch += c.batch)
            for (*row = 0; *row < dims[2]; *row += c.rows) {
                at.batch = min_i64(c.batch, dims[c.batch_axis] - *batch);
                at.rows = min_i64(c.rows, dims[2] - *row);
                TRY(append_chunk(to, &c, &at));
            }
    return epilogue_append(to, s, &c.output);
}

/* A small chunk stays in the L2 cache; a large one keeps the second product's grid full. */
static void propose(const preparation *with, const step *s, candidates *out) {
    if (!accepts(with, s))
        return;
    candidates_add(out, "chunk_mib=%d", SMALL_CHUNK_MIB);
    if (s->result.dims[batch_axis_of(s)] * s->result.dims[2] * query_bytes(s) > (int64_t)SMALL_CHUNK_MIB << 20)
        candidates_add(out, "chunk_mib=%d", LARGE_CHUNK_MIB);
}

SEQUENCE_TACTIC(cublas_attention, "cublas.attention", propose, build);
