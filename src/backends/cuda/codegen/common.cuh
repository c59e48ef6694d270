// What every kernel needs: fixed-width types, 16-bit floats, vector access and launch ordering. No toolkit header is
// included, because NVRTC may be all of CUDA that the machine has.
//
// The macro ARCHITECTURE, such as 86, is the target's. Kernels test it and never __CUDA_ARCH__, so that a GPU that acts
// as another keeps to that card's instructions.
#pragma once

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define INLINE __device__ __forceinline__

// A move that the compiler cannot see through; threadIdx.z is zero.
INLINE float opaque_copy(float value) {
    return __uint_as_float(__byte_perm(__float_as_uint(value), 0, 0x3210 + threadIdx.z));
}

INLINE int32_t opaque_copy(int32_t value) {
    return __byte_perm(value, 0, 0x3210 + threadIdx.z);
}

// A single value is rounded from a copy. The assembler of CUDA 13.0 joins two such conversions into one, placed where
// their operands were made; for a matrix instruction's accumulators that can be before the wait for them.
struct f16 {
    uint16_t bits;
    f16() = default;
    INLINE explicit f16(float value) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(opaque_copy(value)));
    }
    INLINE operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    static INLINE uint32_t pack(float low, float high) {
        uint32_t pair;
#if ARCHITECTURE >= 80
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
        asm("{.reg .b16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h};}"
            : "=r"(pair)
            : "f"(high), "f"(low));
#endif
        return pair;
    }
};

struct bf16 {
    uint16_t bits;
    bf16() = default;
    INLINE explicit bf16(float value) {
#if ARCHITECTURE >= 80
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(opaque_copy(value)));
#else
        const uint32_t whole = __float_as_uint(value); // to the nearest, and ties to even
        bits = value != value ? 0x7fff : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
#endif
    }
    INLINE operator float() const {
        return __uint_as_float((uint32_t)bits << 16);
    }
    static INLINE uint32_t pack(float low, float high) {
#if ARCHITECTURE >= 80
        uint32_t pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
#else
        return bf16(low).bits | (uint32_t)bf16(high).bits << 16;
#endif
    }
};

template <typename A, typename B>
constexpr bool same_type = false;
template <typename A>
constexpr bool same_type<A, A> = true;

#include "codegen/small_types.cuh"

// N neighbouring elements that move in as few accesses as their size allows. N is a power of two.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T items[N];
};

template <int N, typename T>
INLINE Pack<T, N> load_pack(const T *from) {
    return *reinterpret_cast<const Pack<T, N> *>(from);
}

// Converts N values to T and stores them together.
template <int N, typename T, typename V>
INLINE void store_pack(T *to, const V *values) {
    if constexpr ((same_type<T, f16> || same_type<T, bf16>)&&N > 1) {
        Pack<uint32_t, N / 2> pairs;
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            pairs.items[i] = T::pack(values[2 * i], values[2 * i + 1]);
        *reinterpret_cast<Pack<uint32_t, N / 2> *>(to) = pairs;
    } else {
        Pack<T, N> pack;
#pragma unroll
        for (int i = 0; i < N; i++)
            pack.items[i] = T(values[i]);
        *reinterpret_cast<Pack<T, N> *>(to) = pack;
    }
}

// Whether the value is NaN or infinite once it is rounded to T.
template <typename T, typename V>
INLINE bool is_nonfinite_as(V value) {
    if constexpr (same_type<T, double>)
        return !(fabs(value) <= 0x1.fffffffffffffp1023);
    else
        return !(fabsf(value) <= (same_type<T, f16>    ? 0x1.ffdffep15f
                                  : same_type<T, bf16> ? 0x1.fefffep127f
                                                       : 0x1.fffffep127f));
}

// A slot holds the address of a flag in host memory. Raising the flag empties the slot, so that an output full of NaN
// does not cross the bus for each of its elements.
INLINE void raise_if(bool raises, void *slot) {
    if (__builtin_expect(raises, 0))
        if (int *flag = *(int *volatile *)slot) {
            *(int *volatile *)slot = nullptr;
            *flag = 1;
        }
}

// Programmatic dependent launch (PDL): a kernel may start while the one before it runs.
// This waits until the kernels before this one have finished and their writes are visible.
INLINE void pdl_wait() {
#if ARCHITECTURE >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, and run as far as its pdl_wait, once every block of this one has called this or ended.
INLINE void pdl_launch_dependents() {
#if ARCHITECTURE >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
