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
/* Fails unless each element is within `tolerance` of the expected one, as a share of that and of a typical one. Where
 * the expected one is not finite, anything passes. */
MUST_USE status excerpt_compare(const excerpt *found, const excerpt *expected, double tolerance);
