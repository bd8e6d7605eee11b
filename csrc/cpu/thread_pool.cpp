#include "thread_pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;

// Longer than the engine's work between two steps, so that threads sleep only in an idle engine.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsPerYield = 256;

// A job ends when its tasks are done, without waiting for every thread. A thread that has lost its
// core to another process therefore delays nothing, unless it holds a task.
struct {
    void (*run)(const void*, Index);
    const void* context;
    Index count;
    alignas(64) std::atomic<Index> unclaimed{0};
    alignas(64) std::atomic<Index> unfinished{0};
} job;

alignas(64) std::atomic<int> threads{1}, sleepers{0}, wake_calls{0};
int started_threads = 1;

void relax(int spins) {
    if (spins % kSpinsPerYield == 0) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
}

void work_while_tasks_remain() {
    while (job.unclaimed.load(std::memory_order_relaxed) > 0) {
        Index left = job.unclaimed.fetch_sub(1);
        if (left <= 0) return;
        job.run(job.context, job.count - left);
        job.unfinished.fetch_sub(1);
    }
}

void serve(int number) {
    pthread_setname_np(pthread_self(), "cann-kernels");
    auto has_work = [=] { return number < threads.load() && job.unclaimed.load() > 0; };
    for (;;) {
        auto sleep_at = Clock::time_point::max();
        for (int spins = 1; !has_work(); spins++) {
            relax(spins);
            if (spins % kSpinsPerYield != 0) continue;
            auto now = Clock::now();
            sleep_at = std::min(sleep_at, now + kSpinTime);
            if (now < sleep_at && number < threads.load()) continue;
            int calls = wake_calls.load();
            sleepers++;
            if (!has_work()) syscall(SYS_futex, &wake_calls, FUTEX_WAIT_PRIVATE, calls, nullptr);
            sleepers--;
            sleep_at = Clock::time_point::max();
        }
        work_while_tasks_remain();
    }
}

// A forked child inherits the counters but none of the threads.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
    started_threads = threads = 1;
    sleepers = 0;
});

}  // namespace

int thread_count() { return threads.load(std::memory_order_relaxed); }

void set_thread_count(int count) {
    for (; started_threads < count; started_threads++) std::thread(serve, started_threads).detach();
    threads = count;
}

void run_tasks(Index count, void (*run)(const void*, Index), const void* context) {
    if (count <= 1 || thread_count() == 1) {
        for (Index task = 0; task < count; task++) run(context, task);
        return;
    }
    job.run = run;
    job.context = context;
    job.count = count;
    job.unfinished = count;
    job.unclaimed = count;
    if (sleepers.load() > 0) {
        wake_calls++;
        syscall(SYS_futex, &wake_calls, FUTEX_WAKE_PRIVATE, INT_MAX);
    }
    work_while_tasks_remain();
    for (int spins = 1; job.unfinished.load() > 0; spins++) relax(spins);
}
