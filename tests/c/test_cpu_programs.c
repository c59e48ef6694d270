/* The CPU's maps and row steps against the reference. */
#include <float.h>
#include <math.h>

#include "cpu_check.h"
#include "testing.h"

static const float awkward[] = {0,       -0.0f, 1,        -1,        0.5f, -2.5f,   3.5f,
                                1e-40f,  1e-6f, -87.5f,   88.5f,     -104, 8388609, -1e30f,
                                FLT_MAX, 65520, INFINITY, -INFINITY, NAN,  0.875f,  300};

static void check_operations(cpu_check *c, dtype type, shape of) {
    node *a = check_input(c, type, of), *b = check_input(c, type, of);
    for (elementwise_op op = OP_NEG; op < OP_WHERE; op++) {
        const elementwise_row *row = &elementwise_rows[op];
        if (!(row->traits & (dtype_is_float(type) ? ELEMENTWISE_FLOATS : ELEMENTWISE_INTEGERS)))
            continue;
        if ((type == INGOT_BOOL) != (op == OP_NOT) && !(op >= OP_MIN && op <= OP_XOR))
            continue;
        check_tactics(c, row->arity == 1 ? ir_unary(c->g, op, a) : ir_binary(c->g, op, a, b), "cpu.map");
    }
    check_tactics(c, ir_where(c->g, check_input(c, INGOT_BOOL, of), a, b), "cpu.map");
}

CHECK(every_operation_meets_awkward_values) {
    c->values = awkward;
    c->value_count = COUNT_OF(awkward);
    c->tolerance = 5e-7;
    c->floor = 0.25;
    const dtype types[] = {INGOT_FLOAT32, INGOT_INT64, INGOT_INT32, INGOT_UINT8, INGOT_UINT64, INGOT_BOOL};
    for (size_t n = 0; n < COUNT_OF(types); n++)
        check_operations(c, types[n], SHAPE(COUNT_OF(awkward) * COUNT_OF(awkward)));
}

CHECK(functions_are_good_to_rounding) {
    static float sweep[6000];
    for (int n = 0; n < 6000; n++)
        sweep[n] = (n % 2 ? -80.0f : 80.0f) * powf(0.9975f, (float)n);
    c->values = sweep;
    c->value_count = COUNT_OF(sweep);
    c->tolerance = 3 * FLT_EPSILON;
    node *x = FLOATS(6000);
    const elementwise_op ops[] = {OP_EXP,  OP_LOG,      OP_TANH, OP_ERF,      OP_SIGMOID,
                                  OP_SILU, OP_SOFTPLUS, OP_GELU, OP_GELU_TANH};
    for (size_t n = 0; n < COUNT_OF(ops); n++) {
        c->floor = ops[n] == OP_GELU || ops[n] == OP_GELU_TANH ? 0.25 : 1e-37; /* their definitions cancel */
        check_tactics(c, ir_unary(g, ops[n], x), "cpu.map");
    }
}

CHECK(casts_go_every_way) {
    const dtype types[] = {INGOT_FLOAT32, INGOT_FLOAT16, INGOT_BFLOAT16, INGOT_INT64,  INGOT_INT32,
                           INGOT_UINT16,  INGOT_INT8,    INGOT_UINT8,    INGOT_UINT64, INGOT_BOOL};
    c->values = awkward;
    c->value_count = COUNT_OF(awkward);
    c->floor = 1e-37;
    for (size_t from = 0; from < COUNT_OF(types); from++) {
        node *x = check_input(c, types[from], SHAPE(3, 277));
        for (size_t to = 0; to < COUNT_OF(types); to++) {
            check_tactics(c, ir_cast(g, x, types[to]), "cpu.map");
            check_tactics(c, ir_cast(g, ir_move_axis(g, x, 0, 1), types[to]), "cpu.map");
        }
    }
}

CHECK(views_and_broadcasts) {
    const shape shapes[] = {SHAPE(2, 37, 3, 19), SHAPE(3, 2, 70, 131), SHAPE(1, 2, 1, 3), SHAPE(5, 1, 2, 2500)};
    const int orders[][4] = {{0, 1, 2, 3}, {0, 2, 3, 1}, {3, 2, 1, 0}, {1, 0, 3, 2}};
    for (size_t n = 0; n < COUNT_OF(shapes) * COUNT_OF(orders); n++) {
        node *x = ir_transpose(g, check_input(c, INGOT_FLOAT32, shapes[n / 4]), orders[n % 4]);
        const int64_t *dims = x->shape.dims;
        node *scaled = ir_binary(g, OP_MUL, x, ir_unary(g, OP_EXP, FLOATS(dims[1], 1, 1)));
        node *reversed = ir_slice_axis(g, FLOATS(dims[3]), 0, dims[3] - 1, dims[3], -1);
        check_tactics(c, ir_binary(g, OP_ADD, scaled, reversed), "cpu.map");
    }
    check_tactics(c, ir_broadcast(g, FLOATS(1), SHAPE(9, 3000)), "cpu.map");
    check_tactics(c, ir_unary(g, OP_TANH, FLOATS(1)), "cpu.map");
}

CHECK(pads_joins_and_gathers) {
    const dtype types[] = {INGOT_FLOAT32, INGOT_FLOAT16, INGOT_INT32};
    for (size_t n = 0; n < COUNT_OF(types); n++) {
        node *x = check_input(c, types[n], SHAPE(5, 67, 45)), *fill = ir_float(g, types[n], 3);
        for (int axis = 0; axis < 3; axis++) {
            int64_t before[RANK_MAX] = {0}, after[RANK_MAX] = {0, 0, axis};
            before[axis] = 19;
            check_tactics(c, ir_unary(g, OP_NEG, ir_pad(g, x, fill, before, after)), "cpu.map");
            check_tactics(c, ir_unary(g, OP_NEG, ir_concat(g, (node *[]){x, ir_unary(g, OP_ABS, x)}, 2, axis)),
                          "cpu.map");
            check_tactics(c, ir_take(g, x, check_input(c, INGOT_INT64, SHAPE(23)), axis), "cpu.map");
            check_tactics(c, ir_gather(g, x, check_input(c, INGOT_INT32, x->shape), axis), "cpu.map");
        }
    }
    check_tactics(c, ir_binary(g, OP_ADD, ir_iota(g, 700), check_input(c, INGOT_INT64, SHAPE(3, 1))), "cpu.map");
}

static node *framed(graph *g, node *x) {
    return ir_pad(g, x, ir_float(g, INGOT_FLOAT32, 3), (int64_t[]){1, 2, 1}, (int64_t[]){0, 1, 3});
}

CHECK(copies_go_box_by_box) {
    const shape shapes[] = {SHAPE(5, 67, 45), SHAPE(5, 5, 4500), SHAPE(5, 1500, 17)};
    for (size_t n = 0; n < COUNT_OF(shapes); n++) {
        node *x = check_input(c, INGOT_FLOAT32, shapes[n]), *y = check_input(c, INGOT_FLOAT32, shapes[n]);
        for (int axis = 0; axis < 3; axis++)
            check_tactics(c, ir_concat(g, (node *[]){framed(g, x), framed(g, y)}, 2, axis), "cpu.copy");
        check_tactics(c, ir_take(g, x, check_input(c, INGOT_INT64, SHAPE(23)), 0), "cpu.copy");
        check_tactics(c, ir_take(g, x, check_input(c, INGOT_INT32, SHAPE(23)), 1), "cpu.copy");
    }
    check_tactics(c, ir_concat(g, (node *[]){FLOATS(9001), FLOATS(7)}, 2, 0), "cpu.copy");
}

/* Each result is just large enough to be streamed. */
/* Only x86-64 has stores that go past the caches. Without them a transpose is left to the evaluator. */
#ifdef __x86_64__
#define LARGE_TRANSPOSE_TACTIC "cpu.copy"
#else
#define LARGE_TRANSPOSE_TACTIC "cpu.map"
#endif

CHECK(large_results_are_streamed) {
    check_tactics(c, framed(g, FLOATS(300, 58, 55)), "cpu.copy");
    check_tactics(c, ir_concat(g, (node *[]){FLOATS(1601, 131), FLOATS(1601, 530)}, 2, 1), "cpu.copy");
    check_tactics(c, ir_take(g, FLOATS(5, 771), check_input(c, INGOT_INT64, SHAPE(1401)), 0), "cpu.copy");
    check_tactics(c, ir_broadcast(g, FLOATS(1101, 1, 251, 1), SHAPE(1101, 2, 251, 2)), "cpu.copy");
    check_tactics(c, ir_move_axis(g, FLOATS(701, 2, 777), 1, 2), LARGE_TRANSPOSE_TACTIC);
    check_tactics(c, ir_move_axis(g, FLOATS(3, 33, 10701), 1, 2), LARGE_TRANSPOSE_TACTIC);
    check_tactics(c, ir_move_axis(g, FLOATS(2, 464, 1131), 1, 2), LARGE_TRANSPOSE_TACTIC);
    node *x = FLOATS(1401, 771);
    check_tactics(c, ir_binary(g, OP_ADD, ir_binary(g, OP_MUL, x, FLOATS(771)), x), "cpu.map");
    check_tactics(c, ir_norm(g, x, 2, true, 1e-5), "cpu.row");
}

CHECK(many_values_stay_alive) {
    node *x = FLOATS(7, 333), *terms[40], *sum = x;
    for (int n = 0; n < 40; n++)
        terms[n] = ir_with(g, OP_ADD, n ? terms[n - 1] : x, 0.125);
    for (int n = 39; n >= 0; n--)
        sum = ir_binary(g, OP_SUB, terms[n], sum);
    check_tactics(c, sum, "cpu.map");
}

static void check_rows(cpu_check *c, node *x, axis_set axes) {
    graph *g = c->g;
    node *gain = check_input(c, INGOT_FLOAT32, SHAPE(x->shape.dims[x->shape.rank - 1]));
    check_tactics(c, ir_binary(g, OP_MUL, ir_norm(g, x, axes, true, 1e-5), gain), "cpu.row");
    check_tactics(c, ir_norm(g, x, axes, false, 1e-5), "cpu.row");
    check_tactics(c, ir_softmax(g, ir_binary(g, OP_ADD, x, gain), axes, false), "cpu.row");
    check_tactics(c, ir_softmax(g, x, axes, true), "cpu.row");
    for (reduce_kind kind = REDUCE_SUM; kind <= (axes & (axes - 1) ? REDUCE_MIN : REDUCE_ARGMIN); kind++) {
        node *operand = kind == REDUCE_PRODUCT ? ir_with(g, OP_ADD, ir_with(g, OP_MUL, x, 0.01), 1) : x;
        check_tactics(c, ir_unary(g, OP_NEG, ir_reduce(g, operand, axes, kind)), "cpu.row");
    }
}

CHECK(rows_lie_every_way) {
    node *x = FLOATS(3, 35, 5, 18);
    for (axis_set axes = 1; axes < 16; axes++)
        check_rows(c, x, axes);
    check_rows(c, FLOATS(5, 2100), 1);
    check_rows(c, FLOATS(1500, 3), 2);
    check_rows(c, FLOATS(4, 3, 50), 5);
    check_tactics(c, ir_reduce(g, check_input(c, INGOT_BOOL, SHAPE(70, 4)), 2, REDUCE_MIN), "cpu.row");
}

CHECK(plain_softmax_takes_any_length) {
    for (int64_t length = 2; length < 9000; length *= 2) {
        check_tactics(c, ir_softmax(g, FLOATS(9, length), 2, false), "cpu.softmax");
        check_tactics(c, ir_softmax(g, ir_slice_axis(g, FLOATS(9, length + 4), 1, 2, length + 1, 1), 2, false),
                      "cpu.softmax");
    }
}

CHECK(pairs_are_interleaved) {
    for (int64_t length = 15; length < 50; length++) {
        check_tactics(c, ir_unary(g, OP_NEG, ir_move_axis(g, FLOATS(2, length), 0, 1)), "cpu.map");
        check_tactics(c, ir_broadcast(g, FLOATS(length, 1), SHAPE(length, 2)), "cpu.map");
    }
}

CHECK(few_long_rows_are_split) {
    check_rows(c, FLOATS(25013), 1);
    check_rows(c, FLOATS(701, 37), 1);
    check_rows(c, FLOATS(901, 7, 4), 5);
}

CHECK(rows_meet_awkward_values) {
    static const float masked[] = {-INFINITY, -INFINITY, 3, 3, -INFINITY, -FLT_MAX, -INFINITY};
    static const float broken[] = {1, NAN, 2, -1, INFINITY, 4, 0, 1, 2, 3, 5, 1, 0};
    static const float offset[] = {10000.25f, 10000.5f, 9999.75f, 10000.001f, 10001};
    const float *const sets[] = {masked, broken, offset};
    const size_t counts[] = {COUNT_OF(masked), COUNT_OF(broken), COUNT_OF(offset)};
    for (size_t n = 0; n < COUNT_OF(sets); n++) {
        c->values = sets[n];
        c->value_count = counts[n];
        check_tactics(c, ir_softmax(g, FLOATS(2, 42, 39), 4, false), "cpu.softmax");
        for (axis_set axes = 1; axes < 8; axes *= 2) {
            node *x = FLOATS(2, 42, 39);
            check_tactics(c, ir_softmax(g, x, axes, false), "cpu.row");
            check_tactics(c, ir_norm(g, x, axes, true, 1e-5), "cpu.row");
            for (reduce_kind kind = REDUCE_MAX; kind <= REDUCE_ARGMIN; kind++)
                check_tactics(c, ir_reduce(g, x, axes, kind), "cpu.row");
        }
    }
}

static void check_pool(cpu_check *c, int first, int64_t step, int64_t dilation, int64_t pad) {
    const reduce_kind kinds[] = {REDUCE_MAX, REDUCE_MAX, REDUCE_MIN, REDUCE_SUM, REDUCE_MEAN};
    const float fills[] = {-INFINITY, 0.5f, INFINITY, 0, 0};
    int64_t before[RANK_MAX] = {0}, after[RANK_MAX] = {0};
    before[first] = after[first + 1] = pad;
    before[first + 1] = 2 * pad;
    for (size_t n = 0; n < COUNT_OF(kinds); n++) {
        node *x = ir_pad(c->g, FLOATS(2, 21, 9, 53), ir_float(c->g, INGOT_FLOAT32, fills[n]), before, after);
        node *windows = ir_window(c->g, ir_window(c->g, x, first, 3, step, dilation), first + 1, 3, step, dilation);
        check_tactics(c, ir_reduce(c->g, windows, 3u << 4, kinds[n]), "cpu.row");
    }
}

CHECK(pooling_windows) {
    for (int first = 1; first <= 2; first++)
        for (int64_t step = 1; step <= 3; step++)
            for (int64_t pad = 0; pad <= 2; pad++)
                check_pool(c, first, step, 1 + pad / 2, pad);
    static const float rare_nan[101] = {1, NAN, 2, -1, INFINITY, 4};
    c->values = rare_nan;
    c->value_count = COUNT_OF(rare_nan);
    check_pool(c, 2, 2, 1, 1);
}

CHECK(sums_of_int64_are_exact_and_wrap) {
    node *large =
        ir_binary(g, OP_MUL, check_input(c, INGOT_INT64, SHAPE(40, 3, 700)), ir_integer(g, INGOT_INT64, INT64_MAX / 3));
    for (axis_set axes = 1; axes < 8; axes++)
        check_tactics(c, ir_reduce(g, large, axes, REDUCE_SUM), "cpu.row");
}

CHECK(int64_is_added_and_chosen_as_vectors) {
    node *a = check_input(c, INGOT_INT64, SHAPE(5, 77)), *row = check_input(c, INGOT_INT64, SHAPE(77));
    node *large = ir_binary(g, OP_MUL, check_input(c, INGOT_INT64, SHAPE(5, 1)), ir_integer(g, INGOT_INT64, INT64_MAX));
    node *sum = ir_binary(g, OP_SUB, large, ir_binary(g, OP_ADD, a, row));
    check_tactics(c, sum, "cpu.map");
    check_tactics(c, ir_where(g, check_input(c, INGOT_BOOL, SHAPE(5, 77)), sum, large), "cpu.map");
    check_tactics(c, ir_where(g, check_input(c, INGOT_BOOL, SHAPE(5, 1)), a, row), "cpu.map");
}

/* Columns that lie close together are permuted, and long rows are read where they lie. */
CHECK(gathers_are_computed_on) {
    for (int64_t columns = 5; columns < 1500; columns *= 2) {
        node *x = FLOATS(23, columns);
        for (int axis = 0; axis < 2; axis++) {
            node *picked = ir_take(g, x, check_input(c, INGOT_INT64, SHAPE(45)), axis);
            check_tactics(c, ir_unary(g, OP_NEG, picked), "cpu.map");
        }
    }
}

CHECK(floats_that_all_fit_are_truncated) {
    node *x = ir_with(g, OP_MUL, ir_unary(g, OP_FLOOR, FLOATS(5, 277)), 1000.5);
    check_tactics(c, ir_cast(g, x, INGOT_INT32), "cpu.map");
    check_tactics(c, ir_unary(g, OP_NEG, ir_cast(g, x, INGOT_INT64)), "cpu.map");
}

int main(void) {
    const struct CMUnitTest tests[] = {CHECKED(every_operation_meets_awkward_values),
                                       CHECKED(functions_are_good_to_rounding),
                                       CHECKED(casts_go_every_way),
                                       CHECKED(views_and_broadcasts),
                                       CHECKED(pads_joins_and_gathers),
                                       CHECKED(copies_go_box_by_box),
                                       CHECKED(large_results_are_streamed),
                                       CHECKED(many_values_stay_alive),
                                       CHECKED(rows_lie_every_way),
                                       CHECKED(plain_softmax_takes_any_length),
                                       CHECKED(pairs_are_interleaved),
                                       CHECKED(few_long_rows_are_split),
                                       CHECKED(rows_meet_awkward_values),
                                       CHECKED(pooling_windows),
                                       CHECKED(sums_of_int64_are_exact_and_wrap),
                                       CHECKED(int64_is_added_and_chosen_as_vectors),
                                       CHECKED(gathers_are_computed_on),
                                       CHECKED(floats_that_all_fit_are_truncated)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
