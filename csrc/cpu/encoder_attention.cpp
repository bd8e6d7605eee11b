// Bidirectional attention within each span of tokens, with no KV cache.
#include "matmul.h"
#include "tape.h"
#include "thread_pool.h"
#include "vector_math.h"

namespace {

constexpr Index kRowsAtOnce = 48, kKeysAtOnce = 256;

struct EncoderArgs {
    FloatData out;
    const void *query, *key, *value;  // of out's type
    Index query_stride, key_stride, value_stride, heads, kv_heads, head_size;
    const int32_t* starts;  // of each span, then the total
    Index spans;
    double scale;
    Index window;  // 0: none
};

// One head of one span. Its keys and values are packed once, for all of its queries.
template <class T>
class Head {
public:
    Head(const EncoderArgs& args, Index span, Index head)
        : args_(args),
          first_(args.starts[span]),
          length_(args.starts[span + 1] - first_),
          padded_(round_up(length_, kPanelRows)),
          width_(round_up(args.head_size, kPanelRows)),
          head_(head) {
        thread_local Scratch keys, values;
        keys_ = keys.take<T>(padded_ * width_);
        values_ = values.take<T>(padded_ * width_);
        std::fill_n(keys_, padded_ * width_, T{});
        std::fill_n(values_, padded_ * width_, T{});
        const Index column = head / (args.heads / args.kv_heads) * args.head_size;
        for (Index at = 0; at < length_; at++) {
            const Index row = at % kPanelRows, token = first_ + at;
            auto* key = static_cast<const T*>(args.key) + token * args.key_stride + column;
            auto* value = static_cast<const T*>(args.value) + token * args.value_stride + column;
            put_panel_row(keys_ + (at - row) * width_, row, key, args.head_size);
            for (Index start = 0; start < args.head_size; start += kPanelRows) {
                T* panel = values_ + start * padded_;
                for (Index lane = 0; lane < std::min(kPanelRows, args.head_size - start); lane++)
                    panel[panel_offset<T>(lane, at)] = value[start + lane];
            }
        }
    }

    void attend(Index first_row, Index rows) const {
        thread_local Scratch query_scratch, score_scratch, weight_scratch, sum_scratch;
        const Index reach = args_.window ? args_.window - 1 : length_, size = args_.head_size;
        const Index first_key = std::max<Index>(0, first_row - reach) / kPanelRows * kPanelRows;
        const Index keys =
            std::min(padded_, round_up(first_row + rows + reach, kPanelRows)) - first_key;
        const Index stride = keys | kPanelRows;  // odd, so that rows share no cache sets
        Left<T>* queries = query_scratch.take<Left<T>>(rows * width_);
        float* scores = score_scratch.take(rows * stride);
        Left<T>* weights = weight_scratch.take<Left<T>>(rows * stride);
        float *sums = sum_scratch.take(rows * width_), totals[kRowsAtOnce];

        std::fill_n(queries, rows * width_, Left<T>{});
        for (Index row = 0; row < rows; row++) {
            const Index offset = (first_ + first_row + row) * args_.query_stride + head_ * size;
            convert(queries + row * width_, static_cast<const T*>(args_.query) + offset, size);
        }
        multiply<T>({queries, width_, rows, keys_ + first_key * width_, kPanelRows * width_,
                     keys / kPanelRows, round_up(size, 2), scores, stride, false, nullptr});
        for (Index row = 0; row < rows; row++) {
            float* own = scores + row * stride;
            const Index at = first_row + row - first_key;
            std::fill(own, own + std::max<Index>(0, at - reach), -kInfinity);
            std::fill(own + std::min(length_ - first_key, at + reach + 1), own + keys, -kInfinity);
            totals[row] = softmax_weights(own, weights + row * stride, keys);
        }
        for (Index key = 0; key < keys; key += kKeysAtOnce)
            multiply<T>({weights + key, stride, rows, values_ + (first_key + key) * kPanelRows,
                         kPanelRows * padded_, width_ / kPanelRows,
                         std::min(kKeysAtOnce, keys - key), sums, width_, key > 0, nullptr});
        for (Index row = 0; row < rows; row++) {
            float* own = sums + row * width_;
            for (Index at = 0; at < width_; at += kLanes)
                store(own + at, load<Floats>(own + at) * (1 / totals[row]));
            args_.out.write(((first_ + first_row + row) * args_.heads + head_) * size, own, size);
        }
    }

private:
    // Writes the softmax's weights relative to the highest score, and returns their sum.
    float softmax_weights(const float* scores, Left<T>* weights, Index count) const {
        const Floats to_exponent = splat(args_.scale * kLog2E);
        Floats highest = splat(-kInfinity), total{};
        for (Index at = 0; at < count; at += kLanes)
            highest = larger(load<Floats>(scores + at), highest);
        const Floats offset = -max_of(highest) * to_exponent;
        for (Index at = 0; at < count; at += kLanes) {
            Floats weight =
                power_of_two(multiply_add(load<Floats>(scores + at), to_exponent, offset));
            store_floats(weights + at, weight);
            total += weight;
        }
        return sum_of(total);
    }

    const EncoderArgs& args_;
    const Index first_, length_, padded_, width_, head_;
    T *keys_, *values_;
};

void encoder_attention(const EncoderArgs& args) {
    const Index heads = args.spans * args.heads;
    // With too few heads for the threads, several tasks share a head, and each packs it again.
    const Index parts = heads ? divide_up(2 * thread_count(), heads) : 0;
    with_float_type(args.out.dtype, [&](auto type) {
        parallel_for(heads * parts, [&](Index task) {
            const Index span = task / parts / args.heads;
            const Index length = args.starts[span + 1] - args.starts[span];
            Index row = task % parts * kRowsAtOnce;
            if (row >= length) return;
            const Head<decltype(type)> head(args, span, task / parts % args.heads);
            for (; row < length; row += parts * kRowsAtOnce)
                head.attend(row, std::min(kRowsAtOnce, length - row));
        });
    });
}

}  // namespace

KERNEL(encoder_attention, EncoderArgs)
