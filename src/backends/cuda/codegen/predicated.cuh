// Global loads and stores under a predicate. Written as branches, they would draw the arithmetic round them into the
// branch too, a few elements at a time. A Piece is aligned to its size, or to 16 bytes if it is larger.
#pragma once

#include "codegen/common.cuh"

#define IF_OPERAND(number, instruction) "{.reg .pred p; setp.ne.b32 p, %" #number ", 0; @p " instruction ";}"

// Gives zeros if it does not load.
template <typename Piece>
INLINE Piece load_if(bool loads, const Piece *from) {
    uint32_t words[(sizeof(Piece) + 3) / 4] = {};
    if constexpr (sizeof(Piece) >= 16) {
#pragma unroll
        for (int i = 0; i < sizeof(Piece) / 4; i += 4)
            asm volatile(IF_OPERAND(4, "ld.global.v4.b32 {%0, %1, %2, %3}, [%5]")
                         : "+r"(words[i]), "+r"(words[i + 1]), "+r"(words[i + 2]), "+r"(words[i + 3])
                         : "r"((int)loads), "l"((const uint32_t *)from + i));
    } else if constexpr (sizeof(Piece) == 8) {
        asm volatile(IF_OPERAND(2, "ld.global.v2.b32 {%0, %1}, [%3]")
                     : "+r"(words[0]), "+r"(words[1])
                     : "r"((int)loads), "l"(from));
    } else if constexpr (sizeof(Piece) == 4) {
        asm volatile(IF_OPERAND(1, "ld.global.b32 %0, [%2]") : "+r"(words[0]) : "r"((int)loads), "l"(from));
    } else if constexpr (sizeof(Piece) == 2) {
        asm volatile(IF_OPERAND(1, "ld.global.u16 %0, [%2]") : "+r"(words[0]) : "r"((int)loads), "l"(from));
    } else {
        asm volatile(IF_OPERAND(1, "ld.global.u8 %0, [%2]") : "+r"(words[0]) : "r"((int)loads), "l"(from));
    }
    Piece piece;
    memcpy(&piece, words, sizeof piece);
    return piece;
}

template <typename Piece>
INLINE void store_if(bool stores, Piece *to, const Piece &piece) {
    uint32_t words[(sizeof(Piece) + 3) / 4] = {};
    memcpy(words, &piece, sizeof piece);
    if constexpr (sizeof(Piece) >= 16) {
#pragma unroll
        for (int i = 0; i < sizeof(Piece) / 4; i += 4)
            asm volatile(IF_OPERAND(0, "st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"((int)stores),
                         "l"((uint32_t *)to + i), "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]),
                         "r"(words[i + 3]));
    } else if constexpr (sizeof(Piece) == 8) {
        asm volatile(IF_OPERAND(0, "st.global.v2.b32 [%1], {%2, %3}")::"r"((int)stores), "l"(to), "r"(words[0]),
                     "r"(words[1]));
    } else if constexpr (sizeof(Piece) == 4) {
        asm volatile(IF_OPERAND(0, "st.global.b32 [%1], %2")::"r"((int)stores), "l"(to), "r"(words[0]));
    } else if constexpr (sizeof(Piece) == 2) {
        asm volatile(IF_OPERAND(0, "st.global.b16 [%1], %2")::"r"((int)stores), "l"(to), "r"(words[0]));
    } else {
        asm volatile(IF_OPERAND(0, "st.global.b8 [%1], %2")::"r"((int)stores), "l"(to), "r"(words[0]));
    }
}

// The same for two or four words of shared memory.
template <int WORDS>
INLINE Pack<uint32_t, WORDS> shared_load_if(bool loads, uint32_t address) {
    Pack<uint32_t, WORDS> got = {};
    uint32_t *words = got.items;
    if constexpr (WORDS == 4)
        asm volatile(IF_OPERAND(4, "ld.shared.v4.b32 {%0, %1, %2, %3}, [%5]")
                     : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                     : "r"((int)loads), "r"(address)
                     : "memory");
    else
        asm volatile(IF_OPERAND(2, "ld.shared.v2.b32 {%0, %1}, [%3]")
                     : "+r"(words[0]), "+r"(words[1])
                     : "r"((int)loads), "r"(address)
                     : "memory");
    return got;
}

template <int WORDS>
INLINE void shared_store_if(bool stores, uint32_t address, const Pack<uint32_t, WORDS> &piece) {
    const uint32_t *words = piece.items;
    if constexpr (WORDS == 4)
        asm volatile(IF_OPERAND(0, "st.shared.v4.b32 [%1], {%2, %3, %4, %5}")::"r"((int)stores), "r"(address),
                     "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                     : "memory");
    else
        asm volatile(IF_OPERAND(0, "st.shared.v2.b32 [%1], {%2, %3}")::"r"((int)stores), "r"(address), "r"(words[0]),
                     "r"(words[1])
                     : "memory");
}
