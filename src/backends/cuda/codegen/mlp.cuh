// A thin MLP (mlp.h) on rows that never leave a warp's registers.
//
// Four threads share a row, and each has eight neighbouring columns of every 32. That is how rows are loaded and
// stored, and with weights ordered to suit, it is also what the tensor cores take and give. The hidden columns are made
// and used up a panel at a time. The kernel brings a Multiplier, which has:
//
//   TILES                               of 16 rows, for each warp
//   LOADS_AHEAD                         how many columns of the head's residuals are loaded before it multiplies
//   start<COLUMNS, TERMS>(sums, rows, adds)   multiplies by the next panel
//   finish(), and then settle(sums)     after which the sums may be read
//   Kept                                where the head's result waits for down's program
#pragma once

#include "codegen/mlp_panels.cuh"

using given::Element;

constexpr int GROUP = 32, PANEL_GROUPS = PANEL / GROUP;

struct MlpVectors {
    SharedVectors<Head, HEAD_COLUMNS> head;
    SharedVectors<Norm, UP_TERMS> norm;
    SharedVectors<Up, HIDDEN> up;
    SharedVectors<Down, DOWN_COLUMNS> down;
    static constexpr int BYTES =
        decltype(head)::BYTES + decltype(norm)::BYTES + decltype(up)::BYTES + decltype(down)::BYTES;

    INLINE explicit MlpVectors(uint32_t address)
        : head{address}, norm{head.address + head.BYTES}, up{norm.address + norm.BYTES}, down{up.address + up.BYTES} {}

    INLINE void fill(const mlp_arguments &p, int warps) const {
        head.fill(p.head, warps);
        norm.fill(p.norm, warps, Head::VECTORS);
        up.fill(p.up, warps, Head::VECTORS + Norm::VECTORS);
        down.fill(p.down, warps, Head::VECTORS + Norm::VECTORS + Up::VECTORS);
    }
};

INLINE int own_column(int group) {
    return group * GROUP + threadIdx.x % 4 * 8;
}

// Whether the thread's column `i` of the group is among the first COLUMNS.
template <int COLUMNS>
INLINE bool has_column(int group, int i = 0) {
    return group * GROUP + 24 + i < COLUMNS || own_column(group) + i < COLUMNS;
}

// The left operand of a product, as fragments for each 16 terms.
template <int TILES, int TERMS>
struct Operand {
    uint32_t fragments[TILES][TERMS / 16][4];

    INLINE void put(int row, int group, const Eight<Element> &eight) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            fragments[row / 2][2 * group + i / 2][row % 2 + i % 2 * 2] = eight.words.items[i];
    }
};

template <int TILES, int COLUMNS>
struct Sums {
    float acc[TILES][COLUMNS / 2];

    INLINE float at(int row, int group, int i) const {
        return acc[row / 2][16 * group + i / 2 * 4 + row % 2 * 2 + i % 2];
    }
};

// One step's program on a thread's ROWS rows.
template <typename Program, int ROWS>
struct RowProgram {
    using Result = Eight<typename Program::Stored>;
    struct Loaded {
        Eight<typename Program::Load0> first[ROWS];
        Eight<typename Program::Load1> second[ROWS];
    };
    const row_program_arguments &p;
    const uint32_t (&rows)[ROWS];

    INLINE int offset(int row, const row_access &access) const {
        return RowIndex<Program::LOOPS>(p.loops, rows[row]).offset(access.at);
    }

    INLINE void load(int group, Loaded &to) const {
        const bool loads = has_column<Program::COLUMNS>(group);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            if constexpr (Program::LOADS > 0)
                to.first[r] = to.first[r].load(loads, p.loads[0].address, offset(r, p.loads[0]) + own_column(group));
            if constexpr (Program::LOADS > 1)
                to.second[r] = to.second[r].load(loads, p.loads[1].address, offset(r, p.loads[1]) + own_column(group));
        }
    }

    // `in` has the rest of its inputs. Columns past the last give zeros.
    INLINE Result apply(int row, int group, const Loaded &loaded, ProgramInputs (&in)[8]) const {
        float results[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if constexpr (Program::LOADS > 0)
                in[i].loads[0] = loaded.first[row][i];
            if constexpr (Program::LOADS > 1)
                in[i].loads[1] = loaded.second[row][i];
            const float result = Program::apply(p.literals, in[i]);
            results[i] =
                Program::COLUMNS % PANEL == 0 && !same_type<Program, Norm> || has_column<Program::COLUMNS>(group, i)
                    ? result
                    : 0;
        }
        return Result::of(results);
    }

    INLINE void store(bool inside, int row, int group, const Result &results) const {
        if constexpr (Program::STORES)
            store_results<Program>(inside && (Program::COLUMNS % PANEL == 0 || has_column<Program::COLUMNS>(group)), p,
                                   offset(row, p.store) + own_column(group), results);
    }
};

// The head's result, in registers.
template <int ROWS>
struct KeptInRegisters {
    Eight<Head::Stored> eights[ROWS][Down::KEEPS ? DOWN_COLUMNS / GROUP : 1];

    INLINE void put(int row, int group, const Eight<Head::Stored> &eight) {
        eights[row][group] = eight;
    }
    INLINE Eight<Head::Stored> get(int row, int group) const {
        return eights[row][group];
    }
};

// The four threads of a row ask for its lines in turn.
template <typename T, int COLUMNS>
INLINE void prefetch_row(uint64_t address, int offset) {
    constexpr int LINE = 128 / sizeof(T);
#pragma unroll
    for (int first = 0; first < COLUMNS; first += 4 * LINE)
        if (const int column = first + threadIdx.x % 4 * LINE; column < COLUMNS && offset != ROW_OF_ZEROS)
            prefetch_to_l2(reinterpret_cast<const T *>(address) + offset + column);
}

template <typename Program>
INLINE void prefetch_loads(const row_program_arguments &p, uint32_t row) {
    const RowIndex<Program::LOOPS> at(p.loops, row);
    if constexpr (Program::LOADS > 0)
        prefetch_row<typename Program::Load0, Program::COLUMNS>(p.loads[0].address, at.offset(p.loads[0].at));
    if constexpr (Program::LOADS > 1)
        prefetch_row<typename Program::Load1, Program::COLUMNS>(p.loads[1].address, at.offset(p.loads[1].at));
}

template <typename Multiplier>
struct MlpRows {
    static constexpr int TILES = Multiplier::TILES, ROWS = 2 * TILES, GROUPS = UP_TERMS / GROUP;
    using Normed = typename Either<Head::PRESENT, Head::Stored, Source::T>::Type;
    using Hidden = Operand<TILES, PANEL>;

    const mlp_arguments &p;
    const MlpVectors &vectors;
    Multiplier &multiplier;
    const int first_row; // the warp's; its rows may lie past the last, and then repeat that and store nothing
    typename Multiplier::Kept kept;
    uint32_t rows[ROWS];

    static INLINE int row_from(int first, int r) {
        return first + 8 * r + threadIdx.x % 32 / 4;
    }
    INLINE bool inside(int r) const {
        return row_from(first_row, r) < p.rows;
    }

    static INLINE void prefetch(const mlp_arguments &p, int first) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const uint32_t row = min(row_from(first, r), p.rows - 1);
            prefetch_row<Source::T, Source::COLUMNS>(p.source.address, Source::offset(p.source, row));
            prefetch_loads<Head>(p.head, row);
            if constexpr (!Head::PRESENT && !Norm::PRESENT)
                prefetch_loads<Down>(p.down, row);
        }
    }

    template <int COUNT, typename Put>
    INLINE void load_source(Put put) const {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const int offset = Source::offset(p.source, rows[r]);
#pragma unroll
            for (int group = 0; group < COUNT; group++)
                put(r, group,
                    Eight<Source::T>::load(offset != ROW_OF_ZEROS && has_column<Source::COLUMNS>(group),
                                           p.source.address, offset + own_column(group)));
        }
    }

    template <int TERMS>
    INLINE void load_operand(Operand<TILES, TERMS> &to) const {
        load_source<TERMS / GROUP>([&](int r, int group, const auto &eight) { to.put(r, group, eight); });
    }

    template <int TERMS = HEAD_TERMS>
    INLINE void run_head(Eight<Normed> (&results)[ROWS][GROUPS]) {
        constexpr int AHEAD = Multiplier::LOADS_AHEAD / GROUP;
        const RowProgram<Head, ROWS> head = {p.head, rows};
        typename decltype(head)::Loaded loaded[AHEAD];
        Operand<TILES, TERMS> input;
        Sums<TILES, PANEL> sums;
        load_operand(input);
#pragma unroll
        for (int group = 0; group < HEAD_COLUMNS / GROUP; group++) {
#pragma unroll
            for (int i = 0; i < (group % AHEAD ? 0 : AHEAD); i++)
                head.load(group + i, loaded[i]);
            if (group % PANEL_GROUPS == 0) {
                multiplier.start(sums, input, false);
                multiplier.finish();
                multiplier.settle(sums);
            }
            ProgramInputs in[8];
            vectors.head.load(own_column(group), in);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
#pragma unroll
                for (int i = 0; i < 8; i++)
                    in[i].value = sums.at(r, group % PANEL_GROUPS, i);
                const auto result = head.apply(r, group, loaded[group % AHEAD], in);
                head.store(inside(r), r, group, result);
                if (group < GROUPS)
                    results[r][group] = result;
                if (Down::KEEPS && group < DOWN_COLUMNS / GROUP)
                    kept.put(r, group, result);
            }
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            rows[r] = RowIndex<Head::LOOPS>(p.head.loops, rows[r]).offset(p.reordered);
    }

    template <typename Program = Norm>
    INLINE void run_norm(Operand<TILES, UP_TERMS> &to) {
        Eight<Normed> input[ROWS][GROUPS] = {};
        if constexpr (Head::PRESENT)
            run_head(input);
        else
            load_source<GROUPS>([&](int r, int group, const auto &eight) { input[r][group] = eight; });
        float values[ROWS][8 * GROUPS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
#pragma unroll
            for (int i = 0; i < 8 * GROUPS; i++)
                values[r][i] = input[r][i / 8][i % 8];
            normalise_row<Program, 4>(values[r], p.norm.epsilon,
                                      [](int i) { return has_column<Program::COLUMNS>(i / 8, i % 8); });
        }
        const RowProgram<Program, ROWS> norm = {p.norm, rows};
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            typename decltype(norm)::Loaded loaded;
            ProgramInputs in[8];
            norm.load(group, loaded);
            vectors.norm.load(own_column(group), in);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
#pragma unroll
                for (int i = 0; i < 8; i++)
                    in[i].value = values[r][8 * group + i];
                to.put(r, group, norm.apply(r, group, loaded, in));
            }
        }
    }

    // Makes up's operand for `rows`.
    INLINE void load_input(Operand<TILES, UP_TERMS> &to) {
        if constexpr (Norm::PRESENT)
            run_norm(to);
        else
            load_operand(to);
    }

    INLINE void start_up(Sums<TILES, PANEL> (&sums)[HALVES], Operand<TILES, UP_TERMS> &input) {
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            multiplier.start(sums[half], input, false);
    }

    INLINE void finish_up(Sums<TILES, PANEL> (&sums)[HALVES]) {
        multiplier.finish();
#pragma unroll
        for (int half = 0; half < HALVES; half++)
            multiplier.settle(sums[half]);
    }

    template <typename Program = Up>
    INLINE void activate(int panel, const Sums<TILES, PANEL> (&sums)[HALVES], Hidden &to) const {
        const RowProgram<Program, ROWS> up = {p.up, rows};
#pragma unroll
        for (int own = 0; own < PANEL_GROUPS; own++) {
            const int group = panel * PANEL_GROUPS + own;
            typename decltype(up)::Loaded loaded;
            ProgramInputs in[8];
            up.load(group, loaded);
            vectors.up.load(own_column(group), in);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    in[i].value = sums[0].at(r, own, i);
                    in[i].gate = sums[HALVES - 1].at(r, own, i);
                }
                const auto result = up.apply(r, group, loaded, in);
                if constexpr (Program::STORES)
                    up.store(inside(r), r, group, result);
                else
                    to.put(r, own, result);
            }
        }
    }

    INLINE void run_up(Operand<TILES, UP_TERMS> &input) {
#pragma unroll 1
        for (int panel = 0; panel < HIDDEN / PANEL; panel++) {
            Sums<TILES, PANEL> sums[HALVES];
            Hidden unused;
            start_up(sums, input);
            finish_up(sums);
            activate(panel, sums, unused);
        }
    }

    // Each wait covers down's share of one panel and up's of the next.
    template <int COLUMNS = DOWN_COLUMNS>
    INLINE void run_up_and_down(Operand<TILES, UP_TERMS> &input) {
        Sums<TILES, PANEL> sums[HALVES];
        Sums<TILES, COLUMNS> totals = {};
        Hidden hidden;
        start_up(sums, input);
        finish_up(sums);
#pragma unroll 1
        for (int panel = 0; panel < HIDDEN / PANEL - 1; panel++) {
            activate(panel, sums, hidden);
            multiplier.start(totals, hidden, true);
            start_up(sums, input);
            finish_up(sums);
            multiplier.settle(totals);
        }
        const RowProgram<Down, ROWS> down = {p.down, rows};
        typename decltype(down)::Loaded loaded[COLUMNS / GROUP];
        activate(HIDDEN / PANEL - 1, sums, hidden);
        multiplier.start(totals, hidden, true);
#pragma unroll
        for (int group = 0; group < COLUMNS / GROUP; group++)
            down.load(group, loaded[group]);
        multiplier.finish();
        multiplier.settle(totals);
#pragma unroll
        for (int group = 0; group < COLUMNS / GROUP; group++) {
            ProgramInputs in[8];
            vectors.down.load(own_column(group), in);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                const auto earlier = Down::KEEPS ? kept.get(r, group) : Eight<Head::Stored>{};
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    in[i].value = totals.at(r, group, i);
                    in[i].kept = earlier[i];
                }
                down.store(inside(r), r, group, down.apply(r, group, loaded[group], in));
            }
        }
    }

    // Once its own rows have come, it asks for those from `next_row` on, unless that is negative.
    INLINE void run(int next_row) {
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            rows[r] = min(row_from(first_row, r), p.rows - 1);
        Operand<TILES, UP_TERMS> input;
        load_input(input);
        if (next_row >= 0)
            prefetch(p, next_row);
        if constexpr (Down::PRESENT)
            run_up_and_down(input);
        else
            run_up(input);
    }
};
