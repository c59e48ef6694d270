/* Sums, extremes and softmax denominators. Sums run in double, so that a variance survives a large mean. */
#include "backends/cpu/kernels/functions.h"

typedef double doubles __attribute__((vector_size(LANES * 4)));

/* A double for each lane. */
typedef struct wide {
    doubles low, high;
} wide;

INLINE wide wide_from(vector x) {
    union {
        double all __attribute__((vector_size(LANES * 8)));
        wide halves;
    } result;
    result.all = __builtin_convertvector(x, __typeof__(result.all));
    return result.halves;
}

typedef struct totals {
    wide sum, squares; /* the sum is also a product */
    vector extreme;
} totals;

INLINE float neutral(statistic kind) {
    switch (kind) {
    case STATISTIC_PRODUCT: return 1;
    case STATISTIC_MIN: return INFINITY;
    case STATISTIC_MAX:
    case STATISTIC_EXPONENTS: return -INFINITY;
    default: return 0;
    }
}

INLINE vector load_padded(statistic kind, const float *from, int64_t count) {
    return choose(first_lanes(count), load_part(from, count), splat(neutral(kind)));
}

/* For EXPONENTS, the extreme is already known. */
INLINE void absorb(statistic kind, totals *t, vector x) {
    if (kind == STATISTIC_MAX || kind == STATISTIC_MIN) {
        t->extreme = kind == STATISTIC_MAX ? maximum(t->extreme, x) : minimum(t->extreme, x);
        return;
    }
    if (kind == STATISTIC_EXPONENTS)
        x = weight_exp(x - choose(t->extreme == -INFINITY, splat(0), t->extreme));
    wide w = wide_from(x);
    t->sum.low = kind == STATISTIC_PRODUCT ? t->sum.low * w.low : t->sum.low + w.low;
    t->sum.high = kind == STATISTIC_PRODUCT ? t->sum.high * w.high : t->sum.high + w.high;
    if (kind == STATISTIC_MOMENTS) {
        t->squares.low += w.low * w.low;
        t->squares.high += w.high * w.high;
    }
}

/* Of `count` whole vectors a stride apart, and then `rest` floats. Each holds `lanes` floats. */
INLINE totals absorb_all(statistic kind, vector extreme, const float *x, int64_t stride, int64_t count, int64_t lanes,
                         int64_t rest) {
    totals t = {.sum = wide_from(splat(kind == STATISTIC_PRODUCT)), .extreme = extreme};
    for (int64_t n = 0; n < count; n++) {
        if (stride == LANES)
            __builtin_prefetch(x + n * LANES + AHEAD);
        absorb(kind, &t, lanes == LANES ? load(x + n * stride) : load_padded(kind, x + n * stride, lanes));
    }
    if (rest)
        absorb(kind, &t, load_padded(kind, x + count * stride, rest));
    return t;
}

INLINE double across(statistic kind, wide w) {
    doubles both = kind == STATISTIC_PRODUCT ? w.low * w.high : w.low + w.high;
    double total = both[0];
    UNROLLED for (int n = 1; n < LANES / 2; n++) {
        total = kind == STATISTIC_PRODUCT ? total * both[n] : total + both[n];
    }
    return total;
}

/* In every lane. */
INLINE vector extreme_across(statistic kind, vector x) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vector other = permute(x, (integers){LANE_NUMBERS} ^ (1 << round));
        x = kind == STATISTIC_MIN ? minimum(x, other) : maximum(x, other);
    }
    return x;
}

/* Four vectors are joined first, so that the loop does not wait for each. */
INLINE vector extreme_of(statistic kind, vector extreme, const float *x, int64_t whole, int64_t rest) {
    for (; whole >= 4; whole -= 4, x += 4 * LANES) {
        totals t = absorb_all(kind, load(x), x + LANES, LANES, 3, LANES, 0);
        extreme = kind == STATISTIC_MAX ? maximum(extreme, t.extreme) : minimum(extreme, t.extreme);
    }
    return absorb_all(kind, extreme, x, LANES, whole, LANES, rest).extreme;
}

INLINE void fold_row(statistic kind, const float *x, int64_t count, double *first, double *second) {
    int64_t whole = count / LANES, rest = count % LANES;
    if (kind == STATISTIC_SUM || kind == STATISTIC_MOMENTS || kind == STATISTIC_PRODUCT) {
        totals t = absorb_all(kind, splat(0), x, LANES, whole, LANES, rest);
        *first = kind == STATISTIC_PRODUCT ? *first * across(kind, t.sum) : *first + across(kind, t.sum);
        if (kind == STATISTIC_MOMENTS)
            *second += across(kind, t.squares);
        return;
    }
    statistic side = kind == STATISTIC_MIN ? STATISTIC_MIN : STATISTIC_MAX;
    vector extreme = extreme_across(side, extreme_of(side, splat((float)*first), x, whole, rest));
    if (kind == STATISTIC_EXPONENTS) {
        double earlier = *second == 0 ? 0 : *second * exp(*first - extreme[0]);
        const vector shift = choose(extreme == -INFINITY, splat(0), extreme);
        totals t = absorb_all(kind, extreme, x + (whole - whole % 4) * LANES, LANES, whole % 4, LANES, rest);
        for (; whole >= 4; whole -= 4, x += 4 * LANES) {
            vector four = splat(0);
            UNROLLED for (int n = 0; n < 4; n++) {
                __builtin_prefetch(x + n * LANES + AHEAD);
                four += weight_exp(load(x + n * LANES) - shift);
            }
            absorb(STATISTIC_SUM, &t, four);
        }
        *second = earlier + across(kind, t.sum);
    }
    *first = extreme[0];
}

int64_t AT_LEVEL(find)(const float *x, int64_t count, float value) {
    int64_t n = 0;
    while (n + LANES <= count && !any(~((load(x + n) < value) | (load(x + n) > value))))
        n += LANES;
    while (n < count && islessgreater(x[n], value))
        n++;
    return n;
}

/* Stores exp(x - top) for up to four vectors, and returns their sum. */
INLINE vector store_weights(int count, const float *x, vector top, float *to) {
    vector scores[4], lowest = splat(0), sum = splat(0);
    UNROLLED for (int n = 0; n < count; n++) {
        __builtin_prefetch(x + n * LANES + AHEAD);
        __builtin_prefetch(to + n * LANES + AHEAD, 1);
        scores[n] = load(x + n * LANES) - top;
        lowest = smaller(scores[n], lowest);
    }
    const bool reaches_far = any(lowest < -80.0f);
    UNROLLED for (int n = 0; n < count; n++) {
        const vector weight = reaches_far ? vector_exp(scores[n]) : small_exp(scores[n]);
        store(to + n * LANES, weight);
        sum += weight;
    }
    return sum;
}

void AT_LEVEL(softmax_row)(const float *x, float *to, int64_t count) {
    const int64_t rest = count % LANES, whole = count - rest;
    const vector top =
        extreme_across(STATISTIC_MAX, extreme_of(STATISTIC_MAX, splat(-INFINITY), x, count / LANES, rest));
    totals t = {0};
    int64_t done = 0;
    for (; done + 4 * LANES <= whole; done += 4 * LANES)
        absorb(STATISTIC_SUM, &t, store_weights(4, x + done, top, to + done));
    for (; done < whole; done += LANES)
        absorb(STATISTIC_SUM, &t, store_weights(1, x + done, top, to + done));
    const vector last = choose(first_lanes(rest), vector_exp(load_part(x + whole, rest) - top), splat(0));
    absorb(STATISTIC_SUM, &t, last);
    const float factor = (float)(1 / across(STATISTIC_SUM, t.sum));
    for (int64_t n = 0; n < whole; n += LANES)
        store(to + n, load(to + n) * factor);
    store_part(to + whole, last * factor, rest);
}

/* into = into * factor + term. */
INLINE void update(double *into, wide factor, wide term) {
    wide value;
    memcpy(&value.low, into, sizeof value.low);
    memcpy(&value.high, into + LANES / 2, sizeof value.high);
    value = (wide){value.low * factor.low + term.low, value.high * factor.high + term.high};
    memcpy(into, &value.low, sizeof value.low);
    memcpy(into + LANES / 2, &value.high, sizeof value.high);
}

INLINE void fold_lanes(statistic kind, const float *x, int64_t stride, int64_t rows, int64_t lanes, double *first,
                       double *second) {
    const wide one = wide_from(splat(1));
    if (kind == STATISTIC_SUM || kind == STATISTIC_MOMENTS || kind == STATISTIC_PRODUCT) {
        totals t = absorb_all(kind, splat(0), x, stride, rows, lanes, 0);
        update(first, kind == STATISTIC_PRODUCT ? t.sum : one,
               kind == STATISTIC_PRODUCT ? wide_from(splat(-0.0f)) : t.sum);
        if (kind == STATISTIC_MOMENTS)
            update(second, one, t.squares);
        return;
    }
    double all __attribute__((vector_size(LANES * 8)));
    memcpy(&all, first, sizeof all);
    vector before = __builtin_convertvector(all, vector);
    vector extreme =
        absorb_all(kind == STATISTIC_MIN ? kind : STATISTIC_MAX, before, x, stride, rows, lanes, 0).extreme;
    if (kind == STATISTIC_EXPONENTS)
        update(second, wide_from(choose(before == extreme, splat(1), weight_exp(before - extreme))),
               absorb_all(kind, extreme, x, stride, rows, lanes, 0).sum);
    all = __builtin_convertvector(extreme, __typeof__(all));
    memcpy(first, &all, sizeof all);
}

INLINE void fold_columns(statistic kind, const block *x, int64_t rows, int64_t columns, double *first, double *second) {
    for (int64_t n = 0; n < columns; n += LANES)
        fold_lanes(kind, (const float *)x->data + n, x->row_stride, rows, min_i64(LANES, columns - n), first + n,
                   second + n);
}

/* Calls a function with `kind` as a constant, so that each statistic gets a loop of its own. */
#define SPECIALISE(kind, function, ...)                                                                                \
    switch (kind) {                                                                                                    \
    case STATISTIC_SUM: function(STATISTIC_SUM, __VA_ARGS__); break;                                                   \
    case STATISTIC_MOMENTS: function(STATISTIC_MOMENTS, __VA_ARGS__); break;                                           \
    case STATISTIC_PRODUCT: function(STATISTIC_PRODUCT, __VA_ARGS__); break;                                           \
    case STATISTIC_MAX: function(STATISTIC_MAX, __VA_ARGS__); break;                                                   \
    case STATISTIC_MIN: function(STATISTIC_MIN, __VA_ARGS__); break;                                                   \
    case STATISTIC_EXPONENTS: function(STATISTIC_EXPONENTS, __VA_ARGS__); break;                                       \
    }

void AT_LEVEL(fold_row)(statistic kind, const float *x, int64_t count, double *first, double *second) {
    SPECIALISE(kind, fold_row, x, count, first, second)
}

void AT_LEVEL(fold_columns)(statistic kind, const block *x, int64_t rows, int64_t columns, double *first,
                            double *second){SPECIALISE(kind, fold_columns, x, rows, columns, first, second)}

/* Reads nothing after the last of the `lanes` elements. */
INLINE vector load_spaced(const float *from, int64_t stride, int64_t lanes) {
    if (stride == 1)
        return load_lanes(from, lanes);
    if (lanes == LANES)
        return evens_and_odds(load(from), load(from + LANES - 1));
    const int64_t span = 2 * lanes - 1;
    return evens(load_part(from, min_i64(span, LANES)),
                 span > LANES ? load_part(from + LANES, span - LANES) : splat(0));
}

INLINE vector fold_taps(statistic kind, const window_run *run, int64_t stride, int64_t offset, int64_t lanes) {
    vector total = splat(run->fill);
    integers has_nan = {0};
    for (int n = 0; n < run->tap_count; n++) {
        const vector x = load_spaced((const float *)run->taps[n] + offset, stride, lanes);
        total =
            kind == STATISTIC_SUM ? total + x : (vector)(kind == STATISTIC_MAX ? larger(total, x) : smaller(total, x));
        has_nan |= is_nan(x);
    }
    return kind == STATISTIC_SUM ? total : (vector)((integers)total | has_nan);
}

/* The processor's own prefetching stops at each page's end. A tap next to the one before shares its lines. */
INLINE void prefetch_taps(const window_run *run, int64_t offset, int64_t count) {
    for (int n = 0; n < run->tap_count; n++)
        if (n == 0 || (uintptr_t)run->taps[n] - (uintptr_t)run->taps[n - 1] >= CACHE_LINE_BYTES)
            for (int64_t k = 0; k < count; k += CACHE_LINE_BYTES / (int64_t)sizeof(float))
                __builtin_prefetch((const float *)run->taps[n] + offset + k + AHEAD);
}

/* The last vector overlaps the one before. */
INLINE void fold_window(statistic kind, const window_run *run, int64_t offset, float *to, int64_t count) {
    if (count < LANES) {
        store_part(to, fold_taps(kind, run, run->stride, offset, count), count);
        return;
    }
    prefetch_taps(run, offset, count * run->stride);
    for (int64_t n = 0; n < count; n += LANES) {
        const int64_t column = min_i64(n, count - LANES);
        store(to + column, run->stride == 1 ? fold_taps(kind, run, 1, offset + column, LANES)
                                            : fold_taps(kind, run, 2, offset + 2 * column, LANES));
    }
}

INLINE vector fold_byte_taps(dtype type, const window_run *run, int64_t offset, int64_t lanes) {
    vector top = splat(run->fill);
    for (int n = 0; n < run->tap_count; n++)
        top = larger(top, load_codes(type, (const uint8_t *)run->taps[n] + offset, lanes));
    return top;
}

INLINE void fold_byte_window(dtype type, const window_run *run, int64_t offset, float *to, int64_t count) {
    const int64_t rest = count % LANES, whole = count - rest;
    for (int64_t column = 0; column < whole; column += LANES)
        store(to + column, fold_byte_taps(type, run, offset + column, LANES));
    if (rest)
        store_part(to + whole, fold_byte_taps(type, run, offset + whole, rest), rest);
}

void AT_LEVEL(fold_window)(const window_run *given, const block *target, int64_t rows, int64_t columns) {
    const window_run run = *given;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t offset = row * run.row_stride;
        float *to = (float *)target->data + row * target->row_stride;
        if (run.type == INGOT_UINT8)
            fold_byte_window(INGOT_UINT8, &run, offset, to, columns);
        else if (run.type == INGOT_INT8)
            fold_byte_window(INGOT_INT8, &run, offset, to, columns);
        else if (run.kind == STATISTIC_SUM)
            fold_window(STATISTIC_SUM, &run, offset, to, columns);
        else if (run.kind == STATISTIC_MAX)
            fold_window(STATISTIC_MAX, &run, offset, to, columns);
        else
            fold_window(STATISTIC_MIN, &run, offset, to, columns);
    }
}

void AT_LEVEL(weigh_scores)(const running_softmax *state, float *scores, int64_t keys) {
    const int64_t stride = (int64_t)state->vectors * LANES;
    for (int64_t n = 0; n < stride; n += LANES) {
        vector before = load(state->maxima + n), top = before, sum = splat(0);
        for (int64_t key = 0; key < keys; key++)
            top = larger(load(scores + key * stride + n), top); /* a NaN score reaches the sum instead */
        vector shift = choose(top == -INFINITY, splat(0), top), factor = weight_exp(before - shift);
        for (int64_t key = 0; key < keys; key++) {
            vector weight = weight_exp(load(scores + key * stride + n) - shift);
            store(scores + key * stride + n, weight);
            sum += weight;
        }
        store(state->maxima + n, top);
        store(state->sums + n, load(state->sums + n) * factor + sum);
        for (int64_t row = 0; row < state->output_rows; row++)
            store(state->outputs + row * stride + n, load(state->outputs + row * stride + n) * factor);
    }
}
