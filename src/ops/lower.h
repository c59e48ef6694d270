/* Lowers an ONNX model to primitives, for concrete input shapes. */
#pragma once

#include "ir/graph.h"
#include "onnx/model.h"

typedef struct open_axis {
    int axis;      /* -1 for none */
    int64_t slope; /* its size falls by this for each unit of shortfall */
} open_axis;

/* Asks for one graph for many lengths (growth.h). The INPUT after the model's own is then the shortfall, an int64. */
typedef struct lower_growth {
    const int *input_axes; /* for each input: the axis that is short by the shortfall, or -1 */
    int64_t shortfall;     /* at present */
    /* Results. The first starts as high as the caller likes. */
    int64_t shortfall_max;
    open_axis *outputs;
    bool appends; /* something is joined to an open axis, so the model has a cache */
} lower_growth;

/* How lowering learns a value that is not constant but decides a shape or a branch. A function that leaves `out`
 * as it is stops the lowering, which is no failure: the graph is then marked as stopped, and has no outputs. */
typedef struct lower_host {
    /* The values of model input `index`, dense and in host memory. They become part of the plan's key. */
    status (*read_input)(void *user, int index, tensor *out);
    /* Breaks the graph: computes `wanted` into `out` (dense, in host memory, living as long as the graph). Each of the
     * `live` nodes, which the rest of the model may still need, may be replaced with an INPUT that holds its value. */
    status (*resolve)(void *user, graph *g, node *wanted, node **live, size_t live_count, tensor *out);
    void *user;
    lower_growth *growth; /* may be NULL. A model that cannot be lowered so stops */
} lower_host;

/* Fails with one message that lists every operator, type or opset in the model that Ingot lacks. */
MUST_USE status lower_check(const onnx_model *model, const allocator *memory);

/* Sets decides[n] for each model input whose values lowering may pass to `read_input`. */
MUST_USE status lower_find_shape_inputs(const onnx_model *model, const allocator *memory, bool *decides);

/* Sets narrows[n] for each float initializer of the main graph that only convolutions and matrix products read, as
 * weights. Left out are those of products that may stay in fp32, by rule or because `keeps_fp32` (may be NULL) says so.
 */
MUST_USE status lower_find_product_weights(const onnx_model *model, const allocator *memory,
                                           bool (*keeps_fp32)(void *user, const char *origin), void *user,
                                           bool *narrows);

/* What an integer input stands for, as far as its readers show. */
typedef struct integer_use {
    bool is_position;    /* a sine or a cosine is taken of a multiple of it */
    int64_t index_limit; /* the rows of the shortest table that it indexes; 1 if a table's size is unknown, 0 if none */
} integer_use;

/* Fills one for each model input. */
MUST_USE status lower_find_integer_uses(const onnx_model *model, const allocator *memory, integer_use *uses);

/* The value of an initializer or of a tensor attribute. */
node *lower_tensor(graph *g, const onnx_tensor *of);

/* Model input n becomes INPUT node n, with shape `input_shapes[n]`. Fills one root for each model output. */
MUST_USE status lower_model(const onnx_model *model, const shape *input_shapes, const lower_host *host, graph *g,
                            node **outputs);
