#include "backends/cuda/codegen/product_run.h"

#include "backends/cuda/codegen/generator.h"
#include "backends/cuda/generic/moments.h"
#include "base/arith.h"
#include "plan/step.h"

/* Each pixel of a halo is transformed once for all its taps. With fewer, that takes longer than the multiplication. */
enum { PROLOGUE_TAPS_MIN = 9, NORM_COLUMNS_MAX = 256, POINTWISE_COLUMNS_MAX = 64 };

static bool is_primitive(const step *s, primitive_id id) {
    return s->op && s->op->id == id;
}

static bool feeds_convolution(const step *map) {
    const step *conv = map + 1;
    return map->kind == STEP_MAP && is_primitive(conv, PRIMITIVE_CONV) &&
           conv->operands[0].buffer == map->output.buffer && map->program.instruction_count > 1;
}

/* As a set of counts of steps, the product's own among them. */
static unsigned claim_from_product(const step *product, int available) {
    const step *next = product + 1;
    if (!is_primitive(product, PRIMITIVE_CONV) && !is_primitive(product, PRIMITIVE_MATMUL))
        return 0;
    if (available > 1 && is_primitive(next, PRIMITIVE_MOMENTS))
        return 1 << 1 | 1 << 2;
    if (available > 1 && is_primitive(product, PRIMITIVE_CONV) && is_primitive(next, PRIMITIVE_MATMUL) &&
        next->operands[0].buffer == product->output.buffer && product->result.dims[1] <= POINTWISE_COLUMNS_MAX)
        return 1 << 1 | 1 << 2;
    if (available == 1 || !is_primitive(next, PRIMITIVE_NORM) ||
        product->result.dims[step_column_axis(product)] > NORM_COLUMNS_MAX)
        return 1 << 1;
    const bool is_padded = available > 2 && next[1].kind == STEP_MAP && next[1].output.buffer == next->output.buffer;
    return 1 << 1 | 1 << 2 | (unsigned)is_padded << 3;
}

unsigned product_run_claim(const step *first, int available) {
    return feeds_convolution(first) ? claim_from_product(first + 1, available - 1) << 1
                                    : claim_from_product(first, available);
}

/* Whether the address has one loop along `columns` neighbours, and its others cover rows that lie `*pitch` apart with
 * no gaps, in any order. `order` gets the loops, outermost first. */
static bool covers_rows(const program *p, const affine *at, int64_t columns, int *order, int64_t *pitch) {
    program_order_loops(p, at, order);
    const int last = p->loop_count - 1;
    if (last < 1 || at->strides[order[last]] != 1 || p->loops[order[last]].size != columns)
        return false;
    int64_t span = *pitch = at->strides[order[last - 1]];
    for (int k = last - 1; k >= 0; span *= p->loops[order[k--]].size)
        if (at->strides[order[k]] != span)
            return false;
    return *pitch >= columns && span <= INT32_MAX;
}

/* Makes the epilogue of a step whose `load` covers rows, with the product in place of the instruction `replaced`. */
static bool make_row_epilogue(const step *s, const instruction *load, const instruction *replaced, int64_t columns,
                              int64_t *pitch, row_epilogue *out) {
    const program *from = &s->program;
    int order[LOOP_MAX];
    if (from->instruction_count > ROW_INSTRUCTIONS_MAX || !program_stores_once(from) || from->store.watch ||
        !dtype_is_half(from->store.stored) || !instruction_is_plain_load(load) || replaced->type != INGOT_FLOAT32 ||
        !covers_rows(from, &load->at, columns, order, pitch))
        return false;
    out->step = (step){STEP_PRODUCT, primitive_get(PRIMITIVE_MATMUL),
                       .result = SHAPE(1, program_points(from) / columns, columns), .program = *from};
    program *p = &out->step.program;
    p->instructions =
        memcpy(out->instructions, from->instructions, (size_t)from->instruction_count * sizeof(instruction));
    p->instructions[replaced - from->instructions] =
        (instruction){INSTRUCTION_PRODUCT, INGOT_FLOAT32, {NO_OPERAND, NO_OPERAND, NO_OPERAND}};
    for (int k = 0; k < p->loop_count; k++) {
        const bool is_column = k == order[p->loop_count - 1];
        if (s->kind == STEP_ROW && p->loops[k].reduced != is_column)
            return false;
        p->loops[k] =
            (loop){p->loops[k].size, .axis = 1 + is_column, .scale = is_column ? 1 : load->at.strides[k] / *pitch};
    }
    program_prune(p);
    program_simplify_product_loops(p);
    for (int i = 0; i < p->instruction_count; i++)
        if (p->instructions[i].kind == INSTRUCTION_INDEX ||
            (p->instructions[i].kind == INSTRUCTION_LOAD && p->instructions[i].buffer == load->buffer))
            return false;
    return epilogue_analyse(&out->step, &(epilogue_axes){{-1, -1, 1}, 2}, &out->epilogue);
}

/* Whether the map stores the convolution's images whole, row for row as it reads them, and what else it loads is the
 * same throughout a frame. */
static bool is_same_in_each_frame(const row_epilogue *map, const view *images, int64_t *pitch) {
    const program *p = &map->step.program;
    const int rank = images->shape.rank;
    const int64_t frame = images->shape.dims[rank - 1] * images->shape.dims[rank - 2];
    int order[LOOP_MAX];
    if (!covers_rows(p, &p->store.at, images->shape.dims[1], order, pitch) || p->store.at.offset != images->offset ||
        program_points(p) != shape_elements(&images->shape))
        return false;
    for (int64_t axis = rank - 1, span = *pitch; axis >= 0; span *= images->shape.dims[axis], axis -= axis == 2 ? 2 : 1)
        if (images->shape.dims[axis] > 1 && images->strides[axis] != span)
            return false;
    for (int k = 0; k + 1 < p->loop_count; k++) {
        if (p->store.at.strides[k] != p->loops[k].scale * *pitch)
            return false;
        for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
            if (i->kind == INSTRUCTION_LOAD && i->at.strides[k] && p->loops[k].scale % frame)
                return false;
    }
    return true;
}

static bool take_map(const step *s, product_run *run) {
    const program *p = &run->map->program;
    implicit_gemm *problem = &run->problem;
    view *images = &problem->images;
    const instruction *x = p->instructions;
    while (x < p->instructions + p->instruction_count - 1 &&
           !(x->kind == INSTRUCTION_LOAD && access_points(p, &x->at) == program_points(p)))
        x++;
    int64_t read_pitch, stored_pitch;
    if (problem->quantized || problem->taps[1] * problem->taps[2] < PROLOGUE_TAPS_MIN ||
        !step_keeps_private(s, images->buffer) || program_loads_from(&run->product->program, images->buffer) ||
        (run->norm && program_loads_from(&run->norm->program, images->buffer)) || x->stored != images->type ||
        !make_row_epilogue(run->map, x, x, images->shape.dims[1], &read_pitch, &run->before) ||
        !is_same_in_each_frame(&run->before, images, &stored_pitch))
        return false;
    run->before.epilogue.stores_nothing = true;
    images->buffer = x->buffer;
    images->offset = x->at.offset;
    for (int axis = 0; axis < images->shape.rank; axis++)
        images->strides[axis] = axis == 1 ? 1 : images->strides[axis] / stored_pitch * read_pitch;
    return operand_is_vectorised(images, 1);
}

/* Whether the product's program stores its columns side by side, in rows from `offset` of the buffer on. */
static bool stores_rows(product_run *run, const program *p, int buffer_index, int64_t offset, int64_t rows,
                        int *order) {
    const int64_t columns = run->problem.columns;
    return !run->problem.epilogue.gated && p->store.buffer == buffer_index && p->store.at.offset == offset &&
           (dtype_is_half(p->store.stored) || p->store.stored == INGOT_FLOAT32) &&
           p->instructions[p->instruction_count - 1].type == INGOT_FLOAT32 && program_points(p) == rows * columns &&
           covers_rows(p, &p->store.at, columns, order, &run->pitch) &&
           p->loops[order[p->loop_count - 1]].axis == step_column_axis(run->product);
}

/* The program as far as the store of a value that it goes on to quantise. */
static program unquantised_part(const program *p) {
    program first = *p;
    const instruction *store = program_find(p, INSTRUCTION_STORE);
    if (store) {
        first.instruction_count = store->operands[0] + 1;
        first.store.buffer = store->buffer;
        first.store.stored = store->stored;
        first.store.at = store->at;
    }
    return first;
}

static bool take_moments(product_run *run) {
    const program summarised = unquantised_part(&run->product->program);
    const view *x = run->moments->operands;
    const int64_t *dims = x->shape.dims;
    int order[LOOP_MAX];
    if (!stores_rows(run, &summarised, x->buffer, x->offset, dims[0] * dims[1], order) ||
        dims[2] * dims[3] != run->problem.columns || x->strides[1] != run->pitch ||
        (dims[0] > 1 && x->strides[0] != dims[1] * run->pitch))
        return false;
    /* Tiles are assigned to images by their numbers. */
    for (int k = 0; dims[0] > 1 && k + 2 < run->product->program.loop_count; k++)
        if (order[k] > order[k + 1])
            return false;
    return true;
}

/* Whether the map writes zeros after each row of the norm, up to the product's width. */
static bool pads_rows(const step *map, const product_run *run) {
    const program *zeros = &map->program, *norm = &run->after.step.program;
    const int64_t length = run->after.step.result.dims[2], padding = run->problem.columns - length;
    int order[LOOP_MAX];
    int64_t pitch, norm_pitch;
    return zeros->instruction_count == 1 && zeros->instructions->kind == INSTRUCTION_LITERAL &&
           !zeros->instructions->literal.i && !zeros->store.watch &&
           zeros->store.at.offset == norm->store.at.offset + length &&
           program_points(zeros) == run->after.step.result.dims[1] * padding &&
           covers_rows(zeros, &zeros->store.at, padding, order, &pitch) &&
           covers_rows(norm, &norm->store.at, length, order, &norm_pitch) && pitch == norm_pitch;
}

static bool take_norm(const step *s, product_run *run) {
    const program *p = &run->norm->program;
    const instruction *row = program_row(p), *x = &p->instructions[row->operands[0]];
    int64_t length = 1, pitch;
    for (int k = 0; k < p->loop_count; k++)
        length *= p->loops[k].reduced ? p->loops[k].size : 1;
    int order[LOOP_MAX];
    if (length > run->problem.columns || step_keeps_private(s, p->store.buffer) ||
        !make_row_epilogue(run->norm, x, row, length, &pitch, &run->after) ||
        !stores_rows(run, &run->product->program, x->buffer, x->at.offset, program_points(p) / length, order) ||
        pitch != run->pitch)
        return false;
    if (run->norm + 1 == s->parts + s->part_count)
        return true;
    run->after.epilogue.padded_columns = run->problem.columns;
    return pads_rows(run->norm + 1, run);
}

/* Whether a load in the pointwise product's epilogue reads its own operand, at the result's row and column. */
static bool reads_in_step(const program *p, const instruction *load, const view *x) {
    for (int k = 0; k < p->loop_count; k++)
        if (load->at.strides[k] != x->strides[p->loops[k].axis] * p->loops[k].scale)
            return false;
    return instruction_is_plain_load(load) && load->at.offset == x->offset;
}

/* Such loads become the epilogue's gate, which the kernel gives from its registers. */
static bool take_pointwise(const preparation *how, const step *s, product_run *run) {
    const step *second = run->pointwise;
    const view *x = second->operands;
    implicit_gemm own;
    int order[LOOP_MAX];
    if (!implicit_gemm_of(how, second, &own) || own.quantized || own.epilogue.gated || run->problem.quantized ||
        run->map || x->type != run->problem.images.type || x->shape.dims[0] != 1 ||
        x->shape.dims[2] != run->problem.columns || own.columns > run->problem.columns ||
        second->program.instruction_count > ROW_INSTRUCTIONS_MAX || step_keeps_private(s, second->output.buffer) ||
        !stores_rows(run, &run->product->program, x->buffer, x->offset, x->shape.dims[1], order) ||
        x->strides[1] != run->pitch)
        return false;
    run->after.step = *second;
    program *p = &run->after.step.program;
    p->instructions =
        memcpy(run->after.instructions, p->instructions, (size_t)p->instruction_count * sizeof(instruction));
    for (instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++) {
        if (i->kind != INSTRUCTION_LOAD || i->buffer != x->buffer)
            continue;
        if (!reads_in_step(p, i, x))
            return false;
        *i = (instruction){INSTRUCTION_PRODUCT, INGOT_FLOAT32, {NO_OPERAND, NO_OPERAND, NO_OPERAND}, .at.offset = 1};
    }
    return epilogue_analyse(&run->after.step, &(epilogue_axes){{-1, -1, 1}, 2}, &run->after.epilogue);
}

bool product_run_of(const preparation *how, const step *s, product_run *out) {
    const step *first = s->kind == STEP_RUN ? s->parts : s, *end = s->kind == STEP_RUN ? first + s->part_count : s + 1;
    out->map = s->kind == STEP_RUN && first->kind == STEP_MAP ? first : NULL;
    const step *next = (out->product = out->map ? first + 1 : first) + 1;
    out->moments = next < end && is_primitive(next, PRIMITIVE_MOMENTS) ? next : NULL;
    out->norm = next < end && is_primitive(next, PRIMITIVE_NORM) ? next : NULL;
    out->pointwise = next < end && is_primitive(next, PRIMITIVE_MATMUL) ? next : NULL;
    if (!implicit_gemm_of(how, out->product, &out->problem))
        return false;
    const instruction *second = program_find(&out->product->program, INSTRUCTION_STORE);
    out->problem.run = s->kind == STEP_RUN ? out : NULL;
    out->problem.epilogue.stores_nothing = step_keeps_private(s, out->product->output.buffer);
    return !(second && step_keeps_private(s, second->buffer)) && (!out->map || take_map(s, out)) &&
           (!out->moments || take_moments(out)) && (!out->norm || take_norm(s, out)) &&
           (!out->pointwise || take_pointwise(how, s, out));
}

void product_run_limit(const product_run *run, candidates *out) {
    enum { CANDIDATES = 3, UNTIMED_COLUMNS_MIN = 96, UNTIMED_ROWS_MIN = 8192 };
    const int64_t columns = run->problem.columns, rows = shape_elements(&run->product->result) / columns;
    if (run->problem.run)
        out->limit = out->timed || (columns >= UNTIMED_COLUMNS_MIN && rows >= UNTIMED_ROWS_MIN)
                         ? (int)min_i64(out->limit, CANDIDATES)
                         : 0;
}

bool product_run_suits(const product_run *run, const run_tiling *t) {
    if (run->pointwise)
        return t->warp_columns == run->problem.columns;
    if (run->norm)
        return t->warp_columns >= run->problem.columns;
    if (!run->moments || run->moments->operands->shape.dims[0] == 1)
        return true;
    /* From the width outward, an image takes each axis whole, until it divides one at a tile's edge. */
    int64_t left = run->moments->operands->shape.dims[1];
    int axis = 2;
    for (; axis >= 0 && left % run->problem.result[axis] == 0; axis--)
        left /= run->problem.result[axis];
    if (axis < 0)
        return true;
    for (int outer = 0; outer < axis; outer++)
        if (t->tile[outer] > 1)
            return false;
    return run->problem.result[axis] % left == 0 && left % t->tile[axis] == 0;
}

int64_t product_run_period(int64_t stride, int64_t column_tiles) {
    return stride / gcd_i64(stride, column_tiles);
}

static void bind_in_namespace(const char *name, const row_epilogue *e, epilogue_arguments *arguments, text *source,
                              kernel_call *call) {
    text_print(source, "#include \"codegen/epilogue.cuh\"\nnamespace %s {\n", name);
    epilogue_bind(&e->epilogue, arguments, source, call);
    text_print(source, "}\n");
}

static void bind_map(const product_run *run, run_arguments *a, text *source, kernel_call *call) {
    const shape *of = &run->problem.images.shape;
    a->frames = (uint32_t)of->dims[of->rank == 5 ? 2 : 0];
    a->height = (uint32_t)of->dims[of->rank - 2];
    a->width = (uint32_t)of->dims[of->rank - 1];
    text_print(source, "#define HAS_PROLOGUE\n");
    bind_in_namespace("before", &run->before, &a->before, source, call);
}

static void bind_norm(const product_run *run, run_arguments *a, text *source, kernel_call *call) {
    const norm_attributes *how = &run->norm->attributes.norm;
    const int64_t length = run->after.step.result.dims[2];
    a->pitch = fast_divmod_make(run->pitch);
    a->epsilon = (float)how->epsilon;
    text_print(source, "#define HAS_NORM\n");
    PRINT_CONSTANTS(source, {"NORM_LENGTH", length},
                    {"NORM_COLUMNS", max_i64(length, run->after.epilogue.padded_columns)}, {"CENTRED", how->centred},
                    {"CLAMPED", how->clamped});
    bind_in_namespace("after", &run->after, &a->after, source, call);
}

static void bind_pointwise(const product_run *run, run_arguments *a, text *source, kernel_call *call) {
    const view *weights = &run->pointwise->operands[1];
    a->pitch = fast_divmod_make(run->pitch);
    a->weights_pitch = weights->strides[2];
    call->fields[call->field_count++] = (kernel_field){&a->weights, location_of(weights)};
    text_print(source, "#define HAS_POINTWISE\n");
    bind_in_namespace("after", &run->after, &a->after, source, call);
}

/* Returns how many summaries each group of each image has. */
static int64_t bind_moments(sequence *to, const product_run *run, const run_tiling *t, run_arguments *a, text *source,
                            kernel_call *call) {
    const int64_t *dims = run->moments->operands->shape.dims,
                  unit = (int64_t)1 << __builtin_ctzll((uint64_t)(dims[3] | t->warp_columns));
    int64_t row_tiles = run->problem.clips;
    for (int axis = 0; axis < 3; axis++)
        row_tiles *= ceil_div(run->problem.result[axis], t->tile[axis]);
    a->row_tiles = (uint32_t)row_tiles;
    a->image_tiles = fast_divmod_make(row_tiles / dims[0]);
    a->units = (uint32_t)(run->problem.columns / unit);
    a->period = fast_divmod_make(min_i64(t->period, a->image_tiles.size));
    const int64_t places = (int64_t)a->period.size * t->row_warps;
    call->fields[call->field_count++] =
        (kernel_field){&a->summaries, sequence_reserve(to, dims[0] * places * a->units * (int64_t)sizeof(summary))};
    text_print(source, "#define HAS_MOMENTS\n");
    PRINT_CONSTANTS(source, {"UNIT", unit});
    return places * (dims[3] / unit);
}

status product_run_append(sequence *to, const product_run *run, const run_tiling *t, epilogue_arguments *own,
                          run_arguments *arguments, const char *name, text *source, kernel_call call) {
    kernel_field fields[FUSED_FIELDS_MAX];
    call.fields = memcpy(fields, call.fields, (size_t)call.field_count * sizeof *fields);
    if (run->problem.run) {
        text_print(source, "#define IS_RUN\n");
        PRINT_CONSTANTS(source, {"STORES_PRODUCT", !run->problem.epilogue.stores_nothing});
    } else {
        call.arguments_bytes = (size_t)((char *)arguments - (char *)call.arguments);
    }
    if (run->map)
        bind_map(run, arguments, source, &call);
    if (run->norm)
        bind_norm(run, arguments, source, &call);
    if (run->pointwise)
        bind_pointwise(run, arguments, source, &call);
    const int64_t count = run->moments ? bind_moments(to, run, t, arguments, source, &call) : 0;
    TRY(epilogue_append_fused(to, &run->problem.epilogue, own, name, source, call));
    return run->moments ? moments_append_merge(to, run->moments, fields[call.field_count - 1].at, count) : NULL;
}
