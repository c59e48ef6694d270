/* External data: the files beside a model, each mapped once and kept inside the model's folder, or an engine's region.
 */
#include <inttypes.h>

#include "base/path.h"
#include "onnx/foreign.h"
#include "onnx/reader.h"

typedef struct reference {
    span location;
    int64_t offset, length, stored, scale_axis, factor_axis; /* -1 where absent */
} reference;

static bool span_is(span characters, const char *word) {
    return characters.size == strlen(word) && !memcmp(characters.bytes, word, characters.size);
}

static int64_t read_decimal(reader *r, span digits) {
    int64_t value = 0;
    bool valid = digits.size > 0 && digits.size <= 18;
    for (size_t i = 0; valid && i < digits.size; i++) {
        valid = digits.bytes[i] >= '0' && digits.bytes[i] <= '9';
        value = 10 * value + (digits.bytes[i] & 15);
    }
    if (!valid)
        reader_fail(r, INGOT_INVALID_FILE, "the offset or length of its external data is not a number of bytes");
    return value;
}

static reference read_reference(reader *r, span message) {
    reference found = {.length = -1, .stored = -1, .scale_axis = -1, .factor_axis = -1};
    for (wire_field entry; reader_next_of(r, &message, TENSOR_EXTERNAL, &entry);) {
        span key = reader_find(r, entry.content, PROPERTY_KEY).content;
        span value = reader_find(r, entry.content, PROPERTY_VALUE).content;
        if (span_is(key, "location"))
            found.location = value;
        else if (span_is(key, "offset"))
            found.offset = read_decimal(r, value);
        else if (span_is(key, "length"))
            found.length = read_decimal(r, value);
        else if (span_is(key, "stored") && r->has_region)
            found.stored = read_decimal(r, value);
        else if (span_is(key, "scale_axis") && r->has_region)
            found.scale_axis = read_decimal(r, value);
        else if (span_is(key, "factor_axis") && r->has_region)
            found.factor_axis = read_decimal(r, value);
    }
    return found;
}

static bool climbs_out(const char *location) {
    for (const char *at = location; (at = strstr(at, "..")); at++)
        if ((at == location || path_is_separator(at[-1])) && (!at[2] || path_is_separator(at[2])))
            return true;
    return path_root_length(location) > 0;
}

/* Hugging Face's cache makes each file of a model a link into one folder, "blobs". */
static status shares_blob_folder(arena *scratch, const char *model_path, const char *real, bool *shares) {
    const char *folder = path_folder(scratch, real), *real_model;
    TRY_ALLOC(folder);
    *shares = false;
    if (strcmp(path_name(folder), "blobs") != 0 || !file_exists(model_path))
        return NULL;
    TRY(path_resolve(scratch, model_path, &real_model));
    const char *model_folder = path_folder(scratch, real_model);
    TRY_ALLOC(model_folder);
    *shares = !strcmp(folder, model_folder);
    return NULL;
}

/* Its newer layout links CACHE/REPOSITORY/snapshots/... into either REPOSITORY/blobs or CACHE/blobs. */
static status is_cached_blob(arena *scratch, const char *model_folder, const char *real, bool *cached) {
    for (const char *at = model_folder; !*cached && (at = strstr(at, PATH_SEPARATOR "snapshots" PATH_SEPARATOR));
         at++) {
        const char *repository = arena_string(scratch, model_folder, (size_t)(at - model_folder));
        const char *cache = repository ? path_folder(scratch, repository) : NULL;
        const char *own = cache ? path_join(scratch, repository, "blobs") : NULL;
        const char *shared = own ? path_join(scratch, cache, "blobs") : NULL;
        TRY_ALLOC(shared);
        *cached = strstr(path_name(repository), "--") && (path_is_inside(real, own) || path_is_inside(real, shared));
    }
    return NULL;
}

static status resolve_inside(arena *scratch, const char *model_path, const char *location, const char **path,
                             const char **real) {
    const char *folder = path_folder(scratch, model_path), *real_folder;
    TRY_ALLOC(folder && (*path = path_join(scratch, folder, location)));
    bool inside = false;
    if (!climbs_out(location)) {
        if (!file_exists(*path))
            return status_make(INGOT_IO_ERROR, "its data file %s is missing; keep it beside the model", *path);
        TRY(path_resolve(scratch, folder, &real_folder));
        TRY(path_resolve(scratch, *path, real));
        if (!(inside = path_is_inside(*real, real_folder)))
            TRY(shares_blob_folder(scratch, model_path, *real, &inside));
        TRY(is_cached_blob(scratch, real_folder, *real, &inside));
    }
    return inside
               ? NULL
               : status_make(INGOT_INVALID_FILE,
                             "its data file '%s' lies outside the model's folder; put the file itself there", location);
}

static status map_once(reader *r, const char *location, const mapped_file **out) {
    digest key = digest_string(location);
    if ((*out = table_get(&r->files, key)))
        return NULL;
    if (!location[0])
        return status_make(INGOT_INVALID_FILE, "its data is external, but it names no file");
    if (!r->path)
        return status_make(INGOT_INVALID_ARGUMENT, "its data is in the file '%s'; give the model's path to find it",
                           location);
    arena *kept = &r->model->arena;
    onnx_source *source = r->model->source;
    const char *path = NULL, *real = NULL;
    TRY(resolve_inside(kept, r->path, location, &path, &real));
    mapped_file *file = ARENA_NEW(kept, mapped_file, 1);
    TRY_ALLOC(file && LIST_PUSH(kept, &source->shards, path) && LIST_PUSH(kept, &source->files, *file));
    TRY(file_map(real, file));
    source->files.items[source->files.count - 1] = *file;
    TRY_ALLOC(table_put(&r->files, key, file));
    *out = file;
    return NULL;
}

static void fail_too_short(reader *r, const char *location, span file, const reference *wanted) {
    const foreign_format *foreign = foreign_format_of(file.bytes, file.size);
    if (foreign && foreign->stands_in)
        reader_fail(r, INGOT_INVALID_FILE, "its data file '%s' is %s; %s", location, foreign->name, foreign->remedy);
    reader_fail(r, INGOT_INVALID_FILE,
                "its data file '%s' is cut off: it has %zu bytes, and the tensor needs %" PRId64 " from offset %" PRId64
                "; copy or download it again",
                location, file.size, wanted->length, wanted->offset);
}

static void read_coding(reader *r, const reference *wanted, onnx_tensor *of) {
    if ((of->type != INGOT_FLOAT32 && !dtype_is_half(of->type)) || wanted->scale_axis < 0 ||
        wanted->scale_axis >= of->shape.rank || wanted->factor_axis >= of->shape.rank || !shape_elements(&of->shape)) {
        reader_fail(r, INGOT_INVALID_FILE, "its 8-bit codes do not suit its type or shape; build the engine again");
        return;
    }
    of->stored = (dtype)wanted->stored;
    of->scale_axis = (int)wanted->scale_axis;
    of->factor_axis = (int)wanted->factor_axis;
}

span read_external_data(reader *r, span message, onnx_tensor *of, int64_t size_bytes) {
    reference wanted = read_reference(r, message);
    const char *location = reader_string(r, wanted.location);
    span file = r->region;
    const mapped_file *mapped = NULL;
    if (r->failure || (!r->has_region && !reader_check(r, map_once(r, location, &mapped))))
        return (span){0};
    if (mapped)
        file = (span){mapped->bytes, mapped->size_bytes};
    if (dtype_is_float(of->type) && (wanted.stored == INGOT_FLOAT16 || wanted.stored == INGOT_BFLOAT16))
        of->stored = (dtype)wanted.stored;
    if (wanted.stored == INGOT_FLOAT8E4M3FN || wanted.stored == INGOT_INT8)
        read_coding(r, &wanted, of);
    of->external = true;

    int64_t left_bytes = (int64_t)file.size - wanted.offset;
    if (wanted.length < 0)
        wanted.length = size_bytes >= 0 ? size_bytes : left_bytes > 0 ? left_bytes : 0;
    if (wanted.length > left_bytes)
        fail_too_short(r, location, file, &wanted);
    return r->failure || !wanted.length ? (span){0} : (span){file.bytes + wanted.offset, (size_t)wanted.length};
}
