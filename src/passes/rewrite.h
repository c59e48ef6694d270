/* The driver that every rewriting pass shares, and the passes' rules. */
#pragma once

#include "ir/build.h"
#include "passes/pipeline.h"

typedef struct rewriting {
    graph *g;
    const pass_options *options;
    arena scratch;
    node_list order; /* of the graph as the pass found it */
    struct rewrite_facts {
        node *replacement;
        uint32_t use_count;
    } * facts; /* by node id */
    size_t fact_count;
    const node *original; /* what the node that a rule is looking at was rebuilt from */
    void *state;          /* the pass's own */
    node **inputs;        /* room for those of the widest node */
    bool changed;         /* since `order` was made */
} rewriting;

typedef struct rewrite_pass {
    /* Looks over the whole graph first. May be NULL. */
    status (*analyse)(rewriting *);
    /* Sees each node after its inputs were rewritten. Returns an equal value, or NULL to keep the node. */
    node *(*rule)(rewriting *, node *);
    /* Releases what the state holds outside `scratch`, if there is a state. May be NULL. */
    void (*finish)(rewriting *);
} rewrite_pass;

/* Runs the passes in turn. A debug build verifies the graph after each. */
MUST_USE status rewrite_graph(graph *g, node **roots, size_t root_count, const pass_options *options,
                              const rewrite_pass *const *passes, size_t pass_count);

/* Whether more than one node or root read this value when the pass began. */
bool rewrite_is_shared(const rewriting *r, const node *n);

extern const rewrite_pass cosine_scores_pass, recognise_windows_pass, move_rows_pass, gather_borders_pass,
    widen_channels_pass, scaled_weights_pass, attention_masks_pass, merge_adapters_pass;
extern const rewrite_pass fold_quantized_pass, expand_quantized_pass, packed_matmuls_pass, quantize_layers_pass;
extern const rewrite_pass recognise_functions_pass, recognise_attention_pass, shuffled_conv_pass,
    shape_convolutions_pass, upsampled_conv_pass, folded_conv_pass, widen_heads_pass, merge_matmuls_pass,
    align_products_pass, partial_conv_pass, resized_conv_pass, norm_weights_pass, linear_attention_pass,
    split_gates_pass, widen_splits_pass;
