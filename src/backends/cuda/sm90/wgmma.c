/* Prints the wgmma functions that sm90/ptx.cuh declares. The instruction names every register. */
#include "backends/cuda/sm90/sm90.h"

typedef struct wgmma_form {
    dtype left, right;
    int columns;
    bool from_registers; /* the left operand */
    bool always_adds, transposed;
} wgmma_form;

static const char *type_name(dtype type) {
    static const char *const names[DTYPE_COUNT] = {[INGOT_FLOAT16] = "f16",
                                                   [INGOT_BFLOAT16] = "bf16",
                                                   [INGOT_FLOAT8E4M3FN] = "e4m3",
                                                   [INGOT_INT8] = "s8",
                                                   [INGOT_UINT8] = "u8"};
    return names[type];
}

/* Integers take no signs, and only 16-bit operands can be transposed. */
static void print_operands(text *to, const wgmma_form *form) {
    const int a = form->columns / 2;
    if (form->from_registers)
        text_print(to, "{%%%d, %%%d, %%%d, %%%d}, %%%d, p", a + 1, a + 2, a + 3, a + 4, a + 5);
    else
        text_print(to, "%%%d, %%%d, p", a + 1, a + 2);
    if (dtype_is_float(form->left))
        text_print(to, ", 1, 1");
    if (dtype_is_half(form->left))
        text_print(to, "%s, %d", form->from_registers ? "" : ", 0", form->transposed);
}

static void print_body(text *to, const wgmma_form *form) {
    const bool floats = dtype_is_float(form->left);
    const int count = form->columns / 2;
    text_print(to,
               " {\n    asm volatile(\"{.reg .pred p; setp.ne.b32 p, %%%d, 0; "
               "wgmma.mma_async.sync.aligned.m64n%dk%d.%s.%s.%s {",
               count, form->columns, dtype_is_half(form->left) ? 16 : 32, floats ? "f32" : "s32", type_name(form->left),
               type_name(form->right));
    for (int i = 0; i < count; i++)
        text_print(to, "%s%%%d", i ? ", " : "", i);
    text_print(to, "}, ");
    print_operands(to, form);
    text_print(to, ";}\"\n        : ");
    for (int i = 0; i < count; i++)
        text_print(to, "%s\"+%c\"(acc[%d])", i ? ", " : "", floats ? 'f' : 'r', i);
    text_print(to, "\n        : %s, %s, \"l\"(b));\n}\n", form->always_adds ? "\"n\"(1)" : "\"r\"(adds)",
               form->from_registers ? "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3])" : "\"l\"(a)");
}

static void print_from_shared(text *to, const wgmma_form *form) {
    text_print(to,
               "#include \"sm90/ptx.cuh\"\n"
               "template <> INLINE void wgmma<%d, %d>(%s *acc, uint64_t a, uint64_t b, int adds)",
               form->columns, form->transposed, dtype_is_float(form->left) ? "float" : "int32_t");
    print_body(to, form);
}

void sm90_print_wgmma(text *to, dtype type, int columns, bool transposed) {
    print_from_shared(to, &(wgmma_form){type, type, columns, .transposed = transposed});
}

void sm90_print_wgmma_mixed(text *to, dtype left, dtype right, int columns) {
    print_from_shared(to, &(wgmma_form){left, right, columns});
}

void sm90_print_wgmma_rs(text *to, dtype type, int columns) {
    text_print(to,
               "#include \"sm90/ptx.cuh\"\n"
               "template <> INLINE void wgmma_rs<%d>(float *acc, const uint32_t *a, uint64_t b)",
               columns);
    print_body(to, &(wgmma_form){type, type, columns, .from_registers = true, .always_adds = true, .transposed = true});
}

void sm90_print_wgmma_rs_rows(text *to, dtype type, int columns) {
    text_print(to,
               "#include \"sm90/ptx.cuh\"\n"
               "template <> INLINE void wgmma_rs_rows<%d>(float *acc, const uint32_t *a, uint64_t b, int adds)",
               columns);
    print_body(to, &(wgmma_form){type, type, columns, .from_registers = true});
}

void sm90_print_wgmma_rs_bytes(text *to, int columns) {
    text_print(to,
               "#include \"sm90/ptx.cuh\"\n"
               "template <> INLINE void wgmma_rs_bytes<%d>(float *acc, const uint32_t *a, uint64_t b, int adds)",
               columns);
    print_body(to, &(wgmma_form){INGOT_FLOAT8E4M3FN, INGOT_FLOAT8E4M3FN, columns, .from_registers = true});
}
