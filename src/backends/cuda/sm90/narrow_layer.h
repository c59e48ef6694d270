/* What the tactics on sm90/narrow_layer.cuh share. */
#pragma once

#include "backends/cuda/sm90/sm90.h"

/* Three vertical taps of a slice of the columns fit one wgmma, and its accumulators the registers. */
enum { NARROW_SLICE_MAX = 64 };

/* Whether the step is a 3x3 convolution of stride 1 that the kernels can do. */
bool narrow_layer_of(const preparation *how, const step *s, epilogue *out);
/* As the kernels count them. */
int64_t narrow_layer_channels(const step *s);
int64_t narrow_layer_weight_bytes(const step *s, int slice);
/* Of one input row. */
int64_t narrow_layer_stage_bytes(const step *s);
/* About how many a thread needs. */
int narrow_layer_registers(const epilogue *e, int slice);
/* Adds fields for the input's NARROW_PIECE_KINDS maps to the call's. They point to `layouts`. */
void narrow_layer_bind_input(const step *s, tensor_map *maps, tensor_map_layout *layouts, kernel_call *call);
