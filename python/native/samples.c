/* Named arrays in host memory, as the library takes samples and weights. */
#include "native.h"

static bool read_array(const module_state *state, PyObject *item, const char *noun, array_view *view,
                       ingot_array *out) {
    const char *name;
    PyObject *array;
    int is_bfloat16;
    if (!PyArg_ParseTuple(item, "sOp", &name, &array, &is_bfloat16))
        return false;
    array_reader reader = {0};
    bool readable = array_read(&reader, array, view) && view->cuda_device < 0;
    Py_XDECREF(reader.type);
    Py_XDECREF(reader.is_neg);
    if (!readable)
        return error_raise(state, INGOT_INVALID_ARGUMENT, "%s '%s' must be an array of numbers in host memory", noun,
                           name);
    *out = (ingot_array){name, is_bfloat16 ? INGOT_BFLOAT16 : view->dtype, view->rank, view->dims, view->address};
    return true;
}

bool samples_read(const module_state *state, PyObject *samples, const char *noun, sample_list *out) {
    size_t total = 0;
    out->count = (size_t)PyTuple_Size(samples);
    for (size_t i = 0; i < out->count; i++)
        total += (size_t)PyTuple_Size(PyTuple_GetItem(samples, (Py_ssize_t)i));
    if (PyErr_Occurred())
        return false;
    out->items = PyMem_Calloc(out->count + 1, sizeof *out->items);
    out->arrays = PyMem_Calloc(total + 1, sizeof *out->arrays);
    out->views = PyMem_Calloc(total + 1, sizeof *out->views);
    if (!out->items || !out->arrays || !out->views)
        return PyErr_NoMemory();
    for (size_t i = 0, at = 0; i < out->count; i++) {
        PyObject *arrays = PyTuple_GetItem(samples, (Py_ssize_t)i);
        out->items[i] = (ingot_sample){.arrays = out->arrays + at, .array_count = (size_t)PyTuple_Size(arrays)};
        for (Py_ssize_t k = 0; k < PyTuple_Size(arrays); k++, at++)
            if (!read_array(state, PyTuple_GetItem(arrays, k), noun, &out->views[at], &out->arrays[at]))
                return false;
    }
    return true;
}

void samples_release(sample_list *samples) {
    PyMem_Free(samples->items);
    PyMem_Free(samples->arrays);
    PyMem_Free(samples->views);
}
