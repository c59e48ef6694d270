/* cuBLASLt's matrices are column-major, so it is asked for the transpose of our result: b' times a'. */
#include "backends/cuda/library/cublas.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/arith.h"

enum {
    COMPUTE_FP32 = 68,
    COMPUTE_FP64 = 70,
    COMPUTE_INT32 = 72,
    COMPUTE_TF32 = 77,
    LAYOUT_BATCH_COUNT = 5,
    LAYOUT_BATCH_STRIDE = 6,
    MATMUL_TRANSPOSES_FIRST = 3,
    MATMUL_EPILOGUE = 7,
    MATMUL_BIAS = 8,
    EPILOGUE_NONE = 1,
    EPILOGUE_RELU = 2,
    EPILOGUE_BIAS = 4,
    EPILOGUE_GELU = 32,
    PREFER_WORKSPACE_BYTES = 1,
    PREFER_REDUCTIONS = 3,
    PREFER_ALIGNMENT_FIRST = 5,
    REDUCE_IN_COMPUTE_TYPE = 2,
    /* An algorithm is its number and eight settings, of which the last two have 16 bits. */
    SETTING_COUNT = 9,
    SETTING_FIRST_SHORT = 7,
    RANKED_MAX = 12,
    SHARED_HANDLES_MAX = 64,
    WORKSPACE_BYTES_MAX = 16 << 20
};

typedef struct algorithm {
    uint64_t opaque[8];
} algorithm;

typedef struct ranked_algorithm {
    algorithm algorithm;
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
} ranked_algorithm;

/* clang-format off */
#define CUBLAS_FUNCTIONS(X) \
    X(create, cublasLtCreate, (void **)) \
    X(destroy, cublasLtDestroy, (void *)) \
    X(property, cublasLtGetProperty, (int, int *)) \
    X(layout_create, cublasLtMatrixLayoutCreate, (void **, int, uint64_t, uint64_t, int64_t)) \
    X(layout_set, cublasLtMatrixLayoutSetAttribute, (void *, int, const void *, size_t)) \
    X(layout_destroy, cublasLtMatrixLayoutDestroy, (void *)) \
    X(operation_create, cublasLtMatmulDescCreate, (void **, int, int)) \
    X(operation_set, cublasLtMatmulDescSetAttribute, (void *, int, const void *, size_t)) \
    X(operation_destroy, cublasLtMatmulDescDestroy, (void *)) \
    X(preference_create, cublasLtMatmulPreferenceCreate, (void **)) \
    X(preference_set, cublasLtMatmulPreferenceSetAttribute, (void *, int, const void *, size_t)) \
    X(preference_destroy, cublasLtMatmulPreferenceDestroy, (void *)) \
    X(rank, cublasLtMatmulAlgoGetHeuristic, (void *, void *, void *, void *, void *, void *, void *, int, ranked_algorithm *, int *)) \
    X(algorithm_init, cublasLtMatmulAlgoInit, (void *, int, int, int, int, int, int, int, algorithm *)) \
    X(algorithm_set, cublasLtMatmulAlgoConfigSetAttribute, (algorithm *, int, const void *, size_t)) \
    X(algorithm_get, cublasLtMatmulAlgoConfigGetAttribute, (const algorithm *, int, void *, size_t, size_t *)) \
    X(algorithm_check, cublasLtMatmulAlgoCheck, (void *, void *, void *, void *, void *, void *, const algorithm *, ranked_algorithm *)) \
    X(matmul, cublasLtMatmul, (void *, void *, const void *, const void *, void *, const void *, void *, const void *, \
                               const void *, void *, void *, void *, const algorithm *, void *, size_t, void *))
/* clang-format on */

typedef struct cublas {
    CUBLAS_FUNCTIONS(VENDOR_MEMBER)
    void *handle; /* NULL if the library did not load */
} cublas;

#define SYMBOL(name, symbol, parameters) {#symbol, offsetof(cublas, name)},
static const vendor_symbol symbols[] = {CUBLAS_FUNCTIONS(SYMBOL)};

const vendor_library cublas_library = {
    .title = "cuBLASLt",
    .remedies = {"install Ingot's [cuda13] extra, or run: pip install nvidia-cublas",
                 "install Ingot's [cuda12] extra, or run: pip install nvidia-cublas-cu12"},
    .file_names = {PER_SYSTEM("libcublasLt.so.13", "cublasLt64_13.dll"),
                   PER_SYSTEM("libcublasLt.so.12", "cublasLt64_12.dll")},
    .wheel = "cublas",
    .symbols = symbols,
    .symbol_count = COUNT_OF(symbols),
    .first_needs_cuda_13 = true,
};

status cublas_version(int driver_major, size_t *out) {
    cublas api;
    TRY(vendor_load(&cublas_library, driver_major, &api));
    *out = vendor_version(api.property);
    return NULL;
}

/* Each GPU's primary context has one handle for the life of the process. Destroying one waits for the whole GPU, which
 * spoils any CUDA graph that is being captured. */
static int share_handle(cuda_device *d, cublas *api) {
    static mutex lock;
    static struct shared_handle {
        int (*create)(void **); /* tells copies of the library apart */
        int cuda_index;
        void *handle;
    } shared[SHARED_HANDLES_MAX];
    struct shared_handle *at = shared, *const end = shared + COUNT_OF(shared);
    mutex_lock(&lock);
    while (at < end && at->handle && (at->create != api->create || at->cuda_index != d->base.cuda_index))
        at++;
    api->handle = at < end ? at->handle : NULL;
    int result = api->handle ? 0 : api->create(&api->handle);
    if (!result && at < end)
        *at = (struct shared_handle){api->create, d->base.cuda_index, api->handle};
    mutex_unlock(&lock);
    return result;
}

static status cublas_open(cuda_device *d, cublas *api) {
    TRY(vendor_load(&cublas_library, d->api.major, api));
    thread_state entered = cuda_enter(d);
    int result = d->borrows_context ? api->create(&api->handle) : share_handle(d, api);
    cuda_leave(d, entered);
    return result ? status_make(INGOT_DEVICE_ERROR, "cuBLASLt did not start (status %d)", result) : NULL;
}

bool cublas_available(device *base) {
    cuda_device *d = cuda_device_of(base);
    if (!base->runs)
        return true;
    mutex_lock(&d->vendor_lock);
    status failure = NULL;
    if (!d->cublas && (d->cublas = memory_zeroed(base->allocator, 1, sizeof *d->cublas)))
        failure = cublas_open(d, d->cublas);
    bool available = d->cublas && d->cublas->handle;
    mutex_unlock(&d->vendor_lock);
    if (failure)
        report(d->reporter, INGOT_LOG_WARNING, "matrix products will be slow: %s", ingot_status_message(failure));
    ingot_status_destroy(failure);
    return available;
}

void cublas_release(cuda_device *d) {
    if (d->cublas && d->cublas->handle && d->borrows_context && !d->context_has_ended)
        d->cublas->destroy(d->cublas->handle);
    memory_free(d->base.allocator, d->cublas);
}

/* In the library's order. */
enum { FIRST, SECOND, RESIDUAL, RESULT, MATRIX_COUNT };

typedef struct gemm_part {
    part part;
    cuda_device *device;
    void *operation, *layouts[MATRIX_COUNT];
    location matrices[MATRIX_COUNT], workspace;
    int types[MATRIX_COUNT], alignments[MATRIX_COUNT], compute, scale_type;
    ranked_algorithm chosen;
    bool has_bias, moves;
    library_bias bias;
    double alpha, beta; /* each holds the bits of the scale type */
} gemm_part;

static int type_code(dtype type) {
    static const int codes[DTYPE_COUNT] = {
        [INGOT_FLOAT32] = 0, [INGOT_FLOAT64] = 1,   [INGOT_FLOAT16] = 2,      [INGOT_INT8] = 3,
        [INGOT_INT32] = 10,  [INGOT_BFLOAT16] = 14, [INGOT_FLOAT8E4M3FN] = 28};
    return codes[type];
}

static void release_gemm(part *self) {
    gemm_part *g = (gemm_part *)self;
    for (int m = 0; m < MATRIX_COUNT; m++)
        if (g->layouts[m])
            g->device->cublas->layout_destroy(g->layouts[m]);
    if (g->operation)
        g->device->cublas->operation_destroy(g->operation);
}

static int describe_matrix(gemm_part *g, int m, const view *v) {
    const cublas *api = g->device->cublas;
    int32_t transposed = v->shape.dims[2] > 1 ? v->strides[2] != 1 : m < RESIDUAL && v->strides[1] == 1;
    int64_t run = v->shape.dims[transposed ? 1 : 2], lines = v->shape.dims[transposed ? 2 : 1];
    int64_t pitch = lines > 1 ? v->strides[transposed ? 2 : 1] : round_up(run, dtype_size(v->type) == 1 ? 16 : 8);
    int32_t batch = (int32_t)v->shape.dims[0];
    g->matrices[m] = location_of(v);
    g->types[m] = type_code(v->type);
    g->alignments[m] = view_alignment_bytes(v);
    if (pitch < run || v->shape.dims[0] > INT32_MAX ||
        api->layout_create(&g->layouts[m], g->types[m], (uint64_t)run, (uint64_t)lines, pitch))
        return 1;
    if (m < RESIDUAL && api->operation_set(g->operation, MATMUL_TRANSPOSES_FIRST + m, &transposed, sizeof transposed))
        return 1;
    return batch > 1 && (api->layout_set(g->layouts[m], LAYOUT_BATCH_COUNT, &batch, sizeof batch) ||
                         api->layout_set(g->layouts[m], LAYOUT_BATCH_STRIDE, v->strides, sizeof *v->strides));
}

static bool describe(gemm_part *g, const gemm *problem) {
    const cublas *api = g->device->cublas;
    const library_epilogue *e = &problem->epilogue;
    dtype scale_type = dtype_computed(problem->result.type);
    g->scale_type = type_code(scale_type);
    g->compute = scale_type == INGOT_FLOAT64                                ? COMPUTE_FP64
                 : scale_type == INGOT_INT32                                ? COMPUTE_INT32
                 : problem->a.type == INGOT_FLOAT32 && problem->allows_tf32 ? COMPUTE_TF32
                                                                            : COMPUTE_FP32;
    scalar_store(scale_type, &g->alpha, 0, scalar_cast((scalar){.f = e->scale}, INGOT_FLOAT64, scale_type));
    scalar_store(scale_type, &g->beta, 0, scalar_cast((scalar){.f = e->has_residual}, INGOT_FLOAT64, scale_type));
    uint32_t epilogue = (e->has_bias ? EPILOGUE_BIAS : 0) | (e->activation == ACTIVATION_RELU ? EPILOGUE_RELU : 0) |
                        (e->activation == ACTIVATION_GELU_TANH ? EPILOGUE_GELU : 0);
    epilogue = epilogue ? epilogue : EPILOGUE_NONE;
    return !api->operation_create(&g->operation, g->compute, g->scale_type) &&
           !api->operation_set(g->operation, MATMUL_EPILOGUE, &epilogue, sizeof epilogue) &&
           !describe_matrix(g, FIRST, &problem->b) && !describe_matrix(g, SECOND, &problem->a) &&
           !describe_matrix(g, RESIDUAL, e->has_residual ? &e->residual : &problem->result) &&
           !describe_matrix(g, RESULT, &problem->result);
}

/* Leaves out algorithms that add partial sums in place or in 16 bits: they are neither exact nor repeatable. */
static int rank_algorithms(const preparation *with, const gemm_part *g, int wanted, ranked_algorithm *out) {
    const cublas *api = g->device->cublas;
    uint64_t workspace_bytes = (uint64_t)min_i64(with->workspace_limit_bytes, WORKSPACE_BYTES_MAX);
    uint32_t reductions = REDUCE_IN_COMPUTE_TYPE;
    void *preference, *const *l = g->layouts;
    int count = 0;
    if (api->preference_create(&preference))
        return 0;
    api->preference_set(preference, PREFER_WORKSPACE_BYTES, &workspace_bytes, sizeof workspace_bytes);
    api->preference_set(preference, PREFER_REDUCTIONS, &reductions, sizeof reductions);
    for (int m = 0; m < MATRIX_COUNT; m++)
        api->preference_set(preference, PREFER_ALIGNMENT_FIRST + m, &g->alignments[m], sizeof g->alignments[m]);
    int result = api->rank(api->handle, g->operation, l[0], l[1], l[2], l[3], preference, wanted, out, &count);
    api->preference_destroy(preference);
    return result ? 0 : count;
}

static size_t setting_bytes(int setting) {
    return setting < SETTING_FIRST_SHORT ? sizeof(uint32_t) : sizeof(uint16_t);
}

static void propose_algorithm(const cublas *api, const algorithm *a, const char *prefix, candidates *out) {
    unsigned s[SETTING_COUNT] = {0};
    size_t written;
    for (int k = 0; k < SETTING_COUNT; k++)
        api->algorithm_get(a, k, &s[k], setting_bytes(k), &written);
    candidates_add(out, "%s algorithm=%u,%u,%u,%u,%u,%u,%u,%u,%u", prefix, s[0], s[1], s[2], s[3], s[4], s[5], s[6],
                   s[7], s[8]);
}

void cublas_propose(const preparation *with, const gemm *problem, const char *prefix, int count, candidates *out) {
    gemm_part g = {.device = cuda_device_of(with->device)};
    ranked_algorithm ranked[RANKED_MAX];
    if (!with->device->runs || !out->timed || out->count >= out->limit)
        return;
    thread_state entered = cuda_enter(g.device);
    int found = describe(&g, problem) ? rank_algorithms(with, &g, (int)min_i64(count + 1, RANKED_MAX), ranked) : 0;
    for (int i = 1; i < found; i++)
        propose_algorithm(g.device->cublas, &ranked[i].algorithm, prefix, out);
    release_gemm(&g.part);
    cuda_leave(g.device, entered);
}

/* The library's check does not see addresses, so a named algorithm is trusted only with aligned ones. */
static bool use_named_algorithm(const preparation *with, gemm_part *g, const char *settings) {
    const cublas *api = g->device->cublas;
    void *const *l = g->layouts;
    algorithm named;
    for (int k = 0; k < SETTING_COUNT; k++) {
        char *end;
        uint32_t value = (uint32_t)strtoul(settings, &end, 10);
        settings = end + (*end == ',');
        if (k ? api->algorithm_set(&named, k, &value, setting_bytes(k))
              : api->algorithm_init(api->handle, g->compute, g->scale_type, g->types[0], g->types[1], g->types[2],
                                    g->types[3], (int)value, &named))
            return false;
    }
    for (int m = 0; m < MATRIX_COUNT; m++)
        if (g->alignments[m] < 16)
            return false;
    if (api->algorithm_check(api->handle, g->operation, l[0], l[1], l[2], l[3], &named, &g->chosen))
        return false;
    g->chosen.algorithm = named;
    return (int64_t)g->chosen.workspace_bytes <= min_i64(with->workspace_limit_bytes, WORKSPACE_BYTES_MAX);
}

static bool choose_algorithm(const preparation *with, gemm_part *g, const char *config) {
    const char *named = config_find(config, "algorithm");
    return (named && use_named_algorithm(with, g, named)) || rank_algorithms(with, g, 1, &g->chosen);
}

static status enqueue_gemm(part *self, const invocation *where) {
    gemm_part *g = (gemm_part *)self;
    const cublas *api = g->device->cublas;
    if (!cuda_library_call_due(where->queue, g->moves))
        return NULL;
    void *at[MATRIX_COUNT], *const *l = g->layouts, *bias = g->has_bias ? library_bias_address(&g->bias, where) : NULL;
    for (int m = 0; m < MATRIX_COUNT; m++)
        at[m] = location_address(g->matrices[m], where);
    void *workspace = g->chosen.workspace_bytes ? location_address(g->workspace, where) : NULL;
    thread_state entered = cuda_enter(g->device);
    int result = bias ? api->operation_set(g->operation, MATMUL_BIAS, &bias, sizeof bias) : 0;
    if (!result)
        result = api->matmul(api->handle, g->operation, &g->alpha, at[0], l[0], at[1], l[1], &g->beta, at[2], l[2],
                             at[3], l[3], &g->chosen.algorithm, workspace, g->chosen.workspace_bytes, where->stream);
    cuda_leave(g->device, entered);
    return result ? status_make(INGOT_DEVICE_ERROR, "cuBLASLt failed with status %d", result) : NULL;
}

status cublas_append(sequence *to, const gemm *problem, const char *config, cublas_scratch *scratch) {
    const preparation *with = to->with;
    if (!cublas_available(with->device))
        return unsuited("cuBLASLt is missing");
    gemm_part *g = ARENA_NEW(with->arena, gemm_part, 1);
    TRY_ALLOC(g);
    *g =
        (gemm_part){{enqueue_gemm, release_gemm}, cuda_device_of(with->device), .has_bias = problem->epilogue.has_bias};
    if (g->has_bias)
        TRY(library_bias_prepare(to, &problem->epilogue.bias, 2, problem->result.type, &g->bias));
    if (!with->device->runs)
        return NULL;
    sequence_append_part(to, &g->part);
    thread_state entered = cuda_enter(g->device);
    bool possible = describe(g, problem) && choose_algorithm(with, g, config);
    cuda_leave(g->device, entered);
    if (!possible)
        return unsuited("cuBLASLt has no algorithm for this product");
    int64_t workspace_bytes = (int64_t)g->chosen.workspace_bytes;
    if (workspace_bytes > scratch->size_bytes)
        *scratch = (cublas_scratch){sequence_reserve(to, workspace_bytes), workspace_bytes};
    g->workspace = scratch->at;
    g->moves = g->has_bias && location_moves(to, g->bias.at);
    for (int m = 0; m < MATRIX_COUNT; m++)
        g->moves |= location_moves(to, g->matrices[m]);
    return NULL;
}
