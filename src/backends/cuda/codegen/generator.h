/* Writes the CUDA text of a fused program, for the kernels of generic/ that run one (see codegen/program.cuh).
 *
 * Sizes, strides, offsets and literals become kernel arguments, so the text depends only on the program's structure
 * and on what is aligned. A thread works on `lanes` neighbouring points along the vector loop at once. */
#pragma once

#include "backends/cuda/launch/sequence.h"

/* Bit n stands for loop n. */
typedef uint32_t loop_set;

enum { GENERATOR_POINTER_MAX = ACCESS_MAX + 5, GENERATOR_NUMBER_MAX = 512 - GENERATOR_POINTER_MAX, LANES_MAX = 8 };

/* As an instruction's buffer: the shared memory of the threads that work on one row. The kernel defines team_memory. */
enum { IN_TEAM_MEMORY = -3 };

typedef struct generator {
    sequence *to;
    const program *program;
    int vector_loop;
    /* Set before anything is printed: the loop after the vector loop has size 2, and the lanes run along both. */
    bool in_pairs;
    bool wide, approximate, overflowed;
    text text;
    loop_set varies[INSTRUCTION_MAX]; /* the loops that each value depends on */
    int slots[INSTRUCTION_MAX];       /* the number that holds a literal or an extent */
    int pointer_count, number_count;
    location pointers[GENERATOR_POINTER_MAX];
    int64_t numbers[GENERATOR_NUMBER_MAX];
    int shared_bytes; /* dynamic; set before generator_compile */
    const cuda_kernel *kernel;
} generator;

/* Every open is followed by one generator_compile, which frees the text. */
void generator_open(generator *g, sequence *to, const program *p, int vector_loop);

/* A constant, which is part of the kernel's identity. */
void generator_constant(generator *g, const char *name, int value);
/* Returns the argument's place. */
int generator_add_number(generator *g, int64_t value);
/* These define a function `name(a)`, which reads an argument. The first returns its place in `numbers`. */
int generator_number(generator *g, const char *name, int64_t value);
void generator_real(generator *g, const char *name, dtype type, double value);
void generator_pointer(generator *g, const char *name, location at);

/* Defines `name(a, item, point)`, which sets these loops' indices for a numbered item; the last loop is the fastest,
 * and the vector loop moves by `lanes`. Returns how many items there are. */
int64_t generator_locator(generator *g, const char *name, const int *loops, int loop_count, int lanes);

/* Defines the struct `name`, which computes instruction `root`. Of the loads that it needs, those marked in `fetched`
 * are done by its `fetch`, and the rest by its `hold`. */
void generator_functor(generator *g, const char *name, int root, int lanes, const bool *fetched);
/* The same, fetching the loads that vary along any of these loops. */
void generator_functor_along(generator *g, const char *name, int root, int lanes, loop_set walked);
/* A statement that stores the array `values` with `function`, where instruction `id` does, or past the last, the
 * program. */
void generator_print_store(generator *g, const char *function, int id, const char *values, int lanes);
/* Defines `store(a, point, values)`. */
void generator_store(generator *g, int lanes);

/* Requests the kernel of the file `name`.cu. */
MUST_USE status generator_compile(generator *g, const char *name);
/* Appends a launch of it, with the numbers as they are now. */
MUST_USE status generator_launch(generator *g, int64_t blocks, int threads, int cluster);
/* Appends a launch that was generated, with no generator_pointer, for a program with the same digest as `p`. */
MUST_USE status generator_launch_again(sequence *to, const kernel_call *earlier, const program *p);

/* The product of the sizes of the loops that an access moves along. */
int64_t access_points(const program *p, const affine *at);
/* Whether `lanes` neighbours along the loop are adjacent in memory, and aligned to their size, at every point. */
bool access_is_vector(const program *p, const affine *at, int along, int lanes);
/* Whether an access along the last two loops, whose pairs lie this far `apart`, has aligned vectors of them. */
bool access_is_paired(const program *p, const affine *at, int apart, int lanes);
/* Whether the last loop has size 2, and a vector of LANES_MAX can run along the one before it too. */
bool program_stores_pairs(const program *p);
/* The most lanes that suit an access, where each of the program's vectors should fill at least 16 bytes. */
int program_lanes(const program *p, const affine *at, int along);
