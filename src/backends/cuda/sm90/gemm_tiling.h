/* Ways to tile a product for sm90/gemm.cu, which explains the terms, and a guess at their speed. */
#pragma once

#include "backends/cuda/codegen/product_run.h"
#include "backends/cuda/sm90/sm90.h"

typedef struct gemm_tiling {
    int tile[3]; /* images, height, width */
    int columns;
    int consumers;
    bool cooperative, halo, resident;
    int occupancy; /* blocks that share a multiprocessor: 2 only with one consumer */
    int cluster, splits, lag;

    /* Derived by gemm_tiling_complete. */
    int blocks, a_stages, b_stages, shared_bytes;
} gemm_tiling;

bool gemm_permutes(const implicit_gemm *problem);
/* Of tiles along an axis of the result: 0 to 2 as `tile`, and 3 for the columns. */
int64_t gemm_tile_count(const implicit_gemm *problem, const gemm_tiling *tiling, int axis);
/* Of tiles that have the same columns. */
int64_t gemm_row_tile_count(const implicit_gemm *problem, const gemm_tiling *tiling);
/* How much of a row of the last 64 channels is multiplied. */
int gemm_last_bytes(const implicit_gemm *problem, const gemm_tiling *tiling);

run_tiling gemm_run_tiling(const gemm_tiling *tiling);
/* How many blocks to launch; 0 if the tiling does not suit. */
int64_t gemm_block_count(const implicit_gemm *problem, int multiprocessors, const gemm_tiling *tiling);

/* False if the tiling does not suit the problem or does not fit. */
bool gemm_tiling_complete(const implicit_gemm *problem, const target *gpu, gemm_tiling *tiling);
gemm_tiling gemm_tiling_parse(const char *config);
/* The likeliest few, best first. */
void gemm_tiling_propose(const implicit_gemm *problem, const target *gpu, candidates *out);
