// A matmul with the cheap steps around it, each of which is optional. In order: an RMS norm of x,
// the matmul, a bias, a gate or an activation, a scale, a factor for each value, an RMS norm, a
// residual, a layer norm in place of that RMS norm, and a learned scale.
#include "cpu/ops.h"
#include "cpu/matmul.h"

namespace edgellm {
namespace {

constexpr int64_t kRowsPerTask = 16;

struct Linear : Kernel {
  using Op = schema::Linear;
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t outputs, factor_offset;
  Gate gate, activation;
  bool coarse, centered;
  float epsilon, scale, post_epsilon;

  explicit Linear(const Attributes& attributes)
      : outputs(attributes[Op::outputs]),
        factor_offset(attributes[Op::factor_offset]),
        gate(checked_gate(attributes[Op::gate])),
        activation(checked_gate(attributes[Op::activation])),
        coarse(attributes[Op::coarse]),
        centered(attributes[Op::centered]),
        epsilon(attributes[Op::epsilon]),
        scale(attributes[Op::scale]),
        post_epsilon(attributes[Op::post_epsilon]) {
    require(gate == Gate::None || outputs % (2 * kTileRows) == 0,
            "each half of a gated weight must fill whole tiles");
  }

  // The steps that need a token's whole row.
  void finish_rows(const Context& context, const cpu::MatmulArgs& args, const Norm& norm,
                   const float* residual, const float* post_scale) const {
    const int64_t width = args.width;
    context.parallel_ranges(args.tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * width; at < end * width; at += width) {
        float* y = args.y + at;
        kernels.normalize(y, width, norm, y);
        if (residual) kernels.add_scaled(residual + at, 1, width, y);
        if (post_scale) kernels.prepare_head(y, width, {}, {}, 0, *post_scale, y);
      }
    });
  }

  void run(const Context& context) const override {
    const Tensor x = context.input(Op::x), bias = context.input(Op::bias),
                 residual = context.input(Op::residual), factor = context.input(Op::factor),
                 post_bias = context.input(Op::post_bias),
                 post_scale = context.input(Op::post_scale);
    require(x.rank == 2, "x must be [tokens, inputs]");
    const int64_t tokens = x.shape[0], inputs = x.shape[1];
    const int64_t halves = gate == Gate::None ? 1 : 2, width = outputs / halves;
    Matrix weight =
        checked_matrix(context.input(Op::weight), context.input(Op::scales), outputs, inputs);
    weight.coarse = coarse && weight.format == Format::Int8;
    const Norm norm = checked_norm(context.input(Op::norm), inputs, epsilon);
    const Norm post_norm{checked_norm(context.input(Op::post_norm), width, 0).weight, post_epsilon,
                         centered, post_bias.as<float>()};
    require(!bias || bias.has_shape({outputs}), "the bias has the wrong shape");
    require(!residual || residual.has_shape({tokens, width}), "the residual has the wrong shape");
    require(!post_bias || post_bias.has_shape({width}), "the norm's bias has the wrong shape");
    require(!post_scale || post_scale.has_shape({1}), "the learned scale must be one number");
    require(post_norm.weight || !(post_bias || post_scale), "only a norm takes a bias or a scale");

    const bool adds_last = post_norm.weight && !centered;
    const cpu::MatmulArgs args{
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
        factor ? checked_columns(factor, tokens, factor_offset, width) : Rows{}};
    multiply_all(context, kernels, &args, 1);
    if (!post_norm.weight) return;
    finish_rows(context, args, post_norm, adds_last ? residual.as<float>() : nullptr,
                post_scale.as<float>());
  }
};

}  // namespace

const OpDefinition kLinear = define<Linear>();

}  // namespace edgellm
