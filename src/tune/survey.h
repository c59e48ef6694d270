/* Checks every tactic that accepts a plan's steps, and keeps a tally for each. Unlike the tuner, it chooses nothing,
 * and it checks steps of every kind: a product at sampled points, a run against its unfused parts, and any
 * other at every element. */
#pragma once

#include "tune/choice.h"

typedef struct tally {
    int offered, checked, failed;
    char first_failure[1024];
} tally;

/* `tallies` has an item for each of the chooser's tactics. */
MUST_USE status survey_plan(const chooser *by, const preparation *how, tally *tallies);
