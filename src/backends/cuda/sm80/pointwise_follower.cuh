// The Follower (codegen/product_run.cuh) that multiplies a warp's whole rows by a second matrix, and runs the epilogue
// in `after`. A thread's values already lie as mma.sync takes them, but in another order along K, so the weights are
// read in that order. Their columns are read so that each thread gets back the columns that it gave.
#pragma once

#include "sm80/mma.cuh"

template <int W, int ROWS, int GROUPS>
struct Follower {
    static constexpr int OWN = GROUPS * W, K_STEPS = OWN / 4, EIGHTS = OWN / 2;
    static_assert(W % 4 == 0);
    uint32_t pairs[ROWS][OWN / 2];

    INLINE void take(int row, int group, bool, const Results<W> &made) {
#pragma unroll
        for (int i = 0; i < W; i += 2)
            pairs[row][(group * W + i) / 2] = Element::pack(made.values[i], made.values[i + 1]);
    }

    INLINE void finish(const epilogue_arguments &e, const run_arguments *r, const Row *rows, const bool *inside,
                       WarpPlace at) {
        using Fragment = Pack<uint32_t, 2>;
        const int lane = threadIdx.x % 32;
        Fragment weights[EIGHTS][K_STEPS];
#pragma unroll
        for (int i = 0; i < EIGHTS * K_STEPS; i++) {
            const int n = column_of_value<W>(i / K_STEPS * 2, lane / 8) + lane / 4 % 2,
                      k = column_of_value<W>(i % K_STEPS * 4, lane % 4);
            weights[i / K_STEPS][i % K_STEPS] = load_if(
                n < r->after.columns, (const Fragment *)((const Element *)r->weights + n * r->weights_pitch + k));
        }
        after::Columns<W> columns[GROUPS];
        after::Loaded<W> loaded[ROWS][GROUPS];
        after::Row own_rows[ROWS];
        auto load = [&](int first) {
#pragma unroll
            for (int row = first; row < first + 2 && row < ROWS; row++) {
                own_rows[row] = after::epilogue_row(r->after, 0, 0, row_number(e, *r, rows[row]));
#pragma unroll
                for (int group = 0; group < GROUPS; group++)
                    loaded[row][group] = after::epilogue_load<W>(r->after, own_rows[row], at.column + group * 4 * W);
            }
        };
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            columns[group] = after::epilogue_columns<W>(r->after, at.column + group * 4 * W);
        load(0);
#pragma unroll
        for (int first = 0; first < ROWS; first += 2) {
            load(first + 2);
            float acc[4 * EIGHTS] = {};
#pragma unroll
            for (int i = 0; i < K_STEPS * EIGHTS; i++) {
                const uint32_t *upper = pairs[first] + i / EIGHTS * 2, *lower = pairs[first + 1] + i / EIGHTS * 2;
                const uint32_t a[] = {upper[0], lower[0], upper[1], lower[1]};
                mma(acc + i % EIGHTS * 4, a, weights[i % EIGHTS][i / EIGHTS].items);
            }
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; i++) {
                const int row = first + i / GROUPS, group = i % GROUPS;
                float product[W], operand[W];
                take_columns<W>(acc, group * W / 2, row % 2, product);
#pragma unroll
                for (int k = 0; k < W; k++)
                    operand[k] = half_of_pair<Element>(pairs[row][(group * W + k) / 2], k % 2);
                after::epilogue_store<W>(r->after, own_rows[row], inside[row], at.column + group * 4 * W,
                                         columns[group], loaded[row][group], product, operand);
            }
        }
    }
};
