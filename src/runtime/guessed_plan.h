/* Packs the weights that come after a graph break, by planning the model for guessed values of what decides it. */
#pragma once

#include "runtime/runtime.h"

/* Does nothing unless the device is the CPU and the weights are large. If the plan cannot be made, the first run
 * packs them. */
void guessed_plan_keep_weights(runtime *r);
