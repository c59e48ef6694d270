/* Activations, norms, softmax and attention in many spellings, each beside a near miss. run_passes checks the numbers.
 */
#include <float.h>
#include <math.h>

#include "graphs.h"

#define INPUT(index, ...) ir_input(g, index, INGOT_FLOAT32, SHAPE(__VA_ARGS__))
#define ADD(a, b) ir_binary(g, OP_ADD, a, b)
#define SUB(a, b) ir_binary(g, OP_SUB, a, b)
#define MUL(a, b) ir_binary(g, OP_MUL, a, b)
#define DIV(a, b) ir_binary(g, OP_DIV, a, b)
#define NUMBER(value) ir_float(g, INGOT_FLOAT32, value)
#define MEAN(x, axes) ir_reduce(g, x, axes, REDUCE_MEAN)
#define SQRT(x) ir_unary(g, OP_SQRT, x)

static node *optimised(graph *g, node *root) {
    return run_passes(g, root, IN_FP32);
}

#define assert_becomes(root, expected) assert_ptr_equal(optimised(g, root), expected)

static void assert_unchanged(graph *g, node *root) {
    assert_becomes(root, root);
}

GRAPH_TEST(silu_and_sigmoid) {
    node *x = INPUT(0, 100), *silu = ir_unary(g, OP_SILU, x);
    node *logistic = ADD(NUMBER(1), ir_unary(g, OP_EXP, ir_unary(g, OP_NEG, x)));
    assert_becomes(MUL(ir_unary(g, OP_SIGMOID, x), x), silu);
    assert_becomes(DIV(x, logistic), silu);
    assert_becomes(MUL(x, DIV(NUMBER(1), logistic)), silu);
    assert_unchanged(g, MUL(x, ir_unary(g, OP_SIGMOID, MUL(x, NUMBER(1.702)))));
    assert_unchanged(g, MUL(x, ir_unary(g, OP_SIGMOID, INPUT(1, 100))));
}

GRAPH_TEST(gelu_with_its_half_anywhere) {
    node *x = INPUT(0, 100), *gelu = ir_unary(g, OP_GELU, x), *half = NUMBER(0.5);
    node *error = ir_unary(g, OP_ERF, DIV(x, NUMBER(sqrt(2)))), *gate = ADD(error, NUMBER(1));
    assert_becomes(MUL(MUL(x, gate), half), gelu);
    assert_becomes(MUL(MUL(half, x), gate), gelu);
    assert_becomes(MUL(x, ADD(half, MUL(error, half))), gelu);
    assert_unchanged(g, MUL(MUL(half, x), ADD(ir_unary(g, OP_ERF, DIV(x, NUMBER(1.41))), NUMBER(1))));
    assert_unchanged(g, MUL(MUL(half, x), ADD(error, NUMBER(2))));
}

static node *tanh_gate(graph *g, node *x, node *argument) {
    return MUL(MUL(x, NUMBER(0.5)), ADD(NUMBER(1), ir_unary(g, OP_TANH, argument)));
}

GRAPH_TEST(tanh_gelu_in_any_grouping) {
    node *x = INPUT(0, 100), *gelu = ir_unary(g, OP_GELU_TANH, x), *root = NUMBER(0.7978845608);
    node *cube = ir_with(g, OP_POW, x, 3);
    assert_becomes(tanh_gate(g, x, MUL(root, ADD(x, MUL(cube, NUMBER(0.044715))))), gelu);
    assert_becomes(tanh_gate(g, x, MUL(MUL(x, root), ADD(NUMBER(1), MUL(MUL(NUMBER(0.044715), x), x)))), gelu);
    assert_unchanged(g, tanh_gate(g, x, MUL(root, ADD(x, MUL(cube, NUMBER(0.045))))));
}

GRAPH_TEST(leaky_relu) {
    node *x = INPUT(0, 100), *scaled = MUL(x, NUMBER(0.2)), *leaky = ir_with(g, OP_PRELU, x, 0.2);
    assert_becomes(ir_where(g, ir_with(g, OP_LESS, x, 0), scaled, x), leaky);
    assert_becomes(ir_where(g, ir_binary(g, OP_LESS_EQUAL, NUMBER(0), x), x, scaled), leaky);
    assert_becomes(ir_binary(g, OP_MAX, scaled, x), leaky);
    assert_unchanged(g, ir_where(g, ir_with(g, OP_LESS, x, 0), x, scaled));
    assert_unchanged(g, ir_binary(g, OP_MAX, x, MUL(x, NUMBER(2))));
}

GRAPH_TEST(norms) {
    node *x = INPUT(0, 5, 5, 5), *epsilon = NUMBER(0.25), *layer = ir_norm(g, x, 4, true, 0.25);
    node *mean = MEAN(x, 4), *centred = SUB(x, mean), *variance = MEAN(ir_with(g, OP_POW, centred, 2), 4);
    assert_becomes(DIV(centred, SQRT(ADD(variance, epsilon))), layer);
    assert_becomes(MUL(ir_with(g, OP_POW, ADD(variance, epsilon), -0.5), centred), layer);
    assert_becomes(DIV(centred, SQRT(ADD(SUB(MEAN(MUL(x, x), 4), MUL(mean, mean)), epsilon))), layer);
    assert_becomes(DIV(x, SQRT(ADD(MEAN(MUL(x, x), 6), epsilon))), ir_norm(g, x, 6, false, 0.25));
    assert_int_equal(count_in_graph(g, optimised(g, DIV(x, SQRT(ir_reduce(g, MUL(x, x), 2, REDUCE_SUM)))), "norm("), 1);
    assert_unchanged(g, DIV(centred, ADD(SQRT(variance), epsilon)));
    assert_unchanged(g, DIV(x, SQRT(ADD(variance, epsilon))));
    /* Without keepdims, the statistic lines up with the wrong axis. */
    assert_unchanged(g, DIV(x, ir_squeeze(g, SQRT(MEAN(MUL(x, x), 4)), 2)));
    node *across = SUB(x, MEAN(x, 2));
    assert_becomes(DIV(across, SQRT(MEAN(MUL(across, across), 4))), ir_norm(g, across, 4, false, 0));
}

GRAPH_TEST(clamped_norms) {
    node *x = INPUT(0, 25, 4), *squares = ir_reduce(g, MUL(x, x), 2, REDUCE_SUM);
    node *unit = MUL(ir_norm_with(g, x, &(norm_attributes){2, .clamped = true, .epsilon = 0.25}), NUMBER(0.5));
    assert_becomes(DIV(x, ir_with(g, OP_MAX, SQRT(squares), 1)), unit);
    assert_becomes(DIV(x, SQRT(ir_with(g, OP_MAX, squares, 1))), unit);
    assert_unchanged(g, DIV(x, ir_with(g, OP_MIN, SQRT(squares), 1)));
    assert_unchanged(g, DIV(x, ir_with(g, OP_MAX, SQRT(ADD(squares, NUMBER(1))), 2)));
    /* The square of this clamp is zero in fp32. */
    assert_unchanged(g, DIV(x, ir_with(g, OP_MAX, SQRT(squares), 1e-30)));
}

GRAPH_TEST(softmax) {
    node *x = INPUT(0, 9, 9), *shifted = SUB(x, ir_reduce(g, x, 2, REDUCE_MAX)), *power = ir_unary(g, OP_EXP, shifted);
    node *total = ir_reduce(g, power, 2, REDUCE_SUM);
    assert_becomes(DIV(power, total), ir_softmax(g, x, 2, false));
    assert_becomes(SUB(shifted, ir_unary(g, OP_LOG, total)), ir_softmax(g, x, 2, true));
    assert_unchanged(g, DIV(power, ADD(total, NUMBER(1))));
    assert_unchanged(g, DIV(power, ir_reduce(g, power, 1, REDUCE_SUM)));
}

static node *transposed(graph *g, node *x) {
    return ir_move_axis(g, x, x->shape.rank - 1, x->shape.rank - 2);
}

static node *weigh(graph *g, node *scores, node *v) {
    return ir_matmul(g, ir_softmax(g, scores, 1u << (scores->shape.rank - 1), false), v);
}

/* Whether key <= query + offset. */
static node *visible(graph *g, int64_t length, int offset) {
    return ir_binary(g, OP_LESS_EQUAL, ir_iota(g, length),
                     ir_with(g, OP_ADD, ir_unsqueeze(g, ir_iota(g, length), 1), offset));
}

GRAPH_TEST(attention_gathers_its_scales) {
    node *q = INPUT(0, 2, 3, 5, 4), *k = INPUT(1, 2, 3, 7, 4), *v = INPUT(2, 2, 3, 7, 6), *half = NUMBER(0.5);
    node *scores = ADD(INPUT(3, 2, 1, 1, 7), DIV(ir_matmul(g, MUL(q, half), MUL(transposed(g, k), half)), NUMBER(2)));
    assert_graph_text(g, optimised(g, weigh(g, scores, v)),
                      "%0 = input 0 float32 2x3x5x4\n"
                      "%1 = input 1 float32 2x3x7x4\n"
                      "%2 = input 2 float32 2x3x7x6\n"
                      "%3 = input 3 float32 2x1x1x7\n"
                      "%4 = broadcast(%3) float32 2x3x5x7\n"
                      "%5 = attention(%0, %1, %2, %4) scale=0.125 float32 2x3x5x6\n"
                      "return(%5)\n");
    assert_int_equal(count_in_graph(g, optimised(g, weigh(g, MUL(scores, half), v)), "scale=0.0625"), 1);
    assert_unchanged(g, weigh(g, ir_unary(g, OP_TANH, scores), v));
    assert_unchanged(g, ir_matmul(g, ir_softmax(g, scores, 4, false), v));
    node *weights = ir_softmax(g, scores, 8, false);
    assert_unchanged(g, ir_concat(g, (node *[]){ir_matmul(g, weights, v), weights}, 2, 3));
}

GRAPH_TEST(attention_with_channels_first) {
    node *q = INPUT(0, 2, 4, 9), *k = INPUT(1, 2, 4, 9), *v = INPUT(2, 2, 4, 9);
    node *weights = ir_softmax(g, ir_matmul(g, transposed(g, q), k), 4, false);
    assert_int_equal(count_in_graph(g, optimised(g, ir_matmul(g, v, transposed(g, weights))), "attention("), 1);
}

GRAPH_TEST(attention_shares_key_heads) {
    node *q = INPUT(0, 2, 6, 5, 4), *k = INPUT(1, 2, 2, 5, 4);
    node *repeated = ir_reshape(g, ir_broadcast(g, ir_unsqueeze(g, k, 2), SHAPE(2, 2, 3, 5, 4)), q->shape);
    assert_becomes(weigh(g, ir_matmul(g, q, transposed(g, repeated)), repeated),
                   ir_attention(g, q, k, k, false, NULL, &(attention_attributes){1}));
    node *tiled = ir_reshape(g, ir_broadcast(g, ir_unsqueeze(g, k, 1), SHAPE(2, 3, 2, 5, 4)), q->shape);
    assert_ptr_equal(optimised(g, weigh(g, ir_matmul(g, q, transposed(g, tiled)), tiled))->inputs[1], tiled);
}

GRAPH_TEST(attention_takes_a_scale_for_each_head) {
    node *q = INPUT(0, 2, 3, 5, 4), *k = INPUT(1, 2, 3, 7, 4), *scores = ir_matmul(g, q, transposed(g, k));
    node *heads = random_constant(g, 1, INGOT_FLOAT32, SHAPE(3, 1, 1));
    assert_becomes(weigh(g, MUL(scores, heads), k),
                   ir_attention(g, MUL(q, heads), k, k, false, NULL, &(attention_attributes){1}));
    assert_unchanged(g, weigh(g, MUL(scores, random_constant(g, 1, INGOT_FLOAT32, SHAPE(7))), k));
}

GRAPH_TEST(attention_to_one_key_is_its_value) {
    node *q = INPUT(0, 2, 5, 4), *k = INPUT(1, 2, 1, 4), *v = INPUT(2, 2, 1, 6), *weights = INPUT(3, 6, 3);
    node *scores = MUL(ir_matmul(g, q, transposed(g, k)), NUMBER(0.5));
    assert_becomes(ir_matmul(g, weigh(g, scores, v), weights),
                   ir_broadcast(g, ir_matmul(g, v, weights), SHAPE(2, 5, 3)));
    assert_unchanged(g, weigh(g, ADD(scores, INPUT(3, 2, 5, 1)), v));
}

GRAPH_TEST(the_attention_operator_is_simplified_too) {
    node *q = INPUT(0, 1, 4, 9, 4), *k = INPUT(1, 1, 2, 9, 4);
    node *repeated = ir_reshape(g, ir_broadcast(g, ir_unsqueeze(g, k, 2), SHAPE(1, 2, 2, 9, 4)), q->shape);
    node *bias = ir_where(g, visible(g, 9, 0), NUMBER(0), NUMBER(-INFINITY));
    assert_becomes(ir_attention(g, q, repeated, repeated, true, bias, &(attention_attributes){1}),
                   ir_attention(g, q, k, k, false, NULL, &(attention_attributes){1, .causal = true}));
}

GRAPH_TEST(a_large_stored_mask_is_read) {
    enum { LENGTH = 260 };
    bool seen[LENGTH][LENGTH];
    node *x = INPUT(0, LENGTH, 1);
    for (int holed = 0; holed < 2; holed++) {
        for (int query = 0; query < LENGTH; query++)
            for (int key = 0; key < LENGTH; key++)
                seen[query][key] = key <= query;
        seen[200][100] = !holed;
        node *scores = ir_where(g, ir_constant(g, INGOT_BOOL, SHAPE(LENGTH, LENGTH), seen),
                                ir_matmul(g, x, transposed(g, x)), NUMBER(-INFINITY));
        assert_int_equal(count_in_graph(g, optimised(g, weigh(g, scores, x)), "causal"), !holed);
    }
}

GRAPH_TEST(causal_masks_become_a_flag) {
    for (int64_t length = 4; length <= 100; length *= 5) {
        node *x = INPUT(0, 1, 1, length, 4), *scores = ir_matmul(g, x, transposed(g, x)), *seen = visible(g, length, 1);
        node *causal = ir_attention(g, x, x, x, false, NULL, &(attention_attributes){1, true, .causal_offset = 1});
        assert_becomes(weigh(g, ir_where(g, seen, scores, NUMBER(-INFINITY)), x), causal);
        assert_becomes(weigh(g, ADD(scores, ir_where(g, seen, NUMBER(0), NUMBER(-FLT_MAX))), x), causal);
        node *mild = ir_where(g, seen, NUMBER(0), NUMBER(-3));
        node *reversed = ir_where(g, transposed(g, seen), NUMBER(0), NUMBER(-INFINITY));
        node *blind = ir_where(g, visible(g, length, -1), NUMBER(0), NUMBER(-FLT_MAX));
        for (int i = 0; i < 3; i++)
            assert_int_equal(
                optimised(g, weigh(g, ADD(scores, ((node *[]){mild, reversed, blind})[i]), x))->input_count, 4);
    }
}

GRAPH_TEST(a_huge_causal_mask_is_never_computed) {
    node *x = INPUT(0, 1, 1, 1 << 20, 4);
    node *root = weigh(g, ir_where(g, visible(g, 1 << 20, 0), ir_matmul(g, x, transposed(g, x)), NUMBER(-1e9)), x);
    assert_ok(passes_run(g, &root, 1, &IN_FP32));
    assert_ptr_equal(root, ir_attention(g, x, x, x, false, NULL, &(attention_attributes){1, true}));
}

GRAPH_TEST(fully_masked_rows_keep_their_values) {
    node *x = INPUT(0, 1, 2, 9, 4), *scores = ir_matmul(g, x, transposed(g, x));
    node *kept = ir_input(g, 1, INGOT_BOOL, SHAPE(9, 1));
    const double fills[] = {-INFINITY, -FLT_MAX, -1e9, -1e4};
    for (size_t i = 0; i < COUNT_OF(fills); i++) {
        node *masked = ir_where(g, kept, ADD(scores, INPUT(2, 9)), NUMBER(fills[i]));
        assert_true(node_is(optimised(g, weigh(g, masked, x)), PRIMITIVE_ATTENTION));
        optimised(g, weigh(g, ADD(masked, INPUT(3, 9)), x));
        optimised(g, weigh(g, ADD(scores, ir_where(g, kept, NUMBER(0), NUMBER(i == 3 ? -1e30 : fills[i]))), x));
        node *weights = ir_softmax(g, masked, 8, false);
        node *guarded = ir_where(g, ir_unary(g, OP_ISNAN, weights), NUMBER(0), weights);
        assert_int_equal(count_in_graph(g, optimised(g, ir_matmul(g, guarded, x)), "zero_masked"), 1);
    }
    assert_unchanged(g, weigh(g, ir_where(g, kept, scores, NUMBER(-5)), x));
}

GRAPH_TEST(attention_sees_through_casts) {
    node *x = ir_input(g, 0, INGOT_FLOAT16, SHAPE(1, 2, 9, 4)), *wide = ir_cast(g, x, INGOT_FLOAT32);
    node *weights = ir_softmax(g, ir_matmul(g, wide, transposed(g, wide)), 8, false);
    assert_becomes(ir_matmul(g, ir_cast(g, weights, INGOT_FLOAT16), x),
                   ir_attention(g, x, x, x, false, NULL, &(attention_attributes){1}));
    /* Values that were widened are read as they are only if the scores have 16 bits too. */
    assert_becomes(ir_matmul(g, weights, wide),
                   ir_attention(g, wide, wide, wide, false, NULL, &(attention_attributes){1}));
    weights = ir_softmax(g, ir_cast(g, ir_matmul(g, x, transposed(g, x)), INGOT_FLOAT32), 8, false);
    assert_becomes(ir_matmul(g, weights, wide),
                   ir_cast(g, ir_attention(g, x, x, x, false, NULL, &(attention_attributes){1}), INGOT_FLOAT32));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(silu_and_sigmoid),
        cmocka_unit_test(gelu_with_its_half_anywhere),
        cmocka_unit_test(tanh_gelu_in_any_grouping),
        cmocka_unit_test(leaky_relu),
        cmocka_unit_test(norms),
        cmocka_unit_test(clamped_norms),
        cmocka_unit_test(softmax),
        cmocka_unit_test(attention_gathers_its_scales),
        cmocka_unit_test(attention_with_channels_first),
        cmocka_unit_test(attention_shares_key_heads),
        cmocka_unit_test(attention_takes_a_scale_for_each_head),
        cmocka_unit_test(attention_to_one_key_is_its_value),
        cmocka_unit_test(the_attention_operator_is_simplified_too),
        cmocka_unit_test(a_large_stored_mask_is_read),
        cmocka_unit_test(causal_masks_become_a_flag),
        cmocka_unit_test(a_huge_causal_mask_is_never_computed),
        cmocka_unit_test(fully_masked_rows_keep_their_values),
        cmocka_unit_test(attention_sees_through_casts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
