/* What a run's tactic may store, beside what its unfused parts do. */
#include "engines.h"
#include "tune/trial.h"

enum { COUNT = 64, CODES = 0, VALUES = 1, WORKSPACE = 2, BUFFER_COUNT = 3 };

/* Stores a code and a value in every element. */
typedef struct filler {
    launch base;
    double code, value;
} filler;

static status fill(const plan *p, launch *const *launches, const invocation *where, UNUSED replay **recorded) {
    const filler *f = (const filler *)launches[0];
    const step *part = p->steps->parts;
    const dtype codes = part->output.type, values = part->program.instructions->stored;
    for (int i = 0; i < COUNT; i++) {
        scalar_store(codes, where->buffers[CODES], i, scalar_cast((scalar){.f = f->code}, INGOT_FLOAT64, codes));
        scalar_store(values, where->buffers[VALUES], i, (scalar){.f = f->value});
    }
    return NULL;
}

/* Where the unfused parts store the code 16 and the value 1. */
static bool passes(dtype codes, double code, dtype values, double value) {
    ingot_engine *engine = build_with(SMALL_MODEL, OPTIONS("device", "reference"));
    runtime *r = &engine->runtime;
    const backend *own = r->device->backend;
    backend table = *own;
    table.run = fill;
    r->device->backend = &table;

    buffer buffers[BUFFER_COUNT] = {{BUFFER_ARENA, COUNT}, {BUFFER_ARENA, COUNT * dtype_size(values)}, {BUFFER_ARENA}};
    instruction store = {.kind = INSTRUCTION_STORE, .buffer = VALUES, .stored = values};
    const step part = {.kind = STEP_MAP,
                       .program = {.instruction_count = 1, .instructions = &store},
                       .output = {.buffer = CODES, .type = codes},
                       .workspace = WORKSPACE};
    const step run = {.kind = STEP_RUN, .output = part.output, .workspace = WORKSPACE, .part_count = 1, .parts = &part};
    const preparation how = {
        .device = r->device, .queue = r->queue, .plan = &(plan){.buffer_count = BUFFER_COUNT, .buffers = buffers}};
    filler unfused = {.code = 16, .value = 1}, fused = {.code = code, .value = value};
    trial *t;
    status wrong = NULL;
    assert_ok(trial_create(&how, &t));
    assert_ok(trial_begin(t, &run, 0));
    assert_ok(trial_expect(t, &unfused.base));
    assert_ok(trial_check(t, &fused.base, &wrong));
    const bool passed = !wrong;
    ingot_status_destroy(wrong);
    trial_destroy(t);
    r->device->backend = own;
    ingot_engine_destroy(engine);
    return passed;
}

TEST(a_value_that_is_stored_beside_its_codes_may_round_the_other_way) {
    assert_true(passes(INGOT_FLOAT8E4M3FN, 16, INGOT_FLOAT16, 1 + 0x1p-10));
    assert_true(passes(INGOT_INT8, 16, INGOT_BFLOAT16, 1 + 0x1p-7));
    assert_false(passes(INGOT_INT8, 16, INGOT_FLOAT16, 1.05));
}

TEST(a_code_may_be_the_next_but_no_further) {
    assert_true(passes(INGOT_INT8, 17, INGOT_FLOAT16, 1));
    assert_false(passes(INGOT_INT8, 18, INGOT_FLOAT16, 1));
    assert_true(passes(INGOT_FLOAT8E4M3FN, 18, INGOT_FLOAT16, 1));
    assert_false(passes(INGOT_FLOAT8E4M3FN, 20, INGOT_FLOAT16, 1));
}

TEST(other_bytes_must_be_the_same) {
    assert_true(passes(INGOT_UINT8, 16, INGOT_FLOAT32, 1));
    assert_false(passes(INGOT_UINT8, 17, INGOT_FLOAT32, 1));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_value_that_is_stored_beside_its_codes_may_round_the_other_way),
        cmocka_unit_test(a_code_may_be_the_next_but_no_further),
        cmocka_unit_test(other_bytes_must_be_the_same),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
