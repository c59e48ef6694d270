/* An engine: the sections of its file, and the runtime that is made from them. */
#pragma once

#include "engine/image.h"
#include "engine/weights.h"
#include "runtime/executable.h"

struct ingot_engine {
    runtime runtime; /* first, so that its last user can destroy the engine */
    image image;     /* borrows from the runtime's file, or from what follows */
    void *copy;      /* of a whole file */
    gathered_model gathered;
    text option_bytes, fact_bytes, cache_bytes;

    const char *built_by, *built_for; /* the version of Ingot, and the device's name */
    executable *opt;                  /* for the first range's opt shapes, if they are known; never run */
    reach reached;
    size_t tactics_timed;
    text measured; /* a JSON object, if it was built within an error; no file holds it */
};

/* An engine that has only its options. Those that a file stores are left out unless `with_stored`. */
MUST_USE status engine_create(const ingot_options *options, bool with_stored, ingot_engine **out);
/* Hands over the engine, or destroys it and puts `path` (may be NULL) in front of the failure. */
MUST_USE status engine_finish(ingot_engine *engine, status failure, const char *path, ingot_engine **out);
/* Makes the runtime from the graph and weights sections. The device is open. */
MUST_USE status engine_start(ingot_engine *engine);
/* Makes an engine ready to run from all of its sections, tuning nothing. Its stored options have been read. */
MUST_USE status engine_restore(ingot_engine *engine);

/* Lowers a model of one output for any shapes, whether or not the engine's ranges admit them. */
MUST_USE status engine_lower_picture(const ingot_engine *engine, const shape *inputs, graph *g, node **root);

/* The facts section: who built the engine and for what, and the shapes of the outputs. */
void engine_write_facts(const ingot_engine *engine, text *to);
/* The first fact under this key, or "". */
const char *image_fact(const image *from, const char *key);
