/* Convolutions whose groups have too few filters to fill a vector: each lane follows a filter of its own. */
#include "backends/cpu/convolution.h"
#include "backends/cpu/evaluator.h"
#include "backends/cpu/panels.h"

typedef struct depthwise_launch {
    launch base;
    const evaluator *epilogue;
    convolution geometry;
    panels weights;
    packed_operand packed;
    int32_t *sources;
    int64_t task_pixels, scratch_floats;
} depthwise_launch;

typedef struct depthwise_job {
    const depthwise_launch *launch;
    const invocation *call;
} depthwise_job;

static bool accepts(const preparation *how, const step *s) {
    if (!product_accepts(s, PRIMITIVE_CONV) || !has_weights(how, s))
        return false;
    const convolution c = convolution_of(s);
    return c.groups > 1 && c.channels <= 8 && c.filters <= 8 && c.groups * c.channels <= INT32_MAX;
}

static void propose(const preparation *how, const step *s, candidates *out) {
    if (accepts(how, s))
        candidates_add(out, "lanes");
}

static status prepare(const preparation *how, const step *s, const char *config, launch **out) {
    if (!accepts(how, s))
        return cpu_refusal(config);
    depthwise_launch *l = ARENA_NEW(how->arena, depthwise_launch, 1);
    TRY_ALLOC(l);
    const convolution *c = &l->geometry;
    const panels *p = &l->weights;
    l->geometry = convolution_of(s);
    l->weights = panels_of(cpu_of(how)->kernels, s, true);
    TRY(evaluator_create_epilogue(how, s, 1, &l->epilogue));
    if (c->channels > 1 || c->filters > 1) {
        TRY_ALLOC(l->sources = ARENA_NEW(how->arena, int32_t, p->width));
        for (int64_t n = 0; n < p->width; n++)
            l->sources[n] = (int32_t)(min_i64(n, p->columns - 1) / c->filters * c->channels);
    }
    l->task_pixels = even_part(c->pixels, max_i64(8, TASK_POINTS / p->width), 1);
    const int64_t tap_floats = p->depth * (int64_t)(sizeof(depthwise_tap) / sizeof(float));
    l->scratch_floats = round_up(l->task_pixels * p->width + tap_floats, LANES_MAX);
    l->base.workspace_bytes = cpu_of(how)->threads * l->scratch_floats * (int64_t)sizeof(float);
    TRY(packed_operand_prepare(how, p, "panels", panels_pack, panels_floats(p), &l->base, &l->packed));
    *out = &l->base;
    return NULL;
}

static int64_t list_taps(const depthwise_launch *l, const pixel_run *run, depthwise_tap *taps) {
    const convolution *c = &l->geometry;
    int64_t count = 0, offset;
    for (int64_t tap = 0; tap < c->taps; tap++)
        if (convolution_tap(c, run, tap, &offset))
            for (int64_t channel = 0; channel < c->channels; channel++)
                taps[count++] = (depthwise_tap){offset + channel, (tap * c->channels + channel) * l->weights.width};
    return count;
}

static void run_task(void *user, int64_t task, int worker) {
    const depthwise_job *job = user;
    const depthwise_launch *l = job->launch;
    const panels *p = &l->weights;
    const int64_t first = task * l->task_pixels, pixels = min_i64(l->task_pixels, l->geometry.pixels - first);
    float *sums = workspace_floats(&l->base, job->call) + worker * l->scratch_floats;
    depthwise_tap *taps = (depthwise_tap *)(sums + l->task_pixels * p->width);
    const float *x = view_floats(&l->base.step->operands[0], job->call->buffers);
    for (int64_t done = 0; done < pixels;) {
        const pixel_run run = convolution_run(&l->geometry, first + done, pixels - done);
        p->kernels->depthwise(&(depthwise_run){x, l->packed.data, l->sources, taps, sums + done * p->width,
                                               list_taps(l, &run, taps), run.count, run.stride, p->columns, p->width});
        done += run.count;
    }
    evaluator_finish(l->epilogue, job->call, sums, p->width, &(region){first, pixels, 0, p->columns});
}

static status enqueue(launch *base, const invocation *call) {
    depthwise_launch l = *(const depthwise_launch *)base;
    packed_operand_refresh(&l.packed, &l.weights, base, call);
    thread_pool_run(call->queue->device->pool, ceil_div(l.geometry.pixels, l.task_pixels), run_task,
                    &(depthwise_job){&l, call});
    return NULL;
}

const tactic cpu_depthwise_tactic = {
    .name = "cpu.depthwise", .propose = propose, .prepare = prepare, .enqueue = enqueue};
