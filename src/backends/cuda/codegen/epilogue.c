#include "backends/cuda/codegen/epilogue.h"

#include <inttypes.h>
#include <stdio.h>

#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/codegen/operands.h"
#include "plan/step.h"

enum { VECTOR_MAX = 8 };

static const affine *address_of(const epilogue *e, int access) {
    return access ? &e->loads[access]->at : &e->step->program.store.at;
}

static dtype type_of(const epilogue *e, int access) {
    return access ? e->loads[access]->stored : e->step->program.store.stored;
}

static bool is_store(const epilogue *e, int access) {
    return !access || instruction_writes(e->loads[access]);
}

static int64_t stride_along(const affine *at, int loop_index) {
    return loop_index < 0 ? 0 : at->strides[loop_index];
}

static int64_t size_of(const epilogue *e, int loop_index) {
    return loop_index < 0 ? 1 : e->step->program.loops[loop_index].size;
}

/* Appends the axis's loops, or a stand-in, so that a batch of one needs no kernel of its own. False past `limit`. */
static bool list_loops(const program *p, int axis, int *loops, int *count, int limit) {
    int before = *count;
    for (int i = 0; i <= p->loop_count; i++) {
        if (i < p->loop_count ? p->loops[i].axis != axis : *count > before)
            continue;
        if (*count == limit)
            return false;
        loops[(*count)++] = i < p->loop_count ? i : -1;
    }
    return true;
}

static bool varies_by_row(const epilogue *e, int access) {
    for (int i = 0; i < e->row_loop_count; i++)
        if (stride_along(address_of(e, access), e->row_loops[i]))
            return true;
    return is_store(e, access);
}

static bool is_supported_type(dtype type) {
    return type == INGOT_FLOAT32 || dtype_is_half(type) || dtype_row_of(type)->bits == 8;
}

static bool analyse_instructions(epilogue *e) {
    const program *p = &e->step->program;
    int literal_count = 0;
    e->access_count = 1;
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++) {
        if (!is_supported_type(i->type) || i->kind == INSTRUCTION_INSIDE)
            return false;
        if (i->kind == INSTRUCTION_LITERAL) {
            if (literal_count == EPILOGUE_LITERALS)
                return false;
            e->arguments.literals[literal_count++] = (float)scalar_cast(i->literal, i->type, INGOT_FLOAT32).f;
        } else if (i->kind == INSTRUCTION_STORE) {
            if (e->access_count == EPILOGUE_ACCESSES)
                return false;
            e->loads[e->access_count++] = i;
            e->row_load_count++;
        } else if (i->kind == INSTRUCTION_LOAD) {
            if (!is_supported_type(i->stored) || i->operands[0] != NO_OPERAND || i->operands[1] != NO_OPERAND ||
                e->access_count == EPILOGUE_ACCESSES)
                return false;
            e->loads[e->access_count] = i;
            e->row_load_count += varies_by_row(e, e->access_count);
            *(varies_by_row(e, e->access_count++) ? &e->row_load_bytes : &e->column_load_bytes) +=
                (int)dtype_size(i->stored);
        }
    }
    return is_supported_type(p->store.stored);
}

bool epilogue_analyse(const step *s, const epilogue_axes *axes, epilogue *out) {
    *out = (epilogue){.step = s, .gated = step_is_gated(s)};
    for (int axis = 0; axis < s->result.rank; axis++)
        if (s->result.dims[axis] > INT32_MAX / 2)
            return false;
    for (int coordinate = 0; coordinate < 3; coordinate++) {
        int first = out->row_loop_count;
        if (axes->rows[coordinate] >= 0 &&
            !list_loops(&s->program, axes->rows[coordinate], out->row_loops, &out->row_loop_count, EPILOGUE_ROW_LOOPS))
            return false;
        if (coordinate == 0 && axes->frames &&
            !list_loops(&s->program, axes->frames, out->row_loops, &out->row_loop_count, EPILOGUE_ROW_LOOPS))
            return false;
        for (int i = first; i < out->row_loop_count; i++) {
            out->row_coordinates[i] = coordinate;
            out->arguments.row_loops[i] = fast_divmod_make(size_of(out, out->row_loops[i]));
        }
    }
    if (!list_loops(&s->program, axes->columns, out->column_loops, &out->column_loop_count, EPILOGUE_COLUMN_LOOPS) ||
        !analyse_instructions(out))
        return false;
    out->arguments.columns = (int32_t)s->result.dims[axes->columns] / (out->gated ? 2 : 1);
    for (int access = 0; access < out->access_count; access++) {
        epilogue_access *to = &out->arguments.accesses[access];
        for (int i = 0; i < out->row_loop_count; i++)
            to->row_strides[i] = stride_along(address_of(out, access), out->row_loops[i]);
        for (int i = 0; i < out->column_loop_count; i++)
            to->column_strides[i] = stride_along(address_of(out, access), out->column_loops[i]);
    }
    return true;
}

static int use_count(const program *p, int value) {
    int count = 0;
    for (int n = 0; n < p->instruction_count; n++)
        for (int k = 0; k < 3; k++)
            count += p->instructions[n].operands[k] == value;
    return count;
}

/* The product to which alone this load is added, and which has no other use; NULL if there is none. */
static const instruction *product_biased_by(const epilogue *e, int access) {
    const program *p = &e->step->program;
    int load = (int)(e->loads[access] - p->instructions);
    for (const instruction *i = p->instructions; i < p->instructions + p->instruction_count; i++) {
        if (i->kind != INSTRUCTION_APPLY || i->op != OP_ADD || (i->operands[0] != load && i->operands[1] != load))
            continue;
        int other = i->operands[i->operands[0] == load];
        if (p->instructions[other].kind == INSTRUCTION_PRODUCT && use_count(p, other) == 1 && use_count(p, load) == 1)
            return &p->instructions[other];
    }
    return NULL;
}

void epilogue_start_from_bias(epilogue *e) {
    for (int access = 1; access < e->access_count; access++) {
        const instruction *product = varies_by_row(e, access) ? NULL : product_biased_by(e, access);
        if (!product)
            continue;
        e->biases[product->at.offset != 0] = access;
        e->column_load_bytes -= (int)dtype_size(type_of(e, access));
    }
}

static bool is_bias(const epilogue *e, int access) {
    return access == e->biases[0] || access == e->biases[1];
}

/* How many columns lie together and aligned; 0 if they are all one element. */
static int vector_of(const epilogue *e, int access) {
    const affine *at = address_of(e, access);
    int innermost = e->column_loops[e->column_loop_count - 1];
    bool varies = is_store(e, access);
    for (int i = 0; i < e->column_loop_count; i++)
        varies |= stride_along(at, e->column_loops[i]) != 0;
    if (stride_along(at, innermost) != 1)
        return varies;
    int64_t multiples =
        VECTOR_MAX | at->offset | (!access && e->padded_columns ? e->padded_columns : size_of(e, innermost));
    for (int i = 0; i < e->step->program.loop_count; i++)
        multiples |= i == innermost ? 0 : at->strides[i];
    return 1 << __builtin_ctzll((uint64_t)multiples);
}

static bool is_held(const epilogue *e, int access) {
    return e->holds_scalars && !vector_of(e, access);
}

void epilogue_hold_scalars(epilogue *e) {
    e->holds_scalars = true;
    for (int access = 1; access < e->access_count; access++)
        if (is_held(e, access))
            *(varies_by_row(e, access) ? &e->row_load_bytes : &e->column_load_bytes) -=
                (int)dtype_size(type_of(e, access));
}

static bool is_fetched(const epilogue *e, int access, bool by_row) {
    return varies_by_row(e, access) == by_row && !is_bias(e, access) && !is_held(e, access) && !is_store(e, access);
}

/* Columns follow the weights, so the sizes of their inner loops are constants. */
static void print_access(const epilogue *e, int access, text *to) {
    int vector = vector_of(e, access);
    text_print(to, "struct Access%d {\n    using T = %s;\n    static constexpr int VECTOR = %d;\n", access,
               cuda_stored_type(type_of(e, access)), vector);
    text_print(to, "    static INLINE auto offset(const epilogue_access &a, int c) { return 0");
    for (int i = 0; i < e->column_loop_count && vector; i++) {
        int at = e->column_loops[i];
        text_print(to, " + c / %" PRId64, at < 0 ? 1 : e->step->program.loops[at].scale);
        if (i > 0)
            text_print(to, " %% %" PRId64, size_of(e, at));
        if (vector == 1 || i < e->column_loop_count - 1)
            text_print(to, " * a.column_strides[%d]", i);
    }
    text_print(to, "; }\n};\n");
}

static void print_row(const epilogue *e, text *to) {
    text_print(to, "struct Row {\n");
    for (int access = 0; access < e->access_count; access++)
        if (varies_by_row(e, access) || is_held(e, access))
            text_print(to, "    Access%d::T %sat%d;\n", access, is_held(e, access) ? "" : "*", access);
    text_print(to,
               "};\nINLINE Row epilogue_row(const epilogue_arguments &e, uint32_t i0, uint32_t i1, uint32_t i2) {\n");
    for (int i = e->row_loop_count - 1; i >= 0; i--) {
        int coordinate = e->row_coordinates[i];
        if (i > 0 && e->row_coordinates[i - 1] == coordinate)
            text_print(to, "    uint32_t r%d = take_remainder(i%d, e.row_loops[%d]);\n", i, coordinate, i);
        else
            text_print(to, "    uint32_t r%d = i%d;\n", i, coordinate);
    }
    text_print(to, "    Row row;\n");
    for (int access = 0; access < e->access_count; access++) {
        if (!varies_by_row(e, access) && !is_held(e, access))
            continue;
        text_print(to, "    row.at%d = %s((Access%d::T *)e.accesses[%d].address + (0", access,
                   is_held(e, access) ? "*" : "", access, access);
        for (int i = 0; i < e->row_loop_count; i++)
            text_print(to, " + r%d * e.accesses[%d].row_strides[%d]", i, access, i);
        text_print(to, "));\n");
    }
    text_print(to, "    return row;\n}\n");
}

static void print_loads(const epilogue *e, bool by_row, text *to) {
    const char *name = by_row ? "Loaded" : "Columns";
    text_print(to, "template <int W> struct %s {\n", name);
    for (int access = 1; access < e->access_count; access++)
        if (is_fetched(e, access, by_row))
            text_print(to, "    Fetched<Access%d, W> at%d;\n", access, access);
    text_print(to, "};\ntemplate <int W> INLINE %s<W> epilogue_%s int column) {\n    %s<W> got;\n", name,
               by_row ? "load(const epilogue_arguments &e, const Row &row," : "columns(const epilogue_arguments &e,",
               name);
    for (int access = 1; access < e->access_count; access++) {
        if (!is_fetched(e, access, by_row))
            continue;
        text_print(to, "    got.at%d.fetch(e.accesses[%d], ", access, access);
        if (by_row)
            text_print(to, "row.at%d", access);
        else
            text_print(to, "(const Access%d::T *)e.accesses[%d].address", access, access);
        text_print(to, ", column, e.columns);\n");
    }
    text_print(to, "    return got;\n}\n");
}

static void print_biases(const epilogue *e, text *to) {
    text_print(to,
               "constexpr bool STARTS_FROM_BIAS = %d;\ntemplate <int W> INLINE void epilogue_bias("
               "const epilogue_arguments &e, int column, float *product, float *gate) {\n",
               e->biases[0] || e->biases[1]);
    for (int i = 0; i < 2; i++)
        if (e->biases[i])
            text_print(to, "    fetch_values<Access%d, W>(e.accesses[%d], column, e.columns, %s);\n", e->biases[i],
                       e->biases[i], i ? "gate" : "product");
    text_print(to, "}\n");
}

static void print_prefetch(const epilogue *e, text *to) {
    text_print(to, "INLINE void epilogue_prefetch(const epilogue_arguments &e, const Row &row, int column) {\n");
    for (int access = 1; access < e->access_count; access++)
        if (is_fetched(e, access, true) && vector_of(e, access) > 1)
            text_print(to,
                       "    prefetch_to_l2(row.at%d + Access%d::offset(e.accesses[%d], min(column, e.columns - 1)));\n",
                       access, access, access);
    text_print(to, "}\n");
}

static void print_load(const epilogue *e, int access, text *to) {
    if (is_bias(e, access))
        text_print(to, "-0.0f"); /* Adding this changes no bit, so the compiler drops the addition. */
    else if (is_held(e, access))
        text_print(to, "row.at%d", access);
    else
        text_print(to, "%s.at%d[i]", varies_by_row(e, access) ? "loaded" : "columns", access);
}

/* The second store's values go in `kept`. */
static void print_instructions(const epilogue *e, text *to) {
    const program *p = &e->step->program;
    int access = 1, literal = 0;
    for (int n = 0; n < p->instruction_count; n++) {
        const instruction *i = &p->instructions[n];
        char names[3][16];
        for (int k = 0; k < 3; k++)
            snprintf(names[k], sizeof names[k], "v%d", i->operands[k]);
        text_print(to, "        %s v%d = ", cuda_instruction_type(p, i), n);
        if (i->kind == INSTRUCTION_LITERAL)
            text_print(to, "e.literals[%d]", literal++);
        else if (i->kind == INSTRUCTION_PRODUCT)
            text_print(to, "%s[i]", i->at.offset ? "gate" : "product");
        else if (i->kind == INSTRUCTION_LOAD)
            print_load(e, access, to);
        else if (i->kind == INSTRUCTION_STORE)
            text_print(to, "made.kept[i] = %s", names[0]);
        else
            cuda_print_apply(to, p, i, (const char *[]){names[0], names[1], names[2]}, true);
        access += i->kind == INSTRUCTION_LOAD || i->kind == INSTRUCTION_STORE;
        text_print(to, ";\n");
    }
}

static void print_store(const epilogue *e, text *to) {
    const program *p = &e->step->program;
    static const char operands[] =
        "const Columns<W> &columns, const Loaded<W> &loaded, const float *product, const float *gate";
    int kept = e->access_count - 1;
    while (!is_store(e, kept))
        kept--;
    text_print(
        to,
        "using Unquantised = Access%d::T;\n"
        "template <int W> struct Results {\n    %s values[W];\n%s    INLINE auto unquantised() const { return %s; "
        "}\n};\n"
        "template <int W> INLINE Results<W> epilogue_compute(const epilogue_arguments &e, const Row &row, %s) {\n"
        "    Results<W> made;\n#pragma unroll\n    for (int i = 0; i < W; i++) {\n",
        kept, cuda_instruction_type(p, &p->instructions[p->instruction_count - 1]), kept ? "    float kept[W];\n" : "",
        kept ? "kept" : "values", operands);
    print_instructions(e, to);
    text_print(
        to,
        "        made.values[i] = v%d;\n    }\n    return made;\n}\n"
        "template <int W> INLINE Results<W> epilogue_store(const epilogue_arguments &e, const Row &row, bool inside,"
        " int column, %s) {\n    const Results<W> made = epilogue_compute<W>(e, row, columns, loaded, product, "
        "gate);\n",
        p->instruction_count - 1, operands);
    for (int access = 0; access < e->access_count; access++)
        if (is_store(e, access))
            text_print(
                to, "    %s_columns<Access%d, W>(e.accesses[%d], row.at%d, column, inside ? e.columns : 0, made.%s);\n",
                !access && cuda_saturating_store(p) ? "saturate" : "store", access, access, access,
                access ? "kept" : "values");
    if (p->store.watch)
        text_print(to, "    watch_columns<Access0, W>(e, column, inside ? e.columns : 0, made.values);\n");
    text_print(to, "    return made;\n}\n");
}

void epilogue_bind(const epilogue *e, epilogue_arguments *arguments, text *source, kernel_call *call) {
    const program *p = &e->step->program;
    *arguments = e->arguments;
    for (int access = e->stores_nothing; access < e->access_count; access++)
        call->fields[call->field_count++] =
            (kernel_field){&arguments->accesses[access].address,
                           {access ? e->loads[access]->buffer : p->store.buffer,
                            address_of(e, access)->offset * dtype_size(type_of(e, access))}};
    if (p->store.watch)
        call->fields[call->field_count++] = (kernel_field){&arguments->watch_slot, location_of_watch(p)};
    for (int access = 0; access < e->access_count; access++)
        print_access(e, access, source);
    print_row(e, source);
    print_loads(e, false, source);
    print_loads(e, true, source);
    print_biases(e, source);
    print_prefetch(e, source);
    print_store(e, source);
}

status epilogue_append_fused(sequence *to, const epilogue *e, epilogue_arguments *arguments, const char *name,
                             text *source, kernel_call call) {
    kernel_field fields[FUSED_FIELDS_MAX + EPILOGUE_FIELDS_MAX];
    call.fields = memcpy(fields, call.fields, (size_t)call.field_count * sizeof *fields);
    text_print(source, "#include \"codegen/epilogue.cuh\"\n");
    epilogue_bind(e, arguments, source, &call);
    return sequence_append_generated(to, name, source, call);
}
