#include "runtime/ranges.h"

#include <math.h>
#include <stdlib.h>

typedef struct channel_ranges {
    int64_t count;
    float values[];
} channel_ranges;

/* Numbers are written as 1234e-3, with no decimal point, so that every locale reads them alike. */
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

void ranges_print(text *to, const char *origin, const float *ranges, int64_t count) {
    text_print(to, "%s=", origin);
    for (int64_t i = 0; i < count; i++) {
        const int exponent = ranges[i] > 0 ? (int)floorf(log10f(ranges[i])) - 2 : 0;
        text_print(to, "%s%.0fe%d", i ? "," : "", ceil(ranges[i] / pow(10, exponent)), exponent);
    }
}
