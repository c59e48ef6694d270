#include "backends/cuda/codegen/mlp.h"

#include "backends/cuda/codegen/expression.h"
#include "base/arith.h"
#include "plan/step.h"

enum { WIDTH_MAX = 256, HIDDEN_MAX = 2048 };

typedef struct mlp_steps {
    const step *head, *norm, *clearing, *up, *down;
} mlp_steps;

static bool is_thin_layer(const step *s, int64_t terms_max, int64_t columns_max) {
    return step_is_linear_layer(s) && s->operands[0].shape.dims[2] <= terms_max && s->result.dims[2] <= columns_max;
}

/* By their kinds alone. The map that fills out a norm's rows with zeros may come anywhere before their reader. */
static bool sort_steps(const step *first, int count, mlp_steps *out) {
    const step *others[4];
    int found = 0, at = 0;
    *out = (mlp_steps){0};
    for (const step *s = first; s < first + count; s++) {
        if (step_clears(s) && !out->clearing)
            out->clearing = s;
        else if (found == COUNT_OF(others))
            return false;
        else
            others[found++] = s;
    }
    if (!found)
        return false;
    out->head = found > 1 && step_is_norm(others[1]) ? others[at++] : NULL;
    out->norm = step_is_norm(others[at]) ? others[at++] : NULL;
    out->up = at < found ? others[at++] : NULL;
    out->down = at < found ? others[at++] : NULL;
    return at == found && out->up && is_thin_layer(out->up, WIDTH_MAX, HIDDEN_MAX) &&
           (!out->head || is_thin_layer(out->head, WIDTH_MAX, WIDTH_MAX)) &&
           (!out->down || is_thin_layer(out->down, HIDDEN_MAX, WIDTH_MAX)) &&
           (!out->clearing || (out->norm && out->clearing < out->up));
}

static bool reads(const step *product, const step *earlier) {
    return product->operands[0].buffer == earlier->output.buffer;
}

unsigned mlp_claim(const step *first, int available) {
    unsigned lengths = 0;
    mlp_steps s;
    for (int count = 2; count <= available && count <= 5; count++)
        if (sort_steps(first, count, &s) && (!s.norm || reads(s.up, s.norm)) && (!s.down || reads(s.down, s.up)))
            lengths |= 1u << count;
    return lengths;
}

static const row_program *first_program(const mlp *m) {
    return m->head.step ? &m->head : m->norm.step ? &m->norm : &m->up;
}

/* Neither the weights nor the first rows may be of the run's own making. */
static bool reads_no_results(const step *run, const mlp *m) {
    const row_program *products[] = {&m->head, &m->up, &m->down};
    for (size_t i = 0; i < COUNT_OF(products); i++)
        if (products[i]->step && run_writes(run, products[i]->step->operands[1].buffer))
            return false;
    return !run_writes(run, row_source_location(first_program(m)).buffer);
}

static bool join_head(const step *run, const step *head, mlp *m, row_matrix *result) {
    if (!row_program_of(run, head, NULL, &m->head) || step_is_gated(head) ||
        !row_program_feeds(&m->head, &m->norm, true, result) || head->operands[0].type != m->type)
        return false;
    m->head_terms = head->operands[0].shape.dims[2];
    for (int i = 0; i < m->head.nest.count && m->head.rows > 1; i++)
        m->reordered.strides[i] = (int32_t)(head->program.store.at.strides[m->head.nest.loops[i]] / result->pitch);
    return true;
}

static bool join_down(const step *run, const step *down, const row_matrix *kept, mlp *m) {
    return row_program_of(run, down, kept, &m->down) && !step_is_gated(down) && !m->up.stores && m->down.stores &&
           row_program_feeds(&m->up, &m->down, false, &(row_matrix){0}) && down->operands[0].type == m->type &&
           (!m->down.kept || m->down.columns <= m->head.columns);
}

static bool join_steps(const step *run, int count, mlp *out) {
    mlp_steps s;
    row_matrix kept;
    if (!sort_steps(run->parts, count, &s))
        return false;
    *out = (mlp){.type = s.up->operands[0].type, .up_terms = s.up->operands[0].shape.dims[2]};
    if (!row_program_of(run, s.up, NULL, &out->up))
        return false;
    if (s.norm && !(row_program_of(run, s.norm, NULL, &out->norm) && row_norm_feeds(&out->norm, s.clearing, &out->up)))
        return false;
    if (s.head && !join_head(run, s.head, out, &kept))
        return false;
    if (s.down && !join_down(run, s.down, s.head ? &kept : NULL, out))
        return false;
    return row_source_of(first_program(out), &out->source) && reads_no_results(run, out);
}

bool mlp_of(const step *run, mlp *out) {
    return join_steps(run, run->part_count, out) && (out->down.step || out->up.stores);
}

bool mlp_may_project(const step *first, int count) {
    mlp_steps s;
    return sort_steps(first, count, &s) && !s.head && !s.down;
}

bool mlp_projection_of(const step *run, mlp *out) {
    return mlp_may_project(run->parts, run->part_count - 1) && join_steps(run, run->part_count - 1, out) &&
           !out->up.stores;
}

mlp_sizes mlp_sizes_of(const mlp *m, int chunk) {
    mlp_sizes z = {.head_terms = round_up(m->head_terms, chunk),
                   .head_columns = round_up(m->head.columns, chunk),
                   .up_terms = round_up(m->up_terms, chunk),
                   .hidden = round_up(m->up.columns, chunk),
                   .down_columns = round_up(m->down.columns, chunk),
                   .halves = step_is_gated(m->up.step) ? 2 : 1};
    z.weight_bytes = 2 * (z.head_terms * z.head_columns + z.hidden * (z.halves * z.up_terms + z.down_columns));
    z.vector_bytes = 4 * (m->head.vector_count * z.head_columns + m->norm.vector_count * z.up_terms +
                          m->up.vector_count * z.hidden + m->down.vector_count * z.down_columns);
    z.panel_count = (z.head_columns + z.hidden * (z.halves + (z.down_columns > 0))) / chunk;
    z.panel_bytes_max = 2L * chunk * max_i64(max_i64(z.head_terms, z.up_terms), z.down_columns);
    return z;
}

/* Of two rows, which four threads share. */
static int64_t registers_for(int64_t columns, int64_t element_bytes) {
    return columns * element_bytes / 8;
}

static int64_t load_bytes(const row_program *p) {
    int64_t bytes = 0;
    for (int i = 0; i < p->load_count; i++)
        bytes += dtype_size(p->loads[i]->stored);
    return bytes;
}

static int64_t stored_bytes(const row_program *p) {
    return p->step ? dtype_size(p->step->program.store.stored) : 0;
}

int64_t mlp_kept_registers(const mlp *m, int chunk) {
    return m->down.kept ? registers_for(round_up(m->down.columns, chunk), stored_bytes(&m->head)) : 0;
}

int64_t mlp_registers(const mlp *m, int chunk, int64_t ahead) {
    const mlp_sizes z = mlp_sizes_of(m, chunk);
    int64_t head = registers_for(z.head_terms, 2) + registers_for(z.head_columns - chunk, stored_bytes(&m->head)) +
                   registers_for(ahead, load_bytes(&m->head)) + registers_for(chunk, 4);
    int64_t norm = m->norm.step ? registers_for(z.up_terms, 4) : 0;
    int64_t middle = registers_for(z.up_terms, 2) + registers_for(z.hidden > chunk ? z.down_columns : 0, 4) +
                     registers_for(chunk, 4L * z.halves + (z.down_columns ? 2 : 0) + load_bytes(&m->up));
    return max_i64(max_i64(head, norm), max_i64(middle, registers_for(z.down_columns, 4 + load_bytes(&m->down))));
}

void mlp_print_panels(const mlp *m, int chunk, text *to) {
    PRINT_CONSTANTS(to, {"PANEL", chunk}, {"HEAD_TERMS", m->head_terms}, {"HEAD_COLUMNS", m->head.columns},
                    {"UP_TERMS", m->up_terms}, {"HIDDEN", m->up.columns}, {"HALVES", step_is_gated(m->up.step) ? 2 : 1},
                    {"DOWN_COLUMNS", m->down.columns});
}

static void bind_matrix(const row_program *product, mlp_weights *arguments, kernel_call *call) {
    if (!product->step)
        return;
    const view *weights = &product->step->operands[1];
    arguments->pitch = (int32_t)weights->strides[2];
    call->fields[call->field_count++] = (kernel_field){&arguments->address, location_of(weights)};
}

void mlp_bind_matrices(const mlp *m, mlp_matrices *arguments, kernel_call *call) {
    bind_matrix(&m->head, &arguments->head, call);
    bind_matrix(&m->up, &arguments->up, call);
    bind_matrix(&m->down, &arguments->down, call);
}

void mlp_bind(const preparation *how, const mlp *m, int chunk, const location *packed, mlp_arguments *arguments,
              text *source, kernel_call *call) {
    /* What comes before a block's MLP goes forwards, and leaves its last rows in L2. */
    *arguments =
        (mlp_arguments){m->source, .reordered = m->reordered, .rows = (int32_t)m->up.rows, .backwards = !!m->down.step};
    call->fields[call->field_count++] =
        (kernel_field){&arguments->source.address, row_source_location(first_program(m))};
    if (packed)
        call->fields[call->field_count++] = (kernel_field){&arguments->weights.packed, *packed};
    else
        mlp_bind_matrices(m, &arguments->weights, call);
    const char *const names[] = {"Head", "Norm", "Up", "Down"};
    const row_program *programs[] = {&m->head, &m->norm, &m->up, &m->down};
    row_program_arguments *own[] = {&arguments->head, &arguments->norm, &arguments->up, &arguments->down};
    for (size_t i = 0; i < COUNT_OF(programs); i++) {
        row_program_print(programs[i], names[i], source);
        row_program_bind(programs[i], own[i], call);
        arguments->waits_for_weights |= row_program_follows_its_weights(how, programs[i]);
    }
    row_source_print(first_program(m), source);
    cuda_print_type(source, "Element", m->type);
    mlp_print_panels(m, chunk, source);
}
