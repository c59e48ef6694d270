/* Rebuilds a graph from its inputs up, offering each node to a rule. */
#include "passes/rewrite.h"

static status reserve_facts(rewriting *r) {
    if (r->g->node_count <= r->fact_count)
        return NULL;
    /* Most passes add no node, so the first list has no room to spare. */
    size_t count = (r->fact_count ? 2 : 1) * (size_t)r->g->node_count;
    struct rewrite_facts *facts = ARENA_NEW(&r->scratch, struct rewrite_facts, count);
    TRY_ALLOC(facts);
    if (r->fact_count)
        memcpy(facts, r->facts, r->fact_count * sizeof *facts);
    r->facts = facts;
    r->fact_count = count;
    return NULL;
}

bool rewrite_is_shared(const rewriting *r, const node *n) {
    return n->id < r->fact_count && r->facts[n->id].use_count > 1;
}

static status rewrite_node(rewriting *r, const rewrite_pass *pass, node *n, node **inputs) {
    bool changed = false;
    for (int i = 0; i < n->input_count; i++) {
        inputs[i] = r->facts[n->inputs[i]->id].replacement;
        changed |= inputs[i] != n->inputs[i];
    }
    r->g->origin = n->origin;
    r->original = n;
    node *rebuilt = changed ? ir_rebuild(r->g, n, inputs) : n;
    node *better = rebuilt ? pass->rule(r, rebuilt) : NULL, *result = better ? better : rebuilt;
    if (r->g->failure)
        return n->origin ? status_annotate(graph_take_status(r->g), "node '%s'", n->origin) : graph_take_status(r->g);
    TRY(reserve_facts(r));
    r->facts[n->id].replacement = result;
    r->changed |= result != n;
    if (result != n)
        r->facts[result->id].use_count += r->facts[n->id].use_count;
    return NULL;
}

static status list_graph(rewriting *r, node **roots, size_t root_count) {
    arena_release(&r->scratch);
    r->fact_count = 0;
    TRY(graph_order_kept(r->g, roots, root_count, &r->order));
    TRY(reserve_facts(r));
    int widest = 0;
    for (size_t i = 0; i < root_count; i++)
        r->facts[roots[i]->id].use_count++;
    for (size_t i = 0; i < r->order.count; i++) {
        const node *n = node_list_walk(&r->order, i, 1);
        widest = n->input_count > widest ? n->input_count : widest;
        for (int k = 0; k < n->input_count; k++)
            r->facts[n->inputs[k]->id].use_count++;
    }
    TRY_ALLOC(r->inputs = ARENA_NEW(&r->scratch, node *, widest));
    r->changed = false;
    return NULL;
}

/* Most passes leave most graphs as they are, and then the next one starts from the same list. */
static status rewrite_all(rewriting *r, node **roots, size_t root_count, const rewrite_pass *pass) {
    if (r->changed)
        TRY(list_graph(r, roots, root_count));
    if (pass->analyse)
        TRY(pass->analyse(r));
    for (size_t i = 0; i < r->order.count; i++)
        TRY(rewrite_node(r, pass, node_list_walk(&r->order, i, 1), r->inputs));
    for (size_t i = 0; i < root_count; i++)
        roots[i] = r->facts[roots[i]->id].replacement;
#ifdef INGOT_DEBUG
    TRY(graph_verify(r->g, roots, root_count));
#endif
    return NULL;
}

status rewrite_graph(graph *g, node **roots, size_t root_count, const pass_options *options,
                     const rewrite_pass *const *passes, size_t pass_count) {
    rewriting r = {g, options, {.allocator = g->arena.allocator}, .changed = true};
    const char *origin = g->origin;
    status failure = NULL;
    for (size_t i = 0; i < pass_count && !failure; i++) {
        r.state = NULL;
        failure = rewrite_all(&r, roots, root_count, passes[i]);
        if (r.state && passes[i]->finish)
            passes[i]->finish(&r);
    }
    g->origin = origin;
    arena_release(&r.scratch);
    return failure;
}
