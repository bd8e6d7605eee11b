// HCCL. src/vllm_cann/simulator/hccl.py has a method for each call that is forwarded.
#include "runtime.h"

namespace {

struct CommConfig {  // how HcclCommConfig begins
    char header[24];
    uint32_t buffer_megabytes, is_deterministic;
    char name[128];
};

using Word = int64_t;  // an address, a handle or a count

}  // namespace

EXPORT uint32_t HcclGetCommConfigCapability() { return 12; }  // every field of the configuration
EXPORT int HcclSetConfig() { return kSuccess; }
EXPORT int HcclGetCommAsyncError(Word, int32_t* error) {
    *error = kSuccess;  // a failure shows at the host's next wait, with its cause
    return kSuccess;
}

EXPORT int HcclGetRootInfo(Word info) { return call_python("hccl.root_info", {info}); }
EXPORT int HcclCommInitRootInfoConfig(uint32_t size, Word info, uint32_t rank,
                                      const CommConfig* config, Word out) {
    return call_python("hccl.create", {open_device(), size, info, rank, config->buffer_megabytes,
                                       Word(config->name), out});
}
EXPORT int HcclCommInitRootInfo(uint32_t size, Word info, uint32_t rank, Word out) {
    const CommConfig unset{{}, UINT32_MAX, 0, ""};
    return HcclCommInitRootInfoConfig(size, info, rank, &unset, out);
}
EXPORT int HcclGetCommName(Word comm, Word out) { return call_python("hccl.name", {comm, out}); }
EXPORT int HcclCommDestroy(Word comm) { return call_python("hccl.destroy", {comm}); }

EXPORT int HcclAllReduce(Word from, Word to, Word count, int type, int op, Word comm, Stream* s) {
    return launch_collective(s, "hccl.all_reduce", {Word(s), comm, from, to, count, type, op});
}
EXPORT int HcclReduceScatter(Word from, Word to, Word count, int type, int op, Word comm,
                             Stream* s) {
    return launch_collective(s, "hccl.reduce_scatter", {Word(s), comm, from, to, count, type, op});
}
EXPORT int HcclAllGather(Word from, Word to, Word count, int type, Word comm, Stream* s) {
    return launch_collective(s, "hccl.all_gather", {Word(s), comm, from, to, count, type});
}
EXPORT int HcclBroadcast(Word data, Word count, int type, uint32_t root, Word comm, Stream* s) {
    return launch_collective(s, "hccl.broadcast", {Word(s), comm, data, count, type, root});
}
EXPORT int HcclAlltoAll(Word from, Word sent, int sent_type, Word to, Word wanted, int wanted_type,
                        Word comm, Stream* s) {
    return launch_collective(s, "hccl.all_to_all",
                             {Word(s), comm, from, sent, sent_type, to, wanted, wanted_type});
}
EXPORT int HcclAlltoAllV(Word from, Word sent, Word sent_at, int sent_type, Word to, Word wanted,
                         Word wanted_at, int wanted_type, Word comm, Stream* s) {
    return launch_collective(
        s, "hccl.all_to_all_uneven",
        {Word(s), comm, from, sent, sent_at, sent_type, to, wanted, wanted_at, wanted_type});
}
EXPORT int HcclSend(Word from, Word count, int type, uint32_t peer, Word comm, Stream* s) {
    return launch_collective(s, "hccl.send", {Word(s), comm, from, count, type, peer});
}
EXPORT int HcclRecv(Word to, Word count, int type, uint32_t peer, Word comm, Stream* s) {
    return launch_collective(s, "hccl.recv", {Word(s), comm, to, count, type, peer});
}
