/* The ONNX reader and writer, on a model that is written here field by field. */
#include "testing.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "onnx/schema.h"
#include "onnx/split.h"
#include "ops/lower.h"
#include "pack/pack.h"

enum { SIDE = 32, COUNT = SIDE * SIDE };

static void add_value(rope *to, uint32_t tag, const char *name) {
    rope_mark value = rope_open(to);
    rope_add_string(to, VALUE_NAME, name);
    rope_mark type = rope_open(to), tensor_type = rope_open(to);
    rope_add_varint(to, TYPE_ELEMENT, INGOT_FLOAT32);
    rope_close(to, tensor_type, TYPE_TENSOR);
    rope_close(to, type, VALUE_TYPE);
    rope_close(to, value, tag);
}

static void add_node(rope *to, const char *op_type, const char *a, const char *b, const char *output) {
    rope_mark mark = rope_open(to);
    rope_add_string(to, NODE_INPUT, a);
    rope_add_string(to, NODE_INPUT, b);
    rope_add_string(to, NODE_OUTPUT, output);
    rope_add_string(to, NODE_OP_TYPE, op_type);
    rope_close(to, mark, GRAPH_NODE);
}

static void add_matrix(rope *to, const char *name, uint32_t data_tag, float first) {
    float *values = ARENA_NEW(to->arena, float, COUNT);
    for (int i = 0; i < COUNT; i++)
        values[i] = first + (float)i;
    rope_mark mark = rope_open(to);
    rope_add_varint(to, TENSOR_DIMS, SIDE);
    rope_add_varint(to, TENSOR_DIMS, SIDE);
    rope_add_varint(to, TENSOR_TYPE, INGOT_FLOAT32);
    rope_add_string(to, TENSOR_NAME, name);
    rope_add_bytes(to, data_tag, (span){(const uint8_t *)values, COUNT * sizeof *values});
    rope_close(to, mark, GRAPH_INITIALIZER);
}

/* y = x @ weights @ shared + shared, with its nodes out of order and one that is dead. The caller releases it. */
static text make_model(void) {
    arena scratch = {&system_allocator};
    rope model = {&scratch};
    rope_add_varint(&model, MODEL_IR_VERSION, 9);
    rope_mark mark = rope_open(&model);
    add_node(&model, "Add", "second", "shared", "y");
    add_node(&model, "MatMul", "x", "weights", "first");
    add_node(&model, "Unheard", "x", "weights", "dead");
    add_node(&model, "MatMul", "first", "shared", "second");
    add_matrix(&model, "weights", TENSOR_RAW, 0);
    add_matrix(&model, "shared", TAG_PACKED(TENSOR_FLOATS), 0.5f);
    add_value(&model, GRAPH_INPUT, "x");
    add_value(&model, GRAPH_INPUT, "weights");
    add_value(&model, GRAPH_OUTPUT, "y");
    rope_close(&model, mark, MODEL_GRAPH);
    mark = rope_open(&model);
    rope_add_varint(&model, OPSET_VERSION, 18);
    rope_close(&model, mark, MODEL_OPSET);
    text file = {&system_allocator};
    for (size_t i = 0; i < model.pieces.count; i++)
        text_append(&file, model.pieces.items[i].bytes, model.pieces.items[i].size);
    arena_release(&scratch);
    return file;
}

static status lower_to_digest(const onnx_model *model, const allocator *memory, digest *out) {
    graph *g = NULL;
    node *root = NULL;
    TRY(lower_check(model, memory));
    TRY(graph_create(memory, &g));
    status failure = lower_model(model, &SHAPE(SIDE, SIDE), NULL, g, &root);
    if (!failure)
        *out = root->digest;
    graph_destroy(g);
    return failure;
}

TEST(nodes_are_sorted_and_dead_ones_left_out) {
    text file = make_model();
    onnx_model *model;
    assert_ok(onnx_model_parse(&system_allocator, file.characters, file.length, NULL, &model));
    assert_int_equal(model->graph.input_count, 1);
    assert_int_equal(model->graph.order_count, 3);
    const char *expected[] = {"first", "second", "y"};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_string_equal(model->graph.order[i]->name, expected[i]);
    onnx_model_destroy(model);
    text_release(&file);
}

TEST(every_truncation_is_called_one) {
    text file = make_model();
    for (size_t size_bytes = 1; size_bytes < file.length; size_bytes++) {
        onnx_model *model;
        void *front = memcpy(malloc(size_bytes), file.characters, size_bytes);
        assert_fails(onnx_model_parse(&system_allocator, front, size_bytes, "m.onnx", &model), INGOT_INVALID_FILE,
                     "m.onnx: the model is cut off");
        assert_null(model);
        free(front);
    }
    text_release(&file);
}

static bool keeps_first(void *user, const char *origin) {
    (void)user;
    return !strcmp(origin, "first");
}

TEST(only_what_products_alone_read_is_narrowed) {
    text file = make_model();
    onnx_model *model;
    bool narrows[2];
    assert_ok(onnx_model_parse(&system_allocator, file.characters, file.length, NULL, &model));
    assert_ok(lower_find_product_weights(model, &system_allocator, NULL, NULL, narrows));
    assert_true(narrows[0] && !narrows[1]);
    assert_ok(lower_find_product_weights(model, &system_allocator, keeps_first, NULL, narrows));
    assert_true(!narrows[0] && !narrows[1]);
    onnx_model_destroy(model);
    text_release(&file);
}

/* Describes the first matrix as codes, and then splits and joins the model. */
static status join_coded(int scale_axis, int factor_axis, int64_t size_bytes) {
    static const char region[8 * COUNT];
    text file = make_model();
    arena scratch = {&system_allocator};
    onnx_model *model, *joined = NULL;
    assert_ok(onnx_model_parse(&system_allocator, file.characters, file.length, NULL, &model));
    onnx_tensor *coded = &model->graph.initializers[0];
    coded->stored = INGOT_INT8;
    coded->scale_axis = scale_axis;
    coded->factor_axis = factor_axis;
    coded->size_bytes = size_bytes;
    onnx_split parts;
    assert_ok(onnx_model_split(model, &scratch, &parts));
    status failure = onnx_model_join(&system_allocator, parts.graph.characters, parts.graph.length, region,
                                     (size_t)parts.region_bytes, &joined);
    const onnx_tensor *read = failure ? coded : &joined->graph.initializers[0];
    assert_true(read->stored == INGOT_INT8 && read->scale_axis == scale_axis && read->factor_axis == factor_axis);
    onnx_model_destroy(joined);
    onnx_model_destroy(model);
    text_release(&parts.graph);
    arena_release(&scratch);
    text_release(&file);
    return failure;
}

TEST(codes_need_their_scales_and_axes_that_exist) {
    assert_ok(join_coded(1, -1, COUNT + 4 * SIDE));
    assert_ok(join_coded(1, 0, COUNT + 8 * SIDE));
    assert_fails(join_coded(1, -1, COUNT), INGOT_INVALID_FILE, "tensor 'weights': it holds 1024 bytes");
    assert_fails(join_coded(1, 0, COUNT + 4 * SIDE), INGOT_INVALID_FILE, "needs 1280");
    assert_fails(join_coded(2, -1, COUNT + 4 * SIDE), INGOT_INVALID_FILE, "codes do not suit");
    assert_fails(join_coded(0, 2, COUNT + 8 * SIDE), INGOT_INVALID_FILE, "codes do not suit");
}

TEST(a_narrowed_model_is_the_same_after_a_split_and_a_join) {
    text file = make_model();
    arena scratch = {&system_allocator};
    onnx_model *model, *joined;
    assert_ok(onnx_model_parse(&system_allocator, file.characters, file.length, NULL, &model));
    onnx_tensor *narrowed = &model->graph.initializers[0];
    narrowed->stored = INGOT_FLOAT16;
    narrowed->size_bytes /= 2;

    onnx_split parts;
    assert_ok(onnx_model_split(model, &scratch, &parts));
    assert_int_equal(parts.region_bytes, COUNT * (2 + 4));
    assert_in_range(parts.graph.length, 1, 512);
    char *region = ARENA_NEW(&scratch, char, parts.region_bytes);
    for (const onnx_weight *w = parts.weights; w < parts.weights + parts.weight_count; w++)
        memcpy(region + w->offset_bytes, w->tensor->bytes, (size_t)w->tensor->size_bytes);
    const text *stored = &parts.graph;
    assert_fails(onnx_model_join(&system_allocator, stored->characters, stored->length, region, COUNT * 6 - 1, &joined),
                 INGOT_INVALID_FILE, "cut off");
    assert_ok(onnx_model_join(&system_allocator, stored->characters, stored->length, region, COUNT * 6, &joined));

    for (size_t i = 0; i < 2; i++) {
        const onnx_tensor *before = &model->graph.initializers[i], *after = &joined->graph.initializers[i];
        assert_true(after->type == INGOT_FLOAT32 && after->stored == before->stored);
        assert_memory_equal(after->bytes, before->bytes, (size_t)before->size_bytes);
    }
    digest before = {0}, after = {1};
    assert_ok(lower_to_digest(model, &system_allocator, &before));
    assert_ok(lower_to_digest(joined, &system_allocator, &after));
    assert_true(digest_equal(before, after));
    onnx_model_destroy(joined);
    onnx_model_destroy(model);
    text_release(&parts.graph);
    arena_release(&scratch);
    text_release(&file);
}

static void *allocate_until_zero(void *countdown, size_t size_bytes) {
    return --*(int *)countdown ? memory_allocate(&system_allocator, size_bytes) : NULL;
}

static void release(void *countdown, void *memory) {
    (void)countdown;
    memory_free(&system_allocator, memory);
}

static void write_model(const char *path) {
    text file = make_model();
    file_writer *writer;
    assert_ok(file_writer_create(&system_allocator, path, &writer));
    assert_ok(file_writer_append(writer, file.characters, file.length));
    assert_ok(file_writer_commit(writer));
    file_writer_destroy(writer);
    text_release(&file);
}

TEST(packing_in_place_survives_each_failed_allocation) {
    char folder[256], path[280], data[300];
    temporary_folder_create(folder, sizeof folder);
    snprintf(path, sizeof path, "%s/m.onnx", folder);
    snprintf(data, sizeof data, "%s.data", path);
    write_model(path);
    int countdown = 0, failures = 0;
    for (int position = 1; countdown <= 0; position++) {
        countdown = position;
        status failure = pack_model(&(allocator){allocate_until_zero, release, &countdown}, path, path,
                                    (const char *[]){"skip-check", "true", NULL}, NULL, NULL);
        failures += failure != NULL;
        if (failure)
            assert_fails(failure, INGOT_OUT_OF_MEMORY, "memory");
        onnx_model *model;
        assert_ok(onnx_model_read(&system_allocator, path, &model));
        assert_true(scalar_load(INGOT_FLOAT32, model->graph.initializers[1].bytes, COUNT - 1).f == COUNT - 0.5);
        onnx_model_destroy(model);
    }
    assert_true(failures > 10);
    assert_true(file_exists(data) && !file_remove(path) && !file_remove(data) && empty_folder_remove(folder));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nodes_are_sorted_and_dead_ones_left_out),
        cmocka_unit_test(every_truncation_is_called_one),
        cmocka_unit_test(only_what_products_alone_read_is_narrowed),
        cmocka_unit_test(codes_need_their_scales_and_axes_that_exist),
        cmocka_unit_test(a_narrowed_model_is_the_same_after_a_split_and_a_join),
        cmocka_unit_test(packing_in_place_survives_each_failed_allocation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
