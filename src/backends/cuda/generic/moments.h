/* The last launch of a moments step, whichever kernel has summarised its pixels. */
#pragma once

#include "backends/cuda/codegen/epilogue.h"

#include "backends/cuda/codegen/product_run_arguments.h"

/* `summaries` holds `count` for each group of each image. */
MUST_USE status moments_append_merge(sequence *to, const step *moments, location summaries, int64_t count);
