/* An engine under test, with a context to run samples in; and the fp32 engines that judge one. */
#pragma once

#include "engine/engine.h"
#include "runtime/context.h"
#include "verify/difference.h"

typedef struct subject {
    ingot_engine *engine;
    ingot_context *context;
} subject;

/* A model's bytes, or if those are NULL its path. */
typedef struct model_file {
    const void *bytes;
    size_t size_bytes;
    const char *path;
} model_file;

MUST_USE status model_file_build(const model_file *model, const ingot_options *options, ingot_engine **out);

static inline const char *model_file_name(const model_file *model) {
    return model->path ? model->path : "the model";
}

/* Options for an untuned engine for any shapes, which logs nothing, without the key `left_out`. The caller destroys
 * them, even on failure. */
MUST_USE status subject_options(const ingot_options *like, const char *left_out, ingot_options **out);

/* Each leaves `out` fit to be closed, even on failure. */
MUST_USE status subject_borrow(ingot_engine *engine, subject *out);
/* An untuned engine for any shapes, unfused and wholly in fp32, which logs nothing. If `model` is NULL, it is made from
 * the graph and weights of `engine`. */
MUST_USE status subject_build_reference(const ingot_options *like, const model_file *model, const ingot_engine *engine,
                                        subject *out);
void subject_close(subject *s);

/* Runs the sample and waits. The outputs, one tensor for each, come from `memory`. */
MUST_USE status subject_run(const subject *s, const ingot_sample *sample, arena *memory, tensor **outputs);

/* subject_run, for a reference. Fails if an output is all NaN, which any broken engine might match. */
MUST_USE status subject_run_reference(const subject *s, const ingot_sample *sample, arena *memory, tensor **outputs);

/* Whether there are samples, and a tolerance that is a number and not negative. */
MUST_USE status samples_check(const ingot_sample *samples, size_t count, double max_error);
/* Whether the sample holds the right values of this output, and if so they replace `right`. */
bool sample_expects(const ingot_sample *sample, const signature *s, size_t output, tensor *right);
