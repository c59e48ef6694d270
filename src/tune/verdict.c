#include "tune/verdict.h"

#include "base/arith.h"
#include "plan/step.h"
#include "tune/runs.h"
#include "tune/trial.h"

/* A trial holds a step's operands on the device and on the host, which for a range's maximum can be too much to ask. */
#define TRIED_STEP_BYTES_MAX 1e9

static bool has_code(const launch *l) {
    return !digest_equal(l->code, (digest){0});
}

/* A verdict is empty for right code, and says what was amiss for wrong code. NULL if there is none. */
static const char *find_verdict(cache *in, const launch *l, size_t *length) {
    *length = 0;
    return in && has_code(l) ? cache_get(in, CACHE_VERDICT, l->code, length) : NULL;
}

bool verdict_forbids(const device *d, const launch *l) {
    size_t length;
    return find_verdict(d->cache, l, &length) && length;
}

/* A launch that could not run says nothing about its code. */
static bool could_not_run(const ingot_status *wrong) {
    return wrong && ingot_status_code(wrong) != INGOT_INTERNAL_ERROR;
}

status verdict_record(cache *timings, const launch *l, const ingot_status *wrong) {
    size_t length;
    if (!has_code(l) || could_not_run(wrong) || (find_verdict(timings, l, &length) && (length || !wrong)))
        return NULL;
    const char *why = wrong ? ingot_status_message(wrong) : "";
    return cache_put(timings, CACHE_VERDICT, l->code, why, strlen(why));
}

typedef struct judging {
    const chooser *chooser;
    cache *timings;
    preparation how; /* with a queue of its own once there is a trial */
    trial *trial;
    size_t tried;
} judging;

/* A trial's faults and flags must not pass for a run's, so it does not use the caller's queue. */
static status open_trial(judging *j) {
    queue *own = NULL;
    TRY(j->how.device->backend->queue_create(j->how.device, &own));
    j->how.queue = own;
    return trial_create(&j->how, &j->trial);
}

static status begin_run_trial(judging *j, const launch *l, launch **unfused) {
    TRY(unfused_launch_create(j->chooser, &j->how, l->step, unfused));
    TRY(j->how.device->backend->compile(j->how.device, NULL));
    TRY(trial_begin(j->trial, l->step, max_i64(l->workspace_bytes, (*unfused)->workspace_bytes)));
    return trial_expect(j->trial, *unfused);
}

static status begin_trial(judging *j, const launch *l) {
    launch *unfused = NULL;
    status failure = l->step->kind == STEP_RUN ? begin_run_trial(j, l, &unfused)
                                               : trial_begin(j->trial, l->step, l->workspace_bytes);
    launch_release(unfused);
    return failure;
}

static status try_launch(judging *j, launch *l) {
    if (!j->trial)
        TRY(open_trial(j));
    TRY(begin_trial(j, l));
    status wrong = NULL, failure = trial_check(j->trial, l, &wrong);
    if (failure || could_not_run(wrong))
        return status_first(failure, wrong);
    failure = verdict_record(j->timings, l, wrong);
    ingot_status_destroy(wrong);
    j->tried++;
    return failure;
}

/* A trial needs memory on top of the run's, so its lack does not stop a run that may fit. */
static status try_if_room(judging *j, launch *l, const reporter *to) {
    status failure = status_annotate(try_launch(j, l), "checking the %s", step_format(l->step).text);
    if (ingot_status_code(failure) != INGOT_OUT_OF_MEMORY || !j->trial)
        return failure;
    report(to, INGOT_LOG_WARNING, "tactic %s will run unchecked: %s", l->tactic->name, ingot_status_message(failure));
    ingot_status_destroy(failure);
    return NULL;
}

static status judge_all(judging *j, launch *const *launches, const reporter *to, bool *forbade) {
    cache *kept = j->how.device->cache;
    for (size_t i = 0, length; i < j->how.plan->step_count; i++) {
        launch *l = launches[i];
        bool known_wrong = verdict_forbids(j->how.device, l);
        if (has_code(l) && !find_verdict(j->timings, l, &length) && step_bytes(l->step) <= TRIED_STEP_BYTES_MAX) {
            TRY(report_progress(to, "checking kernels", i, j->how.plan->step_count));
            TRY(try_if_room(j, l, to));
        }
        const char *why = find_verdict(j->timings, l, &length);
        *forbade |= known_wrong || length;
        if (length)
            j->how.device->found_wrong_kernel = true;
        if (length && !known_wrong)
            report(to, INGOT_LOG_WARNING, "%s: tactic %s [%s] is left out: %.*s", step_format(l->step).text,
                   l->tactic->name, l->config, (int)length, why);
        if (why && !known_wrong && j->timings != kept)
            TRY(cache_put(kept, CACHE_VERDICT, l->code, why, length));
    }
    return NULL;
}

status verdicts_reach(const chooser *by, cache *timings, const preparation *how, launch *const *launches,
                      const reporter *to, size_t *tried, bool *forbade) {
    judging j = {by, timings, *how};
    j.how.queue = NULL;
    *forbade = false;
    status failure = judge_all(&j, launches, to, forbade);
    trial_destroy(j.trial);
    if (j.how.queue)
        how->device->backend->queue_destroy(j.how.queue);
    *tried += j.tried;
    return failure;
}
