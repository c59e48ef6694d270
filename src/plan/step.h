/* Questions that tactics, the tuner and reports ask about one step. */
#pragma once

#include "plan/plan.h"

/* Of its first element. */
static inline void *view_address(const view *of, void *const *buffers) {
    return of->offset ? (char *)buffers[of->buffer] + of->offset * dtype_size(of->type) : buffers[of->buffer];
}

/* A view in host memory. `buffers` holds an address for each of the plan's buffers. */
tensor view_tensor(const view *of, void *const *buffers);
/* Whether the view has no gaps or repeats with its axes in this order, outermost first. */
bool view_is_dense(const view *of, const int *order);
/* A view with no gaps at the start of `buffer`, with its axes in this order; NULL for row-major. */
view view_dense(int buffer, dtype type, const shape *of, const int *order);

/* Calls `visit` for each buffer that the step reads, then for those it writes; perhaps more than once for each. A run
 * does that for each part, and leaves out its private buffers. */
void step_visit_buffers(const step *s, void (*visit)(void *user, int buffer, bool written), void *user);

/* Whether a step that is not a run or a call stores anything in the buffer. */
bool step_writes(const step *s, int buffer);

/* Whether the step is a run, and only its parts touch the buffer. */
bool step_keeps_private(const step *run, int buffer);

static inline bool step_is_call(const step *s) {
    return s->result_count > 0;
}

/* Whether it is the quantised form of a product (see ir/primitive.h). */
bool step_is_quantized(const step *s);
/* The type in which a product reaches its epilogue. */
dtype step_product_type(const step *s);
/* Whether a product's epilogue covers only half of its columns (see ir/target.h). */
bool step_is_gated(const step *s);
/* The axis of a product's result that has its columns: a convolution's channels, or else the last. */
static inline int step_column_axis(const step *s) {
    return s->op->id == PRIMITIVE_CONV ? 1 : s->result.rank - 1;
}
/* Expresses an address of a product's epilogue as a view with the product's shape. False if it has no such strides. */
bool step_result_view(const step *s, int buffer, dtype stored, const affine *at, view *out);
/* A map that finishes a product's step: it runs the epilogue with instruction `from` (the product itself, or a later
 * value that a library has computed) read from `partial`, a view with the product's shape. Its instructions
 * go in `room`, and are no more than the step's. */
void step_finish_as_map(const step *s, int from, const view *partial, instruction *room, step *out);
/* The product alone, stored in `to`. Its one instruction goes in `product`. */
void step_without_epilogue(const step *s, const view *to, instruction *product, step *out);
/* A map that copies between views of one shape, converting floats. Its one instruction goes in `load`. */
void step_copy(const view *from, const view *to, instruction *load, step *out);

/* Equal for steps that differ only in which buffers they use and in their literals. */
digest step_problem(const step *s);
/* Equal, moreover, for steps that differ only in the sizes that may follow the input shapes. */
digest step_family(const step *s);

double step_flops(const step *s);
/* The fewest bytes that the step can move. */
double step_bytes(const step *s);
