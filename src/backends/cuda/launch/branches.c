/* Steps are taken in windows of 64, so that a set of them is one word. A window starts when the last has ended. */
#include "backends/cuda/launch/branches.h"

#include "plan/step.h"

enum { WINDOW = 64 };
/* Each branch that runs beside others adds to the host's time to launch the graph, which tells in a short run. */
enum { SHORT_PLAN_BRANCHES_MAX = 6 };
#define SHORT_PLAN_BYTES 2e9
/* A step that moves more than this fills the GPU, and gains nothing from company. Two kinds gain all the same,
 * by filling the gaps at another's ends: steps on weights, and projections of one value that were not merged. */
#define SMALL_STEP_BYTES 8e6

typedef uint64_t step_set;

/* Bytes of the arena, or of one output. */
typedef struct region {
    int space;
    int64_t begin, end;
    bool written;
} region;

typedef struct captured_step {
    LIST(region) regions;
    bool large;
    int projected; /* the buffer of a matmul's first operand; else -1 */
    step_set ancestors;
    LIST(void *) ends; /* the nodes that its followers wait for */
} captured_step;

struct branches {
    const driver *api;
    const plan *plan;
    arena *scratch;
    captured_step steps[WINDOW], *current;
    captured_step start; /* stands for everything before the window */
    int count, limit;
    bool failed;
};

int branches_limit(const plan *p) {
    double bytes = 0;
    for (size_t i = 0; i < p->step_count && bytes < SHORT_PLAN_BYTES; i++)
        bytes += step_bytes(&p->steps[i]);
    return bytes < SHORT_PLAN_BYTES ? SHORT_PLAN_BRANCHES_MAX : WINDOW;
}

static status note_ends(branches *b, captured_step *of, void *stream) {
    int state;
    void *const *latest = NULL;
    size_t count = 0;
    TRY(driver_check(b->api, b->api->capture_info(stream, &state, NULL, NULL, &latest, &count), "reading a capture"));
    of->ends.count = 0;
    for (size_t i = 0; i < count; i++)
        TRY_ALLOC(LIST_PUSH(b->scratch, &of->ends, latest[i]));
    return NULL;
}

status branches_create(cuda_device *d, const plan *p, int limit, void *stream, arena *scratch, branches **out) {
    TRY_ALLOC(*out = ARENA_NEW(scratch, branches, 1));
    **out = (branches){.api = &d->api, .plan = p, .scratch = scratch, .limit = limit};
    return note_ends(*out, &(*out)->start, stream);
}

static void add_region(void *user, int used, bool written) {
    branches *b = user;
    const buffer *of = &b->plan->buffers[used];
    if (of->kind == BUFFER_CONSTANT || !of->size_bytes)
        return;
    int64_t begin = of->kind == BUFFER_ARENA ? of->offset_bytes : 0;
    region r = {of->kind == BUFFER_ARENA ? -1 : used, begin, begin + of->size_bytes, written};
    b->failed |= !LIST_PUSH(b->scratch, &b->current->regions, r);
}

static bool conflict(const captured_step *a, const captured_step *b) {
    for (size_t i = 0; i < a->regions.count; i++)
        for (size_t j = 0; j < b->regions.count; j++) {
            const region *x = &a->regions.items[i], *y = &b->regions.items[j];
            if ((x->written || y->written) && x->space == y->space && x->begin < y->end && y->begin < x->end)
                return true;
        }
    return a->large && b->large && (a->projected < 0 || a->projected != b->projected);
}

static bool append_ends(branches *b, captured_step *to, const captured_step *from) {
    for (size_t i = 0; i < from->ends.count; i++) {
        size_t at = 0;
        while (at < to->ends.count && to->ends.items[at] != from->ends.items[i])
            at++;
        if (at == to->ends.count && !LIST_PUSH(b->scratch, &to->ends, from->ends.items[i]))
            return false;
    }
    return true;
}

/* Makes the next captured work wait for the steps of `wanted`, naming only those that no other of them follows. */
static status wait_for_steps(branches *b, step_set wanted, captured_step *waiter, void *stream) {
    for (int i = b->count - 1; i >= 0; i--)
        if ((wanted & ~waiter->ancestors) >> i & 1) {
            waiter->ancestors |= b->steps[i].ancestors | (step_set)1 << i;
            TRY_ALLOC(append_ends(b, waiter, &b->steps[i]));
        }
    if (!wanted)
        TRY_ALLOC(append_ends(b, waiter, &b->start));
    int result = b->api->capture_depend(stream, waiter->ends.items, waiter->ends.count, DEPENDENCIES_REPLACE);
    return driver_check(b->api, result, "ordering a CUDA graph");
}

status branches_join(branches *b, void *stream) {
    captured_step all = {0};
    TRY(wait_for_steps(b, b->count ? ~(step_set)0 : 0, &all, stream));
    b->start = all;
    b->count = 0;
    return NULL;
}

/* The oldest step that nothing follows yet, if a step that follows only `wanted` would open a branch too many. */
static step_set step_to_queue_behind(const branches *b, step_set wanted) {
    step_set followed = wanted, last_ones = 0;
    for (int i = b->count - 1; i >= 0; i--) {
        last_ones |= ~followed & (step_set)1 << i;
        followed |= b->steps[i].ancestors;
    }
    return __builtin_popcountll(last_ones) >= b->limit ? last_ones & -last_ones : 0;
}

status branches_before_step(branches *b, size_t index, void *stream) {
    if (b->count == WINDOW)
        TRY(branches_join(b, stream));
    const step *s = &b->plan->steps[index];
    b->current = &b->steps[b->count];
    *b->current = (captured_step){.large = step_bytes(s) > SMALL_STEP_BYTES && !s->reads_only_weights,
                                  .projected = s->op && s->op->id == PRIMITIVE_MATMUL ? s->operands[0].buffer : -1};
    step_visit_buffers(s, add_region, b);
    add_region(b, s->workspace, true);
    TRY_ALLOC(!b->failed);
    step_set wanted = 0;
    for (int i = 0; i < b->count; i++)
        wanted |= (step_set)conflict(&b->steps[i], b->current) << i;
    return wait_for_steps(b, wanted | step_to_queue_behind(b, wanted), b->current, stream);
}

status branches_after_step(branches *b, void *stream) {
    b->count++;
    return note_ends(b, b->current, stream);
}
