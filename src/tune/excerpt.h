/* Stretches of a device's buffer, spread evenly from its start to its end, by which two launches are compared. */
#pragma once

#include "backends/backend.h"

typedef struct excerpt {
    dtype type;
    int64_t count, buffer_count; /* of elements */
    char *bytes;
} excerpt;

/* A small buffer is taken whole. */
MUST_USE status excerpt_take(device *on, void *stream, const char *address, dtype type, int64_t count, arena *memory,
                             excerpt *out);
/* How far apart neighbouring codes are near this one, or 0 if Ingot does not quantise to the type. A value may fall on
 * either side of a tie. */
double code_spacing(dtype type, double code);
/* Fails unless each element is within `tolerance` of the expected one, as a share of that and of a typical one, or one
 * code further. Where the expected one is not finite, anything passes. */
MUST_USE status excerpt_compare(const excerpt *found, const excerpt *expected, double tolerance);
