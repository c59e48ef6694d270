/* Whether a generated kernel gives the right numbers: found once, by a trial, and kept in the timing cache and
 * the engine.
 *
 * A tuned tactic can need other code at another shape, and a fault of the compiler's may be in that code alone. */
#pragma once

#include "tune/choice.h"

/* Whether the device's cache says that the launch's code is wrong. */
bool verdict_forbids(const device *d, const launch *l);
/* Notes what a trial of the launch found; `wrong` stays the caller's. Code that was wrong once remains so. */
MUST_USE status verdict_record(cache *timings, const launch *l, const ingot_status *wrong);

/* Tries each launch of the plan whose code has no verdict in `timings`, and counts it in `*tried`. The device's
 * cache, which may be `timings` itself, gets every verdict. Wrong code gets a warning and is forbidden; `*forbade` then
 * says that the launches must be made again. */
MUST_USE status verdicts_reach(const chooser *by, cache *timings, const preparation *how, launch *const *launches,
                               const reporter *to, size_t *tried, bool *forbade);
