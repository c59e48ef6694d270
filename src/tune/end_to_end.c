#include "tune/end_to_end.h"

#include <math.h>

#include "base/arith.h"
#include "base/thread.h"
#include "tune/runs.h"

enum {
    /* With fewer steps, a run's time is mostly the host's. */
    STEPS_MIN = 4,
    RUN_MAX_US = 3000,
    TOTAL_MAX_US = 8000000,
    /* A measurement is the best of several bursts of runs. */
    BURST_US = 2000,
    BURST_RUNS_MAX = 100,
    BURSTS = 3,
    /* A challenger must win this many measurements in a row, each against a fresh one of the holder. */
    ROUNDS = 3,
    PASSES_MAX = 3
};

/* As shares of the run's time. */
#define PROBLEM_SHARE_MIN 0.015
#define GAIN_MIN 0.003

/* A launch for each step. */
typedef struct lineup {
    launch **launches;
    replay *recorded;
} lineup;

typedef struct end_to_end {
    const chooser *chooser;
    const preparation *how;
    const backend *backend;
    plan plan;              /* a copy with its own buffers, whose workspaces suit every finalist */
    shortlist **shortlists; /* by step; NULL where there is none */
    invocation where;
    lineup holder, challenger; /* the challenger owns the launches that are not the holder's */
    int burst_runs;
    bool changed; /* in this pass */
} end_to_end;

static status run_burst(end_to_end *r, lineup *l, int runs, double *time_us) {
    double start_us = clock_now_us();
    status failure = NULL;
    for (int i = 0; i < runs && !failure; i++)
        failure = forgive_fault(r->backend->run(&r->plan, l->launches, &r->where, &l->recorded));
    failure = status_first(failure, forgive_fault(r->backend->queue_finish(r->where.queue)));
    *time_us = (clock_now_us() - start_us) / runs;
    return failure;
}

static status measure(end_to_end *r, lineup *l, double *best_us) {
    double time_us;
    /* The first run records, and the second is the first to replay. */
    if (!l->recorded)
        TRY(run_burst(r, l, 2, &time_us));
    *best_us = INFINITY;
    for (int i = 0; i < BURSTS; i++) {
        TRY(run_burst(r, l, r->burst_runs, &time_us));
        *best_us = fmin(*best_us, time_us);
    }
    return NULL;
}

static void dismiss_challenger(end_to_end *r) {
    if (r->challenger.recorded)
        r->backend->replay_destroy(r->challenger.recorded);
    r->challenger.recorded = NULL;
    for (size_t i = 0; i < r->plan.step_count; i++) {
        if (r->challenger.launches[i] != r->holder.launches[i])
            launch_release(r->challenger.launches[i]);
        r->challenger.launches[i] = r->holder.launches[i];
    }
}

static status prepare_challenger(end_to_end *r, const shortlist *of, const finalist *entrant) {
    for (size_t i = 0; i < r->plan.step_count; i++) {
        if (r->shortlists[i] != of)
            continue;
        const step *s = r->holder.launches[i]->step;
        TRY(entrant->choice.tactic == &unfused_tactic
                ? unfused_launch_create(r->chooser, r->how, s, &r->challenger.launches[i])
                : launch_create(r->how, s, &entrant->choice, &r->challenger.launches[i]));
        if (r->challenger.launches[i]->workspace_bytes > r->plan.buffers[s->workspace].size_bytes)
            return status_make(INGOT_UNSUPPORTED, "its workspace differs from step to step");
    }
    return r->backend->compile(r->how->device, NULL);
}

static status challenge(end_to_end *r, shortlist *of, int entrant, const step *example) {
    finalist *holding = &of->finalists[0], *trying = &of->finalists[entrant], former = *holding;
    status failure = prepare_challenger(r, of, trying);
    if (failure_allows_another(failure)) {
        ingot_status_destroy(failure);
        return NULL;
    }
    TRY(failure);
    double handicap_us = (trying->handicap_us - holding->handicap_us) * (double)of->step_count, held_us, tried_us;
    for (int round = 0; round < ROUNDS; round++) {
        TRY(measure(r, &r->challenger, &tried_us));
        TRY(measure(r, &r->holder, &held_us));
        if (tried_us + fmax(handicap_us, 0) > held_us * (1 - GAIN_MIN))
            return NULL;
    }
    report(r->chooser->reporter, INGOT_LOG_DETAIL, "%s: %s [%s] takes the whole run from %.1f to %.1f us",
           step_format(example).text, trying->choice.tactic->name, trying->choice.config, held_us, tried_us);
    r->changed = true;
    *holding = *trying;
    *trying = former;
    lineup beaten = r->holder;
    r->holder = r->challenger;
    r->challenger = beaten;
    return NULL;
}

static double share_us(const shortlist *of) {
    return of->finalists[0].time_us * (double)of->step_count;
}

/* The first step of the costliest problem that has not had its turn; the step count if there is none. */
static size_t next_problem(const end_to_end *r, double run_us) {
    size_t best = r->plan.step_count;
    double most_us = run_us * PROBLEM_SHARE_MIN;
    for (size_t i = 0; i < r->plan.step_count; i++) {
        const shortlist *of = r->shortlists[i];
        if (of && of->count > 1 && !of->had_turn && share_us(of) > most_us) {
            best = i;
            most_us = share_us(of);
        }
    }
    return best;
}

static status challenge_all(end_to_end *r, double run_us, double deadline_us) {
    for (size_t i = 0; i < r->plan.step_count; i++)
        if (r->shortlists[i])
            r->shortlists[i]->had_turn = false;
    for (size_t i; (i = next_problem(r, run_us)) < r->plan.step_count && clock_now_us() < deadline_us;) {
        shortlist *of = r->shortlists[i];
        of->had_turn = of->timed_in_run = true;
        for (int entrant = 1; entrant < of->count; entrant++) {
            TRY(report_progress(r->chooser->reporter, "timing whole runs", 0, 1));
            TRY(challenge(r, of, entrant, &r->plan.steps[i]));
            dismiss_challenger(r);
        }
    }
    return NULL;
}

/* A step's best tactic depends on its neighbours', so a pass that changes any is followed by another. */
static status hold_challenges(end_to_end *r) {
    double run_us, deadline_us = clock_now_us() + TOTAL_MAX_US;
    TRY(measure(r, &r->holder, &run_us));
    if (run_us > RUN_MAX_US)
        return NULL;
    r->burst_runs = (int)fmin(BURST_RUNS_MAX, ceil(BURST_US / fmax(run_us, 1)));
    for (int pass = 0; pass < PASSES_MAX && (pass == 0 || r->changed); pass++) {
        r->changed = false;
        TRY(challenge_all(r, run_us, deadline_us));
    }
    return NULL;
}

/* Whether the plan may be short enough, and has anything to decide. */
static bool is_worth_timing(const end_to_end *r, const table *shortlists) {
    double known_us = 0;
    bool contested = false;
    for (size_t i = 0; i < r->plan.step_count; i++) {
        const shortlist *of = table_get(shortlists, choice_key(r->chooser, &r->plan.steps[i]));
        if (of) {
            known_us += of->finalists[0].time_us;
            contested |= of->count > 1;
        }
    }
    return contested && known_us < RUN_MAX_US && r->plan.step_count >= STEPS_MIN;
}

/* Any run of steps may be tried unfused, so what passes between its parts gets memory, and they share its workspace. */
static status assign_memory(plan *p) {
    for (size_t i = 0; i < p->step_count; i++)
        p->steps[i].private_count = 0;
    TRY(plan_assign_memory(p));
    for (const step *s = p->steps; s < p->steps + p->step_count; s++)
        for (int i = 0; i < s->part_count; i++)
            p->buffers[s->parts[i].workspace].offset_bytes = p->buffers[s->workspace].offset_bytes;
    return NULL;
}

static status time_whole_runs(end_to_end *r, trial *t, const table *shortlists) {
    plan *p = &r->plan;
    if (!is_worth_timing(r, shortlists))
        return NULL;
    TRY_ALLOC(p->buffers = arena_copy(r->how->arena, p->buffers, p->buffer_count * sizeof *p->buffers));
    TRY(launches_create(r->chooser, r->how, p, &r->holder.launches));
    TRY_ALLOC(r->shortlists = ARENA_NEW(r->how->arena, shortlist *, p->step_count));
    for (size_t i = 0; i < p->step_count; i++)
        if ((r->shortlists[i] = table_get(shortlists, choice_key(r->chooser, &p->steps[i]))))
            r->shortlists[i]->step_count = 0;
    for (size_t i = 0; i < p->step_count; i++)
        if (r->shortlists[i])
            r->shortlists[i]->step_count++;
    TRY(r->backend->compile(r->how->device, r->chooser->reporter));
    for (size_t i = 0; i < p->step_count; i++) {
        if (r->holder.launches[i]->tactic->on_host || r->holder.launches[i]->tactic->makes_calls)
            return NULL;
        buffer *workspace = &p->buffers[p->steps[i].workspace];
        for (int k = 0; r->shortlists[i] && k < r->shortlists[i]->count; k++)
            workspace->size_bytes = max_i64(workspace->size_bytes, r->shortlists[i]->finalists[k].workspace_bytes);
    }
    TRY(assign_memory(p));
    TRY(trial_begin_plan(t, p, &r->where));
    TRY_ALLOC(r->challenger.launches = arena_copy(r->how->arena, r->holder.launches, p->step_count * sizeof(launch *)));
    return hold_challenges(r);
}

status end_to_end_tune(const chooser *by, const preparation *how, trial *t, const table *shortlists) {
    end_to_end r = {by, how, how->device->backend, *how->plan, .burst_runs = 1};
    r.plan.arena = (arena){how->device->allocator};
    status failure = time_whole_runs(&r, t, shortlists);
    if (r.challenger.launches)
        dismiss_challenger(&r);
    if (r.holder.recorded)
        r.backend->replay_destroy(r.holder.recorded);
    launches_release(&r.plan, r.holder.launches);
    arena_release(&r.plan.arena);
    return failure;
}
