/* CUDA text for the arithmetic of a fused program. Loads and addresses are each kernel generator's own. */
#pragma once

#include "base/text.h"
#include "plan/program.h"

/* The type that an instruction's value has in registers: "float", "double", "bool", "int64_t" and so on. */
const char *cuda_value_type(dtype type);
/* The type of an element in memory: as above, but "f16" and "bf16" (codegen/common.cuh) for the 16-bit floats. */
const char *cuda_stored_type(dtype type);
/* Gives a kernel that stored type, which it declares with `using given::NAME`. */
void cuda_print_type(text *to, const char *name, dtype type);

/* Prints the expression of an APPLY instruction, given the text of each operand. It needs codegen/math.cuh. With
 * `approximate`, for results that are stored in 16 bits, it may use functions that are good to about 1e-6. */
void cuda_print_apply(text *to, const program *p, const instruction *apply, const char *const operands[3],
                      bool approximate);

/* How many of the instruction's operands mean anything; some of those may still be NO_OPERAND. */
int cuda_operand_count(const instruction *i);

/* The last instruction if it is a SATURATE to the stored type; else NULL. The store then does it, several at a time. */
const instruction *cuda_saturating_store(const program *p);
/* Of the variable that holds its value. */
const char *cuda_instruction_type(const program *p, const instruction *i);
