/* The tactic for sm90/narrow_conv.cu. Config: "slice=CHANNELS workers=WARPGROUPS". */
#include "backends/cuda/sm90/sm90.h"
#include "base/arith.h"
#include "plan/step.h"

enum {
    SLICE_MAX = 64, /* three vertical taps of it fit one wgmma, and its accumulators the registers */
    STAGES_MAX = 6,
    SLICES_MAX = 8,
    THREE_WORKERS_REGISTERS = 168 /* a thread's share of 65,536 among 384 */
};

static bool accepts(const preparation *how, const step *s, epilogue *e) {
    if (!how->device->target.has_wgmma || !step_has_weights(how, s) || s->op->id != PRIMITIVE_CONV ||
        s->result.rank != 4)
        return false;
    const conv_attributes *conv = &s->attributes.conv;
    const view x = operand_in_pairs(s, 0), pairs = operand_in_pairs(s, 1), *weights = &pairs;
    for (int i = 0; i < 2; i++)
        if (weights->shape.dims[2 + i] != 3 || conv->strides[i] != 1 || conv->dilations[i] != 1)
            return false;
    return conv->groups == 1 && operand_is_vectorised(&x, 1) && operand_is_vectorised(weights, 1) &&
           view_is_dense(weights, (int[]){0, 2, 3, 1}) &&
           shape_elements(&s->result) / s->result.dims[1] < INT32_MAX / (1 + NARROW_GAP) &&
           epilogue_analyse(s, &(epilogue_axes){{0, 2, 3}, 1}, e);
}

/* As the kernel counts them. */
static int64_t channels_of(const step *s) {
    return operand_in_pairs(s, 0).shape.dims[1];
}

/* An integer wgmma has a multiple of 16 columns. */
static int slice_multiple(const step *s) {
    return dtype_is_float(s->operands[0].type) ? 8 : 16;
}

static int64_t weight_bytes(const step *s, int slice) {
    return ceil_div(3 * round_up(channels_of(s), 16), CHUNK) * 3 * slice * ROW_BYTES;
}

/* How many of a row's pieces are of this kind. */
static int64_t piece_count(const step *s, int kind) {
    int64_t count = channels_of(s) / (CHUNK >> kind);
    return kind ? count % 2 : count;
}

static int64_t stage_bytes(const step *s) {
    int64_t bytes = 0;
    for (int kind = 0; kind < NARROW_PIECE_KINDS; kind++)
        bytes += piece_count(s, kind) * round_up((NARROW_STRIP + 2) * max_i64(ROW_BYTES >> kind, 32), SWIZZLE_BYTES);
    return bytes;
}

/* For each worker; a usable config has at least two. */
static int stages_that_fit(const preparation *how, const step *s, int slice, int workers) {
    int64_t free_bytes = how->device->target.shared_bytes - SWIZZLE_BYTES - BARRIER_BYTES - weight_bytes(s, slice);
    return (int)min_i64(free_bytes / (workers * stage_bytes(s)), STAGES_MAX);
}

static void propose(const preparation *how, const step *s, candidates *out) {
    epilogue e;
    if (!accepts(how, s, &e))
        return;
    /* Every slice reads the whole input, so many slices pay only while the input is narrow. */
    int64_t columns = s->result.dims[1], slices_max = channels_of(s) <= 32 ? SLICES_MAX : 2;
    for (int64_t slices = ceil_div(columns, SLICE_MAX); slices <= slices_max; slices++) {
        int slice = (int)round_up(ceil_div(columns, slices), slice_multiple(s));
        if (stages_that_fit(how, s, slice, 2) < 2)
            continue;
        /* The accumulators, a finished row, the epilogue's loads, and 32 for the rest. */
        int registers = 2 * slice + slice * (e.column_load_bytes + 2 * e.row_load_bytes) / 16 + 32;
        if (registers <= THREE_WORKERS_REGISTERS && stages_that_fit(how, s, slice, 3) >= 2)
            candidates_add(out, "slice=%d workers=3", slice);
        candidates_add(out, "slice=%d workers=2", slice);
        return;
    }
}

/* Returns how many blocks to launch. */
static int64_t divide_work(const preparation *how, const step *s, int slice, int workers, narrow_conv_arguments *out) {
    const int64_t *dims = s->result.dims;
    int64_t slices = ceil_div(dims[1], slice), strips = ceil_div(dims[3], NARROW_STRIP);
    int64_t places = dims[0] * strips * (dims[2] + NARROW_GAP) - NARROW_GAP;
    int64_t blocks = min_i64(max_i64(how->device->multiprocessors / slices, 1), ceil_div(places, workers));
    *out = (narrow_conv_arguments){
        .slices = fast_divmod_make(slices),
        .strips = fast_divmod_make(strips),
        .strip_places = fast_divmod_make(dims[2] + NARROW_GAP),
        .height = (int32_t)dims[2],
        .strip_count = (int32_t)(dims[0] * strips),
        .width = (int32_t)dims[3],
        .block_places = (int32_t)(places / blocks),
        .longer_blocks = (int32_t)(places % blocks),
        .pad_h = (int32_t)s->attributes.conv.pads_before[0],
        .pad_w = (int32_t)s->attributes.conv.pads_before[1],
        .backwards = step_goes_backwards(how, s),
        .waits_for_weights = step_follows_its_weights(how, s),
    };
    return blocks * slices;
}

static status build(sequence *to, const step *s, const char *config) {
    epilogue e;
    int slice = config_setting(config, "slice", 0), workers = config_setting(config, "workers", 0);
    if (!accepts(to->with, s, &e) || slice < 8 || slice > SLICE_MAX || slice % slice_multiple(s) || workers < 2 ||
        workers > 4 || s->result.dims[1] > (int64_t)slice * SLICES_MAX ||
        stages_that_fit(to->with, s, slice, workers) < 2)
        return unsuited("not a narrow 3x3 convolution that suits this tiling");
    const view pairs = operand_in_pairs(s, 0), *x = &pairs;
    int stages = stages_that_fit(to->with, s, slice, workers);
    int64_t shared_bytes = SWIZZLE_BYTES + stage_bytes(s) * workers * stages + weight_bytes(s, slice) + BARRIER_BYTES;
    narrow_conv_arguments a;
    cuda_grid grid = cuda_grid_of(divide_work(to->with, s, slice, workers, &a), WARPGROUP * workers, shared_bytes, 1);
    tensor_map_layout layouts[NARROW_PIECE_KINDS];
    kernel_field fields[1 + NARROW_PIECE_KINDS] = {{&a.weights, location_of(&s->operands[1])}};
    kernel_call call = {NULL, grid, &a, sizeof a, .fields = fields, .field_count = 1};
    for (int kind = 0; kind < NARROW_PIECE_KINDS; kind++) {
        layouts[kind] = sm90_image_layout(x, 1, 1, NARROW_STRIP + 2);
        layouts[kind].box[0] = CHUNK >> kind;
        layouts[kind].swizzle_bytes = CHUNK >> kind > 8 ? ROW_BYTES >> kind : 0;
        if (piece_count(s, kind))
            fields[call.field_count++] = (kernel_field){&a.activations[kind], location_of(x), &layouts[kind]};
    }

    text source = {.allocator = to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"CHANNELS", x->shape.dims[1]}, {"SLICE", slice}, {"WORKERS", workers}, {"STAGES", stages},
                    {"SHARED_BYTES", shared_bytes});
    product_print_types(&source, s);
    for (int slots = 1; slots <= 3; slots++)
        sm90_print_wgmma_mixed(&source, s->operands[0].type, s->operands[1].type, slots * slice);
    return epilogue_append_fused(to, &e, &a.epilogue, "sm90/narrow_conv", &source, call);
}

SEQUENCE_TACTIC(sm90_narrow_conv, "cuda.hopper_narrow_conv", propose, build);
