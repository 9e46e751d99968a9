// The ops with a fixed state for each sequence. Channels are independent, so threads split
// those, and each walks the step's tokens in order. A token at position 0 starts from zeros.
#include "cpu/ops.h"
#include "cpu/matmul.h"
#include "ops/checks.h"

namespace edgellm {
namespace {

// Runs of channels fill whole cache lines, and hold enough work to be worth a task.
int64_t channels_per_task(int64_t work_per_channel, int64_t least) {
  constexpr int64_t kWorkPerTask = 4096;
  return round_up(ceil_div(kWorkPerTask, std::max<int64_t>(work_per_channel, 1)), least);
}

struct CausalConv : CausalConvNode {
  using CausalConvNode::CausalConvNode;
  const cpu::Kernels& kernels = cpu::select_kernels();

  void run(const Context& context) const override {
    const ConvArgs conv = checked(context);
    const RecurrentStep& step = conv.step;
    context.parallel_ranges(
        step.channels, channels_per_task(step.tokens * (conv.past + 1), 256),
        [&](int64_t begin, int64_t end) { kernels.convolve(conv, {begin, end}); });
  }
};

struct SelectiveScan : SelectiveScanNode {
  using SelectiveScanNode::SelectiveScanNode;
  const cpu::Kernels& kernels = cpu::select_kernels();

  Rows widened_steps(const Context& context, const ScanArgs& scan) const {
    const int64_t tokens = scan.step.tokens, heads = scan.heads;
    const Matrix weight =
        checked_matrix(context.input(Op::weight), context.input(Op::scales), heads, rank_);
    float* y = scratch<SelectiveScan>(tokens * heads);
    const void* x = prepare_rows(context, kernels, scan.steps, tokens, {}, weight);
    const cpu::MatmulArgs args{weight, x, tokens, heads, y};
    multiply_all(context, kernels, &args, 1);
    return {y, heads};
  }

  void run(const Context& context) const override {
    ScanArgs scan = checked(context);
    if (rank_ && scan.steps.data) scan.steps = widened_steps(context, scan);
    const RecurrentStep& step = scan.step;
    context.parallel_ranges(
        step.channels, channels_per_task(step.tokens * scan.size, cpu::kScanChannels),
        [&](int64_t begin, int64_t end) { kernels.selective_scan(scan, {begin, end}); });
  }
};

struct ModalScan : ModalScanNode {
  using ModalScanNode::ModalScanNode;
  const cpu::Kernels& kernels = cpu::select_kernels();

  void run(const Context& context) const override {
    const ModalScanArgs modes = checked(context);
    context.parallel_ranges(
        modes.step.channels, channels_per_task(modes.step.tokens * 2 * modes.modes, 16),
        [&](int64_t begin, int64_t end) {
          kernels.modal_scan(modes, {begin, end}, scratch<ModalScan>(3 + 2 * modes.rank));
        });
  }
};

}  // namespace

const OpDefinition kCausalConv = define<CausalConv>();
const OpDefinition kSelectiveScan = define<SelectiveScan>();
const OpDefinition kModalScan = define<ModalScan>();

}  // namespace edgellm
