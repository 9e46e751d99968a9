#include "ops/signatures.h"

namespace edgellm {
namespace {

// Checks the step against its state, and makes both outputs.
cpu::Recurrence checked_recurrence(const Context& context, const Tensor& state, int64_t channels,
                                   int64_t x_offset) {
  require(state.rank == 3 && state.shape[0] > 0 && state.shape[1] > 0 && state.shape[2] > 0,
          "the state must have three dimensions, the first being its slots");
  const Places places(context.input(2), context.input(3), state.shape[0]);
  return {checked_columns(context.input(0), places.count, x_offset, channels),
          places.count,
          channels,
          state.shape[0],
          places.slot,
          places.position,
          static_cast<float*>(context.output(0, {places.count, channels})),
          static_cast<float*>(next_state(context, 1, state, sizeof(float)))};
}

// Each starts with x, the state, slots and positions.
OpDefinition define_recurrence(const char* name, size_t inputs, size_t required, Create create) {
  std::vector<Type> types(inputs, Type::Float);
  types[2] = types[3] = Type::Int64;
  return {name, types, required, {Type::Float, Type::Float}, create};
}

}  // namespace

ConvolutionNode::ConvolutionNode(const Attributes& attributes)
    : x_offset_(attributes.size("x_offset")),
      activation_(checked_gate(attributes.size("activation"))) {}

cpu::Convolution ConvolutionNode::checked(const Context& context) const {
  const Tensor state = context.input(1), taps = context.input(4), bias = context.input(5);
  const int64_t past = state.shape[1], channels = state.shape[2];
  require(taps.has_shape({past + 1, channels}), "the taps do not match the state");
  require(!bias || bias.has_shape({channels}), "the bias has the wrong shape");
  return {checked_recurrence(context, state, channels, x_offset_), taps.as<float>(),
          bias.as<float>(), past, activation_};
}

OpDefinition define_convolution(Create create) {
  return define_recurrence("CausalConv", 6, 5, create);
}

SelectionNode::SelectionNode(const Attributes& attributes)
    : rank_(attributes.size("rank")),
      groups_(attributes.size("groups")),
      x_offset_(attributes.size("x_offset")),
      b_offset_(attributes.size("b_offset")),
      c_offset_(attributes.size("c_offset")),
      steps_offset_(attributes.size("steps_offset")),
      gate_offset_(attributes.size("gate_offset")),
      low_(attributes.real("low")),
      high_(attributes.real("high")) {}

cpu::Selection SelectionNode::checked(const Context& context) const {
  const Tensor state = context.input(1), a = context.input(4), steps = context.input(7),
               step_bias = context.input(8), skip = context.input(9), gate = context.input(10);
  const int64_t channels = state.shape[1], size = state.shape[2], heads = a.shape[0];
  const cpu::Recurrence step = checked_recurrence(context, state, channels, x_offset_);
  require(heads > 0 && channels % heads == 0 && groups_ > 0 && heads % groups_ == 0,
          "heads must divide the channels, and groups the heads");
  require(a.has_shape({heads, size}) || a.has_shape({heads, 1}), "a has the wrong shape");
  require(!step_bias || step_bias.has_shape({heads}), "the steps' bias has the wrong shape");
  require(!skip || skip.has_shape({heads}), "the skip weight has the wrong shape");
  return {step,
          checked_columns(context.input(5), step.tokens, b_offset_, groups_ * size),
          checked_columns(context.input(6), step.tokens, c_offset_, groups_ * size),
          steps ? checked_columns(steps, step.tokens, steps_offset_, rank_ ? rank_ : heads)
                : cpu::Rows{},
          gate ? checked_columns(gate, step.tokens, gate_offset_, channels) : cpu::Rows{},
          a.as<float>(),
          step_bias.as<float>(),
          skip.as<float>(),
          heads,
          groups_,
          size,
          a.shape[1] == 1,
          low_,
          high_};
}

OpDefinition define_selection(Create create) {
  OpDefinition definition = define_recurrence("SelectiveScan", 11, 7, create);
  definition.inputs.insert(definition.inputs.end(), {Type::Any, Type::Half});
  return definition;
}

cpu::Modes ModesNode::checked(const Context& context) const {
  const Tensor state = context.input(1), system = context.input(4);
  const int64_t channels = state.shape[1], size = state.shape[2], rows = system.shape[1];
  require(size % 2 == 0 && rows >= 3 && rows % 2 == 1 && system.has_shape({channels, rows, size}),
          "the system must be [channels, 3 + 2 * rank, 2 * modes]");
  return {checked_recurrence(context, state, channels, 0), system.as<float>(), size / 2,
          (rows - 3) / 2};
}

OpDefinition define_modes(Create create) { return define_recurrence("ModalScan", 5, 5, create); }

MixtureNode::MixtureNode(const Attributes& attributes)
    : count_(attributes.size("count")),
      inner_(attributes.size("inner")),
      activation_(checked_gate(attributes.size("activation"))),
      gated_(attributes.size("gated")),
      epsilon_(attributes.real("epsilon")) {
  require(count_ > 0 && count_ <= 1 << 20, "the count of experts is out of range");
  require(activation_ != cpu::Gate::None, "experts need an activation");
}

cpu::Mixture MixtureNode::checked(const Context& context) const {
  const Tensor x = context.input(0), chosen = context.input(1), shares = context.input(2),
               norm = context.input(7), residual = context.input(8);
  const int64_t tokens = x.shape[0], hidden = x.shape[1], top = chosen.shape[1];
  require(x.rank == 2 && hidden <= INT32_MAX, "x must be [tokens, hidden]");
  require(top > 0 && chosen.has_shape({tokens, top}) && shares.has_shape({tokens, top}),
          "choices and shares must both be [tokens, experts for each]");
  require(!residual || residual.has_shape({tokens, hidden}), "the residual has the wrong shape");
  const int64_t up_rows = count_ * (gated_ + 1) * cpu::round_up(inner_, cpu::kTileRows);
  const int64_t down_rows = count_ * cpu::round_up(hidden, cpu::kTileRows);
  return {x.as<float>(),
          tokens,
          hidden,
          top,
          chosen.as<int64_t>(),
          shares.as<float>(),
          checked_norm(norm, hidden, epsilon_).weight,
          residual.as<float>(),
          checked_matrix(context.input(3), context.input(5), up_rows, hidden),
          checked_matrix(context.input(4), context.input(6), down_rows, inner_),
          count_,
          inner_,
          activation_,
          gated_,
          epsilon_,
          static_cast<float*>(context.output(0, {tokens, hidden}))};
}

OpDefinition define_mixture(Type weight, Create create) {
  return {weight == Type::Float  ? "Experts"
          : weight == Type::Half ? "ExpertsHalf"
                                 : "ExpertsPacked",
          {Type::Float, Type::Int64, Type::Float, weight, weight, Type::Half, Type::Half,
           Type::Float, Type::Float},
          5,
          {Type::Float},
          create};
}

}  // namespace edgellm
