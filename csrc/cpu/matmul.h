// The matmul that linear layers and attention share:
// sums[row, column] (+)= left[row, :] . panels[column, :].
//
// Every sum runs over the depth in one fixed order, whatever the tile's shape. A token's
// result therefore does not depend on what else is in the batch.
#pragma once

#include "panel.h"

// The type that the left operand is converted to, for panels of type T.
template <class T>
using Left = std::conditional_t<kHasPairDot && std::is_same_v<T, Bfloat16>, Bfloat16, float>;

template <class T>
struct MatmulArgs {
    const Left<T>* left;
    Index left_stride, rows;
    const T* panels;
    Index panel_stride, panel_count;
    Index depth;  // even, and not 0
    float* sums;
    Index sums_stride;
    bool accumulate;
    const T* next_weights;  // the panels of the caller's next matmul, to prefetch; may be null
    Index next_stride = 0;  // the bytes between those panels, if not the same as between these
};

// Defined for float, Bfloat16 and Float16.
template <class T>
void multiply(const MatmulArgs<T>& matmul);
