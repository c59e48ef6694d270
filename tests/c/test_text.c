/* Text is formatted as the C library would. */
#include <limits.h>
#include <stdio.h>

#include "base/text.h"
#include "testing.h"

#define ASSERT_PRINTS(...)                                                                                             \
    do {                                                                                                               \
        char expected[512];                                                                                            \
        text printed = {&system_allocator};                                                                            \
        snprintf(expected, sizeof expected, __VA_ARGS__);                                                              \
        text_print(&printed, __VA_ARGS__);                                                                             \
        assert_string_equal(text_string(&printed), expected);                                                          \
        assert_int_equal(printed.length, strlen(expected));                                                            \
        text_release(&printed);                                                                                        \
    } while (0)

TEST(plain_conversions) {
    ASSERT_PRINTS("no conversion");
    ASSERT_PRINTS("%s", "");
    ASSERT_PRINTS("%d %d %d%d", 0, -7, INT_MIN, INT_MAX);
    ASSERT_PRINTS("%s%%%d, %%s%%", "%d", 10);
}

TEST(other_conversions_and_what_follows_them) {
    ASSERT_PRINTS("%d %s %.2f %s %d%%", 1, "a", 0.5, "b", 2);
    ASSERT_PRINTS("%s%*d|%lld", "wide", 400, 3, LLONG_MIN);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plain_conversions),
        cmocka_unit_test(other_conversions_and_what_follows_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
