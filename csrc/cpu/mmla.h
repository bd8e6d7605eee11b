// The operands of Arm's matrix instructions, which add a 2 x 2 block of sums to one vector.
//
// Each operand holds two rows of 8 bytes. A panel has 4 bytes of each column in a step, so zipping
// a vector of one step with that of the next gives two such operands.
#pragma once

#include "panel.h"

namespace mmla {

constexpr int kColumnPairs = kPanelRows / 2;

// The first two columns of the two steps, or the last two.
INLINE Words columns(Words step, Words next_step, int pair) {
    return pair % 2 ? vzip2q_u32(step, next_step) : vzip1q_u32(step, next_step);
}

// The low halves of two vectors, or the high ones. This turns four columns of two rows into two
// blocks of sums, and back.
template <class V>
INLINE V halves(V first, V second, int half) {
    const auto a = bits_as<uint64x2_t>(first), b = bits_as<uint64x2_t>(second);
    return bits_as<V>(half % 2 ? vzip2q_u64(a, b) : vzip1q_u64(a, b));
}

}  // namespace mmla
