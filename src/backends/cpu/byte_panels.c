/* A panel holds its column sums, its quads, its spills, and their offsets. */
#include "backends/cpu/byte_panels.h"

#include "plan/step.h"

#define QUAD_WEIGHTS_MAX (PANEL_COLUMNS_MAX * QUAD)

/* Two quads of a panel: what is left to store of each weight. */
typedef struct octet {
    int16_t quads[2][QUAD_WEIGHTS_MAX];
} octet;

typedef struct packing {
    const preparation *how;
    byte_panels *packed;
    tensor weights, zeros;
    bool vnni;
    void *to;
} packing;

static int64_t depth_offset(const panels *p, int64_t k) {
    int64_t offset = k % p->channels * p->channel_stride, tap = k / p->channels;
    for (int axis = p->source->shape.rank - 1; tap > 0; tap /= p->source->shape.dims[axis--])
        offset += tap % p->source->shape.dims[axis] * p->source->strides[axis];
    return offset;
}

static int byte_at(const tensor *of, int64_t offset) {
    return of->type == INGOT_INT8 ? ((const int8_t *)of->data)[offset] : ((const uint8_t *)of->data)[offset];
}

static void read_octet(const packing *job, int64_t panel, int64_t depth, octet *to) {
    const panels *p = &job->packed->shape;
    const int64_t matrix = panel / p->count, first = panel % p->count * p->width;
    const int64_t columns = panel_columns(p, panel % p->count), count = min_i64(2 * QUAD, p->depth - depth);
    const int64_t first_zero = first + (job->zeros.shape.dims[0] > p->columns ? matrix * p->columns : 0);
    int64_t offsets[2 * QUAD];
    for (int64_t k = 0; k < count; k++)
        offsets[k] = matrix * p->matrix_stride + depth_offset(p, depth + k);
    *to = (octet){0};
    for (int64_t n = 0; n < columns; n++) {
        const int zero = byte_at(&job->zeros, (first_zero + n) * job->zeros.strides[0]);
        for (int64_t k = 0; k < count; k++)
            to->quads[k / QUAD][n * QUAD + k % QUAD] =
                (int16_t)(byte_at(&job->weights, offsets[k] + (first + n) * p->column_stride) - zero);
    }
}

/* Moves to `to` as much of one quad, or by fours of two, as the method can sum. */
static void take(byte_method method, int16_t (*quads)[QUAD_WEIGHTS_MAX], int64_t weights, int8_t *to) {
    const int count = method == BYTES_BY_FOURS ? 2 : 1, limit = method == BYTES_BY_VNNI ? INT16_MAX : SHORT_SUM_WEIGHT;
    for (int64_t pair = 0; pair < weights; pair += 2) {
        int64_t above = limit, below = -limit;
        for (int n = 0; n < 2 * count; n++) {
            int16_t *weight = &quads[n / 2][pair + n % 2];
            const int64_t taken = max_i64(min_i64(*weight, min_i64(above, INT8_MAX)), max_i64(below, INT8_MIN));
            above -= max_i64(taken, 0);
            below -= min_i64(taken, 0);
            *weight = (int16_t)(*weight - taken);
            to[n / 2 * weights + pair + n % 2] = (int8_t)taken;
        }
    }
}

static bool is_empty(const int16_t *quad) {
    int any = 0;
    for (int n = 0; n < QUAD_WEIGHTS_MAX; n++)
        any |= quad[n];
    return !any;
}

/* A weight less its zero point is within 255 of zero, and each spill takes 127 or more from each pair. */
enum { OCTET_SPILLS_MAX = 2 * 4 };

/* Writes two quads and their spills, and returns how many spills there are. */
static int64_t split_octet(byte_method method, octet rest, int64_t depth, int64_t weights, int8_t *quads,
                           int8_t *spills, int32_t *offsets) {
    int64_t count = 0;
    for (int n = 0; n < 2; n += method == BYTES_BY_FOURS ? 2 : 1)
        take(method, &rest.quads[n], weights, quads + n * weights);
    for (int n = 0; n < 2; n++)
        for (; !is_empty(rest.quads[n]); count++) {
            take(method == BYTES_BY_VNNI ? method : BYTES_BY_PAIRS, &rest.quads[n], weights, spills + count * weights);
            offsets[count] = (int32_t)(depth + n * QUAD);
        }
    return count;
}

static void survey_panel(void *user, int64_t panel, UNUSED int worker) {
    const packing *job = user;
    const int64_t quads = job->packed->quads, weights = job->packed->shape.width * QUAD;
    const byte_method methods[] = {job->vnni ? BYTES_BY_VNNI : BYTES_BY_FOURS, BYTES_BY_PAIRS};
    int64_t spills[2] = {0};
    int8_t unused[2 + OCTET_SPILLS_MAX][QUAD_WEIGHTS_MAX];
    int32_t offsets[OCTET_SPILLS_MAX];
    for (int64_t depth = 0; depth < quads * QUAD; depth += 2 * QUAD) {
        octet next;
        read_octet(job, panel, depth, &next);
        const int64_t found = split_octet(methods[0], next, depth, weights, unused[0], unused[2], offsets);
        spills[0] += found;
        if (found && !job->vnni)
            spills[1] += split_octet(methods[1], next, depth, weights, unused[0], unused[2], offsets);
    }
    /* By fours, a quad takes three multiplications where pairs take four. */
    const int chosen = !job->vnni && 3 * quads + 4 * spills[0] > 4 * (quads + spills[1]);
    const int64_t size_bytes = (1 + quads + spills[chosen]) * weights + spills[chosen] * (int64_t)sizeof(int32_t);
    ((byte_panel *)job->to)[panel] =
        (byte_panel){0, round_up(size_bytes, CACHE_LINE_BYTES), spills[chosen], methods[chosen]};
}

static int64_t panel_total(const byte_panels *p) {
    return p->shape.matrices * p->shape.count;
}

static status survey(void *user, void *memory) {
    packing *job = user;
    byte_panel *list = job->to = memory;
    thread_pool_run(cpu_of(job->how)->pool, panel_total(job->packed), survey_panel, job);
    for (int64_t n = 1; n < panel_total(job->packed); n++)
        list[n].offset_bytes = list[n - 1].offset_bytes + list[n - 1].size_bytes;
    return NULL;
}

void byte_panels_select(const byte_panels *p, int64_t panel, byte_multiplication *m) {
    const byte_panel *of = &p->list[panel];
    const char *start = p->memory + of->offset_bytes;
    const int64_t weights = p->shape.width * QUAD;
    m->column_sums = (const int32_t *)start;
    m->b = (const int8_t *)start + weights;
    m->spill_offsets = (const int32_t *)(m->b + (p->quads + of->spills) * weights);
    m->quads = p->quads;
    m->spills = of->spills;
    m->method = of->method;
}

static void pack_panel(void *user, int64_t panel, UNUSED int worker) {
    const packing *job = user;
    const int64_t width = job->packed->shape.width, weights = width * QUAD;
    byte_multiplication m;
    byte_panels_select(job->packed, panel, &m);
    uint32_t *sums = memset((void *)m.column_sums, 0, (size_t)width * sizeof *sums);
    for (int64_t quad = 0, spills = 0; quad < m.quads; quad += 2) {
        octet next;
        read_octet(job, panel, quad * QUAD, &next);
        for (int64_t n = 0; n < weights; n++)
            sums[n / QUAD] += (uint32_t)(next.quads[0][n] + next.quads[1][n]);
        spills += split_octet(m.method, next, quad * QUAD, weights, (int8_t *)m.b + quad * weights,
                              (int8_t *)m.b + (m.quads + spills) * weights, (int32_t *)m.spill_offsets + spills);
    }
}

static status pack(void *user, void *memory) {
    packing *job = user;
    job->packed->memory = memory;
    thread_pool_run(cpu_of(job->how)->pool, panel_total(job->packed), pack_panel, job);
    constant_evict(job->how, job->packed->shape.source);
    return NULL;
}

status byte_panels_derive(const preparation *how, const step *s, bool vnni, byte_panels *out) {
    panels *p = &out->shape;
    *p = panels_of(cpu_of(how)->kernels, s, false);
    p->width = p->kernels->panel_vectors * p->kernels->lanes;
    p->count = ceil_div(p->columns, p->width);
    out->quads = round_up(p->depth, 2 * QUAD) / QUAD;
    const int64_t layout[] = {s->op->id, p->matrices, p->columns, p->taps, p->channels, p->width, vnni};
    digest key = digest_add_bytes(digest_string("byte panels"), layout, sizeof layout);
    key = constant_key(how, &s->operands[3], constant_key(how, p->source, key));
    packing job = {how, out, view_tensor(p->source, how->constants), view_tensor(&s->operands[3], how->constants),
                   vnni};
    void *memory;
    TRY(how->derive(how, key, panel_total(out) * (int64_t)sizeof(byte_panel), survey, &job, &memory));
    out->list = memory;
    const byte_panel *last = &out->list[panel_total(out) - 1];
    TRY(how->derive(how, digest_add(key, 1), last->offset_bytes + last->size_bytes, pack, &job, &memory));
    out->memory = memory;
    return NULL;
}
