#include "tune/survey.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/arith.h"
#include "tune/excerpt.h"
#include "tune/runs.h"
#include "tune/trial.h"

enum { CONFIGS_EACH = 2 };

typedef struct entrant {
    tally *tally;
    launch *launch;
} entrant;

typedef struct survey {
    const chooser *by;
    preparation how; /* its arena lasts for one step */
    tally *tallies;
    trial *trial; /* NULL in the first pass, which only asks for the kernels, so that they compile together */
    const step *step;
    launch *unfused; /* of a run */
    LIST(entrant) entrants;
    void *expected, *found; /* the output buffer, from the reference and from a tactic; NULL for a product */
} survey;

/* Takes the failure, and returns it if it is not the tactic's own. */
static status count_failure(tally *of, const step *s, const char *config, status failure) {
    if (!failure_allows_another(failure))
        return failure;
    if (!of->failed++)
        snprintf(of->first_failure, sizeof of->first_failure, "[%s] on the %s: %s", config, step_format(s).text,
                 ingot_status_message(failure));
    ingot_status_destroy(failure);
    return NULL;
}

static status enter(survey *s, tally *of, const choice *chosen) {
    entrant made = {of};
    status failure = launch_create(&s->how, s->step, chosen, &made.launch);
    if (ingot_status_code(failure) == INGOT_UNSUPPORTED) {
        ingot_status_destroy(failure);
        return NULL;
    }
    ++*(s->trial ? &of->checked : &of->offered);
    if (!failure && LIST_PUSH(s->how.arena, &s->entrants, made))
        return NULL;
    launch_release(made.launch);
    if (!s->trial && failure_allows_another(failure)) {
        ingot_status_destroy(failure); /* the second pass meets it again */
        return NULL;
    }
    return failure ? count_failure(of, s->step, chosen->config, failure) : status_out_of_memory();
}

/* The reference is too slow for a whole product, and a tactic that is never timed offers itself only untimed. */
static status enter_tactic(survey *s, size_t index) {
    choice chosen = {s->by->tactics[index]};
    candidates proposed = {.limit = CONFIGS_EACH, .timed = true};
    if (chosen.tactic->on_host && s->step->kind == STEP_PRODUCT)
        return NULL;
    tactic_propose(chosen.tactic, &s->how, s->step, &proposed);
    proposed.timed = false;
    if (!proposed.count)
        tactic_propose(chosen.tactic, &s->how, s->step, &proposed);
    for (int i = 0; i < proposed.count; i++) {
        memcpy(chosen.config, proposed.configs[i], CONFIG_MAX);
        TRY(enter(s, &s->tallies[index], &chosen));
    }
    return NULL;
}

static double element(dtype type, const void *of, int64_t index) {
    return scalar_cast(scalar_load(type, of, index), type, INGOT_FLOAT64).f;
}

static status compare_outputs(const survey *s) {
    dtype type = s->step->output.type;
    int64_t count = s->how.plan->buffers[s->step->output.buffer].size_bytes / dtype_size(type);
    const program *p = &s->step->program;
    const bool saturates = p->instruction_count && p->instructions[p->instruction_count - 1].op == OP_SATURATE;
    double largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(element(type, s->expected, i)));
    for (int64_t i = 0; i < count; i++) {
        double expected = element(type, s->expected, i), found = element(type, s->found, i);
        const double code_step = saturates ? code_spacing(type, expected) : 0;
        if (!(fabs(found - expected) <= code_step + (dtype_is_float(type) ? trial_tolerance(type) * largest : 0)))
            return status_make(INGOT_INTERNAL_ERROR, "wrong numbers: element %" PRId64 " is %g, not %g", i, found,
                               expected);
    }
    return NULL;
}

static status check_entrant(survey *s, const entrant *e) {
    status wrong = NULL, failure = trial_check(s->trial, e->launch, &wrong);
    if (failure)
        return status_annotate(status_first(failure, wrong), "tactic %s [%s]", e->launch->tactic->name,
                               e->launch->config);
    if (!wrong && s->expected) {
        TRY(trial_download(s->trial, s->found));
        wrong = compare_outputs(s);
    }
    return count_failure(e->tally, s->step, e->launch->config, wrong);
}

static status survey_step(survey *s) {
    for (size_t i = 0; s->by->tactics[i]; i++)
        TRY(enter_tactic(s, i));
    if (s->step->kind == STEP_RUN && s->entrants.count)
        TRY(unfused_launch_create(s->by, &s->how, s->step, &s->unfused));
    if (!s->trial || !s->entrants.count)
        return NULL;
    TRY(s->how.device->backend->compile(s->how.device, NULL));
    int64_t workspace_bytes = s->unfused ? s->unfused->workspace_bytes : 0;
    for (size_t i = 0; i < s->entrants.count; i++)
        workspace_bytes = max_i64(workspace_bytes, s->entrants.items[i].launch->workspace_bytes);
    TRY(trial_begin(s->trial, s->step, workspace_bytes));
    if (s->unfused) {
        TRY(trial_expect(s->trial, s->unfused));
    } else if (s->step->kind != STEP_PRODUCT) {
        size_t size_bytes = (size_t)s->how.plan->buffers[s->step->output.buffer].size_bytes;
        TRY_ALLOC(s->expected = ARENA_NEW(s->how.arena, double, size_bytes / sizeof(double) + 1));
        TRY_ALLOC(s->found = ARENA_NEW(s->how.arena, double, size_bytes / sizeof(double) + 1));
        TRY(trial_run_reference(s->trial, s->expected));
    }
    for (size_t i = 0; i < s->entrants.count; i++)
        TRY(check_entrant(s, &s->entrants.items[i]));
    return NULL;
}

/* `user` is a survey with no step yet. It takes no run, and so is offered them all. */
static status survey_one(void *user, const step *surveyed, bool *taken) {
    survey s = *(const survey *)user;
    arena scratch = {s.how.device->allocator};
    s.how.arena = &scratch;
    s.step = surveyed;
    status failure = survey_step(&s);
    for (size_t k = 0; k < s.entrants.count; k++)
        launch_release(s.entrants.items[k].launch);
    launch_release(s.unfused);
    arena_release(&scratch);
    *taken = false;
    return failure;
}

static status survey_all(survey *all) {
    for (size_t i = 0; i < all->how.plan->step_count; i++)
        TRY(survey_one(all, &all->how.plan->steps[i], &(bool){false}));
    return runs_offer(all->by, all->how.plan, all->how.arena, survey_one, all);
}

/* A candidate whose kernel did not compile is refused in the second pass. */
static void count_refusals(const survey *all, const ingot_status *refusal) {
    for (size_t i = 0; all->by->tactics[i]; i++) {
        tally *of = &all->tallies[i];
        if (of->offered <= of->checked)
            continue;
        if (!of->failed)
            snprintf(of->first_failure, sizeof of->first_failure, "does not compile; the first fault of all was in %s",
                     ingot_status_message(refusal));
        of->failed += of->offered - of->checked;
        of->checked = of->offered;
    }
}

status survey_plan(const chooser *by, const preparation *how, tally *tallies) {
    survey all = {by, *how, tallies};
    TRY(survey_all(&all));
    status refusal = how->device->backend->compile(how->device, NULL);
    if (refusal && !failure_allows_another(refusal))
        return refusal;
    status failure = trial_create(how, &all.trial);
    failure = failure ? failure : survey_all(&all);
    if (refusal)
        count_refusals(&all, refusal);
    ingot_status_destroy(refusal);
    trial_destroy(all.trial);
    return failure;
}
