// The packed layout of weights and of the KV cache, the same at every level.
//
// A panel is 16 rows of a [rows, depth] matrix, stored depth-major so that one vector load feeds
// 16 outputs. Bfloat16 keeps each row's values in pairs along the depth. A 32-bit lane then feeds
// the pair dot product, or converts to float with one shift or one mask.
#pragma once

#include "dtypes.h"

constexpr Index kPanelRows = 16;

template <class T>
constexpr Index panel_offset(Index row, Index depth) {
    if constexpr (std::is_same_v<T, Bfloat16>)
        return (depth & ~1) * kPanelRows + row * 2 + (depth & 1);
    return depth * kPanelRows + row;
}

template <class T>
void put_panel_row(T* panel, Index row, const T* values, Index depth) {
    for (Index at = 0; at < depth; at++) panel[panel_offset<T>(row, at)] = values[at];
}

template <class T>
void get_panel_row(const T* panel, Index row, T* values, Index depth) {
    for (Index at = 0; at < depth; at++) values[at] = panel[panel_offset<T>(row, at)];
}

// A packed weight takes exactly the space of the plain one. The rows that do not fill a panel,
// and all rows if the depth is odd, stay row-major after the panels.
constexpr Index rows_in_panels(Index rows, Index depth) {
    return depth % 2 ? 0 : rows / kPanelRows * kPanelRows;
}
