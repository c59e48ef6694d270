/* The tactic for sm90/window_block.cu. */
#include "backends/cuda/codegen/attention_mask.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/sm90/panel_stream.h"
#include "base/arith.h"
#include "plan/step.h"

#include "backends/cuda/sm90/window_block_arguments.h"

enum {
    SPARE_REGISTERS = 112, /* for all but the normalised rows */
    STAGES_MIN = 2,
    /* With fewer for each multiprocessor, packing the weights may cost more than fusing saves. */
    UNTIMED_WINDOWS_MIN = 6
};

typedef struct window_block {
    mlp projection;
    const step *attention;
    epilogue epilogue;
    window_columns columns;
    int64_t windows, heads, tokens;
} window_block;

static bool is_window_attention(const step *s) {
    if (s->kind != STEP_PRODUCT || s->op->id != PRIMITIVE_ATTENTION || !attention_has_bias(s->operand_count))
        return false;
    const int64_t *dims = s->result.dims;
    for (int i = 0; i < 3; i++)
        if (!shape_equal(&s->operands[i].shape, &s->result))
            return false;
    return dims[2] <= WINDOW_TOKENS && dims[3] == WINDOW_HEAD && !s->attributes.attention.causal &&
           (dims[0] == 1 || !s->operands[ATTENTION_BIAS].strides[0]) && attention_masks_suit(s);
}

static unsigned claim(const step *first, int available) {
    unsigned lengths = 0;
    for (int count = 2; count <= available; count++)
        lengths |= (unsigned)(is_window_attention(first + count - 1) && mlp_may_project(first, count - 1)) << count;
    return lengths;
}

/* Q, K or V must have the projection's rows as its windows' tokens, and whole heads of its columns. */
static bool find_columns(const view *of, const row_matrix *m, int which, window_block *b) {
    const int64_t first = of->offset - m->offset, step_size = b->heads > 1 ? of->strides[1] : 0;
    b->columns.first[which] = (int32_t)(first / WINDOW_HEAD);
    b->columns.step[which] = (int32_t)(step_size / WINDOW_HEAD);
    return of->buffer == m->buffer && of->type == b->projection.type && of->strides[2] == m->pitch &&
           (b->windows == 1 || of->strides[0] == b->tokens * m->pitch) && first >= 0 &&
           (first | step_size) % WINDOW_HEAD == 0 &&
           first + (b->heads - 1) * step_size + WINDOW_HEAD <= b->projection.up.columns;
}

static bool reads_other_results(const step *run, const window_block *b) {
    for (int i = ATTENTION_BIAS; i < b->attention->operand_count; i++)
        if (run_writes(run, b->attention->operands[i].buffer))
            return true;
    for (int access = 1; access < b->epilogue.access_count; access++)
        if (run_writes(run, b->epilogue.loads[access]->buffer))
            return true;
    return false;
}

static bool accepts(const preparation *how, const step *run, window_block *b) {
    const step *s = &run->parts[run->part_count - 1];
    const row_program *up = &b->projection.up;
    row_matrix m;
    *b = (window_block){
        .attention = s, .windows = s->result.dims[0], .heads = s->result.dims[1], .tokens = s->result.dims[2]};
    if (!how->device->target.has_wgmma || !is_window_attention(s) || !mlp_projection_of(run, &b->projection) ||
        !row_program_matrix(up, &m) || up->rows != b->windows * b->tokens || up->load_count || step_is_gated(up->step))
        return false;
    for (int which = 0; which < 3; which++)
        if (!find_columns(&s->operands[which], &m, which, b))
            return false;
    return !step_keeps_private(run, s->output.buffer) &&
           epilogue_analyse(s, &(epilogue_axes){{0, 1, 2}, 3}, &b->epilogue) && !reads_other_results(run, b);
}

static int64_t bias_bytes(const window_block *b) {
    return b->heads * WINDOW_TOKENS * WINDOW_TOKENS * dtype_size(b->attention->operands[ATTENTION_BIAS].type);
}

static bool complete(const window_block *b, const target *gpu, panel_stream *t) {
    const mlp_sizes z = mlp_sizes_of(&b->projection, CHUNK);
    t->cycle = b->heads;
    t->stage_bytes = 6 * z.up_terms * WINDOW_HEAD;
    return panel_stream_fit(t, gpu, 2L * t->consumers * WINDOW_TOKENS * ROW_BYTES + bias_bytes(b) + z.vector_bytes,
                            STAGES_MIN);
}

static void propose(const preparation *how, const step *s, candidates *out) {
    const target *gpu = &how->device->target;
    window_block b;
    if (!accepts(how, s, &b) || 2 * b.tokens <= WINDOW_TOKENS ||
        (!out->timed && b.windows < (int64_t)UNTIMED_WINDOWS_MIN * gpu->multiprocessors))
        return;
    for (int consumers = 3; consumers >= 2; consumers--)
        for (int cluster = 2; cluster >= 1; cluster--) {
            panel_stream t = {consumers, cluster};
            if (complete(&b, gpu, &t))
                panel_stream_propose(&t, round_up(b.projection.up_terms, CHUNK) / 4 + SPARE_REGISTERS, out);
        }
}

static status append_packing(sequence *to, const window_block *b, int64_t bytes, location packed) {
    const view *bias = &b->attention->operands[ATTENTION_BIAS];
    window_pack_arguments a = {.columns = b->columns, .tokens = (int32_t)b->tokens};
    kernel_field fields[3] = {{&a.weights.packed, packed}, attention_operand_describe(bias, &a.bias)};
    kernel_call call = {.arguments = &a, sizeof a, .fields = fields, .field_count = 2};
    mlp_bind_matrices(&b->projection, &a.weights, &call);
    text source = {.allocator = to->with->device->allocator};
    mlp_print_panels(&b->projection, CHUNK, &source);
    cuda_print_type(&source, "Bias", bias->type);
    PRINT_CONSTANTS(&source, {"HEADS", b->heads});
    return panel_stream_append_packing(to, "sm90/window_pack", &source, bytes, call);
}

static status build(sequence *to, const step *s, const char *config) {
    const device *gpu = to->with->device;
    window_block b;
    panel_stream t = panel_stream_parse(config);
    if (!accepts(to->with, s, &b) || !complete(&b, &gpu->target, &t))
        return unsuited("not a projection and a window attention that suit this tiling");
    const int64_t packed_bytes = t.cycle * t.stage_bytes + bias_bytes(&b);
    const location packed = sequence_reserve(to, packed_bytes);
    TRY(append_packing(to, &b, packed_bytes, packed));

    const attention_attributes *how = &b.attention->attributes.attention;
    window_block_arguments a = {.columns = b.columns,
                                .windows = (int32_t)b.windows,
                                .tokens = (int32_t)b.tokens,
                                .zero_masked = how->zero_masked,
                                .scale = (float)how->scale};
    text source = {.allocator = gpu->allocator};
    kernel_field fields[ATTENTION_OPERANDS_MAX + MLP_FIELDS + EPILOGUE_FIELDS_MAX];
    attention_masks_describe(b.attention, &source, &a.masks, fields);
    kernel_call call = {NULL,
                        panel_stream_describe(&t, gpu, b.windows, &source),
                        &a,
                        sizeof a,
                        .fields = fields + ATTENTION_BIAS,
                        .field_count = b.attention->operand_count - ATTENTION_BIAS};
    sm90_print_wgmma_rs_rows(&source, b.projection.type, 3 * WINDOW_HEAD);
    sm90_print_wgmma_rs_rows(&source, b.projection.type, WINDOW_TOKENS);
    sm90_print_wgmma_rs(&source, b.projection.type, WINDOW_HEAD);
    mlp_bind(to->with, &b.projection, CHUNK, &packed, &a.projection, &source, &call);
    epilogue_bind(&b.epilogue, &a.epilogue, &source, &call);
    a.projection.takes_turns = t.turns;
    return sequence_append_generated(to, "sm90/window_block", &source, call);
}

RUN_TACTIC(sm90_window_block, "cuda.hopper_window_block", claim, propose, build);
