/* Splits a large group norm of channels-last images into its moments and a map. The product before it can then find the
 * moments in its epilogue, and the convolution after it can apply the map as it loads, each as a run (see run.h). */
#include "base/arith.h"
#include "plan/planner.h"
#include "plan/step.h"

/* One block summarises whole groups, in vectors of aligned channels. */
enum { PIXELS_MIN = 256, BLOCK_CHANNELS_MAX = 2048, CHANNEL_ALIGNMENT = 8, ADDED_INSTRUCTIONS = 3 };
/* The axes of the moments' operand. */
enum { IMAGES, PIXELS, GROUPS, MEMBERS };

typedef struct group_norm {
    int row;         /* the instruction */
    view x;          /* as the moments' operand */
    affine channels; /* a point's place among those of all images' channels */
} group_norm;

/* Goes through the loops from the innermost in memory. They alternate between reduced and kept, as the axes do. */
static bool find_axes(const program *p, const affine *read, group_norm *out) {
    int order[LOOP_MAX], axis = MEMBERS;
    int64_t *dims = out->x.shape.dims, *strides = out->x.strides;
    program_order_loops(p, read, order);
    for (int k = p->loop_count - 1; k >= 0; k--) {
        const loop *l = &p->loops[order[k]];
        const int64_t stride = read->strides[order[k]];
        const bool is_pixel = l->reduced && (axis < MEMBERS || dims[MEMBERS] > 1 || stride > 1);
        const int own = is_pixel ? PIXELS : l->reduced ? MEMBERS : axis > PIXELS ? GROUPS : IMAGES;
        if (own > axis || (dims[own] > 1 && stride != strides[own] * dims[own]))
            return false;
        axis = own;
        out->channels.strides[order[k]] = axis == PIXELS ? 0 : dims[IMAGES] * dims[GROUPS] * dims[MEMBERS];
        strides[axis] = dims[axis] > 1 ? strides[axis] : stride;
        dims[axis] *= l->size;
    }
    strides[GROUPS] = dims[GROUPS] > 1 ? strides[GROUPS] : dims[MEMBERS];
    return strides[GROUPS] == dims[MEMBERS];
}

static bool find_group_norm(const step *s, int64_t elements_min, group_norm *out) {
    const program *p = &s->program;
    if (s->kind != STEP_ROW || s->op->id != PRIMITIVE_NORM || !s->attributes.norm.centred ||
        program_find(p, INSTRUCTION_SCALE_ROW) || program_points(p) < elements_min ||
        p->instruction_count > ACCESS_MAX - ADDED_INSTRUCTIONS)
        return false;
    const instruction *row = program_row(p), *load = &p->instructions[row->operands[0]];
    if (!instruction_is_plain_load(load) || !dtype_is_half(load->stored) || row->type != INGOT_FLOAT32)
        return false;
    *out = (group_norm){(int)(row - p->instructions),
                        {load->buffer, load->stored, SHAPE(1, 1, 1, 1), load->at.offset, {[MEMBERS] = 1}}};
    if (!find_axes(p, &load->at, out))
        return false;
    const view *x = &out->x;
    const int64_t channels = x->shape.dims[GROUPS] * x->shape.dims[MEMBERS];
    const int64_t members = x->shape.dims[MEMBERS],
                  block_channels = members % CHANNEL_ALIGNMENT ? members * CHANNEL_ALIGNMENT : members;
    return x->shape.dims[PIXELS] >= PIXELS_MIN && block_channels <= BLOCK_CHANNELS_MAX &&
           x->strides[PIXELS] >= channels && x->strides[IMAGES] >= 0 &&
           (channels | x->offset | x->strides[PIXELS] | x->strides[IMAGES]) % CHANNEL_ALIGNMENT == 0;
}

static bool has_product_beside(const planner *p, size_t index, const group_norm *norm) {
    const step *s = &p->steps.items[index];
    if (index && s[-1].kind == STEP_PRODUCT && s[-1].op->id != PRIMITIVE_ATTENTION &&
        step_writes(&s[-1], norm->x.buffer))
        return true;
    const step *next = s + 1;
    return index + 1 < p->steps.count && next->op && next->op->id == PRIMITIVE_CONV &&
           next->operands[0].buffer == s->output.buffer && dtype_is_half(s->output.type);
}

static status make_moments(planner *p, const step *of, const group_norm *norm, step *out) {
    const int64_t *dims = norm->x.shape.dims;
    view *result;
    TRY(planner_allocate(p, INGOT_FLOAT32, &SHAPE(2, dims[IMAGES], dims[GROUPS], dims[MEMBERS]), NULL, &result));
    *out = (step){.kind = STEP_OPAQUE,
                  .op = primitive_get(PRIMITIVE_MOMENTS),
                  .attributes = of->attributes,
                  .operand_count = 1,
                  .result = result->shape,
                  .output = *result,
                  .origin_count = of->origin_count > 0,
                  .origins = of->origins};
    TRY_ALLOC(out->operands = arena_copy(&p->plan->arena, &norm->x, sizeof norm->x));
    return planner_add_buffer(p, (buffer){.kind = BUFFER_ARENA}, &out->workspace);
}

/* Puts (x - mean) * factor in the row primitive's place. */
static status make_map(planner *p, const group_norm *norm, const view *moments, step *s) {
    program *body = &s->program;
    const int row = norm->row, x = body->instructions[row].operands[0];
    instruction *made = ARENA_NEW(&p->plan->arena, instruction, body->instruction_count + ADDED_INSTRUCTIONS);
    TRY_ALLOC(made);
    for (int i = 0; i < body->instruction_count; i++) {
        instruction *moved = &made[i < row ? i : i + ADDED_INSTRUCTIONS];
        *moved = body->instructions[i];
        for (int k = 0; k < 3; k++)
            moved->operands[k] += moved->operands[k] >= row ? ADDED_INSTRUCTIONS : 0;
    }
    made[row] = made[row + 2] =
        (instruction){INSTRUCTION_LOAD,          INGOT_FLOAT32,           {NO_OPERAND, NO_OPERAND, NO_OPERAND},
                      .buffer = moments->buffer, .stored = INGOT_FLOAT32, .at = norm->channels};
    made[row + 2].at.offset = shape_elements(&moments->shape) / 2;
    made[row + 1] = (instruction){INSTRUCTION_APPLY, INGOT_FLOAT32, {x, row, NO_OPERAND}, OP_SUB};
    made[row + 3] = (instruction){INSTRUCTION_APPLY, INGOT_FLOAT32, {row + 1, row + 2, NO_OPERAND}, OP_MUL};
    body->instructions = made;
    body->instruction_count += ADDED_INSTRUCTIONS;
    for (int i = 0; i < body->loop_count; i++)
        body->loops[i].reduced = false;
    program_simplify_loops(body);
    s->kind = STEP_MAP;
    s->op = NULL;
    return NULL;
}

status planner_split_group_norms(planner *p) {
    const size_t count = p->steps.count;
    step **moments = ARENA_NEW(&p->scratch, step *, count);
    TRY_ALLOC(moments);
    for (size_t i = 0; i < count; i++) {
        group_norm norm;
        if (!find_group_norm(&p->steps.items[i], p->options->target.moments_apart_min, &norm) ||
            !has_product_beside(p, i, &norm))
            continue;
        TRY_ALLOC(moments[i] = ARENA_NEW(&p->scratch, step, 1));
        TRY(make_moments(p, &p->steps.items[i], &norm, moments[i]));
        TRY(make_map(p, &norm, &moments[i]->output, &p->steps.items[i]));
        TRY_ALLOC(LIST_PUSH(&p->plan->arena, &p->steps, *moments[i]));
    }
    for (size_t from = count, to = p->steps.count; from < to;) {
        p->steps.items[--to] = p->steps.items[--from];
        if (moments[from])
            p->steps.items[--to] = *moments[from];
    }
    return NULL;
}
