/* One row, and one parser, for each option. */
#include "runtime/options.h"

#include <ctype.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "backends/backend.h"
#include "base/arith.h"
#include "base/file.h"
#include "runtime/operator_library.h"
#include "runtime/ranges.h"

enum { LEVEL_DEFAULT = 3, THREADS_MAX = 4096, PATTERN_MAX = 128, QUOTED_MAX = 1024 };

static const struct precision_row {
    const char *name;
    precision precision;
    dtype eight_bits;
} precisions[] = {
    {"default", PRECISION_DEFAULT},
    {"fp32", PRECISION_FP32},
    {"tf32", PRECISION_TF32},
    {"fp16", PRECISION_FP16},
    {"bf16", PRECISION_BF16},
    {"fp8", PRECISION_ANY_HALF, INGOT_FLOAT8E4M3FN},
    {"fp8+fp16", PRECISION_FP16, INGOT_FLOAT8E4M3FN},
    {"fp8+bf16", PRECISION_BF16, INGOT_FLOAT8E4M3FN},
    {"int8", PRECISION_ANY_HALF, INGOT_INT8},
    {"int8+fp16", PRECISION_FP16, INGOT_INT8},
    {"int8+bf16", PRECISION_BF16, INGOT_INT8},
};
static const char *const io_type_names[] = {"default", "fp32", "fp16", "bf16", NULL};
static const dtype io_types[] = {INGOT_DTYPE_NONE, INGOT_FLOAT32, INGOT_FLOAT16, INGOT_BFLOAT16};

const char *precision_name(const ingot_options *options) {
    const struct precision_row *row = precisions;
    while (row->precision != options->precision || row->eight_bits != options->eight_bits)
        row++;
    return row->name;
}

static status expected(const char *what) {
    return status_make(INGOT_INVALID_ARGUMENT, "expected %s", what);
}

/* The value's position among the names, or -1. */
static int find_name(const char *const *names, const char *value) {
    for (int i = 0; names[i]; i++)
        if (!strcasecmp(names[i], value))
            return i;
    return -1;
}

/* Returns where the digits end; NULL if there are none, or too many. */
static const char *parse_number(const char *at, int64_t *out) {
    if (!isdigit((unsigned char)*at))
        return NULL;
    for (*out = 0; isdigit((unsigned char)*at); at++)
        if (!checked_mul(*out, 10, out) || !checked_add(*out, *at - '0', out))
            return NULL;
    return at;
}

static bool parse_int(const char *value, int low, int high, int *out) {
    int64_t number;
    const char *end = parse_number(value, &number);
    if (!end || *end || number < low || number > high)
        return false;
    *out = (int)number;
    return true;
}

static status parse_switch(const char *value, bool *out) {
    int found = find_name((const char *const[]){"0", "1", "false", "true", "off", "on", NULL}, value);
    if (found < 0)
        return expected("0 or 1");
    *out = found % 2;
    return NULL;
}

const char *shape_parse(const char *at, shape *out) {
    *out = (shape){0};
    if (!strncmp(at, "scalar", strlen("scalar")))
        return at + strlen("scalar");
    for (; out->rank < RANK_MAX && (at = parse_number(at, &out->dims[out->rank++])); at++)
        if (*at != 'x' && *at != 'X' && *at != ',')
            return at;
    return NULL;
}

static status set_device(ingot_options *options, const char *value) {
    bool is_current = !strcasecmp(value, "current");
    int found = find_name((const char *const[]){"auto", "cpu", "cuda", "reference", NULL}, is_current ? "auto" : value);
    int index = is_current ? CURRENT_GPU : 0;
    if (found < 0 && (strncasecmp(value, "cuda:", 5) != 0 || !parse_int(value + 5, 0, INT16_MAX, &index)))
        return expected("auto, current, cpu, cuda or cuda:N");
    options->device = found < 0 ? DEVICE_CUDA : (device_kind)found;
    options->cuda_index = index;
    return NULL;
}

static status set_architecture(ingot_options *options, const char *value) {
    bool valid = !strncasecmp(value, "sm_", 3) && parse_int(value + 3, ARCHITECTURE_MIN, 999, &options->architecture);
    return valid ? NULL : expected("a GPU architecture from sm_75 on, such as sm_90");
}

static status set_precision(ingot_options *options, const char *value) {
    for (const struct precision_row *row = precisions; row < precisions + COUNT_OF(precisions); row++)
        if (!strcasecmp(row->name, value)) {
            options->precision = row->precision;
            options->eight_bits = row->eight_bits;
            return NULL;
        }
    return expected("fp32, tf32, fp16, bf16, fp8 or int8; the last two may be followed by +fp16 or +bf16");
}

static status set_accumulate(ingot_options *options, const char *value) {
    int found = find_name((const char *const[]){"fp32", "fp16", NULL}, value);
    if (found < 0)
        return expected("fp32 or fp16");
    options->half_sums = found;
    return NULL;
}

/* Splits [NAME=]VALUE: returns the value, and copies the name. NULL when out of memory. */
static const char *split_name(ingot_options *options, const char *whole, const char **name) {
    const char *equals = strrchr(whole, '=');
    *name = arena_string(&options->arena, whole, equals ? (size_t)(equals - whole) : 0);
    return !*name ? NULL : equals ? equals + 1 : whole;
}

static status set_io_type(ingot_options *options, const char *value) {
    const char *pattern;
    TRY_ALLOC(value = split_name(options, value, &pattern));
    int found = find_name(io_type_names, value);
    for (int i = 1; i < (int)COUNT_OF(io_types); i++)
        if (!strcmp(value, ingot_dtype_name(io_types[i])))
            found = i;
    if (found < 0)
        return expected("fp32, fp16 or bf16, alone or as NAME=TYPE");
    TRY_ALLOC(
        LIST_PUSH(&options->arena, &options->io_types, (io_type_option){*pattern ? pattern : "*", io_types[found]}));
    return NULL;
}

static status check_bounds(const shape *bounds) {
    const shape *min = &bounds[INGOT_MIN], *opt = &bounds[INGOT_OPT], *max = &bounds[INGOT_MAX];
    if (min->rank != opt->rank || opt->rank != max->rank)
        return expected("the same number of axes in MIN, OPT and MAX");
    for (int axis = 0; axis < opt->rank; axis++)
        if (min->dims[axis] > opt->dims[axis] || opt->dims[axis] > max->dims[axis])
            return status_make(INGOT_INVALID_ARGUMENT, "expected MIN <= OPT <= MAX, which axis %d breaks", axis);
    return shape_valid(max) ? NULL : expected("at most 2^48 elements");
}

static status set_shape(ingot_options *options, const char *value) {
    shape_option parsed;
    TRY_ALLOC(value = split_name(options, value, &parsed.name));
    const char *at = shape_parse(value, &parsed.bounds[INGOT_MIN]);
    parsed.bounds[INGOT_OPT] = parsed.bounds[INGOT_MAX] = parsed.bounds[INGOT_MIN];
    if (at && *at == ':') {
        at = shape_parse(at + 1, &parsed.bounds[INGOT_OPT]);
        at = at && *at == ':' ? shape_parse(at + 1, &parsed.bounds[INGOT_MAX]) : NULL;
    }
    if (!at || *at)
        return expected("[NAME=]SHAPE or [NAME=]MIN:OPT:MAX, with shapes such as 1x3x512x512");
    TRY(check_bounds(parsed.bounds));
    TRY_ALLOC(LIST_PUSH(&options->arena, &options->shapes, parsed));
    return NULL;
}

static status set_workspace(ingot_options *options, const char *value) {
    static const char units[] = "KMGT";
    int64_t whole, unit = 1;
    double fraction = 0, place = 1;
    const char *at = parse_number(value, &whole);
    if (at && *at == '.')
        for (at++; isdigit((unsigned char)*at); at++)
            fraction += (*at - '0') * (place /= 10);
    const char *suffix = at && *at ? strchr(units, toupper((unsigned char)*at)) : NULL;
    if (suffix) {
        unit <<= 10 * (suffix - units + 1);
        at++;
    }
    if (!at || find_name((const char *const[]){"", "B", "iB", NULL}, at) < 0 || !checked_mul(whole, unit, &whole) ||
        !checked_add(whole, (int64_t)(fraction * (double)unit), &whole))
        return expected("a number of bytes, or a size such as 512M or 4G");
    options->workspace_bytes = whole;
    return NULL;
}

static status set_level(ingot_options *options, const char *value) {
    return parse_int(value, 0, LEVEL_MAX, &options->level) ? NULL : expected("0 to 5");
}

static status set_threads(ingot_options *options, const char *value) {
    return parse_int(value, 0, THREADS_MAX, &options->threads) ? NULL : expected("a count up to 4096, or 0 for all");
}

static status set_seed(ingot_options *options, const char *value) {
    int64_t seed;
    const char *end = parse_number(value, &seed);
    if (!end || *end)
        return expected("a whole number from 0 to 2^63 - 1");
    options->has_seed = true;
    options->seed = seed;
    return NULL;
}

static status set_optimize(ingot_options *options, const char *value) {
    return parse_switch(value, &options->optimize);
}

static status set_refittable(ingot_options *options, const char *value) {
    return parse_switch(value, &options->refittable);
}

static status set_trust(ingot_options *options, const char *value) {
    return parse_switch(value, &options->trusts_kernels);
}

static status set_cache(ingot_options *options, const char *value) {
    options->cache_path = strcmp(value, "none") ? value : "";
    return NULL;
}

static status set_excluded(ingot_options *options, const char *value) {
    text joined = {options->arena.allocator};
    if (options->excluded_tactics)
        text_print(&joined, "%s,", options->excluded_tactics);
    text_print(&joined, "%s", value);
    const char *copy = joined.failed ? NULL : arena_string(&options->arena, joined.characters, joined.length);
    text_release(&joined);
    TRY_ALLOC(copy);
    options->excluded_tactics = copy;
    return NULL;
}

static status set_keep_fp32(ingot_options *options, const char *value) {
    TRY_ALLOC(LIST_PUSH(&options->arena, &options->keep_fp32, value));
    return NULL;
}

static status set_keep_half(ingot_options *options, const char *value) {
    TRY_ALLOC(LIST_PUSH(&options->arena, &options->keep_half, value));
    return NULL;
}

static status set_optional(ingot_options *options, const char *value) {
    TRY_ALLOC(LIST_PUSH(&options->arena, &options->optional, value));
    return NULL;
}

static status set_borrow(ingot_options *options, const char *value) {
    TRY_ALLOC(LIST_PUSH(&options->arena, &options->borrowed, value));
    return NULL;
}

/* Reads NAME:AXIS[*MULTIPLIER] from the characters before `end`. */
static status add_pad(ingot_options *options, const char *start, const char *end, int length) {
    const char *colon = memrchr(start, ':', (size_t)(end - start));
    int64_t axis = 0, multiplier = 1;
    const char *at = colon && colon > start ? parse_number(colon + 1, &axis) : NULL;
    if (at && *at == '*')
        at = parse_number(at + 1, &multiplier);
    if (at != end || axis >= RANK_MAX || multiplier < 1)
        return expected("NAME:AXIS or NAME:AXIS*MULTIPLIER, separated by commas, such as tokens:1,frames:1*4");
    pad_option parsed = {arena_string(&options->arena, start, (size_t)(colon - start)), (int)axis, multiplier, length};
    TRY_ALLOC(parsed.name && LIST_PUSH(&options->arena, &options->pads, parsed));
    return NULL;
}

static status set_pad(ingot_options *options, const char *value) {
    size_t before = options->pads.count;
    int length = before ? options->pads.items[before - 1].length + 1 : 0;
    for (const char *end;; value = end + 1) {
        end = strchrnul(value, ',');
        status failure = add_pad(options, value, end, length);
        if (failure)
            options->pads.count = before;
        if (failure || !*end)
            return failure;
    }
}

static const struct option_row {
    const char *key;
    /* The value lives as long as the options. A failure changes nothing. */
    status (*set)(ingot_options *, const char *value);
    bool stored;
} rows[] = {
    {"precision", set_precision, true},
    {"accumulate", set_accumulate, true},
    {"shape", set_shape, true},
    {"workspace", set_workspace, true},
    {"level", set_level, true},
    {"optimize", set_optimize, true},
    {"io-type", set_io_type, true},
    {"keep-fp32", set_keep_fp32, true},
    {"keep-half", set_keep_half, true},
    {"range", ranges_set, true},
    {"pad", set_pad, true},
    {"optional", set_optional, true},
    {"borrow", set_borrow, true},
    {"refittable", set_refittable, true},
    {"device", set_device},
    {"arch", set_architecture},
    {"threads", set_threads},
    {"cache", set_cache},
    {"exclude-tactics", set_excluded},
    {"trust-kernels", set_trust},
    {"seed", set_seed},
    {"operators", operator_library_add},
};

static const struct option_row *find_row(const char *key) {
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        if (!strcmp(rows[i].key, key))
            return &rows[i];
    return NULL;
}

status ingot_options_set(ingot_options *options, const char *key, const char *value) {
    if (!options || !key || !value)
        return status_make(INGOT_INVALID_ARGUMENT, "setting an option needs options, a key and a value");
    const struct option_row *row = find_row(key);
    if (!row)
        return status_make(INGOT_INVALID_ARGUMENT, "there is no option '%s'", key);
    setting given = {row->key, arena_string(&options->arena, value, strlen(value))};
    TRY_ALLOC(given.value && LIST_PUSH(&options->arena, &options->settings, given));
    status failure = row->set(options, given.value);
    options->settings.count -= failure != NULL;
    return status_annotate(failure, "%s '%.*s'", key, QUOTED_MAX, value);
}

static void print_shape_option(text *to, const shape_option *of) {
    text_print(to, "%s%s%s:%s:%s", of->name, *of->name ? "=" : "", shape_format(&of->bounds[INGOT_MIN]).text,
               shape_format(&of->bounds[INGOT_OPT]).text, shape_format(&of->bounds[INGOT_MAX]).text);
}

status ingot_options_add_shape(ingot_options *options, const char *name, int rank, const int64_t *min,
                               const int64_t *opt, const int64_t *max) {
    if (!options || rank < 0 || rank > RANK_MAX || (rank && !(min && opt && max)))
        return status_make(INGOT_INVALID_ARGUMENT, "a shape range needs three shapes of at most %d axes", RANK_MAX);
    shape_option given = {name ? name : "", {{rank}, {rank}, {rank}}};
    for (int axis = 0; axis < rank; axis++) {
        given.bounds[INGOT_MIN].dims[axis] = min[axis];
        given.bounds[INGOT_OPT].dims[axis] = opt[axis];
        given.bounds[INGOT_MAX].dims[axis] = max[axis];
    }
    text value = {options->arena.allocator};
    print_shape_option(&value, &given);
    status failure = value.failed ? text_status(&value) : ingot_options_set(options, "shape", text_string(&value));
    text_release(&value);
    return failure;
}

void ingot_options_set_log(ingot_options *options, ingot_log_fn log, void *user) {
    options->reporter.log = log;
    options->reporter.log_user = user;
}

void ingot_options_set_progress(ingot_options *options, ingot_progress_fn progress, void *user) {
    options->reporter.progress = progress;
    options->reporter.progress_user = user;
}

status options_create(const allocator *memory, ingot_options **out) {
    TRY_ALLOC(*out = memory_allocate(memory, sizeof **out));
    **out = (ingot_options){.arena = {memory},
                            .ranges = {memory},
                            .workspace_bytes = WORKSPACE_UNLIMITED,
                            .level = LEVEL_DEFAULT,
                            .optimize = true,
                            .trusts_kernels = true};
    return NULL;
}

status ingot_options_create(ingot_options **out) {
    return options_create(&system_allocator, out);
}

void ingot_options_destroy(ingot_options *options) {
    if (!options)
        return;
    table_release(&options->ranges);
    arena_release(&options->arena);
    memory_free(options->arena.allocator, options);
}

status options_copy(const ingot_options *from, bool with_stored, ingot_options **out) {
    TRY(options_create(from ? from->arena.allocator : &system_allocator, out));
    const char *excluded = environment_get("INGOT_EXCLUDE_TACTICS");
    if (excluded)
        TRY(set_excluded(*out, excluded));
    if (!from)
        return NULL;
    (*out)->reporter = from->reporter;
    (*out)->is_trial = from->is_trial;
    (*out)->repeats_build = from->repeats_build;
    for (size_t i = 0; i < from->settings.count; i++) {
        const struct option_row *row = find_row(from->settings.items[i].key);
        if ((with_stored || !row->stored) && row->set != operator_library_add)
            TRY(ingot_options_set(*out, row->key, from->settings.items[i].value));
    }
    for (size_t i = 0; i < from->operators.count; i++)
        TRY(ingot_options_add_operator(*out, &from->operators.items[i]));
    return NULL;
}

void pair_write(text *to, const char *key, const char *value) {
    text_append(to, key, strlen(key) + 1);
    text_append(to, value, strlen(value) + 1);
}

bool pair_next(const char **at, const char *end, setting *out) {
    const char *middle = *at < end ? memchr(*at, 0, (size_t)(end - *at)) : NULL;
    const char *last = middle ? memchr(middle + 1, 0, (size_t)(end - middle - 1)) : NULL;
    if (!last)
        return false;
    *out = (setting){*at, middle + 1};
    *at = last + 1;
    return true;
}

static void write_number(text *to, const char *key, int64_t number) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, number);
    pair_write(to, key, digits);
}

void options_write(const ingot_options *options, text *to) {
    pair_write(to, "precision", precision_name(options));
    write_number(to, "level", options->level);
    if (options->workspace_bytes != WORKSPACE_UNLIMITED)
        write_number(to, "workspace", options->workspace_bytes);
    if (options->half_sums)
        pair_write(to, "accumulate", "fp16");
    if (!options->optimize)
        pair_write(to, "optimize", "0");
    if (options->refittable)
        pair_write(to, "refittable", "1");
    for (size_t i = 0; i < options->shapes.count; i++) {
        text_append(to, "shape", sizeof "shape");
        print_shape_option(to, &options->shapes.items[i]);
        text_append(to, "", 1);
    }
    static const char *const verbatim[] = {"io-type", "keep-fp32", "keep-half", "range", "pad", "optional", "borrow"};
    for (size_t k = 0; k < COUNT_OF(verbatim); k++)
        for (size_t i = 0; i < options->settings.count; i++)
            if (!strcmp(options->settings.items[i].key, verbatim[k]))
                pair_write(to, verbatim[k], options->settings.items[i].value);
}

status options_read(ingot_options *options, const char *pairs, size_t size_bytes) {
    bool given[COUNT_OF(rows)] = {0};
    for (size_t i = 0; i < options->settings.count; i++)
        given[find_row(options->settings.items[i].key) - rows] = true;
    const char *end = pairs + size_bytes;
    for (setting stored; pair_next(&pairs, end, &stored);) {
        const struct option_row *row = find_row(stored.key);
        if (!row || !row->stored)
            return status_make(INGOT_UNSUPPORTED, "the engine uses the option '%s', which needs a later Ingot",
                               stored.key);
        if (!given[row - rows])
            TRY(ingot_options_set(options, stored.key, stored.value));
    }
    return pairs == end ? NULL : status_make(INGOT_INVALID_FILE, "the engine's options are damaged");
}

bool name_matches(const char *pattern, const char *name) {
    return !strcmp(pattern, name) || (strpbrk(pattern, "*?[") && !fnmatch(pattern, name, FNM_NOESCAPE));
}

static bool matches_any(const char *const *patterns, size_t count, const char *origin) {
    for (size_t i = 0; origin && i < count; i++)
        if (name_matches(patterns[i], origin))
            return true;
    return false;
}

bool options_keep_fp32(void *options, const char *origin) {
    const ingot_options *self = options;
    return matches_any(self->keep_fp32.items, self->keep_fp32.count, origin);
}

bool options_keep_half(void *options, const char *origin) {
    const ingot_options *self = options;
    return matches_any(self->keep_half.items, self->keep_half.count, origin) || options_keep_fp32(options, origin);
}

bool options_exclude_tactic(const ingot_options *options, const char *name) {
    for (const char *at = options->excluded_tactics; at && *at; at += *at == ',') {
        char pattern[PATTERN_MAX];
        size_t length = strcspn(at, ",");
        snprintf(pattern, sizeof pattern, "%.*s", (int)min_i64((int64_t)length, PATTERN_MAX), at);
        if (name_matches(pattern, name))
            return true;
        at += length;
    }
    return false;
}
