// A GPU that does no arithmetic. It stands in for NVIDIA's libraries, so that ONNX Runtime's real
// CUDA provider can place a graph's nodes, check their inputs and capture CUDA graphs.
//
// Device memory is host memory, and a launch is only counted. Every function that is not here is
// given an empty body by idle_cuda.py.
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

static bool capturing;
static int give(void* out, uintptr_t value, size_t bytes = 8) {
  return std::memcpy(out, &value, bytes), 0;
}
static int setting(const char* name, int otherwise) {
  return std::getenv(name) ? std::atoi(std::getenv(name)) : otherwise;
}
constexpr size_t kMemory = size_t{8} << 30;

extern "C" {
int launches, captures, replays, waits_in_capture, bytes_to_host;

static int handle(void** out) { return give(out, (uintptr_t)std::malloc(1)); }
static int wait() { return waits_in_capture += capturing, 0; }
static int launch() { return ++launches, setting("IDLE_LAUNCH_ERROR", 0); }
static int attribute(int key) {
  return key == 75   ? 8
         : key == 76 ? 7
         : key == 18 ? setting("IDLE_INTEGRATED", 0)
         : key == 16 ? 8
                     : 163840;
}

int cuInit() { return 0; }
int cuDeviceGet(int* out) { return give(out, 0, 4); }
int cuDeviceGetAttribute(int* out, int key) { return give(out, attribute(key), 4); }
int cuDeviceGetName(char* out) { return std::strcpy(out, "NVIDIA GeForce RTX 4060 Laptop GPU"), 0; }
int cuDeviceTotalMem_v2(size_t* out) { return give(out, kMemory); }
int cuDevicePrimaryCtxRetain(void** out) { return handle(out); }
int cuCtxSetCurrent() { return 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) {
  return give(total, kMemory), give(free, setting("IDLE_FREE_BYTES", INT32_MAX));
}

int cudaGetDeviceCount(int* out) { return give(out, 1, 4); }
int cudaGetDevice(int* out) { return give(out, 0, 4); }
int cudaRuntimeGetVersion(int* out) { return give(out, 13000, 4); }
int cudaDriverGetVersion(int* out) { return give(out, 13000, 4); }
int cudaDeviceGetAttribute(int* out, int key) { return give(out, attribute(key), 4); }
int cudaMemGetInfo(size_t* free, size_t* total) {
  return give(total, kMemory), give(free, kMemory);
}
const char* cudaGetErrorName() { return "cudaErrorNoKernelImageForDevice"; }
const char* cudaGetErrorString() {
  return "no kernel image is available for execution on the device";
}
int cudaGetLastError() { return launches ? setting("IDLE_LAUNCH_ERROR", 0) : 0; }

// By the offsets in cudaDeviceProp that CUDA 12 and 13 share.
int cudaGetDeviceProperties(char* properties) {
  std::memset(properties, 0, 700);
  give(properties + 288, kMemory), give(properties + 296, 49152), give(properties + 308, 32, 4);
  for (int at : {320, 324, 328, 332}) give(properties + at, 1024, 4);
  for (int at : {336, 340, 344}) give(properties + at, 65535, 4);
  for (int at : {360, 384, 388}) give(properties + at, 8, 4);
  return give(properties + 364, 7, 4);
}
int cudaGetDeviceProperties_v2(char* properties) { return cudaGetDeviceProperties(properties); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out) { return give(out, 1, 4); }
int cudaFuncGetAttributes(char* out) {
  std::memset(out, 0, 48);
  return give(out + 24, 1024, 4), give(out + 32, 87, 4), give(out + 36, 87, 4);
}

int cudaMalloc(void** out, size_t bytes) {
  *out = std::memset(std::aligned_alloc(256, bytes / 256 * 256 + 256), 0, bytes);
  return wait();
}
int cudaMallocHost(void** out, size_t bytes) { return cudaMalloc(out, bytes); }
int cudaHostAlloc(void** out, size_t bytes) { return cudaMalloc(out, bytes); }
int cudaFree(void* memory) { return std::free(memory), wait(); }
int cudaFreeHost(void* memory) { return cudaFree(memory); }
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind) {
  if (kind == 2) bytes_to_host += bytes;
  if (kind != 3) wait();  // a graph would read host memory that is long gone
  if (kind == 2 && setting("IDLE_ZEROS", 0)) return std::memset(to, 0, bytes), 0;
  return std::memmove(to, from, bytes), 0;
}
int cudaMemcpy(void* to, const void* from, size_t bytes, int kind) {
  return wait(), cudaMemcpyAsync(to, from, bytes, kind);
}
int cudaMemsetAsync(void* to, int value, size_t bytes) { return std::memset(to, value, bytes), 0; }
int cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes); }

int cudaStreamCreateWithFlags(void** out) { return handle(out); }
int cudaEventCreateWithFlags(void** out) { return handle(out); }
int cublasCreate_v2(void** out) { return handle(out); }
int cublasLtCreate(void** out) { return handle(out); }
int cudnnCreate(void** out) { return handle(out); }
size_t cudnnGetVersion() { return 91000; }
int cudaStreamSynchronize() { return wait(); }
int cudaDeviceSynchronize() { return wait(); }
int cudaStreamIsCapturing(void*, int* out) { return give(out, capturing, 4); }
int cudaStreamBeginCapture() {
  return capturing = true, ++captures, usleep(1000 * setting("IDLE_CAPTURE_MS", 0));
}
int cudaStreamEndCapture(void*, void** graph) { return capturing = false, handle(graph); }
int cudaGraphInstantiate(void** out) { return handle(out); }
int cudaGraphLaunch() { return ++replays, 0; }
int cudaLaunchHostFunc(void*, void (*function)(void*), void* data) { return function(data), 0; }
int cudaLaunchKernel() { return launch(); }
int __cudaLaunchKernel() { return launch(); }
}
