/* Layers round independently, so their squared errors add up. This estimates each layer's share, and then bisects on
 * how many of the worst to keep in 16 bits. Both take a number of trials that grows as the logarithm of the layers. */
#include <math.h>
#include <stdlib.h>

#include "verify/searches.h"
#include "verify/shares.h"

/* Stands for an error that is not finite. */
#define ERROR_MAX 1e3
/* What a group adds is lost in the noise of the 16-bit error below this share of that error's square. */
#define NOISE_SHARE 1e-2

static const char *const every_layer = "*";

typedef struct search {
    trials *trials;
    name_list layers; /* that take 8 bits unless they are kept */
    const char **tried;
    double half_error; /* with all of them kept */
} search;

static status list_layers(search *s, double *error) {
    trials *t = s->trials;
    layer_types types = {&t->arena, {t->arena.allocator}};
    status failure = trials_run(t, &(variation){.key = "keep-half", .measures_all = true, .layers = &types}, error);
    layer_types_release(&types);
    TRY(failure);
    for (size_t i = 0; i < types.all.count; i++)
        if (types.all.items[i].has_eight_bits)
            TRY_ALLOC(LIST_PUSH(&t->arena, &s->layers, types.all.items[i].node));
    TRY_ALLOC(s->tried = ARENA_NEW(&t->arena, const char *, s->layers.count));
    return NULL;
}

/* The 16-bit type to try in place of the one asked for, or NULL. fp16 has more digits, and bf16 more range. */
static const char *other_half(const search *s) {
    const trials *t = s->trials;
    const bool is_fp8 = dtype_is_float(t->options->eight_bits);
    if (t->options->precision == PRECISION_ANY_HALF && s->half_error > t->max_error / 4)
        return is_fp8 ? "fp8+fp16" : "int8+fp16";
    if (t->options->precision == PRECISION_FP16 && !isfinite(s->half_error) &&
        t->target.product_types & DTYPE_BIT(INGOT_BFLOAT16))
        return is_fp8 ? "fp8+bf16" : "int8+bf16";
    return NULL;
}

static status choose_half_type(search *s) {
    variation all_kept = {NULL, "keep-half", &every_layer, 1, true};
    TRY(trials_run(s->trials, &all_kept, &s->half_error));
    if (!(all_kept.precision = other_half(s)))
        return NULL;
    double error;
    TRY(trials_run(s->trials, &all_kept, &error));
    if (error >= s->half_error / 2)
        return NULL;
    s->half_error = error;
    return ingot_options_set(s->trials->options, "precision", all_kept.precision);
}

static status measure_group(void *user, const bool *quantized, double *added) {
    search *s = user;
    variation others_kept = {NULL, "keep-half", s->tried, 0, true};
    for (size_t i = 0; i < s->layers.count; i++)
        if (!quantized[i])
            s->tried[others_kept.name_count++] = s->layers.items[i];
    double error;
    TRY(trials_run(s->trials, &others_kept, &error));
    const double base = s->half_error * s->half_error;
    *added = fmax(pow(fmin(error, ERROR_MAX), 2) - base, NOISE_SHARE * base);
    return NULL;
}

typedef struct ranked {
    double share;
    size_t index;
} ranked;

static int worst_first(const void *first, const void *second) {
    const ranked *a = first, *b = second;
    return a->share != b->share ? (a->share < b->share ? 1 : -1) : a->index > b->index ? 1 : -1;
}

/* Leaves the layers in `tried`. */
static status rank_layers(search *s) {
    const size_t count = s->layers.count;
    arena *memory = &s->trials->arena;
    double *shares = ARENA_NEW(memory, double, count);
    ranked *ranks = ARENA_NEW(memory, ranked, count);
    TRY_ALLOC(shares && ranks);
    TRY(shares_estimate(count, measure_group, s, memory, shares));
    for (size_t i = 0; i < count; i++)
        ranks[i] = (ranked){shares[i], i};
    qsort(ranks, count, sizeof *ranks, worst_first);
    for (size_t i = 0; i < count; i++)
        s->tried[i] = s->layers.items[ranks[i].index];
    return NULL;
}

/* `enough` is always a count that a trial has passed with, and `error` that trial's. */
static status bisect(search *s, size_t *enough, double *error) {
    for (size_t fewest = 0; fewest < *enough;) {
        const size_t middle = (fewest + *enough) / 2;
        double found;
        TRY(trials_run(s->trials, &(variation){NULL, "keep-half", s->tried, middle}, &found));
        if (trials_allow(s->trials, found)) {
            *enough = middle;
            *error = found;
        } else {
            fewest = middle + 1;
        }
    }
    return NULL;
}

status search_keep_half(trials *t, double *error) {
    search s = {t};
    TRY(list_layers(&s, error));
    if (trials_allow(t, *error))
        return NULL;
    TRY(choose_half_type(&s));
    *error = s.half_error;
    size_t kept = s.layers.count;
    if (kept && trials_allow(t, s.half_error)) {
        TRY(rank_layers(&s));
        TRY(bisect(&s, &kept, error));
    }
    /* The pattern also covers layers that only other shapes quantise, and those in the bodies of loops. */
    if (kept == s.layers.count) {
        t->kept_half = s.layers;
        return ingot_options_set(t->options, "keep-half", every_layer);
    }
    t->kept_half = (name_list){s.tried, kept};
    for (size_t i = 0; i < kept; i++)
        TRY(ingot_options_set(t->options, "keep-half", s.tried[i]));
    return NULL;
}
