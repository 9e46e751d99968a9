#include "ort/node.h"

#include <cstdio>
#include <string>

namespace edgellm {

ort::Api api;

void bind_api(const ort::ApiBase* base) {
  void* const* table = base->GetApi(ort::kApiVersion);
#define EDGELLM_BIND(name, index, ...) \
  api.name = reinterpret_cast<decltype(api.name)>(table[index]);
  EDGELLM_ORT_FUNCTIONS(EDGELLM_BIND)
  // Asking for a version that is not there would print a complaint.
  unsigned minor = 0;
  if (std::sscanf(base->GetVersionString(), "1.%u", &minor) == 1 &&
      minor >= ort::kNewerApiVersion) {
    table = base->GetApi(ort::kNewerApiVersion);
    EDGELLM_NEWER_ORT_FUNCTIONS(EDGELLM_BIND)
  }
#undef EDGELLM_BIND
}

void throw_on_error(ort::Status* status) {
  if (!status) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

template <class T, class Get>
static T value_of(const ort::KernelInfo* info, const Attribute<T>& attribute, Get get) {
  T value = 0;
  ort::Status* absent = get(info, attribute.name, &value);
  if (absent && attribute.if_absent) {
    api.ReleaseStatus(absent);
    return *attribute.if_absent;
  }
  throw_on_error(absent);
  return value;
}

int64_t Attributes::operator[](const Attribute<int64_t>& attribute) const {
  read_.insert(attribute.name);
  const int64_t value = value_of(info_, attribute, api.KernelInfoGetAttribute_int64);
  require(value >= 0 && value <= INT32_MAX, "an attribute is out of range");
  return value;
}

float Attributes::operator[](const Attribute<float>& attribute) const {
  read_.insert(attribute.name);
  return value_of(info_, attribute, api.KernelInfoGetAttribute_float);
}

void Attributes::refuse_unread(const Signature& signature) const {
  auto check = [&](const auto& attribute) {
    if (read_.count(attribute.name) || (*this)[attribute] == attribute.if_absent) return;
    throw std::invalid_argument(std::string("the ") + signature.name + " kernel for " +
                                kProvider.name + " lacks the attribute " + attribute.name);
  };
  for (const auto& attribute : signature.ints) check(attribute);
  for (const auto& attribute : signature.floats) check(attribute);
}

static void read_type_and_shape(const ort::Value* value, Tensor& tensor) {
  if (api.GetTensorElementTypeAndShapeDataReference) {  // which allocates nothing
    const int64_t* shape = nullptr;
    throw_on_error(
        api.GetTensorElementTypeAndShapeDataReference(value, &tensor.type, &shape, &tensor.rank));
    require(tensor.rank <= Tensor::kMaxRank, "an input has too many dimensions");
    std::copy_n(shape, tensor.rank, tensor.shape);
    return;
  }
  ort::ShapeInfo* info = nullptr;
  throw_on_error(api.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<ort::ShapeInfo, void (*)(ort::ShapeInfo*)> owner(
      info, api.ReleaseTensorTypeAndShapeInfo);
  throw_on_error(api.GetTensorElementType(info, &tensor.type));
  throw_on_error(api.GetDimensionsCount(info, &tensor.rank));
  require(tensor.rank <= Tensor::kMaxRank, "an input has too many dimensions");
  throw_on_error(api.GetDimensions(info, tensor.shape, tensor.rank));
}

static Tensor describe(const ort::Value* value) {
  Tensor tensor;
  read_type_and_shape(value, tensor);
  void* data = nullptr;
  throw_on_error(api.GetTensorMutableData(value, &data));
  tensor.data = data;
  tensor.present = true;
  return tensor;
}

Constants::Constants(const ort::KernelInfo* info, size_t inputs) : tensors_(inputs) {
  size_t given = 0;
  throw_on_error(api.KernelInfo_GetInputCount(info, &given));
  for (size_t index = 0; index < std::min(given, inputs); ++index) {
    int constant = 0;
    const ort::Value* value = nullptr;
    throw_on_error(api.KernelInfoGetConstantInput_tensor(info, index, &constant, &value));
    if (constant) tensors_[index] = describe(value);
  }
}

Tensor Context::input(Input input) const {
  const size_t index = static_cast<size_t>(input);
  if (constants_[index]) return constants_[index];
  size_t count = 0;
  const ort::Value* value = nullptr;
  throw_on_error(api.KernelContext_GetInputCount(context_, &count));
  if (index < count) throw_on_error(api.KernelContext_GetInput(context_, index, &value));
  return value ? describe(value) : Tensor{};
}

void* Context::output(size_t index, const int64_t* shape, size_t rank) const {
  ort::Value* value = nullptr;
  void* data = nullptr;
  throw_on_error(api.KernelContext_GetOutput(context_, index, shape, rank, &value));
  throw_on_error(api.GetTensorMutableData(value, &data));
  return data;
}

void* Context::stream() const {
  void* stream = nullptr;
  throw_on_error(api.KernelContext_GetGPUComputeStream(context_, &stream));
  return stream;
}

std::unique_ptr<void, std::function<void(void*)>> Context::allocate(size_t bytes) const {
  const ort::Value* first = nullptr;
  const ort::MemoryInfo* place = nullptr;
  ort::Allocator* found = nullptr;
  throw_on_error(api.KernelContext_GetInput(context_, 0, &first));
  throw_on_error(api.GetTensorMemoryInfo(first, &place));
  throw_on_error(api.KernelContext_GetAllocator(context_, place, &found));
  const std::shared_ptr<ort::Allocator> allocator(found, api.ReleaseAllocator);
  void* memory = nullptr;
  throw_on_error(api.AllocatorAlloc(found, bytes, &memory));
  return {memory, [allocator](void* allocated) {
            if (ort::Status* status = api.AllocatorFree(allocator.get(), allocated)) {
              api.ReleaseStatus(status);
            }
          }};
}

}  // namespace edgellm
