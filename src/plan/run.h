/* Runs: neighbouring steps that one tactic does together, so that what passes between them may stay on the chip. */
#pragma once

#include "plan/plan.h"

enum { RUN_STEPS_MAX = 8 };

/* The step for `count` of the plan's unfused steps from `first` on. Its primitive, operands and result are those of its
 * costliest part, and its output and value those of the last part that computes a value. It points into `memory`. */
MUST_USE status run_create(const plan *p, const step *first, int count, arena *memory, step *out);
const step *run_costliest_part(const step *run);
