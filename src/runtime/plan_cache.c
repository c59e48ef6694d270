/* A context's subplans, bounded in count and in bytes by dropping the least recently used. */
#include "runtime/context.h"

/* One run may pass through more subplans than the usual bound, as a loop on a data-dependent condition does. */
enum { SUBPLANS_USUAL_MAX = 64, SUBPLANS_MAX = 1024 };
/* Of their host memory and their own constants together. What this run or the one before has used is not dropped to
 * meet it: weights that come after a graph break belong to those subplans, and would be packed again for each run. */
#define SUBPLANS_BYTES_MAX ((int64_t)128 << 20)

static void subplan_destroy(ingot_context *c, subplan *s) {
    c->plan_host_bytes -= s->host_bytes;
    c->plan_constant_bytes -= s->constant_bytes;
    executable_destroy(s->executable);
    memory_free(c->runtime->allocator, s);
}

subplan *plan_cache_find(ingot_context *c, digest key) {
    subplan *found = table_get(&c->subplans, key);
    if (found)
        found->used_in_run = c->run_count;
    return found;
}

static bool is_too_large(const ingot_context *c) {
    return c->plan_host_bytes + c->plan_constant_bytes > SUBPLANS_BYTES_MAX;
}

/* A run still needs its last subplan while it adds the resizing ones. */
static subplan *find_victim(const ingot_context *c) {
    subplan *oldest = NULL;
    size_t unpinned = 0;
    for (size_t i = 0; i < c->subplans.capacity; i++) {
        subplan *s = c->subplans.slots[i].value;
        if (!s || s->pinned || (s->kind == SUBPLAN_LAST && s->used_in_run == c->run_count))
            continue;
        unpinned++;
        if (!oldest || s->used_in_run < oldest->used_in_run)
            oldest = s;
    }
    if (oldest && oldest->used_in_run == c->run_count)
        return unpinned >= SUBPLANS_MAX ? oldest : NULL;
    return unpinned >= SUBPLANS_USUAL_MAX || (is_too_large(c) && oldest && oldest->used_in_run + 1 < c->run_count)
               ? oldest
               : NULL;
}

status plan_cache_add(ingot_context *c, subplan added, subplan **out) {
    if (added.executable) {
        added.host_bytes = executable_host_bytes(added.executable);
        added.constant_bytes = constants_own_bytes(&added.executable->constants);
    }
    for (subplan *victim; (c->subplans.count >= SUBPLANS_USUAL_MAX || is_too_large(c)) && (victim = find_victim(c));) {
        context_settle(c);
        table_remove(&c->subplans, victim->key);
        subplan_destroy(c, victim);
    }
    subplan *s = memory_allocate(c->runtime->allocator, sizeof *s);
    if (!s || !table_put(&c->subplans, added.key, s)) {
        executable_destroy(added.executable);
        memory_free(c->runtime->allocator, s);
        return status_out_of_memory();
    }
    *s = added;
    c->plan_host_bytes += s->host_bytes;
    c->plan_constant_bytes += s->constant_bytes;
    s->used_in_run = c->run_count;
    *out = s;
    return NULL;
}

void plan_cache_release(ingot_context *c) {
    for (size_t i = 0; i < c->subplans.capacity; i++)
        if (c->subplans.slots[i].value)
            subplan_destroy(c, c->subplans.slots[i].value);
    table_release(&c->subplans);
}
