// The CUDA kernels. Their arguments point to device memory.
// Callers have checked all sizes. An index out of range gives NaN, since the host cannot read it.
#pragma once

#include <cstddef>

#include "ops/args.h"

namespace edgellm::cuda {

constexpr int64_t kMaxRank = 16;  // of a modal scan

void copy(void* to, const void* from, size_t bytes, void* stream);
void convolve(const ConvArgs& conv, void* stream);
void selective_scan(const ScanArgs& scan, void* stream);
void modal_scan(const ModalScanArgs& modes, void* stream);

size_t moe_scratch(const MoeArgs& moe);
void experts(const MoeArgs& moe, void* scratch, void* stream);

}  // namespace edgellm::cuda
