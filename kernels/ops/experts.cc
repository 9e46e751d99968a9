// y = the sum over each token's chosen experts of share * down(activation(up(rms_norm(x)))),
// plus a residual. A token with one of its choices is a pair. Pairs are sorted by expert, so
// each chosen expert's weights are read once, and the others' never.
#include <cstring>

#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/products.h"

namespace edgellm {
namespace {

constexpr int64_t kRowsPerTask = 16;

// One expert's rows of a matrix that stacks them all. Each starts on a tile.
cpu::Matrix part_of(const cpu::Matrix& all, int64_t expert, int64_t rows) {
  const int64_t first = expert * rows, blocks = cpu::ceil_div(all.columns, cpu::kBlock);
  const int64_t row_bytes =
      (all.scales ? blocks * cpu::kBlock : all.columns) * cpu::bits_of(all.format) / 8;
  return {all.format, rows, all.columns, static_cast<const char*>(all.data) + first * row_bytes,
          all.scales ? all.scales + first * blocks : nullptr};
}

struct Sorted {
  int64_t *starts, *rows;  // each expert's first row, and each pair's row

  Sorted(const int64_t* chosen, int64_t pairs, int64_t experts)
      : starts(scratch<Sorted, int64_t>(experts + 1 + pairs)), rows(starts + experts + 1) {
    std::fill_n(starts, experts + 1, 0);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      require(chosen[pair] >= 0 && chosen[pair] < experts, "a chosen expert is out of range");
      rows[pair] = starts[chosen[pair] + 1]++;
    }
    for (int64_t expert = 0; expert < experts; ++expert) starts[expert + 1] += starts[expert];
    for (int64_t pair = 0; pair < pairs; ++pair) rows[pair] += starts[chosen[pair]];
  }
};

struct Experts : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t count, inner;
  cpu::Gate activation;
  bool gated;
  float epsilon;

  explicit Experts(const Attributes& attributes)
      : count(attributes.size("count")),
        inner(attributes.size("inner")),
        activation(checked_gate(attributes.size("activation"))),
        gated(attributes.size("gated")),
        epsilon(attributes.real("epsilon")) {
    require(count > 0 && count <= 1 << 20, "the count of experts is out of range");
    require(activation != cpu::Gate::None, "experts need an activation");
  }

  void multiply(const Context& context, const Sorted& sorted, const cpu::Matrix& all, const char* x,
                cpu::Gate gate, int64_t width, float* y) const {
    Job* jobs = scratch<Experts, Job>(count);
    int64_t used = 0;
    for (int64_t expert = 0; expert < count; ++expert) {
      const int64_t row = sorted.starts[expert], tokens = sorted.starts[expert + 1] - row;
      if (!tokens) continue;
      jobs[used++] = {{part_of(all, expert, all.rows / count), x + row * prepared_bytes(all),
                       nullptr, nullptr, gate, width, y + row * width},
                      tokens};
    }
    multiply_all(context, kernels, jobs, used);
  }

  void run(const Context& context) const override {
    const Tensor x = context.input(0), chosen = context.input(1), shares = context.input(2),
                 norm = context.input(7), residual = context.input(8);
    const int64_t tokens = x.shape[0], hidden = x.shape[1], top = chosen.shape[1];
    require(x.rank == 2 && hidden <= INT32_MAX, "x must be [tokens, hidden]");
    require(top > 0 && chosen.has_shape({tokens, top}) && shares.has_shape({tokens, top}),
            "choices and shares must both be [tokens, experts for each]");
    require(!norm || norm.has_shape({hidden}), "the norm's weight has the wrong shape");
    require(!residual || residual.has_shape({tokens, hidden}), "the residual has the wrong shape");
    const int64_t width = cpu::round_up(inner, cpu::kTileRows), pairs = tokens * top;
    const cpu::Matrix up =
        checked_matrix(context.input(3), context.input(5), count * (gated + 1) * width, hidden);
    const cpu::Matrix down = checked_matrix(context.input(4), context.input(6),
                                            count * cpu::round_up(hidden, cpu::kTileRows), inner);
    const Sorted sorted(chosen.as<int64_t>(), pairs, count);
    float* y = static_cast<float*>(context.output(0, {tokens, hidden}));

    const int64_t up_bytes = prepared_bytes(up), down_bytes = prepared_bytes(down);
    char* inputs = scratch<struct Inputs, char>(pairs * std::max(up_bytes, down_bytes));
    float* outputs = scratch<struct Outputs>(pairs * std::max(width, hidden));
    context.parallel_ranges(tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const int64_t* rows = sorted.rows + token * top;
        char* first = inputs + rows[0] * up_bytes;
        prepare_row(kernels, x.as<float>() + token * hidden, {norm.as<float>(), epsilon}, up,
                    first);
        for (int64_t k = 1; k < top; ++k) std::memcpy(inputs + rows[k] * up_bytes, first, up_bytes);
      }
    });
    multiply(context, sorted, up, inputs, gated ? activation : cpu::Gate::None, width, outputs);

    context.parallel_ranges(pairs, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (!gated) kernels.activate_all(activation, outputs + row * width, inner);
        prepare_row(kernels, outputs + row * width, {}, down, inputs + row * down_bytes);
      }
    });
    multiply(context, sorted, down, inputs, cpu::Gate::None, hidden, outputs);

    context.parallel_ranges(tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        float* sum = y + token * hidden;
        std::fill_n(sum, hidden, 0.0f);
        for (int64_t pair = token * top; pair < (token + 1) * top; ++pair) {
          kernels.add_scaled(outputs + sorted.rows[pair] * hidden, shares.as<float>()[pair], hidden,
                             sum);
        }
        if (residual) kernels.add_scaled(residual.as<float>() + token * hidden, 1, hidden, sum);
      }
    });
  }
};

// ONNX Runtime cannot infer an output's type from two inputs of open type.
OpDefinition define(const char* name, Type weight) {
  return {name,
          {Type::Float, Type::Int64, Type::Float, weight, weight, Type::Half, Type::Half,
           Type::Float, Type::Float},
          5,
          {Type::Float},
          create_kernel<Experts>};
}

}  // namespace

const OpDefinition kExperts = define("Experts", Type::Float);
const OpDefinition kExpertsHalf = define("ExpertsHalf", Type::Half);
const OpDefinition kExpertsPacked = define("ExpertsPacked", Type::Uint8);

}  // namespace edgellm
