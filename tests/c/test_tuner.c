/* The tuner, on tactics whose speed and faults the tests decide. */
#include <stdio.h>
#include <stdlib.h>

#include "engines.h"
#include "plan/reference.h"
#include "plan/step.h"
#include "tune/runs.h"
#include "tune/tuner.h"
#include "tune/verdict.h"

/* A config reads "TIME WORKSPACE FAULT". */
typedef struct scripted {
    tactic base;
    const char *configs[5];
} scripted;

typedef struct scripted_launch {
    launch base;
    double time_us;
    char fault[16];
} scripted_launch;

static const scripted *script_of(const preparation *how) {
    return (const scripted *)how->device->backend->tactics[0];
}

static void propose(const preparation *how, const step *s, candidates *out) {
    for (const char *const *config = script_of(how)->configs; *config && s->kind == STEP_PRODUCT; config++)
        candidates_add(out, "%s", *config);
}

static void propose_unless_product(UNUSED const preparation *how, const step *s, candidates *out) {
    if (s->kind != STEP_PRODUCT)
        candidates_add(out, "plain");
}

static status prepare(const preparation *how, const step *s, const char *config, launch **out) {
    scripted_launch *l = ARENA_NEW(how->arena, scripted_launch, 1);
    TRY_ALLOC(l);
    char *at;
    l->time_us = strtod(config, &at);
    l->base.workspace_bytes = strtoll(at, &at, 10);
    snprintf(l->fault, sizeof l->fault, "%s", at + 1);
    l->base.code = digest_add(digest_string(config), s->result.dims[3] % 2);
    *out = &l->base;
    return !strcmp(l->fault, "even") && s->result.dims[3] % 2 ? status_make(INGOT_UNSUPPORTED, "odd width") : NULL;
}

static status enqueue(launch *base, const invocation *where) {
    const char *fault = ((scripted_launch *)base)->fault;
    const view *output = &base->step->output;
    if (!strcmp(fault, "idle"))
        return NULL;
    if (!strcmp(fault, "fails"))
        return status_make(INGOT_DEVICE_ERROR, "it broke");
    if (!strcmp(fault, "slow"))
        sleep_us(1000);
    for (int i = 0; i < base->step->part_count; i++)
        TRY(step_reference(&base->step->parts[i], where->buffers, &system_allocator));
    if (base->step->kind != STEP_RUN)
        TRY(step_reference(base->step, where->buffers, &system_allocator));
    float *values = where->buffers[output->buffer];
    int64_t count = shape_elements(&output->shape);
    for (int64_t i = 0; i < count; i++)
        values[i] *= !strcmp(fault, "scaled") ? 1.01f : 1;
    int64_t width = base->step->result.dims[3];
    if (!strcmp(fault, "edge") || (!strcmp(fault, "odd") && width % 2) || (!strcmp(fault, "narrow") && width < 10))
        values[count - 1] += 0.1f;
    return NULL;
}

static status run(const plan *p, launch *const *launches, const invocation *where, UNUSED replay **recorded) {
    for (size_t i = 0; i < p->step_count; i++)
        TRY(launches[i]->tactic->enqueue(launches[i], where));
    return NULL;
}

static status read_time(launch *l, UNUSED const invocation *where, UNUSED double budget_us, double *time_us) {
    *time_us = l->tactic == &unfused_tactic ? 20 : ((scripted_launch *)l)->time_us;
    return NULL;
}

static unsigned claim_product_and_more(const step *first, UNUSED int available) {
    return first->kind == STEP_PRODUCT ? 1 << 2 | 1 << 3 : 0;
}

/* For runs of two steps, and of three. */
static void propose_run(const preparation *how, const step *run, candidates *out) {
    if (out->hint)
        assert_string_equal(out->hint, "9 0 none");
    candidates_add(out, "%s", ((const scripted *)how->device->backend->tactics[2])->configs[run->part_count - 2]);
}

typedef struct bench {
    ingot_engine *engine;
    backend table;
    scripted script, runs;
    tactic host;
    const tactic *tactics[4];
    tuner tuner;
    size_t tried_count;
    text log;
} bench;

/* The small model on the reference device, taken for a GPU that has the scripted tactic and one on the host. */
static void bench_open(bench *b, const char *workspace) {
    b->log.allocator = &system_allocator;
    ingot_options *options = OPTIONS("device", "reference", "precision", "fp32", "workspace", workspace);
    b->engine = build_with(SMALL_MODEL, options);
    runtime *r = &b->engine->runtime;
    ingot_options_set_log(r->options, log_to_text, &b->log);
    b->script.base = (tactic){"scripted", false, propose, prepare, enqueue};
    b->host = *r->device->backend->tactics[0];
    b->host.on_host = true;
    b->tactics[0] = &b->script.base;
    b->tactics[1] = &b->host;
    b->table = *r->device->backend;
    b->table.tactics = r->chooser.tactics = b->tactics;
    b->table.run = run;
    b->table.time = read_time;
    r->device->backend = &b->table;
    r->device->host_memory = false;
    r->device->target.overlaps_steps = true;
    b->tuner = (tuner){&r->chooser, .level = 3};
    assert_ok(cache_create(&system_allocator, &b->tuner.timings));
}

static void bench_close(bench *b) {
    cache_destroy(b->tuner.timings);
    ingot_engine_destroy(b->engine);
    text_release(&b->log);
}

static status tune(void *user, const preparation *how) {
    return tuner_run(&((bench *)user)->tuner, how);
}

static status judge(void *user, const preparation *how, launch *const *launches, bool *forbade) {
    bench *b = user;
    return verdicts_reach(b->tuner.chooser, b->tuner.timings, how, launches, b->tuner.chooser->reporter,
                          &b->tried_count, forbade);
}

static choice chosen_config(bench *b, int64_t side, bool tunes) {
    runtime *r = &b->engine->runtime;
    compilation how = {r, r->queue, NULL, tunes ? tune : NULL, b, .judge = judge};
    executable *e;
    reach reached;
    assert_ok(executable_create_ahead(&how, &SHAPE(1, 4, side, side), &(shape){0}, &reached, &e));
    size_t i = 0;
    while (e->plan->steps[i].kind != STEP_PRODUCT)
        i++;
    choice made;
    snprintf(made.config, sizeof made.config, "%s", e->launches[i]->config);
    executable_destroy(e);
    return made;
}

static void assert_choice(bench *b, int64_t side, bool tunes, const char *config) {
    choice made = chosen_config(b, side, tunes);
    assert_string_equal(made.config, config);
}

TEST(the_fastest_sound_candidate_wins) {
    bench b = {.script.configs = {"9 0 none", "5 0 none", "7 0 none"}};
    bench_open(&b, "1G");
    assert_choice(&b, 8, true, "5 0 none");
    assert_int_equal(b.tuner.timed_count, 3);
    assert_string_equal(text_string(&b.log), "");
    bench_close(&b);
}

TEST(a_faster_but_faulty_candidate_is_dropped_with_a_warning) {
    const char *const faulty[] = {"1 0 scaled", "1 0 edge", "1 0 idle", "1 0 fails"};
    for (size_t i = 0; i < COUNT_OF(faulty); i++) {
        bench b = {.script.configs = {"9 0 none", faulty[i]}};
        bench_open(&b, "1G");
        assert_choice(&b, 24, true, "9 0 none");
        assert_non_null(strstr(text_string(&b.log), faulty[i]));
        bench_close(&b);
    }
}

TEST(an_only_candidate_is_checked_too) {
    bench b = {.script.configs = {"1 0 edge"}};
    bench_open(&b, "1G");
    assert_choice(&b, 8, true, "plain");
    assert_choice(&b, 12, false, "plain");
    bench_close(&b);
}

TEST(workspace_must_pay_for_itself_and_fit_the_limit) {
    static const char *const cases[][3] = {{"95 8000000 none", "1G", "100 0 none"},
                                           {"85 8000000 none", "1G", "85 8000000 none"},
                                           {"85 8000000 none", "1M", "100 0 none"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        bench b = {.script.configs = {cases[i][0], "100 0 none"}};
        bench_open(&b, cases[i][1]);
        assert_choice(&b, 8, true, cases[i][2]);
        bench_close(&b);
    }
}

TEST(a_new_shape_takes_the_nearest_tuned_choice_that_prepares) {
    bench b = {.script.configs = {"9 0 none", "5 0 even"}};
    bench_open(&b, "1G");
    assert_choice(&b, 8, true, "5 0 even");
    assert_choice(&b, 11, false, "9 0 none");
    b.script.configs[1] = "4 0 none";
    assert_choice(&b, 40, true, "4 0 none");
    assert_choice(&b, 10, false, "5 0 even");
    assert_choice(&b, 36, false, "4 0 none");
    assert_int_equal(b.tuner.timed_count, 4);
    bench_close(&b);
}

TEST(code_that_only_another_shape_needs_is_checked_once) {
    bench b = {.script.configs = {"9 0 none", "5 0 odd"}};
    bench_open(&b, "1G");
    assert_choice(&b, 8, true, "5 0 odd");
    assert_choice(&b, 10, false, "5 0 odd");
    assert_int_equal(b.tried_count, 0);
    assert_choice(&b, 11, false, "9 0 none");
    assert_non_null(strstr(text_string(&b.log), "[5 0 odd] is left out: wrong numbers"));
    assert_choice(&b, 13, false, "9 0 none");
    assert_choice(&b, 12, false, "5 0 odd");
    assert_int_equal(b.tried_count, 2);
    bench_close(&b);
}

TEST(code_that_fails_at_one_shape_is_not_used_at_another) {
    for (int fails_first = 0; fails_first < 2; fails_first++) {
        bench b = {.script.configs = {"9 0 none", "5 0 narrow"}};
        bench_open(&b, "1G");
        assert_choice(&b, fails_first ? 8 : 24, true, fails_first ? "9 0 none" : "5 0 narrow");
        assert_choice(&b, fails_first ? 24 : 8, true, "9 0 none");
        assert_choice(&b, 22, false, "9 0 none");
        bench_close(&b);
    }
}

TEST(a_close_finalist_wins_if_it_makes_the_whole_run_faster) {
    /* On a busy machine a finalist may lose a round by chance, which keeps the holder; so it has several tries. */
    bool won = false;
    for (int attempt = 0; attempt < 10 && !won; attempt++) {
        bench b = {.script.configs = {"500 0 slow", "700 0 none", "900 0 none"}};
        bench_open(&b, "1G");
        runtime *r = &b.engine->runtime;
        r->plan_options.unfused = r->pass_options.plain = true;
        b.host.on_host = false;
        b.host.propose = propose_unless_product;
        won = !strcmp(chosen_config(&b, 3, true).config, "700 0 none");
        /* The timing cache holds the final choice. */
        assert_ok(cache_create(&system_allocator, &r->chooser.cache));
        assert_choice(&b, 3, true, won ? "700 0 none" : "500 0 slow");
        assert_int_equal(b.tuner.timed_count, 3);
        cache_destroy(r->chooser.cache);
        bench_close(&b);
    }
    assert_true(won);
}

static void bench_open_with_runs(bench *b) {
    b->script.configs[0] = "9 0 none";
    bench_open(b, "1G");
    runtime *r = &b->engine->runtime;
    r->plan_options.unfused = r->pass_options.plain = true;
    b->runs.base = (tactic){"scripted run", false, propose_run, prepare, enqueue, .claim = claim_product_and_more};
    b->tactics[2] = &b->runs.base;
}

/* How many steps the first product's launch does. */
static int joined_count(bench *b, int64_t side, bool tunes) {
    runtime *r = &b->engine->runtime;
    compilation how = {r, r->queue, NULL, tunes ? tune : NULL, b, .judge = judge};
    executable *e;
    reach reached;
    assert_ok(executable_create_ahead(&how, &SHAPE(1, 4, side, side), &(shape){0}, &reached, &e));
    int count = 0;
    size_t covered = 0;
    for (const step *s = e->plan->steps; s < e->plan->steps + e->plan->step_count; s++) {
        const int own = s->kind == STEP_RUN ? s->part_count : 1;
        assert_int_equal(e->launches[s - e->plan->steps]->step->output.buffer, s->output.buffer);
        assert_true(own == 1 || step_keeps_private(s, s->parts[0].output.buffer));
        assert_false(step_keeps_private(s, s->output.buffer));
        count = count || !step_flops(s) ? count : own;
        covered += (size_t)own;
    }
    assert_int_equal(covered, e->plan->unfused_count);
    executable_destroy(e);
    return count;
}

TEST(the_longest_run_that_beats_its_parts_is_taken_at_every_shape) {
    static const struct {
        const char *of_two, *of_three;
        int joined;
    } cases[] = {{"5 0 none", "6 0 none", 3}, {"5 0 none", "30 0 none", 2}, {"25 0 none", "30 0 none", 1}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        bench b = {.runs.configs = {cases[i].of_two, cases[i].of_three}};
        bench_open_with_runs(&b);
        assert_int_equal(joined_count(&b, 8, true), cases[i].joined);
        assert_int_equal(joined_count(&b, 12, false), cases[i].joined);
        assert_null(strstr(text_string(&b.log), "left out"));
        bench_close(&b);
    }
}

TEST(a_run_that_differs_from_its_parts_is_dropped_timed_or_not) {
    const char *const faulty[] = {"1 0 scaled", "1 0 edge", "1 0 idle"};
    for (size_t i = 0; i < 2 * COUNT_OF(faulty); i++) {
        bench b = {.runs.configs = {"5 0 none", faulty[i / 2]}};
        bench_open_with_runs(&b);
        assert_int_equal(joined_count(&b, 8, i % 2), 2);
        assert_non_null(strstr(text_string(&b.log), faulty[i / 2]));
        bench_close(&b);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fastest_sound_candidate_wins),
        cmocka_unit_test(a_faster_but_faulty_candidate_is_dropped_with_a_warning),
        cmocka_unit_test(an_only_candidate_is_checked_too),
        cmocka_unit_test(workspace_must_pay_for_itself_and_fit_the_limit),
        cmocka_unit_test(a_new_shape_takes_the_nearest_tuned_choice_that_prepares),
        cmocka_unit_test(code_that_only_another_shape_needs_is_checked_once),
        cmocka_unit_test(code_that_fails_at_one_shape_is_not_used_at_another),
        cmocka_unit_test(a_close_finalist_wins_if_it_makes_the_whole_run_faster),
        cmocka_unit_test(the_longest_run_that_beats_its_parts_is_taken_at_every_shape),
        cmocka_unit_test(a_run_that_differs_from_its_parts_is_dropped_timed_or_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
