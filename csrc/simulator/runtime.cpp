// The ACL runtime. Calls that order work or manage memory are forwarded to runtime.py.
#include "runtime.h"

#include <cstring>
#include <string>

namespace {

enum CopyKind { kToDevice = 1, kToHost = 2 };
constexpr int kNoContext = 107002, kBadDevice = 107001;

struct PhysicalMemProp {
    int32_t handle_type, allocation_type, attribute, device, location;
};

thread_local Stream* last_launch_stream;
thread_local std::string last_error;
int32_t current_device = -1;

}  // namespace

// Mirrored by `State` in cann.py.
struct State {
    int (*device)(const char* call, const int64_t* arguments);
    int (*device_count)();
    const char* soc_name;
    int64_t has_bfloat16;
    int64_t is_hollow;  // queued work is counted and dropped, and never reaches Python
    int64_t launches, syncs, copies_to_device, copies_to_host, replays, updated_launches;
};
extern "C" {
__attribute__((visibility("default"))) State simulator_state;
}

namespace {

State& state = simulator_state;

template <class... Arguments>
int forward(const char* call, Arguments... arguments) {
    return call_python(call, {int64_t(arguments)...});
}

template <class... Arguments>
int enqueue(const char* call, Arguments... arguments) {
    return state.is_hollow ? kSuccess : forward(call, arguments...);
}

int synchronize(const char* call, void* handle) {
    state.syncs++;
    return enqueue(call, handle);
}

int copy(void* target, const void* source, size_t size, int kind, Stream* stream) {
    if (kind == kToDevice)
        state.copies_to_device++;
    else if (kind == kToHost)
        state.copies_to_host++;
    else if (!stream || !stream->graph)
        state.launches++;
    if (state.is_hollow && kind == kToHost) memset(target, 0, size);
    return enqueue("copy", target, source, size, stream);
}

}  // namespace

int launch(Stream* stream) {
    last_launch_stream = stream;
    if (stream->is_updating)
        state.updated_launches++;
    else if (!stream->graph)
        state.launches++;
    return kSuccess;
}

int call_python(const char* call, std::initializer_list<int64_t> arguments) {
    // The callback is null once Python has shut down.
    return state.device ? state.device(call, arguments.begin()) : kSuccess;
}

int launch_collective(Stream* stream, const char* call, std::initializer_list<int64_t> arguments) {
    if (!stream->graph) state.launches++;
    return state.is_hollow ? kSuccess : call_python(call, arguments);
}

int open_device() { return current_device; }
bool is_hollow() { return state.is_hollow; }

int refuse(const char* name) {
    last_error = std::string("The simulator does not know the runtime call ") + name;
    return kNotSupported;
}

EXPORT Stream* simulator_take_launch() {
    Stream* stream = last_launch_stream;
    last_launch_stream = nullptr;
    return stream;
}
EXPORT void simulator_set_error(const char* message) { last_error = message; }
EXPORT const char* aclGetRecentErrMsg() { return last_error.c_str(); }

// The chip

EXPORT const char* aclrtGetSocName() { return state.soc_name; }
EXPORT int aclrtGetDeviceCount(uint32_t* count) {
    *count = state.device ? state.device_count() : 0;
    return kSuccess;
}
EXPORT int aclrtSetDevice(int32_t device) {
    if (state.device && device >= state.device_count()) return kBadDevice;
    current_device = device;
    return kSuccess;
}
EXPORT int aclrtGetDevice(int32_t* device) {
    if (current_device < 0) return kNoContext;
    *device = current_device;
    return kSuccess;
}
EXPORT int aclrtGetCurrentContext(int64_t* context) {
    *context = current_device + 1;
    return kSuccess;
}
EXPORT int aclrtSetCurrentContext(int64_t context) { return aclrtSetDevice(context - 1); }
EXPORT int aclGetCannAttribute(int attribute, int32_t* value) {
    constexpr int kJitCompile = 2;  // the others are infinities and bfloat16, which come together
    *value = attribute != kJitCompile && state.has_bfloat16;
    return kSuccess;
}

// Memory

EXPORT int aclrtGetMemInfo(int, size_t* free, size_t* total) {
    return forward("memory_info", current_device, free, total);
}
EXPORT int aclrtMalloc(void** out, size_t size) {
    return forward("allocate", current_device, size, out);
}
EXPORT int aclrtMallocAlign32(void** out, size_t size) { return aclrtMalloc(out, size); }
EXPORT int aclrtMallocHost(void** out, size_t size) { return forward("allocate", -1, size, out); }
EXPORT int aclrtFree(void* address) { return forward("free", address); }
EXPORT int aclrtFreeHost(void* address) { return forward("free", address); }
EXPORT int aclrtMemcpy(void* target, size_t, const void* source, size_t size, int kind) {
    return copy(target, source, size, kind, nullptr);
}
EXPORT int aclrtMemcpyAsync(void* target, size_t, const void* source, size_t size, int kind,
                            Stream* stream) {
    return copy(target, source, size, kind, stream);
}

EXPORT int aclrtMemset(void* target, size_t, int32_t value, size_t size) {
    return forward("fill", target, value, size);
}

// Virtual memory

EXPORT int aclrtReserveMemAddress(void** out, size_t size, size_t alignment, void* wanted,
                                  uint64_t flags) {
    return forward("reserve", out, size, alignment, wanted, flags);
}
EXPORT int aclrtReleaseMemAddress(void* address) { return forward("unreserve", address); }
EXPORT int aclrtMallocPhysical(void** out, size_t size, const PhysicalMemProp* kind,
                               uint64_t flags) {
    return forward("allocate_pages", out, size, kind->attribute, kind->location, kind->device,
                   flags);
}
EXPORT int aclrtFreePhysical(void* handle) { return forward("free_pages", handle); }
EXPORT int aclrtMapMem(void* address, size_t size, size_t offset, void* handle, uint64_t flags) {
    return forward("map", address, size, offset, handle, flags);
}
EXPORT int aclrtUnmapMem(void* address) { return forward("unmap", address); }

// Streams and events

EXPORT int aclrtCreateStream(Stream** out) {
    *out = new Stream{};
    return forward("create_stream", *out, current_device);
}
EXPORT int aclrtCreateStreamWithConfig(Stream** out) { return aclrtCreateStream(out); }
EXPORT int aclrtDestroyStream(Stream* stream) { return forward("destroy_stream", stream); }
EXPORT int aclrtDestroyStreamForce(Stream* stream) { return aclrtDestroyStream(stream); }
EXPORT int aclrtSynchronizeStream(Stream* stream) { return synchronize("finish_stream", stream); }
EXPORT int aclrtSynchronizeStreamWithTimeout(Stream* stream) {
    return aclrtSynchronizeStream(stream);
}
EXPORT int aclrtSynchronizeDevice() { return synchronize("finish_device", nullptr); }
EXPORT int aclrtSynchronizeDeviceWithTimeout() { return aclrtSynchronizeDevice(); }

EXPORT int aclrtCreateEventWithFlag(int64_t* out) {
    static int64_t events;
    *out = ++events;
    return kSuccess;
}
EXPORT int aclrtCreateEventExWithFlag(int64_t* out) { return aclrtCreateEventWithFlag(out); }
EXPORT int aclrtDestroyEvent(void* event) { return enqueue("destroy_event", event); }
EXPORT int aclrtRecordEvent(void* event, Stream* stream) {
    return enqueue("record", stream, event);
}
EXPORT int aclrtStreamWaitEvent(Stream* stream, void* event) {
    return enqueue("wait", stream, event);
}
EXPORT int aclrtSynchronizeEvent(void* event) { return synchronize("finish_event", event); }
EXPORT int aclrtQueryEventStatus(void* event, int32_t* is_complete) {
    *is_complete = 1;
    return enqueue("query_event", event, is_complete);
}

// torch_npu builds an external event from these calls and a word of device memory that it clears.
EXPORT int aclrtValueWrite(void* word, uint64_t value, uint32_t, Stream* stream) {
    return enqueue("write_flag", stream, word, value);
}
EXPORT int aclrtValueWait(void* word, uint64_t, uint32_t, Stream* stream) {
    return enqueue("wait_for_flag", stream, word);
}

// Graphs

EXPORT int aclmdlRICaptureBegin(Stream* stream, int mode) {
    return forward("begin_capture", stream, mode == 0);
}
EXPORT int aclmdlRICaptureGetInfo(Stream* stream, int32_t* is_active, int64_t* graph) {
    *is_active = stream->graph != 0;
    if (graph) *graph = stream->graph;
    return kSuccess;
}
EXPORT int aclmdlRICaptureEnd(Stream* stream, int64_t* graph) {
    *graph = stream->graph;
    return forward("end_capture", stream);
}
EXPORT int aclmdlRIGetId(int64_t graph, uint32_t* id) {
    *id = graph;
    return kSuccess;
}
EXPORT int aclmdlRIDestroy(void* graph) { return forward("destroy_graph", graph); }
EXPORT int aclmdlRIExecuteAsync(void* graph, Stream* stream) {
    state.replays++;
    return enqueue("replay", stream, graph);
}
EXPORT int aclmdlRICaptureTaskGrpBegin(Stream* stream) { return forward("begin_group", stream); }
EXPORT int aclmdlRICaptureTaskGrpEnd(Stream* stream, void** group) {
    return forward("end_group", stream, group);
}
EXPORT int aclmdlRICaptureTaskUpdateBegin(Stream* stream, void* group) {
    stream->is_updating = 1;
    return enqueue("begin_update", stream, group);
}
EXPORT int aclmdlRICaptureTaskUpdateEnd(Stream* stream) {
    stream->is_updating = 0;
    return enqueue("end_update", stream);
}
