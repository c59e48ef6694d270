/* Whether a generated kernel gives the right numbers: found once, by a trial, and kept in the timing cache.
 *
 * A tuned tactic can need other code at another shape, and a fault of the compiler's may be in that code alone. */
#pragma once

#include "backends/backend.h"

/* Whether the device's cache says that the launch's code is wrong. */
bool verdict_forbids(const device *d, const launch *l);
/* Notes that the launch has passed a trial, unless its code has a verdict. */
MUST_USE status verdict_accept(cache *timings, const launch *l);

/* Tries each launch of the plan whose code has no verdict in `timings`, and counts it in `*tried`. Wrong code gets a
 * warning and is forbidden; `*forbade` then says that the launches must be made again. */
MUST_USE status verdicts_reach(cache *timings, const preparation *how, launch *const *launches, const reporter *to,
                               size_t *tried, bool *forbade);
