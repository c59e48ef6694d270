/* ingot_check_tactics: small graphs that between them suit every tactic, surveyed on the caller's device. */
#include "engine/engine.h"
#include "ir/build.h"
#include "runtime/report.h"
#include "tune/survey.h"

enum { ROOTS_MAX = 64, STATIC_INPUTS = 9 };

typedef struct probes {
    graph *g;
    int input_count, root_count;
    node *roots[ROOTS_MAX];
} probes;

static node *input(probes *p, dtype type, shape of) {
    return ir_input(p->g, p->input_count++, type, of);
}

/* NCHW to read, and channels-last in memory. */
static node *images(probes *p, int64_t channels, int64_t height, int64_t width) {
    return ir_transpose(p->g, input(p, INGOT_FLOAT16, SHAPE(2, height, width, channels)), (int[]){0, 3, 1, 2});
}

static node *weights(probes *p, dtype type, shape of) {
    int64_t count = shape_elements(&of);
    void *bytes = arena_allocate(&p->g->arena, (size_t)count, (size_t)dtype_size(type));
    if (!bytes)
        return graph_fail_with(p->g, status_out_of_memory());
    for (int64_t i = 0; i < count; i++)
        scalar_store(type, bytes, i, (scalar){.f = (double)(i * i % 251 - 125) / 2048});
    return ir_constant(p->g, type, of, bytes);
}

static void add(probes *p, node *root) {
    p->roots[p->root_count++] = root;
}

static void add_conv(probes *p, node *x, shape filters, int64_t stride, int64_t groups) {
    int64_t pad = filters.dims[2] / 2;
    const conv_attributes how = {{stride, stride}, {1, 1}, {pad, pad}, {pad, pad}, groups};
    node *y = ir_with(p->g, OP_MAX, ir_conv(p->g, x, weights(p, INGOT_FLOAT16, filters), &how), 0);
    add(p, ir_transpose(p->g, y, (int[]){0, 2, 3, 1}));
}

static void add_linear(probes *p, int64_t rows, int64_t depth, int64_t columns) {
    node *y =
        ir_matmul(p->g, input(p, INGOT_FLOAT16, SHAPE(rows, depth)), weights(p, INGOT_FLOAT16, SHAPE(depth, columns)));
    add(p, ir_binary(p->g, OP_ADD, y, weights(p, INGOT_FLOAT16, SHAPE(columns))));
}

static void add_attention(probes *p, shape of, bool eight_bits) {
    node *q = input(p, INGOT_FLOAT16, of), *k = input(p, INGOT_FLOAT16, of), *v = input(p, INGOT_FLOAT16, of);
    add(p, ir_attention(p->g, q, k, v, false, NULL, &(attention_attributes){.scale = 0.25, .eight_bits = eight_bits}));
}

static void add_windows(probes *p) {
    node *x = input(p, INGOT_FLOAT16, SHAPE(1201, 4, 49, 16));
    add(p, ir_attention(p->g, x, x, x, true, weights(p, INGOT_FLOAT32, SHAPE(4, 49, 49)),
                        &(attention_attributes){.scale = 0.25}));
}

static node *layer(probes *p, node *rows, int64_t columns) {
    node *y = ir_matmul(p->g, rows, weights(p, INGOT_FLOAT16, SHAPE(rows->shape.dims[1], columns)));
    return ir_binary(p->g, OP_ADD, y, weights(p, INGOT_FLOAT16, SHAPE(columns)));
}

/* Runs of steps, which one kernel may do together. */
static void add_thin_blocks(probes *p) {
    graph *g = p->g;
    node *x = layer(p, input(p, INGOT_FLOAT16, SHAPE(1001, 96)), 128);
    node *hidden = ir_unary(g, OP_GELU, layer(p, ir_norm(g, x, 1 << 1, true, 1e-5), 96));
    add(p, ir_binary(g, OP_ADD, x, layer(p, hidden, 128)));
    node *pixels = layer(p, ir_norm(g, input(p, INGOT_FLOAT16, SHAPE(2L * 33 * 47, 32)), 1 << 1, true, 1e-5), 96);
    add_conv(p, ir_transpose(g, ir_reshape(g, pixels, SHAPE(2, 33, 47, 96)), (int[]){0, 3, 1, 2}), SHAPE(96, 1, 3, 3),
             1, 96);
}

static void add_narrow_convs(probes *p) {
    const conv_attributes how = {{1, 1}, {1, 1}, {1, 1}, {1, 1}, 1};
    node *x = images(p, 16, 250, 250);
    for (int i = 0; i < 2; i++)
        x = ir_unary(p->g, OP_SILU, ir_conv(p->g, x, weights(p, INGOT_FLOAT16, SHAPE(16, 16, 3, 3)), &how));
    add_conv(p, x, SHAPE(16, 16, 3, 3), 1, 1);
}

static void add_projected_windows(probes *p) {
    graph *g = p->g;
    node *rows = layer(p, ir_norm(g, input(p, INGOT_FLOAT16, SHAPE(11L * 49, 96)), 1 << 1, true, 1e-5), 3 * 64L);
    node *heads = ir_transpose(g, ir_reshape(g, rows, SHAPE(11, 49, 6, 32)), (int[]){0, 2, 1, 3}), *qkv[3];
    for (int64_t i = 0; i < 3; i++)
        qkv[i] = ir_slice_axis(g, heads, 1, 2 * i, 2, 1);
    add(p, ir_attention(g, qkv[0], qkv[1], qkv[2], true, weights(p, INGOT_FLOAT32, SHAPE(2, 49, 49)),
                        &(attention_attributes){.scale = 0.25}));
}

static void add_products(probes *p) {
    add_conv(p, images(p, 64, 250, 250), SHAPE(64, 64, 3, 3), 1, 1);
    add_conv(p, images(p, 128, 33, 47), SHAPE(160, 128, 3, 3), 2, 1);
    add_conv(p, images(p, 96, 33, 47), SHAPE(96, 1, 5, 5), 1, 96);
    add_linear(p, 1001, 320, 640);
    add_linear(p, 13, 1024, 512);
    add_attention(p, SHAPE(1, 8, 1001, 64), false);
    add_attention(p, SHAPE(1, 2, 1001, 128), true);
    add_attention(p, SHAPE(2, 4, 67, 64), false);
    add_attention(p, SHAPE(1, 1, 1001, 512), false);
    add_windows(p);
    add(p, ir_matmul(p->g, input(p, INGOT_FLOAT16, SHAPE(2, 24, 3000)), input(p, INGOT_FLOAT16, SHAPE(2, 3000, 40))));
    add(p, ir_matmul(p->g, input(p, INGOT_FLOAT32, SHAPE(2, 70, 71)), input(p, INGOT_FLOAT32, SHAPE(2, 71, 133))));
}

static void add_others(probes *p) {
    graph *g = p->g;
    node *grouped = ir_reshape(g, images(p, 64, 33, 47), SHAPE(2, 16, 4, 33, 47));
    node *normed = ir_reshape(g, ir_norm(g, grouped, 1 << 2 | 1 << 3 | 1 << 4, true, 1e-5), SHAPE(2, 64, 33, 47));
    add(p, ir_transpose(g, normed, (int[]){0, 2, 3, 1}));
    add(p, ir_unary(g, OP_TANH, images(p, 70, 37, 75)));
    add(p, ir_transpose(g, input(p, INGOT_FLOAT16, SHAPE(70, 96, 9)), (int[]){0, 2, 1}));
    add(p, ir_softmax(g, input(p, INGOT_FLOAT32, SHAPE(301, 320)), 1 << 1, false));
    add(p, ir_reduce(g, input(p, INGOT_FLOAT32, SHAPE(3, 20000)), 1 << 1, REDUCE_MAX));
    add(p, ir_scan(g, input(p, INGOT_FLOAT32, SHAPE(3, 501)), 1, REDUCE_SUM));
    for (int i = 0; i < STATIC_INPUTS; i++)
        add(p, ir_unary(g, OP_EXP, input(p, INGOT_FLOAT32, SHAPE(100 + i))));
}

/* Each head's halves change places after its norm, as in a rotary embedding. */
static void add_rotated_norm(probes *p) {
    graph *g = p->g;
    node *x = ir_norm(g, input(p, INGOT_FLOAT16, SHAPE(301, 3, 64)), 1 << 2, false, 1e-5);
    node *halves[] = {ir_slice_axis(g, x, 2, 32, 32, 1), ir_slice_axis(g, x, 2, 0, 32, 1)};
    add(p, ir_binary(g, OP_SUB, x, ir_concat(g, halves, 2, 2)));
}

/* Large enough for the planner to split the norm, so that both convolutions can take a part of it. */
static void add_normed_convs(probes *p) {
    graph *g = p->g;
    const conv_attributes how = {{1, 1}, {1, 1}, {1, 1}, {1, 1}, 1};
    node *x = ir_conv(g, images(p, 8, 130, 131), weights(p, INGOT_FLOAT16, SHAPE(128, 8, 3, 3)), &how);
    node *normed = ir_norm(g, ir_reshape(g, x, SHAPE(2, 32, 4, 130, 131)), 1 << 2 | 1 << 3 | 1 << 4, true, 1e-5);
    add_conv(p, ir_reshape(g, normed, x->shape), SHAPE(96, 128, 3, 3), 1, 1);
}

static node *floats(probes *p, shape of) {
    return input(p, INGOT_FLOAT32, of);
}

static void add_detection(probes *p) {
    graph *g = p->g;
    add(p, ir_top(g, floats(p, SHAPE(2, 20000)), 1, true, 50));
    node *limits[] = {floats(p, SHAPE(2, 300, 1, 4)), floats(p, SHAPE(2, 3, 300, 1)), ir_float(g, INGOT_FLOAT32, 0.3),
                      ir_float(g, INGOT_FLOAT32, 0), ir_integer(g, INGOT_INT64, 40)};
    add(p, ir_suppress(g, limits, &(suppress_attributes){.background = -1, .most = 40}));
    node *boxes[] = {floats(p, SHAPE(1, 19, 23, 40)), ir_with(g, OP_MUL, floats(p, SHAPE(9, 4)), 20),
                     input(p, INGOT_INT64, SHAPE(9))};
    add(p, ir_roi_align(g, boxes, &(roi_align_attributes){.samples = 2}, 7, 7));
}

static void add_signals(probes *p) {
    graph *g = p->g;
    add(p, ir_random(g, input(p, INGOT_INT64, SHAPE(2)), &(random_attributes){true}, SHAPE(1001)));
    add(p, ir_fourier(g, floats(p, SHAPE(2, 360, 2)), false, 360));
    node *cell[] = {floats(p, SHAPE(5, 3, 2, 96)), weights(p, INGOT_FLOAT32, SHAPE(2, 24, 96)), floats(p, SHAPE(2, 24)),
                    floats(p, SHAPE(2, 3, 24)), floats(p, SHAPE(2, 3, 24))};
    add(p, ir_recurrent(g, cell, COUNT_OF(cell), &(recurrent_attributes){CELL_LSTM}));
    add(p, ir_scatter(g, floats(p, SHAPE(30, 9)), ir_unsqueeze(g, ir_iota(g, 20), 1), floats(p, SHAPE(20, 9)), 0,
                      REDUCE_REPLACE));
}

static void add_low_rank_update(probes *p) {
    node *matrix = input(p, INGOT_FLOAT16, SHAPE(70, 136)), *left = floats(p, SHAPE(70, 21));
    node *right = floats(p, SHAPE(21, 136));
    add(p, ir_low_rank_update(p->g, matrix, left, right, ir_float(p->g, INGOT_FLOAT32, 0.3), matrix->type));
}

/* Small steps on borrowed weights, which go together, and a table of biases that is looked up. */
static void add_borrowed(probes *p) {
    graph *g = p->g;
    node *filters = ir_borrowed_weights(g, p->input_count++, INGOT_FLOAT16, SHAPE(24, 5, 3, 3));
    node *more = ir_borrowed_weights(g, p->input_count++, INGOT_FLOAT16, SHAPE(16, 24, 3, 3));
    const conv_attributes how = {{1, 1}, {1, 1}, {1, 1}, {1, 1}, 1};
    add(p, ir_conv(g, ir_conv(g, images(p, 5, 9, 11), filters, &how), more, &how));
    node *rows = ir_broadcast(g, input(p, INGOT_INT64, SHAPE(200, 1)), SHAPE(200, 12));
    add(p, ir_transpose(g, ir_gather(g, input(p, INGOT_FLOAT16, SHAPE(7, 12)), rows, 0), (int[]){1, 0}));
}

static void add_quantized(probes *p, const target *on) {
    graph *g = p->g;
    node *bytes = ir_cast(g, ir_with(g, OP_MUL, weights(p, INGOT_FLOAT32, SHAPE(96, 80)), 2048), INGOT_INT8);
    node *operands[] = {input(p, INGOT_INT8, SHAPE(37, 96)), bytes, ir_integer(g, INGOT_INT8, 3),
                        ir_integer(g, INGOT_INT8, 0)};
    add(p, ir_quantized_matmul(g, operands, INGOT_FLOAT32));
    node *packed[] = {floats(p, SHAPE(5, 192)), ir_reshape(g, ir_cast(g, bytes, INGOT_UINT8), SHAPE(96 * 80)),
                      weights(p, INGOT_FLOAT32, SHAPE(6, 80)), ir_filled(g, INGOT_FLOAT32, SHAPE(6, 80), 8)};
    if (on->packed_matmuls)
        add(p, ir_packed_matmul(g, packed, &(packed_attributes){INGOT_UINT4, 32, 80, 1}));
    /* No fast kernel multiplies wide integers. */
    add(p, ir_matmul(g, input(p, INGOT_INT32, SHAPE(3, 5)), input(p, INGOT_INT32, SHAPE(5, 7))));
}

static node *codes(probes *p, dtype type, shape of) {
    return ir_saturate(p->g, ir_with(p->g, OP_MUL, weights(p, INGOT_FLOAT32, of), 2048), type);
}

/* What an 8-bit precision makes of a convolution, and of a linear layer after a norm. */
static void add_eight_bits(probes *p, dtype type) {
    graph *g = p->g;
    node *zero = ir_integer(g, type, 0),
         *x = ir_transpose(g, input(p, type, SHAPE(2, 250, 250, 64)), (int[]){0, 3, 1, 2});
    node *sums = ir_quantized_conv(g, (node *[]){x, codes(p, type, SHAPE(64, 64, 3, 3)), zero, zero},
                                   &(conv_attributes){{1, 1}, {1, 1}, {1, 1}, {1, 1}, 1}, INGOT_FLOAT32);
    add(p, ir_transpose(g, ir_saturate(g, ir_with(g, OP_MUL, sums, 0x1p-11), type), (int[]){0, 2, 3, 1}));
    node *rows = ir_quantize_rows(g, ir_norm(g, floats(p, SHAPE(1001, 320)), 1 << 1, true, 1e-5), type);
    sums = ir_quantized_matmul(g, (node *[]){rows, codes(p, type, SHAPE(320, 640)), zero, zero}, INGOT_FLOAT32);
    add(p, ir_binary(g, OP_MUL, sums, ir_row_scales(g, rows)));
}

typedef struct checking {
    runtime *runtime;
    tally *tallies;
} checking;

static status survey(void *user, const preparation *how) {
    const checking *c = user;
    return survey_plan(&c->runtime->chooser, how, c->tallies);
}

static status survey_probes(checking *c) {
    runtime *r = c->runtime;
    probes p = {0};
    executable *e = NULL;
    TRY(graph_create(r->allocator, &p.g));
    p.g->origin = "tactic check";
    add_products(&p);
    add_thin_blocks(&p);
    add_narrow_convs(&p);
    add_projected_windows(&p);
    add_others(&p);
    add_rotated_norm(&p);
    add_normed_convs(&p);
    add_detection(&p);
    add_signals(&p);
    add_low_rank_update(&p);
    add_borrowed(&p);
    add_quantized(&p, &r->device->target);
    for (dtype type = INGOT_DTYPE_NONE; r->device->target.quantizes_in_steps && (int)type < DTYPE_COUNT; type++)
        if (r->device->target.quantized_types & DTYPE_BIT(type) && !dtype_is_unsigned(type))
            add_eight_bits(&p, type);
    status failure = graph_take_status(p.g);
    if (!failure)
        failure = executable_create(&(compilation){r, r->queue, &r->options->reporter, survey, c}, p.g, p.roots,
                                    (size_t)p.root_count, &e);
    executable_destroy(e);
    graph_destroy(p.g);
    return failure;
}

static status check_tactics(runtime *r, text *to) {
    TRY(runtime_open_device(r));
    TRY(runtime_check_runs(r));
    TRY(runtime_start_compiler(r));
    const tactic *const *tactics = r->chooser.tactics;
    size_t count = 0;
    while (tactics[count])
        count++;
    checking c = {r, ARENA_NEW(&r->arena, tally, count)};
    TRY_ALLOC(c.tallies);
    TRY(survey_probes(&c));
    text_print(to, "{\"device\":");
    text_json_string(to, r->device->name);
    text_print(to, ",\"tactics\":[");
    for (size_t i = 0, listed = 0; i < count; i++) {
        if (tactics[i]->makes_calls)
            continue;
        text_print(to, "%s{\"name\":\"%s\",\"checked\":%d,\"failed\":%d,\"failure\":", listed++ ? "," : "",
                   tactics[i]->name, c.tallies[i].checked, c.tallies[i].failed);
        text_json_string(to, c.tallies[i].first_failure);
        text_print(to, "}");
    }
    text_print(to, "]}");
    return NULL;
}

status ingot_check_tactics(const ingot_options *options, char **json) {
    ingot_engine *e;
    text to = {&system_allocator};
    status failure = engine_create(options, false, &e);
    failure = failure ? failure : check_tactics(&e->runtime, &to);
    ingot_engine_destroy(e);
    return report_finish(&to, failure, json);
}
