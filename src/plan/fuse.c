#include "plan/fuse.h"

enum { STOPPED = -2, WALK_DEPTH_MAX = 128, WALK_VISITS_MAX = 4096 };

/* Each walk_ function returns the instruction that holds the value, or STOPPED: for a failure, for a blocker, or to
 * start again because a loop was split. Equal instructions are shared, so a value met twice is computed once. */
typedef struct walker {
    planner *planner;
    const node *root;
    fusion *out;
    status failure;
    loop_nest nest;
    const node *reduction;      /* the node that `reduce_loops` were made for */
    int reduce_loops[RANK_MAX]; /* by axis; -1 for none */

    /* Of the current attempt. */
    index_map anchor_map;
    int anchor_value;
    node *finished; /* the latest computed node whose walk is over */
    node *current;  /* the deepest computed node on the path */
    int depth, visits, access_count, count;
    instruction *instructions;
} walker;

static int walk(walker *w, node *n, const index_map *map, int guard);

static int stop_at(walker *w, node *blocker) {
    w->out->blocker = blocker;
    return STOPPED;
}

static int stop_as_too_large(walker *w) {
    return stop_at(w, w->finished ? w->finished : w->current);
}

static instruction instruction_of(instruction_kind kind, dtype type, int a, int b, int c) {
    return (instruction){.kind = kind, .type = type, .operands = {a, b, c}};
}

static bool instruction_equal(const instruction *a, const instruction *b) {
    return a->kind == b->kind && a->type == b->type && a->op == b->op && a->literal.i == b->literal.i &&
           !memcmp(a->operands, b->operands, sizeof a->operands) && a->buffer == b->buffer && a->extent == b->extent &&
           a->index_stride == b->index_stride && !memcmp(&a->at, &b->at, sizeof a->at);
}

static int add(walker *w, const instruction *added) {
    for (int i = 0; i < 3; i++)
        if (added->operands[i] == STOPPED)
            return STOPPED;
    for (int i = 0; i < w->count; i++)
        if (instruction_equal(&w->instructions[i], added))
            return i;
    w->access_count += instruction_has_address(added);
    if (w->count == INSTRUCTION_MAX || w->access_count > ACCESS_MAX)
        return stop_as_too_large(w);
    w->instructions[w->count] = *added;
    return w->count++;
}

static int add_apply(walker *w, elementwise_op op, dtype type, int a, int b, int c) {
    instruction apply = instruction_of(INSTRUCTION_APPLY, type, a, b, c);
    apply.op = op;
    return add(w, &apply);
}

static int add_affine(walker *w, instruction_kind kind, const affine *at, int64_t extent) {
    instruction added =
        instruction_of(kind, kind == INSTRUCTION_INSIDE ? INGOT_BOOL : INGOT_INT64, NO_OPERAND, NO_OPERAND, NO_OPERAND);
    added.at = *at;
    added.extent = extent;
    return add(w, &added);
}

static int add_both(walker *w, int a, int b) {
    return a == NO_OPERAND ? b : b == NO_OPERAND ? a : add_apply(w, OP_AND, INGOT_BOOL, a, b, NO_OPERAND);
}

/* With an index, `indexed_axis` is addressed by it and not by the map. */
static int add_load(walker *w, const view *from, const index_map *map, int guard, int index, int indexed_axis) {
    instruction load = instruction_of(INSTRUCTION_LOAD, dtype_computed(from->type), guard, index, NO_OPERAND);
    load.buffer = from->buffer;
    load.stored = from->type;
    load.at.offset = from->offset;
    for (int axis = 0; axis < from->shape.rank; axis++) {
        if (axis == indexed_axis) {
            load.extent = from->shape.dims[axis];
            load.index_stride = from->strides[axis];
        } else if (from->shape.dims[axis] > 1) {
            affine_add_scaled(&load.at, &map->coords[axis], from->strides[axis]);
        }
    }
    return add(w, &load);
}

static int walk_elementwise(walker *w, node *n, const index_map *map, int guard) {
    int operands[3] = {NO_OPERAND, NO_OPERAND, NO_OPERAND};
    for (int i = 0; i < n->input_count; i++)
        if ((operands[i] = walk(w, n->inputs[i], map, guard)) == STOPPED)
            return STOPPED;
    bool casts = node_applies(n, OP_CAST);
    if (casts && n->type == INGOT_FLOAT32 && dtype_computed(w->instructions[operands[0]].type) == INGOT_FLOAT32)
        return operands[0];
    const elementwise_op op = node_applies(n, OP_SCALE) ? OP_MUL : n->attributes->elementwise.op;
    return add_apply(w, op, elementwise_converts(op) ? n->type : dtype_computed(n->type), operands[0], operands[1],
                     operands[2]);
}

static int walk_view(walker *w, node *n, const index_map *map, int guard) {
    index_map before;
    switch (index_through_view(n, map, &w->nest, &before)) {
    case INDEX_MAPPED: return walk(w, n->inputs[0], &before, guard);
    case INDEX_SPLIT: return STOPPED;
    default: return stop_at(w, n);
    }
}

/* `part` where it lies, from `start` on, and `otherwise` elsewhere; or, with no `otherwise`, anything elsewhere. */
static int walk_part(walker *w, node *part, const int64_t *start, const shape *whole, const index_map *map, int guard,
                     int otherwise) {
    index_map shifted;
    int inside = NO_OPERAND;
    uint32_t tested = 0;
    for (int axis = 0; axis < whole->rank; axis++) {
        int64_t least, greatest, size = part->shape.dims[axis];
        shifted.coords[axis] = map->coords[axis];
        shifted.coords[axis].offset -= start[axis];
        if (size == whole->dims[axis])
            continue;
        affine_range(&shifted.coords[axis], &w->nest, &least, &greatest);
        if (greatest < 0 || least >= size)
            return otherwise;
        tested |= (uint32_t)(least < 0 || greatest >= size) << axis;
    }
    for (int axis = 0; axis < whole->rank && inside != STOPPED; axis++)
        if (tested >> axis & 1)
            inside =
                add_both(w, inside, add_affine(w, INSTRUCTION_INSIDE, &shifted.coords[axis], part->shape.dims[axis]));
    guard = inside == STOPPED ? STOPPED : add_both(w, guard, inside);
    int value = guard == STOPPED ? STOPPED : walk(w, part, &shifted, guard);
    if (inside == NO_OPERAND || otherwise == NO_OPERAND)
        return value;
    return add_apply(w, OP_WHERE, dtype_computed(part->type), inside, value, otherwise);
}

static int add_literal(walker *w, dtype type, scalar value) {
    instruction literal = instruction_of(INSTRUCTION_LITERAL, dtype_computed(type), NO_OPERAND, NO_OPERAND, NO_OPERAND);
    literal.literal = value;
    return add(w, &literal);
}

static int walk_pad(walker *w, node *n, const index_map *map, int guard) {
    int fill = walk(w, n->inputs[1], map, guard);
    return fill == STOPPED ? STOPPED
                           : walk_part(w, n->inputs[0], n->attributes->pad.before, &n->shape, map, guard, fill);
}

static int walk_concat(walker *w, node *n, const index_map *map, int guard) {
    int axis = n->attributes->concat.axis, value = NO_OPERAND;
    int64_t start[RANK_MAX] = {0};
    for (int i = 0; i < n->input_count && value != STOPPED; i++) {
        value = walk_part(w, n->inputs[i], start, &n->shape, map, guard, value);
        start[axis] += n->inputs[i]->shape.dims[axis];
    }
    /* Under an outer guard that is never true, no part is reached. */
    return value == NO_OPERAND ? add_literal(w, n->type, (scalar){0}) : value;
}

static int walk_gather(walker *w, node *n, const index_map *map, int guard) {
    view *data;
    if ((w->failure = planner_find(w->planner, n->inputs[0], &data)))
        return STOPPED;
    if (!data) {
        /* What a broadcast repeats need be stored only once. */
        node *stored = n->inputs[0];
        return stop_at(w, node_is(stored, PRIMITIVE_BROADCAST) ? stored->inputs[0] : stored);
    }
    return add_load(w, data, map, guard, walk(w, n->inputs[1], map, guard), n->attributes->gather.axis);
}

/* The loops that run along a reduction's rows, and so lie outside the root's shape. */
static uint32_t loops_of_reduction(const walker *w) {
    uint32_t loops = 0;
    for (int axis = 0; w->reduction && axis < w->reduction->shape.rank; axis++) {
        affine coordinate = nest_coordinate(&w->nest, w->reduce_loops[axis]);
        for (int i = 0; i < w->nest.count; i++)
            loops |= (uint32_t)(coordinate.strides[i] != 0) << i;
    }
    return loops;
}

static int walk_reduce(walker *w, node *n, const index_map *map) {
    node *x = n->inputs[0];
    axis_set axes = n->attributes->reduce.axes;
    index_map rows = *map;
    int position = NO_OPERAND;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        bool runs = axes >> axis & 1 && x->shape.dims[axis] > 1;
        if (!w->reduction && (w->reduce_loops[axis] = runs ? nest_add(&w->nest, x->shape.dims[axis]) : -1) < 0 && runs)
            return stop_at(w, n);
        if (axes >> axis & 1)
            rows.coords[axis] = nest_coordinate(&w->nest, w->reduce_loops[axis]);
    }
    w->reduction = n;
    uint32_t reduced = loops_of_reduction(w);
    for (int i = 0; i < w->nest.count; i++)
        w->out->program.loops[i].reduced = reduced >> i & 1;

    int value = walk(w, x, &rows, NO_OPERAND);
    reduce_kind kind = n->attributes->reduce.kind;
    if (value != STOPPED && (kind == REDUCE_ARGMAX || kind == REDUCE_ARGMIN))
        position = add_affine(w, INSTRUCTION_INDEX, &rows.coords[__builtin_ctz(axes)], 0);
    instruction row = instruction_of(INSTRUCTION_ROW, dtype_computed(n->type), value, position, NO_OPERAND);
    return add(w, &row);
}

static bool is_anchor_at(const walker *w, const node *n, const index_map *map) {
    return w->out->anchor == n && !memcmp(map, &w->anchor_map, (size_t)n->shape.rank * sizeof *map->coords);
}

/* Makes `n` the step's heavy node, if there is none yet and the loops visit each element of `covered` once. */
static bool take_anchor(walker *w, node *n, const index_map *map, const shape *covered) {
    if (w->out->anchor || (w->reduction && w->reduction != n) ||
        !index_covers(map, covered, &w->nest, loops_of_reduction(w), w->out->program.loops))
        return false;
    w->out->anchor = n;
    memcpy(&w->anchor_map, map, (size_t)n->shape.rank * sizeof *map->coords);
    return true;
}

static int walk_row(walker *w, node *n, const index_map *map) {
    if (is_anchor_at(w, n, map))
        return w->anchor_value;
    if (!take_anchor(w, n, map, &n->shape))
        return stop_at(w, n);
    if (node_is(n, PRIMITIVE_REDUCE))
        return w->anchor_value = walk_reduce(w, n, map);
    loop *loops = w->out->program.loops;
    for (int i = 0; i < w->nest.count; i++)
        loops[i].reduced = primitive_row_axes(n->op->id, n->attributes) >> loops[i].axis & 1;
    int value = walk(w, n->inputs[0], map, NO_OPERAND);
    instruction row = instruction_of(INSTRUCTION_ROW, dtype_computed(n->type), value, NO_OPERAND, NO_OPERAND);
    return w->anchor_value = add(w, &row);
}

/* A norm over the same rows shares the step. */
static int walk_quantized_rows(walker *w, node *n, const index_map *map) {
    int value = n == w->root ? walk(w, n->inputs[0], map, NO_OPERAND) : stop_at(w, n);
    if (value == STOPPED)
        return STOPPED;
    node *anchor = w->out->anchor;
    for (int i = 0; i < w->nest.count; i++) {
        bool along = map->coords[n->shape.rank - 1].strides[i];
        if (anchor && (!node_is(anchor, PRIMITIVE_NORM) || w->out->program.loops[i].reduced != along))
            return stop_at(w, anchor);
        w->out->program.loops[i].reduced = along;
    }
    if (!anchor) {
        instruction row = instruction_of(INSTRUCTION_ROW, INGOT_FLOAT32, value, NO_OPERAND, NO_OPERAND);
        w->out->anchor = n;
        value = add(w, &row);
    }
    instruction scaled = instruction_of(INSTRUCTION_SCALE_ROW, INGOT_FLOAT32, value, NO_OPERAND, NO_OPERAND);
    return add_apply(w, OP_SATURATE, n->type, add(w, &scaled), NO_OPERAND, NO_OPERAND);
}

static int walk_product(walker *w, node *n, const index_map *map) {
    instruction product =
        instruction_of(INSTRUCTION_PRODUCT, dtype_computed(n->type), NO_OPERAND, NO_OPERAND, NO_OPERAND);
    int columns = gate_axis(w->planner, n);
    index_map first_half = *map;
    shape covered = n->shape;
    if (columns != NO_AXIS && covered.dims[columns] % 2 == 0 && 2 * node_elements(w->root) == node_elements(n)) {
        covered.dims[columns] /= 2;
        product.at.offset = map->coords[columns].offset == covered.dims[columns] ? covered.dims[columns] : 0;
        first_half.coords[columns].offset -= product.at.offset;
    }
    if (!is_anchor_at(w, n, &first_half) && !take_anchor(w, n, &first_half, &covered))
        return stop_at(w, n);
    return add(w, &product);
}

static void note_origin(fusion *out, const node *n) {
    int at = out->origin_count;
    for (int i = 0; i < at; i++)
        if (out->origins[i]->origin == n->origin)
            return;
    if (!n->origin || at == ORIGIN_MAX)
        return;
    for (out->origin_count++; at > 0 && out->origins[at - 1]->id > n->id; at--)
        out->origins[at] = out->origins[at - 1];
    out->origins[at] = n;
}

static int walk_computed(walker *w, node *n, const index_map *map, int guard) {
    if (node_has(n, PRIMITIVE_IS_VIEW))
        return walk_view(w, n, map, guard);
    if (node_is(n, PRIMITIVE_QUANTIZE_ROWS))
        return walk_quantized_rows(w, n, map);
    if (node_has(n, PRIMITIVE_IS_ROW) && guard == NO_OPERAND)
        return walk_row(w, n, map);
    if (node_has(n, PRIMITIVE_IS_PRODUCT) && guard == NO_OPERAND)
        return walk_product(w, n, map);
    switch (n->op->id) {
    case PRIMITIVE_ELEMENTWISE: return walk_elementwise(w, n, map, guard);
    case PRIMITIVE_PAD: return walk_pad(w, n, map, guard);
    case PRIMITIVE_CONCAT: return walk_concat(w, n, map, guard);
    case PRIMITIVE_GATHER: return walk_gather(w, n, map, guard);
    default: return stop_at(w, n);
    }
}

static int walk(walker *w, node *n, const index_map *map, int guard) {
    scalar uniform;
    view *place;
    if (n->constant && node_uniform(n, &uniform))
        return add_literal(w, n->type, uniform);
    if (node_is(n, PRIMITIVE_IOTA))
        return add_affine(w, INSTRUCTION_INDEX, &map->coords[0], 0);
    if ((w->failure = planner_find(w->planner, n, &place)))
        return STOPPED;
    if (place)
        return add_load(w, place, map, guard, NO_OPERAND, NO_AXIS);
    if (w->depth == WALK_DEPTH_MAX || ++w->visits > WALK_VISITS_MAX)
        return stop_at(w, n);

    node *consumer = w->current;
    w->current = n;
    w->depth++;
    int value = walk_computed(w, n, map, guard);
    w->depth--;
    w->current = consumer;
    if (!node_has(n, PRIMITIVE_IS_VIEW) || !w->finished)
        w->finished = n;
    note_origin(w->out, n);
    if (n != w->out->also_stored)
        return value;
    instruction store = instruction_of(INSTRUCTION_STORE, INGOT_FLOAT32, value, NO_OPERAND, NO_OPERAND);
    return add(w, &store);
}

static status keep_instructions(walker *w, int result) {
    program *out = &w->out->program;
    out->instruction_count = result + 1;
    out->instructions = w->instructions;
    program_prune(out);
    TRY_ALLOC(out->instructions = arena_copy(&w->planner->plan->arena, w->instructions,
                                             (size_t)out->instruction_count * sizeof(instruction)));
    out->loop_count = w->nest.count;
    for (int i = 0; i < w->nest.count; i++)
        out->loops[i].size = w->nest.loops[i].size;
    return NULL;
}

status fuse(planner *p, node *root, node *also_stored, fusion *out) {
    if (!p->instructions)
        TRY_ALLOC(p->instructions = ARENA_NEW(&p->scratch, instruction, INSTRUCTION_MAX));
    walker w = {.planner = p, .root = root, .out = out, .instructions = p->instructions};
    out->also_stored = also_stored;
    int root_loops[RANK_MAX];
    for (int axis = 0; axis < root->shape.rank; axis++)
        root_loops[axis] = root->shape.dims[axis] > 1 ? nest_add(&w.nest, root->shape.dims[axis]) : -1;
    for (;;) {
        out->blocker = out->anchor = w.finished = NULL;
        out->program = (program){0};
        out->origin_count = w.visits = w.access_count = w.count = 0;
        for (int axis = 0; axis < root->shape.rank; axis++)
            out->root_map.coords[axis] = nest_coordinate(&w.nest, root_loops[axis]);
        int result = walk(&w, root, &out->root_map, NO_OPERAND);
        if (result != STOPPED)
            return keep_instructions(&w, result);
        if (w.failure || out->blocker)
            return w.failure;
    }
}
