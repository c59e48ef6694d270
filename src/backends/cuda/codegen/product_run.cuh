// The other steps of a product's run (product_run.h), for a kernel in which four neighbouring threads share a row, and
// each has W neighbouring columns of every 4 * W. The generated text says which steps there are:
//
//   HAS_PROLOGUE  a map, in namespace `before`, that a Prologue applies to the activations in shared memory.
//   HAS_MOMENTS   the Follower writes a summary of each UNIT columns of a warp's rows, for generic/moments.cu.
//   HAS_NORM      the Follower normalises each row's first NORM_LENGTH columns, and runs the epilogue in `after`.
//   HAS_POINTWISE the Follower of sm80/pointwise_follower.cuh multiplies the rows again.
//
// The kernel gives the Follower each row's values of each group of columns, those of row 0 and group 0 first.
#pragma once

#include "codegen/product_run_arguments.h"
#include "generic/statistics.cuh"

#ifdef IS_RUN
constexpr bool STORES_PRODUCT = given::STORES_PRODUCT;
template <typename Own>
struct KernelArguments {
    Own own;
    run_arguments run;
};
template <typename Own>
INLINE const run_arguments *run_of(const KernelArguments<Own> &a) {
    return &a.run;
}
#else
constexpr bool STORES_PRODUCT = true;
template <typename Own>
struct KernelArguments {
    Own own;
};
template <typename Own>
INLINE const run_arguments *run_of(const KernelArguments<Own> &) {
    return nullptr;
}
#endif

#ifdef HAS_PROLOGUE
// For W channels of one frame's pixels, with all that it loads held in registers.
template <int W>
struct Prologue {
    using T = before::Access0::T;
    using Piece = Pack<uint32_t, W / 2>;
    const epilogue_arguments &e;
    const before::Row row;
    const before::Columns<W> columns;
    const before::Loaded<W> loaded;

    INLINE Prologue(const run_arguments &r, uint32_t frame, int channel)
        : e(r.before), row(before::epilogue_row(e, 0, 0, frame * r.height * r.width)),
          columns(before::epilogue_columns<W>(e, channel)), loaded(before::epilogue_load<W>(e, row, channel)) {}

    INLINE Piece operator()(Piece piece) const {
        float x[W];
#pragma unroll
        for (int i = 0; i < W; i++)
            x[i] = half_of_pair<T>(piece.items[i / 2], i % 2);
        const before::Results<W> made = before::epilogue_compute<W>(e, row, columns, loaded, x, x);
#pragma unroll
        for (int i = 0; i < W; i += 2)
            piece.items[i / 2] = T::pack(made.values[i], made.values[i + 1]);
        return piece;
    }
};
#endif

// The next step must see what it would have loaded: a rounding error is all the spread that a flat picture has.
template <int W, typename T = Access0::T>
INLINE void round_as_stored(const float *values, float *rounded) {
#pragma unroll
    for (int i = 0; i < W; i++)
        if constexpr (sizeof(T) == 2)
            rounded[i] = half_of_pair<T>(T::pack(values[i & ~1], values[i | 1]), i % 2);
        else
            rounded[i] = values[i];
}

// Adds across the lanes whose numbers differ only in the bits of MASK.
template <int MASK>
INLINE float sum_across_lanes(float value) {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2)
        if (MASK & bit)
            value += __shfl_xor_sync(~0u, value, bit);
    return value;
}

// Of a thread's value number `own`, from the warp's first column, for the thread at this place in its row.
template <int W>
INLINE int column_of_value(int own, int place) {
    return (own / W * 4 + place) * W + own % W;
}

// The row of the step that follows, from where the product's lies.
INLINE uint32_t row_number(const epilogue_arguments &e, const run_arguments &r, const Row &row) {
    uint32_t number = row.at0 - (Access0::T *)e.accesses[0].address;
    take_remainder(number, r.pitch);
    return number;
}

// Where a warp's part of a tile lies. `column` is this thread's first, and `warp` one of `warps` that differ in rows.
struct WarpPlace {
    uint32_t row_tile;
    int column, warp, warps;
};

#if defined(HAS_MOMENTS)
// Sums are taken about the unit's first value in the warp, which is near the mean however far that is from zero.
template <int W, int ROWS, int GROUPS>
struct Follower {
    static constexpr int UNIT = given::UNIT, GROUP = 4 * W;
    static constexpr int SHARERS = UNIT >= GROUP ? 4 : UNIT > W ? UNIT / W : 1; // threads of a row that have one unit
    static constexpr int UNITS = GROUPS * W * SHARERS / UNIT;
    static_assert(GROUPS * GROUP % UNIT == 0 && !(UNIT & (UNIT - 1)));
    float origins[UNITS], sums[UNITS], squares[UNITS];

    INLINE void take(int row, int group, bool inside, const Results<W> &made) {
        float values[W];
        round_as_stored<W, Unquantised>(made.unquantised(), values);
#pragma unroll
        for (int i = 0; i < W; i++) {
            const int own = (group * W + i) * SHARERS, unit = own / UNIT;
            if (row == 0 && own % UNIT == 0) {
                origins[unit] = __shfl_sync(~0u, values[i], threadIdx.x % 4 / SHARERS * SHARERS);
                sums[unit] = squares[unit] = 0;
            }
            const float gap = values[i] - origins[unit];
            if (inside) {
                sums[unit] += gap;
                squares[unit] += gap * gap;
            }
        }
    }

    INLINE void finish(const epilogue_arguments &e, const run_arguments *r, const Row *, const bool *inside,
                       WarpPlace at) {
        using Statistic = Norm<float, true, false>;
        int rows = 0;
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            rows += __popc(__ballot_sync(~0u, inside[row])) / 4;
        const float count = rows * UNIT, share = rows ? fast_reciprocal(count) : 0;
        const bool stores = threadIdx.x % 32 < 4 && threadIdx.x % SHARERS == 0 && at.row_tile < r->row_tiles;
        uint32_t image = at.row_tile, round = take_remainder(image, r->image_tiles);
        const uint32_t pitch = r->period.size * at.warps, place = take_remainder(round, r->period) * at.warps + at.warp;
        Statistic::State *own =
            (Statistic::State *)r->summaries + ((uint64_t)image * r->units + at.column / UNIT) * pitch + place;
        auto column_of = [](int unit) { return column_of_value<W>(unit * UNIT / SHARERS, 0); };
        Statistic::State earlier[UNITS];
#pragma unroll
        for (int unit = 0; unit < UNITS; unit++) {
            const float *from = &own[(uint64_t)(column_of(unit) / UNIT) * pitch].count;
            const bool loads = stores && round && at.column + column_of(unit) < e.columns;
            earlier[unit] = {load_if(loads, from), load_if(loads, from + 1), load_if(loads, from + 2)};
        }
#pragma unroll
        for (int unit = 0; unit < UNITS; unit++) {
            sums[unit] = sum_across_lanes<28 + SHARERS - 1>(sums[unit]);
            squares[unit] = sum_across_lanes<28 + SHARERS - 1>(squares[unit]);
        }
#pragma unroll
        for (int unit = 0; unit < UNITS; unit++) {
            const float mean = sums[unit] * share;
            const Statistic::State total = Statistic::merge(
                earlier[unit], {count, rows ? origins[unit] + mean : 0, squares[unit] - sums[unit] * mean});
            float *to = &own[(uint64_t)(column_of(unit) / UNIT) * pitch].count;
            const bool exists = stores && at.column + column_of(unit) < e.columns;
            store_if(exists, to, total.count);
            store_if(exists, to + 1, total.mean);
            store_if(exists, to + 2, total.squares);
        }
    }
};
#elif defined(HAS_POINTWISE)
#include "sm80/pointwise_follower.cuh"
#elif defined(HAS_NORM)
template <int W, int ROWS, int GROUPS>
struct Follower {
    using Statistic = Norm<float, given::CENTRED, given::CLAMPED>;
    static constexpr int LENGTH = given::NORM_LENGTH, GROUP = 4 * W;
    static_assert(LENGTH <= given::NORM_COLUMNS && given::NORM_COLUMNS <= GROUPS * GROUP);
    float values[ROWS][GROUPS * W];

    static INLINE bool counts(int own) {
        return column_of_value<W>(own, 3) < LENGTH || column_of_value<W>(own, threadIdx.x % 4) < LENGTH;
    }

    INLINE void take(int row, int group, bool, const Results<W> &made) {
        round_as_stored<W>(made.values, &values[row][group * W]);
    }

    // Leaves the row's values centred, and returns their factor.
    INLINE float centre(float (&row)[GROUPS * W], float epsilon) const {
        float sum = 0, squares = 0;
#pragma unroll
        for (int i = 0; i < GROUPS * W; i++)
            sum += counts(i) ? row[i] : 0;
        const float mean = Statistic::CENTRED ? sum_across_lanes<3>(sum) / LENGTH : 0;
#pragma unroll
        for (int i = 0; i < GROUPS * W; i++) {
            row[i] -= mean;
            squares += counts(i) ? row[i] * row[i] : 0;
        }
        return Statistic::finish({LENGTH, mean, sum_across_lanes<3>(squares)}, epsilon).scale;
    }

    INLINE void finish(const epilogue_arguments &e, const run_arguments *r, const Row *rows, const bool *inside,
                       WarpPlace at) {
        after::Columns<W> columns[GROUPS];
        after::Row own_rows[ROWS];
        float factors[ROWS];
        columns[0] = after::epilogue_columns<W>(r->after, at.column);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            own_rows[row] = after::epilogue_row(r->after, 0, 0, row_number(e, *r, rows[row]));
            factors[row] = centre(values[row], r->epsilon);
        }
#pragma unroll
        for (int group = 0; group * GROUP < given::NORM_COLUMNS; group++) {
            const int column = at.column + group * GROUP;
            if (group + 1 < GROUPS)
                columns[group + 1] = after::epilogue_columns<W>(r->after, column + GROUP);
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                float x[W];
#pragma unroll
                for (int i = 0; i < W; i++)
                    x[i] = values[row][group * W + i] * factors[row];
                after::Results<W> made =
                    after::epilogue_compute<W>(r->after, own_rows[row], columns[group],
                                               after::epilogue_load<W>(r->after, own_rows[row], column), x, x);
#pragma unroll
                for (int i = 0; i < W; i++)
                    made.values[i] = counts(group * W + i) ? made.values[i] : 0;
                store_columns<after::Access0, W>(r->after.accesses[0], own_rows[row].at0, column,
                                                 inside[row] ? given::NORM_COLUMNS : 0, made.values);
            }
        }
    }
};
#else
template <int W, int ROWS, int GROUPS>
struct Follower {
    INLINE void take(int, int, bool, const Results<W> &) {}
    INLINE void finish(const epilogue_arguments &, const run_arguments *, const Row *, const bool *, WarpPlace) {}
};
#endif
