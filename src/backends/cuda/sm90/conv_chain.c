/* The tactic for sm90/conv_chain.cu. Config: "blocks=BLOCKS", on each multiprocessor. */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/sm90/narrow_layer.h"
#include "base/arith.h"
#include "plan/step.h"

enum {
    STAGES_MAX = 4,
    START_ROWS = 8, /* what a block's weights and margins cost */
    /* Smaller images stay in L2, and their blocks would be mostly margins. */
    PIXELS_MIN = 512,
    UNTIMED_PIXELS_MIN = 1536,
    UNTIMED_CHANNELS_MAX = 48 /* wider layers wait less for memory */
};

typedef struct chain {
    int count;
    const step *layers;
    epilogue epilogues[CHAIN_LAYERS_MAX];
    int blocks, stages; /* the tiling */
    int64_t barriers_at;
} chain;

static bool is_link(const step *s) {
    if (s->kind != STEP_PRODUCT || s->op->id != PRIMITIVE_CONV || s->result.rank != 4 || step_is_quantized(s))
        return false;
    const conv_attributes *conv = &s->attributes.conv;
    const int64_t *filters = s->operands[1].shape.dims;
    for (int i = 0; i < 2; i++)
        if (filters[2 + i] != 3 || conv->pads_before[i] != 1 || conv->pads_after[i] != 1)
            return false;
    return filters[0] <= NARROW_SLICE_MAX && filters[1] <= NARROW_SLICE_MAX && filters[1] % 16 == 0;
}

static bool stored_view(const step *s, view *out) {
    return step_result_view(s, s->program.store.buffer, s->program.store.stored, &s->program.store.at, out);
}

static bool feeds(const step *s, const view *next) {
    view stored;
    if (!stored_view(s, &stored) || stored.buffer != next->buffer || stored.offset != next->offset ||
        !shape_equal(&stored.shape, &next->shape))
        return false;
    for (int axis = 0; axis < 4; axis++)
        if (stored.shape.dims[axis] > 1 && stored.strides[axis] != next->strides[axis])
            return false;
    return true;
}

static unsigned claim(const step *first, int available) {
    unsigned lengths = 0;
    for (int i = 1; i < available && i < CHAIN_LAYERS_MAX; i++) {
        if (!is_link(first + i - 1) || !is_link(first + i) || !feeds(first + i - 1, &first[i].operands[0]))
            break;
        lengths |= 2u << i;
    }
    return lengths;
}

/* Whether they are different channels of the pixels of one concatenation. */
static bool are_other_channels(const view *a, const view *b) {
    int64_t pitch = 0;
    for (int axis = 0; axis < 4; axis++)
        for (int which = 0; which < 2 && axis != 1; which++)
            pitch = gcd_i64(pitch, a->shape.dims[axis] > 1 ? abs_i64((which ? a : b)->strides[axis]) : 0);
    if (!pitch || a->strides[1] != 1 || b->strides[1] != 1)
        return false;
    const int64_t apart = ((b->offset - a->offset) % pitch + pitch) % pitch;
    return apart >= a->shape.dims[1] && pitch - apart >= b->shape.dims[1];
}

/* Blocks run in any order, so none may read what another writes. `images` is NULL for a read of no such shape. */
static bool may_be_written(const chain *c, int buffer_index, const view *images) {
    view stored;
    for (const step *s = c->layers; s < c->layers + c->count; s++)
        if (s->output.buffer == buffer_index &&
            !(images && stored_view(s, &stored) && are_other_channels(images, &stored)))
            return true;
    return false;
}

static bool reads_results(const chain *c, int layer) {
    const step *s = &c->layers[layer];
    const epilogue *e = &c->epilogues[layer];
    for (int access = 1; access < e->access_count; access++) {
        const instruction *load = e->loads[access];
        view loaded;
        if (may_be_written(c, load->buffer,
                           step_result_view(s, load->buffer, load->stored, &load->at, &loaded) ? &loaded : NULL))
            return true;
    }
    return may_be_written(c, s->operands[1].buffer, NULL) ||
           (layer == 0 && may_be_written(c, s->operands[0].buffer, &s->operands[0]));
}

static bool accepts(const preparation *how, const step *run, chain *c) {
    *c = (chain){run->part_count, run->parts};
    if (!(claim(run->parts, run->part_count) >> run->part_count & 1))
        return false;
    for (int i = 0; i < c->count; i++) {
        const step *s = &c->layers[i];
        if (!narrow_layer_of(how, s, &c->epilogues[i]) || s->operands[0].type != c->layers->operands[0].type ||
            !program_stores_once(&s->program) || reads_results(c, i))
            return false;
        c->epilogues[i].stores_nothing = step_keeps_private(run, s->output.buffer);
    }
    return !c->epilogues[c->count - 1].stores_nothing;
}

static int slice_of(const step *s) {
    return (int)round_up(s->result.dims[1], 8);
}

static bool complete(chain *c, const target *gpu) {
    int64_t weight_bytes = 0, stage_bytes = 0;
    for (const step *s = c->layers; s < c->layers + c->count; s++) {
        weight_bytes += round_up(narrow_layer_weight_bytes(s, slice_of(s)), SWIZZLE_BYTES);
        stage_bytes += narrow_layer_stage_bytes(s);
    }
    if (!c->blocks)
        return false;
    const int64_t share = shared_bytes_for_each(gpu, c->blocks);
    c->stages = (int)min_i64((share - SWIZZLE_BYTES - BARRIER_BYTES - weight_bytes) / stage_bytes, STAGES_MAX);
    c->barriers_at = weight_bytes + c->stages * stage_bytes;
    return c->stages >= 2;
}

static bool registers_suffice(const chain *c) {
    for (int i = 0; i < c->count; i++)
        if (narrow_layer_registers(&c->epilogues[i], slice_of(&c->layers[i])) >
            65536 / (c->blocks * c->count * WARPGROUP))
            return false;
    return true;
}

/* The margins are extra work, so unless the image is large and thin, only timing can tell whether a chain pays. */
static void propose(const preparation *how, const step *s, candidates *out) {
    const target *gpu = &how->device->target;
    chain c;
    const int64_t pixels_min = out->timed ? PIXELS_MIN : UNTIMED_PIXELS_MIN;
    if (!accepts(how, s, &c) ||
        shape_elements(&c.layers->result) / c.layers->result.dims[1] < pixels_min * gpu->multiprocessors)
        return;
    for (int i = 0; i < c.count && !out->timed; i++)
        if (c.layers[i].result.dims[1] > UNTIMED_CHANNELS_MAX)
            return;
    for (c.blocks = 2; c.blocks >= 1; c.blocks--)
        if (complete(&c, gpu) && registers_suffice(&c))
            candidates_add(out, "blocks=%d", c.blocks);
}

/* Returns how many blocks to launch. */
static int64_t divide_work(const chain *c, const device *gpu, conv_chain_arguments *out) {
    const int64_t *dims = c->layers->result.dims, strips = ceil_div(dims[3], NARROW_STRIP - 2 * (c->count - 1));
    const int64_t rows = band_rows(dims[2], dims[0] * strips, (int64_t)c->blocks * gpu->multiprocessors, START_ROWS);
    const int64_t bands = ceil_div(dims[2], rows);
    *out = (conv_chain_arguments){.strips = fast_divmod_make(strips),
                                  .bands = fast_divmod_make(bands),
                                  .height = (int32_t)dims[2],
                                  .width = (int32_t)dims[3],
                                  .strip_width = (int32_t)ceil_div(dims[3], strips),
                                  .band_height = (int32_t)rows};
    return dims[0] * strips * bands;
}

/* Each width once, though several layers may use it. */
static void print_instructions(const chain *c, text *to) {
    bool printed[3 * NARROW_SLICE_MAX + 1] = {false};
    for (const step *s = c->layers; s < c->layers + c->count; s++)
        for (int columns = slice_of(s); columns <= 3 * slice_of(s); printed[columns] = true, columns += slice_of(s))
            if (!printed[columns])
                sm90_print_wgmma(to, s->operands[0].type, columns, false);
}

static void bind_layers(const preparation *how, const chain *c, conv_chain_arguments *a, text *source,
                        kernel_call *call) {
    int64_t weights_at = 0, input_at = c->barriers_at;
    for (int i = 0; i < c->count; i++)
        input_at -= c->stages * narrow_layer_stage_bytes(&c->layers[i]);
    for (int i = 0; i < c->count; i++) {
        const step *s = &c->layers[i];
        const int64_t output_at = input_at + c->stages * narrow_layer_stage_bytes(s);
        text_print(
            source,
            "#include \"codegen/epilogue.cuh\"\nnamespace layer%d {\nnamespace given { using Accumulator = float; }\n",
            i);
        PRINT_CONSTANTS(source, {"LAYER", i}, {"CHANNELS", narrow_layer_channels(s)}, {"SLICE", slice_of(s)},
                        {"STORES", !c->epilogues[i].stores_nothing}, {"WEIGHTS_AT", weights_at}, {"INPUT_AT", input_at},
                        {"OUTPUT_AT", output_at});
        epilogue_bind(&c->epilogues[i], &a->epilogues[i], source, call);
        text_print(source, "}\n");
        call->fields[call->field_count++] = (kernel_field){&a->weights[i], location_of(&s->operands[1])};
        a->waits_for_weights |= step_follows_its_weights(how, s);
        weights_at += round_up(narrow_layer_weight_bytes(s, slice_of(s)), SWIZZLE_BYTES);
        input_at = output_at;
    }
}

static status build(sequence *to, const step *s, const char *config) {
    const device *gpu = to->with->device;
    chain c;
    const bool suits = accepts(to->with, s, &c);
    c.blocks = config_number(config, "blocks", 2, 0);
    if (!suits || !complete(&c, &gpu->target))
        return unsuited("not a chain of narrow 3x3 convolutions that suits this tiling");
    const int64_t shared_bytes = SWIZZLE_BYTES + c.barriers_at + BARRIER_BYTES;
    conv_chain_arguments a;
    tensor_map_layout layouts[NARROW_PIECE_KINDS];
    kernel_field fields[NARROW_PIECE_KINDS + CHAIN_LAYERS_MAX * (1 + EPILOGUE_FIELDS_MAX)];
    kernel_call call = {NULL, cuda_grid_of(divide_work(&c, gpu, &a), WARPGROUP * c.count, shared_bytes, 1), &a,
                        sizeof a, .fields = fields};
    narrow_layer_bind_input(c.layers, a.activations, layouts, &call);
    text source = {.allocator = gpu->allocator};
    cuda_print_type(&source, "Element", c.layers->operands[0].type);
    PRINT_CONSTANTS(&source, {"LAYERS", c.count}, {"STAGES", c.stages}, {"BLOCKS", c.blocks},
                    {"BARRIERS_AT", c.barriers_at}, {"SHARED_BYTES", shared_bytes});
    text_print(&source, "#define HAS_THIRD_LAYER %d\n", c.count > 2);
    print_instructions(&c, &source);
    bind_layers(to->with, &c, &a, &source, &call);
    return sequence_append_generated(to, "sm90/conv_chain", &source, call);
}

RUN_TACTIC(sm90_conv_chain, "cuda.hopper_conv_chain", claim, propose, build);
