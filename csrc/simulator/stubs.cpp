// Calls with no effect on a simulated device, and calls that it refuses.
#include <dlfcn.h>

#include <cstring>
#include <string>
#include <unordered_set>

#include "runtime.h"

EXPORT int aclsysGetVersionStr(const char* package, char* version) {
    strcpy(version, strcmp(package, "driver") ? "9.2.0" : "26.1.0");
    return kSuccess;
}
// The older call, by which operators choose their kernels. Its struct begins with the string.
EXPORT int aclsysGetCANNVersion(int package, char* version) {
    constexpr int kDriver = 7;
    return aclsysGetVersionStr(package == kDriver ? "driver" : "", version);
}
EXPORT size_t aclGetCompileoptSize() { return sizeof "disable"; }
EXPORT int aclGetCompileopt(int, char* value) {
    strcpy(value, "disable");
    return kSuccess;
}

EXPORT int aclrtGetSysParamOpt(int, int64_t* value) {
    *value = 0;
    return kSuccess;
}

// A CUDA build of torch registers allocator options that torch_npu registers again as it loads,
// which aborts the process. So torch's options are removed during the import, and then restored.
EXPORT void simulator_put_allocator_options(void* libc10, bool aside) {
    const char* name =
        "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev";
    using Options = std::unordered_set<std::string>;
    static Options kept;
    if (auto options = reinterpret_cast<Options& (*)()>(dlsym(libc10, name)))
        aside ? kept.swap(options()) : options().merge(kept);
}

#define IGNORED(name) \
    EXPORT int name() { return kSuccess; }
#define REFUSED(name) \
    EXPORT int name() { return refuse(#name); }
#define OPAQUE(name) \
    EXPORT const void* name() { return ""; }
#include "stubs.inc"
