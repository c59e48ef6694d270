/* The CPU's matrix products, convolutions and attention against the reference. */
#include <math.h>

#include "backends/cpu/onednn.h"
#include "cpu_check.h"
#include "testing.h"

#define WEIGHTS(...) check_weights(c, SHAPE(__VA_ARGS__))

static node *turned(graph *g, node *x) {
    return ir_move_axis(g, x, x->shape.rank - 1, x->shape.rank - 2);
}

CHECK(matrix_products) {
    const int64_t sizes[][3] = {{1, 300, 130}, {7, 1, 5}, {29, 70, 1}, {13, 530, 48}, {301, 19, 77}, {50, 33, 600}};
    for (size_t n = 0; n < COUNT_OF(sizes); n++) {
        const int64_t rows = sizes[n][0], depth = sizes[n][1], columns = sizes[n][2];
        node *product = ir_matmul(g, FLOATS(rows, depth), WEIGHTS(depth, columns));
        check_tactics(c, ir_unary(g, OP_GELU, ir_binary(g, OP_ADD, product, WEIGHTS(columns))), "cpu.gemm");
        check_tactics(c, ir_matmul(g, turned(g, FLOATS(depth, rows)), turned(g, WEIGHTS(columns, depth))), "cpu.gemm");
        check_tactics(c, turned(g, ir_matmul(g, FLOATS(rows, depth), FLOATS(depth, columns))), "cpu.gemm");
    }
}

CHECK(batched_products) {
    check_tactics(c, ir_matmul(g, FLOATS(3, 9, 21), FLOATS(3, 21, 32)), "cpu.gemm");
    check_tactics(c, ir_matmul(g, FLOATS(3, 31, 21), turned(g, FLOATS(3, 70, 21))), "cpu.gemm");
    check_tactics(c, ir_matmul(g, FLOATS(9, 21), WEIGHTS(2, 3, 21, 17)), "cpu.gemm");
    check_tactics(c, ir_matmul(g, WEIGHTS(9, 21), FLOATS(4, 21, 17)), "cpu.gemm");
    node *heads = ir_reshape(g, ir_matmul(g, FLOATS(2, 11, 40), WEIGHTS(40, 120)), SHAPE(2, 11, 5, 24));
    check_tactics(c, ir_cast(g, ir_move_axis(g, heads, 2, 1), INGOT_FLOAT16), "cpu.gemm");
}

typedef struct conv_case {
    shape x, weights;
    int64_t stride, dilation, before, after;
} conv_case;

static node *convolve(cpu_check *c, const conv_case *of, bool constant) {
    conv_attributes how = {.groups = of->x.dims[1] / of->weights.dims[1]};
    for (int axis = 0; axis < of->x.rank - 2; axis++) {
        how.strides[axis] = of->stride;
        how.dilations[axis] = of->dilation;
        how.pads_before[axis] = of->before;
        how.pads_after[axis] = of->after;
    }
    node *weights = constant ? check_weights(c, of->weights) : check_input(c, INGOT_FLOAT32, of->weights);
    return ir_conv(c->g, check_input(c, INGOT_FLOAT32, of->x), weights, &how);
}

static void check_convolutions(cpu_check *c, const conv_case *cases, size_t count, const char *tactic_name) {
    for (size_t n = 0; n < count; n++) {
        node *y = convolve(c, &cases[n], true);
        if (n % 2) /* a channels-last output, with a residual */
            y = ir_move_axis(c->g, y, 1, y->shape.rank - 1);
        check_tactics(c, ir_binary(c->g, OP_ADD, y, check_input(c, INGOT_FLOAT32, y->shape)), tactic_name);
    }
}

CHECK(direct_convolutions) {
    const conv_case cases[] = {{SHAPE(1, 3, 23, 17), SHAPE(20, 3, 7, 7), 2, 1, 3, 3},
                               {SHAPE(2, 37, 9, 11), SHAPE(70, 37, 3, 3), 2, 1, 0, 1},
                               {SHAPE(1, 5, 8, 13), SHAPE(3, 5, 3, 2), 1, 3, 7, 2},
                               {SHAPE(2, 19, 7, 9), SHAPE(33, 19, 1, 1), 1, 1, 0, 0},
                               {SHAPE(2, 19, 7, 9), SHAPE(33, 19, 1, 1), 2, 1, 0, 0},
                               {SHAPE(1, 4, 5, 5), SHAPE(6, 4, 1, 1), 1, 1, 0, 2},
                               {SHAPE(1, 30, 6, 7), SHAPE(51, 10, 3, 3), 1, 1, 1, 1},
                               {SHAPE(2, 6, 150), SHAPE(9, 6, 5), 3, 2, 4, 1},
                               {SHAPE(1, 1, 2, 2), SHAPE(1, 1, 5, 5), 1, 1, 2, 2},
                               {SHAPE(1, 4, 5, 6, 7), SHAPE(18, 4, 2, 3, 3), 2, 1, 1, 1}};
    check_convolutions(c, cases, COUNT_OF(cases), "cpu.gemm");
    check_tactics(c, convolve(c, &cases[6], false), "cpu.gemm");
}

CHECK(winograd_convolutions) {
    const conv_case cases[] = {{SHAPE(1, 16, 29, 43), SHAPE(32, 16, 3, 3), 1, 1, 1, 1},
                               {SHAPE(2, 21, 9, 14), SHAPE(70, 21, 3, 3), 1, 1, 1, 1},
                               {SHAPE(1, 8, 11, 10), SHAPE(3, 8, 3, 3), 1, 1, 0, 0},
                               {SHAPE(3, 9, 1, 2), SHAPE(17, 9, 3, 3), 1, 1, 4, 1},
                               {SHAPE(1, 11, 3, 7, 6), SHAPE(19, 11, 3, 3, 3), 1, 1, 1, 1},
                               /* These two have weights too large to keep transformed. */
                               {SHAPE(1, 200, 5, 6), SHAPE(150, 200, 3, 3), 1, 1, 1, 1},
                               {SHAPE(1, 130, 2, 7, 7), SHAPE(120, 130, 2, 3, 3), 1, 1, 0, 0}};
    check_convolutions(c, cases, COUNT_OF(cases), "cpu.winograd");
}

CHECK(a_pixel_shuffle_is_an_epilogue) {
    node *y = convolve(c, &(conv_case){SHAPE(1, 8, 13, 22), SHAPE(12, 8, 3, 3), 1, 1, 1, 1}, true);
    node *spread = ir_transpose(g, ir_reshape(g, y, SHAPE(3, 2, 2, 13, 22)), (int[]){0, 3, 1, 4, 2});
    node *sum = ir_binary(g, OP_ADD, spread, check_input(c, INGOT_FLOAT32, SHAPE(3, 13, 1, 22, 1)));
    check_tactics(c, sum, "cpu.winograd");
    check_tactics(c, ir_cast(g, sum, INGOT_FLOAT16), "cpu.winograd");
}

CHECK(depthwise_convolutions) {
    const conv_case cases[] = {{SHAPE(2, 37, 9, 23), SHAPE(37, 1, 3, 3), 1, 1, 1, 1},
                               {SHAPE(1, 32, 12, 13), SHAPE(32, 1, 5, 5), 2, 2, 4, 3},
                               {SHAPE(1, 7, 6, 9), SHAPE(21, 1, 3, 3), 1, 1, 5, 1},
                               {SHAPE(1, 40, 6, 9), SHAPE(10, 4, 3, 3), 1, 1, 1, 1},
                               {SHAPE(1, 24, 4, 5, 9), SHAPE(24, 4, 2, 2, 2), 2, 1, 0, 0}};
    check_convolutions(c, cases, COUNT_OF(cases), "cpu.depthwise");
}

CHECK(attention_in_blocks) {
    /* Heads, key heads, queries, keys, head size and value size. */
    const int64_t sizes[][6] = {
        {2, 2, 67, 67, 16, 16}, {4, 2, 1, 201, 24, 7}, {1, 1, 130, 99, 5, 70}, {3, 1, 3, 2, 33, 33}};
    for (size_t n = 0; n < COUNT_OF(sizes); n++) {
        const int64_t *s = sizes[n];
        node *q = ir_move_axis(g, FLOATS(2, s[2], s[0], s[4]), 2, 1);
        node *k = FLOATS(2, s[1], s[3], s[4]), *v = FLOATS(2, s[1], s[3], s[5]);
        node *hidden = ir_where(g, check_input(c, INGOT_BOOL, SHAPE(s[2], s[3])), FLOATS(s[2], s[3]),
                                ir_float(g, INGOT_FLOAT32, -INFINITY));
        node *const biases[] = {NULL, FLOATS(2, 1, 1, s[3]), hidden};
        for (int variant = 0; variant < 9; variant++) {
            attention_attributes how = {0.3, variant / 3 > 0, variant % 2,
                                        .causal_offset = variant / 3 == 2 ? s[3] - s[2] - 70 : 0};
            node *y = ir_attention(g, q, k, v, variant % 3 > 0, biases[variant % 3], &how);
            check_tactics(c, ir_move_axis(g, y, 1, 2), "cpu.attention");
        }
    }
}

CHECK(onednn_in_bands) {
    char version[128];
    if (*onednn_describe(version, sizeof version))
        skip();
    const conv_case cases[] = {{SHAPE(2, 19, 53, 47), SHAPE(21, 19, 3, 3), 1, 1, 1, 1},
                               {SHAPE(1, 3, 91, 75), SHAPE(20, 3, 7, 7), 2, 1, 3, 2},
                               {SHAPE(1, 32, 25, 23), SHAPE(32, 16, 3, 3), 1, 2, 2, 2},
                               {SHAPE(1, 24, 25, 23), SHAPE(24, 1, 3, 3), 1, 1, 1, 1}};
    check_convolutions(c, cases, COUNT_OF(cases), "cpu.onednn");
    check_tactics(c, ir_unary(g, OP_RELU, ir_matmul(g, FLOATS(1301, 37), turned(g, WEIGHTS(45, 37)))), "cpu.onednn");
}

int main(void) {
    const struct CMUnitTest tests[] = {CHECKED(matrix_products),
                                       CHECKED(batched_products),
                                       CHECKED(direct_convolutions),
                                       CHECKED(winograd_convolutions),
                                       CHECKED(a_pixel_shuffle_is_an_epilogue),
                                       CHECKED(depthwise_convolutions),
                                       CHECKED(attention_in_blocks),
                                       CHECKED(onednn_in_bands)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
