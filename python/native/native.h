/* What the files of the extension module ingot._native share. It uses only ingot.h and Python's stable ABI. */
#ifndef INGOT_PYTHON_NATIVE_H
#define INGOT_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "dlpack.h"
#include "ingot.h"

typedef struct module_state {
    PyObject *error_type;
    PyObject *engine_type;
    PyObject *context_type;
} module_state;

/* An exception raised in a callback, kept until the library returns. */
typedef struct pending_error {
    PyObject *type;
    PyObject *value;
    PyObject *traceback;
} pending_error;

/* Takes the current exception; the first one kept wins. */
void pending_error_keep(pending_error *pending);
/* Raises the kept exception, if there is one, and says whether there was. */
bool pending_error_raise(pending_error *pending);

/* The `user` of progress_forward, an ingot_progress_fn that also notices Ctrl-C. */
typedef struct progress_listener {
    PyObject *report; /* borrowed; NULL or None for none */
    pending_error *pending;
} progress_listener;

bool progress_forward(void *user, const char *phase, size_t done, size_t total);

typedef struct engine_object {
    PyObject base;
    ingot_engine *engine;
    module_state *state;
    PyObject *names; /* tuple of str: the inputs, then the outputs */
    PyObject *log;
    PyObject *settings; /* list of the options that it was opened with */
    progress_listener progress;
    pending_error pending;
    PyObject *operator_objects; /* keeps those of `operators` alive */
    struct python_operator *operators;
    struct caller *callers;     /* a list */
    PyObject *caller_by_thread; /* dict from a thread's id to the address of its last caller */
} engine_object;

typedef struct python_operator {
    engine_object *owner;
    PyObject *object; /* an ingot.Operator */
} python_operator;

/* From a tuple of (domain, name, whether it has cpu, whether it has cuda, the operator). */
bool operators_add(engine_object *engine, ingot_options *options, PyObject *operators);

extern PyType_Spec engine_spec;
extern PyType_Spec context_spec;

PyObject *engine_open(PyObject *module, PyObject *args);
PyObject *engine_calibrate(PyObject *module, PyObject *args);
/* Takes an engine that has no callbacks, even on failure. */
PyObject *engine_adopt(module_state *state, ingot_engine *engine);
PyObject *engine_converter(PyObject *engine, PyObject *args);
PyObject *engine_run(PyObject *engine, PyObject *const *args, Py_ssize_t count);
PyObject *engine_run_tiled(PyObject *engine, PyObject *args);
PyObject *engine_profile(PyObject *engine, PyObject *const *args, Py_ssize_t count);
PyObject *callers_synchronize(PyObject *engine, PyObject *unused);
PyObject *callers_memory_bytes(PyObject *engine, PyObject *unused);
void callers_release(engine_object *owner);
PyObject *context_create(PyObject *engine, PyObject *unused);

/* Raises ingot.Error, and returns false. The format is that of PyUnicode_FromFormat. */
bool error_raise(const module_state *state, ingot_code code, const char *format, ...);
/* Consumes the status, raising it if it is a failure. */
bool status_check(const module_state *state, ingot_status *status);
/* The same after a call that may have run callbacks, whose exception comes first. `pending` may be NULL. */
bool call_check(const module_state *state, pending_error *pending, ingot_status *status);
/* The same, and then the report as a str. Frees the report. */
PyObject *report_check(const module_state *state, pending_error *pending, ingot_status *status, char *report);

static inline bool engine_check(engine_object *engine, ingot_status *status) {
    return call_check(engine->state, &engine->pending, status);
}

/* For a call that had callbacks of its own, as well as the engine's. */
static inline bool engine_check_after(engine_object *engine, pending_error *own, ingot_status *status) {
    if (pending_error_raise(own))
        pending_error_keep(&engine->pending);
    return engine_check(engine, status);
}

/* Stores in `status` the result of `call`, made without the GIL. */
#define WITHOUT_GIL(status, call)                                                                                      \
    do {                                                                                                               \
        PyThreadState *saved_thread = PyEval_SaveThread();                                                             \
        (status) = (call);                                                                                             \
        PyEval_RestoreThread(saved_thread);                                                                            \
    } while (0)

/* A tuple of ints; None for a negative rank. */
PyObject *shape_to_tuple(int rank, const int64_t *dims);
bool shape_from_sequence(const module_state *state, PyObject *sequence, int *rank, int64_t dims[INGOT_RANK_MAX]);
/* The last step of a heap type's tp_dealloc. */
void object_free(PyObject *object);

/* Where an array's elements are. Valid while the array lives and is not resized. */
typedef struct array_view {
    void *address;
    ingot_dtype dtype; /* INGOT_DTYPE_NONE for a type that Ingot lacks */
    int rank;
    int64_t dims[INGOT_RANK_MAX];
    int cuda_device;                 /* -1 for host memory */
    const dlpack_exchange *exchange; /* its library's, or NULL */
} array_view;

/* Remembers the last array type seen, since a call's arrays are nearly always of one type. */
typedef struct array_reader {
    PyObject *type;
    const dlpack_exchange *exchange;
    PyObject *is_neg; /* the type's method of that name, or NULL */
} array_reader;

/* DLPack's C interface for the object's type, or NULL. */
const dlpack_exchange *array_exchange(array_reader *reader, PyObject *object);
/* Views a buffer, a DLPack capsule or an array with DLPack's C interface. Returns false, raising nothing, if the object
 * is none of these, or is not dense, row-major and aligned, in host or CUDA memory. */
bool array_read(array_reader *reader, PyObject *object, array_view *out);

typedef struct sample_list {
    size_t count;
    ingot_sample *items;
    ingot_array *arrays;
    array_view *views;
} sample_list;

/* From a tuple of tuples of (name, array, whether it holds bfloat16), which outlives `out`. That starts zeroed. */
bool samples_read(const module_state *state, PyObject *samples, const char *noun, sample_list *out);
void samples_release(sample_list *samples);

#endif
