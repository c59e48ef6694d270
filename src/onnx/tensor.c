/* Tensors, however the file spells them (raw, typed fields, external, sparse), as dense little-endian bytes. */
#include <inttypes.h>

#include "onnx/coded.h"
#include "onnx/limits.h"
#include "onnx/reader.h"

static void read_shape(reader *r, span message, uint32_t tag, shape *out) {
    size_t rank = reader_numbers(r, message, tag, NULL, sizeof(int64_t));
    if (rank > RANK_MAX) {
        reader_fail(r, INGOT_UNSUPPORTED, "its rank of %zu is over the limit of %d", rank, RANK_MAX);
        return;
    }
    out->rank = (int)reader_numbers(r, message, tag, out->dims, sizeof(int64_t));
    if (!shape_valid(out))
        reader_fail(r, INGOT_INVALID_FILE, "its shape %s is negative or over the limit of 2^48 elements",
                    shape_format(out).text);
}

static uint32_t typed_field(dtype type) {
    switch (type) {
    case INGOT_FLOAT32: return TENSOR_FLOATS;
    case INGOT_FLOAT64: return TENSOR_DOUBLES;
    case INGOT_INT64: return TENSOR_INT64S;
    case INGOT_UINT32:
    case INGOT_UINT64: return TENSOR_UINT64S;
    case INGOT_FLOAT16:
    case INGOT_BFLOAT16:
    case INGOT_FLOAT8E4M3FN:
    case INGOT_FLOAT8E4M3FNUZ:
    case INGOT_FLOAT8E5M2:
    case INGOT_FLOAT8E5M2FNUZ:
    case INGOT_FLOAT8E8M0:
    case INGOT_FLOAT4E2M1:
    case INGOT_INT4:
    case INGOT_UINT4:
    case INGOT_INT2:
    case INGOT_UINT2:
    case INGOT_BOOL:
    case INGOT_INT8:
    case INGOT_INT16:
    case INGOT_INT32:
    case INGOT_UINT8:
    case INGOT_UINT16:
    case INGOT_DTYPE_NONE: break;
    }
    return TENSOR_INT32S;
}

static span read_typed_data(reader *r, span message, dtype type) {
    uint32_t tag = typed_field(type);
    size_t item_bytes = ingot_dtype_size(type), count = reader_numbers(r, message, tag, NULL, item_bytes);
    span packed = reader_find(r, message, TAG_PACKED(tag)).content;
    if ((tag & 7) != TAG_VARINT(0) && packed.size == count * item_bytes)
        return packed;
    uint8_t *decoded = arena_allocate(&r->model->arena, count, item_bytes);
    if (reader_check(r, decoded ? NULL : status_out_of_memory()))
        reader_numbers(r, message, tag, decoded, item_bytes);
    return (span){decoded, count * item_bytes};
}

static span read_data(reader *r, span message, onnx_tensor *of) {
    bool known = dtype_size(of->type) != 0;
    if (reader_find(r, message, TENSOR_LOCATION).value == LOCATION_EXTERNAL)
        return read_external_data(r, message, of, known ? dtype_file_bytes(of->type, shape_elements(&of->shape)) : -1);
    wire_field raw = reader_find(r, message, TENSOR_RAW);
    return raw.tag || !known ? raw.content : read_typed_data(r, message, of->type);
}

static void read_contents(reader *r, span message, onnx_tensor *out) {
    out->type = out->stored = (dtype)(reader_find(r, message, TENSOR_TYPE).value & INT32_MAX);
    read_shape(r, message, TENSOR_DIMS, &out->shape);
    if (r->failure)
        return;
    span data = read_data(r, message, out);
    out->bytes = data.size ? data.bytes : (const uint8_t *)"";
    out->size_bytes = (int64_t)data.size;
    int64_t needed_bytes = onnx_tensor_is_coded(out) ? onnx_coded_layout(out).end
                                                     : dtype_file_bytes(out->stored, shape_elements(&out->shape));
    if (dtype_size(out->stored) && out->size_bytes != needed_bytes)
        reader_fail(r, INGOT_INVALID_FILE,
                    "it holds %" PRId64 " bytes, but %s %s needs %" PRId64 "; export the model again", out->size_bytes,
                    ingot_dtype_name(out->stored), shape_format(&out->shape).text, needed_bytes);
}

void read_tensor(reader *r, span message, onnx_tensor *out) {
    out->symbol = reader_symbol(r, reader_find(r, message, TENSOR_NAME).content, &out->name);
    out->number = r->tensor_count++;
    if (r->failure)
        return;
    read_contents(r, message, out);
    if (!r->failure && !table_put(&r->model->source->tensors, tensor_key(message), out))
        r->failure = status_out_of_memory();
    r->failure = status_annotate(r->failure, "tensor '%s'", out->name);
}

/* Where value `n` goes, or -1 if that is outside the tensor. Indices are flat positions, or rows of coordinates. */
static int64_t sparse_position(const onnx_tensor *indices, int64_t n, const shape *of) {
    shape flat = SHAPE(shape_elements(of));
    const shape *bounds = indices->shape.rank == 1 ? &flat : of;
    int64_t position = 0;
    for (int axis = 0; axis < bounds->rank; axis++) {
        int64_t index = scalar_load(INGOT_INT64, indices->bytes, n * bounds->rank + axis).i;
        if (index < 0 || index >= bounds->dims[axis])
            return -1;
        position = position * bounds->dims[axis] + index;
    }
    return position;
}

static status spread(reader *r, const onnx_tensor *values, const onnx_tensor *indices, onnx_tensor *out) {
    int64_t count = shape_elements(&values->shape), item_bytes = dtype_size(out->type);
    if (count && (indices->type != INGOT_INT64 || !(shape_equal(&indices->shape, &SHAPE(count)) ||
                                                    shape_equal(&indices->shape, &SHAPE(count, out->shape.rank)))))
        return status_make(INGOT_INVALID_FILE, "its indices do not match its values");
    if (values->stored != values->type)
        return status_make(INGOT_INVALID_FILE, "its values are stored in another type than their own");
    if (dtype_is_packed(out->type))
        return status_make(INGOT_UNSUPPORTED, "it is of %s; store it dense", ingot_dtype_name(out->type));
    out->size_bytes = shape_elements(&out->shape) * item_bytes;
    if ((size_t)out->size_bytes > LIMIT_SPARSE_BYTES - r->sparse_bytes)
        return status_make(INGOT_UNSUPPORTED, "sparse tensors are over the limit of %d MiB once dense",
                           LIMIT_SPARSE_BYTES >> 20);
    r->sparse_bytes += (size_t)out->size_bytes;
    char *dense = ARENA_NEW(&r->model->arena, char, out->size_bytes);
    TRY_ALLOC(out->bytes = dense);
    for (int64_t n = 0; n < count; n++) {
        int64_t position = sparse_position(indices, n, &out->shape);
        if (position < 0)
            return status_make(INGOT_INVALID_FILE, "index %" PRId64 " is outside its shape", n);
        memcpy(dense + position * item_bytes, (const char *)values->bytes + n * item_bytes, (size_t)item_bytes);
    }
    return NULL;
}

void read_sparse_tensor(reader *r, span message, onnx_tensor *out) {
    onnx_tensor *parts = READER_NEW(r, onnx_tensor, 2);
    if (!parts)
        return;
    read_tensor(r, reader_find(r, message, SPARSE_VALUES).content, &parts[0]);
    read_tensor(r, reader_find(r, message, SPARSE_INDICES).content, &parts[1]);
    if (r->failure)
        return;
    *out = parts[0];
    out->sparse = true;
    read_shape(r, message, SPARSE_DIMS, &out->shape);
    if (!r->failure && dtype_size(out->type))
        r->failure = spread(r, &parts[0], &parts[1], out);
    r->failure = status_annotate(r->failure, "sparse tensor '%s'", out->name);
}
