/* What the parts of `ingot build` share. */
#pragma once

#include "base/text.h"
#include "command.h"
#include "formats/json.h"

typedef struct build_job {
    const char *source, *target;
    int cuda_device;
    double seconds;
    const json *description; /* of the engine, if it was built on samples or in 8 bits */
} build_job;

/* Builds and saves, and fills in the rest of the job. */
MUST_USE status build_one(const arguments *given, ingot_options *options, build_job *job);
/* Builds on the samples of -i, which calibrate, or bound the error, or both. May add to the options. */
MUST_USE status build_on_samples(const arguments *given, ingot_options *options, const char *source,
                                 ingot_engine **out);

/* What a job that succeeded has to say of layers and errors, for people. */
void build_print_findings(const build_job *job);
/* Appends the members of its JSON object. */
void build_print_json(const build_job *job, text *to);

/* The path under `folder` of the engine for the model at `relative`, by --name or the default template. */
MUST_USE status build_target_name(const arguments *given, const char *folder, const char *relative, const char **out);

MUST_USE status build_folder(const arguments *given, ingot_options *options);
