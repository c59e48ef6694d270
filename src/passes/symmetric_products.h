/* Quantised products for a target with `symmetric_products`. */
#pragma once

#include "ir/build.h"

/* Whether tensor cores can do the convolution or matmul `n` on these four operands. The last is constant. */
bool symmetric_product_suits(graph *g, const node *n, node *const *operands);
/* The value of such a product, from one whose zero points are 0 and whose K is a multiple of 16. */
node *symmetric_product(graph *g, const node *n);
