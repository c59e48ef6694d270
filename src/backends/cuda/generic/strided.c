/* The kernels that take strided tensors and no fused program (generic/strided_arguments.h). */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/generic/map.h"
#include "backends/cuda/generic/opaque.h"
#include "backends/cuda/generic/row.h"
#include "backends/cuda/generic/strided_arguments.h"
#include "backends/cuda/library/library_epilogue.h"
#include "base/arith.h"
#include "plan/step.h"

_Static_assert((int)STRIDED_RANK == RANK_MAX, "a strided kernel takes any rank");

enum { IN_ORDER_LENGTH_MAX = 16, SCAN_STRETCH_MIN = 16, BUSY_THREADS = 1 << 16 };

/* The kernel sees each tensor's element as T0, T1 or T2, the last tensor's in registers as Value, and `kind` as Op. */
static status request(sequence *to, const char *entry, const view *const *tensors, int count, reduce_kind kind,
                      bool descending, kernel_call *call) {
    text source = {.allocator = to->with->device->allocator};
    text_print(&source, "#include \"generic/statistics.cuh\"\n#include \"generic/strided_arguments.h\"\n");
    for (int t = 0; t < count; t++)
        cuda_print_type(&source, (const char *[]){"T0", "T1", "T2"}[t], tensors[t]->type);
    text_print(&source, "namespace given {\ntypedef %s Value;\n", cuda_value_type(tensors[count - 1]->type));
    row_print_reduction(&source, kind, "Value", "Op");
    text_print(&source, "}\n");
    PRINT_CONSTANTS(&source, {"DESCENDING", descending});
    return cuda_kernel_request(to->with->device, entry, &source, 0, &call->kernel);
}

static status append(sequence *to, kernel_call *call, int64_t threads) {
    int64_t blocks = ceil_div(threads, STRIDED_THREADS);
    if (blocks > INT32_MAX)
        return unsuited("the tensor needs too many blocks");
    call->grid = (cuda_grid){{(unsigned)blocks, 1, 1}, STRIDED_THREADS};
    return blocks ? sequence_append_kernel(to, call) : NULL;
}

typedef struct strided_call {
    strided_arguments arguments;
    location pointers[STRIDED_POINTERS];
    kernel_call call;
} strided_call;

/* The last tensor gives the shape. */
static void strided_open(strided_call *out, const view *const *tensors, int count, int axis) {
    const shape *of = &tensors[count - 1]->shape;
    strided_arguments *a = &out->arguments;
    *a = (strided_arguments){.count = 1, .length = of->dims[axis]};
    out->call = (kernel_call){
        .arguments = a, .arguments_bytes = sizeof *a, .pointers = out->pointers, .pointer_count = STRIDED_POINTERS};
    for (int t = 0; t < STRIDED_POINTERS; t++)
        out->pointers[t] = t < count ? location_of(tensors[t]) : FAULT_FLAG;
    for (int t = 0; t < count; t++)
        a->steps[t] = tensors[t]->strides[axis];
    for (int n = 0; n < of->rank; n++) {
        if (n == axis || of->dims[n] == 1)
            continue;
        for (int t = 0; t < count; t++)
            a->strides[t][a->rank] = tensors[t]->strides[n];
        a->count *= a->dims[a->rank++] = of->dims[n];
    }
}

static status build_scan(sequence *to, const step *s) {
    const view *tensors[] = {&s->output, &s->operands[0]};
    strided_call l;
    strided_open(&l, tensors, 2, s->attributes.scan.axis);
    strided_arguments *a = &l.arguments;
    for (a->size = 1;
         a->size < STRIDED_THREADS && a->size * SCAN_STRETCH_MIN < a->length && a->size * a->count < BUSY_THREADS;)
        a->size *= 2;
    TRY(request(to, "generic/scan", tensors, 2, s->attributes.scan.kind, false, &l.call));
    return append(to, &l.call, a->count * a->size);
}

static status build_sort(sequence *to, const step *s) {
    const view *tensors[] = {&s->output, &s->operands[0]};
    strided_call l;
    strided_open(&l, tensors, 2, s->attributes.sort.axis);
    strided_arguments *a = &l.arguments;
    a->kept = s->result.dims[s->attributes.sort.axis];
    TRY(request(to, "generic/sort", tensors, 2, REDUCE_SUM, s->attributes.sort.descending, &l.call));
    for (int k = 3; k < STRIDED_POINTERS && a->length > SORT_RUN; k++)
        l.pointers[k] = sequence_reserve(to, a->count * a->length * (int64_t)sizeof(int64_t));
    for (int64_t sorted = SORT_RUN; !a->pass; sorted *= 2) {
        a->pass = sorted >= a->length;
        TRY(append(to, &l.call, a->count * a->length));
        a->size = sorted;
        location written = l.pointers[4];
        l.pointers[4] = l.pointers[3];
        l.pointers[3] = written;
    }
    return NULL;
}

static status copy_scattered(sequence *to, const step *s) {
    const view *tensors[] = {&s->output, &s->operands[0]};
    if (!to->with->plan->buffers[s->output.buffer].updates)
        return map_append_copy(to, tensors[1], tensors[0]);
    strided_call l;
    strided_open(&l, tensors, 2, 0);
    l.arguments.count = shape_elements(&s->output.shape) * dtype_size(s->output.type);
    text source = {.allocator = to->with->device->allocator};
    TRY(cuda_kernel_request(to->with->device, "generic/copy_unless_same", &source, 0, &l.call.kernel));
    return append(to, &l.call, min_i64(ceil_div(l.arguments.count, 16), 4 * BUSY_THREADS));
}

static status build_scatter(sequence *to, const step *s) {
    const view *tensors[] = {&s->output, &s->operands[1], &s->operands[2]};
    strided_call l;
    strided_open(&l, tensors, 3, s->attributes.scatter.axis);
    strided_arguments *a = &l.arguments;
    a->size = s->output.shape.dims[s->attributes.scatter.axis];
    TRY(copy_scattered(to, s));
    TRY(request(to, "generic/scatter", tensors, 3, s->attributes.scatter.kind, false, &l.call));
    if (s->attributes.scatter.kind != REDUCE_REPLACE || a->length <= IN_ORDER_LENGTH_MAX || a->length > INT32_MAX)
        return append(to, &l.call, a->count);
    l.pointers[3] = sequence_reserve(to, a->count * a->size * (int64_t)sizeof(int));
    for (a->pass = SCATTER_CLEAR; a->pass <= SCATTER_WRITE; a->pass++)
        TRY(append(to, &l.call, a->count * a->length));
    return NULL;
}

static bool works_along_axis(const step *s) {
    return s->kind == STEP_OPAQUE &&
           (s->op->id == PRIMITIVE_SCAN || s->op->id == PRIMITIVE_SORT || s->op->id == PRIMITIVE_SCATTER);
}

static void propose_along_axis(const preparation *with, const step *s, candidates *out) {
    (void)with;
    if (works_along_axis(s) && !(out->timed && s->op->id == PRIMITIVE_SORT && top_k_accepts(s)))
        candidates_add(out, "lines");
}

static status build_along_axis(sequence *to, const step *s, const char *config) {
    (void)config;
    if (!works_along_axis(s))
        return unsuited("not a scan, a sort or a scatter");
    return (s->op->id == PRIMITIVE_SCAN ? build_scan : s->op->id == PRIMITIVE_SORT ? build_sort : build_scatter)(to, s);
}

static naive_gemm_arguments describe_convolution(const step *s) {
    const view *x = &s->operands[0], *weights = &s->operands[1];
    const conv_attributes *how = &s->attributes.conv;
    naive_gemm_arguments a = {.group_outputs = s->result.dims[1] / how->groups};
    for (int axis = 0; axis < 2 + SPATIAL_MAX; axis++) {
        bool real = axis < s->result.rank;
        a.result_dims[axis] = real ? s->result.dims[axis] : 1;
        a.x_dims[axis] = real ? x->shape.dims[axis] : 1;
        a.weight_dims[axis] = real ? weights->shape.dims[axis] : 1;
        a.x_strides[axis] = real ? x->strides[axis] : 0;
        a.weight_strides[axis] = real ? weights->strides[axis] : 0;
    }
    for (int axis = 0; axis < s->result.rank - 2; axis++) {
        a.strides[axis] = how->strides[axis];
        a.dilations[axis] = how->dilations[axis];
        a.pads[axis] = how->pads_before[axis];
    }
    return a;
}

/* As a convolution with one tap, over an image whose axes are the batch and the rows. */
static naive_gemm_arguments describe_matmul(const step *s) {
    const view *a = &s->operands[0], *b = &s->operands[1];
    int64_t batch = s->result.dims[0], rows = s->result.dims[1], columns = s->result.dims[2], depth = a->shape.dims[2];
    return (naive_gemm_arguments){.result_dims = {1, columns, batch, rows, 1},
                                  .x_dims = {1, depth, batch, rows, 1},
                                  .weight_dims = {columns, depth, 1, 1, 1},
                                  .x_strides = {0, a->strides[2], a->strides[0], a->strides[1]},
                                  .weight_strides = {b->strides[2], b->strides[1]},
                                  .strides = {1, 1, 1},
                                  .group_outputs = columns,
                                  .weight_batch_stride = b->strides[0]};
}

static bool is_plain_product(const step *s) {
    return s->kind == STEP_PRODUCT && s->op->id != PRIMITIVE_ATTENTION;
}

/* It never wins a contest, and could take seconds to lose one. */
static void propose_product(const preparation *with, const step *s, candidates *out) {
    (void)with;
    if (is_plain_product(s) && !out->timed)
        candidates_add(out, "plain");
}

static status build_product(sequence *to, const step *s, const char *config) {
    (void)config;
    if (!is_plain_product(s))
        return unsuited("not a convolution or a matrix product");
    bool convolves = s->op->id == PRIMITIVE_CONV;
    naive_gemm_arguments a = convolves ? describe_convolution(s) : describe_matmul(s);
    a.count = shape_elements(&s->result);
    int order[RANK_MAX];
    channels_last_order(s->result.rank, order);
    dtype type = step_product_type(s);
    view product = sequence_reserve_view(to, type, &s->result, convolves ? order : NULL);
    location pointers[] = {location_of(&s->operands[0]), location_of(&s->operands[1]), location_of(&product)};
    kernel_call call = {.arguments = &a, .arguments_bytes = sizeof a, .pointers = pointers, .pointer_count = 3};
    const view *tensors[] = {&s->operands[0], &s->operands[1], &product};
    TRY(request(to, "generic/naive_gemm", tensors, 3, REDUCE_SUM, false, &call));
    TRY(append(to, &call, a.count));
    return epilogue_append(to, s, &product);
}

SEQUENCE_TACTIC(along_axis, "cuda.lines", propose_along_axis, build_along_axis);
SEQUENCE_TACTIC(naive_gemm, "cuda.product_plain", propose_product, build_product);
