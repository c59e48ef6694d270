/* Bounds on the magnitudes in a value's rows that are known before the value is computed.
 *
 * A linear layer's result is at most the length of its input's row times that of the weights' longest column. The bound
 * survives a bias, an activation and attention's averaging. It is loose, by up to 1,500 times the rows' root mean
 * square in GPT-2, MiniLM and T5, but FP8 loses little below 16,000. A gate would square it, so a gate has none. */
#pragma once

#include "ir/build.h"

/* Records the bound of `result`, a linear layer's. False when out of memory. */
bool row_bounds_note(graph *g, table *bounds, const node *result, node *row_lengths, node *column_lengths);
/* An fp32 value of rank 0, or else of `x`'s shape but for a last axis of 1. NULL if no bound is known. */
node *row_bounds_find(graph *g, const table *bounds, node *x);
