// The native `ai.edgellm` ops. ops/schemas.h has their inputs and attributes.
#pragma once

#include "cpu/common/kernels.h"
#include "ops/operands.h"

namespace edgellm {

extern const OpDefinition kAttention, kBatchMatmul, kCausalConv, kElementwise, kEmbedding, kExperts,
    kFullAttention, kLinear, kModalScan, kRmsNorm, kRouter, kSelectiveScan, kSparseAttention,
    kStoreKv;

}  // namespace edgellm
