#include "backends/cuda/sm90/narrow_layer.h"

#include "base/arith.h"
#include "plan/step.h"

bool narrow_layer_of(const preparation *how, const step *s, epilogue *out) {
    if (!how->device->target.has_wgmma || !step_has_weights(how, s) || s->op->id != PRIMITIVE_CONV ||
        s->result.rank != 4)
        return false;
    const conv_attributes *conv = &s->attributes.conv;
    const view x = operand_in_pairs(s, 0), pairs = operand_in_pairs(s, 1), *weights = &pairs;
    for (int i = 0; i < 2; i++)
        if (weights->shape.dims[2 + i] != 3 || conv->strides[i] != 1 || conv->dilations[i] != 1)
            return false;
    return conv->groups == 1 && operand_is_vectorised(&x, 1) && operand_is_vectorised(weights, 1) &&
           view_is_dense(weights, (int[]){0, 2, 3, 1}) &&
           shape_elements(&s->result) / s->result.dims[1] < INT32_MAX / (1 + NARROW_GAP) &&
           epilogue_analyse(s, &(epilogue_axes){{0, 2, 3}, 1}, out);
}

int64_t narrow_layer_channels(const step *s) {
    return operand_in_pairs(s, 0).shape.dims[1];
}

int64_t narrow_layer_weight_bytes(const step *s, int slice) {
    return ceil_div(3 * round_up(narrow_layer_channels(s), 16), CHUNK) * 3 * slice * ROW_BYTES;
}

/* How many of a row's pieces are of this kind. */
static int64_t piece_count(const step *s, int kind) {
    int64_t count = narrow_layer_channels(s) / (CHUNK >> kind);
    return kind ? count % 2 : count;
}

int64_t narrow_layer_stage_bytes(const step *s) {
    int64_t bytes = 0;
    for (int kind = 0; kind < NARROW_PIECE_KINDS; kind++)
        bytes += piece_count(s, kind) * round_up((NARROW_STRIP + 2) * max_i64(ROW_BYTES >> kind, 32), SWIZZLE_BYTES);
    return bytes;
}

/* The accumulators, a finished row, the epilogue's loads, and 32 for the rest. */
int narrow_layer_registers(const epilogue *e, int slice) {
    return 2 * slice + slice * (e->column_load_bytes + 2 * e->row_load_bytes) / 16 + 32;
}

void narrow_layer_bind_input(const step *s, tensor_map *maps, tensor_map_layout *layouts, kernel_call *call) {
    const view pairs = operand_in_pairs(s, 0), *x = &pairs;
    for (int kind = 0; kind < NARROW_PIECE_KINDS; kind++) {
        layouts[kind] = sm90_image_layout(x, 1, 1, NARROW_STRIP + 2);
        layouts[kind].box[0] = CHUNK >> kind;
        layouts[kind].swizzle_bytes = CHUNK >> kind > 8 ? ROW_BYTES >> kind : 0;
        if (piece_count(s, kind))
            call->fields[call->field_count++] = (kernel_field){&maps[kind], location_of(x), &layouts[kind]};
    }
}
