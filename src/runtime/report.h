/* Pieces of the JSON reports. docs/c-api.md lists their members. */
#pragma once

#include "backends/backend.h"
#include "runtime/options.h"

/* An array of sizes, or null if the rank is not known. */
void report_shape(text *to, const shape *of);
/* To three decimals, with a point in any locale. */
void report_number(text *to, double value);
/* A member whose value is an array of every value of a repeatable option. */
void report_settings(text *to, const ingot_options *options, const char *member, const char *key);
/* The members of a step's object, without the braces. */
void report_step(text *to, const launch *l);
/* Takes the text, which uses the system's allocator, and hands it to the caller unless there is a failure. */
MUST_USE status report_finish(text *whole, status failure, char **json);
