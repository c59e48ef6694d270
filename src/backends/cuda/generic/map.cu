// A fused elementwise program. A thread takes ITEMS bundles, each of BUNDLE vectors of LANES points along the store's
// innermost loop, and asks for all of them before it uses any. The compiler joins the loads that a bundle repeats.
// Threads past the end repeat the last item, and do not store it.
using given::THREADS, given::LANES, given::BUNDLE, given::ITEMS;
static_assert(!(LANES & (LANES - 1)), "a vector is a power of two");
constexpr int UNROLL = ITEMS * BUNDLE;

// With no minimum of blocks, the assembler aims at full occupancy on sm_100, and spills.
extern "C" __global__ void __launch_bounds__(THREADS, ARCHITECTURE == 100) generic_map(const Arguments a) {
    pdl_launch_dependents();
    Index first = (Index)blockIdx.x * (Index)(blockDim.x * ITEMS) + (Index)threadIdx.x;
    Point at[UNROLL] = {};
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
        locate(a, min(first + u / BUNDLE * (Index)blockDim.x, item_count(a) - 1), at[u]);
        place_in_bundle(u % BUNDLE, at[u]);
    }
    pdl_wait();

    Map::Fetched fetched[UNROLL];
    Map::Value values[UNROLL][LANES];
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
        Map::fetch(a, at[u], fetched[u]);
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
        Map::Held held;
        Map::hold(a, at[u], held);
        Map::evaluate(a, at[u], held, fetched[u], NO_ROW, values[u]);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
        if (first + u / BUNDLE * (Index)blockDim.x < item_count(a))
            store(a, at[u], values[u]);
}
