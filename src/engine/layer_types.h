/* The type that each layer of an 8-bit engine ends up in, for reports and notices. */
#pragma once

#include "runtime/runtime.h"

typedef struct layer_type {
    const char *node, *primitive;
    const char *type; /* as a precision is spelled */
    bool has_eight_bits;
} layer_type;

/* Starts as {arena, {allocator}}. */
typedef struct layer_types {
    arena *memory;
    table listed;
    LIST(layer_type) all;
} layer_types;

/* Adds the products of a graph that has been through the passes, but for those whose ONNX node is listed already. */
MUST_USE status layer_types_add(layer_types *to, const node_list *order);
/* A JSON array. */
void layer_types_print(const layer_types *types, text *to);
void layer_types_release(layer_types *types);

/* The same array at the engine's opt shape. It is empty unless the precision is fp8 or int8. */
MUST_USE status layer_types_describe(const runtime *r, text *to);
/* Tells the log why an 8-bit precision reaches fewer layers than it might. */
MUST_USE status layer_types_notice(const runtime *r);
