/* Which tactic runs a step: the one recorded for its problem, else for its nearest relative, else the first that can.
 */
#pragma once

#include "backends/backend.h"

typedef struct choice {
    const tactic *tactic;
    char config[CONFIG_MAX];
} choice;

typedef struct chooser {
    const device *device;
    cache *cache;                 /* of recorded choices; with NULL, launches_create takes first ones */
    const tactic *const *tactics; /* the device's, without the excluded ones; NULL ends the list */
    const reporter *reporter;
    const char *preferred;   /* "TACTIC CONFIG", used wherever it prepares, to test one kernel; may be NULL */
    const char *device_name; /* that choices are kept under, if not the device's own; may be NULL */
} chooser;

/* Whether the tactic is for this kind of step, and for a run whether it claims it. */
bool tactic_takes(const tactic *t, const step *s);
/* Adds the tactic's candidates, if it takes the step. */
void tactic_propose(const tactic *t, const preparation *how, const step *s, candidates *out);

/* Prepares one candidate. INGOT_UNSUPPORTED also if it wants too much workspace, or its code is forbidden. */
MUST_USE status launch_create(const preparation *how, const step *s, const choice *chosen, launch **out);
/* Accepts NULL. */
void launch_release(launch *l);
/* Whether a failure belongs to one tactic, so that another may be tried. */
bool failure_allows_another(status failure);

/* Prepares the launch that the step gets in a plan. */
MUST_USE status launch_choose(const chooser *self, const preparation *how, const step *s, launch **out);
/* Makes one step of each run that a tactic takes, prepares a launch for each step of the plan, in the preparation's
 * arena, and sizes the workspaces. */
MUST_USE status launches_create(const chooser *self, const preparation *how, plan *p, launch ***out);
/* Accepts what a failed launches_create left. */
void launches_release(const plan *p, launch **launches);

/* Of the step's problem on this device. */
digest choice_key(const chooser *self, const step *s);
/* False if `in` has no choice under the key, or has one of a tactic that is not at hand. */
bool choice_get(const chooser *self, cache *in, digest key, choice *out);
MUST_USE status choice_put(cache *in, digest key, const choice *chosen);
/* Makes this the choice for the step's problem, and for shapes near it. */
MUST_USE status choice_record(const chooser *self, const step *s, const choice *chosen);
/* Records what a tuned shape's step runs, timed or not. Loading then asks no library for advice, and at other shapes
 * the same node keeps its choice, whose kernel is compiled already. */
MUST_USE status choice_record_launch(const chooser *self, const launch *l);
/* Likewise holds a step that no tuned shape has, such as a video model's at one frame, to the first choice made for it.
 */
MUST_USE status choice_record_first(const chooser *self, const launch *l);

/* For messages: the step's primitive and shape, and the ONNX node that it starts with. */
typedef struct step_text {
    char text[512];
} step_text;
step_text step_format(const step *s);
