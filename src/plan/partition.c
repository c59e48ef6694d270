/* Chooses which values reach memory. Only two rules look at a size, so that shapes share their kernels. */
#include "plan/planner.h"

enum {
    CHEAP_SIZE_MAX = 24,
    REPEATED_SIZE_MAX = 24, /* of a region that a broadcast computes again for each copy */
    REGION_SIZE_MAX = 600,  /* counted as a tree, so this also bounds the walk in fuse.c */
    REGION_DEPTH_MAX = 48,
    HOME_DEPTH_MAX = 64,
    KEPT_BIAS_ELEMENTS_MAX = 1 << 22,
};

static bool is_bijective(const node *n) {
    return node_is(n, PRIMITIVE_RESHAPE) || node_is(n, PRIMITIVE_TRANSPOSE);
}

static bool is_costly(const node *n) {
    return node_is(n, PRIMITIVE_ELEMENTWISE) &&
           elementwise_rows[n->attributes->elementwise.op].traits & ELEMENTWISE_COSTLY;
}

static bool is_irregular(const node *n) {
    return node_is(n, PRIMITIVE_PAD) || node_is(n, PRIMITIVE_CONCAT) || node_is(n, PRIMITIVE_GATHER) ||
           (!dtype_is_float(n->type) && n->type != INGOT_BOOL);
}

static bool is_inlined(const planner *p, const node *n) {
    return !is_given(p, n) && !facts_of(p, n)->root;
}

/* Whether the consumer reads this input from memory, rather than computing it. */
static bool reads_from_memory(const node *n, int input) {
    return node_has(n, PRIMITIVE_IS_PRODUCT | PRIMITIVE_IS_OPAQUE) || (node_is(n, PRIMITIVE_GATHER) && input == 0);
}

/* Stores the value as late as costs nothing: after reshapes and transposes, but before a slice or a broadcast. A
 * concatenation is stored as it is, so that its parts can be written into it. */
static void store_late(planner *p, node *n) {
    node *stored = n;
    for (; node_has(n, PRIMITIVE_IS_VIEW) && is_inlined(p, n); n = n->inputs[0])
        if (!is_bijective(n))
            stored = n->inputs[0];
    if (node_is(n, PRIMITIVE_CONCAT) && !facts_of(p, n)->cheap)
        stored = n;
    facts_of(p, stored)->root = !is_given(p, stored);
}

/* Stores the value before any views, which leaves its layout free. */
static void store_early(planner *p, node *n) {
    while (node_has(n, PRIMITIVE_IS_VIEW) && is_inlined(p, n))
        n = n->inputs[0];
    facts_of(p, n)->cut = is_inlined(p, n) && facts_of(p, n)->anchor;
    facts_of(p, n)->root = !is_given(p, n);
}

/* A constant bias that is a sum, as of a mask for each window and a table for each head, can be as large
 * as the scores and differs in each layer. Made in each run, it shares the arena. */
static void keep_bias_small(planner *p, node *n) {
    if (!node_is(n, PRIMITIVE_ATTENTION) || n->input_count < 4)
        return;
    node *bias = n->inputs[3], *sum = bias;
    while (node_has(sum, PRIMITIVE_IS_VIEW))
        sum = sum->inputs[0];
    if (!bias->constant || !node_applies(sum, OP_ADD) ||
        node_elements(node_unbroadcast(bias)) <= KEPT_BIAS_ELEMENTS_MAX)
        return;
    for (; bias != sum; bias = bias->inputs[0])
        facts_of(p, bias)->transient = true;
    facts_of(p, sum)->transient = true;
}

/* The inputs that hold a node's weights, and not its scales. */
static int weight_inputs(const node *n) {
    if (node_has(n, PRIMITIVE_IS_VIEW) || node_is(n, PRIMITIVE_PAD) || node_is(n, PRIMITIVE_ELEMENTWISE))
        return 1;
    return node_is(n, PRIMITIVE_CONCAT) || node_has(n, PRIMITIVE_IS_PRODUCT) ? n->input_count : 0;
}

/* Packed weights stay packed: each run unpacks them into the arena, for as long as their product needs them. */
static void keep_weights_packed(planner *p) {
    for (size_t i = 0; i < p->order.count; i++) {
        node *n = node_list_walk(&p->order, i, 1);
        bool unpacked = node_applies(n, OP_BIT_FIELD);
        for (int k = 0; n->constant && !node_has(n, PRIMITIVE_IS_PRODUCT) && k < weight_inputs(n); k++)
            unpacked |= facts_of(p, n->inputs[k])->unpacked;
        facts_of(p, n)->unpacked = unpacked && n->constant;
    }
    for (size_t i = p->order.count; i-- > 0;) {
        node *n = node_list_walk(&p->order, i, -1);
        bool each_run = n->constant ? facts_of(p, n)->transient : node_has(n, PRIMITIVE_IS_PRODUCT);
        for (int k = 0; each_run && k < weight_inputs(n); k++)
            facts_of(p, n->inputs[k])->transient |= facts_of(p, n->inputs[k])->unpacked;
    }
}

/* A coordinate that is split into a pixel and a fraction is stored, so that the many indices and weights that come from
 * it need not be. */
static void store_coordinate(planner *p, node *n) {
    if (node_applies(n, OP_SUB) && node_applies(n->inputs[1], OP_FLOOR) && n->inputs[1]->inputs[0] == n->inputs[0])
        facts_of(p, n->inputs[0])->root = facts_of(p, n->inputs[0])->is_coordinate = !is_given(p, n->inputs[0]);
}

/* A large value that is padded from its own edges is stored inside the padding, so that only the borders are copied. */
static void store_bordered(planner *p, node *n) {
    int64_t least = p->options->target.borders_in_place_min;
    node *inside = least && (node_elements(n) >= least || facts_of(p, n)->is_bordered) ? node_bordered(n) : NULL;
    if (!inside || is_given(p, inside) || facts_of(p, n)->cheap)
        return;
    facts_of(p, n)->root = facts_of(p, inside)->root = facts_of(p, inside)->is_bordered = true;
}

static void mark_required(planner *p, node *n) {
    value_facts *facts = facts_of(p, n);
    bool heavy = node_has(n, PRIMITIVE_IS_ROW | PRIMITIVE_IS_PRODUCT | PRIMITIVE_IS_OPAQUE);
    facts->cheap = !heavy && !is_costly(n);
    facts->size = 1;
    for (int i = 0; i < n->input_count; i++) {
        value_facts *input = facts_of(p, n->inputs[i]);
        input->use_count++;
        if (reads_from_memory(n, i))
            store_late(p, n->inputs[i]);
        if (facts->cheap && !is_given(p, n->inputs[i]) && !input->is_coordinate) {
            facts->size += input->size;
            facts->cheap = input->cheap && facts->size <= CHEAP_SIZE_MAX;
        }
    }
    if (node_has(n, PRIMITIVE_IS_OPAQUE) || node_is(n, PRIMITIVE_QUANTIZE_ROWS) ||
        (p->options->unfused && !node_has(n, PRIMITIVE_IS_VIEW)) ||
        (node_is(n, PRIMITIVE_CONCAT) && n->input_count > CONCAT_FUSED_PARTS_MAX))
        facts->root = true;
}

/* A shared reshape or transpose is stored in place of its operand when nothing else reads that. */
static bool stands_for_its_operand(const planner *p, const node *n) {
    for (; is_bijective(n); n = n->inputs[0])
        if (!is_inlined(p, n->inputs[0]) || facts_of(p, n->inputs[0])->use_count > 1 ||
            node_is(n->inputs[0], PRIMITIVE_CONCAT))
            return false;
    return !node_has(n, PRIMITIVE_IS_VIEW);
}

static void claim(planner *p, node *n, const void *owner) {
    value_facts *facts = facts_of(p, n);
    facts->owner = !facts->owner || facts->owner == owner ? owner : p;
}

/* A value that several steps need is stored. */
static void store_shared(planner *p, node *const *outputs, size_t output_count) {
    for (size_t i = 0; i < p->computed.count; i++)
        facts_of(p, node_list_walk(&p->computed, i, 1))->owner = NULL;
    for (size_t i = 0; i < output_count; i++)
        claim(p, outputs[i], &outputs[i]);
    for (size_t i = p->computed.count; i-- > 0;) {
        node *n = node_list_walk(&p->computed, i, -1);
        value_facts *facts = facts_of(p, n);
        if (facts->owner == p && !facts->cheap && !node_is(n, PRIMITIVE_PAD) && stands_for_its_operand(p, n)) {
            facts->root = true;
            facts->cut = false;
        }
        for (int k = 0; k < n->input_count; k++)
            claim(p, n->inputs[k], reads_from_memory(n, k) ? p : facts->root ? n : facts->owner);
    }
}

/* Whether `n` takes one half of the columns of a product that is computed inside it. */
static bool takes_gate_half(const planner *p, const node *n) {
    if (!node_is(n, PRIMITIVE_SLICE) || !is_inlined(p, n->inputs[0]))
        return false;
    const node *anchor = facts_of(p, n->inputs[0])->anchor;
    int columns = gate_axis(p, anchor), halved = 0;
    if (columns == NO_AXIS || !anchor->inputs[1]->fixed || 2 * node_elements(n) != node_elements(anchor))
        return false;
    while (halved < n->shape.rank - 1 && n->shape.dims[halved] == n->inputs[0]->shape.dims[halved])
        halved++;
    return 2 * n->shape.dims[halved] == anchor->shape.dims[columns];
}

/* Whether `n` quantises rows as long as those of a norm that is computed inside it. */
static bool quantizes_norm(const planner *p, const node *n) {
    return node_is(n, PRIMITIVE_QUANTIZE_ROWS) && is_inlined(p, n->inputs[0]) &&
           node_normalises_rows(facts_of(p, n->inputs[0])->anchor, n->shape.dims[n->shape.rank - 1]);
}

/* The heavy node that `n` may have inside its own step: the latest among its inputs', if it sees each element once. */
static node *choose_anchor(const planner *p, const node *n) {
    if (!node_is(n, PRIMITIVE_ELEMENTWISE) && !node_is(n, PRIMITIVE_GATHER) && !is_bijective(n) &&
        !takes_gate_half(p, n) && !quantizes_norm(p, n))
        return NULL;
    node *latest = NULL;
    for (int i = 0; i < n->input_count; i++) {
        node *anchor = is_inlined(p, n->inputs[i]) ? facts_of(p, n->inputs[i])->anchor : NULL;
        if (anchor && (!latest || anchor->id > latest->id))
            latest = anchor;
    }
    return latest;
}

/* Whether a root will get a step of its own, and not turn out to be a view of another. */
static bool is_computed(const planner *p, const node *root) {
    while (node_has(root, PRIMITIVE_IS_VIEW)) {
        root = root->inputs[0];
        if (!is_inlined(p, root))
            return false;
    }
    return true;
}

/* The value whose step can write this part of a concatenation: itself, or what it reshapes or transposes. NULL if that
 * is not stored, or not in the concatenation's type. */
static node *resident_of(const planner *p, const node *concat, node *part) {
    while (!facts_of(p, part)->root || !is_computed(p, part)) {
        if (!is_bijective(part) || is_given(p, part))
            return NULL;
        part = part->inputs[0];
    }
    return part->storage == concat->storage ? part : NULL;
}

/* Whether a concatenation would cost nothing to store, since each part can be written into it. */
static bool has_only_stored_parts(const planner *p, const node *concat) {
    for (int i = 0; i < concat->input_count; i++)
        if (!resident_of(p, concat, concat->inputs[i]))
            return false;
    return true;
}

/* Whether `n` slices axes that were interleaved, which no strides express unless they are stored interleaved. */
static bool crops_interleaved(const node *n) {
    const node *joined = node_is(n, PRIMITIVE_SLICE) ? n->inputs[0] : NULL;
    return node_is(joined, PRIMITIVE_RESHAPE) && node_is(joined->inputs[0], PRIMITIVE_TRANSPOSE) &&
           joined->shape.rank < joined->inputs[0]->shape.rank;
}

/* A step holds one heavy node, repeats no costly work, and is of bounded size. */
static void bound_region(planner *p, node *n) {
    value_facts *facts = facts_of(p, n);
    node *anchor = choose_anchor(p, n);
    bool repeats = node_is(n, PRIMITIVE_BROADCAST) || node_is(n, PRIMITIVE_WINDOW);
    facts->size = facts->depth = 1;
    facts->costly = is_costly(n);
    facts->irregular = is_irregular(n);
    bool keeps_plain = p->options->target.plain_epilogues && anchor && node_has(anchor, PRIMITIVE_IS_PRODUCT);
    for (int i = 0; i < n->input_count; i++) {
        node *input = n->inputs[i];
        value_facts *region = facts_of(p, input);
        if (reads_from_memory(n, i) || !is_inlined(p, input))
            continue;
        if (region->anchor && region->anchor != anchor) {
            (node_is(n, PRIMITIVE_CONCAT) || crops_interleaved(n) ? store_late : store_early)(p, input);
        } else if ((repeats && (region->costly || region->size > REPEATED_SIZE_MAX)) ||
                   (keeps_plain && !region->anchor && region->irregular)) {
            store_early(p, input);
        } else if (repeats && region->irregular && node_is_borrowed(input)) {
            region->root = true; /* a table, such as of rotary angles, that constant weights would have had ready */
        } else if (region->depth >= REGION_DEPTH_MAX || facts->size + region->size > REGION_SIZE_MAX) {
            region->root = region->eager = true;
        } else {
            facts->size += region->size;
            facts->depth = facts->depth > region->depth ? facts->depth : region->depth + 1;
            facts->costly |= region->costly;
            facts->irregular |= region->irregular;
        }
    }
    facts->root |= node_is(n, PRIMITIVE_CONCAT) && has_only_stored_parts(p, n);
    facts->anchor = node_has(n, PRIMITIVE_IS_ROW | PRIMITIVE_IS_PRODUCT) ? n : choose_anchor(p, n);
    /* Its heavy node turned out to be stored anyway. The consumer cuts again if it has another reason. */
    if (facts->cut && !facts->anchor && facts->use_count == 1)
        facts->root = facts->cut = false;
}

/* The axis of a reshape's operand that ends where `axis` of the result does. */
static int axis_before_reshape(const node *reshape, int axis) {
    int64_t after[RANK_MAX], before[RANK_MAX];
    const shape *operand = &reshape->inputs[0]->shape;
    shape_dense_strides(&reshape->shape, after);
    shape_dense_strides(operand, before);
    for (int i = 0; i < operand->rank; i++)
        if (before[i] == after[axis] && operand->dims[i] > 1)
            return i;
    return NO_AXIS;
}

static int axis_wanted_of_input(const planner *p, const node *n, int input) {
    int axis = facts_of(p, n)->innermost, last = n->inputs[input]->shape.rank - 1;
    switch (n->op->id) {
    case PRIMITIVE_CONV: return input < 2 ? 1 : NO_AXIS;
    case PRIMITIVE_PACKED_MATMUL: return input == 0 ? last : NO_AXIS;
    case PRIMITIVE_MATMUL:
        return input == 0 ? last : input == 1 && is_changing_weights(n->inputs[1]) ? last - 1 : NO_AXIS;
    case PRIMITIVE_ATTENTION: return n->inputs[input]->shape.dims[last] > 1 ? last : NO_AXIS;
    case PRIMITIVE_TRANSPOSE: return axis == NO_AXIS ? axis : n->attributes->transpose.permutation[axis];
    case PRIMITIVE_RESHAPE: return axis == NO_AXIS ? axis : axis_before_reshape(n, axis);
    default:
        if (node_has(n, PRIMITIVE_IS_DENSE))
            return last;
        return last == n->shape.rank - 1 && !node_has(n, PRIMITIVE_IS_OPAQUE) ? axis : NO_AXIS;
    }
}

static void pass_layout_wishes(planner *p, const node *n) {
    bool product = node_has(n, PRIMITIVE_IS_PRODUCT | PRIMITIVE_IS_DENSE);
    for (int i = 0; i < n->input_count; i++) {
        value_facts *input = facts_of(p, n->inputs[i]);
        int axis = axis_wanted_of_input(p, n, i);
        if (axis != NO_AXIS && !input->is_operand && (product || input->innermost == NO_AXIS)) {
            input->innermost = axis;
            input->is_operand = product;
        }
    }
}

/* Parts that are stored anyway are written straight into the concatenation. Later concatenations choose first, so that
 * in a dense block the earlier ones turn out to be slices of the last. */
static void house_parts(planner *p, node *concat) {
    value_facts *facts = facts_of(p, concat);
    int64_t start = 0;
    for (int i = 0; i < concat->input_count && facts->home_depth < HOME_DEPTH_MAX; i++) {
        node *part = concat->inputs[i], *resident = resident_of(p, concat, part);
        value_facts *of_part = resident ? facts_of(p, resident) : NULL;
        if (of_part && !of_part->home && !node_has(resident, PRIMITIVE_IS_OPAQUE)) {
            of_part->home = concat;
            of_part->home_part = part;
            of_part->home_start = start;
            of_part->home_depth = facts->home_depth + 1;
            facts->houses = true;
        }
        start += part->shape.dims[concat->attributes->concat.axis];
    }
}

/* Whether the value is stored by a step that could go on to quantise it. */
static bool can_store_codes(const planner *p, const node *n) {
    const node *anchor = facts_of(p, n)->anchor;
    return facts_of(p, n)->root && is_computed(p, n) && (dtype_is_half(n->storage) || n->storage == INGOT_FLOAT32) &&
           !node_has(n, PRIMITIVE_IS_OPAQUE) && !node_is(n, PRIMITIVE_CONCAT) &&
           (!anchor || node_is(anchor, PRIMITIVE_CONV) || node_is(anchor, PRIMITIVE_MATMUL) ||
            node_is(anchor, PRIMITIVE_NORM));
}

/* The stored value that `codes` is an 8-bit copy of, if one step can make both. */
static node *stored_source(const planner *p, const node *codes) {
    const bool by_rows = node_is(codes, PRIMITIVE_QUANTIZE_ROWS);
    if (!(by_rows || node_applies(codes, OP_SATURATE)) || codes->fixed || p->options->unfused)
        return NULL;
    node *source = codes->inputs[0];
    while (is_inlined(p, source) &&
           (node_applies(source, OP_CAST) || (node_applies(source, OP_MUL) && source->inputs[1]->constant)))
        source = source->inputs[0];
    const node *anchor = facts_of(p, source)->anchor;
    const bool holds_rows =
        !by_rows || !anchor || node_normalises_rows(anchor, codes->shape.dims[codes->shape.rank - 1]);
    return holds_rows && can_store_codes(p, source) ? source : NULL;
}

static void store_with_source(planner *p, node *n) {
    facts_of(p, n)->root |= stored_source(p, n) != NULL;
}

static void for_each_computed(planner *p, void (*visit)(planner *, node *)) {
    for (size_t i = 0; i < p->computed.count; i++)
        visit(p, node_list_walk(&p->computed, i, 1));
}

void planner_partition(planner *p, node *const *outputs, size_t output_count) {
    for (size_t i = 0; i < output_count; i++)
        facts_of(p, outputs[i])->use_count++;
    if (p->options->target.unpacks_each_run)
        keep_weights_packed(p);
    for (size_t i = 0; i < p->order.count; i++)
        keep_bias_small(p, node_list_walk(&p->order, i, 1));
    for (size_t i = 0; i < p->order.count; i++)
        if (!is_given(p, node_list_walk(&p->order, i, 1)))
            p->computed.items[p->computed.count++] = p->order.items[i];
    for_each_computed(p, store_coordinate);
    for_each_computed(p, mark_required);
    for (size_t i = p->computed.count; i-- > 0;)
        store_bordered(p, node_list_walk(&p->computed, i, -1));
    /* A cut can leave a value shared between its two sides. What a third round misses is merely computed twice. */
    for (int round = 0; round < 3; round++) {
        store_shared(p, outputs, output_count);
        for_each_computed(p, bound_region);
        for_each_computed(p, store_with_source);
    }
    for (size_t i = p->computed.count; i-- > 0;) {
        node *n = node_list_walk(&p->computed, i, -1);
        value_facts *facts = facts_of(p, n);
        pass_layout_wishes(p, n);
        facts->eager |= facts->root && is_computed(p, n);
        p->eager_count += facts->eager;
        if (node_is(n, PRIMITIVE_CONCAT) && facts->root && !p->options->unfused)
            house_parts(p, n);
        node *source = stored_source(p, n);
        if (source)
            facts_of(p, source)->codes = n;
    }
}
