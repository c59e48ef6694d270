#include "tune/tuner.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/arith.h"
#include "plan/step.h"
#include "tune/end_to_end.h"
#include "tune/runs.h"
#include "tune/verdict.h"

/* Problems whose kernels compile together: enough to fill the processors, and few to lose to a cancelled build. */
enum { BATCH_PROBLEMS = 64, LEAN_WORKSPACE_BYTES = 1 << 20 };

/* The most that workspace adds to a candidate's time. */
#define WORKSPACE_PENALTY 0.10
/* Candidates within this factor of the best are timed again, for longer. */
#define FINALIST_MARGIN 1.12
/* From this level, those within this factor are tried in whole runs too. */
#define END_TO_END_LEVEL 3
#define RIVAL_MARGIN 1.6

static const struct effort {
    int candidates; /* of each tactic */
    double budget_us;
} efforts[] = {[1] = {1, 200}, [2] = {3, 400}, [3] = {6, 600}, [4] = {12, 2000}, [5] = {CANDIDATE_MAX, 5000}};

typedef struct contender {
    choice choice;
    launch *launch; /* NULL once it is out */
    double time_us;
} contender;

typedef struct contest {
    const step *step;
    LIST(contender) contenders; /* of a run, the first is its unfused form */
} contest;

typedef struct tuning {
    tuner *tuner;
    chooser draft; /* with a cache of its own, for choices that may yet change */
    const reporter *reporter;
    preparation how; /* its arena lasts for one batch */
    trial *trial;
    digest conditions;
    table seen;
    arena arena;
    table shortlists; /* by choice key */
    int contest_count;
    contest contests[BATCH_PROBLEMS];
    LIST(const step *) problems; /* the first step of each that no build has timed */
    size_t done;
} tuning;

/* Everything but the problem that may change a contest's winner. */
static digest digest_conditions(const tuner *self, const preparation *how) {
    digest all = digest_add(digest_add(digest_string(ingot_version()), self->level), how->workspace_limit_bytes);
    for (const tactic *const *t = self->chooser->tactics; *t; t++)
        all = digest_combine(all, digest_string((*t)->name));
    return all;
}

static digest timing_key(const tuning *t, const step *s) {
    return digest_combine(choice_key(t->tuner->chooser, s), t->conditions);
}

/* Takes `why`, and returns it if it is not this candidate's own fault. */
static status eliminate(const tuning *t, const step *s, contender *c, ingot_log_level level, status why) {
    launch_release(c->launch);
    c->launch = NULL;
    if (!failure_allows_another(why))
        return why;
    report(t->reporter, level, "%s: tactic %s [%s] is left out: %s", step_format(s).text, c->choice.tactic->name,
           c->choice.config, ingot_status_message(why));
    ingot_status_destroy(why);
    return NULL;
}

static status enter_tactic(tuning *t, contest *c, const tactic *entrant) {
    candidates proposed = {.limit = efforts[t->tuner->level].candidates, .timed = true};
    proposed.hint = c->step->kind == STEP_RUN ? unfused_launch_config(c->contenders.items[0].launch) : NULL;
    tactic_propose(entrant, &t->how, c->step, &proposed);
    for (int i = 0; i < proposed.count; i++) {
        contender made = {{entrant}};
        memcpy(made.choice.config, proposed.configs[i], CONFIG_MAX);
        TRY_ALLOC(LIST_PUSH(t->how.arena, &c->contenders, made));
    }
    return NULL;
}

static status prepare_contender(tuning *t, const step *s, contender *c) {
    launch_release(c->launch);
    if (c->choice.tactic == &unfused_tactic)
        return unfused_launch_create(&t->draft, &t->how, s, &c->launch);
    status failure = launch_create(&t->how, s, &c->choice, &c->launch);
    return failure ? eliminate(t, s, c, INGOT_LOG_DETAIL, failure) : NULL;
}

static status open_contest(tuning *t, contest *c) {
    const bool is_run = c->step->kind == STEP_RUN;
    if (is_run) {
        TRY_ALLOC(LIST_PUSH(t->how.arena, &c->contenders, (contender){{&unfused_tactic}}));
        TRY(prepare_contender(t, c->step, c->contenders.items));
    }
    for (const tactic *const *entrant = t->tuner->chooser->tactics; *entrant; entrant++)
        if (!(*entrant)->on_host && !step_is_call(c->step))
            TRY(enter_tactic(t, c, *entrant));
    /* A product's only candidate is still checked. */
    if (c->contenders.count == 1 && c->step->kind != STEP_PRODUCT && !is_run)
        c->contenders.count = 0;
    for (size_t i = is_run; i < c->contenders.count; i++) {
        TRY(report_progress(t->reporter, "preparing tactics", t->done, t->problems.count));
        TRY(prepare_contender(t, c->step, &c->contenders.items[i]));
    }
    return NULL;
}

/* Finds the candidates whose kernels spoiled a batch. */
static status compile_one_by_one(tuning *t, contest *c) {
    for (size_t i = 0; i < c->contenders.count; i++) {
        contender *entry = &c->contenders.items[i];
        if (!entry->launch)
            continue;
        TRY(prepare_contender(t, c->step, entry));
        status failure = t->how.device->backend->compile(t->how.device, t->reporter);
        if (failure)
            TRY(eliminate(t, c->step, entry, INGOT_LOG_WARNING, failure));
    }
    return NULL;
}

static status compile_batch(tuning *t) {
    status failure = t->how.device->backend->compile(t->how.device, t->reporter);
    if (!failure_allows_another(failure))
        return failure;
    ingot_status_destroy(failure);
    for (int i = 0; i < t->contest_count; i++)
        TRY(compile_one_by_one(t, &t->contests[i]));
    return NULL;
}

static double contender_cost(const contest *c, const contender *entry) {
    double heavy_bytes = fmax(step_bytes(c->step) / 4, LEAN_WORKSPACE_BYTES);
    return entry->time_us * (1 + WORKSPACE_PENALTY * fmin(1, (double)entry->launch->workspace_bytes / heavy_bytes));
}

/* NULL if none is left. Counts those that come within `margin` times its cost, itself included. */
static const contender *find_leader(const contest *c, double margin, int *close_count) {
    const contender *best = NULL;
    for (size_t i = 0; i < c->contenders.count; i++) {
        const contender *entry = &c->contenders.items[i];
        if (entry->launch && (!best || contender_cost(c, entry) < contender_cost(c, best)))
            best = entry;
    }
    *close_count = 0;
    for (size_t i = 0; i < c->contenders.count; i++) {
        const contender *entry = &c->contenders.items[i];
        *close_count += entry->launch && contender_cost(c, entry) <= margin * contender_cost(c, best);
    }
    return best;
}

static status check_contenders(tuning *t, contest *c) {
    int64_t workspace_bytes = 0;
    for (size_t i = 0; i < c->contenders.count; i++)
        if (c->contenders.items[i].launch)
            workspace_bytes = max_i64(workspace_bytes, c->contenders.items[i].launch->workspace_bytes);
    TRY(trial_begin(t->trial, c->step, workspace_bytes));
    const bool is_run = c->step->kind == STEP_RUN;
    if (is_run)
        TRY(trial_expect(t->trial, c->contenders.items[0].launch));
    for (size_t i = is_run; i < c->contenders.count; i++) {
        contender *entry = &c->contenders.items[i];
        if (!entry->launch)
            continue;
        TRY(report_progress(t->reporter, "tuning", t->done, t->problems.count));
        status wrong = NULL, failure = trial_check(t->trial, entry->launch, &wrong);
        if (failure)
            return status_annotate(status_first(failure, wrong), "tactic %s [%s]", entry->choice.tactic->name,
                                   entry->choice.config);
        failure = verdict_record(t->tuner->timings, entry->launch, wrong);
        TRY(status_first(failure, wrong ? eliminate(t, c->step, entry, INGOT_LOG_WARNING, wrong) : NULL));
    }
    return NULL;
}

/* Times those within the margin of the leader, if there are several. Each keeps its best time. */
static status time_contenders(tuning *t, contest *c, double margin, double budget_us) {
    int close_count;
    const contender *leader = find_leader(c, margin, &close_count);
    if (close_count < 2)
        return NULL;
    double cost_limit = margin * contender_cost(c, leader);
    for (size_t i = 0; i < c->contenders.count; i++) {
        contender *entry = &c->contenders.items[i];
        if (!entry->launch || contender_cost(c, entry) > cost_limit)
            continue;
        TRY(report_progress(t->reporter, "tuning", t->done, t->problems.count));
        double time_us;
        status failure = trial_time(t->trial, entry->launch, budget_us, &time_us);
        t->tuner->timed_count += !entry->time_us;
        entry->time_us = entry->time_us ? fmin(entry->time_us, time_us) : time_us;
        if (failure)
            TRY(eliminate(t, c->step, entry, INGOT_LOG_WARNING, failure));
    }
    return NULL;
}

static void report_times(const tuning *t, const contest *c, const contender *winner) {
    report(t->reporter, INGOT_LOG_DETAIL, "%s: %.3g GFLOP, %.3g MB", step_format(c->step).text,
           step_flops(c->step) / 1e9, step_bytes(c->step) / 1e6);
    for (size_t i = 0; i < c->contenders.count; i++) {
        const contender *entry = &c->contenders.items[i];
        if (entry->launch)
            report(t->reporter, INGOT_LOG_DETAIL, "  %c %9.1f us  %s [%s], workspace %" PRId64,
                   entry == winner ? '*' : ' ', entry->time_us, entry->choice.tactic->name, entry->choice.config,
                   entry->launch->workspace_bytes);
    }
}

/* Every candidate gave wrong numbers or failed, so none of them may be left to be picked by order. */
static status settle_for_host(tuning *t, contest *c) {
    for (const tactic *const *entrant = t->tuner->chooser->tactics; *entrant; entrant++) {
        size_t first = c->contenders.count;
        if ((*entrant)->on_host)
            TRY(enter_tactic(t, c, *entrant));
        if (c->contenders.count > first)
            return choice_record(t->tuner->chooser, c->step, &c->contenders.items[first].choice);
    }
    return status_make(INGOT_UNSUPPORTED, "no tactic gives the right numbers");
}

static int compare_finalists(const void *first, const void *second) {
    const finalist *a = first, *b = second;
    double difference = a->time_us + a->handicap_us - b->time_us - b->handicap_us;
    return (difference > 0) - (difference < 0);
}

static finalist finalist_of(const contest *c, const contender *entry) {
    return (finalist){entry->choice, entry->time_us, contender_cost(c, entry) - entry->time_us,
                      entry->launch->workspace_bytes};
}

static status keep_finalists(tuning *t, const contest *c, const contender *winner) {
    shortlist *kept = ARENA_NEW(&t->arena, shortlist, 1);
    finalist *close = ARENA_NEW(t->how.arena, finalist, c->contenders.count);
    TRY_ALLOC(kept && close && table_put(&t->shortlists, choice_key(t->tuner->chooser, c->step), kept));
    size_t count = 0;
    for (const contender *entry = c->contenders.items; entry < c->contenders.items + c->contenders.count; entry++)
        if (entry->launch && entry != winner && contender_cost(c, entry) <= RIVAL_MARGIN * contender_cost(c, winner))
            close[count++] = finalist_of(c, entry);
    qsort(close, count, sizeof *close, compare_finalists);
    kept->finalists[kept->count++] = finalist_of(c, winner);
    for (size_t i = 0; i < count && kept->count < FINALISTS_MAX; i++)
        kept->finalists[kept->count++] = close[i];
    return NULL;
}

static status decide_contest(tuning *t, contest *c) {
    int count;
    if (!find_leader(c, 1, &count) || (c->step->kind == STEP_RUN && !c->contenders.items[0].launch))
        return NULL;
    double budget_us = efforts[t->tuner->level].budget_us;
    TRY(check_contenders(t, c));
    TRY(time_contenders(t, c, 1, budget_us));
    if (t->tuner->level > 1)
        TRY(time_contenders(t, c, FINALIST_MARGIN, 3 * budget_us));
    const contender *winner = find_leader(c, 1, &count);
    if (!winner)
        return settle_for_host(t, c);
    report_times(t, c, winner);
    t->tuner->chosen_count++;
    TRY(keep_finalists(t, c, winner));
    return choice_put(t->tuner->timings, timing_key(t, c->step), &winner->choice);
}

static void close_batch(tuning *t) {
    for (int i = 0; i < t->contest_count; i++)
        for (size_t k = 0; k < t->contests[i].contenders.count; k++)
            launch_release(t->contests[i].contenders.items[k].launch);
    t->contest_count = 0;
    arena_release(t->how.arena);
}

static status run_batch(tuning *t) {
    for (int i = 0; i < t->contest_count; i++)
        TRY(open_contest(t, &t->contests[i]));
    TRY(compile_batch(t));
    for (int i = 0; i < t->contest_count; i++, t->done++)
        TRY_IN(decide_contest(t, &t->contests[i]), "tuning the %s", step_format(t->contests[i].step).text);
    close_batch(t);
    return NULL;
}

static status tune_listed(tuning *t) {
    for (size_t i = t->done; i < t->problems.count; i++) {
        t->contests[t->contest_count++] = (contest){t->problems.items[i]};
        if (t->contest_count == BATCH_PROBLEMS || i + 1 == t->problems.count)
            TRY(run_batch(t));
    }
    return NULL;
}

static status list_problem(tuning *t, const step *s) {
    digest key = choice_key(t->tuner->chooser, s);
    if (!table_get(&t->seen, key))
        TRY_ALLOC(table_put(&t->seen, key, (void *)s) && LIST_PUSH(&t->arena, &t->problems, s));
    return NULL;
}

static status tune_steps(tuning *t) {
    const chooser *by = t->tuner->chooser;
    for (const step *s = t->how.plan->steps; s < t->how.plan->steps + t->how.plan->step_count; s++) {
        choice known;
        if (!choice_get(by, by->cache, choice_key(by, s), &known) &&
            !choice_get(by, t->tuner->timings, timing_key(t, s), &known))
            TRY(list_problem(t, s));
    }
    return tune_listed(t);
}

/* Gives the chooser the step's timed winner, unless it has a choice. `out->tactic` is NULL if there is neither. */
static status record_winner(const tuning *t, const chooser *by, const step *s, choice *out) {
    if (choice_get(by, by->cache, choice_key(by, s), out))
        return NULL;
    if (choice_get(by, t->tuner->timings, timing_key(t, s), out))
        return choice_record(by, s, out);
    out->tactic = NULL;
    return NULL;
}

typedef struct run_review {
    tuning *tuning;
    const chooser *by;
} run_review;

static bool has_candidates(const tuning *t, const step *run) {
    candidates proposed = {.limit = 1, .timed = true};
    for (const tactic *const *entrant = t->tuner->chooser->tactics; *entrant; entrant++)
        tactic_propose(*entrant, &t->how, run, &proposed);
    return proposed.count;
}

/* A run that has not been timed is taken to win, so that those it overlaps are timed only if it loses. */
static status review_run(void *user, const step *run, bool *taken) {
    const run_review *r = user;
    choice known;
    TRY(record_winner(r->tuning, r->by, run, &known));
    *taken = known.tactic ? known.tactic != &unfused_tactic : has_candidates(r->tuning, run);
    return !known.tactic && *taken ? list_problem(r->tuning, run) : NULL;
}

/* In the plan's order whichever build timed them, so that a warm build writes the same engine. Runs are timed here,
 * against the winners of their parts. */
static status record_winners(tuning *t, const chooser *by) {
    for (size_t i = 0; i < t->how.plan->step_count; i++)
        TRY(record_winner(t, by, &t->how.plan->steps[i], &(choice){0}));
    for (;;) {
        TRY(runs_offer(by, t->how.plan, &t->arena, review_run, &(run_review){t, by}));
        if (t->done == t->problems.count)
            return NULL;
        TRY(tune_listed(t));
    }
}

static status keep_winners_of_whole_runs(tuning *t, bool *any_unfused) {
    TRY(end_to_end_tune(&t->draft, &t->how, t->trial, &t->shortlists));
    for (size_t i = 0; i < t->problems.count; i++) {
        const step *s = t->problems.items[i];
        const shortlist *decided = table_get(&t->shortlists, choice_key(&t->draft, s));
        if (!decided || !decided->timed_in_run)
            continue;
        const choice *winner = &decided->finalists[0].choice;
        *any_unfused |= winner->tactic == &unfused_tactic;
        TRY(choice_put(t->tuner->timings, timing_key(t, s), winner));
        TRY(choice_put(t->draft.cache, choice_key(&t->draft, s), winner));
    }
    return record_winners(t, &t->draft);
}

/* Only on a GPU: a CPU's times vary by more than there is to gain. */
static status time_whole_runs(tuning *t) {
    if (t->tuner->level < END_TO_END_LEVEL || !t->shortlists.count || !t->how.device->target.overlaps_steps)
        return NULL;
    bool any_unfused = false;
    status failure = keep_winners_of_whole_runs(t, &any_unfused);
    /* A run of steps that is better unfused brings its parts into the plan, so they then have their turn. */
    if (!failure && any_unfused)
        failure = keep_winners_of_whole_runs(t, &any_unfused);
    if (ingot_status_code(failure) != INGOT_UNSUPPORTED)
        return failure;
    /* Some step's kernel does not compile. The winners of the single steps stand. */
    ingot_status_destroy(failure);
    return NULL;
}

static status tune_problems(tuning *t) {
    size_t copied = 0;
    TRY(trial_create(&t->how, &t->trial));
    TRY(tune_steps(t));
    TRY(cache_create(t->arena.allocator, &t->draft.cache));
    TRY(cache_copy_used(t->tuner->chooser->cache, ~CACHE_CODE, t->draft.cache, &copied));
    TRY(record_winners(t, &t->draft));
    TRY(time_whole_runs(t));
    return record_winners(t, t->tuner->chooser);
}

status tuner_run(tuner *self, const preparation *how) {
    const allocator *memory = how->device->allocator;
    arena batch = {memory};
    tuning t = {self,
                *self->chooser,
                self->chooser->reporter,
                *how,
                .conditions = digest_conditions(self, how),
                .seen = {memory},
                .arena = {memory},
                .shortlists = {memory}};
    t.draft.cache = NULL;
    t.how.arena = &batch;
    status failure = tune_problems(&t);
    trial_destroy(t.trial);
    close_batch(&t);
    cache_destroy(t.draft.cache);
    table_release(&t.seen);
    table_release(&t.shortlists);
    arena_release(&t.arena);
    return failure;
}
