// Runs tapes for `isolated.py`, with a library of kernels that Python cannot load or must not
// trust. Each buffer has an allocation of exactly its size. Numbers are 8 bytes, and a text follows
// its size.
//
//   at the start   <- the runnable levels
//   for each tape  -> the kernels' names, and the buffers' sizes   <- the addresses of both
//                  -> the tape, and the buffers                    <- the refusal, and the buffers
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>

[[gnu::weak]] void disturb_tiles();  // of amx_model.cpp, if that is linked

namespace {

constexpr unsigned kSecondsPerTape = 120;

[[noreturn]] void fail(const char* reason) {
    fprintf(stderr, "%s\n", reason);
    _exit(1);
}

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
struct Buffer {
    explicit Buffer(size_t size) : size(size), data(static_cast<char*>(malloc(size))) {}
    ~Buffer() { free(data); }

    size_t size;
    char* data;
};
#else
// It ends at a page that faults. Before it lie bytes that are NaN in every type, and another such
// page.
struct Buffer {
    explicit Buffer(size_t size) : size(size), room((size / page + 2) * page) {
        void* all = mmap(nullptr, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        guard = static_cast<char*>(all) + page, data = guard + room - size;
        if (all == MAP_FAILED || mprotect(guard, room, PROT_READ | PROT_WRITE)) fail("no memory");
        std::fill(guard, data, '\xff');
    }

    ~Buffer() {
        if (std::count(guard, data, '\xff') != data - guard) fail("a write before a buffer");
        munmap(guard - page, room + 2 * page);
    }

    const size_t page = getpagesize(), size, room;
    char *guard, *data;
};
#endif

void receive(void* to, size_t size) {
    if (fread(to, 1, size, stdin) != size) _exit(0);
}

uint64_t receive_number() {
    uint64_t number;
    receive(&number, sizeof number);
    return number;
}

std::string receive_text() {
    std::string text(receive_number(), 0);
    receive(text.data(), text.size());
    return text;
}

template <class T>
void send_number(T number) {
    fwrite(&number, 8, 1, stdout);
}

void send_text(const std::string& text) {
    send_number(text.size());
    fwrite(text.data(), 1, text.size(), stdout);
}

}  // namespace

int main(int, char** arguments) {
    void* library = dlopen(arguments[1], RTLD_NOW);
    auto find = [=](const std::string& name) {
        void* symbol = library ? dlsym(library, name.c_str()) : nullptr;
        return symbol ? symbol : (fail(dlerror()), nullptr);
    };
    auto run_tape = reinterpret_cast<const char* (*)(const char*, int64_t)>(find("run_tape"));
    send_text(reinterpret_cast<const char* (*)()>(find("runnable_levels"))());
    for (;;) {
        fflush(stdout);
        std::deque<Buffer> buffers;
        for (auto left = receive_number(); left; left--) send_number(find(receive_text()));
        for (auto left = receive_number(); left; left--)
            send_number(buffers.emplace_back(receive_number()).data);
        fflush(stdout);

        const Buffer tape(receive_number());
        receive(tape.data, tape.size);
        for (const Buffer& buffer : buffers) receive(buffer.data, buffer.size);
        if (disturb_tiles) disturb_tiles();
        alarm(kSecondsPerTape);
        const char* refusal = run_tape(tape.data, tape.size);
        alarm(0);
        send_text(refusal ? refusal : "");
        for (; !buffers.empty(); buffers.pop_front())
            fwrite(buffers.front().data, 1, buffers.front().size, stdout);
        send_text("");  // the guards were whole
    }
}
