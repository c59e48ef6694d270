/* A generated kernel's arguments, addresses and index arithmetic. functor.c prints its instructions. */
#include "backends/cuda/codegen/generator.h"

#include "backends/cuda/codegen/expression.h"
#include "base/arith.h"

/* Leaves room for the threads of a last block that lie past the end. */
#define NARROW_INDEX_MAX (INT32_MAX - (1 << 24))

int generator_add_number(generator *g, int64_t value) {
    g->overflowed |= g->number_count == GENERATOR_NUMBER_MAX;
    if (!g->overflowed)
        g->numbers[g->number_count++] = value;
    return g->number_count - 1;
}

static int add_pointer(generator *g, location at) {
    g->overflowed |= g->pointer_count == GENERATOR_POINTER_MAX;
    if (!g->overflowed)
        g->pointers[g->pointer_count++] = at;
    return g->pointer_count - 1;
}

static int64_t bits_of(dtype type, scalar value) {
    int64_t bits = 0;
    scalar_store(dtype_computed(type), &bits, 0, value);
    return bits;
}

void generator_constant(generator *g, const char *name, int value) {
    PRINT_CONSTANTS(&g->text, {name, value});
}

int generator_number(generator *g, const char *name, int64_t value) {
    int slot = generator_add_number(g, value);
    text_print(&g->text, "INLINE Index %s(const Arguments &a) { return a.numbers[%d]; }\n", name, slot);
    return slot;
}

void generator_real(generator *g, const char *name, dtype type, double value) {
    text_print(&g->text, "INLINE auto %s(const Arguments &a) { return from_bits<%s>(a.numbers[%d]); }\n", name,
               cuda_value_type(type), generator_add_number(g, bits_of(type, (scalar){.f = value})));
}

void generator_pointer(generator *g, const char *name, location at) {
    text_print(&g->text, "INLINE void *%s(const Arguments &a) { return a.pointers[%d]; }\n", name, add_pointer(g, at));
}

static void print_strides(generator *g, const affine *at) {
    for (int n = 0; n < g->program->loop_count; n++)
        if (at->strides[n] == 1)
            text_print(&g->text, " + p.i[%d]", n);
        else if (at->strides[n])
            text_print(&g->text, " + p.i[%d] * Index(a.numbers[%d])", n, generator_add_number(g, at->strides[n]));
}

/* at_N: a pointer to the element for a load or the store, and the index itself otherwise. */
static void print_access(generator *g, int id, const affine *at, int in_buffer, dtype stored) {
    text_print(&g->text, "INLINE auto at_%d(const Arguments &a, const Point &p) { return ", id);
    if (stored && in_buffer == IN_TEAM_MEMORY)
        text_print(&g->text, "(%s *)team_memory(a) + (Index(a.numbers[%d])", cuda_stored_type(stored),
                   generator_add_number(g, at->offset));
    else if (stored)
        text_print(&g->text, "(%s *)a.pointers[%d] + (0", cuda_stored_type(stored),
                   add_pointer(g, (location){in_buffer, at->offset * dtype_size(stored)}));
    else
        text_print(&g->text, "(Index(a.numbers[%d])", generator_add_number(g, at->offset));
    print_strides(g, at);
    text_print(&g->text, "); }\n");
}

static int64_t reach(const program *p, const affine *at) {
    int64_t total = 0;
    for (int n = 0; n < p->loop_count; n++)
        total += abs_i64(at->strides[n]) * (p->loops[n].size - 1);
    return total;
}

static bool needs_wide_indices(const program *p) {
    int64_t largest = max_i64(program_points(p), reach(p, &p->store.at));
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++) {
        if (instruction_has_buffer(i))
            largest = max_i64(largest, reach(p, &i->at));
        else if (instruction_has_address(i))
            largest = max_i64(largest, max_i64(reach(p, &i->at) + abs_i64(i->at.offset),
                                               i->kind == INSTRUCTION_INSIDE ? i->extent : 0));
    }
    return largest > NARROW_INDEX_MAX;
}

static void declare_instruction(generator *g, int id) {
    const instruction *i = &g->program->instructions[id];
    loop_set varies = 0;
    for (int k = 0; k < cuda_operand_count(i); k++)
        varies |= i->operands[k] == NO_OPERAND ? 0 : g->varies[i->operands[k]];
    for (int n = 0; instruction_has_address(i) && n < g->program->loop_count; n++)
        varies |= (loop_set)(i->at.strides[n] != 0) << n;
    g->varies[id] = varies;

    if (instruction_has_address(i))
        print_access(g, id, &i->at, i->buffer, i->stored);
    if (i->kind == INSTRUCTION_LITERAL)
        g->slots[id] = generator_add_number(g, bits_of(i->type, i->literal));
    if (i->kind == INSTRUCTION_INSIDE)
        g->slots[id] = generator_add_number(g, i->extent);
    if (i->kind == INSTRUCTION_LOAD && i->operands[1] != NO_OPERAND) {
        g->slots[id] = generator_add_number(g, i->extent);
        generator_add_number(g, i->index_stride);
    }
}

void generator_open(generator *g, sequence *to, const program *p, int vector_loop) {
    const instruction *store = program_find(p, INSTRUCTION_STORE);
    *g = (generator){.to = to,
                     .program = p,
                     .vector_loop = vector_loop < 0 ? 0 : vector_loop,
                     .wide = needs_wide_indices(p),
                     .approximate = (dtype_is_half(p->store.stored) || cuda_saturating_store(p)) &&
                                    (!store || dtype_is_half(store->stored)),
                     .text = {.allocator = to->with->device->allocator}};
    generator_pointer(g, "fault_flag", FAULT_FLAG);
    for (int id = 0; id < p->instruction_count; id++)
        declare_instruction(g, id);
    print_access(g, p->instruction_count, &p->store.at, p->store.buffer, p->store.stored);
}

/* Division by a constant as a multiplication (Granlund and Montgomery), for dividends below 2^(bits - 1). */
static int add_divisor(generator *g, int64_t divisor) {
    int shift = 0;
    while (((int64_t)1 << shift) < divisor)
        shift++;
    unsigned __int128 excess = (uint64_t)(((int64_t)1 << shift) - divisor);
    int slot = generator_add_number(g, divisor);
    generator_add_number(g, (int64_t)(uint64_t)((excess << (g->wide ? 64 : 32)) / (uint64_t)divisor + 1));
    generator_add_number(g, shift);
    return slot;
}

int64_t generator_locator(generator *g, const char *name, const int *loops, int loop_count, int lanes) {
    int64_t items = 1;
    text_print(&g->text, "INLINE void %s(const Arguments &a, Index item, Point &p) {\n", name);
    for (int k = loop_count - 1; k >= 0; k--) {
        int scale = loops[k] == g->vector_loop ? lanes >> g->in_pairs : 1;
        int64_t size = g->program->loops[loops[k]].size / scale;
        items *= size;
        if (k)
            text_print(&g->text, "p.i[%d] = take_digit(item, a.numbers + %d) * %d;\n", loops[k], add_divisor(g, size),
                       scale);
        else
            text_print(&g->text, "p.i[%d] = item * %d;\n", loops[k], scale);
    }
    text_print(&g->text, "}\n");
    return items;
}

int64_t access_points(const program *p, const affine *at) {
    int64_t points = 1;
    for (int n = 0; n < p->loop_count; n++)
        points *= at->strides[n] ? p->loops[n].size : 1;
    return points;
}

bool access_is_vector(const program *p, const affine *at, int along, int lanes) {
    bool aligned = p->loop_count && at->strides[along] == 1 && at->offset % lanes == 0;
    for (int n = 0; n < p->loop_count; n++)
        aligned &= n == along || at->strides[n] % lanes == 0;
    return aligned;
}

bool access_is_paired(const program *p, const affine *at, int apart, int lanes) {
    int inner = p->loop_count - 1, span = apart * lanes / 2;
    int64_t within = at->offset % span + at->strides[inner];
    bool aligned = at->strides[inner - 1] == apart && at->offset >= 0 && at->strides[inner] >= 0 && within < apart;
    for (int n = 0; n < inner - 1; n++)
        aligned &= at->strides[n] % span == 0;
    return aligned;
}

bool program_stores_pairs(const program *p) {
    int inner = p->loop_count - 1;
    return inner > 0 && p->loops[inner].size == 2 && p->loops[inner - 1].size % (LANES_MAX / 2) == 0 &&
           dtype_is_half(p->store.stored) && p->store.at.strides[inner] == 1 &&
           access_is_paired(p, &p->store.at, 2, LANES_MAX);
}

int program_lanes(const program *p, const affine *at, int along) {
    if (!p->loop_count)
        return 1;
    int64_t smallest_bytes = dtype_size(p->store.stored);
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
        if (i->kind == INSTRUCTION_LOAD && i->at.strides[along] == 1)
            smallest_bytes = min_i64(smallest_bytes, max_i64(dtype_size(i->stored), 2));
    int lanes = (int)min_i64(LANES_MAX, 16 / smallest_bytes);
    while (lanes > 1 && (p->loops[along].size % lanes || !access_is_vector(p, at, along, lanes)))
        lanes /= 2;
    return lanes;
}

/* Whether the program stores each element where it found it, as one that only watches does. */
static bool changes_nothing(const program *p) {
    const instruction *only = p->instructions;
    return p->instruction_count == 1 && only->kind == INSTRUCTION_LOAD && only->buffer == p->store.buffer &&
           !memcmp(&only->at, &p->store.at, sizeof only->at);
}

void generator_print_store(generator *g, const char *function, int id, const char *values, int lanes) {
    const program *p = g->program;
    const affine *at = id < p->instruction_count ? &p->instructions[id].at : &p->store.at;
    if (g->in_pairs || access_is_vector(p, at, g->vector_loop, lanes))
        text_print(&g->text, "%s<%d>(at_%d(a, p), %s);\n", function, lanes, id, values);
    else
        text_print(&g->text, "#pragma unroll\nfor (int l = 0; l < %d; l++) %s<1>(at_%d(a, p.lane(l)), %s + l);\n",
                   lanes, function, id, values);
}

void generator_store(generator *g, int lanes) {
    const program *p = g->program;
    const char *function = cuda_saturating_store(p) ? "store_saturated" : "store_pack";
    text_print(&g->text,
               "template <typename V> INLINE void store(const Arguments &a, const Point &p, const V *values) {\n");
    if (p->store.watch)
        text_print(&g->text, "watch<%s, %d>(values, a.pointers[%d]);\n", cuda_stored_type(p->store.stored), lanes,
                   add_pointer(g, location_of_watch(p)));
    if (!changes_nothing(p))
        generator_print_store(g, function, p->instruction_count, "values", lanes);
    text_print(&g->text, "}\n");
}

status generator_compile(generator *g, const char *name) {
    text source = {.allocator = g->text.allocator};
    PRINT_CONSTANTS(&source, {"LOOPS", max_i64(g->program->loop_count, 1)}, {"VECTOR_LOOP", g->vector_loop},
                    {"POINTERS", g->pointer_count}, {"NUMBERS", g->number_count}, {"APPROXIMATE", g->approximate},
                    {"IN_PAIRS", g->in_pairs});
    cuda_print_type(&source, "Index", g->wide ? INGOT_INT64 : INGOT_INT32);
    text_print(&source, "#include \"codegen/program.cuh\"\n");
    text_append(&source, g->text.characters, g->text.length);
    source.failed |= g->text.failed;
    text_release(&g->text);
    if (!g->overflowed)
        return cuda_kernel_request(g->to->with->device, name, &source, g->shared_bytes, &g->kernel);
    text_release(&source);
    return unsuited("the fused expression has too many arguments");
}

status generator_launch(generator *g, int64_t blocks, int threads, int cluster) {
    int64_t arguments[GENERATOR_POINTER_MAX + GENERATOR_NUMBER_MAX] = {0};
    if (blocks > INT32_MAX)
        return unsuited("the tensor needs too many blocks");
    memcpy(arguments + g->pointer_count, g->numbers, (size_t)g->number_count * sizeof *arguments);
    return sequence_append_kernel(
        g->to, &(kernel_call){.kernel = g->kernel,
                              .grid = cuda_grid_of(blocks, threads, g->shared_bytes, cluster),
                              .arguments = arguments,
                              .arguments_bytes = (size_t)(g->pointer_count + g->number_count) * sizeof *arguments,
                              .pointers = g->pointers,
                              .pointer_count = g->pointer_count});
}

/* In the order of generator_open: the fault flag, the instructions' buffers and the store. */
status generator_launch_again(sequence *to, const kernel_call *earlier, const program *p) {
    location pointers[GENERATOR_POINTER_MAX], *next = pointers + 1;
    kernel_call call = *earlier;
    call.pointers = memcpy(pointers, earlier->pointers, (size_t)earlier->pointer_count * sizeof *pointers);
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++)
        if (instruction_has_buffer(i))
            (next++)->buffer = i->buffer;
    next->buffer = p->store.buffer;
    return sequence_append_kernel(to, &call);
}
