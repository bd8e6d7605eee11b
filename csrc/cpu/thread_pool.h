// The threads that kernels share, and their scratch memory.
#pragma once

#include <vector>

#include "dtypes.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

// How tasks are divided among the threads at first. A thread that runs out takes from the others.
enum class TaskOrder {
    kConsecutive,  // a thread's next task follows its last, so that what it prefetched is of use
    kInterleaved,  // for tasks that are sorted by falling cost
};

inline void pause_spinning() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
}

int thread_count();
void set_thread_count(int count);
void run_tasks(Index count, TaskOrder order, void (*run)(const void* context, Index task),
               const void* context);

// Calls body(0) to body(count - 1) on the threads.
template <class Body>
void parallel_for(Index count, const Body& body, TaskOrder order = TaskOrder::kConsecutive) {
    run_tasks(
        count, order,
        [](const void* context, Index task) { (*static_cast<const Body*>(context))(task); }, &body);
}

// The first index of `part`, when `total` items are split evenly into `parts`.
constexpr Index split_point(Index total, Index parts, Index part) { return total * part / parts; }

// Calls body(row) for each row. Small jobs stay on one thread: sharing costs about a microsecond.
template <class Body>
void for_each_row(Index rows, Index elements_per_row, const Body& body) {
    constexpr Index kElementsPerTask = 6144;
    Index tasks =
        std::clamp<Index>(rows * elements_per_row / kElementsPerTask, 1, 8 * thread_count());
    if (tasks > thread_count()) tasks -= tasks % thread_count();  // so that all end together
    tasks = std::min(tasks, rows);
    parallel_for(tasks, [&](Index task) {
        Index end = split_point(rows, tasks, task + 1);
        for (Index row = split_point(rows, tasks, task); row < end; row++) body(row);
    });
}

// A buffer that only grows, aligned to cache lines. Declare it thread_local. One vector past the
// count is addressable, so loops need no scalar tail. The contents are arbitrary.
class Scratch {
public:
    template <class T = float>
    T* take(Index count) {
        size_t lines = count * sizeof(T) / sizeof(Line) + 2;
        if (lines_.size() < lines) lines_ = std::vector<Line>(lines);
#if defined(__SANITIZE_ADDRESS__)  // catch reads past the extra vector, or of unset values
        const size_t promised = count * sizeof(T) + sizeof(Floats);
        ASAN_POISON_MEMORY_REGION(lines_.data(), lines_.size() * sizeof(Line));
        ASAN_UNPOISON_MEMORY_REGION(lines_.data(), promised);
        std::memset(lines_.data(), 0xff, promised);
#endif
        return reinterpret_cast<T*>(lines_.data());
    }

private:
    struct alignas(64) Line {
        char bytes[64];
    };
    std::vector<Line> lines_;
};
