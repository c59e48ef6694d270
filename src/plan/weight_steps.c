/* Moves the steps that read only weights, such as the repacking of borrowed filters, ahead of those that need them.
 * They wait for no activation, so a device that overlaps steps then runs them beside other work. They go between the
 * runs that tactics claim (run.h), so that the other steps fuse as they would with constant weights. Small ones
 * go together, so that a tactic may claim them as a run. */
#include "base/arith.h"
#include "plan/planner.h"
#include "plan/run.h"
#include "plan/step.h"

/* How many steps earlier one goes. A large one stays close, so that its result is still in the cache and takes little
 * of the arena: on an H100, SDXL's UNet takes 12.33 ms with a lead of 2, and 12.45 with 12. */
enum { LARGE_STEP_LEAD = 2, SMALL_STEP_LEAD = 12, SMALL_STEP_BYTES = 8 << 20 };

typedef struct search {
    const planner *planner;
    bool *holds_activations; /* by buffer */
    bool found, reads_any;
} search;

static void look_for_activations(void *user, int index, bool written) {
    search *s = user;
    const buffer *b = &s->planner->buffers.items[index];
    s->reads_any |= !written;
    if (written)
        s->found |= b->kind != BUFFER_ARENA;
    else
        s->found |= b->kind == BUFFER_INPUT ? !b->borrowed : s->holds_activations[index];
}

static void mark_activations(void *user, int index, bool written) {
    ((search *)user)->holds_activations[index] |= written;
}

static bool is_large(const planner *p, const step *s) {
    return step_bytes(s) > SMALL_STEP_BYTES || p->buffers.items[s->output.buffer].size_bytes > SMALL_STEP_BYTES;
}

/* A step that fills a large buffer's padding stays where it is. */
static bool reads_only_weights(search *s, const step *of) {
    s->found = step_is_call(of);
    s->reads_any = false;
    step_visit_buffers(of, look_for_activations, s);
    s->found |= !s->reads_any && is_large(s->planner, of);
    if (s->found)
        step_visit_buffers(of, mark_activations, s);
    return !s->found;
}

status planner_set_weight_steps_aside(planner *p) {
    search s = {p, ARENA_NEW(&p->scratch, bool, p->buffers.count)};
    TRY_ALLOC(s.holds_activations);
    size_t kept = 0;
    for (size_t i = 0; i < p->steps.count; i++) {
        step *next = &p->steps.items[i];
        next->reads_only_weights = reads_only_weights(&s, next);
        if (next->reads_only_weights)
            TRY_ALLOC(LIST_PUSH(&p->scratch, &p->weight_steps, *next));
        else
            p->steps.items[kept++] = *next;
    }
    p->steps.count = kept;
    return NULL;
}

typedef struct first_uses {
    int64_t *steps; /* by buffer */
    int64_t now;
} first_uses;

static void note_use(void *user, int index, UNUSED bool written) {
    first_uses *uses = user;
    uses->steps[index] = uses->now;
}

static void meet_first_use(void *user, int index, bool written) {
    first_uses *uses = user;
    uses->now = written ? min_i64(uses->now, uses->steps[index]) : uses->now;
}

/* For each step on weights, the step that it must come before. They keep their order. */
static status find_deadlines(planner *p, int64_t *deadlines) {
    first_uses uses = {ARENA_NEW(&p->scratch, int64_t, p->buffers.count)};
    TRY_ALLOC(uses.steps);
    const int64_t count = (int64_t)p->steps.count;
    for (size_t i = 0; i < p->buffers.count; i++)
        uses.steps[i] = count;
    for (uses.now = count - 1; uses.now >= 0; uses.now--)
        step_visit_buffers(&p->steps.items[uses.now], note_use, &uses);
    uses.now = count;
    for (size_t i = p->weight_steps.count; i-- > 0;) {
        step_visit_buffers(&p->weight_steps.items[i], meet_first_use, &uses);
        deadlines[i] = uses.now;
    }
    return NULL;
}

/* For the place before each step, the last place up to it that no claimed run spans. */
static void find_gaps(const planner *p, int64_t *gaps) {
    const plan_options *options = p->options;
    const int64_t count = (int64_t)p->steps.count;
    for (int64_t i = 0, run_end = 0; i <= count; i++) {
        gaps[i] = i < run_end ? gaps[i - 1] : i;
        const int available = (int)min_i64(RUN_STEPS_MAX, count - i);
        const unsigned lengths =
            options->claim && available > 1 ? options->claim(options->claim_user, &p->steps.items[i], available) : 0;
        for (int length = 2; length <= available; length++)
            run_end = lengths >> length & 1 ? max_i64(run_end, i + length) : run_end;
    }
}

status planner_return_weight_steps(planner *p) {
    int64_t *places = ARENA_NEW(&p->scratch, int64_t, p->weight_steps.count);
    int64_t *gaps = ARENA_NEW(&p->scratch, int64_t, p->steps.count + 1), previous = 0;
    TRY_ALLOC(places && gaps);
    TRY(find_deadlines(p, places));
    find_gaps(p, gaps);
    size_t from = p->steps.count;
    int companions = 0; /* small steps that lie together before this one */
    for (size_t i = 0; i < p->weight_steps.count; i++) {
        const bool stays_close = is_large(p, &p->weight_steps.items[i]);
        const int64_t wished = max_i64(0, places[i] - (stays_close ? LARGE_STEP_LEAD : SMALL_STEP_LEAD));
        const bool takes_gap = !stays_close || wished - gaps[wished] <= RUN_STEPS_MAX;
        if (stays_close || !companions)
            previous = max_i64(previous, takes_gap ? gaps[wished] : wished);
        places[i] = previous;
        companions = stays_close ? 0 : (companions + 1) % RUN_STEPS_MAX;
        TRY_ALLOC(LIST_PUSH(&p->plan->arena, &p->steps, (step){0}));
    }
    for (size_t left = p->weight_steps.count; left > 0;) {
        step *to = &p->steps.items[from + left - 1];
        *to = places[left - 1] == (int64_t)from ? p->weight_steps.items[--left] : p->steps.items[--from];
    }
    return NULL;
}
