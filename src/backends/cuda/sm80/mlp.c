/* The tactic for sm80/mlp.cu. Config: "tiles=TILES warps=WARPS prefetch=0|1". */
#include "backends/cuda/codegen/mlp.h"
#include "base/arith.h"

enum {
    PANEL = 32,
    SPARE_REGISTERS = 48, /* for weights, vectors and addresses */
    /* With fewer for each multiprocessor, loading the weights into every one may cost more than fusing saves. */
    UNTIMED_ROWS_MIN = 512
};

static int64_t shared_bytes(const mlp *m) {
    const mlp_sizes z = mlp_sizes_of(m, PANEL);
    return z.weight_bytes + z.vector_bytes;
}

static bool accepts(const preparation *how, const step *s, mlp *m) {
    return mlp_of(s, m) && how->device->target.product_types & DTYPE_BIT(m->type) &&
           shared_bytes(m) <= how->device->target.shared_bytes;
}

/* The most that have registers enough; 0 if not even eight do. */
static int warps_that_fit(const mlp *m, int tiles) {
    const int64_t each = mlp_registers(m, PANEL, m->head.columns) + mlp_kept_registers(m, PANEL);
    static const int counts[] = {24, 16, 12, 8};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (tiles * each + SPARE_REGISTERS <= 65536 / 32 / counts[i] / 8 * 8)
            return counts[i];
    return 0;
}

static void propose(const preparation *how, const step *s, candidates *out) {
    mlp m;
    if (!accepts(how, s, &m) ||
        (!out->timed && m.up.rows < (int64_t)UNTIMED_ROWS_MIN * how->device->target.multiprocessors))
        return;
    for (int prefetch = 1; prefetch >= 0; prefetch--)
        for (int tiles = 2; tiles >= 1; tiles--)
            if (warps_that_fit(&m, tiles))
                candidates_add(out, "tiles=%d warps=%d prefetch=%d", tiles, warps_that_fit(&m, tiles), prefetch);
}

static status build(sequence *to, const step *s, const char *config) {
    mlp m;
    const device *gpu = to->with->device;
    const int tiles = config_number(config, "tiles", 2, 0), warps = config_number(config, "warps", 32, 0);
    if (!accepts(to->with, s, &m) || !tiles || !warps)
        return unsuited("not a thin MLP whose weights fit in shared memory");
    text source = {.allocator = gpu->allocator};
    PRINT_CONSTANTS(&source, {"TILES", tiles}, {"WARPS", warps},
                    {"PREFETCHES", config_number(config, "prefetch", 1, 0)}, {"SHARED_BYTES", shared_bytes(&m)});
    const int64_t blocks = min_i64(ceil_div(m.up.rows, 16L * tiles), gpu->multiprocessors);
    mlp_arguments a;
    kernel_field fields[MLP_FIELDS];
    kernel_call call = {NULL, cuda_grid_of(blocks, 32 * warps, shared_bytes(&m), 1), &a, sizeof a, .fields = fields};
    mlp_bind(to->with, &m, PANEL, NULL, &a, &source, &call);
    return sequence_append_generated(to, "sm80/mlp", &source, call);
}

RUN_TACTIC(sm80_mlp, "cuda.mma_mlp", mlp_claim, propose, build);
