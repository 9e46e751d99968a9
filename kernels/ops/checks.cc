#include "ops/checks.h"

namespace edgellm {
namespace {

// Checks the step against its state, and makes both outputs.
template <class Op>
RecurrentStep checked_recurrence(const Context& context, const Tensor& state, int64_t channels,
                                 int64_t x_offset) {
  require(state.rank == 3 && state.shape[0] > 0 && state.shape[1] > 0 && state.shape[2] > 0,
          "the state must have three dimensions, the first being its slots");
  const TokenPositions tokens(context.input(Op::slots), context.input(Op::positions),
                              state.shape[0]);
  return {checked_columns(context.input(Op::x), tokens.count, x_offset, channels),
          tokens.count,
          channels,
          state.shape[0],
          tokens.slot,
          tokens.position,
          static_cast<float*>(context.output(0, {tokens.count, channels})),
          static_cast<float*>(next_state(context, 1, state, sizeof(float)))};
}

}  // namespace

CausalConvNode::CausalConvNode(const Attributes& attributes)
    : x_offset_(attributes[Op::x_offset]), activation_(checked_gate(attributes[Op::activation])) {}

ConvArgs CausalConvNode::checked(const Context& context) const {
  const Tensor state = context.input(Op::state), taps = context.input(Op::taps),
               bias = context.input(Op::bias);
  const int64_t past = state.shape[1], channels = state.shape[2];
  require(taps.has_shape({past + 1, channels}), "the taps do not match the state");
  require(!bias || bias.has_shape({channels}), "the bias has the wrong shape");
  return {checked_recurrence<Op>(context, state, channels, x_offset_), taps.as<float>(),
          bias.as<float>(), past, activation_};
}

SelectiveScanNode::SelectiveScanNode(const Attributes& attributes)
    : rank_(attributes[Op::rank]),
      groups_(attributes[Op::groups]),
      x_offset_(attributes[Op::x_offset]),
      b_offset_(attributes[Op::b_offset]),
      c_offset_(attributes[Op::c_offset]),
      steps_offset_(attributes[Op::steps_offset]),
      gate_offset_(attributes[Op::gate_offset]),
      low_(attributes[Op::low]),
      high_(attributes[Op::high]) {}

ScanArgs SelectiveScanNode::checked(const Context& context) const {
  const Tensor state = context.input(Op::state), a = context.input(Op::a),
               steps = context.input(Op::steps), step_bias = context.input(Op::step_bias),
               skip = context.input(Op::skip), gate = context.input(Op::gate);
  const int64_t channels = state.shape[1], size = state.shape[2], heads = a.shape[0];
  const RecurrentStep step = checked_recurrence<Op>(context, state, channels, x_offset_);
  require(heads > 0 && channels % heads == 0 && groups_ > 0 && heads % groups_ == 0,
          "heads must divide the channels, and groups the heads");
  require(a.has_shape({heads, size}) || a.has_shape({heads, 1}), "a has the wrong shape");
  require(!step_bias || step_bias.has_shape({heads}), "the steps' bias has the wrong shape");
  require(!skip || skip.has_shape({heads}), "the skip weight has the wrong shape");
  return {
      step,
      checked_columns(context.input(Op::b), step.tokens, b_offset_, groups_ * size),
      checked_columns(context.input(Op::c), step.tokens, c_offset_, groups_ * size),
      steps ? checked_columns(steps, step.tokens, steps_offset_, rank_ ? rank_ : heads) : Rows{},
      gate ? checked_columns(gate, step.tokens, gate_offset_, channels) : Rows{},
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

ModalScanArgs ModalScanNode::checked(const Context& context) const {
  const Tensor state = context.input(Op::state), system = context.input(Op::system);
  const int64_t channels = state.shape[1], size = state.shape[2], rows = system.shape[1];
  require(size % 2 == 0 && rows >= 3 && rows % 2 == 1 && system.has_shape({channels, rows, size}),
          "the system must be [channels, 3 + 2 * rank, 2 * modes]");
  return {checked_recurrence<Op>(context, state, channels, 0), system.as<float>(), size / 2,
          (rows - 3) / 2};
}

ExpertsNode::ExpertsNode(const Attributes& attributes)
    : count_(attributes[Op::count]),
      inner_(attributes[Op::inner]),
      activation_(checked_gate(attributes[Op::activation])),
      gated_(attributes[Op::gated]),
      epsilon_(attributes[Op::epsilon]) {
  require(count_ > 0 && count_ <= 1 << 20, "the count of experts is out of range");
  require(activation_ != Gate::None, "experts need an activation");
}

MoeArgs ExpertsNode::checked(const Context& context) const {
  const Tensor x = context.input(Op::x), expert_ids = context.input(Op::expert_ids),
               routing_weights = context.input(Op::routing_weights), norm = context.input(Op::norm),
               residual = context.input(Op::residual);
  const int64_t tokens = x.shape[0], hidden = x.shape[1], top = expert_ids.shape[1];
  require(x.rank == 2 && hidden <= INT32_MAX, "x must be [tokens, hidden]");
  require(
      top > 0 && expert_ids.has_shape({tokens, top}) && routing_weights.has_shape({tokens, top}),
      "expert ids and routing weights must both be [tokens, experts for each]");
  require(!residual || residual.has_shape({tokens, hidden}), "the residual has the wrong shape");
  const int64_t up_rows = count_ * (gated_ + 1) * round_up(inner_, kTileRows);
  const int64_t down_rows = count_ * round_up(hidden, kTileRows);
  return {
      x.as<float>(),
      tokens,
      hidden,
      top,
      expert_ids.as<int64_t>(),
      routing_weights.as<float>(),
      checked_norm(norm, hidden, epsilon_).weight,
      residual.as<float>(),
      checked_matrix(context.input(Op::up), context.input(Op::up_scales), up_rows, hidden),
      checked_matrix(context.input(Op::down), context.input(Op::down_scales), down_rows, inner_),
      count_,
      inner_,
      activation_,
      gated_,
      epsilon_,
      static_cast<float*>(context.output(0, {tokens, hidden}))};
}

}  // namespace edgellm
