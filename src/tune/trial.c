#include "tune/trial.h"

#include <inttypes.h>
#include <math.h>

#include "base/arith.h"
#include "plan/reference.h"
#include "plan/step.h"
#include "tune/excerpt.h"

enum {
    /* Random data repeats after this many elements: a prime, so that no stride meets the same values again. */
    PERIOD = 65521,
    /* Each of a step's buffers starts this much further into the period. */
    PHASE_STEP = 7919,
    SAMPLES_MIN = 4,
    SAMPLES_MAX = 48,
    /* Multiplications that the reference may spend on one step. */
    SAMPLE_WORK = 1 << 20
};

typedef struct operand {
    int buffer;
    dtype type;
    bool read, written;
    excerpt expected; /* of what a run writes */
} operand;

typedef struct sample {
    int64_t indices[LOOP_MAX], stored_at;
    double product, leeway, low, high;
} sample;

struct trial {
    const preparation *how;
    device *device;
    invocation where;
    uint64_t random;
    void **addresses, **mirrors; /* of the plan's buffers: on the device, and their contents on the host */
    struct pattern {
        char *bytes;
        int64_t count;
    } patterns[DTYPE_COUNT];
    char *scratch;
    int64_t scratch_bytes;

    arena step_arena;
    const step *step;
    LIST(operand) operands; /* the first is the output */
    int sample_count;
    sample samples[SAMPLES_MAX];
};

status trial_create(const preparation *how, trial **out) {
    const allocator *memory = how->device->allocator;
    trial *t = *out = memory_zeroed(memory, 1, sizeof *t);
    TRY_ALLOC(t);
    t->how = how;
    t->device = how->device;
    t->step_arena.allocator = memory;
    t->random = 1;
    TRY_ALLOC(t->addresses = memory_zeroed(memory, 2 * how->plan->buffer_count, sizeof(void *)));
    t->mirrors = t->addresses + how->plan->buffer_count;
    t->where = (invocation){how->queue, t->device->backend->queue_stream(how->queue), t->addresses};
    return NULL;
}

static void release_scratch(trial *t) {
    if (t->scratch) {
        ingot_status_destroy(t->device->backend->wait(t->device, t->where.stream));
        t->device->backend->release(t->device, t->scratch);
    }
    t->scratch = NULL;
    t->scratch_bytes = 0;
}

void trial_destroy(trial *t) {
    if (!t)
        return;
    const allocator *memory = t->device->allocator;
    release_scratch(t);
    for (size_t type = 0; type < COUNT_OF(t->patterns); type++)
        memory_free(memory, t->patterns[type].bytes);
    arena_release(&t->step_arena);
    memory_free(memory, t->addresses);
    memory_free(memory, t);
}

static uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 32);
}

/* Floats lie in [-1, 1], or for FP8 codes well above where they lose digits. Other bytes take any value, and wider
 * integers are zero, a valid index into anything. */
static status extend_pattern(trial *t, dtype type, int64_t count) {
    struct pattern *p = &t->patterns[type];
    if (count <= p->count)
        return NULL;
    int64_t element_bytes = dtype_size(type), size_bytes = count * element_bytes;
    memory_free(t->device->allocator, p->bytes);
    *p = (struct pattern){0};
    TRY_ALLOC(p->bytes = memory_allocate(t->device->allocator, (size_t)size_bytes));
    p->count = count;
    uint64_t state = type;
    for (int64_t i = 0; i < PERIOD; i++) {
        uint32_t bits = next_random(&state);
        scalar value = {.i = type == INGOT_BOOL ? bits >> 31 : element_bytes == 1 ? bits >> 24 : 0};
        scalar_store(type, p->bytes, i,
                     dtype_is_float(type) ? (scalar){.f = (bits * 0x1p-31 - 1) * (type == INGOT_FLOAT8E4M3FN ? 64 : 1)}
                                          : value);
    }
    for (int64_t done = PERIOD * element_bytes; done < size_bytes; done *= 2)
        memcpy(p->bytes + done, p->bytes, (size_t)min_i64(done, size_bytes - done));
    return NULL;
}

static const buffer *buffer_of(const trial *t, const operand *o) {
    return &t->how->plan->buffers[o->buffer];
}

static char *pattern_of(const trial *t, const operand *o) {
    return t->patterns[o->type].bytes + (o - t->operands.items) * PHASE_STEP % PERIOD * dtype_size(o->type);
}

static status fill_random(const trial *t, const operand *o) {
    const backend *b = t->device->backend;
    int64_t size_bytes = buffer_of(t, o)->size_bytes, done = min_i64(size_bytes, PERIOD * dtype_size(o->type));
    char *address = t->addresses[o->buffer];
    TRY(b->copy(t->device, address, pattern_of(t, o), done, COPY_TO_DEVICE, t->where.stream));
    for (; done < size_bytes; done *= 2)
        TRY(b->copy(t->device, address + done, address, min_i64(done, size_bytes - done), COPY_ON_DEVICE,
                    t->where.stream));
    return NULL;
}

static status add_operand(trial *t, int index, dtype type, bool read) {
    for (size_t i = 0; i < t->operands.count; i++)
        if (t->operands.items[i].buffer == index) {
            t->operands.items[i].read |= read;
            t->operands.items[i].written |= !read;
            return NULL;
        }
    TRY_ALLOC(LIST_PUSH(&t->step_arena, &t->operands, (operand){index, type, read, !read}));
    return NULL;
}

static status list_operands(trial *t, const step *s) {
    for (int i = 0; i < s->part_count; i++)
        TRY(list_operands(t, &s->parts[i]));
    if (s->kind == STEP_RUN)
        return NULL;
    TRY(add_operand(t, s->output.buffer, s->output.type, false));
    for (int i = 0; i < s->operand_count; i++)
        TRY(add_operand(t, s->operands[i].buffer, s->operands[i].type, true));
    for (int i = 0; i < s->program.instruction_count; i++)
        if (s->program.instructions[i].kind == INSTRUCTION_LOAD)
            TRY(add_operand(t, s->program.instructions[i].buffer, s->program.instructions[i].stored, true));
    for (int i = 0; i < s->program.instruction_count; i++)
        if (instruction_writes(&s->program.instructions[i]))
            TRY(add_operand(t, s->program.instructions[i].buffer, s->program.instructions[i].stored, false));
    return NULL;
}

static int64_t scratch_share(const trial *t, const operand *o) {
    return buffer_of(t, o)->kind == BUFFER_CONSTANT ? 0 : round_up(buffer_of(t, o)->size_bytes, BUFFER_ALIGNMENT);
}

/* The first `reserved_bytes` of the scratch memory are left to the caller. */
static status place_operands(trial *t, int64_t reserved_bytes) {
    int64_t offset = round_up(reserved_bytes, BUFFER_ALIGNMENT), needed_bytes = offset + BUFFER_ALIGNMENT;
    for (size_t i = 0; i < t->operands.count; i++)
        needed_bytes += scratch_share(t, &t->operands.items[i]);
    if (needed_bytes > t->scratch_bytes) {
        release_scratch(t);
        void *memory = NULL;
        TRY_IN(t->device->backend->allocate(t->device, needed_bytes, &memory), "timing needs %" PRId64 " bytes",
               needed_bytes);
        if (t->device->host_memory) /* as a run's activations do */
            memory_prefer_large_pages(memory, (size_t)needed_bytes);
        t->scratch = memory;
        t->scratch_bytes = needed_bytes;
    }
    for (size_t i = 0; i < t->operands.count; i++) {
        const operand *o = &t->operands.items[i];
        bool constant = buffer_of(t, o)->kind == BUFFER_CONSTANT;
        t->addresses[o->buffer] = constant ? t->how->constants[o->buffer] : t->scratch + offset;
        offset += scratch_share(t, o);
        if (!constant && o->read) {
            TRY(extend_pattern(t, o->type, 2 * PERIOD));
            TRY(fill_random(t, o));
        }
    }
    return NULL;
}

/* A random buffer's mirror is its pattern, so only constants are downloaded. */
static status mirror_operands(trial *t) {
    const operand *first = t->operands.items, *end = first + t->operands.count;
    bool on_host = t->device->host_memory;
    for (const operand *o = first; o < end && !on_host; o++)
        if (o->read && buffer_of(t, o)->kind != BUFFER_CONSTANT)
            TRY(extend_pattern(t, o->type, buffer_of(t, o)->size_bytes / dtype_size(o->type) + PERIOD));
    for (const operand *o = first; o < end; o++) {
        void **mirror = &t->mirrors[o->buffer];
        int64_t size_bytes = buffer_of(t, o)->size_bytes;
        if (on_host || !o->read) {
            *mirror = t->addresses[o->buffer];
        } else if (buffer_of(t, o)->kind != BUFFER_CONSTANT) {
            *mirror = pattern_of(t, o);
        } else {
            TRY_ALLOC(*mirror = arena_allocate(&t->step_arena, (size_t)size_bytes, 1));
            TRY(t->device->backend->copy(t->device, *mirror, t->addresses[o->buffer], size_bytes, COPY_TO_HOST,
                                         t->where.stream));
        }
    }
    return t->device->backend->wait(t->device, t->where.stream);
}

/* The first and last points; then points with some indices at or near an end, where tiles are ragged; then any. */
static void choose_point(trial *t, int number, int64_t *indices) {
    const program *p = &t->step->program;
    for (int i = 0; i < p->loop_count; i++) {
        int64_t last = p->loops[i].size - 1, near = min_i64(next_random(&t->random) % 4, last);
        int64_t anywhere = next_random(&t->random) % p->loops[i].size;
        int64_t edges[] = {0, last, last - near, anywhere};
        indices[i] = number < 2 ? edges[number] : number % 3 ? edges[next_random(&t->random) % 4] : anywhere;
    }
}

double trial_tolerance(dtype type) {
    return type == INGOT_BFLOAT16 ? 2e-2 : type == INGOT_FLOAT16 ? 3e-3 : type == INGOT_FLOAT64 ? 1e-12 : 2e-5;
}

static double summed_length(const step *s) {
    return step_flops(s) / 2 / (double)shape_elements(&s->result);
}

/* How far a sound tactic's product may be off, as a share of the largest one. */
static double product_tolerance(const step *s) {
    dtype type = s->operands[0].type;
    double tolerance = trial_tolerance(type == INGOT_FLOAT32 && s->allows_tf32 ? INGOT_FLOAT16 : type);
    /* A library may round the product to the output's type before the epilogue. */
    tolerance = fmax(tolerance, trial_tolerance(s->output.type)) + 1e-6 * sqrt(summed_length(s));
    /* Hopper's FP8 accumulators keep 14 bits, and cut off the rest after every 32 terms. */
    if (type == INGOT_FLOAT8E4M3FN)
        tolerance += 0x1p-13 * (16 + summed_length(s) / 32);
    return s->op->id == PRIMITIVE_ATTENTION ? 2 * tolerance : tolerance;
}

/* Finds the range that the epilogue gives as the product moves by its error, so that one which magnifies errors, or
 * jumps, fails no sound tactic. `epilogue` is the step with the literal `product` in place of its own. */
static void bound_sample(const trial *t, const step *epilogue, instruction *product, double error, sample *point) {
    point->low = INFINITY;
    point->high = -INFINITY;
    for (int side = -1; side <= 1; side++) {
        product->literal.f = point->product + side * (error + point->leeway);
        double value = step_sample(epilogue, t->mirrors, point->indices, &point->stored_at);
        point->low = value < point->low || isnan(value) ? value : point->low;
        point->high = value > point->high || isnan(value) ? value : point->high;
    }
}

/* Adds the rounding of the stored value, and drops the points that are not finite once stored. */
static void widen_samples(trial *t) {
    dtype stored = t->step->output.type;
    double limit = stored == INGOT_FLOAT16   ? 6e4
                   : dtype_is_float(stored)  ? 1e30
                   : dtype_size(stored) == 1 ? 256
                                             : 127,
           typical = 0;
    /* Only the first half of a gate is moved by its error. */
    const double share = step_is_quantized(t->step) ? product_tolerance(t->step) : trial_tolerance(stored);
    int kept = 0;
    for (int i = 0; i < t->sample_count; i++)
        if (fabs(t->samples[i].low) < limit && fabs(t->samples[i].high) < limit &&
            (dtype_is_float(stored) || stored == INGOT_INT8 || t->samples[i].low >= 0))
            t->samples[kept++] = t->samples[i];
    t->sample_count = kept;
    for (int i = 0; i < kept; i++)
        typical += fabs(t->samples[i].high) / kept;
    for (sample *point = t->samples; point < t->samples + kept; point++) {
        double slack = dtype_is_float(stored) ? share * (fabs(point->high) + typical) + 1e-6 : 1;
        slack += stored == INGOT_FLOAT8E4M3FN ? fabs(point->high) / 16 + fabs(point->low) / 16 + 0x1p-10 : 0;
        point->low -= slack;
        point->high += slack;
    }
}

/* `bare` is the step without its epilogue. An attention that may use 8 bits may also not. */
static void sample_product(const trial *t, step bare, sample *point) {
    const double first = step_sample(&bare, t->mirrors, point->indices, &point->stored_at);
    double second = first;
    if (bare.op->id == PRIMITIVE_ATTENTION && bare.attributes.attention.eight_bits) {
        bare.attributes.attention.eight_bits = false;
        second = step_sample(&bare, t->mirrors, point->indices, &point->stored_at);
    }
    point->product = (first + second) / 2;
    point->leeway = isfinite(point->product) ? fabs(first - second) / 2 : 0;
}

static status take_samples(trial *t) {
    step changed = *t->step;
    program *p = &changed.program;
    instruction *instructions = arena_copy(&t->step_arena, p->instructions, p->instruction_count * sizeof(instruction));
    TRY_ALLOC(instructions);
    instruction *product = instructions;
    while (product < instructions + p->instruction_count && product->kind != INSTRUCTION_PRODUCT)
        product++;
    if (product == instructions + p->instruction_count || !dtype_is_float(product->type))
        return NULL;
    TRY(mirror_operands(t));
    double work = summed_length(&changed);
    if (changed.op->id == PRIMITIVE_ATTENTION)
        work *= (double)changed.result.dims[3];
    t->sample_count = (int)fmax(SAMPLES_MIN, fmin(SAMPLES_MAX, SAMPLE_WORK / work));
    p->instructions = product;
    p->instruction_count = 1;
    double largest = 0;
    for (int i = 0; i < t->sample_count; i++) {
        sample *point = &t->samples[i];
        choose_point(t, i, point->indices);
        sample_product(t, changed, point);
        largest = isfinite(point->product) ? fmax(largest, fabs(point->product)) : largest;
    }
    p->instructions = instructions;
    p->instruction_count = t->step->program.instruction_count;
    product->kind = INSTRUCTION_LITERAL;
    for (int i = 0; i < t->sample_count; i++)
        bound_sample(t, &changed, product, largest * product_tolerance(t->step), &t->samples[i]);
    widen_samples(t);
    return NULL;
}

static void forget_step(trial *t) {
    arena_release(&t->step_arena);
    memset(&t->operands, 0, sizeof t->operands);
    t->sample_count = 0;
}

status trial_begin_plan(trial *t, const plan *placed, invocation *where) {
    forget_step(t);
    for (size_t i = 0; i < placed->step_count; i++) {
        size_t kept = t->operands.count;
        TRY(list_operands(t, &placed->steps[i]));
        for (size_t k = kept; k < t->operands.count; k++) {
            buffer_kind kind = buffer_of(t, &t->operands.items[k])->kind;
            if (kind == BUFFER_INPUT || kind == BUFFER_OUTPUT)
                t->operands.items[kept++] = t->operands.items[k];
        }
        t->operands.count = kept;
    }
    TRY(place_operands(t, placed->arena_bytes));
    for (size_t i = 0; i < placed->buffer_count; i++)
        if (placed->buffers[i].kind == BUFFER_ARENA)
            t->addresses[i] = t->scratch + placed->buffers[i].offset_bytes;
        else if (placed->buffers[i].kind == BUFFER_CONSTANT)
            t->addresses[i] = t->how->constants[i];
    *where = t->where;
    return NULL;
}

status trial_begin(trial *t, const step *s, int64_t workspace_bytes) {
    forget_step(t);
    t->step = s;
    TRY(list_operands(t, s));
    TRY(place_operands(t, workspace_bytes));
    t->addresses[s->workspace] = t->scratch;
    for (int i = 0; i < s->part_count; i++)
        t->addresses[s->parts[i].workspace] = t->scratch;
    return s->kind == STEP_PRODUCT ? take_samples(t) : NULL;
}

static status compare_samples(const trial *t, status *wrong) {
    const backend *b = t->device->backend;
    dtype stored = t->step->output.type;
    const char *output = t->addresses[t->step->output.buffer];
    uint64_t elements[SAMPLES_MAX];
    for (int i = 0; i < t->sample_count; i++)
        TRY(b->copy(t->device, &elements[i], output + t->samples[i].stored_at * dtype_size(stored), dtype_size(stored),
                    COPY_TO_HOST, t->where.stream));
    TRY(b->wait(t->device, t->where.stream));
    for (int i = 0; i < t->sample_count && !*wrong; i++) {
        const sample *point = &t->samples[i];
        double value = scalar_cast(scalar_load(stored, &elements[i], 0), stored, INGOT_FLOAT64).f;
        if (!(value >= point->low && value <= point->high))
            *wrong = status_make(INGOT_INTERNAL_ERROR, "wrong numbers: element %" PRId64 " is %g, outside %g..%g",
                                 point->stored_at, value, point->low, point->high);
    }
    return NULL;
}

status forgive_fault(status failure) {
    if (ingot_status_code(failure) != INGOT_INVALID_ARGUMENT)
        return failure;
    ingot_status_destroy(failure);
    return NULL;
}

static status run_afresh(trial *t, launch *l, status *wrong) {
    const backend *b = t->device->backend;
    /* What an earlier candidate wrote must not pass for this one's work. */
    for (const operand *o = t->operands.items; o < t->operands.items + t->operands.count; o++)
        if (o->written)
            TRY(o->read ? fill_random(t, o)
                        : b->zero(t->device, t->addresses[o->buffer], buffer_of(t, o)->size_bytes, t->where.stream));
    plan alone = *t->how->plan;
    alone.steps = (step *)t->step;
    alone.step_count = 1;
    *wrong = forgive_fault(b->run(&alone, &l, &t->where, NULL));
    return forgive_fault(b->queue_finish(t->where.queue));
}

static status take_excerpt(trial *t, const operand *o, excerpt *out) {
    return excerpt_take(t->device, t->where.stream, t->addresses[o->buffer], o->type,
                        buffer_of(t, o)->size_bytes / dtype_size(o->type), &t->step_arena, out);
}

status trial_expect(trial *t, launch *unfused) {
    status wrong = NULL, failure = run_afresh(t, unfused, &wrong);
    TRY(status_first(failure, wrong));
    for (operand *o = t->operands.items; o < t->operands.items + t->operands.count; o++)
        if (o->written && !step_keeps_private(t->step, o->buffer))
            TRY(take_excerpt(t, o, &o->expected));
    return NULL;
}

/* The parts round what they store, and a later one may magnify that. Codes count as 16-bit values, as an occasional
 * one that falls the other way moves a later sum as little. */
static double run_tolerance(const trial *t) {
    double tolerance = 0;
    for (const operand *o = t->operands.items; o < t->operands.items + t->operands.count; o++)
        if (o->written)
            tolerance = fmax(tolerance, 4 * trial_tolerance(code_spacing(o->type, 0) > 0 ? INGOT_FLOAT16 : o->type));
    return tolerance;
}

static status compare_excerpts(trial *t, status *wrong) {
    const double tolerance = run_tolerance(t);
    for (const operand *o = t->operands.items; o < t->operands.items + t->operands.count && !*wrong; o++) {
        excerpt found;
        if (!o->expected.count)
            continue;
        TRY(take_excerpt(t, o, &found));
        *wrong = excerpt_compare(&found, &o->expected, tolerance);
    }
    return NULL;
}

status trial_check(trial *t, launch *l, status *wrong) {
    TRY(run_afresh(t, l, wrong));
    return *wrong ? NULL : t->step->kind == STEP_RUN ? compare_excerpts(t, wrong) : compare_samples(t, wrong);
}

status trial_download(const trial *t, void *to) {
    const backend *b = t->device->backend;
    const operand *output = t->operands.items;
    TRY(b->copy(t->device, to, t->addresses[output->buffer], buffer_of(t, output)->size_bytes, COPY_TO_HOST,
                t->where.stream));
    return b->wait(t->device, t->where.stream);
}

status trial_run_reference(trial *t, void *to) {
    const operand *output = t->operands.items;
    size_t size_bytes = (size_t)buffer_of(t, output)->size_bytes;
    TRY(mirror_operands(t));
    if (output->read)
        memcpy(to, t->mirrors[output->buffer], size_bytes);
    else
        memset(to, 0, size_bytes);
    t->mirrors[output->buffer] = to;
    /* The reference writes a second store too, and cannot reach the device's memory. */
    for (const operand *o = output + 1; o < output + t->operands.count; o++)
        if (o->written)
            TRY_ALLOC(t->mirrors[o->buffer] = arena_allocate(&t->step_arena, (size_t)buffer_of(t, o)->size_bytes, 1));
    return step_reference(t->step, t->mirrors, t->device->allocator);
}

status trial_time(trial *t, launch *l, double budget_us, double *time_us) {
    const backend *b = t->device->backend;
    *time_us = 0;
    TRY(forgive_fault(b->time(l, &t->where, budget_us, time_us)));
    return forgive_fault(b->queue_finish(t->where.queue));
}
