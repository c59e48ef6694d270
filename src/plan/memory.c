/* Places the arena's buffers: largest first, each in the lowest gap among those alive at the same time. Where that
 * wastes memory it is done again, and the buffers that ended too high go earlier. */
#include <math.h>
#include <stdlib.h>

#include "base/arith.h"
#include "plan/step.h"

/* Placed buffers are listed by spans of steps, so that finding neighbours does not scan them all. A buffer that meets a
 * crowded span goes on top of it, which keeps the time close to linear. */
enum { SPAN_STEPS = 16, CROWD = 256 };
/* An arena may exceed the most that is alive at once by this much, or by this share, without another round. */
enum { WASTE_BYTES = 1 << 20, WASTE_SHARE = 128, ROUNDS_MAX = 4, PROMOTION = 4 };

typedef struct live_range {
    buffer *buffer;
    int64_t first, last; /* steps */
    int64_t size_bytes, offset_bytes;
    double priority;
    const struct live_range *seen_by;
} live_range;

typedef struct span {
    LIST(live_range *) ranges;
    int64_t top_bytes;
} span;

typedef struct lifetimes {
    live_range *ranges; /* by buffer */
    int64_t step;
} lifetimes;

static void extend_life(void *user, int buffer_index, bool written) {
    (void)written;
    lifetimes *lives = user;
    live_range *t = &lives->ranges[buffer_index];
    t->first = t->first < 0 ? lives->step : t->first;
    t->last = lives->step;
}

static int by_falling_priority(const void *left, const void *right) {
    const live_range *a = left, *b = right;
    if (a->priority != b->priority)
        return a->priority > b->priority ? -1 : 1;
    if (a->first != b->first)
        return a->first < b->first ? -1 : 1;
    return (a->buffer > b->buffer) - (a->buffer < b->buffer);
}

static int by_offset(const void *left, const void *right) {
    int64_t a = (*(live_range *const *)left)->offset_bytes, b = (*(live_range *const *)right)->offset_bytes;
    return (a > b) - (a < b);
}

static int64_t lowest_gap(const live_range *t, const span *spans, live_range **neighbours) {
    size_t count = 0;
    int64_t offset_bytes = 0;
    for (const span *s = &spans[t->first / SPAN_STEPS]; s <= &spans[t->last / SPAN_STEPS]; s++) {
        if (s->ranges.count == CROWD) {
            offset_bytes = max_i64(offset_bytes, s->top_bytes);
            continue;
        }
        for (size_t i = 0; i < s->ranges.count; i++) {
            live_range *other = s->ranges.items[i];
            if (other->seen_by != t && other->first <= t->last && t->first <= other->last)
                neighbours[count++] = other;
            other->seen_by = t;
        }
    }
    qsort(neighbours, count, sizeof(live_range *), by_offset);
    for (size_t i = 0; i < count && neighbours[i]->offset_bytes < offset_bytes + t->size_bytes; i++)
        offset_bytes = max_i64(offset_bytes, neighbours[i]->offset_bytes + neighbours[i]->size_bytes);
    return offset_bytes;
}

/* Tenants are sorted, so the smallest come last. */
static void keep_small_ones_apart(const plan *p, live_range *ranges, size_t count) {
    enum { SMALL_BYTES = 32 << 10, APART_MAX = 64 };
    for (size_t i = count; i-- && count - i <= APART_MAX && ranges[i].size_bytes <= SMALL_BYTES;) {
        ranges[i].first = 0;
        ranges[i].last = (int64_t)p->step_count - 1;
    }
}

static status place_in_order(const plan *p, live_range *ranges, size_t count, arena *scratch, int64_t *arena_bytes) {
    live_range **neighbours = ARENA_NEW(scratch, live_range *, count);
    span *spans = ARENA_NEW(scratch, span, p->step_count / SPAN_STEPS + 1);
    TRY_ALLOC(neighbours && spans);
    *arena_bytes = 0;
    for (live_range *t = ranges; t < ranges + count; t++) {
        int64_t end_bytes;
        /* Each buffer starts at zero or at another's end, so one that meets them all would find no gap. */
        bool meets_all = t->first == 0 && t->last == (int64_t)p->step_count - 1;
        t->offset_bytes = meets_all ? *arena_bytes : lowest_gap(t, spans, neighbours);
        t->seen_by = NULL;
        if (!checked_add(t->offset_bytes, t->size_bytes, &end_bytes) || end_bytes > INT64_MAX / 2)
            return status_make(INGOT_OUT_OF_MEMORY, "the activations need more than 2^62 bytes");
        *arena_bytes = max_i64(*arena_bytes, end_bytes);
        for (span *s = &spans[t->first / SPAN_STEPS]; s <= &spans[t->last / SPAN_STEPS]; s++) {
            s->top_bytes = max_i64(s->top_bytes, end_bytes);
            TRY_ALLOC(s->ranges.count == CROWD || LIST_PUSH(scratch, &s->ranges, t));
        }
    }
    return NULL;
}

/* The most that is alive at once, which no placement can go below. */
static status find_peak(const plan *p, const live_range *ranges, size_t count, arena *scratch, double *peak_bytes) {
    double *changes = ARENA_NEW(scratch, double, p->step_count + 1), alive_bytes = 0;
    TRY_ALLOC(changes);
    for (const live_range *t = ranges; t < ranges + count; t++) {
        changes[t->first] += (double)t->size_bytes;
        changes[t->last + 1] -= (double)t->size_bytes;
    }
    *peak_bytes = 0;
    for (size_t i = 0; i < p->step_count; i++)
        *peak_bytes = fmax(*peak_bytes, alive_bytes += changes[i]);
    return NULL;
}

static status place_in_rounds(plan *p, live_range *ranges, size_t count, arena *scratch) {
    double peak_bytes;
    TRY(find_peak(p, ranges, count, scratch, &peak_bytes));
    for (int round = 1;; round++) {
        int64_t arena_bytes;
        TRY(place_in_order(p, ranges, count, scratch, &arena_bytes));
        if (round == 1 || arena_bytes < p->arena_bytes) {
            p->arena_bytes = arena_bytes;
            for (const live_range *t = ranges; t < ranges + count; t++)
                t->buffer->offset_bytes = t->offset_bytes;
        }
        if (round == ROUNDS_MAX || (double)arena_bytes <= peak_bytes + fmax(WASTE_BYTES, peak_bytes / WASTE_SHARE))
            return NULL;
        for (live_range *t = ranges; t < ranges + count; t++)
            t->priority *= (double)(t->offset_bytes + t->size_bytes) > peak_bytes ? PROMOTION : 1;
        qsort(ranges, count, sizeof *ranges, by_falling_priority);
    }
}

static status place_all(plan *p, arena *scratch) {
    lifetimes lives = {ARENA_NEW(scratch, live_range, p->buffer_count)};
    TRY_ALLOC(lives.ranges);
    for (size_t i = 0; i < p->buffer_count; i++) {
        const int64_t size_bytes = round_up(p->buffers[i].size_bytes, BUFFER_ALIGNMENT);
        lives.ranges[i] = (live_range){&p->buffers[i], -1, -1, size_bytes, .priority = (double)size_bytes};
    }
    for (; lives.step < (int64_t)p->step_count; lives.step++) {
        step_visit_buffers(&p->steps[lives.step], extend_life, &lives);
        extend_life(&lives, p->steps[lives.step].workspace, true);
    }
    size_t count = 0;
    for (const live_range *t = lives.ranges; t < lives.ranges + p->buffer_count; t++)
        if (t->buffer->kind == BUFFER_ARENA && t->size_bytes && t->first >= 0)
            lives.ranges[count++] = *t;
    qsort(lives.ranges, count, sizeof(live_range), by_falling_priority);
    if (p->overlaps_steps)
        keep_small_ones_apart(p, lives.ranges, count);
    return place_in_rounds(p, lives.ranges, count, scratch);
}

status plan_assign_memory(plan *p) {
    arena scratch = {.allocator = p->arena.allocator};
    status failure = place_all(p, &scratch);
    arena_release(&scratch);
    return failure;
}
