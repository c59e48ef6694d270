// Group, instance and frame norms of channels-last images, with fp32 statistics.
//
// A block takes a slab of whole groups in one image, and every `splits`-th run of its pixels. A thread keeps one vector
// of LANES channels, which may straddle groups, so its weights and statistics stay in registers. Blocks exchange
// summaries through the workspace: between two launches, or within one as a cluster. Statistics go from the last pixel
// to the first, and results the other way, so each pass starts with what the L2 cache still holds.
using given::THREADS, given::BLOCKS_PER_SM, given::LANES;
static_assert(THREADS % 32 == 0);

typedef Row::State State;
constexpr int UNROLL = 4;

struct Share {
    Point p;
    Index first, step; // of its pixels
    int count;
};

// The loads of UNROLL pixels. Past the thread's last pixel they repeat it.
template <bool BACKWARD>
struct Batch {
    Point at[UNROLL];
    Prologue::Fetched fetched[UNROLL];
    Epilogue::Fetched late[UNROLL];
    INLINE void fetch(const Arguments &a, const Share &share, int done) {
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            int k = BACKWARD ? share.count - 1 - done - u : min(done + u, share.count - 1);
            at[u] = share.p;
            locate_pixel(a, share.first + max(k, 0) * share.step, at[u]);
            Prologue::fetch(a, at[u], fetched[u]);
            if (!BACKWARD)
                Epilogue::fetch(a, at[u], late[u]);
        }
    }
};

// Accumulators are taken about the thread's first value, which is near the mean however far that is from zero.
INLINE void summarise(const Arguments &a, const Share &share, const Prologue::Held &held, State (&states)[LANES]) {
    float origin[LANES] = {}, sum[LANES] = {}, squares[LANES] = {};
    for (int done = 0; done < share.count; done += UNROLL) {
        Batch<true> batch;
        batch.fetch(a, share, done);
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            float values[LANES];
            Prologue::evaluate(a, batch.at[u], held, batch.fetched[u], NO_ROW, values);
#pragma unroll
            for (int l = 0; l < LANES; l++) {
                if (Row::CENTRED && u == 0 && done == 0)
                    origin[l] = values[l];
                if (done + u < share.count) {
                    float gap = values[l] - origin[l];
                    sum[l] += Row::CENTRED ? gap : 0.0f;
                    squares[l] += gap * gap;
                }
            }
        }
    }
    float inverse = share.count ? fast_reciprocal(share.count) : 0.0f;
#pragma unroll
    for (int l = 0; l < LANES; l++)
        states[l] = {(float)share.count, origin[l] + sum[l] * inverse, squares[l] - sum[l] * inverse * sum[l]};
}

// A team of threads merges each group's `count` states; its first member gets the result.
INLINE State merge_groups(const State *states, int count, int groups, int team_bits) {
    int group = threadIdx.x >> team_bits, team = 1 << team_bits;
    State merged = Row::empty();
#pragma unroll 1
    for (int k = threadIdx.x & (team - 1); k < (group < groups ? count : 0); k += UNROLL * team) {
        State next[UNROLL];
#pragma unroll
        for (int u = 0; u < UNROLL; u++)
            next[u] = states[group * count + min(k + u * team, count - 1)];
#pragma unroll
        for (int u = 1; u < UNROLL; u++)
            next[u] = k + u * team < count ? next[u] : Row::empty();
        merged = Row::merge(merged, Row::merge(Row::merge(next[0], next[1]), Row::merge(next[2], next[3])));
    }
    return merge_team<Row>(merged, team);
}

// The group of each of a thread's channels.
INLINE void find_groups(uint32_t channel, uint32_t group_size, int (&groups)[LANES]) {
    uint32_t group = channel / group_size, end = (group + 1) * group_size;
#pragma unroll
    for (int l = 0; l < LANES; l++) {
        group += channel + l == end;
        end += channel + l == end ? group_size : 0;
        groups[l] = group;
    }
}

INLINE void apply(const Arguments &a, const Share &share, const Prologue::Held &held, const Epilogue::Held &weights,
                  const Row::Finished (&finished)[LANES], Batch<false> &batch) {
    for (int done = 0; done < share.count;) {
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            float values[LANES];
            Epilogue::Value results[LANES];
            Prologue::evaluate(a, batch.at[u], held, batch.fetched[u], NO_ROW, values);
#pragma unroll
            for (int l = 0; l < LANES; l++)
                values[l] = Row::apply(finished[l], values[l]);
            Epilogue::evaluate(a, batch.at[u], weights, batch.late[u], values, results);
            if (done + u < share.count)
                store(a, batch.at[u], results);
        }
        if ((done += UNROLL) < share.count)
            batch.fetch(a, share, done);
    }
}

INLINE void cluster_barrier() {
#if ARCHITECTURE >= 90
    asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) generic_group_norm(const Arguments a) {
    extern __shared__ State of_threads[]; // THREADS * LANES
    __shared__ Row::Finished of_groups[THREADS];
    int group_size = group_channels(a), groups = slab_groups(a), team_bits = team_size_bits(a), splits = split_count(a);
    int width = groups * group_size / LANES, depth = THREADS / width;
    int channel = threadIdx.x % width * LANES, member = threadIdx.x / width;
    uint32_t split = blockIdx.x % splits, slab = blockIdx.x / splits, slabs = image_slabs(a);
    Share share = {{}, (Index)(split * depth + member), splits * depth, 0};
    if (member < depth && share.first < pixel_count(a))
        share.count = (pixel_count(a) - share.first - 1) / share.step + 1;
    else
        share.first = 0;
    locate_image(a, slab / slabs, share.p);
    share.p.i[VECTOR_LOOP] = slab % slabs * width * LANES + channel;
    State *partials = (State *)workspace(a) + (int64_t)slab * groups * splits;
    int led_group = threadIdx.x >> team_bits, lane_groups[LANES];
    bool leads = led_group << team_bits == threadIdx.x && led_group < groups;
    find_groups(channel, group_size, lane_groups);
    pdl_wait();
    // Any earlier, and kernels further on would take the places that spread the next one evenly.
    pdl_launch_dependents();

    Prologue::Held held;
    Prologue::hold(a, share.p, held);
    State total;
    if (phase(a) & PHASE_SUMMARISE) {
        State states[LANES];
        summarise(a, share, held, states);
#pragma unroll
        for (int l = 0; l < LANES; l++)
            if (member < depth)
                of_threads[(lane_groups[l] * (depth - 1) + member) * group_size + channel + l] = states[l];
        __syncthreads();
        total = merge_groups(of_threads, depth * group_size, groups, team_bits);
        if (leads && (splits > 1 || !(phase(a) & PHASE_APPLY)))
            partials[led_group * splits + split] = total;
        if (!(phase(a) & PHASE_APPLY))
            return;
        if (splits > 1)
            cluster_barrier();
    }
    Epilogue::Held weights;
    Batch<false> batch;
    Epilogue::hold(a, share.p, weights);
    batch.fetch(a, share, 0);
    if (splits > 1)
        total = merge_groups(partials, splits, groups, team_bits);
    if (leads)
        of_groups[led_group] = Row::finish(total, parameter(a));
    __syncthreads();

    Row::Finished finished[LANES];
#pragma unroll
    for (int l = 0; l < LANES; l++)
        finished[l] = of_groups[lane_groups[l]];
    apply(a, share, held, weights, finished, batch);
}
