#include "engine/weights.h"

#include <math.h>
#include <stdatomic.h>

#include "base/arith.h"
#include "base/thread.h"
#include "engine/encode.h"
#include "onnx/coded.h"
#include "onnx/split.h"
#include "ops/lower.h"

enum {
    /* The graph may hold a tensor of this size itself, so it is narrowed before the split. */
    EARLY_BYTES_MAX = 64 << 10,
    PIECE_BYTES = 2 << 20,
    PARALLEL_BYTES_MIN = 16 << 20,
    PIECES_PER_REPORT = 128,
    LANES = 8
};

typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t signed_words __attribute__((vector_size(4 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

#define SELECT(mask, yes, no) (((words)(mask) & (yes)) | (~(words)(mask) & (no)))

/* float16_narrow or bfloat16_narrow on LANES values. Marks the lanes where a finite value became infinite. */
static inline void narrow_lanes(dtype to, const void *from, void *into, words *overflowed) {
    words bits, narrow;
    memcpy(&bits, from, sizeof bits);
    words magnitude = bits & 0x7fffffff;
    signed_words size = (signed_words)magnitude;
    if (to == INGOT_BFLOAT16) {
        narrow = SELECT(size > 0x7f800000, bits >> 16 | 0x40, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
        *overflowed |= (words)((size >= 0x7f7f8000) & (size < 0x7f800000));
    } else {
        narrow = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
        narrow = SELECT(size < 0x38800000, (words)((floats)magnitude + 0.5f) - 0x3f000000, narrow);
        narrow = SELECT(size >= 0x47800000, 0x7c00 | ((words)(size > 0x7f800000) & 0x200), narrow);
        narrow |= bits >> 16 & 0x8000;
        *overflowed |= (words)((size >= 0x477ff000) & (size < 0x7f800000));
    }
    halves packed = __builtin_convertvector(narrow, halves);
    memcpy(into, &packed, sizeof packed);
}

/* Returns whether every value fits. */
static bool narrow_floats(dtype to, const char *from, char *into, int64_t count) {
    words overflowed = {0};
    int64_t done = 0;
    for (; done + LANES <= count; done += LANES)
        narrow_lanes(to, from + 4 * done, into + 2 * done, &overflowed);
    float rest[LANES] = {0};
    memcpy(rest, from + 4 * done, (size_t)(count - done) * 4);
    narrow_lanes(to, rest, rest, &overflowed);
    memcpy(into + 2 * done, rest, (size_t)(count - done) * 2);
    uint32_t any = 0;
    for (int lane = 0; lane < LANES; lane++)
        any |= overflowed[lane];
    return !any;
}

typedef struct narrowing {
    bool deferred;            /* the tensor is described as narrow, and its bytes are still the source's */
    encoding encoding;        /* if it is to be coded */
    atomic_llong pieces_left; /* likewise */
    atomic_bool overflowed;
} narrowing;

typedef struct piece {
    const onnx_weight *weight;
    int64_t start; /* a byte of the stored tensor, or the first filter or column to encode */
} piece;

typedef struct gathering {
    onnx_model *source;
    const ingot_options *options;
    const weight_coding *codings; /* by initializer; may be NULL */
    arena scratch;
    narrowing *narrowings; /* by initializer */
    char *region;
    LIST(piece) pieces;
    size_t first_piece;
} gathering;

static dtype half_type(precision of) {
    return of == PRECISION_FP16                               ? INGOT_FLOAT16
           : of == PRECISION_BF16 || of == PRECISION_ANY_HALF ? INGOT_BFLOAT16
                                                              : INGOT_DTYPE_NONE;
}

static status narrow_tensor(gathering *g, onnx_tensor *t, dtype to, narrowing *state) {
    state->deferred = t->size_bytes > EARLY_BYTES_MAX;
    t->stored = to;
    t->size_bytes /= 2;
    if (state->deferred)
        return NULL;
    char *narrow = arena_allocate(&g->scratch, (size_t)t->size_bytes, 1);
    TRY_ALLOC(narrow);
    state->overflowed = !narrow_floats(to, t->bytes, narrow, t->size_bytes / 2);
    t->bytes = narrow;
    return NULL;
}

static void code_tensor(const gathering *g, onnx_tensor *t, const weight_coding *how, narrowing *state) {
    const dtype half = half_type(g->options->precision);
    state->deferred = true;
    state->encoding = (encoding){t, t->stored, t->stored == INGOT_FLOAT32 ? half : t->stored, how};
    t->stored = g->options->eight_bits;
    t->scale_axis = how->scale_axis;
    t->factor_axis = how->channel_scales ? how->channel_axis : -1;
    t->size_bytes = onnx_coded_layout(t).end;
}

static status choose_narrowing(gathering *g) {
    onnx_graph *main_graph = &g->source->graph;
    dtype to = half_type(g->options->precision), earlier = INGOT_DTYPE_NONE;
    bool *narrows = ARENA_NEW(&g->scratch, bool, main_graph->initializer_count);
    g->narrowings = ARENA_NEW(&g->scratch, narrowing, main_graph->initializer_count);
    TRY_ALLOC(narrows && g->narrowings);
    if (to)
        TRY(lower_find_product_weights(g->source, g->scratch.allocator, options_keep_fp32, (void *)g->options,
                                       narrows));
    for (size_t i = 0; i < main_graph->initializer_count; i++) {
        onnx_tensor *t = &main_graph->initializers[i];
        const bool codes = g->codings && g->codings[i].applies;
        if (t->stored != t->type && (!narrows[i] || t->stored != to) && !(codes && t->stored == g->options->eight_bits))
            earlier = t->stored;
        if (codes && !onnx_tensor_is_coded(t))
            code_tensor(g, t, &g->codings[i], &g->narrowings[i]);
        else if (narrows[i] && t->stored == INGOT_FLOAT32 && t->size_bytes)
            TRY(narrow_tensor(g, t, to, &g->narrowings[i]));
    }
    if (earlier)
        report(&g->options->reporter, INGOT_LOG_WARNING,
               "this engine's weights are already rounded to %s; build from the ONNX model for their full precision",
               ingot_dtype_name(earlier));
    return NULL;
}

/* NULL unless the tensor's narrowing was deferred. */
static narrowing *deferred_narrowing(const gathering *g, const onnx_tensor *t) {
    size_t index = ((uintptr_t)t - (uintptr_t)g->source->graph.initializers) / sizeof *t;
    return index < g->source->graph.initializer_count && g->narrowings[index].deferred ? &g->narrowings[index] : NULL;
}

/* The source of the lines may be spread over the whole tensor, so that is given back after the last of them. */
static void encode_piece(const gathering *g, const piece *p, narrowing *state) {
    const onnx_tensor *t = p->weight->tensor;
    const int64_t left = t->shape.dims[t->scale_axis] - p->start;
    if (!encode_lines(&state->encoding, p->start, min_i64(left, ENCODED_LINES_MAX),
                      g->region + p->weight->offset_bytes))
        state->overflowed = true;
    if (!--state->pieces_left)
        onnx_model_evict(g->source, t->bytes, (size_t)(shape_elements(&t->shape) * dtype_size(state->encoding.source)));
}

static void copy_piece(void *user, int64_t task, int worker) {
    (void)worker;
    const gathering *g = user;
    const piece *p = &g->pieces.items[g->first_piece + (size_t)task];
    const onnx_tensor *t = p->weight->tensor;
    narrowing *state = deferred_narrowing(g, t);
    if (state && state->encoding.tensor) {
        encode_piece(g, p, state);
        return;
    }
    int64_t size_bytes = min_i64(PIECE_BYTES, t->size_bytes - p->start), scale = state ? 2 : 1;
    const char *from = (const char *)t->bytes + scale * p->start;
    char *into = g->region + p->weight->offset_bytes + p->start;
    if (!state)
        memcpy(into, from, (size_t)size_bytes);
    else if (!narrow_floats(t->stored, from, into, size_bytes / 2))
        state->overflowed = true;
    onnx_model_evict(g->source, from, (size_t)(scale * size_bytes));
}

/* Lists the pieces to copy, and zeroes the gaps between them. */
static status list_pieces(gathering *g, const onnx_split *split) {
    int64_t end = 0;
    for (size_t i = 0; i < split->weight_count; i++) {
        const onnx_weight *weight = &split->weights[i];
        memset(g->region + end, 0, (size_t)(weight->offset_bytes - end));
        end = weight->offset_bytes + weight->tensor->size_bytes;
        const onnx_tensor *t = weight->tensor;
        narrowing *state = deferred_narrowing(g, t);
        const bool encodes = state && state->encoding.tensor;
        const int64_t length = encodes ? t->shape.dims[t->scale_axis] : t->size_bytes;
        if (encodes)
            state->pieces_left = ceil_div(length, ENCODED_LINES_MAX);
        for (int64_t start = 0; start < length; start += encodes ? ENCODED_LINES_MAX : PIECE_BYTES)
            TRY_ALLOC(LIST_PUSH(&g->scratch, &g->pieces, (piece){weight, start}));
    }
    memset(g->region + end, 0, (size_t)(split->region_bytes - end));
    return NULL;
}

static status copy_pieces(gathering *g, int threads) {
    thread_pool *pool = NULL;
    status failure = thread_pool_create(g->scratch.allocator, threads, &pool);
    for (; !failure && g->first_piece < g->pieces.count; g->first_piece += PIECES_PER_REPORT) {
        thread_pool_run(pool, min_i64(PIECES_PER_REPORT, (int64_t)(g->pieces.count - g->first_piece)), copy_piece, g);
        failure = report_progress(&g->options->reporter, "reading weights", g->first_piece, g->pieces.count);
    }
    thread_pool_destroy(pool);
    return failure;
}

static const char *first_reader(const onnx_graph *in, const char *name) {
    for (size_t n = 0; n < in->node_count; n++)
        for (size_t i = 0; i < in->nodes[n].input_count; i++)
            if (!strcmp(in->nodes[n].inputs[i], name))
                return in->nodes[n].name;
    return "";
}

static void warn_of_overflow(const gathering *g) {
    const onnx_graph *main_graph = &g->source->graph;
    for (size_t i = 0; i < main_graph->initializer_count; i++) {
        const onnx_tensor *t = &main_graph->initializers[i];
        const dtype narrow = g->narrowings[i].encoding.tensor ? g->narrowings[i].encoding.narrow : t->stored;
        if (g->narrowings[i].overflowed)
            report(&g->options->reporter, INGOT_LOG_WARNING,
                   "weight '%s' has values that do not fit in %s and become infinite; use --keep-fp32 '%s'%s", t->name,
                   ingot_dtype_name(narrow), first_reader(main_graph, t->name),
                   narrow == INGOT_FLOAT16 ? " or --precision bf16" : "");
    }
}

static status gather(gathering *g, gathered_model *out) {
    TRY(choose_narrowing(g));
    onnx_split split = {.graph = out->graph};
    status failure = onnx_model_split(g->source, &g->scratch, &split);
    out->graph = split.graph;
    TRY(failure);
    out->region_bytes = (size_t)split.region_bytes;
    out->region = g->region = memory_allocate(g->scratch.allocator, out->region_bytes);
    if (!out->region)
        return status_make(INGOT_OUT_OF_MEMORY, "out of host memory: the weights need %zu bytes", out->region_bytes);
    TRY(list_pieces(g, &split));
    TRY(copy_pieces(g, split.region_bytes < PARALLEL_BYTES_MIN ? 1 : g->options->threads));
    warn_of_overflow(g);
    return NULL;
}

status weights_gather(onnx_model *source, const ingot_options *options, const weight_coding *codings,
                      gathered_model *out) {
    gathering g = {source, options, codings, {options->arena.allocator}};
    *out = (gathered_model){.graph = {options->arena.allocator}};
    status failure = gather(&g, out);
    arena_release(&g.scratch);
    return failure;
}

void gathered_model_release(gathered_model *gathered) {
    memory_free(gathered->graph.allocator, gathered->region);
    text_release(&gathered->graph);
    gathered->region = NULL;
}
