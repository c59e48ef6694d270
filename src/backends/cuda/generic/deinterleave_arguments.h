// The arguments of deinterleave.cu. C and CUDA both read this file.
#pragma once

enum { DEINTERLEAVE_THREADS = 64, DEINTERLEAVE_LANES = 8, DEINTERLEAVE_WAYS_MAX = 27 };

typedef struct deinterleave_arguments {
    void *to;
    const void *from;
    uint32_t item_count, row_items; /* an item is one thread's share */
} deinterleave_arguments;
