// The paged KV cache of ordinary attention.
//
// For each block and KV head, keys are a packed [block, head] matrix and values a packed [head,
// block] matrix. Both halves of attention therefore use the matmul of the linear layers. The head
// size is padded to a whole panel.
#pragma once

#include "panel.h"

struct Cache {
    FloatData keys;  // has the activations' dtype, even if the cache is int8
    void* values;
    Index kv_heads, block_size, head_size;
    // Null unless the cache is int8: [keys, values][scales, offsets][KV head][head size].
    const float* kv_scales;

    enum Part { kKeys, kValues };
    const float* scales(Part part, Index head) const {
        return kv_scales + (2 * part * kv_heads + head) * head_size;
    }
    const float* offsets(Part part, Index head) const { return scales(part, kv_heads + head); }

    // Calls visit with a value of the activations' type and a value of the cache's type.
    template <class Visit>
    void with_types(Visit visit) const {
        with_float_type(keys.dtype,
                        [&](auto type) { kv_scales ? visit(type, int8_t{}) : visit(type, type); });
    }

    Index padded_head() const { return round_up(head_size, kPanelRows); }
    Index page(Index block, Index head) const {
        return (block * kv_heads + head) * block_size * padded_head();
    }
};
