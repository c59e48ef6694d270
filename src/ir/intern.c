/* Makes each distinct node once, folds the tiny constant ones, and checks what all builders check. */
#include "ir/intern.h"

enum { FOLD_INPUTS_MAX = FOLD_ELEMENTS, DIGEST_WORDS_MAX = 64 };

#define ELEMENTWISE_ATTRIBUTES(id, ...) {.elementwise = {OP_##id}},
static const attributes elementwise_attributes[] = {ELEMENTWISE_TABLE(ELEMENTWISE_ATTRIBUTES)};
static const attributes no_attributes;

static size_t attribute_bytes(const node_form *form) {
    if (!form->attributes || form->identity)
        return 0;
    return form->id == PRIMITIVE_ELEMENTWISE ? sizeof form->attributes->elementwise : sizeof(attributes);
}

static digest form_digest(const node_form *form) {
    uint64_t words[DIGEST_WORDS_MAX];
    size_t count = 0, rank = (size_t)form->shape->rank, size_bytes = attribute_bytes(form);
    words[count++] = form->id | form->type << 8 | rank << 16 | (uint64_t)form->input_count << 32;
    memcpy(&words[count], form->shape->dims, rank * sizeof *words);
    count += rank;
    if (size_bytes) {
        words[count] = 0;
        memcpy(&words[count], form->attributes, size_bytes);
        count += (size_bytes + sizeof *words - 1) / sizeof *words;
    }
    for (int i = form->identity ? -1 : 0; i < form->input_count; i++) {
        if (count + 2 > DIGEST_WORDS_MAX) {
            digest so_far = digest_bytes(words, count * sizeof *words);
            memcpy(words, &so_far, sizeof so_far);
            count = 2;
        }
        memcpy(&words[count], i < 0 ? form->identity : &form->inputs[i]->digest, sizeof(digest));
        count += 2;
    }
    return digest_bytes(words, count * sizeof *words);
}

static const attributes *keep_attributes(graph *g, const node_form *form) {
    if (!form->attributes)
        return &no_attributes;
    if (form->id == PRIMITIVE_ELEMENTWISE)
        return &elementwise_attributes[form->attributes->elementwise.op];
    size_t size_bytes = form->id == PRIMITIVE_CONSTANT ? sizeof form->attributes->constant : sizeof(attributes);
    return arena_copy(&g->arena, form->attributes, size_bytes);
}

static node *add_node(graph *g, const node_form *form, digest key) {
    if (g->node_count == UINT32_MAX)
        return graph_fail(g, INGOT_UNSUPPORTED, "the graph has too many nodes");
    /* The inputs lie next to the members that every walk reads. */
    node **inputs = arena_allocate(&g->arena, 1, (size_t)form->input_count * sizeof(node *) + sizeof(node));
    node *n = inputs ? (node *)(inputs + form->input_count) : NULL;
    if (!n || !(n->attributes = keep_attributes(g, form)) || !table_put(&g->nodes, key, n))
        return graph_out_of_memory(g);
    n->op = primitive_get(form->id);
    n->inputs = inputs;
    n->input_count = form->input_count;
    n->id = g->node_count++;
    n->type = n->storage = n->operand = form->type;
    n->shape.rank = form->shape->rank;
    memcpy(n->shape.dims, form->shape->dims, (size_t)n->shape.rank * sizeof *n->shape.dims);
    n->digest = key;
    n->origin = g->origin;
    n->constant = n->op->reference != NULL;
    n->fixed = n->constant || (form->id == PRIMITIVE_INPUT && n->attributes->input.borrowed) ||
               form->id == PRIMITIVE_QUANTIZE_ROWS || form->id == PRIMITIVE_RESULT;
    for (int i = 0; i < form->input_count; i++) {
        n->inputs[i] = form->inputs[i];
        n->constant &= form->inputs[i]->constant;
        n->fixed &= form->inputs[i]->fixed;
    }
    return n;
}

node *graph_intern_constant(graph *g, dtype type, const shape *of, const void *bytes, digest identity, bool copies) {
    attributes how = {.constant = {bytes}};
    node_form form = {PRIMITIVE_CONSTANT, type, of, .attributes = &how, .identity = &identity};
    digest key = form_digest(&form);
    node *existing = table_get(&g->nodes, key);
    if (existing)
        return existing;
    if (copies && !(how.constant.bytes = arena_copy(&g->arena, bytes, (size_t)(shape_elements(of) * dtype_size(type)))))
        return graph_out_of_memory(g);
    return add_node(g, &form, key);
}

static bool is_tiny_constant(node *n) {
    return node_is(node_unbroadcast(n), PRIMITIVE_CONSTANT) && node_elements(n) <= FOLD_ELEMENTS;
}

static bool folds(const node_form *form) {
    if (!primitive_get(form->id)->reference || form->id == PRIMITIVE_BROADCAST || form->input_count > FOLD_INPUTS_MAX)
        return false;
    for (int i = 0; i < form->input_count; i++)
        if (!is_tiny_constant(form->inputs[i]))
            return false;
    return shape_elements(form->shape) <= FOLD_ELEMENTS;
}

static tensor tiny_tensor(node *n) {
    const node *source = node_unbroadcast(n);
    tensor values = tensor_dense(n->type, &source->shape, source->attributes->constant.bytes);
    for (int axis = 0; axis < n->shape.rank; axis++)
        if (source->shape.dims[axis] == 1)
            values.strides[axis] = 0;
    values.shape = n->shape;
    return values;
}

static node *fold(graph *g, const node_form *form) {
    tensor inputs[FOLD_INPUTS_MAX];
    for (int i = 0; i < form->input_count; i++)
        inputs[i] = tiny_tensor(form->inputs[i]);
    int64_t bytes[FOLD_ELEMENTS];
    tensor result = tensor_dense(form->type, form->shape, bytes);
    status failure =
        primitive_get(form->id)->reference(form->attributes, inputs, form->input_count, &result, g->arena.allocator);
    return failure ? graph_fail_with(g, failure) : ir_constant(g, form->type, *form->shape, bytes);
}

node *graph_intern(graph *g, const node_form *form) {
    if (graph_is_halted(g) || !graph_check_shape(g, form->shape))
        return NULL;
    if (!shape_elements(form->shape))
        return ir_constant(g, form->type, *form->shape, "");
    if (folds(form))
        return fold(g, form);
    digest key = form_digest(form);
    node *existing = table_get(&g->nodes, key);
    return existing ? existing : add_node(g, form, key);
}

node *graph_intern_checked(graph *g, const node_form *form) {
    for (int i = 0; i < form->input_count; i++)
        if (!form->inputs[i])
            return NULL;
    return graph_intern(g, form);
}

node *graph_intern_unary(graph *g, primitive_id id, node *x, const shape *of, const attributes *how) {
    return x ? graph_intern(g, &(node_form){id, x->type, of, &x, 1, how}) : NULL;
}

bool graph_check_shape(graph *g, const shape *of) {
    if (of->rank < 0 || of->rank > RANK_MAX)
        return graph_fail(g, INGOT_UNSUPPORTED, "a tensor would have %d axes, and the limit is %d", of->rank, RANK_MAX);
    return shape_valid(of) ||
           graph_invalid(g, "shape %s has a negative size or over 2^48 elements", shape_format(of).text);
}

bool graph_check_axis(graph *g, const node *x, int axis) {
    return (axis >= 0 && axis < x->shape.rank) ||
           graph_invalid(g, "shape %s has no axis %d", shape_format(&x->shape).text, axis);
}

bool graph_check_same_type(graph *g, const node *a, const node *b) {
    const char *cause = dtype_is_float(a->type) && dtype_is_float(b->type)
                            ? "a converter to half precision has probably left out a Cast. Build from the fp32 model "
                              "with --precision fp16 or bf16, which needs no converter"
                            : "insert a Cast before one of them, or export the model again";
    return a->type == b->type || graph_invalid(g, "operands have different types, %s and %s, which ONNX forbids; %s",
                                               ingot_dtype_name(a->type), ingot_dtype_name(b->type), cause);
}

bool graph_check_float(graph *g, const node *x, const char *operation) {
    return dtype_is_float(x->type) ||
           graph_invalid(g, "%s needs a float type, not %s", operation, ingot_dtype_name(x->type));
}

bool graph_join_shapes(graph *g, shape *common, const shape *other) {
    const shape *shorter = common->rank < other->rank ? common : other;
    shape joined = shorter == common ? *other : *common;
    for (int axis = 0; axis < shorter->rank; axis++) {
        int64_t size = shorter->dims[axis], *into = &joined.dims[axis + joined.rank - shorter->rank];
        if (*into == 1)
            *into = size;
        else if (size != 1 && size != *into)
            return graph_invalid(g, "shapes %s and %s do not broadcast", shape_format(common).text,
                                 shape_format(other).text);
    }
    *common = joined;
    return graph_check_shape(g, common);
}
