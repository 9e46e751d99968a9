// The library for CUDA: the ops for which ONNX Runtime has no fitting operator.
#include "cuda/kernels.h"
#include "ops/signatures.h"

namespace edgellm {
namespace {

struct CausalConv : ConvolutionNode {
  using ConvolutionNode::ConvolutionNode;
  void run(const Context& context) const override {
    cuda::convolve(checked(context), context.stream());
  }
};

struct SelectiveScan : SelectionNode {
  using SelectionNode::SelectionNode;
  void run(const Context& context) const override {
    require(!rank_, "on CUDA, the steps' product must be a node of its own");
    cuda::selective_scan(checked(context), context.stream());
  }
};

struct ModalScan : ModesNode {
  using ModesNode::ModesNode;
  void run(const Context& context) const override {
    const cpu::Modes modes = checked(context);
    require(modes.rank <= cuda::kMaxRank, "on CUDA, a modal scan's rank must be 16 or less");
    cuda::modal_scan(modes, context.stream());
  }
};

struct Experts : MixtureNode {
  using MixtureNode::MixtureNode;
  void run(const Context& context) const override {
    const cpu::Mixture mixture = checked(context);
    require(!mixture.norm, "on CUDA, the experts' norm must be a node of its own");
    cuda::mix(mixture, context.allocate(cuda::mixture_scratch(mixture)).get(), context.stream());
  }
};

const OpDefinition kOps[] = {define_convolution(create_kernel<CausalConv>),
                             define_selection(create_kernel<SelectiveScan>),
                             define_modes(create_kernel<ModalScan>),
                             define_mixture(Type::Float, create_kernel<Experts>),
                             define_mixture(Type::Half, create_kernel<Experts>),
                             define_mixture(Type::Uint8, create_kernel<Experts>)};

}  // namespace

const Provider kProvider{"CUDAExecutionProvider",
                         false,
                         [](const Context& context, void* to, const void* from, size_t bytes) {
                           cuda::copy(to, from, bytes, context.stream());
                         },
                         {&kOps[0], &kOps[1], &kOps[2], &kOps[3], &kOps[4], &kOps[5]}};

}  // namespace edgellm
