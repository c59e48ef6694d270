#include "tune/verdict.h"

#include "plan/step.h"
#include "tune/choice.h"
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

static status try_launch(cache *timings, const preparation *how, launch *l, trial **on) {
    if (!*on)
        TRY(trial_create(how, on));
    TRY(trial_begin(*on, l->step, l->workspace_bytes));
    status wrong = NULL, failure = trial_check(*on, l, &wrong);
    if (failure || could_not_run(wrong))
        return status_first(failure, wrong);
    failure = verdict_record(timings, l, wrong);
    ingot_status_destroy(wrong);
    return failure;
}

static status judge_all(cache *timings, const preparation *how, launch *const *launches, const reporter *to, trial **on,
                        size_t *tried, bool *forbade) {
    for (size_t i = 0, length; i < how->plan->step_count; i++) {
        launch *l = launches[i];
        const char *why = find_verdict(timings, l, &length);
        if (has_code(l) && !why && step_bytes(l->step) <= TRIED_STEP_BYTES_MAX) {
            TRY(report_progress(to, "checking kernels", i, how->plan->step_count));
            TRY_IN(try_launch(timings, how, l, on), "checking the %s", step_format(l->step).text);
            ++*tried;
            why = find_verdict(timings, l, &length);
        }
        if (!length || verdict_forbids(how->device, l))
            continue;
        report(to, INGOT_LOG_WARNING, "%s: tactic %s [%s] is left out: %.*s", step_format(l->step).text,
               l->tactic->name, l->config, (int)length, why);
        TRY(cache_put(how->device->cache, CACHE_VERDICT, l->code, why, length));
        *forbade = true;
    }
    return NULL;
}

status verdicts_reach(cache *timings, const preparation *how, launch *const *launches, const reporter *to,
                      size_t *tried, bool *forbade) {
    trial *on = NULL;
    *forbade = false;
    status failure = judge_all(timings, how, launches, to, &on, tried, forbade);
    trial_destroy(on);
    return failure;
}
