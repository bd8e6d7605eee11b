// NNAL's ATB library, as far as torch_npu's ATB operators use it. Names and the order of virtual
// functions are its binary interface.
#include <string>

#include "runtime.h"

#pragma GCC visibility push(default)

namespace atb {

struct Tensor;
struct VariantPack;

struct Context {
    virtual ~Context() = default;
    virtual int SetExecuteStream(Stream* new_stream) {
        stream = new_stream;
        return kSuccess;
    }
    virtual Stream* GetExecuteStream() const { return stream; }
    virtual int SetAsyncTilingCopyStatus(bool) { return kSuccess; }
    virtual bool GetAsyncTilingCopyStatus() const { return false; }
    virtual int SetExecuteStreams(const void*) { return kNotSupported; }
    virtual void GetExecuteStreams() {}
    virtual int SetExecuteType(int) { return kSuccess; }
    virtual int GetExecuteType() { return 0; }
    virtual int SetLaunchMode(int) { return kSuccess; }
    virtual int GetLaunchMode() { return 0; }

    Stream* stream = nullptr;
};

struct Operation {
    virtual ~Operation() = default;
    virtual std::string GetName() const { return "simulated"; }
    virtual int InferShape() const { return kNotSupported; }
    virtual uint32_t GetInputNum() const { return 0; }
    virtual uint32_t GetOutputNum() const { return 0; }
    virtual int Setup(const VariantPack&, uint64_t& workspace_size, Context*) {
        workspace_size = 0;
        return kSuccess;
    }
    virtual int Execute(const VariantPack&, uint8_t*, uint64_t, Context* context) {
        return launch(context->stream);
    }
};

int CreateContext(Context** out) {
    *out = new Context;
    return kSuccess;
}
int DestroyContext(Context* context) {
    delete context;
    return kSuccess;
}

template <class Parameters>
int CreateOperation(const Parameters&, Operation** out) {
    *out = new Operation;
    return kSuccess;
}
int DestroyOperation(Operation* operation) {
    delete operation;
    return kSuccess;
}

#define OPERATION(name)    \
    namespace infer {      \
    struct name##Param {}; \
    }                      \
    template int CreateOperation(const infer::name##Param&, Operation**);
OPERATION(Elewise)
OPERATION(GroupTopk)
OPERATION(Linear)
OPERATION(PagedAttention)
OPERATION(ReshapeAndCache)
OPERATION(RmsNorm)
OPERATION(Rope)
OPERATION(SelfAttention)

struct Utils {
    static uint64_t GetTensorSize(const Tensor&);
};
uint64_t Utils::GetTensorSize(const Tensor&) { return 0; }

}  // namespace atb

#pragma GCC visibility pop
