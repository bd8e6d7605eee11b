// Which SIMD levels this processor and its operating system can run.
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <string>

#include "tape.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace {

constexpr bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

#if defined(__x86_64__)

// CPUID's leaf 7, for the features that older compilers have no name for.
struct Features {
    explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Linux ends a process that uses tiles without its permission. That covers all threads, and
// outlasts a fork. It is refused before Linux 5.16, and if a signal stack is too small for tiles.
bool may_use_amx() {
    constexpr uint64_t kAmxBf16 = 1 << 22, kAmxTile = 1 << 24, kAmxInt8 = 1 << 25;
    constexpr long kTileConfigState = 17, kTileDataState = 18, kRequestPermission = 0x1023;
    if (!has_all(Features(0).edx, kAmxBf16 | kAmxTile | kAmxInt8)) return false;
    uint32_t saved_states;
    asm volatile("xgetbv" : "=a"(saved_states) : "c"(0) : "edx");
    if (!has_all(saved_states, 1 << kTileConfigState | 1 << kTileDataState)) return false;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileDataState) == 0;
}

std::string vector_levels() {
    constexpr uint64_t kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;
    const uint64_t recent = Features(0).eax >= 1 ? Features(1).eax : 0;
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    const bool avx512_bf16 = avx512_vnni && has_all(recent, kAvx512Bf16);
    std::string levels;
    if (avx512_bf16 && may_use_amx()) levels += "amx ";
    if (avx512_bf16) levels += "avx512_bf16 ";
    if (avx512_vnni) levels += "avx512_vnni ";
    if (avx512) levels += "avx512 ";
    if (avx2 && has_all(recent, kAvxVnni)) levels += "avx2_vnni ";
    if (avx2) levels += "avx2 ";
    return levels;
}

#elif defined(__aarch64__)

std::string vector_levels() {
    constexpr uint64_t kI8mm = 1 << 13, kBf16 = 1 << 14;  // older headers lack these
    if (!has_all(getauxval(AT_HWCAP), HWCAP_ASIMDDP)) return "neon ";
    if (!has_all(getauxval(AT_HWCAP2), kI8mm | kBf16)) return "neon_dot neon ";
    return "neon_i8mm neon_dot neon ";
}

#else

std::string vector_levels() { return ""; }

#endif

}  // namespace

// The levels' names, best first.
EXPORT const char* runnable_levels() {
    static const std::string levels = vector_levels() + "portable";
    return levels.c_str();
}
