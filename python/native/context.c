/* ingot._native.Context: binds Python arrays or raw addresses, and runs. _native.pyi has the signatures. */
#include "native.h"

typedef struct context_object {
    PyObject base;
    ingot_context *context;
    engine_object *owner;
    array_reader reader;
    bool busy; /* a thread is inside the library with this context */
} context_object;

/* One call of enqueue, as its output allocator sees it. */
typedef struct run_state {
    context_object *self;
    PyObject *allocate;
    PyObject *adapt;
    PyObject *outputs;
    pending_error pending;
} run_state;

static bool check_idle(const context_object *self) {
    return !self->busy || error_raise(self->owner->state, INGOT_INVALID_ARGUMENT,
                                      "this context is in use by another thread; give each thread its own");
}

#define WHILE_BUSY(self, status, call)                                                                                 \
    do {                                                                                                               \
        (self)->busy = true;                                                                                           \
        WITHOUT_GIL(status, call);                                                                                     \
        (self)->busy = false;                                                                                          \
    } while (0)

static ingot_memory memory_of(const array_view *view) {
    return view->cuda_device < 0 ? INGOT_HOST_MEMORY : INGOT_DEVICE_MEMORY;
}

/* Views `array` as `tensor`, through `adapt` if it cannot be used as it is. Returns the owner of the memory. */
static PyObject *view_tensor(context_object *self, size_t tensor, PyObject *array, PyObject *adapt, array_view *view) {
    ingot_dtype expected = ingot_engine_tensor_dtype(self->owner->engine, tensor);
    if (array_read(&self->reader, array, view) && view->dtype == expected)
        return Py_NewRef(array);
    PyObject *name = PyTuple_GetItem(self->owner->names, (Py_ssize_t)tensor);
    PyObject *adapted = PyObject_CallFunction(adapt, "OOs", name, array, ingot_dtype_name(expected));
    if (!adapted)
        return NULL;
    if (!array_read(&self->reader, adapted, view)) {
        error_raise(self->owner->state, INGOT_INVALID_ARGUMENT,
                    "input '%U' must be a contiguous array of at most %d axes, in host or CUDA memory", name,
                    INGOT_RANK_MAX);
        Py_CLEAR(adapted);
    } else if (view->dtype != expected && !(expected == INGOT_BFLOAT16 && PyObject_CheckBuffer(adapted))) {
        /* Buffers have no format for bfloat16, so `adapt` checks that type itself and hands over the bits. */
        error_raise(self->owner->state, INGOT_INVALID_ARGUMENT, "input '%U' is %s, but the engine takes %s; convert it",
                    name, ingot_dtype_name(view->dtype), ingot_dtype_name(expected));
        Py_CLEAR(adapted);
    }
    if (adapted)
        view->exchange = array_exchange(&self->reader, array);
    return adapted;
}

static bool check_device(const context_object *self, const char *name, const array_view *view) {
    int device = ingot_engine_cuda_device(self->owner->engine);
    if (view->cuda_device < 0 || view->cuda_device == device)
        return true;
    PyObject *place = device < 0 ? PyUnicode_FromString("the CPU") : PyUnicode_FromFormat("cuda:%d", device);
    if (place)
        error_raise(self->owner->state, INGOT_INVALID_ARGUMENT,
                    "input '%s' is on cuda:%d, but the engine runs on %U; move it, or load with device=\"cuda:%d\"",
                    name, view->cuda_device, place, view->cuda_device);
    Py_XDECREF(place);
    return false;
}

/* Returns the owner of the memory. None leaves an optional input out. */
static PyObject *bind_input(context_object *self, size_t input, PyObject *array, PyObject *adapt, array_view *view) {
    const module_state *state = self->owner->state;
    const char *name = ingot_engine_tensor_name(self->owner->engine, input);
    bool absent = array == Py_None && ingot_engine_input_is_optional(self->owner->engine, input);
    *view = (array_view){.cuda_device = -1};
    PyObject *owner = absent ? Py_NewRef(array) : view_tensor(self, input, array, adapt, view);
    bool done = owner && check_device(self, name, view) &&
                (absent || status_check(state, ingot_context_set_shape(self->context, name, view->rank, view->dims))) &&
                status_check(state, ingot_context_set_address(self->context, name, view->address, memory_of(view)));
    if (!done)
        Py_CLEAR(owner);
    return owner;
}

/* Outputs are like the first input with the highest claim. */
static int claim_to_lead(const array_view *view) {
    return view->cuda_device >= 0 ? 3 : view->exchange ? 2 : view->address ? 1 : 0;
}

/* The current stream of the array's library, or None if it does not say. */
static PyObject *current_stream(const array_view *view) {
    void *stream = NULL;
    if (view->cuda_device < 0 || !view->exchange)
        Py_RETURN_NONE;
    if (view->exchange->current_stream(DLPACK_CUDA, view->cuda_device, &stream) != 0)
        return NULL;
    return PyLong_FromVoidPtr(stream);
}

static PyObject *context_bind(PyObject *object, PyObject *args) {
    context_object *self = (context_object *)object;
    PyObject *arrays, *adapt;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &arrays, &adapt) || !check_idle(self))
        return NULL;
    Py_ssize_t count = (Py_ssize_t)ingot_engine_input_count(self->owner->engine);
    PyObject *owners = PyTuple_New(count);
    PyObject *leader = Py_None;
    array_view leading = {.cuda_device = -1};
    for (Py_ssize_t i = 0; owners && i < count; i++) {
        array_view view;
        PyObject *array = PyTuple_GetItem(arrays, i);
        PyObject *owner = array ? bind_input(self, (size_t)i, array, adapt, &view) : NULL;
        if (!owner || PyTuple_SetItem(owners, i, owner) != 0) {
            Py_CLEAR(owners);
        } else if (claim_to_lead(&view) > claim_to_lead(&leading)) {
            leader = array;
            leading = view;
        }
    }
    if (!owners)
        return NULL;
    return Py_BuildValue("NOiN", owners, leader, leading.cuda_device, current_stream(&leading));
}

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

static PyObject *run_with_arguments(PyObject *object, PyObject *args, char **report) {
    run_state run = {.self = (context_object *)object};
    unsigned long long stream;
    int wait;
    if (!PyArg_ParseTuple(args, "KpOO", &stream, &wait, &run.allocate, &run.adapt) || !check_idle(run.self))
        return NULL;
    run.outputs = PyDict_New();
    if (!run.outputs)
        return NULL;
    ingot_status *status;
    WHILE_BUSY(run.self, status, run_context(&run, (void *)(uintptr_t)stream, wait, report));
    if (pending_error_raise(&run.pending))
        pending_error_keep(&run.self->owner->pending);
    if (!engine_check(run.self->owner, status))
        Py_CLEAR(run.outputs);
    return run.outputs;
}

static PyObject *context_enqueue(PyObject *object, PyObject *args) {
    return run_with_arguments(object, args, NULL);
}

static PyObject *context_profile(PyObject *object, PyObject *args) {
    char *report = NULL;
    PyObject *outputs = run_with_arguments(object, args, &report);
    PyObject *text = outputs ? PyUnicode_FromFormat("%s", report) : NULL;
    Py_XDECREF(outputs);
    ingot_text_destroy(report);
    return text;
}

static PyObject *context_synchronize(PyObject *object, PyObject *Py_UNUSED(unused)) {
    context_object *self = (context_object *)object;
    if (!check_idle(self))
        return NULL;
    ingot_status *status;
    WHILE_BUSY(self, status, ingot_context_synchronize(self->context));
    return engine_check(self->owner, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *context_set_shape(PyObject *object, PyObject *args) {
    context_object *self = (context_object *)object;
    const char *name;
    PyObject *shape;
    int rank;
    int64_t dims[INGOT_RANK_MAX];
    bool done = PyArg_ParseTuple(args, "sO", &name, &shape) &&
                shape_from_sequence(self->owner->state, shape, &rank, dims) && check_idle(self) &&
                status_check(self->owner->state, ingot_context_set_shape(self->context, name, rank, dims));
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *context_set_address(PyObject *object, PyObject *args) {
    context_object *self = (context_object *)object;
    const char *name;
    unsigned long long address;
    int on_device;
    if (!PyArg_ParseTuple(args, "sKp", &name, &address, &on_device) || !check_idle(self))
        return NULL;
    ingot_memory memory = on_device ? INGOT_DEVICE_MEMORY : INGOT_HOST_MEMORY;
    ingot_status *status = ingot_context_set_address(self->context, name, (void *)(uintptr_t)address, memory);
    return status_check(self->owner->state, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *context_get_shape(PyObject *object, PyObject *args) {
    context_object *self = (context_object *)object;
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name) || !check_idle(self))
        return NULL;
    int rank;
    int64_t dims[INGOT_RANK_MAX];
    ingot_status *status;
    WHILE_BUSY(self, status, ingot_context_get_shape(self->context, name, &rank, dims));
    return engine_check(self->owner, status) ? shape_to_tuple(rank, dims) : NULL;
}

static PyObject *context_memory_bytes(PyObject *object, PyObject *Py_UNUSED(unused)) {
    context_object *self = (context_object *)object;
    return check_idle(self) ? PyLong_FromSize_t(ingot_context_memory_bytes(self->context)) : NULL;
}

PyObject *context_create(PyObject *engine, PyObject *Py_UNUSED(unused)) {
    engine_object *owner = (engine_object *)engine;
    PyObject *object = PyType_GenericAlloc((PyTypeObject *)owner->state->context_type, 0);
    if (!object)
        return NULL;
    context_object *self = (context_object *)object;
    self->owner = (engine_object *)Py_NewRef(engine);
    ingot_status *status;
    WITHOUT_GIL(status, ingot_context_create(owner->engine, &self->context));
    if (!engine_check(owner, status))
        Py_CLEAR(object);
    return object;
}

static void context_dealloc(PyObject *object) {
    context_object *self = (context_object *)object;
    PyThreadState *thread = PyEval_SaveThread();
    ingot_context_destroy(self->context);
    PyEval_RestoreThread(thread);
    Py_XDECREF(self->reader.type);
    Py_XDECREF((PyObject *)self->owner);
    object_free(object);
}

static PyMethodDef context_methods[] = {
    {"bind", context_bind, METH_VARARGS, NULL},
    {"enqueue", context_enqueue, METH_VARARGS, NULL},
    {"profile", context_profile, METH_VARARGS, NULL},
    {"synchronize", context_synchronize, METH_NOARGS, NULL},
    {"set_shape", context_set_shape, METH_VARARGS, NULL},
    {"set_address", context_set_address, METH_VARARGS, NULL},
    {"get_shape", context_get_shape, METH_VARARGS, NULL},
    {"memory_bytes", context_memory_bytes, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot context_slots[] = {{Py_tp_dealloc, (void *)context_dealloc}, {Py_tp_methods, context_methods}, {0}};

PyType_Spec context_spec = {
    .name = "ingot._native.Context",
    .basicsize = sizeof(context_object),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = context_slots,
};
