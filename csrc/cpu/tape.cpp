#include "tape.h"

#include <sys/auxv.h>

#include <mutex>
#include <string>

#include "thread_pool.h"

namespace {

std::mutex tape_mutex;  // the pool runs one job at a time

struct ThreadArgs {
    Index count;
};

void use_threads(const ThreadArgs& args) { set_thread_count(args.count); }

}  // namespace

KERNEL(use_threads, ThreadArgs)

// Returns null, or the reason why a kernel refused its arguments.
EXPORT const char* run_tape(const char* tape, Index size) {
    struct Entry {
        void (*kernel)(const char*, Index);
        Index size;
    };
    std::lock_guard<std::mutex> lock(tape_mutex);
    try {
        for (const char* end = tape + size; tape < end;) {
            auto entry = load<Entry>(tape);
            entry.kernel(tape + sizeof entry, entry.size);
            tape += sizeof entry + entry.size;
        }
    } catch (const std::exception& error) {
        thread_local std::string reason;
        return (reason = error.what()).c_str();
    }
    return nullptr;
}

// The levels that this processor and its operating system can run, best first.
EXPORT const char* runnable_levels() {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (!avx512) return "avx2 portable";
    if (!__builtin_cpu_supports("avx512vnni")) return "avx512 avx2 portable";
    if (!__builtin_cpu_supports("avx512bf16")) return "avx512_vnni avx512 avx2 portable";
    return "avx512_bf16 avx512_vnni avx512 avx2 portable";
#elif defined(__aarch64__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "neon_dot neon portable" : "neon portable";
#else
    return "portable";
#endif
}
