/* The vector code of the CPU back end: one source, compiled for each instruction set, and chosen at run time.
 * Kernels run on one thread, need no alignment, and count strides in elements. */
#pragma once

#include "backends/cpu/prefetch.h"
#include "ir/primitive.h"

/* Floats in the widest vector of any level. */
#define LANES_MAX 16
#define PANEL_COLUMNS_MAX 64
/* The most rows that `multiply` sums at once, with one run of prefetches. More would need more address registers.
 */
#define TILE_ROWS_MAX 8

/* A transpose is streamed this many columns at a time, so that each row's lines reach memory together. */
#define STREAMED_BAND_COLUMNS 64

/* Rows and columns of elements. A stride of zero repeats them. */
typedef struct block {
    void *data;
    int64_t row_stride, column_stride;
} block;

/* Column strides are 1, or for an operand 0; if there are several columns, not for all operands. */
typedef void (*apply_fn)(const block *operands, const block *to, int64_t rows, int64_t columns);

/* What a pair of doubles sums up about some floats. */
typedef enum statistic {
    STATISTIC_SUM,
    STATISTIC_MOMENTS, /* the sum, and the sum of squares */
    STATISTIC_PRODUCT,
    STATISTIC_MAX,
    STATISTIC_MIN,
    STATISTIC_EXPONENTS /* the maximum, and the sum of exp(x - maximum) */
} statistic;

/* Rows this short are cheaper to combine layer by layer than to total one at a time. */
#define STACKED_LENGTH_MAX 32

/* Each result is the sum or the extreme of `fill` and each tap's element row * row_stride + column * stride. The stride
 * is 1, or for fp32 2. */
typedef struct window_run {
    statistic kind;
    int tap_count;
    int64_t stride, row_stride;
    float fill;
    const void **taps;
    dtype type; /* fp32, or for a maximum uint8 or int8 */
} window_run;

/* The weights that the next product will read. */
typedef struct lookahead {
    const void *start;
    int64_t size_bytes;
} lookahead;

/* c = a b, or c += a b. Rows of b and c are `vectors` whole vectors long. */
typedef struct multiplication {
    const float *a, *b;
    float *c;
    int64_t a_row_stride, a_depth_stride, b_stride, c_stride;
    int64_t rows, depth;
    int vectors;
    bool accumulates;
    lookahead next;
    prefetch_list *prefetches; /* may be NULL */
} multiplication;

/* A panel of bytes is stored as quads: for each column, four weights along the depth. */
#define QUAD 4

/* How a panel's products are summed. Without VNNI they pass through 16 bits, which hold them only if the positive
 * weights that meet there total at most SHORT_SUM_WEIGHT, and the negative ones too. */
typedef enum byte_method {
    BYTES_BY_PAIRS, /* the two weights of each half of a quad meet */
    BYTES_BY_FOURS, /* so do those of the same half of the next quad, which is faster */
    BYTES_BY_VNNI
} byte_method;
#define SHORT_SUM_WEIGHT 128

/* c = (a - a_zero) b, exactly. After its quads, b has spills: more quads, which hold what the method or int8 had no
 * room for, each for the four bytes of a that start at its offset. Those are summed by pairs, or by VNNI. */
typedef struct byte_multiplication {
    const uint8_t *a;
    const int8_t *b;
    void *c; /* floats, or int32 */
    const int32_t *spill_offsets, *column_sums;
    int64_t a_stride, c_stride, rows;
    int64_t quads, spills; /* the quads are an even number */
    int32_t a_zero;
    byte_method method;
    bool gives_floats;
    lookahead next;
    prefetch_list *prefetches; /* may be NULL */
} byte_multiplication;

typedef struct code_grid {
    float step, zero_point, lowest, highest;
} code_grid;

enum { TERM_OFFSET, TERM_FACTOR, TERM_BIAS, REQUANTIZATION_TERMS };

/* (sum - offset) * factor + bias is quantised. It may then be dequantised, and if there is a residual, added to that
 * and quantised again. A term is one float, or one for each column. */
typedef struct requantization {
    block sums, terms[REQUANTIZATION_TERMS], residual, result;
    code_grid first, back, residual_grid, last;
    dtype residual_type; /* none, fp32, uint8 or int8 */
    bool dequantizes;
} requantization;

/* Winograd's F(4x4, 3x3) takes 6x6 inputs to 36 points, where it multiplies, and those to 4x4 outputs. */
#define WINOGRAD_OUTPUT 4
#define WINOGRAD_INPUT 6
#define WINOGRAD_POINTS 36

/* The 6x6 pixels from element `offset` of `image`. Those outside [first, end) on either axis are zero. */
typedef struct winograd_patch {
    const float *image;
    int64_t offset, strides[2], first[2], end[2], channels;
} winograd_patch;

typedef struct depthwise_tap {
    int64_t input, weights; /* offsets */
} depthwise_tap;

/* to[pixel][filter] = the sum over taps of x[tap.input + pixel * pixel_stride + source] * weights[tap.weights +
 * filter]. The source is the filter's own number if `sources` is NULL. Rows of weights, sources and `to` are whole
 * vectors. */
typedef struct depthwise_run {
    const float *x, *weights;
    const int32_t *sources; /* ascending */
    const depthwise_tap *taps;
    float *to;
    int64_t tap_count, pixels, pixel_stride, filters, to_stride;
} depthwise_run;

/* A softmax in progress. Each query is a column, and every row is `vectors` whole vectors long. */
typedef struct running_softmax {
    float *maxima, *sums, *outputs;
    int64_t output_rows;
    int vectors;
} running_softmax;

/* The boxes that a suppression has kept. Each array has room up to a whole vector. */
typedef struct kept_boxes {
    float *low[2], *high[2], *areas;
    int32_t *labels;
    int64_t count;
} kept_boxes;

/* One step of a recurrent layer, for one batch entry. `given` and `recurred` have `size` floats for each gate. */
typedef struct cell_step {
    cell_kind cell;
    int64_t size;
    const float *given, *recurred, *bias;
    const float *recalled; /* of CELL_GRU: the last gate's product with the reset h */
    float *h, *c;
} cell_step;

/* clang-format off */
#define CPU_KERNEL_TABLE(X) \
    /* NULL if the operation has no vector code. Bools are the floats 0 and 1. */ \
    X(apply_fn, find_apply, (elementwise_op op, dtype result)) \
    X(void, copy, (const block *from, const block *to, int64_t rows, int64_t columns)) \
    /* Meanwhile asks for as many floats from `next`, which need not be a valid address. */ \
    X(void, copy_run, (const float *from, float *to, int64_t count, uintptr_t next)) \
    /* The same past the caches. Other threads may not see the result until this one has called `finish_streams`. */ \
    X(void, stream, (const float *from, float *to, int64_t count, uintptr_t next)) \
    /* Likewise, interleaving two runs of `count` floats, which may be the same one. */ \
    X(void, stream_pairs, (const float *first, const float *second, float *to, int64_t count)) \
    /* Likewise, from a source whose row stride is 1. The target's rows are whole cache lines. */ \
    X(void, stream_transposed, (const block *from, const block *to, int64_t rows, int64_t columns)) \
    X(void, finish_streams, (void)) \
    /* Reads only where the mask is not zero, and gives zero elsewhere. */ \
    X(void, copy_masked, (const float *from, const float *mask, float *to, int64_t count)) \
    /* For 16-bit floats, and for int8 and uint8, which `narrow` takes as whole numbers in range. `widen` also takes bools. */ \
    X(void, widen, (dtype type, const void *from, float *to, int64_t count)) \
    X(void, narrow, (dtype type, const float *from, void *to, int64_t count)) \
    /* Rounds toward zero, to int32 or int64. False if a value is NaN, or too large for int32. */ \
    X(bool, truncate, (dtype type, const float *from, void *to, int64_t count)) \
    /* Column n of each row comes from offsets[n] of the source's row. Column strides are not read. */ \
    X(void, pick, (const block *from, const int64_t *offsets, const block *to, int64_t rows, int64_t columns)) \
    /* Adds, subtracts or chooses int64 in one row, as far as whole vectors reach. Returns how many it did. */ \
    X(int64_t, apply_int64, (elementwise_op op, const block *operands, int64_t row, int64_t count, int64_t *to)) \
    /* The first of the floats that is neither less nor greater than the value, or `count`. */ \
    X(int64_t, find, (const float *x, int64_t count, float value)) \
    /* Adds `count` floats to one pair. */ \
    X(void, fold_row, (statistic kind, const float *x, int64_t count, double *first, double *second)) \
    X(void, softmax_row, (const float *x, float *to, int64_t count)) \
    /* Adds each column to its own pair. There is room for pairs up to a whole vector. */ \
    X(void, fold_columns, (statistic kind, const block *x, int64_t rows, int64_t columns, double *first, \
                           double *second)) \
    X(void, fold_window, (const window_run *run, const block *to, int64_t rows, int64_t columns)) \
    X(void, multiply, (const multiplication *m)) \
    X(void, multiply_bytes, (const byte_multiplication *m)) \
    X(void, requantize, (const requantization *how, int64_t rows, int64_t columns)) \
    /* Makes `depth` rows of a panel for `multiply`, each (code - zero) * scale. A row's first byte holds the first lane \
     * of its first two vectors, and so on through the lanes and the pairs of vectors. */ \
    X(void, unpack_panel, (const uint8_t *codes, const float *scales, const float *zeros, int64_t depth, float *to)) \
    /* Writes whole vectors of channels for each point. */ \
    X(void, winograd_input, (const winograd_patch *patch, float *points, int64_t point_stride)) \
    /* The six points of one row, from nine taps of `count` floats each, which is whole vectors. */ \
    X(void, winograd_weights, (const float *taps, int64_t tap_stride, int64_t count, int row, float *points, \
                               int64_t point_stride)) \
    /* Writes four rows of four pixels, each `vectors` long. */ \
    X(void, winograd_output, (const float *points, int64_t point_stride, int vectors, float *to, int64_t row_stride)) \
    X(void, depthwise, (const depthwise_run *run)) \
    /* Turns a row of scores for each key into weights, and scales the earlier sums and outputs to match. */ \
    X(void, weigh_scores, (const running_softmax *state, float *scores, int64_t keys)) \
    /* Elements `first`, a multiple of 4, to `first + count` of RANDOM, under a key that includes the stream. */ \
    X(void, draw, (bool normal, uint64_t key, uint64_t run, int64_t first, int64_t count, float *to)) \
    /* Whether the box at position `count` overlaps an earlier one of its label by `least` or more. */ \
    X(bool, suppresses, (const kept_boxes *kept, float least)) \
    /* Adds the four weighted rows to `to`, or takes the largest of all five. */ \
    X(void, blend, (const float *const rows[4], const float weights[4], bool takes_max, float *to, int64_t count)) \
    /* A GRU's h times its reset gate. */ \
    X(void, reset_cell, (const cell_step *step, float *to)) \
    X(void, update_cell, (const cell_step *step))
/* clang-format on */

#define CPU_KERNEL_MEMBER(result, name, parameters) result(*name) parameters; /* NOLINT: a declaration */

typedef struct cpu_kernels {
    const char *level;
    int lanes;
    bool streams;      /* whether its streams do go past the caches */
    int panel_vectors; /* the most that `multiply` takes */

    CPU_KERNEL_TABLE(CPU_KERNEL_MEMBER)
} cpu_kernels;

extern const cpu_kernels cpu_kernels_portable, cpu_kernels_avx2, cpu_kernels_avx512;
