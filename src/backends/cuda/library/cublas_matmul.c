/* The cuBLASLt tactic for matrix products. "fused=1" gives the library the whole epilogue; with "fused=0" a kernel of
 * ours runs it. */
#include "backends/cuda/generic/map.h"
#include "backends/cuda/library/cublas.h"
#include "plan/step.h"

enum { ALGORITHMS = 6 };

static view transposed(view v) {
    return (view){v.buffer,
                  v.type,
                  SHAPE(v.shape.dims[0], v.shape.dims[2], v.shape.dims[1]),
                  v.offset,
                  {v.strides[0], v.strides[2], v.strides[1]}};
}

static bool is_matrix(const view *v, dtype type) {
    const int64_t *dims = v->shape.dims;
    return v->type == type && (dims[2] == 1 || v->strides[2] == 1) && (dims[1] == 1 || v->strides[1] >= dims[2]) &&
           (dims[0] == 1 || v->strides[0] >= 0);
}

/* The library writes the operands' type, or fp32 from 16 bits, or 32 bits from 8. */
static dtype result_type(const step *s) {
    dtype operand = s->operands[0].type, stored = s->program.store.stored;
    if (step_is_quantized(s))
        return dtype_is_float(operand) ? INGOT_FLOAT32 : INGOT_INT32;
    return dtype_is_half(operand) && stored != operand ? INGOT_FLOAT32 : operand;
}

/* False unless the library can write the step's output itself. */
static bool direct_gemm(const step *s, bool fused, gemm *out) {
    *out = (gemm){s->operands[0], s->operands[1], .epilogue = NO_EPILOGUE, .allows_tf32 = s->allows_tf32};
    library_epilogue *e = &out->epilogue;
    if (step_is_quantized(s) || !epilogue_output(s, &out->result))
        return false;
    bool turned = !is_matrix(&out->result, result_type(s));
    if (fused && (!epilogue_match(s, turned ? 1 : 2, e) || epilogue_is_empty(e)))
        return false;
    if (turned) {
        out->a = transposed(s->operands[1]);
        out->b = transposed(s->operands[0]);
        out->result = transposed(out->result);
        e->bias = transposed(e->bias);
        e->residual = transposed(e->residual);
    }
    return is_matrix(&out->result, result_type(s)) && (!e->has_residual || is_matrix(&e->residual, result_type(s)));
}

static gemm gemm_into(const step *s, view result) {
    return (gemm){s->operands[0], s->operands[1], result, NO_EPILOGUE, s->allows_tf32};
}

static bool accepts(const preparation *with, const step *s) {
    if (s->kind != STEP_PRODUCT || s->op->id != PRIMITIVE_MATMUL)
        return false;
    const dtype type = s->operands[0].type;
    return (dtype_is_float(type) || (step_is_quantized(s) && type == INGOT_INT8 && s->operands[1].type == type)) &&
           cublas_available(with->device);
}

static void propose(const preparation *with, const step *s, candidates *out) {
    gemm problem;
    if (!accepts(with, s))
        return;
    bool fuses = direct_gemm(s, true, &problem);
    if (fuses)
        candidates_add(out, "fused=1");
    candidates_add(out, "fused=0");
    if (!fuses && !direct_gemm(s, false, &problem))
        problem = gemm_into(s, view_dense(s->workspace, result_type(s), &s->result, NULL));
    cublas_propose(with, &problem, fuses ? "fused=1" : "fused=0", ALGORITHMS, out);
}

static status build(sequence *to, const step *s, const char *config) {
    bool fused = config_setting(config, "fused", 0);
    gemm problem;
    view product;
    if (!accepts(to->with, s))
        return unsuited("not a product of float or int8 matrices");
    if (direct_gemm(s, fused, &problem))
        epilogue_output(s, &product);
    else if (fused)
        return unsuited("cuBLASLt has no such epilogue");
    else
        problem = gemm_into(s, product = sequence_reserve_view(to, result_type(s), &s->result, NULL));
    if (fused)
        TRY(sequence_compile_fallback(to, s, "fused=0", build));
    TRY(cublas_append(to, &problem, config, &(cublas_scratch){0}));
    return fused ? map_append_watch(to, s) : epilogue_append(to, s, &product);
}

SEQUENCE_TACTIC(cublas_matmul, "cublas.matmul", propose, build);
