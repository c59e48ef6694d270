/* The addresses of a tile, and its loads and stores. */
#include "backends/cpu/operation.h"

/* In a table of offsets: an element that is not read. */
#define NOWHERE INT64_MIN

/* An address over one tile. If it is not even, the column stride says only that the columns differ. */
typedef struct placement {
    int64_t start, row_stride, column_stride;
    int64_t rows, columns; /* 1 where the address does not vary */
    bool even;
} placement;

/* Inlined, because the tiles at a pad's edges are so thin that placing them is much of their work. */
static inline __attribute__((always_inline)) placement place(const tile *t, const address *at) {
    placement p = {at->offset, at->strides[ROWS][0], at->strides[COLUMNS][0], .even = at->even || t->even};
    for (int group = 0; group < 2; group++)
        for (int n = 0; n < t->evaluator->loop_counts[group]; n++)
            p.start += t->indices[group][n] * at->strides[group][n];
    p.rows = p.row_stride ? t->where.rows : 1;
    p.columns = p.column_stride || !p.even ? t->where.columns : 1;
    return p;
}

/* How far each of `count` columns, from the tile's column `first`, lies from the tile's start. */
static void column_offsets(const tile *t, const address *at, int64_t first, int64_t count, int64_t *offsets) {
    const int64_t *strides = at->strides[COLUMNS], *sizes = t->evaluator->sizes[COLUMNS];
    if (at->even || t->even) {
        for (int64_t n = 0; n < count; n++)
            offsets[n] = (first + n) * strides[0];
        return;
    }
    int64_t indices[LOOP_MAX], offset = 0, flat = t->where.column + first;
    const int loop_count = t->evaluator->loop_counts[COLUMNS];
    for (int k = 0; k < loop_count; flat /= sizes[k++]) {
        indices[k] = flat % sizes[k];
        offset += (indices[k] - t->indices[COLUMNS][k]) * strides[k];
    }
    for (int64_t n = 0; n < count; n++) {
        offsets[n] = offset;
        for (int k = 0; k < loop_count; k++) {
            offset += strides[k];
            if (++indices[k] < sizes[k])
                break;
            offset -= sizes[k] * strides[k];
            indices[k] = 0;
        }
    }
}

/* Fills a register with the address itself, or with whether it is inside the extent. */
static block enumerate(const tile *t, const operation *o, const placement *p, void *memory) {
    int64_t offsets[STRETCH];
    const uint64_t extent = (uint64_t)o->source->extent;
    if (p->even && o->source->kind == INSTRUCTION_INDEX) {
        const int64_t columns = p->columns, stride = p->column_stride;
        int64_t *to = memory;
        for (int64_t row = 0; row < p->rows; row++)
            for (int64_t n = 0, at = p->start + row * p->row_stride; n < columns; n++, at += stride)
                *to++ = at;
        return block_in(memory, p->rows, p->columns);
    }
    for (int64_t first = 0; first < p->columns; first += STRETCH) {
        int64_t count = min_i64(STRETCH, p->columns - first);
        column_offsets(t, o->at, first, count, offsets);
        for (int64_t row = 0; row < p->rows; row++) {
            int64_t start = p->start + row * p->row_stride, to = row * p->columns + first;
            if (o->source->kind == INSTRUCTION_INDEX)
                for (int64_t n = 0; n < count; n++)
                    ((int64_t *)memory)[to + n] = start + offsets[n];
            else
                for (int64_t n = 0; n < count; n++)
                    ((float *)memory)[to + n] = (uint64_t)(start + offsets[n]) < extent ? 1.0f : 0.0f;
        }
    }
    return block_in(memory, p->rows, p->columns);
}

block tile_index(const tile *t, const operation *o, void *memory) {
    placement p = place(t, o->at);
    return enumerate(t, o, &p, memory);
}

block tile_inside(const tile *t, const operation *o, void *memory) {
    placement p = place(t, o->at);
    int64_t down = (p.rows - 1) * p.row_stride, across = (p.columns - 1) * p.column_stride;
    int64_t least = p.start + min_i64(down, 0) + min_i64(across, 0);
    int64_t most = p.start + max_i64(down, 0) + max_i64(across, 0);
    bool all = least >= 0 && most < o->source->extent, none = most < 0 || least >= o->source->extent;
    if (!p.even || !(all || none))
        return enumerate(t, o, &p, memory);
    *(float *)memory = all;
    return block_in(memory, 1, 1);
}

int64_t tile_span(const tile *t, int group, int64_t most) {
    const evaluator *e = t->evaluator;
    for (const operation *o = e->operations; o < e->operations + e->operation_count; o++) {
        if (o->source->kind != INSTRUCTION_INSIDE)
            continue;
        const int64_t stride = o->at->strides[group][0], extent = o->source->extent;
        if (stride == 0 || (group == ROWS && o->at->strides[COLUMNS][0] != 0))
            continue;
        const placement p = place(t, o->at);
        most = min_i64(most, steps_to_edge(p.start, stride, extent));
        if (group == COLUMNS)
            most = min_i64(most, steps_to_edge(p.start + (p.rows - 1) * p.row_stride, stride, extent));
    }
    return most;
}

/* clang-format off */
#define INTEGER_TYPES(X) \
    X(INGOT_UINT16, uint16_t) X(INGOT_INT16, int16_t) X(INGOT_UINT32, uint32_t) X(INGOT_INT32, int32_t) \
    X(INGOT_UINT64, int64_t) X(INGOT_INT64, int64_t)
/* Those that only the table of types converts. */
#define SMALL_TYPES \
    case INGOT_FLOAT8E4M3FN: case INGOT_FLOAT8E4M3FNUZ: case INGOT_FLOAT8E5M2: case INGOT_FLOAT8E5M2FNUZ: \
    case INGOT_FLOAT8E8M0: case INGOT_FLOAT4E2M1: case INGOT_INT4: case INGOT_UINT4: case INGOT_INT2: case INGOT_UINT2
/* clang-format on */

/* Whether the kernels widen and narrow it. */
static bool has_vector_conversion(dtype type) {
    return dtype_is_half(type) || type == INGOT_INT8 || type == INGOT_UINT8;
}

static float widen_small(dtype type, uint8_t code) {
    const scalar value = scalar_load(type, &code, 0);
    return dtype_is_float(type) ? (float)value.f : (float)value.i;
}

static uint8_t narrow_small(dtype type, float value) {
    uint8_t code;
    scalar_store(type, &code, 0, dtype_is_float(type) ? (scalar){.f = value} : (scalar){.i = (int64_t)value});
    return code;
}

/* Memory is read through memcpy, since a model's constants have any alignment. */
#define GATHER(stored_type, out, conversion)                                                                           \
    for (int64_t n = 0; n < count; n++) {                                                                              \
        stored_type element = 0;                                                                                       \
        if (offsets[n] != NOWHERE)                                                                                     \
            memcpy(&element, base + (start + offsets[n]) * (int64_t)sizeof element, sizeof element);                   \
        (out)[n] = conversion;                                                                                         \
    }
#define GATHER_INTEGERS(id, stored_type)                                                                               \
    case id: GATHER(stored_type, (int64_t *)to, (int64_t)element) break;

static void gather(const cpu_kernels *kernels, dtype stored, const char *base, int64_t start, const int64_t *offsets,
                   int64_t count, void *to) {
    uint16_t halves[STRETCH];
    switch (stored) {
        INTEGER_TYPES(GATHER_INTEGERS)
    case INGOT_BOOL: GATHER(uint8_t, (float *)to, element ? 1.0f : 0.0f) break;
    case INGOT_UINT8: GATHER(uint8_t, (float *)to, element) break;
    case INGOT_INT8:
        GATHER(int8_t, (float *)to, element) break;
    SMALL_TYPES:
        GATHER(uint8_t, (float *)to, widen_small(stored, element)) break;
    case INGOT_FLOAT32: GATHER(float, (float *)to, element) break;
    case INGOT_FLOAT16:
    case INGOT_BFLOAT16: GATHER(uint16_t, halves, element) kernels->widen(stored, halves, to, count); break;
    case INGOT_FLOAT64: /* the evaluator refuses it */
    case INGOT_DTYPE_NONE: break;
    }
}

/* Where the mask and the index send one element: an offset to add, or NOWHERE. */
static inline int64_t steer(const tile *t, const operation *o, const block *mask, const block *index, int64_t row,
                            int64_t column) {
    if (mask->data && ((float *)mask->data)[row * mask->row_stride + column * mask->column_stride] == 0)
        return NOWHERE;
    if (!index->data)
        return 0;
    int64_t i = ((int64_t *)index->data)[row * index->row_stride + column * index->column_stride];
    int64_t extent = o->source->extent;
    if (i >= -extent && i < extent)
        return (i < 0 ? i + extent : i) * o->source->index_stride;
    atomic_store_explicit(&t->call->queue->fault, true, memory_order_relaxed);
    return NOWHERE;
}

/* For values held as floats whose columns are adjacent, and share their index. */
static void load_rows(const tile *t, const operation *o, const placement *p, const block *mask, const block *index,
                      float *to) {
    const cpu_kernels *kernels = t->evaluator->kernels;
    const void *base = t->call->buffers[o->source->buffer];
    for (int64_t row = 0; row < p->rows; row++, to += p->columns) {
        int64_t start = p->start + row * p->row_stride;
        int64_t shift = mask->column_stride ? 0 : steer(t, o, mask, index, row, 0);
        if (mask->column_stride) /* the row may start outside its buffer */
            kernels->copy_masked((const float *)((uintptr_t)base + (uintptr_t)start * sizeof(float)),
                                 (float *)mask->data + row * mask->row_stride, to, p->columns);
        else if (shift == NOWHERE)
            memset(to, 0, (size_t)p->columns * sizeof *to);
        else if (o->source->stored == INGOT_FLOAT32)
            memcpy(to, (const float *)base + (start + shift), (size_t)p->columns * sizeof *to);
        else
            kernels->widen(o->source->stored, (const char *)base + (start + shift) * dtype_size(o->source->stored), to,
                           p->columns);
    }
}

/* For narrow values whose rows are adjacent. */
static void load_turned(const tile *t, const operation *o, const placement *p, float *to) {
    const cpu_kernels *kernels = t->evaluator->kernels;
    const dtype stored = o->source->stored;
    const char *base = t->call->buffers[o->source->buffer];
    float turned[TILE_POINTS_MAX];
    for (int64_t column = 0; column < p->columns; column++)
        kernels->widen(stored, base + (p->start + column * p->column_stride) * dtype_size(stored),
                       turned + column * p->rows, p->rows);
    kernels->copy(&(block){turned, 1, p->rows}, &(block){to, p->columns, 1}, p->rows, p->columns);
}

/* Adds each column's steering to its offset. Returns whether any goes NOWHERE. */
static bool steer_columns(const tile *t, const operation *o, const block *mask, const block *index, const region *at,
                          const int64_t *offsets, int64_t *steered) {
    const int64_t count = at->columns, extent = o->source->extent, index_stride = o->source->index_stride;
    int64_t n = 0;
    if (!mask->data && index->column_stride == 1) {
        const int64_t *indices = (const int64_t *)index->data + at->row * index->row_stride + at->column;
        for (; n < count && (uint64_t)indices[n] < (uint64_t)extent; n++)
            steered[n] = offsets[n] + indices[n] * index_stride;
    }
    bool has_gaps = false;
    for (; n < count; n++) {
        const int64_t shift = steer(t, o, mask, index, at->row, at->column + n);
        steered[n] = shift == NOWHERE ? NOWHERE : offsets[n] + shift;
        has_gaps |= shift == NOWHERE;
    }
    return has_gaps;
}

static void load_scalar(const tile *t, const operation *o, const placement *p, const block *mask, const block *index,
                        char *to) {
    int64_t offsets[STRETCH], steered[STRETCH];
    const dtype stored = o->source->stored;
    const char *base = t->call->buffers[o->source->buffer];
    const bool steers = mask->data || index->data, rows_differ = mask->row_stride || index->row_stride;
    for (int64_t first = 0; first < p->columns; first += STRETCH) {
        int64_t count = min_i64(STRETCH, p->columns - first);
        column_offsets(t, o->at, first, count, offsets);
        bool has_gaps = false;
        for (int64_t row = 0, together; row < p->rows; row += together) {
            if (steers && (row == 0 || rows_differ))
                has_gaps = steer_columns(t, o, mask, index, &(region){row, 1, first, count}, offsets, steered);
            const int64_t start = p->start + row * p->row_stride;
            void *out = to + (row * p->columns + first) * held_bytes(o->source->type);
            const bool picks = stored == INGOT_FLOAT32 && !has_gaps;
            together = picks && !rows_differ ? p->rows : 1;
            if (picks) /* the start may lie outside the buffer */
                t->evaluator->kernels->pick(
                    &(block){(void *)((uintptr_t)base + (uintptr_t)start * sizeof(float)), p->row_stride},
                    steers ? steered : offsets, &(block){out, p->columns}, together, count);
            else
                gather(t->evaluator->kernels, stored, base, start, steers ? steered : offsets, count, out);
        }
    }
}

/* For int64 and int32 whose columns are adjacent. */
static void load_integers(const tile *t, const operation *o, const placement *p, int64_t *to) {
    const int64_t size_bytes = dtype_size(o->source->stored), columns = p->columns;
    for (int64_t row = 0; row < p->rows; row++, to += columns) {
        const char *from =
            (const char *)t->call->buffers[o->source->buffer] + (p->start + row * p->row_stride) * size_bytes;
        if (size_bytes == sizeof *to)
            memcpy(to, from, (size_t)columns * sizeof *to);
        for (int64_t n = 0; size_bytes != sizeof *to && n < columns; n++) {
            int32_t element;
            memcpy(&element, from + n * (int64_t)sizeof element, sizeof element);
            to[n] = element;
        }
    }
}

/* False unless the value can be read where it lies. Any two gathered rows are evenly spaced. */
static bool find_in_place(const tile *t, const operation *o, const placement *p, const block *index, block *out) {
    const dtype stored = o->source->stored;
    const int64_t size_bytes = held_bytes(stored);
    int64_t start = p->start, row_stride = p->row_stride;
    char *base = t->call->buffers[o->source->buffer];
    if (stored != INGOT_FLOAT32 && (stored != INGOT_INT64 || (uintptr_t)base % sizeof(int64_t)))
        return false;
    if (!p->even || (p->columns > 1 && p->column_stride != 1) || index->column_stride ||
        (index->row_stride && p->rows > 2))
        return false;
    if (index->data) {
        const int64_t first = steer(t, o, &(block){0}, index, 0, 0),
                      last = steer(t, o, &(block){0}, index, p->rows - 1, 0);
        if (first == NOWHERE || last == NOWHERE)
            return false;
        start += first;
        row_stride += last - first;
    }
    *out = (block){base + start * size_bytes, p->rows > 1 ? row_stride : 0, p->columns > 1};
    return true;
}

block tile_load(const tile *t, const operation *o, const block *mask, const block *index, void *memory) {
    static const block absent = {0};
    if (mask->data && !mask->row_stride && !mask->column_stride) {
        if (*(float *)mask->data == 0)
            return block_in(memset(memory, 0, sizeof(int64_t)), 1, 1);
        mask = &absent;
    }
    placement p = place(t, o->at);
    p.rows = mask->row_stride || index->row_stride ? t->where.rows : p.rows;
    p.columns = mask->column_stride || index->column_stride ? t->where.columns : p.columns;
    const dtype stored = o->source->stored;
    block value;
    if (!mask->data && find_in_place(t, o, &p, index, &value))
        return value;
    if (stored == INGOT_FLOAT32 && p.even && !mask->data && !index->data) {
        value = (block){(float *)t->call->buffers[o->source->buffer] + p.start, p.row_stride, p.column_stride};
        t->evaluator->kernels->copy(&value, &(block){memory, p.columns, 1}, p.rows, p.columns);
    } else if ((stored == INGOT_FLOAT32 || stored == INGOT_BOOL || has_vector_conversion(stored)) && p.even &&
               p.column_stride == 1 && !index->column_stride &&
               (!mask->column_stride || (stored == INGOT_FLOAT32 && !index->data))) {
        load_rows(t, o, &p, mask, index, memory);
    } else if (has_vector_conversion(stored) && p.even && p.row_stride == 1 && p.rows >= LANES_MAX && !mask->data &&
               !index->data) {
        load_turned(t, o, &p, memory);
    } else if ((stored == INGOT_INT64 || stored == INGOT_INT32) && p.even && p.column_stride == 1 && !mask->data &&
               !index->data) {
        load_integers(t, o, &p, memory);
    } else {
        load_scalar(t, o, &p, mask, index, memory);
    }
    return block_in(memory, p.rows, p.columns);
}

bool tile_destination(const tile *t, block *out) {
    const evaluator *e = t->evaluator;
    if (e->streams || (e->stored != INGOT_FLOAT32 && e->stored != INGOT_INT64) || e->store_at.strides[COLUMNS][0] != 1)
        return false;
    placement p = place(t, &e->store_at);
    *out = (block){(char *)t->call->buffers[e->store_buffer] + p.start * held_bytes(e->stored), p.row_stride, 1};
    return p.even;
}

void tile_prefetch_below(const tile *t) {
    block own;
    if (!tile_destination(t, &own))
        return;
    const int64_t size_bytes = held_bytes(t->evaluator->stored), rows = t->where.rows;
    for (int64_t row = rows; row < 2 * rows; row++)
        for (int64_t at = 0; at < t->where.columns * size_bytes; at += CACHE_LINE_BYTES)
            __builtin_prefetch((void *)((uintptr_t)own.data + (uintptr_t)(row * own.row_stride * size_bytes + at)), 1,
                               2);
}

bool tile_store_truncated(const tile *t, const block *value) {
    const evaluator *e = t->evaluator;
    const placement p = place(t, &e->store_at);
    bool fits = p.even && p.column_stride == 1 && value->column_stride;
    for (int64_t row = 0; fits && row < t->where.rows; row++)
        fits = e->kernels->truncate(e->stored, (const float *)value->data + row * value->row_stride,
                                    (char *)t->call->buffers[e->store_buffer] +
                                        (p.start + row * p.row_stride) * dtype_size(e->stored),
                                    t->where.columns);
    return fits;
}

#define SCATTER(stored_type, value)                                                                                    \
    for (int64_t n = 0; n < count; n++)                                                                                \
        ((stored_type *)base)[start + offsets[n]] = (stored_type)(value);
#define SCATTER_INTEGERS(id, stored_type)                                                                              \
    case id: SCATTER(stored_type, ((const int64_t *)from)[n * stride]) break;

static void scatter(const cpu_kernels *kernels, dtype stored, void *base, int64_t start, const int64_t *offsets,
                    int64_t count, const void *from, int64_t stride) {
    uint16_t halves[STRETCH];
    switch (stored) {
        INTEGER_TYPES(SCATTER_INTEGERS)
    case INGOT_BOOL: SCATTER(uint8_t, ((const float *)from)[n * stride] != 0) break;
    case INGOT_UINT8:
    case INGOT_INT8:
        SCATTER(uint8_t, (int32_t)((const float *)from)[n * stride]) break;
    SMALL_TYPES:
        SCATTER(uint8_t, narrow_small(stored, ((const float *)from)[n * stride])) break;
    case INGOT_FLOAT32: SCATTER(float, ((const float *)from)[n * stride]) break;
    case INGOT_FLOAT16:
    case INGOT_BFLOAT16:
        kernels->narrow(stored, from, halves, stride ? count : 1);
        SCATTER(uint16_t, halves[n * stride]) break;
    case INGOT_FLOAT64: /* the evaluator refuses it */
    case INGOT_DTYPE_NONE: break;
    }
}

/* No load is under way while a tile is streamed out, so this asks for what the first dense load will read next: in the
 * next tile, or for a row step, whose first pass has read this task's, in the next task. */
static void stream_rows(const tile *t, const block *value, float *to, int64_t row_stride) {
    const evaluator *e = t->evaluator;
    const int64_t rows = t->where.rows, columns = t->where.columns;
    const int64_t lead = e->has_rows ? TASK_POINTS : rows * columns;
    uintptr_t next = (uintptr_t)value->data, next_stride = 0;
    for (const operation *o = e->operations; o < e->operations + e->operation_count && !next_stride; o++) {
        if (o->source->kind != INSTRUCTION_LOAD || o->source->stored != INGOT_FLOAT32 ||
            o->at->strides[COLUMNS][0] != 1)
            continue;
        const placement p = place(t, o->at);
        if (p.row_stride != (e->sizes[ROWS][0] > 1 ? e->sizes[COLUMNS][0] : 0))
            continue;
        next_stride = (uintptr_t)e->sizes[COLUMNS][0] * sizeof *to;
        next = (uintptr_t)t->call->buffers[o->source->buffer] + (uintptr_t)(p.start + lead) * sizeof *to;
    }
    for (int64_t row = 0; row < rows; row++, next += next_stride)
        e->kernels->stream((const float *)value->data + row * value->row_stride, to + row * row_stride, columns, next);
}

void tile_store(const tile *t, dtype type, const block *value) {
    const evaluator *e = t->evaluator;
    const placement p = place(t, &e->store_at);
    const int64_t rows = t->where.rows, columns = t->where.columns;
    void *base = t->call->buffers[e->store_buffer];
    if (e->streams && value->column_stride) {
        stream_rows(t, value, (float *)base + p.start, p.row_stride);
    } else if (e->stored == INGOT_FLOAT32 && p.even) {
        e->kernels->copy(value, &(block){(float *)base + p.start, p.row_stride, p.column_stride}, rows, columns);
    } else if (has_vector_conversion(e->stored) && p.even && p.column_stride == 1 && value->column_stride) {
        const int64_t together = value->row_stride == columns && p.row_stride == columns ? rows : 1;
        for (int64_t row = 0; row < rows; row += together)
            e->kernels->narrow(e->stored, (float *)value->data + row * value->row_stride,
                               (char *)base + (p.start + row * p.row_stride) * dtype_size(e->stored),
                               together * columns);
    } else if (has_vector_conversion(e->stored) && p.even && p.row_stride == 1 && rows >= LANES_MAX) {
        float turned[TILE_POINTS_MAX];
        e->kernels->copy(value, &(block){turned, 1, rows}, rows, columns);
        for (int64_t column = 0; column < columns; column++)
            e->kernels->narrow(e->stored, turned + column * rows,
                               (char *)base + (p.start + column * p.column_stride) * dtype_size(e->stored), rows);
    } else if (e->stored == INGOT_INT64 && p.even && p.column_stride == 1 && value->column_stride) {
        for (int64_t row = 0; row < rows; row++)
            memcpy((int64_t *)base + p.start + row * p.row_stride,
                   (const int64_t *)value->data + row * value->row_stride, (size_t)columns * sizeof(int64_t));
    } else {
        int64_t offsets[STRETCH];
        for (int64_t first = 0; first < columns; first += STRETCH) {
            int64_t count = min_i64(STRETCH, columns - first);
            column_offsets(t, &e->store_at, first, count, offsets);
            for (int64_t row = 0; row < rows; row++)
                scatter(e->kernels, e->stored, base, p.start + row * p.row_stride, offsets, count,
                        (char *)value->data +
                            (row * value->row_stride + first * value->column_stride) * held_bytes(type),
                        value->column_stride);
        }
    }
}

static void list_prefetches(const tile *t, const address *at, int number, dtype stored, prefetch_list *list) {
    if (at->strides[ROWS][0] == 0 || at->strides[COLUMNS][0] != 1 || !(at->even || t->even))
        return;
    const placement p = place(t, at);
    prefetch_add(list, t->call->buffers[number], dtype_size(stored), p.start, p.row_stride, p.rows, p.columns);
}

void tile_list_prefetches(const tile *t, prefetch_list *list) {
    const evaluator *e = t->evaluator;
    for (const operation *o = e->operations; o < e->operations + e->operation_count; o++)
        if (o->source->kind == INSTRUCTION_LOAD && o->operands[0] == NO_OPERAND && o->operands[1] == NO_OPERAND)
            list_prefetches(t, o->at, o->source->buffer, o->source->stored, list);
    list_prefetches(t, &e->store_at, e->store_buffer, e->stored, list);
}
