// Each token's `top` experts by rms_norm(x) W^T, and their softmax weights times `scale`. The
// softmax is over the chosen experts with `renormalize`, and otherwise over all of them.
#include <cmath>

#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/products.h"

namespace edgellm {
namespace {

constexpr int64_t kRowsPerTask = 32;

struct Router : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t top;
  bool renormalize;
  float epsilon, scale;

  explicit Router(const Attributes& attributes)
      : top(attributes.size("top")),
        renormalize(attributes.size("renormalize")),
        epsilon(attributes.real("epsilon")),
        scale(attributes.real("scale")) {}

  // The first of equal scores wins, as in TopK. NaN wins too, so that it reaches the output.
  void choose(const float* scores, int64_t count, int64_t* chosen, float* shares) const {
    int64_t found = 0;
    for (int64_t expert = 0; expert < count; ++expert) {
      int64_t place = found;
      for (; place && (scores[expert] > scores[chosen[place - 1]] || std::isnan(scores[expert]));
           --place) {
        if (place < top) chosen[place] = chosen[place - 1];
      }
      if (place < top) chosen[place] = expert;
      found = std::min(found + 1, top);
    }
    const float peak = scores[chosen[0]];
    float total = 0;
    for (int64_t k = 0; k < top; ++k) shares[k] = std::exp(scores[chosen[k]] - peak);
    for (int64_t k = 0; k < (renormalize ? top : count); ++k) {
      total += renormalize ? shares[k] : std::exp(scores[k] - peak);
    }
    for (int64_t k = 0; k < top; ++k) shares[k] = shares[k] / total * scale;
  }

  void run(const Context& context) const override {
    const Tensor x = context.input(0), given = context.input(1);
    require(x.rank == 2, "x must be [tokens, hidden]");
    const int64_t tokens = x.shape[0], hidden = x.shape[1], count = given.shape[0];
    const cpu::Matrix weight = checked_matrix(given, {}, count, hidden);
    require(top > 0 && top <= count, "a token must choose from one to all of the experts");
    const cpu::Norm norm = checked_norm(context.input(2), hidden, epsilon);
    int64_t* chosen = static_cast<int64_t*>(context.output(0, {tokens, top}));
    float* shares = static_cast<float*>(context.output(1, {tokens, top}));

    // The weight is too small to split, so threads split the tokens.
    context.parallel_ranges(tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      const int64_t rows = end - begin;
      float *inputs = scratch<Router>(rows * (hidden + count)), *scores = inputs + rows * hidden;
      for (int64_t row = 0; row < rows; ++row) {
        prepare_row(kernels, x.as<float>() + (begin + row) * hidden, norm, weight,
                    inputs + row * hidden);
      }
      const cpu::Product product{weight, inputs, rows, count, scores};
      kernels.multiply(product, {0, rows}, {0, cpu::pair_count(product)},
                       scratch<cpu::Product>(cpu::multiply_scratch(rows)));
      for (int64_t token = begin; token < end; ++token, scores += count) {
        choose(scores, count, chosen + token * top, shares + token * top);
      }
    });
  }
};

}  // namespace

const OpDefinition kRouter{"Router",
                           {Type::Float, Type::Float, Type::Float},
                           2,
                           {Type::Int64, Type::Float},
                           create_kernel<Router>};

}  // namespace edgellm
