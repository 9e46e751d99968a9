// Just enough of CUDA for a host compiler to build our kernels, and run them on the CPU.
//
// A block's threads are coroutines that take turns between barriers. That checks the arithmetic
// and the indices. It says nothing of races or of speed.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __host__
#define __shared__ static

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
enum { cudaMemcpyDeviceToDevice };
struct alignas(16) float4 {
  float x, y, z, w;
};
struct dim3 {
  unsigned x;
  explicit dim3(unsigned count = 0) : x(count) {}
};
inline dim3 blockIdx, threadIdx;

namespace emulated {

struct Thread {
  ucontext_t context;
  bool running;
  float shuffled;
  char stack[32 << 10];
};
inline Thread threads[1024];
inline ucontext_t scheduler;
inline std::function<void()> body;

inline void run_block(unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    Thread& thread = threads[i];
    if (!thread.context.uc_link) getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    thread.context.uc_link = &scheduler;
    thread.running = true;
    makecontext(&thread.context, [] { body(), threads[threadIdx.x].running = false; }, 0);
  }
  for (bool any = true; any;) {
    any = false;
    // Last first, so that a missing barrier after the first thread's work shows.
    for (threadIdx.x = count; threadIdx.x--;) {
      if (!threads[threadIdx.x].running) continue;
      swapcontext(&scheduler, &threads[threadIdx.x].context);
      any = true;
    }
  }
}

}  // namespace emulated

inline void __syncthreads() {
  swapcontext(&emulated::threads[threadIdx.x].context, &emulated::scheduler);
}

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  emulated::threads[threadIdx.x].shuffled = value;
  __syncthreads();
  const emulated::Thread& other = emulated::threads[threadIdx.x ^ distance];
  value = other.running ? other.shuffled : NAN;
  __syncthreads();
  return value;
}

inline int atomicAdd(int* total, int value) { return (*total += value) - value; }

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline const char* cudaGetErrorString(cudaError_t) { return ""; }

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 blocks, dim3 threads, void** arguments,
                             size_t, cudaStream_t) {
  if (std::getenv("IDLE_ZEROS")) return cudaSuccess;  // nobody will read the results
  emulated::body = [&] { kernel(*static_cast<Arguments*>(*arguments)); };
  for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) emulated::run_block(threads.x);
  return cudaSuccess;
}
