/* Appends the steps that bring a value to memory. */
#include "base/arith.h"
#include "ir/call.h"
#include "plan/fuse.h"
#include "plan/step.h"

static status append_step(planner *p, step *s, const node *anchor) {
    TRY(planner_add_buffer(p, (buffer){.kind = BUFFER_ARENA}, &s->workspace));
    s->allows_tf32 = p->options->allows_tf32 && !(anchor && anchor->exact);
    s->allows_half_sums = p->options->allows_half_sums && s->kind == STEP_PRODUCT && s->op->id != PRIMITIVE_ATTENTION &&
                          s->operands[0].type == INGOT_FLOAT16;
    TRY_ALLOC(LIST_PUSH(&p->plan->arena, &p->steps, *s));
    return NULL;
}

/* The load that reaches the most elements, and of equals the first that is not weights. NULL if there is none. */
static const instruction *widest_load(const planner *p, const program *body) {
    const instruction *widest = NULL;
    double widest_reach = 0;
    for (const instruction *i = body->instructions; i < body->instructions + body->instruction_count; i++) {
        if (i->kind != INSTRUCTION_LOAD)
            continue;
        const buffer *read = &p->buffers.items[i->buffer];
        double reach = read->kind == BUFFER_CONSTANT || read->borrowed ? 0.75 : 1;
        for (int k = 0; k < body->loop_count; k++)
            reach *= i->at.strides[k] || i->operands[1] != NO_OPERAND ? (double)body->loops[k].size : 1;
        if (reach > widest_reach) {
            widest = i;
            widest_reach = reach;
        }
    }
    return widest;
}

/* The root's axes in the memory order of what it is computed from, so that the step transposes nothing, unless a
 * product wants another axis innermost. */
static void choose_order(const planner *p, const node *root, const fusion *fused, const product_axes *product,
                         int *order) {
    const program *body = &fused->program;
    const instruction *source = product ? NULL : widest_load(p, body);
    /* A table that is looked up in borrowed weights is row-major, as it would be were they constant. */
    source = source && source->index_stride && node_is_borrowed(root) ? NULL : source;
    int64_t keys[RANK_MAX], inner_key = 0;
    for (int axis = root->shape.rank - 1; axis >= 0; axis--) {
        int64_t outermost = 0;
        keys[axis] =
            source && source->index_stride && root->shape.dims[axis] > 1 ? abs_i64(source->index_stride) : inner_key;
        for (int k = 0; k < body->loop_count; k++) {
            const loop *l = &body->loops[k];
            int64_t scale = fused->root_map.coords[axis].strides[k];
            int64_t stride = product  ? product->natural_strides[l->axis] * l->scale
                             : source ? abs_i64(source->at.strides[k])
                                      : 0;
            if (stride && scale > outermost) {
                outermost = scale;
                keys[axis] = stride;
            }
        }
        inner_key = max_i64(inner_key, keys[axis]);
    }
    order_by_keys(root->shape.rank, keys, order);
    const value_facts *facts = facts_of(p, root);
    if (facts->innermost != NO_AXIS && (facts->is_operand || !fused->anchor))
        order_move_last(root->shape.rank, order, facts->innermost);
}

static affine address_in(const view *destination, const index_map *map) {
    affine at = {.offset = destination->offset};
    for (int axis = 0; axis < destination->shape.rank; axis++)
        affine_add_scaled(&at, &map->coords[axis], destination->strides[axis]);
    return at;
}

static void aim_store(instruction *store, const view *place, const index_map *map) {
    store->buffer = place->buffer;
    store->stored = place->type;
    store->at = address_in(place, map);
}

static status place_scales(planner *p, node *root, const fusion *fused) {
    view **place = &facts_of(p, root)->results;
    shape rows = root->shape;
    rows.dims[rows.rank - 1] = 1;
    TRY(planner_allocate(p, INGOT_FLOAT32, &rows, NULL, place));
    (*place)->strides[rows.rank - 1] = 0;
    aim_store(program_find(&fused->program, INSTRUCTION_SCALE_ROW), *place, &fused->root_map);
    return NULL;
}

/* The value that the root quantises, which has the root's shape. */
static status place_source(planner *p, const fusion *fused, const product_axes *axes) {
    view **place = &facts_of(p, fused->also_stored)->place;
    int order[RANK_MAX];
    choose_order(p, fused->also_stored, fused, axes, order);
    TRY(planner_reserve(p, fused->also_stored, order, place));
    aim_store(program_find(&fused->program, INSTRUCTION_STORE), *place, &fused->root_map);
    return NULL;
}

static void add_store(program *body, const index_map *root_map, const view *destination) {
    body->store.buffer = destination->buffer;
    body->store.stored = destination->type;
    body->store.at = address_in(destination, root_map);
    /* The store rounds as a final cast to its own type would. */
    const instruction *last = &body->instructions[body->instruction_count - 1];
    if (last->kind == INSTRUCTION_APPLY && last->op == OP_CAST && last->type == destination->type &&
        dtype_is_half(last->type) && last[-1].type == INGOT_FLOAT32)
        body->instruction_count--;
}

/* With no destination, the root gets a place of its own. */
static status emit_fused(planner *p, node *root, const fusion *fused, const view *destination) {
    node *anchor = fused->anchor;
    step s = {.kind = STEP_MAP, .program = fused->program, .origin_count = fused->origin_count};
    product_axes axes;
    if (anchor) {
        s.kind = node_has(anchor, PRIMITIVE_IS_ROW) ? STEP_ROW : STEP_PRODUCT;
        s.op = anchor->op;
        memcpy(&s.attributes, anchor->attributes, sizeof s.attributes);
    }
    if (s.kind == STEP_PRODUCT)
        TRY(planner_product_operands(p, anchor, &s, &axes));
    if (!destination) {
        int order[RANK_MAX];
        choose_order(p, root, fused, s.kind == STEP_PRODUCT ? &axes : NULL, order);
        TRY(planner_reserve(p, root, order, &facts_of(p, root)->place));
        destination = facts_of(p, root)->place;
    }
    if (program_find(&s.program, INSTRUCTION_SCALE_ROW))
        TRY(place_scales(p, root, fused));
    if (fused->also_stored)
        TRY(place_source(p, fused, s.kind == STEP_PRODUCT ? &axes : NULL));
    s.output = *destination;
    s.value = root;
    add_store(&s.program, &fused->root_map, destination);
    if (s.kind == STEP_PRODUCT) {
        for (loop *l = s.program.loops; l < s.program.loops + s.program.loop_count; l++)
            *l = (loop){.size = l->size, .axis = axes.axis[l->axis], .scale = l->scale * axes.scale[l->axis]};
        program_simplify_product_loops(&s.program);
    } else {
        program_simplify_loops(&s.program);
    }
    TRY_ALLOC(s.origins = ARENA_NEW(&p->plan->arena, const char *, s.origin_count));
    for (int i = 0; i < s.origin_count; i++)
        s.origins[i] = fused->origins[i]->origin;
    return append_step(p, &s, anchor);
}

/* Any reshape is a view of its operand laid out row-major. */
static status reshape_through_memory(planner *p, node *reshape) {
    node *operand = reshape->inputs[0];
    view *dense;
    TRY(planner_allocate(p, reshape->storage, &operand->shape, NULL, &dense));
    TRY(planner_write(p, operand, dense));
    *dense = view_dense(dense->buffer, dense->type, &reshape->shape, NULL);
    facts_of(p, reshape)->place = dense;
    return NULL;
}

static status compute(planner *p, node *root, const view *destination) {
    fusion fused;
    for (;;) {
        view *place;
        TRY(fuse(p, root, NULL, &fused));
        if (!fused.blocker)
            return emit_fused(p, root, &fused, destination);
        if (fused.blocker != root)
            TRY(planner_materialise(p, fused.blocker, &place));
        else if (node_is(root, PRIMITIVE_RESHAPE))
            TRY(reshape_through_memory(p, root));
        else if (destination && node_has(root, PRIMITIVE_IS_OPAQUE))
            TRY(planner_materialise(p, root, &place));
        else
            return status_make(INGOT_INTERNAL_ERROR, "node '%s': cannot fuse a %s", root->origin, root->op->name);
        TRY(planner_find(p, root, &place));
        if (place && !destination)
            return NULL;
    }
}

/* One step for a value and its codes, if one can take both. */
static status compute_with_codes(planner *p, node *n) {
    node *codes = facts_of(p, n)->codes;
    fusion fused;
    TRY(fuse(p, codes, n, &fused));
    if (!fused.blocker && program_find(&fused.program, INSTRUCTION_STORE))
        return emit_fused(p, codes, &fused, NULL);
    return compute(p, n, NULL);
}

/* As PRIMITIVE_IS_DENSE promises. */
static status materialise_dense(planner *p, node *n, view **out) {
    TRY(planner_materialise(p, n, out));
    if ((*out)->type == n->type && view_is_dense(*out, NULL) && (*out)->offset * dtype_size(n->type) % 16 == 0)
        return NULL;
    if (n->constant && !p->recipe)
        return planner_constant(p, n, n->type, NULL, out);
    TRY(planner_allocate(p, n->type, &n->shape, NULL, out));
    return node_elements(n) ? planner_write(p, n, *out) : NULL;
}

static status allocate_results(planner *p, node *call, step *s) {
    const callee *to = call->attributes->callee;
    value_facts *facts = facts_of(p, call);
    TRY_ALLOC(facts->results = s->results = ARENA_NEW(&p->plan->arena, view, to->result_count));
    for (const call_result *of = to->results; s->result_count < to->result_count; of++) {
        view *made;
        TRY(planner_allocate(p, of->type, &of->shape, NULL, &made));
        s->results[s->result_count++] = *made;
        if (!facts->place && shape_elements(&of->shape))
            facts->place = made;
    }
    return NULL;
}

static status find_result(planner *p, node *n) {
    view *first;
    TRY(planner_materialise(p, n->inputs[0], &first));
    facts_of(p, n)->place = &facts_of(p, n->inputs[0])->results[n->attributes->result.index];
    return NULL;
}

static status emit_opaque(planner *p, node *n) {
    if (node_is(n, PRIMITIVE_RESULT))
        return find_result(p, n);
    step s = {.kind = STEP_OPAQUE, .op = n->op, .operand_count = n->input_count, .origin_count = n->origin != NULL};
    memcpy(&s.attributes, n->attributes, sizeof s.attributes);
    TRY_ALLOC(s.operands = ARENA_NEW(&p->plan->arena, view, n->input_count));
    TRY_ALLOC(s.origins = arena_copy(&p->plan->arena, &n->origin, sizeof n->origin));
    for (int i = 0; i < n->input_count; i++) {
        view *operand;
        TRY((node_has(n, PRIMITIVE_IS_DENSE) ? materialise_dense : planner_materialise)(p, n->inputs[i], &operand));
        s.operands[i] = *operand;
    }
    if (node_has(n, PRIMITIVE_IS_CALL))
        TRY(allocate_results(p, n, &s));
    else if (!(facts_of(p, n)->place = facts_of(p, n)->reserved))
        TRY(planner_allocate(p, n->storage, &n->shape, NULL, &facts_of(p, n)->place));
    s.output = *facts_of(p, n)->place;
    s.value = n;
    s.result = n->shape;
    return append_step(p, &s, n);
}

static bool same_elements(const view *a, const view *b) {
    for (int axis = 0; axis < a->shape.rank; axis++)
        if (a->shape.dims[axis] > 1 && a->strides[axis] != b->strides[axis])
            return false;
    return a->buffer == b->buffer && a->offset == b->offset;
}

/* Writes each part that is not there already. */
static status emit_parts(planner *p, node *concat) {
    value_facts *facts = facts_of(p, concat);
    int order[RANK_MAX], axis = concat->attributes->concat.axis;
    order_by_keys(concat->shape.rank, (int64_t[RANK_MAX]){0}, order);
    order_move_last(concat->shape.rank, order, facts->innermost);
    view *whole;
    TRY(planner_reserve(p, concat, order, &whole));
    int64_t start = 0;
    for (int i = 0; i < concat->input_count; i++) {
        node *part = concat->inputs[i];
        view region = concat_region(whole, concat, part, start), *place;
        TRY(planner_find(p, part, &place));
        if (!place || !same_elements(place, &region))
            TRY(planner_write(p, part, &region));
        start += part->shape.dims[axis];
    }
    facts->place = whole;
    return NULL;
}

status planner_materialise(planner *p, node *n, view **out) {
    TRY(planner_find(p, n, out));
    if (*out)
        return NULL;
    if (node_has(n, PRIMITIVE_IS_OPAQUE))
        TRY(emit_opaque(p, n));
    else if (node_is(n, PRIMITIVE_CONCAT) && (facts_of(p, n)->houses || n->input_count > CONCAT_FUSED_PARTS_MAX))
        TRY(emit_parts(p, n));
    else if (facts_of(p, n)->codes)
        TRY(compute_with_codes(p, n));
    else
        TRY(compute(p, n, NULL));
    *out = facts_of(p, n)->place;
    return NULL;
}

status planner_write(planner *p, node *n, const view *destination) {
    view reshaped = *destination;
    /* A row-major destination is row-major in the shape before a reshape too. */
    while (node_is(n, PRIMITIVE_RESHAPE) && !is_given(p, n) && !facts_of(p, n)->place &&
           view_is_dense(&reshaped, NULL)) {
        n = n->inputs[0];
        reshaped.shape = n->shape;
        shape_dense_strides(&n->shape, reshaped.strides);
    }
    return compute(p, n, &reshaped);
}
