/* Untuned builds of one model, each measured on the same samples against one fp32 run. Being real builds, they meet the
 * real fusion and the rounded weights. */
#pragma once

#include "engine/layer_types.h"
#include "verify/subject.h"

typedef LIST(const char *) name_list;

typedef struct trials {
    ingot_options *options; /* that every trial starts from; a search adds what it has found */
    model_file model;
    const ingot_sample *samples;
    size_t sample_count;
    double max_error;

    arena arena;
    target target;
    tensor **right;  /* by sample, then by output */
    name_list nodes; /* all of the model's */
    cache *code;     /* the kernels that earlier trials compiled */
    size_t builds;
    /* What the searches have added to the options. */
    name_list kept_half, kept_fp32;
    bool was_cut_short;
} trials;

/* How one trial differs from the options. */
typedef struct variation {
    const char *precision; /* may be NULL */
    const char *key;       /* is set to each of the names */
    const char *const *names;
    size_t name_count;
    /* Without this, measuring stops at the first sample that is over the limit. */
    bool measures_all;
    layer_types *layers; /* if not NULL, gets those of every sample that is measured */
} variation;

/* Makes the fp32 run. The members before `arena` are set, and the rest are zero. */
MUST_USE status trials_start(trials *t);
void trials_release(trials *t);

/* `error` is that of the worst output of the worst sample. */
MUST_USE status trials_run(trials *t, const variation *how, double *error);
/* The same for a finished engine, on every sample. `layers` may be NULL. */
MUST_USE status trials_judge(const trials *t, ingot_engine *engine, layer_types *layers, double *error);

/* The trials are untuned, and the tuned engine's kernels will round a little differently. */
static inline bool trials_allow(const trials *t, double error) {
    return error <= 0.95 * t->max_error;
}
