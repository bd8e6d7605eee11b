// The matmul on a packed weight, whether or not its panels are compressed.
#pragma once

#include "matmul.h"

// The panels that a block of the weight has. A task should take a multiple of them.
constexpr Index kStripPanels = 4;

// sums = left @ weight.T, for some of the panels of a packed [columns, depth] weight.
template <class T>
struct PackedMatmulArgs {
    const Left<T>* left;
    Index left_stride, rows;
    const T* weight;
    Index columns, depth, first_panel, panel_count;
    float* sums;
    Index sums_stride;
};

// Compression changes no bit of the result.
template <class T>
void multiply_packed(const PackedMatmulArgs<T>& args);
