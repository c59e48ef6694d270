/* A partial convolution replaces a few channels of an image, and the rest would be copied to lie beside them. Here the
 * image and the new channels share one wider buffer, [new, kept, replaced] or [replaced, kept, new], and the result is
 * a slice of it. That order comes from rotating the filters of the convolution that makes the image. */
#include "passes/rewrite.h"

enum { CHANNELS = 1, CHANNELS_MULTIPLE = 8, CHANNELS_MAX = 4096, EPILOGUE_DEPTH_MAX = 8 };

/* The image with its first or last channels replaced by `fresh`. */
typedef struct replacement {
    node *image, *fresh;
    bool leads;
} replacement;

typedef struct image_facts {
    int cut;           /* the channel at which one node's replacement starts or ends; 0 for none */
    int other_readers; /* than that node, and slices that keep to one side of the cut */
    node *rotated;
} image_facts;

static int64_t channels_of(const node *n) {
    return n->shape.dims[CHANNELS];
}

static int64_t cut_of(const replacement *of) {
    return of->leads ? channels_of(of->fresh) : channels_of(of->image) - channels_of(of->fresh);
}

static bool differ_only_in_channels(const node *a, const node *b) {
    shape other = b->shape;
    other.dims[CHANNELS] = channels_of(a);
    return shape_equal(&a->shape, &other);
}

static bool slices_channels(const node *n) {
    bool matches = node_is(n, PRIMITIVE_SLICE) && n->shape.rank > 2 && differ_only_in_channels(n, n->inputs[0]);
    for (int axis = 0; matches && axis < n->shape.rank; axis++)
        matches = n->attributes->slice.step[axis] == 1;
    return matches;
}

/* As `cat([f(x[:, :n]), x[:, n:]])` exports, or its mirror image. */
static bool find_joined(const node *n, replacement *out) {
    if (!node_is(n, PRIMITIVE_CONCAT) || n->input_count != 2 || n->attributes->concat.axis != CHANNELS)
        return false;
    for (int kept = 0; kept < 2; kept++) {
        node *rest = n->inputs[kept], *fresh = n->inputs[!kept];
        if (slices_channels(rest) && channels_of(rest->inputs[0]) == channels_of(n) &&
            rest->attributes->slice.start[CHANNELS] == kept * channels_of(fresh)) {
            *out = (replacement){rest->inputs[0], fresh, kept};
            return true;
        }
    }
    return false;
}

static bool is_true_just_on(graph *g, node *mask, int64_t start, int64_t count, int64_t channels) {
    mask = node_unbroadcast(mask);
    if (!mask->constant || node_elements(mask) != channels || channels_of(mask) != channels || channels > CHANNELS_MAX)
        return false;
    tensor values;
    status failure = graph_evaluate(g, mask, &values);
    bool matches = !failure;
    for (int64_t i = 0; matches && i < channels; i++)
        matches = (((const uint8_t *)values.data)[i] != 0) == (i >= start && i < start + count);
    ingot_status_destroy(failure);
    return matches;
}

/* As `x[:, :n] = f(x[:, :n])` is lowered. */
static bool find_assigned(graph *g, const node *n, replacement *out) {
    const node *pad = node_applies(n, OP_WHERE) ? n->inputs[1] : NULL;
    if (!node_is(pad, PRIMITIVE_PAD) || n->shape.rank < 3 || !differ_only_in_channels(n, pad->inputs[0]))
        return false;
    const int64_t start = pad->attributes->pad.before[CHANNELS], count = channels_of(pad->inputs[0]);
    *out = (replacement){n->inputs[2], pad->inputs[0], !start};
    return (!start || start + count == channels_of(n)) &&
           is_true_just_on(g, n->inputs[0], start, count, channels_of(n));
}

/* Whether `n` is a convolution, with an epilogue that reads only weights. Inside, nothing else may read it. */
static bool is_convolved(const rewriting *r, const node *n, int depth) {
    if (depth > EPILOGUE_DEPTH_MAX || (depth && rewrite_is_shared(r, n)))
        return false;
    if (node_is_unquantized(n, PRIMITIVE_CONV))
        return n->inputs[1]->fixed;
    bool matches = node_is(n, PRIMITIVE_ELEMENTWISE) && !n->fixed;
    for (int i = 0; matches && i < n->input_count; i++)
        matches = n->inputs[i]->fixed || is_convolved(r, n->inputs[i], depth + 1);
    return matches;
}

static bool find_replacement(const rewriting *r, const node *n, replacement *out) {
    if (!r->options->target.merges_weights || n->fixed || !(find_joined(n, out) || find_assigned(r->g, n, out)))
        return false;
    const int64_t count = channels_of(out->fresh);
    return 2 * count <= channels_of(n) && (count | channels_of(n)) % CHANNELS_MULTIPLE == 0 &&
           is_convolved(r, out->fresh, 0) && is_convolved(r, out->image, 0);
}

/* Moves the first `count` along the axis to its end. */
static node *rotate_axis(graph *g, node *x, int axis, int64_t count) {
    const int64_t rest = x->shape.dims[axis] - count;
    return ir_concat(g, (node *[]){ir_slice_axis(g, x, axis, count, rest, 1), ir_slice_axis(g, x, axis, 0, count, 1)},
                     2, axis);
}

/* NULL if its convolution has groups, or is no longer one. */
static node *rotate_channels(graph *g, node *n, int64_t count) {
    if (n->fixed) {
        node *once = node_unbroadcast(n);
        return channels_of(once) == 1 ? n : ir_broadcast(g, rotate_axis(g, once, CHANNELS, count), n->shape);
    }
    if (node_is_unquantized(n, PRIMITIVE_CONV) && n->attributes->conv.groups == 1)
        return ir_rebuild(g, n, (node *[]){n->inputs[0], rotate_axis(g, n->inputs[1], 0, count)});
    if (!node_is(n, PRIMITIVE_ELEMENTWISE))
        return NULL;
    node *inputs[3];
    for (int i = 0; i < n->input_count; i++)
        if (!(inputs[i] = rotate_channels(g, n->inputs[i], count)))
            return NULL;
    return ir_rebuild(g, n, inputs);
}

static status find_images(rewriting *r) {
    image_facts *facts = r->state = ARENA_NEW(&r->scratch, image_facts, r->g->node_count);
    TRY_ALLOC(facts);
    /* A slice of the replaced channels comes before what replaces them, so this goes backward. */
    for (size_t i = r->order.count; i-- > 0;) {
        const node *n = r->order.items[i];
        replacement found;
        const bool replaces = find_replacement(r, n, &found) && !facts[found.image->id].cut;
        if (replaces)
            facts[found.image->id].cut = (int)cut_of(&found);
        for (int k = 0; k < n->input_count; k++) {
            image_facts *input = &facts[n->inputs[k]->id];
            const int64_t start = slices_channels(n) ? n->attributes->slice.start[CHANNELS] : -1;
            const bool keeps_to_one_side = start >= 0 && (start >= input->cut || start + channels_of(n) <= input->cut);
            input->other_readers += !keeps_to_one_side && !(replaces && n->inputs[k] == found.image);
        }
    }
    return NULL;
}

static node *rule(rewriting *r, node *n) {
    graph *g = r->g;
    image_facts *facts = r->state, *own = &facts[r->original->id];
    replacement found;
    if (own->cut && !own->other_readers && (own->rotated = rotate_channels(g, n, own->cut)))
        return rotate_axis(g, own->rotated, CHANNELS, channels_of(n) - own->cut);
    if (!find_replacement(r, r->original, &found))
        return NULL;
    const image_facts *of_image = &facts[found.image->id];
    node *fresh = r->facts[found.fresh->id].replacement, *image = of_image->rotated;
    if (!image || of_image->cut != cut_of(&found))
        return NULL;
    node *both = ir_concat(g, found.leads ? (node *[]){fresh, image} : (node *[]){image, fresh}, 2, CHANNELS);
    return ir_slice_axis(g, both, CHANNELS, found.leads ? 0 : channels_of(fresh), channels_of(n), 1);
}

const rewrite_pass partial_conv_pass = {find_images, rule};
