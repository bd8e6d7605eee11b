// Norms, rope and gated activations. Each reads a row once, works in float and rounds once.
#include <cmath>

#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

// Per-thread scratch for `parts` rows of floats, each followed by a vector of zeros.
class Rows {
public:
    Rows(Index parts, Index size) : size_(size), stride_(round_up(size, kLanes) + kLanes) {
        thread_local Scratch scratch;
        floats_ = scratch.take(parts * stride_);
    }

    float* operator[](Index part) const { return floats_ + part * stride_; }

    float* read(Index part, const FloatData& from, Index offset) const {
        from.read(offset, (*this)[part], size_);
        store((*this)[part] + size_, Floats{});
        return (*this)[part];
    }

private:
    Index size_, stride_;
    float* floats_;
};

// row = change(row, other), a vector at a time.
template <class Change>
INLINE void update(float* row, const float* other, Index size, Change change) {
    for (Index at = 0; at < size; at += kLanes)
        store(row + at, change(load<Floats>(row + at), load<Floats>(other + at)));
}

// The mean of term(x) over a row with zeros after it; term(0) must be 0.
template <class Term>
INLINE float mean_of(const float* row, Index size, Term term) {
    Floats sums{};
    for (Index at = 0; at < size; at += kLanes) sums += term(load<Floats>(row + at));
    return sum_of(sums) / size;
}

struct NormArgs {
    FloatData out, x, weight, bias;
    FloatData residual, sum;  // if given, x + residual is normalised, and also written to sum
    Index outer, outer_stride, inner, inner_stride, size;
    double epsilon;
    Index is_layer_norm;
};

void norm(const NormArgs& args) {
    const Index size = args.size;
    auto add = [](Floats a, Floats b) { return a + b; };
    for_each_row(args.outer * args.inner, size, [&](Index row) {
        Rows rows(2, size);
        Index offset = row / args.inner * args.outer_stride + row % args.inner * args.inner_stride;
        float* x = rows.read(0, args.x, offset);
        if (args.residual) {
            update(x, rows.read(1, args.residual, row * size), size, add);
            args.sum.write(row * size, x, size);
        }
        if (args.is_layer_norm) {
            float mean = mean_of(x, size, [](Floats value) { return value; });
            update(x, x, size, [=](Floats value, Floats) { return value - mean; });
            store(x + size, Floats{});
        }
        float variance = mean_of(x, size, [](Floats value) { return value * value; });
        float scale = 1 / std::sqrt(variance + float(args.epsilon));
        if (args.weight) {
            auto weigh = [=](Floats value, Floats weight) { return value * scale * weight; };
            update(x, rows.read(1, args.weight, 0), size, weigh);
        } else {
            update(x, x, size, [=](Floats value, Floats) { return value * scale; });
        }
        if (args.bias) update(x, rows.read(1, args.bias, 0), size, add);
        args.out.write(row * size, x, size);
    });
}

struct MeanArgs {
    FloatData out, x;
    Index rows, size;
};

void mean(const MeanArgs& args) {
    for_each_row(args.rows, args.size, [&](Index row) {
        Rows rows(1, args.size);
        float* x = rows.read(0, args.x, row * args.size);
        x[0] = mean_of(x, args.size, [](Floats value) { return value; });
        args.out.write(row, x, 1);
    });
}

struct RopeArgs {
    FloatData out, x, table;
    const int64_t* positions;  // [tokens][axes]
    const int64_t* pair_axes;  // the position axis of each pair, if there are several
    Index axes, tokens, x_stride, width, head_size, table_rows, rotary_size, halves;
};

// Rotates the pairs (head[step * i], head[step * i + gap]).
template <int Step>
INLINE void rotate(float* head, Index gap, const float* __restrict cos_sin, Index pairs) {
    float* __restrict first = head, * __restrict second = head + gap;
    for (Index pair = 0; pair < pairs; pair++) {
        float a = first[Step * pair], b = second[Step * pair];
        float cos = cos_sin[pair], sin = cos_sin[pairs + pair];
        first[Step * pair] = a * cos - b * sin;
        second[Step * pair] = b * cos + a * sin;
    }
}

void rope(const RopeArgs& args) {
    require_below(args.positions, args.tokens * args.axes, args.table_rows,
                  "a position is outside the rope table");
    const Index pairs = args.rotary_size / 2;
    for_each_row(args.tokens, args.width, [&](Index token) {
        Rows rows(3, args.width);
        float* x = rows.read(0, args.x, token * args.x_stride);
        const int64_t* positions = args.positions + token * args.axes;
        args.table.read(positions[0] * args.rotary_size, rows[1], args.rotary_size);
        for (Index axis = 1; axis < args.axes; axis++) {
            if (positions[axis] == positions[0]) continue;  // always so for text tokens
            args.table.read(positions[axis] * args.rotary_size, rows[2], args.rotary_size);
            for (Index at = 0; at < args.rotary_size; at++)
                if (args.pair_axes[at % pairs] == axis) rows[1][at] = rows[2][at];
        }
        for (float* head = x; head < x + args.width; head += args.head_size)
            args.halves ? rotate<1>(head, pairs, rows[1], pairs)
                        : rotate<2>(head, 1, rows[1], pairs);
        args.out.write(token * args.width, x, args.width);
    });
}

struct SwigluArgs {
    FloatData out, x;
    Index rows, x_stride, size;
};

void swiglu(const SwigluArgs& args) {
    for_each_row(args.rows, 2 * args.size, [&](Index row) {
        Rows rows(2, args.size);
        float* gate = rows.read(0, args.x, row * args.x_stride);
        float* up = rows.read(1, args.x, row * args.x_stride + args.size);
        update(gate, up, args.size,
               [](Floats gate, Floats up) { return gate * sigmoid(gate) * up; });
        args.out.write(row * args.size, gate, args.size);
    });
}

// Numbered as in backends/cpu/backend.py.
enum class GateFunction : Index { kSilu, kGelu, kGeluTanh };

struct GatedArgs {
    SwigluArgs tensors;
    GateFunction function;
    Index is_interleaved;
    double limit, alpha, beta;
};

void gated_activation(const GatedArgs& args) {
    const SwigluArgs& tensors = args.tensors;
    const Index size = tensors.size;
    const Floats limit = splat(args.limit);
    const float alpha = args.alpha, beta = args.beta;
    for_each_row(tensors.rows, 2 * size, [&](Index row) {
        Rows rows(4, size);
        float* gate = rows.read(0, tensors.x, row * tensors.x_stride);
        float* up = rows.read(1, tensors.x, row * tensors.x_stride + size);
        if (args.is_interleaved) {
            float* pairs = rows[2];  // and the next part
            std::copy_n(up, size, std::copy_n(gate, size, pairs));
            for (Index at = 0; at < size; at++)
                gate[at] = pairs[2 * at], up[at] = pairs[2 * at + 1];
        }
        auto activate = [&](auto function) {
            update(gate, up, size, [=](Floats gate, Floats up) {
                up = up > limit ? limit : larger(-limit, up);
                return function(gate > limit ? limit : gate) * (up + beta);
            });
        };
        switch (args.function) {
            case GateFunction::kSilu:
                activate([=](Floats x) { return x * sigmoid(alpha * x); });
                break;
            case GateFunction::kGelu: activate([](Floats x) { return x * normal_cdf(x); }); break;
            case GateFunction::kGeluTanh: activate([](Floats x) { return gelu_tanh(x); }); break;
        }
        tensors.out.write(row * size, gate, size);
    });
}

}  // namespace

KERNEL(norm, NormArgs)
KERNEL(mean, MeanArgs)
KERNEL(rope, RopeArgs)
KERNEL(swiglu, SwigluArgs)
KERNEL(gated_activation, GatedArgs)
