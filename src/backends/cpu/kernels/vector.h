/* One vector of floats at the level being compiled. Only this file knows instruction sets. */
#pragma once

#include <math.h>

#include "backends/cpu/kernels.h"
#include "base/arith.h"

#if defined(LEVEL_AVX512)
#include <immintrin.h>
#define LEVEL_NAME "avx512"
#define AT_LEVEL(name) cpu_##name##_avx512
#define LANES 16
#define PANEL_VECTORS 4
#define ACCUMULATORS 24
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(LEVEL_AVX2)
#include <immintrin.h>
#define LEVEL_NAME "avx2"
#define AT_LEVEL(name) cpu_##name##_avx2
#define LANES 8
#define PANEL_VECTORS 2
#define ACCUMULATORS 12
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LEVEL_NAME "portable"
#define AT_LEVEL(name) cpu_##name##_portable
#define LANES 4
#define PANEL_VECTORS 2
#define ACCUMULATORS 12
#define LANE_NUMBERS 0, 1, 2, 3
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif

#define CPU_KERNEL_DECLARATION(result, name, parameters) result AT_LEVEL(name) parameters; /* NOLINT: as it says */
CPU_KERNEL_TABLE(CPU_KERNEL_DECLARATION)

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
/* Plain "unroll" acts before inlining, when the count is not yet known, and accumulators then stay in memory. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define SHUFFLE(a, b, order) __builtin_shuffle(a, b, (integers){order})
#endif

/* How far a kernel that streams through memory asks for it early, in elements: into the next tile. */
enum { AHEAD = 2048 };

typedef float vector __attribute__((vector_size(LANES * 4)));
/* Also what a comparison gives: all ones where it holds. */
typedef int32_t integers __attribute__((vector_size(LANES * 4)));
typedef uint32_t words __attribute__((vector_size(LANES * 4)));
typedef int16_t shorts __attribute__((vector_size(LANES * 4)));
typedef float unaligned_vector __attribute__((vector_size(LANES * 4), aligned(1), may_alias));

INLINE vector splat(float value) {
    return value - (vector){0};
}

INLINE vector load(const float *from) {
    return *(const unaligned_vector *)from;
}

INLINE void store(float *to, vector value) {
    *(unaligned_vector *)to = value;
}

INLINE integers first_lanes(int64_t count) {
    return (integers){LANE_NUMBERS} < (int32_t)count;
}

INLINE vector choose(integers mask, vector yes, vector no) {
    return (vector)((mask & (integers)yes) | (~mask & (integers)no));
}

INLINE integers is_nan(vector x) {
    return x != x; /* NOLINT: true of NaN alone */
}

INLINE vector absolute(vector x) {
    return (vector)((integers)x & INT32_MAX);
}

/* For a magnitude that is not negative. */
INLINE vector with_sign(vector magnitude, vector of) {
    return (vector)((integers)magnitude | ((integers)of & INT32_MIN));
}

/* What each level defines:
 *   load_where            touches no memory where the mask is clear, and gives zero there
 *   load_part, store_part touch only the first `count` floats, which is at most LANES
 *   stream_vector         stores an aligned vector past the caches, if STREAMS; stream_word stores 32 bits so, and
 *                         stream_fence orders both before later stores
 *   larger, smaller       give `b` if either is NaN
 *   any                   whether any lane of a mask is set
 *   permute               lane n becomes lane order[n]
 *   evens                 the even lanes of `a`, then those of `b`
 *   evens_and_odds        the even lanes of `a`, then the odd lanes of `b`
 *   scale                 x * 2^n for a whole n within 250 of zero
 *   widen_bytes           and widen_signed_bytes read LANES bytes; narrow_bytes writes each lane's low byte
 *   byte_pairs            multiplies unsigned bytes by signed ones, and adds neighbours, whose sum must fit 16 bits
 *   short_pairs           adds neighbours, into 32 bits
 *   byte_quads            adds to each lane the products of its four unsigned and signed bytes. It needs VNNI, which no
 *                         level implies, and so is not left to the compiler */
#if defined(LEVEL_AVX512)

INLINE vector load_where(const float *from, integers mask) {
    return _mm512_maskz_loadu_ps(_mm512_movepi32_mask((__m512i)mask), from);
}

INLINE vector load_part(const float *from, int64_t count) {
    return _mm512_maskz_loadu_ps((__mmask16)((1u << count) - 1), from);
}

INLINE void store_part(float *to, vector value, int64_t count) {
    _mm512_mask_storeu_ps(to, (__mmask16)((1u << count) - 1), value);
}

#define stream_vector _mm512_stream_ps
#define any(mask) (_mm512_movepi32_mask((__m512i)(mask)) != 0)
#define larger _mm512_max_ps
#define smaller _mm512_min_ps
#define square_root _mm512_sqrt_ps
#define evens(a, b) _mm512_permutex2var_ps(a, (__m512i)((integers){LANE_NUMBERS} * 2), b)
#define evens_and_odds(a, b)                                                                                           \
    _mm512_permutex2var_ps(a, (__m512i)((integers){LANE_NUMBERS} * 2 + ((integers){LANE_NUMBERS} >> 3)), b)
#define scale _mm512_scalef_ps
#define permute(x, order) _mm512_permutexvar_ps((__m512i)(order), x)
#define widen_halves(from) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(from)))
#define narrow_halves(to, x) _mm256_storeu_si256((void *)(to), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT))
#define widen_bytes(from) ((integers)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(from))))
#define widen_signed_bytes(from) ((integers)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)(from))))
#define narrow_bytes(to, x) _mm_storeu_si128((void *)(to), _mm512_cvtepi32_epi8((__m512i)(x)))
#define byte_pairs(a, b) ((shorts)_mm512_maddubs_epi16((__m512i)(a), (__m512i)(b)))
#define short_pairs(x) ((words)_mm512_madd_epi16((__m512i)(x), _mm512_set1_epi16(1)))
#define IN_REGISTER(x) __asm__("" : "+v"(x))

INLINE words byte_quads(words sums, words a, words b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

#elif defined(LEVEL_AVX2)

INLINE vector load_where(const float *from, integers mask) {
    return _mm256_maskload_ps(from, (__m256i)mask);
}

/* Not a masked store, which takes dozens of cycles on Zen 3. */
INLINE void store_part(float *to, vector value, int64_t count) {
    if (count == LANES) {
        store(to, value);
        return;
    }
    __m128 rest = _mm256_castps256_ps128(value);
    if (count & 4) {
        _mm_storeu_ps(to, rest);
        rest = _mm256_extractf128_ps(value, 1);
    }
    if (count & 2) {
        _mm_storel_epi64((void *)(to + (count & 4)), _mm_castps_si128(rest));
        rest = _mm_movehl_ps(rest, rest);
    }
    if (count & 1)
        _mm_store_ss(to + count - 1, rest);
}

#define stream_vector _mm256_stream_ps
#define any(mask) (_mm256_movemask_ps((__m256)(mask)) != 0)
#define larger _mm256_max_ps
#define smaller _mm256_min_ps
#define square_root _mm256_sqrt_ps
#define evens(a, b) ((vector)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, 0x88), 0xd8))
#define evens_and_odds(a, b) ((vector)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, 0xd8), 0xd8))
#define permute(x, order) _mm256_permutevar8x32_ps(x, (__m256i)(order))
#define widen_halves(from) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from)))
#define narrow_halves(to, x) _mm_storeu_si128((void *)(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT))
#define widen_bytes(from) ((integers)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(from))))
#define widen_signed_bytes(from) ((integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(from))))
#define byte_pairs(a, b) ((shorts)_mm256_maddubs_epi16((__m256i)(a), (__m256i)(b)))
#define short_pairs(x) ((words)_mm256_madd_epi16((__m256i)(x), _mm256_set1_epi16(1)))
#define IN_REGISTER(x) __asm__("" : "+x"(x))

INLINE void narrow_bytes(void *to, integers x) {
    const __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE words byte_quads(words sums, words a, words b) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

#else

INLINE vector load_where(const float *from, integers mask) {
    vector value = {0};
    for (int n = 0; n < LANES; n++)
        if (mask[n])
            value[n] = from[n];
    return value;
}

INLINE void store_part(float *to, vector value, int64_t count) {
    for (int n = 0; n < LANES; n++)
        if (n < count)
            to[n] = value[n];
}

INLINE bool any(integers mask) {
    return mask[0] | mask[1] | mask[2] | mask[3];
}

INLINE vector larger(vector a, vector b) {
    return choose(a > b, a, b);
}

INLINE vector smaller(vector a, vector b) {
    return choose(a < b, a, b);
}

INLINE vector square_root(vector x) {
    return (vector){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
}

INLINE vector permute(vector x, integers order) {
    return (vector){x[order[0]], x[order[1]], x[order[2]], x[order[3]]};
}

INLINE vector evens(vector a, vector b) {
    return (vector){a[0], a[2], b[0], b[2]};
}

INLINE vector evens_and_odds(vector a, vector b) {
    return (vector){a[0], a[2], b[1], b[3]};
}

INLINE vector widen_halves(const uint16_t *from) {
    return (vector){float16_widen(from[0]), float16_widen(from[1]), float16_widen(from[2]), float16_widen(from[3])};
}

INLINE void narrow_halves(uint16_t *to, vector x) {
    for (int n = 0; n < LANES; n++)
        to[n] = float16_narrow(x[n]);
}

INLINE integers widen_bytes(const uint8_t *from) {
    return (integers){from[0], from[1], from[2], from[3]};
}

INLINE integers widen_signed_bytes(const int8_t *from) {
    return (integers){from[0], from[1], from[2], from[3]};
}

INLINE void narrow_bytes(uint8_t *to, integers x) {
    for (int n = 0; n < LANES; n++)
        to[n] = (uint8_t)x[n];
}

INLINE shorts byte_pairs(words a, words b) {
    return (shorts)(a & 0xff00ffu) * ((shorts)(b << 8 & 0xff00ff00u) >> 8) +
           (shorts)(a >> 8 & 0xff00ffu) * ((shorts)b >> 8);
}

INLINE words short_pairs(shorts x) {
    return (words)(((integers)((words)x << 16) >> 16) + ((integers)x >> 16));
}

/* Never chosen at this level. */
#define byte_quads(sums, a, b) ((sums) + short_pairs(byte_pairs(a, b)))
#define IN_REGISTER(x) (void)(x)

#endif

#if defined(LEVEL_AVX512) || defined(LEVEL_AVX2)
#define STREAMS true
#define stream_word(to, bits) _mm_stream_si32((int *)(to), bits)
#define stream_fence _mm_sfence
#else
#define STREAMS false
#define stream_vector store
#define stream_word(to, bits) memcpy(to, &(bits), sizeof(bits))
#define stream_fence() (void)0
#endif

#ifndef LEVEL_AVX512

INLINE vector load_part(const float *from, int64_t count) {
    return load_where(from, first_lanes(count));
}

/* In two steps, since 2^n itself may not be a float. */
INLINE vector scale(vector x, vector n) {
    integers whole = __builtin_convertvector(n, integers), half = whole >> 1;
    return x * (vector)((words)(half + 127) << 23) * (vector)((words)(whole - half + 127) << 23);
}

#endif

INLINE vector load_lanes(const float *from, int64_t lanes) {
    return lanes == LANES ? load(from) : load_part(from, lanes);
}
