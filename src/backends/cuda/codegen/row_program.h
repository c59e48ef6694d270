/* A product's epilogue or a norm's program as a function of rows and columns, for kernels that do several steps and
 * keep what passes between them on the chip. codegen/row_program.cuh describes the text. */
#pragma once

#include "backends/cuda/codegen/operands.h"

#include "backends/cuda/codegen/row_program_arguments.h"

/* The loops along the rows, outermost first. There is at least one. */
typedef struct row_nest {
    int count;
    int64_t sizes[ROW_LOOPS];
    int loops[ROW_LOOPS]; /* whose strides they have, as numbers in the program; -1 for none */
} row_nest;

typedef struct row_program {
    const step *step; /* NULL if the kernel goes without this part */
    int64_t rows, columns;
    int column_loop;
    row_nest nest;
    int first; /* instructions before this one find a norm's row */
    int vector_count, load_count;
    const instruction *vectors[ROW_VECTORS], *loads[ROW_LOADS];
    const instruction *kept; /* a load of what an earlier part gave, or NULL */
    bool stores;             /* its result goes to memory */
} row_program;

/* Rows that lie evenly spaced, with their columns together. */
typedef struct row_matrix {
    int buffer;
    dtype type;
    int64_t offset, pitch;
} row_matrix;

bool step_is_norm(const step *s);
/* Of 16-bit operands, not quantised, and with one matrix of weights for all its rows. */
bool step_is_linear_layer(const step *s);
/* Whether it is a map that stores only zeros. */
bool step_clears(const step *s);

bool run_writes(const step *run, int buffer);

/* For a part of `run`. False unless it computes on floats, and its columns lie together in aligned eights wherever they
 * differ from row to row. Loads of what the run writes are allowed only if they are of `kept`, which may be NULL. */
bool row_program_of(const step *run, const step *s, const row_matrix *kept, row_program *out);

/* Whether `next` reads all that `p` stores and nothing else, in the same order; and then as what. With `reorders`, the
 * rows may be in any order. */
bool row_program_feeds(const row_program *p, const row_program *next, bool reorders, row_matrix *out);
/* Whether the program stores its rows in order, evenly spaced; and then as what. */
bool row_program_matrix(const row_program *p, row_matrix *out);
/* Whether a norm's rows are those that a matmul reads, once `clearing`, which may be NULL, has filled them out. */
bool row_norm_feeds(const row_program *norm, const step *clearing, const row_program *next);

/* The rows of a matmul's first operand or of a norm. False if a kernel cannot find them. */
bool row_source_of(const row_program *p, row_source_arguments *out);
dtype row_source_type(const row_program *p);
location row_source_location(const row_program *p);
/* Defines the struct Source. */
void row_source_print(const row_program *p, text *to);

/* Whether the run's steps may not yet have made its weights or its vectors when a kernel starts. */
bool row_program_follows_its_weights(const preparation *how, const row_program *p);

enum { ROW_PROGRAM_FIELDS = 2 + ROW_LOADS + ROW_VECTORS };

/* Defines the struct `name`. */
void row_program_print(const row_program *p, const char *name, text *to);
/* Fills in the arguments, and adds their fields to the call's. */
void row_program_bind(const row_program *p, row_program_arguments *arguments, kernel_call *call);
