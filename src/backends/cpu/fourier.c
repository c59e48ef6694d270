/* Fourier transforms by Stockham's algorithm, in fp64, a few rows for each task. An inverse transform is the forward
 * one with the real and imaginary parts exchanged on the way in and out. */
#include <math.h>

#include "backends/cpu/opaque.h"

enum {
    RADIX_MAX = 64,
    ROWS_AHEAD = 8,
    MATRIX_LENGTH_MIN = 1 << 15, /* from which a sequence, its spare and its roots outgrow a second-level cache */
    BAND = 16                    /* columns of a matrix that are transformed together: a cache line of the operand */
};

/* The real and the imaginary part. */
typedef double number __attribute__((vector_size(16)));

static inline number times_minus_i(number x) {
    return (number){x[1], -x[0]};
}

static inline number times(number x, number y) {
    return x * y[0] - times_minus_i(x) * y[1];
}

/* Transforms `radix` terms, whose results go `stride` apart. `roots` has exp(-2 pi i n / radix) at n * `spacing`. */
static inline void butterfly(int64_t radix, const number *t, number *to, int64_t stride, const number *roots,
                             int64_t spacing) {
    if (radix == 2) {
        to[0] = t[0] + t[1];
        to[stride] = t[0] - t[1];
    } else if (radix == 4) {
        number even = t[0] + t[2], odd = t[1] + t[3], near = t[0] - t[2], far = times_minus_i(t[1] - t[3]);
        to[0] = even + odd;
        to[stride] = near + far;
        to[2 * stride] = even - odd;
        to[3 * stride] = near - far;
    } else {
        /* The radix is odd, and terms and results pair off with their mirror images. */
        for (int64_t k = 0; 2 * k < radix; k++) {
            number cosines = t[0], sines = {0};
            for (int64_t p = 1, n = k; 2 * p < radix; p++, n += n + k < radix ? k : k - radix) {
                cosines += (t[p] + t[radix - p]) * roots[n * spacing][0];
                sines += (t[p] - t[radix - p]) * roots[n * spacing][1];
            }
            to[(k ? radix - k : 0) * stride] = cosines + times_minus_i(sines);
            to[k * stride] = cosines - times_minus_i(sines);
        }
    }
}

/* Each `radix` transforms of `done` terms become one. */
static inline __attribute__((always_inline)) void run_pass(int64_t radix, const number *from, number *to,
                                                           int64_t length, int64_t done, const number *roots) {
    const int64_t part = length / radix, sequences = part / done;
    number terms[RADIX_MAX];
    for (int64_t sequence = 0; sequence < sequences; sequence++, from += done, to += done * radix)
        for (int64_t f = 0; f < done; f++) {
            terms[0] = from[f];
            _Pragma("GCC unroll 4") for (int64_t p = 1; p < radix; p++) terms[p] =
                times(from[p * part + f], roots[p * f * sequences]);
            butterfly(radix, terms, to + f, done, roots, part);
        }
}

static int64_t choose_radix(int64_t length) {
    return fourier_radix(length, length % 2 ? 3 : 4);
}

static const number *transform(number *now, number *spare, int64_t length, const number *roots) {
    for (int64_t done = 1, radix; done < length; done *= radix) {
        radix = choose_radix(length / done);
        if (radix == 4)
            run_pass(4, now, spare, length, done, roots);
        else if (radix == 5)
            run_pass(5, now, spare, length, done, roots);
        else
            run_pass(radix, now, spare, length, done, roots);
        number *written = spare;
        spare = now;
        now = written;
    }
    return now;
}

/* One row of the operand and of the result. */
typedef struct sequence {
    const void *x;
    void *y;
    int64_t parts, terms; /* of an element of x, which is real or complex; and how many elements y has */
    bool wide, inverse;
} sequence;

static inline double element(bool wide, const void *x, int64_t index) {
    return wide ? ((const double *)x)[index] : ((const float *)x)[index];
}

static inline number read_term(const sequence *s, int64_t i) {
    double real = element(s->wide, s->x, i * s->parts),
           imaginary = s->parts > 1 ? element(s->wide, s->x, 2 * i + 1) : 0;
    return s->inverse ? (number){imaginary, real} : (number){real, imaginary};
}

static inline void write_term(const sequence *s, int64_t i, number value) {
    if (i >= s->terms)
        return;
    const double real = s->inverse ? value[1] : value[0], imaginary = s->inverse ? value[0] : value[1];
    if (s->wide)
        memcpy((double *)s->y + 2 * i, (double[]){real, imaginary}, 2 * sizeof(double));
    else
        memcpy((float *)s->y + 2 * i, (float[]){(float)real, (float)imaginary}, 2 * sizeof(float));
}

static void transform_whole(const sequence *s, int64_t length, number *room, const number *roots) {
    for (int64_t i = 0; i < length; i++)
        room[i] = read_term(s, i);
    const number *result = transform(room, room + length, length, roots);
    for (int64_t i = 0; i < s->terms; i++)
        write_term(s, i, result[i]);
}

/* A long sequence is taken as a matrix of `height` rows, in Bailey's four steps. Its columns are transformed, turned
 * and twiddled, and then the new columns are transformed. So it crosses memory twice, and not once for each radix. */
typedef struct matrix {
    int64_t height, width;
    const number *down, *across, *fine; /* the roots for those two lengths, and the first `height` of the whole's */
    number *turned, *band, *spare;      /* the band holds BAND columns, `pitch` apart */
    int64_t pitch;
} matrix;

/* The processor does not foresee a walk down a band, so each row asks for the one ROWS_AHEAD below. */
static inline void ask_for_band(const void *matrix_start, int64_t element_bytes, int64_t row_length, int64_t row,
                                int64_t first) {
    const uintptr_t start =
        (uintptr_t)matrix_start + (uintptr_t)(((row + ROWS_AHEAD) * row_length + first) * element_bytes);
    for (int64_t at = 0; at <= BAND * element_bytes; at += CACHE_LINE_BYTES)
        __builtin_prefetch((const void *)(start + (uintptr_t)at));
}

static void transform_and_turn(const sequence *s, const matrix *m, int64_t first, int64_t count) {
    for (int64_t row = 0; row < m->height; row++) {
        ask_for_band(s->x, s->parts * (s->wide ? 8 : 4), m->width, row, first);
        for (int64_t n = 0; n < count; n++)
            m->band[n * m->pitch + row] = read_term(s, row * m->width + first + n);
    }
    for (int64_t column = first; column < first + count; column++) {
        const number *result = transform(m->band + (column - first) * m->pitch, m->spare, m->height, m->down);
        /* The twiddle's exponent, column * k, is coarse * height + fine. */
        const int64_t coarse_step = column / m->height, fine_step = column % m->height;
        for (int64_t k = 0, coarse = 0, fine = 0; k < m->height; k++) {
            m->turned[column * m->height + k] = times(result[k], times(m->across[coarse], m->fine[fine]));
            const bool carries = fine + fine_step >= m->height;
            coarse += coarse_step + carries;
            fine += fine_step - (carries ? m->height : 0);
        }
    }
}

static void transform_turned(const sequence *s, const matrix *m, int64_t first, int64_t count) {
    for (int64_t row = 0; row < m->width; row++) {
        ask_for_band(m->turned, sizeof(number), m->height, row, first);
        for (int64_t n = 0; n < count; n++)
            m->band[n * m->pitch + row] = m->turned[row * m->height + first + n];
    }
    for (number *column = m->band; column < m->band + count * m->pitch; column += m->pitch)
        if (transform(column, m->spare, m->width, m->across) != column)
            memcpy(column, m->spare, (size_t)m->width * sizeof *column);
    for (int64_t k = 0; k < m->width; k++) {
        ask_for_band(s->y, s->wide ? 16 : 8, m->height, k, first);
        for (int64_t n = 0; n < count; n++)
            write_term(s, k * m->height + first + n, m->band[n * m->pitch + k]);
    }
}

/* 1 if the sequence is short enough to be transformed whole; else at most the width. */
static int64_t height_of(int64_t length) {
    int64_t height = length < MATRIX_LENGTH_MIN ? 1 : (int64_t)sqrt((double)length);
    while (length % height)
        height--;
    return height;
}

/* An odd number of cache lines, so that the band's columns do not compete for the same sets. */
static int64_t band_pitch(int64_t width) {
    return odd_lines(4 * width) / 4;
}

static void transform_as_matrix(const sequence *s, int64_t length, int64_t height, number *room, const number *roots) {
    const int64_t width = length / height;
    const matrix m = {height,
                      width,
                      roots + width,
                      roots,
                      roots + width + height,
                      room,
                      room + length + width,
                      room + length,
                      band_pitch(width)};
    for (int64_t first = 0; first < width; first += BAND)
        transform_and_turn(s, &m, first, min_i64(BAND, width - first));
    for (int64_t first = 0; first < height; first += BAND)
        transform_turned(s, &m, first, min_i64(BAND, height - first));
}

static void transform_rows(void *user, int64_t task, int worker) {
    const opaque_job *job = user;
    const int64_t *sizes = job->step->operands->shape.dims, length = sizes[1], terms = job->step->result.dims[1];
    const int64_t size_bytes = dtype_size(job->step->output.type), height = height_of(length);
    for (int64_t row = task * rows_per_task(length), end = min_i64(row + rows_per_task(length), sizes[0]); row < end;
         row++) {
        const sequence s = {(const char *)job_operand(job, 0) + row * length * sizes[2] * size_bytes,
                            (char *)job_output(job) + 2 * row * terms * size_bytes,
                            sizes[2],
                            terms,
                            job->step->output.type == INGOT_FLOAT64,
                            job->step->attributes.fourier.inverse};
        if (height == 1)
            transform_whole(&s, length, job_room(job, worker), job->launch->derived);
        else
            transform_as_matrix(&s, length, height, job_room(job, worker), job->launch->derived);
    }
}

static number *list_roots(number *to, int64_t count, int64_t length) {
    for (int64_t n = 0; n < count; n++) {
        double angle = -2 * M_PI * (double)n / (double)length;
        *to++ = (number){cos(angle), sin(angle)};
    }
    return to;
}

/* A matrix's `across`, `down` and `fine`. With a height of 1, the first are the whole sequence's. */
static status fill_roots(void *user, void *memory) {
    const int64_t length = *(const int64_t *)user, height = height_of(length), width = length / height;
    list_roots(list_roots(list_roots(memory, width, width), height, height), height, length);
    return NULL;
}

static bool has_small_radices(int64_t length) {
    while (length > 1 && choose_radix(length) <= RADIX_MAX)
        length /= choose_radix(length);
    return length == 1;
}

static status prepare(const preparation *how, const step *s, launch **out) {
    int64_t length = s->operands->shape.dims[1];
    const int64_t height = height_of(length), width = length / height, number_bytes = sizeof(number);
    const int64_t room = length + width + (height > 1 ? BAND * band_pitch(width) : 0);
    void *roots;
    TRY(how->derive(how, digest_add(digest_string("roots of unity"), length), (width + 2 * height) * number_bytes,
                    fill_roots, &length, &roots));
    TRY(opaque_prepare(how, room * number_bytes, 0, out));
    ((opaque_launch *)*out)->derived = roots;
    return NULL;
}

static status enqueue(launch *l, const invocation *call) {
    const int64_t *sizes = l->step->operands->shape.dims;
    opaque_run(l, call, ceil_div(sizes[0], rows_per_task(sizes[1])), transform_rows);
    return NULL;
}

OPAQUE_TACTIC(fourier, PRIMITIVE_FOURIER, has_small_radices(s->operands->shape.dims[1]), prepare, enqueue);
