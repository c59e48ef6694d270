// What the text of generator.c and functor.c builds on.
#pragma once

#include "codegen/math.cuh"

using given::Index, given::LOOPS, given::VECTOR_LOOP, given::POINTERS, given::NUMBERS;
constexpr bool APPROXIMATE = given::APPROXIMATE;
static_assert(VECTOR_LOOP < LOOPS && 8 * (POINTERS + NUMBERS) <= 4096, "a kernel's arguments have at most 4 KB");

struct Arguments {
    char *pointers[POINTERS];
    int64_t numbers[NUMBERS];
};

// An index for each loop.
struct Point {
    Index i[LOOPS];
    INLINE Point lane(int l) const {
        Point moved = *this;
        moved.i[VECTOR_LOOP] += l >> given::IN_PAIRS;
        moved.i[VECTOR_LOOP + given::IN_PAIRS] += l & given::IN_PAIRS;
        return moved;
    }
};

// Defined by a kernel whose program has accesses IN_TEAM_MEMORY.
INLINE char *team_memory(const Arguments &a);

// For a functor that does not use the row primitive.
#define NO_ROW ((const float *)nullptr)

template <typename T>
INLINE T from_bits(int64_t bits) {
    if constexpr (same_type<T, float>)
        return __int_as_float((int)bits);
    else if constexpr (same_type<T, double>)
        return __longlong_as_double(bits);
    else
        return (T)bits;
}

// Returns item % size and leaves item / size, given the size, its multiplier and its shift.
INLINE Index take_digit(Index &item, const int64_t *divisor) {
    Index whole = item;
    if constexpr (sizeof(Index) == 4)
        item = (__umulhi(whole, (uint32_t)divisor[1]) + (uint32_t)whole) >> (int)divisor[2];
    else
        item = (__umul64hi(whole, divisor[1]) + (uint64_t)whole) >> (int)divisor[2];
    return whole - item * (Index)divisor[0];
}

INLINE bool inside(Index at, int64_t extent) {
    return sizeof(Index) == 4 ? (uint32_t)at < (uint32_t)extent : (uint64_t)at < (uint64_t)extent;
}

// An address, and whether it may be read.
template <typename T>
struct Source {
    const T *address;
    bool valid;
};

template <typename T>
INLINE Source<T> guarded(const T *address, bool guard) {
    return {address, guard};
}

// `axis` holds the extent and the stride of the axis that `index` moves along.
template <typename T>
INLINE Source<T> indexed(const T *address, bool guard, int64_t index, const int64_t *axis, void *fault) {
    index += index < 0 ? axis[0] : 0;
    bool in_range = (uint64_t)index < (uint64_t)axis[0];
    if (guard && !in_range)
        *(int *)fault = 1;
    return {address + index * axis[1], guard && in_range};
}

// N elements that are read one at a time.
template <typename T, int N>
struct Loose {
    T items[N];
    INLINE void read(int l, Source<T> from) {
        items[l] = T{};
        if (from.valid)
            items[l] = *from.address;
    }
    INLINE T operator[](int l) const {
        return items[l];
    }
};

// N neighbouring elements that are read together. 16-bit floats stay two to a register until they are used.
template <typename T, int N, bool PAIRED = same_type<T, f16> || same_type<T, bf16>>
struct Vector {
    Pack<T, N> pack;
    INLINE void read(int, Source<T> from) {
        pack = {};
        if (from.valid)
            pack = load_pack<N>(from.address);
    }
    INLINE T operator[](int l) const {
        return pack.items[l];
    }
};

template <typename T, int N>
struct Vector<T, N, true> {
    Vector<uint32_t, N / 2> pairs;
    INLINE void read(int, Source<T> from) {
        pairs.read(0, {(const uint32_t *)from.address, from.valid});
    }
    INLINE float operator[](int l) const {
        uint32_t pair = pairs[l / 2];
        if constexpr (same_type<T, bf16>)
            return __uint_as_float(l % 2 ? pair & 0xffff0000u : pair << 16);
        T low, high;
        asm("mov.b32 {%0, %1}, %2;" : "=h"(low.bits), "=h"(high.bits) : "r"(pair));
        return l % 2 ? high : low;
    }
};

// Lanes in pairs, whose elements are read together. Each pair lies STEP on from the one before. Its first lane takes
// element FIRST of those, and its second the one SECOND_ON further. A lane whose bit is not in PARITIES gives zero.
template <typename T, int LANES, int STEP, int FIRST, int SECOND_ON, int PARITIES>
struct Pairs {
    Vector<T, LANES / 2 * STEP> vector;
    INLINE void read(int, Source<T> from) {
        vector.read(0, {from.address - FIRST, from.valid});
    }
    INLINE auto operator[](int l) const {
        return PARITIES >> l % 2 & 1 ? vector[l / 2 * STEP + FIRST + l % 2 * SECOND_ON] : decltype(vector[0]){};
    }
};

// Raises the flag behind `slot` if any of N values is NaN or infinite as a T.
template <typename T, int N, typename V>
INLINE void watch(const V *values, void *slot) {
    bool found = false;
#pragma unroll
    for (int l = 0; l < N; l++)
        found |= is_nonfinite_as<T>(values[l]);
    raise_if(found, slot);
}

// A whole functor at one point, for where nothing is gained by loading early.
template <typename Stage, typename R>
INLINE void compute(const Arguments &a, const Point &p, const R *row, typename Stage::Value *out) {
    typename Stage::Held held;
    typename Stage::Fetched fetched;
    Stage::hold(a, p, held);
    Stage::fetch(a, p, fetched);
    Stage::evaluate(a, p, held, fetched, row, out);
}
