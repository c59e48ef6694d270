#include "engine/sweep.h"

#include <inttypes.h>

#include "base/arith.h"
#include "runtime/padding.h"
#include "tune/tuner.h"
#include "tune/verdict.h"

enum {
    /* Kernels differ by whether sizes are odd or multiples of 2, 4 or 8, which these steps from opt cover. A model that
     * takes only multiples of some size refuses the first few. */
    NUDGE_MAX = 64,
    NUDGES_WANTED = 4,
    PADDED_LENGTH_MAX = 16
};

typedef struct sweep {
    ingot_engine *engine;
    runtime *runtime;
    signature *signature;
    const reporter *reporter;
    tuner tuner;
    cache *kept;
    size_t kept_count, tried_count;
    arena arena;
    shape *inputs, *outputs;
    shape *known_outputs; /* what all the shapes so far have in common */
    bool knows_outputs, is_complete, draws_random;
    table visited;
    size_t range;
} sweep;

static bool compiles(const sweep *s) {
    return s->runtime->device->target.compiles_kernels;
}

static status keep_used(sweep *s, cache_kinds kinds) {
    return cache_copy_used(s->runtime->cache, kinds, s->kept, &s->kept_count);
}

/* Code that was asked for before tuning, or after it, is kept; the losing candidates' is not. */
static status tune(void *user, const preparation *how) {
    sweep *s = user;
    TRY(keep_used(s, CACHE_CODE));
    status failure = tuner_run(&s->tuner, how);
    cache_clear_use(s->runtime->cache, CACHE_CODE);
    return failure;
}

static status judge(void *user, const preparation *how, launch *const *launches, bool *forbade) {
    sweep *s = user;
    return verdicts_reach(s->tuner.chooser, s->tuner.timings, how, launches, s->reporter, &s->tried_count, forbade);
}

static void learn_outputs(sweep *s) {
    for (size_t i = 0; i < s->signature->output_count; i++)
        if (s->knows_outputs)
            shape_generalise(&s->known_outputs[i], &s->outputs[i]);
        else
            s->known_outputs[i] = s->outputs[i];
    s->knows_outputs = true;
}

static status compile_inputs(sweep *s, bool at_opt, reach *reached, executable **out) {
    bool tries = s->tuner.level > 0 && s->runtime->device->runs;
    compilation how = {.runtime = s->runtime,
                       .queue = s->runtime->queue,
                       .progress = s->reporter,
                       .tune = tries && at_opt ? tune : NULL,
                       .user = s,
                       .checks_constants = at_opt,
                       .judge = tries ? judge : NULL};
    TRY(report_progress(s->reporter, "planning", s->visited.count, s->visited.count + 1));
    TRY(executable_create_ahead(&how, s->inputs, s->outputs, reached, out));
    s->draws_random |= out && *out && executable_draws_random(*out);
    if (*reached == REACHES_OUTPUTS)
        learn_outputs(s);
    return NULL;
}

static digest inputs_key(const sweep *s) {
    digest key = digest_string("inputs");
    for (size_t i = 0; i < s->signature->input_count; i++)
        key = digest_add_bytes(key, s->inputs[i].dims, (size_t)s->inputs[i].rank * sizeof(int64_t));
    return key;
}

static void warn_of_workspace(const sweep *s, const executable *e) {
    const launch *largest = NULL;
    for (size_t i = 0; i < e->plan->step_count; i++)
        if (!largest || e->launches[i]->workspace_bytes > largest->workspace_bytes)
            largest = e->launches[i];
    if (largest && largest->workspace_bytes > s->runtime->options->workspace_bytes)
        report(s->reporter, INGOT_LOG_WARNING,
               "no tactic for the %s fits the workspace limit; it takes %" PRId64 " bytes",
               step_format(largest->step).text, largest->workspace_bytes);
}

static status sweep_opt(sweep *s) {
    TRY_ALLOC(table_put(&s->visited, inputs_key(s), s));
    executable *e = NULL;
    reach reached = REACHES_NOTHING;
    status failure = compile_inputs(s, true, &reached, &e);
    if (e)
        warn_of_workspace(s, e);
    for (size_t i = 0; e && !failure && i < e->plan->step_count; i++)
        failure = choice_record_launch(&s->runtime->chooser, e->launches[i]);
    if (s->range == 0) {
        s->engine->opt = e;
        s->engine->reached = reached;
    } else {
        executable_destroy(e);
    }
    s->is_complete &= reached == REACHES_OUTPUTS;
    return signature_blame_shapes(s->signature, s->inputs, failure);
}

/* Whether the model itself refused the shapes, as opposed to the machine's failing. */
static bool is_refusal(status failure) {
    ingot_code code = ingot_status_code(failure);
    return code == INGOT_INVALID_ARGUMENT || code == INGOT_INVALID_FILE || code == INGOT_UNSUPPORTED;
}

static status try_lowering(sweep *s, bool *works) {
    reach reached;
    status failure = compile_inputs(s, false, &reached, NULL);
    *works = !failure;
    if (!is_refusal(failure))
        return failure;
    ingot_status_destroy(failure);
    return NULL;
}

static status prepare_inputs(sweep *s) {
    if (table_get(&s->visited, inputs_key(s)))
        return NULL;
    executable *e = NULL;
    reach reached;
    status failure = compile_inputs(s, false, &reached, &e);
    for (size_t i = 0; e && !failure && compiles(s) && i < e->plan->step_count; i++)
        failure = choice_record_first(&s->runtime->chooser, e->launches[i]);
    executable_destroy(e);
    TRY(failure);
    TRY_ALLOC(table_put(&s->visited, inputs_key(s), s));
    return NULL;
}

/* An axis of an input. Axes vary together if they have the same name, or else the same position and bounds. */
typedef struct input_axis {
    size_t input;
    int axis;
} input_axis;

static int64_t bound_of(const sweep *s, input_axis at, ingot_bound bound) {
    return signature_range(s->signature, s->range, at.input)->bounds[bound].dims[at.axis];
}

static bool vary_together(const sweep *s, input_axis a, input_axis b) {
    const onnx_value *inputs = s->runtime->model->graph.inputs;
    const char *first = inputs[a.input].dim_names[a.axis], *second = inputs[b.input].dim_names[b.axis];
    for (ingot_bound bound = INGOT_MIN; bound <= INGOT_MAX; bound++)
        if (bound_of(s, a, bound) != bound_of(s, b, bound))
            return false;
    return a.axis == b.axis || (first && second && *first && !strcmp(first, second));
}

/* Steps `at`, which starts as {0, -1}, to the next axis whose size varies. */
static bool next_varying(const sweep *s, input_axis *at) {
    for (at->axis++; at->input < s->signature->input_count; at->input++, at->axis = 0)
        for (; at->axis < s->inputs[at->input].rank; at->axis++)
            if (bound_of(s, *at, INGOT_MIN) < bound_of(s, *at, INGOT_MAX))
                return true;
    return false;
}

static bool leads_group(const sweep *s, input_axis leader) {
    input_axis at = {0, -1};
    while (next_varying(s, &at) && !vary_together(s, at, leader))
        continue;
    return at.input == leader.input && at.axis == leader.axis;
}

/* Sets the inputs to opt, moved by `chosen_step` on the axes that vary with `chosen`, and by `step` on the others. */
static void nudge_inputs(sweep *s, const input_axis *chosen, int64_t chosen_step, int64_t other_step) {
    signature_shapes_at(s->signature, s->range, INGOT_OPT, s->inputs);
    for (input_axis at = {0, -1}; next_varying(s, &at);) {
        int64_t by = chosen && vary_together(s, at, *chosen) ? chosen_step : other_step;
        int64_t *size = &s->inputs[at.input].dims[at.axis];
        if (*size + by <= bound_of(s, at, INGOT_MAX))
            *size += by;
        else if (*size - by >= bound_of(s, at, INGOT_MIN))
            *size -= by;
    }
}

/* Prepares the first `wanted` nudges that the model takes: of all axes, or of `chosen` with the others moved
 * `others` times as far. */
static status prepare_nudges(sweep *s, const input_axis *chosen, int64_t others, int wanted) {
    for (int64_t by = 1; by <= NUDGE_MAX && wanted; by *= 2) {
        nudge_inputs(s, chosen, by, others * by);
        bool works = false;
        /* Where nothing is compiled, these only show which output sizes vary. */
        status failure = compiles(s) ? prepare_inputs(s) : try_lowering(s, &works);
        if (failure && !is_refusal(failure))
            return failure;
        wanted -= compiles(s) ? !failure : works * wanted;
        ingot_status_destroy(failure);
    }
    return NULL;
}

/* An axis at its minimum may shrink to one element inside the model, which makes other steps. They are best met with
 * the other axes at opt, since they keep their first choice. */
static status prepare_thin_shapes(sweep *s) {
    for (input_axis at = {0, -1}; next_varying(s, &at) && compiles(s);) {
        if (!leads_group(s, at))
            continue;
        nudge_inputs(s, &at, bound_of(s, at, INGOT_MIN) - bound_of(s, at, INGOT_OPT), 0);
        status failure = prepare_inputs(s);
        if (failure && !is_refusal(failure))
            return failure;
        ingot_status_destroy(failure);
    }
    return NULL;
}

static status prepare_odd_shapes(sweep *s) {
    TRY(prepare_nudges(s, NULL, 1, NUDGES_WANTED));
    bool first = true;
    for (input_axis at = {0, -1}; next_varying(s, &at) && compiles(s); first = false) {
        if (!leads_group(s, at))
            continue;
        TRY(prepare_nudges(s, &at, 0, 1));
        if (first)
            TRY(prepare_nudges(s, &at, 2, 1));
    }
    return NULL;
}

/* Says which sizes of this axis the model takes, if it is one that the failed bound gets wrong. */
static status explain_axis(sweep *s, input_axis at, ingot_bound bound, text *advice) {
    int64_t opt = bound_of(s, at, INGOT_OPT), by = 1;
    bool works;
    nudge_inputs(s, &at, bound_of(s, at, bound) - opt, 0);
    TRY(try_lowering(s, &works));
    if (works)
        return NULL;
    int64_t room = max_i64(bound_of(s, at, INGOT_MAX) - opt, opt - bound_of(s, at, INGOT_MIN));
    for (; by <= min_i64(room, NUDGE_MAX); by++) {
        nudge_inputs(s, &at, by, 0);
        TRY(try_lowering(s, &works));
        if (works)
            break;
    }
    text_print(advice, "; axis %d of '%s' ", at.axis, s->signature->ports[at.input].name);
    if (!works)
        text_print(advice,
                   "works only at %" PRId64 ", which the export baked in (keep it fixed, pad it with --pad, or "
                   "export it as dynamic)",
                   opt);
    else if (by == 1 || (bound_of(s, at, bound) - opt) % by == 0)
        text_print(advice, "works at and near %" PRId64 ", but not at %" PRId64, opt, bound_of(s, at, bound));
    else
        text_print(advice, "works at %" PRId64 " and in steps of %" PRId64 " from there", opt, by);
    return NULL;
}

static status explain_refusal(sweep *s, ingot_bound bound, status refusal) {
    text advice = {s->runtime->allocator};
    status failure = NULL;
    for (input_axis at = {0, -1}; !failure && next_varying(s, &at);)
        if (leads_group(s, at))
            failure = explain_axis(s, at, bound, &advice);
    if (!failure)
        failure = status_make(INGOT_INVALID_ARGUMENT, "the %s shape cannot work: %s%s",
                              bound == INGOT_MIN ? "minimum" : "maximum", ingot_status_message(refusal),
                              text_string(&advice));
    text_release(&advice);
    return status_first(failure, refusal);
}

static status prepare_bound(sweep *s, ingot_bound bound) {
    signature_shapes_at(s->signature, s->range, bound, s->inputs);
    status failure = signature_blame_shapes(s->signature, s->inputs, prepare_inputs(s));
    return is_refusal(failure) ? explain_refusal(s, bound, failure) : failure;
}

/* Compiles the kernels that pad and cut a tensor, at lengths of every alignment. */
static status prepare_resizing(sweep *s, size_t index) {
    const port *p = &s->signature->ports[index];
    compilation how = {s->runtime, s->runtime->queue, s->reporter};
    for (int64_t length = 1; length <= PADDED_LENGTH_MAX && shape_valid(&p->shape); length++) {
        shape shorter = p->shape;
        padding_shorten(s->signature, index, length, &shorter);
        if (shape_is_prefix(&shorter, &p->shape))
            continue;
        bool pads = index < s->signature->input_count;
        executable *e = NULL;
        TRY(executable_create_resize(&how, p->type, pads ? &shorter : &p->shape, pads ? &p->shape : &shorter, &e));
        executable_destroy(e);
    }
    return NULL;
}

static void notice_untuned(const sweep *s) {
    size_t input = 0;
    while (shape_valid(&s->inputs[input]))
        input++;
    report(s->reporter, INGOT_LOG_NOTICE,
           "input '%s' has no fixed shape and no range, so tactics are chosen by heuristic and each new shape is "
           "compiled when it first runs; give --shape to tune",
           s->signature->ports[input].name);
}

static bool enter_range(sweep *s, size_t range) {
    s->range = range;
    return signature_shapes_at(s->signature, range, INGOT_OPT, s->inputs);
}

/* Every range is tuned before any other shape picks its nearest tuned one. */
static status visit_ranges(sweep *s) {
    size_t range_count = s->signature->range_count;
    for (size_t r = 0; r < range_count; r++) {
        if (enter_range(s, r)) {
            TRY(sweep_opt(s));
        } else if (s->is_complete) {
            s->is_complete = false;
            if (!s->runtime->options->repeats_build)
                notice_untuned(s);
        }
    }
    for (size_t r = 0; r < range_count; r++)
        if (enter_range(s, r)) {
            TRY(prepare_thin_shapes(s));
            TRY(prepare_bound(s, INGOT_MIN));
            TRY(prepare_bound(s, INGOT_MAX));
        }
    /* A vendor's plan serves one shape only, so those of the odd shapes are of no use. */
    TRY(keep_used(s, CACHE_ALL));
    for (size_t r = 0; r < range_count; r++)
        if (enter_range(s, r))
            TRY(prepare_odd_shapes(s));
    return NULL;
}

static status sweep_all(sweep *s) {
    signature *sign = s->signature;
    s->inputs = ARENA_NEW(&s->arena, shape, sign->input_count);
    s->outputs = ARENA_NEW(&s->arena, shape, sign->output_count);
    s->known_outputs = ARENA_NEW(&s->arena, shape, sign->output_count);
    TRY_ALLOC(s->inputs && s->outputs && s->known_outputs);
    TRY(visit_ranges(s));
    for (size_t i = 0; s->is_complete && i < sign->output_count; i++)
        sign->ports[sign->input_count + i].shape = s->known_outputs[i];
    TRY(padding_check_capacities(sign));
    for (size_t i = 0; i < sign->padded_count && compiles(s); i++)
        TRY(prepare_resizing(s, sign->padded[i].port));
    executable *advance = NULL;
    if (s->draws_random && compiles(s))
        TRY(executable_create_advance(&(compilation){s->runtime, s->runtime->queue, s->reporter}, &advance));
    executable_destroy(advance);
    return keep_used(s, 1 << CACHE_KERNEL | 1 << CACHE_FAMILY | 1 << CACHE_VERDICT);
}

status sweep_ranges(ingot_engine *engine, cache *timings, bool *timings_changed, cache *kept) {
    runtime *r = &engine->runtime;
    sweep s = {engine,
               r,
               &r->signature,
               &r->options->reporter,
               {&r->chooser, timings, r->options->level},
               kept,
               .arena = {r->allocator},
               .is_complete = true,
               .visited = {r->allocator}};
    status failure = sweep_all(&s);
    engine->tactics_timed = s.tuner.timed_count;
    *timings_changed = s.tuner.chosen_count || s.tried_count;
    table_release(&s.visited);
    arena_release(&s.arena);
    return failure;
}
