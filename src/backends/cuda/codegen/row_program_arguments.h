/* The arguments of one step's program, in a kernel that does several steps. C and CUDA both read this file. */
#pragma once

enum { ROW_LOOPS = 5, ROW_LOADS = 2, ROW_VECTORS = 6, ROW_LITERALS = 8, ROW_SOURCE_FORMS = 12 };

/* offset + the sum of strides[n] * (index of row loop n), in elements. A range test also has an extent. */
typedef struct row_affine {
    int32_t offset, extent, strides[ROW_LOOPS];
} row_affine;

typedef struct row_access {
    uint64_t address;
    row_affine at;
} row_access;

/* A value for each column, which is the same in every row. */
typedef struct row_vector {
    uint64_t address;
    int32_t stride;
} row_vector;

typedef struct row_program_arguments {
    row_access store, loads[ROW_LOADS];
    row_vector vectors[ROW_VECTORS];
    uint64_t watch_slot;
    fast_divmod loops[ROW_LOOPS];
    float literals[ROW_LITERALS], epsilon;
} row_program_arguments;

/* Where the first step's rows come from. */
typedef struct row_source_arguments {
    uint64_t address;
    fast_divmod loops[ROW_LOOPS];
    row_affine forms[ROW_SOURCE_FORMS];
} row_source_arguments;
