/* Where values live: buffers for inputs, constants and results, and the views of them that cost no step. */
#include "plan/planner.h"
#include "plan/step.h"

status planner_add_buffer(planner *p, buffer added, int *index) {
    *index = (int)p->buffers.count;
    TRY_ALLOC(LIST_PUSH(&p->plan->arena, &p->buffers, added));
    return NULL;
}

static status keep(planner *p, const view *kept, view **out) {
    TRY_ALLOC(*out = arena_copy(&p->scratch, kept, sizeof *kept));
    return NULL;
}

static status add_dense(planner *p, buffer added, dtype type, const shape *of, const int *order, view **out) {
    int index;
    added.size_bytes = shape_elements(of) * dtype_size(type);
    TRY(planner_add_buffer(p, added, &index));
    view dense = view_dense(index, type, of, order);
    return keep(p, &dense, out);
}

status planner_allocate(planner *p, dtype type, const shape *of, const int *order, view **out) {
    return add_dense(p, (buffer){.kind = BUFFER_ARENA}, type, of, order, out);
}

status planner_constant(planner *p, node *recipe, dtype type, const int *order, view **out) {
    view layout = view_dense(0, type, &recipe->shape, order);
    digest key = digest_add_bytes(digest_add(recipe->digest, type), layout.strides, sizeof layout.strides);
    if ((*out = table_get(&p->constants, key)))
        return NULL;
    TRY_ALLOC(*out = arena_copy(&p->graph->arena, &layout, sizeof layout));
    buffer added = {BUFFER_CONSTANT, node_elements(recipe) * dtype_size(type), .key = key, recipe, *out};
    TRY(planner_add_buffer(p, added, &(*out)->buffer));
    TRY_ALLOC(table_put(&p->constants, key, *out));
    return NULL;
}

bool buffer_is_verbatim(const buffer *constant) {
    return node_is(constant->recipe, PRIMITIVE_CONSTANT) && constant->layout->type == constant->recipe->type &&
           view_is_dense(constant->layout, NULL);
}

view concat_region(const view *whole, const node *concat, const node *part, int64_t start) {
    view region = *whole;
    region.shape = part->shape;
    region.offset += start * whole->strides[concat->attributes->concat.axis];
    return region;
}

/* A concatenation whose parts already lie side by side. */
static status find_adjacent_parts(planner *p, node *concat) {
    const view *first = facts_of(p, concat->inputs[0])->place;
    int axis = concat->attributes->concat.axis;
    int64_t start = 0;
    for (int i = 0; i < concat->input_count; i++) {
        const view *part = facts_of(p, concat->inputs[i])->place;
        if (!part || part->buffer != first->buffer || part->offset != first->offset + start * first->strides[axis] ||
            memcmp(part->strides, first->strides, (size_t)concat->shape.rank * sizeof *part->strides) != 0)
            return NULL;
        start += part->shape.dims[axis];
    }
    view whole = *first;
    whole.shape = concat->shape;
    return keep(p, &whole, &facts_of(p, concat)->place);
}

static status find_given(planner *p, node *n, view **out) {
    if (!node_is(n, PRIMITIVE_INPUT))
        return planner_constant(p, n, node_is(n, PRIMITIVE_CONSTANT) ? n->type : n->storage, NULL, out);
    buffer added = {.kind = BUFFER_INPUT, .index = n->attributes->input.index, .borrowed = n->fixed};
    TRY(add_dense(p, added, n->type, &n->shape, NULL, out));
    p->plan->borrows_weights |= n->fixed;
    TRY_ALLOC(n->fixed || LIST_PUSH(&p->scratch, &p->inputs, *out));
    return NULL;
}

static status find_within(planner *p, node *n, int depth, view **out) {
    enum { VIEW_DEPTH_MAX = 64 };
    value_facts *facts = facts_of(p, n);
    if (!facts->place && node_has(n, PRIMITIVE_IS_VIEW) && depth < VIEW_DEPTH_MAX) {
        view *operand, seen;
        TRY(find_within(p, n->inputs[0], depth + 1, &operand));
        if (operand && view_through(n, operand, &seen))
            TRY(keep(p, &seen, &facts->place));
    }
    if (!facts->place && is_given(p, n))
        TRY(find_given(p, n, &facts->place));
    if (!facts->place && node_is(n, PRIMITIVE_CONCAT) && !facts->houses && !facts->home)
        TRY(find_adjacent_parts(p, n));
    *out = facts->place;
    return NULL;
}

status planner_find(planner *p, node *n, view **out) {
    return find_within(p, n, 0, out);
}

/* Turns a view of `part` into one of `n`, which that reshapes and transposes. False if no strides do. */
static bool view_back_to(const node *n, const node *part, view *seen) {
    for (; part != n; part = part->inputs[0]) {
        const view after = *seen;
        seen->shape = part->inputs[0]->shape;
        if (node_is(part, PRIMITIVE_RESHAPE) && !view_reshape(&after, seen))
            return false;
        for (int axis = 0; node_is(part, PRIMITIVE_TRANSPOSE) && axis < part->shape.rank; axis++)
            seen->strides[part->attributes->transpose.permutation[axis]] = after.strides[axis];
    }
    return true;
}

/* Reserves nothing if the part's region cannot take the value's shape, or would make its step transpose. */
static status reserve_in_home(planner *p, node *n, const int *order) {
    value_facts *facts = facts_of(p, n);
    const node *part = facts->home_part;
    int wished[RANK_MAX];
    order_by_keys(part->shape.rank, (int64_t[RANK_MAX]){0}, wished);
    if (part == n)
        memcpy(wished, order, (size_t)n->shape.rank * sizeof *order);
    const value_facts *home = facts_of(p, facts->home);
    order_move_last(part->shape.rank, wished,
                    (part == n && facts->is_operand && !home->is_operand ? facts : home)->innermost);
    view *whole;
    TRY(planner_reserve(p, facts->home, wished, &whole));
    view own = concat_region(whole, facts->home, part, facts->home_start);
    if (!view_back_to(n, part, &own))
        return NULL;
    const bool follows_home = part == n || node_is(n, PRIMITIVE_CONCAT) || !n->shape.rank;
    return follows_home || own.strides[order[n->shape.rank - 1]] == 1 ? keep(p, &own, &facts->reserved) : NULL;
}

status planner_reserve(planner *p, node *n, const int *order, view **out) {
    value_facts *facts = facts_of(p, n);
    if (!facts->reserved && facts->home)
        TRY(reserve_in_home(p, n, order));
    if (!facts->reserved)
        TRY(planner_allocate(p, n->storage, &n->shape, order, &facts->reserved));
    *out = facts->reserved;
    return NULL;
}
