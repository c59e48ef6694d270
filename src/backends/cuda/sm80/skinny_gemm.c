/* The tactic for sm80/skinny_gemm.cu. Config: "blocks=BLOCKS columns=TILE_N warps=WARPS". */
#include "backends/cuda/sm80/product.h"
#include "base/arith.h"

enum {
    ROWS_MAX = 512,
    UNTIMED_ROWS_MAX = 16, /* each weight is then read once, which no other kernel betters by much */
    WARPS_MAX = 16,
    SHARED_BYTES_MAX = 48 << 10, /* what a kernel may declare */
    OPERAND_REGISTERS_MAX = 64,
    UNROLL_MAX = 4
};

typedef struct skinny_tiling {
    int blocks, columns, warps;
    int64_t row_tiles, column_tiles; /* derived */
} skinny_tiling;

static bool is_skinny(const implicit_gemm *problem) {
    const shape *images = &problem->images.shape;
    return !problem->quantized && images->rank == 4 && implicit_gemm_taps(problem) == 1 && problem->strides[2] == 1 &&
           !problem->pads[1] && problem->result[1] == 1 && problem->result[2] == images->dims[3] &&
           problem->result[0] * problem->result[2] <= ROWS_MAX;
}

static bool complete(const implicit_gemm *problem, skinny_tiling *t) {
    int stored = t->columns / (problem->epilogue.gated ? 2 : 1);
    if (!is_skinny(problem) || t->blocks < 1 || t->blocks > 4 || !stored || stored % 16 || t->columns > 64)
        return false;
    t->row_tiles = ceil_div(problem->result[2], 16L * t->blocks);
    t->column_tiles = ceil_div(problem->stored_columns, stored);
    return t->warps >= t->blocks * stored / 16 && t->warps <= WARPS_MAX &&
           t->warps * t->blocks * 16 * t->columns * (int)sizeof(float) <= SHARED_BYTES_MAX &&
           problem->result[0] * t->row_tiles * t->column_tiles <= INT32_MAX;
}

static void propose(const preparation *how, const step *s, candidates *out) {
    static const skinny_tiling largest_first[] = {{2, 64, 0}, {4, 32, 0}, {2, 32, 0},
                                                  {1, 32, 0}, {2, 16, 0}, {1, 16, 0}};
    implicit_gemm problem;
    if (!mma_product_proposed(how, s, &problem) ||
        (!out->timed && problem.result[0] * problem.result[2] > UNTIMED_ROWS_MAX))
        return;
    for (size_t i = 0; i < COUNT_OF(largest_first); i++)
        for (int warps = problem.images.shape.dims[1] > 128 ? 8 : 4; warps >= 4; warps /= 2) {
            skinny_tiling t = largest_first[i];
            t.warps = warps;
            if (!complete(&problem, &t) || (t.blocks > 1 && 8L * t.blocks >= problem.result[2]))
                continue;
            /* A tile is too large if it leaves half of the GPU idle and there is a smaller one. */
            bool is_smallest = t.blocks == 1 && t.columns == (problem.epilogue.gated ? 32 : 16);
            if (is_smallest ||
                2 * problem.result[0] * t.row_tiles * t.column_tiles > how->device->target.multiprocessors)
                candidates_add(out, "blocks=%d columns=%d warps=%d", t.blocks, t.columns, t.warps);
        }
}

static status build(sequence *to, const step *s, const char *config) {
    implicit_gemm problem;
    skinny_tiling t = {config_setting(config, "blocks", 0), config_setting(config, "columns", 0),
                       config_setting(config, "warps", 0)};
    if (!mma_product_of(to->with, s, &problem) || !complete(&problem, &t))
        return unsuited("not a product of few rows that suits this tiling");
    mma_gemm_arguments a = mma_product_arguments(&problem);
    a.x.tiles = fast_divmod_make(t.row_tiles);
    a.column_tiles = fast_divmod_make(t.column_tiles);
    int64_t runs_that_fit = OPERAND_REGISTERS_MAX / (8 * t.blocks + t.columns / 2);
    int64_t unroll = min_i64(min_i64(runs_that_fit, UNROLL_MAX), ceil_div(a.channels, 32L * t.warps));
    text source = {.allocator = to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"BLOCKS", t.blocks}, {"TILE_N", t.columns}, {"WARPS", t.warps}, {"UNROLL", unroll});
    cuda_grid grid = cuda_grid_of(problem.result[0] * t.row_tiles * t.column_tiles, 32 * t.warps, 0, 1);
    return mma_product_append(to, &problem, "sm80/skinny_gemm", &source, grid, &a);
}

SEQUENCE_TACTIC(sm80_skinny_gemm, "cuda.mma_few_rows", propose, build);
