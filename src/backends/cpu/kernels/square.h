/* Transposes a square of floats in registers. */
#pragma once

#include "backends/cpu/kernels/vector.h"

/* Interleaving the halves log2(LANES) times does it. */
INLINE void transpose_lines(vector lines[LANES]) {
    vector next[LANES];
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLLED for (int n = 0; n < LANES / 2; n++) {
            next[2 * n] = SHUFFLE(lines[n], lines[n + LANES / 2], ZIP_LOW);
            next[2 * n + 1] = SHUFFLE(lines[n], lines[n + LANES / 2], ZIP_HIGH);
        }
        UNROLLED for (int n = 0; n < LANES; n++) {
            lines[n] = next[n];
        }
    }
}
