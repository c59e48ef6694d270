/* The tactic for generic/lookup.cu. */
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/codegen/generator.h"
#include "backends/cuda/generic/lookup_arguments.h"
#include "backends/cuda/generic/opaque.h"

enum { WAYS_MIN = 2, WAYS_MAX = 8, COLUMNS_MAX = 1 << 16 };

/* Which of a map's loops does what. The last goes along a line. */
typedef struct lookup {
    const instruction *index, *load;
    int columns, lines; /* the latter is -1 if there is one line */
    int64_t ways;
} lookup;

static bool is_in_vectors(const program *p, const affine *at) {
    const int last = p->loop_count - 1;
    return p->loops[last].size % LOOKUP_LANES == 0 && access_is_vector(p, at, last, LOOKUP_LANES);
}

static bool find_lookup(const step *s, lookup *out) {
    const program *p = &s->program;
    if (s->kind != STEP_MAP || p->instruction_count != 2 || p->store.watch || p->loop_count < 2 || p->loop_count > 3 ||
        program_points(p) > INT32_MAX)
        return false;
    const instruction *index = p->instructions, *load = index + 1;
    if (!instruction_is_plain_load(index) || index->stored != INGOT_INT64 || load->kind != INSTRUCTION_LOAD ||
        load->operands[0] != NO_OPERAND || load->operands[1] != 0 || load->stored != p->store.stored ||
        !dtype_is_half(load->stored))
        return false;
    const int columns = p->loop_count == 3 && load->at.strides[1];
    for (int n = 0; n < p->loop_count; n++)
        if (load->at.strides[n] != (n == columns))
            return false;
    const int64_t width = p->loops[columns].size, all = width | load->index_stride | load->at.offset | WAYS_MAX;
    *out = (lookup){index, load, columns, p->loop_count == 3 ? !columns : -1, all & -all};
    return out->ways >= WAYS_MIN && width <= COLUMNS_MAX && !index->at.strides[columns] &&
           is_in_vectors(p, &index->at) && is_in_vectors(p, &p->store.at);
}

static void propose(UNUSED const preparation *with, const step *s, candidates *out) {
    if (find_lookup(s, &(lookup){0}))
        candidates_add(out, "vectors");
}

static status build(sequence *to, const step *s, UNUSED const char *config) {
    const program *p = &s->program;
    lookup l;
    if (!find_lookup(s, &l))
        return unsuited("not a lookup that turns its table's columns into planes");
    const int64_t width = p->loops[l.columns].size, size = dtype_size(p->store.stored);
    lookup_arguments a = {.table_rows = l.load->extent,
                          .table_pitch = l.load->index_stride,
                          .index_pitch = l.lines < 0 ? 0 : l.index->at.strides[l.lines],
                          .line_pitch = l.lines < 0 ? 0 : p->store.at.strides[l.lines],
                          .column_pitch = p->store.at.strides[l.columns],
                          .line_items = (uint32_t)(p->loops[p->loop_count - 1].size / LOOKUP_LANES),
                          .item_count = (uint32_t)(program_points(p) / width / LOOKUP_LANES)};
    location pointers[] = {{p->store.buffer, p->store.at.offset * size},
                           {l.load->buffer, l.load->at.offset * size},
                           {l.index->buffer, l.index->at.offset * dtype_size(INGOT_INT64)},
                           FAULT_FLAG};
    kernel_call call = POINTERS_CALL(a, pointers);
    call.grid = cuda_grid_of(ceil_div(a.item_count, LOOKUP_THREADS), LOOKUP_THREADS, 0, 0);
    call.grid.blocks[1] = (unsigned)(width / l.ways);
    text source = {to->with->device->allocator};
    PRINT_CONSTANTS(&source, {"WAYS", l.ways});
    cuda_print_type(&source, "T", p->store.stored);
    TRY(cuda_kernel_request(to->with->device, "generic/lookup", &source, 0, &call.kernel));
    return sequence_append_kernel(to, &call);
}

SEQUENCE_TACTIC(lookup, "cuda.lookup", propose, build);
