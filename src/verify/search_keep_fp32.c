/* Starts with every node in fp32, and gives them back to half precision in ever smaller runs for as long as the error
 * allows. */
#include <math.h>

#include "verify/searches.h"

enum { BUILDS_MAX = 500 };

typedef struct search {
    trials *trials;
    name_list kept;
    const char **tried; /* room for every name */
    size_t last_build;
} search;

/* Builds with all but `count` of the kept nodes from `first`, and gives those up if the error allows. */
static status try_dropping(search *s, size_t first, size_t count, double *error) {
    size_t left = s->kept.count - count;
    for (size_t i = 0; i < left; i++)
        s->tried[i] = s->kept.items[i < first ? i : i + count];
    TRY(trials_run(s->trials, &(variation){NULL, "keep-fp32", s->tried, left}, error));
    if (trials_allow(s->trials, *error))
        for (s->kept.count = 0; s->kept.count < left; s->kept.count++)
            s->kept.items[s->kept.count] = s->tried[s->kept.count];
    return NULL;
}

static status drop_runs(search *s, size_t length) {
    for (size_t first = 0; first < s->kept.count && s->trials->builds < s->last_build;) {
        size_t before = s->kept.count;
        double error;
        TRY(try_dropping(s, first, length < before - first ? length : before - first, &error));
        first += s->kept.count == before ? length : 0;
    }
    return NULL;
}

/* Whether fp16 overflows, and bf16 with no node kept is within the limit. A GPU without bf16 would run it in fp32. */
static status try_bf16(trials *t, double fp16_error, bool *works) {
    const dtype_set halves = t->target.product_types;
    *works = false;
    if (isfinite(fp16_error) || t->options->precision != PRECISION_FP16 || t->options->eight_bits ||
        (halves && !(halves & DTYPE_BIT(INGOT_BFLOAT16))))
        return NULL;
    double error;
    TRY(trials_run(t, &(variation){"bf16"}, &error));
    *works = trials_allow(t, error);
    return NULL;
}

static status refuse_limit(const trials *t, double error) {
    return status_make(INGOT_UNSUPPORTED,
                       "%s: with every node kept in fp32 the error is still %.2g, over the limit of %.2g; raise the "
                       "limit, or use precision fp32, which also turns TF32 off",
                       model_file_name(&t->model), error, t->max_error);
}

/* One node in fp32 costs little, and leaves the others the three more bits of fp16. For more, bf16 is the cheaper. */
status search_keep_fp32(trials *t, double error) {
    search s = {t, t->nodes, ARENA_NEW(&t->arena, const char *, t->nodes.count), t->builds + BUILDS_MAX};
    TRY_ALLOC(s.tried);
    bool bf16_works;
    TRY(try_bf16(t, error, &bf16_works));
    TRY(try_dropping(&s, 0, 0, &error));
    if (error > t->max_error)
        return bf16_works ? ingot_options_set(t->options, "precision", "bf16") : refuse_limit(t, error);
    for (size_t length = s.kept.count; length > 1;) {
        length = (length + 1) / 2;
        TRY(drop_runs(&s, length));
        if (bf16_works && s.kept.count > length)
            return ingot_options_set(t->options, "precision", "bf16");
    }
    t->kept_fp32 = s.kept;
    t->was_cut_short = t->builds >= s.last_build;
    for (size_t i = 0; i < s.kept.count; i++)
        TRY(ingot_options_set(t->options, "keep-fp32", s.kept.items[i]));
    return NULL;
}
