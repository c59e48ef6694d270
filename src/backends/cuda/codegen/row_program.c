#include "backends/cuda/codegen/row_program.h"

#include <inttypes.h>
#include <stdio.h>

#include "backends/cuda/codegen/expression.h"
#include "base/arith.h"
#include "plan/step.h"

enum { EIGHT = 8 };

bool step_is_norm(const step *s) {
    return s->kind == STEP_ROW && s->op->id == PRIMITIVE_NORM && !s->attributes.norm.clamped;
}

bool step_is_linear_layer(const step *s) {
    return s->kind == STEP_PRODUCT && s->op->id == PRIMITIVE_MATMUL && !step_is_quantized(s) &&
           operand_is_vectorised(&s->operands[0], 2) && operand_is_vectorised(&s->operands[1], 1) &&
           (s->operands[0].shape.dims[0] == 1 || !s->operands[1].strides[0]) &&
           s->operands[1].strides[2] * s->result.dims[2] <= INT32_MAX;
}

bool step_clears(const step *s) {
    const instruction *only = s->program.instructions;
    return s->kind == STEP_MAP && s->program.instruction_count == 1 && only->kind == INSTRUCTION_LITERAL &&
           only->type == INGOT_FLOAT32 && only->literal.f == 0;
}

static bool is_usual_float(dtype type) {
    return type == INGOT_FLOAT32 || dtype_is_half(type);
}

static int64_t stride_along(const affine *at, int loop_index) {
    return loop_index < 0 ? 0 : at->strides[loop_index];
}

static bool continues(const affine *at, int outer, int inner, int64_t inner_size) {
    return at->strides[outer] == at->strides[inner] * inner_size;
}

static bool loops_join(const program *p, int outer, int inner) {
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
        if (instruction_has_address(i) && !continues(&i->at, outer, inner, p->loops[inner].size))
            return false;
    return continues(&p->store.at, outer, inner, p->loops[inner].size);
}

static bool find_loops(row_program *r) {
    const step *s = r->step;
    row_nest *nest = &r->nest;
    for (int i = 0; i < s->program.loop_count; i++) {
        const loop *l = &s->program.loops[i];
        if (s->kind == STEP_ROW ? l->reduced : l->axis == step_column_axis(s)) {
            if (r->columns)
                return false;
            r->columns = l->size;
            r->column_loop = i;
            continue;
        }
        if (!nest->count || !loops_join(&s->program, nest->loops[nest->count - 1], i)) {
            if (nest->count == ROW_LOOPS)
                return false;
            nest->sizes[nest->count++] = 1;
        }
        nest->sizes[nest->count - 1] *= l->size;
        nest->loops[nest->count - 1] = i;
        r->rows *= l->size;
    }
    if (!nest->count)
        *nest = (row_nest){1, {1}, {-1}};
    return r->columns && r->rows <= INT32_MAX / 2;
}

/* Kernels count elements in 32 bits. */
static bool is_small(const row_program *r, const affine *at) {
    int64_t span = abs_i64(at->offset) + r->columns * abs_i64(at->strides[r->column_loop]);
    for (int i = 0; i < r->nest.count; i++)
        span += abs_i64(stride_along(at, r->nest.loops[i])) * (r->nest.sizes[i] - 1);
    return span <= INT32_MAX;
}

static bool is_in_eights(const row_program *r, const affine *at) {
    int64_t multiples = at->offset;
    for (int i = 0; i < r->nest.count; i++)
        multiples |= stride_along(at, r->nest.loops[i]);
    return at->strides[r->column_loop] == 1 && multiples % EIGHT == 0 && is_small(r, at);
}

static bool varies_by_row(const row_program *r, const affine *at) {
    for (int i = 0; i < r->nest.count; i++)
        if (stride_along(at, r->nest.loops[i]))
            return true;
    return false;
}

static bool is_matrix(const row_program *r, int buffer_index, const affine *at, const row_matrix *m) {
    int64_t expected = m->pitch;
    for (int i = r->nest.count - 1; i >= 0 && r->rows > 1; expected *= r->nest.sizes[i--])
        if (stride_along(at, r->nest.loops[i]) != expected)
            return false;
    return buffer_index == m->buffer && at->offset == m->offset && at->strides[r->column_loop] == 1;
}

/* Whether each row of the matrix is met once. */
static bool is_reordered_matrix(const row_program *r, const affine *at, const row_matrix *m) {
    for (int64_t expected = m->pitch; expected < m->pitch * r->rows;) {
        int next = 0;
        while (next < r->nest.count && stride_along(at, r->nest.loops[next]) != expected)
            next++;
        if (next == r->nest.count)
            return false;
        expected *= r->nest.sizes[next];
    }
    return at->offset == m->offset && at->strides[r->column_loop] == 1;
}

bool run_writes(const step *run, int buffer_index) {
    for (const step *s = run->parts; s < run->parts + run->part_count; s++)
        if (step_writes(s, buffer_index))
            return true;
    return false;
}

static bool sort_load(const step *run, const row_matrix *kept, const instruction *i, row_program *r) {
    if (!is_usual_float(i->stored) || !instruction_is_plain_load(i))
        return false;
    if (run_writes(run, i->buffer)) {
        const bool is_first = !r->kept;
        r->kept = i;
        return is_first && kept && is_matrix(r, i->buffer, &i->at, kept);
    }
    if (!varies_by_row(r, &i->at)) {
        if (r->vector_count == ROW_VECTORS)
            return false;
        r->vectors[r->vector_count++] = i;
        return is_small(r, &i->at);
    }
    if (r->load_count == ROW_LOADS)
        return false;
    r->loads[r->load_count++] = i;
    return is_in_eights(r, &i->at) && r->columns % EIGHT == 0;
}

static bool sort_instructions(const step *run, const row_matrix *kept, row_program *r) {
    const program *p = &r->step->program;
    int literal_count = 0;
    for (const instruction *i = p->instructions + r->first; i < p->instructions + p->instruction_count; i++) {
        if (!is_usual_float(i->type) && (i->type != INGOT_BOOL || i->kind != INSTRUCTION_APPLY))
            return false;
        if (i->kind == INSTRUCTION_LOAD ? !sort_load(run, kept, i, r) : instruction_has_address(i))
            return false;
        if (i->kind == INSTRUCTION_LITERAL && ++literal_count > ROW_LITERALS)
            return false;
        for (int k = 0; i->kind == INSTRUCTION_APPLY && k < cuda_operand_count(i); k++)
            if (i->operands[k] < r->first)
                return false;
    }
    return true;
}

bool row_program_of(const step *run, const step *s, const row_matrix *kept, row_program *out) {
    const program *p = &s->program;
    *out = (row_program){.step = s, .rows = 1, .stores = !step_keeps_private(run, p->store.buffer)};
    if (s->kind == STEP_ROW) {
        out->first = (int)(program_row(p) - p->instructions);
        if (p->instructions[out->first].operands[0] != out->first - 1)
            return false;
    }
    return find_loops(out) && is_usual_float(p->store.stored) && sort_instructions(run, kept, out) &&
           is_in_eights(out, &p->store.at) && (!out->stores || out->columns % EIGHT == 0);
}

bool row_program_matrix(const row_program *p, row_matrix *out) {
    const program *body = &p->step->program;
    *out = (row_matrix){body->store.buffer, body->store.stored, body->store.at.offset,
                        stride_along(&body->store.at, p->nest.loops[p->nest.count - 1])};
    return out->pitch >= p->columns && is_matrix(p, out->buffer, &body->store.at, out);
}

/* What the step reads, if that is evenly spaced rows. */
static bool input_matrix(const row_program *r, row_matrix *out) {
    if (r->step->kind == STEP_ROW) {
        const instruction *load = r->step->program.instructions;
        const int64_t pitch = r->rows > 1 ? stride_along(&load->at, r->nest.loops[r->nest.count - 1]) : r->columns;
        *out = (row_matrix){load->buffer, load->stored, load->at.offset, pitch};
        return r->first == 1 && load->kind == INSTRUCTION_LOAD && is_matrix(r, load->buffer, &load->at, out);
    }
    const view *a = &r->step->operands[0];
    const int64_t *dims = a->shape.dims, pitch = dims[1] > 1 ? a->strides[1] : dims[0] > 1 ? a->strides[0] : dims[2];
    *out = (row_matrix){a->buffer, a->type, a->offset, pitch};
    return dims[0] == 1 || a->strides[0] == dims[1] * pitch;
}

static int64_t input_columns(const row_program *r) {
    return r->step->kind == STEP_ROW ? r->columns : r->step->operands[0].shape.dims[2];
}

static bool stores_input_of(const row_program *p, const row_program *next, bool reorders, row_matrix *out) {
    const program *body = &p->step->program;
    return input_matrix(next, out) && p->rows == next->rows && out->buffer == body->store.buffer &&
           out->pitch >= p->columns &&
           (reorders ? is_reordered_matrix(p, &body->store.at, out) : is_matrix(p, out->buffer, &body->store.at, out));
}

/* A norm may leave out the last few columns, which only align the rows. */
bool row_program_feeds(const row_program *p, const row_program *next, bool reorders, row_matrix *out) {
    return stores_input_of(p, next, reorders, out) &&
           (next->step->kind == STEP_ROW ? next->columns <= p->columns : input_columns(next) == p->columns);
}

/* Whether it stores exactly the columns from `first` to `end` of each row. */
static bool clears_columns(const step *clearing, const row_matrix *m, int64_t rows, int64_t first, int64_t end) {
    const program *p = &clearing->program;
    int64_t expected = 1;
    int i = p->loop_count - 1;
    if (end - first > 1 && (i < 0 || p->loops[i].size != end - first || p->store.at.strides[i--] != 1))
        return false;
    for (; i >= 0; expected *= p->loops[i--].size)
        if (p->store.at.strides[i] != expected * m->pitch)
            return false;
    return expected == rows && p->store.buffer == m->buffer && p->store.at.offset == m->offset + first;
}

bool row_norm_feeds(const row_program *norm, const step *clearing, const row_program *next) {
    row_matrix m;
    const int64_t end = input_columns(next);
    return !norm->stores && stores_input_of(norm, next, false, &m) &&
           (clearing ? end > norm->columns && clears_columns(clearing, &m, norm->rows, norm->columns, end)
                     : end == norm->columns);
}

static row_affine form_of(const row_program *r, const affine *at, int64_t extent) {
    row_affine form = {(int32_t)at->offset, (int32_t)extent};
    for (int i = 0; i < r->nest.count; i++)
        form.strides[i] = (int32_t)stride_along(at, r->nest.loops[i]);
    return form;
}

static void divide_by_loops(const row_nest *nest, fast_divmod *out) {
    for (int i = 0; i < nest->count; i++)
        out[i] = fast_divmod_make(nest->sizes[i]);
}

static const instruction *first_load(const row_program *norm) {
    const instruction *i = norm->step->program.instructions;
    while (i->kind != INSTRUCTION_LOAD && i->kind != INSTRUCTION_ROW)
        i++;
    return i;
}

/* The instructions may only choose among rows of one buffer, by tests that hold for a whole row, as a roll does. */
static bool norm_source(const row_program *r, row_source_arguments *out) {
    const instruction *all = r->step->program.instructions, *load = first_load(r);
    int count = 0;
    for (const instruction *i = all; i < all + r->first; i++) {
        bool chooses =
            i->kind == INSTRUCTION_APPLY && (i->op == OP_WHERE || (i->op == OP_AND && i->type == INGOT_BOOL));
        bool tests = i->kind == INSTRUCTION_INSIDE && !i->at.strides[r->column_loop] && is_small(r, &i->at) &&
                     i->extent <= INT32_MAX;
        bool loads = i->kind == INSTRUCTION_LOAD && i->buffer == load->buffer && i->operands[1] == NO_OPERAND &&
                     is_in_eights(r, &i->at);
        if (!chooses && (!(tests || loads) || count == ROW_SOURCE_FORMS))
            return false;
        if (!chooses)
            out->forms[count++] = form_of(r, &i->at, i->extent);
    }
    divide_by_loops(&r->nest, out->loops);
    return load->kind == INSTRUCTION_LOAD && is_usual_float(load->stored);
}

static bool has_even_rows(const row_program *r) {
    return input_matrix(r, &(row_matrix){0});
}

bool row_source_of(const row_program *p, row_source_arguments *out) {
    *out = (row_source_arguments){0};
    if (p->step->kind == STEP_ROW)
        return norm_source(p, out);
    const view *a = &p->step->operands[0];
    const int64_t *dims = a->shape.dims;
    row_matrix m;
    if (input_matrix(p, &m))
        out->forms[0] = (row_affine){(int32_t)m.offset, .strides = {(int32_t)m.pitch}};
    else
        out->forms[0] = (row_affine){(int32_t)a->offset, .strides = {(int32_t)a->strides[0], (int32_t)a->strides[1]}};
    out->loops[1] = fast_divmod_make(dims[1]);
    return a->offset + (dims[0] - 1) * a->strides[0] + (dims[1] - 1) * a->strides[1] + dims[2] <= INT32_MAX;
}

dtype row_source_type(const row_program *p) {
    return p->step->kind == STEP_ROW ? first_load(p)->stored : p->step->operands[0].type;
}

location row_source_location(const row_program *p) {
    return (location){p->step->kind == STEP_ROW ? first_load(p)->buffer : p->step->operands[0].buffer};
}

/* Runs the instructions on the rows' offsets in place of their elements. */
static void print_choice(const row_program *p, text *to) {
    for (int n = 0, form = 0; n < p->first; n++) {
        const instruction *i = &p->step->program.instructions[n];
        const int *from = i->operands;
        text_print(to, "        const int v%d = ", n);
        if (i->kind == INSTRUCTION_INSIDE)
            text_print(to, "at.inside(p.forms[%d]);\n", form++);
        else if (i->kind == INSTRUCTION_LOAD && from[0] == NO_OPERAND)
            text_print(to, "at.offset(p.forms[%d]);\n", form++);
        else if (i->kind == INSTRUCTION_LOAD)
            text_print(to, "v%d ? at.offset(p.forms[%d]) : ROW_OF_ZEROS;\n", from[0], form++);
        else if (i->op == OP_WHERE)
            text_print(to, "v%d ? v%d : v%d;\n", from[0], from[1], from[2]);
        else
            text_print(to, "v%d & v%d;\n", from[0], from[1]);
    }
    text_print(to, "        return v%d;\n", p->first - 1);
}

void row_source_print(const row_program *p, text *to) {
    const bool is_norm = p->step->kind == STEP_ROW;
    text_print(to,
               "#include \"codegen/row_program.cuh\"\nstruct Source {\n    using T = %s;\n"
               "    static constexpr int COLUMNS = %" PRId64 ";\n"
               "    static INLINE int offset(const row_source_arguments &p, uint32_t row) {\n"
               "        const RowIndex<%d> at(p.loops, row);\n",
               cuda_stored_type(row_source_type(p)), input_columns(p), is_norm ? p->nest.count : 2 - has_even_rows(p));
    if (is_norm)
        print_choice(p, to);
    else
        text_print(to, "        return at.offset(p.forms[0]);\n");
    text_print(to, "    }\n};\n");
}

static bool is_ready(const preparation *how, int buffer_index) {
    const buffer *b = &how->plan->buffers[buffer_index];
    return b->kind == BUFFER_CONSTANT || b->borrowed;
}

bool row_program_follows_its_weights(const preparation *how, const row_program *p) {
    for (int i = 0; i < p->vector_count; i++)
        if (!is_ready(how, p->vectors[i]->buffer))
            return true;
    return p->step && p->step->kind == STEP_PRODUCT && !is_ready(how, p->step->operands[1].buffer);
}

static int use_count(const program *p, int value) {
    int count = 0;
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
        for (int k = 0; k < cuda_operand_count(i); k++)
            count += i->operands[k] == value;
    return count;
}

/* The vector that is added first to the product or to the gate, where neither has another use; -1 for none. */
static int bias_of(const row_program *r, bool gate) {
    const program *p = &r->step->program;
    for (int v = 0; v < r->vector_count; v++) {
        const int load = (int)(r->vectors[v] - p->instructions);
        for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++) {
            if (i->kind != INSTRUCTION_APPLY || i->op != OP_ADD || (i->operands[0] != load && i->operands[1] != load))
                continue;
            const int other = i->operands[i->operands[0] == load];
            if (p->instructions[other].kind == INSTRUCTION_PRODUCT && (p->instructions[other].at.offset != 0) == gate &&
                use_count(p, other) == 1 && use_count(p, load) == 1)
                return v;
        }
    }
    return -1;
}

static void print_instructions(const row_program *r, text *to) {
    const program *p = &r->step->program;
    int literal = 0, vector = 0, load = 0;
    for (int n = r->first; n < p->instruction_count; n++) {
        const instruction *i = &p->instructions[n];
        char names[3][16];
        for (int k = 0; k < 3; k++)
            snprintf(names[k], sizeof names[k], "v%d", i->operands[k]);
        text_print(to, "        const %s v%d = ", cuda_value_type(i->type), n);
        if (i->kind == INSTRUCTION_LITERAL)
            text_print(to, "literals[%d]", literal++);
        else if (i->kind == INSTRUCTION_APPLY)
            cuda_print_apply(to, p, i, (const char *[]){names[0], names[1], names[2]}, true);
        else if (i->kind != INSTRUCTION_LOAD)
            text_print(to, "%s", i->kind == INSTRUCTION_PRODUCT && i->at.offset ? "in.gate" : "in.value");
        else if (i == r->kept)
            text_print(to, "in.kept");
        else if (varies_by_row(r, &i->at))
            text_print(to, "in.loads[%d]", load++);
        else
            text_print(to, "in.vectors[%d]", vector++);
        text_print(to, ";\n");
    }
    text_print(to, "        return v%d;\n", p->instruction_count - 1);
}

void row_program_print(const row_program *p, const char *name, text *to) {
    const step *s = p->step;
    text_print(to, "#include \"codegen/row_program.cuh\"\nstruct %s : NoProgram {\n", name);
    if (s) {
        text_print(to,
                   "    static constexpr int COLUMNS = %" PRId64 ", LOOPS = %d, VECTORS = %d, LOADS = %d, BIAS = %d, "
                   "GATE_BIAS = %d;\n    static constexpr bool PRESENT = true, GATED = %d, CENTRED = %d, KEEPS = %d, "
                   "STORES = %d, WATCHES = %d;\n    using Stored = %s;\n",
                   p->columns, p->nest.count, p->vector_count, p->load_count, bias_of(p, false), bias_of(p, true),
                   step_is_gated(s), s->kind == STEP_ROW && s->attributes.norm.centred, p->kept != NULL, p->stores,
                   s->program.store.watch != 0, cuda_stored_type(s->program.store.stored));
        for (int i = 0; i < p->load_count; i++)
            text_print(to, "    using Load%d = %s;\n", i, cuda_stored_type(p->loads[i]->stored));
        text_print(to, "    static INLINE float vector(const row_program_arguments &p, int which, int column) {\n");
        for (int i = 0; i < p->vector_count; i++)
            text_print(to, "        if (which == %d) return vector_element<%s>(p.vectors[%d], column);\n", i,
                       cuda_stored_type(p->vectors[i]->stored), i);
        text_print(to, "        return 0;\n    }\n"
                       "    static INLINE float apply(const float *literals, const ProgramInputs &in) {\n");
        print_instructions(p, to);
        text_print(to, "    }\n");
    }
    text_print(to, "};\n");
}

static void add_field(kernel_call *call, uint64_t *member, location at) {
    call->fields[call->field_count++] = (kernel_field){member, at};
}

void row_program_bind(const row_program *p, row_program_arguments *arguments, kernel_call *call) {
    *arguments = (row_program_arguments){0};
    if (!p->step)
        return;
    const program *body = &p->step->program;
    divide_by_loops(&p->nest, arguments->loops);
    arguments->store.at = form_of(p, &body->store.at, 0);
    if (p->stores)
        add_field(call, &arguments->store.address, (location){body->store.buffer});
    if (body->store.watch)
        add_field(call, &arguments->watch_slot, location_of_watch(body));
    for (int i = 0; i < p->load_count; i++) {
        arguments->loads[i].at = form_of(p, &p->loads[i]->at, 0);
        add_field(call, &arguments->loads[i].address, (location){p->loads[i]->buffer});
    }
    for (int i = 0; i < p->vector_count; i++) {
        const instruction *load = p->vectors[i];
        arguments->vectors[i].stride = (int32_t)load->at.strides[p->column_loop];
        add_field(call, &arguments->vectors[i].address,
                  (location){load->buffer, load->at.offset * dtype_size(load->stored)});
    }
    float *literal = arguments->literals;
    for (const instruction *i = body->instructions + p->first; i < body->instructions + body->instruction_count; i++)
        if (i->kind == INSTRUCTION_LITERAL)
            *literal++ = (float)scalar_cast(i->literal, i->type, INGOT_FLOAT32).f;
    if (p->step->kind == STEP_ROW)
        arguments->epsilon = (float)p->step->attributes.norm.epsilon;
}
