// The CUDA kernels. They take the CPU kernels' descriptions, with pointers to device memory.
// Callers have checked all sizes. An index out of range gives NaN, since the host cannot read it.
#pragma once

#include <cstddef>

#include "cpu/kernels.h"

namespace edgellm::cuda {

constexpr int64_t kMaxRank = 16;  // of a modal scan

void copy(void* to, const void* from, size_t bytes, void* stream);
void convolve(const cpu::Convolution& convolution, void* stream);
void selective_scan(const cpu::Selection& selection, void* stream);
void modal_scan(const cpu::Modes& modes, void* stream);

size_t mixture_scratch(const cpu::Mixture& mixture);
void mix(const cpu::Mixture& mixture, void* scratch, void* stream);

}  // namespace edgellm::cuda
