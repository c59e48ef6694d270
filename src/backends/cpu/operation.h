/* Inside the evaluator: compiled instructions, and the tile that they work on.
 * Floats, bools and integers of up to 8 bits are held as float, and wider integers as int64. */
#pragma once

#include "backends/cpu/evaluator.h"

/* The most points in a tile, and the room for its registers. Both stay well inside a 32 KB cache. */
#define TILE_POINTS_MAX 2048
#define REGISTER_BYTES 32768
/* What is not vectorised works on this many columns at a time. */
#define STRETCH 256
#define OPERATION_MAX (INSTRUCTION_MAX + 2 * GIVEN_MAX)

enum { ROWS, COLUMNS };

/* Each group of loops is listed innermost first, and has at least one. */
typedef struct address {
    int64_t offset, strides[2][LOOP_MAX];
    bool even; /* one stride serves all the columns */
} address;

typedef struct operation {
    const instruction *source;
    int operands[3]; /* operations, or NO_OPERAND */
    dtype operand_types[3];
    int target;     /* a register */
    apply_fn apply; /* NULL if there is no vector code */
    address *at;    /* NULL if the instruction has none */
    union {
        float number;
        int64_t integer;
    } literal;
} operation;

struct evaluator {
    const cpu_kernels *kernels;
    int loop_counts[2];
    int64_t sizes[2][LOOP_MAX];
    int operation_count, results[2];
    operation *operations;
    int spare; /* a register that holds no result */
    int64_t tile_points, register_bytes;
    int64_t tile_columns; /* at most */
    bool cuts_columns;    /* tiles stay inside one pass of the innermost column loop */
    bool has_bounds;      /* some operation is an INSIDE */
    bool has_rows;        /* some operation is a ROW */
    bool stores;
    bool streams; /* the store's rows of fp32 go past the caches */
    int store_buffer;
    dtype stored;
    address store_at;
};

/* Its rows lie inside one pass of the innermost row loop. */
typedef struct tile {
    const evaluator *evaluator;
    const invocation *call;
    region where;
    int64_t indices[2][LOOP_MAX]; /* of the first point */
    bool even;                    /* the columns lie inside one pass too */
} tile;

static inline bool held_as_float(dtype type) {
    return dtype_is_float(type) || dtype_size(type) == 1;
}

static inline int64_t held_bytes(dtype type) {
    return held_as_float(type) ? 4 : 8;
}

/* A dense value in a register, with one row or one column where it does not vary. */
static inline block block_in(void *memory, int64_t rows, int64_t columns) {
    return (block){memory, rows > 1 ? columns : 0, columns > 1};
}

/* Each returns its value, which it may put in `memory`. An absent operand has no data. */
block tile_index(const tile *t, const operation *o, void *memory);
block tile_inside(const tile *t, const operation *o, void *memory);
block tile_load(const tile *t, const operation *o, const block *mask, const block *index, void *memory);

/* How many of the tile's rows or columns come before an INSIDE changes its answer. Rows are settled first. */
int64_t tile_span(const tile *t, int group, int64_t most);

/* False unless the store writes rows of fp32 or int64 with no gaps, which `out` then describes. */
bool tile_destination(const tile *t, block *out);
/* Asks for such rows of the tile under this one. The processor does not follow the short runs of narrow tiles. */
void tile_prefetch_below(const tile *t);
/* Casts floats straight to a store of int32 or int64. False if they must go by way of a register. */
bool tile_store_truncated(const tile *t, const block *value);
void tile_store(const tile *t, dtype type, const block *value);

void tile_list_prefetches(const tile *t, prefetch_list *list);

/* For operations with no vector code. */
void apply_scalar(const cpu_kernels *kernels, const operation *o, const block *operands, const block *to, int64_t rows,
                  int64_t columns);
