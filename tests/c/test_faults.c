/* Engines on a failing machine: each allocation and chance to cancel fails in turn. */
#include <stdio.h>

#include "faults.h"

TEST(each_allocation_may_fail) {
    static const life lives[] = {
        {SMALL_MODEL, use_small, {"level", "1", "precision", "fp32", "shape", "1x4x5x7:1x4x6x7:1x4x6x7"}},
        {SMALL_MODEL, use_small, {"level", "1", "precision", "fp16", "shape", "1x4x5x7", "device", "reference"}},
        {STAGED_MODEL, use_staged, {"level", "1", "precision", "fp32", "shape", "8"}},
    };
    for (size_t i = 0; i < COUNT_OF(lives); i++)
        assert_true(fail_each_in_turn(&lives[i], NULL, NULL) > 100);
}

/* The limit is too tight for fp16, so both the search for a culprit and the search for nodes to keep run. */
static status verify_and_repair(ingot_options *options) {
    float values[4 * 3 * 3];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = 1 / (float)(i + 3);
    ingot_engine *engine;
    TRY(ingot_engine_build(SMALL_MODEL, options, &engine));
    char name[32], *report;
    snprintf(name, sizeof name, "%s", ingot_engine_tensor_name(engine, 0));
    ingot_sample sample = {NULL, 1, &(ingot_array){name, INGOT_FLOAT32, 4, (int64_t[]){1, 4, 3, 3}, values}};
    bool passed;
    status failure = ingot_engine_verify(engine, NULL, &sample, 1, 1e-6, &passed, &report);
    ingot_engine_destroy(engine);
    TRY(failure);
    assert_true(!passed && strstr(report, "divergence"));
    ingot_text_destroy(report);
    TRY(ingot_options_limit_error(options, SMALL_MODEL, &sample, 1, 1e-6, &report));
    ingot_text_destroy(report);
    return NULL;
}

static void fail_each_allocation(const char *precision, status (*work)(ingot_options *)) {
    METER(m);
    long fails_at = 0;
    do {
        m.allocations.fails_at = 0;
        ingot_options *options = METERED_OPTIONS(m, "device", "reference", "precision", precision, "level", "0");
        m.allocations.count = 0;
        m.allocations.fails_at = ++fails_at;
        status failure = work(options);
        if (failure && ingot_status_code(failure) != INGOT_OUT_OF_MEMORY)
            fail_msg("allocation %ld: %s", m.allocations.fails_at, ingot_status_message(failure));
        ingot_status_destroy(failure);
        ingot_options_destroy(options);
        assert_int_equal(m.held_bytes, 0);
    } while (m.allocations.count >= m.allocations.fails_at);
}

TEST(verification_survives_failed_allocations) {
    fail_each_allocation("fp16", verify_and_repair);
}

/* The limit is too tight for int8, so the weights are coded, and then the search runs. */
static status build_in_eight_bits(ingot_options *options) {
    float values[17 * 2];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = 1 / (float)(i + 1);
    ingot_sample sample = {NULL, 1, &(ingot_array){"x", INGOT_FLOAT32, 2, (int64_t[]){17, 2}, values}};
    ingot_engine *engine;
    char *report;
    TRY(ingot_engine_build_within_error(NULL, 0, TEST_DATA "/engine/inner.onnx", options, &sample, 1, 2e-3, &engine));
    status failure = ingot_engine_describe(engine, &report);
    ingot_engine_destroy(engine);
    TRY(failure);
    assert_non_null(strstr(report, "\"kept_half\":[\"b\"]"));
    ingot_text_destroy(report);
    return NULL;
}

TEST(an_eight_bit_build_survives_failed_allocations) {
    fail_each_allocation("int8+fp16", build_in_eight_bits);
}

TEST(a_shape_too_large_for_memory_names_its_need_and_harms_nothing) {
    METER(m);
    ingot_engine *engine = build_with(SMALL_MODEL, METERED_OPTIONS(m, "optimize", "0"));
    ingot_context *c;
    assert_ok(ingot_context_create(engine, &c));
    assert_ok(run_small(c, 8, 8));
    m.largest_allowed = 4 << 20;
    assert_fails(run_small(c, 512, 512), INGOT_OUT_OF_MEMORY, "bytes for activations");
    assert_ok(run_small(c, 8, 8));
    ingot_context_destroy(c);
    ingot_engine_destroy(engine);
    assert_int_equal(m.held_bytes, 0);
}

TEST(a_prepared_shape_allocates_nothing_and_a_thousand_shapes_stay_bounded) {
    METER(m);
    ingot_engine *engine = build_with(SMALL_MODEL, METERED_OPTIONS(m, "shape", SMALL_RANGE, "level", "0"));
    ingot_context *c;
    assert_ok(ingot_context_create(engine, &c));
    size_t early_bytes = 0;
    for (int i = 0; i < 1000; i++) {
        assert_ok(run_small(c, 42 - i / 25, 3 + i % 25));
        early_bytes = i == 199 ? m.held_bytes : early_bytes;
    }
    assert_true(m.held_bytes < early_bytes + early_bytes / 10);
    long before = m.allocations.count;
    for (int i = 0; i < 10; i++)
        assert_ok(run_small(c, 3, 3 + i));
    assert_int_equal(m.allocations.count, before);
    ingot_context_destroy(c);
    ingot_engine_destroy(engine);
}

static bool count_down(void *user, UNUSED const char *phase, UNUSED size_t done, UNUSED size_t total) {
    return --*(int *)user >= 0;
}

TEST(a_build_may_be_cancelled_at_each_report) {
    METER(m);
    ingot_options *options = METERED_OPTIONS(m, "shape", SMALL_RANGE);
    size_t baseline = m.held_bytes;
    ingot_engine *engine = NULL;
    int allowed = 0, left;
    ingot_options_set_progress(options, count_down, &left);
    for (; !engine; allowed++) {
        left = allowed;
        status failure = ingot_engine_build(SMALL_MODEL, options, &engine);
        assert_int_equal(ingot_status_code(failure), left < 0 ? INGOT_CANCELLED : INGOT_OK);
        assert_true(engine || m.held_bytes == baseline);
        ingot_status_destroy(failure);
    }
    assert_true(allowed > 4);
    ingot_engine_destroy(engine);
    ingot_options_destroy(options);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(verification_survives_failed_allocations),
        cmocka_unit_test(an_eight_bit_build_survives_failed_allocations),
        cmocka_unit_test(a_shape_too_large_for_memory_names_its_need_and_harms_nothing),
        cmocka_unit_test(a_prepared_shape_allocates_nothing_and_a_thousand_shapes_stay_bounded),
        cmocka_unit_test(a_build_may_be_cancelled_at_each_report),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
