/* Which runs of steps (plan/run.h) are offered to tactics, and the unfused form that those must match and beat. */
#pragma once

#include "tune/choice.h"

/* The lengths that any tactic of a chooser claims from this step on, as bits. */
unsigned runs_claimed(const void *by, const step *first, int available);

/* Offers the runs that the chooser's tactics claim, first those that would save the most memory traffic, and none that
 * overlaps one already taken. The runs live in `memory`. */
MUST_USE status runs_offer(const chooser *by, const plan *p, arena *memory,
                           status (*offer)(void *user, const step *run, bool *taken), void *user);

/* As a run's choice, it leaves the parts as steps of their own. */
extern const tactic unfused_tactic;

/* A launch of that tactic which enqueues each part's own launch, all with the run's workspace. */
MUST_USE status unfused_launch_create(const chooser *by, const preparation *how, const step *run, launch **out);
/* Of the run's costliest part. */
const char *unfused_launch_config(const launch *unfused);
