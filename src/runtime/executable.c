#include "runtime/executable.h"

#include "base/file.h"
#include "ir/build.h"
#include "ir/call.h"
#include "ops/lower.h"
#include "runtime/overflow.h"
#include "runtime/recipes.h"
#include "tune/verdict.h"

static status check_new_kernels(void *user, const preparation *how, launch *const *launches, bool *forbade) {
    const runtime *r = user;
    reporter warnings = {r->options->reporter.log, r->options->reporter.log_user};
    return verdicts_reach(&r->chooser, r->cache, how, launches, &warnings, &(size_t){0}, forbade);
}

compilation compilation_after_build(runtime *r, queue *on) {
    return (compilation){r, on, .user = r, .judge = r->options->level && r->device->runs ? check_new_kernels : NULL};
}

/* On a CPU the reference is slow only for products. */
static void notice_host_steps(const executable *e) {
    runtime *r = e->runtime;
    const step *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < e->plan->step_count; i++) {
        const step *s = &e->plan->steps[i];
        if (e->launches[i]->tactic->on_host && (!r->device->host_memory || s->kind == STEP_PRODUCT) && !count++)
            first = s;
    }
    if (first && r->options->device != DEVICE_REFERENCE && !atomic_exchange(&r->noticed_host_steps, true))
        report(&r->options->reporter, INGOT_LOG_NOTICE,
               "%zu of %zu steps have no fast kernel and run slowly on the host, starting with the %s", count,
               e->plan->step_count, step_format(first).text);
}

static void print_plan_if_asked(const executable *e) {
    if (!environment_get("INGOT_PRINT_PLANS"))
        return;
    text listing = {e->runtime->allocator};
    plan_print(e->plan, &listing);
    report(&e->runtime->options->reporter, INGOT_LOG_NOTICE, "plan:\n%s", text_string(&listing));
    text_release(&listing);
}

static status prepare_launches(const compilation *how, executable *e, const preparation *ready) {
    runtime *r = how->runtime;
    /* What the candidates derived is held until the winners have asked for theirs again. */
    constant_set tried = {&r->constants, {r->allocator}};
    preparation trying = *ready;
    trying.derive_user = &tried;
    status failure = how->tune ? how->tune(how->user, &trying) : NULL;
    failure = failure ? failure : launches_create(&r->chooser, ready, e->plan, &e->launches);
    constants_release(&tried);
    return failure;
}

static status compile_launches(const compilation *how, executable *e, constant_set *constants) {
    runtime *r = how->runtime;
    preparation ready = runtime_preparation(r, how->queue, e->plan, e->addresses, &e->arena, constants);
    TRY(prepare_launches(how, e, &ready));
    for (;;) {
        status failure = r->device->backend->compile(r->device, how->progress);
        bool forbade = ingot_status_code(failure) == INGOT_UNSUPPORTED;
        if (failure && !forbade)
            return failure;
        ingot_status_destroy(failure);
        if (!forbade && how->judge)
            TRY(how->judge(how->user, &ready, e->launches, &forbade));
        if (!forbade)
            return NULL;
        launches_release(e->plan, e->launches);
        TRY(launches_create(&r->chooser, &ready, e->plan, &e->launches));
    }
}

static status create(const compilation *how, graph *g, node *const *roots, size_t root_count, bool watches,
                     constant_set *outer, executable **out);

static status compile_bodies(const compilation *how, graph *g, const plan *p, constant_set *constants) {
    for (step *s = p->steps; s < p->steps + p->step_count; s++)
        if (s->op && s->op->id == PRIMITIVE_LOOP)
            TRY(create(how, g, s->attributes.callee->loop.outputs, (size_t)s->result_count, false, constants,
                       &s->body));
    return NULL;
}

static status compile(const compilation *how, graph *g, node *const *given, size_t root_count, bool watches,
                      constant_set *constants, executable *e) {
    runtime *r = how->runtime;
    node **roots = arena_copy(&e->arena, given, root_count * sizeof(node *));
    TRY_ALLOC(roots);
    TRY(passes_run(g, roots, root_count, &r->pass_options));
    plan *p = NULL;
    TRY(plan_create(g, roots, root_count, &r->plan_options, &p));
    e->plan = p;
    if (watches)
        plan_watch_outputs(p);
    print_plan_if_asked(e);
    TRY_ALLOC(e->addresses = ARENA_NEW(&e->arena, void *, p->buffer_count));
    for (size_t i = 0; i < p->buffer_count; i++)
        if (p->buffers[i].kind == BUFFER_INPUT || p->buffers[i].kind == BUFFER_OUTPUT)
            TRY_ALLOC(LIST_PUSH(&e->arena, &e->io_buffers, (int)i));
    TRY(recipes_acquire(r, g, p, how->progress, constants, e->addresses));
    if (how->checks_constants)
        TRY(overflow_warn(r, g, p, e->addresses));
    TRY(compile_bodies(how, g, p, constants));
    TRY(compile_launches(how, e, constants));
    TRY(plan_assign_memory(p));
    notice_host_steps(e);
    return constants_keep_first(&e->constants);
}

/* `outer` is NULL, or for a loop's body the set that is to hold its constants. */
static status create(const compilation *how, graph *g, node *const *roots, size_t root_count, bool watches,
                     constant_set *outer, executable **out) {
    runtime *r = how->runtime;
    *out = NULL;
    executable *e = memory_allocate(r->allocator, sizeof *e);
    TRY_ALLOC(e);
    *e = (executable){r, {r->allocator}, .constants = {&r->constants, {r->allocator}}};
    status failure = compile(how, g, roots, root_count, watches, outer ? outer : &e->constants, e);
    if (failure)
        executable_destroy(e);
    else
        *out = e;
    return failure;
}

status executable_create(const compilation *how, graph *g, node *const *roots, size_t root_count, executable **out) {
    return create(how, g, roots, root_count, false, NULL, out);
}

status executable_create_last(const compilation *how, graph *g, node *const *outputs, executable **out) {
    const runtime *r = how->runtime;
    return create(how, g, outputs, r->signature.output_count, r->warned_nonfinite != NULL, NULL, out);
}

status executable_create_subplan(const compilation *how, graph *g, node *wanted, node *const *live, size_t live_count,
                                 executable **out) {
    node **roots = ARENA_NEW(&g->arena, node *, live_count + 1);
    TRY_ALLOC(roots);
    size_t count = 0;
    roots[count++] = wanted;
    for (size_t i = 0; i < live_count; i++)
        if (node_is_carried(live[i]))
            roots[count++] = live[i];
    return executable_create(how, g, roots, count, out);
}

/* Destroys the graph. */
static status create_from_own_graph(const compilation *how, graph *g, node *root, executable **out) {
    status failure = graph_take_status(g);
    if (!failure)
        failure = executable_create(how, g, &root, 1, out);
    graph_destroy(g);
    return failure;
}

status executable_create_advance(const compilation *how, executable **out) {
    graph *g = NULL;
    TRY(graph_create(how->runtime->allocator, &g));
    g->origin = "random state";
    return create_from_own_graph(how, g, ir_binary(g, OP_ADD, ir_input(g, 0, INGOT_INT64, SHAPE(2)), ir_iota(g, 2)),
                                 out);
}

status executable_create_resize(const compilation *how, dtype type, const shape *from, const shape *to,
                                executable **out) {
    int64_t before[RANK_MAX] = {0}, after[RANK_MAX] = {0};
    for (int axis = 0; axis < to->rank; axis++)
        after[axis] = to->dims[axis] - from->dims[axis];
    graph *g = NULL;
    TRY(graph_create(how->runtime->allocator, &g));
    g->origin = "padded axes";
    node *resized = ir_pad(g, ir_input(g, 0, type, *from), ir_integer(g, type, 0), before, after);
    return create_from_own_graph(how, g, resized, out);
}

static void forget_recording(executable *e) {
    if (e->recorded)
        e->runtime->device->backend->replay_destroy(e->recorded);
    e->recorded = NULL;
}

void executable_destroy(executable *e) {
    if (!e)
        return;
    forget_recording(e);
    launches_release(e->plan, e->launches);
    for (size_t i = 0; e->plan && i < e->plan->step_count; i++)
        executable_destroy(e->plan->steps[i].body);
    constants_release(&e->constants);
    plan_destroy(e->plan);
    arena_release(&e->arena);
    memory_free(e->runtime->allocator, e);
}

int64_t executable_host_bytes(const executable *e) {
    int64_t size_bytes = (int64_t)(e->arena.held_bytes + e->plan->arena.held_bytes);
    for (size_t i = 0; i < e->plan->step_count; i++)
        size_bytes += e->plan->steps[i].body ? executable_host_bytes(e->plan->steps[i].body) : 0;
    return size_bytes;
}

bool executable_draws_random(const executable *e) {
    for (size_t i = 0; i < e->io_buffers.count; i++)
        if (e->plan->buffers[e->io_buffers.items[i]].index == INPUT_RANDOM_STATE)
            return true;
    return false;
}

void executable_place_arena(executable *e, char *address) {
    if (address == e->arena_address)
        return;
    forget_recording(e);
    e->arena_address = address;
    for (size_t i = 0; i < e->plan->buffer_count; i++)
        if (e->plan->buffers[i].kind == BUFFER_ARENA)
            e->addresses[i] = address + e->plan->buffers[i].offset_bytes;
}

typedef struct lookahead {
    const compilation *how;
    reach reached;
    executable **out;
} lookahead;

static status stop_at_input(void *user, UNUSED int index, UNUSED tensor *out) {
    ((lookahead *)user)->reached = REACHES_NOTHING;
    return NULL;
}

static status stop_at_subplan(void *user, graph *g, node *wanted, node **live, size_t live_count, UNUSED tensor *out) {
    lookahead *ahead = user;
    ahead->reached = REACHES_FIRST_SUBPLAN;
    return ahead->out ? executable_create_subplan(ahead->how, g, wanted, live, live_count, ahead->out) : NULL;
}

static status look_ahead(lookahead *ahead, graph *g, const shape *input_shapes, shape *output_shapes) {
    const onnx_model *model = ahead->how->runtime->model;
    node **roots = ARENA_NEW(&g->arena, node *, model->graph.output_count);
    TRY_ALLOC(roots);
    TRY(lower_model(model, input_shapes, &(lower_host){stop_at_input, stop_at_subplan, ahead}, g, roots));
    if (g->stopped)
        return NULL;
    for (size_t i = 0; i < model->graph.output_count; i++)
        output_shapes[i] = roots[i]->shape;
    return ahead->out ? executable_create_last(ahead->how, g, roots, ahead->out) : NULL;
}

status executable_create_ahead(const compilation *how, const shape *input_shapes, shape *output_shapes, reach *reached,
                               executable **out) {
    lookahead ahead = {how, REACHES_OUTPUTS, out};
    graph *g = NULL;
    TRY(graph_create(how->runtime->allocator, &g));
    status failure = look_ahead(&ahead, g, input_shapes, output_shapes);
    graph_destroy(g);
    *reached = ahead.reached;
    return failure;
}
