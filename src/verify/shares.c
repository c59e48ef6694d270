/* Each round deals the items into four groups in another way. Iterative proportional fitting then finds shares that
 * give every group its sum. A large share shows in one group of every round, and few other items are in all of those.
 */
#include "verify/shares.h"

#include <float.h>
#include <math.h>

#include "base/hash.h"

enum { GROUPS = 4, FITTING_SWEEPS = 2000 };

typedef struct partition {
    uint8_t *group_of; /* by item */
    double sums[GROUPS];
} partition;

/* The first round keeps neighbours together, as they tend to be alike. The others shuffle that deal. */
static void deal(uint8_t *group_of, size_t count, size_t number) {
    for (size_t i = 0; i < count; i++)
        group_of[i] = (uint8_t)(i * GROUPS / count);
    for (size_t i = count - 1; number && i > 0; i--) {
        const size_t other = digest_add(digest_add(digest_string("deal"), (int64_t)number), (int64_t)i).low % (i + 1);
        const uint8_t moved = group_of[i];
        group_of[i] = group_of[other];
        group_of[other] = moved;
    }
}

/* All rounds pull at once, so that sums which disagree a little are averaged. */
static void fit(const partition *rounds, size_t round_count, size_t count, double *pulls, double *shares) {
    for (size_t i = 0; i < count; i++)
        pulls[i] = 1;
    for (const partition *r = rounds; r < rounds + round_count; r++) {
        double fitted[GROUPS] = {0}, ratios[GROUPS];
        for (size_t i = 0; i < count; i++)
            fitted[r->group_of[i]] += shares[i];
        for (int group = 0; group < GROUPS; group++)
            ratios[group] = pow(fmax(r->sums[group], FLT_MIN) / fitted[group], 1 / (double)round_count);
        for (size_t i = 0; i < count; i++)
            pulls[i] *= ratios[r->group_of[i]];
    }
    for (size_t i = 0; i < count; i++)
        shares[i] = fmax(shares[i] * pulls[i], FLT_MIN);
}

static status measure_each(size_t count, group_sum_fn sum_of, void *user, bool *members, double *shares) {
    for (size_t i = 0; i < count; i++) {
        members[i] = true;
        TRY(sum_of(user, members, &shares[i]));
        members[i] = false;
    }
    return NULL;
}

status shares_estimate(size_t count, group_sum_fn sum_of, void *user, arena *scratch, double *shares) {
    size_t round_count = 1;
    while ((size_t)1 << round_count < count)
        round_count++;
    bool *members = ARENA_NEW(scratch, bool, count);
    partition *rounds = ARENA_NEW(scratch, partition, round_count);
    double *pulls = ARENA_NEW(scratch, double, count);
    TRY_ALLOC(members && rounds && pulls);
    if (count <= GROUPS * round_count)
        return measure_each(count, sum_of, user, members, shares);
    for (partition *r = rounds; r < rounds + round_count; r++) {
        TRY_ALLOC(r->group_of = ARENA_NEW(scratch, uint8_t, count));
        deal(r->group_of, count, (size_t)(r - rounds));
        for (int group = 0; group < GROUPS; group++) {
            for (size_t i = 0; i < count; i++)
                members[i] = r->group_of[i] == group;
            TRY(sum_of(user, members, &r->sums[group]));
        }
    }
    for (size_t i = 0; i < count; i++)
        shares[i] = 1;
    for (int sweep = 0; sweep < FITTING_SWEEPS; sweep++)
        fit(rounds, round_count, count, pulls, shares);
    return NULL;
}
