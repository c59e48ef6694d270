/* A product's epilogue as text and arguments for our own kernels. codegen/epilogue.cuh describes the text. */
#pragma once

#include "backends/cuda/launch/sequence.h"

#include "backends/cuda/codegen/epilogue_arguments.h"

/* How a kernel sees the product's result: rows, with up to three coordinates, of columns. */
typedef struct epilogue_axes {
    int rows[3]; /* an axis of the result, or -1 for a coordinate that is always zero */
    int columns;
    int frames; /* if not 0, an axis that shares the first coordinate, and varies faster than the other in it */
} epilogue_axes;

typedef struct epilogue {
    const step *step;
    epilogue_arguments arguments; /* all but the addresses */
    bool gated;                   /* it reads both halves of the product's columns, and stores half as many */
    int row_load_count;           /* of the loads that differ from row to row */
    int row_load_bytes;           /* of those, for each element */
    int column_load_bytes;        /* likewise, of the others */

    /* Loops, outermost first, as numbers in the program; -1 stands in where an axis has none. */
    int row_loop_count, column_loop_count;
    int row_loops[EPILOGUE_ROW_LOOPS], row_coordinates[EPILOGUE_ROW_LOOPS], column_loops[EPILOGUE_COLUMN_LOOPS];
    int access_count;
    const instruction *loads[EPILOGUE_ACCESSES]; /* by access, with a second store; the first, the store's, is NULL */
    int64_t padded_columns; /* if not 0, the kernel stores this many, of which those past the program's are its own */
    bool stores_nothing;    /* its output is private to a run, and gets a null address */
    bool holds_scalars;
    int biases[2]; /* the accesses that the product and the gate start from; 0 for none */
} epilogue;

/* False if the program has guards, gathers or integers wider than a byte, or is too large; a library and a map then do
 * the step. */
bool epilogue_analyse(const step *s, const epilogue_axes *axes, epilogue *out);
/* For a kernel that starts its accumulators from epilogue_bias: takes a bias that is added first out of the rest. */
void epilogue_start_from_bias(epilogue *e);
/* For a kernel that calls epilogue_row only after its pdl_wait: has that load what is the same for all columns. */
void epilogue_hold_scalars(epilogue *e);

/* An epilogue's own fields; and those of a call, which may have two more epilogues. */
enum { EPILOGUE_FIELDS_MAX = EPILOGUE_ACCESSES + 1, FUSED_FIELDS_MAX = 6 + 2 * EPILOGUE_FIELDS_MAX };

/* Fills in `arguments`, adds their fields to the call's, which has room, and prints the epilogue. */
void epilogue_bind(const epilogue *e, epilogue_arguments *arguments, text *source, kernel_call *call);

/* Appends `call`, with the kernel `name` compiled for this epilogue, and `arguments` as the epilogue's part of its own.
 * `source` is as for cuda_kernel_request. The call has at most FUSED_FIELDS_MAX fields. */
MUST_USE status epilogue_append_fused(sequence *to, const epilogue *e, epilogue_arguments *arguments, const char *name,
                                      text *source, kernel_call call);
