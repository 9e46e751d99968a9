// The library's entry point.
//
// A graph names each form of an op apart (Linear_0, Linear_1), since each has its own fallback
// function and ONNX Runtime 1.23 ignores overloads. The session's "edgellm.ops" entry lists those
// names, and each is bound to the kernel that its stem names. Other names keep their fallbacks.
// The "edgellm.threads" entry gives the session's count of threads, which a kernel cannot ask for.
#include <deque>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>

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
  int64_t threads;
};

struct NamedOp : CustomOp {
  std::string name;
  const OpDefinition& definition;
  const Signature& signature;
  int64_t threads;

  static const NamedOp& of(const CustomOp* op) { return *static_cast<const NamedOp*>(op); }

  NamedOp(std::string op_name, const OpDefinition& op_definition, const Signature& op_signature,
          int64_t thread_count)
      : CustomOp{},
        name(std::move(op_name)),
        definition(op_definition),
        signature(op_signature),
        threads(thread_count) {
    version = ort::kApiVersion;
    GetName = [](const CustomOp* op) { return of(op).name.c_str(); };
    GetExecutionProviderType = [](const CustomOp*) { return kProvider.name; };
    GetInputType = [](const CustomOp* op, size_t i) { return of(op).signature.inputs[i]; };
    GetInputTypeCount = [](const CustomOp* op) { return of(op).signature.inputs.size(); };
    GetOutputType = [](const CustomOp* op, size_t i) { return of(op).signature.outputs[i]; };
    GetOutputTypeCount = [](const CustomOp* op) { return of(op).signature.outputs.size(); };
    GetInputCharacteristic = [](const CustomOp* op, size_t i) {
      return i < of(op).signature.required_inputs ? ort::Presence::Required
                                                  : ort::Presence::Optional;
    };
    GetOutputCharacteristic = [](const CustomOp*, size_t) { return ort::Presence::Required; };
    GetInputMemoryType = [](const CustomOp*, size_t) { return 0; };
    CreateKernelV2 = [](const CustomOp* op, const void*, const ort::KernelInfo* info, void** out) {
      return to_status([&] {
        const NamedOp& named = of(op);
        const Attributes attributes(info);
        std::unique_ptr<Kernel> kernel = named.definition.create(attributes);
        attributes.refuse_unread(named.signature);
        *out = new Instance{std::move(kernel), Constants(info, named.signature.inputs.size()),
                            named.threads};
      });
    };
    KernelComputeV2 = [](void* kernel, ort::KernelContext* context) {
      const Instance& instance = *static_cast<Instance*>(kernel);
      return to_status(
          [&] { instance.kernel->run(Context(context, instance.constants, instance.threads)); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Instance*>(kernel); };
  }
};

std::string config_entry(const ort::SessionOptions* options, const char* key) {
  size_t size = 0;
  throw_on_error(api.GetSessionConfigEntry(options, key, nullptr, &size));
  std::string text(size, '\0');
  throw_on_error(api.GetSessionConfigEntry(options, key, text.data(), &size));
  return text.c_str();
}

int64_t thread_count(const ort::SessionOptions* options) {
  try {
    return std::clamp(std::stoi(config_entry(options, "edgellm.threads")), 1, 1024);
  } catch (const std::exception&) {  // it is optional
    return std::max(1u, std::thread::hardware_concurrency());
  }
}

// Sessions keep pointers to domains and ops, so both live as long as the process.
ort::Domain* domain_for(const std::string& names, int64_t threads) {
  static std::mutex mutex;
  static auto& domains = *new std::map<std::pair<std::string, int64_t>, ort::Domain*>;
  static auto& ops = *new std::deque<NamedOp>;
  const std::lock_guard<std::mutex> lock(mutex);

  ort::Domain*& domain = domains[{names, threads}];
  if (domain) return domain;
  throw_on_error(api.CreateCustomOpDomain("ai.edgellm", &domain));
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, ',');) {
    for (const OpDefinition* op : kProvider.ops) {
      for (const Signature& signature : op->signatures) {
        if (name.substr(0, name.find('_')) != signature.name) continue;
        throw_on_error(
            api.CustomOpDomain_Add(domain, &ops.emplace_back(name, *op, signature, threads)));
      }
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
  std::call_once(bound, bind_api, base);
  return to_status([&] {
    ort::Domain* domain = domain_for(config_entry(options, "edgellm.ops"), thread_count(options));
    throw_on_error(api.AddCustomOpDomain(options, domain));
  });
}
