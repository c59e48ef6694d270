/* Matrix products, and convolutions as matrix products with a row for each pixel.
 *
 * A task owns a block of the result, sums it in its own scratch a stretch of the depth at a time, and runs the epilogue
 * there. The left operand is read where it lies if its rows are dense, and else copied a stretch at a time. */
#include "backends/cpu/convolution.h"
#include "backends/cpu/evaluator.h"
#include "backends/cpu/panels.h"

/* Packing a right operand on every run pays once it has more rows than this to serve. */
#define UNPACKED_ROWS_MAX 24

typedef struct gemm_launch {
    launch base;
    const evaluator *epilogue;
    convolution geometry;
    panels right;
    packed_operand packed; /* has no data unless the right operand is constant */
    bool is_convolution, copies_left, packs_right;
    int64_t batch, rows; /* a convolution's batch is its groups */
    int64_t a_batch_stride, a_row_stride, a_depth_stride;
    int64_t block_rows, block_panels, block_depth, row_blocks, panel_blocks;
    int64_t left_stride, sum_stride, scratch_floats;
} gemm_launch;

typedef struct gemm_job {
    const gemm_launch *launch;
    const invocation *call;
    const float *a, *b;
} gemm_job;

static bool accepts(const step *s) {
    return product_accepts(s, PRIMITIVE_MATMUL) || product_accepts(s, PRIMITIVE_CONV);
}

static void describe_left(const step *s, gemm_launch *l) {
    const view *a = &s->operands[0];
    l->is_convolution = s->op->id == PRIMITIVE_CONV;
    if (l->is_convolution) {
        l->geometry = convolution_of(s);
        l->batch = l->geometry.groups;
        l->rows = l->geometry.pixels;
        l->a_batch_stride = l->geometry.channels;
        l->copies_left = !convolution_is_pointwise(&l->geometry, &l->a_row_stride);
        return;
    }
    l->batch = a->shape.dims[0];
    l->rows = a->shape.dims[1];
    l->a_batch_stride = a->strides[0];
    l->a_row_stride = l->rows > 1 ? a->strides[1] : a->strides[0];
    l->a_depth_stride = a->shape.dims[2] > 1 ? a->strides[2] : 1;
    l->copies_left = l->a_depth_stride != 1;
    if (s->operands[1].strides[0] == 0 && l->a_batch_stride == l->rows * l->a_row_stride) {
        l->rows *= l->batch;
        l->batch = 1;
    }
}

static void propose(UNUSED const preparation *how, const step *s, candidates *out) {
    if (!accepts(s))
        return;
    gemm_launch l = {0};
    describe_left(s, &l);
    if (l.copies_left) {
        candidates_add(out, "rows=96 columns=512 depth=512");
        if (l.geometry.taps != 9 || l.geometry.strides[WIDTH] != 1 || l.geometry.channels < 32) /* or Winograd wins */
            candidates_add(out, "rows=192 columns=256 depth=256");
    } else {
        candidates_add(out, "rows=132 columns=64 depth=1024");
        candidates_add(out, "rows=264 columns=64 depth=512");
        candidates_add(out, "rows=96 columns=256 depth=256");
    }
}

/* Shrinks the blocks until the threads can share them evenly. */
static void share_work(gemm_launch *l, int64_t rows, int64_t columns, int64_t threads) {
    for (int64_t panel_count = max_i64(1, columns / l->right.width);;) {
        l->block_rows = even_part(l->rows, rows, 1);
        l->block_panels = even_part(l->right.count, panel_count, 1);
        l->row_blocks = ceil_div(l->rows, l->block_rows);
        l->panel_blocks = ceil_div(l->right.count, l->block_panels);
        int64_t tasks = l->batch * l->row_blocks * l->panel_blocks, width = l->block_panels * l->right.width;
        bool even = round_up(tasks, threads) * 15 <= tasks * 16;
        if (even || l->block_rows * width * l->right.depth < 32 * TASK_POINTS)
            return;
        if (l->block_panels > 1 && (width > l->block_rows || l->block_rows < 24))
            panel_count = l->block_panels - 1;
        else if (l->block_rows >= 24)
            rows = l->block_rows - 1;
        else
            return;
    }
}

static status prepare(const preparation *how, const step *s, const char *config, launch **out) {
    const int64_t rows = config_number(config, "rows", 1024, 0), columns = config_number(config, "columns", 1024, 0),
                  depth = config_number(config, "depth", 1024, 0);
    if (!accepts(s) || !rows || !columns || !depth)
        return cpu_refusal(config);
    const cpu_device *cpu = cpu_of(how);
    gemm_launch *l = ARENA_NEW(how->arena, gemm_launch, 1);
    TRY_ALLOC(l);
    describe_left(s, l);
    l->right = panels_of(cpu->kernels, s, false);
    TRY(evaluator_create_epilogue(how, s, l->is_convolution ? 1 : 2, &l->epilogue));
    l->packs_right = view_is_constant(how, &s->operands[1]) || l->is_convolution || l->rows > UNPACKED_ROWS_MAX ||
                     l->right.column_stride != 1 || l->right.columns % cpu->kernels->lanes != 0;
    share_work(l, rows, columns, cpu->threads);
    l->block_depth = even_part(l->right.depth, depth, LANES_MAX);
    l->left_stride = odd_lines(l->block_depth);
    l->sum_stride = l->block_panels > 1 ? odd_lines(l->block_panels * l->right.width) : l->right.width;
    l->scratch_floats = round_up(l->block_rows * (l->sum_stride + (l->copies_left ? l->left_stride : 0)), LANES_MAX);
    l->base.workspace_bytes = cpu->threads * l->scratch_floats * (int64_t)sizeof(float);
    if (l->packs_right)
        TRY(packed_operand_prepare(how, &l->right, "panels", panels_pack, panels_floats(&l->right), &l->base,
                                   &l->packed));
    *out = &l->base;
    return NULL;
}

typedef struct gemm_block {
    int64_t batch, row, rows, panel, panel_end;
} gemm_block;

static gemm_block block_of(const gemm_launch *l, int64_t task) {
    int64_t line = task / l->panel_blocks, panel = task % l->panel_blocks * l->block_panels;
    int64_t row = line % l->row_blocks * l->block_rows;
    return (gemm_block){line / l->row_blocks % l->batch, row, min_i64(l->block_rows, l->rows - row), panel,
                        min_i64(panel + l->block_panels, l->right.count)};
}

static const float *right_at(const gemm_job *job, int64_t batch, int64_t panel, int64_t depth) {
    const gemm_launch *l = job->launch;
    const panels *p = &l->right;
    batch = p->matrices > 1 ? batch : 0;
    if (l->packs_right)
        return job->b + ((batch * p->count + panel) * p->depth + depth) * p->width;
    return job->b + batch * p->matrix_stride + panel * p->width + depth * p->channel_stride;
}

/* The stretch of weights that is multiplied after this one, if the thread goes on to the next task. */
static lookahead right_after(const gemm_job *job, int64_t task, const gemm_block *b, int64_t panel, int64_t depth) {
    const gemm_launch *l = job->launch;
    int64_t batch = b->batch;
    if (!l->packed.data)
        return (lookahead){0};
    if (++panel == b->panel_end) {
        panel = b->panel;
        depth += l->block_depth;
    }
    if (depth >= l->right.depth) {
        gemm_block next = block_of(l, task + 1);
        batch = next.batch;
        panel = next.panel;
        depth = 0;
    }
    return (lookahead){right_at(job, batch, panel, depth),
                       min_i64(l->block_depth, l->right.depth - depth) * l->right.width * (int64_t)sizeof(float)};
}

static void find_left(const gemm_job *job, const gemm_block *b, int64_t depth, float *scratch, multiplication *m) {
    const gemm_launch *l = job->launch;
    const float *a = job->a + b->batch * l->a_batch_stride;
    const block copy = {scratch, l->left_stride, 1};
    m->a = l->copies_left ? scratch : a + b->row * l->a_row_stride + depth;
    m->a_row_stride = l->copies_left ? l->left_stride : l->a_row_stride;
    if (l->copies_left && l->is_convolution)
        convolution_unfold(&l->geometry, l->right.kernels, a, b->row, b->rows, depth, m->depth, &copy);
    else if (l->copies_left)
        l->right.kernels->copy(&(block){(float *)a + b->row * l->a_row_stride + depth * l->a_depth_stride,
                                        l->a_row_stride, l->a_depth_stride},
                               &copy, b->rows, m->depth);
}

static region region_of(const gemm_launch *l, const gemm_block *b) {
    const panels *p = &l->right;
    const int64_t first = b->panel * p->width;
    return (region){b->row + (l->is_convolution ? 0 : b->batch * l->rows), b->rows,
                    first + (l->is_convolution ? b->batch * p->columns : 0),
                    min_i64(b->panel_end * p->width, p->columns) - first};
}

/* What this task's epilogue touches, and the rows of the left operand that are new to the next. */
static void list_prefetches(const gemm_job *job, int64_t task, const gemm_block *b, const region *where,
                            prefetch_list *list) {
    const gemm_launch *l = job->launch;
    const gemm_block next = block_of(l, task + 1);
    prefetch_clear(list);
    evaluator_list_prefetches(l->epilogue, job->call, where, list);
    if (!l->copies_left && next.row > b->row)
        prefetch_add(list, job->a, sizeof(float), next.batch * l->a_batch_stride + next.row * l->a_row_stride,
                     l->a_row_stride, next.rows, l->right.depth);
    prefetch_spread(list, ceil_div(b->rows, TILE_ROWS_MAX) * (b->panel_end - b->panel) *
                              ceil_div(l->right.depth, l->block_depth));
}

static void run_task(void *user, int64_t task, int worker) {
    const gemm_job *job = user;
    const gemm_launch *l = job->launch;
    const panels *p = &l->right;
    const gemm_block b = block_of(l, task);
    float *sums = workspace_floats(&l->base, job->call) + worker * l->scratch_floats;
    const region where = region_of(l, &b);
    prefetch_list list;
    list_prefetches(job, task, &b, &where, &list);
    multiplication m = {.a_depth_stride = 1,
                        .b_stride = l->packs_right ? p->width : p->channel_stride,
                        .c_stride = l->sum_stride,
                        .rows = b.rows,
                        .prefetches = &list};
    for (int64_t depth = 0; depth < p->depth; depth += m.depth, m.accumulates = true) {
        m.depth = min_i64(l->block_depth, p->depth - depth);
        find_left(job, &b, depth, sums + l->block_rows * l->sum_stride, &m);
        for (int64_t panel = b.panel; panel < b.panel_end; panel++) {
            m.b = right_at(job, b.batch, panel, depth);
            m.c = sums + (panel - b.panel) * p->width;
            m.vectors = panel_vectors(p, panel);
            m.next = right_after(job, task, &b, panel, depth);
            p->kernels->multiply(&m);
        }
    }
    evaluator_finish(l->epilogue, job->call, sums, l->sum_stride, &where);
}

static status enqueue(launch *base, const invocation *call) {
    const gemm_launch *l = (const gemm_launch *)base;
    const cpu_device *cpu = call->queue->device;
    packed_operand packed = l->packed;
    if (l->packs_right)
        packed_operand_refresh(&packed, &l->right, base, call);
    gemm_job job = {l, call, view_floats(&base->step->operands[0], call->buffers),
                    l->packs_right ? packed.data : view_floats(l->right.source, call->buffers)};
    thread_pool_run(cpu->pool, l->batch * l->row_blocks * l->panel_blocks, run_task, &job);
    return NULL;
}

const tactic cpu_gemm_tactic = {.name = "cpu.gemm", .propose = propose, .prepare = prepare, .enqueue = enqueue};
