/* Copies, transposes and conversions of floats. */
#include "backends/cpu/kernels/square.h"

typedef uint16_t halves __attribute__((vector_size(LANES * 2)));

static void copy_rows(block from, block to, int64_t rows, int64_t columns) {
    const int64_t rest = columns % LANES, whole = columns - rest;
    for (int64_t row = 0; row < rows; row++) {
        const float *in = (const float *)from.data + row * from.row_stride;
        float *out = (float *)to.data + row * to.row_stride;
        if (from.column_stride) {
            for (int64_t n = 0; n < columns; n += CACHE_LINE_BYTES / (int64_t)sizeof *in) {
                __builtin_prefetch(in + n + AHEAD);
                __builtin_prefetch(out + n + AHEAD, 1);
            }
            for (int64_t n = 0; n < whole; n += LANES)
                store(out + n, load(in + n));
        } else {
            for (int64_t n = 0; n < whole; n += LANES)
                store(out + n, splat(*in));
        }
        if (rest)
            store_part(out + whole, from.column_stride ? load_part(in + whole, rest) : splat(*in), rest);
    }
}

/* At most LANES each way. It asks for the square that is two to the right, as the processor does not follow such
 * strides. */
static void transpose_square(const float *from, int64_t from_stride, float *to, int64_t to_stride, int64_t rows,
                             int64_t columns) {
    vector lines[LANES];
    UNROLLED for (int n = 0; n < LANES; n++) {
        __builtin_prefetch(from + (n + 2 * LANES) * from_stride);
        __builtin_prefetch(to + n * to_stride + 2 * LANES, 1);
        lines[n] = n < columns ? load_part(from + n * from_stride, rows) : splat(0);
    }
    transpose_lines(lines);
    UNROLLED for (int n = 0; n < LANES; n++) {
        if (n < rows)
            store_part(to + n * to_stride, lines[n], columns);
    }
}

static void copy_transposed(block from, block to, int64_t rows, int64_t columns) {
    for (int64_t column = 0; column < columns; column += LANES)
        for (int64_t row = 0; row < rows; row += LANES)
            transpose_square((const float *)from.data + column * from.column_stride + row, from.column_stride,
                             (float *)to.data + row * to.row_stride + column, to.row_stride, min_i64(LANES, rows - row),
                             min_i64(LANES, columns - column));
}

/* Nothing is read after the last element. */
static void copy_every_second(block from, block to, int64_t rows, int64_t columns) {
    const int64_t rest = (columns - 1) % LANES + 1, whole = columns - rest, span = 2 * rest - 1;
    for (int64_t row = 0; row < rows; row++) {
        const float *in = (const float *)from.data + row * from.row_stride;
        float *out = (float *)to.data + row * to.row_stride;
        for (int64_t n = 0; n < whole; n += LANES, in += 2 * LANES) {
            __builtin_prefetch(in + 2 * AHEAD);
            store(out + n, evens(load(in), load(in + LANES)));
        }
        const vector second = span > LANES ? load_part(in + LANES, span - LANES) : splat(0);
        store_part(out + whole, evens(load_part(in, min_i64(span, LANES)), second), rest);
    }
}

/* Interleaves two runs, which may be the same one, as a pixel shuffle or an upsampling by two does. */
static void copy_pairs(block from, block to, int64_t rows) {
    const float *first = from.data, *second = first + from.column_stride;
    const int64_t lanes = rows % LANES, whole = rows - lanes;
    float *out = to.data;
    for (int64_t n = 0; n < whole; n += LANES, out += 2 * LANES) {
        const vector a = load(first + n), b = load(second + n);
        __builtin_prefetch(first + n + AHEAD);
        __builtin_prefetch(out + AHEAD, 1);
        __builtin_prefetch(out + AHEAD + LANES, 1);
        store(out, SHUFFLE(a, b, ZIP_LOW));
        store(out + LANES, SHUFFLE(a, b, ZIP_HIGH));
    }
    if (lanes) {
        const vector a = load_part(first + whole, lanes), b = load_part(second + whole, lanes);
        store_part(out, SHUFFLE(a, b, ZIP_LOW), min_i64(LANES, 2 * lanes));
        if (2 * lanes > LANES)
            store_part(out + LANES, SHUFFLE(a, b, ZIP_HIGH), 2 * lanes - LANES);
    }
}

static void copy_scalar(block from, block to, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        const float *in = (const float *)from.data + row * from.row_stride;
        float *out = (float *)to.data + row * to.row_stride;
        for (int64_t n = 0; n < columns; n++)
            out[n * to.column_stride] = in[n * from.column_stride];
    }
}

static block turned(block of) {
    return (block){of.data, of.column_stride, of.row_stride};
}

void AT_LEVEL(copy)(const block *source, const block *target, int64_t row_count, int64_t column_count) {
    bool turns = row_count > 1 && (column_count == 1 || (target->column_stride != 1 && target->row_stride == 1));
    block from = turns ? turned(*source) : *source, to = turns ? turned(*target) : *target;
    int64_t rows = turns ? column_count : row_count, columns = turns ? row_count : column_count;
    if (to.column_stride == 1 && columns == 2 && to.row_stride == 2 && from.row_stride == 1)
        copy_pairs(from, to, rows);
    else if (to.column_stride == 1 && (from.column_stride == 0 || from.column_stride == 1))
        copy_rows(from, to, rows, columns);
    else if (to.column_stride == 1 && from.row_stride == 1 && rows > 2 && columns > 2)
        copy_transposed(from, to, rows, columns);
    else if (to.column_stride == 1 && from.column_stride == 2 && columns >= LANES)
        copy_every_second(from, to, rows, columns);
    else if (rows > columns && columns < LANES_MAX)
        copy_scalar(turned(from), turned(to), columns, rows);
    else
        copy_scalar(from, to, rows, columns);
}

void AT_LEVEL(copy_run)(const float *from, float *to, int64_t count, uintptr_t next) {
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES, next += sizeof(vector)) {
        __builtin_prefetch((const void *)next);
        store(to + n, load(from + n));
    }
    if (n < count)
        store_part(to + n, load_part(from + n, count - n), count - n);
}

void AT_LEVEL(copy_masked)(const float *from, const float *mask, float *to, int64_t count) {
    for (int64_t n = 0; n < count; n += LANES) {
        int64_t lanes = min_i64(LANES, count - n);
        store_part(to + n, load_where(from + n, load_part(mask + n, lanes) != 0.0f), lanes);
    }
}

INLINE vector widen_vector(dtype type, const void *from) {
    if (type == INGOT_BOOL)
        return choose(widen_bytes(from) != 0, splat(1), splat(0));
    if (type == INGOT_UINT8 || type == INGOT_INT8)
        return __builtin_convertvector(type == INGOT_UINT8 ? widen_bytes(from) : widen_signed_bytes(from), vector);
    if (type == INGOT_FLOAT16)
        return widen_halves(from);
    halves bits;
    memcpy(&bits, from, sizeof bits);
    return (vector)(__builtin_convertvector(bits, words) << 16);
}

INLINE void narrow_vector(dtype type, vector x, void *to) {
    if (type == INGOT_UINT8) {
        narrow_bytes(to, __builtin_convertvector(x, integers));
        return;
    }
    if (type == INGOT_FLOAT16) {
        narrow_halves(to, x);
        return;
    }
    words bits = (words)x, rounded = bits + 0x7fffu + (bits >> 16 & 1u);
    rounded = (words)choose(is_nan(x), (vector)(bits | 0x400000u), (vector)rounded);
    halves result = __builtin_convertvector(rounded >> 16, halves);
    memcpy(to, &result, sizeof result);
}

INLINE void widen_all(dtype type, int64_t item_bytes, const char *from, float *to, int64_t count) {
    for (; count >= LANES; count -= LANES, from += LANES * item_bytes, to += LANES)
        store(to, widen_vector(type, from));
    if (count) {
        uint16_t rest[LANES] = {0};
        memcpy(rest, from, (size_t)(count * item_bytes));
        store_part(to, widen_vector(type, rest), count);
    }
}

void AT_LEVEL(widen)(dtype type, const void *from, float *to, int64_t count) {
    if (type == INGOT_UINT8)
        widen_all(INGOT_UINT8, 1, from, to, count);
    else if (type == INGOT_BOOL)
        widen_all(INGOT_BOOL, 1, from, to, count);
    else if (type == INGOT_INT8)
        widen_all(INGOT_INT8, 1, from, to, count);
    else
        widen_all(type == INGOT_FLOAT16 ? INGOT_FLOAT16 : INGOT_BFLOAT16, 2, from, to, count);
}

INLINE void narrow_all(dtype type, int64_t item_bytes, const float *from, char *to, int64_t count) {
    for (; count >= LANES; count -= LANES, from += LANES, to += LANES * item_bytes)
        narrow_vector(type, load(from), to);
    if (count) {
        uint16_t rest[LANES];
        narrow_vector(type, load_part(from, count), rest);
        memcpy(to, rest, (size_t)(count * item_bytes));
    }
}

void AT_LEVEL(narrow)(dtype type, const float *from, void *to, int64_t count) {
    if (type == INGOT_UINT8 || type == INGOT_INT8)
        narrow_all(INGOT_UINT8, 1, from, to, count);
    else
        narrow_all(type == INGOT_FLOAT16 ? INGOT_FLOAT16 : INGOT_BFLOAT16, 2, from, to, count);
}

bool AT_LEVEL(truncate)(dtype type, const float *from, void *to, int64_t count) {
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES) {
        __builtin_prefetch(from + n + AHEAD);
        __builtin_prefetch((const float *)to + (type == INGOT_INT32 ? n : 2 * n) + AHEAD, 1);
        if (any(~(absolute(load(from + n)) < 0x1p31f)))
            return false;
        const integers low = __builtin_convertvector(load(from + n), integers), high = low >> 31;
        if (type == INGOT_INT32) {
            store((float *)to + n, (vector)low);
        } else {
            store((float *)to + 2 * n, (vector)SHUFFLE(low, high, ZIP_LOW));
            store((float *)to + 2 * n + LANES, (vector)SHUFFLE(low, high, ZIP_HIGH));
        }
    }
    for (; n < count && fabsf(from[n]) < 0x1p31f; n++)
        scalar_store(type, to, n, (scalar){.i = (int64_t)from[n]});
    return n == count;
}

/* False unless the picked elements lie within one vector, as when a picture is enlarged. */
static bool pick_by_permuting(block from, const int64_t *offsets, block to, int64_t rows, int64_t lanes) {
    int64_t first = offsets[0], last = first;
    for (int64_t n = 1; n < lanes; n++) {
        first = min_i64(first, offsets[n]);
        last = max_i64(last, offsets[n]);
    }
    if (last - first >= LANES)
        return false;
    integers order = {0};
    for (int64_t n = 0; n < lanes; n++)
        order[n] = (int32_t)(offsets[n] - first);
    for (int64_t row = 0; row < rows; row++) {
        const vector near = load_part((const float *)from.data + (row * from.row_stride + first), last - first + 1);
        store_part((float *)to.data + row * to.row_stride, permute(near, order), lanes);
    }
    return true;
}

void AT_LEVEL(pick)(const block *from, const int64_t *offsets, const block *to, int64_t rows, int64_t columns) {
    enum { PERMUTED_ROWS_MIN = 4 };
    block rest = *to;
    for (; columns > 0 && rows >= PERMUTED_ROWS_MIN; columns -= LANES, offsets += LANES) {
        if (!pick_by_permuting(*from, offsets, rest, rows, min_i64(LANES, columns)))
            break;
        rest.data = (float *)rest.data + min_i64(LANES, columns);
    }
    for (int64_t row = 0; row < rows && columns > 0; row++) {
        const float *in = (const float *)from->data + row * from->row_stride;
        float *out = (float *)rest.data + row * rest.row_stride;
        _Pragma("GCC unroll 8") for (int64_t n = 0; n < columns; n++) {
            memcpy(out + n, in + offsets[n], sizeof *out);
        }
    }
}

void AT_LEVEL(unpack_panel)(const uint8_t *codes, const float *scales, const float *zeros, int64_t depth, float *to) {
    vector factors[PANEL_VECTORS], centres[PANEL_VECTORS];
    UNROLLED for (int n = 0; n < PANEL_VECTORS; n++) {
        factors[n] = load(scales + n * LANES);
        centres[n] = load(zeros + n * LANES);
    }
    for (; depth > 0; depth--) {
        __builtin_prefetch(codes + 1024);
        UNROLLED for (int n = 0; n < PANEL_VECTORS; n += 2, codes += LANES, to += 2 * LANES) {
            const integers pairs = widen_bytes(codes);
            store(to, (__builtin_convertvector(pairs & 15, vector) - centres[n]) * factors[n]);
            store(to + LANES, (__builtin_convertvector(pairs >> 4, vector) - centres[n + 1]) * factors[n + 1]);
        }
    }
}
