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

constexpr int kMaxThreads = 1024;

// A job ends when its tasks are done, without waiting for every thread. A thread that has lost its
// core to another process therefore delays nothing, unless it holds a task.
struct {
    void (*run)(const void*, Index);
    const void* context;
    Index count, shares;
    TaskOrder order;
    alignas(64) std::atomic<Index> unfinished{0};
} job;

// A thread takes the tasks of its own share from the front, and then those of others from the back.
class alignas(64) Share {
public:
    void fill(Index tasks) { range_.store({0, uint32_t(tasks)}, std::memory_order_release); }

    bool has_tasks() const {
        const Range range = range_.load();
        return range.front < range.back;
    }

    // A position in the share, or -1 if it is empty.
    Index take(bool from_front) {
        for (Range range = range_.load(); range.front < range.back;) {
            const Range rest{range.front + from_front, range.back - !from_front};
            if (range_.compare_exchange_weak(range, rest))
                return from_front ? range.front : rest.back;
        }
        return -1;
    }

private:
    struct alignas(8) Range {
        uint32_t front, back;
    };
    std::atomic<Range> range_{Range{0, 0}};
} shares[kMaxThreads];

alignas(64) std::atomic<int> threads{1}, sleepers{0}, wake_calls{0};
int started_threads = 1;

void relax(int spins) {
    if (spins % kSpinsPerYield == 0) return std::this_thread::yield();
    pause_spinning();
}

void work_while_tasks_remain(int number) {
    const int count = thread_count();
    for (int step = 0; step < count; step++) {
        const int share = (number + step) % count;
        Index done = 0;
        // The job is read only with a task in hand, as it may otherwise be replaced.
        for (Index at; (at = shares[share].take(step == 0)) >= 0; done++) {
            job.run(job.context, job.order == TaskOrder::kInterleaved
                                     ? at * job.shares + share
                                     : split_point(job.count, job.shares, share) + at);
        }
        if (done) job.unfinished.fetch_sub(done);
    }
}

void serve(int number) {
    pthread_setname_np(pthread_self(), "cann-kernels");
    auto has_work = [=] { return number < threads.load() && shares[number].has_tasks(); };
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
        work_while_tasks_remain(number);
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
    count = std::min(count, kMaxThreads);
    for (; started_threads < count; started_threads++) std::thread(serve, started_threads).detach();
    threads = count;
}

void run_tasks(Index count, TaskOrder order, void (*run)(const void*, Index), const void* context) {
    if (count <= 1 || thread_count() == 1) {
        for (Index task = 0; task < count; task++) run(context, task);
        return;
    }
    job.run = run;
    job.context = context;
    job.count = count;
    job.order = order;
    const Index used = job.shares = std::min<Index>(count, thread_count());
    job.unfinished.store(count, std::memory_order_relaxed);
    for (Index share = used - 1; share >= 0; share--) {
        shares[share].fill(order == TaskOrder::kInterleaved ? divide_up(count - share, used)
                                                            : split_point(count, used, share + 1) -
                                                                  split_point(count, used, share));
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);  // or a thread could fall asleep unseen
    if (sleepers.load() > 0) {
        wake_calls++;
        syscall(SYS_futex, &wake_calls, FUTEX_WAKE_PRIVATE, INT_MAX);
    }
    work_while_tasks_remain(0);
    for (int spins = 1; job.unfinished.load() > 0; spins++) relax(spins);
}
