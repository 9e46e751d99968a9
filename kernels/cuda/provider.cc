// The library for CUDA: the ops for which ONNX Runtime has no fitting operator.
#include "cuda/kernels.h"
#include "ops/checks.h"

namespace edgellm {
namespace {

struct CausalConv : CausalConvNode {
  using CausalConvNode::CausalConvNode;
  void run(const Context& context) const override {
    cuda::convolve(checked(context), context.stream());
  }
};

struct SelectiveScan : SelectiveScanNode {
  using SelectiveScanNode::SelectiveScanNode;
  void run(const Context& context) const override {
    require(!rank_, "on CUDA, the steps' matmul must be a node of its own");
    cuda::selective_scan(checked(context), context.stream());
  }
};

struct ModalScan : ModalScanNode {
  using ModalScanNode::ModalScanNode;
  void run(const Context& context) const override {
    const ModalScanArgs modes = checked(context);
    require(modes.rank <= cuda::kMaxRank, "on CUDA, a modal scan's rank must be 16 or less");
    cuda::modal_scan(modes, context.stream());
  }
};

struct Experts : ExpertsNode {
  using ExpertsNode::ExpertsNode;
  void run(const Context& context) const override {
    const MoeArgs moe = checked(context);
    require(!moe.norm, "on CUDA, the experts' norm must be a node of its own");
    cuda::experts(moe, context.allocate(cuda::moe_scratch(moe)).get(), context.stream());
  }
};

const OpDefinition kOps[] = {define<CausalConv>(), define<SelectiveScan>(), define<ModalScan>(),
                             define<Experts>()};

}  // namespace

const Provider kProvider{"CUDAExecutionProvider",
                         false,
                         [](const Context& context, void* to, const void* from, size_t bytes) {
                           cuda::copy(to, from, bytes, context.stream());
                         },
                         {&kOps[0], &kOps[1], &kOps[2], &kOps[3]}};

}  // namespace edgellm
