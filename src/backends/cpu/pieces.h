/* A map that only moves floats, cut into boxes that each have one source: a load, or a number to fill with. */
#pragma once

#include "plan/program.h"

enum { PIECES_MAX = 256, INTERVALS_MAX = 8 };

typedef struct pieces {
    /* Interval k of loop n runs from edges[n][k] to edges[n][k + 1]. */
    int interval_counts[LOOP_MAX];
    int64_t edges[LOOP_MAX][INTERVALS_MAX + 1];
    int count;
    /* By box, in row-major order of their intervals: a literal, or a load whose guard holds. */
    const instruction *sources[PIECES_MAX];
} pieces;

/* False if the program computes anything, or has too many boxes. A load's index is itself a load with no guard. */
bool pieces_find(const program *p, pieces *out);
