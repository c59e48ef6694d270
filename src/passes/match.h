/* What the recognising passes share: seeing through scales, casts and reshapes. */
#pragma once

#include "passes/rewrite.h"

/* A score this low has no weight beside a real one. */
#define MASKING_SCORE (-1e4)

/* Whether `n` is one float throughout. */
bool match_number(const node *n, double *value);
/* If `n` is a product with a number or a quotient by one: its other operand, with `scale` multiplied. Else NULL. */
node *match_scale(const node *n, double *scale);
/* Whether `n` converts one float type of 16 bits or more to another. */
bool match_float_cast(const node *n);
/* Whether `n` converts a float type to a wider one. */
bool match_upcast(const node *n);
/* Whether `written` is how an exporter might spell `exact` in this type. */
bool match_close(double written, double exact, dtype type);

/* Whether a constant bias [..., queries, keys] is zero up to a diagonal, and one value `masked` past it. */
bool match_causal_mask(node *bias, int64_t *offset, double *masked);
/* Whether a constant mask is proved to add zero everywhere. */
bool match_empty_mask(node *bias);

/* Each returns an equal value built on the primitive that `n` spells out, or NULL. */
node *recognise_activation(graph *g, node *n);
node *recognise_norm(graph *g, node *n);
node *recognise_softmax(graph *g, node *n);
