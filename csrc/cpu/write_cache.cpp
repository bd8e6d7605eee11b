// Writing a step's keys and values into the paged cache.
#include "paged_cache.h"
#include "tape.h"
#include "thread_pool.h"

namespace {

struct WriteArgs {
    Cache cache;
    const void *key, *value;
    Index key_stride, value_stride;
    const int32_t* slot_mapping;
    Index tokens;
};

// One head of a key or a value, converted to the cache's type T.
template <class T, class A>
const T* to_store(const Cache& cache, Cache::Part part, Index head, const A* from) {
    if constexpr (std::is_same_v<T, A>) {
        return from;
    } else {
        thread_local Scratch wide_scratch, narrow_scratch[2];
        float* wide = wide_scratch.take(cache.head_size);
        T* narrow = narrow_scratch[part].take<T>(cache.head_size);
        const float *scales = cache.scales(part, head), *offsets = cache.offsets(part, head);
        convert(wide, from, cache.head_size);
        for (Index at = 0; at < cache.head_size; at++)
            wide[at] = wide[at] / scales[at] + offsets[at];
        convert(narrow, wide, cache.head_size);
        return narrow;
    }
}

template <class A, class T>
void write_token(const WriteArgs& args, Index head, Index token) {
    const Cache& cache = args.cache;
    if (args.slot_mapping[token] < cache.block_size) return;  // a padding token
    Index page = cache.page(args.slot_mapping[token] / cache.block_size, head);
    Index at = args.slot_mapping[token] % cache.block_size, size = cache.head_size;
    const T* key =
        to_store<T>(cache, Cache::kKeys, head,
                    static_cast<const A*>(args.key) + token * args.key_stride + head * size);
    const T* value =
        to_store<T>(cache, Cache::kValues, head,
                    static_cast<const A*>(args.value) + token * args.value_stride + head * size);
    T* keys = static_cast<T*>(cache.keys.address) + page;
    T* values = static_cast<T*>(cache.values) + page;
    Index row = at % kPanelRows;
    put_panel_row(keys + (at - row) * cache.padded_head(), row, key, size);
    const Index panel_size = kPanelRows * cache.block_size;
    for (Index first = 0; first < size; first += kPanelRows, values += panel_size) {
        for (row = 0; row < std::min(kPanelRows, size - first); row++)
            values[panel_offset<T>(row, at)] = value[first + row];
    }
}

void write_cache(const WriteArgs& args) {
    args.cache.with_types([&](auto type, auto stored) {
        // Each element lands in a different cache line, so count it as several.
        for_each_row(args.cache.kv_heads * args.tokens, 8 * args.cache.head_size, [&](Index row) {
            write_token<decltype(type), decltype(stored)>(args, row / args.tokens,
                                                          row % args.tokens);
        });
    });
}

}  // namespace

KERNEL(write_cache, WriteArgs)
