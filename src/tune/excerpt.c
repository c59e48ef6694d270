#include "tune/excerpt.h"

#include <inttypes.h>
#include <math.h>

#include "base/arith.h"

enum { STRETCHES = 32, STRETCH = 2048 };

static int64_t place_of(const excerpt *of, int64_t index) {
    return index + (of->buffer_count - of->count) * (index / STRETCH) / (STRETCHES - 1);
}

status excerpt_take(device *on, void *stream, const char *address, dtype type, int64_t count, arena *memory,
                    excerpt *out) {
    const int64_t size_bytes = dtype_size(type);
    *out = (excerpt){type, min_i64(count, (int64_t)STRETCHES * STRETCH), count};
    TRY_ALLOC(out->bytes = arena_allocate(memory, (size_t)out->count, (size_t)size_bytes));
    for (int64_t i = 0; i < out->count; i += STRETCH)
        TRY(on->backend->copy(on, out->bytes + i * size_bytes, address + place_of(out, i) * size_bytes,
                              min_i64(STRETCH, out->count - i) * size_bytes, COPY_TO_HOST, stream));
    return on->backend->wait(on, stream);
}

static double element(const excerpt *of, int64_t index) {
    return scalar_cast(scalar_load(of->type, of->bytes, index), of->type, INGOT_FLOAT64).f;
}

double code_spacing(dtype type, double code) {
    return type == INGOT_FLOAT8E4M3FN ? fabs(code) / 8 + 0x1p-9 : type == INGOT_INT8;
}

status excerpt_compare(const excerpt *found, const excerpt *expected, double tolerance) {
    double squares = 0;
    for (int64_t i = 0; i < expected->count; i++)
        squares += isfinite(element(expected, i)) ? element(expected, i) * element(expected, i) : 0;
    const double typical = sqrt(squares / (double)expected->count);
    for (int64_t i = 0; i < expected->count; i++) {
        const double right = element(expected, i), value = element(found, i);
        const double allowed = tolerance * (fabs(right) + typical) + code_spacing(expected->type, right) + 1e-6;
        if (isfinite(right) && !(fabs(value - right) <= allowed))
            return status_make(INGOT_INTERNAL_ERROR, "wrong numbers: element %" PRId64 " is %g, not %g",
                               place_of(expected, i), value, right);
    }
    return NULL;
}
