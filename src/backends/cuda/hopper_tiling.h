/* Ways to tile a product for kernels/hopper_product.cu, which explains the terms, and a guess at their speed. */
#pragma once

#include "backends/cuda/own_product.h"

/* A convolution, or a matmul seen as one over an image one row high. A 3-D one has clips, whose frames are the images.
 */
typedef struct hopper_problem {
    view images; /* [N, C, H, W], or [clips, C, frames, H, W] */
    int64_t weights_pitch;
    int64_t columns, stored_columns;
    int64_t clips, result[3];                       /* images, height, width */
    int taps[3], strides[3], dilations[3], pads[3]; /* along those */
    epilogue epilogue;
} hopper_problem;

typedef struct hopper_tiling {
    int tile[3]; /* images, height, width */
    int columns;
    int consumers;
    bool cooperative, halo, resident;
    int occupancy; /* blocks that share a multiprocessor: 2 only with one consumer */
    int cluster, splits, lag;

    /* Derived by hopper_tiling_complete. */
    int blocks, a_stages, b_stages, shared_bytes;
} hopper_tiling;

/* False if the kernel cannot do the step. */
bool hopper_problem_of(const preparation *how, const step *s, hopper_problem *out);
bool hopper_permutes(const hopper_problem *problem);
int64_t hopper_tap_count(const hopper_problem *problem);
/* Of tiles along an axis of the result: 0 to 2 as `tile`, and 3 for the columns. */
int64_t hopper_tile_count(const hopper_problem *problem, const hopper_tiling *tiling, int axis);
/* Of tiles that have the same columns. */
int64_t hopper_row_tile_count(const hopper_problem *problem, const hopper_tiling *tiling);
/* How much of a row of the last 64 channels is multiplied. */
int hopper_last_bytes(const hopper_problem *problem, const hopper_tiling *tiling);

/* How many blocks to launch; 0 if the tiling does not suit. */
int64_t hopper_block_count(const hopper_problem *problem, const cuda_limits *limits, const hopper_tiling *tiling);

/* False if the tiling does not suit the problem or does not fit. */
bool hopper_tiling_complete(const hopper_problem *problem, const cuda_limits *limits, hopper_tiling *tiling);
hopper_tiling hopper_tiling_parse(const char *config);
/* The likeliest few, best first. */
void hopper_tiling_propose(const hopper_problem *problem, const cuda_limits *limits, candidates *out);
