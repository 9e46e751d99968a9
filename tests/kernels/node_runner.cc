// Runs single nodes of an op library without ONNX Runtime, by standing in for the calls that the
// library makes. It serves where Python cannot load the library: under qemu, and on a GPU.
//
// A request on stdin is "NAME ATTRIBUTES INPUTS", then "name value" for each attribute, then each
// tensor. A tensor is "TYPE RANK SIZES..." and a newline, then its bytes; type 0 is an absent one.
// The reply is "ok OUTPUTS" and the tensors, or "error MESSAGE".
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ort/abi.h"

#ifdef ON_GPU
#include <cuda_runtime.h>
static void* allocate(size_t bytes) {
  void* memory = nullptr;
  if (cudaMalloc(&memory, bytes)) std::abort();
  return memory;
}
static void release(void* memory) { cudaFree(memory); }
static void copy(void* to, const void* from, size_t bytes) {
  if (cudaDeviceSynchronize() || cudaMemcpy(to, from, bytes, cudaMemcpyDefault)) std::abort();
}
#else
static void* allocate(size_t bytes) { return std::memset(std::malloc(bytes), 0xff, bytes); }
static void release(void* memory) { std::free(memory); }
static void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

namespace edgellm::ort {

struct Status : std::string {};
struct ShapeInfo {
  Type type;
  std::vector<int64_t> sizes;
  size_t bytes() const {
    size_t total = type == Type::Int64 ? 8 : type == Type::Float ? 4 : type == Type::Half ? 2 : 1;
    for (int64_t size : sizes) total *= size;
    return total;
  }
};
struct Value : ShapeInfo {
  std::shared_ptr<void> data;
  Value(ShapeInfo shape = {}) : ShapeInfo(shape), data(allocate(bytes()), release) {}
};
struct KernelInfo : std::map<std::string, std::string> {};
struct KernelContext {
  const CustomOp* op;
  std::vector<Value> inputs;
  std::map<size_t, Value> outputs;
};

std::string name;
std::map<std::string, const CustomOp*> ops;

template <class T, class U>
Status* give(T* out, U value) {
  *out = value;
  return nullptr;
}

Api stand_in() {
  Api api{};
  auto nothing = [](auto...) -> Status* { return nullptr; };
  api.CreateStatus = [](int, const char* message) { return new Status{{message}}; };
  api.CreateCustomOpDomain = [](auto, auto out) { return give(out, (Domain*)&ops); };
  api.CustomOpDomain_Add = [](auto, auto op) { return give(&ops[op->GetName(op)], op); };
  api.ReleaseStatus = [](Status* status) { delete status; };
  api.AddCustomOpDomain = nothing;
  api.GetSessionConfigEntry = [](auto, auto, char* text, size_t* size) {
    if (text) std::strcpy(text, name.c_str());
    return give(size, name.size() + 1);
  };
  api.GetTensorMutableData = [](auto value, auto out) { return give(out, value->data.get()); };
  api.GetTensorTypeAndShape = [](auto value, auto out) { return give(out, (Value*)value); };
  api.GetTensorElementType = [](auto shape, auto out) { return give(out, shape->type); };
  api.GetDimensionsCount = [](auto shape, auto out) { return give(out, shape->sizes.size()); };
  api.GetDimensions = [](auto shape, auto out, size_t rank) -> Status* {
    for (size_t axis = 0; axis < rank; ++axis) out[axis] = shape->sizes[axis];
    return nullptr;
  };
  api.ReleaseTensorTypeAndShapeInfo = [](auto) {};
  api.KernelInfoGetAttribute_float = [](auto info, auto key, auto out) {
    return info->count(key) ? give(out, std::stof(info->at(key))) : new Status;
  };
  api.KernelInfoGetAttribute_int64 = [](auto info, auto key, auto out) {
    return info->count(key) ? give(out, std::stoll(info->at(key))) : new Status;
  };
  api.KernelInfo_GetInputCount = [](auto, auto out) { return give(out, 0); };
  api.KernelContext_GetInputCount = [](auto node, auto out) {
    return give(out, node->inputs.size());
  };
  api.KernelContext_GetInput = [](auto node, size_t i, auto out) {
    return give(out, node->inputs[i].type == Type::Any ? nullptr : &node->inputs[i]);
  };
  api.KernelContext_GetOutput = [](auto node, size_t i, auto sizes, size_t rank, auto out) {
    node->outputs[i] = Value({node->op->GetOutputType(node->op, i), {sizes, sizes + rank}});
    return give(out, &node->outputs[i]);
  };
  api.KernelContext_ParallelFor = [](auto, auto task, size_t count, auto, auto data) -> Status* {
    for (size_t index = 0; index < count; ++index) task(data, index);
    return nullptr;
  };
  api.KernelContext_GetGPUComputeStream = nothing;
  api.GetTensorMemoryInfo = nothing;
  api.KernelContext_GetAllocator = nothing;
  api.ReleaseAllocator = [](auto) {};
  api.AllocatorAlloc = [](auto, size_t bytes, auto out) { return give(out, allocate(bytes)); };
  api.AllocatorFree = [](auto, void* memory) -> Status* { return release(memory), nullptr; };
  return api;
}

void* const* api_table(uint32_t) {
  static void* table[512];
  const Api api = stand_in();
#define EDGELLM_PLACE(function, index, ...) table[index] = (void*)api.function;
  EDGELLM_ORT_FUNCTIONS(EDGELLM_PLACE)
  return table;
}

Value read_tensor() {
  int type;
  size_t rank;
  std::cin >> type >> rank;
  ShapeInfo shape{static_cast<Type>(type), std::vector<int64_t>(rank)};
  for (int64_t& size : shape.sizes) std::cin >> size;
  std::string bytes(type ? shape.bytes() : 0, '\0');
  std::cin.ignore().read(bytes.data(), bytes.size());
  const Value value(shape);
  copy(value.data.get(), bytes.data(), bytes.size());
  return value;
}

void write_tensor(const Value& value) {
  std::string bytes(value.bytes(), '\0');
  copy(bytes.data(), value.data.get(), bytes.size());
  std::cout << static_cast<int>(value.type) << ' ' << value.sizes.size();
  for (int64_t size : value.sizes) std::cout << ' ' << size;
  std::cout << '\n' << bytes;
}

}  // namespace edgellm::ort

int main(int, char** arguments) {
  using namespace edgellm::ort;
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::cerr << dlerror(), 1;
  const auto add_ops = (Status * (*)(void*, const ApiBase*)) dlsym(library, "RegisterCustomOps");
  const ApiBase base{api_table, [] { return "1.23"; }};

  for (size_t attributes, inputs; std::cin >> name >> attributes >> inputs; std::cout.flush()) {
    KernelInfo info;
    for (std::string key; attributes-- && std::cin >> key;) std::cin >> info[key];
    add_ops(nullptr, &base);
    KernelContext node{ops.at(name), {}, {}};
    while (inputs--) node.inputs.push_back(read_tensor());

    void* kernel = nullptr;
    Status* failure = node.op->CreateKernelV2(node.op, nullptr, &info, &kernel);
    if (!failure) failure = node.op->KernelComputeV2(kernel, &node);
    node.op->KernelDestroy(kernel);
    if (failure) {
      std::cout << "error " << *failure << '\n';
      continue;
    }
    std::cout << "ok " << node.outputs.size() << '\n';
    for (const auto& output : node.outputs) write_tensor(output.second);
  }
}
