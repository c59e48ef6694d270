/* 3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
 *
 * A task takes a block of 4x4 output tiles: it transforms their inputs, multiplies at each of the 36 points, transforms
 * back and runs the epilogue, all in its own scratch. A kernel with depth treats its planes as more channels.
 *
 * Transformed weights are four times the size. Small ones are kept so; large ones stay as plain panels, and each task
 * transforms them on their way into the cache. A two-pass launch ("staged" in its config) transforms all the inputs
 * first, so that tasks can split the filters too: that suits small images with many channels. */
#include "backends/cpu/convolution.h"
#include "backends/cpu/evaluator.h"
#include "backends/cpu/panels.h"

#define KEPT_WEIGHT_BYTES_MAX (4 << 20)
#define TWO_PASS_BYTES_MAX (16 << 20)
/* Borrowed weights are transformed whole in each run only for this many tiles. */
#define KEEPING_TILES_MIN 256
/* Channels of weights that are transformed at a time. */
#define STRETCH_CHANNELS 128

typedef struct winograd_launch {
    launch base;
    const evaluator *epilogue;
    convolution geometry;
    panels weights;
    packed_operand packed;
    bool keeps_weights, two_pass;
    int64_t depth; /* the channels of all the kernel's planes */
    int64_t tiles_down, tiles_across, tiles, block_tiles, blocks;
    int64_t bundles, bundle_panels, bundle_width; /* narrow panels are transformed back several at a time */
    /* Inputs are [point][tile][depth], and sums [point][tile][bundle width]. */
    int64_t tile_stride, input_point_stride, sum_point_stride, weight_point_stride;
    int64_t pixels_at, weights_at, inputs_at, scratch_floats; /* a worker's scratch starts with the sums */
} winograd_launch;

typedef struct winograd_job {
    const winograd_launch *launch;
    const invocation *call;
} winograd_job;

static bool accepts(const preparation *how, const step *s) {
    if (!product_accepts(s, PRIMITIVE_CONV) || !has_weights(how, s))
        return false;
    const convolution c = convolution_of(s);
    bool suits = c.groups == 1 && c.channels >= 8;
    for (int n = HEIGHT; n <= WIDTH; n++)
        suits &= c.kernel[n] == 3 && c.strides[n] == 1 && c.dilations[n] == 1;
    return suits;
}

static winograd_launch measure(const preparation *how, const step *s) {
    winograd_launch l = {.geometry = convolution_of(s), .weights = panels_of(cpu_of(how)->kernels, s, false)};
    const convolution *c = &l.geometry;
    l.depth = c->kernel[DEPTH] * c->channels;
    l.tile_stride = round_up(l.depth + (c->kernel[DEPTH] > 1 ? LANES_MAX : 0), LANES_MAX);
    l.bundle_panels = even_part(l.weights.count, PANEL_COLUMNS_MAX / l.weights.width, 1);
    l.bundle_width = l.bundle_panels * l.weights.width;
    l.bundles = ceil_div(l.weights.count, l.bundle_panels);
    l.tiles_down = ceil_div(c->output[HEIGHT], WINOGRAD_OUTPUT);
    l.tiles_across = ceil_div(c->output[WIDTH], WINOGRAD_OUTPUT);
    l.tiles = c->batch * c->output[DEPTH] * l.tiles_down * l.tiles_across;
    l.keeps_weights = 4 * panels_floats(&l.weights) * (int64_t)sizeof(float) <= KEPT_WEIGHT_BYTES_MAX &&
                      (!s->borrows_weights || l.tiles >= KEEPING_TILES_MIN);
    return l;
}

static bool suits_two_passes(const winograd_launch *l) {
    return l->bundles > 1 && l->tiles * l->tile_stride <= TWO_PASS_BYTES_MAX / WINOGRAD_POINTS / 4;
}

static void propose(const preparation *how, const step *s, candidates *out) {
    if (!accepts(how, s))
        return;
    const winograd_launch l = measure(how, s);
    if (l.tiles < 4)
        return;
    const int likeliest = l.keeps_weights ? 24 : 48;
    if (suits_two_passes(&l) && l.tiles < likeliest * cpu_of(how)->threads)
        candidates_add(out, "tiles=64 staged");
    candidates_add(out, "tiles=%d", likeliest);
    candidates_add(out, "tiles=%d", likeliest / 2);
    candidates_add(out, "tiles=%d", likeliest * 3 / 2);
}

typedef struct transforming {
    const panels *weights;
    const float *from;
    float *to;
} transforming;

/* Into [panel][point][depth][width]. */
static void transform_panel(void *user, int64_t panel, UNUSED int worker) {
    const transforming *job = user;
    const panels *p = job->weights;
    const int64_t depth = p->depth / 9, point_stride = depth * p->width;
    float taps[9][PANEL_COLUMNS_MAX], *to = job->to + panel * WINOGRAD_POINTS * point_stride;
    for (int64_t k = 0; k < depth; k++) {
        for (int tap = 0; tap < 9; tap++)
            panels_pack_rows(p, job->from, panel, k / p->channels * 9 + tap, k % p->channels, 1, taps[tap]);
        for (int row = 0; row < WINOGRAD_INPUT; row++)
            p->kernels->winograd_weights((float *)taps, PANEL_COLUMNS_MAX, p->width, row,
                                         to + row * WINOGRAD_INPUT * point_stride + k * p->width, point_stride);
    }
}

static void transform_weights(const panels *p, thread_pool *pool, const float *from, float *to) {
    thread_pool_run(pool, p->count, transform_panel, &(transforming){p, from, to});
}

static int64_t input_floats(const winograd_launch *l) {
    return WINOGRAD_POINTS * l->input_point_stride;
}

static void lay_out(winograd_launch *l, int64_t tiles, int64_t threads) {
    l->blocks = ceil_div(l->tiles, tiles);
    const int64_t sharing = l->two_pass ? ceil_div(threads, l->bundles) : threads;
    if (l->blocks < 8 * sharing)
        l->blocks = round_up(l->blocks, sharing);
    l->block_tiles = ceil_div(l->tiles, l->blocks);
    l->blocks = ceil_div(l->tiles, l->block_tiles);
    l->input_point_stride = odd_lines(l->block_tiles * l->tile_stride);
    l->sum_point_stride = odd_lines(l->block_tiles * l->bundle_width);
    const bool overlays = l->keeps_weights && l->bundles == 1;
    if (overlays) /* each point's sums replace the inputs of the point before, which are still in the nearest cache */
        l->input_point_stride = l->sum_point_stride = max_i64(l->input_point_stride, l->sum_point_stride);
    l->weight_point_stride = odd_lines(STRETCH_CHANNELS * l->weights.width);
    l->pixels_at = (WINOGRAD_POINTS + overlays) * l->sum_point_stride;
    l->weights_at = l->pixels_at + WINOGRAD_OUTPUT * WINOGRAD_OUTPUT * l->block_tiles * l->bundle_width;
    l->inputs_at = l->weights_at + (l->keeps_weights ? 0 : WINOGRAD_INPUT * l->weight_point_stride);
    l->scratch_floats = l->inputs_at + (l->two_pass || overlays ? 0 : input_floats(l));
    l->inputs_at = overlays ? l->sum_point_stride : l->inputs_at;
    l->base.workspace_bytes =
        (threads * l->scratch_floats + (l->two_pass ? l->blocks * input_floats(l) : 0)) * (int64_t)sizeof(float);
}

static status prepare(const preparation *how, const step *s, const char *config, launch **out) {
    const int64_t tiles = config_number(config, "tiles", 512, 0);
    if (!accepts(how, s) || !tiles)
        return cpu_refusal(config);
    winograd_launch *l = ARENA_NEW(how->arena, winograd_launch, 1);
    TRY_ALLOC(l);
    *l = measure(how, s);
    l->two_pass = config_find(config, "staged") && suits_two_passes(l);
    lay_out(l, tiles, cpu_of(how)->threads);
    TRY(evaluator_create_epilogue(how, s, 1, &l->epilogue));
    const panels *p = &l->weights;
    TRY(l->keeps_weights
            ? packed_operand_prepare(how, p, "winograd", transform_weights, 4 * panels_floats(p), &l->base, &l->packed)
            : packed_operand_prepare(how, p, "panels", panels_pack, panels_floats(p), &l->base, &l->packed));
    *out = &l->base;
    return NULL;
}

/* Adjacent tiles of one row, from output pixel (plane, y, x). Planes count through the whole batch. */
typedef struct tile_run {
    int64_t plane, y, x, count;
} tile_run;

static tile_run run_at(const winograd_launch *l, int64_t tile, int64_t most) {
    const int64_t line = tile / l->tiles_across, across = tile % l->tiles_across;
    return (tile_run){line / l->tiles_down, line % l->tiles_down * WINOGRAD_OUTPUT, across * WINOGRAD_OUTPUT,
                      min_i64(most, l->tiles_across - across)};
}

static winograd_patch first_patch(const winograd_job *job, const tile_run *run, int64_t kernel_plane) {
    const winograd_launch *l = job->launch;
    const convolution *c = &l->geometry;
    const int64_t z =
        run->plane % c->output[DEPTH] * c->strides[DEPTH] - c->pads[DEPTH] + kernel_plane * c->dilations[DEPTH];
    const int64_t y = run->y - c->pads[HEIGHT], x = run->x - c->pads[WIDTH];
    return (winograd_patch){view_floats(&l->base.step->operands[0], job->call->buffers),
                            run->plane / c->output[DEPTH] * c->x_batch_stride + z * c->x_strides[DEPTH] +
                                y * c->x_strides[HEIGHT] + x * c->x_strides[WIDTH],
                            {c->x_strides[HEIGHT], c->x_strides[WIDTH]},
                            {-y, -x},
                            {z >= 0 && z < c->input[DEPTH] ? c->input[HEIGHT] - y : 0, c->input[WIDTH] - x},
                            c->channels};
}

static void transform_run(const winograd_job *job, const tile_run *run, int64_t kernel_plane, float *to) {
    const winograd_launch *l = job->launch;
    winograd_patch patch = first_patch(job, run, kernel_plane);
    for (int64_t n = 0; n < run->count; n++) {
        l->weights.kernels->winograd_input(&patch, to + n * l->tile_stride, l->input_point_stride);
        patch.offset += WINOGRAD_OUTPUT * patch.strides[1];
        patch.first[1] -= WINOGRAD_OUTPUT;
        patch.end[1] -= WINOGRAD_OUTPUT;
    }
}

/* Tiles [first, end) of a block. */
static void transform_inputs(const winograd_job *job, int64_t number, int64_t first, int64_t end, float *inputs) {
    const winograd_launch *l = job->launch;
    while (first < end) {
        const tile_run run = run_at(l, number * l->block_tiles + first, end - first);
        for (int64_t plane = 0; plane < l->geometry.kernel[DEPTH]; plane++)
            transform_run(job, &run, plane, inputs + first * l->tile_stride + plane * l->geometry.channels);
        first += run.count;
    }
}

static int64_t bundle_end(const winograd_launch *l, int64_t bundle) {
    return min_i64((bundle + 1) * l->bundle_panels, l->weights.count);
}

static void multiply_kept(const winograd_launch *l, const multiplication *whole, int64_t bundle) {
    const panels *p = &l->weights;
    const int64_t point_floats = l->depth * p->width, first = bundle * l->bundle_panels;
    multiplication m = *whole;
    m.depth = l->depth;
    for (int point = 0; point < WINOGRAD_POINTS; point++, m.a += l->input_point_stride) {
        for (int64_t panel = first; panel < bundle_end(l, bundle); panel++) {
            m.b = l->packed.data + (panel * WINOGRAD_POINTS + point) * point_floats;
            m.c = whole->c + point * l->sum_point_stride + (panel - first) * p->width;
            m.vectors = panel_vectors(p, panel);
            m.next = (lookahead){m.b + point_floats, point_floats * (int64_t)sizeof(float)};
            p->kernels->multiply(&m);
        }
    }
}

static void multiply_transforming(const winograd_launch *l, const multiplication *whole, int64_t panel,
                                  float *weights) {
    const panels *p = &l->weights;
    const int64_t tap_stride = p->channels * p->width;
    multiplication m = *whole;
    m.vectors = panel_vectors(p, panel);
    for (int64_t k = 0; k < l->depth; k += m.depth, m.accumulates = true) {
        const int64_t channel = k % p->channels;
        const float *taps = l->packed.data + (panel * p->depth + 9 * (k - channel) + channel) * p->width;
        m.depth = min_i64(STRETCH_CHANNELS, p->channels - channel);
        const int64_t floats = m.depth * p->width;
        const float *next = taps + floats + (channel + m.depth == p->channels ? 8 * tap_stride : 0);
        const bool is_last = panel + 1 == p->count && k + m.depth == l->depth;
        for (int point = 0; point < WINOGRAD_POINTS; point++) {
            if (point % WINOGRAD_INPUT == 0)
                p->kernels->winograd_weights(taps, tap_stride, floats, point / WINOGRAD_INPUT, weights,
                                             l->weight_point_stride);
            m.a = whole->a + point * l->input_point_stride + k;
            m.b = weights + point % WINOGRAD_INPUT * l->weight_point_stride;
            m.c = whole->c + point * l->sum_point_stride + panel % l->bundle_panels * p->width;
            if (!is_last && floats <= tap_stride / 2) /* a quarter of one tap at each point */
                m.next = (lookahead){next + point / 4 * tap_stride + point % 4 * floats / 4, floats};
            p->kernels->multiply(&m);
        }
    }
}

static int64_t bundle_columns(const winograd_launch *l, int64_t bundle) {
    return min_i64(l->bundle_width, l->weights.columns - bundle * l->bundle_width);
}

/* One row of a run's pixels, in the epilogue's terms. */
static region line_of(const winograd_launch *l, const tile_run *run, int64_t y, int64_t bundle) {
    const int64_t *output = l->geometry.output;
    return (region){(run->plane * output[HEIGHT] + run->y + y) * output[WIDTH] + run->x,
                    min_i64(run->count * WINOGRAD_OUTPUT, output[WIDTH] - run->x), bundle * l->bundle_width,
                    bundle_columns(l, bundle)};
}

static void finish_tiles(const winograd_job *job, int64_t first, int64_t count, int64_t bundle, float *scratch) {
    const winograd_launch *l = job->launch;
    const convolution *c = &l->geometry;
    const panels *p = &l->weights;
    const int vectors = (int)ceil_div(bundle_columns(l, bundle), p->kernels->lanes);
    const int64_t width = (int64_t)vectors * p->kernels->lanes;
    const int64_t most = max_i64(1, TASK_POINTS / (WINOGRAD_OUTPUT * WINOGRAD_OUTPUT * width));
    float *pixels = scratch + l->pixels_at;
    for (int64_t done = 0; done < count;) {
        const tile_run run = run_at(l, first + done, min_i64(most, count - done));
        const int64_t line = run.count * WINOGRAD_OUTPUT * width;
        for (int64_t n = 0; n < run.count; n++)
            p->kernels->winograd_output(scratch + (done + n) * l->bundle_width, l->sum_point_stride, vectors,
                                        pixels + n * WINOGRAD_OUTPUT * width, line);
        for (int64_t y = 0; y < WINOGRAD_OUTPUT && run.y + y < c->output[HEIGHT]; y++) {
            const region where = line_of(l, &run, y, bundle);
            evaluator_finish(l->epilogue, job->call, pixels + y * line, width, &where);
        }
        done += run.count;
    }
}

static int64_t tiles_in(const winograd_launch *l, int64_t number) {
    return min_i64(l->block_tiles, l->tiles - number * l->block_tiles);
}

static void list_outputs(const winograd_job *job, int64_t number, int64_t bundle, prefetch_list *list) {
    const winograd_launch *l = job->launch;
    for (int64_t done = 0, count = tiles_in(l, number); done < count && list->count < PREFETCH_RANGES_MAX;) {
        const tile_run run = run_at(l, number * l->block_tiles + done, count - done);
        for (int64_t y = 0; y < WINOGRAD_OUTPUT && run.y + y < l->geometry.output[HEIGHT]; y++) {
            const region where = line_of(l, &run, y, bundle);
            evaluator_list_prefetches(l->epilogue, job->call, &where, list);
        }
        done += run.count;
    }
}

static void list_inputs(const winograd_job *job, int64_t number, prefetch_list *list) {
    const winograd_launch *l = job->launch;
    for (int64_t done = 0, count = tiles_in(l, number); done < count && list->count < PREFETCH_RANGES_MAX;) {
        const tile_run run = run_at(l, number * l->block_tiles + done, count - done);
        const winograd_patch patch = first_patch(job, &run, l->geometry.kernel[DEPTH] - 1);
        for (int64_t y = max_i64(0, patch.first[0]); y < min_i64(WINOGRAD_INPUT, patch.end[0]); y++)
            prefetch_add(list, patch.image, sizeof(float), patch.offset + y * patch.strides[0], patch.strides[1],
                         run.count * WINOGRAD_OUTPUT + 2, patch.channels);
        done += run.count;
    }
}

static void convolve_bundle(const winograd_job *job, int64_t number, int64_t bundle, const float *inputs,
                            float *scratch) {
    const winograd_launch *l = job->launch;
    prefetch_list list;
    prefetch_clear(&list);
    if (!l->two_pass && bundle + 1 == l->bundles)
        list_inputs(job, number + 1, &list);
    list_outputs(job, number, bundle, &list);
    prefetch_spread(&list, WINOGRAD_POINTS * l->bundle_panels * ceil_div(tiles_in(l, number), TILE_ROWS_MAX) *
                               (l->keeps_weights ? 1 : ceil_div(l->depth, STRETCH_CHANNELS)));
    const panels *p = &l->weights;
    const multiplication m = {
        inputs, NULL, scratch, l->tile_stride, 1, p->width, l->bundle_width, tiles_in(l, number), .prefetches = &list};
    if (l->keeps_weights)
        multiply_kept(l, &m, bundle);
    else
        for (int64_t panel = bundle * l->bundle_panels; panel < bundle_end(l, bundle); panel++)
            multiply_transforming(l, &m, panel, scratch + l->weights_at);
    finish_tiles(job, number * l->block_tiles, m.rows, bundle, scratch);
}

static float *scratch_of(const winograd_job *job, int worker) {
    return workspace_floats(&job->launch->base, job->call) + worker * job->launch->scratch_floats;
}

static void run_block(void *user, int64_t number, int worker) {
    const winograd_job *job = user;
    const winograd_launch *l = job->launch;
    float *scratch = scratch_of(job, worker);
    transform_inputs(job, number, 0, tiles_in(l, number), scratch + l->inputs_at);
    for (int64_t bundle = 0; bundle < l->bundles; bundle++)
        convolve_bundle(job, number, bundle, scratch + l->inputs_at, scratch);
}

static float *transformed_inputs(const winograd_job *job, int64_t number) {
    return scratch_of(job, job->call->queue->device->threads) + number * input_floats(job->launch);
}

static void transform_tile(void *user, int64_t tile, UNUSED int worker) {
    const winograd_job *job = user;
    const int64_t number = tile / job->launch->block_tiles, first = tile % job->launch->block_tiles;
    transform_inputs(job, number, first, first + 1, transformed_inputs(job, number));
}

static void run_transformed_bundle(void *user, int64_t task, int worker) {
    const winograd_job *job = user;
    const int64_t number = task / job->launch->bundles;
    convolve_bundle(job, number, task % job->launch->bundles, transformed_inputs(job, number), scratch_of(job, worker));
}

static status enqueue(launch *base, const invocation *call) {
    winograd_launch l = *(const winograd_launch *)base;
    thread_pool *pool = call->queue->device->pool;
    winograd_job job = {&l, call};
    packed_operand_refresh(&l.packed, &l.weights, base, call);
    if (l.two_pass) {
        thread_pool_run(pool, l.tiles, transform_tile, &job);
        thread_pool_run(pool, l.blocks * l.bundles, run_transformed_bundle, &job);
    } else {
        thread_pool_run(pool, l.blocks, run_block, &job);
    }
    return NULL;
}

const tactic cpu_winograd_tactic = {.name = "cpu.winograd", .propose = propose, .prepare = prepare, .enqueue = enqueue};
