/* The engine file, the cache format and the options. */
#include "engines.h"
#include "tune/timings.h"

static ingot_engine *small_engine(void) {
    return build_with(SMALL_MODEL, OPTIONS("shape", SMALL_RANGE, "level", "0"));
}

static void assert_runs(ingot_engine *engine) {
    ingot_context *context;
    assert_ok(ingot_context_create(engine, &context));
    ingot_engine_destroy(engine); /* the context keeps it alive */
    assert_ok(run_small(context, 5, 7));
    ingot_context_destroy(context);
}

static void assert_same_text(text a, text b) {
    assert_int_equal(a.length, b.length);
    assert_memory_equal(a.characters, b.characters, a.length);
    text_release(&a);
    text_release(&b);
}

TEST(bytes_are_equal_between_builds_and_after_loading_and_running) {
    ingot_engine *first = small_engine(), *second = small_engine(), *loaded;
    ingot_options *options = OPTIONS("level", "5");
    text bytes = engine_bytes(first);
    assert_ok(ingot_engine_load_bytes(bytes.characters, bytes.length, options, &loaded));
    ingot_context *context;
    assert_ok(ingot_context_create(second, &context));
    assert_ok(run_small(context, 9, 4));
    ingot_context_destroy(context);
    assert_same_text(bytes, engine_bytes(second));
    assert_same_text(engine_bytes(first), engine_bytes(loaded));
    assert_runs(loaded);
    ingot_engine_destroy(first);
    ingot_engine_destroy(second);
    ingot_options_destroy(options);
}

TEST(every_flipped_byte_and_every_cut_is_reported) {
    ingot_engine *engine = small_engine(), *loaded;
    text bytes = engine_bytes(engine);
    for (size_t i = 0; i < bytes.length; i++) {
        bytes.characters[i] ^= (char)(1 << i % 8);
        assert_fails(ingot_engine_load_bytes(bytes.characters, bytes.length, NULL, &loaded), INGOT_INVALID_FILE,
                     "engine");
        bytes.characters[i] ^= (char)(1 << i % 8);
        assert_fails(ingot_engine_load_bytes(bytes.characters, i, NULL, &loaded), INGOT_INVALID_FILE,
                     i < 8 ? "not an Ingot engine" : "cut short");
    }
    assert_fails(ingot_engine_load_bytes(bytes.characters, bytes.length + 1, NULL, &loaded), INGOT_INVALID_FILE,
                 "damaged");
    assert_null(loaded);
    text_release(&bytes);
    ingot_engine_destroy(engine);
}

TEST(other_files_are_named) {
    ingot_engine *engine;
    assert_fails(ingot_engine_load(SMALL_MODEL, NULL, &engine), INGOT_INVALID_FILE, "small.onnx: not an Ingot engine");
    assert_fails(ingot_engine_load(TEST_DATA "/engine/format1.cache", NULL, &engine), INGOT_INVALID_FILE,
                 "timing cache");
    assert_fails(ingot_engine_load_bytes("ftrt1234", 8, NULL, &engine), INGOT_INVALID_FILE, "TensorRT");
    assert_fails(ingot_engine_load(TEST_DATA "/absent", NULL, &engine), INGOT_IO_ERROR, "absent: cannot open");
    assert_fails(ingot_engine_open(TEST_DATA, NULL, &engine), INGOT_IO_ERROR, "folder");
}

TEST(a_format_1_engine_still_runs_and_says_that_it_is_untuned) {
    text log = {&system_allocator};
    ingot_options *options = OPTIONS("device", "reference");
    ingot_options_set_log(options, log_to_text, &log);
    ingot_engine *engine;
    assert_ok(ingot_engine_load(TEST_DATA "/engine/format1.engine", options, &engine));
    assert_non_null(strstr(text_string(&log), "runs untuned on reference"));
    assert_runs(engine);
    ingot_options_destroy(options);
    text_release(&log);
}

TEST(a_format_1_cache_reads_and_writes_back_the_same) {
    timing_file file;
    assert_ok(timing_file_open(&system_allocator, TEST_DATA "/engine/format1.cache", CACHE_ALL, NULL, &file));
    text original = {&system_allocator}, written = {&system_allocator};
    text_append(&original, file.mapped.bytes, file.mapped.size_bytes);
    assert_true(original.length > 64);
    assert_ok(cache_write(file.cache, CACHE_ALL, &written));
    assert_same_text(original, written);
    timing_file_close(&file);
}

TEST(a_cache_writes_only_what_was_used_and_takes_only_code_from_its_fallback) {
    cache *shared, *own, *again;
    size_t size;
    digest a = digest_string("a"), b = digest_string("b");
    assert_ok(cache_create(&system_allocator, &shared));
    assert_ok(cache_create(&system_allocator, &own));
    assert_ok(cache_create(&system_allocator, &again));
    assert_ok(cache_put(shared, CACHE_KERNEL, a, "winner", 7));
    assert_ok(cache_put(shared, CACHE_CHOICE, a, "choice", 7));
    assert_ok(cache_put(own, CACHE_KERNEL, b, "loser", 6));
    cache_clear_use(own, CACHE_CODE);
    cache_set_fallback(own, shared);
    assert_string_equal(cache_get(own, CACHE_KERNEL, a, &size), "winner");
    assert_null(cache_get(own, CACHE_CHOICE, a, &size));
    text bytes = {&system_allocator};
    assert_ok(cache_write(own, 0, &bytes));
    assert_ok(cache_read(again, bytes.characters, bytes.length, CACHE_ALL));
    assert_string_equal(cache_get(again, CACHE_KERNEL, a, &size), "winner");
    assert_null(cache_get(again, CACHE_KERNEL, b, &size));
    cache_destroy(shared);
    cache_destroy(own);
    cache_destroy(again);
    text_release(&bytes);
}

TEST(options_read_their_syntax) {
    ingot_options *options = OPTIONS("workspace", "1.5G", "shape", "a=b:c=1,3,512,512", "device", "CUDA:2",
                                     "exclude-tactics", "own*,plain", "pad", "in:0:1*4,out:2");
    assert_int_equal(options->workspace_bytes, 3 << 29);
    assert_string_equal(options->shapes.items[0].name, "a=b:c");
    assert_true(shape_equal(&options->shapes.items[0].bounds[INGOT_MAX], &SHAPE(1, 3, 512, 512)));
    assert_int_equal(options->cuda_index, 2);
    assert_true(options_exclude_tactic(options, "own_conv") && options_exclude_tactic(options, "plain"));
    assert_false(options_exclude_tactic(options, "plainer"));
    assert_string_equal(options->pads.items[0].name, "in:0");
    assert_int_equal(options->pads.items[0].multiplier, 4);
    ingot_options_destroy(options);
}

TEST(a_wrong_option_is_named_and_changes_nothing) {
    static const char *const wrong[][2] = {{"shape", ""},
                                           {"shape", "1x"},
                                           {"shape", "1:2"},
                                           {"shape", "2:1:3"},
                                           {"shape", "1:1x1:1"},
                                           {"shape", "-1x3"},
                                           {"shape", "1x1x1x1x1x1x1x1x1x1x1x1x1"},
                                           {"shape", "99999999999x99999999999"},
                                           {"level", "6"},
                                           {"workspace", "4X"},
                                           {"workspace", "99999999999T"},
                                           {"device", "cuda:"},
                                           {"arch", "sm_70"},
                                           {"precision", "int4"},
                                           {"pad", "x:1,y"},
                                           {"pad", "x:1*0"},
                                           {"io-type", "x=int8"},
                                           {"colour", "red"}};
    ingot_options *options = OPTIONS("level", "3");
    text before = {&system_allocator}, after = {&system_allocator};
    options_write(options, &before);
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_fails(ingot_options_set(options, wrong[i][0], wrong[i][1]), INGOT_INVALID_ARGUMENT, wrong[i][0]);
    options_write(options, &after);
    assert_same_text(before, after);
    assert_int_equal(options->pads.count, 0);
    ingot_options_destroy(options);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_are_equal_between_builds_and_after_loading_and_running),
        cmocka_unit_test(every_flipped_byte_and_every_cut_is_reported),
        cmocka_unit_test(other_files_are_named),
        cmocka_unit_test(a_format_1_engine_still_runs_and_says_that_it_is_untuned),
        cmocka_unit_test(a_format_1_cache_reads_and_writes_back_the_same),
        cmocka_unit_test(a_cache_writes_only_what_was_used_and_takes_only_code_from_its_fallback),
        cmocka_unit_test(options_read_their_syntax),
        cmocka_unit_test(a_wrong_option_is_named_and_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
