// Bfloat16 weights in 12 bits each, without loss. Decoding is as fast as the weights can be read.
//
// The high byte of a weight has its sign and most of its exponent, and nearly always takes one of
// 16 values. It is stored as a 4-bit code. A list of exceptions has the other high bytes.
//
// A compressed matrix replaces the panels of a packed weight, and leaves the end of their space
// unused. It holds a header, the panels, the number of each panel's first exception with the total
// after them, and the exceptions. The kernels know it by its signature, so a weight can be
// replaced, or an expert moved, under a captured graph.
#pragma once

#include "byte_shuffle.h"
#include "panel.h"

// A panel is stored in units of 8 steps of depth, which are four cache lines when expanded. Each
// 16 bytes of a line are 8 weights. Their low bytes are half of the same 16 bytes of `low`.
struct Unit {
    static constexpr Index kDepth = 8, kWeights = kDepth * kPanelRows, kLine = 32;

    uint8_t low[2][64];  // of the first two lines, and of the last two
    uint8_t codes[64];   // the low nibbles go with low[0], and the high ones with low[1]

    // Where in its 64 bytes a weight lies, given its offset in the expanded unit.
    static constexpr Index byte_of(Index at) {
        return at % kLine / 8 * 16 + at / kLine % 2 * 8 + at % 8;
    }

    // One vector of each of the four lines.
    INLINE void expand(Bytes table, int vector, Bytes (&lines)[4]) const {
        const Index at = vector * sizeof(Bytes);
        const Words both = load<Words>(codes + at);
        const Bytes high[] = {look_up(table, low_nibbles(both)),
                              look_up(table, high_nibbles(both))};
        UNROLLED for (int half = 0; half < 2; half++) {
            const Bytes own = load<Bytes>(low[half] + at);
            lines[2 * half] = interleave<0>(own, high[half]);
            lines[2 * half + 1] = interleave<1>(own, high[half]);
        }
    }
};

struct Exception {
    uint32_t high_byte : 8;
    uint32_t offset : 24;  // in the expanded panel; a panel's exceptions are in ascending order
};

// The exceptions of a panel that have not been applied yet.
struct Exceptions {
    const Exception *next, *end;

    INLINE Index next_unit() const {
        return next < end ? Index(next->offset) / Unit::kWeights : -1;
    }

    // Corrects the panel's next `count` weights, which have been expanded.
    INLINE void apply(void* weights, Index first, Index count) {
        for (; next < end && next->offset < first + count; next++)
            static_cast<uint8_t*>(weights)[(next->offset - first) * 2 + 1] = next->high_byte;
    }
};

struct CompressedHeader {
    // NaNs with a payload that no arithmetic makes.
    static constexpr uint16_t kSignature[] = {0xff9d, 0x7fa3, 0xffb5, 0x7f8b,
                                              0xffa9, 0x7f97, 0xff85, 0x7fb1};

    uint16_t signature[8];
    uint8_t table[16];
    uint8_t padding[32];
};

struct CompressedMatrix {
    const CompressedHeader* header;
    Index panels, depth;

    // Whether the panels of a packed [rows, depth] weight are compressed.
    template <class T>
    static bool is_at(const T* weight, Index rows, Index depth) {
        return std::is_same_v<T, Bfloat16> && rows_in_panels(rows, depth) * depth > 0 &&
               !std::memcmp(weight, CompressedHeader::kSignature, sizeof header->signature);
    }

    CompressedMatrix(const void* weight, Index rows, Index depth)
        : header(static_cast<const CompressedHeader*>(weight)),
          panels(rows / kPanelRows),
          depth(depth) {}

    Index units_per_panel() const { return depth / Unit::kDepth; }
    const Unit* units(Index panel) const {
        return reinterpret_cast<const Unit*>(header + 1) + panel * units_per_panel();
    }
    const uint32_t* starts() const { return reinterpret_cast<const uint32_t*>(units(panels)); }
    const Exception* exceptions() const {
        return reinterpret_cast<const Exception*>(starts() + panels + 1);
    }
    Exceptions exceptions_of(Index panel) const {
        return {exceptions() + starts()[panel], exceptions() + starts()[panel + 1]};
    }

    void get_row(Index row, Bfloat16* values) const;
};

// Returns the number of bytes written, or 0 if the weights are not worth compressing.
Index compress(void* packed, const Bfloat16* plain, Index rows, Index depth);
