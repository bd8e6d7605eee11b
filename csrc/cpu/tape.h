// How Python calls kernels. A tape is a run of entries, each the address of a kernel, the size of
// its arguments in bytes, and the arguments: a struct whose every field is 8 bytes wide.
// An eager call is a tape of one entry, and a captured graph is a long tape.
#pragma once

#include "dtypes.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Exports `function`, which takes a const Args&, as kernel_<function>.
#define KERNEL(function, Args)                                                     \
    EXPORT void kernel_##function(const char* arguments, Index size) {             \
        if (size != sizeof(Args)) throw std::length_error("bad call: " #function); \
        function(load<Args>(arguments));                                           \
    }
