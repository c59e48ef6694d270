/* Ingot: compile an ONNX model into an engine, and run it on an NVIDIA GPU or a CPU.
 *
 * A function that can fail returns an ingot_status pointer: NULL on success, else an error that the caller destroys.
 * Every _destroy accepts NULL. Other pointers are borrowed for the call unless stated. Text is UTF-8,
 * and so are paths on Windows.
 */
#ifndef INGOT_H
#define INGOT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(_WIN32) && defined(INGOT_BUILDING)
#define INGOT_API __declspec(dllexport)
#elif !defined(_WIN32) && defined(__GNUC__)
#define INGOT_API __attribute__((visibility("default")))
#else
#define INGOT_API
#endif
#if defined(__GNUC__)
#define INGOT_MUST_USE __attribute__((warn_unused_result))
#else
#define INGOT_MUST_USE
#endif
#define INGOT_FALLIBLE INGOT_API INGOT_MUST_USE ingot_status *

/* "MAJOR.MINOR.PATCH". */
INGOT_API const char *ingot_version(void);

/* ---- Errors ---- */

typedef struct ingot_status ingot_status;

typedef enum ingot_code {
    INGOT_OK = 0,
    INGOT_INVALID_ARGUMENT = 1, /* the caller's option, name, type or shape */
    INGOT_INVALID_FILE = 2,     /* a damaged or foreign model, engine or cache */
    INGOT_UNSUPPORTED = 3,      /* valid, but not something Ingot can do */
    INGOT_OUT_OF_MEMORY = 4,
    INGOT_IO_ERROR = 5,
    INGOT_DEVICE_ERROR = 6, /* the GPU, its driver or a vendor library is missing or failed */
    INGOT_CANCELLED = 7,
    INGOT_INTERNAL_ERROR = 8
} ingot_code;

INGOT_API ingot_code ingot_status_code(const ingot_status *status);
/* Valid until the status is destroyed. */
INGOT_API const char *ingot_status_message(const ingot_status *status);
INGOT_API void ingot_status_destroy(ingot_status *status);

/* ---- Element types, numbered as in ONNX ---- */

typedef enum ingot_dtype {
    INGOT_DTYPE_NONE = 0,
    INGOT_FLOAT32 = 1,
    INGOT_UINT8 = 2,
    INGOT_INT8 = 3,
    INGOT_UINT16 = 4,
    INGOT_INT16 = 5,
    INGOT_INT32 = 6,
    INGOT_INT64 = 7,
    INGOT_BOOL = 9,
    INGOT_FLOAT16 = 10,
    INGOT_FLOAT64 = 11,
    INGOT_UINT32 = 12,
    INGOT_UINT64 = 13,
    INGOT_BFLOAT16 = 16,
    INGOT_FLOAT8E4M3FN = 17,
    INGOT_FLOAT8E4M3FNUZ = 18,
    INGOT_FLOAT8E5M2 = 19,
    INGOT_FLOAT8E5M2FNUZ = 20,
    INGOT_FLOAT8E8M0 = 24,
    /* In an input or an output, each element of these takes the low bits of a byte of its own. */
    INGOT_UINT4 = 21,
    INGOT_INT4 = 22,
    INGOT_FLOAT4E2M1 = 23,
    INGOT_UINT2 = 25,
    INGOT_INT2 = 26
} ingot_dtype;

/* NumPy's name, such as "float16"; "unknown" for a value not listed above. */
INGOT_API const char *ingot_dtype_name(ingot_dtype type);
/* Bytes per element; 0 for a value not listed above. */
INGOT_API size_t ingot_dtype_size(ingot_dtype type);

/* No tensor has more axes than this. */
#define INGOT_RANK_MAX 12

/* ---- Options ---- */

typedef struct ingot_options ingot_options;

INGOT_FALLIBLE ingot_options_create(ingot_options **out);
INGOT_API void ingot_options_destroy(ingot_options *options);

/* Sets an option by the name and in the syntax of the command's flag, without the dashes:
 *   device     auto | cpu | cuda[:N]
 *   arch       sm_90: build for this GPU architecture without a GPU
 *   precision  fp32 | tf32 | fp16 | bf16 | fp8 | int8
 *   shape      [NAME=]MIN:OPT:MAX or [NAME=]SHAPE, as in 1x3x512x512; repeatable
 *   workspace  bytes, or with a suffix K, M or G
 *   level      0 to 5
 *   cache      path of the timing cache
 *   seed       makes the random operators repeatable
 *   threads    CPU threads; 0 for all that the process may use
 * docs/options.md lists them all. */
INGOT_FALLIBLE ingot_options_set(ingot_options *options, const char *key, const char *value);

/* The "shape" option, from numbers. A NULL name means the first input. */
INGOT_FALLIBLE ingot_options_add_shape(ingot_options *options, const char *name, int rank, const int64_t *min,
                                       const int64_t *opt, const int64_t *max);

typedef enum ingot_log_level { INGOT_LOG_WARNING = 1, INGOT_LOG_NOTICE = 2, INGOT_LOG_DETAIL = 3 } ingot_log_level;

/* The library never prints. `user` must outlive every engine made with these options. */
typedef void (*ingot_log_fn)(void *user, ingot_log_level level, const char *message);
INGOT_API void ingot_options_set_log(ingot_options *options, ingot_log_fn log, void *user);

/* Called on the building thread, several times a second. Returning false cancels the build. */
typedef bool (*ingot_progress_fn)(void *user, const char *phase, size_t done, size_t total);
INGOT_API void ingot_options_set_progress(ingot_options *options, ingot_progress_fn progress, void *user);

/* ---- Custom operators ---- */

/* Dense and row-major, at a multiple of 16 bytes. An input that the node leaves out has the type INGOT_DTYPE_NONE. */
typedef struct ingot_tensor {
    ingot_dtype dtype;
    int rank;
    int64_t dims[INGOT_RANK_MAX];
    void *data;
} ingot_tensor;

/* One of the three arrays is not NULL, unless `count` is 0. */
typedef struct ingot_attribute {
    const char *name;
    bool is_list; /* if not, `count` is 1 */
    size_t count;
    const int64_t *ints;
    const float *floats;
    const char *const *strings;
} ingot_attribute;

/* One node at one set of shapes. Later releases may add members at the end. */
typedef struct ingot_call {
    const char *node;
    size_t input_count, output_count, attribute_count;
    const ingot_tensor *inputs;
    ingot_tensor *outputs;
    const ingot_attribute *attributes;
    size_t workspace_bytes;
    void *workspace; /* scratch memory of that size, where the tensors are */
    void *stream;    /* a CUstream; NULL on the CPU, or for the default one */
} ingot_call;

/* Returns NULL, or why it failed, in text that lasts until the thread's next call. Contexts may call it at once. */
typedef const char *(*ingot_operator_fn)(void *user, ingot_call *call);

typedef struct ingot_operator {
    const char *domain; /* NULL or "" for ONNX's own */
    const char *name;
    /* Sets each output's type and shape, and `workspace_bytes` if it needs any. No tensor has data yet. */
    ingot_operator_fn infer;
    /* Each computes the outputs from the inputs and attributes alone, and one may be NULL. `cuda` enqueues its work on
     * the stream. Without it, a GPU engine copies the tensors to the host and back. */
    ingot_operator_fn cpu, cuda;
    void *user; /* must outlive every engine made with these options */
} ingot_operator;

/* Copies the operator, which takes the place of any other of its name. An engine file does not hold it, so a load
 * needs it too. The option "operators" adds those of a shared library, which defines ingot_operators. */
INGOT_FALLIBLE ingot_options_add_operator(ingot_options *options, const ingot_operator *added);
/* What such a library exports as ingot_operators. It returns an array that lasts, and stores its length. */
typedef const ingot_operator *ingot_operators_fn(size_t *count);

/* ---- Engines: immutable, and shared freely between threads ---- */

typedef struct ingot_engine ingot_engine;

/* `options` may be NULL for the defaults. `path` holds an ONNX model, or an engine to tune again. */
INGOT_FALLIBLE ingot_engine_build(const char *path, const ingot_options *options, ingot_engine **out);
/* The bytes are copied. External data is looked for beside `path`, which may be NULL if there is none. */
INGOT_FALLIBLE ingot_engine_build_bytes(const void *bytes, size_t size, const char *path, const ingot_options *options,
                                        ingot_engine **out);

INGOT_FALLIBLE ingot_engine_load(const char *path, const ingot_options *options, ingot_engine **out);
/* The bytes are copied. */
INGOT_FALLIBLE ingot_engine_load_bytes(const void *bytes, size_t size, const ingot_options *options,
                                       ingot_engine **out);
/* Loads `path` if it holds an engine, and builds it if it holds a model. */
INGOT_FALLIBLE ingot_engine_open(const char *path, const ingot_options *options, ingot_engine **out);

/* Whether the file at `engine_path` is whole, and is what this Ingot would build from that model with these options,
 * timings aside. A missing or damaged engine is not an error. */
INGOT_FALLIBLE ingot_engine_is_current(const char *engine_path, const char *model_path, const ingot_options *options,
                                       bool *current);

/* Writes the file whole or not at all. */
INGOT_FALLIBLE ingot_engine_save(const ingot_engine *engine, const char *path);
/* Passes the file's bytes to `write` in order; `write` returns false to fail. */
typedef bool (*ingot_write_fn)(void *user, const void *bytes, size_t size);
INGOT_FALLIBLE ingot_engine_write(const ingot_engine *engine, ingot_write_fn write, void *user);

/* The engine lives on until its last context is destroyed. */
INGOT_API void ingot_engine_destroy(ingot_engine *engine);

/* The CUDA device that runs the engine, or -1 for the CPU. */
INGOT_API int ingot_engine_cuda_device(const ingot_engine *engine);

/* Tensors are numbered from 0: the inputs, then the outputs, each in graph order. */
INGOT_API size_t ingot_engine_input_count(const ingot_engine *engine);
INGOT_API size_t ingot_engine_output_count(const ingot_engine *engine);
INGOT_API const char *ingot_engine_tensor_name(const ingot_engine *engine, size_t tensor);
INGOT_API ingot_dtype ingot_engine_tensor_dtype(const ingot_engine *engine, size_t tensor);
/* Fills `dims`, with -1 for each size that varies, and returns the rank; -1 if that varies too. */
INGOT_API int ingot_engine_tensor_shape(const ingot_engine *engine, size_t tensor, int64_t dims[INGOT_RANK_MAX]);
/* Whether this input's values decide a shape. Give it in host memory, or each run waits for the device. */
INGOT_API bool ingot_engine_input_decides_shape(const ingot_engine *engine, size_t input);
/* Whether this input is all zeros in a run for which its address is NULL. */
INGOT_API bool ingot_engine_input_is_optional(const ingot_engine *engine, size_t input);

/* An engine admits any input shapes that lie together in one of its ranges; with no range, any that the model does. */
typedef enum ingot_bound { INGOT_MIN = 0, INGOT_OPT = 1, INGOT_MAX = 2 } ingot_bound;
INGOT_API size_t ingot_engine_range_count(const ingot_engine *engine);
/* As ingot_engine_tensor_shape. */
INGOT_API int ingot_engine_range_shape(const ingot_engine *engine, size_t range, size_t input, ingot_bound bound,
                                       int64_t dims[INGOT_RANK_MAX]);

/* For running an engine of one input and one output in tiles of the shape `dims`, cut along `axis`, which becomes the
 * output's `output_axis`. A result depends on no input more than `distance` positions from its own place, and a tile
 * that starts at a multiple of `period` gives the same results there. If they depend on everything, or on where they
 * lie, the distance is about the whole axis. */
INGOT_FALLIBLE ingot_engine_receptive_field(const ingot_engine *engine, int rank, const int64_t *dims, int axis,
                                            int output_axis, int64_t *distance, int64_t *period);

/* ---- Contexts: each serves one thread at a time ---- */

typedef struct ingot_context ingot_context;

typedef enum ingot_memory { INGOT_HOST_MEMORY = 0, INGOT_DEVICE_MEMORY = 1 } ingot_memory;

INGOT_FALLIBLE ingot_context_create(ingot_engine *engine, ingot_context **out);
/* Waits for the context's work to finish. */
INGOT_API void ingot_context_destroy(ingot_context *context);

/* Needed only for an input whose shape varies. After a refusal the input has no shape until it is given one. */
INGOT_FALLIBLE ingot_context_set_shape(ingot_context *context, const char *input, int rank, const int64_t *dims);
/* Tensors are dense and row-major. A GPU engine takes either kind of memory, and copies host memory itself. */
INGOT_FALLIBLE ingot_context_set_address(ingot_context *context, const char *tensor, void *address,
                                         ingot_memory memory);
/* Prepares the current input shapes, and gives a tensor's shape under them. A size that depends on data reads -1 until
 * a run, and then as that run found it. */
INGOT_FALLIBLE ingot_context_get_shape(ingot_context *context, const char *tensor, int *rank,
                                       int64_t dims[INGOT_RANK_MAX]);

/* Asked during a run for each output whose address is NULL or whose size depends on data. Returns memory of the kind
 * that it stores in `memory`, or NULL to fail the run. */
typedef void *(*ingot_output_fn)(void *user, size_t tensor, int rank, const int64_t *dims, size_t size_bytes,
                                 ingot_memory *memory);
INGOT_API void ingot_context_set_output_allocator(ingot_context *context, ingot_output_fn allocate, void *user);

/* Runs the engine on `stream`, a CUstream or cudaStream_t; NULL is the default stream, and the CPU ignores it.
 * Returns without waiting unless an output is in host memory or a shape depends on data. */
INGOT_FALLIBLE ingot_context_enqueue(ingot_context *context, void *stream);
/* Waits for the last run, and reports any fault that it met, such as an index out of range. */
INGOT_FALLIBLE ingot_context_synchronize(ingot_context *context);

/* Device memory that the context holds now: activations, workspace, staging and what its plans keep there, but not
 * the engine's weights. */
INGOT_API size_t ingot_context_memory_bytes(const ingot_context *context);

/* Memory where the engine runs, for callers that have no CUDA of their own. Copies wait until they are done. */
INGOT_FALLIBLE ingot_memory_allocate(ingot_engine *engine, size_t size_bytes, void **out);
INGOT_API void ingot_memory_free(ingot_engine *engine, void *address);
/* Host memory that a GPU copies to and from several times faster than any other. For a CPU it is ordinary memory. */
INGOT_FALLIBLE ingot_memory_allocate_pinned(ingot_engine *engine, size_t size_bytes, void **out);
INGOT_API void ingot_memory_free_pinned(ingot_engine *engine, void *address);
INGOT_FALLIBLE ingot_memory_copy(ingot_engine *engine, void *to, ingot_memory to_memory, const void *from,
                                 ingot_memory from_memory, size_t size_bytes);

/* ---- Timing caches ---- */

/* Passes to `write` the bytes of a cache file with the entries of both; the first wins a tie. Either may be empty. */
INGOT_FALLIBLE ingot_cache_merge(const void *first, size_t first_size, const void *second, size_t second_size,
                                 ingot_write_fn write, void *user);
/* JSON: how many choices, kernels and vendor plans the cache holds, and how often each tactic was chosen. */
INGOT_FALLIBLE ingot_cache_describe(const void *bytes, size_t size, char **json);

/* ---- Reports ---- */

/* Frees a report. */
INGOT_API void ingot_text_destroy(char *text);

/* JSON: the processors and libraries found, and what to do about each that is missing. */
INGOT_FALLIBLE ingot_doctor(char **json);
/* JSON: whether each tactic of the device that `options` names (they may be NULL) gives the right numbers there. */
INGOT_FALLIBLE ingot_check_tactics(const ingot_options *options, char **json);
/* JSON: an ONNX model's tensors, operators, weights and metadata, as it declares them. With `bytes`, `path` only says
 * where external data is, and may be NULL; with NULL bytes, the model is read from `path`. */
INGOT_FALLIBLE ingot_model_describe(const void *bytes, size_t size, const char *path, char **json);
/* JSON: tensors, ranges, options, metadata, memory, and each kernel of the plan at the opt shape. */
INGOT_FALLIBLE ingot_engine_describe(ingot_engine *engine, char **json);
/* JSON: the time of each kernel. Does one slow run, for which the context is set up as for ingot_context_enqueue. */
INGOT_FALLIBLE ingot_context_profile(ingot_context *context, void *stream, char **json);

/* ---- Checking an engine's answers ---- */

/* Dense and row-major, and in host memory unless a function says otherwise. */
typedef struct ingot_array {
    const char *name;
    ingot_dtype dtype;
    int rank;
    const int64_t *dims;
    const void *data;
} ingot_array;

/* One run: an array for each input, and optionally the right values of some outputs, in any type. */
typedef struct ingot_sample {
    const char *name; /* for reports; may be NULL */
    size_t array_count;
    const ingot_array *arrays;
} ingot_sample;

/* Compares the engine's outputs with the samples' own, or else with an unfused fp32 run on the same device: of the
 * model at `model_path`, or if that is NULL of the engine's own graph and weights. `max_error` is a relative L2
 * distance, or 0 for one that suits the precision. A miss is not a failure: it clears `passed`, and the JSON report
 * names the first node that overflows or diverges. docs/verify.md lists the report's members. */
INGOT_FALLIBLE ingot_engine_verify(ingot_engine *engine, const char *model_path, const ingot_sample *samples,
                                   size_t sample_count, double max_error, bool *passed, char **json);

/* Adds a "range" option for each layer of this model that an 8-bit precision could use one for, measured on the
 * samples. Convolutions need these. The model is `size` bytes, or with `bytes` NULL the file at `path`. A later call
 * widens the ranges. `json` may be NULL; the report is {"ranges": [the value of each "range" option]}. */
INGOT_FALLIBLE ingot_options_calibrate(ingot_options *options, const void *bytes, size_t size, const char *path,
                                       const ingot_sample *samples, size_t sample_count, char **json);

/* Adds the options that bring this model within `max_error` on the samples: "keep-half" for layers that must not take 8
 * bits, "keep-fp32" for nodes that must not take 16, and "precision" if the other 16-bit type does better. Builds the
 * model many times, untuned. The report is {"kept": [names in fp32], "kept_half": [names], "precision": name,
 * "minimal": bool, "builds": count}. */
INGOT_FALLIBLE ingot_options_limit_error(ingot_options *options, const char *model_path, const ingot_sample *samples,
                                         size_t sample_count, double max_error, char **json);

/* Builds an engine that is within `max_error` on the samples, or fails. It calibrates an 8-bit precision, limits the
 * error if it must, and checks the tuned engine. The model is given as to ingot_options_calibrate. The member
 * "measured" of the engine's description has the report above, with the "error" and each of the "layers". */
INGOT_FALLIBLE ingot_engine_build_within_error(const void *bytes, size_t size, const char *path,
                                               const ingot_options *options, const ingot_sample *samples,
                                               size_t sample_count, double max_error, ingot_engine **out);

/* ---- Refitting an engine that was built with the option "refittable" ---- */

/* A new engine in which these initializers of the model have other values, which are copied. Each keeps the type and
 * shape that the model declares. Nothing is tuned, and `engine` is unchanged. `options` are as for loading, or NULL for
 * those that `engine` was opened with. */
INGOT_FALLIBLE ingot_engine_refit(const ingot_engine *engine, const ingot_array *weights, size_t weight_count,
                                  const ingot_options *options, ingot_engine **out);
/* The same with all the weights of the ONNX model at `path`, which has the engine's graph. */
INGOT_FALLIBLE ingot_engine_refit_model(const ingot_engine *engine, const char *path, const ingot_options *options,
                                        ingot_engine **out);

/* ---- Pictures ---- */

/* Where a tensor keeps one picture. The columns' axis follows the rows', and any other axis has size 1. */
typedef struct ingot_picture_layout {
    ingot_dtype dtype; /* a float type, or INGOT_UINT8 */
    int rank, row_axis;
    int channel_axis; /* -1 if there is none */
    int channels;     /* 1, 3 or 4 */
} ingot_picture_layout;

/* The layout of an engine's tensor at the shape `dims`, or with NULL as the engine declares it. A shape such as 1x4x9x3
 * can be read either way. It is then settled by which sizes the engine fixes, else by the proportions of a source of
 * `height` and `width` (0 if unknown), else by the layout of the first input. */
INGOT_FALLIBLE ingot_picture_layout_find(const ingot_engine *engine, size_t tensor, int rank, const int64_t *dims,
                                         int64_t height, int64_t width, ingot_picture_layout *out);
/* Fills the `rank` sizes of such a tensor. */
INGOT_API void ingot_picture_layout_shape(const ingot_picture_layout *layout, int64_t height, int64_t width,
                                          int64_t dims[INGOT_RANK_MAX]);

/* Row by row, with a pixel's samples together. */
typedef struct ingot_picture {
    int64_t height, width;
    int channels;      /* grey, grey and alpha, colour, or colour and alpha */
    ingot_dtype dtype; /* INGOT_UINT8 or INGOT_UINT16 */
    bool bgr;
    void *samples;
} ingot_picture;

/* A float tensor holds (pixel - mean) / deviation, with pixels from 0 to 1. A uint8 tensor holds 0 to 255. */
typedef struct ingot_pixel_coding {
    float mean[4], deviation[4]; /* in the tensor's channel order */
    bool bgr;
} ingot_pixel_coding;

/* Fills a tensor of the picture's size, in host memory. Grey becomes colour, colour luma, and a missing alpha 1. */
INGOT_API void ingot_picture_encode(const ingot_picture *from, const ingot_pixel_coding *coding,
                                    const ingot_picture_layout *layout, void *tensor);
/* Fills as many of the picture's channels as the tensor has, clamped and rounded. Returns how many values were NaN or
 * infinite; NaN becomes 0. */
INGOT_API int64_t ingot_picture_decode(const void *tensor, const ingot_picture_layout *layout,
                                       const ingot_pixel_coding *coding, const ingot_picture *to);
/* An engine that does the same on any device, for pictures like `format` that have the tensor's channels. Its input is
 * "from" and its output "to"; the picture is the input unless `decodes`. */
INGOT_FALLIBLE ingot_picture_build_converter(const ingot_picture *format, const ingot_pixel_coding *coding,
                                             const ingot_picture_layout *layout, bool decodes,
                                             const ingot_options *options, ingot_engine **out);

/* Runs pictures of any size, in overlapping tiles, through an engine of one output. The inputs that have the picture's
 * height and width are cut alike, whatever their other axes, and the rest are passed whole. Serves one thread at a
 * time. A result equals the untiled one to within rounding, or the engine's log gets a warning that says why not. */
typedef struct ingot_tiler ingot_tiler;

/* Tiles are no larger than `height` by `width`; with both 0, a size that suits the engine is chosen. The engine must
 * outlive the tiler. */
INGOT_FALLIBLE ingot_tiler_create(ingot_engine *engine, int64_t height, int64_t width, ingot_tiler **out);
INGOT_API void ingot_tiler_destroy(ingot_tiler *tiler);
/* Spends at most this many pixels at each edge of a tile on overlap. Tiles of a model that looks farther are blended.
 * A negative number, as at first, sets no limit. */
INGOT_API void ingot_tiler_limit_overlap(ingot_tiler *tiler, int64_t rows, int64_t columns);
/* The result's shape. `inputs` has an array for each of the engine's, in order; names and data are not read. An
 * optional input is left out by the type INGOT_DTYPE_NONE. */
INGOT_FALLIBLE ingot_tiler_get_shape(ingot_tiler *tiler, const ingot_array *inputs, int *rank,
                                     int64_t dims[INGOT_RANK_MAX]);
/* Runs on `stream`, and waits. `memories` says where the data of each input is; NULL means the host. An input is cut
 * where it lies, and the result is joined in the memory that `allocate` gives. `progress` may be NULL. Both get `user`.
 */
INGOT_FALLIBLE ingot_tiler_run(ingot_tiler *tiler, const ingot_array *inputs, const ingot_memory *memories,
                               void *stream, ingot_output_fn allocate, ingot_progress_fn progress, void *user);

/* ---- Video ---- */

/* Frames with no padding, and any planes one after another. The names are ffmpeg's. */
typedef struct ingot_frame_format {
    int64_t height, width;
    /* rgb24, bgr24, rgb48le, gray, gray16le; or yuv420p, yuv422p or yuv444p, alone or with 10le, 12le or 16le */
    const char *pixel_format;
    /* The rest is for YUV. */
    const char *matrix;          /* bt709, bt470bg, smpte170m, bt2020nc, smpte240m or fcc */
    const char *chroma_location; /* left, center, topleft, top, bottomleft or bottom */
    bool full_range;
} ingot_frame_format;

/* For a model that takes two frames and a time, and returns the frame between. */
typedef struct ingot_interpolation {
    int numerator, denominator; /* of the factor, over 1, by which the frame rate grows */
    /* Where two frames differ on average by more than this share of full scale, the first is repeated instead. */
    double scene_cut;
} ingot_interpolation;

/* Takes frames through an engine of one output, several at once, and converts their pixels where the engine runs. The
 * model takes one frame or a sliding window of them, or it interpolates: docs/video.md has the forms of its inputs.
 * Serves one thread at a time. */
typedef struct ingot_video ingot_video;

/* `tiler` is NULL for whole frames; otherwise it is the engine's, and must outlive the video, as the engine must.
 * `interpolation` may be NULL. `result` gets the height, width and channels of the model's results. */
INGOT_FALLIBLE ingot_video_create(ingot_engine *engine, ingot_tiler *tiler, const ingot_interpolation *interpolation,
                                  const ingot_frame_format *format, const ingot_pixel_coding *coding,
                                  ingot_picture *result, ingot_video **out);
INGOT_API void ingot_video_destroy(ingot_video *video);
/* Fills one frame, or returns false if there is none left. */
typedef bool (*ingot_read_fn)(void *user, void *bytes, size_t size);
/* Passes the results to `write`, in order, until the frames run out or `write` returns false. `format` has the results'
 * size. Each callback is called by one thread at a time, but the two may run at once. */
INGOT_FALLIBLE ingot_video_run(ingot_video *video, const ingot_frame_format *format, const ingot_pixel_coding *coding,
                               ingot_read_fn read, ingot_write_fn write, void *user);

/* ---- Publishing models ---- */

/* Writes the ONNX model again at `out_path`, which may be its own path, with its weights in "OUT_PATH.data". Whenever
 * this stops, the graph at `out_path` is the old one or the new one, with its own weights.
 * `settings` holds keys and values in turn, and NULL ends it; it may be NULL. The keys are the flags of `ingot pack`:
 *   external-data  always | auto | inline
 *   threshold      bytes: smaller tensors stay in the graph
 *   metadata       KEY=VALUE; repeatable
 *   expect         NAME=TYPE:SHAPE; repeatable
 *   skip-check     true | false
 * `progress` and `json` may be NULL. The report is {"files": [{"path": ..., "size_bytes": ...}]}, the graph first. */
INGOT_FALLIBLE ingot_pack(const char *model_path, const char *out_path, const char *const *settings,
                          ingot_progress_fn progress, void *user, char **json);

#ifdef __cplusplus
}
#endif
#endif
