/* ingot._native.Engine: building, loading, saving and describing an engine. _native.pyi has the signatures. */
#include "native.h"

static void forward_log(void *user, ingot_log_level level, const char *message) {
    engine_object *self = user;
    PyGILState_STATE gil = PyGILState_Ensure();
    /* A context's last warning may come while it is freed, with an exception on its way up. */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallFunction(self->log, "iN", (int)level, PyUnicode_FromFormat("%s", message));
    if (!result)
        pending_error_keep(&self->pending);
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
}

static bool add_setting(const module_state *state, ingot_options *options, PyObject *setting) {
    const char *key;
    const char *value;
    return PyArg_ParseTuple(setting, "sy", &key, &value) && status_check(state, ingot_options_set(options, key, value));
}

static bool add_range(const module_state *state, ingot_options *options, PyObject *range) {
    const char *name;
    PyObject *bounds[3];
    if (!PyArg_ParseTuple(range, "zOOO", &name, &bounds[0], &bounds[1], &bounds[2]))
        return false;
    int ranks[3];
    int64_t dims[3][INGOT_RANK_MAX];
    for (int i = 0; i < 3; i++) {
        if (!shape_from_sequence(state, bounds[i], &ranks[i], dims[i]))
            return false;
    }
    if (ranks[0] != ranks[1] || ranks[1] != ranks[2])
        return error_raise(state, INGOT_INVALID_ARGUMENT, "shapes %R: min, opt and max must have one rank", range);
    return status_check(state, ingot_options_add_shape(options, name, ranks[0], dims[0], dims[1], dims[2]));
}

static bool fill_options(engine_object *self, ingot_options *options, PyObject *ranges) {
    ingot_options_set_log(options, forward_log, self);
    ingot_options_set_progress(options, progress_forward, &self->progress);
    bool done = true;
    for (Py_ssize_t i = 0; done && i < PyList_Size(self->settings); i++)
        done = add_setting(self->state, options, PyList_GetItem(self->settings, i));
    for (Py_ssize_t i = 0; done && ranges && i < PyList_Size(ranges); i++)
        done = add_range(self->state, options, PyList_GetItem(ranges, i));
    return done;
}

/* A file or its bytes, or else an engine to refit. */
typedef struct engine_source {
    bool build;
    const Py_buffer *bytes;
    const char *path;
    const ingot_engine *refitted;
    const sample_list *samples; /* to calibrate on; for a refit, one that holds the weights */
    PyObject *operators;        /* a tuple of custom operators, or NULL */
    double max_error;           /* on the samples; negative for no limit */
} engine_source;

static ingot_status *open_source(const engine_source *source, ingot_options *options, ingot_engine **out) {
    if (source->refitted)
        return ingot_engine_refit(source->refitted, source->samples->items->arrays, source->samples->items->array_count,
                                  options, out);
    bool build = source->build;
    const Py_buffer *bytes = source->bytes;
    const char *path = source->path;
    const sample_list *samples = source->samples;
    if (source->max_error >= 0)
        return ingot_engine_build_within_error(bytes->buf, (size_t)bytes->len, path, options, samples->items,
                                               samples->count, source->max_error, out);
    if (samples->count) {
        ingot_status *failure = ingot_options_calibrate(options, bytes->buf, (size_t)bytes->len, path, samples->items,
                                                        samples->count, NULL);
        if (failure)
            return failure;
    }
    if (!bytes->obj)
        return build ? ingot_engine_build(path, options, out) : ingot_engine_load(path, options, out);
    return build ? ingot_engine_build_bytes(bytes->buf, (size_t)bytes->len, path, options, out)
                 : ingot_engine_load_bytes(bytes->buf, (size_t)bytes->len, options, out);
}

static bool collect_names(engine_object *self) {
    size_t count = ingot_engine_input_count(self->engine) + ingot_engine_output_count(self->engine);
    self->names = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; self->names && i < count; i++) {
        PyObject *name = PyUnicode_FromFormat("%s", ingot_engine_tensor_name(self->engine, i));
        if (!name || PyTuple_SetItem(self->names, (Py_ssize_t)i, name) != 0)
            return false;
    }
    return self->names != NULL;
}

static bool engine_start(engine_object *self, const engine_source *source, PyObject *ranges) {
    ingot_options *options = NULL;
    bool done = status_check(self->state, ingot_options_create(&options)) && fill_options(self, options, ranges) &&
                (!source->operators || operators_add(self, options, source->operators));
    if (done) {
        ingot_status *status;
        WITHOUT_GIL(status, open_source(source, options, &self->engine));
        done = engine_check(self, status) && collect_names(self) && (self->caller_by_thread = PyDict_New());
    }
    ingot_options_destroy(options);
    return done;
}

static PyObject *engine_create(module_state *state, const engine_source *source, PyObject *settings, PyObject *ranges,
                               PyObject *log, PyObject *progress) {
    PyObject *object = PyType_GenericAlloc((PyTypeObject *)state->engine_type, 0);
    if (!object)
        return NULL;
    engine_object *self = (engine_object *)object;
    self->state = state;
    self->log = Py_NewRef(log);
    self->settings = Py_NewRef(settings);
    self->progress = (progress_listener){progress, &self->pending};
    bool done = engine_start(self, source, ranges);
    self->progress.report = NULL;
    if (!done)
        Py_CLEAR(object);
    return object;
}

PyObject *engine_open(PyObject *module, PyObject *args) {
    int build;
    Py_buffer bytes;
    const char *path;
    PyObject *settings, *ranges, *log, *progress, *operators = NULL, *given_samples = NULL;
    double max_error = -1;
    if (!PyArg_ParseTuple(args, "pz*yO!O!OO|O!O!d", &build, &bytes, &path, &PyList_Type, &settings, &PyList_Type,
                          &ranges, &log, &progress, &PyTuple_Type, &operators, &PyTuple_Type, &given_samples,
                          &max_error))
        return NULL;
    module_state *state = PyModule_GetState(module);
    sample_list samples = {0};
    engine_source source = {build,
                            &bytes,
                            bytes.obj && !*path ? NULL : path,
                            .samples = &samples,
                            .operators = operators,
                            .max_error = max_error};
    bool readable = !given_samples || samples_read(state, given_samples, "sample", &samples);
    PyObject *object = readable ? engine_create(state, &source, settings, ranges, log, progress) : NULL;
    samples_release(&samples);
    PyBuffer_Release(&bytes);
    return object;
}

/* The engine object is never opened: it only holds the callbacks. */
static PyObject *calibrate_with(engine_object *holder, const char *bytes, Py_ssize_t size, const char *path,
                                const sample_list *samples) {
    ingot_options *options = NULL;
    PyObject *ranges = NULL;
    if (status_check(holder->state, ingot_options_create(&options)) && fill_options(holder, options, NULL)) {
        char *report = NULL;
        ingot_status *status;
        WITHOUT_GIL(status, ingot_options_calibrate(options, bytes, (size_t)size, path, samples->items, samples->count,
                                                    &report));
        ranges = report_check(holder->state, &holder->pending, status, report);
    }
    ingot_options_destroy(options);
    return ranges;
}

PyObject *engine_calibrate(PyObject *module, PyObject *args) {
    const char *bytes, *path;
    Py_ssize_t size;
    PyObject *given_samples;
    engine_object holder = {.state = PyModule_GetState(module), .progress.pending = &holder.pending};
    if (!PyArg_ParseTuple(args, "z#yO!OOO!", &bytes, &size, &path, &PyList_Type, &holder.settings, &holder.log,
                          &holder.progress.report, &PyTuple_Type, &given_samples))
        return NULL;
    sample_list samples = {0};
    bool readable = samples_read(holder.state, given_samples, "sample", &samples);
    PyObject *ranges = readable ? calibrate_with(&holder, bytes, size, path, &samples) : NULL;
    samples_release(&samples);
    return ranges;
}

PyObject *engine_adopt(module_state *state, ingot_engine *engine) {
    PyObject *object = PyType_GenericAlloc((PyTypeObject *)state->engine_type, 0);
    engine_object *self = (engine_object *)object;
    if (!object) {
        ingot_engine_destroy(engine);
        return NULL;
    }
    self->state = state;
    self->engine = engine;
    if (!collect_names(self) || !(self->caller_by_thread = PyDict_New()))
        Py_CLEAR(object);
    return object;
}

static PyObject *engine_refit(PyObject *object, PyObject *args) {
    engine_object *self = (engine_object *)object;
    PyObject *items;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &items))
        return NULL;
    sample_list weights = {0};
    PyObject *refitted = NULL;
    if (samples_read(self->state, args, "weight", &weights)) {
        engine_source source = {.refitted = self->engine, .samples = &weights, .operators = self->operator_objects};
        refitted = engine_create(self->state, &source, self->settings, NULL, self->log, NULL);
    }
    samples_release(&weights);
    return refitted;
}

static void engine_dealloc(PyObject *object) {
    engine_object *self = (engine_object *)object;
    callers_release(self);
    PyThreadState *thread = PyEval_SaveThread();
    ingot_engine_destroy(self->engine);
    PyEval_RestoreThread(thread);
    Py_XDECREF(self->pending.type);
    Py_XDECREF(self->pending.value);
    Py_XDECREF(self->pending.traceback);
    Py_XDECREF(self->names);
    Py_XDECREF(self->log);
    Py_XDECREF(self->operator_objects);
    PyMem_Free(self->operators);
    Py_XDECREF(self->settings);
    object_free(object);
}

static PyObject *engine_save(PyObject *object, PyObject *args) {
    engine_object *self = (engine_object *)object;
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path))
        return NULL;
    ingot_status *status;
    WITHOUT_GIL(status, ingot_engine_save(self->engine, path));
    return engine_check(self, status) ? Py_NewRef(Py_None) : NULL;
}

typedef struct writer {
    PyObject *write;
    pending_error pending;
} writer;

static bool forward_write(void *user, const void *bytes, size_t size) {
    writer *to = user;
    if (size == 0)
        return true;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result =
        PyObject_CallFunction(to->write, "N", PyMemoryView_FromMemory((char *)bytes, (Py_ssize_t)size, PyBUF_READ));
    bool written = result != NULL;
    if (!written)
        pending_error_keep(&to->pending);
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return written;
}

static PyObject *engine_write(PyObject *object, PyObject *write) {
    engine_object *self = (engine_object *)object;
    writer to = {.write = write};
    ingot_status *status;
    WITHOUT_GIL(status, ingot_engine_write(self->engine, forward_write, &to));
    return engine_check_after(self, &to.pending, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *engine_describe(PyObject *object, PyObject *Py_UNUSED(unused)) {
    engine_object *self = (engine_object *)object;
    char *report = NULL;
    ingot_status *status;
    WITHOUT_GIL(status, ingot_engine_describe(self->engine, &report));
    return report_check(self->state, &self->pending, status, report);
}

static PyObject *engine_counts(PyObject *object, PyObject *Py_UNUSED(unused)) {
    const ingot_engine *engine = ((engine_object *)object)->engine;
    return Py_BuildValue("nnn", (Py_ssize_t)ingot_engine_input_count(engine),
                         (Py_ssize_t)ingot_engine_output_count(engine), (Py_ssize_t)ingot_engine_range_count(engine));
}

static PyObject *engine_cuda_device(PyObject *object, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromLong(ingot_engine_cuda_device(((engine_object *)object)->engine));
}

static PyObject *engine_tensor(PyObject *object, PyObject *argument) {
    engine_object *self = (engine_object *)object;
    Py_ssize_t index = PyLong_AsSsize_t(argument);
    PyObject *name = PyErr_Occurred() ? NULL : PyTuple_GetItem(self->names, index);
    if (!name)
        return NULL;
    int64_t dims[INGOT_RANK_MAX];
    int rank = ingot_engine_tensor_shape(self->engine, (size_t)index, dims);
    const char *dtype = ingot_dtype_name(ingot_engine_tensor_dtype(self->engine, (size_t)index));
    return Py_BuildValue("OsN", name, dtype, shape_to_tuple(rank, dims));
}

static PyObject *ask_about_input(PyObject *object, PyObject *argument, bool (*ask)(const ingot_engine *, size_t)) {
    const ingot_engine *engine = ((engine_object *)object)->engine;
    size_t index = PyLong_AsSize_t(argument);
    if (PyErr_Occurred())
        return NULL;
    return PyBool_FromLong(index < ingot_engine_input_count(engine) && ask(engine, index));
}

static PyObject *engine_decides_shape(PyObject *object, PyObject *argument) {
    return ask_about_input(object, argument, ingot_engine_input_decides_shape);
}

static PyObject *engine_is_optional(PyObject *object, PyObject *argument) {
    return ask_about_input(object, argument, ingot_engine_input_is_optional);
}

static PyObject *engine_range_shape(PyObject *object, PyObject *args) {
    const ingot_engine *engine = ((engine_object *)object)->engine;
    unsigned range, input, bound;
    if (!PyArg_ParseTuple(args, "III", &range, &input, &bound))
        return NULL;
    if (range >= ingot_engine_range_count(engine) || input >= ingot_engine_input_count(engine) || bound > INGOT_MAX)
        return PyErr_Format(PyExc_IndexError, "no such range, input or bound");
    int64_t dims[INGOT_RANK_MAX];
    return shape_to_tuple(ingot_engine_range_shape(engine, range, input, (ingot_bound)bound, dims), dims);
}

static PyMethodDef engine_methods[] = {
    {"run", (PyCFunction)(void (*)(void))engine_run, METH_FASTCALL, NULL},
    {"run_tiled", engine_run_tiled, METH_VARARGS, NULL},
    {"converter", engine_converter, METH_VARARGS, NULL},
    {"profile", (PyCFunction)(void (*)(void))engine_profile, METH_FASTCALL, NULL},
    {"synchronize", callers_synchronize, METH_NOARGS, NULL},
    {"memory_bytes", callers_memory_bytes, METH_NOARGS, NULL},
    {"refit", engine_refit, METH_VARARGS, NULL},
    {"save", engine_save, METH_VARARGS, NULL},
    {"write", engine_write, METH_O, NULL},
    {"describe", engine_describe, METH_NOARGS, NULL},
    {"counts", engine_counts, METH_NOARGS, NULL},
    {"cuda_device", engine_cuda_device, METH_NOARGS, NULL},
    {"tensor", engine_tensor, METH_O, NULL},
    {"decides_shape", engine_decides_shape, METH_O, NULL},
    {"is_optional", engine_is_optional, METH_O, NULL},
    {"range_shape", engine_range_shape, METH_VARARGS, NULL},
    {"create_context", context_create, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot engine_slots[] = {{Py_tp_dealloc, (void *)engine_dealloc}, {Py_tp_methods, engine_methods}, {0}};

PyType_Spec engine_spec = {
    .name = "ingot._native.Engine",
    .basicsize = sizeof(engine_object),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = engine_slots,
};
