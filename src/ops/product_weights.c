/* Which initializers an engine may store in 16 bits or fewer.
 *
 * That is settled before any shape is known, so this walks the ONNX nodes. It must spare the weights of every product
 * that passes/precision.c may keep in fp32, and follows the same rule more loosely: sparing too many costs only room.
 */
#include "ops/algebra.h"
#include "ops/lower.h"
#include "ops/registry.h"

enum { SHORT_SUM_MAX = 16 };

/* As in passes/precision.c. */
typedef enum provenance { FROM_INPUTS, FROM_PRODUCTS, FROM_LAYERS } provenance;

enum use {
    USED_AS_WEIGHTS = 1 << 0,
    USED_OTHERWISE = 1 << 1,
    USED_SENSITIVELY = 1 << 2, /* some sensitive operator depends on it */
    SPARED_IF_SHORT = 1 << 3,  /* its product stays in fp32 if it sums few terms */
};

typedef struct value_facts {
    uint8_t provenance, uses;
    bool sums_many; /* an initializer that, as weights, makes no short sum */
} value_facts;

static const char *const views[] = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze", NULL};
static const char *const convolutions[] = {"Conv", "ConvTranspose", "FusedConv", NULL};
static const char *const matmuls[] = {"FusedGemm", "FusedMatMul", "Gemm", "MatMul", NULL};
static const char *const measures[] = {"Shape", "Size", NULL};
static const char *const squares[] = {"Pow", "ReduceL2", "ReduceSumSquare", NULL};
static const char *const activations[] = {"Attention",
                                          "BiasGelu",
                                          "Celu",
                                          "Clip",
                                          "Cos",
                                          "Elu",
                                          "Erf",
                                          "FastGelu",
                                          "Gelu",
                                          "HardSigmoid",
                                          "HardSwish",
                                          "LeakyRelu",
                                          "Max",
                                          "Min",
                                          "Mish",
                                          "PRelu",
                                          "QuickGelu",
                                          "Relu",
                                          "Selu",
                                          "Sigmoid",
                                          "Sin",
                                          "Softmax",
                                          "Softplus",
                                          "Swish",
                                          "Tanh",
                                          "GroupNormalization",
                                          "InstanceNormalization",
                                          "LayerNormalization",
                                          "RMSNormalization",
                                          "SimplifiedLayerNormalization",
                                          NULL};
static const char *const sensitive[] = {"ArgMax",
                                        "ArgMin",
                                        "Ceil",
                                        "Cos",
                                        "DeformConv",
                                        "EfficientNMS_TRT",
                                        "Equal",
                                        "Floor",
                                        "Greater",
                                        "GreaterOrEqual",
                                        "GridSample",
                                        "Less",
                                        "LessOrEqual",
                                        "Log",
                                        "Mod",
                                        "NonMaxSuppression",
                                        "NonZero",
                                        "RoiAlign",
                                        "Round",
                                        "Sin",
                                        "Tan",
                                        "TopK",
                                        "QuantizeLinear",
                                        "ReduceLogSum",
                                        NULL};

static bool is_product(const onnx_node *n) {
    if (n->domain[0] && strcmp(n->domain, MICROSOFT_DOMAIN) != 0)
        return false;
    bool projects = n->domain[0] && !strcmp(n->op_type, "Attention");
    return projects || name_is_among(n->op_type, convolutions) || name_is_among(n->op_type, matmuls);
}

static bool is_foreign(const onnx_node *n) {
    return n->domain[0] && !is_product(n);
}

/* That of a product is its own, before any term or activation that the node adds. */
static provenance provenance_of(const onnx_node *n, const value_facts *facts) {
    uint8_t latest = is_product(n) ? FROM_PRODUCTS : FROM_INPUTS;
    size_t count = is_product(n) && n->read_count > 2 ? 2 : n->read_count;
    for (size_t i = 0; i < count && !name_is_among(n->op_type, measures); i++)
        latest = facts[n->reads[i]].provenance > latest ? facts[n->reads[i]].provenance : latest;
    bool multiplies_itself = !strcmp(n->op_type, "Mul") && n->input_count == 2 && n->reads[0] == n->reads[1];
    if (latest && (multiplies_itself || name_is_among(n->op_type, squares)))
        return FROM_PRODUCTS;
    return latest && !is_product(n) && name_is_among(n->op_type, activations) ? FROM_LAYERS : latest;
}

static bool casts_to_integer(const onnx_node *n) {
    for (size_t i = 0; i < n->attribute_count && !strcmp(n->op_type, "Cast"); i++)
        if (!strcmp(n->attributes[i].name, "to") && n->attributes[i].kind == ONNX_INT)
            return !dtype_is_float((dtype)n->attributes[i].ints[0]);
    return false;
}

/* A function or a subgraph may hold anything. */
static bool is_sensitive(const onnx_node *n, const value_facts *facts) {
    bool found =
        is_foreign(n) || n->read_count > n->input_count || name_is_among(n->op_type, sensitive) || casts_to_integer(n);
    for (size_t i = 0; i < n->output_count; i++)
        found |= n->output_symbols[i] && facts[n->output_symbols[i]].uses & USED_SENSITIVELY;
    bool is_layer = is_product(n) && n->input_count > 1 && facts[n->reads[1]].sums_many &&
                    facts[n->output_symbols[0]].provenance == FROM_LAYERS;
    return found && !is_layer && !name_is_among(n->op_type, measures);
}

/* How a node uses what it reads at `index`, given what is known of its own first output. */
static uint8_t use_of(const onnx_node *n, size_t index, value_facts output, bool sensitively) {
    if (is_foreign(n) || index >= n->input_count)
        return USED_OTHERWISE;
    if (index == 0 && name_is_among(n->op_type, views))
        return output.uses;
    bool precedes_layers = output.provenance < FROM_LAYERS;
    if (!is_product(n) || index > 1 || (index == 0 && name_is_among(n->op_type, convolutions)) ||
        (precedes_layers && sensitively))
        return USED_OTHERWISE;
    return USED_AS_WEIGHTS | (precedes_layers || sensitively ? SPARED_IF_SHORT : 0);
}

/* The summed axis is either one of a matrix, or all but the first of a convolution's filters. */
static bool may_sum_few(const shape *weights) {
    int64_t filter = 1;
    for (int axis = 1; axis < weights->rank; axis++)
        filter *= weights->dims[axis];
    if (weights->rank < 2 || filter <= SHORT_SUM_MAX)
        return true;
    const int64_t *matrix = weights->dims + weights->rank - 2;
    bool is_kernel = weights->rank > 3 && matrix[0] == matrix[1];
    return !is_kernel && (matrix[0] <= SHORT_SUM_MAX || matrix[1] <= SHORT_SUM_MAX);
}

static void find_uses(const onnx_graph *source, bool (*keeps_fp32)(void *user, const char *origin), void *user,
                      value_facts *facts) {
    for (size_t at = 0; at < source->order_count; at++) {
        const onnx_node *n = source->order[at];
        provenance found = provenance_of(n, facts);
        for (size_t i = 0; i < n->output_count; i++)
            facts[n->output_symbols[i]].provenance = n->output_symbols[i] ? found : FROM_INPUTS;
    }
    for (size_t i = 0; i < source->output_count; i++)
        facts[source->outputs[i].symbol].uses = USED_OTHERWISE;
    for (size_t at = source->order_count; at--;) {
        const onnx_node *n = source->order[at];
        bool kept = keeps_fp32 && keeps_fp32(user, n->name), sensitively = is_sensitive(n, facts);
        value_facts output = facts[n->output_symbols[0]];
        for (size_t i = 0; i < n->read_count; i++)
            facts[n->reads[i]].uses |=
                (kept ? USED_OTHERWISE : use_of(n, i, output, sensitively)) | (sensitively ? USED_SENSITIVELY : 0);
    }
}

status lower_find_product_weights(const onnx_model *model, const allocator *memory,
                                  bool (*keeps_fp32)(void *user, const char *origin), void *user, bool *narrows) {
    const onnx_graph *source = &model->graph;
    value_facts *facts = memory_zeroed(memory, model->symbol_count, sizeof *facts);
    TRY_ALLOC(facts);
    for (size_t i = 0; i < source->initializer_count; i++)
        facts[source->initializers[i].symbol].sums_many = !may_sum_few(&source->initializers[i].shape);
    find_uses(source, keeps_fp32, user, facts);
    for (size_t i = 0; i < source->initializer_count; i++) {
        const onnx_tensor *t = &source->initializers[i];
        uint8_t uses = facts[t->symbol].uses;
        narrows[i] = (uses & (USED_AS_WEIGHTS | USED_OTHERWISE)) == USED_AS_WEIGHTS &&
                     (t->type == INGOT_FLOAT32 || dtype_is_half(t->type)) && !t->sparse &&
                     (!(uses & SPARED_IF_SHORT) || facts[t->symbol].sums_many);
    }
    memory_free(memory, facts);
    return NULL;
}
