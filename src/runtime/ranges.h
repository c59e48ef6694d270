/* The option "range": NODE=VALUES, the largest magnitude of each input channel of a layer, or one for all. */
#pragma once

#include "runtime/options.h"

/* A second range for one node widens the first. */
MUST_USE status ranges_set(ingot_options *options, const char *value);
/* For pass_options; `options` is an ingot_options. */
const float *ranges_find(void *options, const char *origin, int64_t *count);
/* Appends the option's value. */
void ranges_print(text *to, const char *origin, const float *ranges, int64_t count);
