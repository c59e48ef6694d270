/* The part of an attention kernel's arguments that holds its bias and mask. C and CUDA both read this file. */
#pragma once

typedef struct attention_operand {
    uint64_t address;
    int64_t strides[4];
} attention_operand;

typedef struct attention_masks {
    attention_operand terms[2]; /* the bias and then the mask, of those that there are */
    attention_operand tiles;
    int32_t causal_offset;
} attention_masks;

/* How a term's keys lie. */
enum { KEYS_APART, KEYS_TOGETHER, KEYS_IN_ALIGNED_PAIRS };
