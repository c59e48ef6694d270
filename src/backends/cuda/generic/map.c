#include "backends/cuda/generic/map.h"

#include "backends/cuda/codegen/generator.h"
#include "base/arith.h"
#include "plan/step.h"

enum {
    THREADS = 256,
    FEW_THREADS = 64,
    TILE_BITS = 11,
    TILE_SIDE_BITS = 6,
    TILE_POINTS_MIN = 512,
    BUNDLED_LOOP_MAX = 4,
    BUNDLE_MAX = 8,
    BUNDLE_VALUES_MAX = 32,
    LARGE_LOAD_SHARE = 64,
    TUNED_POINTS_MIN = 1 << 20,
    CELL_BYTES_MAX = 8
};

static int vector_lanes(const program *p) {
    int lanes = program_lanes(p, &p->store.at, p->loop_count - 1);
    bool part_filled = lanes * dtype_size(p->store.stored) < 16 && lanes < LANES_MAX;
    bool short_loop = p->loop_count > 1 && p->loops[p->loop_count - 1].size <= 64;
    /* Narrow vectors are for short, fixed loops, such as over 12 channels; a long one has only two classes. */
    return part_filled && !short_loop ? 1 : lanes;
}

/* Whether a load of a good part of the points has this property along the loop: it repeats, or else it skips. */
static bool large_load_along(const program *p, int along, bool repeats) {
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
        if (i->kind == INSTRUCTION_LOAD && (repeats ? !i->at.strides[along] : abs_i64(i->at.strides[along]) > 1) &&
            access_points(p, &i->at) * LARGE_LOAD_SHARE >= program_points(p))
            return true;
    return false;
}

/* Short loops along which a large load repeats, as in an upsampling. A thread that covers them loads it once. */
static loop_set repeating_loops(const program *p, int lanes) {
    loop_set found = 0;
    int64_t points = 1;
    for (int n = p->loop_count - 2; n >= 0; n--) {
        int64_t more = points * p->loops[n].size;
        if (p->loops[n].size <= BUNDLED_LOOP_MAX && more <= BUNDLE_MAX && more * lanes <= BUNDLE_VALUES_MAX &&
            large_load_along(p, n, true)) {
            found |= (loop_set)1 << n;
            points = more;
        }
    }
    return found;
}

/* Defines place_in_bundle(u, point), and returns how many points a bundle has. */
static int print_bundle(generator *g, loop_set bundled) {
    int points = 1;
    text_print(&g->text, "INLINE void place_in_bundle(int u, Point &p) {\n");
    for (int n = g->program->loop_count - 1; n >= 0; n--)
        if (bundled >> n & 1) {
            text_print(&g->text, "p.i[%d] = u / %d %% %d;\n", n, points, (int)g->program->loops[n].size);
            points *= (int)g->program->loops[n].size;
        }
    text_print(&g->text, "}\n");
    return points;
}

/* More lanes than the last loop has points are in pairs. */
static status compile_vectors(generator *g, sequence *to, const program *p, int lanes, bool bundles, int64_t *threads) {
    bool in_pairs = lanes > 1 && lanes > p->loops[p->loop_count - 1].size;
    loop_set bundled = bundles && !in_pairs ? repeating_loops(p, lanes) : 0;
    int loops[LOOP_MAX], loop_count = 0;
    for (int n = 0; n < p->loop_count - in_pairs; n++)
        if (!(bundled >> n & 1))
            loops[loop_count++] = n;
    generator_open(g, to, p, p->loop_count - 1 - in_pairs);
    g->in_pairs = in_pairs;
    int bundle = print_bundle(g, bundled);
    int thread_items = (int)ceil_div(lanes * dtype_size(p->store.stored) >= 16 ? 2 : 4, bundle);
    generator_constant(g, "THREADS", THREADS);
    generator_constant(g, "LANES", lanes);
    generator_constant(g, "BUNDLE", bundle);
    generator_constant(g, "ITEMS", thread_items);
    int64_t items = generator_locator(g, "locate", loops, loop_count, lanes);
    generator_number(g, "item_count", items);
    /* What does not vary along the outermost loop is small, and comes from the cache when it is needed. */
    generator_functor_along(g, "Map", p->instruction_count - 1, lanes, loop_count ? (loop_set)1 << loops[0] : 0);
    generator_store(g, lanes);
    *threads = ceil_div(items, thread_items);
    return generator_compile(g, "generic/map");
}

static status generate_vectors(sequence *to, const program *p, int lanes, bool bundles, bool is_output) {
    generator g;
    int64_t threads;
    /* The last axis of an output often has any size. With its unaligned kernel in the engine, such a size compiles
     * nothing. */
    if (lanes > 1 && is_output)
        TRY(compile_vectors(&g, to, p, 1, bundles, &threads));
    TRY(compile_vectors(&g, to, p, lanes, bundles, &threads));
    int64_t multiprocessors = to->with->device->target.multiprocessors;
    int block = threads < 2 * multiprocessors * THREADS ? FEW_THREADS : THREADS;
    return generator_launch(&g, ceil_div(threads, block), block, 0);
}

/* A model's layers repeat, and printing a kernel is the greater part of preparing it. */
static status build_vectors(sequence *to, const step *s, const char *config) {
    if (s->kind != STEP_MAP)
        return unsuited("not an elementwise step");
    const program *p = &s->program;
    int lanes = config_setting(config, "scalar", 0) ? 1 : vector_lanes(p);
    if (config_setting(config, "pairs", 0) && program_stores_pairs(p))
        lanes = LANES_MAX;
    bool bundles = config_setting(config, "bundles", 0), is_output = location_moves(to, (location){p->store.buffer, 0});
    table *notes = to->with->notes;
    digest key = digest_add(program_digest(p), lanes << 2 | bundles << 1 | is_output);
    const kernel_call *earlier = notes ? table_get(notes, key) : NULL;
    if (earlier)
        return generator_launch_again(to, earlier, p);
    TRY(generate_vectors(to, p, lanes, bundles, is_output));
    TRY_ALLOC(!notes || table_put(notes, key, sequence_last_call(to)));
    return NULL;
}

/* Where a load skips along the store's loop, neighbouring threads read closer together if each takes one point. */
static void propose_vectors(const preparation *with, const step *s, candidates *out) {
    (void)with;
    if (s->kind != STEP_MAP)
        return;
    const program *p = &s->program;
    int lanes = vector_lanes(p);
    if (program_stores_pairs(p))
        candidates_add(out, "pairs=1");
    candidates_add(out, "scalar=0 bundles=0");
    if (program_points(p) < TUNED_POINTS_MIN)
        return;
    if (repeating_loops(p, lanes))
        candidates_add(out, "scalar=0 bundles=1");
    if (lanes > 1 && large_load_along(p, p->loop_count - 1, false))
        candidates_add(out, "scalar=1 bundles=%d", repeating_loops(p, 1) != 0);
}

static bool reads_across(const program *p, const instruction *i, int along) {
    return i->kind == INSTRUCTION_LOAD && i->at.strides[along] == 1 && abs_i64(i->at.strides[p->loop_count - 1]) > 1;
}

/* A loop along which some load is contiguous though the store is not; -1 if there is none, if a tile would be
 * mostly empty, or if the store's loop is so short that one thread covers it. */
static int crossing_loop(const program *p) {
    if (p->loop_count < 2 || p->loops[p->loop_count - 1].size <= LANES_MAX)
        return -1;
    for (int id = 0; id < p->instruction_count; id++)
        for (int n = p->loop_count - 2; n >= 0; n--)
            if (reads_across(p, &p->instructions[id], n) &&
                p->loops[n].size * p->loops[p->loop_count - 1].size >= TILE_POINTS_MIN)
                return n;
    return -1;
}

static int bits_to_cover(int64_t size, int limit) {
    int bits = 1;
    while (bits < limit && ((int64_t)1 << bits) < size)
        bits++;
    return bits;
}

static void print_tiled_functor(generator *g, int read_loop) {
    const program *p = g->program;
    bool fetched[INSTRUCTION_MAX];
    int64_t cell_bytes = 0;
    for (int id = 0; id < p->instruction_count; id++) {
        const instruction *i = &p->instructions[id];
        int64_t size_bytes = reads_across(p, i, read_loop) ? dtype_size(i->stored) : 0;
        fetched[id] = size_bytes && round_up(cell_bytes, size_bytes) + size_bytes <= CELL_BYTES_MAX;
        cell_bytes = fetched[id] ? round_up(cell_bytes, size_bytes) + size_bytes : cell_bytes;
    }
    generator_functor(g, "Map", p->instruction_count - 1, 1, fetched);
}

static status build_tiles(sequence *to, const step *s, const char *config) {
    (void)config;
    const program *p = &s->program;
    int read_loop = s->kind == STEP_MAP ? crossing_loop(p) : -1, write_loop = p->loop_count - 1;
    if (read_loop < 0)
        return unsuited("no load runs across the store");
    int64_t read_size = p->loops[read_loop].size, write_size = p->loops[write_loop].size;
    int read_bits = bits_to_cover(read_size, (int)max_i64(TILE_SIDE_BITS, TILE_BITS - bits_to_cover(write_size, 5)));
    int64_t read_tiles = ceil_div(read_size, 1 << read_bits);
    int64_t write_tiles = ceil_div(write_size, 1 << (TILE_BITS - read_bits));
    int rest[LOOP_MAX], rest_count = 0;
    for (int n = 0; n < write_loop; n++)
        if (n != read_loop)
            rest[rest_count++] = n;

    generator g;
    generator_open(&g, to, p, write_loop);
    generator_constant(&g, "THREADS", THREADS);
    generator_constant(&g, "TILE_BITS", TILE_BITS);
    generator_constant(&g, "TILE", 1 << TILE_BITS);
    generator_constant(&g, "READ_LOOP", read_loop);
    generator_number(&g, "read_side_bits", read_bits);
    generator_number(&g, "read_size", read_size);
    generator_number(&g, "write_size", write_size);
    generator_number(&g, "read_tiles", read_tiles);
    generator_number(&g, "write_tiles", write_tiles);
    int64_t planes = generator_locator(&g, "locate_rest", rest, rest_count, 1);
    print_tiled_functor(&g, read_loop);
    generator_store(&g, 1);
    TRY(generator_compile(&g, "generic/map_tiled"));
    return generator_launch(&g, planes * read_tiles * write_tiles, THREADS, 0);
}

static void propose_tiles(const preparation *with, const step *s, candidates *out) {
    (void)with;
    if (s->kind == STEP_MAP && crossing_loop(&s->program) >= 0)
        candidates_add(out, "tiles");
}

SEQUENCE_TACTIC(map, "cuda.map", propose_vectors, build_vectors);
SEQUENCE_TACTIC(map_tiled, "cuda.map_tiled", propose_tiles, build_tiles);

status map_append(sequence *to, const step *map) {
    return (crossing_loop(&map->program) >= 0 ? build_tiles : build_vectors)(to, map, NULL);
}

status map_append_copy(sequence *to, const view *from, const view *into) {
    step copy;
    instruction load;
    step_copy(from, into, &load, &copy);
    return map_append(to, &copy);
}

/* Returns the instruction that says `guard` holds and that the index of loop `along` is within the unpadded part. */
static int push_guard(program *p, int guard, int along, int64_t before, int64_t extent) {
    instruction inside = {INSTRUCTION_INSIDE, INGOT_BOOL, {NO_OPERAND, NO_OPERAND, NO_OPERAND}, .extent = extent};
    inside.at.offset = -before;
    inside.at.strides[along] = 1;
    int id = p->instruction_count++;
    p->instructions[id] = inside;
    if (guard != NO_OPERAND)
        p->instructions[p->instruction_count++] =
            (instruction){INSTRUCTION_APPLY, INGOT_BOOL, {guard, id, NO_OPERAND}, OP_AND};
    return p->instruction_count - 1;
}

status map_append_pad(sequence *to, const view *from, const int64_t *before, const view *into) {
    instruction instructions[2 * RANK_MAX + 1];
    step pad = {.kind = STEP_MAP, .program = {.instructions = instructions}};
    program *p = &pad.program;
    instruction load = {.kind = INSTRUCTION_LOAD,
                        .type = dtype_computed(from->type),
                        .operands = {NO_OPERAND, NO_OPERAND, NO_OPERAND},
                        .buffer = from->buffer,
                        .stored = from->type,
                        .at.offset = from->offset};
    for (int axis = 0; axis < into->shape.rank; axis++) {
        if (into->shape.dims[axis] == 1)
            continue;
        int n = p->loop_count++;
        p->loops[n].size = into->shape.dims[axis];
        p->store.at.strides[n] = into->strides[axis];
        load.at.strides[n] = from->strides[axis];
        load.at.offset -= before[axis] * from->strides[axis];
        if (from->shape.dims[axis] != into->shape.dims[axis])
            load.operands[0] = push_guard(p, load.operands[0], n, before[axis], from->shape.dims[axis]);
    }
    instructions[p->instruction_count++] = load;
    p->store.buffer = into->buffer;
    p->store.stored = into->type;
    p->store.at.offset = into->offset;
    program_simplify_loops(p);
    return map_append(to, &pad);
}

status map_append_finish(sequence *to, const step *product, int from, const view *partial) {
    step finish;
    instruction instructions[INSTRUCTION_MAX];
    step_finish_as_map(product, from, partial, instructions, &finish);
    return map_append(to, &finish);
}

status map_append_watch(sequence *to, const step *product) {
    step scan;
    instruction load;
    step_copy(&product->output, &product->output, &load, &scan);
    scan.program.store.watch = product->program.store.watch;
    return scan.program.store.watch ? map_append(to, &scan) : NULL;
}
