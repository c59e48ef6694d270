/* Turns the nodes between a root and the values already in memory into one program. */
#pragma once

#include "plan/index.h"
#include "plan/planner.h"

#define ORIGIN_MAX 64

typedef struct fusion {
    /* If not NULL there is no program: this value must reach memory first. It is the root itself only if that is a
     * reshape that is not affine. */
    node *blocker;
    /* The program has no store yet, its loops are in no order, and their axes are those of the anchor node. */
    program program;
    index_map root_map;
    node *anchor; /* the product or row node inside, or NULL */
    node *also_stored;
    int origin_count;
    const node *origins[ORIGIN_MAX];
} fusion;

/* The instructions go in the plan's arena. `also_stored` is NULL, or a value that the root is computed from element
 * by element, which gets an INSTRUCTION_STORE. Neither that nor an INSTRUCTION_SCALE_ROW has a place yet. */
MUST_USE status fuse(planner *p, node *root, node *also_stored, fusion *out);
