// What the kernels share.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/kernels.h"

namespace edgellm::cuda {

constexpr int kThreads = 128;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class Arguments>
void launch(void (*kernel)(Arguments), int64_t blocks, Arguments arguments, void* stream) {
  if (blocks > INT32_MAX) throw std::invalid_argument("a step is too large for one launch");
  void* pointers[] = {&arguments};
  if (blocks == 0) return;
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(kThreads), pointers, 0,
                         static_cast<cudaStream_t>(stream)));
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline float not_a_number() { return __uint_as_float(0x7fc00000u); }

__device__ inline float activate(Gate gate, float x) {
  if (gate == Gate::None) return x;
  if (gate == Gate::Relu) return x < 0 ? 0 : x;
  if (gate == Gate::Gelu) return 0.5f * x * erfcf(-0.70710678f * x);
  // (1 + tanh(z)) / 2 is sigmoid(2z).
  const float z = gate == Gate::Silu ? x : x * (1.59576912f + 0.0713548163f * x * x);
  return x / (1 + expf(-z));
}

}  // namespace edgellm::cuda
