/* The arguments of the kernels that do a thin MLP. C and CUDA both read this file. */
#pragma once

/* A matrix with K at stride 1. */
typedef struct mlp_weights {
    uint64_t address;
    int32_t pitch;
} mlp_weights;

typedef struct mlp_matrices {
    mlp_weights head, up, down;
    uint64_t packed; /* on Hopper, all three as panels */
} mlp_matrices;

typedef struct mlp_arguments {
    row_source_arguments source;
    row_program_arguments head, norm, up, down;
    row_affine reordered; /* the row that the norm sees, for each of the head's */
    mlp_matrices weights;
    int32_t rows, backwards, waits_for_weights;
    int32_t takes_turns; /* see sm90/panel_stream.cuh */
} mlp_arguments;
