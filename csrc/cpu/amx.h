// AMX's instructions, and how the matmuls use its eight tile registers.
//
// A block of sums is two tiles high and up to two wide, or one high and up to four wide. These are
// written in assembly because GCC 12's intrinsics do not tell the compiler which memory they read.
#pragma once

#include <utility>

#include "dtypes.h"

namespace amx {

constexpr Index kRows = 16, kRowBytes = 64, kTileBytes = kRows * kRowBytes;
constexpr Index kBlockRows = 2 * kRows;
constexpr int kSumTiles = 4;

constexpr int sum_tile(int half, int panel) { return 2 * half + panel; }
constexpr int left_tile(int half) { return 4 + half; }
constexpr int panel_tile(int panel) { return 6 + panel % 2; }

struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

// Shapes this thread's tiles for a block of `rows` rows, and for `depth_bytes` of each row in one
// instruction. The shapes are read back and not remembered, since torch's oneDNN sets its own.
inline void configure(Index rows, Index depth_bytes) {
    const Index upper = std::min(rows, kRows), lower = rows > kRows ? rows - kRows : rows;
    Config wanted{}, current;
    auto shape = [&](int tile, Index height, Index bytes) {
        wanted.rows[tile] = height;
        wanted.row_bytes[tile] = bytes;
    };
    wanted.palette = 1;
    for (int at = 0; at < 2; at++) {
        shape(sum_tile(0, at), upper, kRowBytes);
        shape(sum_tile(1, at), lower, kRowBytes);
        shape(left_tile(at), at ? lower : upper, depth_bytes);
        shape(panel_tile(at), depth_bytes / 4, kRowBytes);
    }
    asm volatile("sttilecfg %0" : "=m"(current));
    if (std::memcmp(&wanted, &current, sizeof wanted)) asm volatile("ldtilecfg %0" : : "m"(wanted));
}

template <int Tile>
INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile, class T>
INLINE void load(const T* from, Index stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride * sizeof(T)), "i"(Tile)
                 : "memory");
}

template <int Tile, class T>
INLINE void store(T* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)"
                 :
                 : "r"(to), "r"(stride * sizeof(T)), "i"(Tile)
                 : "memory");
}

// Adds the product of a left tile and a panel's tile to their sums. Bytes are signed on the left,
// and unsigned in the panel.
template <class T, int Half, int Panel>
INLINE void multiply_add() {
    constexpr int kSum = sum_tile(Half, Panel), kLeft = left_tile(Half), kRight = panel_tile(Panel);
    if constexpr (std::is_same_v<T, Bfloat16>) {
        asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
    } else {
        asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
    }
}

template <int Panels, class Visit, int... Sum>
INLINE void visit_sums(Visit visit, std::integer_sequence<int, Sum...>) {
    (visit(std::integral_constant<int, Sum / Panels>{},
           std::integral_constant<int, Sum % Panels>{}),
     ...);
}

// Calls visit(half, panel) for each tile of a block, with constants, as tiles' numbers must be.
template <int Halves, int Panels, class Visit>
INLINE void for_each_sum(Visit visit) {
    visit_sums<Panels>(visit, std::make_integer_sequence<int, Halves * Panels>{});
}

// One instruction's depth for a whole block. Each operand is loaded just before its first use.
template <int Halves, int Panels, class L, class T>
INLINE void add_products(const L* left, Index left_stride, const T* panels, Index panel_stride) {
    for_each_sum<Halves, Panels>([&](auto half, auto panel) {
        if (panel == 0) load<left_tile(half)>(left + half * kRows * left_stride, left_stride);
        if (half == 0)
            load<panel_tile(panel)>(panels + panel * panel_stride, kRowBytes / sizeof(T));
        multiply_add<T, half, panel>();
    });
}

}  // namespace amx
