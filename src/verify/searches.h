/* The searches that bring a model within the limit of some trials. Each adds what it finds to their options. */
#pragma once

#include "verify/trials.h"

/* Keeps the fewest layers in 16 bits, or all if that is not enough. `error` gets that of what it has chosen. */
MUST_USE status search_keep_half(trials *t, double *error);
/* Keeps nodes in fp32, or moves from fp16 to bf16. `error` is that of the options as they are, and over the limit. */
MUST_USE status search_keep_fp32(trials *t, double error);
