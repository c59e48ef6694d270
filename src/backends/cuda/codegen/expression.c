#include "backends/cuda/codegen/expression.h"

const char *cuda_stored_type(dtype type) {
    switch (type) {
    case INGOT_FLOAT16: return "f16";
    case INGOT_BFLOAT16: return "bf16";
    case INGOT_FLOAT8E4M3FN: return "e4m3";
    case INGOT_FLOAT8E4M3FNUZ: return "e4m3uz";
    case INGOT_FLOAT8E5M2: return "e5m2";
    case INGOT_FLOAT8E5M2FNUZ: return "e5m2uz";
    case INGOT_FLOAT8E8M0: return "e8m0";
    case INGOT_FLOAT4E2M1: return "e2m1";
    case INGOT_INT4: return "s4";
    case INGOT_UINT4: return "u4";
    case INGOT_INT2: return "s2";
    case INGOT_UINT2: return "u2";
    case INGOT_FLOAT64: return "double";
    case INGOT_BOOL: return "bool";
    case INGOT_INT8: return "int8_t";
    case INGOT_UINT8: return "uint8_t";
    case INGOT_INT16: return "int16_t";
    case INGOT_UINT16: return "uint16_t";
    case INGOT_INT32: return "int32_t";
    case INGOT_UINT32: return "uint32_t";
    case INGOT_INT64: return "int64_t";
    case INGOT_UINT64: return "uint64_t";
    case INGOT_FLOAT32:
    case INGOT_DTYPE_NONE: break;
    }
    return "float";
}

const char *cuda_value_type(dtype type) {
    return cuda_stored_type(dtype_computed(type));
}

const instruction *cuda_saturating_store(const program *p) {
    const instruction *last = &p->instructions[p->instruction_count - 1];
    return last->kind == INSTRUCTION_APPLY && last->op == OP_SATURATE && last->type == p->store.stored ? last : NULL;
}

const char *cuda_instruction_type(const program *p, const instruction *i) {
    return cuda_value_type(i == cuda_saturating_store(p) ? INGOT_FLOAT32 : i->type);
}

void cuda_print_type(text *to, const char *name, dtype type) {
    text_print(to, "#include \"codegen/common.cuh\"\nnamespace given { using %s = %s; }\n", name,
               cuda_stored_type(type));
}

static const char *approximation(elementwise_op op) {
    switch (op) {
    case OP_EXP: return "fast_exp";
    case OP_SQRT: return "fast_sqrt";
    case OP_DIV: return "fast_divide";
    case OP_TANH: return "fast_tanh";
    case OP_SIGMOID: return "fast_sigmoid";
    case OP_SILU: return "fast_silu";
    case OP_SOFTPLUS: return "fast_softplus";
    case OP_GELU: return "fast_gelu";
    case OP_GELU_TANH: return "fast_gelu_tanh";
    default: return NULL;
    }
}

/* Whether the value reaches an operation that can turn its last bit into a large error, as floor(6 / 3) would. */
static bool feeds_sensitive(const program *p, const instruction *from) {
    bool affected[INSTRUCTION_MAX] = {false};
    int first = (int)(from - p->instructions);
    affected[first] = true;
    for (int i = first + 1; i < p->instruction_count; i++) {
        const instruction *at = &p->instructions[i];
        for (int k = 0; k < cuda_operand_count(at); k++)
            affected[i] |= at->operands[k] != NO_OPERAND && affected[at->operands[k]];
        bool sensitive = at->kind == INSTRUCTION_APPLY && elementwise_rows[at->op].traits & ELEMENTWISE_SENSITIVE;
        affected[i] &= at->kind != INSTRUCTION_APPLY || at->op != OP_SATURATE;
        if (affected[i] && (sensitive || !dtype_is_float(at->type)))
            return true;
    }
    return false;
}

static void print_cast(text *to, dtype from, dtype type, const char *operand) {
    if (dtype_is_float(type) && dtype_computed(type) != type)
        text_print(to, "float(%s(float(%s)))", cuda_stored_type(type), operand);
    else if (dtype_is_packed(type))
        text_print(to, "%s(%s(%s(%s)))", cuda_value_type(type), cuda_stored_type(type),
                   dtype_is_float(from) ? "to_integer<int64_t>" : "int64_t", operand);
    else if (dtype_is_float(from) && !dtype_is_float(type) && type != INGOT_BOOL)
        text_print(to, "to_integer<%s>(%s)", cuda_value_type(type), operand);
    else
        text_print(to, "%s(%s)", cuda_value_type(type), operand);
}

static void print_quantize(text *to, dtype type, const char *const operands[3], bool approximate) {
    const dtype_row *row = dtype_row_of(type);
    text_print(to, "%s(%s(quantize_%s(%s(%s%s%s), %s, %.0f, %.0f)))", cuda_value_type(type), cuda_stored_type(type),
               dtype_is_float(type) ? "float" : "integer", approximate ? "divide_by_shared" : "", operands[0],
               approximate ? ", " : " / ", operands[1], operands[2], row->lowest, row->highest);
}

/* The table's expression, as a function of a, b and c that is called at once. */
static void print_row(text *to, const instruction *apply, dtype operand_type) {
    const elementwise_row *row = &elementwise_rows[apply->op];
    bool floats = dtype_is_float(operand_type);
    const char *type = floats ? cuda_value_type(operand_type) : operand_type == INGOT_UINT64 ? "uint64_t" : "int64_t";
    text_print(to, "[](");
    for (int k = 0; k < row->arity; k++)
        text_print(to, "%s%s %s", k ? ", " : "", type, (const char *[]){"a", "b", "c"}[k]);
    text_print(to, ") { typedef %s T;%s return %s(%s); }", type, floats ? "" : " typedef uint64_t U;",
               cuda_value_type(apply->type), floats ? row->on_floats : row->on_integers);
}

void cuda_print_apply(text *to, const program *p, const instruction *apply, const char *const operands[3],
                      bool approximate) {
    int arity = elementwise_rows[apply->op].arity;
    dtype operand_type = p->instructions[apply->operands[arity - 1]].type;
    if (apply->op == OP_CAST) {
        print_cast(to, operand_type, apply->type, operands[0]);
        return;
    }
    if (apply->op == OP_QUANTIZE) {
        print_quantize(to, apply->type, operands, approximate);
        return;
    }
    if (apply->op == OP_SATURATE) {
        if (apply == cuda_saturating_store(p))
            text_print(to, "%s", operands[0]);
        else
            text_print(to, "saturate<%s>(%s)", cuda_stored_type(apply->type), operands[0]);
        return;
    }
    if (apply->op == OP_BIT_FIELD) {
        text_print(to, "%s(from_low_bits<%s>(%s >> %s))", cuda_value_type(apply->type), cuda_stored_type(apply->type),
                   operands[0], operands[1]);
        return;
    }
    if (apply->op == OP_WHERE) {
        text_print(to, "((%s) ? (%s) : (%s))", operands[0], operands[1], operands[2]);
        return;
    }
    if (approximate && apply->type == INGOT_FLOAT32 && approximation(apply->op) && !feeds_sensitive(p, apply))
        text_print(to, "%s", approximation(apply->op));
    else
        print_row(to, apply, operand_type);
    for (int k = 0; k < arity; k++)
        text_print(to, "%s%s", k ? ", " : "(", operands[k]);
    text_print(to, ")");
}

int cuda_operand_count(const instruction *i) {
    switch (i->kind) {
    case INSTRUCTION_APPLY: return elementwise_rows[i->op].arity;
    case INSTRUCTION_LOAD:
    case INSTRUCTION_ROW: return 2;
    case INSTRUCTION_STORE:
    case INSTRUCTION_SCALE_ROW: return 1;
    default: return 0;
    }
}
