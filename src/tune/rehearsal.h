/* Times rival tactics inside a whole run. Alone, a short kernel finds its weights in the cache and overlaps copies of
 * itself, so the fastest there is not always the fastest among its neighbours. */
#pragma once

#include "tune/choice.h"
#include "tune/trial.h"

#define RIVALS_MAX 10

typedef struct rival {
    choice choice;
    double time_us, handicap_us; /* of one step alone, and what its workspace adds to that */
    int64_t workspace_bytes;
} rival;

/* The checked candidates that came close for one problem. The first is the best. */
typedef struct rivalry {
    int count;
    rival rivals[RIVALS_MAX];
    /* For rehearsal_run. */
    size_t step_count;
    bool rehearsed, had_turn; /* in any pass, and in this one */
} rivalry;

/* `rivalries` maps choice keys to rivalries, and `by` chooses the first rival of each. Moves to the front any rival
 * that makes the whole run faster. Does nothing for a plan that takes long. The launches' memory is the preparation's.
 */
MUST_USE status rehearsal_run(const chooser *by, const preparation *how, trial *t, const table *rivalries);
