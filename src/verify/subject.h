/* An engine under test, with a context to run samples in; and the fp32 engines that judge one. */
#pragma once

#include "engine/engine.h"
#include "runtime/context.h"
#include "verify/difference.h"

typedef struct subject {
    ingot_engine *engine;
    ingot_context *context;
} subject;

/* Options for an untuned engine for any shapes, which logs nothing, without the key `left_out`. The caller destroys
 * them, even on failure. */
MUST_USE status subject_options(const ingot_options *like, const char *left_out, ingot_options **out);

/* Each leaves `out` fit to be closed, even on failure. */
MUST_USE status subject_borrow(ingot_engine *engine, subject *out);
/* An untuned engine for any shapes, which logs nothing. It keeps the named nodes in fp32, beside any that `like` does.
 */
MUST_USE status subject_build(const ingot_options *like, const char *model_path, const char *const *kept,
                              size_t kept_count, subject *out);
/* The same, but unfused and wholly in fp32. With no path, it is made from the graph and weights of `engine`. */
MUST_USE status subject_build_reference(const ingot_options *like, const char *model_path, const ingot_engine *engine,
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
