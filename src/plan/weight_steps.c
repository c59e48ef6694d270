/* Moves the steps that read only weights, such as the repacking of borrowed filters, ahead of those that need them.
 * They wait for no activation, so a device that overlaps steps then runs them beside other work. */
#include "plan/planner.h"
#include "plan/step.h"

/* How many steps earlier one goes. A large one stays close, so that its result is still in the cache and takes little
 * of the arena: on an H100, SDXL's UNet takes 12.33 ms with a lead of 2, and 12.45 with 12. */
enum { LARGE_STEP_LEAD = 2, SMALL_STEP_LEAD = 12, SMALL_STEP_BYTES = 8 << 20 };

typedef struct search {
    const planner *planner;
    bool *holds_activations; /* by buffer */
    bool found;
} search;

static void look_for_activations(void *user, int index, bool written) {
    search *s = user;
    const buffer *b = &s->planner->buffers.items[index];
    if (written)
        s->found |= b->kind != BUFFER_ARENA;
    else
        s->found |= b->kind == BUFFER_INPUT ? !b->borrowed : s->holds_activations[index];
}

static void mark_activations(void *user, int index, bool written) {
    ((search *)user)->holds_activations[index] |= written;
}

static bool reads_only_weights(search *s, const step *of) {
    s->found = step_is_call(of);
    step_visit_buffers(of, look_for_activations, s);
    if (s->found)
        step_visit_buffers(of, mark_activations, s);
    return !s->found;
}

/* Whether a tactic is likely to take the step and the one before it as a run. */
static bool may_join_the_one_before(const step *s) {
    const bool is_statistic = s->op && (s->op->id == PRIMITIVE_MOMENTS || s->op->id == PRIMITIVE_NORM);
    return is_statistic ? s[-1].kind == STEP_PRODUCT : s->kind == STEP_PRODUCT && s[-1].kind == STEP_MAP;
}

status planner_advance_weight_steps(planner *p) {
    search s = {p, ARENA_NEW(&p->scratch, bool, p->buffers.count)};
    TRY_ALLOC(s.holds_activations);
    step *steps = p->steps.items;
    size_t first_free = 0; /* after the last step on weights, so that those keep their order */
    for (size_t i = 0; i < p->steps.count; i++) {
        if (!reads_only_weights(&s, &steps[i]))
            continue;
        step moved = steps[i];
        moved.reads_only_weights = true;
        bool is_large = step_bytes(&moved) > SMALL_STEP_BYTES ||
                        p->buffers.items[moved.output.buffer].size_bytes > SMALL_STEP_BYTES;
        size_t lead = is_large ? LARGE_STEP_LEAD : SMALL_STEP_LEAD;
        size_t to = i - first_free > lead ? i - lead : first_free;
        while (to > first_free && may_join_the_one_before(&steps[to]))
            to--;
        memmove(steps + to + 1, steps + to, (i - to) * sizeof *steps);
        steps[to] = moved;
        first_free = to + 1;
    }
    return NULL;
}
