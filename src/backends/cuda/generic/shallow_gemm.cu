// A small fp32 GEMM with a short K, without tensor cores.
//
// Layout: operands have any strides.
// Tiling: a block takes 64x64 results, and a thread 4x4. Runs of 32 along K pass through shared memory, while the next
// is on its way to registers.
#include "generic/shallow_gemm_arguments.h"

constexpr int TILE = SHALLOW_GEMM_TILE, THREADS = SHALLOW_GEMM_THREADS, RUN = 32, ITEMS = TILE * RUN / THREADS;
static_assert(THREADS * 4 * 4 == TILE * TILE);

using Stage = float[RUN][TILE + 4];

// One thread's share of an operand's tile. Neighbouring threads take neighbouring elements.
struct Share {
    const shallow_gemm_operand &of;
    int batch, first;
    float items[ITEMS];

    INLINE int k_of(int i) const {
        return of.k_stride == 1 ? threadIdx.x % RUN : (i * THREADS + threadIdx.x) / TILE;
    }
    INLINE int place_of(int i) const {
        return of.k_stride == 1 ? (i * THREADS + threadIdx.x) / RUN : threadIdx.x % TILE;
    }

    // What is past the operand's end becomes zeros.
    INLINE void fetch(int first_k, int depth) {
        const float *start = reinterpret_cast<const float *>(of.address) + batch * of.batch_stride;
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const int k = first_k + k_of(i), place = first + place_of(i);
            items[i] = k < depth && place < of.size ? start[k * of.k_stride + place * of.stride] : 0;
        }
    }

    INLINE void stage(Stage &to) const {
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            to[k_of(i)][place_of(i)] = items[i];
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    generic_shallow_gemm(const __grid_constant__ shallow_gemm_arguments p) {
    __shared__ __align__(16) Stage left, right;
    uint32_t batch = blockIdx.x;
    const int first_column = take_remainder(batch, p.b.tiles) * TILE,
              first_row = take_remainder(batch, p.a.tiles) * TILE;
    const int my_column = threadIdx.x % (TILE / 4) * 4, my_row = threadIdx.x / (TILE / 4) * 4;
    Share a = {p.a, (int)batch, first_row}, b = {p.b, (int)batch, first_column};
    float sums[4][4] = {};
    pdl_launch_dependents();
    pdl_wait();
    a.fetch(0, p.depth);
    b.fetch(0, p.depth);
    for (int first_k = 0; first_k < p.depth; first_k += RUN) {
        __syncthreads();
        a.stage(left);
        b.stage(right);
        __syncthreads();
        a.fetch(first_k + RUN, p.depth);
        b.fetch(first_k + RUN, p.depth);
#pragma unroll 8
        for (int k = 0; k < RUN; k++) {
            const Pack<float, 4> x = load_pack<4>(&left[k][my_row]), y = load_pack<4>(&right[k][my_column]);
#pragma unroll
            for (int i = 0; i < 16; i++)
                sums[i / 4][i % 4] = fmaf(x.items[i / 4], y.items[i % 4], sums[i / 4][i % 4]);
        }
    }
    const int column = first_column + my_column;
    const Columns<4> columns = epilogue_columns<4>(p.epilogue, column);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int row = first_row + my_row + i;
        const Row to = epilogue_row(p.epilogue, batch, 0, min(row, p.a.size - 1));
        epilogue_store<4>(p.epilogue, to, row < p.a.size, column, columns, epilogue_load<4>(p.epilogue, to, column),
                          sums[i], sums[i]);
    }
}
