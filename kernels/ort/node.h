// What a kernel sees of ONNX Runtime: attributes, tensors and the session's threads.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "ort/abi.h"

namespace edgellm {

using ort::Type;

extern ort::Api api;
void bind_api(const ort::ApiBase* base);
void throw_on_error(ort::Status* status);

// A bundle is input, so every shape and index passes through here before it is used.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

struct Tensor {
  static constexpr size_t kMaxRank = 5;
  bool present = false;
  Type type = Type::Any;
  size_t rank = 0;
  int64_t shape[kMaxRank] = {};
  const void* data = nullptr;

  explicit operator bool() const { return present; }
  bool has_shape(std::initializer_list<int64_t> expected) const {
    return present && std::equal(shape, shape + rank, expected.begin(), expected.end());
  }
  template <class T>
  const T* as() const {
    return static_cast<const T*>(data);
  }
};

// The parts of an op's schema, which ops/schemas.h is made of.
enum class Input : size_t {};

template <class T>
struct Attribute {
  const char* name;
  std::optional<T> if_absent;
};

struct Signature {
  const char* name;
  std::vector<Type> inputs;
  size_t required_inputs;
  std::vector<Type> outputs;
  std::vector<Attribute<int64_t>> ints;
  std::vector<Attribute<float>> floats;
};

class Attributes {
 public:
  explicit Attributes(const ort::KernelInfo* info) : info_(info) {}
  // Integers are refused outside [0, 2^31), so that the product of two cannot overflow.
  int64_t operator[](const Attribute<int64_t>& attribute) const;
  float operator[](const Attribute<float>& attribute) const;
  // An attribute that the kernel has not read must have its default, or it would be ignored.
  void refuse_unread(const Signature& signature) const;

 private:
  const ort::KernelInfo* info_;
  mutable std::set<std::string> read_;
};

// A node's weights, described once: asking at every run costs a decode step several percent.
class Constants {
 public:
  Constants(const ort::KernelInfo* info, size_t inputs);
  const Tensor& operator[](size_t index) const { return tensors_[index]; }

 private:
  std::vector<Tensor> tensors_;
};

class Context {
 public:
  Context(ort::KernelContext* context, const Constants& constants, int64_t threads)
      : context_(context), constants_(constants), threads_(threads) {}
  Tensor input(Input input) const;
  void* output(size_t index, const int64_t* shape, size_t rank) const;
  void* output(size_t index, std::initializer_list<int64_t> shape) const {
    return output(index, shape.begin(), shape.size());
  }

  // A GPU's queue of work.
  void* stream() const;
  // Memory beside the first input. On a GPU it may be let go once the work on it is queued.
  std::unique_ptr<void, std::function<void(void*)>> allocate(size_t bytes) const;

  // The session's, as far as we were told. Only speed depends on it.
  int64_t threads() const { return threads_; }

  // Runs task(0) to task(count - 1) on the session's threads. A task must not throw.
  template <class Task>
  void parallel(int64_t count, Task task) const {
    if (count == 1) return task(0);
    auto call = [](void* closure, size_t index) {
      (*static_cast<Task*>(closure))(static_cast<int64_t>(index));
    };
    throw_on_error(api.KernelContext_ParallelFor(context_, call, count, 0, &task));
  }

  // The same over [0, count), as task(begin, end) on runs of `grain`.
  template <class Task>
  void parallel_ranges(int64_t count, int64_t grain, Task task) const {
    parallel((count + grain - 1) / grain,
             [&](int64_t run) { task(run * grain, std::min(count, (run + 1) * grain)); });
  }

 private:
  ort::KernelContext* context_;
  const Constants& constants_;
  int64_t threads_;
};

// One node of a graph. Several threads may run it at once, so it keeps no changing state.
struct Kernel {
  virtual ~Kernel() = default;
  virtual void run(const Context& context) const = 0;
};

struct OpDefinition {
  std::vector<Signature> signatures;  // one for each of the op's typed names
  std::unique_ptr<Kernel> (*create)(const Attributes&);
};

// What differs between the library for the CPU and the one for CUDA. Each defines its own.
struct Provider {
  const char* name;
  bool host_memory;  // where it is not, the kernels check indices themselves
  void (*copy)(const Context&, void* to, const void* from, size_t bytes);
  std::vector<const OpDefinition*> ops;
};
extern const Provider kProvider;

// A kernel names its schema as `Op`.
template <class T>
OpDefinition define() {
  return {T::Op::signatures(), [](const Attributes& attributes) -> std::unique_ptr<Kernel> {
            return std::make_unique<T>(attributes);
          }};
}

}  // namespace edgellm
