/* Ways to turn a float value into 8-bit codes. */
#pragma once

#include "passes/rewrite.h"

/* The value is about codes * scale. The scale is fp32, and broadcasts. */
typedef struct coded {
    node *codes, *scale;
} coded;

/* The value in fp32, from before any casts that round it. */
node *codes_source(graph *g, node *x);

/* With one scale for each line along these axes, from its largest magnitude. */
coded codes_by_largest(const rewriting *r, node *x, axis_set axes);

/* With known scales, the codes are made where the value is, before whatever only moves it. The step that computes it
 * then stores bytes, and products that share it share those. */

/* `scales` is one number, or has one for each row. */
coded codes_by_row(const rewriting *r, node *x, node *scales);
/* `scales` has one for each element along the axis. */
node *codes_by_channel(const rewriting *r, node *x, int axis, const float *scales);
/* Raises `scales` and those that `agreed` holds for the values that `x` is moved from, until they are equal. */
MUST_USE status codes_agree(table *agreed, arena *memory, const node *x, int axis, float *scales, bool *raised);

/* An fp32 constant that broadcasts along the other axes of a tensor of this rank, and along all if its values are
 * equal.
 */
node *codes_scale_vector(graph *g, const float *scales, int64_t count, int axis, int rank);
