// The library's entry point.
//
// A graph names each form of an op apart (Linear_0, Linear_1), since each has its own function
// body and ONNX Runtime 1.23 ignores overloads. The session's "edgellm.ops" entry lists those
// names, and each is bound to the kernel that its stem names. Other names keep their bodies.
#include <deque>
#include <map>
#include <mutex>
#include <sstream>
#include <string>

#include "ort/node.h"

namespace edgellm {
namespace {

using ort::CustomOp;

template <class Body>
ort::Status* to_status(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(ort::kInvalidArgument, error.what());
  }
}

struct Instance {
  std::unique_ptr<Kernel> kernel;
  Constants constants;
};

struct NamedOp : CustomOp {
  std::string name;
  const OpDefinition& definition;

  static const NamedOp& of(const CustomOp* op) { return *static_cast<const NamedOp*>(op); }

  NamedOp(std::string op_name, const OpDefinition& op_definition)
      : CustomOp{}, name(std::move(op_name)), definition(op_definition) {
    version = ort::kApiVersion;
    GetName = [](const CustomOp* op) { return of(op).name.c_str(); };
    GetExecutionProviderType = [](const CustomOp*) { return kProvider.name; };
    GetInputType = [](const CustomOp* op, size_t i) { return of(op).definition.inputs[i]; };
    GetInputTypeCount = [](const CustomOp* op) { return of(op).definition.inputs.size(); };
    GetOutputType = [](const CustomOp* op, size_t i) { return of(op).definition.outputs[i]; };
    GetOutputTypeCount = [](const CustomOp* op) { return of(op).definition.outputs.size(); };
    GetInputCharacteristic = [](const CustomOp* op, size_t i) {
      return i < of(op).definition.required_inputs ? ort::Presence::Required
                                                   : ort::Presence::Optional;
    };
    GetOutputCharacteristic = [](const CustomOp*, size_t) { return ort::Presence::Required; };
    GetInputMemoryType = [](const CustomOp*, size_t) { return 0; };
    CreateKernelV2 = [](const CustomOp* op, const void*, const ort::KernelInfo* info, void** out) {
      return to_status([&] {
        const OpDefinition& own = of(op).definition;
        *out = new Instance{own.create(Attributes(info)), Constants(info, own.inputs.size())};
      });
    };
    KernelComputeV2 = [](void* kernel, ort::KernelContext* context) {
      const Instance& own = *static_cast<Instance*>(kernel);
      return to_status([&] { own.kernel->run(Context(context, own.constants)); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Instance*>(kernel); };
  }
};

std::string requested_names(const ort::SessionOptions* options) {
  size_t size = 0;
  throw_on_error(api.GetSessionConfigEntry(options, "edgellm.ops", nullptr, &size));
  std::string names(size, '\0');
  throw_on_error(api.GetSessionConfigEntry(options, "edgellm.ops", names.data(), &size));
  return names.c_str();
}

// Sessions keep pointers to domains and ops, so both live as long as the process.
ort::Domain* domain_for(const std::string& names) {
  static std::mutex mutex;
  static auto& domains = *new std::map<std::string, ort::Domain*>;
  static auto& ops = *new std::deque<NamedOp>;
  const std::lock_guard<std::mutex> lock(mutex);

  ort::Domain*& domain = domains[names];
  if (domain) return domain;
  throw_on_error(api.CreateCustomOpDomain("ai.edgellm", &domain));
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, ',');) {
    for (const OpDefinition* op : kProvider.ops) {
      if (name.substr(0, name.find('_')) != op->name) continue;
      throw_on_error(api.CustomOpDomain_Add(domain, &ops.emplace_back(name, *op)));
    }
  }
  return domain;
}

}  // namespace
}  // namespace edgellm

extern "C" __attribute__((visibility("default"))) edgellm::ort::Status* RegisterCustomOps(
    edgellm::ort::SessionOptions* options, const edgellm::ort::ApiBase* base) {
  using namespace edgellm;
  static std::once_flag bound;
  std::call_once(bound, bind_api, base->GetApi(ort::kApiVersion));
  return to_status([&] {
    throw_on_error(api.AddCustomOpDomain(options, domain_for(requested_names(options))));
  });
}
