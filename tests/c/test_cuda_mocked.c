/* The CUDA back end on the stand-ins of mock/, which can fail. Kernels do nothing there, so answers are
 * checked only where every step runs on the host. */
#include <stdlib.h>

#include "backends/cuda/tactics.h"
#include "faults.h"
#include "mock/gpu.h"
#include "runtime/context.h"

#define LAYERS_MODEL TEST_DATA "/engine/layers.onnx"
#define LAYERS_RANGE "1x16x3x3:1x16x8x8:1x16x512x512"
#define OWN_KERNELS "cudnn.*,cublas.*"
#define HOST_STEPS "cudnn.*,cublas.*,cuda.[!h]*,cuda.hopper*"

static status run_between(ingot_context *c, int64_t height, int64_t width, float *x, float *y, ingot_memory memory) {
    TRY(ingot_context_set_shape(c, "x", 4, (int64_t[]){1, 16, height, width}));
    TRY(ingot_context_set_address(c, "x", x, memory));
    TRY(ingot_context_set_address(c, "y", y, memory));
    return ingot_context_enqueue(c, NULL);
}

/* The first run records a graph, and the others move its input and output. */
static status run_layers(ingot_context *c, int64_t height, int64_t width) {
    size_t count = (size_t)(16 * height * width);
    char *block = malloc(256 + 8 * count * sizeof(float));
    float *x = (float *)(block + -(uintptr_t)block % 256), *y = x + 4 * count;
    status failure = run_between(c, height, width, x, y, INGOT_HOST_MEMORY);
    failure = failure ? failure : run_between(c, height, width, x, y, INGOT_DEVICE_MEMORY);
    failure = failure ? failure : run_between(c, height, width, y, x, INGOT_DEVICE_MEMORY);
    free(block);
    return failure;
}

static status use_layers(ingot_context *c) {
    return run_layers(c, 5, 7);
}

#define ON_CUDA(precision, range, level, excluded)                                                                     \
    { "device", "cuda", "precision", precision, "shape", range, "level", level, "exclude-tactics", excluded }

static const life lives[] = {
    {LAYERS_MODEL, use_layers, ON_CUDA("fp16", LAYERS_RANGE, "0", OWN_KERNELS)},
    {LAYERS_MODEL, use_layers, ON_CUDA("fp16", "1x16x5x7", "3", OWN_KERNELS)},
    {SMALL_MODEL, use_small, ON_CUDA("fp32", "1x4x5x7", "0", HOST_STEPS)},
    {STAGED_MODEL, use_staged, ON_CUDA("fp32", "8", "0", HOST_STEPS)},
};

TEST(each_driver_call_may_fail) {
    for (size_t i = 0; i < COUNT_OF(lives); i++)
        assert_true(fail_each_in_turn(&lives[i], &gpu.calls, &gpu.open) > 30);
    assert_true(gpu.graphs_launched && gpu.nodes_updated);
}

TEST(each_host_allocation_may_fail) {
    for (size_t i = 0; i < COUNT_OF(lives); i++)
        assert_true(fail_each_in_turn(&lives[i], NULL, &gpu.open) > 30);
}

static ingot_engine *build_layers(meter *m) {
    return build_with(LAYERS_MODEL, METERED_OPTIONS(*m, "device", "cuda", "precision", "fp16", "shape", LAYERS_RANGE,
                                                    "level", "0", "exclude-tactics", OWN_KERNELS));
}

TEST(a_shape_too_large_for_the_gpu_names_its_need_and_harms_nothing) {
    METER(m);
    ingot_engine *engine = build_layers(&m);
    ingot_context *c;
    assert_ok(ingot_context_create(engine, &c));
    assert_ok(run_layers(c, 8, 8));
    gpu.largest_allowed = 4 << 20;
    assert_fails(run_layers(c, 512, 512), INGOT_OUT_OF_MEMORY, "need 16777216 bytes");
    assert_ok(run_layers(c, 8, 8));
    gpu.largest_allowed = 0;
    ingot_context_destroy(c);
    ingot_engine_destroy(engine);
    assert_int_equal(m.held_bytes + gpu.held_bytes, 0);
}

TEST(weights_are_packed_by_another_kernel_if_the_first_does_not_compile) {
    text log = {&system_allocator};
    ingot_options *options = OPTIONS("device", "cuda", "precision", "fp16", "shape", LAYERS_RANGE, "level", "0",
                                     "exclude-tactics", OWN_KERNELS);
    ingot_options_set_log(options, log_to_text, &log);
    gpu.refused_kernel = "deinterleave.cu";
    ingot_engine_destroy(build_with(LAYERS_MODEL, options));
    gpu.refused_kernel = NULL;
    assert_non_null(strstr(text_string(&log), "in place of kernel generic_deinterleave"));
    text_release(&log);
}

TEST(a_thousand_shapes_hold_bounded_memory_and_handles) {
    METER(m);
    ingot_engine *engine = build_layers(&m);
    ingot_context *c;
    assert_ok(ingot_context_create(engine, &c));
    size_t early_bytes = 0;
    long early_handles = 0;
    for (int i = 0; i < 1000; i++) {
        assert_ok(run_layers(c, 42 - i / 25, 3 + i % 25));
        early_bytes = i == 199 ? m.held_bytes + gpu.held_bytes : early_bytes;
        early_handles = i == 199 ? gpu.open : early_handles;
    }
    assert_in_range(m.held_bytes + gpu.held_bytes, 1, early_bytes + early_bytes / 10);
    assert_in_range(gpu.open, 1, early_handles + early_handles / 10);
    ingot_context_destroy(c);
    ingot_engine_destroy(engine);
}

TEST(steps_that_the_opt_shape_lacks_compile_nothing_after_the_build) {
    ingot_options *options = OPTIONS("device", "cuda", "precision", "fp16", "level", "0", "exclude-tactics",
                                     OWN_KERNELS, "shape", "1x256x1x16x16:1x256x9x64x64:1x256x9x64x64");
    ingot_engine *engine;
    assert_ok(ingot_engine_build(TEST_DATA "/engine/frames.onnx", options, &engine));
    text bytes = engine_bytes(engine);
    ingot_engine_destroy(engine);
    long compiled = gpu.compilations;
    assert_ok(ingot_engine_load_bytes(bytes.characters, bytes.length, options, &engine));
    ingot_context *c;
    assert_ok(ingot_context_create(engine, &c));
    for (int i = 0; i < 49; i++) {
        int rank;
        int64_t dims[INGOT_RANK_MAX] = {1, 256, 1, 16 + i / 7 * 8, 16 + i % 7 * 8};
        assert_ok(ingot_context_set_shape(c, "x", 5, dims));
        assert_ok(ingot_context_get_shape(c, "y", &rank, dims));
    }
    assert_int_equal(gpu.compilations, compiled);
    ingot_context_destroy(c);
    ingot_engine_destroy(engine);
    ingot_options_destroy(options);
    text_release(&bytes);
}

static bool runs_own_product(const executable *e) {
    for (size_t i = 0; i < e->plan->step_count; i++)
        if (!strcmp(e->launches[i]->tactic->name, "cuda.hopper_product"))
            return true;
    return false;
}

/* Here every kernel is wrong, and the preferred one gets past the tuner. */
TEST(a_kernel_found_wrong_stays_out_of_the_loaded_engine) {
    environment_set("INGOT_EXCLUDE_TACTICS", NULL);
    environment_set("INGOT_PREFER_TACTIC", "cuda.hopper_product height=8 width=16 columns=64 halo=1");
    for (int checks = 0; checks <= 1; checks++) {
        ingot_options *options = OPTIONS("device", "cuda", "precision", "fp16", "level", checks ? "1" : "0",
                                         "exclude-tactics", OWN_KERNELS, "shape", "1x16x8x8:1x16x8x8:1x16x9x9");
        ingot_engine *engine;
        assert_ok(ingot_engine_build(LAYERS_MODEL, options, &engine));
        text bytes = engine_bytes(engine);
        ingot_engine_destroy(engine);
        assert_ok(ingot_engine_load_bytes(bytes.characters, bytes.length, options, &engine));
        assert_int_equal(runs_own_product(engine->opt), !checks);
        ingot_engine_destroy(engine);
        ingot_options_destroy(options);
        text_release(&bytes);
    }
    environment_set("INGOT_PREFER_TACTIC", NULL);
}

static void count_left_out(void *user, UNUSED ingot_log_level level, const char *message) {
    *(int *)user += strstr(message, "is left out: wrong numbers") != NULL;
}

/* With no range, the build compiles nothing. */
TEST(a_kernel_first_compiled_in_a_run_is_checked) {
    environment_set("INGOT_EXCLUDE_TACTICS", NULL);
    ingot_options *options = OPTIONS("device", "cuda", "precision", "fp16", "exclude-tactics", OWN_KERNELS);
    int left_out = 0;
    ingot_options_set_log(options, count_left_out, &left_out);
    ingot_engine *engine;
    ingot_context *c;
    assert_ok(ingot_engine_build(LAYERS_MODEL, options, &engine));
    assert_ok(ingot_context_create(engine, &c));
    assert_int_equal(left_out, 0);
    assert_ok(use_layers(c));
    assert_true(left_out > 0);
    const executable *ran = plan_cache_find(c, c->shapes_key)->executable;
    for (size_t i = 0; i < ran->plan->step_count; i++)
        assert_null(strstr(ran->launches[i]->tactic->name, "hopper"));
    ingot_context_destroy(c);
    ingot_engine_destroy(engine);
    ingot_options_destroy(options);
}

TEST(an_engine_built_without_its_gpu_is_checked_when_it_loads) {
    ingot_options *absent = OPTIONS("device", "cuda", "arch", "sm_90", "precision", "fp16", "shape", "1x16x8x8");
    ingot_options *present = OPTIONS("device", "cuda", "exclude-tactics", OWN_KERNELS);
    int left_out = 0;
    ingot_options_set_log(present, count_left_out, &left_out);
    ingot_engine *engine;
    assert_ok(ingot_engine_build(LAYERS_MODEL, absent, &engine));
    text bytes = engine_bytes(engine);
    ingot_engine_destroy(engine);
    assert_ok(ingot_engine_load_bytes(bytes.characters, bytes.length, present, &engine));
    assert_true(left_out > 0 && !runs_own_product(engine->opt));
    ingot_engine_destroy(engine);
    ingot_options_destroy(absent);
    ingot_options_destroy(present);
    text_release(&bytes);
}

/* The input's conversion is of one family with the weights', and is given a choice that would not come first. */
TEST(tuning_does_not_change_the_kernels_that_a_load_makes_weights_with) {
    ingot_options *options =
        OPTIONS("device", "cuda", "precision", "fp16", "level", "0", "exclude-tactics", OWN_KERNELS);
    ingot_engine *engine;
    assert_ok(ingot_engine_build(TEST_DATA "/engine/expanded.onnx", options, &engine));
    runtime *r = &engine->runtime;
    const launch *conversion = engine->opt->launches[0];
    assert_int_equal(conversion->step->kind, STEP_MAP);
    step elsewhere = *conversion->step;
    elsewhere.program.loops[0].size *= 2;
    assert_ok(choice_record_launch(&r->chooser, &(launch){&map_tactic, &elsewhere, "scalar=0 bundles=0"}));
    text_release(&engine->cache_bytes);
    assert_ok(cache_write(r->cache, CACHE_ALL, &engine->cache_bytes));
    engine->image.sections[SECTION_CACHE] = (section){engine->cache_bytes.characters, engine->cache_bytes.length};
    text bytes = engine_bytes(engine);
    ingot_engine_destroy(engine);
    long compiled = gpu.compilations;
    assert_ok(ingot_engine_load_bytes(bytes.characters, bytes.length, options, &engine));
    assert_int_equal(gpu.compilations, compiled);
    ingot_engine_destroy(engine);
    ingot_options_destroy(options);
    text_release(&bytes);
}

TEST(under_a_profiler_each_step_is_launched_in_a_named_range) {
    METER(m);
    environment_set("NVTX_INJECTION64_PATH", "a collector");
    ingot_engine *engine = build_layers(&m);
    environment_set("NVTX_INJECTION64_PATH", NULL);
    ingot_context *c;
    assert_ok(ingot_context_create(engine, &c));
    long graphs = gpu.graphs_launched, launches = gpu.launches_in_ranges;
    assert_ok(use_layers(c));
    assert_true(gpu.graphs_launched == graphs && gpu.launches_in_ranges - launches >= 9 && !gpu.open_ranges);
    assert_non_null(strstr(gpu.last_range, " (cuda."));
    ingot_context_destroy(c);
    ingot_engine_destroy(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_driver_call_may_fail),
        cmocka_unit_test(each_host_allocation_may_fail),
        cmocka_unit_test(a_shape_too_large_for_the_gpu_names_its_need_and_harms_nothing),
        cmocka_unit_test(weights_are_packed_by_another_kernel_if_the_first_does_not_compile),
        cmocka_unit_test(a_thousand_shapes_hold_bounded_memory_and_handles),
        cmocka_unit_test(steps_that_the_opt_shape_lacks_compile_nothing_after_the_build),
        cmocka_unit_test(a_kernel_found_wrong_stays_out_of_the_loaded_engine),
        cmocka_unit_test(a_kernel_first_compiled_in_a_run_is_checked),
        cmocka_unit_test(an_engine_built_without_its_gpu_is_checked_when_it_loads),
        cmocka_unit_test(tuning_does_not_change_the_kernels_that_a_load_makes_weights_with),
        cmocka_unit_test(under_a_profiler_each_step_is_launched_in_a_named_range),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
