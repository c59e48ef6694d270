/* The inner loops of suppression and of RoiAlign. */
#include "backends/cpu/kernels/functions.h"

bool AT_LEVEL(suppresses)(const kept_boxes *kept, float least) {
    const int64_t last = kept->count;
    for (int64_t n = 0; n < last; n += LANES) {
        vector shared = splat(1);
        for (int axis = 0; axis < 2; axis++) {
            vector high = smaller(load(kept->high[axis] + n), splat(kept->high[axis][last]));
            shared *= larger(high - larger(load(kept->low[axis] + n), splat(kept->low[axis][last])), splat(0));
        }
        integers labels, meets = shared > 0.0f;
        if (least > 0 && !any(meets))
            continue;
        memcpy(&labels, kept->labels + n, sizeof labels);
        vector overlap = choose(meets, shared / (load(kept->areas + n) + kept->areas[last] - shared), splat(0));
        if (any((overlap >= least) & (labels == kept->labels[last]) & first_lanes(min_i64(last - n, LANES))))
            return true;
    }
    return false;
}

INLINE vector blend_part(const float *const rows[4], const float weights[4], bool takes_max, vector total, int64_t n,
                         int64_t count) {
    UNROLLED for (int i = 0; i < 4; i++) {
        vector term = weights[i] * load_lanes(rows[i] + n, count);
        total = takes_max ? maximum(total, term) : total + term;
    }
    return total;
}

void AT_LEVEL(blend)(const float *const rows[4], const float weights[4], bool takes_max, float *to, int64_t count) {
    const float *const from[] = {rows[0], rows[1], rows[2], rows[3]};
    const float factors[] = {weights[0], weights[1], weights[2], weights[3]};
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES)
        store(to + n, blend_part(from, factors, takes_max, load(to + n), n, LANES));
    if (n < count)
        store_part(to + n, blend_part(from, factors, takes_max, load_part(to + n, count - n), n, count - n), count - n);
}
