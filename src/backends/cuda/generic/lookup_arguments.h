// The arguments of lookup.cu. C and CUDA both read this file.
#pragma once

enum { LOOKUP_THREADS = 128, LOOKUP_LANES = 8 };

// Strides count elements. A line is a run of indices, and of the result.
typedef struct lookup_arguments {
    void *to;
    const void *table;
    const int64_t *indices;
    int *fault_flag;
    int64_t table_rows, table_pitch, index_pitch, line_pitch, column_pitch;
    uint32_t line_items, item_count; // an item is LOOKUP_LANES indices
} lookup_arguments;
