/* The right operand of a product, packed for the `multiply` kernel as [matrix][panel][depth][width].
 * A convolution has a matrix for each group, whose depth goes by tap and then by channel. */
#pragma once

#include "backends/cpu/cpu.h"

typedef struct panels {
    const cpu_kernels *kernels;
    const view *source;
    int64_t matrices, matrix_stride, columns, column_stride;
    int64_t taps, channels, channel_stride, depth;
    int64_t count, width; /* the last panel is padded with zeros */
} panels;

/* With `narrow`, a convolution's groups make one matrix, and its one panel holds every filter. */
panels panels_of(const cpu_kernels *kernels, const step *s, bool narrow);

static inline int64_t panels_floats(const panels *p) {
    return p->matrices * p->count * p->depth * p->width;
}

static inline int64_t panel_columns(const panels *p, int64_t panel) {
    return min_i64(p->width, p->columns - panel * p->width);
}

static inline int panel_vectors(const panels *p, int64_t panel) {
    return (int)ceil_div(panel_columns(p, panel), p->kernels->lanes);
}

/* Packs some channels of one tap. `panel` counts through all the matrices, and `from` is the view's first element. */
void panels_pack_rows(const panels *p, const float *from, int64_t panel, int64_t tap, int64_t channel, int64_t channels,
                      float *to);
void panels_pack(const panels *p, thread_pool *pool, const float *from, float *to);

/* Fills `to` from a constant operand, whose first element is `from`. */
typedef void (*packing_fn)(const panels *p, thread_pool *pool, const float *from, float *to);

static inline bool view_is_constant(const preparation *how, const view *of) {
    return how->plan->buffers[of->buffer].kind == BUFFER_CONSTANT;
}

/* Adds a constant's contents and strides to a key for `derive`. */
digest constant_key(const preparation *how, const view *of, digest key);

/* Lets the system take back the pages of a constant that has just been packed. */
void constant_evict(const preparation *how, const view *of);

/* Packs a constant operand once for the engine. `name` stands for what `pack` does. */
MUST_USE status panels_derive(const preparation *how, const panels *p, const char *name, packing_fn pack,
                              int64_t floats, const float **out);

/* A right operand in a kernel's own layout: packed once if it is constant, and else by each run, into its workspace. */
typedef struct packed_operand {
    const float *data; /* NULL until a run has packed it */
    packing_fn pack;
    int64_t workspace_floats; /* where it goes */
} packed_operand;

static inline bool has_weights(const preparation *how, const step *s) {
    return s->borrows_weights || view_is_constant(how, &s->operands[1]);
}

/* As panels_derive. May add to the launch's workspace. */
MUST_USE status packed_operand_prepare(const preparation *how, const panels *p, const char *name, packing_fn pack,
                                       int64_t floats, launch *of, packed_operand *out);
/* Fills in `data`, in a copy that lasts for this run. */
void packed_operand_refresh(packed_operand *packed, const panels *p, const launch *of, const invocation *call);
