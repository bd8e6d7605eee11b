// Compressing bfloat16 weights to the layout of compressed.h, and reading rows back.
#include <array>
#include <atomic>
#include <numeric>

#include "compressed.h"
#include "thread_pool.h"

namespace {

constexpr Index kWeightsPerException = 128;  // at least, or the matrix stays as it is
constexpr Index kMinWeights = 4096, kMaxDepth = 1 << 20, kSamples = 1 << 18;
constexpr uint8_t kNoCode = 16;

uint8_t high_byte(Bfloat16 weight) { return uint16_t(weight) >> 8; }

// Fills the table with the most common high bytes of a sample, and returns each byte's code.
std::array<uint8_t, 256> choose_table(const Bfloat16* weights, Index count, uint8_t* table) {
    constexpr Index kRun = 32;
    std::array<Index, 256> counts{};
    const Index step = (count / kSamples | 1) * kRun;
    for (Index first = 0; first < count; first += step) {
        for (Index at = first; at < first + kRun; at++) counts[high_byte(weights[at])]++;
    }
    std::array<uint8_t, 256> bytes, codes;
    std::iota(bytes.begin(), bytes.end(), 0);
    std::stable_sort(bytes.begin(), bytes.end(),
                     [&](int a, int b) { return counts[a] > counts[b]; });
    codes.fill(kNoCode);
    for (int code = 0; code < 16; code++) {
        table[code] = bytes[code];
        codes[bytes[code]] = code;
    }
    return codes;
}

void compress_panel(Unit* units, const Bfloat16* rows, Index depth, const uint8_t* code_of,
                    std::vector<Exception>& exceptions) {
    for (Index first = 0; first < depth; first += Unit::kDepth) {
        Bfloat16 weights[Unit::kWeights];
        for (Index row = 0; row < kPanelRows; row++)
            put_panel_row(weights, row, rows + row * depth + first, Unit::kDepth);
        Unit unit;
        uint8_t codes[2][64], seen = 0;
        for (Index run = 0; run < Unit::kWeights; run += 8) {
            const Index half = run / 64, byte = Unit::byte_of(run);
            UNROLLED for (Index at = 0; at < 8; at++) {
                unit.low[half][byte + at] = uint8_t(weights[run + at]);
                seen |= codes[half][byte + at] = code_of[high_byte(weights[run + at])];
            }
        }
        for (Index at = 0; at < 64; at++) unit.codes[at] = (codes[0][at] & 15) | codes[1][at] << 4;
        *units++ = unit;
        for (Index at = 0; seen & kNoCode && at < Unit::kWeights; at++) {
            if (code_of[high_byte(weights[at])] == kNoCode)
                exceptions.push_back({high_byte(weights[at]), uint32_t(first * kPanelRows + at)});
        }
    }
}

}  // namespace

Index compress(void* packed, const Bfloat16* plain, Index rows, Index depth) {
    const CompressedMatrix matrix(packed, rows, depth);
    const Index count = matrix.panels * kPanelRows * depth, limit = count / kWeightsPerException;
#if defined(LEVEL_PORTABLE)
    return 0;  // it has no fast look-up
#endif
    if (depth % Unit::kDepth || depth >= kMaxDepth || count < kMinWeights) return 0;
    CompressedHeader header{};
    std::copy_n(CompressedHeader::kSignature, 8, header.signature);
    const auto codes = choose_table(plain, count, header.table);

    std::vector<std::vector<Exception>> exceptions(matrix.panels);
    std::atomic<Index> total{0};
    for_each_row(matrix.panels, kPanelRows * depth, [&](Index panel) {
        if (total > limit) return;
        compress_panel(const_cast<Unit*>(matrix.units(panel)), plain + panel * kPanelRows * depth,
                       depth, codes.data(), exceptions[panel]);
        total += exceptions[panel].size();
    });
    if (total > limit) return 0;

    store(packed, header);
    auto* starts = const_cast<uint32_t*>(matrix.starts());
    auto* end = const_cast<Exception*>(matrix.exceptions());
    *starts = 0;
    for (const auto& own : exceptions) {
        end = std::copy(own.begin(), own.end(), end);
        *++starts = end - matrix.exceptions();
    }
    return reinterpret_cast<char*>(end) - static_cast<char*>(packed);
}

void CompressedMatrix::get_row(Index row, Bfloat16* values) const {
    const Index panel = row / kPanelRows;
    const Unit* unit = units(panel);
    row %= kPanelRows;
    for (Index first = 0; first < depth; first += Unit::kDepth, unit++) {
        UNROLLED for (Index step = 0; step < Unit::kDepth; step++) {
            const Index byte = Unit::byte_of(panel_offset<Bfloat16>(row, step)), half = step / 4;
            const int code = unit->codes[byte] >> 4 * half & 15;
            values[first + step] = Bfloat16(header->table[code] << 8 | unit->low[half][byte]);
        }
    }
    for (auto [at, end] = exceptions_of(panel); at < end; at++) {
        if (at->offset % Unit::kLine / 2 != row) continue;
        Bfloat16& value = values[at->offset / Unit::kLine * 2 + at->offset % 2];
        value = Bfloat16(at->high_byte << 8 | uint8_t(value));
    }
}
