// The integer matmul on the levels that have instructions for matrix products. It gives the same
// bits as the tiles of quantized_tile.h, so each task may take whichever is faster.
#pragma once

#include "quantized_tile.h"

bool matrix_unit_is_faster(Index rows);

// Multiplies `rows` rows from the first tile on, by its panel and those up to `end_panel`.
template <WeightFormat F>
void multiply_on_matrix_unit(const QuantizedArgs& args, Tile first, Index rows, Index end_panel);

#define INSTANTIATE_MATRIX_UNIT(F) \
    template void multiply_on_matrix_unit<WeightFormat::F>(const QuantizedArgs&, Tile, Index, Index)
