/* The passes that shape products and assign precision. run_passes checks the numbers. */
#include "graphs.h"

#define INPUT(index, ...) ir_input(g, index, INGOT_FLOAT32, SHAPE(__VA_ARGS__))
#define WEIGHTS(seed, ...) random_constant(g, seed, INGOT_FLOAT32, SHAPE(__VA_ARGS__))

#define HALVES(alignment)                                                                                              \
    {                                                                                                                  \
        DTYPE_BIT(INGOT_FLOAT16) | DTYPE_BIT(INGOT_BFLOAT16), .product_alignment_bytes = (alignment),                  \
                                                              .stores_half = true, .merges_weights = true              \
    }

static const pass_options half = {PRECISION_FP16, HALVES(0)};

static int count_after(graph *g, node *root, const char *characters) {
    return count_in_graph(g, run_passes(g, root, IN_FP32), characters);
}

GRAPH_TEST(patches_are_a_matmul) {
    conv_attributes unit = {{1, 1}, {1, 1}, .groups = 1}, patches = {{2, 3}, {1, 1}, .groups = 1};
    node *x = INPUT(0, 2, 9, 5, 7);
    assert_graph_text(g, run_passes(g, ir_conv(g, x, WEIGHTS(1, 8, 9, 1, 1), &unit), IN_FP32),
                      "%0 = input 0 float32 2x9x5x7\n"
                      "%1 = transpose(%0) 0,2,3,1 float32 2x5x7x9\n"
                      "%2 = reshape(%1) float32 70x9\n"
                      "%3 = constant float32 8x9x1x1\n"
                      "%4 = reshape(%3) float32 8x9\n"
                      "%5 = transpose(%4) 1,0 float32 9x8\n"
                      "%6 = matmul(%2, %5) float32 70x8\n"
                      "%7 = reshape(%6) float32 2x5x7x8\n"
                      "%8 = transpose(%7) 0,3,1,2 float32 2x8x5x7\n"
                      "return(%8)\n");
    assert_int_equal(count_after(g, ir_conv(g, x, WEIGHTS(1, 4, 9, 2, 3), &patches), "matmul("), 1);
    assert_int_equal(count_after(g, ir_conv(g, x, WEIGHTS(1, 4, 9, 3, 3), &patches), "matmul("), 0);
}

GRAPH_TEST(convolutions_become_two_dimensional) {
    conv_attributes line = {{2}, {2}, {1}, {2}, 1}, frames = {{1, 2, 1}, {1, 1, 1}, {0, 1, 0}, {0, 1, 2}, 1};
    conv_attributes time = {{2, 1, 1}, {1, 1, 1}, {2, 0, 0}, .groups = 1};
    node *video = INPUT(0, 2, 11, 4, 5, 6);
    assert_int_equal(count_after(g, ir_conv(g, INPUT(0, 2, 3, 9), WEIGHTS(1, 4, 3, 3), &line), "strides=1,2 "), 1);
    assert_int_equal(count_after(g, ir_conv(g, video, WEIGHTS(1, 4, 11, 1, 3, 3), &frames), "strides=2,1 "), 1);
    assert_int_equal(count_after(g, ir_conv(g, video, WEIGHTS(1, 4, 11, 3, 1, 1), &time), "strides=2,1 "), 1);
    assert_int_equal(count_after(g, ir_conv(g, video, WEIGHTS(1, 4, 11, 3, 3, 1), &time), "strides=2,1,1 "), 1);
}

GRAPH_TEST(one_frame_meets_one_tap) {
    for (int before = 1; before < 3; before++) {
        conv_attributes how = {{1, 1, 1}, {1, 1, 1}, {before, 1, 1}, {2 - before, 1, 1}, 1};
        node *weights = WEIGHTS(1, 4, 11, 3, 3, 3);
        assert_int_equal(count_after(g, ir_conv(g, INPUT(0, 2, 11, 1, 5, 6), weights, &how), "strides=1,1 "), 1);
        assert_int_equal(count_after(g, ir_conv(g, INPUT(0, 2, 11, 2, 5, 6), weights, &how), "strides=1,1,1 "), 1);
    }
}

GRAPH_TEST(frames_of_few_channels_are_stacked) {
    conv_attributes how = {{2, 1, 2}, {2, 1, 1}, {3, 1, 0}, {1, 1, 2}, 1};
    node *y = ir_conv(g, INPUT(0, 2, 3, 7, 5, 6), WEIGHTS(1, 4, 3, 3, 3, 2), &how);
    assert_int_equal(count_after(g, y, "strides=1,2 "), 1);
    assert_int_equal(count_in_graph(g, run_passes(g, y, (pass_options){0}), "strides=2,1,2 "), 1);
}

/* A pixel shuffle by 2 x 3. */
static node *shuffled(graph *g, node *x) {
    const int64_t *dims = x->shape.dims;
    x = ir_reshape(g, x, SHAPE(dims[0], dims[1] / 6, 2, 3, dims[2], dims[3]));
    return ir_reshape(g, ir_transpose(g, x, (int[]){0, 1, 4, 2, 5, 3}),
                      SHAPE(dims[0], dims[1] / 6, dims[2] * 2, dims[3] * 3));
}

GRAPH_TEST(filters_follow_their_pixel_shuffle) {
    conv_attributes same = {{1, 1}, {1, 1}, {1, 1}, {1, 1}, 1};
    const char *places_first = "float32 2x2x3x8x4x5";
    node *x = INPUT(0, 2, 3, 4, 5), *y = ir_conv(g, x, WEIGHTS(1, 48, 3, 3, 3), &same);
    y = ir_unary(g, OP_RELU, ir_binary(g, OP_ADD, y, WEIGHTS(2, 48, 1, 1)));
    assert_int_equal(count_after(g, shuffled(g, ir_binary(g, OP_MUL, y, WEIGHTS(3, 5))), places_first), 1);
    assert_int_equal(count_after(g, shuffled(g, ir_binary(g, OP_MUL, y, INPUT(1, 48, 1, 1))), places_first), 0);
    assert_int_equal(
        count_after(g, ir_binary(g, OP_MUL, shuffled(g, y), ir_reduce(g, y, 15, REDUCE_MAX)), places_first), 0);
    node *image = shuffled(g, ir_conv(g, x, WEIGHTS(1, 18, 3, 3, 3), &same));
    assert_int_equal(count_after(g, image, "float32 2x3x2x3x4x5"), 1);
}

GRAPH_TEST(pixels_fold_into_the_channels_of_few_wide_filters) {
    for (int taps = 4; taps < 10; taps++)
        for (int before = 0; before <= taps; before++) {
            conv_attributes how = {{2, 1}, {1, 1}, {1, before}, {0, taps - before}, 1};
            node *y = ir_conv(g, INPUT(0, 2, 3, 4, 1 + before), WEIGHTS(1, 5, 3, 2, taps), &how);
            assert_int_equal(count_in_graph(g, run_passes(g, y, half), "float32 20x12x2x"), taps > 4);
            assert_int_equal(count_after(g, y, "float32 20x12x2x"), 0);
        }
}

GRAPH_TEST(mixing_colours_is_elementwise) {
    conv_attributes unit = {{1, 1}, {1, 1}, .groups = 1};
    node *x = INPUT(0, 2, 3, 5, 7);
    assert_int_equal(count_after(g, ir_conv(g, x, WEIGHTS(1, 3, 3, 1, 1), &unit), "matmul("), 0);
    assert_int_equal(count_after(g, ir_conv(g, x, WEIGHTS(1, 8, 3, 1, 1), &unit), "matmul("), 1);
}

GRAPH_TEST(small_groups_are_elementwise) {
    conv_attributes strided = {{2, 1}, {1, 2}, {1, 0}, {0, 0}, 3}, padded = {{1, 1}, {1, 1}, {1, 1}, {1, 1}, 6};
    node *x = INPUT(0, 2, 6, 7, 8);
    assert_int_equal(count_after(g, ir_conv(g, x, WEIGHTS(1, 9, 2, 1, 2), &strided), "conv("), 0);
    assert_int_equal(count_after(g, ir_conv(g, x, WEIGHTS(1, 6, 1, 3, 3), &padded), "conv("), 1);
}

GRAPH_TEST(only_zero_padding_joins_a_convolution) {
    conv_attributes how = {{2, 2}, {1, 1}, .groups = 1};
    for (int fill = 0; fill < 2; fill++) {
        node *x =
            ir_pad(g, INPUT(0, 1, 3, 6, 6), ir_float(g, INGOT_FLOAT32, fill), (int64_t[4]){0}, (int64_t[]){0, 0, 1, 1});
        assert_int_equal(count_after(g, ir_conv(g, x, WEIGHTS(1, 4, 3, 3, 3), &how), "pad("), fill);
    }
}

static node *repeated(graph *g, node *x, int64_t down, int64_t across) {
    const int64_t *dims = x->shape.dims;
    x = ir_reshape(g, x, SHAPE(dims[0], dims[1], dims[2], 1, dims[3], 1));
    x = ir_broadcast(g, x, SHAPE(dims[0], dims[1], dims[2], down, dims[3], across));
    return ir_reshape(g, x, SHAPE(dims[0], dims[1], dims[2] * down, dims[3] * across));
}

GRAPH_TEST(a_convolution_of_a_doubled_image_is_four_of_the_small_one) {
    conv_attributes same = {{1, 1}, {1, 1}, {1, 1}, {1, 1}, 1};
    node *x = INPUT(0, 2, 128, 3, 2), *weights = WEIGHTS(1, 4, 128, 3, 3);
    node *y = ir_binary(g, OP_ADD, ir_conv(g, repeated(g, x, 2, 2), weights, &same), WEIGHTS(2, 4, 1, 1));
    assert_int_equal(count_after(g, ir_unary(g, OP_RELU, y), "conv("), 4);
    assert_int_equal(count_after(g, ir_unary(g, OP_RELU, y), "relu("), 4);
    assert_int_equal(count_after(g, ir_unary(g, OP_RELU, ir_binary(g, OP_MUL, y, WEIGHTS(3, 4))), "relu("), 1);
    assert_int_equal(count_after(g, ir_conv(g, repeated(g, x, 2, 4), weights, &same), "conv("), 1);
    assert_int_equal(count_after(g, ir_conv(g, repeated(g, x, 1, 2), weights, &same), "conv("), 1);
}

GRAPH_TEST(consecutive_slices_rejoin) {
    node *x = INPUT(0, 2, 9), *first = ir_slice_axis(g, x, 1, 0, 4, 1), *rest = ir_slice_axis(g, x, 1, 4, 5, 1);
    assert_ptr_equal(ir_concat(g, (node *[]){first, rest}, 2, 1), x);
    assert_true(node_is(ir_concat(g, (node *[]){rest, first}, 2, 1), PRIMITIVE_CONCAT));
    assert_true(node_is(ir_concat(g, (node *[]){first, ir_slice_axis(g, x, 1, 4, 4, 1)}, 2, 0), PRIMITIVE_CONCAT));
    node *falling[] = {ir_slice_axis(g, x, 1, 8, 2, -2), ir_slice_axis(g, x, 1, 4, 3, -2)};
    assert_ptr_equal(ir_concat(g, falling, 2, 1), ir_slice_axis(g, x, 1, 8, 5, -2));
}

GRAPH_TEST(a_large_bias_that_is_looked_up_in_weights_is_stored_as_they_are) {
    pass_options masks = half;
    masks.target.attention_masks = true;
    for (int64_t length = 512; length <= 1024; length *= 2) {
        node *places = ir_with(g, OP_MIN, ir_iota(g, length * length), 31), *x = INPUT(0, 1, 4, length, 8);
        node *bias = ir_reshape(g, ir_take(g, WEIGHTS(1, 4, 32), places, 1), SHAPE(1, 4, length, length));
        node *keeps = ir_input(g, 1, INGOT_BOOL, SHAPE(length));
        bias = ir_where(g, keeps, bias, ir_float(g, INGOT_FLOAT32, -1e9));
        node *y = ir_attention(g, x, x, x, true, bias, &(attention_attributes){0.5});
        assert_ok(passes_run(g, &y, 1, &masks));
        assert_int_equal(y->inputs[ATTENTION_BIAS]->storage, length == 1024 ? INGOT_FLOAT16 : INGOT_FLOAT32);
    }
}

GRAPH_TEST(the_weights_of_a_norm_that_is_also_a_residual_move_into_its_layer) {
    pass_options joined = half;
    joined.target.norms_join_products = true;
    node *norm = ir_norm(g, INPUT(0, 2, 5, 8), 1u << 2, true, 1e-5);
    node *y = ir_binary(g, OP_ADD, ir_binary(g, OP_MUL, norm, WEIGHTS(1, 8)), WEIGHTS(2, 8));
    node *layer = ir_unary(g, OP_RELU, ir_binary(g, OP_ADD, ir_matmul(g, y, WEIGHTS(3, 8, 8)), WEIGHTS(4, 8)));
    node *sum = ir_binary(g, OP_ADD, y, layer);
    assert_ptr_equal(run_passes(g, sum, joined)->inputs[1]->inputs[0]->inputs[0]->inputs[0], norm);
    assert_ptr_equal(run_passes(g, sum, half), sum);
    assert_ptr_equal(run_passes(g, layer, joined), layer);
    node *gated = ir_binary(g, OP_MUL, sum, y);
    assert_ptr_equal(run_passes(g, gated, joined), gated);
}

GRAPH_TEST(summed_axes_are_aligned) {
    pass_options aligned = {PRECISION_FP16, HALVES(16)};
    conv_attributes how = {{1, 1}, {1, 1}, .groups = 1};
    node *conv = run_passes(g, ir_conv(g, INPUT(0, 1, 3, 6, 6), WEIGHTS(1, 4, 3, 3, 3), &how), aligned);
    assert_int_equal(conv->inputs[0]->shape.dims[1], 8);
    node *matmul = run_passes(g, ir_matmul(g, INPUT(0, 3, 5, 9), WEIGHTS(1, 9, 10)), aligned);
    assert_int_equal(matmul->inputs[0]->shape.dims[2], 16);
    node *wide = run_passes(g, ir_matmul(g, INPUT(0, 3, 60), WEIGHTS(1, 60, 10)), aligned)->inputs[0];
    assert_true(node_is(wide, PRIMITIVE_CONCAT) && wide->shape.dims[1] == 64);
    node *x = INPUT(0, 1, 2, 7, 5);
    node *attention = run_passes(g, ir_attention(g, x, x, x, false, NULL, &(attention_attributes){0.5}), aligned);
    assert_int_equal(attention->inputs[0]->shape.dims[3], 8);
}

static const node *under_views(const node *n) {
    while (n->op->traits & PRIMITIVE_IS_VIEW)
        n = n->inputs[0];
    return n;
}

GRAPH_TEST(heads_are_widened_in_the_weights) {
    node *qkv = ir_binary(g, OP_ADD, ir_matmul(g, INPUT(0, 2, 5, 8), WEIGHTS(1, 8, 18)), WEIGHTS(2, 18)), *heads[3];
    for (int i = 0; i < 3; i++)
        heads[i] = ir_move_axis(g, ir_reshape(g, ir_slice_axis(g, qkv, 2, 6L * i, 6, 1), SHAPE(2, 5, 2, 3)), 1, 2);
    for (int copied = 0; copied < 2; copied++) {
        node *q = copied ? ir_unary(g, OP_EXP, heads[0]) : heads[0];
        node *y = ir_attention(g, q, heads[1], heads[2], false, NULL, &(attention_attributes){0.5});
        y = ir_matmul(g, ir_reshape(g, ir_move_axis(g, y, 1, 2), SHAPE(2, 5, 6)), WEIGHTS(3, 6, 4));
        y = run_passes(g, y, (pass_options){PRECISION_FP16, HALVES(16)});
        const node *attention = under_views(y->inputs[0]);
        assert_true(node_is(attention, PRIMITIVE_ATTENTION));
        assert_true(node_is(under_views(attention->inputs[0]), copied ? PRIMITIVE_PAD : PRIMITIVE_ELEMENTWISE));
        assert_int_equal(under_views(attention->inputs[1])->shape.dims[2], 48);
    }
}

GRAPH_TEST(projections_of_one_value_merge) {
    node *x = INPUT(0, 2, 5, 16), *parts[3];
    for (int i = 0; i < 3; i++)
        parts[i] = ir_matmul(g, x, WEIGHTS(i + 1, 16, 8 * (i + 1)));
    parts[0] = ir_binary(g, OP_ADD, WEIGHTS(4, 8), parts[0]);
    assert_int_equal(count_after(g, ir_concat(g, parts, 3, 2), "matmul("), 1);
    parts[2] = ir_unary(g, OP_RELU, parts[2]);
    assert_int_equal(count_after(g, ir_concat(g, parts, 3, 2), "matmul("), 2);
}

GRAPH_TEST(an_embedding_stays_wide_until_its_product) {
    node *angles = ir_binary(g, OP_MUL, INPUT(0, 2, 1), WEIGHTS(1, 1, 40));
    node *hidden = ir_matmul(g, ir_unary(g, OP_SIN, angles), WEIGHTS(2, 40, 8));
    assert_graph_text(g, run_passes(g, ir_unary(g, OP_RELU, hidden), half),
                      "%0 = input 0 float32 2x1\n"
                      "%1 = broadcast(%0) float32 2x40\n"
                      "%2 = constant float32 1x40\n"
                      "%3 = broadcast(%2) float32 2x40\n"
                      "%4 = mul(%1, %3) float32 2x40\n"
                      "%5 = sin(%4) float32 2x40 in float16\n"
                      "%6 = constant float32 40x8\n"
                      "%7 = matmul(%5, %6) float32 2x8 from float16 in float16\n"
                      "%8 = relu(%7) float32 2x8 in float16\n"
                      "return(%8)\n");
}

GRAPH_TEST(masks_and_sums_stay_wide) {
    node *x = ir_unary(g, OP_RELU, INPUT(0, 9, 9)), *total = ir_reduce(g, x, 2, REDUCE_SUM);
    node *mask = ir_with(g, OP_MUL, ir_cast(g, ir_input(g, 1, INGOT_BOOL, SHAPE(9)), INGOT_FLOAT32), -1e9);
    node *spread = ir_unary(g, OP_SQRT, total), *y = ir_binary(g, OP_ADD, ir_binary(g, OP_MUL, x, spread), mask);
    run_passes(g, y, half);
    assert_true(total->storage == INGOT_FLOAT32 && spread->storage == INGOT_FLOAT32 && mask->storage == INGOT_FLOAT32);
    assert_true(x->storage == INGOT_FLOAT16 && y->storage == INGOT_FLOAT16);
}

GRAPH_TEST(a_product_of_a_total_is_wide_in_fp16) {
    node *x = ir_unary(g, OP_RELU, INPUT(0, 24, 24));
    node *total = ir_matmul(g, x, x), *mixed = ir_matmul(g, total, x),
         *projected = ir_matmul(g, total, WEIGHTS(1, 24, 24));
    run_passes(g, mixed, half);
    assert_true(total->operand == INGOT_FLOAT16 && total->storage == INGOT_FLOAT32);
    assert_true(mixed->operand == INGOT_FLOAT32 && mixed->storage == INGOT_FLOAT32);
    run_passes(g, mixed, (pass_options){PRECISION_BF16, HALVES(0)});
    assert_true(total->storage == INGOT_BFLOAT16 && mixed->operand == INGOT_BFLOAT16);
    run_passes(g, projected, half);
    assert_true(total->storage == INGOT_FLOAT16 && projected->operand == INGOT_FLOAT16);
}

static bool keeps_head(UNUSED void *user, const char *origin) {
    return strcmp(origin, "head") == 0;
}

GRAPH_TEST(options_choose_the_working_type) {
    g->origin = "head";
    node *x = ir_input(g, 0, INGOT_FLOAT16, SHAPE(9, 9)), *y = ir_matmul(g, x, x);
    const struct {
        pass_options options;
        dtype expected;
    } cases[] = {
        {{PRECISION_DEFAULT, HALVES(0)}, INGOT_FLOAT16},
        {{PRECISION_BF16, HALVES(0)}, INGOT_BFLOAT16},
        {{PRECISION_TF32, HALVES(0)}, INGOT_FLOAT32},
        {{PRECISION_FP16}, INGOT_FLOAT32},
        {{PRECISION_FP16, HALVES(0), .keeps_fp32 = keeps_head}, INGOT_FLOAT32},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        run_passes(g, y, cases[i].options);
        assert_true(y->storage == cases[i].expected && y->operand == cases[i].expected && x->storage == INGOT_FLOAT16);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(patches_are_a_matmul),
        cmocka_unit_test(convolutions_become_two_dimensional),
        cmocka_unit_test(one_frame_meets_one_tap),
        cmocka_unit_test(frames_of_few_channels_are_stacked),
        cmocka_unit_test(filters_follow_their_pixel_shuffle),
        cmocka_unit_test(pixels_fold_into_the_channels_of_few_wide_filters),
        cmocka_unit_test(mixing_colours_is_elementwise),
        cmocka_unit_test(small_groups_are_elementwise),
        cmocka_unit_test(only_zero_padding_joins_a_convolution),
        cmocka_unit_test(a_convolution_of_a_doubled_image_is_four_of_the_small_one),
        cmocka_unit_test(summed_axes_are_aligned),
        cmocka_unit_test(heads_are_widened_in_the_weights),
        cmocka_unit_test(projections_of_one_value_merge),
        cmocka_unit_test(an_embedding_stays_wide_until_its_product),
        cmocka_unit_test(masks_and_sums_stay_wide),
        cmocka_unit_test(a_product_of_a_total_is_wide_in_fp16),
        cmocka_unit_test(options_choose_the_working_type),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
