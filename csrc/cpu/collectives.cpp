// Collectives between the processes of one host, through memory that all of them map.
//
// Each rank has a mailbox with two slots. A message goes in rounds of one slot: a rank fills its
// slot, counts the round, waits until all ranks have counted it, and reads their slots. Rounds
// alternate between the slots. A rank can be only one round ahead of another, so it never fills a
// slot that is still being read.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <string>
#include <thread>

#include "tape.h"
#include "thread_pool.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsPerYield = 64;  // the awaited rank may need this core
// Long enough that the watchdog sees a waiting rank as idle.
constexpr timespec kSleepTime = {0, 500'000'000};
constexpr Index kHeaderBytes = 256;  // as in backends/cpu/collectives.py
constexpr Index kBytesPerTask = 16384;

enum class Collective : Index { kAllReduce, kReduceScatter, kAllGather };

// The start of a mailbox. It is all zeros at first.
struct Header {
    std::atomic<uint32_t> rounds;
    std::atomic<uint32_t> sleepers;  // ranks that wait for `rounds` in a futex
    std::atomic<uint32_t> has_failed;
    Index calls[2];  // for each slot: the collective and its size, which all ranks must share
};

struct Group {
    char* mailboxes;
    Index mailbox_bytes, rank, ranks;
    Index file;  // in which each living rank locks the byte at its number
    double timeout_seconds;

    Index slot_bytes() const { return (mailbox_bytes - kHeaderBytes) / 2; }
    Header& header(Index of) const {
        return *reinterpret_cast<Header*>(mailboxes + of * mailbox_bytes);
    }
};

// The ranks are out of step from here on, so this rank's later collectives fail too.
[[noreturn]] void fail(const Group& group, Index peer, const std::string& problem) {
    group.header(group.rank).has_failed = true;
    throw std::runtime_error("Rank " + std::to_string(peer) + " of a group of " +
                             std::to_string(group.ranks) + " " + problem);
}

bool has_ended(const Group& group, Index peer) {
    struct flock lock = {};
    lock.l_type = F_WRLCK;
    lock.l_start = peer;
    lock.l_len = 1;
    return fcntl(group.file, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

// Returns once the peer has counted more than `round` rounds.
void await_peer(const Group& group, Index peer, uint32_t round) {
    Header& header = group.header(peer);
    auto is_behind = [&] { return header.rounds.load() == round; };
    if (!is_behind()) return;
    const auto start = Clock::now();
    while (Clock::now() - start < kSpinTime) {
        for (int spins = 0; spins < kSpinsPerYield; spins++) {
            if (!is_behind()) return;
            pause_spinning();
        }
        std::this_thread::yield();
    }
    for (;;) {
        header.sleepers++;
        syscall(SYS_futex, &header.rounds, FUTEX_WAIT, round, &kSleepTime);
        header.sleepers--;
        // Asked first, because a peer may count its last round and then end.
        const bool is_lost = is_behind() && (header.has_failed || has_ended(group, peer));
        if (!is_behind()) return;
        if (is_lost)
            fail(group, peer, "has ended or failed before a collective. Its log has the cause.");
        if (std::chrono::duration<double>(Clock::now() - start).count() > group.timeout_seconds)
            fail(group, peer,
                 "has not joined a collective in time. If it is only slow, raise "
                 "--distributed-timeout-seconds.");
    }
}

class Round {
public:
    explicit Round(const Group& group) : group_(group), number_(group.header(group.rank).rounds) {
        if (group.header(group.rank).has_failed)
            fail(group, group.rank, "has failed in an earlier collective. Start the engine again.");
    }

    char* slot(Index rank) const {
        const Index offset = kHeaderBytes + number_ % 2 * group_.slot_bytes();
        return group_.mailboxes + rank * group_.mailbox_bytes + offset;
    }

    // Publishes this rank's slot, and waits for those of the others.
    void exchange(Collective collective, Index bytes) const {
        Header& own = group_.header(group_.rank);
        const Index call = bytes * 4 + static_cast<Index>(collective);
        own.calls[number_ % 2] = call;
        own.rounds = number_ + 1;
        if (own.sleepers) syscall(SYS_futex, &own.rounds, FUTEX_WAKE, INT_MAX);
        for (Index peer = 0; peer < group_.ranks; peer++) {
            await_peer(group_, peer, number_);
            if (group_.header(peer).calls[number_ % 2] != call)
                fail(group_, peer,
                     "is in another collective, or in one of another size. Every rank must make "
                     "the same collectives in the same order.");
        }
    }

private:
    const Group& group_;
    const uint32_t number_;
};

// Calls body(first, count) on the kernels' threads, for parts of `total` items of `item_bytes`.
template <class Body>
void for_each_part(Index total, Index item_bytes, const Body& body) {
    const Index step = kBytesPerTask / item_bytes;
    parallel_for(divide_up(total, step),
                 [&](Index task) { body(task * step, std::min(step, total - task * step)); });
}

// Sums in float32 and in rank order, so the result is the same on all ranks and in any batch.
template <class T>
void sum_slots(T* out, const Round& round, Index ranks, Index offset, Index count) {
    const T* first = reinterpret_cast<const T*>(round.slot(0)) + offset;
    const Index stride = (round.slot(1) - round.slot(0)) / sizeof(T);
    auto sum = [=](auto read) {
        Floats total = read(first);
        for (Index rank = 1; rank < ranks; rank++) total += read(first + rank * stride);
        return total;
    };
    Index at = 0;
    for (; at + kLanes <= count; at += kLanes)
        store_floats(out + at, sum([=](const T* from) { return load_floats(from + at); }));
    if (at == count) return;
    T tail[kLanes] = {};
    store_floats(tail, sum([&](const T* from) {
                     convert(tail, from + at, count - at);
                     return load_floats(tail);
                 }));
    convert(out + at, tail, count - at);
}

struct ReduceArgs {
    FloatData out;  // may be x
    const void* x;
    Index count;   // of out
    Index shares;  // of that size in x: 1 for an all-reduce, or one for each rank
    Group group;
};

void reduce_ranks(const ReduceArgs& args) {
    const Group& group = args.group;
    const bool scatters = args.shares > 1;
    with_float_type(args.out.dtype, [&](auto type) {
        using T = decltype(type);
        T* out = static_cast<T*>(args.out.address);
        const T* x = static_cast<const T*>(args.x);
        const Index step = group.slot_bytes() / sizeof(T) / args.shares;
        for (Index done = 0; done < args.count; done += step) {
            const Index count = std::min(step, args.count - done);
            const Round round(group);
            T* own = reinterpret_cast<T*>(round.slot(group.rank));
            for_each_part(count, sizeof(T), [&](Index at, Index size) {
                for (Index share = 0; share < args.shares; share++)
                    convert(own + share * step + at, x + share * args.count + done + at, size);
            });
            round.exchange(scatters ? Collective::kReduceScatter : Collective::kAllReduce,
                           args.count * sizeof(T));
            const Index offset = scatters ? group.rank * step : 0;
            for_each_part(count, sizeof(T), [&](Index at, Index size) {
                sum_slots(out + done + at, round, group.ranks, offset + at, size);
            });
        }
    });
}

struct GatherArgs {
    char* out;      // [rows, ranks, row_bytes]
    const char* x;  // [rows, row_bytes]
    Index bytes, row_bytes;
    Group group;
};

void gather_ranks(const GatherArgs& args) {
    const Group& group = args.group;
    for (Index done = 0; done < args.bytes; done += group.slot_bytes()) {
        const Index bytes = std::min(group.slot_bytes(), args.bytes - done);
        const Round round(group);
        for_each_part(bytes, 1, [&](Index at, Index size) {
            std::memcpy(round.slot(group.rank) + at, args.x + done + at, size);
        });
        round.exchange(Collective::kAllGather, args.bytes);
        for_each_part(bytes, 1, [&](Index at, Index size) {
            for (const Index end = at + size; at < end; at += size) {
                const Index row = (done + at) / args.row_bytes;
                const Index column = (done + at) % args.row_bytes;
                size = std::min(end - at, args.row_bytes - column);
                char* to = args.out + row * group.ranks * args.row_bytes + column;
                for (Index rank = 0; rank < group.ranks; rank++)
                    std::memcpy(to + rank * args.row_bytes, round.slot(rank) + at, size);
            }
        });
    }
}

struct ShardArgs {
    int64_t* out;  // [2, count]: the shard's nearest row, and whether that is the id's own
    const int64_t* ids;
    Index count, first, rows;
};

void find_in_shard(const ShardArgs& args) {
    for (Index at = 0; at < args.count; at++) {
        const Index wanted = args.ids[at] - args.first;
        args.out[at] = std::clamp<Index>(wanted, 0, args.rows - 1);
        args.out[args.count + at] = args.out[at] == wanted;
    }
}

}  // namespace

KERNEL(reduce_ranks, ReduceArgs)
KERNEL(gather_ranks, GatherArgs)
KERNEL(find_in_shard, ShardArgs)
