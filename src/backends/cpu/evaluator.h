/* Runs a fused program over tiles that fit the first-level cache, one vector loop for each instruction.
 *
 * The program's loops are split in two groups, whose flat indices are the row and the column. A value that does not
 * change along rows or along columns is computed once for them, and dense fp32 memory is used where it lies. */
#pragma once

#include "backends/cpu/cpu.h"

typedef struct evaluator evaluator;

typedef struct region {
    int64_t row, rows, column, columns;
} region;

/* Loops by number, outermost first. A loop that is left out stays at index 0. */
typedef struct loop_order {
    int row_count, column_count;
    int rows[LOOP_MAX], columns[LOOP_MAX];
} loop_order;

#define GIVEN_MAX 3

typedef struct evaluation {
    const invocation *call;
    /* They start at the region's corner. INSTRUCTION_PRODUCT reads the first, and INSTRUCTION_ROW number `extent`.
     * They hold floats, or int64 for an instruction of that type. */
    block given[GIVEN_MAX];
    /* Takes the place of the store. The first result is int64, or floats with a column stride of 1. The second is
     * int64. */
    void (*sink)(void *user, const region *tile, const block *results);
    void *user;
} evaluation;

/* How far a load moves in one step of a loop, supposing that an index which follows that loop counts up. */
static inline int64_t load_step(const program *p, const instruction *load, int number) {
    const instruction *index = load->operands[1] == NO_OPERAND ? NULL : &p->instructions[load->operands[1]];
    const bool follows = index && instruction_has_address(index) && index->at.strides[number] != 0;
    return load->at.strides[number] + (follows ? load->index_stride : 0);
}

/* How many steps of a stride other than 0 an address takes to enter or to leave [0, extent). */
static inline int64_t steps_to_edge(int64_t start, int64_t stride, int64_t extent) {
    const int64_t position = stride > 0 ? start : extent - 1 - start;
    return position >= extent ? INT64_MAX : ceil_div(position < 0 ? -position : extent - position, abs_i64(stride));
}

/* False if the program holds doubles, or turns floats into integers without a cast. */
bool evaluator_accepts(const program *p);
/* `results` is NULL for a program that stores, and else names two instructions, or one and NO_OPERAND, for the sink. */
MUST_USE status evaluator_create(const preparation *how, const program *p, const loop_order *order, const int *results,
                                 const evaluator **out);
/* Columns run along one axis of the step's product, and rows over its other axes in row-major order. */
MUST_USE status evaluator_create_epilogue(const preparation *how, const step *s, int column_axis,
                                          const evaluator **out);
/* All rows and columns. */
region evaluator_extent(const evaluator *e);

void evaluator_run(const evaluator *e, const evaluation *with, const region *where);
/* Lists the rows of memory that running this region will touch, as far as they are evenly spaced. */
void evaluator_list_prefetches(const evaluator *e, const invocation *call, const region *where, prefetch_list *list);
/* Runs an epilogue on a part of the product. */
void evaluator_finish(const evaluator *e, const invocation *call, float *product, int64_t row_stride,
                      const region *where);
