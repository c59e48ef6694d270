// The weights of a thin MLP (mlp.h) as panels, in the order of their use: the head's, PANEL columns at a time; then,
// for each PANEL hidden columns, up's, its gate's, and down's terms for them. Widths are filled out with zeros.
#pragma once

#include "codegen/row_program.cuh"

#include "codegen/mlp_arguments.h"

using given::PANEL, given::HALVES;

constexpr int padded(int width) {
    return (width + PANEL - 1) / PANEL * PANEL;
}

constexpr int HEAD_TERMS = padded(given::HEAD_TERMS), HEAD_COLUMNS = padded(given::HEAD_COLUMNS);
constexpr int UP_TERMS = padded(given::UP_TERMS), HIDDEN = padded(given::HIDDEN);
constexpr int DOWN_COLUMNS = padded(given::DOWN_COLUMNS);
constexpr int HEAD_PANELS = HEAD_COLUMNS / PANEL, ROUND_PANELS = HALVES + (DOWN_COLUMNS > 0);
constexpr int PANELS = HEAD_PANELS + HIDDEN / PANEL * ROUND_PANELS;
constexpr int WIDEST_TERMS = HEAD_TERMS > UP_TERMS ? HEAD_TERMS : UP_TERMS;
constexpr int PANEL_BYTES_MAX = 2 * PANEL * (WIDEST_TERMS > DOWN_COLUMNS ? WIDEST_TERMS : DOWN_COLUMNS);

static_assert(PANEL % 32 == 0 && given::HEAD_TERMS % 8 == 0 && given::UP_TERMS % 8 == 0 && given::HIDDEN % 8 == 0);

struct Panel {
    int columns, terms;         // with their zeros
    int own_columns, own_terms; // those that the matrix has from here on
    const uint16_t *first;
    int pitch;

    INLINE int bytes() const {
        return 2 * columns * terms;
    }
    INLINE bool has(int column, int term) const {
        return column < own_columns && term < own_terms;
    }
    INLINE const uint16_t *at(int column, int term) const {
        return has(column, term) ? first + column * pitch + term : first;
    }
};

INLINE Panel panel_of(const mlp_matrices &p, int index) {
    const auto start = [](const mlp_weights &matrix, int column, int term) {
        return reinterpret_cast<const uint16_t *>(matrix.address) + column * matrix.pitch + term;
    };
    if (index < HEAD_PANELS)
        return {PANEL,
                HEAD_TERMS,
                given::HEAD_COLUMNS - index * PANEL,
                given::HEAD_TERMS,
                start(p.head, index * PANEL, 0),
                p.head.pitch};
    const int hidden = (index - HEAD_PANELS) / ROUND_PANELS * PANEL, half = (index - HEAD_PANELS) % ROUND_PANELS;
    if (half < HALVES)
        return {
            PANEL,     UP_TERMS, given::HIDDEN - hidden, given::UP_TERMS, start(p.up, half * given::HIDDEN + hidden, 0),
            p.up.pitch};
    return {DOWN_COLUMNS, PANEL, given::DOWN_COLUMNS, given::HIDDEN - hidden, start(p.down, 0, hidden), p.down.pitch};
}
