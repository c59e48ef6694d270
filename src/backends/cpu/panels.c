#include "backends/cpu/panels.h"

/* So few that a convolution's weights stay in cache while their taps are picked out. */
#define PACKED_CHANNELS 128
/* The rows of a panel that are transposed at once, on the stack. */
#define TURNED_ROWS 128

panels panels_of(const cpu_kernels *kernels, const step *s, bool narrow) {
    const view *b = &s->operands[1];
    panels p = {kernels, b, .taps = 1, .channels = b->shape.dims[1], .channel_stride = b->strides[1]};
    if (s->op->id == PRIMITIVE_CONV) {
        p.matrices = narrow ? 1 : s->attributes.conv.groups;
        p.columns = b->shape.dims[0] / p.matrices;
        p.column_stride = b->strides[0];
        p.matrix_stride = p.columns * p.column_stride;
        for (int axis = 2; axis < b->shape.rank; axis++)
            p.taps *= b->shape.dims[axis];
    } else {
        p.matrices = b->strides[0] ? b->shape.dims[0] : 1;
        p.matrix_stride = p.matrices > 1 ? b->strides[0] : 0;
        p.columns = b->shape.dims[2];
        p.column_stride = b->strides[2];
    }
    p.depth = p.taps * p.channels;
    int64_t vectors = ceil_div(p.columns, kernels->lanes);
    p.width = (narrow ? vectors : even_part(vectors, kernels->panel_vectors, 1)) * kernels->lanes;
    p.count = ceil_div(p.columns, p.width);
    return p;
}

void panels_pack_rows(const panels *p, const float *from, int64_t panel, int64_t tap, int64_t channel, int64_t channels,
                      float *to) {
    from += panel / p->count * p->matrix_stride + panel % p->count * p->width * p->column_stride +
            channel * p->channel_stride;
    for (int axis = p->source->shape.rank - 1; tap > 0; tap /= p->source->shape.dims[axis--])
        from += tap % p->source->shape.dims[axis] * p->source->strides[axis];
    const int64_t columns = panel_columns(p, panel % p->count);
    if (columns < p->width)
        memset(to, 0, (size_t)(channels * p->width) * sizeof *to);
    p->kernels->copy(&(block){(float *)from, p->channel_stride, p->column_stride}, &(block){to, p->width, 1}, channels,
                     columns);
}

typedef struct packing {
    const panels *panels;
    thread_pool *pool;
    const float *from;
    float *to;
    packing_fn pack;
    const preparation *how;
} packing;

/* Whether each filter's taps lie together within its channels, as they do in a model's file. */
static bool has_inner_taps(const panels *p) {
    int64_t inner = 1;
    for (int axis = p->source->shape.rank - 1; axis > 1; inner *= p->source->shape.dims[axis--])
        if (p->source->shape.dims[axis] > 1 && p->source->strides[axis] != inner)
            return false;
    return p->taps > 1 && p->taps <= TURNED_ROWS && p->channel_stride == p->taps;
}

/* Transposes all the taps of a few channels as vectors, and then sorts the rows by tap. */
static void pack_inner_taps(const panels *p, const float *from, int64_t panel, int64_t first, int64_t end, float *to) {
    float turned[TURNED_ROWS * PANEL_COLUMNS_MAX];
    const int64_t columns = panel_columns(p, panel % p->count);
    from += panel / p->count * p->matrix_stride + panel % p->count * p->width * p->column_stride;
    if (columns < p->width)
        memset(turned, 0, sizeof turned);
    for (int64_t channel = first, count; channel < end; channel += count) {
        count = min_i64(TURNED_ROWS / p->taps, end - channel);
        p->kernels->copy(&(block){(float *)from + channel * p->taps, 1, p->column_stride},
                         &(block){turned, p->width, 1}, count * p->taps, columns);
        for (int64_t tap = 0; tap < p->taps; tap++)
            p->kernels->copy(&(block){turned + tap * p->width, p->taps * p->width, 1},
                             &(block){to + (tap * p->channels + channel) * p->width, p->width, 1}, count, p->width);
    }
}

static void pack_task(void *user, int64_t task, UNUSED int worker) {
    const packing *job = user;
    const panels *p = job->panels;
    const int64_t stretches = ceil_div(p->channels, PACKED_CHANNELS);
    const int64_t panel = task / stretches, channel = task % stretches * PACKED_CHANNELS;
    if (p->width <= PANEL_COLUMNS_MAX && has_inner_taps(p)) {
        pack_inner_taps(p, job->from, panel, channel, min_i64(channel + PACKED_CHANNELS, p->channels),
                        job->to + panel * p->depth * p->width);
        return;
    }
    for (int64_t tap = 0; tap < p->taps; tap++)
        panels_pack_rows(p, job->from, panel, tap, channel, min_i64(PACKED_CHANNELS, p->channels - channel),
                         job->to + (panel * p->depth + tap * p->channels + channel) * p->width);
}

void panels_pack(const panels *p, thread_pool *pool, const float *from, float *to) {
    thread_pool_run(pool, p->matrices * p->count * ceil_div(p->channels, PACKED_CHANNELS), pack_task,
                    &(packing){p, pool, from, to});
}

digest constant_key(const preparation *how, const view *of, digest key) {
    key = digest_add(digest_combine(key, how->plan->buffers[of->buffer].key), of->offset);
    for (int axis = 0; axis < of->shape.rank; axis++)
        if (of->shape.dims[axis] > 1 && of->strides[axis] != 0)
            key = digest_add(digest_add(digest_add(key, axis), of->shape.dims[axis]), of->strides[axis]);
    return key;
}

void constant_evict(const preparation *how, const view *of) {
    if (how->file)
        file_evict(how->file, how->constants[of->buffer], (size_t)how->plan->buffers[of->buffer].size_bytes);
}

static status fill(void *user, void *memory) {
    const packing *job = user;
    job->pack(job->panels, job->pool, job->from, memory);
    constant_evict(job->how, job->panels->source);
    return NULL;
}

status panels_derive(const preparation *how, const panels *p, const char *name, packing_fn pack, int64_t floats,
                     const float **out) {
    const view *b = p->source;
    const int64_t layout[] = {b->offset, p->matrices, p->columns, p->width};
    digest key =
        digest_add_bytes(digest_combine(how->plan->buffers[b->buffer].key, digest_string(name)), layout, sizeof layout);
    for (int axis = 1; axis < b->shape.rank; axis++)
        key = digest_add(digest_add(key, b->shape.dims[axis]), b->shape.dims[axis] > 1 ? b->strides[axis] : 0);
    key = digest_add(key, p->matrix_stride);
    packing job = {p, cpu_of(how)->pool, view_floats(b, how->constants), .pack = pack, .how = how};
    void *memory;
    TRY(how->derive(how, key, floats * (int64_t)sizeof(float), fill, &job, &memory));
    *out = memory;
    return NULL;
}

status packed_operand_prepare(const preparation *how, const panels *p, const char *name, packing_fn pack,
                              int64_t floats, launch *of, packed_operand *out) {
    *out = (packed_operand){NULL, pack, round_up(of->workspace_bytes / (int64_t)sizeof(float), LANES_MAX)};
    if (view_is_constant(how, p->source))
        return panels_derive(how, p, name, pack, floats, &out->data);
    of->workspace_bytes = (out->workspace_floats + floats) * (int64_t)sizeof(float);
    return NULL;
}

void packed_operand_refresh(packed_operand *packed, const panels *p, const launch *of, const invocation *call) {
    if (packed->data)
        return;
    float *to = workspace_floats(of, call) + packed->workspace_floats;
    packed->pack(p, call->queue->device->pool, view_floats(p->source, call->buffers), to);
    packed->data = to;
}
