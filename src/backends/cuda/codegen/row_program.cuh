// What the text of row_program.c builds on. For each step of a kernel, that text has a struct like NoProgram. It also
// has the struct Source, with the type T and the COLUMNS of the first step's rows, and `offset(arguments, row)`.
#pragma once

#include "codegen/common.cuh"
#include "codegen/epilogue.cuh"
#include "codegen/row_program_arguments.h"

constexpr int ROW_OF_ZEROS = -1; // as an offset

// What a program reads at one point. `value` is the product or the normalised element, and `kept` an earlier result.
struct ProgramInputs {
    float value, gate, kept, vectors[ROW_VECTORS], loads[ROW_LOADS];
};

struct NoProgram {
    // A kernel may start its sums from the vectors BIAS and GATE_BIAS, and then gives the program ADDS_NOTHING for
    // them.
    static constexpr int COLUMNS = 0, LOOPS = 1, VECTORS = 0, LOADS = 0, BIAS = -1, GATE_BIAS = -1;
    static constexpr bool PRESENT = false, GATED = false, CENTRED = false, KEEPS = false, STORES = false,
                          WATCHES = false;
    using Stored = f16;
    using Load0 = f16;
    using Load1 = f16;
    static INLINE float vector(const row_program_arguments &, int which, int column) {
        return 0;
    }
    static INLINE float apply(const float *literals, const ProgramInputs &in) {
        return in.value;
    }
};

constexpr float ADDS_NOTHING = -0.0f; // The compiler drops the addition.

template <typename T>
INLINE float vector_element(const row_vector &of, int column) {
    return reinterpret_cast<const T *>(of.address)[column * of.stride];
}

// A row's index in each loop.
template <int LOOPS>
struct RowIndex {
    uint32_t along[LOOPS];

    INLINE RowIndex(const fast_divmod *loops, uint32_t row) {
#pragma unroll
        for (int i = LOOPS - 1; i > 0; i--)
            along[i] = take_remainder(row, loops[i]);
        along[0] = row;
    }
    INLINE int offset(const row_affine &form) const {
        uint32_t sum = form.offset;
#pragma unroll
        for (int i = 0; i < LOOPS; i++)
            sum += along[i] * form.strides[i];
        return sum;
    }
    INLINE bool inside(const row_affine &form) const {
        return (uint32_t)offset(form) < form.extent;
    }
};

// Shared memory by its own addresses, 16 bytes at a time. These stay where they are written, and so in their loops.
INLINE Pack<uint32_t, 4> shared_load_words(uint32_t address) {
    Pack<uint32_t, 4> got;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(got.items[0]), "=r"(got.items[1]), "=r"(got.items[2]), "=r"(got.items[3])
                 : "r"(address)
                 : "memory");
    return got;
}

INLINE void shared_store_words(uint32_t address, const uint32_t *words) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3])
                 : "memory");
}

// Eight neighbouring columns, as they are stored.
template <typename T>
struct Eight {
    using Words = Pack<uint32_t, 2 * sizeof(T)>;
    Words words;

    static INLINE Eight of(const float *values) {
        Eight made;
#pragma unroll
        for (int i = 0; i < 2 * sizeof(T); i++)
            if constexpr (sizeof(T) == 2)
                made.words.items[i] = T::pack(values[2 * i], values[2 * i + 1]);
            else
                made.words.items[i] = __float_as_uint(values[i]);
        return made;
    }
    // Gives zeros if it does not load.
    static INLINE Eight load(bool loads, uint64_t address, int offset) {
        return {load_if(loads, reinterpret_cast<const Words *>(reinterpret_cast<const T *>(address) + offset))};
    }
    // In shared memory, its pieces of 16 bytes lie `pitch` apart.
    static INLINE Eight load_shared(uint32_t address, uint32_t pitch) {
        Eight made;
#pragma unroll
        for (int piece = 0; piece < sizeof(T) / 2; piece++) {
            const Pack<uint32_t, 4> four = shared_load_words(address + piece * pitch);
#pragma unroll
            for (int i = 0; i < 4; i++)
                made.words.items[4 * piece + i] = four.items[i];
        }
        return made;
    }
    INLINE void store_shared(uint32_t address, uint32_t pitch) const {
#pragma unroll
        for (int piece = 0; piece < sizeof(T) / 2; piece++)
            shared_store_words(address + piece * pitch, words.items + 4 * piece);
    }
    INLINE float operator[](int i) const {
        if constexpr (sizeof(T) == 2)
            return half_of_pair<T>(words.items[i / 2], i % 2);
        else
            return __uint_as_float(words.items[i]);
    }
};

// Stores a program's results, and raises the output's flag if it has one and they are not finite.
template <typename Program>
INLINE void store_results(bool stores, const row_program_arguments &p, int offset,
                          const Eight<typename Program::Stored> &results) {
    using T = typename Program::Stored;
    store_if(stores, reinterpret_cast<typename Eight<T>::Words *>(reinterpret_cast<T *>(p.store.address) + offset),
             results.words);
    if constexpr (Program::WATCHES) {
        bool found = false;
#pragma unroll
        for (int i = 0; i < 8; i++)
            found |= is_nonfinite_as<float>(results[i]);
        raise_if(stores && found, (void *)p.watch_slot);
    }
}

// Normalises a row of which each of LANES neighbouring threads has COUNT values. Those that `counts` denies are not of
// the row, and come out as zeros.
template <typename Norm, int LANES, int COUNT, typename Counts>
INLINE void normalise_row(float (&values)[COUNT], float epsilon, Counts counts) {
    const auto mean_of = [&](auto term) {
        float sums[2] = {ADDS_NOTHING, ADDS_NOTHING};
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sums[COUNT > 8 ? i % 2 : 0] += term(values[i]);
        float sum = sums[0] + sums[1];
#pragma unroll
        for (int lane = 1; lane < LANES; lane *= 2)
            sum += __shfl_xor_sync(~0u, sum, lane);
        return sum * (1.0f / Norm::COLUMNS);
    };
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        values[i] = counts(i) ? values[i] : 0;
    if constexpr (Norm::CENTRED) {
        const float mean = mean_of([](float value) { return value; });
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            values[i] = counts(i) ? values[i] - mean : 0;
    }
    const float scale = rsqrtf(mean_of([](float value) { return value * value; }) + epsilon);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        values[i] *= scale;
}

// A program's vectors in shared memory, as floats, each filled out to PITCH columns with its last.
template <typename Program, int PITCH>
struct SharedVectors {
    static constexpr int BYTES = Program::VECTORS * PITCH * 4;
    uint32_t address;

    // Each vector is one warp's work, so that all wait for memory at once. `first` counts the vectors before these.
    INLINE void fill(const row_program_arguments &p, int warps, int first = 0) const {
        constexpr int ROUNDS = (PITCH + 127) / 128;
        const int own = threadIdx.x % 32 * 4;
#pragma unroll
        for (int which = 0; which < Program::VECTORS; which++) {
            if (threadIdx.x / 32 != (first + which) % warps)
                continue;
            uint32_t words[4 * ROUNDS + 1];
#pragma unroll
            for (int i = 0; i < 4 * ROUNDS; i++)
                words[i] =
                    __float_as_uint(Program::vector(p, which, min(i / 4 * 128 + own + i % 4, Program::COLUMNS - 1)));
#pragma unroll
            for (int i = 0; i < ROUNDS; i++)
                if (128 * i + own < PITCH)
                    shared_store_words(address + 4 * (which * PITCH + 128 * i + own), words + 4 * i);
        }
    }
    INLINE void load(int column, ProgramInputs (&in)[8]) const {
#pragma unroll
        for (int which = 0; which < Program::VECTORS; which++)
#pragma unroll
            for (int first = 0; first < 8; first += 4) {
                const Pack<uint32_t, 4> four = shared_load_words(address + 4 * (which * PITCH + column + first));
#pragma unroll
                for (int i = 0; i < 4; i++)
                    in[first + i].vectors[which] = __uint_as_float(four.items[i]);
            }
    }
};

// The tensor cores give a thread two neighbouring columns in each eight. Weights are ordered so that its eight of each
// 32 are neighbours: this is the column that must stand at a place. It is its own inverse.
INLINE int column_at_place(int place) {
    return (place & ~30) | (place & 6) << 2 | (place & 24) >> 2;
}
