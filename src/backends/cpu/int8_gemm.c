/* Quantised matrix products and convolutions, summed exactly in int32.
 *
 * A task owns some rows of the result. It reads the left operand where it lies if that is dense rows of uint8, and else
 * copies them once. Then it takes a few panels at a time through the whole depth, and runs the epilogue on those. */
#include "backends/cpu/byte_panels.h"
#include "backends/cpu/convolution.h"
#include "backends/cpu/requantize.h"
#include "plan/step.h"

/* A task's copied rows are to stay in the second-level cache, beside a panel. */
#define LEFT_BYTES_MAX (192 << 10)
/* Every method's tile height divides this. */
#define ROW_MULTIPLE 24

typedef struct int8_launch {
    launch base;
    const evaluator *epilogue;
    const requantizer *shortcut; /* may be NULL */
    convolution geometry;
    byte_panels right;
    bool is_convolution, copies_left, gives_floats;
    int64_t batch, rows; /* a convolution's batch is its groups */
    int64_t a_batch_stride, a_row_stride, a_depth_stride;
    int64_t block_rows, task_panels, epilogue_panels, row_blocks, panel_blocks;
    int64_t left_stride, sum_stride, sum_bytes, scratch_bytes;
} int8_launch;

typedef struct int8_job {
    const int8_launch *launch;
    const invocation *call;
    const uint8_t *a;
    uint8_t a_zero, flip; /* int8 becomes uint8 when its top bit is flipped */
} int8_job;

static bool accepts(const preparation *how, const step *s) {
    return step_is_quantized(s) && !dtype_is_float(s->operands[0].type) && !dtype_is_float(s->operands[1].type) &&
           view_is_constant(how, &s->operands[1]) && view_is_constant(how, &s->operands[3]) &&
           step_flops(s) / (double)shape_elements(&s->result) < INT32_MAX && evaluator_accepts(&s->program);
}

static void propose(const preparation *how, const step *s, candidates *out) {
    if (!accepts(how, s))
        return;
    const char *method = cpu_of(how)->has_vnni ? " vnni" : "";
    candidates_add(out, "rows=144 columns=64%s", method);
    candidates_add(out, "rows=48 columns=128%s", method);
    if (*method)
        candidates_add(out, "rows=144 columns=64");
}

static void describe_left(const step *s, int8_launch *l) {
    const view *a = &s->operands[0];
    l->is_convolution = s->op->id == PRIMITIVE_CONV;
    if (l->is_convolution) {
        l->geometry = convolution_of(s);
        l->batch = l->geometry.groups;
        l->rows = l->geometry.pixels;
        l->a_batch_stride = l->geometry.channels;
        l->copies_left = !convolution_is_pointwise(&l->geometry, &l->a_row_stride);
    } else {
        l->batch = a->shape.dims[0];
        l->rows = a->shape.dims[1];
        l->a_batch_stride = a->strides[0];
        l->a_row_stride = a->strides[1];
        l->a_depth_stride = a->strides[2];
        l->copies_left = l->a_depth_stride != 1;
    }
    l->copies_left |= a->type == INGOT_INT8 || l->right.quads * QUAD != l->right.shape.depth;
}

/* Threads share the rows first, unless there are fewer of those than columns: each task reads all its panels. */
static void share_work(int8_launch *l, int64_t rows, int64_t threads) {
    const panels *p = &l->right.shape;
    for (int64_t panel_count = p->count;;) {
        l->block_rows = even_part(l->rows, rows, rows >= ROW_MULTIPLE ? ROW_MULTIPLE : 1);
        l->task_panels = even_part(p->count, panel_count, 1);
        l->row_blocks = ceil_div(l->rows, l->block_rows);
        l->panel_blocks = ceil_div(p->count, l->task_panels);
        const int64_t tasks = l->batch * l->row_blocks * l->panel_blocks, width = l->task_panels * p->width;
        if (round_up(tasks, threads) * 15 <= tasks * 16 || l->block_rows * width * p->depth < 64 * TASK_POINTS)
            return;
        if (l->task_panels > 1 && (width > l->block_rows || l->block_rows < 2 * ROW_MULTIPLE))
            panel_count = l->task_panels - 1;
        else if (l->block_rows >= 2 * ROW_MULTIPLE)
            rows = (l->block_rows - 1) / ROW_MULTIPLE * ROW_MULTIPLE;
        else
            return;
    }
}

static status prepare(const preparation *how, const step *s, const char *config, launch **out) {
    const int64_t rows = config_setting(config, "rows", 0), columns = config_setting(config, "columns", 0);
    const cpu_device *cpu = cpu_of(how);
    const bool vnni = config_find(config, "vnni");
    if (!accepts(how, s) || !rows || !columns || (vnni && !cpu->has_vnni))
        return cpu_refusal(config);
    int8_launch *l = ARENA_NEW(how->arena, int8_launch, 1);
    TRY_ALLOC(l);
    TRY(byte_panels_derive(how, s, vnni, &l->right));
    describe_left(s, l);
    TRY(evaluator_create_epilogue(how, s, l->is_convolution ? 1 : 2, &l->epilogue));
    l->gives_floats = dtype_is_float(step_product_type(s));
    if (l->gives_floats)
        TRY(requantizer_find(l->epilogue, how->arena, &l->shortcut));
    l->left_stride = odd_lines(l->right.quads) * QUAD;
    share_work(l, min_i64(rows, max_i64(LEFT_BYTES_MAX / l->left_stride, 2 * ROW_MULTIPLE)), cpu->threads);
    l->epilogue_panels = even_part(l->task_panels, columns / l->right.shape.width, 1);
    l->sum_stride = l->epilogue_panels * l->right.shape.width;
    /* The epilogue holds integers in 64 bits, which go after the sums. */
    l->sum_bytes = round_up(l->block_rows * l->sum_stride * (l->gives_floats ? 4 : 12), CACHE_LINE_BYTES);
    l->scratch_bytes = l->sum_bytes + (l->copies_left ? l->block_rows * l->left_stride : 0);
    l->base.workspace_bytes = cpu->threads * l->scratch_bytes;
    *out = &l->base;
    return NULL;
}

/* A picture's first layer copies a few pixels of three channels at a time, which a call would take longer to set up. */
static inline void copy_bytes(uint8_t *to, const uint8_t *from, size_t count) {
    enum { PIECE = 16 };
    if (count < PIECE || count > (size_t)2 * PIECE) {
        memcpy(to, from, count);
    } else {
        memcpy(to, from, PIECE);
        memcpy(to + count - PIECE, from + count - PIECE, PIECE);
    }
}

/* Padding is the zero point, so that it adds nothing. */
static void unfold(const int8_job *job, const uint8_t *x, int64_t pixel, int64_t pixels, uint8_t *to) {
    const convolution *c = &job->launch->geometry;
    const int64_t stride = job->launch->left_stride;
    const bool taps_touch = c->dilations[WIDTH] * c->x_strides[WIDTH] == c->channels;
    for (int64_t done = 0; done < pixels;) {
        const pixel_run run = convolution_run(c, pixel + done, pixels - done);
        for (int64_t tap = 0, offset, together; tap < c->taps; tap += together) {
            const bool inside = convolution_tap(c, &run, tap, &offset);
            together = inside && taps_touch ? run.end[WIDTH] - tap % c->kernel[WIDTH] : 1;
            const size_t bytes = (size_t)(together * c->channels);
            uint8_t *row = to + done * stride + tap * c->channels;
            for (int64_t n = 0; n < run.count; n++, row += stride) {
                if (inside)
                    copy_bytes(row, x + (offset + n * run.stride), bytes);
                else
                    memset(row, job->a_zero, bytes);
            }
        }
        done += run.count;
    }
}

/* What lies past the depth in a row meets weights of zero. */
static void copy_left(const int8_job *job, const uint8_t *a, int64_t first, int64_t rows, uint8_t *to) {
    typedef uint8_t line __attribute__((vector_size(CACHE_LINE_BYTES), aligned(1), may_alias));
    const int8_launch *l = job->launch;
    const int64_t depth = l->right.shape.depth;
    if (l->is_convolution)
        unfold(job, a, first, rows, to);
    for (int64_t row = 0; row < rows && !l->is_convolution; row++) {
        const uint8_t *from = a + (first + row) * l->a_row_stride;
        if (l->a_depth_stride == 1)
            memcpy(to + row * l->left_stride, from, (size_t)depth);
        for (int64_t k = 0; k < depth && l->a_depth_stride != 1; k++)
            to[row * l->left_stride + k] = from[k * l->a_depth_stride];
    }
    for (int64_t row = 0; row < rows && job->flip; row++)
        for (int64_t k = 0; k < depth; k += CACHE_LINE_BYTES)
            *(line *)(to + row * l->left_stride + k) ^= 0x80;
}

static void finish(const int8_job *job, char *sums, const region *where) {
    const int8_launch *l = job->launch;
    void *product = sums;
    if (!l->gives_floats) {
        int64_t *wide = product = sums + l->block_rows * l->sum_stride * (int64_t)sizeof(int32_t);
        for (int64_t row = 0; row < where->rows; row++)
            for (int64_t n = row * l->sum_stride; n < row * l->sum_stride + where->columns; n++)
                wide[n] = ((const int32_t *)sums)[n];
    }
    if (l->shortcut)
        requantizer_finish(l->shortcut, job->call, product, l->sum_stride, where);
    else
        evaluator_finish(l->epilogue, job->call, product, l->sum_stride, where);
}

static void run_task(void *user, int64_t task, int worker) {
    const int8_job *job = user;
    const int8_launch *l = job->launch;
    const panels *p = &l->right.shape;
    const int64_t batch = task / l->panel_blocks / l->row_blocks, matrix = p->matrices > 1 ? batch : 0;
    const int64_t row = task / l->panel_blocks % l->row_blocks * l->block_rows;
    const int64_t first = task % l->panel_blocks * l->task_panels, end = min_i64(first + l->task_panels, p->count);
    char *sums = (char *)job->call->buffers[l->base.step->workspace] + worker * l->scratch_bytes;
    const uint8_t *a = job->a + batch * l->a_batch_stride;
    prefetch_list prefetches;
    byte_multiplication m = {.a = l->copies_left ? (uint8_t *)sums + l->sum_bytes : a + row * l->a_row_stride,
                             .a_stride = l->copies_left ? l->left_stride : l->a_row_stride,
                             .c_stride = l->sum_stride,
                             .rows = min_i64(l->block_rows, l->rows - row),
                             .a_zero = job->a_zero ^ job->flip,
                             .gives_floats = l->gives_floats,
                             .prefetches = &prefetches};
    if (l->copies_left)
        copy_left(job, a, row, m.rows, (uint8_t *)m.a);
    for (int64_t start = first; start < end; start += l->epilogue_panels) {
        const int64_t stop = min_i64(start + l->epilogue_panels, end), column = start * p->width;
        const region where = {row + (l->is_convolution ? 0 : batch * l->rows), m.rows,
                              column + (l->is_convolution ? batch * p->columns : 0),
                              min_i64(stop * p->width, p->columns) - column};
        prefetch_clear(&prefetches);
        evaluator_list_prefetches(l->epilogue, job->call, &where, &prefetches);
        prefetch_spread(&prefetches, (stop - start) * ceil_div(m.rows, TILE_ROWS_MAX));
        for (int64_t panel = start; panel < stop; panel++) {
            const byte_panel *next = &l->right.list[matrix * p->count + (panel + 1) % p->count];
            byte_panels_select(&l->right, matrix * p->count + panel, &m);
            m.c = (int32_t *)sums + (panel - start) * p->width;
            m.next = (lookahead){l->right.memory + next->offset_bytes, next->size_bytes};
            p->kernels->multiply_bytes(&m);
        }
        finish(job, sums, &where);
    }
}

static status enqueue(launch *base, const invocation *call) {
    const int8_launch *l = (const int8_launch *)base;
    const view *operands = base->step->operands;
    int8_job job = {l, call, view_tensor(&operands[0], call->buffers).data,
                    *(const uint8_t *)view_tensor(&operands[2], call->buffers).data,
                    operands[0].type == INGOT_INT8 ? 0x80 : 0};
    thread_pool_run(call->queue->device->pool, l->batch * l->row_blocks * l->panel_blocks, run_task, &job);
    return NULL;
}

const tactic cpu_int8_gemm_tactic = {
    .name = "cpu.int8_gemm", .propose = propose, .prepare = prepare, .enqueue = enqueue};
