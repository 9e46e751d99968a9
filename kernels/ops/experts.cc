// y = the sum over each token's chosen experts of share * down(activation(up(rms_norm(x)))),
// plus a residual. A token with one of its choices is a pair. Pairs are sorted by expert, so
// each chosen expert's weights are read once, and the others' never.
#include <cstring>

#include "ops/ops.h"
#include "ops/products.h"
#include "ops/signatures.h"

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

  // A pair whose share is zero has no row.
  Sorted(const int64_t* chosen, const float* shares, int64_t pairs, int64_t experts)
      : starts(scratch<Sorted, int64_t>(experts + 1 + pairs)), rows(starts + experts + 1) {
    std::fill_n(starts, experts + 1, 0);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      require(chosen[pair] >= 0 && chosen[pair] < experts, "a chosen expert is out of range");
      rows[pair] = shares[pair] == 0 ? -1 : starts[chosen[pair] + 1]++;
    }
    for (int64_t expert = 0; expert < experts; ++expert) starts[expert + 1] += starts[expert];
    for (int64_t pair = 0; pair < pairs; ++pair) {
      if (rows[pair] >= 0) rows[pair] += starts[chosen[pair]];
    }
  }
};

struct Experts : MixtureNode {
  const cpu::Kernels& kernels = cpu::select_kernels();
  float limit;  // if not 0, gates are clamped from above and the other half from both sides

  explicit Experts(const Attributes& attributes)
      : MixtureNode(attributes), limit(attributes.real_or("limit", 0)) {}

  void gate_within_limit(const cpu::Mixture& mixture, int64_t width, float* row) const {
    for (int64_t i = 0; i < mixture.inner; ++i) row[i] = std::min(row[i], limit);
    kernels.activate_all(mixture.activation, row, mixture.inner);
    for (int64_t i = 0; i < mixture.inner; ++i) row[i] *= std::clamp(row[width + i], -limit, limit);
  }

  void multiply(const Context& context, const Sorted& sorted, int64_t count, const cpu::Matrix& all,
                const char* x, cpu::Gate gate, int64_t width, float* y) const {
    cpu::Product* products = scratch<Experts, cpu::Product>(count);
    int64_t used = 0;
    for (int64_t expert = 0; expert < count; ++expert) {
      const int64_t row = sorted.starts[expert], tokens = sorted.starts[expert + 1] - row;
      if (!tokens) continue;
      products[used++] = {part_of(all, expert, all.rows / count),
                          x + row * prepared_bytes(all),
                          tokens,
                          width,
                          y + row * width,
                          gate};
    }
    if (used) multiply_all(context, kernels, products, used);
  }

  void run(const Context& context) const override {
    const cpu::Mixture mixture = checked(context);
    const cpu::Matrix &up = mixture.up, &down = mixture.down;
    const int64_t tokens = mixture.tokens, hidden = mixture.hidden, top = mixture.top;
    const int64_t width = cpu::round_up(mixture.inner, cpu::kTileRows), pairs = tokens * top;
    const Sorted sorted(mixture.chosen, mixture.shares, pairs, mixture.count);
    const bool limited = mixture.gated && limit > 0;
    const int64_t used = sorted.starts[mixture.count], stride = limited ? 2 * width : width;

    const int64_t up_bytes = prepared_bytes(up), down_bytes = prepared_bytes(down);
    char* inputs = scratch<struct Inputs, char>(used * std::max(up_bytes, down_bytes));
    float* outputs = scratch<struct Outputs>(used * std::max(stride, hidden));
    context.parallel_ranges(tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const int64_t* rows = sorted.rows + token * top;
        char* first = nullptr;
        for (int64_t k = 0; k < top; ++k) {
          if (rows[k] < 0) continue;
          char* own = inputs + rows[k] * up_bytes;
          if (first) {
            std::memcpy(own, first, up_bytes);
          } else {
            prepare_row(kernels, mixture.x + token * hidden, {mixture.norm, mixture.epsilon}, up,
                        first = own);
          }
        }
      }
    });
    multiply(context, sorted, mixture.count, up, inputs,
             mixture.gated && !limited ? mixture.activation : cpu::Gate::None, stride, outputs);

    context.parallel_ranges(used, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (limited) gate_within_limit(mixture, width, outputs + row * stride);
        if (!mixture.gated) {
          kernels.activate_all(mixture.activation, outputs + row * stride, mixture.inner);
        }
        prepare_row(kernels, outputs + row * stride, {}, down, inputs + row * down_bytes);
      }
    });
    multiply(context, sorted, mixture.count, down, inputs, cpu::Gate::None, hidden, outputs);

    context.parallel_ranges(tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        float* sum = mixture.y + token * hidden;
        std::fill_n(sum, hidden, 0.0f);
        for (int64_t pair = token * top; pair < (token + 1) * top; ++pair) {
          if (sorted.rows[pair] < 0) continue;
          kernels.add_scaled(outputs + sorted.rows[pair] * hidden, mixture.shares[pair], hidden,
                             sum);
        }
        if (mixture.residual) kernels.add_scaled(mixture.residual + token * hidden, 1, hidden, sum);
      }
    });
  }
};

}  // namespace

const OpDefinition kExperts = define_mixture(Type::Float, create_kernel<Experts>);
const OpDefinition kExpertsHalf = define_mixture(Type::Half, create_kernel<Experts>);
const OpDefinition kExpertsPacked = define_mixture(Type::Uint8, create_kernel<Experts>);

}  // namespace edgellm
