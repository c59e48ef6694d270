/* Lays out the library's JSON reports for people. */
#pragma once

#include "formats/json.h"

/* Of an 8-bit engine: how many layers have each type, and then each layer. Prints nothing if there are none. */
void report_layers(const json *layers);
/* `[1, 3, -1]` reads "1x3x?", and null reads "any shape". Returns the width printed. */
int report_shape(const json *dims);
/* What a step computes, such as "conv". */
const char *report_step_kind(const json *step);
/* The type that a step's product reads, or else the one that it writes. */
const char *report_step_precision(const json *step);
/* The names of a step's ONNX nodes; past `limit`, only their number. */
void report_step_nodes(const json *step, size_t limit);

/* A table of ingot_context_profile's steps, slowest first. */
MUST_USE status report_profile(arena *memory, const char *source);
/* Writes a self-contained page that shows `data`, the JSON of `bench --profile`. */
MUST_USE status report_page(const char *data, const char *path);
