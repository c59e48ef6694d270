// Any row primitive over rows of any length. A block is a grid of columns by team members. With ALONG, a column is one
// row and vectors run along it; otherwise a column is LANES neighbouring rows. Long rows are split between blocks, in
// two launches. Summaries merge in a fixed order. A norm or a softmax reads its row twice.
using given::THREADS, given::LANES, given::ALONG;
static_assert(!(THREADS & (THREADS - 1)), "a team merges by halves");

typedef Prologue::Value Value;
typedef Row::State State;
constexpr int STATES = ALONG ? 1 : LANES, UNROLL = 4;

// Calls `use(point, values)` for the items first, first + step... of the row that `p` is in.
template <typename Use>
INLINE void walk(const Arguments &a, Point p, Index first, Index step, Use use) {
    Prologue::Held held;
    Prologue::hold(a, p, held);
    for (Index item = first; item < item_count(a); item += UNROLL * step) {
        Point at[UNROLL];
        Prologue::Fetched fetched[UNROLL];
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            at[u] = p;
            locate_item(a, min(item + u * step, item_count(a) - 1), at[u]);
            Prologue::fetch(a, at[u], fetched[u]);
        }
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            Value values[LANES];
            Prologue::evaluate(a, at[u], held, fetched[u], NO_ROW, values);
            if (item + u * step < item_count(a))
                use(at[u], values);
        }
    }
}

// Gives every member the merged states of its column. `spacing` is the distance in threads between members.
INLINE void merge_members(State (&states)[STATES], int member, int team, int spacing) {
    __shared__ State shared[STATES][THREADS];
    if (team == 1)
        return;
    for (int s = 0; s < STATES; s++)
        shared[s][threadIdx.x] = states[s];
    for (int half = team / 2; half; half /= 2) {
        __syncthreads();
        for (int s = 0; s < STATES && member < half; s++)
            shared[s][threadIdx.x] = Row::merge(shared[s][threadIdx.x], shared[s][threadIdx.x + half * spacing]);
    }
    __syncthreads();
    for (int s = 0; s < STATES; s++)
        states[s] = shared[s][threadIdx.x - member * spacing];
}

template <typename Op>
INLINE void write_results(const Arguments &a, const Point &p, const State (&states)[STATES], Index first, Index step) {
    decltype(Op::finish(states[0], parameter(a))) finished[STATES];
    Epilogue::Value results[LANES];
#pragma unroll
    for (int s = 0; s < STATES; s++)
        finished[s] = Op::finish(states[s], parameter(a));
    if constexpr (Op::REDUCES) {
        if (first != 0)
            return;
        compute<Epilogue>(a, p, finished, results);
        store(a, p, results);
    } else {
        walk(a, p, first, step, [&](const Point &at, Value *values) {
#pragma unroll
            for (int l = 0; l < LANES; l++)
                values[l] = Op::apply(finished[l % STATES], values[l]);
            compute<Epilogue>(a, at, values, results);
            store(a, at, results);
        });
    }
}

// With no least number of blocks, ptxas spills in rows of integers, to fit one block more.
extern "C" __global__ void __launch_bounds__(THREADS, !is_float<Value>) generic_row_streaming(const Arguments a) {
    pdl_launch_dependents();
    int team = team_size(a), width = THREADS / team, splits = split_count(a);
    int member = ALONG ? threadIdx.x % team : threadIdx.x / width;
    int split = blockIdx.x / (uint32_t)column_blocks(a);
    Index wanted = (Index)(blockIdx.x % (uint32_t)column_blocks(a)) * width +
                   (Index)(ALONG ? threadIdx.x / team : threadIdx.x % width);
    Index column = min(wanted, row_count(a) - 1), first = split * team + member, step = splits * team;
    State *partials = (State *)workspace(a) + (int64_t)column * splits * STATES;
    Point p = {};
    locate_row(a, column, p);
    State states[STATES];
#pragma unroll
    for (int s = 0; s < STATES; s++)
        states[s] = Row::empty();
    pdl_wait();

    if (phase(a) & PHASE_SUMMARISE)
        walk(a, p, first, step, [&](const Point &at, Value *values) {
            int64_t positions[LANES];
#ifdef HAS_POSITIONS
            compute<Positions>(a, at, NO_ROW, positions);
#endif
#pragma unroll
            for (int s = 0; s < STATES; s++)
                states[s] = Row::merge(states[s], Row::of<LANES / STATES>(values + s, positions + s));
        });
    else
        for (int other = member; other < splits; other += team)
#pragma unroll
            for (int s = 0; s < STATES; s++)
                states[s] = Row::merge(states[s], partials[other * STATES + s]);
    merge_members(states, member, team, ALONG ? 1 : width);

    if (wanted != column)
        return;
    if (phase(a) & PHASE_APPLY)
        write_results<Row>(a, p, states, first, step);
    else if (member == 0)
#pragma unroll
        for (int s = 0; s < STATES; s++)
            partials[split * STATES + s] = states[s];
}
