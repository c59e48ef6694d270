/* The walk down to every tensor in a model's bytes, which the reader has already found well formed. */
#include "onnx/rewrite.h"

#include <inttypes.h>
#include <stdio.h>

#include "onnx/coded.h"
#include "onnx/reader.h"

typedef enum message { OTHER, MODEL, TRAINING, FUNCTION, GRAPH, NODE, ATTRIBUTE, SPARSE, TENSOR } message;

/* The fields through which a tensor can be reached. */
static const struct nesting {
    message outer;
    uint32_t tag;
    message inner;
} nestings[] = {
    {GRAPH, GRAPH_NODE, NODE},
    {NODE, NODE_ATTRIBUTE, ATTRIBUTE},
    {GRAPH, GRAPH_INITIALIZER, TENSOR},
    {GRAPH, GRAPH_SPARSE_INITIALIZER, SPARSE},
    {ATTRIBUTE, ATTRIBUTE_TENSOR, TENSOR},
    {ATTRIBUTE, ATTRIBUTE_TENSORS, TENSOR},
    {ATTRIBUTE, ATTRIBUTE_GRAPH, GRAPH},
    {ATTRIBUTE, ATTRIBUTE_GRAPHS, GRAPH},
    {ATTRIBUTE, ATTRIBUTE_SPARSE_TENSOR, SPARSE},
    {ATTRIBUTE, ATTRIBUTE_SPARSE_TENSORS, SPARSE},
    {SPARSE, SPARSE_VALUES, TENSOR},
    {SPARSE, SPARSE_INDICES, TENSOR},
    {MODEL, MODEL_GRAPH, GRAPH},
    {MODEL, MODEL_TRAINING, TRAINING},
    {MODEL, MODEL_FUNCTION, FUNCTION},
    {TRAINING, TRAINING_INITIALIZATION, GRAPH},
    {TRAINING, TRAINING_ALGORITHM, GRAPH},
    {FUNCTION, FUNCTION_NODE, NODE},
    {FUNCTION, FUNCTION_DEFAULT, ATTRIBUTE},
};

typedef struct rewriter {
    const onnx_model *model;
    const rewrite_options *options;
    rope *out;
    size_t changes;
} rewriter;

static message inner_message(message outer, uint32_t tag) {
    for (size_t i = 0; i < COUNT_OF(nestings); i++)
        if (nestings[i].outer == outer && nestings[i].tag == tag)
            return nestings[i].inner;
    return OTHER;
}

static void add_external(rope *to, const char *key, const char *value) {
    rope_mark mark = rope_open(to);
    rope_add_string(to, PROPERTY_KEY, key);
    rope_add_string(to, PROPERTY_VALUE, value);
    rope_close(to, mark, TENSOR_EXTERNAL);
}

static void add_external_number(rope *to, const char *key, int64_t value) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, value);
    add_external(to, key, digits);
}

static bool holds_data(uint32_t tag) {
    static const uint32_t data_tags[] = {TENSOR_FLOATS,  TENSOR_INT32S,  TENSOR_INT64S,   TENSOR_RAW,
                                         TENSOR_DOUBLES, TENSOR_UINT64S, TENSOR_EXTERNAL, TENSOR_LOCATION};
    for (size_t i = 0; i < COUNT_OF(data_tags); i++)
        if (tag >> 3 == data_tags[i] >> 3)
            return true;
    return false;
}

static status rewrite_tensor(rewriter *w, span bytes) {
    const onnx_tensor *found = table_get(&w->model->source->tensors, tensor_key(bytes));
    placement place = {PLACE_UNCHANGED};
    if (found)
        TRY(w->options->place(w->options->user, found, &place));
    if (!found || place.kind == PLACE_UNCHANGED)
        return NULL;
    w->changes++;
    for (wire_field field; wire_read(&bytes, &field) == WIRE_FIELD;)
        if (!holds_data(field.tag))
            rope_add(w->out, field.whole);
    if (place.kind == PLACE_INLINE) {
        rope_add_bytes(w->out, TENSOR_RAW, (span){found->bytes, (size_t)found->size_bytes});
        return NULL;
    }
    add_external(w->out, "location", w->options->location);
    add_external_number(w->out, "offset", place.offset_bytes);
    add_external_number(w->out, "length", found->size_bytes);
    if (found->stored != found->type)
        add_external_number(w->out, "stored", found->stored);
    if (onnx_tensor_is_coded(found))
        add_external_number(w->out, "scale_axis", found->scale_axis);
    if (onnx_tensor_is_coded(found) && found->factor_axis >= 0)
        add_external_number(w->out, "factor_axis", found->factor_axis);
    rope_add_varint(w->out, TENSOR_LOCATION, LOCATION_EXTERNAL);
    return NULL;
}

/* Runs of fields in which nothing changed are added as one piece. */
static status rewrite_message(rewriter *w, message kind, span bytes) {
    if (kind == TENSOR)
        return rewrite_tensor(w, bytes);
    span kept = {bytes.bytes, 0};
    for (wire_field field; wire_read(&bytes, &field) == WIRE_FIELD;) {
        message inner = inner_message(kind, field.tag);
        bool dropped = kind == MODEL && field.tag == MODEL_METADATA && w->options->metadata;
        if (inner == OTHER && !dropped) {
            kept.size += field.whole.size;
            continue;
        }
        size_t changes = w->changes;
        rope_mark before = {w->out->pieces.count, w->out->size};
        rope_add(w->out, kept);
        if (!dropped) {
            rope_mark mark = rope_open(w->out);
            TRY(rewrite_message(w, inner, field.content));
            if (w->changes == changes) {
                rope_discard(w->out, before);
                kept.size += field.whole.size;
                continue;
            }
            rope_close(w->out, mark, field.tag);
        }
        kept = (span){bytes.bytes, 0};
    }
    rope_add(w->out, kept);
    return NULL;
}

status onnx_model_rewrite(const onnx_model *model, const rewrite_options *options, rope *out) {
    rewriter w = {model, options, out};
    TRY(rewrite_message(&w, MODEL, model->source->bytes));
    for (size_t i = 0; i < options->metadata_count; i++) {
        const onnx_property *entry = &options->metadata[i];
        rope_mark mark = rope_open(out);
        rope_add_string(out, PROPERTY_KEY, entry->key);
        rope_add_bytes(out, PROPERTY_VALUE, (span){(const uint8_t *)entry->value, entry->value_bytes});
        rope_close(out, mark, MODEL_METADATA);
    }
    return out->failed ? status_out_of_memory() : NULL;
}
