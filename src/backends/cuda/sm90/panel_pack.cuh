// Lays weights out as the panels of panel_stream.cuh.
#pragma once

#include "codegen/row_program.cuh"
#include "sm90/arguments.h"

// The 16 bytes at `index` of a panel with this many columns. `pair_at(column, term)` gives two neighbouring weights.
template <typename Pair>
INLINE Pack<uint32_t, 4> pack_piece(int index, int columns, Pair pair_at) {
    const int row = index / 8 % columns, first = index / 8 / columns * CHUNK + (index ^ row) % 8 * 8;
    Pack<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs.items[i] = pair_at(column_at_place(row), column_at_place(first + 2 * i));
    return pairs;
}
