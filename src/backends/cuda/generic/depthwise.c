/* The tactic for generic/depthwise.cu. Config: "rows=PIXELS columns=PIXELS", the patch of one thread. */
#include <math.h>

#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/codegen/operands.h"
#include "backends/cuda/generic/depthwise_arguments.h"
#include "base/arith.h"
#include "plan/step.h"

/* The weights must fit in 48 KiB of shared memory, and a row of inputs in registers. */
enum {
    WEIGHTS_MAX = 12 << 10,
    SLAB_MAX = 64,
    ROW_VALUES_MAX = 96,
    ACCUMULATORS_MAX = 64,
    VECTOR_MAX = 4,
    BAND_ROWS_MAX = 8
};

typedef struct patch {
    int size[2];
} patch;

static const patch patches[] = {{{2, 8}}, {{4, 4}}, {{2, 4}}, {{1, 8}}, {{1, 4}},
                                {{8, 1}}, {{2, 2}}, {{1, 2}}, {{1, 1}}};

/* Of the channels: two under a gate. */
static int halves_of(const step *s) {
    return step_is_gated(s) ? 2 : 1;
}

/* The channels of each half whose weights a block holds; 0 if not even a vector's fit. */
static int slab_of(const step *s) {
    int64_t taps = s->operands[1].shape.dims[2] * s->operands[1].shape.dims[3];
    for (int slab = SLAB_MAX; slab >= VECTOR_MAX; slab /= 2)
        if (halves_of(s) * taps * (slab + DEPTHWISE_PITCH_SPARE) <= WEIGHTS_MAX)
            return slab;
    return 0;
}

static bool accepts(const preparation *how, const step *s, epilogue *e) {
    if (s->kind != STEP_PRODUCT || s->op->id != PRIMITIVE_CONV || s->result.rank != 4)
        return false;
    const conv_attributes *conv = &s->attributes.conv;
    const view *input = &s->operands[0], *weights = &s->operands[1];
    if (!dtype_is_half(input->type) || conv->groups != s->result.dims[1] || weights->shape.dims[1] != 1 ||
        !step_has_weights(how, s) || !view_is_dense(weights, NULL) || !slab_of(s))
        return false;
    for (int i = 0; i < 2; i++)
        if (conv->strides[i] > 8 || conv->dilations[i] > (conv->strides[i] > 1 ? 1 : UINT16_MAX) ||
            conv->pads_before[i] + input->shape.dims[2 + i] + conv->pads_after[i] > INT32_MAX / 2)
            return false;
    return epilogue_analyse(s, &(epilogue_axes){{0, 2, 3}, 1}, e);
}

/* How many inputs a patch reads along the axis. */
static int64_t inputs_along(const step *s, patch p, int axis) {
    return (p.size[axis] - 1) * s->attributes.conv.strides[axis] + s->operands[1].shape.dims[2 + axis];
}

static int64_t patches_along(const step *s, patch p, int axis) {
    int64_t dilation = s->attributes.conv.dilations[axis];
    return ceil_div(s->result.dims[2 + axis], p.size[axis] * dilation) * dilation;
}

/* The widest that is aligned and fits the registers; 0 if none does. */
static int vector_of(const step *s, patch p) {
    const view *input = &s->operands[0];
    int64_t multiples =
        input->offset | input->shape.dims[1] / halves_of(s) | input->strides[0] | input->strides[2] | input->strides[3];
    int vector = VECTOR_MAX;
    while (vector && (multiples % vector || inputs_along(s, p, 1) * vector > ROW_VALUES_MAX ||
                      p.size[0] * p.size[1] * vector * halves_of(s) > ACCUMULATORS_MAX))
        vector /= 2;
    return vector;
}

/* In instructions, with a wait for memory counted as many. Only the order that it gives matters. */
static double estimate(const preparation *how, const step *s, patch p) {
    const double busy_threads = 512, load_instructions = 6, store_instructions = 20, start_instructions = 150;
    int vector = vector_of(s, p);
    if (!vector)
        return INFINITY;
    const int64_t *taps = s->operands[1].shape.dims + 2;
    double each = start_instructions +
                  (double)(inputs_along(s, p, 0) * inputs_along(s, p, 1)) * (load_instructions + vector) +
                  p.size[0] * p.size[1] * ((double)(taps[0] * taps[1] * vector) + store_instructions);
    double threads = (double)(s->result.dims[0] * s->result.dims[1] * patches_along(s, p, 0) * patches_along(s, p, 1));
    return each * (1 + threads / vector / (busy_threads * how->device->target.multiprocessors));
}

static void propose(const preparation *how, const step *s, candidates *out) {
    epilogue e;
    if (!accepts(how, s, &e))
        return;
    double costs[COUNT_OF(patches)], least = INFINITY;
    for (size_t i = 0; i < COUNT_OF(patches); i++)
        costs[i] = estimate(how, s, patches[i]);
    while (out->count < out->limit) {
        size_t best = 0;
        for (size_t i = 1; i < COUNT_OF(patches); i++)
            best = costs[i] < costs[best] ? i : best;
        least = fmin(least, costs[best]);
        if (isinf(costs[best]) || costs[best] > 1.5 * least)
            return;
        candidates_add(out, "rows=%d columns=%d", patches[best].size[0], patches[best].size[1]);
        costs[best] = INFINITY;
    }
}

static depthwise_axis axis_of(const step *s, int axis) {
    return (depthwise_axis){
        .stride = s->operands[0].strides[2 + axis],
        .dilation = fast_divmod_make(s->attributes.conv.dilations[axis]),
        .input_size = (int32_t)s->operands[0].shape.dims[2 + axis],
        .result_size = (int32_t)s->result.dims[2 + axis],
        .pad = (int32_t)s->attributes.conv.pads_before[axis],
    };
}

/* Returns how many blocks to launch; 0 if the kernel could not count them or the patches. */
static int64_t divide_work(const step *s, patch p, depthwise_arguments *out) {
    int vector = vector_of(s, p);
    int64_t channels = s->result.dims[1] / halves_of(s);
    int64_t slabs = ceil_div(channels, slab_of(s)), lanes = ceil_div(channels / vector, slabs);
    int64_t bands = ceil_div(patches_along(s, p, 0), BAND_ROWS_MAX),
            band_rows = ceil_div(patches_along(s, p, 0), bands);
    int64_t count = s->result.dims[0] * bands * band_rows * patches_along(s, p, 1);
    int64_t block_patches = DEPTHWISE_THREADS / lanes, blocks = ceil_div(count, block_patches) * slabs;
    if (max_i64(count, blocks) > INT32_MAX / 2)
        return 0;
    *out = (depthwise_arguments){
        .image_stride = s->operands[0].strides[0],
        .y = axis_of(s, 0),
        .x = axis_of(s, 1),
        .slabs = fast_divmod_make(slabs),
        .lanes = fast_divmod_make(lanes),
        .band_rows = fast_divmod_make(band_rows),
        .across = fast_divmod_make(patches_along(s, p, 1)),
        .bands = fast_divmod_make(bands),
        .images = (uint32_t)s->result.dims[0],
        .block_patches = (uint32_t)block_patches,
    };
    return blocks;
}

static status build(sequence *to, const step *s, const char *config) {
    epilogue e;
    depthwise_arguments a;
    patch p = {{config_setting(config, "rows", 0), config_setting(config, "columns", 0)}};
    bool suits = accepts(to->with, s, &e) && p.size[0] && p.size[1] && vector_of(s, p);
    cuda_grid grid = cuda_grid_of(suits ? divide_work(s, p, &a) : 0, DEPTHWISE_THREADS, 0, 1);
    if (!grid.blocks[0])
        return unsuited("not a depthwise convolution that suits this patch");
    a.waits_for_weights = step_follows_its_weights(to->with, s);
    const int64_t *taps = s->operands[1].shape.dims + 2, *strides = s->attributes.conv.strides;
    kernel_field fields[] = {{&a.input, location_of(&s->operands[0])}, {&a.weights, location_of(&s->operands[1])}};
    text source = {.allocator = to->with->device->allocator};
    cuda_print_type(&source, "T", s->operands[0].type);
    PRINT_CONSTANTS(&source, {"V", vector_of(s, p)}, {"ROWS", p.size[0]}, {"COLUMNS", p.size[1]}, {"TAPS_H", taps[0]},
                    {"TAPS_W", taps[1]}, {"STRIDE_H", strides[0]}, {"STRIDE_W", strides[1]}, {"SLAB", slab_of(s)},
                    {"HALVES", halves_of(s)});
    return epilogue_append_fused(to, &e, &a.epilogue, "generic/depthwise", &source, KERNEL_CALL(grid, a, fields));
}

SEQUENCE_TACTIC(depthwise, "cuda.depthwise", propose, build);
