// The library for the CPU.
#include <cstring>

#include "cpu/ops.h"

namespace edgellm {

const Provider kProvider{
    "CPUExecutionProvider",
    true,
    [](const Context&, void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); },
    {&kAttention, &kBatchMatmul, &kCausalConv, &kElementwise, &kEmbedding, &kExperts,
     &kFullAttention, &kLinear, &kModalScan, &kRmsNorm, &kRouter, &kSelectiveScan,
     &kSparseAttention, &kStoreKv}};

}  // namespace edgellm
