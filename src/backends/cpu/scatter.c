/* Scatters, on one thread and in row-major order, so that the last of equal indices wins. */
#include "backends/cpu/opaque.h"
#include "ir/reference.h"
#include "plan/reference.h"

/* Far enough to hide the time that memory takes. */
enum { BYTES_AHEAD = 4096, STREAMED_BYTES_MIN = 512 };

typedef struct scatter_launch {
    opaque_launch base;
    bool streams;
} scatter_launch;

static bool accepts(const step *s) {
    return s->operands[0].type == s->output.type && s->operands[2].type == s->output.type;
}

static inline void copy_element(void *to, const void *from, int64_t size_bytes) {
    if (size_bytes == 4)
        memcpy(to, from, 4);
    else if (size_bytes == 8)
        memcpy(to, from, 8);
    else
        memcpy(to, from, (size_t)size_bytes);
}

static void copy_run(const opaque_job *job, char *to, const char *from, int64_t size_bytes) {
    if (((const scatter_launch *)job->launch)->streams && size_bytes >= STREAMED_BYTES_MIN)
        job->kernels->stream((const float *)from, (float *)to, size_bytes / (int64_t)sizeof(float),
                             (uintptr_t)from + BYTES_AHEAD);
    else
        memcpy(to, from, (size_t)size_bytes);
}

static void copy_data(const opaque_job *job) {
    const view *data = job->step->operands;
    const int last = data->shape.rank - 1;
    const int64_t size_bytes = dtype_size(data->type), count = shape_elements(&data->shape);
    const int64_t length = view_is_dense(data, NULL) ? count : data->shape.dims[last];
    const int64_t stride = view_is_dense(data, NULL) ? 1 : data->strides[last];
    char *to = job_output(job);
    if (to == job_operand(job, 0))
        return;
    for (int64_t row = 0; row < count / length; row++, to += length * size_bytes) {
        const char *from = (const char *)job_operand(job, 0) + row_offset(data, last, row) * size_bytes;
        if (stride == 1)
            copy_run(job, to, from, length * size_bytes);
        else if (stride == 0 && !memcmp(from, &(int64_t){0}, (size_t)size_bytes))
            memset(to, 0, (size_t)(length * size_bytes));
        else
            for (int64_t i = 0; i < length; i++)
                copy_element(to + i * size_bytes, from + i * stride * size_bytes, size_bytes);
    }
}

static inline void combine(reduce_kind kind, dtype type, int64_t size_bytes, void *to, const void *update) {
    if (kind == REDUCE_REPLACE)
        copy_element(to, update, size_bytes);
    else if (kind == REDUCE_SUM && type == INGOT_FLOAT32)
        *(float *)to += *(const float *)update;
    else
        scalar_store(type, to, 0, reduce_combine(kind, type, scalar_load(type, to, 0), scalar_load(type, update, 0)));
}

/* The usual case, with no choices left in its loop: a dense vector, and int64 indices. */
static inline bool replace_each(int64_t size_bytes, const int64_t *places, const char *from, char *to, int64_t length,
                                int64_t extent) {
    for (int64_t i = 0; i < length; i++) {
        const int64_t index = places[i] < 0 ? places[i] + extent : places[i];
        if ((uint64_t)index >= (uint64_t)extent)
            return false;
        memcpy(to + index * size_bytes, from + i * size_bytes, (size_t)size_bytes);
    }
    return true;
}

/* One row of the updates, along their last axis. False for an index out of range. */
static bool scatter_row(const opaque_job *job, const view *targets, int64_t row) {
    const step *s = job->step;
    const view *indices = &s->operands[1], *updates = &s->operands[2];
    const int axis = s->attributes.scatter.axis, last = updates->shape.rank - 1;
    const reduce_kind kind = s->attributes.scatter.kind;
    const dtype type = updates->type;
    const int64_t size_bytes = dtype_size(type), extent = s->result.dims[axis], length = updates->shape.dims[last];
    const int64_t index_stride = indices->strides[last], from_stride = updates->strides[last];
    const int64_t to_stride = targets->strides[last], axis_stride = s->output.strides[axis];
    const bool is_wide = indices->type == INGOT_INT64;
    const bool is_run = kind == REDUCE_REPLACE && !index_stride && from_stride == 1 && to_stride == 1;
    const void *places = (const char *)job_operand(job, 1) + row_offset(indices, last, row) * dtype_size(indices->type);
    const char *from = (const char *)job_operand(job, 2) + row_offset(updates, last, row) * size_bytes;
    char *to = (char *)job_output(job) + row_offset(targets, last, row) * size_bytes;
    if (kind == REDUCE_REPLACE && is_wide && index_stride == 1 && from_stride == 1 && axis == last &&
        axis_stride == 1 && size_bytes >= 4)
        return size_bytes == 4 ? replace_each(4, places, from, to, length, extent)
                               : replace_each(8, places, from, to, length, extent);
    for (int64_t i = 0; i < (is_run ? 1 : length); i++) {
        int64_t index =
            is_wide ? ((const int64_t *)places)[i * index_stride] : ((const int32_t *)places)[i * index_stride];
        if (index < -extent || index >= extent)
            return false;
        char *place = to + (i * to_stride + (index < 0 ? index + extent : index) * axis_stride) * size_bytes;
        if (is_run)
            copy_run(job, place, from, length * size_bytes);
        else
            combine(kind, type, size_bytes, place, from + i * from_stride * size_bytes);
    }
    return true;
}

/* Single elements would each have to fetch a line that streaming had sent away, so only whole rows are streamed. */
static status prepare(const preparation *how, const step *s, launch **out) {
    const view *updates = &s->operands[2];
    const int last = updates->shape.rank - 1;
    const int64_t size_bytes = dtype_size(updates->type);
    scatter_launch made = {{.device = cpu_of(how)}};
    made.streams = s->attributes.scatter.kind == REDUCE_REPLACE && !s->operands[1].strides[last] &&
                   size_bytes % (int64_t)sizeof(float) == 0 &&
                   updates->shape.dims[last] * size_bytes >= STREAMED_BYTES_MIN &&
                   !how->plan->buffers[s->output.buffer].updates && cpu_streams(how, s->output.buffer);
    TRY_ALLOC(*out = arena_copy(how->arena, &made, sizeof made));
    return NULL;
}

static status enqueue(launch *l, const invocation *call) {
    const opaque_job job = {(opaque_launch *)l, l->step, call->queue->device->kernels, call};
    view targets = l->step->output;
    targets.shape = l->step->operands[2].shape;
    targets.strides[l->step->attributes.scatter.axis] = 0;
    copy_data(&job);
    const int64_t rows = shape_elements(&targets.shape) / targets.shape.dims[targets.shape.rank - 1];
    bool in_range = true;
    for (int64_t row = 0; row < rows && in_range; row++)
        in_range = scatter_row(&job, &targets, row);
    if (((const scatter_launch *)l)->streams)
        job.kernels->finish_streams();
    /* The reference names the index. */
    return in_range ? NULL : step_reference(l->step, call->buffers, call->queue->device->base.allocator);
}

OPAQUE_TACTIC(scatter, PRIMITIVE_SCATTER, accepts(s), prepare, enqueue);
