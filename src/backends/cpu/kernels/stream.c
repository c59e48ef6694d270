/* Copies of floats by non-temporal stores, which neither read the target's cache lines nor evict the source's. */
#include "backends/cpu/kernels/square.h"

/* How many floats come before the next whole vector of the target. */
INLINE int64_t unaligned_head(const float *to, int64_t count) {
    return min_i64(count, (int64_t)(-(uintptr_t)to % sizeof(vector) / sizeof *to));
}

/* The ends go past the cache too. An ordinary store would wait for its line, which the next call often completes. */
INLINE void stream_each(const float *from, float *to, int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        int32_t bits;
        memcpy(&bits, from + n, sizeof bits);
        stream_word(to + n, bits);
    }
}

void AT_LEVEL(stream)(const float *from, float *to, int64_t count, uintptr_t next) {
    int64_t n = unaligned_head(to, count);
    stream_each(from, to, n);
    for (; n + LANES <= count; n += LANES, next += sizeof(vector)) {
        __builtin_prefetch((const void *)next);
        stream_vector(to + n, load(from + n));
    }
    __builtin_prefetch((const void *)next);
    stream_each(from + n, to + n, count - n);
}

void AT_LEVEL(stream_pairs)(const float *first, const float *second, float *to, int64_t count) {
    int64_t n = 0;
    for (const int64_t head = unaligned_head(to, 2 * count); n < head; n++)
        stream_each((n % 2 ? second : first) + n / 2, to + n, 1);
    /* After an odd head, each vector starts with the second of a pair. */
    const float *a = (n % 2 ? second : first) + n / 2, *b = (n % 2 ? first + 1 : second) + n / 2;
    for (; n + 2 * LANES <= 2 * count; n += 2 * LANES, a += LANES, b += LANES) {
        __builtin_prefetch(a + AHEAD);
        stream_vector(to + n, SHUFFLE(load(a), load(b), ZIP_LOW));
        stream_vector(to + n + LANES, SHUFFLE(load(a), load(b), ZIP_HIGH));
    }
    if (n + LANES <= 2 * count) {
        stream_vector(to + n, SHUFFLE(load_part(a, LANES / 2), load_part(b, LANES / 2), ZIP_LOW));
        n += LANES;
    }
    for (; n < 2 * count; n++)
        stream_each((n % 2 ? second : first) + n / 2, to + n, 1);
}

/* One cache line of each of up to LANES rows. Meanwhile it asks for the same place in the next band. */
INLINE void stream_lines(const float *from, int64_t from_stride, float *to, int64_t to_stride, int64_t rows) {
    vector lines[LANES_MAX / LANES][LANES];
    UNROLLED for (int part = 0; part < LANES_MAX / LANES; part++) {
        UNROLLED for (int n = 0; n < LANES; n++) {
            const float *column = from + (part * LANES + n) * from_stride;
            __builtin_prefetch(column + STREAMED_BAND_COLUMNS * from_stride, 0, 2);
            lines[part][n] = load_part(column, rows);
        }
        transpose_lines(lines[part]);
    }
    UNROLLED for (int n = 0; n < LANES; n++) {
        UNROLLED for (int part = 0; part < LANES_MAX / LANES; part++) {
            if (n < rows)
                stream_vector(to + n * to_stride + part * LANES, lines[part][n]);
        }
    }
}

void AT_LEVEL(stream_transposed)(const block *from, const block *to, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row += LANES)
        for (int64_t column = 0; column < columns; column += LANES_MAX)
            stream_lines((const float *)from->data + column * from->column_stride + row, from->column_stride,
                         (float *)to->data + row * to->row_stride + column, to->row_stride, min_i64(LANES, rows - row));
}

void AT_LEVEL(finish_streams)(void) {
    stream_fence();
}
