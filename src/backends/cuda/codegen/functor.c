/* Prints the instructions of a generated kernel, as a struct with three functions:
 *
 *   hold(a, point, held) and fetch(a, point, fetched) only load, so that a kernel can choose when memory is read;
 *   evaluate(a, point, held, fetched, row, out) computes, given the row primitive's value for each lane.
 *
 * An INSTRUCTION_STORE is done by `evaluate`. A thread past the end repeats another's point, so it stores the same.
 *
 * In each, what is the same for all lanes comes first, and then one loop over the lanes. */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/codegen/generator.h"

typedef enum load_style { LOAD_ONCE, LOAD_VECTOR, LOAD_PAIRS, LOAD_EACH_LANE } load_style;

typedef struct functor {
    generator *g;
    text *out;
    const instruction *instructions;
    int root, lanes;
    bool uniform[INSTRUCTION_MAX]; /* the same in every lane */
    load_style styles[INSTRUCTION_MAX];
    const char *homes[INSTRUCTION_MAX]; /* of each load that `evaluate` is given: "held" or "fetched" */
} functor;

static bool is_uniform(const functor *s, int id) {
    return id == NO_OPERAND || s->uniform[id];
}

static bool operands_uniform(const functor *s, const instruction *i) {
    bool all = true;
    for (int k = 0; k < cuda_operand_count(i); k++)
        all &= is_uniform(s, i->operands[k]);
    return all;
}

/* ---- Lanes in pairs, as a rotary embedding has them ---- */

enum { NOT_BY_PARITY = -1, BOTH_PARITIES = 3 };

static bool is_still(const functor *s, const affine *at) {
    return s->lanes == 1 || (!at->strides[s->g->vector_loop] && !at->strides[s->g->vector_loop + s->g->in_pairs]);
}

/* For range tests that depend only on the place in the pair: a bit for each place where they hold. */
static int parities_of(const functor *s, int id) {
    const instruction *i = &s->instructions[id];
    int inner = s->g->vector_loop + 1, holds = 0;
    if (!s->g->in_pairs || s->g->varies[id] != (loop_set)1 << inner)
        return NOT_BY_PARITY;
    if (i->kind == INSTRUCTION_APPLY && i->op == OP_AND) {
        int first = parities_of(s, i->operands[0]), second = parities_of(s, i->operands[1]);
        return first == NOT_BY_PARITY || second == NOT_BY_PARITY ? NOT_BY_PARITY : first & second;
    }
    for (int place = 0; place < 2; place++)
        holds |= ((uint64_t)(i->at.offset + place * i->at.strides[inner]) < (uint64_t)i->extent) << place;
    return i->kind == INSTRUCTION_INSIDE ? holds : NOT_BY_PARITY;
}

/* The places in a pair at which a load reads, under a guard that is the same for all lanes or else by parity. */
static int parities_read(const functor *s, const instruction *load) {
    return is_uniform(s, load->operands[0]) ? BOTH_PARITIES : parities_of(s, load->operands[0]);
}

/* Elements from one pair to the next. */
static int pair_step(const functor *s, const instruction *load) {
    return load->at.strides[s->g->vector_loop] == 1 ? 1 : 2;
}

/* A load that takes one element of each pair reads whole pairs, so its buffer must end with one. */
static bool reads_pairs(const functor *s, const instruction *load) {
    int apart = pair_step(s, load);
    return load->operands[1] == NO_OPERAND && parities_read(s, load) > 0 &&
           access_is_paired(s->g->program, &load->at, apart, s->lanes) &&
           (load->buffer == IN_TEAM_MEMORY ||
            s->g->to->with->plan->buffers[load->buffer].size_bytes % (apart * dtype_size(load->stored)) == 0);
}

/* ---- Any lanes ---- */

static load_style style_of(const functor *s, const instruction *load) {
    if (s->g->in_pairs && !(operands_uniform(s, load) && is_still(s, &load->at)))
        return reads_pairs(s, load) ? LOAD_PAIRS : LOAD_EACH_LANE;
    if (!operands_uniform(s, load))
        return LOAD_EACH_LANE;
    if (s->lanes == 1 || !load->at.strides[s->g->vector_loop])
        return LOAD_ONCE;
    bool index_aligned = load->operands[1] == NO_OPERAND || load->index_stride % s->lanes == 0;
    return index_aligned && access_is_vector(s->g->program, &load->at, s->g->vector_loop, s->lanes) ? LOAD_VECTOR
                                                                                                    : LOAD_EACH_LANE;
}

static void classify(functor *s, int id) {
    const instruction *i = &s->instructions[id];
    int along = s->g->vector_loop;
    bool still = is_still(s, &i->at);
    switch (i->kind) {
    case INSTRUCTION_LOAD:
        s->styles[id] = style_of(s, i);
        s->uniform[id] = s->styles[id] == LOAD_ONCE;
        break;
    case INSTRUCTION_INSIDE: /* An aligned vector is wholly inside an aligned extent, or wholly outside. */
        s->uniform[id] = still || (!s->g->in_pairs && i->extent % s->lanes == 0 &&
                                   access_is_vector(s->g->program, &i->at, along, s->lanes));
        break;
    case INSTRUCTION_INDEX: s->uniform[id] = still; break;
    case INSTRUCTION_STORE:
    case INSTRUCTION_ROW: s->uniform[id] = false; break;
    default: s->uniform[id] = operands_uniform(s, i);
    }
}

/* Extends `needed` to the operands of what it marks, but not through the row primitive or the loads in `given`. */
static void mark_operands(const functor *s, bool *needed, const char *const *given) {
    for (int id = s->root; id >= 0; id--) {
        const instruction *i = &s->instructions[id];
        if (!needed[id] || i->kind == INSTRUCTION_ROW || (given && given[id]))
            continue;
        for (int k = 0; k < cuda_operand_count(i); k++)
            if (i->operands[k] != NO_OPERAND)
                needed[i->operands[k]] = true;
    }
}

/* A load that depends on the row's value stays in `evaluate`. */
static void choose_homes(functor *s, const bool *fetched, bool *needed) {
    bool after_row[INSTRUCTION_MAX];
    for (int id = 0; id <= s->root; id++) {
        const instruction *i = &s->instructions[id];
        after_row[id] = i->kind == INSTRUCTION_ROW;
        for (int k = 0; k < cuda_operand_count(i); k++)
            after_row[id] |= i->operands[k] != NO_OPERAND && after_row[i->operands[k]];
        s->homes[id] = i->kind != INSTRUCTION_LOAD || after_row[id] ? NULL : fetched[id] ? "fetched" : "held";
    }
    needed[s->root] = true;
    mark_operands(s, needed, s->homes);
    for (int id = 0; id <= s->root; id++)
        s->homes[id] = needed[id] ? s->homes[id] : NULL;
}

typedef struct value_name {
    char text[5];
} value_name;

/* Such as "v12", without the cost of snprintf. */
static value_name name_of(int id) {
    _Static_assert(INSTRUCTION_MAX <= 1000, "an instruction's number has at most three digits");
    value_name name = {"v"};
    for (int at = 1 + (id >= 10) + (id >= 100); id != NO_OPERAND && at; at--, id /= 10)
        name.text[at] = (char)('0' + id % 10);
    return name;
}

static void print_load_type(const functor *s, int id) {
    const instruction *i = &s->instructions[id];
    if (s->styles[id] == LOAD_PAIRS)
        text_print(s->out, "Pairs<%s, %d, %d, %d, %d, %d> m%d", cuda_stored_type(i->stored), s->lanes, pair_step(s, i),
                   (int)(i->at.offset % pair_step(s, i)), (int)i->at.strides[s->g->vector_loop + 1],
                   parities_read(s, i), id);
    else
        text_print(s->out, "%s<%s, %d> m%d", s->styles[id] == LOAD_VECTOR ? "Vector" : "Loose",
                   cuda_stored_type(i->stored), s->styles[id] == LOAD_ONCE ? 1 : s->lanes, id);
}

static void print_read(const functor *s, int id) {
    const instruction *i = &s->instructions[id];
    bool each = s->styles[id] == LOAD_EACH_LANE;
    value_name tested = name_of(i->operands[0]);
    const char *guard =
        i->operands[0] == NO_OPERAND || (!each && !is_uniform(s, i->operands[0])) ? "true" : tested.text;
    text_print(s->out, "m%d.read(%s, ", id, each ? "l" : "0");
    if (i->operands[1] == NO_OPERAND)
        text_print(s->out, "guarded(at_%d(a, %s), %s));\n", id, each ? "p.lane(l)" : "p", guard);
    else
        text_print(s->out, "indexed(at_%d(a, %s), %s, v%d, a.numbers + %d, fault_flag(a)));\n", id,
                   each ? "p.lane(l)" : "p", guard, i->operands[1], s->g->slots[id]);
}

static void print_value(const functor *s, int id) {
    const instruction *i = &s->instructions[id];
    const char *type = cuda_instruction_type(s->g->program, i), *point = s->uniform[id] ? "p" : "p.lane(l)";
    value_name names[3];
    text_print(s->out, "const %s v%d = ", type, id);
    switch (i->kind) {
    case INSTRUCTION_LITERAL: text_print(s->out, "from_bits<%s>(a.numbers[%d])", type, s->g->slots[id]); break;
    case INSTRUCTION_INDEX: text_print(s->out, "at_%d(a, %s)", id, point); break;
    case INSTRUCTION_INSIDE:
        if (parities_of(s, id) != NOT_BY_PARITY)
            text_print(s->out, "%d >> l %% 2 & 1", parities_of(s, id));
        else
            text_print(s->out, "inside(at_%d(a, %s), a.numbers[%d])", id, point, s->g->slots[id]);
        break;
    case INSTRUCTION_LOAD: text_print(s->out, "m%d[%s]", id, s->uniform[id] ? "0" : "l"); break;
    case INSTRUCTION_APPLY:
        for (int k = 0; k < cuda_operand_count(i); k++)
            names[k] = name_of(i->operands[k]);
        cuda_print_apply(s->out, s->g->program, i, (const char *[]){names[0].text, names[1].text, names[2].text},
                         s->g->approximate);
        break;
    case INSTRUCTION_STORE: text_print(s->out, "kept[l] = v%d", i->operands[0]); break;
    default: text_print(s->out, "row[l]");
    }
    text_print(s->out, ";\n");
}

/* Leaves the loop over lanes open. */
static void print_body(const functor *s, const bool *needed, const char *const *given) {
    for (int id = 0; id <= s->root; id++) {
        if (needed[id] && given && given[id]) {
            text_print(s->out, "const auto &m%d = %s.m%d;\n", id, given[id], id);
        } else if (needed[id] && s->instructions[id].kind == INSTRUCTION_LOAD) {
            print_load_type(s, id);
            text_print(s->out, ";\n");
            if (s->styles[id] != LOAD_EACH_LANE)
                print_read(s, id);
        }
        if (needed[id] && s->uniform[id])
            print_value(s, id);
    }
    text_print(s->out, "#pragma unroll\nfor (int l = 0; l < %d; l++) {\n", s->lanes);
    for (int id = 0; id <= s->root; id++) {
        if (!needed[id] || s->uniform[id])
            continue;
        if (s->instructions[id].kind == INSTRUCTION_LOAD && s->styles[id] == LOAD_EACH_LANE && !(given && given[id]))
            print_read(s, id);
        print_value(s, id);
    }
}

static void print_loader(const functor *s, const char *type, const char *function, const char *home) {
    bool kept[INSTRUCTION_MAX], needed[INSTRUCTION_MAX];
    text_print(s->out, "struct %s {\n", type);
    for (int id = 0; id <= s->root; id++)
        if ((needed[id] = kept[id] = s->homes[id] && !strcmp(s->homes[id], home))) {
            print_load_type(s, id);
            text_print(s->out, ";\n");
        }
    text_print(s->out, "};\nstatic INLINE void %s(const Arguments &a, const Point &p, %s &out) {\n", function, type);
    mark_operands(s, needed, NULL);
    print_body(s, needed, NULL);
    text_print(s->out, "}\n");
    for (int id = 0; id <= s->root; id++)
        if (kept[id])
            text_print(s->out, "out.m%d = m%d;\n", id, id);
    text_print(s->out, "}\n");
}

void generator_functor(generator *g, const char *name, int root, int lanes, const bool *fetched) {
    functor s = {.g = g, .out = &g->text, .instructions = g->program->instructions, .root = root, .lanes = lanes};
    bool needed[INSTRUCTION_MAX] = {false};
    for (int id = 0; id <= root; id++)
        classify(&s, id);
    choose_homes(&s, fetched, needed);
    text_print(s.out, "struct %s {\ntypedef %s Value;\n", name,
               cuda_instruction_type(g->program, &s.instructions[root]));
    print_loader(&s, "Held", "hold", "held");
    print_loader(&s, "Fetched", "fetch", "fetched");
    text_print(s.out, "template <typename R> static INLINE void evaluate(const Arguments &a, const Point &p, "
                      "const Held &held, const Fetched &fetched, const R *row, Value *out) {\n");
    const instruction *store = program_find(g->program, INSTRUCTION_STORE);
    const bool stores = store && needed[store - s.instructions];
    if (stores)
        text_print(s.out, "float kept[%d];\n", lanes);
    print_body(&s, needed, s.homes);
    text_print(s.out, "out[l] = v%d;\n}\n", root);
    if (stores)
        generator_print_store(g, "store_pack", (int)(store - s.instructions), "kept", lanes);
    text_print(s.out, "}\n};\n");
}

void generator_functor_along(generator *g, const char *name, int root, int lanes, loop_set walked) {
    bool fetched[INSTRUCTION_MAX];
    for (int id = 0; id <= root; id++)
        fetched[id] = g->varies[id] & walked;
    generator_functor(g, name, root, lanes, fetched);
}
