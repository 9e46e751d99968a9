// Each token's `top` experts by rms_norm(x) W^T, and their softmax weights times `scale`. The
// softmax is over the chosen experts with `renormalize`, and otherwise over all of them.
#include <cmath>

#include "cpu/ops.h"
#include "cpu/matmul.h"

namespace edgellm {
namespace {

constexpr int64_t kRowsPerTask = 32;

struct Router : Kernel {
  using Op = schema::Router;
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t top;
  bool renormalize;
  float epsilon, scale;

  explicit Router(const Attributes& attributes)
      : top(attributes[Op::top]),
        renormalize(attributes[Op::renormalize]),
        epsilon(attributes[Op::epsilon]),
        scale(attributes[Op::scale]) {}

  // The first of equal scores wins, as in TopK. NaN wins too, so that it reaches the output.
  void choose(const float* scores, int64_t count, int64_t* expert_ids,
              float* routing_weights) const {
    int64_t found = 0;
    for (int64_t expert = 0; expert < count; ++expert) {
      int64_t place = found;
      for (;
           place && (scores[expert] > scores[expert_ids[place - 1]] || std::isnan(scores[expert]));
           --place) {
        if (place < top) expert_ids[place] = expert_ids[place - 1];
      }
      if (place < top) expert_ids[place] = expert;
      found = std::min(found + 1, top);
    }
    const float peak = scores[expert_ids[0]];
    float total = 0;
    for (int64_t k = 0; k < top; ++k) routing_weights[k] = std::exp(scores[expert_ids[k]] - peak);
    for (int64_t k = 0; k < (renormalize ? top : count); ++k) {
      total += renormalize ? routing_weights[k] : std::exp(scores[k] - peak);
    }
    for (int64_t k = 0; k < top; ++k) routing_weights[k] = routing_weights[k] / total * scale;
  }

  void run(const Context& context) const override {
    const Tensor x = context.input(Op::x), given = context.input(Op::weight);
    require(x.rank == 2, "x must be [tokens, hidden]");
    const int64_t tokens = x.shape[0], hidden = x.shape[1], count = given.shape[0];
    const Matrix weight = checked_matrix(given, {}, count, hidden);
    require(top > 0 && top <= count, "a token must choose from one to all of the experts");
    const Norm norm = checked_norm(context.input(Op::norm), hidden, epsilon);
    int64_t* expert_ids = static_cast<int64_t*>(context.output(0, {tokens, top}));
    float* routing_weights = static_cast<float*>(context.output(1, {tokens, top}));

    // The weight is too small to split, so threads split the tokens.
    context.parallel_ranges(tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      const int64_t rows = end - begin;
      float *inputs = scratch<Router>(rows * (hidden + count)), *scores = inputs + rows * hidden;
      for (int64_t row = 0; row < rows; ++row) {
        prepare_row(kernels, x.as<float>() + (begin + row) * hidden, norm, weight,
                    inputs + row * hidden);
      }
      const cpu::MatmulArgs args{weight, inputs, rows, count, scores};
      kernels.multiply(args, {0, rows}, {0, cpu::pair_count(args)},
                       scratch<cpu::MatmulArgs>(cpu::multiply_scratch(rows)));
      for (int64_t token = begin; token < end; ++token, scores += count) {
        choose(scores, count, expert_ids + token * top, routing_weights + token * top);
      }
    });
  }
};

}  // namespace

const OpDefinition kRouter = define<Router>();

}  // namespace edgellm
