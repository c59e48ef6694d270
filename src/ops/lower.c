/* The lowering driver: walks each graph in its order, and calls each node's operator or inlines its function.
 *
 * One array holds the value of every symbol. A subgraph or function overwrites the entries of its own names, and puts
 * the old ones back when it ends, so a look-up is one index at any depth.
 */
#include "ir/intern.h"
#include "onnx/coded.h"
#include "onnx/limits.h"
#include "ops/growth.h"
#include "ops/rolled_loop.h"
#include "ops/state.h"

/* The fp32 vector of a coded tensor that runs along this axis. */
static node *lower_scales(graph *g, const onnx_tensor *of, int axis, int64_t offset_bytes, digest identity) {
    shape along = of->shape;
    for (int i = 0; i < along.rank; i++)
        along.dims[i] = i == axis ? along.dims[i] : 1;
    return ir_weights(g, INGOT_FLOAT32, along, (const char *)of->bytes + offset_bytes,
                      digest_add(identity, offset_bytes));
}

static node *lower_codes(graph *g, const onnx_tensor *of, digest identity) {
    const coded_layout layout = onnx_coded_layout(of);
    node *values = ir_cast(g, ir_weights(g, of->stored, of->shape, of->bytes, identity), INGOT_FLOAT32);
    values = ir_binary(g, OP_MUL, values, lower_scales(g, of, of->scale_axis, layout.scales, identity));
    if (of->factor_axis >= 0)
        values = ir_binary(g, OP_MUL, values, lower_scales(g, of, of->factor_axis, layout.factors, identity));
    return ir_cast(g, values, of->type);
}

node *lower_tensor(graph *g, const onnx_tensor *of) {
    if (!dtype_size(of->stored))
        return graph_fail(g, INGOT_UNSUPPORTED, "tensor '%s' has a type that Ingot lacks", of->name);
    digest identity = digest_add(digest_add(digest_string("initializer"), of->number), of->stored);
    if (onnx_tensor_is_coded(of))
        return lower_codes(g, of, identity);
    /* Small weights are otherwise known by their values, and a bias of zeros would vanish from its kernel. */
    if (of->refittable && dtype_is_float(of->type) && shape_elements(&of->shape) > 1)
        return ir_cast(g, graph_intern_constant(g, of->stored, &of->shape, of->bytes, identity, false), of->type);
    if (dtype_is_packed(of->stored)) {
        node *all = ir_unpack(g, ir_weights(g, INGOT_UINT8, SHAPE(of->size_bytes), of->bytes, identity), of->stored);
        return ir_reshape(g, ir_slice_axis(g, all, 0, 0, shape_elements(&of->shape), 1), of->shape);
    }
    return ir_cast(g, ir_weights(g, of->stored, of->shape, of->bytes, identity), of->type);
}

static void bind(lower_state *s, onnx_symbol symbol, value to) {
    if (!symbol)
        return;
    if (s->depth > 1 && !LIST_PUSH(&s->scratch, &s->bindings, (binding){symbol, s->values[symbol]}))
        lower_record(s->g, status_out_of_memory());
    s->values[symbol] = to;
}

bool lower_count_steps(lower_state *s, size_t steps) {
    s->steps += steps;
    if (s->steps > LIMIT_LOWERED_NODES || s->g->node_count > LIMIT_LOWERED_NODES)
        graph_fail(s->g, INGOT_UNSUPPORTED,
                   "with loops unrolled and functions inlined, the model is over the limit of %d nodes",
                   LIMIT_LOWERED_NODES);
    return !graph_is_halted(s->g);
}

static void inline_function(lowering *l, const onnx_function *function) {
    lower_state *s = l->state;
    const onnx_graph *body = &function->body;
    if ((size_t)l->input_count > body->input_count || (size_t)l->output_count > body->output_count) {
        op_invalid(l, "the function takes %zu inputs and gives %zu outputs", body->input_count, body->output_count);
        return;
    }
    call this_call = {function, l->node, s->call};
    s->call = &this_call;
    if ((l->results = OP_NEW(l, value, body->output_count)))
        lower_graph(s, body, l->operands, (size_t)l->input_count, l->results);
    s->call = this_call.outer;
}

/* Whether the node needs no more of its sequences than their ends. */
static bool only_appends(const lowering *l) {
    static const char *const carriers[] = {"Identity", "Loop", NULL};
    return name_is_among(l->node->op_type, carriers) ||
           (!strcmp(l->node->op_type, "SequenceInsert") && !op_input(l, 2));
}

static bool check_operands(lowering *l, const operator_row *row) {
    for (int i = 0; i < l->input_count; i++)
        if (l->operands[i].sequence && l->operands[i].sequence->tail_of && !only_appends(l))
            return loop_abandon(l);
    for (int i = 0; i < l->input_count && !row->handles_lists; i++)
        if (l->operands[i].sequence)
            return op_invalid(l, "input '%s' is a sequence, not a tensor", l->node->inputs[i]);
    for (int i = 0; i < row->required_inputs; i++)
        if (!op_input(l, i) && !op_operand(l, i).sequence)
            return op_invalid(l, "input %d is missing", i);
    return true;
}

static bool check_all_is_known(lowering *l, const operator_row *row) {
    for (size_t i = 0; i < l->node->attribute_count; i++)
        if (!name_is_word_of(row->attributes, l->node->attributes[i].name))
            return op_unsupported(l, "attribute '%s' is not one that Ingot knows; export the model without it",
                                  l->node->attributes[i].name);
    for (int i = row->known_inputs; i < l->input_count; i++)
        if (l->inputs[i])
            return op_unsupported(l, "input %d, '%s', is not one that Ingot takes; export the model without it", i,
                                  l->node->inputs[i]);
    return true;
}

static void apply_row(lowering *l, const operator_row *row) {
    lower_state *s = l->state;
    l->variant = row->variant;
    l->opset = registry_opset(s->model, s->call ? s->call->function : NULL, l->node->domain);
    if (!check_operands(l, row) || (row->attributes && !check_all_is_known(l, row)))
        return;
    node *first = s->growth ? growth_lower(l, row) : row->lower(l);
    if (row->handles_lists)
        return;
    l->outputs[0] = first;
    for (int i = 0; i < l->output_count && op_ok(l); i++) {
        if (!l->outputs[i] && op_wants_output(l, i))
            op_unsupported(l, "output '%s' is not one that Ingot computes", l->node->outputs[i]);
        l->results[i].tensor = lower_refresh(s, l->outputs[i]);
    }
}

static void lower_node(lower_state *s, const onnx_node *n) {
    lowering l = {s->g, n, .input_count = (int)n->input_count, .output_count = (int)n->output_count, .state = s};
    /* Wide nodes count for more, so that the limit bounds memory too. */
    if (!lower_count_steps(s, 1 + (n->input_count + n->output_count) / 8))
        return;
    l.inputs = OP_NEW(&l, node *, n->input_count + n->output_count);
    if (!(l.operands = OP_NEW(&l, value, n->input_count + n->output_count)))
        return;
    l.outputs = l.inputs + n->input_count;
    l.results = l.operands + n->input_count;
    for (size_t i = 0; i < n->input_count; i++) {
        l.operands[i] = s->values[n->input_symbols[i]];
        l.inputs[i] = l.operands[i].tensor;
    }
    held_values operands = {l.operands, n->input_count, s->held};
    s->held = &operands;
    table_release(&s->replaced);
    const operator_row *row = registry_row(&s->operators, n);
    const onnx_function *function = row ? NULL : registry_function(&s->operators, n);
    if (row)
        apply_row(&l, row);
    else if (function)
        inline_function(&l, function);
    else
        op_unsupported(&l, "Ingot lacks this operator");
    s->held = operands.outer;
    for (size_t i = 0; i < n->output_count && op_ok(&l); i++)
        bind(s, n->output_symbols[i], l.results[i]);
}

static void bind_initializers(lower_state *s, const onnx_graph *source) {
    for (const onnx_tensor *t = source->initializers; t < source->initializers + source->initializer_count; t++) {
        if (!s->call)
            s->g->origin = t->name;
        /* lower_check has refused any tensor of an unknown type that a live node reads. */
        bind(s, t->symbol, (value){dtype_size(t->type) ? lower_tensor(s->g, t) : NULL});
    }
}

static void lower_nodes(lower_state *s, scope *here) {
    for (; here->position < here->graph->order_count && !graph_is_halted(s->g); here->position++) {
        const onnx_node *n = here->graph->order[here->position];
        /* The names inside a function are the same in every call, so its nodes go by their caller's. */
        if (!s->call)
            s->g->origin = n->name;
        lower_node(s, n);
        s->g->failure = status_annotate(s->g->failure, "node '%s' (%s)", n->name, n->op_type);
    }
}

bool lower_graph(lower_state *s, const onnx_graph *source, const value *inputs, size_t input_count, value *outputs) {
    if (s->depth == LIMIT_NESTING) {
        return graph_fail(s->g, INGOT_UNSUPPORTED, "functions and subgraphs nest deeper than the limit of %d",
                          LIMIT_NESTING);
    }
    if (!lower_count_steps(s, 1 + (source->initializer_count + source->input_count + source->output_count) / 8))
        return false;
    scope here = {source, 0, s->scope};
    const char *origin = s->g->origin;
    size_t binding_count = s->bindings.count;
    s->scope = &here;
    s->depth++;
    for (size_t i = 0; i < source->input_count; i++)
        bind(s, source->inputs[i].symbol, i < input_count ? inputs[i] : (value){0});
    bind_initializers(s, source);
    lower_nodes(s, &here);
    for (size_t i = 0; i < source->output_count; i++)
        outputs[i] = s->values[source->outputs[i].symbol];
    while (s->bindings.count > binding_count) {
        const binding *last = &s->bindings.items[--s->bindings.count];
        s->values[last->symbol] = last->hidden;
    }
    s->depth--;
    s->scope = here.outer;
    s->g->origin = origin;
    return !graph_is_halted(s->g);
}

static status take_output(const onnx_value *declared, value result, node **out) {
    if (!result.tensor)
        return status_make(INGOT_UNSUPPORTED, "output '%s' is not a tensor", declared->name);
    if (declared->type != result.tensor->type)
        return status_make(INGOT_INVALID_FILE, "output '%s' is declared as %s, but the graph computes %s",
                           declared->name, ingot_dtype_name(declared->type), ingot_dtype_name(result.tensor->type));
    *out = result.tensor;
    return NULL;
}

static status lower_main_graph(lower_state *s, const shape *input_shapes, node **roots) {
    const onnx_graph *source = &s->model->graph;
    TRY(registry_init(&s->operators, s->model, s->scratch.allocator));
    value *inputs = ARENA_NEW(&s->scratch, value, source->input_count);
    value *outputs = ARENA_NEW(&s->scratch, value, source->output_count);
    s->values = ARENA_NEW(&s->scratch, value, s->model->symbol_count);
    TRY_ALLOC(inputs && outputs && s->values);
    for (size_t i = 0; i < source->input_count; i++) {
        s->g->origin = source->inputs[i].name;
        inputs[i].tensor = (source->inputs[i].borrowed ? ir_borrowed_weights : ir_input)(
            s->g, (int)i, source->inputs[i].type, input_shapes[i]);
        if (s->growth)
            growth_open_input(s, i, &inputs[i]);
        TRY_IN(graph_take_status(s->g), "input '%s'", source->inputs[i].name);
    }
    lower_graph(s, source, inputs, source->input_count, outputs);
    for (size_t i = 0; s->growth && i < source->output_count; i++)
        growth_pack_output(s, i, &outputs[i]);
    TRY(graph_take_status(s->g));
    for (size_t i = 0; i < source->output_count && !s->g->stopped; i++)
        TRY(take_output(&source->outputs[i], outputs[i], &roots[i]));
    return NULL;
}

status lower_model(const onnx_model *model, const shape *input_shapes, const lower_host *host, graph *g,
                   node **outputs) {
    const allocator *memory = g->arena.allocator;
    lower_state s = {
        model, host, g, {memory}, .known = {memory}, .replaced = {memory}, .growth = host ? host->growth : NULL};
    status failure = lower_main_graph(&s, input_shapes, outputs);
    registry_release(&s.operators);
    table_release(&s.known);
    table_release(&s.replaced);
    arena_release(&s.scratch);
    return failure;
}
