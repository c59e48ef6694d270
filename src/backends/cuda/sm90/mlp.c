/* The tactic for sm90/mlp.cu. */
#include "backends/cuda/sm90/panel_stream.h"
#include "base/arith.h"

enum {
    SPARE_REGISTERS = 40, /* for vectors, addresses and counters */
    /* Narrower rows are bound by memory on mma.sync too, which needs no packing. */
    TERMS_MIN = 64,
    /* With fewer for each multiprocessor, packing the weights may cost more than fusing saves. */
    UNTIMED_ROWS_MIN = 384
};

static bool accepts(const preparation *how, const step *s, mlp *m) {
    return how->device->target.has_wgmma && mlp_of(s, m);
}

static bool complete(const mlp *m, const target *gpu, panel_stream *t) {
    const mlp_sizes z = mlp_sizes_of(m, CHUNK);
    const int64_t kept_bytes = 4 * mlp_kept_registers(m, CHUNK) * WARPGROUP * t->consumers;
    t->cycle = z.panel_count;
    t->stage_bytes = z.panel_bytes_max;
    /* A warpgroup holds the panels of one round at once, and the next should be on their way. */
    return panel_stream_fit(t, gpu, kept_bytes + z.vector_bytes, z.halves + 3);
}

static void propose(const preparation *how, const step *s, candidates *out) {
    const target *gpu = &how->device->target;
    mlp m;
    if (!accepts(how, s, &m) || m.up_terms <= TERMS_MIN ||
        (!out->timed && m.up.rows < (int64_t)UNTIMED_ROWS_MIN * gpu->multiprocessors))
        return;
    for (int consumers = 2; consumers <= 3; consumers++)
        for (int cluster = 2; cluster >= 1; cluster--) {
            panel_stream t = {consumers, cluster};
            if (complete(&m, gpu, &t))
                panel_stream_propose(&t, mlp_registers(&m, CHUNK, CHUNK) + SPARE_REGISTERS, out);
        }
}

static status append_packing(sequence *to, const mlp *m, int64_t bytes, location packed) {
    mlp_matrices a = {0};
    kernel_field fields[4] = {{&a.packed, packed}};
    kernel_call call = {.arguments = &a, sizeof a, .fields = fields, .field_count = 1};
    mlp_bind_matrices(m, &a, &call);
    text source = {.allocator = to->with->device->allocator};
    mlp_print_panels(m, CHUNK, &source);
    return panel_stream_append_packing(to, "sm90/mlp_pack", &source, bytes, call);
}

static status build(sequence *to, const step *s, const char *config) {
    const device *gpu = to->with->device;
    mlp m;
    panel_stream t = panel_stream_parse(config);
    if (!accepts(to->with, s, &m) || !complete(&m, &gpu->target, &t))
        return unsuited("not a thin MLP that suits this tiling");
    const location packed = sequence_reserve(to, t.cycle * t.stage_bytes);
    TRY(append_packing(to, &m, t.cycle * t.stage_bytes, packed));
    text source = {.allocator = gpu->allocator};
    const cuda_grid grid = panel_stream_describe(&t, gpu, ceil_div(m.up.rows, WGMMA_ROWS), &source);
    sm90_print_wgmma_rs_rows(&source, m.type, CHUNK);
    if (m.down.columns > CHUNK)
        sm90_print_wgmma_rs_rows(&source, m.type, (int)round_up(m.down.columns, CHUNK));
    mlp_arguments a;
    kernel_field fields[MLP_FIELDS];
    kernel_call call = {NULL, grid, &a, sizeof a, .fields = fields};
    mlp_bind(to->with, &m, CHUNK, &packed, &a, &source, &call);
    a.takes_turns = t.turns;
    return sequence_append_generated(to, "sm90/mlp", &source, call);
}

RUN_TACTIC(sm90_mlp, "cuda.hopper_mlp", mlp_claim, propose, build);
