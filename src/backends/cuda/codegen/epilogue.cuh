// Memory access for a product's generated epilogue (epilogue.c), which defines, for W neighbouring columns:
//
//   Row epilogue_row(arguments, i0, i1, i2)       addresses for one row, and perhaps its scale
//   Columns<W> epilogue_columns<W>(arguments, column)            what is the same for every row, such as a bias
//   Loaded<W> epilogue_load<W>(arguments, row, column)           the rest, such as a residual
//   void epilogue_bias<W>(arguments, column, product, gate)      what the accumulators start from, if STARTS_FROM_BIAS
//   void epilogue_prefetch(arguments, row, column)               asks for the latter in L2
//   Results<W> epilogue_compute<W>(arguments, row, columns, loaded, product, gate)      with its `values` unrounded
//   Results<W> epilogue_store<W>(arguments, row, inside, column, columns, loaded, product, gate)      and stores them
//
// Where a value is stored beside its codes, `Results::unquantised()` gives it, and Unquantised is its type in memory.
//
// The functions are apart so that a kernel can issue loads long before it needs them. Columns past the last are
// skipped.
#pragma once

#include "codegen/common.cuh"
#include "codegen/epilogue_arguments.h"
#include "codegen/math.cuh"
#include "codegen/predicated.cuh"

#define MINUS_INFINITY __uint_as_float(0xff800000u)

// Returns the remainder, and leaves the quotient.
INLINE uint32_t take_remainder(uint32_t &number, const fast_divmod &by) {
    uint32_t whole = number;
    number = (__umulhi(whole, by.multiplier) + whole) >> by.shift;
    return whole - number * by.size;
}

template <bool FIRST, typename A, typename B>
struct Either {
    using Type = A;
};
template <typename A, typename B>
struct Either<false, A, B> {
    using Type = B;
};

template <typename T>
INLINE float half_of_pair(uint32_t pair, bool high) {
    if constexpr (same_type<T, bf16>)
        return __uint_as_float(high ? pair & 0xffff0000u : pair << 16);
    T value;
    value.bits = (uint16_t)(high ? pair >> 16 : pair);
    return value;
}

// An Access has the element type T, `offset(access, column)`, and VECTOR: how many columns lie together and aligned,
// or 0 if all columns are one element. 16-bit values stay in pairs until they are used, which halves the registers.
template <typename Access, int W>
struct Fetched {
    using T = typename Access::T;
    static constexpr int V = Access::VECTOR == 0 ? 1 : Access::VECTOR < W ? Access::VECTOR : W;
    static constexpr int PIECES = Access::VECTOR == 0 ? 1 : W / V;
    static constexpr bool PAIRED = sizeof(T) == 2 && V > 1;
    using Piece = typename Either<PAIRED, Pack<uint32_t, (V + 1) / 2>, Pack<T, V>>::Type;
    Piece pieces[PIECES];

    INLINE void fetch(const epilogue_access &access, const T *row, int column, int columns) {
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            pieces[i] = load_if(Access::VECTOR == 0 || column + i * V < columns,
                                reinterpret_cast<const Piece *>(row + Access::offset(access, column + i * V)));
    }

    INLINE auto operator[](int i) const {
        const Piece &piece = pieces[PIECES == 1 ? 0 : i / V];
        if constexpr (PAIRED) {
            return half_of_pair<T>(piece.items[i % V / 2], i % 2);
        } else if constexpr (sizeof(T) == 1) {
            return piece.items[i % V];
        } else {
            return (float)piece.items[i % V];
        }
    }
};

template <typename Access, int W>
INLINE void saturate_columns(const epilogue_access &access, typename Access::T *row, int column, int columns,
                             const float *values) {
    constexpr int V = Fetched<Access, W>::V;
#pragma unroll
    for (int i = 0; i < W; i += V) {
        auto piece = saturate_pack<typename Access::T, V>(values + i);
        store_if(column + i < columns, reinterpret_cast<decltype(piece) *>(row + Access::offset(access, column + i)),
                 piece);
    }
}

template <typename Access, int W, typename Value>
INLINE void store_columns(const epilogue_access &access, typename Access::T *row, int column, int columns,
                          const Value *values) {
    using Piece = typename Fetched<Access, W>::Piece;
    constexpr int V = Fetched<Access, W>::V;
#pragma unroll
    for (int i = 0; i < W; i += V) {
        Piece piece;
#pragma unroll
        for (int k = 0; k < sizeof piece.items / sizeof *piece.items; k++)
            if constexpr (Fetched<Access, W>::PAIRED)
                piece.items[k] = Access::T::pack(values[i + 2 * k], values[i + 2 * k + 1]);
            else
                piece.items[k] = typename Access::T(values[i + k]);
        store_if(column + i < columns, reinterpret_cast<Piece *>(row + Access::offset(access, column + i)), piece);
    }
}

// Raises the output's flag if a value that store_columns writes is NaN or infinite.
template <typename Access, int W>
INLINE void watch_columns(const epilogue_arguments &e, int column, int columns, const float *values) {
    bool found = false;
#pragma unroll
    for (int i = 0; i < W; i++)
        found |= column + i < columns && is_nonfinite_as<typename Access::T>(values[i]);
    raise_if(found, (void *)e.watch_slot);
}

template <typename Access, int W>
INLINE void fetch_values(const epilogue_access &access, int column, int columns, float *values) {
    Fetched<Access, W> got;
    got.fetch(access, reinterpret_cast<const typename Access::T *>(access.address), column, columns);
#pragma unroll
    for (int i = 0; i < W; i++)
        values[i] = got[i];
}

INLINE void prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A matrix instruction gives a thread two columns in every eight, for a row and the one eight below (`half`). This
// takes W of one row's, starting at `first_eight`. They are neighbours if the kernel has permuted its weights to suit.
template <int W, typename Accumulator>
INLINE void take_columns(const Accumulator *acc, int first_eight, int half, float *values) {
#pragma unroll
    for (int i = 0; i < W; i++)
        values[i] = acc[4 * (first_eight + i / 2) + 2 * half + i % 2];
}

template <int W, typename Accumulator>
INLINE void put_columns(Accumulator *acc, int first_eight, int half, const float *values) {
#pragma unroll
    for (int i = 0; i < W; i++)
        acc[4 * (first_eight + i / 2) + 2 * half + i % 2] = values[i];
}

// Four threads share a row. From two columns in each of four eights, each gets one whole eight.
INLINE void gather_eight(float *values) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        bool upper = threadIdx.x & bit;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (i / 2 & bit)
                continue;
            float got = __shfl_xor_sync(~0u, upper ? values[i] : values[i + 2 * bit], bit);
            values[i] = upper ? got : values[i];
            values[i + 2 * bit] = upper ? values[i + 2 * bit] : got;
        }
    }
}

// Stores of two columns fill only half a sector. Here neighbouring threads swap, so that each has four neighbouring
// columns of two eights, starting at four_columns_offset.
INLINE void take_four_columns(const float *acc, int half, float (&values)[4]) {
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const float first = acc[2 * half + i], second = acc[4 + 2 * half + i];
        const float received = __shfl_xor_sync(~0u, odd ? first : second, 1);
        values[i] = odd ? received : first;
        values[2 + i] = odd ? second : received;
    }
}

INLINE int four_columns_offset() {
    return (threadIdx.x & 1) * 8 + (threadIdx.x & 2) * 2;
}
