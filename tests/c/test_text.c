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

TEST(pieces_survive_growth_at_any_position) {
    text printed = {&system_allocator};
    for (int i = 0; i < 5000; i++)
        text_print(&printed, "<%s%d>", "ab", 100 + i % 900);
    assert_int_equal(strlen(text_string(&printed)), 7 * 5000);
    for (int i = 0; i < 5000; i++) {
        char expected[16];
        snprintf(expected, sizeof expected, "<ab%d>", 100 + i % 900);
        assert_memory_equal(printed.characters + (size_t)7 * i, expected, 7);
    }
    text_release(&printed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plain_conversions),
        cmocka_unit_test(other_conversions_and_what_follows_them),
        cmocka_unit_test(pieces_survive_growth_at_any_position),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
