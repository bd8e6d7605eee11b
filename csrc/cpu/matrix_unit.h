// The matmul for bfloat16 on the levels that have instructions for matrix products.
#pragma once

#include "matmul.h"

// Arm defines BFMMLA as two BFDOTs in a row, so a few rows may take either. But TDPBF16PS rounds
// unlike any vector instruction, so for batch invariance AMX takes every product.
#if defined(LEVEL_AMX)
constexpr bool kMustUseMatrixUnit = true;
#else
constexpr bool kMustUseMatrixUnit = false;
#endif

// AMX sums each 32 steps of the depth apart, and then adds that to the total. A caller that splits
// the depth must therefore do so only at multiples of 32.
void multiply_on_matrix_unit(const MatmulArgs<Bfloat16>& matmul);
