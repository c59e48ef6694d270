#include "runtime/ranges.h"

#include <math.h>
#include <stdlib.h>

typedef struct channel_ranges {
    int64_t count;
    float values[];
} channel_ranges;

static bool parse(const char *at, channel_ranges *out) {
    for (int64_t i = 0; i < out->count; i++) {
        char *end;
        out->values[i] = strtof(at, &end);
        if (end == at || *end != (i + 1 < out->count ? ',' : 0) || !isfinite(out->values[i]) || out->values[i] < 0)
            return false;
        at = end + 1;
    }
    return true;
}

static float widest_of(const channel_ranges *of) {
    float widest = 0;
    for (int64_t i = 0; i < of->count; i++)
        widest = fmaxf(widest, of->values[i]);
    return widest;
}

static void widen(channel_ranges *ranges, const channel_ranges *by) {
    const float widest = widest_of(by);
    for (int64_t i = 0; i < ranges->count; i++)
        ranges->values[i] = fmaxf(ranges->values[i], ranges->count == by->count ? by->values[i] : widest);
}

status ranges_set(ingot_options *options, const char *value) {
    const char *equals = strrchr(value, '=');
    int64_t count = 1;
    for (const char *at = equals; at && *at; at++)
        count += *at == ',';
    channel_ranges *parsed = arena_allocate(&options->arena, 1, sizeof *parsed + (size_t)count * sizeof(float));
    TRY_ALLOC(parsed);
    parsed->count = count;
    if (!equals || !parse(equals + 1, parsed))
        return status_make(INGOT_INVALID_ARGUMENT,
                           "expected NODE=MAGNITUDE, or one magnitude for each channel, separated by commas");
    const digest key = digest_bytes(value, (size_t)(equals - value));
    const channel_ranges *earlier = table_get(&options->ranges, key);
    if (earlier)
        widen(parsed, earlier);
    TRY_ALLOC(table_put(&options->ranges, key, parsed));
    return NULL;
}

const float *ranges_find(void *options, const char *origin, int64_t *count) {
    const table *known = &((const ingot_options *)options)->ranges;
    const channel_ranges *found = origin ? table_get(known, digest_bytes(origin, strlen(origin))) : NULL;
    *count = found ? found->count : 0;
    return found ? found->values : NULL;
}

/* With no decimal point, as in 123e-2, every locale reads a number alike. */
static void print(text *to, const char *origin, const channel_ranges *ranges) {
    text_print(to, "%s=", origin);
    for (int64_t i = 0; i < ranges->count; i++) {
        const double value = ranges->values[i];
        const int exponent = value > 0 ? (int)floor(log10(value)) - 2 : 0;
        text_print(to, "%s%.0fe%d", i ? "," : "", ceil(value / pow(10, exponent) - 1e-3), exponent);
    }
}

static void forget_node(ingot_options *options, const char *origin) {
    const size_t length = strlen(origin);
    size_t kept = 0;
    for (size_t i = 0; i < options->settings.count; i++) {
        const setting *s = &options->settings.items[i];
        if (strcmp(s->key, "range") != 0 || strrchr(s->value, '=') != s->value + length ||
            memcmp(s->value, origin, length) != 0)
            options->settings.items[kept++] = *s;
    }
    options->settings.count = kept;
}

status ranges_widen(ingot_options *options, const char *origin, const float *ranges, int64_t count) {
    const allocator *memory = options->arena.allocator;
    channel_ranges *wider = memory_allocate(memory, sizeof *wider + (size_t)count * sizeof(float));
    TRY_ALLOC(wider);
    wider->count = count;
    memcpy(wider->values, ranges, (size_t)count * sizeof(float));
    const channel_ranges *earlier = table_get(&options->ranges, digest_bytes(origin, strlen(origin)));
    if (earlier)
        widen(wider, earlier);
    const bool changed = !earlier || earlier->count != count ||
                         memcmp(earlier->values, wider->values, (size_t)count * sizeof(float)) != 0;
    text value = {memory};
    print(&value, origin, wider);
    memory_free(memory, wider);
    status failure = text_status(&value);
    if (changed && !failure) {
        forget_node(options, origin);
        failure = ingot_options_set(options, "range", text_string(&value));
    }
    text_release(&value);
    return failure;
}
