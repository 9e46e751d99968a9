// RMS norm of each run of len(weight) values, so one op serves hidden states and heads.
#include "ops/operands.h"
#include "ops/ops.h"

namespace edgellm {
namespace {

constexpr int64_t kValuesPerTask = 16 * 1024;

struct RmsNorm : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  float epsilon;

  explicit RmsNorm(const Attributes& attributes) : epsilon(attributes.real("epsilon")) {}

  void run(const Context& context) const override {
    const Tensor x = context.input(0), weight = context.input(1);
    const int64_t size = weight.shape[0];
    require(x.rank == 2 && weight.rank == 1 && size > 0 && x.shape[1] % size == 0,
            "x must be [tokens, a multiple of the weight's length]");
    float* y = static_cast<float*>(context.output(0, {x.shape[0], x.shape[1]}));
    const int64_t runs = x.shape[0] * x.shape[1] / size;
    context.parallel_ranges(runs, cpu::ceil_div(kValuesPerTask, size),
                            [&](int64_t run, int64_t end) {
                              for (; run < end; ++run) {
                                kernels.rms_norm(x.as<float>() + run * size, weight.as<float>(),
                                                 size, epsilon, y + run * size);
                              }
                            });
  }
};

}  // namespace

const OpDefinition kRmsNorm{
    "RmsNorm", {Type::Float, Type::Float}, 2, {Type::Float}, create_kernel<RmsNorm>};

}  // namespace edgellm
