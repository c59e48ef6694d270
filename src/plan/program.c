#include "plan/program.h"

#include "base/arith.h"

int64_t program_points(const program *p) {
    int64_t points = 1;
    for (int i = 0; i < p->loop_count; i++)
        points *= p->loops[i].size;
    return points;
}

digest program_digest(const program *p) {
    int64_t sizes[LOOP_MAX + 1] = {p->store.stored};
    for (int i = 0; i < p->loop_count; i++)
        sizes[1 + i] = p->loops[i].size;
    digest all = digest_add_bytes(digest_bytes(sizes, sizeof sizes), &p->store.at, sizeof p->store.at);
    all = digest_add(all, p->store.watch);
    for (int i = 0; i < p->instruction_count; i++) {
        instruction anywhere = p->instructions[i];
        anywhere.buffer = 0;
        all = digest_add_bytes(all, &anywhere, sizeof anywhere);
    }
    return all;
}

typedef struct affine_list {
    int count;
    affine *items[INSTRUCTION_MAX + 1];
} affine_list;

static void list_affines(program *p, affine_list *out) {
    out->count = 0;
    out->items[out->count++] = &p->store.at;
    for (int i = 0; i < p->instruction_count; i++)
        if (instruction_has_address(&p->instructions[i]))
            out->items[out->count++] = &p->instructions[i].at;
}

/* Rebuilds the nest from the loops in `order`, outermost first, joining each to the one before where it can. */
static void arrange_loops(program *p, const int *order, bool by_axis) {
    affine_list affines;
    list_affines(p, &affines);
    loop loops[LOOP_MAX] = {{0}};
    int innermost[LOOP_MAX], count = 0;
    for (int i = 0; i < p->loop_count; i++) {
        loop inner = p->loops[order[i]];
        bool joins =
            count && loops[count - 1].reduced == inner.reduced && (!by_axis || loops[count - 1].axis == inner.axis);
        for (int k = 0; k < affines.count && joins; k++)
            joins = affines.items[k]->strides[innermost[count - 1]] == affines.items[k]->strides[order[i]] * inner.size;
        if (joins)
            inner.size *= loops[--count].size;
        innermost[count] = order[i];
        loops[count++] = by_axis ? inner : (loop){.size = inner.size, .reduced = inner.reduced};
    }
    for (int k = 0; k < affines.count; k++) {
        affine arranged = {.offset = affines.items[k]->offset};
        for (int i = 0; i < count; i++)
            arranged.strides[i] = affines.items[k]->strides[innermost[i]];
        *affines.items[k] = arranged;
    }
    memcpy(p->loops, loops, sizeof loops);
    p->loop_count = count;
}

static void sort_falling(int count, const double *keys, int *order) {
    for (int i = 0; i < count; i++) {
        int at = i;
        for (; at > 0 && keys[order[at - 1]] < keys[i]; at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
}

/* A reduction's store does not see its rows, so the load that sees the most loops gives the order. */
static const affine *leading_address(const program *p) {
    const affine *leading = &p->store.at;
    int most = 0;
    for (int i = -1; i < p->instruction_count; i++) {
        if (i >= 0 && p->instructions[i].kind != INSTRUCTION_LOAD)
            continue;
        const affine *at = i < 0 ? &p->store.at : &p->instructions[i].at;
        int seen = 0;
        for (int k = 0; k < p->loop_count; k++)
            seen += at->strides[k] != 0;
        if (seen > most) {
            most = seen;
            leading = at;
        }
    }
    return leading;
}

void program_order_loops(const program *p, const affine *by, int *order) {
    double keys[LOOP_MAX];
    for (int i = 0; i < p->loop_count; i++)
        keys[i] = by->strides[i] ? (double)abs_i64(by->strides[i]) : (double)ELEMENTS_MAX;
    sort_falling(p->loop_count, keys, order);
}

void program_simplify_loops(program *p) {
    int order[LOOP_MAX];
    program_order_loops(p, leading_address(p), order);
    arrange_loops(p, order, false);
}

void program_simplify_product_loops(program *p) {
    double keys[LOOP_MAX];
    int order[LOOP_MAX];
    for (int i = 0; i < p->loop_count; i++)
        keys[i] = (double)(p->loops[i].scale - p->loops[i].axis * ELEMENTS_MAX);
    sort_falling(p->loop_count, keys, order);
    arrange_loops(p, order, true);
}

void program_prune(program *p) {
    int renumbered[INSTRUCTION_MAX], count = 0;
    bool needed[INSTRUCTION_MAX] = {0};
    needed[p->instruction_count - 1] = true;
    for (int i = p->instruction_count - 1; i >= 0; i--)
        for (int k = 0; k < 3 && needed[i]; k++)
            if (p->instructions[i].operands[k] != NO_OPERAND)
                needed[p->instructions[i].operands[k]] = true;
    for (int i = 0; i < p->instruction_count; i++) {
        if (!needed[i])
            continue;
        instruction *kept = &p->instructions[renumbered[i] = count++];
        *kept = p->instructions[i];
        for (int k = 0; k < 3; k++)
            kept->operands[k] = kept->operands[k] == NO_OPERAND ? NO_OPERAND : renumbered[kept->operands[k]];
    }
    p->instruction_count = count;
}
