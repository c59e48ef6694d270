#include "passes/views.h"

enum { VIEWS_MAX = 4 };

node *views_source(const rewriting *r, node *n) {
    for (int i = 0; i < VIEWS_MAX && views_rearranges(n) && !rewrite_is_shared(r, n); i++)
        n = n->inputs[0];
    return n;
}

node *views_apply(graph *g, const node *n, const node *source, node *x) {
    return n == source ? x : ir_rebuild(g, n, (node *[]){views_apply(g, n->inputs[0], source, x)});
}

node *views_undo(graph *g, const node *n, const node *source, node *x) {
    for (; n != source; n = n->inputs[0]) {
        int inverse[RANK_MAX];
        for (int axis = 0; axis < n->shape.rank && node_is(n, PRIMITIVE_TRANSPOSE); axis++)
            inverse[n->attributes->transpose.permutation[axis]] = axis;
        x = node_is(n, PRIMITIVE_TRANSPOSE) ? ir_transpose(g, x, inverse) : ir_reshape(g, x, n->inputs[0]->shape);
    }
    return x;
}
