/* The arguments of hopper_few_rows.cu. Both the host and the kernel include this, after product_arguments.h. */
#pragma once

typedef struct few_rows_arguments {
    tensor_map activations, weights;
    epilogue_arguments epilogue;
    uint64_t weights_address;
    int64_t weights_pitch;
    divider tile_count, row_tiles, column_tiles;
    int32_t rows, summed;
    int32_t batch_step; /* 0 if every product of the batch has the same activations, else 1 */
    int32_t tile_rows;  /* even shares of the rows, as the copy engine is slow to fill those past the end */
} few_rows_arguments;
