/* The builders' checks and simplifications, and the references on values worked out by hand. */
#include <math.h>

#include "graphs.h"

#define INPUT(index, ...) ir_input(g, index, INGOT_FLOAT32, SHAPE(__VA_ARGS__))
#define FLOATS(of, ...) ir_constant(g, INGOT_FLOAT32, of, (float[]){__VA_ARGS__})
#define INTEGERS(of, ...) ir_constant(g, INGOT_INT64, of, (int64_t[]){__VA_ARGS__})
#define assert_values(n, ...) assert_values_are(g, n, (double[]){__VA_ARGS__}, COUNT_OF(((double[]){__VA_ARGS__})))

static void assert_values_are(graph *g, node *n, const double *expected, size_t count) {
    tensor values;
    assert_ok(graph_take_status(g));
    assert_ok(graph_evaluate(g, n, &values));
    assert_int_equal(node_elements(n), count);
    for (size_t i = 0; i < count; i++) {
        double value = scalar_cast(scalar_load(n->type, values.data, (int64_t)i), n->type, INGOT_FLOAT64).f;
        if (value != expected[i] && !(isnan(value) && isnan(expected[i])) && !(fabs(value - expected[i]) < 1e-6))
            fail_msg("element %zu is %g, not %g", i, value, expected[i]);
    }
}

static void assert_refused(graph *g, const node *result, const char *words) {
    assert_null(result);
    assert_fails(graph_take_status(g), INGOT_INVALID_ARGUMENT, words);
}

GRAPH_TEST(equal_nodes_are_one) {
    node *x = INPUT(0, 4, 5);
    assert_ptr_equal(ir_with(g, OP_ADD, x, 2), ir_binary(g, OP_ADD, ir_float(g, x->type, 2), x));
    assert_ptr_not_equal(ir_with(g, OP_ADD, x, 2), ir_with(g, OP_ADD, x, 3));
    assert_ptr_not_equal(ir_softmax(g, x, 1, false), ir_softmax(g, x, 2, false));
}

GRAPH_TEST(views_join_and_cancel) {
    node *x = INPUT(0, 2, 3, 4), *y = INPUT(1, 2, 5, 4);
    assert_ptr_equal(ir_reshape(g, ir_reshape(g, x, SHAPE(24)), x->shape), x);
    assert_ptr_equal(ir_move_axis(g, ir_move_axis(g, x, 0, 2), 2, 0), x);
    assert_ptr_equal(ir_slice_axis(g, ir_slice_axis(g, x, 2, 3, 4, -1), 2, 3, 4, -1), x);
    assert_ptr_equal(ir_move_axis(g, ir_unsqueeze(g, x, 0), 0, 2), ir_unsqueeze(g, x, 2));
    assert_ptr_equal(ir_slice_axis(g, ir_concat(g, (node *[]){x, y}, 2, 1), 1, 3, 5, 1), y);
    assert_true(node_is(ir_slice_axis(g, ir_concat(g, (node *[]){x, y}, 2, 1), 1, 2, 5, 1), PRIMITIVE_SLICE));
}

GRAPH_TEST(work_is_done_before_a_broadcast) {
    node *wide = ir_broadcast(g, INPUT(0, 1, 6), SHAPE(20, 6));
    assert_graph_text(g, ir_reshape(g, ir_unary(g, OP_EXP, wide), SHAPE(4, 5, 2, 3)),
                      "%0 = input 0 float32 1x6\n"
                      "%1 = exp(%0) float32 1x6\n"
                      "%2 = reshape(%1) float32 1x1x2x3\n"
                      "%3 = broadcast(%2) float32 4x5x2x3\n"
                      "return(%3)\n");
    assert_true(node_is(ir_reshape(g, wide, SHAPE(10, 12)), PRIMITIVE_RESHAPE));
}

GRAPH_TEST(only_lossless_casts_vanish) {
    node *x = INPUT(0, 100), *integers = ir_input(g, 1, INGOT_INT8, SHAPE(100));
    assert_ptr_equal(ir_cast(g, ir_cast(g, x, INGOT_FLOAT64), INGOT_FLOAT32), x);
    assert_ptr_not_equal(ir_cast(g, ir_cast(g, x, INGOT_FLOAT16), INGOT_FLOAT32), x);
    assert_ptr_not_equal(ir_cast(g, ir_cast(g, x, INGOT_INT64), INGOT_FLOAT32), x);
    assert_ptr_not_equal(ir_cast(g, ir_cast(g, integers, INGOT_UINT16), INGOT_INT32),
                         ir_cast(g, integers, INGOT_INT32));
}

GRAPH_TEST(evenly_spaced_indices_are_a_slice) {
    node *x = INPUT(0, 300, 2), *odd = ir_with(g, OP_ADD, ir_with(g, OP_MUL, ir_iota(g, 100), 2), 1);
    assert_ptr_equal(ir_take(g, x, odd, 0), ir_slice_axis(g, x, 0, 1, 100, 2));
    assert_ptr_equal(ir_take(g, x, INTEGERS(SHAPE(2), -1, -3), 0), ir_slice_axis(g, x, 0, 299, 2, -2));
    assert_true(node_is(ir_take(g, x, INTEGERS(SHAPE(3), -1, 0, 1), 0), PRIMITIVE_GATHER));
    assert_true(node_is(ir_take(g, x, INTEGERS(SHAPE(2), 299, 300), 0), PRIMITIVE_GATHER));
}

GRAPH_TEST(empty_operands_give_identities) {
    node *empty = INPUT(0, 2, 0);
    assert_values(ir_reduce(g, empty, 2, REDUCE_PRODUCT), 1, 1);
    assert_values(ir_reduce(g, empty, 2, REDUCE_MAX), -INFINITY, -INFINITY);
    assert_values(ir_reduce(g, ir_cast(g, empty, INGOT_INT8), 2, REDUCE_MIN), 127, 127);
    assert_values(ir_matmul(g, empty, INPUT(1, 0, 1)), 0, 0);
    assert_values(ir_pad(g, empty, ir_float(g, INGOT_FLOAT32, 7), (int64_t[]){0, 1}, (int64_t[]){0, 0}), 7, 7);
    assert_refused(g, ir_reduce(g, empty, 2, REDUCE_ARGMAX), "empty axis");
}

GRAPH_TEST(large_constants_are_not_folded) {
    node *ramp = ir_with(g, OP_MUL, ir_iota(g, (int64_t)1 << 40), 3);
    assert_true(ramp->constant && node_applies(ramp, OP_MUL));
    tensor values;
    assert_fails(graph_evaluate(g, ramp, &values), INGOT_UNSUPPORTED, "folding limit");
    node *repeated = ir_broadcast(g, ir_iota(g, 2), SHAPE((int64_t)1 << 40, 2));
    assert_fails(graph_evaluate(g, ir_reduce(g, repeated, 1, REDUCE_SUM), &values), INGOT_UNSUPPORTED, "folding limit");
    assert_values(ir_reduce(g, ir_iota(g, 100), 1, REDUCE_SUM), 4950);
}

GRAPH_TEST(wrong_operands_are_named) {
    node *x = INPUT(0, 1, 3, 8, 8);
    conv_attributes how = {{1, 1}, {1, 1}, .groups = 1};
    assert_refused(g, ir_binary(g, OP_ADD, x, INPUT(1, 7)), "1x3x8x8 and 7 do not broadcast");
    assert_refused(g, ir_conv(g, x, INPUT(1, 4, 2, 3, 3), &how), "input has 3 channels, weights expect 2");
    assert_refused(g, ir_conv(g, x, INPUT(1, 4, 3, 9, 9), &how), "too few for the kernel");
    assert_refused(g, ir_slice_axis(g, x, 2, 1, 3, INT64_MAX), "leave axis 2");
    assert_refused(g, ir_unary(g, OP_EXP, ir_reshape(g, x, SHAPE(5))), "cannot reshape");
    assert_refused(g, ir_take(g, FLOATS(SHAPE(2), 1, 2), INTEGERS(SHAPE(1), 2), 0), "index 2 is out of range");
}

GRAPH_TEST(the_verifier_finds_a_wrong_shape) {
    node *sum = ir_reduce(g, INPUT(0, 3, 4), 1, REDUCE_SUM), wrong = *sum, *root = &wrong;
    assert_ok(graph_verify(g, &sum, 1));
    wrong.shape.dims[0] = 3;
    assert_fails(graph_verify(g, &root, 1), INGOT_INTERNAL_ERROR, "reduce of shape 3x4");
}

GRAPH_TEST(integers_wrap_and_never_trap) {
    node *a = INTEGERS(SHAPE(3), INT64_MIN, 7, -7), *b = INTEGERS(SHAPE(3), -1, 0, 2);
    assert_values(ir_binary(g, OP_DIV, a, b), -0x1p63, 0, -3);
    assert_values(ir_binary(g, OP_FMOD, a, b), 0, 0, -1);
    assert_values(ir_with(g, OP_ADD, ir_integer(g, INGOT_UINT8, 250), 10), 4);
}

GRAPH_TEST(rows_treat_ties_and_nan_as_documented) {
    node *x = FLOATS(SHAPE(2, 4), 1, 3, 3, 0, 2, NAN, 5, 2);
    assert_values(ir_reduce(g, x, 2, REDUCE_MAX), 3, NAN);
    assert_values(ir_reduce(g, x, 2, REDUCE_ARGMAX), 1, 1);
    assert_values(ir_sort(g, x, 1, true), 1, 2, 0, 3, 1, 2, 0, 3);
    assert_values(ir_scan(g, x, 1, REDUCE_SUM), 1, 4, 7, 7, 2, NAN, NAN, NAN);
    assert_values(ir_norm(g, FLOATS(SHAPE(2), 1, 5), 1, true, 12), -0.5, 0.5);
    assert_values(ir_softmax(g, FLOATS(SHAPE(3), 1000, 1000, -INFINITY), 1, false), 0.5, 0.5, 0);
}

GRAPH_TEST(products_have_the_right_values) {
    conv_attributes how = {{2}, {2}, {1}, {1}, 1};
    assert_values(ir_conv(g, FLOATS(SHAPE(1, 1, 5), 1, 2, 3, 4, 5), FLOATS(SHAPE(1, 1, 2), 1, 10), &how), 20, 42, 4);
    assert_values(ir_matmul(g, INTEGERS(SHAPE(2, 2), 1, 2, 3, 4), INTEGERS(SHAPE(2), 5, 6)), 17, 39);
    node *q = FLOATS(SHAPE(1, 1, 3, 1), 0, 0, 0), *v = FLOATS(SHAPE(1, 1, 3, 1), 2, 4, 8);
    assert_values(ir_attention(g, q, q, v, false, NULL, &(attention_attributes){1, true, .causal_offset = -1}), NAN, 2,
                  3);
    assert_values(ir_attention(g, q, q, v, false, NULL, &(attention_attributes){1, true, true, .causal_offset = -1}), 0,
                  2, 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(equal_nodes_are_one),
        cmocka_unit_test(views_join_and_cancel),
        cmocka_unit_test(work_is_done_before_a_broadcast),
        cmocka_unit_test(only_lossless_casts_vanish),
        cmocka_unit_test(evenly_spaced_indices_are_a_slice),
        cmocka_unit_test(empty_operands_give_identities),
        cmocka_unit_test(large_constants_are_not_folded),
        cmocka_unit_test(wrong_operands_are_named),
        cmocka_unit_test(the_verifier_finds_a_wrong_shape),
        cmocka_unit_test(integers_wrap_and_never_trap),
        cmocka_unit_test(rows_treat_ties_and_nan_as_documented),
        cmocka_unit_test(products_have_the_right_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
