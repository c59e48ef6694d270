/* Estimating many shares from few sums. */
#include "testing.h"

#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "verify/shares.h"

enum { ITEMS_MAX = 1024 };

typedef struct items {
    size_t count, asked;
    double shares[ITEMS_MAX];
} items;

static double uniform(const char *purpose, size_t index) {
    return (double)(digest_add(digest_string(purpose), (int64_t)index).low >> 11) * 0x1p-53;
}

/* Each sum is up to 5% off. */
static status add_up(void *user, const bool *members, double *sum) {
    items *all = user;
    *sum = 0;
    for (size_t i = 0; i < all->count; i++)
        *sum += members[i] * all->shares[i];
    *sum *= 0.95 + 0.1 * uniform("noise", all->asked++);
    return NULL;
}

TEST(the_largest_shares_are_found_from_logarithmically_many_sums) {
    static const size_t counts[] = {1, 2, 9, 16, 17, 48, 300, ITEMS_MAX};
    for (const size_t *count = counts; count < counts + COUNT_OF(counts); count++) {
        items all = {*count};
        for (size_t i = 0; i < all.count; i++)
            all.shares[i] = uniform("share", i) / (double)all.count;
        const size_t loud[] = {all.count / 7, all.count / 2, all.count - 1};
        for (size_t k = 0; k < COUNT_OF(loud); k++)
            all.shares[loud[k]] = 2 + (double)k;
        arena scratch = {&system_allocator};
        double found[ITEMS_MAX];
        assert_ok(shares_estimate(all.count, add_up, &all, &scratch, found));
        arena_release(&scratch);
        assert_true((double)all.asked <= fmax(1, 4 * ceil(log2((double)all.count))));
        for (size_t i = 0; i < all.count; i++)
            assert_int_equal(found[i] > 1, all.shares[i] > 1);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_largest_shares_are_found_from_logarithmically_many_sums)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
