// A model of AMX, from the pseudocode in Intel's manual, for processors that lack it. Linked into a
// program, it catches each tile instruction as an illegal one, and carries it out. The library
// under test is therefore the one that ships. Where a processor would fault, this ends the process.
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

namespace {

constexpr int kTiles = 8, kMaxRows = 16, kMaxBytes = 64, kLanes = kMaxBytes / 4;
constexpr unsigned kFlushDenormals = 0x9fc0;  // with rounding to nearest, and no exceptions

using Floats = float __attribute__((vector_size(kMaxBytes)));
using Words = uint32_t __attribute__((vector_size(kMaxBytes)));

struct Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
};

thread_local Config config;
thread_local Words tiles[kTiles][kMaxRows];

void require(bool condition, const char* fault) {
    if (condition) return;
    fprintf(stderr, "AMX would fault: %s\n", fault);
    _exit(1);
}

void load_config(const void* from) {
    memcpy(&config, from, sizeof config);
    memset(tiles, 0, sizeof tiles);
    if (config.palette == 0) return void(config = {});
    require(config.palette == 1 && config.start_row == 0, "a wrong palette or first row");
    for (uint8_t byte : config.reserved) require(byte == 0, "a reserved byte is set");
    for (int tile = 0; tile < 16; tile++) {
        const int rows = config.rows[tile], bytes = config.bytes[tile];
        require(rows <= (tile < kTiles ? kMaxRows : 0) && bytes <= kMaxBytes,
                "a tile is too large");
        require((rows == 0) == (bytes == 0), "a tile is empty one way only");
    }
}

Words* rows_of(int tile) {
    require(tile < kTiles && config.rows[tile] > 0, "a tile is not configured");
    require(config.bytes[tile] % 4 == 0, "a row is not whole words");
    return tiles[tile];
}

void zero(int tile) { memset(rows_of(tile), 0, sizeof tiles[tile]); }

void load(int tile, const char* from, int64_t stride) {
    zero(tile);
    for (int row = 0; row < config.rows[tile]; row++)
        memcpy(rows_of(tile) + row, from + row * stride, config.bytes[tile]);
}

void store(int tile, char* to, int64_t stride) {
    const Words* rows = rows_of(tile);
    for (int row = 0; row < config.rows[tile]; row++)
        memcpy(to + row * stride, rows + row, config.bytes[tile]);
}

// The even and the odd products are summed apart, from zero. A product of bfloat16 is exact.
void add_pairs(Words& sums, const Words& left, const Words* right, int steps) {
    Floats even = {}, odd = {};
    for (int step = 0; step < steps; step++) {
        const Words pair = Words{} + left[step];
        even += Floats(pair << 16) * Floats(right[step] << 16);
        odd += Floats(pair & 0xffff0000) * Floats(right[step] & 0xffff0000);
    }
    sums = Words(Floats(sums) + (even + odd));
}

// Signed bytes on the left, and unsigned ones on the right.
void add_bytes(Words& sums, const Words& left, const Words* right, int steps) {
    for (int step = 0; step < steps; step++) {
        for (int shift = 0; shift < 32; shift += 8)
            sums += uint32_t(int8_t(left[step] >> shift)) * (right[step] >> shift & 255);
    }
}

void multiply(decltype(add_pairs) add, int sum, int left, int right) {
    Words *sums = rows_of(sum), *lefts = rows_of(left), *rights = rows_of(right);
    require(sum != left && sum != right && left != right, "a tile is used twice");
    require(config.rows[sum] == config.rows[left], "the heights differ");
    require(config.bytes[sum] == config.bytes[right], "the widths differ");
    require(config.bytes[left] == 4 * config.rows[right], "the depths differ");
    _mm_setcsr(kFlushDenormals);  // the return from the signal undoes this
    for (int row = 0; row < config.rows[sum]; row++) {
        add(sums[row], lefts[row], rights, config.rows[right]);
        for (int lane = config.bytes[sum] / 4; lane < kLanes; lane++) sums[row][lane] = 0;
    }
}

// An instruction with a VEX prefix of three bytes.
struct Instruction {
    explicit Instruction(const greg_t* registers) {
        static constexpr int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                         REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                         REG_R12, REG_R13, REG_R14, REG_R15};
        const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
        const bool is_vex = code[0] == 0xc4 && (code[1] & 0x1f) == 2 && (code[2] & 0x84) == 0;
        require(is_vex, "the illegal instruction is not AMX's");
        const int extensions = ~code[1], mode = code[4] >> 6;
        opcode = code[3] << 4 | (code[2] & 3);
        first = (extensions >> 4 & 8) | (code[4] >> 3 & 7);
        second = (extensions >> 2 & 8) | (code[4] & 7);
        third = ~code[2] >> 3 & 15;
        end = code + 5;
        if (mode == 3) return;
        int base = second;
        if (base % 8 == 4) {
            const int scaled = *end++, index = (extensions >> 3 & 8) | (scaled >> 3 & 7);
            base = (base & 8) | (scaled & 7);
            stride = index == 4 ? 0 : registers[kOrder[index]] << (scaled >> 6);
        }
        require(mode != 0 || base % 8 != 5, "the model lacks addresses without a base");
        int32_t offset = mode == 1 ? int8_t(*end) : 0;
        if (mode == 2) memcpy(&offset, end, 4);
        end += mode == 2 ? 4 : mode;
        address = reinterpret_cast<char*>(registers[kOrder[base]]) + offset;
    }

    int opcode;  // its last hexadecimal digit is the prefix: none, 66, F3 or F2
    int first, second, third;
    char* address = nullptr;
    int64_t stride = 0;  // the scaled index
    const uint8_t* end;
};

void execute(const Instruction& it) {
    if (it.opcode == 0x490 && it.address) return load_config(it.address + it.stride);
    if (it.opcode == 0x491) return void(memcpy(it.address + it.stride, &config, sizeof config));
    if (it.opcode == 0x493) return zero(it.first);
    if (it.opcode == 0x4b2) return store(it.first, it.address, it.stride);
    if (it.opcode == 0x4b3) return load(it.first, it.address, it.stride);
    if (it.opcode == 0x5c2) return multiply(add_pairs, it.first, it.second, it.third);
    if (it.opcode == 0x5e2) return multiply(add_bytes, it.first, it.second, it.third);
    require(false, "the model lacks the instruction");
}

[[gnu::constructor]] void catch_illegal_instructions() {
    struct sigaction action = {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t*, void* context) {
        greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
        const Instruction instruction(registers);
        execute(instruction);
        registers[REG_RIP] = reinterpret_cast<greg_t>(instruction.end);
    };
    sigaction(SIGILL, &action, nullptr);
}

}  // namespace

// Leaves this thread's tiles as another library may: released, or in other shapes.
void disturb_tiles() {
    static uint8_t calls;
    const Config other = {uint8_t(calls++ % 2), 0, {}, {4}, {1}};
    load_config(&other);
}
