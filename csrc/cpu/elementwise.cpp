// Strided elementwise operators. They let a graph replay, without Python, the plain torch calls
// that a model makes between its layers.
#include <cmath>

#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

constexpr int kDimensions = 4;

// Numbered as in backends/cpu/aten.py.
enum class Operation : Index {
    kCopy,
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kPower,
    kNegate,
    kRelu,
    kSigmoid,
    kSilu,
    kTanh,
    kGelu,
    kGeluTanh,
    kCos,
    kSin,
    kRsqrt,
    // On integers alone
    kAnd,
    kOr,
    kShiftLeft,
    kShiftRight,
};

struct Operand {
    FloatData data;  // without an address, every element is `constant`
    double constant;
    Index strides[kDimensions];
};

struct ElementwiseArgs {
    Operation operation;
    Index sizes[kDimensions];
    Operand out, a, b;

    Index offset(const Operand& operand, Index row) const {
        Index offset = 0;
        for (int dimension = kDimensions - 2; dimension >= 0; row /= sizes[dimension--])
            offset += row % sizes[dimension] * operand.strides[dimension];
        return offset;
    }
};

int64_t integer_at(const FloatData& data, Index offset) {
    if (data.dtype == Dtype::kInt32) return static_cast<int32_t*>(data.address)[offset];
    return static_cast<int64_t*>(data.address)[offset];
}

void read_row(const Operand& from, Index offset, float* to, Index size) {
    Index stride = from.strides[kDimensions - 1];
    if (!from.data) {
        std::fill_n(to, size, float(from.constant));
    } else if (from.data.dtype >= Dtype::kInt32) {
        for (Index at = 0; at < size; at++) to[at] = integer_at(from.data, offset + at * stride);
    } else if (stride == 1) {
        from.data.read(offset, to, size);
    } else if (stride == 0) {
        from.data.read(offset, to, 1);
        std::fill_n(to, size, float(to[0]));
    } else {
        for (Index at = 0; at < size; at++) from.data.read(offset + at * stride, to + at, 1);
    }
}

void write_row(const Operand& to, Index offset, const float* from, Index size) {
    Index stride = to.strides[kDimensions - 1];
    if (stride == 1) return to.data.write(offset, from, size);
    for (Index at = 0; at < size; at++) to.data.write(offset + at * stride, from + at, 1);
}

void compute(Operation operation, float* a, const float* b, Index size) {
    auto vectors = [&](auto function) {
        for (Index at = 0; at < size; at += kLanes)
            store(a + at, function(load<Floats>(a + at), load<Floats>(b + at)));
    };
    auto scalars = [&](auto function) {
        for (Index at = 0; at < size; at++) a[at] = function(a[at], b[at]);
    };
    using V = Floats;
    switch (operation) {
        case Operation::kCopy: return;
        case Operation::kAdd: return vectors([](V x, V y) { return x + y; });
        case Operation::kSubtract: return vectors([](V x, V y) { return x - y; });
        case Operation::kMultiply: return vectors([](V x, V y) { return x * y; });
        case Operation::kDivide: return vectors([](V x, V y) { return x / y; });
        case Operation::kNegate: return vectors([](V x, V) { return -x; });
        case Operation::kRelu: return vectors([](V x, V) { return larger(V{}, x); });
        case Operation::kSigmoid: return vectors([](V x, V) { return sigmoid(x); });
        case Operation::kSilu: return vectors([](V x, V) { return x * sigmoid(x); });
        case Operation::kTanh: return vectors([](V x, V) { return hyperbolic_tangent(x); });
        case Operation::kGeluTanh: return vectors([](V x, V) { return gelu_tanh(x); });
        case Operation::kGelu: return vectors([](V x, V) { return x * normal_cdf(x); });
        case Operation::kPower:
            return scalars([](float x, float y) {
                return y == 2 ? x * x : y == 3 ? x * x * x : std::pow(x, y);
            });
        case Operation::kCos: return scalars([](float x, float) { return std::cos(x); });
        case Operation::kSin: return scalars([](float x, float) { return std::sin(x); });
        case Operation::kRsqrt: return scalars([](float x, float) { return 1 / std::sqrt(x); });
        default: return;
    }
}

// As in torch, a sum wraps, and a shift that is negative or too long shifts out every bit.
int64_t combine(Operation operation, int64_t a, int64_t b) {
    switch (operation) {
        case Operation::kAnd: return a & b;
        case Operation::kOr: return a | b;
        case Operation::kShiftLeft: return uint64_t(b) < 64 ? uint64_t(a) << b : 0;
        case Operation::kShiftRight: return a >> std::min<uint64_t>(b, 63);
        default: return uint64_t(a) + b;  // a copy adds 0
    }
}

void combine_integers(const ElementwiseArgs& args, Index row, Index size) {
    auto offset = [&](const Operand& operand, Index at) {
        return args.offset(operand, row) + at * operand.strides[kDimensions - 1];
    };
    auto value = [&](const Operand& operand, Index at) {
        return operand.data ? integer_at(operand.data, offset(operand, at))
                            : int64_t(operand.constant);
    };
    for (Index at = 0; at < size; at++) {
        int64_t result = combine(args.operation, value(args.a, at), value(args.b, at));
        if (args.out.data.dtype == Dtype::kInt32) {
            static_cast<int32_t*>(args.out.data.address)[offset(args.out, at)] = result;
        } else {
            static_cast<int64_t*>(args.out.data.address)[offset(args.out, at)] = result;
        }
    }
}

void elementwise(const ElementwiseArgs& args) {
    const Index size = args.sizes[kDimensions - 1];
    for_each_row(args.sizes[0] * args.sizes[1] * args.sizes[2], size, [&](Index row) {
        if (args.out.data.dtype >= Dtype::kInt32) return combine_integers(args, row, size);
        thread_local Scratch first, second;
        float *a = first.take(size), *b = second.take(size);
        read_row(args.a, args.offset(args.a, row), a, size);
        if (args.operation != Operation::kCopy && args.operation <= Operation::kPower)
            read_row(args.b, args.offset(args.b, row), b, size);
        compute(args.operation, a, b, size);
        write_row(args.out, args.offset(args.out, row), a, size);
    });
}

}  // namespace

KERNEL(elementwise, ElementwiseArgs)
