// Kernels that only count their launch. The operator's arithmetic is queued from Python.
#include <vector>

#include "runtime.h"

#define K(name)                                                     \
    EXPORT int aclnn##name##GetWorkspaceSize() { return kSuccess; } \
    EXPORT int aclnn##name(void*, uint64_t, void*, Stream* stream) { return launch(stream); }
#include "kernels.inc"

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

// torch_npu asks CANN how large a tensor becomes in another format, so these keep their shape.
struct Description {
    std::vector<int64_t> shape;
    int dtype;
};

EXPORT Description* aclCreateTensor(const int64_t* shape, uint64_t rank, int dtype) {
    return new Description{{shape, shape + rank}, dtype};
}
EXPORT int aclDestroyTensor(Description* tensor) {
    delete tensor;
    return kSuccess;
}

EXPORT int aclnnNpuFormatCastCalculateSizeAndFormat(const Description* tensor, int format, int,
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
