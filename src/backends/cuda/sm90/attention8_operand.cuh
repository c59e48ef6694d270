// How both of 8-bit attention's kernels read a 16-bit operand, and turn its rows into int8.
#pragma once

#include "sm90/attention8_arguments.h"

using given::Element, given::HEAD, given::VALUE;
static_assert((HEAD == 64 || HEAD == 128) && (VALUE == 64 || VALUE == 128), "the widths that wgmma's swizzles serve");

constexpr int TILE = ATTENTION8_TILE;
constexpr int KEY_SCALES_AT = TILE * (HEAD + VALUE + ATTENTION8_ONES),
              KEY_TILE_BYTES = KEY_SCALES_AT + ATTENTION8_KEY_SCALE_BYTES;

struct Eight {
    Pack<uint32_t, 4> pairs;
    INLINE float operator[](int i) const {
        return half_of_pair<Element>(pairs.items[i / 2], i % 2);
    }
};

// One head of an operand, and the tile of it that a block works on.
struct Head {
    const attention8_operand &of;
    const Element *start;
    int first_row;

    INLINE Head(const attention8_operand &operand, uint32_t tile) : of(operand) {
        first_row = take_remainder(tile, of.tiles) * TILE;
        const int head = take_remainder(tile, of.heads);
        start = (const Element *)of.address + tile * of.batch_stride + head * of.head_stride;
    }
    // Zeros outside it. Loads that differ only in a constant `further`, in eights, share their address's registers.
    INLINE Eight load(int row, int channel, int further = 0) const {
        return {load_if(row < of.rows && channel < of.width - 8 * further,
                        (const Pack<uint32_t, 4> *)(start + row * of.row_stride + channel) + further)};
    }
};

// Magnitudes are compared by their bits, which puts NaN above everything.
INLINE uint32_t larger_magnitude(uint32_t bits, float value) {
    return max(bits, __float_as_uint(value) & 0x7fffffffu);
}

template <int TEAM>
INLINE uint32_t largest_in_team(uint32_t bits) {
#pragma unroll
    for (int distance = TEAM / 2; distance; distance /= 2)
        bits = max(bits, __shfl_xor_sync(~0u, bits, distance));
    return bits;
}

// A division that is correctly rounded for normal numbers. The usual one calls a function, which takes registers.
INLINE float divide(float a, float b, float near_reciprocal) {
    const float quotient = a * near_reciprocal;
    return fmaf(fmaf(-b, quotient, a), near_reciprocal, quotient);
}

INLINE float scale_for(uint32_t magnitude_bits, float highest) {
    return divide(__uint_as_float(max(magnitude_bits, __float_as_uint(MAGNITUDE_MIN))), highest, 1 / highest);
}

// Eight channels of a query or a key. The scale is from the largest of them all, so none needs saturating.
template <typename Values>
INLINE void store_row_piece(char *tile, int row, int channel, const Values &values, float scale) {
    const int swizzle = HEAD == 128 ? row % 8 : row / 2 % 4;
    const float reciprocal = divide(1, scale, fast_reciprocal(scale));
    auto code = [&](int i) { return __float_as_uint(__fmul_rn(values[i], reciprocal) + ROUNDING_SHIFT); };
    auto pair = [&](int i) { return __byte_perm(code(i), code(i + 1), 0x40); };
    *(Pack<uint32_t, 2> *)(tile + row * HEAD + (channel ^ swizzle * 16)) = {__byte_perm(pair(0), pair(2), 0x5410),
                                                                            __byte_perm(pair(4), pair(6), 0x5410)};
}
