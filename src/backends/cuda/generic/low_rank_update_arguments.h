// The arguments of low_rank_update.cu. C and CUDA both read this file.
#pragma once

enum { UPDATE_THREADS = 256, UPDATE_TILE_ROWS = 64, UPDATE_TILE_COLUMNS = 128, UPDATE_LANES = 8 };

typedef struct low_rank_update_arguments {
    const void *matrix, *left, *right, *scale;
    void *result;
    int rows, columns, rank;
    int scale_is_double; // not a constant, so that the kernel stays when PyTorch makes a number into a tensor
} low_rank_update_arguments;
