#include "backends/cuda/sm90/panel_stream.h"

#include "base/arith.h"

enum { STAGES_MAX = 32 };

bool panel_stream_fit(panel_stream *s, const target *gpu, int64_t own_bytes, int64_t stages_min) {
    const int64_t other_bytes = SWIZZLE_BYTES + BARRIER_BYTES + own_bytes;
    s->stages = min_i64((gpu->shared_bytes - other_bytes) / s->stage_bytes, min_i64(s->cycle, STAGES_MAX));
    s->shared_bytes = other_bytes + s->stages * s->stage_bytes;
    return s->consumers >= 2 && s->cluster >= 1 && s->stages >= min_i64(stages_min, s->cycle);
}

void panel_stream_propose(const panel_stream *s, int64_t registers, candidates *out) {
    if (registers <= (s->consumers == 2 ? STREAM_REGISTERS_OF_TWO : STREAM_REGISTERS_OF_THREE) &&
        (s->cluster == 1 || s->stages < s->cycle))
        for (int turns = 0; turns <= 1; turns++)
            candidates_add(out, "consumers=%d cluster=%d turns=%d", s->consumers, s->cluster, turns);
}

panel_stream panel_stream_parse(const char *config) {
    return (panel_stream){config_number(config, "consumers", 3, 0), config_number(config, "cluster", 2, 0),
                          config_number(config, "turns", 1, 0)};
}

cuda_grid panel_stream_describe(const panel_stream *s, const device *gpu, int64_t tiles, text *source) {
    PRINT_CONSTANTS(source, {"CONSUMERS", s->consumers}, {"CLUSTER_BLOCKS", s->cluster}, {"CYCLE", s->cycle},
                    {"STAGES", s->stages}, {"STAGE_BYTES", s->stage_bytes}, {"SHARED_BYTES", s->shared_bytes});
    const int64_t clusters =
        min_i64(ceil_div(tiles, (int64_t)s->consumers * s->cluster), max_i64(gpu->multiprocessors / s->cluster, 1));
    return cuda_grid_of(clusters * s->cluster, WARPGROUP * (s->consumers + 1), s->shared_bytes, s->cluster);
}

status panel_stream_append_packing(sequence *to, const char *name, text *source, int64_t bytes, kernel_call call) {
    call.grid = cuda_grid_of(bytes / 16 / PACK_THREADS, PACK_THREADS, 0, 1);
    TRY(cuda_kernel_request(to->with->device, name, source, 0, &call.kernel));
    return sequence_append_kernel(to, &call);
}
