/* `ingot build` on a folder: every model is tried, and those whose engines are up to date are skipped. */
#include <string.h>

#include "commands/build.h"
#include "paths.h"
#include "terminal/console.h"

typedef enum outcome { NOT_REACHED, BUILT, CURRENT, EXCLUDED, FAILED } outcome;
static const char *const outcome_names[] = {"not reached", "built", "up to date", "excluded", "failed"};

typedef struct entry {
    const char *name; /* relative to the folder */
    build_job job;
    outcome outcome;
    status failure;
} entry;

typedef struct survey {
    const arguments *given;
    entry *entries;
    size_t count, done;
} survey;

static bool is_model(const char *name) {
    return path_has_extension(name, ".onnx");
}

static bool is_excluded(const arguments *given, const char *name) {
    const char *pattern;
    for (size_t cursor = 0; (pattern = argument_next(given, "exclude", &cursor));)
        if (path_matches(pattern, name) || path_matches(pattern, path_name(name)))
            return true;
    return false;
}

static status list_entries(survey *s, const char *from, const char *to) {
    arena *memory = s->given->arena;
    path_list names;
    if (!path_is_folder(to) && (path_exists(to) || path_has_extension(to, ".engine")))
        return usage_error("%s is a folder, so -o must be one too, not %s", from, to);
    TRY(folder_list(memory, from, NULL, is_model, &names, NULL));
    if (!names.count)
        return status_make(INGOT_INVALID_ARGUMENT, "%s holds no .onnx files", from);
    TRY_ALLOC(s->entries = ARENA_NEW(memory, entry, names.count));
    for (; s->count < names.count; s->count++) {
        entry *next = &s->entries[s->count];
        next->name = names.items[s->count];
        next->outcome = is_excluded(s->given, next->name) ? EXCLUDED : NOT_REACHED;
        TRY_ALLOC(next->job.source = path_join(memory, from, next->name));
        TRY(build_target_name(s->given, to, next->name, &next->job.target));
    }
    return NULL;
}

static status build_entry(const survey *s, ingot_options *options, entry *subject) {
    for (const entry *earlier = s->entries; earlier < subject; earlier++)
        if (earlier->outcome != EXCLUDED && !path_compare(earlier->job.target, subject->job.target))
            return status_make(INGOT_INVALID_ARGUMENT, "%s is the engine of %s; rename one, or change --name",
                               subject->job.target, earlier->name);
    bool current = false;
    if (!argument_given(s->given, "force") && path_exists(subject->job.target))
        TRY(ingot_engine_is_current(subject->job.target, subject->job.source, options, &current));
    subject->outcome = current ? CURRENT : BUILT;
    if (current)
        return NULL;
    TRY(path_create_parents(subject->job.target));
    return build_one(s->given, options, &subject->job);
}

static bool show_progress(void *user, const char *phase, size_t done, size_t total) {
    const survey *s = user;
    char label[200];
    snprintf(label, sizeof label, "%s: %s %zu/%zu", s->entries[s->done].name, phase, done, total);
    console_progress(label, s->done, s->count);
    return !console_interrupted();
}

static void build_entries(survey *s, ingot_options *options) {
    ingot_options_set_progress(options, show_progress, s);
    for (; s->done < s->count && !console_interrupted(); s->done++) {
        entry *next = &s->entries[s->done];
        if (next->outcome == EXCLUDED)
            continue;
        if (!console_is_terminal())
            console_note("[%zu/%zu] %s", s->done + 1, s->count, next->name);
        console_progress(next->name, s->done, s->count);
        next->failure = build_entry(s, options, next);
        if (next->failure)
            next->outcome = ingot_status_code(next->failure) == INGOT_CANCELLED ? NOT_REACHED : FAILED;
    }
    ingot_options_set_progress(options, NULL, NULL);
}

static status print_json(const survey *s) {
    text report = {.allocator = &system_allocator};
    text_print(&report, "{\"models\": [");
    for (const entry *e = s->entries; e < s->entries + s->count; e++) {
        text_print(&report, "%s{\"model\": ", e == s->entries ? "" : ", ");
        text_json_string(&report, e->job.source);
        text_print(&report, ", \"outcome\": \"%s\"", outcome_names[e->outcome]);
        if (e->outcome == FAILED) {
            text_print(&report, ", \"error\": ");
            text_json_string(&report, ingot_status_message(e->failure));
        } else if (e->outcome == BUILT || e->outcome == CURRENT) {
            text_print(&report, ", ");
            build_print_json(&e->job, &report);
        }
        text_print(&report, "}");
    }
    text_print(&report, "]}");
    return console_print_json(&report);
}

static void print_summary(const survey *s, const size_t *totals) {
    for (const entry *e = s->entries; e < s->entries + s->count; e++) {
        console_print("%-12s%s", outcome_names[e->outcome], e->name);
        if (e->outcome == BUILT)
            console_print(" -> %s (%.1f s)", e->job.target, e->job.seconds);
        else if (e->outcome == FAILED)
            console_print(": %s", ingot_status_message(e->failure));
        console_print("\n");
    }
    console_print("%zu built, %zu up to date, %zu excluded, %zu failed\n", totals[BUILT], totals[CURRENT],
                  totals[EXCLUDED], totals[FAILED]);
}

static status summarise(const survey *s) {
    size_t totals[COUNT_OF(outcome_names)] = {0};
    for (size_t i = 0; i < s->count; i++)
        totals[s->entries[i].outcome]++;
    if (argument_given(s->given, "json"))
        TRY(print_json(s));
    else
        print_summary(s, totals);
    TRY(console_check_interrupt());
    return totals[FAILED] ? status_make(INGOT_INVALID_FILE, "%zu of %zu models failed", totals[FAILED], s->count)
                          : NULL;
}

status build_folder(const arguments *given, ingot_options *options) {
    const char *from = given->operands.items[0], *to = argument_value(given, "output");
    survey s = {given};
    TRY(list_entries(&s, from, to ? to : from));
    build_entries(&s, options);
    status failure = summarise(&s);
    for (size_t i = 0; i < s.count; i++)
        ingot_status_destroy(s.entries[i].failure);
    return failure;
}
