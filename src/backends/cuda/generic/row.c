#include "backends/cuda/generic/row.h"

#include "backends/cuda/codegen/expression.h"
#include "base/arith.h"

enum {
    RESIDENT_THREADS_MAX = 512,
    RESIDENT_THREADS = 128,
    RESIDENT_VALUES_MAX = 40,
    RESIDENT_ITEMS_MAX = 8,
    STREAMING_THREADS = 256,
    THREADS_PER_MULTIPROCESSOR = 1024,
    STATE_BYTES_MAX = 24
};

static const affine *largest_prologue_load(const program *p, const instruction *row) {
    bool needed[INSTRUCTION_MAX] = {false};
    const affine *largest = NULL;
    needed[row->operands[0]] = true;
    for (int id = row->operands[0]; id >= 0; id--) {
        const instruction *i = &p->instructions[id];
        for (int k = 0; needed[id] && k < cuda_operand_count(i); k++)
            if (i->operands[k] != NO_OPERAND)
                needed[i->operands[k]] = true;
        if (needed[id] && i->kind == INSTRUCTION_LOAD &&
            (!largest || access_points(p, &i->at) >= access_points(p, largest)))
            largest = &i->at;
    }
    return largest ? largest : &p->store.at;
}

static int64_t spread(const affine *at, int along) {
    return at->strides[along] ? abs_i64(at->strides[along]) : INT64_MAX;
}

/* The instruction that needs the whole row of results: a store to team memory, or the row's scaling. NULL if none. */
static const instruction *whole_row_use(const program *p) {
    const instruction *store = program_find(p, INSTRUCTION_STORE);
    return store && store->buffer == IN_TEAM_MEMORY ? store : program_find(p, INSTRUCTION_SCALE_ROW);
}

/* Of two loops that read the same neighbours, as a window's do, the one that is kept goes inside. */
static bool lies_inside(const row_loops *rows, int a, int b) {
    int64_t first = spread(rows->read, a), second = spread(rows->read, b);
    if (whole_row_use(rows->program) && rows->program->loops[a].reduced != rows->program->loops[b].reduced)
        return rows->program->loops[a].reduced; /* only a row in registers can be quantised */
    return first < second || (first == second && !rows->program->loops[a].reduced && rows->program->loops[b].reduced);
}

row_loops row_loops_of(const step *s, const program *p) {
    row_loops rows = {.step = s, .program = p, .row = program_row(p), .row_count = 1, .row_length = 1};
    rows.read = largest_prologue_load(p, rows.row);
    for (int n = 0; n < p->loop_count; n++) {
        int at = n;
        for (; at && lies_inside(&rows, rows.order[at - 1], n); at--)
            rows.order[at] = rows.order[at - 1];
        rows.order[at] = n;
    }
    for (int k = 0; k < p->loop_count; k++) {
        int n = rows.inner = rows.order[k];
        bool reduced = p->loops[n].reduced;
        *(reduced ? &rows.reduced[rows.reduced_count++] : &rows.kept[rows.kept_count++]) = n;
        *(reduced ? &rows.reduced_set : &rows.kept_set) |= (loop_set)1 << n;
        *(reduced ? &rows.row_length : &rows.row_count) *= p->loops[n].size;
    }
    return rows;
}

static dtype value_type(const row_loops *rows) {
    return rows->program->instructions[rows->row->operands[0]].type;
}

static bool reduces(const row_loops *rows) {
    return rows->step->op->id == PRIMITIVE_REDUCE;
}

static bool finds_position(const row_loops *rows) {
    reduce_kind kind = rows->step->attributes.reduce.kind;
    return reduces(rows) && (kind == REDUCE_ARGMAX || kind == REDUCE_ARGMIN);
}

void row_print_reduction(text *to, reduce_kind kind, const char *type, const char *name) {
    static const char *const reductions[][2] = {
        [REDUCE_SUM] = {"Sum", ""},
        [REDUCE_MEAN] = {"Mean", ""},
        [REDUCE_PRODUCT] = {"Product", ""},
        [REDUCE_MAX] = {"Extreme", ", true"},
        [REDUCE_MIN] = {"Extreme", ", false"},
        [REDUCE_ARGMAX] = {"Position", ", true"},
        [REDUCE_ARGMIN] = {"Position", ", false"},
        [REDUCE_REPLACE] = {"Replace", ""},
    };
    text_print(to, "typedef %s<%s%s> %s;\n", reductions[kind][0], type, reductions[kind][1], name);
}

void row_print_primitive(generator *g, const row_loops *rows) {
    const attributes *how = &rows->step->attributes;
    const char *type = cuda_value_type(value_type(rows));
    bool is_norm = rows->step->op->id == PRIMITIVE_NORM;
    text_print(&g->text, "#include \"generic/statistics.cuh\"\n");
    if (rows->step->op->id == PRIMITIVE_QUANTIZE_ROWS)
        text_print(&g->text, "typedef void Row;\n");
    else if (reduces(rows))
        row_print_reduction(&g->text, how->reduce.kind, type, "Row");
    else if (is_norm)
        text_print(&g->text, "typedef Norm<%s, %d, %d> Row;\n", type, how->norm.centred, how->norm.clamped);
    else
        text_print(&g->text, "typedef Softmax<%s, %d, %d, APPROXIMATE> Row;\n", type, how->softmax.logarithm,
                   rows->zero_masked);
    generator_real(g, "parameter", value_type(rows) == INGOT_FLOAT64 ? INGOT_FLOAT64 : INGOT_FLOAT32,
                   is_norm ? how->norm.epsilon : (double)rows->row_length);
}

static int64_t power_of_two_at_least(int64_t n) {
    int64_t power = 1;
    while (power < n)
        power *= 2;
    return power;
}

static int lanes_of(const row_loops *rows) {
    return rows->in_pairs ? LANES_MAX : program_lanes(rows->program, rows->read, rows->inner);
}

static bool runs_along(const row_loops *rows) {
    return rows->program->loop_count && rows->program->loops[rows->inner].reduced;
}

static int64_t busy_threads(const preparation *with) {
    return (int64_t)with->device->target.multiprocessors * THREADS_PER_MULTIPROCESSOR;
}

/* A row that is quantised has no other kernel, so it may go in many small pieces. */
static int items_max(const row_loops *rows) {
    const bool is_long = rows->row_length > (int64_t)RESIDENT_THREADS_MAX * RESIDENT_ITEMS_MAX * lanes_of(rows);
    return is_long && whole_row_use(rows->program) ? RESIDENT_VALUES_MAX : RESIDENT_ITEMS_MAX;
}

/* The threads that hold a row with `items` vectors each; 0 if they cannot. */
static int resident_team(const row_loops *rows, int items) {
    int lanes = lanes_of(rows);
    if (reduces(rows) || !runs_along(rows) || items < 1 || items > items_max(rows) ||
        items * lanes > RESIDENT_VALUES_MAX)
        return 0;
    int64_t team = ceil_div(rows->row_length / lanes, items);
    team = team <= 32 ? power_of_two_at_least(team) : round_up(team, 32);
    return team <= RESIDENT_THREADS_MAX ? (int)team : 0;
}

/* A small problem wants every thread that it can use. A large one wants many loads in flight, no idle lanes, whole
 * cache lines, and a row in one warp. */
static double resident_merit(const preparation *with, const row_loops *rows, int items) {
    int team = resident_team(rows, items), lanes = lanes_of(rows);
    int64_t vectors = rows->row_length / lanes;
    if (!team)
        return 0;
    if (rows->row_count * vectors <= busy_threads(with))
        return 1.0 / items;
    return (double)vectors / (team * items) *
           (items == 1   ? 0.6
            : items == 2 ? 0.85
                         : 1) *
           (team > 32 ? 0.9 : 1) * (team * lanes < 64 ? 0.5 + team * lanes / 128.0 : 1);
}

/* The best count of items other than `except`; 0 if there is none. */
static int best_items(const preparation *with, const row_loops *rows, int except) {
    int best = 0;
    for (int items = 1; items <= items_max(rows); items++)
        if (items != except && resident_merit(with, rows, items) > resident_merit(with, rows, best))
            best = items;
    return best;
}

/* Returns the shared memory that each row needs. */
static int64_t print_resident_functors(generator *g, const row_loops *rows, int lanes) {
    const program *p = rows->program;
    const instruction *second = whole_row_use(p);
    const int last = p->instruction_count - 1, second_id = second ? (int)(second - p->instructions) : 0;
    row_print_primitive(g, rows);
    generator_functor_along(g, "Prologue", rows->row->operands[0], lanes, rows->kept_set);
    generator_functor_along(g, "Epilogue", second ? second->operands[0] : last, lanes, rows->kept_set);
    generator_store(g, lanes);
    if (!second)
        return 0;
    if (second->kind == INSTRUCTION_SCALE_ROW) {
        text_print(&g->text, "#define SCALE_AT at_%d\ntypedef %s Code;\n", second_id,
                   cuda_stored_type(p->store.stored));
        return 0;
    }
    const int64_t row_bytes = round_up(rows->row_length * dtype_size(second->stored), 16);
    text_print(&g->text, "#define SHARED_AT at_%d\n", second_id);
    generator_number(g, "row_bytes", row_bytes);
    generator_functor_along(g, "Follower", last, lanes, 0);
    return row_bytes;
}

status row_append_resident(sequence *to, const row_loops *rows, int items) {
    int team = resident_team(rows, items), lanes = lanes_of(rows);
    if (!team)
        return unsuited("the row does not fit in registers");
    const int block_rows = team <= 32 ? RESIDENT_THREADS / team : 1;
    generator g;
    generator_open(&g, to, rows->program, rows->inner - rows->in_pairs);
    g.in_pairs = rows->in_pairs;
    generator_constant(&g, "THREADS", RESIDENT_THREADS_MAX);
    generator_constant(&g, "LANES", lanes);
    generator_constant(&g, "ITEMS", items);
    generator_number(&g, "team_size", team);
    generator_number(&g, "row_count", generator_locator(&g, "locate_row", rows->kept, rows->kept_count, lanes));
    generator_number(&g, "item_count",
                     generator_locator(&g, "locate_item", rows->reduced, rows->reduced_count - rows->in_pairs, lanes));
    g.shared_bytes = (int)(block_rows * print_resident_functors(&g, rows, lanes));
    TRY(generator_compile(&g, "generic/row_resident"));
    return generator_launch(&g, ceil_div(rows->row_count, block_rows), block_rows * team, 0);
}

void row_propose_resident(const preparation *with, const row_loops *rows, candidates *out) {
    int best = best_items(with, rows, 0), second = best_items(with, rows, best);
    if (best)
        candidates_add(out, "items=%d", best);
    if (second)
        candidates_add(out, "items=%d", second);
}

static void propose_resident(const preparation *with, const step *s, candidates *out) {
    if (s->kind != STEP_ROW)
        return;
    row_loops rows = row_loops_of(s, &s->program);
    row_propose_resident(with, &rows, out);
}

static status build_resident(sequence *to, const step *s, const char *config) {
    if (s->kind != STEP_ROW)
        return unsuited("not a row step");
    row_loops rows = row_loops_of(s, &s->program);
    return row_append_resident(to, &rows, config_setting(config, "items", 0));
}

/* The threads that share a row: enough to fill the GPU, and along a row enough to read whole cache lines. */
static int streaming_team(const preparation *with, const row_loops *rows, int64_t columns, int64_t items) {
    int64_t to_fill = power_of_two_at_least(ceil_div(busy_threads(with), columns));
    int64_t useful = power_of_two_at_least(ceil_div(items, 4));
    if (runs_along(rows))
        return (int)min_i64(min_i64(max_i64(to_fill, 32), useful), STREAMING_THREADS);
    int64_t width = min_i64(power_of_two_at_least(columns), lanes_of(rows) > 1 ? 8 : 32);
    return items < 16 ? 1 : (int)min_i64(min_i64(to_fill, useful), STREAMING_THREADS / width);
}

static void print_streaming_functors(generator *g, const row_loops *rows, int lanes) {
    int result_lanes = reduces(rows) && runs_along(rows) ? 1 : lanes;
    row_print_primitive(g, rows);
    generator_functor_along(g, "Prologue", rows->row->operands[0], lanes, rows->reduced_set);
    if (finds_position(rows)) {
        text_print(&g->text, "#define HAS_POSITIONS\n");
        generator_functor_along(g, "Positions", rows->row->operands[1], lanes, 0);
    }
    generator_functor_along(g, "Epilogue", rows->program->instruction_count - 1, result_lanes, 0);
    generator_store(g, result_lanes);
}

static status append_streaming(sequence *to, const row_loops *rows) {
    int lanes = lanes_of(rows);
    generator g;
    generator_open(&g, to, rows->program, rows->inner);
    int64_t columns = generator_locator(&g, "locate_row", rows->kept, rows->kept_count, lanes);
    int64_t items = generator_locator(&g, "locate_item", rows->reduced, rows->reduced_count, lanes);
    int team = streaming_team(to->with, rows, columns, items);
    int64_t blocks = ceil_div(columns, STREAMING_THREADS / team);
    int64_t splits = min_i64(busy_threads(to->with) / STREAMING_THREADS / blocks, items / team / 8);
    splits = splits < 3 ? 1 : splits;
    generator_constant(&g, "THREADS", STREAMING_THREADS);
    generator_constant(&g, "LANES", lanes);
    generator_constant(&g, "ALONG", runs_along(rows));
    generator_number(&g, "row_count", columns);
    generator_number(&g, "item_count", items);
    generator_number(&g, "team_size", team);
    generator_number(&g, "column_blocks", blocks);
    generator_number(&g, "split_count", splits);
    generator_pointer(&g, "workspace",
                      sequence_reserve(to, splits > 1 ? rows->row_count * splits * STATE_BYTES_MAX : 0));
    int phase = generator_number(&g, "phase", splits > 1 ? PHASE_SUMMARISE : PHASE_SUMMARISE | PHASE_APPLY);
    print_streaming_functors(&g, rows, lanes);
    TRY(generator_compile(&g, "generic/row_streaming"));
    TRY(generator_launch(&g, blocks * splits, STREAMING_THREADS, 0));
    g.numbers[phase] = PHASE_APPLY;
    return splits > 1 ? generator_launch(&g, reduces(rows) ? blocks : blocks * splits, STREAMING_THREADS, 0) : NULL;
}

static void propose_streaming(const preparation *with, const step *s, candidates *out) {
    (void)with;
    if (s->kind == STEP_ROW && !whole_row_use(&s->program))
        candidates_add(out, "streaming");
}

static status build_streaming(sequence *to, const step *s, const char *config) {
    (void)config;
    if (s->kind != STEP_ROW || whole_row_use(&s->program))
        return unsuited("not a row step that can be done in pieces");
    row_loops rows = row_loops_of(s, &s->program);
    return append_streaming(to, &rows);
}

SEQUENCE_TACTIC(row_resident, "cuda.row_resident", propose_resident, build_resident);
SEQUENCE_TACTIC(row_streaming, "cuda.row_streaming", propose_streaming, build_streaming);

status row_append_softmax(sequence *to, const step *softmax, bool zero_masked) {
    row_loops rows = row_loops_of(softmax, &softmax->program);
    rows.zero_masked = zero_masked;
    int items = best_items(to->with, &rows, 0);
    return items ? row_append_resident(to, &rows, items) : append_streaming(to, &rows);
}
