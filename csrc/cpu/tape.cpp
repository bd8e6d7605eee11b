#include "tape.h"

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
