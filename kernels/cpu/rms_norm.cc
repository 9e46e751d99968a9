// RMS norm of each run of len(weight) values, so one op serves hidden states and heads.
// An optional residual is added after it.
#include "cpu/ops.h"

namespace edgellm {
namespace {

constexpr int64_t kValuesPerTask = 16 * 1024;

struct RmsNorm : Kernel {
  using Op = schema::RmsNorm;
  const cpu::Kernels& kernels = cpu::select_kernels();
  float epsilon;

  explicit RmsNorm(const Attributes& attributes) : epsilon(attributes[Op::epsilon]) {}

  void run(const Context& context) const override {
    const Tensor x = context.input(Op::x), weight = context.input(Op::weight),
                 residual = context.input(Op::residual);
    const int64_t size = weight.shape[0];
    require(x.rank == 2 && weight.rank == 1 && size > 0 && x.shape[1] % size == 0,
            "x must be [tokens, a multiple of the weight's length]");
    require(!residual || residual.has_shape({x.shape[0], x.shape[1]}),
            "the residual has the wrong shape");
    float* y = static_cast<float*>(context.output(0, {x.shape[0], x.shape[1]}));
    const int64_t runs = x.shape[0] * x.shape[1] / size;
    const int64_t grain = ceil_div(kValuesPerTask, size);
    context.parallel_ranges(runs, grain, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * size; at < end * size; at += size) {
        kernels.normalize(x.as<float>() + at, size, {weight.as<float>(), epsilon}, y + at);
        if (!residual) continue;
        for (int64_t i = at; i < at + size; ++i) y[i] += residual.as<float>()[i];
      }
    });
  }
};

}  // namespace

const OpDefinition kRmsNorm = define<RmsNorm>();

}  // namespace edgellm
