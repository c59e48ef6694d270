#include "tune/choice.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "plan/step.h"
#include "tune/runs.h"
#include "tune/verdict.h"

enum { UNTIMED_CANDIDATES = 8, RELATIVES_MAX = 64, RELATIVES_TRIED_MAX = 3, LEAN_STEP_BYTES = 64 << 10 };

step_text step_format(const step *s) {
    step_text out;
    snprintf(out.text, sizeof out.text, "%s %s of '%.200s'", s->op ? s->op->name : "map",
             shape_format(s->kind == STEP_PRODUCT || s->kind == STEP_RUN ? &s->result : &s->output.shape).text,
             s->origin_count ? s->origins[0] : "");
    return out;
}

void launch_release(launch *l) {
    if (l && l->tactic->release)
        l->tactic->release(l);
}

bool failure_allows_another(status failure) {
    ingot_code code = ingot_status_code(failure);
    return code == INGOT_UNSUPPORTED || code == INGOT_DEVICE_ERROR || code == INGOT_INTERNAL_ERROR;
}

static status check_allowed(const preparation *how, const launch *l) {
    if (l->workspace_bytes > how->workspace_limit_bytes)
        return status_make(INGOT_UNSUPPORTED, "it needs %" PRId64 " bytes of workspace, over the limit",
                           l->workspace_bytes);
    return verdict_forbids(how->device, l) ? status_make(INGOT_UNSUPPORTED, "its kernel gave wrong numbers") : NULL;
}

bool tactic_takes(const tactic *t, const step *s) {
    if (s->kind == STEP_RUN)
        return t->claim && t->claim(s->parts, s->part_count) >> s->part_count & 1;
    return !t->claim && step_is_call(s) == t->makes_calls;
}

void tactic_propose(const tactic *t, const preparation *how, const step *s, candidates *out) {
    if (tactic_takes(t, s))
        t->propose(how, s, out);
}

status launch_create(const preparation *how, const step *s, const choice *chosen, launch **out) {
    *out = NULL;
    if (!tactic_takes(chosen->tactic, s))
        return status_make(INGOT_UNSUPPORTED, "it is for another kind of step");
    const char *config = arena_string(how->arena, chosen->config, strlen(chosen->config));
    TRY_ALLOC(config);
    launch *made = NULL;
    TRY(chosen->tactic->prepare(how, s, config, &made));
    made->tactic = chosen->tactic;
    made->step = s;
    made->config = config;
    status refusal = check_allowed(how, made);
    if (refusal)
        launch_release(made);
    else
        *out = made;
    return refusal;
}

/* Leaves `*out` NULL if the candidate does not suit. */
static status try_choice(const chooser *self, const preparation *how, const step *s, const choice *c, launch **out) {
    status failure = launch_create(how, s, c, out);
    if (!failure_allows_another(failure))
        return failure;
    report(self->reporter, INGOT_LOG_DETAIL, "%s: %s [%s] declined: %s", step_format(s).text, c->tactic->name,
           c->config, ingot_status_message(failure));
    ingot_status_destroy(failure);
    return NULL;
}

/* A stored choice is the tactic's name and its config, each terminated. Moves `*at` past it, or to the end. */
static bool decode_choice(const chooser *self, const char **at, const char *end, choice *out) {
    const char *name = *at, *name_end = memchr(name, 0, (size_t)(end - name));
    const char *config_end = name_end ? memchr(name_end + 1, 0, (size_t)(end - name_end - 1)) : NULL;
    *at = config_end ? config_end + 1 : end;
    if (!config_end || config_end - name_end > CONFIG_MAX)
        return false;
    memcpy(out->config, name_end + 1, (size_t)(config_end - name_end));
    for (const tactic *const *t = self->tactics; (out->tactic = *t); t++)
        if (!strcmp(out->tactic->name, name))
            return true;
    out->tactic = &unfused_tactic;
    return !strcmp(unfused_tactic.name, name);
}

/* Stores what `bytes` holds already, followed by the choice. */
static status put_encoded(cache *in, cache_kind kind, digest key, text *bytes, const choice *chosen) {
    text_append(bytes, chosen->tactic->name, strlen(chosen->tactic->name) + 1);
    text_append(bytes, chosen->config, strlen(chosen->config) + 1);
    status failure = bytes->failed ? text_status(bytes) : cache_put(in, kind, key, bytes->characters, bytes->length);
    text_release(bytes);
    return failure;
}

static digest device_key(const chooser *self) {
    return digest_string(self->device_name ? self->device_name : self->device->name);
}

digest choice_key(const chooser *self, const step *s) {
    return digest_combine(step_problem(s), device_key(self));
}

static digest family_key(const chooser *self, const step *s) {
    return digest_combine(step_family(s), device_key(self));
}

/* Narrows a family to the steps of one ONNX node. */
static digest origin_key(const chooser *self, const step *s) {
    return digest_combine(family_key(self, s), digest_string(s->origin_count ? s->origins[0] : ""));
}

static choice launch_choice(const launch *l) {
    choice made = {l->tactic};
    snprintf(made.config, sizeof made.config, "%s", l->config);
    return made;
}

static double step_size(const step *s) {
    return 1 + step_flops(s) + step_bytes(s);
}

bool choice_get(const chooser *self, cache *in, digest key, choice *out) {
    size_t size_bytes;
    const char *at = cache_get(in, CACHE_CHOICE, key, &size_bytes);
    return at && decode_choice(self, &at, at + size_bytes, out);
}

status choice_put(cache *in, digest key, const choice *chosen) {
    return put_encoded(in, CACHE_CHOICE, key, &(text){cache_allocator(in)}, chosen);
}

static status add_relative(const chooser *self, digest key, const step *s, const choice *chosen) {
    size_t size_bytes;
    const void *earlier = cache_get(self->cache, CACHE_FAMILY, key, &size_bytes);
    double size = step_size(s);
    text family = {cache_allocator(self->cache)};
    text_append(&family, earlier, size_bytes);
    text_append(&family, &size, sizeof size);
    return put_encoded(self->cache, CACHE_FAMILY, key, &family, chosen);
}

status choice_record(const chooser *self, const step *s, const choice *chosen) {
    TRY(choice_put(self->cache, choice_key(self, s), chosen));
    return add_relative(self, family_key(self, s), s, chosen);
}

status choice_record_launch(const chooser *self, const launch *l) {
    choice made = launch_choice(l), known;
    digest key = choice_key(self, l->step);
    if (!choice_get(self, self->cache, key, &known))
        TRY(choice_put(self->cache, key, &made));
    return add_relative(self, origin_key(self, l->step), l->step, &made);
}

status choice_record_first(const chooser *self, const launch *l) {
    size_t size_bytes;
    choice made = launch_choice(l);
    digest key = origin_key(self, l->step);
    return cache_get(self->cache, CACHE_FAMILY, key, &size_bytes) ? NULL : add_relative(self, key, l->step, &made);
}

typedef struct relative {
    double distance;
    choice choice;
} relative;

static int list_relatives(const chooser *self, digest key, const step *s, relative *out) {
    size_t size_bytes;
    const char *at = cache_get(self->cache, CACHE_FAMILY, key, &size_bytes);
    if (!at)
        return 0;
    int count = 0;
    double size;
    for (const char *end = at + size_bytes; count < RELATIVES_MAX && (size_t)(end - at) > sizeof size;) {
        memcpy(&size, at, sizeof size);
        at += sizeof size;
        out[count].distance = fabs(log(size / step_size(s)));
        count += decode_choice(self, &at, end, &out[count].choice);
    }
    return count;
}

static status prepare_as_relative(const chooser *self, digest key, const preparation *how, const step *s,
                                  launch **out) {
    relative relatives[RELATIVES_MAX];
    int count = list_relatives(self, key, s, relatives);
    for (int tried = 0; !*out && count && tried < RELATIVES_TRIED_MAX; tried++) {
        relative *nearest = relatives;
        for (int i = 1; i < count; i++)
            if (relatives[i].distance < nearest->distance)
                nearest = &relatives[i];
        TRY(try_choice(self, how, s, &nearest->choice, out));
        *nearest = relatives[--count];
    }
    return NULL;
}

static status prepare_first(const chooser *self, const preparation *how, const step *s, launch **out) {
    for (const tactic *const *t = self->tactics; *t && !*out; t++) {
        candidates proposed = {.limit = UNTIMED_CANDIDATES};
        tactic_propose(*t, how, s, &proposed);
        for (int i = 0; i < proposed.count && !*out; i++) {
            choice candidate = {*t};
            memcpy(candidate.config, proposed.configs[i], CONFIG_MAX);
            TRY(try_choice(self, how, s, &candidate, out));
        }
    }
    return NULL;
}

static status prepare_preferred(const chooser *self, const preparation *how, const step *s, launch **out) {
    size_t length = strcspn(self->preferred, " ");
    for (const tactic *const *t = self->tactics; *t; t++) {
        if (strlen((*t)->name) != length || strncmp((*t)->name, self->preferred, length) != 0)
            continue;
        choice named = {*t};
        snprintf(named.config, sizeof named.config, "%s", self->preferred + length + (self->preferred[length] == ' '));
        return try_choice(self, how, s, &named, out);
    }
    return NULL;
}

/* For a step that no tactic can do within the limit: one that needs nearly the least workspace. */
static status prepare_leanest(const chooser *self, const preparation *how, const step *s, launch **out) {
    preparation looser = *how;
    while (!*out && looser.workspace_limit_bytes < ELEMENTS_MAX) {
        looser.workspace_limit_bytes = 2 * looser.workspace_limit_bytes + LEAN_STEP_BYTES;
        TRY(prepare_first(self, &looser, s, out));
    }
    return NULL;
}

/* `earlier` maps each problem to a launch made for it, which saves asking the libraries again. It may be NULL. */
static status prepare_likeliest(const chooser *self, const preparation *how, const step *s, const table *earlier,
                                launch **out) {
    digest key = choice_key(self, s);
    const launch *twin = earlier ? table_get(earlier, key) : NULL;
    choice known = twin ? launch_choice(twin) : (choice){0};
    if (self->preferred)
        TRY(prepare_preferred(self, how, s, out));
    if (self->preferred && s->kind == STEP_RUN)
        return NULL; /* another tactic's run would take steps from the one under test */
    if (!*out && (twin || (self->cache && choice_get(self, self->cache, key, &known))))
        TRY(try_choice(self, how, s, &known, out));
    if (!*out && self->cache)
        TRY(prepare_as_relative(self, origin_key(self, s), how, s, out));
    if (!*out && self->cache)
        TRY(prepare_as_relative(self, family_key(self, s), how, s, out));
    return *out ? NULL : prepare_first(self, how, s, out);
}

static status prepare_step(const chooser *self, const preparation *how, const step *s, table *earlier, launch **out) {
    TRY(prepare_likeliest(self, how, s, earlier, out));
    TRY(prepare_leanest(self, how, s, out));
    if (!*out)
        return status_make(INGOT_UNSUPPORTED, "no tactic can run it; exclude fewer tactics");
    TRY_ALLOC(!earlier || table_put(earlier, choice_key(self, s), *out));
    return NULL;
}

status launch_choose(const chooser *self, const preparation *how, const step *s, launch **out) {
    *out = NULL;
    return prepare_step(self, how, s, NULL, out);
}

typedef struct joining {
    const chooser *chooser;
    const preparation *how;
    launch **launches; /* by unfused step; a run's is at its first part */
    size_t run_count;
} joining;

static status prepare_run(void *user, const step *run, bool *taken) {
    joining *j = user;
    launch *made = NULL;
    TRY_IN(prepare_likeliest(j->chooser, j->how, run, NULL, &made), "%s", step_format(run).text);
    if ((*taken = made && made->tactic != &unfused_tactic))
        j->launches[run->parts - j->how->plan->unfused] = made;
    j->run_count += *taken;
    return NULL;
}

/* Puts each run in place of its parts. */
static status join_runs(const joining *j, plan *p) {
    step *joined = ARENA_NEW(j->how->arena, step, p->unfused_count);
    TRY_ALLOC(joined);
    p->steps = joined;
    p->step_count = 0;
    for (size_t i = 0; i < p->unfused_count; i++) {
        launch *l = j->launches[i];
        if (l) {
            j->launches[p->step_count] = l;
            joined[p->step_count++] = *l->step;
        }
    }
    return NULL;
}

static status prepare_steps(joining *j, plan *p, table *earlier) {
    TRY(runs_offer(j->chooser, p, j->how->arena, prepare_run, j));
    for (size_t i = 0; i < p->unfused_count;
         i += j->launches[i]->step->kind == STEP_RUN ? j->launches[i]->step->part_count : 1) {
        const step *s = &p->unfused[i];
        if (!j->launches[i])
            TRY_IN(prepare_step(j->chooser, j->how, s, earlier, &j->launches[i]), "%s", step_format(s).text);
        p->buffers[s->workspace].size_bytes = j->launches[i]->workspace_bytes;
    }
    return j->run_count ? join_runs(j, p) : NULL;
}

status launches_create(const chooser *self, const preparation *how, plan *p, launch ***out) {
    p->steps = p->unfused;
    p->step_count = p->unfused_count;
    TRY_ALLOC(*out = ARENA_NEW(how->arena, launch *, p->step_count));
    table earlier = {how->arena->allocator}, notes = {how->arena->allocator};
    preparation noting = *how;
    noting.notes = &notes;
    status failure = prepare_steps(&(joining){self, &noting, *out}, p, &earlier);
    table_release(&notes);
    table_release(&earlier);
    return failure;
}

void launches_release(const plan *p, launch **launches) {
    for (size_t i = 0; launches && i < p->step_count; i++)
        launch_release(launches[i]);
}
