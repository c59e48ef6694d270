/* Builders that take any operands: host code, and a copy of another node. */
#include "ir/call.h"
#include "ir/intern.h"

node *ir_host(graph *g, const host_attributes *how, node *const *inputs, int count, dtype type, shape of) {
    attributes kept;
    attributes_clear(&kept)->host = *how;
    digest identity = digest_add_bytes(digest_string(how->name), how->integers, sizeof how->integers);
    identity = digest_add_bytes(identity, how->floats, sizeof how->floats);
    return graph_intern_checked(g, &(node_form){PRIMITIVE_HOST, type, &of, inputs, count, &kept, &identity});
}

static node *rebuild_elementwise(graph *g, const node *like, node *const *inputs) {
    elementwise_op op = like->attributes->elementwise.op;
    if (op == OP_CAST)
        return ir_cast(g, inputs[0], like->type);
    if (op == OP_QUANTIZE)
        return ir_quantize(g, inputs[0], inputs[1], inputs[2], like->type);
    if (op == OP_DEQUANTIZE)
        return ir_dequantize(g, inputs[0], inputs[1], inputs[2]);
    if (op == OP_SATURATE)
        return ir_saturate(g, inputs[0], like->type);
    if (op == OP_SCALE)
        return ir_scale(g, inputs[0], inputs[1], like->type);
    if (op == OP_BIT_FIELD)
        return ir_bit_field(g, inputs[0], inputs[1], like->type);
    if (op == OP_WHERE)
        return ir_where(g, inputs[0], inputs[1], inputs[2]);
    return like->input_count == 1 ? ir_unary(g, op, inputs[0]) : ir_binary(g, op, inputs[0], inputs[1]);
}

static node *rebuild_pad(graph *g, const node *like, node *const *inputs) {
    const int64_t *before = like->attributes->pad.before;
    int64_t after[RANK_MAX] = {0};
    for (int axis = 0; axis < like->shape.rank; axis++)
        after[axis] = like->shape.dims[axis] - like->inputs[0]->shape.dims[axis] - before[axis];
    return ir_pad(g, inputs[0], inputs[1], before, after);
}

static node *rebuild_dense(graph *g, const node *like, node *const *inputs) {
    const digest *identity = like->op->traits & PRIMITIVE_IS_CALL ? &like->attributes->callee->identity : NULL;
    return graph_intern_checked(
        g, &(node_form){like->op->id, like->type, &like->shape, inputs, like->input_count, like->attributes, identity});
}

node *ir_rebuild(graph *g, const node *like, node *const *inputs) {
    if (graph_is_halted(g) || !like)
        return NULL;
    const attributes *how = like->attributes;
    switch (like->op->id) {
    case PRIMITIVE_ELEMENTWISE: return rebuild_elementwise(g, like, inputs);
    case PRIMITIVE_RESHAPE: return ir_reshape(g, inputs[0], like->shape);
    case PRIMITIVE_TRANSPOSE: return ir_transpose(g, inputs[0], how->transpose.permutation);
    case PRIMITIVE_SLICE: return ir_slice(g, inputs[0], how->slice.start, how->slice.step, like->shape);
    case PRIMITIVE_BROADCAST: return ir_broadcast(g, inputs[0], like->shape);
    case PRIMITIVE_WINDOW: return graph_intern_unary(g, PRIMITIVE_WINDOW, inputs[0], &like->shape, how);
    case PRIMITIVE_PAD: return rebuild_pad(g, like, inputs);
    case PRIMITIVE_CONCAT: return ir_concat(g, inputs, like->input_count, how->concat.axis);
    case PRIMITIVE_GATHER: return ir_gather(g, inputs[0], inputs[1], how->gather.axis);
    case PRIMITIVE_SCATTER: return ir_scatter(g, inputs[0], inputs[1], inputs[2], how->scatter.axis, how->scatter.kind);
    case PRIMITIVE_REDUCE: return ir_reduce(g, inputs[0], how->reduce.axes, how->reduce.kind);
    case PRIMITIVE_NORM: return ir_norm_with(g, inputs[0], &how->norm);
    case PRIMITIVE_SOFTMAX: return ir_softmax(g, inputs[0], how->softmax.axes, how->softmax.logarithm);
    case PRIMITIVE_QUANTIZE_ROWS: return ir_quantize_rows(g, inputs[0], like->type);
    case PRIMITIVE_SCAN: return ir_scan(g, inputs[0], how->scan.axis, how->scan.kind);
    case PRIMITIVE_SORT:
        return ir_top(g, inputs[0], how->sort.axis, how->sort.descending, like->shape.dims[how->sort.axis]);
    case PRIMITIVE_CONV:
        return node_is_quantized_product(like) ? ir_quantized_conv(g, inputs, &how->conv, like->type)
                                               : ir_conv(g, inputs[0], inputs[1], &how->conv);
    case PRIMITIVE_MATMUL:
        return node_is_quantized_product(like) ? ir_quantized_matmul(g, inputs, like->type)
                                               : ir_matmul(g, inputs[0], inputs[1]);
    case PRIMITIVE_PACKED_MATMUL: return ir_packed_matmul(g, inputs, &how->packed);
    case PRIMITIVE_ATTENTION: return ir_masked_attention(g, inputs, like->input_count, &how->attention);
    case PRIMITIVE_HOST: return ir_host(g, &how->host, inputs, like->input_count, like->type, like->shape);
    default:
        return like->op->traits & PRIMITIVE_IS_DENSE ? rebuild_dense(g, like, inputs)
                                                     : table_get(&g->nodes, like->digest);
    }
}
