/* The tactic for sm80/pointwise_depthwise.cu. Config: "warps=WARPS blocks=BLOCKS", of a block and of a multiprocessor.
 */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/codegen/row_program.h"
#include "base/arith.h"
#include "plan/step.h"

#include "backends/cuda/sm80/pointwise_depthwise_arguments.h"

enum {
    TERMS_MAX = 256,
    STAGES_MAX = 4,
    SPARE_REGISTERS = 96, /* for all but the matrix */
    START_ROWS = 8,       /* what a block's weights and borders cost */
    /* With fewer for each multiprocessor, the strips' and bands' borders may cost more than fusing saves. */
    UNTIMED_PIXELS_MIN = 384
};

typedef struct block_steps {
    const step *norm, *clearing, *pointwise, *depthwise, *pool;
} block_steps;

typedef struct block {
    row_program norm, pointwise, depthwise;
    row_source_arguments source;
    const step *pool;
    pool_sums_arguments pooling;
    int64_t images, height, width, terms;
} block;

typedef struct strip_tiling {
    int warps, blocks;
    int64_t slabs, stages, shared_bytes; /* derived */
} strip_tiling;

static bool is_small_depthwise(const step *s) {
    if (s->kind != STEP_PRODUCT || s->op->id != PRIMITIVE_CONV || s->result.rank != 4 || step_is_quantized(s))
        return false;
    const conv_attributes *conv = &s->attributes.conv;
    const view *filters = &s->operands[1];
    for (int i = 0; i < 2; i++)
        if (filters->shape.dims[2 + i] != 3 || conv->strides[i] != 1 || conv->dilations[i] != 1 ||
            conv->pads_before[i] != 1 || conv->pads_after[i] != 1)
            return false;
    return conv->groups == s->result.dims[1] && filters->shape.dims[1] == 1 && view_is_dense(filters, NULL);
}

static bool is_sum_or_mean(const step *s) {
    return s->kind == STEP_ROW && s->op->id == PRIMITIVE_REDUCE &&
           (s->attributes.reduce.kind == REDUCE_SUM || s->attributes.reduce.kind == REDUCE_MEAN);
}

/* By their kinds alone. */
static bool sort_steps(const step *s, int count, block_steps *out) {
    const step *end = s + count;
    *out = (block_steps){0};
    for (; s < end && (step_clears(s) ? !out->clearing : step_is_norm(s) && !out->norm); s++)
        *(step_clears(s) ? &out->clearing : &out->norm) = s;
    if (end - s < 2 || end - s > 3 || (out->clearing && !out->norm))
        return false;
    out->pointwise = s;
    out->depthwise = s + 1;
    out->pool = s + 2 < end ? s + 2 : NULL;
    return is_small_depthwise(out->depthwise) && step_is_linear_layer(s) && s->operands[0].shape.dims[2] <= TERMS_MAX &&
           (!out->pool || is_sum_or_mean(out->pool));
}

static unsigned claim(const step *first, int available) {
    unsigned lengths = 0;
    for (int count = 2; count <= available; count++)
        lengths |= (unsigned)sort_steps(first, count, &(block_steps){0}) << count;
    return lengths;
}

/* Whether the program stores the pixels in order, evenly spaced, where `images` has them. */
static bool stores_images(const row_program *p, const view *images) {
    const int64_t *dims = images->shape.dims;
    row_matrix m;
    if (!row_program_matrix(p, &m) || p->rows != dims[0] * dims[2] * dims[3] || p->columns != dims[1])
        return false;
    const int64_t strides[] = {dims[2] * dims[3] * m.pitch, 1, dims[3] * m.pitch, m.pitch};
    for (int axis = 0; axis < 4; axis++)
        if (dims[axis] > 1 && images->strides[axis] != strides[axis])
            return false;
    return images->buffer == m.buffer && images->offset == m.offset;
}

/* The pool must read each image of the depthwise result whole, and store its totals as they are. */
static bool join_pool(const step *pool, block *b) {
    const program *p = &pool->program, *stores = &b->depthwise.step->program;
    const instruction *load = p->instructions;
    const int64_t pixels = b->height * b->width;
    if (p->instruction_count != 2 || load->kind != INSTRUCTION_LOAD || load->buffer != stores->store.buffer ||
        load->at.offset != stores->store.at.offset || p->store.watch || p->loop_count != 2 + (b->images > 1) ||
        b->depthwise.nest.count != 1 || (p->store.stored != INGOT_FLOAT32 && !dtype_is_half(p->store.stored)))
        return false;
    const int64_t pitch = stores->store.at.strides[b->depthwise.nest.loops[0]];
    b->pooling = (pool_sums_arguments){.channels = (int32_t)b->depthwise.columns,
                                       .scale = pool->attributes.reduce.kind == REDUCE_MEAN ? 1 / (float)pixels : 1};
    unsigned found = 0;
    for (int i = 0; i < p->loop_count; i++) {
        const int64_t size = p->loops[i].size, stride = load->at.strides[i];
        if (p->loops[i].reduced) {
            found |= size == pixels && stride == pitch;
        } else if (size == b->depthwise.columns && stride == 1) {
            found |= 2;
            b->pooling.channel_stride = p->store.at.strides[i];
        } else if (size == b->images && stride == pixels * pitch) {
            found |= 4;
            b->pooling.image_stride = p->store.at.strides[i];
        }
    }
    b->pool = pool;
    return found == (1u << p->loop_count) - 1;
}

static const row_program *first_program(const block *b) {
    return b->norm.step ? &b->norm : &b->pointwise;
}

static bool accepts(const preparation *how, const step *run, block *b) {
    block_steps s;
    if (!sort_steps(run->parts, run->part_count, &s))
        return false;
    const view *images = &s.depthwise->operands[0];
    *b = (block){.images = images->shape.dims[0],
                 .height = images->shape.dims[2],
                 .width = images->shape.dims[3],
                 .terms = s.pointwise->operands[0].shape.dims[2]};
    if (!row_program_of(run, s.pointwise, NULL, &b->pointwise) ||
        !row_program_of(run, s.depthwise, NULL, &b->depthwise) || b->pointwise.stores ||
        !stores_images(&b->pointwise, images) || step_is_gated(s.pointwise))
        return false;
    if (s.norm && !(row_program_of(run, s.norm, NULL, &b->norm) && row_norm_feeds(&b->norm, s.clearing, &b->pointwise)))
        return false;
    if (!b->depthwise.stores || (s.pool && !join_pool(s.pool, b)) || b->norm.load_count || b->pointwise.load_count ||
        b->depthwise.load_count || !row_source_of(first_program(b), &b->source))
        return false;
    return images->type == s.pointwise->operands[0].type &&
           how->device->target.product_types & DTYPE_BIT(images->type) &&
           dtype_is_half(row_source_type(first_program(b))) && dtype_is_half(s.depthwise->program.store.stored) &&
           !run_writes(run, row_source_location(first_program(b)).buffer) &&
           !run_writes(run, s.pointwise->operands[1].buffer) && !run_writes(run, s.depthwise->operands[1].buffer);
}

static int64_t slab_of(const block *b, int warps) {
    return (step_is_gated(b->depthwise.step) ? 8L : 16L) * warps;
}

static bool complete(const block *b, const target *gpu, strip_tiling *t) {
    if (!t->warps || t->warps % 4 || !t->blocks)
        return false;
    int64_t lanes = 2;
    while (8 * lanes < b->terms)
        lanes *= 2;
    const int64_t pixels = (int64_t)STRIP_STAGE_ROWS * STRIP_PIXELS,
                  stage_bytes = pixels * (2 * round_up(b->terms, 16) + 16);
    const int64_t other_bytes = 4 * pixels * slab_of(b, t->warps) + 32 * lanes * b->norm.vector_count;
    const int64_t share = shared_bytes_for_each(gpu, t->blocks);
    t->slabs = ceil_div(b->depthwise.columns, slab_of(b, t->warps));
    t->stages = min_i64((share - other_bytes) / stage_bytes, STAGES_MAX);
    t->shared_bytes = other_bytes + t->stages * stage_bytes;
    return t->stages >= 2;
}

/* Every slab fetches and normalises the whole input, so the fewest slabs come first, and of those the smallest. */
static void propose(const preparation *how, const step *s, candidates *out) {
    const target *gpu = &how->device->target;
    block b;
    if (!accepts(how, s, &b) || (!out->timed && b.pointwise.rows < (int64_t)UNTIMED_PIXELS_MIN * gpu->multiprocessors))
        return;
    const int warps_max = (int)(65536 / 32 / round_up(round_up(b.terms, 16) / 4 + SPARE_REGISTERS, 8)) / 4 * 4;
    for (int warps = warps_max < 16 ? warps_max : 16, sizes = 0; warps >= 4 && sizes < 2; warps -= 4) {
        strip_tiling t = {warps, warps_max / warps};
        while (t.blocks > 1 && !complete(&b, gpu, &t))
            t.blocks--;
        if (!complete(&b, gpu, &t) || (warps > 4 && t.slabs == ceil_div(b.depthwise.columns, slab_of(&b, warps - 4))))
            continue;
        candidates_add(out, "warps=%d blocks=%d", warps, t.blocks);
        if (t.blocks > 2)
            candidates_add(out, "warps=%d blocks=%d", warps, t.blocks - 1);
        sizes++;
    }
}

static status append_pool(sequence *to, const block *b, location sums, int64_t count) {
    const program *p = &b->pool->program;
    pool_sums_arguments a = b->pooling;
    a.count = (int32_t)count;
    kernel_field fields[] = {{&a.sums, sums},
                             {&a.result, {p->store.buffer, p->store.at.offset * dtype_size(p->store.stored)}}};
    kernel_call call = KERNEL_CALL(cuda_grid_of(b->images * a.channels / 8, POOL_SUMS_THREADS, 0, 1), a, fields);
    text source = {.allocator = to->with->device->allocator};
    cuda_print_type(&source, "Stored", p->store.stored);
    TRY(cuda_kernel_request(to->with->device, "sm80/pool_sums", &source, 0, &call.kernel));
    return sequence_append_kernel(to, &call);
}

static void print_block(const block *b, const strip_tiling *t, text *to) {
    cuda_print_type(to, "Element", b->pointwise.step->operands[0].type);
    PRINT_CONSTANTS(to, {"TERMS", b->terms}, {"WARPS", t->warps}, {"BLOCKS", t->blocks}, {"STAGES", t->stages},
                    {"POOLS", b->pool != NULL}, {"SHARED_BYTES", t->shared_bytes});
    row_source_print(first_program(b), to);
    row_program_print(&b->norm, "Norm", to);
    row_program_print(&b->pointwise, "Pointwise", to);
    row_program_print(&b->depthwise, "Depthwise", to);
}

static status build(sequence *to, const step *s, const char *config) {
    const preparation *how = to->with;
    block b;
    strip_tiling t = {config_number(config, "warps", 16, 0), config_number(config, "blocks", 8, 0)};
    if (!accepts(how, s, &b) || !complete(&b, &how->device->target, &t))
        return unsuited("not a 1x1 and a depthwise convolution that suit this tiling");
    const view *matrix = &b.pointwise.step->operands[1];
    const int64_t strips = ceil_div(b.width, STRIP_RESULTS), band_blocks = b.images * strips * t.slabs;
    const int64_t even_rows =
        band_rows(b.height, band_blocks, (int64_t)t.blocks * how->device->multiprocessors, START_ROWS);
    const int64_t rows = round_up(even_rows + 2, STRIP_STAGE_ROWS) - 2; /* with its borders, a band is whole stages */
    const int64_t bands = ceil_div(b.height, rows);
    pointwise_depthwise_arguments a = {
        .source = b.source,
        .slabs = fast_divmod_make(t.slabs),
        .strips = fast_divmod_make(strips),
        .bands = fast_divmod_make(bands),
        .matrix_pitch = (int32_t)matrix->strides[2],
        .height = (int32_t)b.height,
        .width = (int32_t)b.width,
        .band_rows = (int32_t)rows,
        .waits_for_weights = row_program_follows_its_weights(how, &b.norm) ||
                             row_program_follows_its_weights(how, &b.pointwise) ||
                             row_program_follows_its_weights(how, &b.depthwise),
    };
    const location sums = sequence_reserve(to, b.pool ? 4 * b.images * bands * strips * b.depthwise.columns : 0);
    kernel_field fields[4 + 3 * ROW_PROGRAM_FIELDS] = {{&a.source.address, row_source_location(first_program(&b))},
                                                       {&a.matrix, location_of(matrix)},
                                                       {&a.filters, location_of(&b.depthwise.step->operands[1])},
                                                       {&a.sums, sums}};
    kernel_call call = {NULL,
                        cuda_grid_of(band_blocks * bands, 32 * t.warps, t.shared_bytes, 1),
                        &a,
                        sizeof a,
                        .fields = fields,
                        .field_count = b.pool ? 4 : 3};
    row_program_bind(&b.norm, &a.norm, &call);
    row_program_bind(&b.pointwise, &a.pointwise, &call);
    row_program_bind(&b.depthwise, &a.depthwise, &call);
    text source = {.allocator = how->device->allocator};
    print_block(&b, &t, &source);
    TRY(sequence_append_generated(to, "sm80/pointwise_depthwise", &source, call));
    return b.pool ? append_pool(to, &b, sums, bands * strips) : NULL;
}

RUN_TACTIC(sm80_pointwise_depthwise, "cuda.mma_pointwise_depthwise", claim, propose, build);
