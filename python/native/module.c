/* The module ingot._native: its types, its errors, and the conversions that its files share. */
#include "native.h"

#include <stdarg.h>

void pending_error_keep(pending_error *pending) {
    if (pending->type)
        PyErr_Clear();
    else
        PyErr_Fetch(&pending->type, &pending->value, &pending->traceback);
}

bool pending_error_raise(pending_error *pending) {
    if (!pending->type)
        return false;
    PyErr_Restore(pending->type, pending->value, pending->traceback);
    *pending = (pending_error){0};
    return true;
}

bool progress_forward(void *user, const char *phase, size_t done, size_t total) {
    const progress_listener *self = user;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool go_on = true;
    if (PyErr_CheckSignals() == 0 && self->report && self->report != Py_None) {
        PyObject *result = PyObject_CallFunction(self->report, "snn", phase, (Py_ssize_t)done, (Py_ssize_t)total);
        go_on = result != Py_False;
        Py_XDECREF(result);
    }
    if (PyErr_Occurred())
        pending_error_keep(self->pending);
    go_on = go_on && !self->pending->type;
    PyGILState_Release(gil);
    return go_on;
}

bool error_raise(const module_state *state, ingot_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    PyObject *error = message ? PyObject_CallFunction(state->error_type, "Ni", message, (int)code) : NULL;
    if (error)
        PyErr_SetObject(state->error_type, error);
    Py_XDECREF(error);
    return false;
}

bool status_check(const module_state *state, ingot_status *status) {
    if (!status)
        return true;
    error_raise(state, ingot_status_code(status), "%s", ingot_status_message(status));
    ingot_status_destroy(status);
    return false;
}

bool call_check(const module_state *state, pending_error *pending, ingot_status *status) {
    if (!pending || !pending_error_raise(pending))
        return status_check(state, status);
    ingot_status_destroy(status);
    return false;
}

PyObject *report_check(const module_state *state, pending_error *pending, ingot_status *status, char *report) {
    PyObject *text = call_check(state, pending, status) ? PyUnicode_FromFormat("%s", report) : NULL;
    ingot_text_destroy(report);
    return text;
}

PyObject *shape_to_tuple(int rank, const int64_t *dims) {
    if (rank < 0)
        Py_RETURN_NONE;
    PyObject *tuple = PyTuple_New(rank);
    for (int axis = 0; tuple && axis < rank; axis++) {
        PyObject *dim = PyLong_FromLongLong(dims[axis]);
        if (!dim || PyTuple_SetItem(tuple, axis, dim) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

bool shape_from_sequence(const module_state *state, PyObject *sequence, int *rank, int64_t dims[INGOT_RANK_MAX]) {
    Py_ssize_t length = PySequence_Size(sequence);
    if (length < 0)
        return false;
    if (length > INGOT_RANK_MAX)
        return error_raise(state, INGOT_INVALID_ARGUMENT, "shape %R has more than %d axes", sequence, INGOT_RANK_MAX);
    *rank = (int)length;
    for (int axis = 0; axis < *rank; axis++) {
        PyObject *dim = PySequence_GetItem(sequence, axis);
        dims[axis] = dim ? PyLong_AsLongLong(dim) : -1;
        Py_XDECREF(dim);
        if (PyErr_Occurred())
            return false;
    }
    return true;
}

void object_free(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *module_doctor(PyObject *module, PyObject *Py_UNUSED(unused)) {
    char *report = NULL;
    ingot_status *status;
    WITHOUT_GIL(status, ingot_doctor(&report));
    return report_check(PyModule_GetState(module), NULL, status, report);
}

static PyObject *module_describe_model(PyObject *module, PyObject *args) {
    const char *bytes, *path;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "z#y", &bytes, &size, &path))
        return NULL;
    char *report = NULL;
    ingot_status *status;
    WITHOUT_GIL(status, ingot_model_describe(bytes, (size_t)size, path, &report));
    return report_check(PyModule_GetState(module), NULL, status, report);
}

static bool append_bytes(void *user, const void *bytes, size_t size) {
    PyObject **to = user;
    PyBytes_ConcatAndDel(to, PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size));
    return *to != NULL;
}

static PyObject *module_merge_caches(PyObject *module, PyObject *args) {
    const char *first, *second;
    Py_ssize_t first_size, second_size;
    if (!PyArg_ParseTuple(args, "y#y#", &first, &first_size, &second, &second_size))
        return NULL;
    PyObject *merged = PyBytes_FromString("");
    ingot_status *status =
        ingot_cache_merge(first, (size_t)first_size, second, (size_t)second_size, append_bytes, &merged);
    if (!merged)
        ingot_status_destroy(status); /* Python's own error stands */
    else if (!status_check(PyModule_GetState(module), status))
        Py_CLEAR(merged);
    return merged;
}

/* Keys and values in turn, borrowed from a list of pairs, and then NULL. The caller frees it. */
static const char **flatten_settings(PyObject *settings) {
    Py_ssize_t count = PyList_Size(settings);
    const char **flat = PyMem_Calloc(2 * (size_t)count + 1, sizeof *flat);
    if (!flat)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; flat && i < count; i++) {
        if (!PyArg_ParseTuple(PyList_GetItem(settings, i), "sy", &flat[2 * i], &flat[2 * i + 1])) {
            PyMem_Free(flat);
            return NULL;
        }
    }
    return flat;
}

static PyObject *module_pack(PyObject *module, PyObject *args) {
    const char *model, *output;
    PyObject *settings;
    if (!PyArg_ParseTuple(args, "yyO!", &model, &output, &PyList_Type, &settings))
        return NULL;
    const char **flat = flatten_settings(settings);
    if (!flat)
        return NULL;
    pending_error pending = {0};
    progress_listener listener = {.pending = &pending};
    char *report = NULL;
    ingot_status *status;
    WITHOUT_GIL(status, ingot_pack(model, output, flat, progress_forward, &listener, &report));
    PyMem_Free(flat);
    return report_check(PyModule_GetState(module), &pending, status, report);
}

static int module_execute(PyObject *module) {
    module_state *state = PyModule_GetState(module);
    PyObject *errors = PyImport_ImportModule("ingot._errors");
    if (!errors)
        return -1;
    state->error_type = PyObject_GetAttrString(errors, "Error");
    Py_DECREF(errors);
    bool done = state->error_type && (state->engine_type = PyType_FromModuleAndSpec(module, &engine_spec, NULL)) &&
                (state->context_type = PyType_FromModuleAndSpec(module, &context_spec, NULL)) &&
                PyModule_AddObjectRef(module, "Engine", state->engine_type) == 0 &&
                PyModule_AddObjectRef(module, "Context", state->context_type) == 0 &&
                PyModule_AddStringConstant(module, "version", ingot_version()) == 0;
    return done ? 0 : -1;
}

static int module_traverse(PyObject *module, visitproc visit, void *arg) {
    module_state *state = PyModule_GetState(module);
    Py_VISIT(state->error_type);
    Py_VISIT(state->engine_type);
    Py_VISIT(state->context_type);
    return 0;
}

static int module_clear(PyObject *module) {
    module_state *state = PyModule_GetState(module);
    Py_CLEAR(state->error_type);
    Py_CLEAR(state->engine_type);
    Py_CLEAR(state->context_type);
    return 0;
}

static PyMethodDef module_methods[] = {
    {"open_engine", engine_open, METH_VARARGS, NULL},
    {"calibrate", engine_calibrate, METH_VARARGS, NULL},
    {"describe_model", module_describe_model, METH_VARARGS, NULL},
    {"merge_caches", module_merge_caches, METH_VARARGS, NULL},
    {"pack", module_pack, METH_VARARGS, NULL},
    {"doctor", module_doctor, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef_Slot module_slots[] = {{Py_mod_exec, (void *)module_execute}, {0}};

static PyModuleDef module_definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "ingot._native",
    .m_size = sizeof(module_state),
    .m_methods = module_methods,
    .m_slots = module_slots,
    .m_traverse = module_traverse,
    .m_clear = module_clear,
};

PyMODINIT_FUNC PyInit__native(void);
PyMODINIT_FUNC PyInit__native(void) {
    return PyModuleDef_Init(&module_definition);
}
