#include "backends/cpu/pieces.h"

#include <string.h>

#include "base/arith.h"

static bool add_edge(pieces *to, int loop_number, int64_t edge) {
    int64_t *edges = to->edges[loop_number];
    int *count = &to->interval_counts[loop_number], at = 0;
    if (edge <= 0 || edge >= edges[*count])
        return true;
    while (edges[at] < edge)
        at++;
    if (edges[at] == edge)
        return true;
    if (*count == INTERVALS_MAX)
        return false;
    memmove(edges + at + 1, edges + at, (size_t)(++*count - at) * sizeof *edges);
    edges[at] = edge;
    return true;
}

/* The test must follow one loop, a step at a time. */
static bool cut_at_test(const program *p, const instruction *inside, pieces *to) {
    int moving = 0;
    for (int n = 0; n < p->loop_count; n++)
        if (inside->at.strides[n] && (moving++ || inside->at.strides[n] != 1 || !add_edge(to, n, -inside->at.offset) ||
                                      !add_edge(to, n, inside->extent - inside->at.offset)))
            return false;
    return true;
}

/* Finds which tests hold at a point. False if a bool comes from anything else. */
static bool test_point(const program *p, const int64_t *point, bool *holds) {
    for (int id = 0; id < p->instruction_count; id++) {
        const instruction *i = &p->instructions[id];
        if (i->kind == INSTRUCTION_INSIDE) {
            int64_t at = i->at.offset;
            for (int n = 0; n < p->loop_count; n++)
                at += point[n] * i->at.strides[n];
            holds[id] = at >= 0 && at < i->extent;
        } else if (i->type == INGOT_BOOL) {
            if (i->kind != INSTRUCTION_APPLY || i->op != OP_AND)
                return false;
            holds[id] = holds[i->operands[0]] && holds[i->operands[1]];
        }
    }
    return true;
}

static bool is_plain_index(const instruction *i) {
    return i->kind == INSTRUCTION_LOAD && i->operands[0] == NO_OPERAND && i->operands[1] == NO_OPERAND &&
           (i->stored == INGOT_INT64 || i->stored == INGOT_INT32);
}

static const instruction *source_at(const program *p, const int64_t *point) {
    bool holds[INSTRUCTION_MAX] = {0};
    if (!test_point(p, point, holds))
        return NULL;
    const instruction *i = &p->instructions[p->instruction_count - 1];
    while (i->kind == INSTRUCTION_APPLY && i->op == OP_WHERE)
        i = &p->instructions[i->operands[holds[i->operands[0]] ? 1 : 2]];
    if (i->kind == INSTRUCTION_LITERAL)
        return i->type == INGOT_FLOAT32 ? i : NULL;
    bool is_read = i->kind == INSTRUCTION_LOAD && (i->operands[0] == NO_OPERAND || holds[i->operands[0]]);
    return is_read && i->stored == INGOT_FLOAT32 &&
                   (i->operands[1] == NO_OPERAND || is_plain_index(&p->instructions[i->operands[1]]))
               ? i
               : NULL;
}

bool pieces_find(const program *p, pieces *out) {
    for (int n = 0; n < p->loop_count; n++) {
        out->interval_counts[n] = 1;
        out->edges[n][0] = 0;
        out->edges[n][1] = p->loops[n].size;
    }
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
        if (i->kind == INSTRUCTION_INSIDE && !cut_at_test(p, i, out))
            return false;
    out->count = 1;
    for (int n = 0; n < p->loop_count; n++)
        if ((out->count *= out->interval_counts[n]) > PIECES_MAX)
            return false;
    for (int box = 0; box < out->count; box++) {
        int64_t corner[LOOP_MAX];
        for (int n = p->loop_count - 1, rest = box; n >= 0; rest /= out->interval_counts[n--])
            corner[n] = out->edges[n][rest % out->interval_counts[n]];
        if (!(out->sources[box] = source_at(p, corner)))
            return false;
    }
    return true;
}
