/* Rounds each operation as elementwise.c does: IN_REGISTER keeps a product apart from the sum after it. */
#include "backends/cpu/kernels/functions.h"

/* What each loop is compiled for. */
typedef struct form {
    dtype residual_type;
    bool dequantizes, divides;
} form;

INLINE vector dequantize(vector codes, vector zero_point, vector step) {
    vector x = (codes - zero_point) * step;
    IN_REGISTER(x);
    return x;
}

INLINE vector to_codes(form f, vector x, const code_grid *grid) {
    return quantize(f.divides ? x / grid->step : x, splat(grid->zero_point), grid->lowest, grid->highest);
}

INLINE vector load_residual(dtype type, const void *from, int64_t at, int64_t lanes) {
    return type == INGOT_FLOAT32 ? load_lanes((const float *)from + at, lanes)
                                 : load_codes(type, (const uint8_t *)from + at, lanes);
}

INLINE void store_result(form f, vector x, void *to, int64_t at, int64_t lanes) {
    uint8_t codes[LANES];
    if (f.dequantizes && !f.residual_type) {
        store_part((float *)to + at, x, lanes);
        return;
    }
    narrow_bytes(codes, __builtin_convertvector(x, integers));
    memcpy((uint8_t *)to + at, codes, (size_t)lanes);
}

/* Some rows of one vector's columns, which share their terms. */
INLINE void requantize_rows(form f, const requantization *r, int64_t row, int64_t end, int64_t column, int64_t lanes) {
    vector terms[REQUANTIZATION_TERMS];
    UNROLLED for (int k = 0; k < REQUANTIZATION_TERMS; k++) {
        const float *term = r->terms[k].data;
        terms[k] = r->terms[k].column_stride ? load_lanes(term + column, lanes) : splat(load_part(term, 1)[0]);
    }
    for (; row < end; row++) {
        vector x = load_lanes((const float *)r->sums.data + row * r->sums.row_stride + column, lanes);
        x = to_codes(f, dequantize(x, terms[TERM_OFFSET], terms[TERM_FACTOR]) + terms[TERM_BIAS], &r->first);
        if (f.dequantizes)
            x = dequantize(x, splat(r->back.zero_point), splat(r->back.step));
        if (f.residual_type) {
            vector other =
                load_residual(f.residual_type, r->residual.data, row * r->residual.row_stride + column, lanes);
            other = dequantize(other, splat(r->residual_grid.zero_point), splat(r->residual_grid.step));
            x = to_codes(f, x + other, &r->last);
        }
        store_result(f, x, r->result.data, row * r->result.row_stride + column, lanes);
    }
}

INLINE void requantize_as(form f, const requantization *how, int64_t rows, int64_t columns) {
    const requantization r = *how; /* a copy, which the stores of bytes cannot alias */
    const int64_t rest = columns % LANES, whole = columns - rest;
    for (int64_t row = 0; row < rows; row += TILE_ROWS_MAX) {
        const int64_t end = min_i64(row + TILE_ROWS_MAX, rows);
        for (int64_t column = 0; column < whole; column += LANES)
            requantize_rows(f, &r, row, end, column, LANES);
        if (rest)
            requantize_rows(f, &r, row, end, whole, rest);
    }
}

INLINE void requantize_with(bool divides, const requantization *how, int64_t rows, int64_t columns) {
    if (how->residual_type == INGOT_UINT8)
        requantize_as((form){INGOT_UINT8, true, divides}, how, rows, columns);
    else if (how->residual_type == INGOT_INT8)
        requantize_as((form){INGOT_INT8, true, divides}, how, rows, columns);
    else if (how->residual_type)
        requantize_as((form){INGOT_FLOAT32, true, divides}, how, rows, columns);
    else if (how->dequantizes)
        requantize_as((form){INGOT_DTYPE_NONE, true, divides}, how, rows, columns);
    else
        requantize_as((form){INGOT_DTYPE_NONE, false, divides}, how, rows, columns);
}

void AT_LEVEL(requantize)(const requantization *how, int64_t rows, int64_t columns) {
    if (how->first.step == 1 && (!how->residual_type || how->last.step == 1))
        requantize_with(false, how, rows, columns);
    else
        requantize_with(true, how, rows, columns);
}
