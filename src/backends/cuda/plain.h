/* Tactics that take whatever faster ones refuse: scan, sort, scatter, parcel, any product, and anything at all on the
 * host. */
#pragma once

#include "backends/backend.h"

extern const tactic lines_tactic, parcel_tactic, product_plain_tactic, host_tactic;
