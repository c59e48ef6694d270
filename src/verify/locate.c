/* Plans the model as the engine does, and runs that plan one step at a time. Each value that a step stores is compared
 * with the same node of the graph, computed unfused in fp32, so the fusion under test is the engine's own. */
#include "verify/locate.h"

#include "verify/probe.h"

/* The fp32 values are computed this many bytes at a time, each time from the inputs. */
#define WINDOW_BYTES ((int64_t)1 << 30)

typedef struct search {
    const subject *tested, *reference;
    double max_error;
    probe probe;
    placed_plan stepped;
    text *report;
    bool found;
} search;

/* The node that computed the elements, under whatever only moves them. */
static const node *maker_of(const node *n) {
    while (n->op->traits & PRIMITIVE_IS_VIEW || node_is(n, PRIMITIVE_PAD))
        n = n->inputs[0];
    return n;
}

static void report_culprit(text *to, const step *culprit, const difference *d) {
    const char *name = maker_of(culprit->value)->origin;
    text_print(to, "{\"node\":");
    text_json_string(to, name ? name : "");
    text_print(to, ",\"cause\":\"%s\",\"stored_as\":\"%s\",", d->overflowed ? "overflow" : "divergence",
               ingot_dtype_name(culprit->output.type));
    difference_print(d, to);
    text_print(to, ",\"fused_nodes\":[");
    for (int i = 0; i < culprit->origin_count; i++) {
        text_append(to, ",", i > 0);
        text_json_string(to, culprit->origins[i]);
    }
    text_print(to, "]}");
}

static status judge_step(search *s, size_t index, const void *right_address) {
    const executable *e = s->stepped.executable;
    const step *judged = &e->plan->steps[index];
    const view *stored = &judged->output;
    tensor found = {stored->type, stored->shape}, right = tensor_dense(judged->value->type, &stored->shape, NULL);
    memcpy(found.strides, stored->strides, sizeof found.strides);
    TRY(placed_plan_run(&s->stepped, index, 1));
    TRY(probe_download(s->tested->context,
                       (char *)e->addresses[stored->buffer] + stored->offset * dtype_size(stored->type), &found));
    TRY(probe_download(s->reference->context, right_address, &right));
    difference d = tensor_difference(&found, &right);
    s->found = d.error > s->max_error;
    if (s->found)
        report_culprit(s->report, judged, &d);
    return NULL;
}

static status judge_window(search *s, node *const *values, size_t first, size_t count) {
    placed_plan exact;
    status failure = probe_compute(&s->probe, values + first, count, &exact);
    for (size_t i = 0; i < count && !failure && !s->found; i++)
        failure = s->stepped.executable->plan->steps[first + i].value ? judge_step(s, first + i, exact.outputs[i])
                                                                      : placed_plan_run(&s->stepped, first + i, 1);
    placed_plan_release(&exact);
    return failure;
}

static status judge_steps(search *s) {
    const plan *p = s->stepped.executable->plan;
    node **values = ARENA_NEW(&s->probe.g->arena, node *, p->step_count);
    TRY_ALLOC(values);
    size_t copies = 0;
    while (copies < p->step_count && !p->steps[copies].value)
        copies++;
    TRY(placed_plan_run(&s->stepped, 0, copies));
    int64_t size_bytes = 0;
    for (size_t first = copies, i = first; i < p->step_count && !s->found; i++) {
        values[i] = p->steps[i].value ? p->steps[i].value : values[i - 1]; /* a norm's moments are no node's value */
        size_bytes += node_elements(values[i]) * dtype_size(values[i]->type);
        if (size_bytes < WINDOW_BYTES && i + 1 < p->step_count)
            continue;
        TRY(judge_window(s, values, first, i + 1 - first));
        first = i + 1;
        size_bytes = 0;
    }
    return NULL;
}

/* The reference's model has the exact weights, and the engine's passes round them as its own were rounded. */
static status locate(search *s) {
    TRY(probe_open(s->reference, &s->probe));
    TRY(probe_place(&s->probe, s->tested, s->probe.roots, s->probe.root_count, &s->stepped));
    return judge_steps(s);
}

status locate_culprit(const subject *tested, const subject *reference, double max_error, text *to) {
    search s = {tested, reference, max_error, .report = to};
    status failure = locate(&s);
    if (!s.found)
        text_print(to, "null");
    placed_plan_release(&s.stepped);
    probe_close(&s.probe);
    return failure;
}
