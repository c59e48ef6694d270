/* The product of unsigned bytes and signed ones. A few rows of int32 sums stay in registers while the whole depth goes
 * by: four bytes of a are broadcast, and b is read as vectors of quads. */
#include "backends/cpu/kernels/vector.h"

#define QUAD_BYTES (PANEL_VECTORS * LANES * QUAD)
/* As many as leave registers for the weights and the products in flight. */
#define ROWS_OF(method) ((method) == BYTES_BY_VNNI ? 6 : (method) == BYTES_BY_PAIRS || LANES == LANES_MAX ? 4 : 3)

INLINE words load_words(const void *from) {
    return (words)load(from);
}

INLINE words splat_quad(const uint8_t *from) {
    uint32_t quad;
    memcpy(&quad, from, sizeof quad);
    return quad + (words){0};
}

/* One quad, or by fours two. IN_REGISTER stops GCC from regrouping the sums, which spills them. */
INLINE void add_quads(byte_method method, int rows, const uint8_t *a, int64_t stride, const int8_t *b,
                      words sums[][PANEL_VECTORS]) {
    const int count = method == BYTES_BY_FOURS ? 2 : 1;
    words right[2][PANEL_VECTORS];
    UNROLLED for (int n = 0; n < count * PANEL_VECTORS; n++) {
        right[n / PANEL_VECTORS][n % PANEL_VECTORS] = load_words(b + n * LANES * QUAD);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        const words first = splat_quad(a + row * stride), last = splat_quad(a + row * stride + (count - 1) * QUAD);
        UNROLLED for (int n = 0; n < PANEL_VECTORS; n++) {
            if (method == BYTES_BY_VNNI)
                sums[row][n] = byte_quads(sums[row][n], first, right[0][n]);
            else if (method == BYTES_BY_PAIRS)
                sums[row][n] += short_pairs(byte_pairs(first, right[0][n]));
            else
                sums[row][n] += short_pairs(byte_pairs(first, right[0][n]) + byte_pairs(last, right[count - 1][n]));
            IN_REGISTER(sums[row][n]);
        }
    }
}

INLINE void multiply_tile(byte_method method, int rows, const byte_multiplication *m, int64_t first, uintptr_t next,
                          uintptr_t next_step) {
    words sums[TILE_ROWS_MAX][PANEL_VECTORS];
    for (prefetch_run run = prefetch_take(m->prefetches, INT64_MAX, 0); run.step && run.next <= run.last;
         run.next += run.step)
        __builtin_prefetch((const void *)run.next, 0, 2);
    UNROLLED for (int n = 0; n < PANEL_VECTORS; n++) {
        const words start = load_words(m->column_sums + n * LANES) * (uint32_t)-m->a_zero;
        UNROLLED for (int row = 0; row < rows; row++) {
            sums[row][n] = start;
        }
    }
    const int64_t stride = m->a_stride;
    const uint8_t *const left = m->a + first * stride, *const end = left + m->quads * QUAD;
    const int8_t *b = m->b;
    for (const uint8_t *a = left; a < end; a += 2 * QUAD, b += 2 * QUAD_BYTES, next += next_step) {
        __builtin_prefetch((const void *)next, 0, 2);
        add_quads(method, rows, a, stride, b, sums);
        if (method != BYTES_BY_FOURS)
            add_quads(method, rows, a + QUAD, stride, b + QUAD_BYTES, sums);
    }
    for (int64_t n = 0; n < m->spills; n++, b += QUAD_BYTES)
        add_quads(method == BYTES_BY_VNNI ? method : BYTES_BY_PAIRS, rows, left + m->spill_offsets[n], stride, b, sums);
    const int64_t c_stride = m->c_stride;
    float *c = (float *)m->c + first * c_stride;
    const bool converts = m->gives_floats;
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int n = 0; n < PANEL_VECTORS; n++) {
            const integers sum = (integers)sums[row][n];
            store(c + row * c_stride + n * LANES, converts ? __builtin_convertvector(sum, vector) : (vector)sum);
        }
    }
}

INLINE void multiply_rows(byte_method method, const byte_multiplication *m) {
    const int most = ROWS_OF(method);
    const int64_t steps = m->quads / 2;
    const uintptr_t step =
        (uintptr_t)min_i64(CACHE_LINE_BYTES, ceil_div(m->next.size_bytes, ceil_div(m->rows, most) * steps));
    uintptr_t next = (uintptr_t)m->next.start;
    int64_t row = 0;
    for (; row + most <= m->rows; row += most, next += step * (uintptr_t)steps)
        multiply_tile(method, most, m, row, next, step);
    UNROLLED for (int rows = 4; rows > 0; rows /= 2) {
        if (rows < most && row + rows <= m->rows) {
            multiply_tile(method, rows, m, row, next, step);
            row += rows;
            next += step * (uintptr_t)steps;
        }
    }
}

#define DEFINE_METHOD(method)                                                                                          \
    __attribute__((noinline)) static void multiply_##method(const byte_multiplication *m) {                            \
        multiply_rows(BYTES_BY_##method, m);                                                                           \
    }
DEFINE_METHOD(PAIRS)
DEFINE_METHOD(FOURS)
DEFINE_METHOD(VNNI)

void AT_LEVEL(multiply_bytes)(const byte_multiplication *m) {
    switch (m->method) {
    case BYTES_BY_PAIRS: multiply_PAIRS(m); break;
    case BYTES_BY_FOURS: multiply_FOURS(m); break;
    case BYTES_BY_VNNI: multiply_VNNI(m); break;
    }
}
