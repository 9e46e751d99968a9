// The native `ai.edgellm` ops. docs/kernels.md lists their inputs and attributes.
#pragma once

#include "ort/node.h"

namespace edgellm {

extern const OpDefinition kAttention, kBatchMatmul, kCausalConv, kElementwise, kEmbedding, kExperts,
    kExpertsHalf, kExpertsPacked, kFullAttention, kLinear, kModalScan, kRmsNorm, kRouter,
    kSelectiveScan, kSparseAttention, kStoreKv, kStoreKvHalf, kStoreKvInt8;

}  // namespace edgellm
