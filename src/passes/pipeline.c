/* The passes, in order. */
#include "passes/precision.h"
#include "passes/rewrite.h"

static const struct {
    const rewrite_pass *pass;
    bool optimises; /* as against shaping the graph for the planner */
} passes[] = {
    {&fold_quantized_pass, true},      {&expand_quantized_pass, false},   {&packed_matmuls_pass, true},
    {&merge_adapters_pass, true},      {&recognise_functions_pass, true}, {&cosine_scores_pass, true},
    {&recognise_attention_pass, true}, {&recognise_windows_pass, true},   {&shuffled_conv_pass, true},
    {&partial_conv_pass, true},        {&split_gates_pass, true},         {&resized_conv_pass, true},
    {&shape_convolutions_pass, false}, {&upsampled_conv_pass, true},      {&folded_conv_pass, true},
    {&linear_attention_pass, true},    {&widen_heads_pass, true},         {&widen_splits_pass, true},
    {&merge_matmuls_pass, true},       {&norm_weights_pass, true},        {&move_rows_pass, true},
    {&gather_borders_pass, true},      {&widen_channels_pass, true},      {&align_products_pass, false},
    {&scaled_weights_pass, true},      {&attention_masks_pass, true},
};

status passes_run(graph *g, node **roots, size_t root_count, const pass_options *options) {
    const rewrite_pass *chosen[COUNT_OF(passes)];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(passes); i++)
        if (!passes[i].optimises || !options->plain)
            chosen[count++] = passes[i].pass;
    TRY(rewrite_graph(g, roots, root_count, options, chosen, count));
    TRY(precision_assign(g, roots, root_count, options));
    if (!(options->target.quantized_types & DTYPE_BIT(options->eight_bits)))
        return NULL;
    /* Only products that 16 bits would suit are quantised. */
    TRY(rewrite_graph(g, roots, root_count, options, (const rewrite_pass *[]){&quantize_layers_pass}, 1));
    return precision_assign(g, roots, root_count, options);
}
