/* Estimates what each of n items adds to a sum, from the sums over O(log n) groups of them. */
#pragma once

#include "base/memory.h"
#include "base/status.h"

/* Gives the sum over the items for which `members` is set: finite, and not negative. */
typedef status (*group_sum_fn)(void *user, const bool *members, double *sum);

/* Asks for at most 4 * ceil(log2(count)) sums, or for one if there is one item. The largest shares come out best. */
MUST_USE status shares_estimate(size_t count, group_sum_fn sum_of, void *user, arena *scratch, double *shares);
