// y = gate(rms_norm(x) W^T + bias) + residual, where all but the product is optional. A plain
// activation may take the gate's place.
#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/products.h"

namespace edgellm {
namespace {

struct Linear : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t outputs;
  cpu::Gate gate, activation;
  bool coarse;
  float epsilon;

  explicit Linear(const Attributes& attributes)
      : outputs(attributes.size("outputs")),
        gate(checked_gate(attributes.size("gate"))),
        activation(checked_gate(attributes.size_or_zero("activation"))),
        coarse(attributes.size_or_zero("coarse")),
        epsilon(attributes.real("epsilon")) {
    require(gate == cpu::Gate::None || outputs % (2 * cpu::kTileRows) == 0,
            "each half of a gated weight must fill whole tiles");
  }

  void run(const Context& context) const override {
    const Tensor x = context.input(0), bias = context.input(3), norm = context.input(4),
                 residual = context.input(5);
    require(x.rank == 2, "x must be [tokens, inputs]");
    const int64_t tokens = x.shape[0], inputs = x.shape[1];
    const int64_t halves = gate == cpu::Gate::None ? 1 : 2, width = outputs / halves;
    cpu::Matrix weight = checked_matrix(context.input(1), context.input(2), outputs, inputs);
    weight.coarse = coarse && weight.format == cpu::Format::Int8;
    require(!bias || bias.has_shape({outputs}), "the bias has the wrong shape");
    require(!norm || norm.has_shape({inputs}), "the norm's weight has the wrong shape");
    require(!residual || residual.has_shape({tokens, width}), "the residual has the wrong shape");

    float* y = static_cast<float*>(context.output(0, {tokens, width}));
    const cpu::Product product{weight,
                               prepare_rows(context, kernels, {x.as<float>(), inputs}, tokens,
                                            {norm.as<float>(), epsilon}, weight),
                               bias.as<float>(),
                               residual.as<float>(),
                               gate,
                               width,
                               y,
                               activation};
    const Job job{product, tokens};
    multiply_all(context, kernels, &job, 1);
  }
};

}  // namespace

const OpDefinition kLinear{
    "Linear",
    {Type::Float, Type::Any, Type::Half, Type::Float, Type::Float, Type::Float},
    2,
    {Type::Float},
    create_kernel<Linear>};

}  // namespace edgellm
