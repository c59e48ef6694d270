/* Options, parsed. Those that shape an engine are stored in it; the rest belong to one build or load. */
#pragma once

#include "base/log.h"
#include "base/text.h"
#include "passes/pipeline.h"

#define LEVEL_MAX 5
#define WORKSPACE_UNLIMITED INT64_MAX

typedef enum device_kind { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA, DEVICE_REFERENCE } device_kind;

typedef struct setting {
    const char *key, *value;
} setting;

typedef struct shape_option {
    const char *name; /* or a glob; "" for the first input */
    shape bounds[3];  /* by ingot_bound */
} shape_option;

typedef struct io_type_option {
    const char *pattern; /* "*" for every float tensor */
    dtype type;          /* NONE for the model's own */
} io_type_option;

/* An axis that the model fixes, and that callers may give at `multiplier` times a shorter length. */
typedef struct pad_option {
    const char *name;
    int axis;
    int64_t multiplier;
    int length; /* the axes of one "pad" option share a length */
} pad_option;

struct ingot_options {
    arena arena;
    LIST(setting) settings; /* as given, in order */
    reporter reporter;

    precision precision; /* of whatever is not in 8 bits */
    dtype eight_bits;    /* or INGOT_DTYPE_NONE */
    bool half_sums;
    LIST(shape_option) shapes;
    int64_t workspace_bytes;
    int level;
    bool optimize, refittable;
    LIST(io_type_option) io_types; /* later ones win */
    LIST(const char *) keep_fp32, keep_half;
    table ranges; /* channel_ranges, by the digest of a node's name */
    LIST(pad_option) pads;
    LIST(const char *) optional;
    LIST(const char *) borrowed;

    device_kind device;
    int cuda_index, architecture, threads;
    const char *cache_path;       /* NULL for the default, "" for none */
    const char *excluded_tactics; /* may be NULL */
    bool trusts_kernels;
    bool is_trial;      /* the engine is never saved, so no time is spent on making its file small */
    bool repeats_build; /* an earlier build has said what there is to say of the options */
    bool has_seed;
    int64_t seed;
    LIST(ingot_operator) operators; /* later ones win */
};

MUST_USE status options_create(const allocator *memory, ingot_options **out);
/* `from` may be NULL. The options that an engine stores are left out unless `with_stored`. */
MUST_USE status options_copy(const ingot_options *from, bool with_stored, ingot_options **out);

/* Appends the options that an engine stores, as pairs. Equal meanings give equal bytes. */
void options_write(const ingot_options *options, text *to);
/* Takes what options_write wrote, except for keys that have been set already. */
MUST_USE status options_read(ingot_options *options, const char *pairs, size_t size_bytes);

/* Pairs are a key and a value, each terminated. Reads the pair at `*at` and moves past it; false if none is whole. */
bool pair_next(const char **at, const char *end, setting *out);
void pair_write(text *to, const char *key, const char *value);

/* Reads "1x3x8", "1,3,8" or "scalar", and returns where it ends; NULL if there is none. */
const char *shape_parse(const char *at, shape *out);
/* "default" for the default. */
const char *precision_name(const ingot_options *options);

/* The callbacks that lowering and the passes take; `options` is an ingot_options. */
bool options_keep_fp32(void *options, const char *origin);
/* A node that is kept in fp32 is kept from 8 bits too. */
bool options_keep_half(void *options, const char *origin);
bool options_exclude_tactic(const ingot_options *options, const char *name);
/* Whether the name equals the pattern, or matches it as a glob. */
bool name_matches(const char *pattern, const char *name);
