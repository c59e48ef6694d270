// A norm or a softmax whose row fits in registers, so that it is read once. A team of threads takes a row, and each of
// them ITEMS vectors of LANES values. Statistics are in the values' type, fp32 or fp64, and the variance takes two
// passes. Where SCALE_AT is defined, the epilogue's row is then quantised to Code. Row is void if that is all.
// Where SHARED_AT is, it goes to shared memory, from any part of which the Follower computes what is stored.
using given::THREADS, given::LANES, given::ITEMS;
static_assert(THREADS % 32 == 0 && ITEMS >= 1);

typedef Prologue::Value Value;

// Merges the terms that a function makes of the row's values. Vectors that are not `valid` count for nothing.
template <typename Op, typename Term>
INLINE Value merge_row(Value (&values)[ITEMS][LANES], const bool (&valid)[ITEMS], int team, Term term) {
    Value partial = Op::empty();
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        Value terms[LANES];
#pragma unroll
        for (int l = 0; l < LANES; l++)
            terms[l] = term(values[k][l]);
        partial = valid[k] ? Op::merge(partial, Op::template of<LANES>(terms, nullptr)) : partial;
    }
    return merge_team<Op>(partial, team);
}

// Turns the values into the row primitive's, in place.
template <typename Op>
INLINE void transform_row(const Arguments &a, Value (&values)[ITEMS][LANES], const bool (&valid)[ITEMS], int team) {
    auto total = [&](auto op, auto term) { return merge_row<decltype(op)>(values, valid, team, term); };
    auto itself = [](Value x) { return x; };
    typename Op::Finished finished;
    if constexpr (Op::IS_NORM) {
        Value count = item_count(a) * LANES, mean = Op::CENTRED ? total(Sum<Value>(), itself) / count : 0;
        Value squares = total(Sum<Value>(), [=](Value x) { return (x - mean) * (x - mean); });
        finished = Op::finish({count, mean, squares}, parameter(a));
    } else {
        Value largest = total(Extreme<Value, true>(), itself), shift = Op::shift_for(largest);
        Value sum = total(Sum<Value>(), [=](Value &x) {
            Value power = Op::exponential(x - shift);
            x = Op::TAKES_LOGARITHM ? x : power;
            return power;
        });
        finished = Op::finish({largest, sum}, 0);
    }
#pragma unroll
    for (int k = 0; k < ITEMS; k++)
#pragma unroll
        for (int l = 0; l < LANES; l++)
            if constexpr (Op::IS_NORM)
                values[k][l] = Op::apply(finished, values[k][l]);
            else
                values[k][l] = Op::TAKES_LOGARITHM ? Op::apply(finished, values[k][l]) : values[k][l] * finished.scale;
}

template <>
INLINE void transform_row<void>(const Arguments &, Value (&)[ITEMS][LANES], const bool (&)[ITEMS], int) {}

// Divides the row by its row_scale (ir/primitive.h), and returns that.
template <typename Codes>
INLINE float scale_row(Value (&values)[ITEMS][LANES], const bool (&valid)[ITEMS], int team) {
    constexpr bool INTEGERS = same_type<Codes, int8_t>;
    const float magnitude = INTEGERS
                                ? merge_row<Extreme<Value, true>>(values, valid, team, [](Value x) { return fabs(x); })
                                : sqrt(merge_row<Sum<Value>>(values, valid, team, [](Value x) { return x * x; }));
    const float scale = (magnitude < MAGNITUDE_MIN ? MAGNITUDE_MIN : magnitude) / (INTEGERS ? 127 : 448),
                reciprocal = 1 / scale;
#pragma unroll
    for (int i = 0; i < ITEMS * LANES; i++)
        values[i / LANES][i % LANES] *= reciprocal;
    return scale;
}

#ifdef SHARED_AT
INLINE char *team_memory(const Arguments &a) {
    extern __shared__ __align__(16) char rows[];
    return rows + threadIdx.x / (int)team_size(a) * (int)row_bytes(a);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) generic_row_resident(const Arguments a) {
    // With one vector to a thread the time is all latency, so the epilogue's loads go out beside the prologue's.
    constexpr bool EAGER = ITEMS == 1;
    pdl_launch_dependents();
    int team = team_size(a), member = threadIdx.x % team;
    Index row = (Index)blockIdx.x * (Index)(blockDim.x / team) + (Index)(threadIdx.x / team);
    Point at[ITEMS] = {};
    bool valid[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        valid[k] = member + k * team < item_count(a);
        locate_row(a, min(row, row_count(a) - 1), at[k]);
        locate_item(a, valid[k] ? member + k * team : 0, at[k]);
    }
    pdl_wait();

    Prologue::Fetched fetched[ITEMS];
    Epilogue::Fetched late[ITEMS];
    Epilogue::Held weights;
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        Prologue::fetch(a, at[k], fetched[k]);
        Epilogue::fetch(a, at[k], late[k]);
    }
    if (EAGER)
        Epilogue::hold(a, at[0], weights);
    Value values[ITEMS][LANES];
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        Prologue::Held held;
        Prologue::hold(a, at[k], held);
        Prologue::evaluate(a, at[k], held, fetched[k], NO_ROW, values[k]);
    }
    transform_row<Row>(a, values, valid, team);
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        Epilogue::Value results[LANES];
        if (!EAGER)
            Epilogue::hold(a, at[k], weights);
        Epilogue::evaluate(a, at[k], weights, late[k], values[k], results);
#if defined SHARED_AT
        if (valid[k])
            store_pack<LANES>(SHARED_AT(a, at[k]), results);
    }
    if (team <= 32)
        __syncwarp();
    else
        __syncthreads();
    Follower::Value followed[ITEMS][LANES];
#pragma unroll
    for (int k = 0; k < ITEMS; k++)
        compute<Follower>(a, at[k], NO_ROW, followed[k]);
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        const Follower::Value *results = followed[k];
#elif defined SCALE_AT
#pragma unroll
        for (int l = 0; l < LANES; l++)
            values[k][l] = results[l];
    }
    const float scale = scale_row<Code>(values, valid, team);
    if (member == 0 && row < row_count(a))
        *SCALE_AT(a, at[0]) = scale;
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        const Value *results = values[k];
#endif
        if (valid[k] && row < row_count(a))
            store(a, at[k], results);
    }
}
