/* The option "range": NODE=VALUES, the largest magnitude of each input channel of a layer, or one for all. */
#pragma once

#include "runtime/options.h"

/* The option's parser. A second range for one node widens the first. */
MUST_USE status ranges_set(ingot_options *options, const char *value);
/* Sets the option, with the values rounded up to three digits, unless the node's range covers them already. */
MUST_USE status ranges_widen(ingot_options *options, const char *origin, const float *ranges, int64_t count);
/* For pass_options; `options` is an ingot_options. */
const float *ranges_find(void *options, const char *origin, int64_t *count);
