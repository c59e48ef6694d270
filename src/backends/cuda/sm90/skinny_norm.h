/* A run of a plain layer or RMS norm and the matmul that reads it, for sm90/skinny_norm.cuh. */
#pragma once

#include "plan/plan.h"

typedef struct skinny_norm {
    const step *norm, *product;
    view source;    /* what the norm reads, in the shape of the product's first operand */
    bool is_stored; /* whether a later step reads the norm too */
} skinny_norm;

/* A tactic's `claim`. */
unsigned skinny_norm_claim(const step *first, int available);
bool skinny_norm_of(const step *run, skinny_norm *out);
