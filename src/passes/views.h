/* Seeing through the reshapes and transposes between two nodes. */
#pragma once

#include "passes/rewrite.h"

static inline bool views_rearranges(const node *n) {
    return node_is(n, PRIMITIVE_RESHAPE) || node_is(n, PRIMITIVE_TRANSPOSE);
}

/* What `n` rearranges, through a few views that nothing else reads; or `n` itself. */
node *views_source(const rewriting *r, node *n);
/* The views that lead from `source` to `n`, made of `x` instead. */
node *views_apply(graph *g, const node *n, const node *source, node *x);
/* The reverse: `x`, which has n's shape, brought to the source's. */
node *views_undo(graph *g, const node *n, const node *source, node *x);
