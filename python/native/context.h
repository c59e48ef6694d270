/* What the files of ingot._native.Context share: context.c has the type, inputs.c binds arrays, and run.c runs. */
#ifndef INGOT_PYTHON_CONTEXT_H
#define INGOT_PYTHON_CONTEXT_H

#include "native.h"

typedef struct context_object {
    PyObject base;
    ingot_context *context;
    engine_object *owner;
    array_reader reader;
    bool busy; /* a thread is inside the library with this context */
    /* A reusable Destination (_arrays.py), and what it was made for. */
    struct {
        PyObject *destination, *type;
        int cuda_device;
        void *stream;
    } last;
} context_object;

static inline bool check_idle(const context_object *self) {
    return !self->busy || error_raise(self->owner->state, INGOT_INVALID_ARGUMENT,
                                      "this context is in use by another thread; give each thread its own");
}

#define WHILE_BUSY(self, status, call)                                                                                 \
    do {                                                                                                               \
        (self)->busy = true;                                                                                           \
        WITHOUT_GIL(status, call);                                                                                     \
        (self)->busy = false;                                                                                          \
    } while (0)

static inline ingot_memory memory_of(const array_view *view) {
    return view->cuda_device < 0 ? INGOT_HOST_MEMORY : INGOT_DEVICE_MEMORY;
}

/* Views `array` as `tensor`, through `adapt` if it cannot be used as it is. Returns the owner of the memory. */
PyObject *view_tensor(context_object *self, size_t tensor, PyObject *array, PyObject *adapt, array_view *view);

/* The input whose library and device the outputs take. */
typedef struct leader {
    PyObject *array; /* borrowed; None if there is no input */
    array_view view;
} leader;

/* A tuple in the engine's order. `in_order` sees to anything but a dict of exactly the engine's inputs. */
PyObject *inputs_in_order(const context_object *self, PyObject *inputs, PyObject *in_order);
/* Sets every input's shape and address. Returns what must stay alive until the run is enqueued. */
PyObject *inputs_bind(context_object *self, PyObject *arrays, PyObject *adapt, leader *out);

PyObject *context_run(PyObject *object, PyObject *args);
PyObject *context_profile(PyObject *object, PyObject *args);
PyObject *context_enqueue(PyObject *object, PyObject *args);

#endif
