/* The tactic for generic/low_rank_update.cu. */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/generic/low_rank_update_arguments.h"
#include "backends/cuda/generic/opaque.h"

static bool accepts(const step *s) {
    return dtype_computed(s->output.type) == INGOT_FLOAT32 && s->result.dims[1] % UPDATE_LANES == 0 &&
           max_i64(s->result.dims[0], s->result.dims[1]) <= INT32_MAX / 2;
}

static status build(sequence *to, const step *s) {
    const view *in = s->operands;
    low_rank_update_arguments a = {.rows = (int)s->result.dims[0],
                                   .columns = (int)s->result.dims[1],
                                   .rank = (int)in[1].shape.dims[1],
                                   .scale_is_double = in[3].type == INGOT_FLOAT64};
    location pointers[] = {location_of(&in[0]), location_of(&in[1]), location_of(&in[2]), location_of(&in[3]),
                           location_of(&s->output)};
    kernel_call call = POINTERS_CALL(a, pointers);
    text source = {to->with->device->allocator};
    cuda_print_type(&source, "T", s->output.type);
    cuda_print_type(&source, "Matrix", in[0].type);
    cuda_print_type(&source, "Factor", in[1].type);
    TRY(cuda_kernel_request(to->with->device, "generic/low_rank_update", &source, 0, &call.kernel));
    return append_blocks(to, &call, ceil_div(a.rows, UPDATE_TILE_ROWS) * ceil_div(a.columns, UPDATE_TILE_COLUMNS),
                         UPDATE_THREADS);
}

OPAQUE_TACTIC(low_rank_update, PRIMITIVE_LOW_RANK_UPDATE, accepts(s), build);
