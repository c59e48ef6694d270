/* One step on random data, where candidates are checked against the reference and timed. */
#pragma once

#include "backends/backend.h"

/* Keeps its random data and its scratch memory from one step to the next. */
typedef struct trial trial;

/* `how` and its plan outlive the trial. */
MUST_USE status trial_create(const preparation *how, trial **out);
void trial_destroy(trial *t);

/* Sets up the step's buffers, and works out what a product must give. */
MUST_USE status trial_begin(trial *t, const step *s, int64_t workspace_bytes);
/* Due next for a run: its tactics must then give what this launch of its unfused parts gives. */
MUST_USE status trial_expect(trial *t, launch *unfused);
/* Runs the launch once. `*wrong` gets a failure of this launch alone, such as wrong numbers; the result is one that
 * ends all tuning. */
MUST_USE status trial_check(trial *t, launch *l, status *wrong);
/* Copies the step's output buffer, as the last check left it. */
MUST_USE status trial_download(const trial *t, void *to);
/* Writes all that the output buffer should then hold. Due before any check, and too slow for a product. */
MUST_USE status trial_run_reference(trial *t, void *to);
MUST_USE status trial_time(trial *t, launch *l, double budget_us, double *time_us);

/* Sets up every buffer of `placed`, a copy of the plan with its memory assigned, for whole runs on random inputs. */
MUST_USE status trial_begin_plan(trial *t, const plan *placed, invocation *where);
/* The relative error that a sound tactic keeps within, for a result of this type: several roundings. */
double trial_tolerance(dtype type);
/* Takes the failure, and drops it if it is an index out of range: random data may well cause one. */
MUST_USE status forgive_fault(status failure);
