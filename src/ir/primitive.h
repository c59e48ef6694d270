/* The primitives that every ONNX operator lowers to. Each has one result, and every shape is concrete. */
#pragma once

#include "base/memory.h"
#include "base/status.h"
#include "base/tensor.h"
#include "ir/elementwise.h"

#define SPATIAL_MAX 3

/* Bit n stands for axis n. */
typedef uint32_t axis_set;

typedef enum primitive_id {
    /* The caller's tensor number `input`, or INPUT_RANDOM_STATE. */
    PRIMITIVE_INPUT,
    /* Dense bytes, at any alignment, that outlive the graph. */
    PRIMITIVE_CONSTANT,
    /* 0, 1, 2... as int64, of rank 1. */
    PRIMITIVE_IOTA,
    /* Operands have the result's shape. */
    PRIMITIVE_ELEMENTWISE,

    PRIMITIVE_RESHAPE,
    /* Axis n of the result is axis `permutation[n]` of the operand. */
    PRIMITIVE_TRANSPOSE,
    /* result[i] = x[start + i * step] on each axis; a step may be negative. */
    PRIMITIVE_SLICE,
    /* Repeats axes of size 1; the rank stays. */
    PRIMITIVE_BROADCAST,
    /* Sliding windows along `axis`, with a new last axis: result[.., i, .., j] = x[.., i * step + j * dilation, ..]. */
    PRIMITIVE_WINDOW,
    /* (x, fill of rank 0): x sits at `before` (never negative) in the larger result. */
    PRIMITIVE_PAD,
    PRIMITIVE_CONCAT,

    /* (data, indices): result[.., i, ..] = data[.., indices[.., i, ..], ..] along `axis`. The indices have the result's
     * shape, and the data too on every other axis. A negative index counts from the end; one out of range is a fault.
     */
    PRIMITIVE_GATHER,
    /* (data, indices, updates): the reverse of GATHER, onto a copy of the data. The last of equal indices wins. */
    PRIMITIVE_SCATTER,

    /* Over `axes`, which stay with size 1. The ARG kinds take one axis and give int64. */
    PRIMITIVE_REDUCE,
    /* Over `axes`: (x - mean) / sqrt(variance + epsilon), or x / sqrt(mean(x^2) + epsilon) when not centred. A
     * clamped one takes the larger of the two terms under the root, and not their sum. */
    PRIMITIVE_NORM,
    /* Over `axes`. */
    PRIMITIVE_SOFTMAX,
    /* The inclusive running sum or product along `axis`. */
    PRIMITIVE_SCAN,
    /* The int64 positions that sort each line along `axis`, or the first so many of them. Stable, with NaN as the
     * largest value. */
    PRIMITIVE_SORT,

    /* (x [N, C, spatial...], weights [K, C / groups, kernel...]), with 1 to SPATIAL_MAX spatial axes.
     *
     * CONV and MATMUL have a quantised form. Its operands are 8-bit, and two more follow in their types: the left's
     * zero point, of rank 0, and the right's, a vector with one for each filter or column. It sums the products of the
     * operands less their zero points, exactly, and gives int32 or fp32. Scales are left to the nodes after it. */
    PRIMITIVE_CONV,
    /* (a [batch..., M, K], b [batch..., K, N]), with equal batch axes. */
    PRIMITIVE_MATMUL,
    /* (q [B, H, Lq, D], k [B, Hkv, Lk, D], v [B, Hkv, Lk, Dv], optional bias [B, H, Lq, Lk]):
     * softmax(scale * q k' + bias) v. Head h reads key head h / (H / Hkv).
     *
     * Two more operands may follow, with or without a bias: a mask [B, H, Lq, Lk], which is added too, and its int32
     * tiles [B, H, Lq / MASK_TILE, Lk / MASK_TILE], rounded up, which say where the mask need not be read. */
    PRIMITIVE_ATTENTION,

    /* A rare operator that has only host code. */
    PRIMITIVE_HOST,
    /* (dense vectors...): each in turn, from a multiple of STATIC_INPUTS_ALIGNMENT bytes, with any gaps. Only in plans.
     */
    PRIMITIVE_STATIC_INPUTS,
    /* (x [images, pixels, groups, channels of a group]): [2, images, groups, channels], the mean that a centred NORM
     * subtracts from each group, and the factor by which it then multiplies. Only in plans. */
    PRIMITIVE_MOMENTS,
    /* (state of two int64, a key and a run's number): fp32 noise. See ir/philox.h. */
    PRIMITIVE_RANDOM,
    /* (boxes [images, boxes, 1 or labels, 4] as two opposite corners, scores [images, rows, boxes, labels], the overlap
     * that suppresses, the score's floor, the int64 most to keep in a row): greedy non-maximum suppression within each
     * row, in fp32. The result holds the flat positions of the kept scores, best first, and of equals the first. */
    PRIMITIVE_SUPPRESS,
    /* (x [N, H, W, C], fp32 boxes [n, 4] as x1 y1 x2 y2 in pixels, their int64 images [n]): [n, down, across, C]. */
    PRIMITIVE_ROI_ALIGN,
    /* (x [batch, length, 1 or 2]): the first terms of its unscaled transform, as [batch, terms, 2]. Sums are fp64. */
    PRIMITIVE_FOURIER,
    /* (recurrent_operand lists them): the outputs of an fp32 recurrent layer, then its last h, then its last c, as
     * [steps + 2, directions, batch, size]. */
    PRIMITIVE_RECURRENT,
    /* These two have several results (ir/call.h). The node itself is the first that has elements. */
    PRIMITIVE_LOOP,
    PRIMITIVE_CUSTOM,
    /* (a LOOP or a CUSTOM): its result number `index`. (A QUANTIZE_ROWS): its scales. */
    PRIMITIVE_RESULT,
    /* (a [M, K], bytes, scales [blocks, N], zero points [blocks, N]), all fp32 but the bytes: a times the matrix whose
     * elements are (code - zero point) * scale, with 4-bit codes two to a byte. */
    PRIMITIVE_PACKED_MATMUL,
    /* The 8-bit codes of each line along the last axis, which `softmax.axes` names, divided by its row_scale. */
    PRIMITIVE_QUANTIZE_ROWS,
    /* (matrix [N, K], left [N, rank] and right [rank, K] of one type, an fp32 or fp64 scale of one element):
     * matrix + scale * left right. Rounding to 16 bits is dithered, so that an update too small to reach the next value
     * still counts on average. */
    PRIMITIVE_LOW_RANK_UPDATE,
    PRIMITIVE_COUNT
} primitive_id;

/* The input that holds the state of a context's random numbers. */
enum { INPUT_RANDOM_STATE = -1 };

enum { STATIC_INPUTS_ALIGNMENT = 256, STATIC_INPUTS_PARTS_MAX = 32 };

typedef enum reduce_kind {
    REDUCE_SUM,
    REDUCE_MEAN, /* floats only */
    REDUCE_PRODUCT,
    REDUCE_MAX, /* MAX and MIN give NaN if any operand is */
    REDUCE_MIN,
    REDUCE_ARGMAX, /* the first of equals */
    REDUCE_ARGMIN,
    REDUCE_REPLACE /* for SCATTER alone */
} reduce_kind;

typedef struct norm_attributes {
    axis_set axes;
    bool centred, clamped;
    double epsilon;
} norm_attributes;

typedef struct conv_attributes {
    int64_t strides[SPATIAL_MAX], dilations[SPATIAL_MAX], pads_before[SPATIAL_MAX], pads_after[SPATIAL_MAX];
    int64_t groups;
} conv_attributes;

enum { QUANTIZED_OPERANDS = 4 };

typedef struct packed_attributes {
    dtype codes;                         /* int4 or uint4 */
    int64_t block;                       /* rows of the matrix that share a scale */
    int64_t depth_stride, column_stride; /* in codes */
} packed_attributes;

typedef struct attention_attributes {
    double scale;
    bool causal;      /* query i sees keys 0 to i + causal_offset */
    bool zero_masked; /* a row whose softmax is NaN because every score is minus infinity gives zeros */
    bool eight_bits;  /* a kernel may follow the recipe of ir/reference_attention8.c */
    int64_t causal_offset;
    bool mask_replaces; /* where the mask is not zero, the bias is left out */
} attention_attributes;

/* A tile of a mask is MASK_TILE queries by as many keys. It is all zeros, or leaves none of its keys any weight, or is
 * neither and then 0. */
enum { MASK_TILE = 64, MASK_TILE_ZERO = 1, MASK_TILE_HIDDEN = 2 };

enum { ATTENTION_BIAS = 3, ATTENTION_OPERANDS_MAX = 6 };

static inline bool attention_has_bias(int operand_count) {
    return operand_count == ATTENTION_BIAS + 1 || operand_count == ATTENTION_OPERANDS_MAX;
}

/* If so, the mask and its tiles are the last two operands. */
static inline bool attention_has_mask(int operand_count) {
    return operand_count > ATTENTION_BIAS + 1;
}

typedef struct random_attributes {
    bool normal;    /* standard normal, or else uniform on [0, 1) */
    int64_t stream; /* tells a model's generators apart */
} random_attributes;

enum suppress_operand {
    SUPPRESS_BOXES,
    SUPPRESS_SCORES,
    SUPPRESS_OVERLAP,
    SUPPRESS_FLOOR,
    SUPPRESS_LIMIT,
    SUPPRESS_OPERANDS
};

typedef struct suppress_attributes {
    /* If so the result is a vector: the count, each row's positions in turn, then zeros. If not it is
     * [images * rows, most], with -1 after a row's last. */
    bool packed;
    bool has_floor;
    bool inclusive;     /* a score at the floor is a candidate, and a box at the overlap goes */
    bool across_labels; /* a box suppresses those of other labels too */
    int64_t background; /* a label to leave out, or -1 */
    int64_t most;       /* room in the result for one row */
} suppress_attributes;

typedef struct roi_align_attributes {
    int samples;     /* along each axis of a bin; 0 for about one to a pixel */
    bool takes_max;  /* of the weighted corners of all samples, as ONNX has it; or else the samples' mean */
    bool least_size; /* a box is at least one pixel each way */
} roi_align_attributes;

/* Gates go in ONNX's order, and have its usual activations. */
typedef enum cell_kind { CELL_TANH, CELL_RELU, CELL_LSTM, CELL_GRU, CELL_GRU_RESET_AFTER } cell_kind;

enum recurrent_operand {
    RECURRENT_SUMS,    /* [steps, batch, directions, gates * size]: the projected inputs, and the biases */
    RECURRENT_WEIGHTS, /* [directions, size, gates * size] */
    RECURRENT_BIAS,    /* [directions, size]: what CELL_GRU_RESET_AFTER adds before its reset */
    RECURRENT_H,       /* [directions, batch, size] */
    RECURRENT_C,       /* likewise; only an LSTM changes it */
    RECURRENT_LENGTHS  /* int64 [batch], and optional. Outputs past a length are zero */
};

typedef struct recurrent_attributes {
    cell_kind cell;
    bool reversed; /* the first direction runs backward; a second always does */
} recurrent_attributes;

static inline int cell_gates(cell_kind cell) {
    return cell == CELL_LSTM ? 4 : cell == CELL_GRU || cell == CELL_GRU_RESET_AFTER ? 3 : 1;
}

typedef struct host_attributes {
    const char *name; /* static, and unique to `run` */
    status (*run)(const struct host_attributes *self, const tensor *inputs, int input_count, const tensor *result,
                  const allocator *memory);
    int64_t integers[6];
    double floats[4];
} host_attributes;

typedef union attributes {
    struct {
        int index;
        bool borrowed; /* weights that the caller owns */
    } input, result;
    struct {
        const void *bytes;
    } constant;
    struct {
        elementwise_op op;
    } elementwise;
    struct {
        int permutation[RANK_MAX];
    } transpose;
    struct {
        int64_t start[RANK_MAX], step[RANK_MAX];
    } slice;
    struct {
        int axis;
        int64_t step, dilation;
    } window;
    struct {
        int64_t before[RANK_MAX];
    } pad;
    struct {
        int axis;
    } concat, gather;
    struct {
        int axis;
        reduce_kind kind;
    } scatter, scan;
    struct {
        axis_set axes;
        reduce_kind kind;
    } reduce;
    norm_attributes norm;
    struct {
        axis_set axes;
        bool logarithm;
    } softmax;
    struct {
        int axis;
        bool descending;
    } sort;
    conv_attributes conv;
    packed_attributes packed;
    attention_attributes attention;
    host_attributes host;
    random_attributes random;
    suppress_attributes suppress;
    roi_align_attributes roi_align;
    struct {
        bool inverse;
    } fourier;
    recurrent_attributes recurrent;
    const struct callee *callee; /* of a LOOP or a CUSTOM; lives as long as the graph */
} attributes;

enum primitive_trait {
    PRIMITIVE_IS_VIEW = 1 << 0,    /* the result is its operand under other strides, or nearly (RESHAPE) */
    PRIMITIVE_IS_ROW = 1 << 1,     /* works on rows of one operand: REDUCE, NORM, SOFTMAX, QUANTIZE_ROWS */
    PRIMITIVE_IS_PRODUCT = 1 << 2, /* CONV, both MATMULs, ATTENTION */
    PRIMITIVE_IS_OPAQUE = 1 << 3,  /* fuses with nothing: SCATTER, SCAN, SORT, and all from HOST on */
    PRIMITIVE_IS_DENSE = 1 << 4,   /* opaque, and its tensors are row-major, aligned and stored as their own types */
    PRIMITIVE_IS_CALL = 1 << 5,    /* LOOP, CUSTOM: never constant, and run by the runtime, with no reference */
};

typedef struct primitive {
    primitive_id id;
    const char *name;
    unsigned traits;
    /* Slow and obvious. Tensors have any strides, and floats any mix of float types. Sums run in double. */
    status (*reference)(const attributes *, const tensor *inputs, int input_count, const tensor *result,
                        const allocator *memory);
    /* One element of a float product's result, to judge fast kernels on large problems. */
    double (*sample)(const attributes *, const tensor *inputs, int input_count, const int64_t *coords);
} primitive;

const primitive *primitive_get(primitive_id id);

/* The axes that a row primitive works over. */
axis_set primitive_row_axes(primitive_id id, const attributes *of);

/* What a norm divides a row of this variance by. */
double norm_spread(const norm_attributes *how, double variance);

/* Rows of less than this count as this, since their squares vanish in fp32. */
#define ROW_MAGNITUDE_MIN 0x1p-60f

/* The scale of a row of 8-bit codes. Integers spend their range on the largest magnitude. A float type has range to
 * spare, and takes the row's length, which also bounds whatever a matrix makes of the row. */
float row_scale(dtype codes, const scalar *row, int64_t count);

/* The radix of a transform's next pass: the largest factor up to `preferred`, or failing that the least prime one. */
int64_t fourier_radix(int64_t length, int64_t preferred);

/* Copies between tensors of one shape, converting as a cast does. */
void tensor_copy(const tensor *from, const tensor *to);
