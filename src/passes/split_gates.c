/* A gate that multiplies a concatenation of a convolution's result and channels that passed it by, as in MambaOut's
 * block, is applied to each part. The convolution's epilogue then does its share, and a map is left only the rest. */
#include "passes/rewrite.h"

enum { CHANNELS = 1, CHANNELS_MULTIPLE = 8, GATE_DEPTH_MAX = 8 };

/* Whether `n` is elementwise work on slices, which are read from memory anyway. */
static bool is_gate(const node *n, int depth) {
    if (n->fixed || node_is(n, PRIMITIVE_SLICE))
        return true;
    bool matches = node_is(n, PRIMITIVE_ELEMENTWISE) && depth < GATE_DEPTH_MAX;
    for (int i = 0; matches && i < n->input_count; i++)
        matches = is_gate(n->inputs[i], depth + 1);
    return matches;
}

static node *gate_channels(graph *g, node *n, int64_t start, int64_t count) {
    if (n->fixed || !node_is(n, PRIMITIVE_ELEMENTWISE))
        return ir_slice_axis(g, n, CHANNELS, start, count, 1);
    node *inputs[3];
    for (int i = 0; i < n->input_count; i++)
        if (!(inputs[i] = gate_channels(g, n->inputs[i], start, count)))
            return NULL;
    return ir_rebuild(g, n, inputs);
}

/* Whether `n` is a convolution, perhaps with a bias, that has one reader. */
static bool is_convolved(const rewriting *r, const node *n) {
    if (node_applies(n, OP_ADD) && n->inputs[1]->fixed && !rewrite_is_shared(r, n))
        n = n->inputs[0];
    return node_is_unquantized(n, PRIMITIVE_CONV) && !rewrite_is_shared(r, n);
}

static bool joins_convolved_and_passed(const rewriting *r, const node *n) {
    if (!node_is(n, PRIMITIVE_CONCAT) || n->input_count != 2 || n->attributes->concat.axis != CHANNELS ||
        rewrite_is_shared(r, n) || (n->shape.dims[CHANNELS] | n->inputs[0]->shape.dims[CHANNELS]) % CHANNELS_MULTIPLE)
        return false;
    const int passed = node_is(n->inputs[1], PRIMITIVE_SLICE);
    return node_is(n->inputs[passed], PRIMITIVE_SLICE) && is_convolved(r, n->inputs[!passed]);
}

static node *split_gate(rewriting *r, node *n) {
    const node *original = r->original;
    if (!r->options->target.gated_epilogues || !node_applies(n, OP_MUL) || !node_applies(original, OP_MUL) || n->fixed)
        return NULL;
    const int joined = node_is(original->inputs[1], PRIMITIVE_CONCAT);
    const node *concat = original->inputs[joined];
    node *gate = r->facts[original->inputs[!joined]->id].replacement, *parts[2];
    if (!joins_convolved_and_passed(r, concat) || rewrite_is_shared(r, original->inputs[!joined]) || !is_gate(gate, 0))
        return NULL;
    for (int i = 0; i < 2; i++) {
        node *part = r->facts[concat->inputs[i]->id].replacement;
        const int64_t start = i * concat->inputs[0]->shape.dims[CHANNELS];
        parts[i] = ir_binary(r->g, OP_MUL, part, gate_channels(r->g, gate, start, part->shape.dims[CHANNELS]));
    }
    return ir_concat(r->g, parts, 2, CHANNELS);
}

const rewrite_pass split_gates_pass = {.rule = split_gate};
