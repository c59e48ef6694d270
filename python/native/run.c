/* The methods of ingot._native.Context that run, and make the outputs. _native.pyi has the signatures. */
#include "context.h"

/* One call of enqueue, as its output allocator sees it. */
typedef struct run_state {
    context_object *self;
    PyObject *allocate;
    PyObject *adapt;
    PyObject *outputs;
    pending_error pending;
} run_state;

/* `allocate` returns an array, or an address in the memory where the engine runs. */
static void *allocate_holding_gil(run_state *run, size_t tensor, int rank, const int64_t *dims, ingot_memory *memory) {
    const engine_object *owner = run->self->owner;
    PyObject *name = PyTuple_GetItem(owner->names, (Py_ssize_t)tensor);
    const char *dtype = ingot_dtype_name(ingot_engine_tensor_dtype(owner->engine, tensor));
    PyObject *array = PyObject_CallFunction(run->allocate, "OsN", name, dtype, shape_to_tuple(rank, dims));
    if (!array)
        return NULL;
    array_view view = {.cuda_device = ingot_engine_cuda_device(owner->engine)};
    if (PyLong_CheckExact(array))
        view.address = PyLong_AsVoidPtr(array);
    else
        Py_XDECREF(view_tensor(run->self, tensor, array, run->adapt, &view)); /* a fresh array is never copied */
    if (PyErr_Occurred() || PyDict_SetItem(run->outputs, name, array) != 0)
        view.address = NULL;
    Py_DECREF(array);
    *memory = memory_of(&view);
    return view.address;
}

static void *allocate_output(void *user, size_t tensor, int rank, const int64_t *dims, size_t Py_UNUSED(size_bytes),
                             ingot_memory *memory) {
    run_state *run = user;
    PyGILState_STATE gil = PyGILState_Ensure();
    void *address = allocate_holding_gil(run, tensor, rank, dims, memory);
    if (PyErr_Occurred())
        pending_error_keep(&run->pending);
    PyGILState_Release(gil);
    return address;
}

/* With `report`, the run is profiled. */
static ingot_status *run_context(run_state *run, void *stream, bool wait, char **report) {
    ingot_context *context = run->self->context;
    ingot_context_set_output_allocator(context, allocate_output, run);
    ingot_status *status =
        report ? ingot_context_profile(context, stream, report) : ingot_context_enqueue(context, stream);
    if (!status && wait)
        status = ingot_context_synchronize(context);
    ingot_context_set_output_allocator(context, NULL, NULL);
    return status;
}

/* Returns the outputs. */
static PyObject *enqueue(run_state *run, void *stream, bool wait, char **report) {
    run->outputs = check_idle(run->self) ? PyDict_New() : NULL;
    if (!run->outputs)
        return NULL;
    ingot_status *status;
    WHILE_BUSY(run->self, status, run_context(run, stream, wait, report));
    if (pending_error_raise(&run->pending))
        pending_error_keep(&run->self->owner->pending);
    if (!engine_check(run->self->owner, status))
        Py_CLEAR(run->outputs);
    return run->outputs;
}

PyObject *context_enqueue(PyObject *object, PyObject *args) {
    run_state run = {.self = (context_object *)object};
    unsigned long long stream;
    int wait;
    if (!PyArg_ParseTuple(args, "KpOO", &stream, &wait, &run.allocate, &run.adapt))
        return NULL;
    return enqueue(&run, (void *)(uintptr_t)stream, wait, NULL);
}

/* The members of a Destination. */
enum { ALLOCATE, STREAM, WAIT, CONVERT, REUSABLE };

static PyObject *find_destination(context_object *self, const leader *like, PyObject *destination_for) {
    PyObject *type = (PyObject *)Py_TYPE(like->array);
    int device = like->view.cuda_device;
    bool tells_stream = device >= 0 && like->view.exchange;
    void *stream = NULL;
    if (tells_stream && like->view.exchange->current_stream(DLPACK_CUDA, device, &stream) != 0)
        return NULL;
    if (type == self->last.type && device == self->last.cuda_device && stream == self->last.stream)
        return Py_NewRef(self->last.destination);
    PyObject *found = PyObject_CallFunction(destination_for, "OiN", like->array, device,
                                            tells_stream ? PyLong_FromVoidPtr(stream) : Py_NewRef(Py_None));
    PyObject *reusable = found ? PyTuple_GetItem(found, REUSABLE) : NULL;
    if (!reusable) {
        Py_CLEAR(found);
    } else if (reusable == Py_True) {
        Py_XDECREF(self->last.type);
        Py_XDECREF(self->last.destination);
        self->last.type = Py_NewRef(type);
        self->last.destination = Py_NewRef(found);
        self->last.cuda_device = device;
        self->last.stream = stream;
    }
    return found;
}

static PyObject *enqueue_to(run_state *run, PyObject *destination, char **report) {
    void *stream = PyLong_AsVoidPtr(PyTuple_GetItem(destination, STREAM));
    if (PyErr_Occurred())
        return NULL;
    run->allocate = PyTuple_GetItem(destination, ALLOCATE);
    PyObject *outputs = enqueue(run, stream, PyTuple_GetItem(destination, WAIT) == Py_True, report);
    PyObject *convert = PyTuple_GetItem(destination, CONVERT);
    if (!outputs || convert == Py_None)
        return outputs;
    PyObject *converted = PyObject_CallFunctionObjArgs(convert, outputs, NULL);
    Py_DECREF(outputs);
    return converted;
}

static PyObject *run_on_arrays(PyObject *object, PyObject *args, char **report) {
    run_state run = {.self = (context_object *)object};
    PyObject *inputs, *in_order, *destination_for;
    if (!PyArg_UnpackTuple(args, "run", 4, 4, &inputs, &in_order, &run.adapt, &destination_for) ||
        !check_idle(run.self))
        return NULL;
    leader like;
    PyObject *arrays = inputs_in_order(run.self, inputs, in_order);
    PyObject *owners = arrays ? inputs_bind(run.self, arrays, run.adapt, &like) : NULL;
    PyObject *destination = owners ? find_destination(run.self, &like, destination_for) : NULL;
    PyObject *outputs = destination ? enqueue_to(&run, destination, report) : NULL;
    Py_XDECREF(destination);
    Py_XDECREF(owners);
    Py_XDECREF(arrays);
    return outputs;
}

PyObject *context_run(PyObject *object, PyObject *args) {
    return run_on_arrays(object, args, NULL);
}

PyObject *context_profile(PyObject *object, PyObject *args) {
    char *report = NULL;
    PyObject *outputs = run_on_arrays(object, args, &report);
    PyObject *text = outputs ? PyUnicode_FromFormat("%s", report) : NULL;
    Py_XDECREF(outputs);
    ingot_text_destroy(report);
    return text;
}
