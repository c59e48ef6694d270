#include "tune/runs.h"

#include <stdlib.h>

#include "base/arith.h"
#include "plan/run.h"
#include "plan/step.h"

/* What a GPU moves in the time that a launch costs. */
#define LAUNCH_BYTES 4e6

typedef struct claimed {
    step *run;
    double saved_bytes;
} claimed;

typedef LIST(claimed) claims;

static int by_falling_saving(const void *left, const void *right) {
    const claimed *a = left, *b = right;
    if (a->saved_bytes != b->saved_bytes)
        return a->saved_bytes > b->saved_bytes ? -1 : 1;
    return a->run->parts != b->run->parts ? (a->run->parts > b->run->parts ? 1 : -1)
                                          : b->run->part_count - a->run->part_count;
}

static status add_claim(const plan *p, const step *first, int count, arena *memory, claims *to) {
    claimed made = {ARENA_NEW(memory, step, 1)};
    TRY_ALLOC(made.run);
    TRY(run_create(p, first, count, memory, made.run));
    made.saved_bytes = (count - 1) * LAUNCH_BYTES - step_bytes(made.run);
    for (int i = 0; i < count; i++)
        made.saved_bytes += step_bytes(&first[i]);
    TRY_ALLOC(LIST_PUSH(memory, to, made));
    return NULL;
}

unsigned runs_claimed(const void *by, const step *first, int available) {
    unsigned lengths = 0;
    for (const tactic *const *t = ((const chooser *)by)->tactics; *t; t++)
        lengths |= (*t)->claim ? (*t)->claim(first, available) : 0;
    return lengths;
}

static status list_claims(const chooser *by, const plan *p, arena *memory, claims *to) {
    for (size_t i = 0; i + 1 < p->unfused_count; i++) {
        int available = 1;
        while (available < RUN_STEPS_MAX && i + (size_t)available < p->unfused_count &&
               !p->unfused[i + (size_t)available].overwrites)
            available++;
        const unsigned lengths = available > 1 ? runs_claimed(by, &p->unfused[i], available) : 0;
        for (int count = 2; count <= available; count++)
            if (lengths >> count & 1)
                TRY(add_claim(p, &p->unfused[i], count, memory, to));
    }
    return NULL;
}

status runs_offer(const chooser *by, const plan *p, arena *memory,
                  status (*offer)(void *user, const step *run, bool *taken), void *user) {
    claims all = {0};
    TRY(list_claims(by, p, memory, &all));
    if (!all.count)
        return NULL;
    qsort(all.items, all.count, sizeof *all.items, by_falling_saving);
    bool *covered = ARENA_NEW(memory, bool, p->unfused_count);
    TRY_ALLOC(covered);
    for (size_t i = 0; i < all.count; i++) {
        const step *run = all.items[i].run;
        bool *parts = covered + (run->parts - p->unfused), taken = false;
        if (memchr(parts, true, (size_t)run->part_count))
            continue;
        TRY(offer(user, run, &taken));
        memset(parts, taken, (size_t)run->part_count);
    }
    return NULL;
}

typedef struct unfused_launch {
    launch launch;
    launch *parts[RUN_STEPS_MAX];
} unfused_launch;

static unsigned claim_any(UNUSED const step *first, UNUSED int available) {
    return ~0u;
}

static status prepare(const preparation *how, UNUSED const step *run, UNUSED const char *config, launch **out) {
    TRY_ALLOC(*out = (launch *)ARENA_NEW(how->arena, unfused_launch, 1));
    return NULL;
}

static status enqueue(launch *l, const invocation *where) {
    for (launch **part = ((unfused_launch *)l)->parts, **end = part + l->step->part_count; part < end; part++)
        TRY((*part)->tactic->enqueue(*part, where));
    return NULL;
}

static void release(launch *l) {
    for (int i = 0; i < RUN_STEPS_MAX; i++)
        launch_release(((unfused_launch *)l)->parts[i]);
}

const tactic unfused_tactic = {"unfused", .prepare = prepare, .enqueue = enqueue, .release = release,
                               .claim = claim_any};

status unfused_launch_create(const chooser *by, const preparation *how, const step *run, launch **out) {
    TRY(launch_create(how, run, &(choice){&unfused_tactic}, out));
    unfused_launch *made = (unfused_launch *)*out;
    status failure = NULL;
    for (int i = 0; i < run->part_count && !failure; i++) {
        failure = launch_choose(by, how, &run->parts[i], &made->parts[i]);
        made->launch.workspace_bytes =
            max_i64(made->launch.workspace_bytes, failure ? 0 : made->parts[i]->workspace_bytes);
    }
    if (failure) {
        release(*out);
        *out = NULL;
    }
    return failure;
}

const char *unfused_launch_config(const launch *unfused) {
    return ((const unfused_launch *)unfused)->parts[run_costliest_part(unfused->step) - unfused->step->parts]->config;
}
