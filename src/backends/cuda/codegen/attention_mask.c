#include "backends/cuda/codegen/attention_mask.h"

#include "backends/cuda/codegen/expression.h"
#include "base/arith.h"

static int term_count(const step *s) {
    return attention_has_bias(s->operand_count) + attention_has_mask(s->operand_count);
}

bool attention_masks_suit(const step *s) {
    for (int i = 0; i < term_count(s); i++)
        if (s->operands[ATTENTION_BIAS + i].type == INGOT_FLOAT64)
            return false;
    return abs_i64(s->attributes.attention.causal_offset) < INT32_MAX / 4;
}

static int key_layout(const view *term) {
    int64_t multiples = term->offset | term->shape.dims[3];
    for (int axis = 0; axis < 3; axis++)
        multiples |= term->shape.dims[axis] > 1 ? term->strides[axis] : 0;
    return term->strides[3] != 1 ? KEYS_APART : multiples % 2 ? KEYS_TOGETHER : KEYS_IN_ALIGNED_PAIRS;
}

kernel_field attention_operand_describe(const view *of, attention_operand *out) {
    memcpy(out->strides, of->strides, sizeof out->strides);
    return (kernel_field){&out->address, location_of(of)};
}

void attention_masks_describe(const step *s, text *source, attention_masks *out, kernel_field *fields) {
    const attention_attributes *how = &s->attributes.attention;
    const view *terms = s->operands + ATTENTION_BIAS;
    int count = term_count(s);
    *out = (attention_masks){.causal_offset = (int32_t)how->causal_offset};
    for (int i = 0; ATTENTION_BIAS + i < s->operand_count; i++)
        fields[ATTENTION_BIAS + i] = attention_operand_describe(&terms[i], i < count ? &out->terms[i] : &out->tiles);
    cuda_print_type(source, "FirstTerm", count > 0 ? terms[0].type : INGOT_FLOAT32);
    cuda_print_type(source, "SecondTerm", count > 1 ? terms[1].type : INGOT_FLOAT32);
    PRINT_CONSTANTS(source, {"TERMS", count}, {"HAS_MASK", attention_has_mask(s->operand_count)},
                    {"FIRST_LAYOUT", count > 0 ? key_layout(&terms[0]) : KEYS_APART},
                    {"SECOND_LAYOUT", count > 1 ? key_layout(&terms[1]) : KEYS_APART},
                    {"MASK_REPLACES", how->mask_replaces}, {"CAUSAL", how->causal}, {"MASK_TILE", MASK_TILE},
                    {"MASK_TILE_ZERO", MASK_TILE_ZERO}, {"MASK_TILE_HIDDEN", MASK_TILE_HIDDEN});
}
