// The arguments of copies.cu. C and CUDA both read this file, after epilogue_arguments.h.
#pragma once

enum { COPIES_MAX = 8, COPY_LOOPS = 4, COPY_GUARDS = 3, COPIES_THREADS = 256, COPIES_THREAD_POINTS = 4 };

typedef struct copy_affine {
    int32_t offset, strides[COPY_LOOPS];
} copy_affine;

// A map's program (plan/program.h) that is one load, or else zero. Its loops come innermost first.
typedef struct copy_part {
    uint64_t from, to, indices; // the last is 0 unless the load is a gather
    copy_affine read, written, index, guards[COPY_GUARDS];
    uint32_t guard_extents[COPY_GUARDS];
    int32_t index_extent, index_stride;
    fast_divmod loops[COPY_LOOPS - 1];
    uint32_t point_count, first_block;
} copy_part;

typedef struct copies_arguments {
    uint64_t fault_flag;
    copy_part parts[COPIES_MAX];
    int32_t part_count;
} copies_arguments;
