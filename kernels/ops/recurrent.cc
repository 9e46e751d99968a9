// The ops with a fixed state for each sequence. Channels are independent, so threads split
// those, and each walks the step's tokens in order. A token at position 0 starts from zeros.
#include "ops/ops.h"
#include "ops/products.h"
#include "ops/signatures.h"

namespace edgellm {
namespace {

// Runs of channels fill whole cache lines, and hold enough work to be worth a task.
int64_t channels_per_task(int64_t work_per_channel, int64_t least) {
  constexpr int64_t kWorkPerTask = 4096;
  return cpu::round_up(cpu::ceil_div(kWorkPerTask, std::max<int64_t>(work_per_channel, 1)), least);
}

struct CausalConv : ConvolutionNode {
  using ConvolutionNode::ConvolutionNode;
  const cpu::Kernels& kernels = cpu::select_kernels();

  void run(const Context& context) const override {
    const cpu::Convolution convolution = checked(context);
    const cpu::Recurrence& step = convolution.step;
    context.parallel_ranges(
        step.channels, channels_per_task(step.tokens * (convolution.past + 1), 256),
        [&](int64_t begin, int64_t end) { kernels.convolve(convolution, {begin, end}); });
  }
};

struct SelectiveScan : SelectionNode {
  using SelectionNode::SelectionNode;
  const cpu::Kernels& kernels = cpu::select_kernels();

  cpu::Rows widened_steps(const Context& context, const cpu::Selection& selection) const {
    const int64_t tokens = selection.step.tokens, heads = selection.heads;
    const cpu::Matrix weight = checked_matrix(context.input(11), context.input(12), heads, rank_);
    float* y = scratch<SelectiveScan>(tokens * heads);
    const void* x = prepare_rows(context, kernels, selection.steps, tokens, {}, weight);
    const cpu::Product product{weight, x, tokens, heads, y};
    multiply_all(context, kernels, &product, 1);
    return {y, heads};
  }

  void run(const Context& context) const override {
    cpu::Selection selection = checked(context);
    if (rank_ && selection.steps.data) selection.steps = widened_steps(context, selection);
    const cpu::Recurrence& step = selection.step;
    context.parallel_ranges(
        step.channels, channels_per_task(step.tokens * selection.size, cpu::kScanChannels),
        [&](int64_t begin, int64_t end) { kernels.selective_scan(selection, {begin, end}); });
  }
};

struct ModalScan : ModesNode {
  using ModesNode::ModesNode;
  const cpu::Kernels& kernels = cpu::select_kernels();

  void run(const Context& context) const override {
    const cpu::Modes modes = checked(context);
    context.parallel_ranges(
        modes.step.channels, channels_per_task(modes.step.tokens * 2 * modes.modes, 16),
        [&](int64_t begin, int64_t end) {
          kernels.modal_scan(modes, {begin, end}, scratch<ModalScan>(3 + 2 * modes.rank));
        });
  }
};

}  // namespace

const OpDefinition kCausalConv = define_convolution(create_kernel<CausalConv>);
const OpDefinition kSelectiveScan = define_selection(create_kernel<SelectiveScan>);
const OpDefinition kModalScan = define_modes(create_kernel<ModalScan>);

}  // namespace edgellm
