/* Recognises SiLU, both GELUs, Mish, the sigmoid and leaky ReLU. A gate's argument is compared as a polynomial, so the
 * order and grouping of its terms do not matter. */
#include <math.h>

#include "passes/match.h"

enum { TERM_COUNT = 4, POLYNOMIAL_DEPTH_MAX = 6, SCALE_DEPTH_MAX = 3 };

typedef struct polynomial {
    double terms[TERM_COUNT]; /* lowest power first */
} polynomial;

/* x * (offset + function(argument(x))) is `gain` times the activation. */
static const struct gate {
    elementwise_op function, activation;
    double offset, gain;
    polynomial argument;
} gates[] = {
    {OP_SIGMOID, OP_SILU, 0, 1, {{0, 1}}},
    {OP_ERF, OP_GELU, 1, 2, {{0, 0.70710678118654752}}},
    {OP_TANH, OP_GELU_TANH, 1, 2, {{0, 0.79788456080286536, 0, 0.79788456080286536 * 0.044715}}},
};

static bool multiply(const polynomial *a, const polynomial *b, polynomial *out) {
    for (int i = 0; i < TERM_COUNT; i++)
        for (int k = 0; k < TERM_COUNT; k++) {
            double term = a->terms[i] * b->terms[k];
            if (i + k < TERM_COUNT)
                out->terms[i + k] += term;
            else if (term != 0)
                return false;
        }
    return true;
}

static bool as_polynomial(const node *n, const node *x, int depth, polynomial *out) {
    *out = (polynomial){{0, n == x}};
    if (n == x || match_number(n, &out->terms[0]))
        return true;
    polynomial a, b = {{1}};
    const node *scaled = match_scale(n, &b.terms[0]);
    if (depth == POLYNOMIAL_DEPTH_MAX || !(scaled || node_applies(n, OP_ADD) || node_applies(n, OP_MUL)) ||
        !as_polynomial(n->inputs[0], x, depth + 1, &a) || (!scaled && !as_polynomial(n->inputs[1], x, depth + 1, &b)))
        return false;
    if (!node_applies(n, OP_ADD))
        return multiply(&a, &b, out);
    for (int i = 0; i < TERM_COUNT; i++)
        out->terms[i] = a.terms[i] + b.terms[i];
    return true;
}

static bool is_polynomial(const node *n, const node *x, const polynomial *expected) {
    polynomial found;
    bool same = as_polynomial(n, x, 0, &found);
    for (int i = 0; same && i < TERM_COUNT; i++)
        same = match_close(found.terms[i], expected->terms[i], n->type);
    return same;
}

static node *without_scales(node *n, double *scale) {
    node *inner;
    for (int i = 0; i < SCALE_DEPTH_MAX && (inner = match_scale(n, scale)); i++)
        n = inner;
    return n;
}

/* The gate that `n` is `scale` times, and its argument. */
static const struct gate *find_gate(node *n, double *scale, node **argument) {
    double offset = 0, inner_scale = 1;
    n = without_scales(n, scale);
    if (node_applies(n, OP_ADD) && match_number(n->inputs[1], &offset))
        n = without_scales(n->inputs[0], &inner_scale);
    for (const struct gate *gate = gates; gate < gates + COUNT_OF(gates); gate++)
        if (node_applies(n, gate->function) && offset == gate->offset * inner_scale) {
            *scale *= inner_scale;
            *argument = n->inputs[0];
            return gate;
        }
    return NULL;
}

static bool is_small_power_of_two(double scale) {
    return scale == 0.25 || scale == 0.5 || scale == 1 || scale == 2 || scale == 4;
}

static node *gated(graph *g, node *x, node *factor) {
    double scale = 1;
    node *argument;
    const struct gate *gate = find_gate(factor, &scale, &argument);
    for (int i = 0; gate && x && i < SCALE_DEPTH_MAX; i++) {
        if (is_small_power_of_two(scale) && is_polynomial(argument, x, &gate->argument))
            return ir_with(g, OP_MUL, ir_unary(g, gate->activation, x), scale * gate->gain);
        x = match_scale(x, &scale);
    }
    return NULL;
}

/* A GELU whose half comes last is first found as twice the activation. */
static node *cancelled_doubling(node *n) {
    double outer = 1, inner = 1;
    node *doubled = match_scale(n, &outer), *x = match_scale(doubled, &inner);
    return outer == 0.5 && inner == 2 ? x : NULL;
}

/* The x of 1 + exp(-x). */
static node *logistic_argument(const node *n) {
    if (!node_applies(n, OP_ADD) || !node_equals(n->inputs[1], 1) || !node_applies(n->inputs[0], OP_EXP))
        return NULL;
    const node *negated = n->inputs[0]->inputs[0];
    double scale = 1;
    return node_applies(negated, OP_NEG) || (match_scale(negated, &scale) && scale == -1) ? negated->inputs[0] : NULL;
}

static node *logistic(graph *g, node *numerator, const node *denominator) {
    node *x = logistic_argument(denominator);
    if (x && numerator == x)
        return ir_unary(g, OP_SILU, x);
    return x && node_equals(numerator, 1) ? ir_unary(g, OP_SIGMOID, x) : NULL;
}

/* The a of x * a. */
static node *slope_of(const node *n, const node *x) {
    if (!node_applies(n, OP_MUL))
        return NULL;
    return n->inputs[0] == x ? n->inputs[1] : n->inputs[1] == x ? n->inputs[0] : NULL;
}

static node *chosen_by_sign(graph *g, const node *where) {
    const node *test = where->inputs[0];
    if (!node_applies(test, OP_LESS) && !node_applies(test, OP_LESS_EQUAL))
        return NULL;
    bool tests_positive = node_equals(test->inputs[0], 0);
    node *x = test->inputs[tests_positive], *negative = where->inputs[1 + tests_positive];
    if (!node_equals(test->inputs[!tests_positive], 0) || where->inputs[2 - tests_positive] != x)
        return NULL;
    /* where(0 < x, x, 0) turns NaN into zero, which ReLU does not. */
    if (!tests_positive && node_equals(negative, 0))
        return ir_unary(g, OP_RELU, x);
    node *slope = slope_of(negative, x);
    return slope ? ir_binary(g, OP_PRELU, x, slope) : NULL;
}

static node *larger_of_slopes(graph *g, node *x, const node *scaled) {
    double value;
    node *slope = slope_of(scaled, x);
    return match_number(slope, &value) && value > 0 && value <= 1 ? ir_binary(g, OP_PRELU, x, slope) : NULL;
}

/* relu(x) + min(x, 0) * a. */
static node *sum_of_halves(graph *g, const node *positive, const node *negative) {
    if (!node_applies(positive, OP_RELU) || !node_applies(negative, OP_MUL))
        return NULL;
    node *x = positive->inputs[0];
    const node *below = negative->inputs[0];
    bool matches = node_applies(below, OP_MIN) && below->inputs[0] == x && node_equals(below->inputs[1], 0);
    return matches && negative->inputs[1]->fixed ? ir_binary(g, OP_PRELU, x, negative->inputs[1]) : NULL;
}

static node *recognise_in_order(graph *g, elementwise_op op, node *a, node *b) {
    return op == OP_MUL ? gated(g, a, b) : op == OP_MAX ? larger_of_slopes(g, a, b) : sum_of_halves(g, a, b);
}

/* Mish's tanh(softplus(x)) is u / (2 - u), where u = p (2 - p) and p = sigmoid(x). That takes one exponential and no
 * logarithm, and nothing in it cancels or passes 2. */
static node *tanh_of_softplus(graph *g, node *x) {
    node *two = ir_float(g, x->type, 2), *p = ir_unary(g, OP_SIGMOID, x);
    node *u = ir_binary(g, OP_MUL, p, ir_binary(g, OP_SUB, two, p));
    return ir_binary(g, OP_DIV, u, ir_binary(g, OP_SUB, two, u));
}

node *recognise_activation(graph *g, node *n) {
    if (node_applies(n, OP_TANH) && node_applies(n->inputs[0], OP_SOFTPLUS))
        return tanh_of_softplus(g, n->inputs[0]->inputs[0]);
    elementwise_op op = n->attributes->elementwise.op;
    node *found = cancelled_doubling(n);
    for (int i = 0; !found && i < 2 && (op == OP_MUL || op == OP_MAX || op == OP_ADD); i++)
        found = recognise_in_order(g, op, n->inputs[i], n->inputs[!i]);
    if (found)
        return found;
    return op == OP_DIV ? logistic(g, n->inputs[0], n->inputs[1]) : op == OP_WHERE ? chosen_by_sign(g, n) : NULL;
}
