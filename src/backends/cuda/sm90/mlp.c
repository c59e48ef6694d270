/* The tactic for sm90/mlp.cu. Config: "consumers=WARPGROUPS cluster=BLOCKS". */
#include "backends/cuda/codegen/mlp.h"
#include "backends/cuda/sm90/sm90.h"
#include "base/arith.h"

enum {
    SPARE_REGISTERS = 40, /* for vectors, addresses and counters */
    /* Narrower rows are bound by memory on mma.sync too, which needs no packing. */
    TERMS_MIN = 64,
    /* With fewer for each multiprocessor, packing the weights may cost more than fusing saves. */
    UNTIMED_ROWS_MIN = 512
};

typedef struct mlp_tiling {
    int consumers, cluster;
    int64_t stages, shared_bytes; /* derived */
} mlp_tiling;

static bool accepts(const preparation *how, const step *s, mlp *m) {
    return how->device->target.has_wgmma && mlp_of(s, m);
}

static bool complete(const mlp *m, const target *gpu, mlp_tiling *t) {
    const mlp_sizes z = mlp_sizes_of(m, CHUNK);
    const int64_t kept_bytes = 4 * mlp_kept_registers(m, CHUNK) * WARPGROUP * t->consumers;
    const int64_t other_bytes = SWIZZLE_BYTES + kept_bytes + z.vector_bytes, stage_bytes = z.panel_bytes_max + 16;
    t->stages = min_i64((gpu->shared_bytes - other_bytes) / stage_bytes, z.panel_count);
    t->shared_bytes = other_bytes + t->stages * stage_bytes;
    /* A warpgroup holds the panels of one round at once, and the next should be on their way. */
    return t->consumers >= 2 && t->cluster >= 1 && t->stages >= min_i64(z.halves + 3, z.panel_count);
}

static bool registers_suffice(const mlp *m, int consumers) {
    return mlp_registers(m, CHUNK, CHUNK) + SPARE_REGISTERS <=
           (consumers == 2 ? MLP_REGISTERS_OF_TWO : MLP_REGISTERS_OF_THREE);
}

static void propose(const preparation *how, const step *s, candidates *out) {
    const target *gpu = &how->device->target;
    mlp m;
    if (!accepts(how, s, &m) || m.up_terms <= TERMS_MIN ||
        (!out->timed && m.up.rows < (int64_t)UNTIMED_ROWS_MIN * gpu->multiprocessors))
        return;
    for (int consumers = 3; consumers >= 2; consumers--)
        for (int cluster = 2; cluster >= 1; cluster--) {
            mlp_tiling t = {consumers, cluster};
            if (complete(&m, gpu, &t) && registers_suffice(&m, consumers) &&
                (cluster == 1 || t.stages < mlp_sizes_of(&m, CHUNK).panel_count))
                candidates_add(out, "consumers=%d cluster=%d", consumers, cluster);
        }
}

static status append_packing(sequence *to, const mlp *m, location *packed) {
    const mlp_sizes z = mlp_sizes_of(m, CHUNK);
    const int64_t bytes = z.panel_count * z.panel_bytes_max;
    *packed = sequence_reserve(to, bytes);
    mlp_matrices a = {0};
    kernel_field fields[4] = {{&a.packed, *packed}};
    kernel_call call = {NULL,
                        cuda_grid_of(bytes / 16 / MLP_PACK_THREADS, MLP_PACK_THREADS, 0, 1),
                        &a,
                        sizeof a,
                        .fields = fields,
                        .field_count = 1};
    mlp_bind_matrices(m, &a, &call);
    text source = {.allocator = to->with->device->allocator};
    mlp_print_panels(m, CHUNK, &source);
    TRY(cuda_kernel_request(to->with->device, "sm90/mlp_pack", &source, 0, &call.kernel));
    return sequence_append_kernel(to, &call);
}

static status build(sequence *to, const step *s, const char *config) {
    const device *gpu = to->with->device;
    mlp m;
    mlp_tiling t = {config_number(config, "consumers", 3, 0), config_number(config, "cluster", 2, 0)};
    if (!accepts(to->with, s, &m) || !complete(&m, &gpu->target, &t))
        return unsuited("not a thin MLP that suits this tiling");
    location packed;
    TRY(append_packing(to, &m, &packed));
    text source = {.allocator = gpu->allocator};
    PRINT_CONSTANTS(&source, {"CONSUMERS", t.consumers}, {"STAGES", t.stages}, {"CLUSTER_BLOCKS", t.cluster},
                    {"SHARED_BYTES", t.shared_bytes});
    sm90_print_wgmma_rs_rows(&source, m.type, CHUNK);
    if (m.down.columns > CHUNK)
        sm90_print_wgmma_rs_rows(&source, m.type, (int)round_up(m.down.columns, CHUNK));
    const int64_t clusters = min_i64(ceil_div(m.up.rows, (int64_t)WGMMA_ROWS * t.consumers * t.cluster),
                                     max_i64(gpu->multiprocessors / t.cluster, 1));
    const cuda_grid grid = cuda_grid_of(clusters * t.cluster, WARPGROUP * (t.consumers + 1), t.shared_bytes, t.cluster);
    return mlp_append(to, &m, CHUNK, &packed, "sm90/mlp", &source, grid);
}

RUN_TACTIC(sm90_mlp, "cuda.hopper_mlp", mlp_claim, propose, build);
