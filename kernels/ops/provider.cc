// The library for the CPU.
#include <cstring>

#include "ops/ops.h"

namespace edgellm {

const Provider kProvider{
    "CPUExecutionProvider",
    true,
    [](const Context&, void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); },
    {&kAttention, &kCausalConv, &kEmbedding, &kExperts, &kExpertsHalf, &kExpertsPacked,
     &kFullAttention, &kLinear, &kModalScan, &kRmsNorm, &kSelectiveScan, &kSparseAttention,
     &kStoreKv, &kStoreKvHalf, &kStoreKvInt8}};

}  // namespace edgellm
