#include "runtime/nonfinite.h"

bool nonfinite_is_watched(const ingot_options *options, const onnx_model *model) {
    const onnx_graph *g = &model->graph;
    bool found = options->precision == PRECISION_FP16 || options->precision == PRECISION_BF16 || options->eight_bits;
    for (size_t i = 0; i < g->initializer_count; i++)
        found |= dtype_is_half(g->initializers[i].type);
    for (size_t i = 0; i < g->input_count; i++)
        found |= dtype_is_half(g->inputs[i].type);
    for (size_t i = 0; i < g->output_count; i++)
        found |= dtype_is_half(g->outputs[i].type);
    return found;
}

static void warn_once(runtime *r, size_t output, bool or_later) {
    if (!atomic_exchange(&r->warned_nonfinite[output], true))
        report(&r->options->reporter, INGOT_LOG_WARNING,
               "output '%s'%s holds NaN or infinity; if the model should give none, a value has overflowed 16 bits, "
               "and `ingot verify` on these inputs names the node",
               r->signature.ports[r->signature.input_count + output].name, or_later ? ", or a later one," : "");
}

void nonfinite_poll(const ingot_context *c) {
    size_t count = c->runtime->signature.output_count;
    if (!c->runtime->warned_nonfinite || !c->backend->queue_saw_nonfinite)
        return;
    for (size_t i = 0; i < count && i < WATCHED_OUTPUTS_MAX; i++)
        if (c->backend->queue_saw_nonfinite(c->queue, (int)i))
            warn_once(c->runtime, i, i + 1 == WATCHED_OUTPUTS_MAX && i + 1 < count);
}

/* Adding its lowest bit to an exponent that is all ones carries into the sign. The loop has no branch,
 * so that it runs at the speed of memory. */
static bool holds_nonfinite(dtype type, const char *bytes, size_t size_bytes) {
    typedef uint64_t words __attribute__((vector_size(32)));
    uint64_t exponents = type == INGOT_FLOAT16    ? 0x7c007c007c007c00
                         : type == INGOT_BFLOAT16 ? 0x7f807f807f807f80
                         : type == INGOT_FLOAT32  ? 0x7f8000007f800000
                                                  : 0x7ff0000000000000;
    uint64_t lowest = exponents & ~(exponents << 1), signs = exponents + lowest;
    words block, carried = {0};
    size_t done = 0;
    for (; done + sizeof block <= size_bytes; done += sizeof block) {
        memcpy(&block, bytes + done, sizeof block);
        carried |= (block & exponents) + lowest;
    }
    block = (words){0};
    memcpy(&block, bytes + done, size_bytes - done);
    carried |= (block & exponents) + lowest;
    return (carried[0] | carried[1] | carried[2] | carried[3]) & signs;
}

void nonfinite_scan(const ingot_context *c, size_t output, const void *values, int64_t count) {
    runtime *r = c->runtime;
    dtype type = r->signature.ports[r->signature.input_count + output].type;
    if (r->warned_nonfinite && !c->backend->queue_saw_nonfinite && dtype_is_float(type) && dtype_size(type) > 1 &&
        count && !atomic_load(&r->warned_nonfinite[output]) &&
        holds_nonfinite(type, values, (size_t)(count * dtype_size(type))))
        warn_once(r, output, false);
}
