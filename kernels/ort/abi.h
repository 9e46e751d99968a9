// The part of ONNX Runtime's C interface that we call. Its wheels ship no headers.
// Both tables only ever grow at the end; tests/kernels/test_abi.py checks every position.
#pragma once

#include <cstddef>
#include <cstdint>

namespace edgellm::ort {

constexpr uint32_t kApiVersion = 17;

struct Status;
struct Value;
struct ShapeInfo;
struct KernelInfo;
struct KernelContext;
struct SessionOptions;
struct Domain;
struct CustomOp;
struct MemoryInfo;
struct Allocator;

enum class Type : int { Any = 0, Float = 1, Uint8 = 2, Int8 = 3, Int64 = 7, Half = 10 };
enum class Presence : int { Required = 0, Optional = 1 };
constexpr int kInvalidArgument = 2;

// X(name, index in OrtApi, result, parameters...)
#define EDGELLM_ORT_FUNCTIONS(X)                                                                   \
  X(CreateStatus, 0, Status*, int, const char*)                                                    \
  X(GetErrorMessage, 2, const char*, const Status*)                                                \
  X(CreateCustomOpDomain, 26, Status*, const char*, Domain**)                                      \
  X(CustomOpDomain_Add, 27, Status*, Domain*, const CustomOp*)                                     \
  X(AddCustomOpDomain, 28, Status*, SessionOptions*, Domain*)                                      \
  X(GetTensorMutableData, 51, Status*, const Value*, void**)                                       \
  X(GetTensorElementType, 60, Status*, const ShapeInfo*, Type*)                                    \
  X(GetDimensionsCount, 61, Status*, const ShapeInfo*, size_t*)                                    \
  X(GetDimensions, 62, Status*, const ShapeInfo*, int64_t*, size_t)                                \
  X(GetTensorTypeAndShape, 65, Status*, const Value*, ShapeInfo**)                                 \
  X(AllocatorAlloc, 75, Status*, Allocator*, size_t, void**)                                       \
  X(AllocatorFree, 76, Status*, Allocator*, void*)                                                 \
  X(KernelInfoGetAttribute_float, 85, Status*, const KernelInfo*, const char*, float*)             \
  X(KernelInfoGetAttribute_int64, 86, Status*, const KernelInfo*, const char*, int64_t*)           \
  X(KernelContext_GetInputCount, 88, Status*, const KernelContext*, size_t*)                       \
  X(KernelContext_GetInput, 90, Status*, const KernelContext*, size_t, const Value**)              \
  X(KernelContext_GetOutput, 91, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**) \
  X(ReleaseStatus, 93, void, Status*)                                                              \
  X(ReleaseTensorTypeAndShapeInfo, 99, void, ShapeInfo*)                                           \
  X(ReleaseAllocator, 132, void, Allocator*)                                                       \
  X(KernelContext_GetGPUComputeStream, 193, Status*, const KernelContext*, void**)                 \
  X(GetTensorMemoryInfo, 194, Status*, const Value*, const MemoryInfo**)                           \
  X(KernelInfo_GetInputCount, 230, Status*, const KernelInfo*, size_t*)                            \
  X(GetSessionConfigEntry, 238, Status*, const SessionOptions*, const char*, char*, size_t*)       \
  X(KernelInfoGetConstantInput_tensor, 249, Status*, const KernelInfo*, size_t, int*,              \
    const Value**)                                                                                 \
  X(KernelContext_GetAllocator, 253, Status*, const KernelContext*, const MemoryInfo*,             \
    Allocator**)                                                                                   \
  X(KernelContext_ParallelFor, 274, Status*, const KernelContext*, void (*)(void*, size_t),        \
    size_t, size_t, void*)

// The same, for what only version 1.24 and later have.
constexpr uint32_t kNewerApiVersion = 24;
#define EDGELLM_NEWER_ORT_FUNCTIONS(X)                                                             \
  X(GetTensorElementTypeAndShapeDataReference, 414, Status*, const Value*, Type*, const int64_t**, \
    size_t*)

struct Api {
#define EDGELLM_DECLARE(name, index, result, ...) result (*name)(__VA_ARGS__);
  EDGELLM_ORT_FUNCTIONS(EDGELLM_DECLARE)
  EDGELLM_NEWER_ORT_FUNCTIONS(EDGELLM_DECLARE)
#undef EDGELLM_DECLARE
};

struct ApiBase {
  void* const* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Type (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Type (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  void* GetVariadicInputMinArity;
  void* GetVariadicInputHomogeneity;
  void* GetVariadicOutputMinArity;
  void* GetVariadicOutputHomogeneity;
  Status* (*CreateKernelV2)(const CustomOp*, const void*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, KernelContext*);
  void* InferOutputShapeFn;
  void* GetStartVersion;
  void* GetEndVersion;
};

}  // namespace edgellm::ort
