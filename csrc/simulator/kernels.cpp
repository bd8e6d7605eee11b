// Kernels that only count their launch. The operator's arithmetic is queued from Python.
#include <vector>

#include "runtime.h"

#define K(name)                                                     \
    EXPORT int aclnn##name##GetWorkspaceSize() { return kSuccess; } \
    EXPORT int aclnn##name(void*, uint64_t, void*, Stream* stream) { return launch(stream); }
// ConstantPadNd is defined below, so the macro's version gets another name.
#define aclnnConstantPadNd plain_pad
#define aclnnConstantPadNdGetWorkspaceSize plain_pad_workspace
#include "kernels.inc"
#undef aclnnConstantPadNd
#undef aclnnConstantPadNdGetWorkspaceSize

EXPORT int aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize() { return kSuccess; }
EXPORT int aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize() { return kSuccess; }
EXPORT int aclnnFusedInferAttentionScoreV5GetMaxWorkspaceSize() { return kSuccess; }

using Ignored = const void*;

EXPORT int aclopCompileAndExecute(Ignored, int, Ignored, Ignored, int, Ignored, Ignored, Ignored,
                                  int, int, Ignored, Stream* stream) {
    return launch(stream);
}
EXPORT int aclopCompileAndExecuteV2(Ignored, int, Ignored, Ignored, int, Ignored, Ignored, Ignored,
                                    int, int, Ignored, Stream* stream) {
    return launch(stream);
}

// torch_npu asks CANN for a tensor's size in another format, so descriptors keep their shape.
struct TensorDesc {
    std::vector<int64_t> shape;
    int dtype;
    int64_t offset;
    const void* storage;
};

EXPORT TensorDesc* aclCreateTensor(const int64_t* shape, uint64_t rank, int dtype, Ignored,
                                   int64_t offset, int, Ignored, uint64_t, const void* storage) {
    return new TensorDesc{{shape, shape + rank}, dtype, offset, storage};
}
EXPORT int aclDestroyTensor(TensorDesc* tensor) {
    delete tensor;
    return kSuccess;
}

// ProcessGroupHCCL pads a row for all_gather with this kernel, outside any operator.
static thread_local TensorDesc unpadded, padded;

EXPORT int aclnnConstantPadNdGetWorkspaceSize(const TensorDesc* from, Ignored, Ignored,
                                              const TensorDesc* to) {
    unpadded = *from;
    padded = *to;
    return kSuccess;
}
EXPORT int aclnnConstantPadNd(void*, uint64_t, void*, Stream* stream) {
    launch(stream);
    if (is_hollow() || unpadded.shape.size() != 2 || unpadded.shape[0] != 1) return kSuccess;
    return call_python("dispatcher.pad_row",
                       {int64_t(stream), unpadded.dtype, int64_t(unpadded.storage), unpadded.offset,
                        unpadded.shape[1], int64_t(padded.storage), padded.shape[1]});
}

EXPORT int aclnnNpuFormatCastCalculateSizeAndFormat(const TensorDesc* tensor, int format, int,
                                                    int64_t** shape, uint64_t* rank, int* actual) {
    constexpr int kNz = 29, kInt8 = 2;
    std::vector<int64_t> stored = tensor->shape;
    if (format == kNz) {
        if (stored.size() < 2) return refuse("aclnnNpuFormatCast to NZ of a vector");
        const int64_t rows = stored.end()[-2], columns = stored.back();
        const int64_t width = tensor->dtype == kInt8 ? 32 : 16;
        stored.resize(stored.size() - 2);
        stored.insert(stored.end(), {(columns + width - 1) / width, (rows + 15) / 16, 16, width});
    }
    *shape = new int64_t[*rank = stored.size()];
    std::copy(stored.begin(), stored.end(), *shape);
    *actual = format;
    return kSuccess;
}
