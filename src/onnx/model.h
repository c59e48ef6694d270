/* An ONNX model in memory. Strings are terminated and never NULL; tensor data points into the mapped files. */
#pragma once

#include "base/memory.h"
#include "base/status.h"
#include "base/tensor.h"

typedef struct onnx_graph onnx_graph;

/* The number of a value's name: equal names have equal symbols, all below the model's `symbol_count`. "" is 0. */
typedef uint32_t onnx_symbol;

typedef struct onnx_tensor {
    const char *name;
    dtype type;   /* as the model declares it; may be one that Ingot lacks */
    dtype stored; /* of `bytes`: `type`, or once an engine has narrowed it a 16-bit float or 8-bit codes */
    int scale_axis, factor_axis; /* of codes: see coded.h. The second is -1 if there are no factors */
    shape shape;
    const void *bytes; /* dense and little-endian, at any alignment */
    int64_t size_bytes;
    onnx_symbol symbol;
    uint32_t number; /* unique in the model, and the same after a split and a join */
    bool external;   /* the bytes lie outside the graph's own file */
    bool sparse;     /* the bytes were spread out from a sparse tensor, and may not be narrowed */
    bool refittable; /* plans should not depend on its values, so that they suit others too */
} onnx_tensor;

/* Numbered as in ONNX. */
typedef enum onnx_attribute_kind {
    ONNX_FLOAT = 1,
    ONNX_INT = 2,
    ONNX_STRING = 3,
    ONNX_TENSOR = 4,
    ONNX_GRAPH = 5,
    ONNX_FLOATS = 6,
    ONNX_INTS = 7,
    ONNX_STRINGS = 8
} onnx_attribute_kind;

/* A single float, int or string is an array of one. */
typedef struct onnx_attribute {
    const char *name;
    const char *reference; /* inside a function: the caller's attribute that this stands for, or "" */
    onnx_attribute_kind kind;
    size_t count;
    const float *floats;
    const int64_t *ints;
    const char **strings;
    onnx_tensor *tensor;
    onnx_graph *graph;
} onnx_attribute;

typedef struct onnx_node {
    const char *name; /* the first output's, where the model gives none */
    const char *op_type, *domain, *overload;
    size_t input_count, output_count, attribute_count;
    const char **inputs, **outputs; /* "" where an optional one is left out */
    onnx_attribute *attributes;
    onnx_symbol *input_symbols, *output_symbols;
    /* Everything that the node reads: its inputs, then what its subgraphs take from the graphs around them. */
    size_t read_count;
    const onnx_symbol *reads;
} onnx_node;

typedef struct onnx_value {
    const char *name;
    onnx_symbol symbol;
    bool is_tensor;
    bool borrowed; /* an input that the engine's options call weights */
    dtype type;
    shape shape; /* -1 for a size that is not fixed; rank -1 if there is no shape */
    const char *dim_names[RANK_MAX];
} onnx_value;

struct onnx_graph {
    const char *name;
    size_t node_count, initializer_count, input_count, output_count;
    onnx_node *nodes;
    onnx_tensor *initializers;
    onnx_value *inputs; /* in the main graph, without those that have an initializer */
    onnx_value *outputs;
    /* The nodes that the outputs need, each after those that it reads. */
    size_t order_count;
    const onnx_node **order;
};

typedef struct onnx_opset {
    const char *domain; /* "" for the default one */
    int64_t version;
} onnx_opset;

typedef struct onnx_property {
    const char *key, *value;
    size_t value_bytes; /* a value may hold zeros */
} onnx_property;

typedef struct onnx_function {
    const char *name, *domain, *overload;
    onnx_graph body;
    size_t opset_count, default_count;
    onnx_opset *opsets;
    onnx_attribute *defaults;
} onnx_function;

typedef struct onnx_model {
    arena arena;
    onnx_graph graph;
    int64_t ir_version;
    const char *producer;
    size_t opset_count, metadata_count, function_count;
    onnx_opset *opsets;
    onnx_property *metadata;
    onnx_function *functions;
    size_t symbol_count;
    const char **symbol_names;
    /* The custom operators that the model's user has given it, borrowed. Later ones win. */
    size_t operator_count;
    const ingot_operator *operators;
    struct onnx_source *source; /* the bytes and mappings behind all this */
} onnx_model;

/* Maps the file and its external data. A foreign file is named for what it is. Errors begin with the path. */
MUST_USE status onnx_model_read(const allocator *memory, const char *path, onnx_model **out);
/* Borrows the bytes. External data is looked for beside `path`, which may be NULL. */
MUST_USE status onnx_model_parse(const allocator *memory, const void *bytes, size_t size_bytes, const char *path,
                                 onnx_model **out);
void onnx_model_destroy(onnx_model *model);
