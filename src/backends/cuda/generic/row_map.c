/* A norm or a softmax, and the map after it that reads each row in another order, as a rotary embedding does. The two
 * become one program for the kernel of cuda.row_resident, in which the row passes through shared memory. */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/generic/row.h"
#include "plan/step.h"

/* The loops that split those of both programs, the innermost first. */
typedef struct common_loops {
    int count;
    loop loops[LOOP_MAX];
    struct piece {
        int loop;
        int64_t scale;
    } pieces[2][LOOP_MAX]; /* what one pass of each is in the row step's loops, and in the map's */
} common_loops;

typedef struct joined {
    program program;
    instruction instructions[INSTRUCTION_MAX];
    row_loops rows;
} joined;

static unsigned claim(const step *first, int available) {
    if (available < 2 || first->kind != STEP_ROW || first->op->id == PRIMITIVE_REDUCE || first[1].kind != STEP_MAP)
        return 0;
    const program *row = &first->program, *map = &first[1].program;
    return (unsigned)(program_loads_from(map, row->store.buffer) && program_points(row) == program_points(map)) << 2;
}

/* Points with the same number in both nests are then the same point. */
static bool find_common_loops(const program *row, const program *map, common_loops *out) {
    const program *both[] = {row, map};
    struct piece at[] = {{row->loop_count - 1, 1}, {map->loop_count - 1, 1}};
    for (out->count = 0; at[0].loop >= 0; out->count++) {
        const int64_t left[] = {row->loops[at[0].loop].size / at[0].scale, map->loops[at[1].loop].size / at[1].scale};
        const int64_t size = left[left[1] < left[0]];
        if (out->count == LOOP_MAX || left[0] % size || left[1] % size)
            return false;
        out->loops[out->count] = (loop){size, row->loops[at[0].loop].reduced};
        for (int i = 0; i < 2; i++) {
            out->pieces[i][out->count] = at[i];
            at[i].scale *= size;
            if (at[i].scale == both[i]->loops[at[i].loop].size)
                at[i] = (struct piece){at[i].loop - 1, 1};
        }
    }
    return out->count;
}

static affine in_common_loops(const common_loops *common, int which, const affine *at) {
    affine out = {at->offset};
    for (int n = 0; n < common->count; n++)
        out.strides[common->count - 1 - n] =
            at->strides[common->pieces[which][n].loop] * common->pieces[which][n].scale;
    return out;
}

static void append_instructions(program *to, const program *from, const common_loops *common, int which) {
    const int first = to->instruction_count;
    for (const instruction *i = from->instructions; i < from->instructions + from->instruction_count; i++) {
        instruction *made = &to->instructions[to->instruction_count++];
        *made = *i;
        made->at = in_common_loops(common, which, &i->at);
        for (int k = 0; k < cuda_operand_count(i); k++)
            made->operands[k] += i->operands[k] == NO_OPERAND ? 0 : first;
    }
}

/* At this place along the first row. */
static int64_t value_in_row(const program *p, const affine *at, int64_t place) {
    int64_t value = at->offset;
    for (int n = p->loop_count - 1; place; place /= p->loops[n--].size)
        value += at->strides[n] * (place % p->loops[n].size);
    return value;
}

/* False only if the guard fails at this place in every row. */
static bool may_hold(const program *p, int guard, int64_t place) {
    const instruction *i = guard == NO_OPERAND ? NULL : &p->instructions[guard];
    if (i && i->kind == INSTRUCTION_APPLY && i->op == OP_AND)
        return may_hold(p, i->operands[0], place) && may_hold(p, i->operands[1], place);
    bool is_known = i && i->kind == INSTRUCTION_INSIDE;
    for (int n = 0; is_known && n < p->loop_count; n++)
        is_known = p->loops[n].reduced || !i->at.strides[n];
    return !is_known || (uint64_t)value_in_row(p, &i->at, place) < (uint64_t)i->extent;
}

/* Makes the access relative to its point's own row, as `stored` holds those. False if it may leave that row. */
static bool move_to_team_memory(const row_loops *rows, const affine *stored, instruction *access) {
    const program *p = rows->program;
    for (int k = 0; k < rows->kept_count; k++) {
        if (access->at.strides[rows->kept[k]] != stored->strides[rows->kept[k]])
            return false;
        access->at.strides[rows->kept[k]] = 0;
    }
    access->at.offset -= stored->offset;
    access->buffer = IN_TEAM_MEMORY;
    const int guard = access->kind == INSTRUCTION_LOAD ? access->operands[0] : NO_OPERAND;
    for (int64_t place = 0; place < rows->row_length; place++)
        if ((uint64_t)value_in_row(p, &access->at, place) >= (uint64_t)rows->row_length && may_hold(p, guard, place))
            return false;
    return access->operands[1] == NO_OPERAND;
}

/* Whether each row is the innermost loops in their own order, both where it is read and where it is stored. */
static bool has_dense_rows(const row_loops *rows, const affine *stored) {
    const program *p = rows->program;
    int64_t stride = 1;
    for (int k = rows->reduced_count - 1; k >= 0; k--) {
        const int n = rows->kept_count + k;
        if (rows->reduced[k] != n || stored->strides[n] != stride)
            return false;
        stride *= p->loops[n].size;
    }
    return rows->reduced_count;
}

static bool join(const preparation *with, const step *run, joined *out) {
    const program *row = &run->parts[0].program, *map = &run->parts[1].program;
    const int between = row->store.buffer;
    common_loops common;
    if (!step_keeps_private(run, between) || map->store.buffer == between || !program_stores_once(row) ||
        !program_stores_once(map) || cuda_saturating_store(row) ||
        row->instruction_count + map->instruction_count >= INSTRUCTION_MAX || !find_common_loops(row, map, &common))
        return false;
    program *p = &out->program;
    *p = (program){common.count, .instructions = out->instructions, .store = map->store};
    for (int n = 0; n < common.count; n++)
        p->loops[common.count - 1 - n] = common.loops[n];
    p->store.at = in_common_loops(&common, 1, &map->store.at);
    const affine stored = in_common_loops(&common, 0, &row->store.at);
    append_instructions(p, row, &common, 0);
    p->instructions[p->instruction_count++] = (instruction){INSTRUCTION_STORE,
                                                            row->instructions[row->instruction_count - 1].type,
                                                            {row->instruction_count - 1, NO_OPERAND, NO_OPERAND},
                                                            .buffer = between,
                                                            .stored = row->store.stored,
                                                            .at = stored};
    append_instructions(p, map, &common, 1);
    out->rows = row_loops_of(run->parts, p);
    out->rows.in_pairs = out->rows.reduced_count > 1 && program_stores_pairs(p);
    candidates resident = {.limit = 1};
    row_propose_resident(with, &out->rows, &resident);
    bool joins = resident.count && has_dense_rows(&out->rows, &stored);
    for (instruction *i = p->instructions; joins && i < p->instructions + p->instruction_count; i++)
        if ((i->kind == INSTRUCTION_LOAD || i->kind == INSTRUCTION_STORE) && i->buffer == between)
            joins = move_to_team_memory(&out->rows, &stored, i);
    return joins;
}

static void propose(const preparation *with, const step *run, candidates *out) {
    joined both;
    if (join(with, run, &both))
        row_propose_resident(with, &both.rows, out);
}

static status build(sequence *to, const step *run, const char *config) {
    joined both;
    if (!join(to->with, run, &both))
        return unsuited("the map does not keep to the rows");
    return row_append_resident(to, &both.rows, config_setting(config, "items", 0));
}

RUN_TACTIC(row_map, "cuda.row_map", claim, propose, build);
