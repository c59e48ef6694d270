/* Makes a plan: roots in graph order, with each output written as soon as it can be. */
#include "base/arith.h"
#include "plan/planner.h"
#include "plan/step.h"

typedef struct pending_output {
    node *value;
    view target;
    struct pending_output *next;
} pending_output;

static status gather_facts(planner *p, node *const *roots, size_t root_count) {
    TRY(graph_order_kept(p->graph, roots, root_count, &p->order));
    value_facts *facts = ARENA_NEW(&p->scratch, value_facts, p->order.count);
    TRY_ALLOC(facts && (p->facts = ARENA_NEW(&p->scratch, value_facts *, p->graph->node_count)));
    TRY_ALLOC(p->computed.items = ARENA_NEW(&p->scratch, node *, p->order.count));
    for (size_t i = 0; i < p->order.count; i++) {
        facts[i].innermost = NO_AXIS;
        p->facts[node_list_walk(&p->order, i, 1)->id] = &facts[i];
    }
    planner_partition(p, roots, root_count);
    return NULL;
}

/* Steps are large, so the lists start with room for about as many as the partition foresees. */
static status reserve_lists(planner *p, size_t root_count) {
    enum { BUFFERS_PER_STEP = 4 };
    size_t count = root_count + p->eager_count;
    count += count / 4;
    TRY_ALLOC(LIST_START(&p->plan->arena, &p->steps, count));
    TRY_ALLOC(LIST_START(&p->plan->arena, &p->buffers, BUFFERS_PER_STEP * count));
    return NULL;
}

/* Files the output under the last value that it waits for. */
static status add_output(planner *p, node *value, int index, const view *layout) {
    pending_output *output = ARENA_NEW(&p->scratch, pending_output, 1);
    TRY_ALLOC(output);
    output->value = value;
    output->target = layout ? *layout : view_dense(0, value->type, &value->shape, NULL);
    buffer added = {BUFFER_OUTPUT, node_elements(value) * dtype_size(output->target.type), index};
    TRY(planner_add_buffer(p, added, &output->target.buffer));
    if (!added.size_bytes)
        return NULL;
    while (node_has(value, PRIMITIVE_IS_VIEW) && !facts_of(p, value)->eager)
        value = value->inputs[0];
    output->next = facts_of(p, value)->outputs;
    facts_of(p, value)->outputs = output;
    return NULL;
}

/* What `n` reshapes, through reshapes that nothing else reads. */
static node *before_reshapes(const planner *p, node *n) {
    while (node_is(n, PRIMITIVE_RESHAPE) && facts_of(p, n)->use_count == 1)
        n = n->inputs[0];
    return n;
}

/* A scatter whose result is an output writes that output itself, unless the output needs watching for overflow.
 *
 * A cache is an input that only a scatter reads, whose result is both read and an output. That scatter always writes
 * the output, and copies nothing if the two lie in one place. */
static void scatter_into_output(planner *p, node *n) {
    value_facts *facts = facts_of(p, n);
    pending_output *output = facts->outputs;
    if (!node_is(n, PRIMITIVE_SCATTER) || !output || p->recipe)
        return;
    const node *cache = before_reshapes(p, n->inputs[0]), *result = output->value;
    bool is_read = facts->use_count > 1;
    for (; node_is(result, PRIMITIVE_RESHAPE); result = result->inputs[0])
        is_read |= facts_of(p, result)->use_count > 1;
    bool updates = n->attributes->scatter.kind == REDUCE_REPLACE && node_is(cache, PRIMITIVE_INPUT) &&
                   facts_of(p, cache)->use_count <= 1 && is_read;
    bool is_plain = !p->options->target.stores_half && n->storage == n->type && !is_read && !is_given(p, n);
    if (result != n || !(updates || is_plain))
        return;
    buffer *written = &p->buffers.items[output->target.buffer];
    written->updates = updates;
    written->updated_input = updates ? cache->attributes->input.index : 0;
    output->target = view_dense(output->target.buffer, n->type, &n->shape, NULL);
    facts->reserved = &output->target;
    facts->outputs = output->next;
    facts->eager = true;
}

/* Borrowed filters that are cut up or padded several times on their way to convolutions are first made channels-last,
 * once, so that each of those steps reads whole vectors. */
static status lay_out_shared_filters(planner *p, node *n) {
    enum { CHANNELS = 1, USES_MIN = 3 };
    value_facts *facts = facts_of(p, n);
    if (!node_is(n, PRIMITIVE_INPUT) || !n->fixed || n->shape.rank < 4 || facts->innermost != CHANNELS ||
        facts->is_operand || facts->use_count < USES_MIN || !p->options->target.lays_out_weights || !node_elements(n))
        return NULL;
    int order[RANK_MAX];
    order_by_keys(n->shape.rank, (int64_t[RANK_MAX]){0}, order);
    order_move_last(n->shape.rank, order, CHANNELS);
    view *given, *copy;
    TRY(planner_find(p, n, &given));
    if (view_is_dense(given, order))
        return NULL;
    TRY(planner_allocate(p, n->type, &n->shape, order, &copy));
    TRY(planner_write(p, n, copy));
    facts->place = copy;
    return NULL;
}

/* A borrowed value for each channel that is reordered, as a bias is before a pixel shuffle. Once it has been copied, an
 * epilogue reads it in whole vectors. */
static bool is_shuffled_vector(const planner *p, const node *n) {
    return node_is_borrowed(n) && node_is(n, PRIMITIVE_RESHAPE) && node_is(n->inputs[0], PRIMITIVE_TRANSPOSE) &&
           p->options->target.lays_out_weights && n->shape.rank > 2 && n->shape.dims[1] == node_elements(n);
}

static void note_use(void *user, int used, UNUSED bool written) {
    plan *made = user;
    buffer *b = &made->buffers[used];
    b->last_step = (int)made->unfused_count;
    b->first_step = b->first_step < 0 ? b->last_step : b->first_step;
}

static void list_unfused_steps(plan *made) {
    for (size_t i = 0; i < made->buffer_count; i++)
        made->buffers[i].first_step = -1;
    for (made->unfused = made->steps; made->unfused_count < made->step_count; made->unfused_count++)
        step_visit_buffers(&made->steps[made->unfused_count], note_use, made);
}

static status emit_all(planner *p) {
    for (size_t i = 0; i < p->order.count; i++) {
        node *n = node_list_walk(&p->order, i, 1);
        view *place;
        scatter_into_output(p, n);
        TRY(lay_out_shared_filters(p, n));
        if (facts_of(p, n)->eager || is_shuffled_vector(p, n))
            TRY(planner_materialise(p, n, &place));
        for (const pending_output *output = facts_of(p, n)->outputs; output; output = output->next)
            TRY(planner_write(p, output->value, &output->target));
    }
    if (p->options->target.overlaps_steps && p->plan->borrows_weights)
        TRY(planner_set_weight_steps_aside(p));
    if (p->options->target.moments_apart_min && !p->options->unfused)
        TRY(planner_split_group_norms(p));
    if (p->weight_steps.count)
        TRY(planner_return_weight_steps(p));
    if (p->options->target.copies_static_inputs)
        TRY(planner_copy_static_inputs(p));
    plan *made = p->plan;
    made->step_count = p->steps.count;
    made->buffer_count = p->buffers.count;
    made->steps = p->steps.items;
    made->buffers = p->buffers.items;
    list_unfused_steps(made);
    planner_overlap_rows(p);
    return NULL;
}

/* With a layout, the plan is a recipe's. */
static status create(graph *g, node *const *roots, size_t root_count, const view *layout, const plan_options *options,
                     plan **out) {
    const allocator *memory = g->arena.allocator;
    planner p = {.graph = g, .options = options, .recipe = layout != NULL, .scratch = {memory}, .constants = {memory}};
    TRY_ALLOC(p.plan = memory_zeroed(memory, 1, sizeof *p.plan));
    p.plan->arena.allocator = memory;
    p.plan->overlaps_steps = options->target.overlaps_steps;
    status failure = gather_facts(&p, roots, root_count);
    failure = failure ? failure : reserve_lists(&p, root_count);
    for (size_t i = 0; i < root_count && !failure; i++)
        failure = add_output(&p, roots[i], (int)i, layout);
    failure = failure ? failure : emit_all(&p);
    arena_release(&p.scratch);
    table_release(&p.constants);
    if (failure)
        plan_destroy(p.plan);
    *out = failure ? NULL : p.plan;
    return failure;
}

status plan_create(graph *g, node *const *roots, size_t root_count, const plan_options *options, plan **out) {
    return create(g, roots, root_count, NULL, options, out);
}

status plan_create_recipe(graph *g, const buffer *of, const plan_options *options, plan **out) {
    return create(g, &of->recipe, 1, of->layout, options, out);
}

void plan_watch_outputs(plan *p) {
    for (step *s = p->steps; s < p->steps + p->step_count; s++) {
        const buffer *written = &p->buffers[s->output.buffer];
        if (written->kind == BUFFER_OUTPUT && dtype_is_float(s->output.type))
            s->program.store.watch = 1 + (int)min_i64(written->index, WATCHED_OUTPUTS_MAX - 1);
    }
}

void plan_destroy(plan *p) {
    if (!p)
        return;
    const allocator *memory = p->arena.allocator;
    arena_release(&p->arena);
    memory_free(memory, p);
}
