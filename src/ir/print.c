#include "ir/print.h"

#include <inttypes.h>

static const char *const reduce_names[] = {"sum", "mean", "product", "max", "min", "argmax", "argmin", "replace"};

static void print_numbers(text *to, const char *name, const int64_t *numbers, int count) {
    text_print(to, " %s=", name);
    for (int i = 0; i < count; i++)
        text_print(to, "%s%" PRId64, i ? "," : "", numbers[i]);
}

static void print_axes(text *to, axis_set set) {
    int64_t axes[RANK_MAX];
    int count = 0;
    for (int axis = 0; axis < RANK_MAX; axis++)
        if (set >> axis & 1)
            axes[count++] = axis;
    print_numbers(to, "axes", axes, count);
}

static void print_conv(text *to, const conv_attributes *how, int rank) {
    print_numbers(to, "strides", how->strides, rank);
    print_numbers(to, "dilations", how->dilations, rank);
    print_numbers(to, "before", how->pads_before, rank);
    print_numbers(to, "after", how->pads_after, rank);
    print_numbers(to, "groups", &how->groups, 1);
}

static void print_attributes(text *to, const node *n) {
    const attributes *how = n->attributes;
    int rank = n->shape.rank;
    if (n->op->traits & PRIMITIVE_IS_ROW)
        print_axes(to, primitive_row_axes(n->op->id, how));
    switch (n->op->id) {
    case PRIMITIVE_RESULT:
    case PRIMITIVE_INPUT: text_print(to, " %d%s", how->input.index, how->input.borrowed ? " borrowed" : ""); break;
    case PRIMITIVE_TRANSPOSE:
        for (int axis = 0; axis < rank; axis++)
            text_print(to, "%s%d", axis ? "," : " ", how->transpose.permutation[axis]);
        break;
    case PRIMITIVE_SLICE:
        print_numbers(to, "start", how->slice.start, rank);
        print_numbers(to, "step", how->slice.step, rank);
        break;
    case PRIMITIVE_WINDOW:
        text_print(to, " axis=%d step=%" PRId64 " dilation=%" PRId64, how->window.axis, how->window.step,
                   how->window.dilation);
        break;
    case PRIMITIVE_PAD: print_numbers(to, "before", how->pad.before, rank); break;
    case PRIMITIVE_CONCAT:
    case PRIMITIVE_GATHER: text_print(to, " axis=%d", how->concat.axis); break;
    case PRIMITIVE_SCATTER:
    case PRIMITIVE_SCAN: text_print(to, " axis=%d %s", how->scan.axis, reduce_names[how->scan.kind]); break;
    case PRIMITIVE_REDUCE: text_print(to, " %s", reduce_names[how->reduce.kind]); break;
    case PRIMITIVE_NORM:
        text_print(to, " epsilon=%g%s%s", how->norm.epsilon, how->norm.centred ? " centred" : "",
                   how->norm.clamped ? " clamped" : "");
        break;
    case PRIMITIVE_SOFTMAX: text_print(to, "%s", how->softmax.logarithm ? " logarithm" : ""); break;
    case PRIMITIVE_SORT: text_print(to, " axis=%d%s", how->sort.axis, how->sort.descending ? " descending" : ""); break;
    case PRIMITIVE_CONV: print_conv(to, &how->conv, rank - 2); break;
    case PRIMITIVE_ATTENTION:
        text_print(to, " scale=%g%s", how->attention.scale, how->attention.zero_masked ? " zero_masked" : "");
        text_print(to, "%s", how->attention.mask_replaces ? " mask_replaces" : "");
        if (how->attention.causal)
            print_numbers(to, "causal", &how->attention.causal_offset, 1);
        break;
    case PRIMITIVE_HOST: text_print(to, " %s", how->host.name); break;
    default: break;
    }
}

static void print_operands(text *to, node *const *operands, size_t count, const uint32_t *numbers) {
    for (size_t i = 0; i < count; i++) {
        scalar value;
        text_print(to, "%s", i ? ", " : "(");
        if (node_uniform(operands[i], &value))
            text_print(to, "%g", scalar_cast(value, operands[i]->type, INGOT_FLOAT64).f);
        else
            text_print(to, "%%%" PRIu32, numbers[operands[i]->id]);
    }
    text_print(to, "%s", count ? ")" : "");
}

static void print_node(text *to, const node *n, const uint32_t *numbers) {
    bool applies = node_is(n, PRIMITIVE_ELEMENTWISE);
    text_print(to, "%%%" PRIu32 " = %s", numbers[n->id],
               applies ? elementwise_rows[n->attributes->elementwise.op].name : n->op->name);
    print_operands(to, n->inputs, (size_t)n->input_count, numbers);
    print_attributes(to, n);
    text_print(to, " %s %s", ingot_dtype_name(n->type), shape_format(&n->shape).text);
    if (n->op->traits & PRIMITIVE_IS_PRODUCT && n->operand != n->type)
        text_print(to, " from %s", ingot_dtype_name(n->operand));
    if (n->storage != n->type)
        text_print(to, " in %s", ingot_dtype_name(n->storage));
    text_print(to, "\n");
}

static status print_all(const graph *g, node *const *roots, size_t root_count, text *to, arena *scratch) {
    node_list order;
    TRY(graph_order(g, roots, root_count, scratch, &order));
    uint32_t *numbers = ARENA_NEW(scratch, uint32_t, g->node_count), count = 0;
    TRY_ALLOC(numbers);
    for (size_t i = 0; i < order.count; i++) {
        scalar value;
        if (node_uniform(order.items[i], &value))
            continue;
        numbers[order.items[i]->id] = count++;
        print_node(to, order.items[i], numbers);
    }
    text_print(to, "return");
    print_operands(to, roots, root_count, numbers);
    text_print(to, "\n");
    return text_status(to);
}

status graph_print(const graph *g, node *const *roots, size_t root_count, text *to) {
    arena scratch = {.allocator = g->arena.allocator};
    status failure = print_all(g, roots, root_count, to, &scratch);
    arena_release(&scratch);
    return failure;
}
