/* ingot._native.Context: its life, and the methods on shapes and raw addresses. _native.pyi has the signatures. */
#include "context.h"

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
    Py_XDECREF(self->last.type);
    Py_XDECREF(self->last.destination);
    Py_XDECREF((PyObject *)self->owner);
    object_free(object);
}

static PyMethodDef context_methods[] = {
    {"run", context_run, METH_VARARGS, NULL},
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
