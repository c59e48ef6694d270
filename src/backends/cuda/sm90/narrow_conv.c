/* The tactic for sm90/narrow_conv.cu. Config: "slice=CHANNELS workers=WARPGROUPS". */
#include "backends/cuda/sm90/narrow_layer.h"
#include "base/arith.h"
#include "plan/step.h"

enum {
    STAGES_MAX = 6,
    SLICES_MAX = 8,
    THREE_WORKERS_REGISTERS = 168 /* a thread's share of 65,536 among 384 */
};

/* An integer wgmma has a multiple of 16 columns. */
static int slice_multiple(const step *s) {
    return dtype_is_float(s->operands[0].type) ? 8 : 16;
}

/* For each worker; a usable config has at least two. */
static int stages_that_fit(const preparation *how, const step *s, int slice, int workers) {
    int64_t free_bytes =
        how->device->target.shared_bytes - SWIZZLE_BYTES - BARRIER_BYTES - narrow_layer_weight_bytes(s, slice);
    return (int)min_i64(free_bytes / (workers * narrow_layer_stage_bytes(s)), STAGES_MAX);
}

static void propose(const preparation *how, const step *s, candidates *out) {
    epilogue e;
    if (!narrow_layer_of(how, s, &e))
        return;
    /* Every slice reads the whole input, so many slices pay only while the input is narrow. */
    int64_t columns = s->result.dims[1], slices_max = narrow_layer_channels(s) <= 32 ? SLICES_MAX : 2;
    for (int64_t slices = ceil_div(columns, NARROW_SLICE_MAX); slices <= slices_max; slices++) {
        int slice = (int)round_up(ceil_div(columns, slices), slice_multiple(s));
        if (stages_that_fit(how, s, slice, 2) < 2)
            continue;
        if (narrow_layer_registers(&e, slice) <= THREE_WORKERS_REGISTERS && stages_that_fit(how, s, slice, 3) >= 2)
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
    if (!narrow_layer_of(to->with, s, &e) || slice < 8 || slice > NARROW_SLICE_MAX || slice % slice_multiple(s) ||
        workers < 2 || workers > 4 || s->result.dims[1] > (int64_t)slice * SLICES_MAX ||
        stages_that_fit(to->with, s, slice, workers) < 2)
        return unsuited("not a narrow 3x3 convolution that suits this tiling");
    int stages = stages_that_fit(to->with, s, slice, workers);
    int64_t shared_bytes = SWIZZLE_BYTES + narrow_layer_stage_bytes(s) * workers * stages +
                           narrow_layer_weight_bytes(s, slice) + BARRIER_BYTES;
    narrow_conv_arguments a;
    cuda_grid grid = cuda_grid_of(divide_work(to->with, s, slice, workers, &a), WARPGROUP * workers, shared_bytes, 1);
    tensor_map_layout layouts[NARROW_PIECE_KINDS];
    kernel_field fields[1 + NARROW_PIECE_KINDS] = {{&a.weights, location_of(&s->operands[1])}};
    kernel_call call = {NULL, grid, &a, sizeof a, .fields = fields, .field_count = 1};
    narrow_layer_bind_input(s, a.activations, layouts, &call);

    text source = {.allocator = to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"CHANNELS", narrow_layer_channels(s)}, {"SLICE", slice}, {"WORKERS", workers},
                    {"STAGES", stages}, {"SHARED_BYTES", shared_bytes});
    product_print_types(&source, s);
    for (int slots = 1; slots <= 3; slots++)
        sm90_print_wgmma_mixed(&source, s->operands[0].type, s->operands[1].type, slots * slice);
    return epilogue_append_fused(to, &e, &a.epilogue, "sm90/narrow_conv", &source, call);
}

SEQUENCE_TACTIC(sm90_narrow_conv, "cuda.hopper_narrow_conv", propose, build);
