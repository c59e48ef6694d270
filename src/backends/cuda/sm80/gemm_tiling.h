/* Ways to tile a product for sm80/gemm.cu, which explains the terms, and a guess at their speed. */
#pragma once

#include "backends/cuda/codegen/product_run.h"

typedef struct mma_tiling {
    bool halo;
    int blocks, columns; /* of one warp */
    int warps_m, warps_n;
    int width; /* of the tile, in pixels */
    int chunk;
    bool resident;
    int occupancy; /* blocks that share a multiprocessor */

    /* Derived by mma_tiling_complete. */
    int height, stages, shared_bytes;
    int64_t chunks, steps, column_tiles, tiles;
} mma_tiling;

bool mma_tiling_allows_halo(const implicit_gemm *problem);
run_tiling mma_run_tiling(const mma_tiling *t);
/* False if the tiling does not suit the problem or does not fit. */
bool mma_tiling_complete(const implicit_gemm *problem, const target *gpu, mma_tiling *t);
/* How many blocks to launch, for a completed tiling. */
int64_t mma_tiling_blocks(const mma_tiling *t, int multiprocessors);
mma_tiling mma_tiling_parse(const char *config, bool halo);
/* The likeliest few, best first. */
void mma_tiling_propose(const implicit_gemm *problem, const target *gpu, bool halo, candidates *out);
