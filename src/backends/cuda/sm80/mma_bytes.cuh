// mma.sync on 8-bit operands: integers from sm_75 on, and FP8 from sm_89.
#pragma once

#include "codegen/common.cuh"

#define MMA_BYTES(types, constraint)                                                                                   \
    asm("mma.sync.aligned.m16n8k32.row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
        : constraint(acc[0]), constraint(acc[1]), constraint(acc[2]), constraint(acc[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Turing's instruction is half as deep and half as high.
#if ARCHITECTURE >= 80
#define MMA_INTEGERS(types) MMA_BYTES("s32." types ".s32", "+r")
#else
#define MMA_INTEGERS(types)                                                                                            \
    _Pragma("unroll") for (int i = 0; i < 4; i++) asm("mma.sync.aligned.m8n8k16.row.col.s32." types                    \
                                                      ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(acc[i % 2 * 2]),   \
                                                      "+r"(acc[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]))
#endif

// Adds a 16x32 by 32x8 product. Its fragments hold the same bytes as those of a 16-bit one.
template <typename A, typename B, typename Sum>
INLINE void mma_bytes(Sum *acc, const uint32_t *a, const uint32_t *b) {
    if constexpr (same_type<A, e4m3>) {
        MMA_BYTES("f32.e4m3.e4m3.f32", "+f");
    } else if constexpr (same_type<A, int8_t> && same_type<B, int8_t>) {
        MMA_INTEGERS("s8.s8");
    } else if constexpr (same_type<A, int8_t>) {
        MMA_INTEGERS("s8.u8");
    } else if constexpr (same_type<B, int8_t>) {
        MMA_INTEGERS("u8.s8");
    } else {
        MMA_INTEGERS("u8.u8");
    }
}
