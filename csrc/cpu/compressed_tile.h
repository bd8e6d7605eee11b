// A few rows times a few compressed panels, which are expanded in registers.
#pragma once

#include "compressed.h"
#include "float_dot.h"
#include "packed_matmul.h"

constexpr int kVectorsPerLine = 64 / sizeof(Bytes);
// More rows would need more registers for addresses than there are. So a taller tile reads its
// left operand as [unit][row][step].
constexpr int kMaxShortRows = 8;

// Applies a unit's exceptions to one vector of its lines, and returns those that come later.
INLINE Exceptions correct(Bytes (&lines)[4], int vector, Exceptions exceptions, Index unit) {
    Bytes all[4][kVectorsPerLine];
    UNROLLED for (int line = 0; line < 4; line++) all[line][vector] = lines[line];
    exceptions.apply(all, unit * Unit::kWeights, Unit::kWeights);
    UNROLLED for (int line = 0; line < 4; line++) lines[line] = all[line][vector];
    return exceptions;
}

// The tile's panels are `panel_step` apart, from number `first` of the caller's on.
template <int Rows, int Panels>
void multiply_tile(const PackedMatmulArgs<Bfloat16>& args, const CompressedMatrix& matrix,
                   Index first, Index panel_step) {
    constexpr Index kPrefetchedUnits = Panels == 1 ? 24 : 16;
    constexpr int kStepsPerPair = kHasPairDot ? 1 : 2;
    constexpr bool kIsTall = Rows > kMaxShortRows;
    const Index left_stride = kIsTall ? Unit::kDepth : args.left_stride,
                units = matrix.units_per_panel();
    const Bytes table = load_table(matrix.header->table);
    const Unit* unit = matrix.units(args.first_panel + first);
    const Left<Bfloat16>* left = args.left;
    Exceptions exceptions[Panels];
    Index next_exception[Panels];  // as the number of its unit
    UNROLLED for (int panel = 0; panel < Panels; panel++) {
        exceptions[panel] = matrix.exceptions_of(args.first_panel + first + panel * panel_step);
        next_exception[panel] = exceptions[panel].next_unit();
        __builtin_prefetch(exceptions[panel].end + 16);
    }

    Floats sums[Rows][Panels][kVectorsPerLine] = {};
    Index number = 0;
    do {
        UNROLLED for (int panel = 0; panel < Panels; panel++) {
            const Unit* own = unit + panel * panel_step * units;
            UNROLLED for (size_t at = 0; at < sizeof(Unit); at += 64)
                __builtin_prefetch(reinterpret_cast<const char*>(own + kPrefetchedUnits) + at);
            UNROLLED for (int vector = 0; vector < kVectorsPerLine; vector++) {
                Bytes lines[4];
                own->expand(table, vector, lines);
                if (__builtin_expect(next_exception[panel] == number, false)) {
                    const Exceptions later = correct(lines, vector, exceptions[panel], number);
                    if (vector == kVectorsPerLine - 1) {
                        exceptions[panel] = later;
                        next_exception[panel] = later.next_unit();
                    }
                }
                UNROLLED for (int step = 0; step < Unit::kDepth; step += 2 / kStepsPerPair) {
                    const auto weights = from_pairs(bits_as<Words>(lines[step / 2]), step % 2);
                    UNROLLED for (int row = 0; row < Rows; row++) {
                        accumulate(sums[row][panel][vector],
                                   broadcast(left + row * left_stride + step), weights);
                    }
                }
                if (Rows > 2 || kLanes < 16) hide_from_optimizer(left);
            }
        }
        left += (kIsTall ? Rows : 1) * Unit::kDepth;
        unit++;
    } while (++number < units);

    UNROLLED for (int row = 0; row < Rows; row++) {
        UNROLLED for (int panel = 0; panel < Panels; panel++) {
            float* out =
                args.sums + row * args.sums_stride + (first + panel * panel_step) * kPanelRows;
            UNROLLED for (int vector = 0; vector < kVectorsPerLine; vector++)
                store(out + vector * kLanes, sums[row][panel][vector]);
        }
    }
}
