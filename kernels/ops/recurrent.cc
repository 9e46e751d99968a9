// The ops with a fixed state for each sequence. Channels are independent, so threads split
// those, and each walks the step's tokens in order. A token at position 0 starts from zeros.
#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/products.h"

namespace edgellm {
namespace {

// Runs of channels fill whole cache lines, and hold enough work to be worth a task.
int64_t channels_per_task(int64_t work_per_channel, int64_t least) {
  constexpr int64_t kWorkPerTask = 4096;
  return cpu::round_up(cpu::ceil_div(kWorkPerTask, std::max<int64_t>(work_per_channel, 1)), least);
}

// Checks the step against its state, and makes both outputs.
cpu::Recurrence checked_recurrence(const Context& context, const Tensor& state, int64_t channels,
                                   int64_t x_offset) {
  require(state.rank == 3 && state.shape[0] > 0 && state.shape[1] > 0 && state.shape[2] > 0,
          "the state must have three dimensions, the first being its slots");
  const Places places(context.input(2), context.input(3), state.shape[0]);
  return {checked_columns(context.input(0), places.count, x_offset, channels),
          places.count,
          channels,
          places.slot,
          places.position,
          static_cast<float*>(context.output(0, {places.count, channels})),
          static_cast<float*>(next_state(context, 1, state, sizeof(float)))};
}

struct CausalConv : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t x_offset;
  cpu::Gate activation;

  explicit CausalConv(const Attributes& attributes)
      : x_offset(attributes.size("x_offset")),
        activation(checked_gate(attributes.size("activation"))) {}

  void run(const Context& context) const override {
    const Tensor state = context.input(1), taps = context.input(4), bias = context.input(5);
    const int64_t past = state.shape[1], channels = state.shape[2];
    require(taps.has_shape({past + 1, channels}), "the taps do not match the state");
    require(!bias || bias.has_shape({channels}), "the bias has the wrong shape");
    const cpu::Convolution convolution{checked_recurrence(context, state, channels, x_offset),
                                       taps.as<float>(), bias.as<float>(), past, activation};
    context.parallel_ranges(
        channels, channels_per_task(convolution.step.tokens * (past + 1), 256),
        [&](int64_t begin, int64_t end) { kernels.convolve(convolution, {begin, end}); });
  }
};

struct SelectiveScan : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t groups, rank, x_offset, b_offset, c_offset, steps_offset, gate_offset;
  float low, high;

  explicit SelectiveScan(const Attributes& attributes)
      : groups(attributes.size("groups")),
        rank(attributes.size("rank")),
        x_offset(attributes.size("x_offset")),
        b_offset(attributes.size("b_offset")),
        c_offset(attributes.size("c_offset")),
        steps_offset(attributes.size("steps_offset")),
        gate_offset(attributes.size("gate_offset")),
        low(attributes.real("low")),
        high(attributes.real("high")) {}

  // With a rank, the steps come as that many columns, and a product widens them.
  cpu::Rows checked_steps(const Context& context, int64_t tokens, int64_t heads) const {
    const Tensor steps = context.input(7);
    if (!steps) return {};
    const cpu::Rows given = checked_columns(steps, tokens, steps_offset, rank ? rank : heads);
    if (!rank) return given;
    const cpu::Matrix weight = checked_matrix(context.input(11), context.input(12), heads, rank);
    float* y = scratch<SelectiveScan>(tokens * heads);
    const void* x = prepare_rows(context, kernels, given, tokens, {}, weight);
    const Job job{{weight, x, nullptr, nullptr, cpu::Gate::None, heads, y}, tokens};
    multiply_all(context, kernels, &job, 1);
    return {y, heads};
  }

  void run(const Context& context) const override {
    const Tensor state = context.input(1), a = context.input(4), step_bias = context.input(8),
                 skip = context.input(9), gate = context.input(10);
    const int64_t channels = state.shape[1], size = state.shape[2], heads = a.shape[0];
    const cpu::Recurrence step = checked_recurrence(context, state, channels, x_offset);
    require(heads > 0 && channels % heads == 0 && groups > 0 && heads % groups == 0,
            "heads must divide the channels, and groups the heads");
    require(a.has_shape({heads, size}) || a.has_shape({heads, 1}), "a has the wrong shape");
    require(!step_bias || step_bias.has_shape({heads}), "the steps' bias has the wrong shape");
    require(!skip || skip.has_shape({heads}), "the skip weight has the wrong shape");
    const cpu::Selection selection{
        step,
        checked_columns(context.input(5), step.tokens, b_offset, groups * size),
        checked_columns(context.input(6), step.tokens, c_offset, groups * size),
        checked_steps(context, step.tokens, heads),
        gate ? checked_columns(gate, step.tokens, gate_offset, channels) : cpu::Rows{},
        a.as<float>(),
        step_bias.as<float>(),
        skip.as<float>(),
        heads,
        groups,
        size,
        a.shape[1] == 1,
        low,
        high};
    context.parallel_ranges(
        channels, channels_per_task(step.tokens * size, cpu::kScanChannels),
        [&](int64_t begin, int64_t end) { kernels.selective_scan(selection, {begin, end}); });
  }
};

struct ModalScan : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();

  explicit ModalScan(const Attributes&) {}

  void run(const Context& context) const override {
    const Tensor state = context.input(1), system = context.input(4);
    const int64_t channels = state.shape[1], size = state.shape[2], rows = system.shape[1];
    require(size % 2 == 0 && rows >= 3 && rows % 2 == 1 && system.has_shape({channels, rows, size}),
            "the system must be [channels, 3 + 2 * rank, 2 * modes]");
    const cpu::Modes modes{checked_recurrence(context, state, channels, 0), system.as<float>(),
                           size / 2, (rows - 3) / 2};
    context.parallel_ranges(channels, channels_per_task(modes.step.tokens * size, 16),
                            [&](int64_t begin, int64_t end) {
                              kernels.modal_scan(modes, {begin, end}, scratch<ModalScan>(rows));
                            });
  }
};

// Each starts with x, the state, slots and positions.
template <class Op>
OpDefinition define(const char* name, size_t inputs, size_t required, bool ends_in_matrix = false) {
  std::vector<Type> types(inputs, Type::Float);
  if (ends_in_matrix) types.insert(types.end(), {Type::Any, Type::Half});
  types[2] = types[3] = Type::Int64;
  return {name, types, required, {Type::Float, Type::Float}, create_kernel<Op>};
}

}  // namespace

const OpDefinition kCausalConv = define<CausalConv>("CausalConv", 6, 5);
const OpDefinition kSelectiveScan = define<SelectiveScan>("SelectiveScan", 11, 7, true);
const OpDefinition kModalScan = define<ModalScan>("ModalScan", 5, 5);

}  // namespace edgellm
