// What the attention kernels here share.
#pragma once

#include "codegen/attention_mask.cuh"
#include "sm80/mma.cuh"

#include "sm80/attention_arguments.h"

using given::HEAD, given::VALUE, given::WARPS, given::KEYS;
static_assert(HEAD % 16 == 0 && VALUE % 16 == 0 && KEYS % 16 == 0, "the shapes that mma.sync takes");
