// A matmul with the cheap steps around it, each of which is optional. In order: an RMS norm of x,
// the matmul, a bias, a gate or an activation, a scale, a factor for each value, an RMS norm, a
// residual, a layer norm in place of that RMS norm, and a learned scale.
#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/products.h"

namespace edgellm {
namespace {

constexpr int64_t kRowsPerTask = 16;

struct Linear : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t outputs, factor_offset;
  cpu::Gate gate, activation;
  bool coarse, centered;
  float epsilon, scale, post_epsilon;

  explicit Linear(const Attributes& attributes)
      : outputs(attributes.size("outputs")),
        factor_offset(attributes.size_or_zero("factor_offset")),
        gate(checked_gate(attributes.size("gate"))),
        activation(checked_gate(attributes.size_or_zero("activation"))),
        coarse(attributes.size_or_zero("coarse")),
        centered(attributes.size_or_zero("centered")),
        epsilon(attributes.real("epsilon")),
        scale(attributes.real_or("scale", 1)),
        post_epsilon(attributes.real_or("post_epsilon", 0)) {
    require(gate == cpu::Gate::None || outputs % (2 * cpu::kTileRows) == 0,
            "each half of a gated weight must fill whole tiles");
  }

  // The steps that need a token's whole row.
  void finish_rows(const Context& context, const cpu::Product& product, const cpu::Norm& norm,
                   const float* residual, const float* post_scale) const {
    const int64_t width = product.width;
    context.parallel_ranges(product.tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * width; at < end * width; at += width) {
        float* y = product.y + at;
        kernels.normalize(y, width, norm, y);
        if (residual) kernels.add_scaled(residual + at, 1, width, y);
        if (post_scale) kernels.prepare_head(y, width, {}, {}, 0, *post_scale, y);
      }
    });
  }

  void run(const Context& context) const override {
    const Tensor x = context.input(0), bias = context.input(3), residual = context.input(5),
                 factor = context.input(6), post_bias = context.input(8),
                 post_scale = context.input(9);
    require(x.rank == 2, "x must be [tokens, inputs]");
    const int64_t tokens = x.shape[0], inputs = x.shape[1];
    const int64_t halves = gate == cpu::Gate::None ? 1 : 2, width = outputs / halves;
    cpu::Matrix weight = checked_matrix(context.input(1), context.input(2), outputs, inputs);
    weight.coarse = coarse && weight.format == cpu::Format::Int8;
    const cpu::Norm norm = checked_norm(context.input(4), inputs, epsilon);
    const cpu::Norm post_norm{checked_norm(context.input(7), width, 0).weight, post_epsilon,
                              centered, post_bias.as<float>()};
    require(!bias || bias.has_shape({outputs}), "the bias has the wrong shape");
    require(!residual || residual.has_shape({tokens, width}), "the residual has the wrong shape");
    require(!post_bias || post_bias.has_shape({width}), "the norm's bias has the wrong shape");
    require(!post_scale || post_scale.has_shape({1}), "the learned scale must be one number");
    require(post_norm.weight || !(post_bias || post_scale), "only a norm takes a bias or a scale");

    const bool adds_last = post_norm.weight && !centered;
    const cpu::Product product{
        weight,
        prepare_rows(context, kernels, {x.as<float>(), inputs}, tokens, norm, weight),
        tokens,
        width,
        static_cast<float*>(context.output(0, {tokens, width})),
        gate,
        activation,
        bias.as<float>(),
        adds_last ? nullptr : residual.as<float>(),
        scale,
        factor ? checked_columns(factor, tokens, factor_offset, width) : cpu::Rows{}};
    multiply_all(context, kernels, &product, 1);
    if (!post_norm.weight) return;
    finish_rows(context, product, post_norm, adds_last ? residual.as<float>() : nullptr,
                post_scale.as<float>());
  }
};

}  // namespace

const OpDefinition kLinear{"Linear",
                           {Type::Float, Type::Any, Type::Half, Type::Float, Type::Float,
                            Type::Float, Type::Float, Type::Float, Type::Float, Type::Float},
                           2,
                           {Type::Float},
                           create_kernel<Linear>};

}  // namespace edgellm
