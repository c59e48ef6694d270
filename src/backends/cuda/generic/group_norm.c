/* The tactic for norms over the pixels of channels-last images and over groups of their channels, and for
 * their moments. */
#include "backends/cuda/generic/moments.h"
#include "backends/cuda/generic/row.h"
#include "base/arith.h"
#include "plan/step.h"

enum {
    /* A multiprocessor holds three blocks of the first size, or two of the second. */
    THREADS = 256,
    LONE_THREADS = 384,
    MULTIPROCESSOR_THREADS = 768,
    CLUSTER_MAX = 8,
    STATE_BYTES = 12,
    PIXELS_MIN = 16,
    STARVED_BLOCKS = 100,
    SMALL_STEP_BYTES = 16 << 20,
    /* Bounds the rounding in one thread's sums. */
    THREAD_PIXELS_MAX = 4096,
    THREAD_PIXELS_MIN = 4
};

/* The step with its groups and their channels as one loop, the channel loop. */
typedef struct images {
    program program;
    row_loops rows;
    int lanes;
    int64_t channels, group_channels, pixels, count;
    int pixel_loops[LOOP_MAX], image_loops[LOOP_MAX], pixel_loop_count, image_loop_count;
} images;

static bool continues(const program *p, const affine *at, int outer, int inner) {
    return at->strides[outer] == at->strides[inner] * p->loops[inner].size;
}

/* Leaves `outer` as a loop of size 1 that nothing depends on. */
static bool join_loops(program *p, int outer, int inner, arena *memory) {
    bool joins = continues(p, &p->store.at, outer, inner);
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
        joins &= !instruction_has_address(i) || continues(p, &i->at, outer, inner);
    instruction *copy = joins ? arena_copy(memory, p->instructions, (size_t)p->instruction_count * sizeof *copy) : NULL;
    if (!copy)
        return false;
    p->instructions = copy;
    for (int id = 0; id < p->instruction_count; id++)
        copy[id].at.strides[outer] = 0;
    p->store.at.strides[outer] = 0;
    p->loops[inner].size *= p->loops[outer].size;
    p->loops[outer].size = 1;
    return true;
}

static void sort_loops(images *of) {
    of->pixels = of->count = 1;
    for (int k = 0; k + 1 < of->program.loop_count; k++) {
        int n = of->rows.order[k];
        const loop *l = &of->program.loops[n];
        if (l->size == 1)
            continue;
        *(l->reduced ? &of->pixel_loops[of->pixel_loop_count++] : &of->image_loops[of->image_loop_count++]) = n;
        *(l->reduced ? &of->pixels : &of->count) *= l->size;
    }
}

static bool is_moments(const step *s) {
    return s->op && s->op->id == PRIMITIVE_MOMENTS;
}

/* The norm that has these moments, whose results are never stored. NULL when out of memory. */
static const step *norm_of_moments(const step *moments, arena *memory) {
    const view *x = moments->operands;
    step norm = {STEP_ROW, primitive_get(PRIMITIVE_NORM), moments->attributes};
    program *p = &norm.program;
    *p = (program){.instruction_count = 2, .store = {x->buffer, x->type, {x->offset}}};
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (x->shape.dims[axis] > 1) {
            p->store.at.strides[p->loop_count] = x->strides[axis];
            p->loops[p->loop_count++] = (loop){x->shape.dims[axis], axis % 2};
        }
    const instruction both[] = {{INSTRUCTION_LOAD,
                                 INGOT_FLOAT32,
                                 {NO_OPERAND, NO_OPERAND, NO_OPERAND},
                                 .buffer = x->buffer,
                                 .stored = x->type,
                                 .at = p->store.at},
                                {INSTRUCTION_ROW, INGOT_FLOAT32, {0, NO_OPERAND, NO_OPERAND}}};
    return (p->instructions = arena_copy(memory, both, sizeof both)) ? arena_copy(memory, &norm, sizeof norm) : NULL;
}

static bool find_images(const step *s, arena *memory, images *out) {
    s = is_moments(s) ? norm_of_moments(s, memory) : s;
    if (!s || s->kind != STEP_ROW || s->op->id != PRIMITIVE_NORM || s->program.loop_count < 2 ||
        program_find(&s->program, INSTRUCTION_SCALE_ROW))
        return false;
    *out = (images){.program = s->program, .rows = row_loops_of(s, &s->program)};
    program *p = &out->program;
    int inner = out->rows.inner, outer = out->rows.order[p->loop_count - 2];
    if (out->rows.row->type != INGOT_FLOAT32 || out->rows.read->strides[inner] != 1)
        return false;
    out->group_channels = p->loops[inner].reduced ? p->loops[inner].size : 1;
    affine read = *out->rows.read;
    if (p->loops[inner].reduced && !p->loops[outer].reduced && out->rows.reduced_count > 1 &&
        join_loops(p, outer, inner, memory))
        read.strides[outer] = 0;
    out->channels = p->loops[inner].size;
    out->lanes = program_lanes(p, &read, inner);
    sort_loops(out);
    return out->pixels >= PIXELS_MIN;
}

typedef struct tiling {
    int slab_channels, launches;
    int blocks;     /* to a multiprocessor: 3, or 1 for fewer summaries to merge */
    int64_t groups; /* in a slab; 0 if no slab fits a block */
    int64_t slabs, splits;
} tiling;

static int block_threads(const tiling *t) {
    return t->blocks == 1 ? LONE_THREADS : THREADS;
}

/* The slab is the narrowest with at least `slab_channels`, or else the widest there is. */
static tiling complete(const preparation *with, const images *of, tiling t) {
    const target *gpu = &with->device->target;
    for (int64_t groups = 1; groups <= THREADS && t.groups * of->group_channels < t.slab_channels; groups++) {
        int64_t channels = groups * of->group_channels;
        if (of->channels % channels == 0 && channels % of->lanes == 0 && channels / of->lanes <= THREADS)
            t.groups = groups;
    }
    if (!t.groups)
        return t;
    int64_t runs = ceil_div(of->pixels, block_threads(&t) / (t.groups * of->group_channels / of->lanes));
    t.slabs = of->channels / (t.groups * of->group_channels);
    t.splits = min_i64((int64_t)gpu->multiprocessors * t.blocks / (of->count * t.slabs), runs / THREAD_PIXELS_MIN);
    t.splits = max_i64(t.splits, ceil_div(runs, THREAD_PIXELS_MAX));
    if (t.launches == 1)
        t.splits = min_i64(t.splits, gpu->has_clusters ? CLUSTER_MAX : 1);
    t.launches = t.launches == 1 || t.splits == 1 ? 1 : 2;
    return runs > t.splits * THREAD_PIXELS_MAX ? (tiling){0} : t;
}

static void propose_choices(const preparation *with, const step *s, const images *of, candidates *out) {
    static const tiling choices[] = {{64, 2, 3}, {128, 2, 1}, {512, 2, 1}, {512, 2, 3},
                                     {64, 2, 1}, {64, 1, 1},  {128, 2, 3}, {32, 1, 3}};
    tiling seen[COUNT_OF(choices)];
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        tiling t = seen[i] = complete(with, of, choices[i]);
        /* One launch is no use on a large tensor if it leaves most of the GPU idle. */
        bool starved = of->count * t.slabs * t.splits < STARVED_BLOCKS && step_bytes(s) > SMALL_STEP_BYTES;
        bool is_new = t.groups && !((starved || is_moments(s)) && choices[i].launches == 1);
        for (size_t j = 0; j < i; j++)
            is_new &= seen[j].groups != t.groups || seen[j].splits != t.splits || seen[j].launches != t.launches ||
                      seen[j].blocks != t.blocks;
        if (is_new)
            candidates_add(out, "slab=%d launches=%d blocks=%d", t.slab_channels, choices[i].launches, t.blocks);
    }
}

static void propose(const preparation *with, const step *s, candidates *out) {
    arena scratch = {.allocator = with->device->allocator};
    images of;
    if (find_images(s, &scratch, &of))
        propose_choices(with, s, &of, out);
    arena_release(&scratch);
}

static void print_functors(generator *g, const images *of) {
    loop_set pixels = 0;
    for (int k = 0; k < of->pixel_loop_count; k++)
        pixels |= (loop_set)1 << of->pixel_loops[k];
    generator_locator(g, "locate_image", of->image_loops, of->image_loop_count, 1);
    generator_locator(g, "locate_pixel", of->pixel_loops, of->pixel_loop_count, 1);
    row_print_primitive(g, &of->rows);
    generator_functor_along(g, "Prologue", of->rows.row->operands[0], of->lanes, pixels);
    generator_functor_along(g, "Epilogue", of->program.instruction_count - 1, of->lanes, pixels);
    generator_store(g, of->lanes);
}

/* Blocks are placed while the kernel before is ending, and the first multiprocessors that it leaves would take more
 * than their share. Asking for this much shared memory keeps them to it. */
static int64_t spreading_bytes(const target *gpu, const tiling *t, int64_t blocks) {
    int64_t share = ceil_div(blocks, gpu->multiprocessors);
    bool clustered = t->launches == 1 && t->splits > 1;
    bool may_crowd = gpu->has_pdl && !clustered && share < MULTIPROCESSOR_THREADS / block_threads(t);
    return may_crowd ? gpu->shared_bytes / (share + 1) : 0;
}

static status build(sequence *to, const step *s, const char *config) {
    images of;
    if (!find_images(s, to->with->arena, &of))
        return unsuited("not a norm over channels-last images");
    tiling t = complete(to->with, &of,
                        (tiling){config_setting(config, "slab", 0), config_setting(config, "launches", 0),
                                 config_setting(config, "blocks", 0)});
    if (!t.groups)
        return unsuited("a group does not fit a block");
    bool one_launch = t.launches == 1 && !is_moments(s);
    int team_bits = 0;
    while (t.groups << (team_bits + 1) <= THREADS)
        team_bits++;
    int64_t blocks = of.count * t.slabs * t.splits;

    generator g;
    generator_open(&g, to, &of.program, of.rows.inner);
    generator_constant(&g, "THREADS", block_threads(&t));
    generator_constant(&g, "BLOCKS_PER_SM", MULTIPROCESSOR_THREADS / block_threads(&t));
    generator_constant(&g, "LANES", of.lanes);
    generator_number(&g, "group_channels", of.group_channels);
    generator_number(&g, "slab_groups", t.groups);
    generator_number(&g, "image_slabs", t.slabs);
    generator_number(&g, "team_size_bits", team_bits);
    generator_number(&g, "split_count", t.splits);
    generator_number(&g, "pixel_count", of.pixels);
    const location summaries = sequence_reserve(to, one_launch && t.splits == 1 ? 0 : blocks * t.groups * STATE_BYTES);
    generator_pointer(&g, "workspace", summaries);
    int phase = generator_number(&g, "phase", one_launch ? PHASE_SUMMARISE | PHASE_APPLY : PHASE_SUMMARISE);
    print_functors(&g, &of);
    g.shared_bytes = (int)max_i64((int64_t)block_threads(&t) * of.lanes * STATE_BYTES,
                                  spreading_bytes(&to->with->device->target, &t, blocks));
    TRY(generator_compile(&g, "generic/group_norm"));
    TRY(generator_launch(&g, blocks, block_threads(&t), one_launch && t.splits > 1 ? (int)t.splits : 0));
    if (is_moments(s))
        return moments_append_merge(to, s, summaries, t.splits);
    g.numbers[phase] = PHASE_APPLY;
    return one_launch ? NULL : generator_launch(&g, blocks, block_threads(&t), 0);
}

SEQUENCE_TACTIC(group_norm, "cuda.group_norm", propose, build);
